"""Faster R-CNN on one map, with ResNet's last stage as its box head: the host of iOD and OCA."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from models.backbone import ResNet, build_backbone, run_blocks, scale_residual_init
from models.ood_config import RcnnConfig, SrVaeConfig, UncertaintyConfig
from models.sr_vae import Plugin
from models.two_stage import RoIOutputs, TwoStage


def _small_last_stage(inputs: int, outputs: int) -> nn.Sequential:
    """Returns blocks shaped like ResNet-50's `layer4`, for a backbone that has none."""
    from torchvision.models.resnet import Bottleneck  # slow to import
    from torchvision.ops import FrozenBatchNorm2d

    shortcut = nn.Sequential(
        nn.Conv2d(inputs, outputs, 1, 2, bias=False), FrozenBatchNorm2d(outputs)
    )
    blocks = nn.Sequential(
        Bottleneck(inputs, outputs // 4, 2, shortcut, norm_layer=FrozenBatchNorm2d),
        *(Bottleneck(outputs, outputs // 4, norm_layer=FrozenBatchNorm2d) for _ in range(2)),
    )
    scale_residual_init(blocks)
    for weight in blocks.parameters():
        nn.init.kaiming_normal_(weight)
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return blocks


class C4(TwoStage):
    """Trains in stages, counted from 1. With `sr_vae` settings, it holds SR-VAE's `Plugin`."""

    find_unused_parameters = True

    def __init__(
        self, config: RcnnConfig, classes: int, sr_vae: tuple[UncertaintyConfig, SrVaeConfig] | None
    ) -> None:
        backbone = build_backbone(config.backbone, config.width, config.fine_tune)
        if isinstance(backbone, ResNet):  # layer4 stays in it, and so gets its pretrained weights
            blocks, hidden = backbone.stages.pop(), backbone.channels.pop()
            backbone.strides.pop()
        else:
            blocks, hidden = _small_last_stage(backbone.channels[-1], config.hidden), config.hidden
        width, stride = backbone.channels[-1], backbone.strides[-1]
        config = replace(config, hidden=hidden, levels=1, width=width, finest_stride=stride)
        super().__init__(config, backbone, classes)
        self.blocks, self.stage = list(blocks), 1
        if not isinstance(backbone, ResNet):
            self.head = blocks
        with torch.random.fork_rng([]):  # so that the other weights start alike with and without it
            self.plugin = Plugin(config, *sr_vae) if sr_vae else None

    def set_stage(self, stage: int) -> None:
        self.stage = stage

    def feature_maps(self, backbone_maps: Sequence[Tensor]) -> list[Tensor]:
        return [backbone_maps[-1]]

    def enhance(self, maps: list[Tensor]) -> list[Tensor]:
        return self.plugin.enhance(maps) if self.plugin else maps

    def box_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        pooled = pooled.contiguous(memory_format=torch.channels_last)
        features = run_blocks(self.blocks, pooled).mean((2, 3))
        return features, features

    def detection_losses(
        self, outputs: RoIOutputs, progress: float, known: int
    ) -> dict[str, Tensor]:
        """Returns Faster R-CNN's losses, with SR-VAE's if the plug-in is there."""
        if self.plugin is None:
            return outputs.losses
        return self.plugin.forward(self, outputs, progress, known)
