"""Hungarian matching, and the focal, L1 and GIoU losses, for all N decoder layers at once.

Boxes here are (cx, cy, w, h), as fractions of the unpadded image.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models.config import LossConfig
from util.batch import Batch, Targets
from util.box_ops import box_xyxy_to_cxcywh, giou

ALPHA = 0.25


class Goals(NamedTuple):
    """Holds the per-query targets that matching assigned, with axes (N or 1, B, Q)."""

    labels: Tensor  # unknown for a query with no target, or with a pseudo-box
    boxes: Tensor
    matched: Tensor
    divisor: Tensor  # of every loss on these queries
    quality: Tensor | None = None  # each query's IoU with its target, where scores learn that


def relative_targets(batch: Batch) -> Targets:
    """Converts the batch's boxes from corners in pixels to (cx, cy, w, h) in fractions."""
    corners = batch.targets.boxes / batch.sizes.repeat(1, 2)[:, None]
    return batch.targets._replace(boxes=box_xyxy_to_cxcywh(corners))


def matching_cost(logits: Tensor, boxes: Tensor, targets: Targets, config: LossConfig) -> Tensor:
    """Returns DETR's (N, B, Q, T) matching cost, from each query's logits and box."""
    p = logits.gather(-1, targets.labels[None, :, None].expand(*logits.shape[:3], -1)).sigmoid()
    positive = -ALPHA * (1 - p) ** 2 * (p + 1e-8).log()
    negative = -(1 - ALPHA) * p**2 * (1 - p + 1e-8).log()
    predicted, wanted = boxes[..., None, :], targets.boxes[:, None]
    return (
        config.class_weight * (positive - negative)
        + config.l1_weight * (predicted - wanted).abs().sum(-1)
        - config.giou_weight * giou(predicted, wanted)
    )


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, targets: Targets, config: LossConfig) -> Tensor:
    """Returns the index of each query's target, or -1, as (N, B, Q). It waits for the device."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and for training alone

    cost = matching_cost(logits, boxes, targets, config)
    # A diverged model must reach the trainer's check, which can name the step and the images.
    cost = cost.nan_to_num(0, 0, 0).masked_fill(~targets.valid[:, None], torch.inf)
    costs = cost.cpu().numpy()
    assigned = np.full(costs.shape[:3], -1)
    for image, valid in enumerate(np.isfinite(costs[0, :, 0])):
        slots = np.flatnonzero(valid)
        for layer in range(len(costs)):
            queries, columns = linear_sum_assignment(costs[layer, image][:, slots])
            assigned[layer, image, queries] = slots[columns]
    return torch.from_numpy(assigned).to(logits.device, non_blocking=True)


def gather_targets(assigned: Tensor, targets: Targets, unknown: int, divisor: Tensor) -> Goals:
    images = torch.arange(assigned.shape[1], device=assigned.device)[:, None]
    labels = F.pad(targets.labels, (0, 1), value=unknown)  # index -1 reads these
    boxes = F.pad(targets.boxes, (0, 0, 0, 1), value=0.5)
    return Goals(labels[images, assigned], boxes[images, assigned], assigned >= 0, divisor)


def focal_loss(logits: Tensor, positive: Tensor) -> Tensor:
    """Returns each logit's focal loss, with gamma 2. `positive` is boolean, and broadcasts."""
    error = torch.where(positive, -logits, logits)
    return torch.where(positive, ALPHA, 1 - ALPHA) * error.sigmoid().square() * F.softplus(error)


def quality_focal_loss(logits: Tensor, goal: Tensor) -> Tensor:
    """Returns the focal loss for targets between 0 and 1 (Li et al., 2020)."""
    error = (logits.sigmoid() - goal).square()
    return error * F.binary_cross_entropy_with_logits(logits, goal, reduction="none")


def class_loss(logits: Tensor, labels: Tensor, weights: Tensor, goals: Goals) -> Tensor:
    """Returns the classification loss. `weights` picks the columns or queries that count."""
    positive = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
    if goals.quality is None:
        return (focal_loss(logits, positive) * weights).sum() / goals.divisor
    goal = positive * goals.quality.where(goals.matched, 1)[..., None]
    return (quality_focal_loss(logits, goal) * weights).sum() / goals.divisor


def objectness_loss(logits: Tensor, goals: Goals) -> Tensor:
    if goals.quality is None:
        return focal_loss(logits, goals.matched).sum() / goals.divisor
    loss = F.binary_cross_entropy_with_logits(logits, goals.quality, reduction="none")
    return (loss * (goals.matched + 0.05)).sum() / goals.divisor  # the rest may be unknown objects


def column_weights(columns: int, known: int, unknown_weight: float) -> Tensor:
    """Returns each column's loss weight: 0 for later tasks' classes, and unknown's last."""
    return torch.tensor([1.0] * known + [0.0] * (columns - known - 1) + [unknown_weight])


def box_losses(boxes: Tensor, goals: Goals, config: LossConfig) -> dict[str, Tensor]:
    weights = goals.matched / goals.divisor
    return {
        "l1": config.l1_weight * ((boxes - goals.boxes).abs().sum(-1) * weights).sum(),
        "giou": config.giou_weight * ((1 - giou(boxes, goals.boxes)) * weights).sum(),
    }
