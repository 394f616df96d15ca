"""Running a two-stage detector over a list of images, with all its OOD scores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from engine.build import restore_ood_model
from engine.checkpoint import Checkpoint
from engine.config.ood import OodConfig
from engine.infer import infer
from engine.predictions import postprocess
from engine.run import Run
from evaluation.figures import draw_images
from evaluation.ood import DetectedSet
from models.two_stage import TwoStage
from util.arrays import spaced
from util.batch import Batch
from util.errors import UserError
from util.structures import ClassSplit, OodDetections, Sample


def detect_all(
    run: Run[OodConfig], model: TwoStage, samples: list[Sample], classes: ClassSplit, title: str
) -> DetectedSet:
    """Returns each image's detections with every score. No label is turned into unknown."""
    names = model.scorings

    def detect(batch: Batch, images: Sequence[Sample]) -> list[OodDetections]:
        (sample,) = images
        detections = model.detect(batch)
        ood_scores = {}
        for name in names:
            ood_scores[str(name)] = model.compute_score(detections, name).cpu().double().numpy()
            if not np.isfinite(ood_scores[name]).all():
                raise UserError(
                    f"the {name} score is not finite on {sample.path}; try --precision fp32"
                )
        scale = np.tile(np.divide(sample.size, batch.sizes[0].tolist()), 2).astype(np.float32)
        result = OodDetections(
            boxes=detections.rois[:, 1:].cpu().numpy() * scale,
            scores=detections.scores.cpu().numpy(),
            labels=detections.labels.cpu().numpy(),
            classes=classes,
            confidence=detections.confidence.cpu().numpy(),
            ood_scores=ood_scores,
        )
        return [result]

    return DetectedSet(samples, infer(detect, samples, run, title, batching="alone"))


def restore_and_detect(
    checkpoint: Checkpoint[OodConfig], samples: list[Sample], run: Run[OodConfig]
) -> tuple[TwoStage, DetectedSet]:
    """Returns the checkpoint's model, and its detections on the images."""
    model = restore_ood_model(checkpoint, run.runtime.device)
    run.runtime.place(model)
    return model, detect_all(run, model, samples, checkpoint.classes, "evaluating")


def draw_examples(path: Path, model: TwoStage, detected: DetectedSet, count: int) -> Image.Image:
    """Draws `count` of the images with the boxes that `predict.py` would show, and saves them."""
    scoring = model.scorings[0] if model.scorings else None
    rows, shown = spaced(len(detected.samples), count), []
    for row in rows:
        detections = detected.detections[row]
        if scoring:
            rejected = detections.ood_scores[scoring] < float(model.gamma(scoring))
            labels = np.where(rejected, detections.classes.unknown, detections.labels)
            detections = replace(detections, labels=labels)
        shown.append(postprocess(detections, model, scoring))
    return draw_images(path, [detected.samples[row] for row in rows], shown)
