"""Faster R-CNN with a feature pyramid: the detector of the OOD protocol."""

from collections.abc import Sequence

from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from models.backbone import build_backbone
from models.layers import Linear
from models.ood_config import OodScore, RcnnConfig
from models.two_stage import TwoStage, output_layer


class FasterRCNN(TwoStage):
    """Detects with an FPN, and a box head of two fully connected layers."""

    def __init__(self, config: RcnnConfig, classes: int, score_names: Sequence[OodScore]) -> None:
        backbone = build_backbone(config.backbone, config.width, config.fine_tune)
        super().__init__(config, backbone, classes, score_names)
        self.first_stage = backbone.stage_of(config.finest_stride)
        self.pyramid = FeaturePyramidNetwork(backbone.channels[self.first_stage :], config.width)
        for unused in self.pyramid.layer_blocks[config.levels :]:
            unused.requires_grad_(False)
        self.fc1 = Linear(config.width * config.pool**2, config.hidden)
        self.fc2 = Linear(config.hidden, config.hidden)
        for layer in (self.fc1, self.fc2):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)
        self.classifier = output_layer(config.hidden, classes + 1, 0.01)
        self.regressor = output_layer(config.hidden, 4 * classes, 0.001)

    def feature_maps(self, backbone_maps: Sequence[Tensor]) -> list[Tensor]:
        maps = self.pyramid(dict(enumerate(backbone_maps[self.first_stage :])))
        return list(maps.values())[: self.config.levels]

    def box_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.fc1(pooled.flatten(1)).relu()
        return hidden, self.fc2(hidden).relu()
