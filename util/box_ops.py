"""Box arithmetic on tensors, under the names that DETR uses."""

import torch
from torch import Tensor


def box_cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def box_xyxy_to_cxcywh(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def giou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes that broadcast together."""

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    (low1, high1), (low2, high2) = (
        box_cxcywh_to_xyxy(first).chunk(2, -1),
        box_cxcywh_to_xyxy(second).chunk(2, -1),
    )
    shared = area((torch.minimum(high1, high2) - torch.maximum(low1, low2)).clamp(min=0))
    union = area(first[..., 2:]) + area(second[..., 2:]) - shared
    hull = area(torch.maximum(high1, high2) - torch.minimum(low1, low2))
    return shared / union - (hull - union) / hull


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes that broadcast together. An inverted box overlaps nothing."""
    # A coordinate at a time: a last axis of 2 does not vectorise.
    (l1, t1, r1, b1), (l2, t2, r2, b2) = (x.movedim(-1, 0).contiguous() for x in (first, second))
    shared = (r1.minimum(r2) - l1.maximum(l2)).relu() * (b1.minimum(b2) - t1.maximum(t2)).relu()
    areas = (r1 - l1).relu() * (b1 - t1).relu() + (r2 - l2).relu() * (b2 - t2).relu()
    return torch.div(shared, (areas - shared).clamp(min=1e-6))
