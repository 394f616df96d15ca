"""Aligned RoIAlign with adaptive sampling. On a CPU it is a sparse matrix times the map's cells:
torchvision's kernel there takes one channel at a time, and one thread for its gradient.

R RoIs of p x p bins. Bilinear sampling is separable, so a bin's weights are those of its rows
times those of its columns.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from models.layers import runs_on_cpu


def _axis_weights(low: Tensor, high: Tensor, bins: int, cells: int) -> tuple[Tensor, Tensor]:
    """(R, p, n) each: the cells that a bin reads along one axis, and their weights."""
    step = ((high - low) / bins)[:, None, None]
    count = step.ceil()
    samples = torch.arange(max(1, int(count.max())))
    places = low[:, None, None] + step * (
        torch.arange(bins)[:, None] + (samples + 0.5) / count.clamp(min=1)
    )
    shares = ((samples < count) & (places >= -1) & (places <= cells)) / count.clamp(min=1)
    places = places.clamp(0, cells - 1)
    read = places[..., :1].floor() + torch.arange(len(samples) + 1)
    weights = (1 - (places[..., None] - read[..., None, :]).abs()).relu() * shares[..., None]
    return read.long(), weights.sum(-2)


class _WeightedRows(torch.autograd.Function):
    """Each bin's weighted sum of rows. The gradient is the same sum, by row in place of by bin."""

    @staticmethod
    def _sums(table: Tensor, rows: Tensor, weights: Tensor, owners: Tensor, count: int) -> Tensor:
        starts = torch.searchsorted(owners, torch.arange(count))
        return F.embedding_bag(
            rows, table, starts, mode="sum", per_sample_weights=weights.to(table)
        )

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, rows: Tensor, weights: Tensor, bins: Tensor, count: int
    ) -> Tensor:
        ctx.save_for_backward(rows, weights, bins)
        ctx.rows = len(table)
        return _WeightedRows._sums(table, rows, weights, bins, count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, bins = ctx.saved_tensors
        rows, order = rows.sort(stable=True)
        sums = _WeightedRows._sums(grad.contiguous(), bins[order], weights[order], rows, ctx.rows)
        return sums, None, None, None, None


def roi_align(features: Tensor, rois: Tensor, size: int, stride: int) -> Tensor:
    """(R, C, size, size), for (R, 5) image indices and corners in pixels."""
    if not runs_on_cpu(features) or not len(rois):
        pooled = torchvision.ops.roi_align(features.float(), rois, size, 1 / stride, 0, True)
        return pooled.to(features.dtype)  # type: ignore[no-any-return]
    _, channels, height, width = features.shape
    left, top, right, bottom = (rois[:, 1:].float() / stride - 0.5).unbind(1)
    rows, down = _axis_weights(top, bottom, size, height)
    columns, along = _axis_weights(left, right, size, width)
    weights = (down[:, :, None, :, None] * along[:, None, :, None]).flatten()
    rows = (rois[:, :1, None].long() * height + rows) * width
    cells = (rows[:, :, None, :, None] + columns[:, None, :, None]).flatten()
    (used,) = weights.nonzero().unbind(1)
    bins, table = used // (down.shape[2] * along.shape[2]), features.permute(0, 2, 3, 1)
    sums: Tensor = _WeightedRows.apply(
        table.reshape(-1, channels), cells[used], weights[used], bins, len(rois) * size**2
    )
    return sums.view(-1, size, size, channels).permute(0, 3, 1, 2)
