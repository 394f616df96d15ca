"""Resizing and augmentation, on 8-bit images with Pillow's antialiasing bilinear filter."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import numpy as np
from PIL import Image

from util.config import require, require_positive
from util.images import read_image
from util.structures import Array, Sample

SIDES_BEFORE_CROP = (400, 500, 600)
CROP_SIDES = (384, 600)
MAX_SIDE = 8192


@dataclass(frozen=True, kw_only=True)
class ImageConfig:
    short_side: Annotated[int, "of test images; typed, it fixes the size in training too"] = 800
    long_side: Annotated[int, "the limit on the other side"] = 1333
    train_sides: Annotated[tuple[int, ...], "short sides to draw from; none keeps --short-side"] = (
        tuple(range(480, 801, 32))
    )
    crop: Annotated[bool, "crop half of the training images, as DETR does"] = True
    zoom: Annotated[float, "cut up to this share off each training image's width and height"] = 0.0
    recolour: Annotated[bool, "shuffle the colour channels of training images"] = False
    multiple: Annotated[int, "round both sides to a multiple of this"] = 1
    views: Annotated[
        int | None,
        "augment each image in only so many ways, so that frozen features can be cached: whole at "
        "each of --train-sides, and then at random",
    ] = None
    view_budget: Annotated[
        int | None,
        "the most views of all images together, though each image keeps its whole views. A typed "
        "--views lifts it",
    ] = field(default=1500, repr=False)  # the repr is part of the proposal cache's key

    def __post_init__(self) -> None:
        require_positive(self, "short_side long_side train_sides multiple views view_budget")
        sides = "short_side long_side train_sides"
        require(self, sides, f"at most {MAX_SIDE}", lambda side: side <= MAX_SIDE)
        require(self, "zoom", "from 0 to 0.9", lambda share: 0 <= share <= 0.9)

    @property
    def whole_views(self) -> int:
        """Returns how many of an image's numbered views show all of it."""
        return max(2, len(self.train_sides))

    def views_for(self, image_count: int) -> int | None:
        """Returns how many views each of so many images gets, or None for no limit."""
        if self.views is None or self.view_budget is None:
            return self.views
        return min(self.views, max(self.whole_views, self.view_budget // image_count))

    def implied(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a long side that grows with a typed short side, and so does not hold it back."""
        in_proportion = self.long_side * flags.get("short_side", 0) // self.short_side
        return {"long_side": max(self.long_side, min(in_proportion, MAX_SIDE))}

    def scaled(self, factor: float) -> "ImageConfig":
        """Returns the settings for one fixed size, `factor` times that of test images."""
        short, long = (max(1, round(factor * side)) for side in (self.short_side, self.long_side))
        return replace(self, short_side=short, long_side=long, train_sides=())


class Example(NamedTuple):
    pixels: Array  # (H, W, 3) uint8
    boxes: Array
    labels: Array


def fitted_size(size: tuple[int, int], short_side: int, limit: int) -> tuple[int, int]:
    """Returns the resized size by DETR's rule, under which it can pass `limit` by a little."""
    short, long = sorted(size)
    if short_side * long / short > limit:
        short_side = max(1, round(limit * short / long))
    long_side = min(short_side * long // short, 2 * limit)  # a sliver has no short side to give
    return (short_side, long_side) if size[0] < size[1] else (long_side, short_side)


def _input_size(size: tuple[int, int], short_side: int, config: ImageConfig) -> tuple[int, int]:
    width, height = (
        config.multiple * max(1, round(side / config.multiple))
        for side in fitted_size(size, short_side, config.long_side)
    )
    return width, height


class Augmentation(NamedTuple):
    """Says how an image becomes an input. It needs no pixels, so steps can be formed by size."""

    size: tuple[int, int]
    window: Any = None  # the corners of the part that is kept, once mirrored; None keeps all
    mirrored: bool = False
    channels: tuple[int, ...] | None = None


def apply_augmentation(image: Image.Image, sample: Sample, augmentation: Augmentation) -> Example:
    """Returns the mirrored, cropped and resized image, with the sample's boxes moved likewise."""
    size, window, mirrored, channels = augmentation
    boxes = sample.boxes
    if mirrored:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        # x becomes width - x, so the left and right edges change places.
        boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (image.width, 0, image.width, 0)
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR, window))
    top_left, bottom_right = np.reshape(window or (0, 0, *image.size), (2, 2))
    scale = size / (bottom_right - top_left)
    boxes = (boxes - np.tile(top_left, 2)) * np.tile(scale, 2)
    if window:
        boxes = boxes.clip(0, size * 2)
    return Example(pixels[..., channels] if channels else pixels, boxes, sample.labels)


def for_inference(image: Image.Image, sample: Sample, config: ImageConfig) -> Example:
    """Returns the image and its boxes at the test size."""
    size = _input_size(image.size, config.short_side, config)
    return apply_augmentation(image, sample, Augmentation(size))


def for_training(sample: Sample, augmentation: Augmentation) -> Example:
    """Reads and augments an image, and drops the boxes that its crop leaves out."""
    image = read_image(sample.path, sample.size)
    pixels, boxes, labels = apply_augmentation(image, sample, augmentation)
    kept = (boxes[:, 2:] - boxes[:, :2] > 1e-3).all(1)
    return Example(pixels, boxes[kept], labels[kept])


def sample_augmentation(
    sample: Sample, config: ImageConfig, rng: np.random.Generator, view: int | None = None
) -> Augmentation:
    """Draws an image's augmentation from `rng`, or returns its numbered `view`.

    A view is the same in every run. Views take the training sides in turn, every second one is
    mirrored, and the first ones show the whole image.
    """
    if view is not None:
        rng = np.random.default_rng([zlib.crc32(sample.id.encode()), view])
        if view < config.whole_views:
            config = replace(config, crop=False, zoom=0, recolour=False)
        if sides := config.train_sides:
            config = replace(config, train_sides=(sides[view % len(sides)],))
    mirrored = rng.random() < 0.5 if view is None else view % 2 == 1
    shape, corner, extent = sample.size, np.zeros(2), np.array(sample.size, float)
    if cropped := config.crop and rng.random() < 0.5:  # DETR's resize, crop and resize, as one
        side = int(rng.choice(SIDES_BEFORE_CROP))
        resized = np.array(fitted_size(sample.size, side, 20 * side))
        low, high = (np.minimum(resized, limit) for limit in CROP_SIDES)
        shape, scale = tuple(rng.integers(low, high + 1).tolist()), extent / resized
        corner, extent = scale * rng.integers(0, resized - shape + 1), scale * shape
    if config.zoom:
        inner = (1 - rng.uniform(0, config.zoom)) * extent
        corner, extent = corner + rng.uniform(0, extent - inner), inner
    window = (*corner.tolist(), *np.minimum(corner + extent, sample.size).tolist())
    side = int(rng.choice(config.train_sides)) if config.train_sides else config.short_side
    return Augmentation(
        _input_size(shape, side, config),
        window if cropped or config.zoom else None,
        mirrored,
        tuple(rng.permutation(3).tolist()) if config.recolour else None,
    )
