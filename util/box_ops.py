"""Box arithmetic on tensors, under the names that DETR uses."""

import torch
import torch.nn.functional as F
from torch import Tensor

CLUSTER_NMS_STEPS = 3


def box_cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def box_xyxy_to_cxcywh(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def giou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the generalised IoU of (cx, cy, w, h) boxes that broadcast together."""

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    low1, high1 = box_cxcywh_to_xyxy(first).chunk(2, -1)
    low2, high2 = box_cxcywh_to_xyxy(second).chunk(2, -1)
    shared = area((torch.minimum(high1, high2) - torch.maximum(low1, low2)).clamp(min=0))
    union = area(first[..., 2:]) + area(second[..., 2:]) - shared
    hull = area(torch.maximum(high1, high2) - torch.minimum(low1, low2))
    return shared / union - (hull - union) / hull


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the IoU of corners that broadcast together. An inverted box overlaps nothing."""
    # A coordinate at a time: a last axis of 2 does not vectorise.
    (l1, t1, r1, b1), (l2, t2, r2, b2) = (x.movedim(-1, 0).contiguous() for x in (first, second))
    shared = (r1.minimum(r2) - l1.maximum(l2)).relu() * (b1.minimum(b2) - t1.maximum(t2)).relu()
    areas = (r1 - l1).relu() * (b1 - t1).relu() + (r2 - l2).relu() * (b2 - t2).relu()
    return torch.div(shared, (areas - shared).clamp(min=1e-6))


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Picks the (B, N) rows of each image's (B, S, C) values, as (B, N, C)."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[-1]))


def _nms_mask(boxes: Tensor, scores: Tensor, max_iou: float) -> Tensor:
    if boxes.is_cpu and not torch.compiler.is_compiling():
        return _cluster_nms_mask(boxes, max_iou, exact=True)
    from torchvision.ops import nms  # slow to import

    masks = [
        torch.zeros_like(image_scores).index_fill(0, nms(image_boxes, image_scores, max_iou), 1)
        for image_boxes, image_scores in zip(boxes, scores, strict=True)
    ]
    return torch.stack(masks)


def _cluster_nms_mask(boxes: Tensor, max_iou: float, exact: bool = False) -> Tensor:
    """Approaches NMS of sorted boxes in steps (Zheng et al., 2021). Its fixed point is exact."""
    suppresses = (iou(boxes[:, :, None], boxes[:, None]) > max_iou).float().triu(1)
    kept = torch.ones_like(suppresses[:, 0])
    for _ in range(boxes.shape[1] if exact else CLUSTER_NMS_STEPS):
        before, kept = kept, ((kept[:, None] @ suppresses)[:, 0] == 0).float()
        if exact and torch.equal(kept, before):
            break
    return kept


def nms_topk(
    boxes: Tensor,
    scores: Tensor,
    max_iou: float,
    count: int,
    labels: Tensor | None = None,
    exact: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns the rows and scores of each image's best boxes after NMS, as (B, count) each.

    Suppressed boxes fill the end at a score of 0, so the shapes are fixed. With `labels`, a box
    suppresses only those of its label. Without `exact`, the host need not wait for a GPU.
    """
    scores, rows = F.pad(scores, (0, 4 * count)).topk(4 * count)
    rows = rows.clamp(max=boxes.shape[1] - 1)  # a small image repeats its last box
    boxes = gather_rows(boxes, rows)
    if labels is not None:  # each label moves to a place where it overlaps no other
        boxes = boxes + (2 * boxes.abs().max() + 1) * labels.gather(1, rows)[..., None]
    kept = _nms_mask(boxes, scores, max_iou) if exact else _cluster_nms_mask(boxes, max_iou)
    best = (scores + kept * (scores > 0)).topk(count).indices
    return rows.gather(1, best), (scores * kept).gather(1, best)


def ioa(parts: Tensor, wholes: Tensor) -> Tensor:
    """Returns the share of each part's area that lies in a whole, for corners that broadcast."""
    low, high = parts[..., :2].maximum(wholes[..., :2]), parts[..., 2:].minimum(wholes[..., 2:])
    shared, sides = (high - low).relu(), parts[..., 2:] - parts[..., :2]
    return shared[..., 0] * shared[..., 1] / (sides[..., 0] * sides[..., 1]).clamp(min=1e-6)
