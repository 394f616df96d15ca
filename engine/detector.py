"""What `oddspot.load` returns."""

from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import overload

import numpy as np
import torch
from PIL import Image, ImageOps

from datasets.loader import collate
from datasets.transforms import for_inference
from engine.appearance import describe_boxes, general_maps
from engine.build import require_offered, restore_model, restore_ood_model
from engine.calibration import shown
from engine.checkpoint import Checkpoint, open_checkpoint
from engine.config import Config, DetectorOptions, Machine
from engine.devices import Hardware
from engine.infer import to_detections
from engine.ood_config import OodConfig
from engine.ood_detection import ood_detections, shown_ood
from models.segments import foreground_boxes
from util.batch import Batch
from util.boxes import iou
from util.config import override_sections
from util.draw import draw_detections, load_font
from util.errors import UserError
from util.images import read_image, to_rgb
from util.structures import Array, Detections, Sample

Picture = str | PathLike[str] | Image.Image | Array


def _upright_rgb(picture: Picture) -> Image.Image:
    if isinstance(picture, str | PathLike):
        return read_image(Path(picture))
    if isinstance(picture, Image.Image):
        return to_rgb(ImageOps.exif_transpose(picture))
    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise UserError(
            f"an image array must be H x W x 3 uint8 RGB, not {pixels.shape} {pixels.dtype}"
        )
    return Image.fromarray(pixels)


def _draw(picture: Picture, font: str | None, found: Detections) -> Image.Image:
    return draw_detections(_upright_rgb(picture), found, font=font)


class _OpenWorld:
    def __init__(
        self, stored: Checkpoint[Config], options: DetectorOptions, device: torch.device
    ) -> None:
        default = "objectness" if stored.config.model.objectness else "paper"
        settings = {"scoring": options.scoring or default, "threshold": options.threshold}
        config = override_sections(stored.config, settings)
        self.model, self.scoring = restore_model(stored, config, device), config.evaluation.scoring

    def __call__(self, batch: Batch, sample: Sample, min_score: float | None) -> Detections:
        selected = self.model.detect(batch, self.scoring)
        (found,) = to_detections(selected, [sample], self.model.classes)
        return shown(found, self.model, self.scoring, min_score)


class _Ood:
    def __init__(
        self, stored: Checkpoint[OodConfig], options: DetectorOptions, device: torch.device
    ) -> None:
        self.model, self.classes = restore_ood_model(stored, device), stored.classes
        usable, wanted = self.model.usable_scores, options.scoring or self.model.usable_scores[-1]
        require_offered(wanted, usable, options.threshold is not None)
        self.scoring = usable[usable.index(wanted)]

    def __call__(self, batch: Batch, sample: Sample, min_score: float | None) -> Detections:
        (found,) = ood_detections(self.model, batch, [sample], self.classes, [self.scoring])
        return shown_ood(found, self.model, self.scoring, min_score)


class Detector:
    def __init__(self, checkpoint: str | PathLike[str], options: DetectorOptions) -> None:
        self.hardware = Hardware(Machine(options.device, options.precision))
        self.font = options.font
        if self.font:
            load_font(13, self.font)  # a wrong one shows now
        stored = open_checkpoint(Path(checkpoint), options.benchmark, options.task)
        stored.require(options.benchmark, options.task)
        self._find = (_Ood if stored.program == "ood" else _OpenWorld)(
            stored, options, self.hardware.device
        )
        self.model, self.scoring = self._find.model, self._find.scoring
        images, self.min_score = stored.config.images, options.min_score
        self.images = replace(images, short_side=options.short_side or images.short_side)
        self.names = stored.classes.names[: stored.classes.known(stored.task)]

    def describe(self, image: Image.Image, boxes: Array) -> Array:
        """(N, D) at unit length: what each box of an upright RGB image looks like."""
        return describe_boxes(self.model.backbone, image, boxes, self.hardware)

    def wholeness(self, image: Image.Image, boxes: Array) -> Array:
        """(N,): each box's IoU with a patch of foreground. Parts and background have little."""
        with torch.no_grad(), self.hardware.autocast():
            (features,) = general_maps(self.model.backbone, self._batch(image)[0])
        patches = foreground_boxes(features)[0] * (image.size * 2)
        return np.asarray(iou(boxes[:, None], patches).max(1, initial=0))

    def _batch(self, image: Image.Image) -> tuple[Batch, Sample]:
        sample = Sample("", Path(), image.size)
        return collate([for_inference(image, sample, self.images)]).to(self.hardware.device), sample

    @overload
    def __call__(self, image: Picture) -> Detections: ...
    @overload
    def __call__(self, image: list[Picture] | tuple[Picture, ...]) -> list[Detections]: ...
    def __call__(
        self, image: Picture | list[Picture] | tuple[Picture, ...]
    ) -> Detections | list[Detections]:
        """Takes a path, a PIL image or an H x W x 3 uint8 RGB array; a list gives a list."""
        if isinstance(image, list | tuple):
            return [self(item) for item in image]
        upright = _upright_rgb(image)
        with torch.no_grad(), self.hardware.autocast():
            found = self._find(*self._batch(upright), self.min_score)
        if self.min_score != 0:
            found = replace(
                found, boxes=found.boxes.clip(0, np.array(upright.size * 2, np.float32))
            )
        return replace(found, drawer=partial(_draw, image, self.font))
