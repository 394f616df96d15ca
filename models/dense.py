"""`--dense-queries` (ours): queries start at the boxes of a dense head, not at learned anchors.

Learned anchors need many images before they cover every place and size. A dense head shares what
it learns between places, and several queries then learn from each object, as in DETA. Scores learn
how well a box fits, as in TOOD.

B images, S cells, T targets, Q queries, K known classes. Boxes here are corners, in cells.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.backbone import conv_unit
from models.criterion import quality_loss
from models.layers import MLP, Linear, classifier
from models.transformer import Levels
from util.batch import Targets
from util.box_ops import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh, giou, iou

BEST_CELLS = 10  # of an object, which learn its class
SMALL_SIDE, SMALL_WIDTH = 4.5, 48  # the largest small object, in cells; its head's channels
MATCH_IOU, QUERIES_PER_TARGET = 0.35, 8
OTHER_QUERIES, SMALL_QUERIES = 100, 150  # at test time, for unknown objects


class Boxes(NamedTuple):
    corners: Tensor  # (B, S, 4)
    fit: Tensor  # (B, S): the logit of each one's IoU with an object of any class


class DenseOutputs(NamedTuple):
    tokens: Tensor  # (B, S, C)
    centres: Tensor  # (S, 2)
    extent: Tensor  # (B or 1, 1, 4): the image's width and height, twice
    logits: Tensor  # (B, S, K)
    boxes: Boxes
    small: Boxes

    @property
    def inside(self) -> Tensor:
        return (self.centres < self.extent[..., :2]).all(-1)


class QueryInit(NamedTuple):
    content: Tensor  # (B, Q, C - 1)
    anchors: Tensor  # (B, Q, 4), as the decoder takes them
    prior: Tensor  # (B, Q, K + 1): the dense head's probabilities, with the box's fit last


def _rows(values: Tensor, rows: Tensor) -> Tensor:
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[-1]))


def cluster_nms(
    corners: Tensor, scores: Tensor, max_iou: float, count: int, groups: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """(B, count) rows and scores: the best, with those that repeat a better one of their group put
    last at 0. It is NMS in a fixed number of steps, which a GPU need not wait for."""
    scores, rows = F.pad(scores, (0, 4 * count)).topk(4 * count)
    rows = rows.clamp(max=corners.shape[1] - 1)  # a small image repeats its last cell
    boxes = _rows(corners, rows)
    repeats = (iou(boxes[:, :, None], boxes[:, None]) > max_iou).float().triu(1)
    if groups is not None:
        repeats = repeats * (groups.gather(1, rows)[:, :, None] == groups.gather(1, rows)[:, None])
    kept = torch.ones_like(scores)
    for _ in range(3):
        kept = ((kept[:, None] @ repeats)[:, 0] == 0).float()
    best = (scores + kept * (scores > 0)).topk(count).indices
    return rows.gather(1, best), (scores * kept).gather(1, best)


def assign(anchors: Tensor, targets: Targets) -> Tensor:
    """(1, B, Q): the target that each query's anchor overlaps most, or -1."""
    overlaps = iou(
        box_cxcywh_to_xyxy(anchors)[:, :, None], box_cxcywh_to_xyxy(targets.boxes)[:, None]
    )
    best, nearest = F.pad(overlaps * targets.valid[:, None], (0, 1)).max(-1)
    return nearest.where(best > MATCH_IOU, -1)[None]


def _shares(weights: Tensor) -> Tensor:
    return weights / (weights.sum(-1, keepdim=True) + 1e-9)


def _box_losses(boxes: Boxes, wanted: Tensor, overlaps: Tensor, shares: Tensor) -> Tensor:
    """(B, S) weighted by each target's (B, T, S) shares of the cells, and the fit's loss alone."""
    weights, nearest = shares.max(1)
    fit = F.binary_cross_entropy_with_logits(boxes.fit, overlaps.amax(1), reduction="none")
    misplaced = 1 - giou(
        box_xyxy_to_cxcywh(boxes.corners), box_xyxy_to_cxcywh(_rows(wanted, nearest))
    )
    return torch.stack([(2 * misplaced + fit) * weights, fit])


