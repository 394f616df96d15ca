"""YOLO's text labels: a line for each object, with its class number and fractions of the image."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from datasets.paths import as_on_disk
from util.errors import UserError
from util.files import read_lines
from util.image_files import IMAGE_SUFFIXES
from util.images import upright_size
from util.structures import Array, Sample


def label_file(image: Path) -> Path:
    """Under `labels` in place of the last `images` in its path, or else beside it."""
    path = image.with_suffix(".txt")
    if images := next((f for f in image.parents if f.name.casefold() == "images"), None):
        apart = images.with_name("labels") / path.relative_to(images)
        path = apart if as_on_disk(apart.parent).is_dir() else path
    found = as_on_disk(path)
    if found.stem != image.stem:  # unless it is another image's
        others = (as_on_disk(image.with_name(found.stem + suffix)) for suffix in IMAGE_SUFFIXES)
        if any(other.stem == found.stem and other.exists() for other in others):
            return path
    return found


def _corners(values: Array) -> Array:
    """Of a box (centre and size) or of a polygon."""
    if not np.isfinite(values).all() or len(values) < 4 or len(values) % 2:
        raise ValueError
    if len(values) == 4:
        half = np.abs(values[2:]) / 2
        return np.concatenate([values[:2] - half, values[:2] + half])
    return np.concatenate([values.reshape(-1, 2).min(0), values.reshape(-1, 2).max(0)])


def read_yolo(image: Path, labels: Mapping[int, int], keypoints: bool) -> Sample:
    """`labels` gives each class number's index. An image without a label file is background."""
    file, size = label_file(image), upright_size(image)
    boxes, classes = [], []
    for line in read_lines(file) if file.exists() else []:
        try:
            number, *values = map(float, line.split())
            values = values[:4] if keypoints or len(values) == 5 else values  # a score, or a track
            boxes.append(_corners(np.array(values)))
        except ValueError:
            raise UserError(
                f"{file} has the line {line[:60]!r}; each must be a class number, then x, y, width "
                "and height, with spaces between and a point for decimals"
            ) from None
        if not number.is_integer() or int(number) not in labels:
            raise UserError(f"{file} has the class number {number:g}, which has no name; add it")
        if max(values) > 1.5:
            raise UserError(
                f"{file} has values above 1; write boxes as fractions of the image, not in pixels, "
                "and for keypoints pass a data.yaml with kpt_shape"
            )
        classes.append(labels[int(number)])
    corners = np.array(boxes).reshape(-1, 4) * (size * 2)
    difficult = np.zeros(len(classes), bool)
    return Sample(image.stem, image, size, corners, np.array(classes, np.int64), difficult, "yolo")
