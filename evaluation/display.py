"""Which of an image's 100 detections a person should see."""

import numpy as np

from evaluation.open_world import MatchResults
from util.boxes import iou, nms_mask
from util.structures import Array, Detections

SAME_CLASS_IOU = 0.6
SAME_BOX_IOU = 0.9  # one object under two known names
UNKNOWN_IOU = 0.4


def filter_detections(
    found: Detections, known_score: float, unknown_score: float, most_unknowns: int
) -> Detections:
    """The confident known objects, and the best unknowns that lie on none of them or each other."""
    is_unknown = found.labels == found.classes.unknown
    known = np.flatnonzero(~is_unknown & (found.scores >= known_score))
    known = known[nms_mask(found.boxes[known], SAME_BOX_IOU)]
    apart = found.labels[known, None] * (1 + 2 * np.abs(found.boxes).max(initial=0))
    known = known[nms_mask(found.boxes[known] + apart, SAME_CLASS_IOU)]
    unknown = np.flatnonzero(is_unknown & (found.scores >= unknown_score) & (found.scores > 0))
    overlaps = iou(found.boxes[unknown, None], found.boxes[known])
    unknown = unknown[(overlaps <= UNKNOWN_IOU).all(1)]
    unknown = unknown[nms_mask(found.boxes[unknown], UNKNOWN_IOU)][:most_unknowns]
    return found.select(np.sort(np.concatenate([known, unknown])))


def best_f1_threshold(verdicts: MatchResults, labels: Array) -> float | None:
    """The lowest score to keep for the best F1 on these classes; None if nothing is ever found."""
    rows = np.flatnonzero(np.isin(verdicts.labels, labels))
    rows = rows[np.argsort(-verdicts.scores[rows], kind="stable")]
    true, false = verdicts.true[rows].cumsum(), verdicts.false[rows].cumsum()
    if not true.any():
        return None
    best = (true / (true + false + verdicts.positives[labels].sum())).argmax()
    return float(verdicts.scores[rows][best : best + 2].mean())  # midway to the next one
