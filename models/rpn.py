"""Faster R-CNN's region proposal network, with the OOD protocol's L1 loss.

B images, A anchors, T targets; boxes are corners in pixels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.ood_config import RcnnConfig
from models.regions import (
    batched_nms_topk,
    clip_boxes,
    decode,
    encode,
    grid_offsets,
    match_boxes,
    nonempty,
    sample,
    with_coarser_levels,
)

RATIOS = (0.5, 1.0, 2.0)  # height over width
DELTA_STD = (1.0, 1.0)
NMS_IOU, POSITIVE_IOU, NEGATIVE_IOU = 0.7, 0.7, 0.3


class RPNOutputs(NamedTuple):
    """Holds the predictions on one pyramid level."""

    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)


class RPN(nn.Module):
    cell_anchors: Tensor  # the anchors around (0, 0), in strides

    def __init__(self, config: RcnnConfig) -> None:
        super().__init__()
        self.config = config
        self.conv = nn.Conv2d(config.width, config.width, 3, padding=1)
        shapes = len(RATIOS) * config.anchor_octaves
        self.outputs = nn.Conv2d(config.width, 5 * shapes, 1)  # four deltas and a logit each
        for layer in (self.conv, self.outputs):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))
        roots = torch.tensor(RATIOS).sqrt()
        half = config.anchor_scale / 2 * torch.stack([1 / roots, roots], 1)
        half = torch.cat([half * 2**octave for octave in range(config.anchor_octaves)])
        self.register_buffer("cell_anchors", torch.cat([-half, half], 1), persistent=False)

    def forward(self, maps: Sequence[Tensor]) -> list[RPNOutputs]:
        levels = []
        for level, features in enumerate(with_coarser_levels(maps, self.config.levels)):
            stride = self.config.finest_stride << level
            anchors = grid_offsets(features, stride)[:, None] + stride * self.cell_anchors
            outputs = self.outputs(self.conv(features).relu_()).permute(0, 2, 3, 1)
            outputs = outputs.reshape(len(features), -1, 5).float()
            levels.append(RPNOutputs(anchors.flatten(0, 1), outputs[..., 4], outputs[..., :4]))
        return levels

    @torch.no_grad()
    def propose(self, levels: Sequence[RPNOutputs], sizes: Tensor) -> list[Tensor]:
        """Returns each image's (n, 4) proposals, best first."""
        config = self.config
        pre_nms_topk, post_nms_topk = math.ceil(config.per_level / 2), config.proposals
        if self.training:
            pre_nms_topk, post_nms_topk = config.per_level, config.train_proposals or post_nms_topk
        per_level = []
        for index, level in enumerate(levels):
            logits, top = level.logits.topk(torch.sym_min(pre_nms_topk, level.logits.shape[1]))
            deltas = level.deltas.take_along_dim(top[..., None], 1)
            boxes = decode(level.anchors[top], deltas, DELTA_STD)
            per_level.append((boxes, logits, torch.full_like(top, index)))
        boxes, logits, level_ids = (torch.cat(parts, 1) for parts in zip(*per_level, strict=True))
        proposals = []
        for image, image_boxes in enumerate(clip_boxes(boxes, sizes)):
            rows = nonempty(image_boxes).nonzero()[:, 0]
            candidates = image_boxes[rows]
            scores, groups = logits[image, rows], level_ids[image, rows]
            keep = batched_nms_topk(candidates, scores, groups, NMS_IOU, post_nms_topk)
            proposals.append(candidates[keep])
        return proposals

    def losses(self, levels: Sequence[RPNOutputs], gt_boxes: Tensor) -> dict[str, Tensor]:
        """Returns the objectness and box losses.

        `gt_boxes` is (B, T, 4), with at least one slot, and zeros in the empty ones.
        """
        anchors = torch.cat([level.anchors for level in levels])
        logits = torch.cat([level.logits for level in levels], 1)
        deltas = torch.cat([level.deltas for level in levels], 1)
        matches = [match_anchors(anchors, image_boxes) for image_boxes in gt_boxes]
        positive, negative, matched = map(torch.stack, zip(*matches, strict=True))
        size = self.config.anchor_samples
        positive, negative = sample(positive, negative, size, size // 2)
        objectness = F.binary_cross_entropy_with_logits(
            logits, positive.float(), (positive | negative).float(), reduction="sum"
        )
        images, picks = positive.nonzero().unbind(1)
        target_deltas = encode(anchors[picks], gt_boxes[images, matched[images, picks]], DELTA_STD)
        box = (deltas[images, picks] - target_deltas).abs().sum()
        return {
            "rpn_objectness": objectness / (size * len(gt_boxes)),
            "rpn_box": self.config.box_weight * box / (size * len(gt_boxes)),
        }


def match_anchors(anchors: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns which anchors are positive, which are negative, and each one's box, as (A,) each."""
    best_iou, matched, low_quality_match = match_boxes(anchors, boxes, torch.finfo().tiny)
    positive = (best_iou >= POSITIVE_IOU) | low_quality_match
    return positive, (best_iou < NEGATIVE_IOU) & ~positive, matched
