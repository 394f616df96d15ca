"""What `oddspot.load` returns."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import overload

import numpy as np
import torch
from PIL import Image, ImageOps

from datasets.loader import collate
from datasets.transforms import for_inference
from engine.calibration import shown
from engine.checkpoint import load_checkpoint
from engine.config import DetectorOptions, Machine
from engine.devices import Hardware
from engine.infer import to_detections
from util.config import override_sections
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


class Detector:
    def __init__(self, checkpoint: str | PathLike[str], options: DetectorOptions) -> None:
        self.hardware = Hardware(Machine(options.device, options.precision))
        stored = load_checkpoint(Path(checkpoint), options.benchmark, options.task)
        stored.require(options.benchmark, options.task)
        self.scoring = options.scoring or (
            "objectness" if stored.config.model.objectness else "paper"
        )
        settings = {"scoring": self.scoring, "threshold": options.threshold}
        config = override_sections(stored.config, settings)
        self.model, self.min_score = stored.model(config, self.hardware.device), options.min_score
        self.images = replace(
            config.images, short_side=options.short_side or config.images.short_side
        )
        self.names = stored.classes.names[: self.model.known]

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
        sample = Sample("", Path(), upright.size)
        batch = collate([for_inference(upright, sample, self.images)]).to(self.hardware.device)
        with torch.no_grad(), self.hardware.autocast():
            selected = self.model.detect(batch, self.scoring)
        (found,) = to_detections(selected, [sample], self.model.classes)
        found = shown(found, self.model, self.scoring, self.min_score)
        if self.min_score == 0:
            return found
        return replace(found, boxes=found.boxes.clip(0, np.array(upright.size * 2, np.float32)))
