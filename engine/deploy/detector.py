"""What `oddspot.load` returns."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import overload

import numpy as np
import torch
from PIL import Image, ImageOps

from datasets.loader import collate
from datasets.staged import host_of
from datasets.transforms import MAX_SIDE, for_inference
from engine.build import require_offered, restore_model, restore_ood_model
from engine.checkpoint import Checkpoint, open_checkpoint
from engine.config.common import DetectorOptions, Machine
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from engine.features import embed_crops, pretrained_feature_maps
from engine.infer import ood_detections, postprocess_ood, to_detections
from engine.ood.encoders import text_vectors
from engine.open_world.thresholds import postprocess
from engine.runtime import Runtime
from models.oca import OCA
from models.segments import foreground_boxes
from util.batch import Batch
from util.boxes import iou
from util.config import override_sections
from util.draw import draw_detections, load_font
from util.errors import UserError
from util.images import read_image, to_rgb
from util.structures import UNKNOWN, Array, ClassSplit, Detections, Sample, name_key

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
        self, stored: Checkpoint[Config], options: DetectorOptions, runtime: Runtime
    ) -> None:
        default = "objectness" if stored.config.model.objectness else "paper"
        settings = {"scoring": options.scoring or default, "threshold": options.threshold}
        config = override_sections(stored.config, settings)
        self.model, self.scoring = (
            restore_model(stored, config, runtime.device),
            config.evaluation.scoring,
        )
        self.names = stored.classes.names[: stored.classes.known(stored.task)]

    def __call__(self, batch: Batch, sample: Sample, min_score: float | None) -> Detections:
        selected = self.model.detect(batch, self.scoring)
        (found,) = to_detections(selected, [sample], self.model.classes)
        return postprocess(found, self.model, self.scoring, min_score)


class _TwoStage:
    def __init__(
        self, stored: Checkpoint[OodConfig], options: DetectorOptions, runtime: Runtime
    ) -> None:
        self.model, self.classes = restore_ood_model(stored, runtime.device), stored.classes
        usable = self.model.usable_scores  # iOD and OCA have none
        pretrained = stored.config.model.backbone_weights.lower() != "none"
        wanted = options.scoring or ("distance" if pretrained else "energy")  # of a plain run's
        if options.scoring and not usable:
            raise UserError(f"{stored.path} calls nothing unknown; drop --scoring")
        require_offered(options.scoring, usable, options.threshold is not None)
        self.scoring = next((name for name in usable if name == wanted), (None, *usable)[-1])
        if options.names is not None and isinstance(self.model, OCA):
            self.classes = _take_vocabulary(self.model, options.names, stored, runtime)
        self.names = self.classes.names[: getattr(self.model, "known", self.model.classes)]

    def __call__(self, batch: Batch, sample: Sample, min_score: float | None) -> Detections:
        names = [self.scoring] if self.scoring else []
        (found,) = ood_detections(self.model, batch, [sample], self.classes, names)
        return postprocess_ood(found, self.model, self.scoring, min_score)


def _take_vocabulary(
    model: OCA, given: str | Sequence[str], stored: Checkpoint[OodConfig], runtime: Runtime
) -> ClassSplit:
    """A name that it was trained with keeps its vector; only the others need the encoder."""
    typed = given.split(",") if isinstance(given, str) else given
    names = tuple({name_key(name): name.strip() for name in typed if name.strip()}.values())
    if not names or UNKNOWN in map(name_key, names):
        raise UserError(f'--names must list class names other than {UNKNOWN}, such as "cat, mug"')
    labels = torch.tensor([stored.classes.label_or_unknown(name) for name in names])
    new = labels == stored.classes.unknown
    vectors = model.vectors.cpu()[labels.masked_fill(new, 0)]
    if unseen := [name for name, is_new in zip(names, new, strict=True) if is_new]:
        vectors[new] = torch.from_numpy(
            text_vectors(stored.provenance["encoder"], unseen, runtime)
        ).float()
    model.use_vocabulary(vectors)
    return ClassSplit.flat(names)


class Detector:
    def __init__(self, checkpoint: str | PathLike[str], options: DetectorOptions) -> None:
        self.runtime = Runtime(Machine(options.device, options.precision))
        self.font = options.font
        if self.font:
            load_font(13, self.font)  # a wrong one shows now
        stored = open_checkpoint(Path(checkpoint), options.benchmark, options.task)
        stored.require(options.benchmark, options.task)
        if options.names is not None and host_of(stored.config.data.benchmark) != "oca":
            raise UserError(f"{stored.path} is not an open-vocabulary detector; drop --names")
        self.runtime = self.runtime.for_weights(stored.provenance)
        self._find = (_TwoStage if stored.program == "ood" else _OpenWorld)(
            stored, options, self.runtime
        )
        self.model, self.scoring = self._find.model, self._find.scoring
        images, self.min_score = stored.config.images, options.min_score
        short = options.short_side or images.short_side
        long = max(images.long_side, min(images.long_side * short // images.short_side, MAX_SIDE))
        self.images = replace(images, short_side=short, long_side=long)
        self.names = self._find.names

    def describe(self, image: Image.Image, boxes: Array) -> Array:
        """(N, D) at unit length: what each box of an upright RGB image looks like."""
        return embed_crops(self.model.backbone, image, boxes, self.runtime)

    def wholeness(self, image: Image.Image, boxes: Array) -> Array:
        """(N,): each box's IoU with a patch of foreground. Parts and background have little."""
        with torch.no_grad(), self.runtime.autocast():
            (features,) = (
                pretrained_feature_maps(self.model.backbone, self._batch(image)[0]).cpu().numpy()
            )
        patches = foreground_boxes(features) * (image.size * 2)
        return np.asarray(iou(boxes[:, None], patches).max(1, initial=0))

    def _batch(self, image: Image.Image) -> tuple[Batch, Sample]:
        sample = Sample("", Path(), image.size)
        return collate([for_inference(image, sample, self.images)]).to(self.runtime.device), sample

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
        with torch.no_grad(), self.runtime.autocast():
            found = self._find(*self._batch(upright), self.min_score)
        if self.min_score != 0:
            found = replace(
                found, boxes=found.boxes.clip(0, np.array(upright.size * 2, np.float32))
            )
        return replace(found, drawer=partial(_draw, image, self.font))
