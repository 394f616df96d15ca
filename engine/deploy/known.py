"""Joining another detector's boxes to ours: `predict.py --known`, and `detector(image, known=)`."""

from dataclasses import replace
from typing import Any

import numpy as np

from evaluation.display import UNKNOWN_IOU
from util.boxes import iou
from util.errors import UserError, nearest
from util.structures import UNKNOWN, Array, CheckedDetections, ClassSplit, Detections, name_key

Known = tuple[Any, Any, Any]  # corners in pixels, scores and names: lists, arrays or tensors


def known_label(name: str, classes: ClassSplit, known: int, source: object) -> int:
    """Returns the label of one of the other detector's classes, which the run must have learnt."""
    label = classes.label_or_unknown(name)
    if label >= known and name_key(name) != UNKNOWN:
        raise UserError(
            f"{source} names the class {name!r}, which this run does not know"
            f"{nearest(name, classes.names[:known])}; fit a run on that detector's training set"
        )
    return label


def to_detections(given: Known, classes: ClassSplit, known: int) -> Detections:
    """Checks and converts the `known` argument of a detector's call."""
    try:
        boxes, scores, names = (x.tolist() if hasattr(x, "tolist") else list(x) for x in given)
        boxes = np.array(boxes, np.float64).reshape(len(boxes), 4)
        scores = np.array(scores, np.float64).reshape(len(boxes))
        is_named = len(names) == len(boxes) and all(isinstance(name, str) for name in names)
        if not is_named or not np.isfinite([*boxes.flat, *scores]).all():
            raise ValueError
    except (TypeError, ValueError):
        raise UserError(
            "known must be (boxes, scores, names): N x 4 corners, N scores and N class names"
        ) from None
    labels = [known_label(name, classes, known, "known") for name in names]
    return Detections(boxes, scores, np.array(labels, np.int64), classes)


def require_in_image(theirs: Detections, size: tuple[int, int]) -> None:
    """Raises if the boxes cannot be corners in this image's pixels."""
    low, high = theirs.boxes[:, :2], theirs.boxes[:, 2:]
    are_fractions = len(theirs) > 0 and high.max() <= 1.5 < min(size)
    if are_fractions or (high < low).any() or (low > size).any() or (high < 0).any():
        raise UserError(
            f"the known boxes do not fit this image of {size[0]} x {size[1]}; give them in its "
            "pixels, upright and at full size"
        )


def checked(
    theirs: Detections, distances: Array, max_distance: float, ours: Detections
) -> CheckedDetections:
    """Returns their detections, as unknown where unlike their class, and the unknowns they missed.

    Our known objects are left out: where a trained detector sees none, they are mostly wrong.
    """
    classes = theirs.classes
    is_apart = (iou(ours.boxes[:, None], theirs.boxes) <= UNKNOWN_IOU).all(1)
    missed = ours.select(is_apart & (ours.labels == classes.unknown))
    labels = np.where(distances > max_distance, classes.unknown, theirs.labels)
    both = replace(theirs, labels=labels).joined([missed])
    return CheckedDetections(
        both.boxes,
        both.scores,
        both.labels,
        classes,
        given_names=np.array(theirs.names + [None] * len(missed), object),
        distances=np.concatenate([distances, np.full(len(missed), np.nan)]),
    ).select(np.argsort(-both.scores, kind="stable"))
