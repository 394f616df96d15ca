"""The metrics of class-incremental (iOD) and open-vocabulary (OCA) detection."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from evaluation.coco import ap50_by_class
from evaluation.open_world import ap_by_class, match_detections
from util.structures import ClassSplit, Detections, Sample


def _mean(ap: Mapping[int, float], labels: range) -> float | None:
    """Returns the mean AP of those of the classes that the images show."""
    values = [ap[label] for label in labels if label in ap]
    return fmean(values) if values else None


def incremental_metrics(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: ClassSplit
) -> dict[str, Any]:
    """Returns VOC 2007's 11-point AP at IoU 0.5 and 0.75, of all, old and new classes."""
    metrics: dict[str, Any] = {}
    num_classes = classes.unknown
    for iou in (50, 75):
        matches = match_detections(samples, detections, num_classes, num_classes, iou / 100)
        ap = ap_by_class(matches, [c for c in range(num_classes) if matches.positives[c]])
        metrics[f"map{iou}"] = _mean(ap, range(num_classes))
        metrics[f"map{iou}_old"] = _mean(ap, classes.introduced(1))
        metrics[f"map{iou}_new"] = _mean(ap, classes.introduced(2))
        metrics[f"ap{iou}_per_class"] = {n: ap.get(c) for c, n in enumerate(classes.names)}
    return metrics


def vocabulary_metrics(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: ClassSplit
) -> dict[str, Any]:
    """Returns COCO's AP at IoU 0.5, of the novel, the base and all scored classes."""
    ap, scored = ap50_by_class(samples, detections), range(classes.known(2))
    return {
        "ap_novel": _mean(ap, classes.introduced(2)),
        "ap_base": _mean(ap, classes.introduced(1)),
        "ap_all": _mean(ap, scored),
        "ap50_per_class": {classes.names[label]: ap.get(label) for label in scored},
    }


HOST_METRICS = {"iod": incremental_metrics, "oca": vocabulary_metrics}
