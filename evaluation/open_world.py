"""Computes AP, U-Recall, WI and A-OSE at IoU 0.5, with the official evaluator's arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import harmonic_mean
from typing import Any, NamedTuple

import numpy as np

from evaluation.bootstrap import with_intervals
from evaluation.coco import precision_envelope, rank_in_group
from util.boxes import overlapping_pairs
from util.structures import Array, ClassSplit, Detections, Sample

RECALL_LEVELS = np.arange(11) * 0.1  # as published: 0.3, 0.6 and 0.7 lie just above those values
WILDERNESS_RECALL = 0.8
TO_VOC = (1, 1, 0, 0)  # VOC's pixels count from 1, and a box includes its last one
RESAMPLES = 100
WITH_INTERVALS = ("unknown_recall", "map_both", "unknown_recall_at_10", "unknown_ap")


class MatchResults(NamedTuple):
    """Holds the outcome of every detection, ordered by class and then by falling score."""

    labels: Array
    scores: Array
    true: Array
    false: Array  # a hit on a difficult object is neither true nor false
    on_unknown: Array  # whether it hits an unknown object
    target: Array  # the object that it hits, if that is not difficult; else -1
    rank: Array  # among its image's detections of its class
    positives: Array  # for each class, the number of objects to find


class Curve(NamedTuple):
    """Holds one class's running totals, from its best detection to its worst."""

    recall: Array
    precision: Array
    counted: Array  # true and false positives
    on_unknown: Array  # detections that hit an unknown object


def printf_round(values: Array, decimals: int) -> Array:
    """Rounds the exact binary values, as writing the official evaluator's text files does."""
    scaled = values * 10.0**decimals
    rounded = np.rint(scaled) / 10.0**decimals
    doubtful = np.abs(scaled % 1 - 0.5) < 1e-6
    rounded[doubtful] = [round(value, decimals) for value in values[doubtful].tolist()]
    return np.asarray(rounded)


def _best_hit(boxes: Array, keys: Array, objects: Array, object_keys: Array, iou: float) -> Array:
    """Returns the object with each box's key that it overlaps most, or -1 if none exceeds `iou`."""
    row, column, overlap = overlapping_pairs(boxes, keys, objects, object_keys, inclusive=True)
    order = np.flatnonzero(overlap > iou)
    order = order[np.argsort(-overlap[order], kind="stable")]
    hit_rows, best = np.unique(row[order], return_index=True)
    hits = np.full(len(boxes), -1)
    hits[hit_rows] = column[order[best]]
    return hits


def match_detections(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    known: int,
    unknown: int,
    iou: float = 0.5,
) -> MatchResults:
    """Matches detections to objects by VOC's rule. Objects from label `known` on are unknown.

    An image that is listed twice counts its objects twice, but each can be found only once.
    """
    distinct = list({sample.id: sample for sample in samples}.values())
    image_of_id = {sample.id: index for index, sample in enumerate(distinct)}
    image_of_line = np.array([image_of_id[sample.id] for sample in samples])
    stride = unknown + 1

    objects = np.concatenate([sample.boxes for sample in distinct], dtype=np.float64) + TO_VOC
    object_image = np.repeat(np.arange(len(distinct)), [len(s.labels) for s in distinct])
    object_labels = np.concatenate([sample.labels for sample in distinct])
    object_labels = np.where(object_labels < known, object_labels, unknown)
    object_keys = object_image * stride + object_labels
    difficult = np.concatenate([sample.difficult for sample in distinct])
    times_listed = np.bincount(image_of_line)[object_image]
    positives = np.bincount(object_labels, times_listed * ~difficult, stride)

    line = np.repeat(np.arange(len(samples)), [len(detections) for detections in found])
    labels = np.concatenate([detections.labels for detections in found])
    scores = np.concatenate([detections.scores for detections in found], dtype=np.float64)
    boxes = np.concatenate([detections.boxes for detections in found], dtype=np.float64)
    rank = rank_in_group(line * stride + labels, scores)
    boxes, scores = printf_round(boxes + TO_VOC, 1), printf_round(scores, 3)
    order = np.lexsort((rank, line, -scores, labels))
    image, labels, boxes = image_of_line[line[order]], labels[order], boxes[order]

    hit = _best_hit(boxes, image * stride + labels, objects, object_keys, iou)
    unknown_hit = _best_hit(boxes, image * stride + unknown, objects, object_keys, iou)
    ignored = np.append(difficult, False)[hit]  # -1 reads the appended value
    target = np.where(ignored, -1, hit)
    is_first = np.zeros(len(hit), bool)
    is_first[np.unique(target, return_index=True)[1]] = True
    true = is_first & (target >= 0)
    return MatchResults(
        labels=labels,
        scores=scores[order],
        true=true,
        false=~true & ~ignored,
        on_unknown=unknown_hit >= 0,
        target=target,
        rank=rank[order],
        positives=positives,
    )


