"""Faster R-CNN's region proposal network, with the OOD protocol's L1 loss.

B images, A anchors, T targets; boxes are corners in pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.ood_config import RcnnConfig
from models.regions import (
    batched_nms_topk,
    cell_corners,
    decode,
    encode,
    has_area,
    nearest_boxes,
    sample,
    with_coarser_levels,
)

RATIOS = (0.5, 1.0, 2.0)  # height over width
UNSCALED = (1.0, 1.0, 1.0, 1.0)
NMS_IOU, POSITIVE_IOU, NEGATIVE_IOU = 0.7, 0.7, 0.3


class RPNOutputs(NamedTuple):
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)


class RPN(nn.Module):
    extents: Tensor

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
        self.register_buffer("extents", torch.cat([-half, half], 1), persistent=False)

    def forward(self, maps: Sequence[Tensor]) -> list[RPNOutputs]:
        levels = []
        for level, features in enumerate(with_coarser_levels(maps, self.config.levels)):
            stride = self.config.finest_stride << level
            anchors = cell_corners(features, stride)[:, None] + stride * self.extents
            outputs = self.outputs(self.conv(features).relu_()).permute(0, 2, 3, 1)
            outputs = outputs.reshape(len(features), -1, 5).float()
            levels.append(RPNOutputs(anchors.flatten(0, 1), outputs[..., 4], outputs[..., :4]))
        return levels

    @torch.no_grad()
    def propose(self, levels: Sequence[RPNOutputs], sizes: Tensor) -> list[Tensor]:
        """Each image's proposals, best first."""
        most = self.config.per_level if self.training else -(-self.config.per_level // 2)
        kept = (self.training and self.config.train_proposals) or self.config.proposals
        best = []
        for index, level in enumerate(levels):
            logits, top = level.logits.topk(torch.sym_min(most, level.logits.shape[1]))
            boxes = decode(
                level.anchors[top], level.deltas.take_along_dim(top[..., None], 1), UNSCALED
            )
            best.append((boxes, logits, torch.full_like(top, index)))
        boxes, logits, groups = (torch.cat(parts, 1) for parts in zip(*best, strict=True))
        boxes = boxes.clamp(min=0).minimum(sizes.repeat(1, 2)[:, None])
        proposals = []
        for own, own_logits, group, real in zip(
            boxes, logits, groups, has_area(boxes), strict=True
        ):
            rest = own_logits[real], group[real], NMS_IOU, kept
            proposals.append(own[real][batched_nms_topk(own[real], *rest)])
        return proposals

    def losses(self, levels: Sequence[RPNOutputs], boxes: Tensor) -> dict[str, Tensor]:
        """`boxes` is (B, T, 4), with at least one slot, and zeros in the empty ones."""
        anchors = torch.cat([level.anchors for level in levels])
        logits = torch.cat([level.logits for level in levels], 1)
        deltas = torch.cat([level.deltas for level in levels], 1)
        matches = [match_anchors(anchors, own) for own in boxes]
        positive, negative, nearest = map(torch.stack, zip(*matches, strict=True))
        size = self.config.anchor_samples
        positive, negative = sample(positive, negative, size, size // 2)
        objectness = F.binary_cross_entropy_with_logits(
            logits, positive.float(), (positive | negative).float(), reduction="sum"
        )
        images, picks = positive.nonzero().unbind(1)
        wanted = encode(anchors[picks], boxes[images, nearest[images, picks]], UNSCALED)
        box = (deltas[images, picks] - wanted).abs().sum()
        return {
            "rpn_objectness": objectness / (size * len(boxes)),
            "rpn_box": self.config.box_weight * box / (size * len(boxes)),
        }


def match_anchors(anchors: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(A,) each: positive, negative, and the nearest box. A box's best anchors are positive."""
    best, nearest, favourite = nearest_boxes(anchors, boxes, torch.finfo().tiny)
    positive = (best >= POSITIVE_IOU) | favourite
    return positive, (best < NEGATIVE_IOU) & ~positive, nearest
