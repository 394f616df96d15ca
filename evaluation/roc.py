"""How well a score separates in-distribution (ID) detections from OOD ones, and bootstrap
intervals. Higher scores mean ID, which is the positive class."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from util.structures import Array

RESAMPLES = 500
METRICS = ("fpr95", "auroc", "aupr")


class Scores(NamedTuple):
    values: Array  # (N,)
    image: Array  # (N,), which the bootstrap draws; numbered over both sides together

    def where(self, keep: Array) -> "Scores":
        return Scores(self.values[keep], self.image[keep])


def threshold_at_95_tpr(inliers: Array) -> float | None:
    """γ: the highest score that 95% of ID detections reach."""
    return float(np.sort(inliers)[-((95 * len(inliers) + 99) // 100)]) if len(inliers) else None


class RocMetrics:
    def __init__(self, inliers: Scores, outliers: Scores) -> None:
        self.sides = inliers, outliers
        values = np.concatenate([inliers.values, outliers.values], dtype=np.float64)
        if not np.isfinite(values).all():
            raise ValueError("a score is not finite")
        distinct, places = np.unique(-values, return_inverse=True)
        self.count, self.places = len(distinct), np.split(places, [len(inliers.values)])

    def counts(self, weights: Array | None = None) -> tuple[Array, Array]:
        """How many ID and OOD detections have each distinct score, from the highest down."""
        first, second = (
            np.bincount(places, None if weights is None else weights[side.image], self.count)
            for places, side in zip(self.places, self.sides, strict=True)
        )
        return first[first + second > 0], second[first + second > 0]

    def metrics(self, weights: Array | None = None) -> dict[str, float | None]:
        """In percent; None if a side is empty."""
        inliers, outliers = self.counts(weights)
        if not inliers.any() or not outliers.any():
            return dict.fromkeys(METRICS)
        true, false = inliers.cumsum(), outliers.cumsum()
        # VOS's rule: the recall nearest to 95%, even if under it; of equals, the lowest cut.
        errors = np.abs(true[: np.flatnonzero(inliers)[-1] + 1] / true[-1] - 0.95)
        below = false[-1] - false + outliers / 2
        return {
            "fpr95": float(100 * false[len(errors) - 1 - errors[::-1].argmin()] / false[-1]),
            "auroc": float(100 * (inliers * below).sum() / true[-1] / false[-1]),
            "aupr": float(100 * (inliers * true / (true + false)).sum() / true[-1]),
        }

    def roc(self) -> list[float]:
        """The share of OOD detections that pass, where 0%, 1% and so on of the ID ones do."""
        true, false = (counts.cumsum() for counts in self.counts())
        if not len(true) or not true[-1] or not false[-1]:
            return []
        passing = false[np.searchsorted(100 * true, np.arange(101) * true[-1])] / false[-1]
        return [0.0, *passing[1:].round(4).tolist()]


def resamples(sizes: tuple[int, ...], count: int) -> Iterator[Array]:
    """How often each image is drawn. Each set of images is drawn from by itself."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield np.concatenate([np.bincount(rng.integers(n, size=n), minlength=n) for n in sizes])


def with_intervals(
    measure: Callable[[Array], Mapping[str, float | None]],
    sizes: tuple[int, ...],
    count: int = RESAMPLES,
) -> dict[str, Any]:
    """The figures on the images as they are, and under `intervals` their 95% ranges."""
    figures = measure(np.ones(sum(sizes), np.int64))
    drawn = [measure(weights) for weights in resamples(sizes, count)]
    intervals = {}
    for name, figure in figures.items():
        values = [value for own in drawn if (value := own[name]) is not None]
        usable = values and figure is not None
        intervals[name] = np.percentile(values, [2.5, 97.5]).tolist() if usable else None
    return {**figures, "intervals": intervals}
