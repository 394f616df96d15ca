"""The class-agnostic proposal network: OLN-Box (Kim et al., 2022), as GOOD trains it on maps.

Neither stage classifies. Both predict how well a box is placed, which carries over to objects of
classes that training never labelled. B images, A anchors, T targets; boxes are corners in pixels.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork, nms

from models.backbone import Normalize, Statistics, build_backbone, pad_to_multiple
from models.config import ProposalConfig
from models.regions import (
    clip_boxes,
    decode,
    encode,
    grid_offsets,
    match_boxes,
    nonempty,
    pool_rois,
    sample,
    with_coarser_levels,
)
from util.batch import Batch
from util.box_ops import iou

KEPT_PER_IMAGE, NMS_IOU = 100, 0.7


class AnchorOutputs(NamedTuple):
    """Holds the first stage's predictions, and the P best of them as proposals."""

    anchors: Tensor  # (1, A, 4)
    boxes: Tensor  # (B, A, 4)
    scores: Tensor  # (B, A), the predicted centerness
    proposals: Tensor  # (B, P, 4), clipped to the image
    proposal_scores: Tensor  # (B, P)


def centerness(anchors: Tensor, boxes: Tensor) -> Tensor:
    """Returns FCOS's centerness of each anchor's centre in its box, and 0 outside the box."""
    centres = (anchors[..., :2] + anchors[..., 2:]) / 2
    before, after = centres - boxes[..., :2], boxes[..., 2:] - centres
    balance = torch.minimum(before, after).clamp(min=0) / torch.maximum(before, after).clamp(1e-6)
    return balance.prod(-1).sqrt()


