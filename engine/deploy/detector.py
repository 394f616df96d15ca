"""The detector that `oddspot.load` returns, and that `predict.py` and `export.py` use."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from datasets.loader import collate
from datasets.transforms import MAX_SIDE, ImageConfig, for_inference
from engine.checkpoint import Checkpoint, open_checkpoint
from engine.config.common import DetectorOptions, Machine
from engine.deploy.restore import restore
from engine.predictions import postprocess, predict_detections
from engine.runtime import Runtime
from engine.untrained import untrained_checkpoint
from models.novelty import box_embedding
from util.batch import Batch
from util.draw import LARGEST_SIDE, draw_detections, load_font
from util.errors import UserError
from util.files import file_stamp
from util.images import from_array, read_image, to_upright_rgb
from util.structures import Array, Detections, Sample

ImageLike = str | PathLike[str] | Image.Image | Array
Size = tuple[int, int]  # width, height


class Detector:
    """Finds known and unknown objects. Call it on an image, or on a list of images."""

    def __init__(self, checkpoint: str | PathLike[str] | None, options: DetectorOptions) -> None:
        machine = Machine(
            device=options.device, precision=options.precision, feature_cache=options.feature_cache
        )
        runtime = Runtime(machine)
        self.font, self.min_score = options.font, options.min_score
        if self.font:
            load_font(13, self.font)  # so that a wrong file is refused now
        stored = _open(checkpoint, options)
        self.runtime = runtime.for_weights(stored.provenance)
        self.model, self.classes, self.scoring = restore(stored, options, self.runtime)
        self.names = self.classes.names[: self.model.known]
        self.images = _with_short_side(stored.config.images, options.short_side)
        self.is_teachable = stored.program == "open_world"

    @overload
    def __call__(self, image: ImageLike) -> Detections: ...
    @overload
    def __call__(self, image: list[ImageLike] | tuple[ImageLike, ...]) -> list[Detections]: ...
    def __call__(
        self, image: ImageLike | list[ImageLike] | tuple[ImageLike, ...]
    ) -> Detections | list[Detections]:
        """Detects objects in a path, a PIL image or an array. A list gives a list."""
        if isinstance(image, list | tuple):
            return [self(item) for item in image]
        if isinstance(image, str | PathLike):
            path = Path(image)
            rgb = read_image(path)
            reread = partial(_read_unchanged, path.absolute(), file_stamp(path))
        else:
            rgb = to_upright_rgb(image) if isinstance(image, Image.Image) else from_array(image)
            reread = partial(_decompressed, _compressed(rgb))
        found = self.postprocess(self.predict(self.prepare(rgb), rgb.size), rgb.size)
        return replace(found, drawer=partial(_draw, reread, self.font))

    def prepare(self, image: Image.Image) -> Batch:
        """Returns an upright RGB image as a batch of one, at the model's size and on the CPU."""
        return collate([for_inference(image, _blank_sample(image.size), self.images)])

    def predict(self, batch: Batch, size: Size) -> Detections:
        """Returns the unfiltered detections of a prepared image, whose original has this size."""
        batch, samples = batch.to(self.runtime.device), [_blank_sample(size)]
        with torch.no_grad(), self.runtime.autocast():
            (found,) = predict_detections(self.model, batch, samples, self.classes, self.scoring)
        return found

    def postprocess(self, found: Detections, size: Size) -> Detections:
        """Returns the detections to show, clipped to the image. `min_score=0` changes nothing."""
        if self.min_score == 0:
            return found
        shown = postprocess(found, self.model, self.scoring, self.min_score)
        return replace(shown, boxes=shown.boxes.clip(0, np.array(size * 2, np.float32)))

    def embed(self, batch: Batch, size: Size, boxes: Array) -> Array:
        """Returns the L2-normalised embedding of each box of a prepared image, as (N, D)."""
        from engine.features import pretrained_feature_maps  # slow to import

        backbone, batch = self.model.backbone, batch.to(self.runtime.device)
        _, stride = backbone.pretrained_shape
        with torch.no_grad():
            with self.runtime.autocast():
                (features,) = pretrained_feature_maps(backbone, batch)
            fractions = torch.from_numpy(boxes / (size * 2)).to(features)
            cells = fractions * batch.sizes.repeat(1, 2) / stride
            return box_embedding(features, cells).cpu().numpy()

    def cache_features(self) -> None:
        """Keeps a frozen backbone's features of later images in the cache folder, on a CPU."""
        self.runtime.place(self.model)


def _open(checkpoint: str | PathLike[str] | None, options: DetectorOptions) -> Checkpoint[Any]:
    if checkpoint is None:
        for name in ("scoring", "threshold", "benchmark", "task"):
            if getattr(options, name) is not None:
                raise UserError(f"--{name} applies to a trained detector; pass --checkpoint")
        return untrained_checkpoint({})
    stored = open_checkpoint(Path(checkpoint), options.benchmark, options.task)
    stored.require(options.benchmark, options.task)
    return stored


def _with_short_side(images: ImageConfig, short_side: int | None) -> ImageConfig:
    """Returns the test size with another short side. The long side's limit grows with it."""
    short_side = short_side or images.short_side
    long_side = min(images.long_side * short_side // images.short_side, MAX_SIDE)
    return replace(images, short_side=short_side, long_side=max(images.long_side, long_side))


def _blank_sample(size: Size) -> Sample:
    return Sample("", Path(), size)


# A result must be able to draw itself without holding the caller's pixels, which are large and may
# be overwritten. So it keeps a file's path, and of any other image a compressed copy.


def _compressed(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if max(image.size) <= LARGEST_SIDE else "PNG", quality=90)
    return buffer.getvalue()


def _decompressed(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content))


def _read_unchanged(path: Path, stamp: str) -> Image.Image:
    if not path.exists() or file_stamp(path) != stamp:
        raise UserError(f"{path} has changed since it was detected; call draw() before that")
    return read_image(path)


def _draw(reread: Callable[[], Image.Image], font: str | None, found: Detections) -> Image.Image:
    return draw_detections(reread(), found, font=font)
