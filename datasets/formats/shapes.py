"""From the shapes that labelling programs draw to boxes."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from util.boxes import enclosing_box, sort_corners
from util.images import upright_size
from util.report import InputReport
from util.structures import Array, Sample

ENCLOSED = "polygons, masks and other shapes read as the box around them"
WITHOUT_AREA = "points, lines and other shapes without a box, ignored"


class Shape(NamedTuple):
    name: str
    box: Array  # (4,)
    group: str | None = None  # the parts of one object share it
    difficult: bool = False


def ordered_corners(boxes: Array, file: Path, report: InputReport) -> Array:
    """Returns (N, 4) corners with the top left one first, and counts those that were swapped."""
    swapped = int((boxes[:, 2:] < boxes[:, :2]).any(1).sum())
    advice = "if they are many, check what a box's four numbers stand for"
    report.add("boxes with swapped corners, reordered", file, swapped, advice)
    return sort_corners(boxes) if swapped else boxes


def shapes_to_sample(
    shapes: Iterable[Shape],
    image: Path,
    size: tuple[int, int],
    label: Callable[[str], int],
    report: InputReport,
) -> Sample:
    """Returns an image with one box for each object. A size of 0 is read from the image."""
    objects: dict[object, Shape] = {}
    for index, shape in enumerate(shapes):
        key = index if shape.group is None else (shape.name, shape.group)
        if key in objects:
            report.add("parts of a grouped object, merged into its box", image)
            shape = shape._replace(box=enclosing_box([objects[key].box, shape.box]))
        objects[key] = shape
    return Sample(
        image.stem,
        image,
        size if min(size) > 0 else upright_size(image),
        np.array([shape.box for shape in objects.values()]).reshape(-1, 4),
        np.array([label(shape.name) for shape in objects.values()], np.int64),
        np.array([shape.difficult for shape in objects.values()], bool),
    )


def class_name(value: object) -> str:
    """Returns a label as text, or raises ValueError if it is blank."""
    if value is None or not str(value).strip():
        raise ValueError("a class has no name")
    return str(value)
