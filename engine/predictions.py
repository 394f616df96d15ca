"""A model's predictions as each image's `Detections`, and the filter that decides what is shown."""

from collections.abc import Sequence

import numpy as np

from evaluation.display import filter_detections
from models.predictions import DetectionModel, DisplayThresholds
from util.batch import Batch
from util.errors import UserError
from util.structures import ClassSplit, Detections, OodDetections, Sample


def predict_detections(
    model: DetectionModel,
    batch: Batch,
    samples: Sequence[Sample],
    classes: ClassSplit,
    scoring: str | None,
) -> list[Detections]:
    """Returns each image's unfiltered detections, in the pixels of the original image."""
    predictions = model.predict(batch, scoring)
    images, boxes, scores, labels = (tensor.cpu().numpy() for tensor in predictions[:4])
    extras = {name: tensor.cpu().numpy() for name, tensor in predictions.extras.items()}
    if not all(np.isfinite(values).all() for values in (boxes, scores, *extras.values())):
        raise UserError("the model's outputs are not finite; try --precision fp32")
    boxes = boxes * np.array([sample.size * 2 for sample in samples], np.float32)[images]
    found = Detections(boxes, scores, labels, classes)
    if "roi_confidence" in extras:
        ood_scores = {scoring: extras["ood_scores"].astype(float)} if scoring else {}
        found = OodDetections(boxes, scores, labels, classes, extras["roi_confidence"], ood_scores)
    return [found.select(images == index) for index in range(len(samples))]


def postprocess(
    found: Detections, model: DetectionModel, scoring: str | None, min_score: float | None = None
) -> Detections:
    """Returns the detections that `predict.py` shows: the confident ones, without duplicates.

    `min_score` replaces the model's fitted thresholds, and 0 keeps every detection.
    """
    if min_score == 0:
        return found
    if min_score is None:
        thresholds = model.display_thresholds(scoring)
    else:
        thresholds = DisplayThresholds(known=min_score, unknown=min_score)
    return filter_detections(found, thresholds.known, thresholds.unknown, thresholds.max_unknowns)
