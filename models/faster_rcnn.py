"""Faster R-CNN with a feature pyramid: the detector of the OOD protocol."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.backbone import build_backbone
from models.layers import Linear
from models.ood_config import POST_HOC_SCORES, OodScore, RcnnConfig
from models.ood_scores import PostHocScore, build_score
from models.two_stage import RoIDetections, TwoStage, energy_score, output_layer


class FasterRCNN(TwoStage):
    """Detects with an FPN, and a box head of two fully connected layers, and scores each detection.

    `score_names` may hold post-hoc scores, and the name of the method's `ood_score`.
    """

    def __init__(self, config: RcnnConfig, classes: int, score_names: Sequence[OodScore]) -> None:
        from torchvision.ops import FeaturePyramidNetwork  # slow to import

        backbone = build_backbone(config.backbone, config.width, config.fine_tune)
        super().__init__(config, backbone, classes)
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
        self.default_score: OodScore | None = None  # chosen on held-out images after training
        self.set_scores(score_names)

    def feature_maps(self, backbone_maps: Sequence[Tensor]) -> list[Tensor]:
        maps = self.pyramid(dict(enumerate(backbone_maps[self.first_stage :])))
        return list(maps.values())[: self.config.levels]

    def box_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.fc1(pooled.flatten(1)).relu()
        return hidden, self.fc2(hidden).relu()

    # OOD scores

    def ood_score(self, detections: RoIDetections, name: OodScore) -> Tensor:
        """Returns the method's (N,) scores, which are higher for in-distribution objects."""
        return energy_score(detections.logits)

    def compute_score(self, detections: RoIDetections, name: OodScore) -> Tensor:
        if post_hoc := self.post_hoc_scores.get(name):
            return post_hoc.score(detections)
        return self.ood_score(detections, name)

    @property
    def post_hoc_scores(self) -> dict[str, PostHocScore]:
        return {name: m for name, m in self.named_children() if isinstance(m, PostHocScore)}

    def set_scores(self, names: Sequence[OodScore]) -> None:
        """Gives the detector exactly these scores, with no threshold γ yet."""
        for dropped in self.post_hoc_scores.keys() - set(names):
            delattr(self, dropped)
        for name in POST_HOC_SCORES:
            if name in names and name not in self.post_hoc_scores:
                self.add_module(name, build_score(name, self).to(self.device))
        self.score_names = tuple(names)
        self.score_cuts = torch.full((len(names),), -torch.inf, dtype=torch.float64)

    @property
    def scorings(self) -> tuple[OodScore, ...]:
        unfitted = [name for name, score in self.post_hoc_scores.items() if not score.fitted]
        usable = [name for name in self.score_names if name not in unfitted]
        usual = "distance" if self.config.is_pretrained else "energy"
        default = self.default_score or usual
        return tuple(sorted(usable, key=lambda name: name != default))
