"""A model's predictions as each image's `Detections`, and the filter that decides what is shown."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evaluation.display import filter_detections
from models.predictions import DetectionModel, Predictions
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
    found = split_predictions(model.predict(batch, scoring), len(samples), classes, scoring)
    return [
        replace(image, boxes=image.boxes * np.array(sample.size * 2, np.float32))
        for image, sample in zip(found, samples, strict=True)
    ]


def split_predictions(
    predictions: Predictions, image_count: int, classes: ClassSplit, scoring: str | None
) -> list[Detections]:
    """Returns each image's unfiltered detections, as fractions of the image."""
    images, boxes, scores, labels = (tensor.cpu().numpy() for tensor in predictions[:4])
    extras = {name: tensor.cpu().numpy() for name, tensor in predictions.extras.items()}
    if not all(np.isfinite(values).all() for values in (boxes, scores, *extras.values())):
        raise UserError("the model's outputs are not finite; try --precision fp32")
    found = Detections(boxes, scores, labels, classes)
    if "roi_confidence" in extras:
        ood_scores = {scoring: extras["ood_scores"].astype(float)} if scoring else {}
        found = OodDetections(boxes, scores, labels, classes, extras["roi_confidence"], ood_scores)
    return [found.select(images == index) for index in range(image_count)]


def postprocess(found: Detections, model: DetectionModel, scoring: str | None) -> Detections:
    """Returns the detections that `predict.py` shows: the confident ones, without duplicates."""
    return filter_detections(found, *model.display_thresholds(scoring))
