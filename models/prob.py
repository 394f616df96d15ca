"""PROB (Zohar, Wang and Yeung, CVPR 2023): objectness as a Gaussian over the queries."""

import math

import torch
from torch import Tensor, nn

from models.config import LossConfig, ModelConfig
from models.criterion import Goals
from models.deformable_detr import DeformableDETR, Outputs, apply_heads
from models.transformer import clones
from util.structures import ClassSplit

TEMPERATURE = 1.3


class Energy(nn.BatchNorm1d):
    """Computes the squared Mahalanobis distance from the mean query, with diagonal covariance."""

    def forward(self, queries: Tensor) -> Tensor:
        whitened = super().forward(queries.flatten(0, 1).to(self.get_buffer("running_mean").dtype))
        return whitened.square().sum(-1).view(queries.shape[:2])


class PROB(DeformableDETR):
    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        self.energy = clones(Energy(config.width, affine=False), self.head_count)

    def ordinary_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        energy = apply_heads(self.energy, outputs["queries"])  # (N, B, Q)
        floor = -self.config.width * math.log(0.9)
        loss = (energy.clamp(min=floor) * goals.matched).sum() / goals.divisor
        return super().ordinary_losses(outputs, goals) | {"energy": self.loss.energy_weight * loss}

    def confidence(self, outputs: Outputs) -> Tensor:
        energy = self.energy[-1](outputs["queries"])
        objectness = torch.exp(-TEMPERATURE * energy / self.config.width)
        return objectness[..., None] * super().confidence(outputs)
