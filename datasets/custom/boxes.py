"""Checks and mends the boxes of a user's dataset."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from util.boxes import xywh_to_xyxy, xyxy_to_xywh
from util.errors import UserError
from util.report import InputReport
from util.structures import Array, Sample

ROUNDING = 1.01  # pixels by which a box may leave its image unremarked; VOC's edge at 0 reads as -1
MIN_EVIDENCE = 4  # different boxes that must leave their images before a whole file is doubted
MIN_OUTSIDE_SHARE = 0.1
MIN_PERCENT_BOXES, MIN_PERCENT_SIDE = 20, 300


def _from_centres(values: Array) -> Array:
    return np.hstack([values[:, :2] - values[:, 2:] / 2, values[:, :2] + values[:, 2:] / 2])


def _to_centres(boxes: Array) -> Array:
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


XYWH, CENTRES, CORNERS = "x, y, width and height", "the centre, width and height", "two corners"
TO_CORNERS: dict[str, Callable[[Array], Array]] = {
    CORNERS: np.asarray,
    XYWH: xywh_to_xyxy,
    CENTRES: _from_centres,
}


def refuse_misread_boxes(samples: list[Sample], convention: str, source: Path) -> None:
    """Raises if the boxes seem to follow another convention than `convention`, XYWH or CENTRES.

    They do if they often leave their images, while all would fit under the other convention.
    """
    boxes, limits = _stacked(samples)
    outside = _leave_image(boxes, limits, 2 * ROUNDING)
    if len(np.unique(boxes[outside], axis=0)) < max(MIN_EVIDENCE, MIN_OUTSIDE_SHARE * len(boxes)):
        return
    written = xyxy_to_xywh(boxes) if convention == XYWH else _to_centres(boxes)
    for other, to_corners in TO_CORNERS.items():
        corners = to_corners(written)
        is_valid = (corners[:, 2:] >= corners[:, :2]).all(1)
        if np.mean(is_valid & ~_leave_image(corners, limits, 2 * ROUNDING)) >= 0.99:
            raise UserError(
                f"{source}: {outside.sum():,} of {len(boxes):,} boxes would be clipped to their "
                f"images, but they fit if their numbers are {other}; write them as {convention}"
            )


def refuse_wrong_units(samples: list[Sample], source: Path) -> None:
    """Raises if the boxes are in fractions or percentages of their images, or far outside them."""
    boxes, limits = _stacked(samples)
    if not len(boxes):
        return
    fix = "write them in pixels of the image"
    if boxes.max() <= 2 and (boxes % 1).any():
        raise UserError(f"{source} has boxes that are fractions of the image, from 0 to 1; {fix}")
    is_large = np.median(limits) >= MIN_PERCENT_SIDE
    if len(boxes) >= MIN_PERCENT_BOXES and is_large and 80 < boxes.max() <= 100 + ROUNDING:
        raise UserError(f"{source} has boxes that seem to be percentages of the image; {fix}")
    lost = np.count_nonzero((boxes[:, :2] >= limits[:, :2]).any(1))
    if lost >= MIN_EVIDENCE and 2 * lost > len(boxes):
        raise UserError(
            f"{source}: {lost:,} of {len(boxes):,} boxes lie outside their images, which may have "
            f"been resized after labelling; {fix}"
        )


def mend_boxes(samples: list[Sample], report: InputReport) -> list[Sample]:
    """Returns the samples with their boxes clipped to the image, and without the empty ones."""
    boxes, limits = _stacked(samples)
    clipped = boxes.clip(0, limits)
    is_kept = (clipped[:, 2:] - clipped[:, :2] > 1).all(1)  # in VOC, no width reads as 1
    image_of = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    labels = np.concatenate([np.zeros(0), *(sample.labels for sample in samples)])
    _, firsts = np.unique(np.column_stack([image_of, labels, boxes]), axis=0, return_index=True)
    is_repeat = ~np.isin(np.arange(len(boxes)), firsts)
    faults = {
        "boxes that are empty or outside their image, dropped": ~is_kept,
        "boxes that reach past their image, clipped": is_kept & _leave_image(boxes, limits),
        "boxes that repeat another of their class, kept as two objects": is_kept & is_repeat,
    }
    for what, is_faulty in faults.items():
        if is_faulty.any():
            report.add(what, samples[image_of[is_faulty.argmax()]].path, int(is_faulty.sum()))
    cleaned = list(samples)
    for row in np.unique(image_of[~is_kept | (clipped != boxes).any(1)]).tolist():
        rows = slice(*np.searchsorted(image_of, [row, row + 1]))
        cleaned[row] = replace(samples[row], boxes=clipped[rows]).select(is_kept[rows])
    return cleaned


def _stacked(samples: list[Sample]) -> tuple[Array, Array]:
    """Returns all boxes, and each one's image's width, height, width and height, both as (N, 4)."""
    boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in samples)])
    sizes = np.array([sample.size * 2 for sample in samples]).reshape(-1, 4)
    return boxes, sizes.repeat([len(sample.labels) for sample in samples], 0)


def _leave_image(boxes: Array, limits: Array, margin: float = ROUNDING) -> Array:
    return np.asarray(((boxes < -margin) | (boxes > limits + margin)).any(1))
