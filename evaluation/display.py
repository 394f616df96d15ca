"""Decides which of an image's detections are shown, and fits the thresholds for that."""

import numpy as np

from evaluation.open_world import MatchResults
from util.boxes import iou, nms_mask
from util.structures import Array, Detections

SAME_CLASS_IOU = 0.6
SAME_BOX_IOU = 0.9  # one object under two known names
UNKNOWN_IOU = 0.4


def filter_detections(
    found: Detections, known_score: float, unknown_score: float, max_unknowns: int | None
) -> Detections:
    """Keeps the confident known objects, and the best unknowns that overlap nothing kept."""
    is_unknown = found.labels == found.classes.unknown
    known = np.flatnonzero(~is_unknown & (found.scores >= known_score))
    known = known[nms_mask(found.boxes[known], SAME_BOX_IOU)]
    offsets = found.labels[known, None] * (1 + 2 * np.abs(found.boxes).max(initial=0))
    known = known[nms_mask(found.boxes[known] + offsets, SAME_CLASS_IOU)]
    unknown = np.flatnonzero(is_unknown & (found.scores >= unknown_score) & (found.scores > 0))
    overlaps = iou(found.boxes[unknown, None], found.boxes[known])
    unknown = unknown[(overlaps <= UNKNOWN_IOU).all(1)]
    unknown = unknown[nms_mask(found.boxes[unknown], UNKNOWN_IOU)][:max_unknowns]
    return found.select(np.sort(np.concatenate([known, unknown])))


def best_f1_threshold(matches: MatchResults, labels: Array) -> float | None:
    """Returns the threshold with the best F1 on these classes, or None if nothing is found."""
    rows = np.flatnonzero(np.isin(matches.labels, labels))
    rows = rows[np.argsort(-matches.scores[rows], kind="stable")]
    true, false = matches.true[rows].cumsum(), matches.false[rows].cumsum()
    if not true.any():
        return None
    best = (true / (true + false + matches.positives[labels].sum())).argmax()
    return float(matches.scores[rows][best : best + 2].mean())  # midway to the next one
