"""AP, U-Recall, WI and A-OSE at IoU 0.5, with the official evaluator's arithmetic, vectorised."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import harmonic_mean
from typing import Any, NamedTuple

import numpy as np

from evaluation.roc import with_intervals
from util.boxes import overlapping_pairs
from util.structures import Array, ClassSplit, Detections, Sample

RECALL_LEVELS = np.arange(11) * 0.1  # as published: 0.3, 0.6 and 0.7 lie just above those values
TO_VOC = (1, 1, 0, 0)
RESAMPLES = 100
WITH_INTERVALS = ("unknown_recall", "map_both", "unknown_recall_at_10", "unknown_ap")


class MatchResults(NamedTuple):
    """Of all detections, ordered by class and then by falling score."""

    labels: Array
    scores: Array
    true: Array
    false: Array  # a hit on a difficult object is neither
    on_unknown: Array  # hits an unknown object
    target: Array  # the object that it hits, if that is not difficult; else -1
    rank: Array  # among its image's detections of its class
    positives: Array  # for each class, the objects to find


def printf_round(values: Array, decimals: int) -> Array:
    """Round the exact binary value, as the official evaluator's text files do."""
    scaled = values * 10.0**decimals
    rounded = np.rint(scaled) / 10.0**decimals
    doubtful = np.abs(scaled % 1 - 0.5) < 1e-6
    rounded[doubtful] = [round(value, decimals) for value in values[doubtful].tolist()]
    return np.asarray(rounded)


def _best_hit(boxes: Array, keys: Array, objects: Array, object_keys: Array, iou: float) -> Array:
    """For each box, the object with its key that it overlaps most, if by over `iou`; else -1."""
    row, other, overlap = overlapping_pairs(boxes, keys, objects, object_keys, inclusive=True)
    order = np.flatnonzero(overlap > iou)
    order = order[np.argsort(-overlap[order], kind="stable")]
    hit_rows, best = np.unique(row[order], return_index=True)
    hits = np.full(len(boxes), -1)
    hits[hit_rows] = other[order[best]]
    return hits


def match_detections(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    known: int,
    unknown: int,
    iou: float = 0.5,
) -> MatchResults:
    """An image that is listed twice counts its objects twice, but each can be found only once."""
    distinct = list({sample.id: sample for sample in samples}.values())
    place = {sample.id: index for index, sample in enumerate(distinct)}
    places = np.array([place[sample.id] for sample in samples])
    objects = np.concatenate([sample.boxes for sample in distinct]).astype(np.float64) + TO_VOC
    object_image = np.repeat(np.arange(len(distinct)), [len(s.labels) for s in distinct])
    object_labels = np.concatenate([sample.labels for sample in distinct])
    object_labels = np.where(object_labels < known, object_labels, unknown)
    difficult = np.concatenate([sample.difficult for sample in distinct])
    counted = np.bincount(places)[object_image] * ~difficult
    positives = np.bincount(object_labels, counted, unknown + 1)

    line = np.repeat(np.arange(len(samples)), [len(item) for item in found])
    labels = np.concatenate([item.labels for item in found])
    exact_scores = np.concatenate([item.scores for item in found]).astype(np.float64)
    boxes = np.concatenate([item.boxes for item in found]).astype(np.float64)
    boxes, scores = printf_round(boxes + TO_VOC, 1), printf_round(exact_scores, 3)
    within = np.lexsort((-exact_scores, labels, line))
    group = (line * (unknown + 1) + labels)[within]
    rank = np.empty(len(line), np.int64)
    rank[within] = np.arange(len(line)) - np.searchsorted(group, group)
    order = np.lexsort((rank, line, -scores, labels))
    image, labels, boxes = places[line[order]], labels[order], boxes[order]

    object_keys = object_image * (unknown + 1) + object_labels
    hit = _best_hit(boxes, image * (unknown + 1) + labels, objects, object_keys, iou)
    on_unknown = _best_hit(boxes, image * (unknown + 1) + unknown, objects, object_keys, iou) >= 0
    ignored = np.append(difficult, False)[hit]
    target = np.where(ignored, -1, hit)
    true = np.zeros(len(hit), bool)
    true[np.unique(target, return_index=True)[1]] = True
    true &= target >= 0
    return MatchResults(
        labels, scores[order], true, ~true & ~ignored, on_unknown, target, rank[order], positives
    )


