"""Bootstrap intervals over images, for any metric that takes a weight for each image."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from util.structures import Array

RESAMPLES = 500


def resamples(sizes: tuple[int, ...], count: int) -> Iterator[Array]:
    """Yields how often each image is drawn. `sizes` are those of sets that are resampled apart."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield np.concatenate([np.bincount(rng.integers(n, size=n), minlength=n) for n in sizes])


def with_intervals(
    measure: Callable[[Array], Mapping[str, float | None]],
    sizes: tuple[int, ...],
    count: int = RESAMPLES,
) -> dict[str, Any]:
    """Returns the figures on the images as they are, and under `intervals` their 95% intervals."""
    figures = measure(np.ones(sum(sizes), np.int64))
    resampled = [measure(weights) for weights in resamples(sizes, count)]
    intervals = {}
    for name, figure in figures.items():
        values = [value for result in resampled if (value := result[name]) is not None]
        is_defined = values and figure is not None
        intervals[name] = np.percentile(values, [2.5, 97.5]).tolist() if is_defined else None
    return {**figures, "intervals": intervals}
