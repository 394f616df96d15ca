"""Fits the prototypes of a `PrototypeDETR` to labelled boxes, with no gradient step."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from datasets.benchmark import deterministic_subset
from engine.config.open_world import Config
from engine.infer import infer
from engine.run import Run
from models.dinov2 import PATCH
from models.prototypes import box_shapes
from models.taught_detr import PrototypeDETR
from util.batch import Batch
from util.box_ops import iou
from util.structures import Sample

WHITENING_IMAGES = 40
CLASS_IMAGES, CALIBRATION_IMAGES = 50, 10  # the most for each class
# A probability of 0.5 goes to this share of the upper quartile of the examples' raw scores.
MIDPOINT_SHARE, LOWEST_MIDPOINT = 0.6, 0.03


@torch.no_grad()
def fit_prototypes(
    run: Run[Config],
    model: PrototypeDETR,
    samples: list[Sample],
    labels: Sequence[int],
    rejected: Sequence[Sample] = (),
) -> None:
    """Fits the classes `labels`. Others keep their prototypes, so that their scores stay.

    The boxes of `rejected` show no object. A class without a prototype gets one too, to compete.
    """
    prototypes = model.eval().prototypes
    samples = [sample.only(range(model.known)) for sample in samples]
    is_fitted = prototypes.directions.any(1).tolist()
    if not any(is_fitted):
        _fit_whitening(run, model, samples)
    fitted = [label for label in range(model.known) if label in labels or not is_fitted[label]]
    embeddings, shapes, box_labels = _describe(run, model, _showing(samples, fitted, CLASS_IMAGES))
    for label in fitted:
        if (rows := box_labels == label).any():
            prototypes.fit(label, embeddings[rows], shapes[rows])
    if rejected:
        prototypes.reject(_describe(run, model, rejected)[0], list(labels))
    _calibrate(run, model, samples, [label for label in labels if model.in_closed_form[label]])


def _showing(samples: list[Sample], labels: Iterable[int], count: int) -> list[Sample]:
    """Returns up to `count` images of each class."""
    ids: set[str] = set()
    for label in labels:
        showing = [sample for sample in samples if label in sample.labels]
        ids.update(sample.id for sample in deterministic_subset(showing, count))
    return [sample for sample in samples if sample.id in ids]


def _fit_whitening(run: Run[Config], model: PrototypeDETR, samples: list[Sample]) -> None:
    def embed(batch: Batch, group: Sequence[Sample]) -> list[Tensor]:
        return list(model.embed_proposals(batch).cpu())

    samples = deterministic_subset(samples, WHITENING_IMAGES)
    model.prototypes.whitening.fit(torch.cat(infer(embed, samples, run, "whitening")))


def _describe(
    run: Run[Config], model: PrototypeDETR, samples: Sequence[Sample]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the embedding, the shape and the label of each of the samples' boxes."""

    def describe(batch: Batch, group: Sequence[Sample]) -> list[tuple[Tensor, Tensor, Tensor]]:
        inputs, (boxes, labels, _) = model.inputs(batch), batch.targets
        embeddings, shapes = (
            model.embed(inputs, boxes / PATCH),
            box_shapes(boxes / PATCH, inputs.extent),
        )
        return [(embeddings[0].cpu(), shapes[0].cpu(), labels[0].cpu())]

    columns = zip(*infer(describe, samples, run, "prototypes", batching="alone"), strict=True)
    embeddings, shapes, labels = (torch.cat(column).to(run.runtime.device) for column in columns)
    return embeddings, shapes, labels


def _calibrate(
    run: Run[Config], model: PrototypeDETR, samples: list[Sample], labels: list[int]
) -> None:
    """Sets each class's midpoint from the raw scores with which its examples are found."""

    def score(batch: Batch, group: Sequence[Sample]) -> list[Tensor]:
        inputs, targets = model.inputs(batch), batch.targets
        boxes, scores = model.match_prototypes(inputs, *model.run_heads(inputs))
        is_match = iou(boxes[0, :, None], targets.boxes[0] / PATCH) >= 0.5
        return [(scores[0][:, targets.labels[0]] * is_match).amax(0).cpu()]

    if not (chosen := _showing(samples, labels, CALIBRATION_IMAGES)):
        return
    scores = torch.cat(infer(score, chosen, run, "calibrating", batching="alone")).numpy()
    box_labels = np.concatenate([sample.labels for sample in chosen])
    for label in set(labels) & set(box_labels.tolist()):
        found = scores[box_labels == label]
        # An example is part of its prototype, so it scores higher than a new object would.
        typical = np.quantile(found, 0.75) * len(found) / (len(found) + 1)
        model.prototypes.midpoints[label] = max(MIDPOINT_SHARE * float(typical), LOWEST_MIDPOINT)
