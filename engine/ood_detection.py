"""An OOD detector's output as Detections, and which of them a person should see."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datasets.transforms import ImageConfig
from engine.infer import infer
from engine.runtime import Hardware
from evaluation.display import worth_showing
from evaluation.ood import Detected
from models.ood_config import OodScore
from models.two_stage import TwoStage
from util.batch import Batch
from util.errors import UserError
from util.structures import ClassSplit, Detections, OodDetections, Sample


def ood_detections(
    model: TwoStage,
    batch: Batch,
    samples: Sequence[Sample],
    classes: ClassSplit,
    names: Sequence[OodScore],
) -> list[OodDetections]:
    found = model.detect(batch)
    scores = {str(name): model.ood_score(found, name).double().cpu().numpy() for name in names}
    rois, *rest = (x.cpu().numpy() for x in (found.rois, found.scores, found.labels))
    images, sizes = rois[:, 0].astype(int), np.array([sample.size for sample in samples])
    for name, values in scores.items():
        if not np.isfinite(values).all():
            image = samples[images[~np.isfinite(values)][0]].path
            raise UserError(f"the {name} score is not finite on {image}; try --precision fp32")
    boxes = rois[:, 1:] * np.tile(sizes / batch.sizes.cpu().numpy(), 2)[images].astype(np.float32)
    confidence = found.confidence.cpu().numpy()
    everything = OodDetections(boxes, rest[0], rest[1], classes, confidence, scores)
    return [everything.select(images == index) for index in range(len(samples))]


def detect_all(
    model: TwoStage,
    samples: list[Sample],
    classes: ClassSplit,
    images: ImageConfig,
    hardware: Hardware,
    title: str,
) -> Detected:
    """An image at a time, without padding, with every usable score."""
    names = model.usable_scores

    def detect(batch: Batch, group: Sequence[Sample]) -> list[OodDetections]:
        return ood_detections(model, batch, group, classes, names)

    return Detected(samples, infer(detect, samples, images, hardware, title, "alone"))


def shown_ood(
    found: OodDetections, model: TwoStage, name: OodScore | None, min_score: float | None = None
) -> Detections:
    """Objects under γ become unknown. `min_score` replaces θ, and 0 keeps every detection."""
    if name:
        rejected = found.ood_scores[name] < float(model.score_cuts[model.score_names.index(name)])
        found = replace(found, labels=np.where(rejected, found.classes.unknown, found.labels))
    if min_score == 0:
        return found
    least = float(model.confidence_cut) if min_score is None else min_score
    return worth_showing(found, least, least, len(found))
