"""How well a score separates in-distribution (ID) detections from OOD ones.

Higher scores mean ID, which is the positive class.
"""

from typing import NamedTuple

import numpy as np

from util.structures import Array

METRICS = ("fpr95", "auroc", "aupr")


class Scores(NamedTuple):
    values: Array  # (N,)
    image: Array  # (N,), which the bootstrap draws; numbered over the ID and OOD sets together

    def where(self, keep: Array) -> "Scores":
        return Scores(self.values[keep], self.image[keep])


def threshold_at_95_tpr(inliers: Array) -> float | None:
    """Returns γ, the highest score that 95% of the ID detections reach, or None without any."""
    if not len(inliers):
        return None
    num_accepted = (95 * len(inliers) + 99) // 100  # rounded up
    return float(np.sort(inliers)[-num_accepted])


class RocMetrics:
    """Sorts the scores once, and then gives their metrics for any weights of the images."""

    def __init__(self, inliers: Scores, outliers: Scores) -> None:
        self.sides = inliers, outliers
        values = np.concatenate([inliers.values, outliers.values], dtype=np.float64)
        if not np.isfinite(values).all():
            raise ValueError("a score is not finite")
        distinct, ranks = np.unique(-values, return_inverse=True)
        self.num_distinct, self.ranks = len(distinct), np.split(ranks, [len(inliers.values)])

    def counts(self, weights: Array | None = None) -> tuple[Array, Array]:
        """Returns how many ID and OOD detections have each distinct score, from the highest."""
        inliers, outliers = (
            np.bincount(ranks, None if weights is None else weights[side.image], self.num_distinct)
            for ranks, side in zip(self.ranks, self.sides, strict=True)
        )
        present = inliers + outliers > 0
        return inliers[present], outliers[present]

    def metrics(self, weights: Array | None = None) -> dict[str, float | None]:
        """Returns FPR95, AUROC and AUPR in percent, or None for each if a side is empty."""
        inliers, outliers = self.counts(weights)
        if not inliers.any() or not outliers.any():
            return dict.fromkeys(METRICS)
        tp, fp = inliers.cumsum(), outliers.cumsum()
        # VOS's rule: the recall nearest to 95%, even if under it; of equals, the lowest threshold.
        recall = tp[: np.flatnonzero(inliers)[-1] + 1] / tp[-1]
        nearest = len(recall) - 1 - np.abs(recall - 0.95)[::-1].argmin()
        outliers_below = fp[-1] - fp + outliers / 2  # a tie counts half
        return {
            "fpr95": float(100 * fp[nearest] / fp[-1]),
            "auroc": float(100 * (inliers * outliers_below).sum() / tp[-1] / fp[-1]),
            "aupr": float(100 * (inliers * tp / (tp + fp)).sum() / tp[-1]),
        }

    def roc(self) -> list[float]:
        """Returns the false positive rate at each true positive rate from 0% to 100%."""
        tp, fp = (counts.cumsum() for counts in self.counts())
        if not len(tp) or not tp[-1] or not fp[-1]:
            return []
        rates = fp[np.searchsorted(100 * tp, np.arange(101) * tp[-1])] / fp[-1]
        return [0.0, *rates[1:].round(4).tolist()]
