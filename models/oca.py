"""OCA (Rasheed et al., NeurIPS 2022): a detector whose classifier is the class names' vectors.

Stage 1 learns the base classes' boxes, stage 2 adds region distillation (RKD), and stage 3 pseudo
image-level supervision (PIS). R RoIs, K classes, E values in an embedding.

Regions and pseudo-boxes arrive among the targets, so that they are resized and mirrored with the
image. Their labels are FIRST_TAG + a class, and FIRST_REGION + a row of `region_embeddings`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.c4 import C4
from models.layers import MLP, Linear, in_float32
from models.ood_config import RcnnConfig, SrVaeConfig, UncertaintyConfig, VocabularyConfig
from util.batch import Batch, Targets
from util.structures import ClassSplit

TEMPERATURE = 50
FIRST_TAG, FIRST_REGION = 1000, 2000


def region_losses(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Returns RKD's point-wise loss L_1 and its relation loss L_irm, of (R, E) embeddings."""
    with in_float32(student):
        s, c = (F.normalize(x.float(), dim=1) for x in (student, teacher))
        relations = [F.normalize(x @ x.T, p=1, dim=1) for x in (s, c)]
    return (s - c).abs().sum() / max(s.numel(), 1), (relations[0] - relations[1]).square().sum()


def tag_loss(logits: Tensor, tags: Tensor, images: Tensor, num_images: int) -> Tensor:
    """Returns PIS's loss: a sum over classes, averaged over each image's tags and the images."""
    targets = F.one_hot(tags, logits.shape[1]).float()
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    tags_in_image = (images[:, None] == images).sum(1)
    return (losses / tags_in_image).sum() / num_images


def _two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, hidden), nn.LeakyReLU(0.1), Linear(hidden, outputs))


def _rois(targets: Targets, first: int, end: float) -> tuple[Tensor, Tensor]:
    """Returns the targets whose labels lie in a range, as RoIs, and their labels less `first`."""
    chosen = targets.valid & (targets.labels >= first) & (targets.labels < end)
    images, picks = chosen.nonzero().unbind(1)
    rois = torch.cat([images[:, None], targets.boxes[images, picks]], 1)
    return rois, targets.labels[images, picks] - first


class OCA(C4):
    """Classifies a RoI by the cosine between its embedding and each class's vector.

    `classes` has three tasks: the base classes, the novel ones, and those that only tags name.
    """

    vectors: Tensor  # t_k, (K, E)

    def __init__(
        self,
        config: RcnnConfig,
        classes: ClassSplit,
        vectors: Tensor,
        vocabulary: VocabularyConfig,
        sr_vae: tuple[UncertaintyConfig, SrVaeConfig] | None,
    ) -> None:
        super().__init__(config, classes.known(2), sr_vae)
        self.vocabulary, self.base = vocabulary, classes.known(1)
        hidden, width = self.config.hidden, vectors.shape[1]
        self.register_buffer("vectors", F.normalize(vectors.float(), dim=1))
        self.region_embeddings = torch.zeros(0, width)  # no buffer, which DDP would send each step
        self.projection = nn.Linear(hidden, width)  # W_D and b
        self.transfer = _two_layers(hidden, hidden // 4, hidden)
        self.skip = _two_layers(hidden, hidden // 2, width)
        self.regressor = regressor = MLP(hidden, hidden, 4)
        nn.init.normal_(regressor.last.weight, std=0.001)
        nn.init.zeros_(regressor.last.bias)
        self.set_stage(1)

    @property
    def transferring(self) -> bool:
        """Tells whether the classifier is made from stage 2's frozen one, by weight transfer."""
        return self.stage == 3 and self.vocabulary.rkd and self.vocabulary.weight_transfer

    def set_stage(self, stage: int) -> None:
        super().set_stage(stage)
        self.projection.requires_grad_(not self.transferring)
        for part in (self.transfer, self.skip):
            part.requires_grad_(self.transferring)

    def use_vocabulary(self, vectors: Tensor) -> None:
        """Replaces the classes with those whose (K, E) vectors are given."""
        self.vectors, self.classes = F.normalize(vectors.to(self.vectors), dim=1), len(vectors)

    def class_logits(self, features: Tensor) -> Tensor:
        """Returns the (R, K) logits 50·cos(e, t_k)."""
        if self.transferring:  # e = W_P·x + skip(x)
            transferred = self.transfer(self.projection.weight)
            embedded = F.linear(features, transferred) + self.skip(features)
        else:
            embedded = self.projection(features)
        with in_float32(features):
            return TEMPERATURE * F.normalize(embedded.float(), dim=1) @ self.vectors.T

    def classify(self, features: Tensor) -> Tensor:
        """Returns the scored classes' logits, and a column for background that nothing reads."""
        return F.pad(self.class_logits(features)[:, : self.classes], (0, 1))

    def probabilities(self, logits: Tensor) -> Tensor:
        has_vector = self.vectors[: self.classes].abs().sum(1) > 0  # false without an example
        return logits[:, :-1].sigmoid() * has_vector

    def nms_scores(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        return logits[:, :-1]  # their sigmoids round to 1, and would tie

    def class_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        targets = (labels[:, None] == torch.arange(self.base, device=labels.device)).float()
        loss = F.binary_cross_entropy_with_logits(logits[:, : self.base], targets, reduction="sum")
        return loss / max(len(labels), 1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        targets = batch.targets
        if batch.tagged:
            maps = self.enhanced_maps(batch)
            rois, tags = _rois(targets, FIRST_TAG, FIRST_REGION)
            logits = self.class_logits(self.roi_features(maps, rois))
            loss = tag_loss(logits, tags, rois[:, 0], len(batch.images))
            losses = {"pis": self.vocabulary.pis_weight * loss}
        else:
            base_targets = targets._replace(valid=targets.valid & (targets.labels < self.base))
            outputs = self.training_pass(batch._replace(targets=base_targets))
            maps = outputs.enhanced
            losses = self.detection_losses(outputs, batch.progress, self.base)
        if self.stage > 1 and self.vocabulary.rkd:
            rois, rows = _rois(targets, FIRST_REGION, torch.inf)
            embedded = self.projection(self.roi_features(maps, rois))
            point, relation = region_losses(embedded, self.region_embeddings[rows])
            losses["rkd_l1"] = self.vocabulary.rkd_weight * point
            losses["rkd_irm"] = self.vocabulary.rkd_weight * relation
        return losses