class ProposalNetwork(nn.Module):
    directions: Tensor  # in which a box's four sides lie from its centre

    def __init__(self, config: ProposalConfig, statistics: Statistics) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.normalize = Normalize(statistics)
        self.backbone = build_backbone(config.backbone, width, config.fine_tune, train_norms=True)
        self.first_stage = self.backbone.stage_of(config.finest_stride)
        self.pyramid = FeaturePyramidNetwork(self.backbone.channels[self.first_stage :], width)
        for unused in self.pyramid.layer_blocks[config.levels :]:
            unused.requires_grad_(False)
        self.anchor_conv = nn.Conv2d(width, width, 3, padding=1)
        self.anchor_outputs = nn.Linear(width, 5)  # left, top, right, bottom, centerness
        self.region_layers = nn.Sequential(
            nn.Linear(width * config.pool**2, config.hidden),
            nn.ReLU(),
            nn.Linear(config.hidden, config.hidden),
            nn.ReLU(),
        )
        self.region_outputs = nn.Linear(config.hidden, 5)  # four deltas, IoU
        heads = self.anchor_conv, self.anchor_outputs, self.region_outputs
        for layer in (*self.pyramid.modules(), *self.region_layers, *heads):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.zeros_(layer.get_parameter("bias"))
                if layer in heads:
                    nn.init.normal_(layer.weight, std=0.01)
                else:
                    nn.init.xavier_uniform_(layer.weight)
        nn.init.normal_(self.region_outputs.weight[:4], std=0.001)
        nn.init.constant_(self.anchor_outputs.bias[:4], 0.5)  # a box starts as its anchor
        self.register_buffer("directions", torch.tensor([-1.0, -1, 1, 1]), persistent=False)

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [{"params": trained, "rate": "main", "clip": False}]

    def feature_maps(self, batch: Batch) -> list[Tensor]:
        pixels = pad_to_multiple(self.normalize(batch), self.backbone.strides[-1])
        maps = self.backbone(pixels, None, batch.unpadded_sizes)[self.first_stage :]
        return list(self.pyramid(dict(enumerate(maps))).values())[: self.config.levels]

    def anchor_head(self, maps: list[Tensor], sizes: Tensor) -> AnchorOutputs:
        """Predicts a box and its centerness for each anchor, and picks each level's best."""
        config, levels = self.config, []
        for level, features in enumerate(with_coarser_levels(maps, config.levels)):
            hidden = F.normalize(self.anchor_conv(features).relu().permute(0, 2, 3, 1), dim=-1)
            outputs = self.anchor_outputs(hidden).flatten(1, 2).float()
            stride = config.finest_stride << level
            centres = grid_offsets(features, stride)
            outward = config.anchor_scale * stride * self.directions
            anchors = (centres + outward / 2)[None]
            boxes, scores = centres + outward * outputs[..., :4], outputs[..., 4].sigmoid()
            top_scores, top = scores.detach().topk(min(config.per_level, scores.shape[1]))
            proposals = clip_boxes(boxes.detach().take_along_dim(top[..., None], 1), sizes)
            levels.append(AnchorOutputs(anchors, boxes, scores, proposals, top_scores))
        return AnchorOutputs(*(torch.cat(parts, 1) for parts in zip(*levels, strict=True)))

    def roi_head(self, maps: list[Tensor], images: Tensor, proposals: Tensor) -> Tensor:
        """Returns four deltas and an IoU logit, as (R, 5), for proposals in the (R,) images."""
        rois = torch.cat([images[:, None], proposals], 1)
        pooled = pool_rois(maps, rois, self.config.finest_stride, self.config.pool)
        outputs: Tensor = self.region_outputs(self.region_layers(pooled.flatten(1))).float()
        return outputs

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the weighted losses by name."""
        maps = self.feature_maps(batch)
        outputs = self.anchor_head(maps, batch.sizes)
        # One empty slot more, so that a batch with no target has a box to match too.
        gt_boxes = F.pad(batch.targets.boxes, (0, 0, 0, 1))
        losses = self.anchor_losses(outputs, batch.sizes, gt_boxes)
        return losses | self.roi_losses(maps, outputs.proposals, gt_boxes)

    def anchor_losses(
        self, outputs: AnchorOutputs, sizes: Tensor, gt_boxes: Tensor
    ) -> dict[str, Tensor]:
        """Returns the first stage's IoU loss and its L1 loss on centerness."""
        anchors, size = outputs.anchors, self.config.anchor_samples
        inside = ((anchors[..., :2] >= 0) & (anchors[..., 2:] <= sizes[:, None])).all(-1)
        matches = [
            match_boxes(anchors[0], image_boxes, low_quality_iou=0.3, usable=image_inside)
            for image_boxes, image_inside in zip(gt_boxes, inside, strict=True)
        ]
        best_iou, matched, low_quality_match = map(torch.stack, zip(*matches, strict=True))
        matched_boxes = gt_boxes.take_along_dim(matched[..., None], 1)

        foreground, background = (best_iou >= 0.7) | low_quality_match, inside & (best_iou < 0.3)
        positive, negative = sample(foreground, background, size, size // 2)
        num_samples = (positive | negative).sum().clamp(min=1)
        box_loss = 10 * ((1 - iou(outputs.boxes, matched_boxes)) * positive).sum() / num_samples

        positive, negative = sample(best_iou >= 0.3, inside & (best_iou < 0.1), size, size)
        target = centerness(anchors, matched_boxes) * positive
        errors = (outputs.scores - target).abs() * (positive | negative)
        return {"anchor_box": box_loss, "centerness": errors.sum() / num_samples}

    def roi_losses(
        self, maps: list[Tensor], proposals: Tensor, gt_boxes: Tensor
    ) -> dict[str, Tensor]:
        """Returns the second stage's L1 losses on the box deltas and on the predicted IoU."""
        size = self.config.region_samples
        proposals = torch.cat([proposals, gt_boxes], 1)
        best_iou, matched = iou(proposals[:, :, None], gt_boxes[:, None]).max(-1)
        positive, negative = sample(best_iou >= 0.5, best_iou < 0.5, size, size // 4)
        num_samples = (positive | negative).sum()
        images, picks = positive.nonzero().unbind(1)  # negatives take no loss, so are never pooled
        proposals, target_iou = proposals[images, picks], best_iou[images, picks]
        target_deltas = encode(proposals, gt_boxes[images, matched[images, picks]])
        outputs = self.roi_head(maps, images, proposals)
        return {
            "region_box": (outputs[:, :4] - target_deltas).abs().sum() / num_samples,
            "region_iou": (outputs[:, 4].sigmoid() - target_iou).abs().sum() / num_samples,
        }

    def detect(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Returns each image's best boxes, as fractions of its size, and their scores."""
        maps = self.feature_maps(batch)
        first = self.anchor_head(maps, batch.sizes)
        images, picks = nonempty(first.proposals).nonzero().unbind(1)
        proposals = first.proposals[images, picks]
        outputs = self.roi_head(maps, images, proposals)
        boxes = (decode(proposals, outputs[:, :4]) / batch.sizes.repeat(1, 2)[images]).clamp(0, 1)
        scores = (first.proposal_scores[images, picks] * outputs[:, 4].sigmoid()).sqrt()
        counts = images.bincount(minlength=len(batch.images)).tolist()
        detections = []
        for image_boxes, image_scores in zip(
            boxes.split(counts), scores.split(counts), strict=True
        ):
            keep = nms(image_boxes, image_scores, NMS_IOU)[:KEPT_PER_IMAGE]
            detections.append((image_boxes[keep], image_scores[keep]))
        return detections