class DenseQueries(nn.Module):
    """The main head reads the neck, which sees far and so finds large objects. A second, shallow
    one reads the patches themselves, and proposes small boxes alone."""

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
        rows, columns = (torch.arange(side, device=tokens.device) for side in (height, width))
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1) + 0.5
        extent = (levels.sizes[0] * levels.valid_ratios[:, :1]).repeat(1, 1, 2)
        reach, fit = self.bbox_embed(tokens).float().split(4, -1)
        before, after = (2 * reach.clamp(-4, 4).exp()).chunk(2, -1)
        boxes = Boxes(torch.cat([centres - before, centres + after], -1), fit[..., 0])
        weight, bias = self.class_embed.weight[: self.known], self.class_embed.bias[: self.known]
        logits = F.linear(tokens, weight, bias).float()
        return DenseOutputs(
            tokens, centres, extent, logits, boxes, self.small_boxes(patches, centres)
        )

    def small_boxes(self, patches: list[Tensor], centres: Tensor) -> Boxes:
        middle, last = (
            layer(x.permute(0, 2, 3, 1)) for layer, x in zip(self.small_proj, patches, strict=True)
        )
        x = self.small_norm((middle + last).permute(0, 3, 1, 2))
        for layer in self.small_layers:
            x = x + layer(x)
        shift, growth, fit = self.small_embed(x.flatten(2).mT).float().split(2, -1)
        half = (1.4 * growth.tanh()).exp()
        return Boxes(torch.cat([centres + shift - half, centres + shift + half], -1), fit[..., 0])

    def queries(self, cells: DenseOutputs, count: int) -> QueryInit:
        """The best boxes of known classes, then the best fits of any, then the best small ones."""
        classes = cells.logits.detach().sigmoid()
        large, small = (Boxes(b.corners.detach(), b.fit.detach().sigmoid()) for b in cells[-2:])
        best = torch.maximum(classes.amax(-1), 0.2 * large.fit)
        pools = [(large, best, 0.7, -(-count // 2), 1.0), (small, small.fit, 0.6, 8, 0.3)]
        if not self.training:
            pools = [
                (large, best, 0.7, count, 1.0),
                (large, large.fit, 0.6, OTHER_QUERIES, 0.0),
                (small, small.fit, 0.6, SMALL_QUERIES, 0.3),
            ]
        parts = []
        for boxes, scores, max_iou, most, trust in pools:
            rows, _ = cluster_nms(boxes.corners, scores * cells.inside, max_iou, most)
            prior = torch.cat(
                [trust * _rows(classes, rows), boxes.fit.gather(1, rows)[..., None]], -1
            )
            parts.append((_rows(cells.tokens, rows), _rows(boxes.corners, rows), prior))
        tokens, corners, prior = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        anchors = box_xyxy_to_cxcywh((corners / cells.extent).clamp(0, 1)).clamp(1e-3, 0.999)
        return QueryInit(self.content(tokens).float(), anchors, prior)

    def losses(self, cells: DenseOutputs, targets: Targets, divisor: Tensor) -> dict[str, Tensor]:
        valid = F.pad(targets.valid, (0, 1))[..., None]  # never empty
        labels = F.pad(targets.labels, (0, 1)).clamp(max=self.known)  # a pseudo-box is K
        wanted = (
            box_cxcywh_to_xyxy(F.pad(targets.boxes, (0, 0, 0, 1)).where(valid, 0.5)) * cells.extent
        )
        with torch.no_grad():  # (B, T, S) each
            centre, size = box_xyxy_to_cxcywh(wanted)[:, :, None].chunk(2, -1)
            offsets = ((cells.centres - centre) / (size / 2).clamp(min=0.75)).square()
            within = (offsets.amax(-1) <= 1) & valid & cells.inside[:, None]
            central = (-2 * offsets.sum(-1)).exp() * within
            is_small = valid & (size.prod(-1) < SMALL_SIDE**2)
            overlaps = iou(cells.boxes.corners[:, None], wanted[:, :, None]) * valid
            small_overlaps = iou(cells.small.corners[:, None], wanted[:, :, None]) * is_small

            logits = torch.cat([cells.logits, cells.boxes.fit[..., None]], -1)
            sure = _rows(logits.mT, labels).sigmoid()
            aligned = central * (overlaps + 0.01) ** 3 * sure.sqrt()
            least = aligned.topk(min(BEST_CELLS, aligned.shape[-1])).values[..., -1:]
            aligned = aligned * (aligned >= least) / (aligned.amax(-1, keepdim=True) + 1e-12)
            best_overlap = (overlaps * (aligned > 0)).amax(-1, keepdim=True)
            owner = aligned.argmax(1)
            quality = (aligned * best_overlap).gather(1, owner[:, None])[:, 0]

        goal = (
            labels.gather(1, owner)[..., None] == torch.arange(self.known, device=labels.device)
        ) * quality[..., None]
        by_class = quality_loss(cells.logits, goal).sum(-1) * cells.inside
        large = _box_losses(cells.boxes, wanted, overlaps, _shares(central**2) + _shares(aligned))
        small = _box_losses(cells.small, wanted, small_overlaps, _shares(central**2 * is_small))
        # Unlabelled objects lie in the background, so it counts for little.
        background = ((0.2 * large[1] + small[1]) * cells.inside).sum(1) / cells.inside.sum(1)
        return {
            "dense_class": 0.6 * by_class.sum() / divisor,
            "dense_boxes": large[0].sum() / divisor,
            "dense_small": 2 * small[0].sum() / divisor,
            "dense_background": background.mean(),
        }
