"""Box arithmetic on NumPy corners."""

from typing import Any

import numpy as np

from util.structures import Array


def iou(first: Array, second: Array, inclusive: bool = False) -> Array:
    """Overlap of boxes that broadcast together. `inclusive` counts both end pixels, as VOC does."""
    end = 1.0 if inclusive else 0.0

    def area(low: Array, high: Array) -> Array:
        sides = np.maximum(high - low + end, 0)
        return np.asarray(sides[..., 0] * sides[..., 1])

    shared = area(
        np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    )
    union = area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))


def suppress(boxes: Array, max_iou: float, protected: int = 0) -> Array:
    """Greedy NMS over boxes in order of priority, as a mask. The first `protected` always stay."""
    overlaps = np.triu(iou(boxes[:, None], boxes[None]) > max_iou, 1)
    overlaps[:, :protected] = False
    keep = np.ones(len(boxes), bool)
    for index in np.flatnonzero(overlaps.any(1)):
        if keep[index]:
            keep &= ~overlaps[index]
    return keep


def corners(xywh: Array) -> Array:
    return np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], 1)


def corner_and_size(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)


def read_scores(values: list[Any]) -> Array:
    """(N,) from a file's "score" values. Raises ValueError for anything else."""
    return _numbers(values, (len(values),), "each score must be a number")


def read_boxes(rows: list[Any]) -> Array:
    """(N, 4) from a file's "bbox" values. Raises ValueError for anything else."""
    return _numbers(rows, (len(rows), 4), "each bbox must be four numbers: x, y, width and height")


def _numbers(values: list[Any], shape: tuple[int, ...], rule: str) -> Array:
    try:
        numbers = np.array(values, np.float64).reshape(shape)
    except (TypeError, ValueError):
        raise ValueError(rule) from None
    if not np.isfinite(numbers).all():
        raise ValueError(rule)
    return numbers
