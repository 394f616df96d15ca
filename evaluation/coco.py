"""COCO's matching and AP, with pycocotools' arithmetic for all areas, vectorised over images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from util.boxes import ioa, overlapping_pairs
from util.structures import Array, Detections, Sample

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """All detections and objects of some images, in order."""

    image: Array  # (N,)
    labels: Array  # (N,)
    scores: Array  # (N,)
    target: Array  # (IoUs, N): the object that each detection takes, or -1
    object_image: Array  # (M,)
    object_labels: Array  # (M,)


def match(
    samples: Sequence[Sample], found: Sequence[Detections], by_class: bool, ious: Array = IOUS
) -> Matches:
    """One to one: best first, each detection takes the free object that it overlaps most.
    Objects marked difficult (crowds) take no part."""
    samples = [sample.select(~sample.difficult) for sample in samples]
    image = np.repeat(np.arange(len(found)), [len(own) for own in found])
    object_image = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    labels, object_labels = (np.concatenate([x.labels for x in side]) for side in (found, samples))
    boxes, objects = (
        np.concatenate([x.boxes for x in side], dtype=float) for side in (found, samples)
    )
    scores, stride = np.concatenate([own.scores for own in found]), found[0].classes.unknown + 1
    keys = image * stride + labels * by_class
    row, other, overlap = overlapping_pairs(
        boxes, keys, objects, object_image * stride + object_labels * by_class
    )
    order = np.lexsort((-scores, keys))
    rank = np.empty(len(keys), np.int64)
    rank[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])

    # Each turn serves one detection of every image and class, so they never compete.
    target, taken = np.full((len(ious), len(keys)), -1), np.zeros((len(ious), len(objects)), bool)
    pairs = np.lexsort((-other, -overlap, rank[row]))
    for turn in np.split(pairs, np.flatnonzero(np.diff(rank[row][pairs])) + 1):
        for level, least in enumerate(ious):
            free = turn[(overlap[turn] >= least) & ~taken[level, other[turn]]]
            best = free[np.unique(row[free], return_index=True)[1]]
            target[level, row[best]], taken[level, other[best]] = other[best], True
    return Matches(image, labels, scores, target, object_image, object_labels)


class PrecisionCurves:
    """Each class's curves, for any weights of the images: a bootstrap repeats and drops some."""

    def __init__(self, matches: Matches, classes: int) -> None:
        self.matches, self.classes = matches, classes
        order = np.lexsort((-matches.scores, matches.labels))
        self.rows = np.split(order, np.searchsorted(matches.labels[order], np.arange(classes) + 1))
        self.hits = [
            [np.flatnonzero(t >= 0) for t in matches.target[:, rows]] for rows in self.rows
        ]

    def at(self, weights: Array) -> tuple[Array, Array]:
        """Precision and score, as (classes with objects, IoUs, recalls)."""
        matches = self.matches
        objects = np.bincount(matches.object_labels, weights[matches.object_image], self.classes)
        present = np.flatnonzero(objects[: self.classes])
        precision, scores = np.zeros((2, len(present), len(matches.target), len(RECALLS)))
        for index, label in enumerate(present):
            rows = self.rows[label]
            own = weights[matches.image[rows]]
            judged = own.cumsum()
            for level, hits in enumerate(self.hits[label]):
                true = own[hits].cumsum()
                best_from = np.maximum.accumulate((true / np.maximum(judged[hits], 1))[::-1])[::-1]
                reached = np.searchsorted(true / objects[label], RECALLS)
                reached = reached[reached < len(hits)]
                precision[index, level, : len(reached)] = best_from[reached]
                scores[index, level, : len(reached)] = matches.scores[rows[hits[reached]]]
            scores[index, :, :1] = matches.scores[
                rows[:1]
            ].sum()  # the first detection has recall 0
        return precision, scores

    def mean_ap(self, weights: Array) -> float | None:
        precision, _ = self.at(weights)
        return float(100 * precision.mean()) if len(precision) else None

    def confidence_threshold(self, images: int) -> float | None:
        """The protocol's θ: the mean over classes of the score at the best F1."""
        precision, scores = (values.mean(1) for values in self.at(np.ones(images)))
        f1 = 2 * precision * RECALLS / np.maximum(precision + RECALLS, 1e-300)
        best = scores[np.arange(len(f1)), f1.argmax(1)]
        return round(float(best[best != 0].mean()), 4) if best.any() else None


def ap50_by_class(samples: Sequence[Sample], found: Sequence[Detections]) -> dict[int, float]:
    """Of the classes with objects. A detection that hits none, but lies in a crowd of its class, is
    left out."""
    hits = np.split(
        match(samples, found, True, IOUS[:1]).target[0] >= 0, np.cumsum([*map(len, found)])
    )
    judged = []
    for sample, own, hit in zip(samples, found, hits, strict=False):
        crowds = sample.select(sample.difficult)
        inside = ioa(own.boxes[:, None], crowds.boxes) >= IOUS[0]
        judged.append(own.select(hit | ~(inside & (own.labels[:, None] == crowds.labels)).any(1)))
    matches = match(samples, judged, True, IOUS[:1])
    precision, _ = PrecisionCurves(matches, found[0].classes.unknown).at(np.ones(len(samples)))
    labels = np.unique(matches.object_labels).tolist()
    return dict(zip(labels, (100 * precision.mean((1, 2))).tolist(), strict=True))
