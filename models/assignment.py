"""Task-aligned assignment (TOOD; Feng et al., 2021): which points of a map learn which target.

B images, T targets, S points. Boxes are corners, and the unit of length is a cell of the map.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from util.box_ops import box_xyxy_to_cxcywh, gather_rows, giou

POINTS_PER_TARGET = 10  # the best-aligned ones, which learn its score


class Assignment(NamedTuple):
    alignment: Tensor  # (B, T, S): 1 at a target's best point, and 0 outside its best few
    target: Tensor  # (B, S): the target that each point is best aligned with
    quality: Tensor  # (B, S): the score that each point should give it; 0 on background


def point_grid(height: int, width: int, device: torch.device) -> Tensor:
    """Returns the centre of each cell of a map, row by row, as (S, 2)."""
    rows, columns = (torch.arange(side, device=device) for side in (height, width))
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1) + 0.5


def centre_prior(points: Tensor, targets: Tensor) -> Tensor:
    """Returns a Gaussian around each target's centre that is 0 outside its box, as (B, T, S)."""
    centre, size = box_xyxy_to_cxcywh(targets)[:, :, None].chunk(2, -1)
    radius = (size / 2).clamp(min=0.75)  # the smallest target still holds a point
    # A coordinate at a time: a last axis of 2 does not vectorise.
    x, y = (((points[:, n] - centre[..., n]) / radius[..., n]).square() for n in (0, 1))
    return (-2 * (x + y)).exp() * (x.maximum(y) <= 1)


def task_aligned_assignment(prior: Tensor, overlaps: Tensor, scores: Tensor) -> Assignment:
    """Gives each target the central points whose box and score are best for it.

    The arguments are (B, T, S): `centre_prior`, each point's IoU, and its score for the target.
    """
    alignment = prior * (overlaps + 0.01) ** 3 * scores.sqrt()
    lowest = alignment.topk(min(POINTS_PER_TARGET, alignment.shape[-1])).values[..., -1:]
    alignment = alignment * (alignment >= lowest) / (alignment.amax(-1, keepdim=True) + 1e-12)
    best_iou = (overlaps * (alignment > 0)).amax(-1, keepdim=True)
    target = alignment.argmax(1)
    quality = (alignment * best_iou).gather(1, target[:, None])[:, 0]
    return Assignment(alignment, target, quality)


def normalize_per_target(weights: Tensor) -> Tensor:
    """Scales (B, T, S) weights so that each target's sum to 1, whatever its size."""
    return weights / (weights.sum(-1, keepdim=True) + 1e-9)


def dense_box_losses(
    boxes: Tensor, iou_logits: Tensor, targets: Tensor, overlaps: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each point's GIoU and IoU-prediction losses under the (B, T, S) `weights`, and its
    IoU-prediction loss unweighted. Both are (B, S)."""
    weight, nearest = weights.max(1)
    iou_loss = F.binary_cross_entropy_with_logits(iou_logits, overlaps.amax(1), reduction="none")
    wanted = gather_rows(targets, nearest)
    giou_loss = 1 - giou(box_xyxy_to_cxcywh(boxes), box_xyxy_to_cxcywh(wanted))
    return (2 * giou_loss + iou_loss) * weight, iou_loss
