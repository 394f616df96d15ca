"""iOD (Joseph et al., TPAMI 2021): learning without forgetting, by distillation and a warp layer.

Stage 1 learns the old classes, stage 2 the new ones, and stage 3 rehearses a few images of all.
R RoIs.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.c4 import C4
from models.ood_config import IncrementalConfig, RcnnConfig, SrVaeConfig, UncertaintyConfig
from models.two_stage import RoIOutputs, output_layer
from util.batch import Batch
from util.structures import ClassSplit

TEMPERATURE = 6
MASKED = -1e4  # the logit of a class that is yet to come


def logit_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Returns L_logit of the old classes' (R, K) logits. Each term of the KL is clipped at 0."""
    log_p, log_q = ((logits / TEMPERATURE).log_softmax(1) for logits in (student, teacher))
    return TEMPERATURE**2 * (log_q.exp() * (log_q - log_p)).relu().sum() / max(len(student), 1)


class IOD(C4):
    """Learns new classes in stage 2, and distils the old ones from a copy of stage 1."""

    def __init__(
        self,
        config: RcnnConfig,
        classes: ClassSplit,
        incremental: IncrementalConfig,
        sr_vae: tuple[UncertaintyConfig, SrVaeConfig] | None,
    ) -> None:
        super().__init__(config, len(classes.names), sr_vae)
        self.incremental, self.old = incremental, classes.known(1)
        self.classifier = output_layer(self.config.hidden, self.classes + 1, 0.01)
        self.regressor = output_layer(self.config.hidden, 4, 0.001)
        self.teachers: list[IOD] = []  # a list keeps it out of the weights and the optimiser

    @property
    def known(self) -> int:
        return self.old if self.stage == 1 else self.classes

    @property
    def warp_layer(self) -> nn.Parameter:
        """Returns the weights of the box head's last convolution."""
        block = self.blocks[-1]
        weight: nn.Parameter = getattr(block, "conv3", block.conv2).weight
        return weight

    def set_stage(self, stage: int) -> None:
        super().set_stage(stage)
        only_warp_steps_train_it = stage == 2 and self.incremental.warp
        self.warp_layer.requires_grad_(not only_warp_steps_train_it)
        self.teachers = []

    def keep_teacher(self) -> None:
        """Freezes a copy of the detector as it is now, to distil from."""
        self.teachers = [deepcopy(self).eval().requires_grad_(False)]

    def classify(self, features: Tensor) -> Tensor:
        columns = torch.arange(self.classes + 1, device=features.device)
        later = (columns >= self.known) & (columns < self.classes)
        return super().classify(features).masked_fill(later, MASKED)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the weighted losses by name.

        With a teacher, L = L_rpn + (1 − a)·(L_cls + L_box) + L_feat + a·(L_logit + L_delta).
        """
        outputs, a = self.training_pass(batch), self.incremental.distil_weight
        losses = self.detection_losses(outputs, batch.progress, self.known)
        for teacher in self.teachers:
            for name in losses.keys() & {"class", "augmented_class", "box"}:
                losses[name] = (1 - a) * losses[name]
            feature, logit, delta = self.distillation(teacher, batch, outputs)
            losses |= {
                "distil_maps": feature,
                "distil_logits": a * logit,
                "distil_boxes": a * delta,
            }
        return losses

    def distillation(
        self, teacher: "IOD", batch: Batch, outputs: RoIOutputs
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns L_feat, L_logit and L_delta. The teacher's head reads the student's RoIs."""
        with torch.no_grad():
            (maps,) = teacher.enhanced_maps(batch)
            _, features = teacher.box_head(outputs.pooled)
            logits, deltas = teacher.classify(features), teacher.deltas(features)[:, 0]
        return (
            F.mse_loss(outputs.enhanced[0].float(), maps.float()),
            logit_distillation(outputs.logits[:, : self.old], logits[:, : self.old]),
            (self.deltas(outputs.features)[:, 0] - deltas).square().sum() / max(deltas.numel(), 1),
        )
