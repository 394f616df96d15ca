"""Measures COCO's AP, and the precision and recall of the shown detections, class by class."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from evaluation.coco import IOUS, Matches, crowd_overlaps, match, precision_by_class
from util.structures import Array, ClassSplit, Detections, Sample, relabelled

Row = dict[str, Any]  # ap, ap50, precision and recall in percent, or None; objects; shown


class ClassReport:
    """Scores a detector of `task` on samples whose labels index `dataset_classes`.

    AP ranks all of `found`. Precision, recall and the confusion matrix count only `shown`, the
    detections that pass the display filter.
    """

    def __init__(
        self,
        samples: list[Sample],
        dataset_classes: ClassSplit,
        task: int,
        *,
        found: Sequence[Detections],
        shown: Sequence[Detections],
    ) -> None:
        self.classes, self.dataset_classes, self.task = found[0].classes, dataset_classes, task
        self.known, self.unknown = self.classes.known(task), self.classes.unknown
        self.background = self.unknown + 1
        self.dataset_labels = np.concatenate([s.labels[~s.difficult] for s in samples])
        samples = [
            replace(
                sample, labels=np.where(sample.labels < self.known, sample.labels, self.unknown)
            )
            for sample in relabelled(samples, dataset_classes, self.classes)
        ]
        self.curves = precision_by_class(samples, found)

        shown = [  # as predict.py writes them
            replace(detections, boxes=detections.boxes.clip(0, sample.size * 2))
            for sample, detections in zip(samples, shown, strict=True)
        ]
        self.matches = match(samples, shown, by_class=True, ious=IOUS[:1])
        self.is_found = _is_matched(self.matches)  # for each object
        self.confusion = self._confusion(samples, shown)

    def _confusion(self, samples: list[Sample], shown: list[Detections]) -> Array:
        """Returns the counts by true label (rows) and shown label, with background last.

        Right detections are matched first, so the diagonal holds exactly the true positives. The
        detections and objects that are left are then matched whatever their classes.
        """
        matches, background = self.matches, self.background
        is_wrong = (matches.target[0] < 0) & (crowd_overlaps(samples, shown) < IOUS[0])
        wrong_by_image = _by_image(is_wrong, matches.image, len(samples))
        missed_by_image = _by_image(~self.is_found, matches.object_image, len(samples))
        wrong = [item.select(keep) for item, keep in zip(shown, wrong_by_image, strict=True)]
        missed = [
            sample.select(~sample.difficult).select(keep)
            for sample, keep in zip(samples, missed_by_image, strict=True)
        ]
        confused = match(missed, wrong, by_class=False, ious=IOUS[:1])

        counts = np.zeros((background + 1, background + 1), np.int64)
        right_labels = matches.object_labels[self.is_found]
        true_labels = np.append(confused.object_labels, background)[confused.target[0]]
        np.add.at(counts, (right_labels, right_labels), 1)
        np.add.at(counts, (true_labels, confused.labels), 1)
        np.add.at(counts[:, background], confused.object_labels[~_is_matched(confused)], 1)
        return counts

    def row(self, labels: Sequence[int]) -> Row:
        """Returns the mean AP of these labels, and the precision and recall of their totals."""
        labels = list(labels)
        curves = [self.curves[label] for label in labels if label in self.curves]
        right = int(self.confusion[labels, labels].sum())
        objects = int(self.confusion[labels].sum())
        shown = int(self.confusion[:, labels].sum())
        # Where nobody has labelled the unknown objects, a shown one cannot be called wrong.
        is_unlabelled = labels == [self.unknown] and not objects
        return {
            "ap": 100 * fmean(curve.mean() for curve in curves) if curves else None,
            "ap50": 100 * fmean(curve[0].mean() for curve in curves) if curves else None,
            "precision": 100 * right / shown if shown and not is_unlabelled else None,
            "recall": 100 * right / objects if objects else None,
            "objects": objects,
            "shown": shown,
        }

    def _unknown_classes(self) -> dict[str, Row]:
        """Returns the recall of each class that the dataset names and the detector does not."""
        is_unknown = self.matches.object_labels == self.unknown
        rows = {}
        for label, name in enumerate(self.dataset_classes.names):
            is_found = self.is_found[is_unknown & (self.dataset_labels == label)]
            if len(is_found):
                rows[name] = {"recall": float(100 * is_found.mean()), "objects": len(is_found)}
        return rows

    def fields(self) -> dict[str, Any]:
        """Returns the report as its entry in `metrics.json`."""
        names = self.classes.names[: self.known]
        report = {
            "known": self.row(range(self.known)),
            "previous": self.row(range(self.classes.known(self.task - 1))),
            "current": self.row(self.classes.introduced(self.task)),
            "unknown": self.row([self.unknown]),
            "known_classes": {name: self.row([label]) for label, name in enumerate(names)},
            "unknown_classes": self._unknown_classes(),
        }
        return {"class_report": report}


def _is_matched(matches: Matches) -> Array:
    """Returns whether each object has a detection at the first IoU, as (M,)."""
    return np.isin(np.arange(len(matches.object_labels)), matches.target[0])


def _by_image(values: Array, image: Array, image_count: int) -> list[Array]:
    """Splits values that are in the order of their images into one array for each image."""
    return np.split(values, np.searchsorted(image, np.arange(1, image_count)))
