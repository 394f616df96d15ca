"""Resizing and augmentation, on 8-bit images with Pillow's antialiasing bilinear filter."""

import zlib
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import numpy as np
from PIL import Image

from util.config import require, require_positive
from util.images import read_image
from util.structures import Array, Sample

SIDES_BEFORE_CROP = (400, 500, 600)
CROP_SIDES = (384, 600)


@dataclass(frozen=True)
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
        "augment each image in only so many ways, so that frozen features can be cached: as it is, "
        "mirrored, and then at random. A large dataset takes fewer",
    ] = None

    def __post_init__(self) -> None:
        require_positive(self, "short_side long_side train_sides multiple views")
        require(self, "short_side long_side train_sides", "at most 8192", lambda side: side <= 8192)
        require(self, "zoom", "from 0 to 0.9", lambda share: 0 <= share <= 0.9)


class Example(NamedTuple):
    pixels: Array  # (H, W, 3) uint8
    boxes: Array
    labels: Array


def fitted_size(size: tuple[int, int], short_side: int, limit: int) -> tuple[int, int]:
    """DETR's rule, under which the long side can pass the limit by a little."""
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


def _resize(
    image: Image.Image, boxes: Array, size: tuple[int, int], window: Array | None = None
) -> tuple[Image.Image, Array]:
    """`window` is the part of the image that fills the result."""
    window = np.array([0, 0, *image.size]) if window is None else window
    scale = np.tile(size / (window[2:] - window[:2]), 2)
    image = image.resize(size, Image.Resampling.BILINEAR, tuple(window.tolist()))
    return image, (boxes - np.tile(window[:2], 2)) * scale


def for_inference(image: Image.Image, sample: Sample, config: ImageConfig) -> Example:
    image, boxes = _resize(image, sample.boxes, _input_size(image.size, config.short_side, config))
    return Example(np.asarray(image), boxes, sample.labels)


def for_training(
    sample: Sample, config: ImageConfig, rng: np.random.Generator, view: int | None = None
) -> Example:
    """A numbered view is the same in every run. View 0 is the test image, and view 1 its mirror."""
    if view is not None:
        rng = np.random.default_rng([zlib.crc32(sample.id.encode()), view])
        if view < 2:
            config = replace(config, train_sides=(), crop=False, zoom=0, recolour=False)
    image, boxes = read_image(sample.path, sample.size), sample.boxes
    if rng.random() < 0.5 if view is None else view % 2:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (image.width, 0, image.width, 0)
    cropped = config.crop and rng.random() < 0.5
    if cropped:
        side = int(rng.choice(SIDES_BEFORE_CROP))
        image, boxes = _resize(image, boxes, fitted_size(image.size, side, 20 * side))
        low, high = (np.minimum(image.size, limit) for limit in CROP_SIDES)
        extent = rng.integers(low, high + 1)
        corner = rng.integers(0, image.size - extent + 1)
        image = image.crop((*corner.tolist(), *(corner + extent).tolist()))
        boxes = boxes - np.tile(corner, 2)
    window = None
    if config.zoom:
        extent = (1 - rng.uniform(0, config.zoom)) * np.array(image.size)
        corner = rng.uniform(0, image.size - extent)
        window = np.concatenate([corner, np.minimum(corner + extent, image.size)])
    side = int(rng.choice(config.train_sides)) if config.train_sides else config.short_side
    image, boxes = _resize(image, boxes, _input_size(image.size, side, config), window)
    if cropped or config.zoom:
        boxes = boxes.clip(0, image.size * 2)
    kept = (boxes[:, 2:] - boxes[:, :2] > 1e-3).all(1)
    pixels = np.asarray(image)
    if config.recolour:
        pixels = pixels[..., rng.permutation(3)]
    return Example(pixels, boxes[kept], sample.labels[kept])
