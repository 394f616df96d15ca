"""Fits `DenseDETR`'s unknown score and its threshold, from the known classes alone.

Each class of an image is left out in turn: its mean and its score are hidden, and its objects stand
for unknown ones. The image also counts once as it is, where no box is unknown.

Q queries, T known objects, C classes in an image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from datasets.benchmark import deterministic_subset
from engine.config.open_world import Config
from engine.infer import infer
from engine.run import Run
from models.criterion import relative_targets
from models.deformable_detr import Outputs
from models.dense_detr import DenseDETR
from models.novelty import MAX_DISTANCE, UnknownScore
from util.batch import Batch
from util.box_ops import box_cxcywh_to_xyxy, iou
from util.structures import Sample

IMAGES = 500  # the most that it is fitted on
HIT_IOU = 0.5


class LeftOut(NamedTuple):
    """Holds one image's evidence. Its objects are those that a query hits."""

    cues: Tensor  # (C + 1, Q, 5), without each class and then with all
    hits: Tensor  # (C + 1, Q, T): whether the query hits the object, and that is left out
    distances: Tensor  # (T,), from each object's best box to its class


def leave_out(model: DenseDETR, outputs: Outputs, boxes: Tensor, labels: Tensor) -> LeftOut:
    """Returns the evidence of one image, whose outputs have no batch axis."""
    overlaps = iou(box_cxcywh_to_xyxy(outputs["boxes"])[:, None], box_cxcywh_to_xyxy(boxes))
    best_overlap, best_query = overlaps.max(0)
    is_hit = best_overlap > HIT_IOU
    left_out = F.pad(labels.unique(), (0, 1), value=-1)
    hidden = left_out[:, None] == torch.arange(model.known, device=labels.device)
    distances, scores = outputs["distances"], outputs["class"][:, : model.known].sigmoid()
    cues = [
        model.unknown_cues(
            outputs,
            distances.masked_fill(mask, MAX_DISTANCE).amin(-1),
            scores.masked_fill(mask, 0).amax(-1),
        )
        for mask in hidden
    ]
    hits = (overlaps > HIT_IOU) & (left_out[:, None, None] == labels)
    evidence = torch.stack(cues), hits[..., is_hit], distances[best_query, labels][is_hit]
    return LeftOut(*(tensor.cpu() for tensor in evidence))


def fit_to_evidence(images: list[LeftOut]) -> tuple[UnknownScore, float]:
    """Returns the score, and the threshold that half of the left-out objects pass."""
    score = UnknownScore()
    known_distances = torch.cat([image.distances for image in images])
    if not len(known_distances):  # the detector has learnt no object yet
        return score, 0.5
    cues = torch.cat([image.cues.flatten(0, 1) for image in images])
    is_unknown = torch.cat([image.hits.any(-1).flatten() for image in images])
    score.fit(cues, is_unknown, known_distances)
    best = [(score(image.cues)[..., None] * image.hits).amax((0, 1)) for image in images]
    return score, float(torch.cat(best).median())


def fit_unknown_score(run: Run[Config], model: DenseDETR, samples: list[Sample]) -> None:
    """Replaces the model's unknown score and the lowest one that is shown."""

    def measure(batch: Batch, group: Sequence[Sample]) -> list[LeftOut]:
        outputs, images = model.last_layer(batch), []
        for row, (boxes, labels, valid) in enumerate(zip(*relative_targets(batch), strict=True)):
            image = {name: x[row] for name, x in outputs.items()}
            images.append(leave_out(model, image, boxes[valid], labels[valid]))
        return images

    samples = [sample.only(range(model.known)) for sample in deterministic_subset(samples, IMAGES)]
    score, threshold = fit_to_evidence(infer(measure, samples, run, "unknown score"))
    model.unknown_score.load_state_dict(score.state_dict())
    model.shown_scores[1] = threshold
