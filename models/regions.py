"""What the two-stage detectors share: box coding, sampling, the pyramid and pooling from it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from models.roi_align import roi_align
from util.box_ops import iou

DELTA_SCALE = (0.1, 0.1, 0.2, 0.2)
BOXES_AT_ONCE = 64


def nearest_boxes(
    anchors: Tensor, boxes: Tensor, favourite_iou: float, usable: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """(A,) each: an anchor's best IoU with the (T, 4) boxes, that box's row, and whether it is some
    box's best anchor, by `favourite_iou` or more. A few boxes at a time: A reaches 270,000."""
    parts = []
    for start in range(0, len(boxes), BOXES_AT_ONCE):
        overlaps = iou(boxes[start : start + BOXES_AT_ONCE, None], anchors)
        overlaps = overlaps if usable is None else overlaps * usable
        best, nearest = overlaps.max(0)
        favourite = (overlaps >= overlaps.amax(1, keepdim=True).clamp(min=favourite_iou)).any(0)
        parts.append((best, nearest + start, favourite))
    bests, nearests, favourites = map(torch.stack, zip(*parts, strict=True))
    best, part = bests.max(0)
    return best, nearests.gather(0, part[None])[0], favourites.any(0)


def encode(regions: Tensor, boxes: Tensor, scale: Sequence[float] = DELTA_SCALE) -> Tensor:
    size, box_size = regions[:, 2:] - regions[:, :2], boxes[:, 2:] - boxes[:, :2]
    shift = (boxes[:, :2] + box_size / 2 - regions[:, :2] - size / 2) / size
    return torch.cat([shift, (box_size / size).log()], 1) / regions.new_tensor(scale)


def decode(regions: Tensor, deltas: Tensor, scale: Sequence[float] = DELTA_SCALE) -> Tensor:
    shift, growth = (deltas * regions.new_tensor(scale)).chunk(2, -1)
    size = regions[..., 2:] - regions[..., :2]
    centre = regions[..., :2] + size * (0.5 + shift)
    half = size * growth.clamp(max=math.log(1000 / 16)).exp() / 2
    return torch.cat([centre - half, centre + half], -1)


def has_area(boxes: Tensor) -> Tensor:
    """False for NaN too."""
    return (boxes[..., 2:] > boxes[..., :2]).all(-1)


def draw(allowed: Tensor, count: Tensor | int, most: int) -> Tensor:
    """A mask of up to `count` (at most `most`) random entries from each row of the mask."""
    keys = torch.rand(allowed.shape, device=allowed.device) + allowed
    picks = keys.topk(min(most, allowed.shape[1])).indices
    wanted = (torch.arange(picks.shape[1], device=allowed.device) < count).expand_as(picks)
    return torch.zeros_like(allowed).scatter(1, picks, wanted) & allowed


def sample(positive: Tensor, negative: Tensor, size: int, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` positives from each image, and negatives to make up `size`."""
    positive = draw(positive, most, most)
    return positive, draw(negative & ~positive, size - positive.sum(1, keepdim=True), size)


def batched_nms_topk(
    boxes: Tensor, scores: Tensor, groups: Tensor, max_iou: float, most: int
) -> Tensor:
    """The rows that NMS within each group keeps, best first."""
    if torch.onnx.is_in_onnx_export():  # batched_nms branches on the number of boxes
        extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
        kept: Tensor = nms(boxes + extent * groups[:, None], scores, max_iou)
        kept = kept[torch.ones_like(kept).cumsum(0) <= most]
        torch._check(kept.shape[0] <= most)
        return kept
    kept = batched_nms(boxes, scores, groups, max_iou)
    return kept[:most]


def with_coarser_levels(maps: Sequence[Tensor], levels: int) -> list[Tensor]:
    """The pyramid's levels beyond the backbone's (P6) take every second cell of the one before."""
    maps = list(maps)
    while len(maps) < levels:
        maps.append(maps[-1][:, :, ::2, ::2])
    return maps


def cell_corners(features: Tensor, stride: int) -> Tensor:
    """(h·w, 4): x, y, x, y of each cell, to which an anchor's extent is added."""
    rows, columns = (torch.arange(n, device=features.device) for n in features.shape[2:])
    return stride * torch.cartesian_prod(rows, columns).flip(1).repeat(1, 2)


def pool_regions(maps: Sequence[Tensor], rois: Tensor, finest_stride: int, size: int) -> Tensor:
    """(R, C, size, size) by aligned RoIAlign, for (R, 5) image indices and corners. Each RoI reads
    the level on which it is 14 to 28 cells wide."""
    if len(maps) == 1:
        return roi_align(maps[0], rois, size, finest_stride)
    side = (rois[:, 3:] - rois[:, 1:3]).clamp(min=1e-3).prod(1).sqrt()
    levels = (side / (14 * finest_stride)).log2().floor().clamp(0, len(maps) - 1)
    pooled = maps[0].new_zeros(rois.shape[0], size, size, maps[0].shape[1]).permute(0, 3, 1, 2)
    for level, features in enumerate(maps):
        here = (levels == level).nonzero()[:, 0]
        pooled[here] = roi_align(features, rois[here], size, finest_stride << level)
    return pooled
