"""Defines multi-scale deformable attention in plain PyTorch, which the kernels must match."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def deform_attn_reference(
    value: Tensor, shapes: Sequence[int], locations: Tensor, weights: Tensor
) -> Tensor:
    """Returns what `deform_attn` does for the same arguments, by `grid_sample`."""
    images, _, heads, channels = value.shape
    queries = locations.shape[1]
    levels = list(zip(shapes[::2], shapes[1::2], strict=True))
    tokens = value.to(locations.dtype).permute(0, 2, 3, 1).flatten(0, 1)  # (N·M, D, S)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)  # (N·M, Q, L, P, 2)
    weights = weights.transpose(1, 2).flatten(0, 1)[:, None]  # (N·M, 1, Q, L, P)
    sums = []
    for level, pixels in enumerate(tokens.split([height * width for height, width in levels], 2)):
        feature_map = pixels.unflatten(2, levels[level])
        samples = F.grid_sample(feature_map, grids[:, :, level], align_corners=False)
        sums.append((samples * weights[:, :, :, level]).sum(-1))  # (N·M, D, Q)
    output = torch.stack(sums).sum(0).view(images, heads * channels, queries)
    return output.transpose(1, 2).to(value.dtype)