def _curve(verdicts: MatchResults, label: int) -> tuple[slice, Array, Array, Array]:
    """A class's rows, and down them its recall, judged detections and precision."""
    rows = slice(*np.searchsorted(verdicts.labels, [label, label + 1]))
    true = verdicts.true[rows].cumsum()
    judged = true + verdicts.false[rows].cumsum()
    return rows, true / max(verdicts.positives[label], 1), judged, true / np.maximum(judged, 1)


def ap_by_class(verdicts: MatchResults, labels: Sequence[int]) -> dict[int, float]:
    ap = {}
    for label in labels:
        _, recall, _, precision = _curve(verdicts, label)
        best_from = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
        ap[label] = float(100 * best_from[np.searchsorted(recall, RECALL_LEVELS)].mean())
    return ap


def _metrics(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: ClassSplit,
    task: int,
    published: bool,
) -> dict[str, Any]:
    previous, known, unknown = classes.known(task - 1), classes.known(task), classes.unknown
    verdicts = match_detections(samples, found, known, unknown)
    ap = ap_by_class(verdicts, [*range(known), unknown])
    errors_at_cut = judged_at_cut = 0
    for label in range(known):
        rows, recall, judged, _ = _curve(verdicts, label)
        if len(recall):
            cut = np.abs(recall - 0.8).argmin()
            errors_at_cut += int(verdicts.on_unknown[rows][: cut + 1].sum())
            judged_at_cut += int(judged[cut])

    scored = (verdicts.positives > 0) | published

    def mean_ap(start: int, stop: int) -> float | None:
        values = [ap[label] for label in range(start, stop) if scored[label]]
        return float(np.mean(values)) if values else None

    def unknown_recall(best: float) -> float | None:
        chosen = (verdicts.labels == unknown) & (verdicts.rank < best) & (verdicts.target >= 0)
        total = float(verdicts.positives[unknown])
        return 100 * len(np.unique(verdicts.target[chosen])) / total if total else None

    u_recall, map_both = unknown_recall(np.inf), mean_ap(0, known)
    return {
        "map_previous": mean_ap(0, previous),
        "map_current": mean_ap(previous, known),
        "map_both": map_both,
        "unknown_recall": u_recall,
        "unknown_recall_at_10": unknown_recall(10),
        "unknown_ap": None if u_recall is None else ap[unknown],
        "harmonic_mean": None
        if u_recall is None or map_both is None
        else harmonic_mean([u_recall, map_both]),
        "wilderness_impact": errors_at_cut / max(judged_at_cut, 1),
        "open_set_errors": int((verdicts.on_unknown & (verdicts.labels < known)).sum()),
        "ap_per_class": {
            classes.names[label]: ap[label] if scored[label] else None for label in range(known)
        },
    }


def evaluate(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: ClassSplit,
    task: int,
    published: bool = True,
) -> dict[str, Any]:
    """The fields of `metrics.json`, for each sample's detections. Undefined ones are None. A class
    with no object has none, but the `published` protocol counts its AP as 0."""
    metrics = _metrics(samples, found, classes, task, published)
    by_source = {}
    for source in dict.fromkeys(sample.source for sample in samples):
        rows = [row for row, sample in enumerate(samples) if sample.source == source]
        by_source[source] = (
            metrics
            if len(rows) == len(samples)
            else _metrics(
                [samples[row] for row in rows],
                [found[row] for row in rows],
                classes,
                task,
                published,
            )
        )
    return metrics | {"by_source": by_source}


def intervals(
    samples: Sequence[Sample],
    found: Sequence[Detections],
    classes: ClassSplit,
    task: int,
    published: bool = True,
) -> dict[str, dict[str, list[float] | None]]:
    """95% bootstrap intervals over each source's images."""

    def measure(rows: Array, counts: Array) -> dict[str, float | None]:
        drawn = rows.repeat(counts).tolist()
        copies = [replace(samples[row], id=str(place)) for place, row in enumerate(drawn)]
        metrics = _metrics(copies, [found[row] for row in drawn], classes, task, published)
        return {name: metrics[name] for name in WITH_INTERVALS}

    sources = np.array([sample.source for sample in samples])
    by_source = {name: np.flatnonzero(sources == name) for name in dict.fromkeys(sources.tolist())}
    return {
        name: with_intervals(partial(measure, rows), (len(rows),), RESAMPLES)["intervals"]
        for name, rows in by_source.items()
    }
