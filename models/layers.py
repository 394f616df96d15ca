"""Building blocks. The faster CPU forms of standard layers live here and nowhere else."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise, product
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakTensorKeyDictionary

PRIOR_LOGIT = -math.log(99)  # every sigmoid starts at 0.01
LARGE_PRODUCT = 2**26  # multiplications; below this, preparing a convolution costs too much
ROWS_AT_ONCE = 1536

Activation = Literal["none", "relu", "gelu"]

_PACKED = WeakTensorKeyDictionary()  # a frozen weight's dtype and version, and its packed copy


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


def product_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype that a matrix product of `x` has, under autocast or without it."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def _suits_onednn(*tensors: Tensor) -> bool:
    """Tells whether oneDNN's own operators, which have no gradient, can take these tensors."""
    if not runs_on_cpu(tensors[0]) or not torch.backends.mkldnn.is_available():
        return False
    dtype = product_dtype(tensors[0])
    has_bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (dtype == torch.float32 or has_bf16) and not any(x.requires_grad for x in tensors)


def _frozen_linear(x: Tensor, layer: nn.Linear, activation: Activation) -> Tensor:
    """Calls the fused operator of `torch.compile`, on weights that stay in oneDNN's layout."""
    dtype, weight = product_dtype(x), layer.weight
    stamp = dtype, weight._version
    if weight not in _PACKED or _PACKED[weight][0] != stamp:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), ROWS_AT_ONCE)
        _PACKED[weight] = stamp, packed
    output: Tensor = torch.ops.mkldnn._linear_pointwise(
        x.to(dtype), _PACKED[weight][1], layer.bias.to(dtype), activation, [], "none"
    )
    return output


class Linear(nn.Linear):
    def forward(self, x: Tensor, activation: Activation = "none") -> Tensor:
        if not _is_large(x, self):
            output = F.linear(x, self.weight, self.bias)
        elif _suits_onednn(x, self.weight) and not self.weight.is_inference():  # has no version
            return _frozen_linear(x, self, activation)
        else:
            output = _as_rows(_product(_as_pixels(x), self.weight, self.bias), x)
        return output if activation == "none" else getattr(F, activation)(output)


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not runs_on_cpu(x):
            return F.dropout(x, self.p)
        return x * _dropout_mask(x.shape, self.p).to(x.dtype).mul_(1 / (1 - self.p))


def feed_forward(x: Tensor, first: Linear, second: Linear, drop: Dropout) -> Tensor:
    """Computes second(drop(relu(first(x)))), with one hidden tensor, not four, if it is large."""
    if not (_is_large(x, first) and first.weight.requires_grad):
        output: Tensor = second(drop(first(x, "relu")))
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
    """Attends over (B, heads, N, C), and returns (B, N, heads·C).

    At an image's size, oneDNN's products and softmax beat PyTorch's fused CPU kernel.
    """
    images, heads, tokens, channels = query.shape
    if not _suits_onednn(query) or not 400 <= tokens <= 4000:
        return fused_attention(query, key, value).transpose(1, 2).flatten(2)
    mixed, key = query.new_empty(images, tokens, heads, channels), key * channels**-0.5
    for image, head in product(range(images), range(heads)):
        q, k, v = (x[image, head].to_mkldnn() for x in (query, key, value.mT))
        mixed[image, :, head] = F.linear(F.linear(q, k).softmax(-1), v).to_dense()
    return mixed.flatten(2)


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
