"""The OOD protocol of VOS (mAP, θ, FPR95, AUROC, AUPR), and our additions that cover its flaws.

ID stands for in-distribution. θ is the confidence that a detection must reach to count, and γ is
the OOD score that 95% of the ID detections reach.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evaluation.bootstrap import with_intervals
from evaluation.coco import IOUS, PrecisionCurves, match
from evaluation.roc import RocMetrics, Scores, threshold_at_95_tpr
from util.structures import Array, OodDetections, Sample

MAP_RESAMPLES = 200


class DetectedSet(NamedTuple):
    """Holds a set of images, and each one's detections."""

    samples: Sequence[Sample]
    detections: Sequence[OodDetections]

    def of(self, samples: Sequence[Sample]) -> "DetectedSet":
        """Returns the detections of some of these images, which are known by their paths."""
        by_path = dict(zip((s.path for s in self.samples), self.detections, strict=True))
        return DetectedSet(samples, [by_path[sample.path] for sample in samples])

    def curves(self) -> PrecisionCurves:
        matches = match(self.samples, self.detections, by_class=True)
        return PrecisionCurves(matches, self.detections[0].classes.unknown)


class ConfidentDetections:
    """Holds a set's detections whose RoI reaches θ, and what each lies on at IoU 0.5.

    The bootstrap numbers the images of two sets together; this set's start at `first_image`.
    """

    def __init__(self, detected: DetectedSet, theta: float, first_image: int = 0) -> None:
        samples, self.num_images = detected.samples, len(detected.samples)
        self.detections = [
            found.select(found.confidence.astype(float) >= theta) for found in detected.detections
        ]
        self.correct = match(samples, self.detections, by_class=True, ious=IOUS[:1]).target[0] >= 0
        matches = match(samples, self.detections, by_class=False, ious=IOUS[:1])
        is_unknown = matches.object_labels == self.detections[0].classes.unknown
        # A detection without a match has the target -1, and so reads the appended False.
        self.on_unknown = np.append(is_unknown, False)[matches.target[0]] & ~self.correct
        self.image = matches.image + first_image
        self.unknown_object_image = matches.object_image[is_unknown] + first_image

    def scores(self, name: str) -> Scores:
        values = np.concatenate([found.ood_scores[name] for found in self.detections])
        return Scores(values, self.image)


def evaluate_ood(
    test: DetectedSet,
    ood: Mapping[str, DetectedSet],
    mixed: DetectedSet | None,
    stored_gammas: Mapping[str, float | None],
) -> dict[str, Any]:
    """Returns the fields of `metrics.json`, for the scores that `stored_gammas` names."""
    curves, num_images = test.curves(), len(test.samples)
    theta = curves.confidence_threshold(num_images)
    threshold = np.inf if theta is None else theta
    id_set = ConfidentDetections(test, threshold)
    ood_sets = {name: ConfidentDetections(ood[name], threshold, num_images) for name in ood}
    gammas = {score: threshold_at_95_tpr(id_set.scores(score).values) for score in stored_gammas}

    metrics = with_intervals(lambda w: {"map": curves.mean_ap(w)}, (num_images,), MAP_RESAMPLES)
    metrics["ood"] = {
        score: {name: _set_metrics(id_set, ood_sets[name], score, stored) for name in ood}
        for score, stored in stored_gammas.items()
    }
    metrics["mixed"] = None
    if mixed:
        mixed_set = ConfidentDetections(mixed, threshold)
        metrics["mixed"] = {score: _mixed_metrics(mixed_set, score) for score in gammas}
    return metrics | {
        "theta": theta,
        "gamma": gammas,
        "map_after_rejection": {
            score: None if gamma is None else _map_after_rejection(test, score, gamma)
            for score, gamma in gammas.items()
        },
        "images_without_detection": {
            name: _percent_true(np.array([len(found) == 0 for found in ood_set.detections]))
            for name, ood_set in ood_sets.items()
        },
    }


def _set_metrics(
    id_set: ConfidentDetections, ood_set: ConfidentDetections, score: str, stored: float | None
) -> dict[str, Any]:
    """Returns one score's figures on one OOD set. `stored` is the checkpoint's γ."""
    inliers, outliers = id_set.scores(score), ood_set.scores(score)
    gamma = threshold_at_95_tpr(inliers.values)
    protocol = RocMetrics(inliers, outliers)
    correct_only = RocMetrics(inliers.where(id_set.correct), outliers)
    on_objects_only = RocMetrics(inliers, outliers.where(ood_set.on_unknown))

    # Each of these lists things by the image that they are in, for `_percent` to weigh.
    is_accepted, on_unknown = outliers.values >= (gamma or 0), ood_set.on_unknown
    detections, objects = ood_set.image, ood_set.unknown_object_image
    accepted, rejected = detections[is_accepted], detections[~is_accepted]
    flagged_objects = detections[on_unknown & ~is_accepted]
    accepted_objects = detections[on_unknown & is_accepted]
    images = id_set.num_images + np.arange(ood_set.num_images)

    def measure(weights: Array) -> dict[str, float | None]:
        recall = _percent(weights, detections[on_unknown], objects)
        correct = correct_only.metrics(weights)
        at_gamma = {
            "fpr95_strict": _percent(weights, accepted, detections),
            "accepted_per_100_images": _percent(weights, accepted, images),
            "unknown_flagged": _percent(weights, flagged_objects, objects),
            "unknown_taken_for_id": _percent(weights, accepted_objects, objects),
            "flag_precision": _percent(weights, flagged_objects, rejected)
            if len(objects)
            else None,
        }
        return protocol.metrics(weights) | {
            **(dict.fromkeys(at_gamma) if gamma is None else at_gamma),
            "unknown_missed": None if recall is None else 100 - recall,
            "fpr95_on_unknown_objects": on_objects_only.metrics(weights)["fpr95"],
            "fpr95_correct_id": correct["fpr95"],
            "auroc_correct_id": correct["auroc"],
        }

    figures = with_intervals(measure, (id_set.num_images, ood_set.num_images))
    for side, values in (("id", inliers.values), ("ood", outliers.values)):
        passing = None if stored is None else _percent_true(values >= stored)
        figures[f"{side}_accepted_at_stored_gamma"] = passing
        figures[f"{side}_detections"] = len(values)
    return figures


def _mixed_metrics(mixed_set: ConfidentDetections, score: str) -> dict[str, Any]:
    """Returns how well a score tells correct detections from those on unknown objects."""
    scores = mixed_set.scores(score)
    roc = RocMetrics(scores.where(mixed_set.correct), scores.where(mixed_set.on_unknown))
    return with_intervals(roc.metrics, (mixed_set.num_images,)) | {
        "id_detections": int(mixed_set.correct.sum()),
        "ood_detections": int(mixed_set.on_unknown.sum()),
    }


def _map_after_rejection(test: DetectedSet, score: str, gamma: float) -> float | None:
    accepted = [found.select(found.ood_scores[score] >= gamma) for found in test.detections]
    return DetectedSet(test.samples, accepted).curves().mean_ap(np.ones(len(accepted)))


def _percent(weights: Array, part: Array, whole: Array) -> float | None:
    """Returns `part` in percent of `whole`. Each entry counts as often as its image is drawn."""
    total = weights[whole].sum()
    return float(100 * weights[part].sum() / total) if total else None


def _percent_true(mask: Array) -> float | None:
    return float(100 * mask.mean()) if len(mask) else None
