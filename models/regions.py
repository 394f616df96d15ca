"""What the two-stage detectors share: anchor matching, box coding, sampling, NMS and RoI pooling.

A anchors, T ground-truth boxes, R RoIs; boxes are corners in pixels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from models.roi_align import roi_align
from util.box_ops import iou

DELTA_STD = (0.1, 0.2)  # of a box's shift and of its log size: Detectron2's weights 10 and 5
MAX_LOG_SCALE = math.log(1000 / 16)
BOXES_AT_ONCE = 64  # A reaches 270,000, so the (T, A) overlaps are computed in chunks


def match_boxes(
    anchors: Tensor, boxes: Tensor, low_quality_iou: float, usable: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each anchor's best IoU, its matched box, and whether it is a low-quality match.

    All three are (A,). A low-quality match is some box's best anchor, with an IoU of at least
    `low_quality_iou`. Anchors outside the mask `usable` overlap nothing.
    """
    chunks = []
    for start in range(0, len(boxes), BOXES_AT_ONCE):
        overlaps = iou(boxes[start : start + BOXES_AT_ONCE, None], anchors)
        if usable is not None:
            overlaps = overlaps * usable
        best_iou, matched = overlaps.max(0)
        best_of_box = overlaps.amax(1, keepdim=True).clamp(min=low_quality_iou)
        chunks.append((best_iou, matched + start, (overlaps >= best_of_box).any(0)))
    ious, matches, low_quality_matches = map(torch.stack, zip(*chunks, strict=True))
    best_iou, best_chunk = ious.max(0)
    return best_iou, matches.gather(0, best_chunk[None])[0], low_quality_matches.any(0)


def encode(proposals: Tensor, boxes: Tensor, std: tuple[float, float] = DELTA_STD) -> Tensor:
    """Returns the (R, 4) regression deltas that turn `proposals` into `boxes`."""
    size, box_size = proposals[:, 2:] - proposals[:, :2], boxes[:, 2:] - boxes[:, :2]
    shift = (boxes[:, :2] + box_size / 2 - proposals[:, :2] - size / 2) / size
    return torch.cat([shift / std[0], (box_size / size).log() / std[1]], 1)


def decode(proposals: Tensor, deltas: Tensor, std: tuple[float, float] = DELTA_STD) -> Tensor:
    """Returns the boxes that the regression `deltas` make of `proposals`."""
    shift, log_scale = deltas[..., :2] * std[0], deltas[..., 2:] * std[1]
    size = proposals[..., 2:] - proposals[..., :2]
    centre = proposals[..., :2] + size * (0.5 + shift)
    half = size * log_scale.clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([centre - half, centre + half], -1)


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clips each row of (B, N, 4) boxes to its image, whose width and height are in (B, 2)."""
    return boxes.clamp(min=0).minimum(sizes.repeat(1, 2)[:, None])


def nonempty(boxes: Tensor) -> Tensor:
    """Returns a mask of the boxes that have an area. A box with a NaN has none."""
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


def subsample(mask: Tensor, count: Tensor | int, max_count: int) -> Tensor:
    """Keeps up to `count` random entries in each row of a mask.

    `max_count` bounds `count` on the host, so that the device is not waited for.
    """
    keys = torch.rand(mask.shape, device=mask.device) + mask
    picks = keys.topk(min(max_count, mask.shape[1])).indices
    kept = (torch.arange(picks.shape[1], device=mask.device) < count).expand_as(picks)
    return torch.zeros_like(mask).scatter(1, picks, kept) & mask


def sample(
    positive: Tensor, negative: Tensor, size: int, max_positives: int
) -> tuple[Tensor, Tensor]:
    """Samples up to `max_positives` positives in each image, and negatives to make up `size`."""
    positive = subsample(positive, max_positives, max_positives)
    num_negatives = size - positive.sum(1, keepdim=True)
    return positive, subsample(negative & ~positive, num_negatives, size)


def batched_nms_topk(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, topk: int
) -> Tensor:
    """Returns the indices of the `topk` best boxes that NMS within each group keeps."""
    from torchvision.ops import batched_nms, nms  # slow to import

    if torch.onnx.is_in_onnx_export():  # batched_nms branches on the number of boxes
        extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
        kept: Tensor = nms(boxes + extent * groups[:, None], scores, iou_threshold)
        kept = kept[torch.ones_like(kept).cumsum(0) <= topk]
        torch._check(kept.shape[0] <= topk)
        return kept
    kept = batched_nms(boxes, scores, groups, iou_threshold)
    return kept[:topk]


def with_coarser_levels(maps: Sequence[Tensor], levels: int) -> list[Tensor]:
    """Extends a pyramid to `levels` maps. Each new one (P6) subsamples the one before by 2."""
    maps = list(maps)
    while len(maps) < levels:
        maps.append(maps[-1][:, :, ::2, ::2])
    return maps


def grid_offsets(features: Tensor, stride: int) -> Tensor:
    """Returns each cell's position in the image as x, y, x, y, in an (h·w, 4) tensor."""
    rows, columns = (torch.arange(n, device=features.device) for n in features.shape[2:])
    return stride * torch.cartesian_prod(rows, columns).flip(1).repeat(1, 2)


def pool_rois(maps: Sequence[Tensor], rois: Tensor, finest_stride: int, size: int) -> Tensor:
    """Pools (R, 5) RoIs, each an image index and a box, to (R, C, size, size) by RoIAlign.

    Each RoI reads the pyramid level on which it is 14 to 28 cells wide.
    """
    if len(maps) == 1:
        return roi_align(maps[0], rois, size, finest_stride)
    side = (rois[:, 3:] - rois[:, 1:3]).clamp(min=1e-3).prod(1).sqrt()
    levels = (side / (14 * finest_stride)).log2().floor().clamp(0, len(maps) - 1)
    pooled = maps[0].new_zeros(rois.shape[0], size, size, maps[0].shape[1]).permute(0, 3, 1, 2)
    for level, features in enumerate(maps):
        rows = (levels == level).nonzero()[:, 0]
        pooled[rows] = roi_align(features, rois[rows], size, finest_stride << level)
    return pooled
