"""Building blocks. The faster CPU forms of standard layers live here and nowhere else."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

PRIOR_LOGIT = -math.log(99)  # every sigmoid starts at 0.01
LARGE_PRODUCT = 2**26  # multiplications; below this, preparing a convolution costs too much
ROWS_AT_ONCE = 1536


def runs_on_cpu(x: Tensor) -> bool:
    """Tells whether the CPU forms apply. A compiler or an exporter gets the plain forms."""
    return x.is_cpu and not (torch.onnx.is_in_onnx_export() or torch.compiler.is_compiling())


def _is_large(x: Tensor, layer: nn.Linear) -> bool:
    """Tells whether to multiply by a 1 x 1 convolution, where oneDNN beats the BLAS on AMD."""
    return runs_on_cpu(x) and x.numel() * layer.out_features >= LARGE_PRODUCT


def _as_pixels(x: Tensor) -> Tensor:
    return x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)  # channels-last


def _as_rows(pixels: Tensor, like: Tensor) -> Tensor:
    return pixels.permute(0, 2, 3, 1).reshape(*like.shape[:-1], -1)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any = 1, padding: Any = 0
) -> Tensor:
    """Convolves through oneDNN.

    On one thread PyTorch uses it only for a dilated kernel, and dilating a 1 x 1 kernel changes
    nothing.
    """
    dilated = runs_on_cpu(x) and weight.shape[2:] == (1, 1) and torch.get_num_threads() == 1
    return F.conv2d(x, weight, bias, stride, padding, 1 + dilated)


def _product(pixels: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return convolve(pixels, weight[:, :, None, None], bias)


def by_rows(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Applies a row-wise function to (B, N, C) tensors.

    A CPU does a chunk of rows at a time, so that the activations stay in its cache.
    """
    images, rows = tensors[0].shape[:2]
    if not runs_on_cpu(tensors[0]) or images * rows < 2 * ROWS_AT_ONCE:
        return function(*tensors)
    parts = (x.flatten(0, 1)[None].chunk(images * rows // ROWS_AT_ONCE, 1) for x in tensors)
    return torch.cat([*map(function, *parts)], 1).view(images, rows, -1)


def _dropout_mask(shape: torch.Size, dropout: float) -> Tensor:
    """Draws a uint8 mask from 16 random bits an element: PyTorch's draws are slow on a CPU."""
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(shape.numel() // 4 + 1).view(np.uint16)[: shape.numel()]
    return torch.from_numpy((draws >= round(dropout * 2**16)).view(np.uint8)).view(shape)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not _is_large(x, self):
            return F.linear(x, self.weight, self.bias)
        return _as_rows(_product(_as_pixels(x), self.weight, self.bias), x)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not runs_on_cpu(x):
            return F.dropout(x, self.p)
        return x * _dropout_mask(x.shape, self.p).to(x.dtype).mul_(1 / (1 - self.p))


def feed_forward(x: Tensor, first: Linear, second: Linear, drop: Dropout) -> Tensor:
    """Computes second(drop(relu(first(x)))), with one hidden tensor, not four, if it is large."""
    if not _is_large(x, first):
        output: Tensor = second(drop(first(x).relu()))
        return output
    hidden, weight = _product(_as_pixels(x), first.weight, first.bias), second.weight
    if drop.training and drop.p:
        # Autograd need not know: the ReLU passes no gradient to what is zero.
        rows = hidden.detach()[0, :, 0].T
        for part in rows.split(256):  # so that the mask stays in the cache
            part.mul_(_dropout_mask(part.shape, drop.p))
        weight = weight / (1 - drop.p)
    return _as_rows(_product(hidden.relu_(), weight, second.bias), x)


def fused_attention(*arguments: Any) -> Tensor:
    """Runs PyTorch's attention without cuDNN, which plans anew for every number of tokens."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(others) if arguments[0].is_cuda else nullcontext():
        return F.scaled_dot_product_attention(*arguments)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attends over (B, heads, N, C). At an image's size, two convolutions beat the CPU kernel."""
    if not runs_on_cpu(query) or query.requires_grad or not 400 <= query.shape[2] <= 4000:
        return fused_attention(query, key, value)
    spare = -key.shape[2] % 32  # softmax is three times as fast on rows of whole vectors
    key, value = (F.pad(x, (0, 0, 0, spare)) for x in (key * key.shape[3] ** -0.5, value))
    mask, mixed = F.pad(key.new_zeros(query.shape[2]), (0, spare), value=-1e4), []
    for q, k, v in zip(*(x.flatten(0, 1) for x in (query, key, value)), strict=True):
        weights = _as_rows(_product(_as_pixels(q), k, mask), q).softmax(-1)
        mixed.append(_as_rows(_product(_as_pixels(weights), v.T), q))
    return torch.stack(mixed).view(query.shape)


class MLP(nn.Module):
    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(F.relu(x) if index else x)
        return x

    @property
    def last(self) -> nn.Linear:
        layer = self.layers[-1]
        assert isinstance(layer, nn.Linear)
        return layer


def classifier(width: int, columns: int) -> nn.Linear:
    head = nn.Linear(width, columns)
    nn.init.constant_(head.bias, PRIOR_LOGIT)
    return head


def in_float32(like: Tensor) -> torch.autocast:
    """Returns a context without autocast, on this tensor's device."""
    return torch.autocast(like.device.type, enabled=False)


def inverse_sigmoid(x: Tensor) -> Tensor:
    x = x.clamp(0, 1)
    return torch.log(x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5))
