"""YOLO's text labels: a line for each object, with its class number and fractions of the image."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from datasets.formats.shapes import ENCLOSED
from util.boxes import enclosing_box
from util.errors import UserError
from util.files import read_bytes, read_lines
from util.images import upright_size
from util.report import InputReport
from util.structures import Array, Sample

MAX_FRACTION = 1.5  # a box may reach past the image, but a larger value is in pixels


def read_class_names(file: Path, report: InputReport) -> dict[int, str]:
    """Returns the name of each class number, from a file with one name on each line."""
    names = read_lines(file)
    report.add(
        "blank lines among class names, given no class number",
        file,
        sum(not line.strip() for line in read_bytes(file).rstrip().splitlines()),
        "if one stands for a class, write a name there",
    )
    return dict(enumerate(names))


def read_yolo(
    image: Path, file: Path | None, labels: Mapping[int, int], keypoints: bool, report: InputReport
) -> Sample:
    """Reads an image's label file, if it has one. `labels` gives each class number's index."""
    boxes, classes = [], []
    for line in read_lines(file) if file else []:
        try:
            number, *values = map(float, line.split())
            if len(values) == 5 or (keypoints and len(values) > 4):
                report.add("scores, track ids and keypoints after a box, ignored", file)
                values = values[:4]
            boxes.append(_corners(np.array(values)))
        except ValueError:
            raise UserError(
                f"{file} has the line {line[:60]!r}; each must be a class number, then x, y, width "
                "and height, with spaces between and a point for decimals"
            ) from None
        if not number.is_integer() or int(number) not in labels:
            raise UserError(f"{file} has the class number {number:g}, which has no name; add it")
        if max(values) > MAX_FRACTION:
            raise UserError(
                f"{file} has values above 1; write boxes as fractions of the image, not in pixels, "
                "and for keypoints pass a data.yaml with kpt_shape"
            )
        report.add(ENCLOSED, file, len(values) > 4)
        classes.append(labels[int(number)])
    size = upright_size(image)
    corners = np.array(boxes).reshape(-1, 4) * (size * 2)
    difficult = np.zeros(len(classes), bool)
    return Sample(image.stem, image, size, corners, np.array(classes, np.int64), difficult, "yolo")


def _corners(values: Array) -> Array:
    """Returns the corners of a box, given by its centre and size, or those around a polygon."""
    if not np.isfinite(values).all() or len(values) < 4:
        raise ValueError
    if len(values) > 4:
        return enclosing_box(values)
    half = np.abs(values[2:]) / 2
    return np.concatenate([values[:2] - half, values[:2] + half])
