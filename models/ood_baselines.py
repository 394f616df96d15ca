"""Two baselines that change the detector's training: Generalized ODIN and CSI."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.faster_rcnn import FasterRCNN
from models.layers import MLP, in_float32
from models.ood_config import BaselineConfig, OodScore, RcnnConfig
from models.two_stage import RoIDetections
from util.batch import Batch

BOXES_PER_IMAGE = 2  # CSI: 32 in the protocol's step of 16 images
JITTER, TEMPERATURE, PROJECTION = 0.1, 0.5, 128


class DecomposedClassifier(nn.Module):
    """Computes DeConf-C's logits h_k / g, where h is a cosine (Hsu et al., 2020)."""

    def __init__(self, width: int, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(columns, width)))
        self.divisor, self.norm = nn.Linear(width, 1), nn.BatchNorm1d(1)
        nn.init.constant_(self.norm.bias, -2)  # logits within ±2 would learn slowly

    def cosines(self, features: Tensor) -> Tensor:
        with in_float32(features):
            return F.normalize(features.float(), dim=1) @ F.normalize(self.weight, dim=1).T

    def forward(self, features: Tensor) -> Tensor:
        raw: Tensor = self.divisor(features)
        if self.training and len(features) > 1:  # one row has no statistics
            raw = self.norm(raw)
        else:  # written out, since the layer cannot be exported for any number of rows
            mean, variance = map(self.norm.get_buffer, ("running_mean", "running_var"))
            normalised = (raw - mean) * (variance + self.norm.eps).rsqrt()
            raw = normalised * self.norm.weight + self.norm.bias
        return self.cosines(features) / raw.sigmoid().clamp(min=1e-3)


class GeneralizedODIN(FasterRCNN):
    """Trains with a decomposed classifier, and scores a detection by its highest cosine."""

    classifier: DecomposedClassifier

    def __init__(self, config: RcnnConfig, classes: int) -> None:
        super().__init__(config, classes, ["generalized_odin"])
        self.classifier = DecomposedClassifier(config.hidden, classes + 1)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Puts the class weights in a group without weight decay, as the authors do."""
        weight, groups = self.classifier.weight, super().parameter_groups()
        for group in groups:
            group["params"] = [p for p in group["params"] if p is not weight]
        return [*groups, {"params": [weight], "rate": "main", "clip": False, "weight_decay": 0}]

    def ood_score(self, detections: RoIDetections, name: OodScore) -> Tensor:
        return self.classifier.cosines(detections.features)[:, :-1].amax(1)


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """Returns the NT-Xent loss. A row's one positive is the same row of the other view."""
    views = F.normalize(torch.cat([first, second]).float(), dim=1)
    with in_float32(views):
        similarities = views @ views.T / TEMPERATURE
    rows = torch.arange(len(views), device=views.device)
    similarities = similarities.masked_fill(rows[:, None] == rows, -torch.inf)
    return F.cross_entropy(similarities, rows.roll(len(first)), reduction="sum") / max(len(rows), 1)


class CSI(FasterRCNN):
    """Trains with the rotation and contrastive losses of Tack et al., 2020.

    It rotates pooled features in place of images, which saves seven backbone passes.
    """

    def __init__(self, config: RcnnConfig, classes: int, baselines: BaselineConfig) -> None:
        super().__init__(config, classes, ["csi"])
        self.weight = baselines.csi_weight
        self.rotation = nn.Linear(config.hidden, 4)
        self.projection = MLP(config.hidden, config.hidden, PROJECTION)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        outputs = self.training_pass(batch)
        pooled = self.two_views(batch, outputs.enhanced)
        rotated = torch.stack([pooled.rot90(turns, (2, 3)) for turns in range(4)], 1).flatten(0, 1)
        _, features = self.box_head(rotated)
        turns = torch.arange(4, device=features.device).repeat(len(pooled))
        rotation = F.cross_entropy(self.rotation(features).float(), turns, reduction="sum")
        rotation = self.weight * rotation / max(len(turns), 1)
        contrastive = self.weight * contrastive_loss(*self.projection(features).tensor_split(2))
        return outputs.losses | {"rotation": rotation, "contrastive": contrastive}

    def two_views(self, batch: Batch, maps: list[Tensor]) -> Tensor:
        """Pools n random ground-truth boxes twice, jittered and flipped, to (2n, C, p, p)."""
        objects = batch.targets.valid.nonzero()
        order = torch.randperm(len(objects), device=objects.device)
        objects = objects[order[: BOXES_PER_IMAGE * len(batch.images)]]
        images, picks = objects.repeat(2, 1).unbind(1)
        boxes = batch.targets.boxes[images, picks]
        max_shift = JITTER * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        boxes = boxes + max_shift * (2 * torch.rand_like(boxes) - 1)
        pooled = self.pool(maps, torch.cat([images[:, None], boxes], 1))
        flipped = torch.rand(len(pooled), 1, 1, 1, device=pooled.device) < 0.5
        return torch.where(flipped, pooled.flip(3), pooled)
