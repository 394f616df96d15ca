"""O1O (Yavuz and Güney, ACCV 2024): a superclass head, and the unknown as the odd one out.

  Eq. 1 and 2   `odd_one_out`: the recalibrated class probabilities, and the unknown score
  Eq. 3         `ordinary_losses`: the loss of the matching (not denoising) queries
  τ             `fit_threshold`, which `scores` applies

The paper's other half, geometric pseudo-labels, is a stage before training: see
`engine/open_world/pseudo_labels.py`. They arrive here among the targets, with the label unknown.

B images, Q queries, K known classes, S known superclasses.
"""

from typing import ClassVar

import torch
from torch import Tensor

from models.config import LossConfig, ModelConfig, Scoring
from models.criterion import Goals, class_loss, column_weights
from models.deformable_detr import DeformableDETR, Outputs, apply_heads
from models.layers import classifier
from models.transformer import clones
from util.structures import ClassSplit

KNOWN_SHARE = 0.95  # τ is the unknown score that this share of known objects stay under


class O1O(DeformableDETR):
    unknown_weight: ClassVar[float] = 0.0  # unknown is not learnt: it is what is left over
    method_scorings: ClassVar[tuple[Scoring, ...]] = (
        "paper",  # this and the next three are the paper's Table 2
        "sum",
        "max_class",
        "max_superclass",
        "sigmoid",  # what the release reports during training
    )
    superclass_of: Tensor
    superclass_weights: Tensor
    threshold: Tensor

    def __init__(self, config: ModelConfig, loss: LossConfig, classes: ClassSplit, task: int):
        super().__init__(config, loss, classes, task)
        columns = len(classes.superclass_names) + 1
        self.known_superclasses = max(classes.superclass_of[: self.known], default=-1) + 1
        self.superclass_embed = clones(classifier(config.width, columns), self.head_count)
        superclass_of = torch.tensor([*classes.superclass_of, columns - 1])  # s(c)
        self.register_buffer("superclass_of", superclass_of, persistent=False)
        weights = column_weights(columns, self.known_superclasses, self.unknown_weight)
        self.register_buffer("superclass_weights", weights, persistent=False)
        self.register_buffer("threshold", torch.tensor(0.0))  # τ

    def heads(self, queries: Tensor, boxes: Tensor) -> Outputs:
        superclass = apply_heads(self.superclass_embed, queries)
        return super().heads(queries, boxes) | {"superclass": superclass}

    def superclass_loss(self, logits: Tensor, goals: Goals, weights: Tensor) -> Tensor:
        """Returns L_sup: the focal loss on each query's superclass, s(c)."""
        loss = class_loss(logits, self.superclass_of[goals.labels], weights, goals)
        return self.loss.superclass_weight * loss

    def ordinary_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        """Returns the terms of Eq. 3 for the matching queries. The trainer adds them up:

            L = L_bbox + L_giou + L_cls + L_sup
                "l1"     "giou"   "class" "superclass"

        `goals` are the per-query targets. A pseudo-box trains the two box terms, and is no known
        class or superclass.
        """
        detr = super().ordinary_losses(outputs, goals)  # L_bbox, L_giou and L_cls
        l_sup = self.superclass_loss(outputs["superclass"], goals, self.superclass_weights)
        return detr | {"superclass": l_sup}

    def denoising_losses(self, outputs: Outputs, goals: Goals) -> dict[str, Tensor]:
        """Returns the same terms for the denoising queries."""
        logits = outputs["superclass"]
        if not self.loss.denoise_superclass_per_layer:
            logits = logits[-1:].expand_as(logits)
        detr = super().denoising_losses(outputs, goals)
        return detr | {"superclass": self.superclass_loss(logits, goals, goals.matched[..., None])}

    def odd_one_out(self, outputs: Outputs) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the probabilities of superclasses p(s|q), classes p'(c|q) and unknown p(u|q)."""
        class_prob = outputs["class"][..., : self.known].softmax(-1)
        superclass_prob = outputs["superclass"][..., : self.known_superclasses].softmax(-1)
        known = class_prob * superclass_prob[..., self.superclass_of[: self.known]]  # Eq. 1
        unknown = 1 - known.sum(-1)  # Eq. 2
        return superclass_prob, known, unknown.clamp(min=0)  # (B, Q, S), (B, Q, K), (B, Q)

    def scores(self, outputs: Outputs, scoring: Scoring) -> Tensor:
        superclass_prob, known, unknown = self.odd_one_out(outputs)
        match scoring:
            case "paper":
                unknown = torch.where(unknown < self.threshold, 0, unknown)
            case "sum":
                pass
            case "max_class":
                unknown = 1 - known.amax(-1)
            case "max_superclass":
                unknown = 1 - superclass_prob.amax(-1)
            case _:
                return super().scores(outputs, scoring)
        return torch.cat([known, unknown[..., None]], -1)

    def confidence(self, outputs: Outputs) -> Tensor:
        """Returns Eq. 1's class probabilities with training's sigmoids. They rank the exemplars."""
        columns = torch.cat([self.superclass_of[: self.known], self.superclass_of[-1:]])
        return super().confidence(outputs) * outputs["superclass"][..., columns].sigmoid()

    def fit_threshold(self, unknown_scores: Tensor) -> None:
        """Sets τ from p(u|q) of the queries that match known objects in training images."""
        self.threshold.copy_(unknown_scores.quantile(KNOWN_SHARE))
