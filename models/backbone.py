"""Backbones: 8-bit images to feature maps, finest first."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import BackboneName
from models.dinov2 import PATCH, PatchFeatures, Sizes
from models.layers import Linear, convolve
from util.batch import Batch
from util.errors import UserError

Statistics = tuple[tuple[float, float, float], tuple[float, float, float]]  # mean, deviation
Intermediates = list[Tensor] | None

RGB_STATISTICS: Statistics = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
CHANNEL_DROPOUT = 0.1  # of frozen features, which few views leave easy to learn by heart


def padding_mask(batch: Batch) -> Tensor:
    """Returns a (B, H, W) mask that is true on padding."""
    _, height, width, _ = batch.images.shape
    below = torch.arange(height, device=batch.sizes.device) >= batch.sizes[:, 1:]
    beside = torch.arange(width, device=batch.sizes.device) >= batch.sizes[:, :1]
    return below[:, :, None] | beside[:, None]


class Normalize(nn.Module):
    """Converts a batch to channels-last (B, 3, H, W) floats, which are 0 on padding."""

    statistics: Tensor

    def __init__(self, statistics: Statistics = RGB_STATISTICS) -> None:
        super().__init__()
        self.register_buffer("statistics", torch.tensor(statistics), persistent=False)

    def pixels(self, images: Tensor) -> Tensor:
        mean, deviation = self.statistics.repeat(1, images.shape[2])  # a last axis of 3 is slow
        pixels: Tensor = (images.flatten(2) - mean).div_(deviation).unflatten(2, (-1, 3))
        return pixels.permute(0, 3, 1, 2)

    def forward(self, batch: Batch) -> Tensor:
        pixels = self.pixels(batch.images)
        if batch.padded:
            pixels = pixels.permute(0, 2, 3, 1).masked_fill(padding_mask(batch)[..., None], 0)
            return pixels.permute(0, 3, 1, 2)
        return pixels


def _convolve(x: Tensor, conv: nn.Conv2d, norm: Any) -> Tensor:
    """Runs a convolution with its frozen normalisation folded into the weights."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight, bias = conv.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale
    return convolve(x, weight, bias, conv.stride, conv.padding)


def run_blocks(blocks: Iterable[Any], x: Tensor, intermediates: Intermediates = None) -> Tensor:
    """Runs torchvision's residual blocks, and appends their shortcuts' maps to `intermediates`."""
    for block in blocks:
        y = _convolve(x, block.conv1, block.bn1).relu_()
        y = _convolve(y, block.conv2, block.bn2)
        if hasattr(block, "conv3"):
            y = _convolve(y.relu_(), block.conv3, block.bn3)
        if block.downsample:
            x = _convolve(x, *block.downsample)
            if intermediates is not None:
                intermediates.append(x)
        x = y.add_(x).relu_()
    return x


def scale_residual_init(blocks: Iterable[Any]) -> None:
    """Scales down each residual branch: without pretrained weights, activations would explode."""
    for block in blocks:
        getattr(block, "bn3", block.bn2).weight.fill_(0.25)


def pad_to_multiple(pixels: Tensor, multiple: int) -> Tensor:
    return F.pad(pixels, (0, -pixels.shape[3] % multiple, 0, -pixels.shape[2] % multiple))


class Backbone(nn.Module):
    """A backbone's `forward(pixels, intermediates, sizes)` returns its feature maps.

    It appends some inner maps to `intermediates`, which SAFE and the dense head read. `sizes` are
    the images' unpadded sizes, if they are padded.
    """

    channels: list[int]
    strides: list[int]
    intermediates: list[tuple[int, int]]  # the channels and stride of each

    def stage_of(self, stride: int) -> int:
        if stride not in self.strides:
            choices = ", ".join(map(str, self.strides))
            raise UserError(f"this backbone has no stride {stride}; the finest may be {choices}")
        return self.strides.index(stride)

    @property
    def pretrained_shape(self) -> tuple[int, int]:
        """Returns the channels and stride of `pretrained_features`."""
        return self.channels[-1], self.strides[-1]

    def select_pretrained_features(self, maps: list[Tensor], intermediates: list[Tensor]) -> Tensor:
        """Picks the map that training has narrowed least to the known classes."""
        return maps[-1]

    def pretrained_features(self, pixels: Tensor) -> Tensor:
        intermediates: list[Tensor] = []
        return self.select_pretrained_features(
            self(pad_to_multiple(pixels, self.strides[-1]), intermediates), intermediates
        )

    def describe(self, crops: Tensor) -> Tensor:
        """Returns each normalised (3, h, w) crop's L2-normalised embedding, as (N, D)."""
        return F.normalize(self(crops)[-1].float().mean((2, 3)), dim=1)


