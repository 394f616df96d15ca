"""Pastes random shapes on images, as examples of objects that no dataset of photographs labels.

Such objects are flat, faint or blurred, as cells, stains and markings are, or lie on other objects.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from util.files import atomic_write
from util.images import read_image
from util.structures import Array, Sample

PLAIN_SHARE = 0.3  # of the images, which are blurred to a plain background first
SIDES = (0.025, 0.3)  # of a shape, as shares of the image's short side
MOST_COVERED = 0.3  # of an earlier box, by a shape
OVERSAMPLING = 4  # for smooth outlines


def _shape_mask(side: float, corners: int, blur: float, rng: np.random.Generator) -> Image.Image:
    """Returns the mask of a stretched and turned polygon, cut to where it shows."""
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    radii = 1 + rng.uniform(0, 0.2) * np.sin(rng.integers(2, 5) * angles)
    outline = radii * (np.cos(angles) + 1j * rng.uniform(0.45, 1) * np.sin(angles))
    outline = OVERSAMPLING * side * (1.5 + 1.5j + outline * np.exp(2j * np.pi * rng.random()) / 2)
    mask = Image.new("L", (OVERSAMPLING * round(3 * side),) * 2)
    ImageDraw.Draw(mask).polygon([(point.real, point.imag) for point in outline], 255)
    mask = mask.reduce(OVERSAMPLING).filter(ImageFilter.GaussianBlur(float(blur * side)))
    return mask.crop(mask.point(lambda alpha: 255 * (alpha > 8)).getbbox())


def _is_free(box: Array, boxes: Array) -> bool:
    """Tells whether a shape in `box` leaves most of every earlier box in view."""
    sides = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return bool((sides.clip(0).prod(1) <= MOST_COVERED * areas).all())


def with_pasted_shapes(sample: Sample, path: Path, label: int, rng: np.random.Generator) -> Sample:
    """Writes the image with shapes on it to `path`, and returns it with their boxes added."""
    photograph = read_image(sample.path, sample.size)
    image, short_side, most_copies = photograph.copy(), min(sample.size), 2
    if rng.random() < PLAIN_SHARE:
        image = image.filter(ImageFilter.GaussianBlur(short_side * rng.uniform(0.15, 0.5)))
        sample, most_copies = sample.only(range(0)), 8
    for _ in range(rng.integers(most_copies // 2 + 2)):  # kinds of shape
        side = short_side * np.exp(rng.uniform(*np.log(SIDES)))
        corners, blur = rng.choice([3, 4, 6, 40, 40, 40]), rng.choice([0, 0, rng.uniform(0, 0.25)])
        colour = Image.new("RGB", image.size, tuple(rng.integers(256, size=3).tolist()))
        fill = Image.blend(colour, photograph.rotate(180), rng.random() ** 2)
        opacity = min(1, rng.uniform(0.35, 1.3))
        for _ in range(rng.integers(1, most_copies + 1)):
            mask = _shape_mask(max(4, side * rng.uniform(0.8, 1.25)), corners, blur, rng)
            corner = rng.integers(np.subtract(image.size, mask.size).clip(1))
            box = np.concatenate([corner, corner + mask.size])
            if _is_free(box, sample.boxes):
                faded = Image.fromarray((opacity * np.asarray(mask)).astype(np.uint8))
                image.paste(fill.crop(box.tolist()), corner.tolist(), faded)
                sample = sample.joined(sample.with_objects(box[None], np.array([label])))
    with atomic_write(path) as file:
        image.save(file, "JPEG", quality=90)
    return replace(sample, path=path)
