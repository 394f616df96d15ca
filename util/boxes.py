"""Box arithmetic on NumPy corners."""

from typing import Any

import numpy as np

from util.structures import Array

PAIRS_AT_ONCE = 2**20


def iou(first: Array, second: Array, inclusive: bool = False) -> Array:
    """Returns the IoU of boxes that broadcast together. `inclusive` counts both end pixels."""
    end = 1.0 if inclusive else 0.0

    def area(low: Array, high: Array) -> Array:
        sides = np.maximum(high - low + end, 0)
        return np.asarray(sides[..., 0] * sides[..., 1])

    shared = area(
        np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    )
    union = area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))


def ioa(parts: Array, wholes: Array) -> Array:
    """Returns the share of each part's area inside a whole, for boxes that broadcast together."""
    low = np.maximum(parts[..., :2], wholes[..., :2])
    high = np.minimum(parts[..., 2:], wholes[..., 2:])
    areas = (parts[..., 2:] - parts[..., :2]).prod(-1)
    return np.asarray((high - low).clip(0).prod(-1) / areas.clip(1e-12))


def overlapping_pairs(
    boxes: Array, keys: Array, objects: Array, object_keys: Array, inclusive: bool = False
) -> tuple[Array, Array, Array]:
    """Returns the box, the object and the IoU of each pair that shares a key and has IoU >= 0.5.

    The pairs are in order of box and then of object.
    """
    by_key = np.argsort(object_keys, kind="stable")
    first, end = (np.searchsorted(object_keys[by_key], keys, side) for side in ("left", "right"))
    pairs, chunks = [], max(1, int((end - first).sum()) // PAIRS_AT_ONCE)
    for rows in np.array_split(np.flatnonzero(end > first), chunks):
        counts = (end - first)[rows]
        row = np.repeat(rows, counts)
        starts = np.repeat(first[rows] - counts.cumsum() + counts, counts)
        other = by_key[np.arange(len(row)) + starts]
        overlap = iou(boxes[row], objects[other], inclusive)
        pairs.append([values[overlap >= 0.5] for values in (row, other, overlap)])
    row, other, overlap = map(np.concatenate, zip(*pairs, strict=True))
    return row, other, overlap


def nms_mask(boxes: Array, max_iou: float, protected: int = 0) -> Array:
    """Returns which boxes greedy NMS keeps, given best first. The first `protected` always stay."""
    overlaps = np.triu(iou(boxes[:, None], boxes[None]) > max_iou, 1)
    overlaps[:, :protected] = False
    keep = np.ones(len(boxes), bool)
    for index in np.flatnonzero(overlaps.any(1)):
        if keep[index]:
            keep &= ~overlaps[index]
    return keep


def xywh_to_xyxy(xywh: Array) -> Array:
    return np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], 1)


def xyxy_to_xywh(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)


def sort_corners(boxes: Array) -> Array:
    """Returns (N, 4) corners with the top left one first."""
    first, second = boxes[:, :2], boxes[:, 2:]
    return np.hstack([np.minimum(first, second), np.maximum(first, second)])


def enclosing_box(coordinates: Any) -> Array:
    """Returns the corners around points, given as pairs or as x, y, x, y. Raises ValueError."""
    points = np.array(coordinates, np.float64).reshape(-1, 2)
    if not len(points) or not np.isfinite(points).all():
        raise ValueError("a shape has no finite points")
    return np.concatenate([points.min(0), points.max(0)])


def rotated_box(box: Array, degrees: float) -> Array:
    """Returns the corners around a box that is rotated about its centre."""
    cos, sin = np.abs(np.cos(np.radians(degrees))), np.abs(np.sin(np.radians(degrees)))
    centre, half = (box[:2] + box[2:]) / 2, np.abs(box[2:] - box[:2]) / 2
    reach = cos * half + sin * half[::-1]
    return np.concatenate([centre - reach, centre + reach])


def read_scores(values: list[Any]) -> Array:
    """Returns a file's "score" values as (N,), or raises ValueError."""
    return _numbers(values, (len(values),), "each score must be a number")


def read_boxes(rows: list[Any]) -> Array:
    """Returns a file's "bbox" values as (N, 4), or raises ValueError."""
    return _numbers(rows, (len(rows), 4), "each bbox must be four numbers: x, y, width and height")


def _numbers(values: list[Any], shape: tuple[int, ...], rule: str) -> Array:
    try:
        numbers = np.array(values, np.float64).reshape(shape)
    except (TypeError, ValueError):
        raise ValueError(rule) from None
    if not np.isfinite(numbers).all():
        raise ValueError(rule)
    return numbers
