"""Computes COCO's matching and AP as pycocotools does for all areas, vectorised over images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from util.boxes import ioa, overlapping_pairs
from util.structures import Array, Detections, Sample

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """Holds the N detections and the M objects of some images, in the images' order."""

    image: Array  # (N,)
    labels: Array  # (N,)
    scores: Array  # (N,)
    target: Array  # (IoUs, N): the object that each detection is matched to, or -1
    object_image: Array  # (M,)
    object_labels: Array  # (M,)


def rank_in_group(groups: Array, scores: Array) -> Array:
    """Returns each score's rank among those of its group, from 0. Ties keep their order."""
    order = np.lexsort((-scores, groups))
    group_starts = np.searchsorted(groups[order], groups[order])
    rank = np.empty(len(groups), np.int64)
    rank[order] = np.arange(len(groups)) - group_starts
    return rank


def match(
    samples: Sequence[Sample], found: Sequence[Detections], by_class: bool, ious: Array = IOUS
) -> Matches:
    """Matches each detection, best first, to the unmatched object that it overlaps most.

    Crowds and difficult objects take no part.
    """
    samples = [sample.select(~sample.difficult) for sample in samples]
    object_image = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    object_labels = np.concatenate([sample.labels for sample in samples])
    objects = np.concatenate([sample.boxes for sample in samples], dtype=float)
    image = np.repeat(np.arange(len(found)), [len(detections) for detections in found])
    labels = np.concatenate([detections.labels for detections in found])
    boxes = np.concatenate([detections.boxes for detections in found], dtype=float)
    scores = np.concatenate([detections.scores for detections in found])

    # A detection can be matched only to an object with its key.
    keys, object_keys = image, object_image
    if by_class:
        stride = found[0].classes.unknown + 1
        keys, object_keys = image * stride + labels, object_image * stride + object_labels
    row, column, overlap = overlapping_pairs(boxes, keys, objects, object_keys)
    pair_rank = rank_in_group(keys, scores)[row]
    pairs = np.lexsort((-column, -overlap, pair_rank))

    # Each turn serves one detection of every key, so no two of them compete for an object.
    target = np.full((len(ious), len(boxes)), -1)
    taken = np.zeros((len(ious), len(objects)), bool)
    for turn in np.split(pairs, np.flatnonzero(np.diff(pair_rank[pairs])) + 1):
        for level, min_iou in enumerate(ious):
            free = turn[(overlap[turn] >= min_iou) & ~taken[level, column[turn]]]
            best = free[np.unique(row[free], return_index=True)[1]]
            target[level, row[best]] = column[best]
            taken[level, column[best]] = True
    return Matches(image, labels, scores, target, object_image, object_labels)


def crowd_overlaps(samples: Sequence[Sample], found: Sequence[Detections]) -> Array:
    """Returns the largest share of each detection that lies in a crowd of its class, as (N,)."""
    overlaps = []
    for sample, detections in zip(samples, found, strict=True):
        crowds = sample.select(sample.difficult)
        same_class = detections.labels[:, None] == crowds.labels
        inside = ioa(detections.boxes[:, None], crowds.boxes)
        overlaps.append((inside * same_class).max(1, initial=0))
    return np.concatenate(overlaps)


class PrecisionCurves:
    """Gives each class's curves for any weights of the images, such as a bootstrap's counts."""

    def __init__(self, matches: Matches, classes: int) -> None:
        self.matches, self.classes = matches, classes
        order = np.lexsort((-matches.scores, matches.labels))
        class_ends = np.searchsorted(matches.labels[order], np.arange(classes) + 1)
        self.rows = np.split(order, class_ends)  # each class's detections, best first
        self.hits = [  # for each class and IoU, the places of the matched ones among those
            [np.flatnonzero(targets >= 0) for targets in matches.target[:, rows]]
            for rows in self.rows
        ]

    def at(self, weights: Array) -> tuple[Array, Array]:
        """Returns the precision and the score, each as (classes with objects, IoUs, RECALLS)."""
        matches = self.matches
        objects = np.bincount(matches.object_labels, weights[matches.object_image], self.classes)
        present = np.flatnonzero(objects[: self.classes])
        precision, scores = np.zeros((2, len(present), len(matches.target), len(RECALLS)))
        for index, label in enumerate(present):
            rows = self.rows[label]
            row_weights = weights[matches.image[rows]]
            detected = row_weights.cumsum()
            for level, hits in enumerate(self.hits[label]):
                true = row_weights[hits].cumsum()
                interpolated = precision_envelope(true / np.maximum(detected[hits], 1))
                reached = np.searchsorted(true / objects[label], RECALLS)
                reached = reached[reached < len(hits)]
                precision[index, level, : len(reached)] = interpolated[reached]
                scores[index, level, : len(reached)] = matches.scores[rows[hits[reached]]]
            if len(rows):  # recall 0 is reached by the first detection, right or wrong
                scores[index, :, 0] = matches.scores[rows[0]]
        return precision, scores

    def mean_ap(self, weights: Array) -> float | None:
        """Returns the AP in percent over all IoUs and the classes with objects, if any has one."""
        precision, _ = self.at(weights)
        return float(100 * precision.mean()) if len(precision) else None

    def confidence_threshold(self, images: int) -> float | None:
        """Returns the OOD protocol's θ: the mean over the classes of the score at the best F1."""
        precision, scores = (values.mean(1) for values in self.at(np.ones(images)))
        f1 = 2 * precision * RECALLS / np.maximum(precision + RECALLS, 1e-300)
        best = scores[np.arange(len(f1)), f1.argmax(1)]
        return round(float(best[best != 0].mean()), 4) if best.any() else None


def precision_envelope(precision: Array) -> Array:
    """Returns, at each point of a curve, the highest precision at that recall or a higher one."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def precision_by_class(
    samples: Sequence[Sample], found: Sequence[Detections], ious: Array = IOUS
) -> dict[int, Array]:
    """Returns the interpolated precision of each label that has objects, as (IoUs, RECALLS).

    An unmatched detection that lies in a crowd of its class is neither right nor wrong.
    """
    matches = match(samples, found, by_class=True, ious=ious)
    in_crowd = crowd_overlaps(samples, found)
    label_count = found[0].classes.unknown + 1
    levels = []
    for target, min_iou in zip(matches.target, ious, strict=True):
        counted = (target >= 0) | (in_crowd < min_iou)
        level = matches._replace(
            image=matches.image[counted],
            labels=matches.labels[counted],
            scores=matches.scores[counted],
            target=target[None, counted],
        )
        precision, _ = PrecisionCurves(level, label_count).at(np.ones(len(samples)))
        levels.append(precision)
    labels = np.unique(matches.object_labels).tolist()
    return dict(zip(labels, np.concatenate(levels, 1), strict=True))


def ap50_by_class(samples: Sequence[Sample], found: Sequence[Detections]) -> dict[int, float]:
    """Returns the AP at IoU 0.5, in percent, of each label that has objects."""
    curves = precision_by_class(samples, found, IOUS[:1])
    return {label: float(100 * precision.mean()) for label, precision in curves.items()}
