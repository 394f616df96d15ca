"""Building blocks. The faster CPU forms of standard layers live here and nowhere else."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGE_PRODUCT = (
    2**26
)  # multiplications; below this, preparing a convolution costs more than it saves


class Linear(nn.Linear):
    """On a CPU, a large product runs as a 1 x 1 convolution: oneDNN beats the BLAS on AMD cores."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.numel() * self.out_features < LARGE_PRODUCT:
            return F.linear(x, self.weight, self.bias)
        pixels = x.reshape(1, 1, -1, self.in_features).permute(0, 3, 1, 2)  # channels-last
        pixels = F.conv2d(pixels, self.weight[:, :, None, None], self.bias)
        return pixels.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)


class Dropout(nn.Dropout):
    """On a CPU, spends 16 random bits on an element: PyTorch's own draws are far slower."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if not x.is_cpu:
            return F.dropout(x, self.p)
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        draws = generator.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        kept = torch.from_numpy((draws >= round(self.p * 2**16)).view(np.uint8)).view(x.shape)
        return x * kept.to(x.dtype).mul_(1 / (1 - self.p))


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


def logit(x: Tensor) -> Tensor:
    x = x.clamp(0, 1)
    return torch.log(x.clamp(min=1e-5) / (1 - x).clamp(min=1e-5))
