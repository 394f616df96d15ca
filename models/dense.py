"""`--dense-queries` (ours): queries start at the boxes of a dense head, not at learned anchors.

Learned anchors need many images before they cover every place and size. A dense head shares what
it learns between places, and several queries then learn from each object, as in DETA. Scores learn
the IoU of their box, as in TOOD.

B images, S cells, T targets, Q queries, K known classes. The dense head's boxes are corners, in
cells of the feature map.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.assignment import (
    centre_prior,
    dense_box_losses,
    normalize_per_target,
    point_grid,
    task_aligned_assignment,
)
from models.backbone import conv_unit
from models.criterion import quality_focal_loss
from models.layers import MLP, Linear, classifier
from models.transformer import Levels
from util.batch import Targets
from util.box_ops import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh, gather_rows, iou, nms_topk

SMALL_SIDE = 4.5  # of the largest small object, in cells
SMALL_WIDTH = 48  # channels of the head for small objects
AGNOSTIC_QUERIES, SMALL_QUERIES = 100, 150  # added at test time, for unknown objects


class DenseBoxes(NamedTuple):
    corners: Tensor  # (B, S, 4)
    iou_logits: Tensor  # (B, S): each box's predicted IoU with an object of any class


class DenseOutputs(NamedTuple):
    tokens: Tensor  # (B, S, C)
    centres: Tensor  # (S, 2)
    extent: Tensor  # (B or 1, 1, 4): the image's width and height, twice
    logits: Tensor  # (B, S, K)
    boxes: DenseBoxes
    small: DenseBoxes

    @property
    def unpadded(self) -> Tensor:
        """Tells which cells lie on the image, as (B or 1, S)."""
        return (self.centres < self.extent[..., :2]).all(-1)


class QueryInit(NamedTuple):
    content: Tensor  # (B, Q, C - 1)
    anchors: Tensor  # (B, Q, 4), as the decoder takes them
    class_prob: Tensor  # (B, Q, K), by the dense head
    iou_score: Tensor  # (B, Q), by the dense head


class DenseQueries(nn.Module):
    """Two dense heads propose the queries. The main one reads the neck, which sees far and so finds
    large objects. A shallow one reads the patches themselves, and proposes small boxes alone."""

    def __init__(self, width: int, patch_width: int, known: int, columns: int) -> None:
        super().__init__()
        self.known, self.class_embed = known, classifier(width, columns)
        self.bbox_embed, self.content = MLP(width, 64, 5), Linear(width, width - 1)
        self.small_proj = nn.ModuleList(Linear(patch_width, SMALL_WIDTH) for _ in range(2))
        self.small_norm = nn.GroupNorm(4, SMALL_WIDTH)
        self.small_layers = nn.ModuleList(conv_unit(SMALL_WIDTH, SMALL_WIDTH) for _ in range(2))
        self.small_embed = MLP(SMALL_WIDTH, 64, 5)
        for head in (self.bbox_embed, self.small_embed):
            nn.init.zeros_(head.last.weight)

    def forward(self, tokens: Tensor, levels: Levels, patches: list[Tensor]) -> DenseOutputs:
        height, width = levels.shapes[:2]
        tokens = tokens[:, : height * width]
        centres = point_grid(height, width, tokens.device)
        extent = (levels.sizes[0] * levels.valid_ratios[:, :1]).repeat(1, 1, 2)
        log_distances, iou_logits = self.bbox_embed(tokens).float().split(4, -1)
        before, after = (2 * log_distances.clamp(-4, 4).exp()).chunk(2, -1)
        boxes = DenseBoxes(torch.cat([centres - before, centres + after], -1), iou_logits[..., 0])
        weight, bias = self.class_embed.weight[: self.known], self.class_embed.bias[: self.known]
        logits = F.linear(tokens, weight, bias).float()
        small = self.small_boxes(patches, centres)
        return DenseOutputs(tokens, centres, extent, logits, boxes, small)

    def small_boxes(self, patches: list[Tensor], centres: Tensor) -> DenseBoxes:
        middle, last = (
            layer(x.permute(0, 2, 3, 1)) for layer, x in zip(self.small_proj, patches, strict=True)
        )
        x = self.small_norm((middle + last).permute(0, 3, 1, 2))
        for layer in self.small_layers:
            x = x + layer(x)
        shift, log_size, iou_logits = self.small_embed(x.flatten(2).mT).float().split(2, -1)
        half = (1.4 * log_size.tanh()).exp()
        corners = torch.cat([centres + shift - half, centres + shift + half], -1)
        return DenseBoxes(corners, iou_logits[..., 0])

    def queries(self, dense: DenseOutputs, count: int) -> QueryInit:
        """Selects the best boxes of known classes, then those of any class, then small ones."""
        class_prob = dense.logits.detach().sigmoid()

        def select(
            boxes: DenseBoxes, scores: Tensor, count: int, max_iou: float, class_weight: float
        ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            corners, scores = boxes.corners.detach(), scores * dense.unpadded
            rows, _ = nms_topk(corners, scores, max_iou, count, exact=not self.training)
            return (
                gather_rows(dense.tokens, rows),
                gather_rows(corners, rows),
                class_weight * gather_rows(class_prob, rows),
                boxes.iou_logits.detach().sigmoid().gather(1, rows),
            )

        iou_score = dense.boxes.iou_logits.detach().sigmoid()
        small_score = dense.small.iou_logits.detach().sigmoid()
        known_score = torch.maximum(class_prob.amax(-1), 0.2 * iou_score)
        if self.training:
            selections = [
                select(dense.boxes, known_score, (count + 1) // 2, max_iou=0.7, class_weight=1),
                select(dense.small, small_score, 8, max_iou=0.6, class_weight=0.3),
            ]
        else:
            selections = [
                select(dense.boxes, known_score, count, max_iou=0.7, class_weight=1),
                select(dense.boxes, iou_score, AGNOSTIC_QUERIES, max_iou=0.6, class_weight=0),
                select(dense.small, small_score, SMALL_QUERIES, max_iou=0.6, class_weight=0.3),
            ]
        tokens, corners, class_prob, iou_score = (
            torch.cat(parts, 1) for parts in zip(*selections, strict=True)
        )
        anchors = box_xyxy_to_cxcywh((corners / dense.extent).clamp(0, 1)).clamp(1e-3, 0.999)
        return QueryInit(self.content(tokens).float(), anchors, class_prob, iou_score)

    def losses(self, dense: DenseOutputs, targets: Targets, num_boxes: Tensor) -> dict[str, Tensor]:
        valid = F.pad(targets.valid, (0, 1))[..., None]  # one slot more, so that T is never 0
        labels = F.pad(targets.labels, (0, 1)).clamp(max=self.known)  # a pseudo-box is K
        boxes = F.pad(targets.boxes, (0, 0, 0, 1)).where(valid, 0.5)
        boxes, unpadded = box_cxcywh_to_xyxy(boxes) * dense.extent, dense.unpadded
        with torch.no_grad():  # (B, T, S) each
            prior = centre_prior(dense.centres, boxes) * (valid & unpadded[:, None])
            areas = box_xyxy_to_cxcywh(boxes)[..., 2:].prod(-1, keepdim=True)
            is_small = valid & (areas < SMALL_SIDE**2)
            overlaps = iou(dense.boxes.corners[:, None], boxes[:, :, None]) * valid
            small_overlaps = iou(dense.small.corners[:, None], boxes[:, :, None]) * is_small
            logits = torch.cat([dense.logits, dense.boxes.iou_logits[..., None]], -1)
            scores = gather_rows(logits.mT, labels).sigmoid()
            assigned = task_aligned_assignment(prior, overlaps, scores)

        classes = torch.arange(self.known, device=labels.device)
        one_hot = labels.gather(1, assigned.target)[..., None] == classes
        class_loss = quality_focal_loss(dense.logits, one_hot * assigned.quality[..., None])
        weights = normalize_per_target(prior**2) + normalize_per_target(assigned.alignment)
        box_loss, iou_loss = dense_box_losses(*dense.boxes, boxes, overlaps, weights)
        weights = normalize_per_target(prior**2 * is_small)
        small_loss, small_iou_loss = dense_box_losses(*dense.small, boxes, small_overlaps, weights)
        # Unlabelled objects lie in the background, so it counts for little.
        background = ((0.2 * iou_loss + small_iou_loss) * unpadded).sum(1) / unpadded.sum(1)
        return {
            "dense_class": 0.6 * (class_loss.sum(-1) * unpadded).sum() / num_boxes,
            "dense_boxes": box_loss.sum() / num_boxes,
            "dense_small": 2 * small_loss.sum() / num_boxes,
            "dense_background": background.mean(),
        }
