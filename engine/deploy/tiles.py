"""Cutting large images and panoramas into tiles, and joining what is found in them.

An image's span is the number of its pixels that become the short side of the model's input. A
window is the corners of a tile, or of the whole image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import NamedTuple, Self

import numpy as np

from datasets.transforms import ImageConfig
from engine.config.common import Tiles
from util.boxes import ioa, iou, xyxy_to_xywh
from util.structures import MAX_BOXES, Array, Detections, Sample

Size = tuple[int, int]  # width, height

# How many times more than the training images an image may shrink before it is tiled.
PANORAMA_SHRINKAGE = 2
LARGE_SHRINKAGE = 2.8  # so that at `laptop`'s size, 1080p video never is
OVERLAP = 0.2  # of a tile's short side
MAX_TILES = 100
SAME_IOU = 0.5


def span_of(size: Size, images: ImageConfig) -> float:
    """Returns the image's short side, or more if the limit on the long side shrinks it further."""
    return max(min(size), max(size) * images.short_side / images.long_side)


def _sides(boxes: Array) -> Array:
    return np.asarray(np.sqrt(xyxy_to_xywh(boxes)[:, 2:].clip(0).prod(1)))


class TrainingSizes(NamedTuple):
    """Says how large the training images and their objects were."""

    span: float  # nine in ten images had at most this
    object_side: float  # 99 in 100 objects had at most this, as a share of the span

    @classmethod
    def of(cls, samples: Sequence[Sample], known: int, images: ImageConfig) -> Self | None:
        """Measures the samples, or returns None if they hold no known object."""
        spans = [span_of(sample.size, images) for sample in samples]
        sides = [
            side / span
            for sample, span in zip(samples, spans, strict=True)
            for side in _sides(sample.only(range(known)).boxes)
        ]
        if not sides:
            return None
        return cls(float(np.quantile(spans, 0.9)), float(np.quantile(sides, 0.99)))


@dataclass(frozen=True)
class Tiling:
    """Chooses the windows through which the model sees an image, in up to two passes."""

    images: ImageConfig
    training: TrainingSizes | None
    mode: Tiles

    def first_pass(self, size: Size) -> Array:
        """Returns the whole image, or a row of tiles along a panorama, as (N, 4)."""
        span = max(min(size), self._training_span)
        if self.mode == "never" or self._shrinkage(size, span) < PANORAMA_SHRINKAGE:
            return np.array([[0, 0, *size]])
        return self._grid(size, span)

    def second_pass(self, size: Size, known_boxes: Array) -> Array:
        """Returns tiles at the scale of training, or none, given the first pass's known objects.

        If those cover more pixels than any did in training, the image is a finer picture of a like
        scene, and needs no tiles. Their share of the image would mislead: the small ones go unseen.
        """
        window, span = tuple(self.first_pass(size)[0, 2:]), self._training_span
        if self.mode == "always":
            is_needed = self._shrinkage(window, span) > 1 + OVERLAP
        elif self.mode == "auto" and self.training:
            side = np.median(_sides(known_boxes)) if len(known_boxes) else 0
            is_small = side < self.training.object_side * span
            is_needed = bool(is_small) and self._shrinkage(window, span) > LARGE_SHRINKAGE
        else:
            is_needed = False
        return self._grid(size, span) if is_needed else np.zeros((0, 4), int)

    @property
    def _training_span(self) -> float:
        return self.training.span if self.training else self.images.short_side

    def _shrinkage(self, size: Size, span: float) -> float:
        """Returns how much more the image shrinks than one of this span, or than not at all."""
        return span_of(size, self.images) / max(span, self.images.short_side)

    def _grid(self, size: Size, span: float) -> Array:
        """Returns equal, overlapping tiles of this span, or larger ones if they are too many."""
        long, short = round(span * self.images.long_side / self.images.short_side), round(span)
        tile = np.minimum((long, short) if size[0] >= size[1] else (short, long), size)
        counts = 1 + np.ceil((size - tile) / np.maximum(tile - OVERLAP * span, 1)).astype(int)
        if math.prod(counts) > MAX_TILES:
            return self._grid(size, 1.1 * span)
        starts = (np.linspace(0, *axis).round() for axis in zip(size - tile, counts, strict=True))
        corners = np.array(list(product(*starts)), int)
        return np.hstack([corners, corners + tile])


def too_large_for(tile: Array, found: Detections) -> Detections:
    """Returns the detections that tiles of this size would mostly show in pieces."""
    sides = xyxy_to_xywh(found.boxes)[:, 2:]
    return found.select((sides > (tile[2:] - tile[:2]) / 2).any(1))


def best_windows(boxes: Array, windows: Array) -> Array:
    """Returns for each box the index of the smallest window that holds the most of it."""
    shares = ioa(boxes[:, None], windows).round(2)
    return np.asarray(
        np.where(shares < shares.max(1, keepdims=True), np.inf, _sides(windows)).argmin(1)
    )


def merge(windows: Array, found: Sequence[Detections]) -> Detections:
    """Joins the windows' detections: pieces become whole objects, and duplicates are dropped."""
    if len(found) == 1:
        return found[0]
    overlaps = iou(windows[:, None], windows)
    pairs = [pair for pair in permutations(range(len(windows)), 2) if overlaps[pair] > 0]
    found = list(found)
    for this, other in pairs + pairs[::-1]:  # there and back, for an object across many tiles
        found[this] = _completed(found[this], windows[this], found[other], windows[other])
    kept = [np.ones(len(part), bool) for part in found]
    for this, other in pairs:
        first, second = found[this], found[other]
        is_worse = (np.less_equal if this > other else np.less)(
            first.scores[:, None], second.scores
        )
        is_same = iou(first.boxes[:, None], second.boxes) > SAME_IOU
        kept[this] &= ~(is_same & is_worse & (first.labels[:, None] == second.labels)).any(1)
    joined = found[0].joined(found[1:]).select(np.concatenate(kept))
    return joined.select(np.argsort(-joined.scores, kind="stable")[:MAX_BOXES])


def _completed(
    found: Detections, window: Array, neighbour: Detections, neighbour_window: Array
) -> Detections:
    """Extends each box that the window cuts by the neighbour's box of the same object.

    Two boxes are of one object if they agree in the part of the image that both windows show.
    """
    if not len(neighbour):
        return found
    low = np.tile(np.maximum(window, neighbour_window)[:2], 2)
    high = np.tile(np.minimum(window, neighbour_window)[2:], 2)
    agreement = iou(found.boxes.clip(low, high)[:, None], neighbour.boxes.clip(low, high))
    is_credible = neighbour.scores >= found.scores[:, None] / 2
    votes = agreement * neighbour.scores * (is_credible & (agreement > SAME_IOU))
    partners = neighbour.boxes[votes.argmax(1)]
    is_cut = votes.any(1) & (ioa(partners, window) < 0.95)
    starts, ends = np.minimum(found.boxes, partners), np.maximum(found.boxes, partners)
    wholes = np.hstack([starts[:, :2], ends[:, 2:]])
    return replace(found, boxes=np.where(is_cut[:, None], wholes, found.boxes))
