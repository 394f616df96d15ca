"""The OOD protocol of VOS (mAP, θ, FPR95, AUROC, AUPR), and our additions that cover its flaws."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evaluation.coco import IOUS, PrecisionCurves, match
from evaluation.roc import RocMetrics, Scores, threshold_at_95_tpr, with_intervals
from util.structures import Array, OodDetections, Sample

MAP_RESAMPLES = 200


class Detected(NamedTuple):
    samples: Sequence[Sample]
    found: Sequence[OodDetections]

    def curves(self) -> PrecisionCurves:
        return PrecisionCurves(match(*self, by_class=True), self.found[0].classes.unknown)


class ConfidentDetections:
    """The detections whose RoI reaches θ, and what they lie on at IoU 0.5."""

    def __init__(self, detected: Detected, theta: float, first_image: int = 0) -> None:
        samples, self.images = detected.samples, len(detected.samples)
        self.found = [own.select(own.confidence.astype(float) >= theta) for own in detected.found]
        self.correct = match(samples, self.found, True, IOUS[:1]).target[0] >= 0
        matches, unknown = (
            match(samples, self.found, False, IOUS[:1]),
            self.found[0].classes.unknown,
        )
        is_unknown = matches.object_labels == unknown
        self.on_unknown = np.append(is_unknown, False)[matches.target[0]] & ~self.correct
        self.image = matches.image + first_image
        self.unknown_object_image = matches.object_image[is_unknown] + first_image

    def scores(self, name: str) -> Scores:
        return Scores(np.concatenate([own.ood_scores[name] for own in self.found]), self.image)


def _share(weights: Array, part: Array, whole: Array) -> float | None:
    """In percent, of things given by the images that they are in."""
    total = weights[whole].sum()
    return float(100 * weights[part].sum() / total) if total else None


def _against(
    inside: ConfidentDetections, outside: ConfidentDetections, name: str, stored: float | None
) -> dict[str, Any]:
    inliers, outliers = inside.scores(name), outside.scores(name)
    gamma = threshold_at_95_tpr(inliers.values)
    protocol = RocMetrics(inliers, outliers)
    correct_only = RocMetrics(inliers.where(inside.correct), outliers)
    on_objects = RocMetrics(inliers, outliers.where(outside.on_unknown))
    accepted, objects = outliers.values >= (gamma or 0), outside.unknown_object_image
    image, on_unknown = outside.image, outside.on_unknown
    images = np.arange(outside.images) + inside.images

    def measure(weights: Array) -> dict[str, float | None]:
        found, correct = _share(weights, image[on_unknown], objects), correct_only.metrics(weights)
        at_gamma = {
            "fpr95_strict": _share(weights, image[accepted], image),
            "accepted_per_100_images": _share(weights, image[accepted], images),
            "unknown_flagged": _share(weights, image[on_unknown & ~accepted], objects),
            "unknown_taken_for_id": _share(weights, image[on_unknown & accepted], objects),
            "flag_precision": _share(weights, image[on_unknown & ~accepted], image[~accepted])
            if len(objects)
            else None,
        }
        return protocol.metrics(weights) | {
            **(dict.fromkeys(at_gamma) if gamma is None else at_gamma),
            "unknown_missed": None if found is None else 100 - found,
            "fpr95_on_unknown_objects": on_objects.metrics(weights)["fpr95"],
            "fpr95_correct_id": correct["fpr95"],
            "auroc_correct_id": correct["auroc"],
        }

    counts = {"id_detections": len(inliers.values), "ood_detections": len(outliers.values)}
    figures = with_intervals(measure, (inside.images, outside.images))
    for side, scores in (("id", inliers.values), ("ood", outliers.values)):
        usable = stored is not None and len(scores)
        figures[f"{side}_accepted_at_stored_gamma"] = (
            float(100 * (scores >= stored).mean()) if usable else None
        )
    return figures | counts


def _mixed(kept: ConfidentDetections, name: str) -> dict[str, Any]:
    """Right detections of known objects, against those on unknown objects of the same images."""
    scores = kept.scores(name)
    separation = RocMetrics(scores.where(kept.correct), scores.where(kept.on_unknown))
    counts = {
        "id_detections": int(kept.correct.sum()),
        "ood_detections": int(kept.on_unknown.sum()),
    }
    return with_intervals(separation.metrics, (kept.images,)) | counts


def evaluate_ood(
    test: Detected,
    ood: Mapping[str, Detected],
    mixed: Detected | None,
    stored_gammas: Mapping[str, float | None],
) -> dict[str, Any]:
    """The fields of `metrics.json`, for the scores that `stored_gammas` names."""
    curves, images = test.curves(), len(test.samples)
    theta = curves.confidence_threshold(images)
    cut = np.inf if theta is None else theta
    inside, outside = (
        ConfidentDetections(test, cut),
        {name: ConfidentDetections(own, cut, images) for name, own in ood.items()},
    )
    gammas = {name: threshold_at_95_tpr(inside.scores(name).values) for name in stored_gammas}

    def map_after_rejection(name: str, gamma: float) -> float | None:
        accepted = [own.select(own.ood_scores[name] >= gamma) for own in test.found]
        return Detected(test.samples, accepted).curves().mean_ap(np.ones(images))

    metrics = with_intervals(lambda w: {"map": curves.mean_ap(w)}, (images,), MAP_RESAMPLES)
    metrics["ood"] = {
        name: {set_name: _against(inside, own, name, stored) for set_name, own in outside.items()}
        for name, stored in stored_gammas.items()
    }
    together = mixed and ConfidentDetections(mixed, cut)
    return metrics | {
        "mixed": {name: _mixed(together, name) for name in gammas} if together else None,
        "theta": theta,
        "gamma": gammas,
        "map_after_rejection": {
            name: None if gamma is None else map_after_rejection(name, gamma)
            for name, gamma in gammas.items()
        },
        "images_without_detection": {
            name: float(100 * np.mean([not len(found) for found in own.found]))
            for name, own in outside.items()
        },
    }
