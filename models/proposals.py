"""The class-agnostic proposal network: OLN-Box (Kim et al., 2022), as GOOD trains it on maps.

Neither stage classifies. Both predict how well a box is placed, which carries over to objects of
classes that training never labelled. B images, A anchors, T targets; boxes are corners in pixels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork, nms

from models.backbone import Normalize, Statistics, build_backbone, pad_to_multiple
from models.config import ProposalConfig
from models.regions import (
    cell_corners,
    decode,
    encode,
    has_area,
    nearest_boxes,
    pool_regions,
    sample,
    with_coarser_levels,
)
from util.batch import Batch, Targets
from util.box_ops import iou

KEPT_PER_IMAGE = 100


def centerness(anchors: Tensor, boxes: Tensor) -> Tensor:
    centres = (anchors[..., :2] + anchors[..., 2:]) / 2
    before, after = centres - boxes[..., :2], boxes[..., 2:] - centres
    balance = torch.minimum(before, after).clamp(min=0) / torch.maximum(before, after).clamp(1e-6)
    return balance.prod(-1).sqrt()


class ProposalNetwork(nn.Module):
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

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return [{"params": trained, "rate": "main", "clip": False}]

    def feature_maps(self, batch: Batch) -> list[Tensor]:
        pixels = pad_to_multiple(self.normalize(batch), self.backbone.strides[-1])
        stages = self.backbone(pixels, None, batch.unpadded_sizes)[self.first_stage :]
        return list(self.pyramid(dict(enumerate(stages))).values())[: self.config.levels]

    def first_pass(self, maps: list[Tensor], sizes: Tensor) -> tuple[Tensor, ...]:
        """Anchors (A, 4), their boxes (B, A, 4) and scores (B, A); the best of those, clipped."""
        config, levels = self.config, []
        for level, features in enumerate(with_coarser_levels(maps, config.levels)):
            hidden = F.normalize(self.anchor_conv(features).relu().permute(0, 2, 3, 1), dim=-1)
            outputs = self.anchor_outputs(hidden).flatten(1, 2).float()
            stride = config.finest_stride << level
            centres = cell_corners(features, stride)
            outward = config.anchor_scale * stride * outputs.new_tensor([-1, -1, 1, 1])
            boxes, scores = centres + outward * outputs[..., :4], outputs[..., 4].sigmoid()
            top_scores, top = scores.detach().topk(min(config.per_level, scores.shape[1]))
            regions = boxes.detach().take_along_dim(top[..., None], 1)
            regions = regions.clamp(min=0).minimum(sizes.repeat(1, 2)[:, None])
            levels.append(((centres + outward / 2)[None], boxes, scores, regions, top_scores))
        return tuple(torch.cat(parts, 1) for parts in zip(*levels, strict=True))

    def second_pass(self, maps: list[Tensor], images: Tensor, regions: Tensor) -> Tensor:
        """(R, 5) deltas and score logit, for (R, 4) regions of the (R,) images."""
        config = self.config
        rois = torch.cat([images[:, None], regions], 1)
        pooled = pool_regions(maps, rois, config.finest_stride, config.pool)
        outputs: Tensor = self.region_outputs(self.region_layers(pooled.flatten(1))).float()
        return outputs

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        maps = self.feature_maps(batch)
        anchors, boxes, scores, regions, _ = self.first_pass(maps, batch.sizes)
        # One empty slot more, so that a batch with no target has a nearest one too.
        targets = batch.targets._replace(boxes=F.pad(batch.targets.boxes, (0, 0, 0, 1)))
        losses = self.anchor_losses(anchors, boxes, scores, batch.sizes, targets)
        return losses | self.region_losses(maps, regions, targets)

    def anchor_losses(
        self, anchors: Tensor, boxes: Tensor, scores: Tensor, sizes: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        size = self.config.anchor_samples
        inside = ((anchors[..., :2] >= 0) & (anchors[..., 2:] <= sizes[:, None])).all(-1)
        each = zip(targets.boxes, inside, strict=True)
        matches = [nearest_boxes(anchors[0], own, 0.3, usable) for own, usable in each]
        best, nearest, favourite = map(torch.stack, zip(*matches, strict=True))
        wanted = targets.boxes.take_along_dim(nearest[..., None], 1)
        positive, negative = sample(
            (best >= 0.7) | favourite, inside & (best < 0.3), size, size // 2
        )
        divisor = (positive | negative).sum().clamp(min=1)
        box_loss = 10 * ((1 - iou(boxes, wanted)) * positive).sum() / divisor

        positive, negative = sample(best >= 0.3, inside & (best < 0.1), size, size)
        errors = (scores - centerness(anchors, wanted) * positive).abs() * (positive | negative)
        return {"anchor_box": box_loss, "centerness": errors.sum() / divisor}

    def region_losses(
        self, maps: list[Tensor], regions: Tensor, targets: Targets
    ) -> dict[str, Tensor]:
        size = self.config.region_samples
        regions = torch.cat([regions, targets.boxes], 1)
        best, nearest = iou(regions[:, :, None], targets.boxes[:, None]).max(-1)
        wanted = targets.boxes.take_along_dim(nearest[..., None], 1)
        positive, negative = sample(best >= 0.5, best < 0.5, size, size // 4)
        divisor = (positive | negative).sum()  # negatives take no loss, so they are never pooled
        images, picks = positive.nonzero().unbind(1)
        regions, wanted, best = regions[images, picks], wanted[images, picks], best[images, picks]
        outputs = self.second_pass(maps, images, regions)
        return {
            "region_box": (outputs[:, :4] - encode(regions, wanted)).abs().sum() / divisor,
            "region_iou": (outputs[:, 4].sigmoid() - best).abs().sum() / divisor,
        }

    def detect(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Each image's best boxes, as fractions of it, and their scores."""
        maps = self.feature_maps(batch)
        *_, regions, first_scores = self.first_pass(maps, batch.sizes)
        images, picks = has_area(regions).nonzero().unbind(1)
        outputs = self.second_pass(maps, images, regions[images, picks])
        boxes = decode(regions[images, picks], outputs[:, :4]) / batch.sizes.repeat(1, 2)[images]
        scores = (first_scores[images, picks] * outputs[:, 4].sigmoid()).sqrt()
        counts = images.bincount(minlength=len(regions)).tolist()
        found = []
        for own, own_scores in zip(
            boxes.clamp(0, 1).split(counts), scores.split(counts), strict=True
        ):
            kept = nms(own, own_scores, 0.7)[:KEPT_PER_IMAGE]
            found.append((own[kept], own_scores[kept]))
        return found