class ResNet(Backbone):
    """Wraps torchvision's ResNet, with frozen batch statistics, stem and first stage."""

    def __init__(self, name: str, train_norms: bool) -> None:
        from torchvision.models import get_model  # slow to import
        from torchvision.ops import FrozenBatchNorm2d

        super().__init__()
        self.body = get_model(name, norm_layer=FrozenBatchNorm2d)
        self.channels = [self.body.fc.in_features // shrink for shrink in (8, 4, 2, 1)]
        self.strides = [4, 8, 16, 32]
        del self.body.fc
        self.stages = [self.body.layer1, self.body.layer2, self.body.layer3, self.body.layer4]
        shortcuts = [index for index, stage in enumerate(self.stages) if stage[0].downsample]
        self.intermediates = [(self.channels[index], 4 << index) for index in shortcuts]
        for stage in self.stages:
            scale_residual_init(stage)
        for norm in self.body.modules() if train_norms else ():
            if isinstance(norm, FrozenBatchNorm2d):
                norm.weight, norm.bias = nn.Parameter(norm.weight), nn.Parameter(norm.bias)
        for frozen in (self.body.conv1, self.body.bn1, self.body.layer1):
            frozen.requires_grad_(False)

    def forward(
        self, x: Tensor, intermediates: Intermediates = None, sizes: Sizes = None
    ) -> list[Tensor]:
        x = self.body.maxpool(_convolve(x, self.body.conv1, self.body.bn1)).relu_()
        maps = []
        for stage in self.stages:
            maps.append(x := run_blocks(stage, x, intermediates))
        return maps


def conv_unit(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(4, outputs), nn.ReLU(inplace=True))


class TinyNet(Backbone):
    """This backbone is a few convolutions, which a CPU trains from scratch in minutes."""

    def __init__(self) -> None:
        super().__init__()
        self.channels, self.strides, self.intermediates = [32, 64], [4, 8], [(64, 8)] * 3
        self.stem = nn.Sequential(conv_unit(3, 16, 2), conv_unit(16, 32, 2), conv_unit(32, 32))
        self.down = conv_unit(32, 64, 2)
        self.residuals = nn.ModuleList(conv_unit(64, 64) for _ in range(3))

    def forward(
        self, x: Tensor, intermediates: Intermediates = None, sizes: Sizes = None
    ) -> list[Tensor]:
        fine = self.stem(x)
        x = self.down(fine)
        for residual in self.residuals:
            branch = residual(x)
            if intermediates is not None:  # it has no shortcut convolutions, so these stand in
                intermediates.append(branch)
            x = x + branch
        return [fine, x]


class Neck(nn.Module):
    """Refines a map with residual convolutions. Three work at half its size, and so see far."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.project, self.norm = Linear(inputs, width), nn.GroupNorm(4, width)
        self.first, self.last = conv_unit(width, width), conv_unit(width, width)
        self.down = conv_unit(width, width, 2)
        self.coarse = nn.ModuleList(conv_unit(width, width, 1, rate) for rate in (1, 2, 4))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.project(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
        x = x + self.first(x)
        coarse = self.down(x)
        for layer in self.coarse:
            coarse = coarse + layer(coarse)
        x = x + F.interpolate(coarse, x.shape[2:])
        output: Tensor = x + self.last(x)
        return output


class Dinov2(Backbone):
    """Puts a trained neck on DINOv2's patch features, which stay frozen unless `fine_tune`."""

    def __init__(self, name: str, width: int, fine_tune: bool) -> None:
        super().__init__()
        self.name, self.body = name, PatchFeatures(name, fine_tune)
        self.channels, self.strides = [width], [PATCH]
        self.intermediates = [(self.body.width, PATCH)] * 2
        self.neck = Neck(2 * self.body.width, width)

    def forward(
        self, x: Tensor, intermediates: Intermediates = None, sizes: Sizes = None
    ) -> list[Tensor]:
        patches = self.body(pad_to_multiple(x, PATCH), sizes)
        if self.training:
            patches = patches * F.dropout(torch.ones_like(patches[..., :1, :1]), CHANNEL_DROPOUT)
        if intermediates is not None:
            intermediates.extend(patches.chunk(2, 1))
        return [self.neck(patches)]

    @property
    def pretrained_shape(self) -> tuple[int, int]:
        return self.intermediates[-1]

    def select_pretrained_features(self, maps: list[Tensor], intermediates: list[Tensor]) -> Tensor:
        return intermediates[-1]

    def pretrained_features(self, pixels: Tensor) -> Tensor:
        patches: Tensor = self.body(pad_to_multiple(pixels, PATCH), None)
        return patches[:, self.body.width :]

    def describe(self, crops: Tensor) -> Tensor:
        return F.normalize(self.body.vit(pad_to_multiple(crops, PATCH)).float(), dim=1)


def build_backbone(
    name: BackboneName, width: int = 0, fine_tune: bool = False, train_norms: bool = False
) -> Backbone:
    """Builds a backbone. `width` and `fine_tune` apply to DINOv2, `train_norms` to a ResNet."""
    backbone: Backbone
    if name.startswith("dinov2"):
        backbone = Dinov2(name, width, fine_tune)
    else:
        backbone = TinyNet() if name == "tiny" else ResNet(name, train_norms)
    for parameter in backbone.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return backbone