def _curve(matches: MatchResults, label: int) -> Curve:
    rows = slice(*np.searchsorted(matches.labels, [label, label + 1]))
    true = matches.true[rows].cumsum()
    counted = true + matches.false[rows].cumsum()
    return Curve(
        recall=true / max(matches.positives[label], 1),
        precision=true / np.maximum(counted, 1),
        counted=counted,
        on_unknown=matches.on_unknown[rows].cumsum(),
    )


def ap_by_class(matches: MatchResults, labels: Sequence[int]) -> dict[int, float]:
    """Returns VOC 2007's 11-point AP of each label, in percent."""
    ap = {}
    for label in labels:
        curve = _curve(matches, label)
        interpolated = np.append(precision_envelope(curve.precision), 0)
        ap[label] = float(100 * interpolated[np.searchsorted(curve.recall, RECALL_LEVELS)].mean())
    return ap


def _unknown_recall(matches: MatchResults, unknown: int, top: float = np.inf) -> float | None:
    """Returns the percentage of unknown objects that an image's `top` unknown detections hit."""
    total = float(matches.positives[unknown])
    hits = (matches.labels == unknown) & (matches.rank < top) & (matches.target >= 0)
    return 100 * len(np.unique(matches.target[hits])) / total if total else None


def _wilderness_impact(matches: MatchResults, known: int) -> float:
    """Returns the share of known detections that hit unknown objects, at a recall near 0.8."""
    on_unknown = counted = 0
    for label in range(known):
        curve = _curve(matches, label)
        if len(curve.recall):
            nearest = np.abs(curve.recall - WILDERNESS_RECALL).argmin()
            on_unknown += int(curve.on_unknown[nearest])
            counted += int(curve.counted[nearest])
    return on_unknown / max(counted, 1)


def _metrics(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: ClassSplit,
    task: int,
    published: bool,
) -> dict[str, Any]:
    previous, known, unknown = classes.known(task - 1), classes.known(task), classes.unknown
    matches = match_detections(samples, found, known, unknown)
    ap = ap_by_class(matches, [*range(known), unknown])
    scored = (matches.positives > 0) | published

    def mean_ap(start: int, stop: int) -> float | None:
        values = [ap[label] for label in range(start, stop) if scored[label]]
        return float(np.mean(values)) if values else None

    u_recall, map_both = _unknown_recall(matches, unknown), mean_ap(0, known)
    harmonic = None
    if u_recall is not None and map_both is not None:
        harmonic = harmonic_mean([u_recall, map_both])
    return {
        "map_previous": mean_ap(0, previous),
        "map_current": mean_ap(previous, known),
        "map_both": map_both,
        "unknown_recall": u_recall,
        "unknown_recall_at_10": _unknown_recall(matches, unknown, top=10),
        "unknown_ap": None if u_recall is None else ap[unknown],
        "harmonic_mean": harmonic,
        "wilderness_impact": _wilderness_impact(matches, known),
        "open_set_errors": int((matches.on_unknown & (matches.labels < known)).sum()),
        "ap_per_class": {
            classes.names[label]: ap[label] if scored[label] else None for label in range(known)
        },
    }


def _rows_by_source(samples: Sequence[Sample]) -> dict[str, Array]:
    sources = np.array([sample.source for sample in samples])
    return {name: np.flatnonzero(sources == name) for name in dict.fromkeys(sources.tolist())}


def evaluate(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: ClassSplit,
    task: int,
    published: bool = True,
) -> dict[str, Any]:
    """Returns the open-world fields of `metrics.json`, with None for those that are undefined.

    A class without objects has no AP, but the `published` protocol counts it as 0.
    """
    metrics = _metrics(samples, found, classes, task, published)
    by_source = {}
    for source, rows in _rows_by_source(samples).items():
        if len(rows) == len(samples):
            by_source[source] = metrics
        else:
            source_samples = [samples[row] for row in rows]
            source_found = [found[row] for row in rows]
            by_source[source] = _metrics(source_samples, source_found, classes, task, published)
    return metrics | {"by_source": by_source}


def intervals(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: ClassSplit,
    task: int,
    published: bool = True,
) -> dict[str, dict[str, list[float] | None]]:
    """Returns the main metrics' 95% bootstrap intervals over each source's images."""

    def measure(rows: Array, counts: Array) -> dict[str, float | None]:
        drawn = rows.repeat(counts).tolist()
        # New ids, or an image that is drawn twice would count as one that is listed twice.
        copies = [replace(samples[row], id=str(index)) for index, row in enumerate(drawn)]
        metrics = _metrics(copies, [found[row] for row in drawn], classes, task, published)
        return {name: metrics[name] for name in WITH_INTERVALS}

    return {
        source: with_intervals(partial(measure, rows), (len(rows),), RESAMPLES)["intervals"]
        for source, rows in _rows_by_source(samples).items()
    }
