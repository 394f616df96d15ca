"""Aligned RoIAlign with adaptive sampling. On a CPU it is a sparse matrix times the map's cells:
torchvision's kernel there takes one channel at a time, and one thread for its gradient.

R RoIs of p x p bins. Bilinear sampling is separable, so a bin's weights are those of its rows
times those of its columns.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers import runs_on_cpu


def _axis_weights(low: Tensor, high: Tensor, bins: int, cells: int) -> tuple[Tensor, Tensor]:
    """Returns the cells that each bin reads along one axis, and their weights, as (R, p, n)."""
    step = ((high - low) / bins)[:, None, None]
    count = step.ceil()
    samples = torch.arange(max(1, int(count.max())))
    offsets = torch.arange(bins)[:, None] + (samples + 0.5) / count.clamp(min=1)
    positions = low[:, None, None] + step * offsets
    inside = (samples < count) & (positions >= -1) & (positions <= cells)
    sample_weights = inside / count.clamp(min=1)
    positions = positions.clamp(0, cells - 1)
    read = positions[..., :1].floor() + torch.arange(len(samples) + 1)
    bilinear = (1 - (positions[..., None] - read[..., None, :]).abs()).relu()
    return read.long(), (bilinear * sample_weights[..., None]).sum(-2)


class _WeightedRows(torch.autograd.Function):
    """Sums each bin's weighted rows. The gradient is the same sum, by row in place of by bin."""

    @staticmethod
    def _sums(table: Tensor, rows: Tensor, weights: Tensor, bags: Tensor, count: int) -> Tensor:
        starts = torch.searchsorted(bags, torch.arange(count))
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
    """Pools (R, 5) RoIs, each an image index and a box in pixels, to (R, C, size, size)."""
    if not runs_on_cpu(features) or not len(rois):
        import torchvision  # slow to import

        pooled = torchvision.ops.roi_align(
            features.float(), rois, size, 1 / stride, sampling_ratio=0, aligned=True
        )
        return pooled.to(features.dtype)  # type: ignore[no-any-return]
    _, channels, height, width = features.shape
    left, top, right, bottom = (rois[:, 1:].float() / stride - 0.5).unbind(1)
    rows, y_weights = _axis_weights(top, bottom, size, height)
    columns, x_weights = _axis_weights(left, right, size, width)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None]).flatten()
    rows = (rois[:, :1, None].long() * height + rows) * width
    cells = (rows[:, :, None, :, None] + columns[:, None, :, None]).flatten()
    (used,) = weights.nonzero().unbind(1)
    bins = used // (y_weights.shape[2] * x_weights.shape[2])
    table = features.permute(0, 2, 3, 1).reshape(-1, channels)
    sums: Tensor = _WeightedRows.apply(table, cells[used], weights[used], bins, len(rois) * size**2)
    return sums.view(-1, size, size, channels).permute(0, 3, 1, 2)
