"""`--dense-queries` (ours): queries start where a dense head sees the centre of an object.

Learned anchors need many images before they cover every place and size. A dense head, as in
CenterNet and TTFNet, shares what it learns between places. B images, S cells, T targets, Q queries;
boxes are (cx, cy, w, h), as fractions of the unpadded image.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import LossConfig
from models.criterion import giou
from models.layers import MLP, Linear, classifier
from models.regions import iou
from models.transformer import Levels
from util.batch import Targets

SPREAD = 0.1  # the deviation of an object's bump, as a share of its size
DUPLICATE_IOU = 0.5
USUAL_SIDE = 4  # of a box, in cells


class Cells(NamedTuple):
    """Of the finest level."""

    tokens: Tensor  # (B, S, C)
    centres: Tensor  # (B or 1, S, 2)
    size: Tensor  # (B or 1, 1, 2), of one cell
    logits: Tensor  # (B, S, classes + 1)
    boxes: Tensor  # (B, S, 4)
    shape: tuple[int, int]

    @property
    def inside(self) -> Tensor:
        return (self.centres < 1).all(-1)


def without_duplicates(corners: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """Lowers the score of a box that repeats a better one of its class; the best come first. A
    large object has several peaks, and a short run does not teach the decoder to drop them."""
    overlaps = iou(corners[:, :, None], corners[:, None]) * (labels[:, :, None] == labels[:, None])
    worst = overlaps.triu(1).amax(1)
    return scores * (1 - worst * (worst > DUPLICATE_IOU))


class DenseQueries(nn.Module):
    used: Tensor

    def __init__(self, width: int, used_columns: Tensor) -> None:
        super().__init__()
        self.class_embed = classifier(width, len(used_columns))
        self.bbox_embed, self.content = MLP(width, width // 2, 4), Linear(width, width - 1)
        nn.init.zeros_(self.bbox_embed.last.weight)
        self.register_buffer("used", used_columns, persistent=False)

    def forward(self, tokens: Tensor, levels: Levels) -> Cells:
        height, width = levels.shapes[:2]
        tokens = tokens[:, : height * width]
        rows, columns = (torch.arange(side, device=tokens.device) for side in (height, width))
        size = 1 / (levels.sizes[0] * levels.valid_ratios[:, :1])
        centres = (
            torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1) + 0.5
        ) * size
        shift, growth = self.bbox_embed(tokens).float().chunk(2, -1)
        sides = USUAL_SIDE * size * growth.clamp(-4, 4).exp()
        boxes = torch.cat([centres + shift * sides / USUAL_SIDE, sides], -1)
        return Cells(
            tokens, centres, size, self.class_embed(tokens).float(), boxes, (height, width)
        )

    def queries(self, cells: Cells, count: int) -> tuple[Tensor, Tensor]:
        """The content and anchors of the highest peaks, and then of the best other cells."""
        heat = (cells.logits.detach().sigmoid() * self.used).amax(-1) * cells.inside
        grid = heat.unflatten(1, cells.shape)[:, None]
        is_peak = (grid >= F.max_pool2d(grid, 3, 1, 1)).flatten(1)
        ranks = F.pad(heat * (0.1 + is_peak), (0, count), value=-1)  # a small image repeats a cell
        best = ranks.topk(count).indices.clamp(max=heat.shape[1] - 1)[..., None]
        content = self.content(cells.tokens.gather(1, best.expand(-1, -1, cells.tokens.shape[2])))
        return content.float(), cells.boxes.detach().gather(1, best.expand(-1, -1, 4)).clamp(
            1e-3, 0.999
        )

    def losses(
        self, cells: Cells, targets: Targets, divisor: Tensor, config: LossConfig
    ) -> dict[str, Tensor]:
        valid, labels = F.pad(targets.valid, (0, 1)), F.pad(targets.labels, (0, 1))  # never empty
        wanted = F.pad(targets.boxes, (0, 0, 0, 1), value=0.5).where(valid[..., None], 0.5)
        spread = (SPREAD * wanted[..., 2:]).maximum(cells.size / 2)[:, None]
        offsets = (cells.centres[:, :, None] - wanted[:, None, :, :2]) / spread
        distances = offsets.square().sum(-1).masked_fill(~cells.inside[..., None], 1e4)
        # (B, S, T), exactly 1 at the cell that is nearest to each object's centre.
        bumps = ((distances.amin(1, keepdim=True) - distances) / 2).exp() * valid[:, None]
        heat = torch.zeros_like(cells.logits).scatter_reduce(
            2, labels[:, None].expand_as(bumps), bumps, "amax"
        )

        error = torch.where(heat == 1, -cells.logits, cells.logits)
        weights = torch.where(heat == 1, 1, (1 - heat) ** 4) * self.used * cells.inside[..., None]
        focal = (weights * error.sigmoid().square() * F.softplus(error)).sum()

        shares, nearest = (bumps / bumps.sum(1, keepdim=True).clamp(min=1)).max(-1)
        overlap = giou(cells.boxes, wanted.gather(1, nearest[..., None].expand(-1, -1, 4)))
        return {
            "dense_class": config.class_weight * focal / divisor,
            "dense_giou": 4 * config.giou_weight * (shares * (1 - overlap)).sum() / divisor,
        }
