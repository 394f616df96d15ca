"""Choosing the OOD score that prediction takes by default, on held-out training images.

Those images label no unknown object. Confident detections that lie on no labelled object stand in
for them: each is something that the detector took for a known class, and the annotator did not.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr

from evaluation.coco import IOUS, match
from evaluation.ood import DetectedSet
from evaluation.roc import threshold_at_95_tpr
from util.boxes import ioa
from util.structures import Array

MAX_IOA = 0.1  # of a stand-in with any labelled box; more may be a part, or a poorly placed box
SIGNIFICANCE = 0.01  # the chance that any score replaces the usual one by luck


def choose_score(held_out: DetectedSet, theta: float, names: Sequence[str]) -> str:
    """Returns the score that accepts the fewest stand-ins at 95% recall of correct detections.

    `names[0]` is the usual score, and stays unless another is clearly better. The other must win a
    sign test over the images. It must also accept at most half as many stand-ins: most of them are
    barely confident, and some are objects that the annotator missed, which gives a small but steady
    lead to any score that follows the confidence.
    """
    usual, *others = names
    confident = [found.select(found.scores >= theta) for found in held_out.detections]
    matches = match(held_out.samples, confident, by_class=True, ious=IOUS[:1])
    correct = matches.target[0] >= 0
    if not others or not correct.any():
        return usual
    overlaps = [
        ioa(found.boxes[:, None], sample.boxes).max(1, initial=0)
        for sample, found in zip(held_out.samples, confident, strict=True)
    ]
    stand_in = np.concatenate(overlaps) < MAX_IOA

    accepted = {}  # the number of stand-ins in each image that pass a score's threshold
    for name in names:
        values = np.concatenate([found.ood_scores[name] for found in confident])
        passing = stand_in & (values >= threshold_at_95_tpr(values[correct]))
        accepted[name] = np.bincount(matches.image[passing], minlength=len(confident))
    better = [
        name
        for name in others
        if 2 * accepted[name].sum() <= accepted[usual].sum()
        and _sign_test(accepted[name], accepted[usual]) < SIGNIFICANCE / len(others)
    ]
    return min(better, key=lambda name: accepted[name].sum(), default=usual)


def _sign_test(first: Array, second: Array) -> float:
    """Returns the one-sided p-value of `first` being lower than `second` in so many entries."""
    wins, losses = (first < second).sum(), (first > second).sum()
    return float(bdtr(losses, wins + losses, 0.5))
