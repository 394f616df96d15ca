"""Faster R-CNN, less its backbone and heads: sampling, losses and detection as VOS's protocol sets
them. It exposes its maps, RoI features and logits to the methods that extend it.

B images, R RoIs, N detections, K classes, D features; background is column K, and boxes are corners
in pixels.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from models.backbone import Backbone, Normalize, pad_to_multiple
from models.layers import in_float32
from models.ood_config import OodScore, RcnnConfig
from models.regions import batched_nms_topk, decode, encode, has_area, pool_regions, sample
from models.rpn import RPN
from util.batch import Batch
from util.box_ops import iou

FOREGROUND_IOU, MIN_SCORE, TOP_DETECTIONS = 0.5, 0.05, 100


class SampledRoIs(NamedTuple):
    """The first stage's work in training: the maps, and the RoIs that it sampled."""

    maps: list[Tensor]  # F
    enhanced: list[Tensor]  # E, which the RPN and RoIAlign read
    rois: Tensor  # (R, 5): the image's index, and corners
    labels: Tensor  # (R,)
    offsets: Tensor  # (R, 4), to each RoI's true box; 0 for background
    losses: dict[str, Tensor]


class RoIOutputs(NamedTuple):
    """A training pass, for the sampled RoIs."""

    maps: list[Tensor]
    enhanced: list[Tensor]
    rois: Tensor
    labels: Tensor
    pooled: Tensor  # (R, C, p, p)
    features: Tensor  # (R, D)
    logits: Tensor  # (R, K + 1)
    losses: dict[str, Tensor]

    @property
    def foreground(self) -> Tensor:
        return self.labels < self.logits.shape[1] - 1


class RoIDetections(NamedTuple):
    """A batch's detections, image by image and best first, with all that a score may read."""

    rois: Tensor  # (N, 5): the image's index, and the refined box
    scores: Tensor  # (N,)
    labels: Tensor  # (N,)
    confidence: Tensor  # (N,), the RoI's highest foreground probability
    logits: Tensor  # (N, K), without background
    layers: list[Tensor]  # the pooled RoI (N, C, p, p), and both hidden layers' (N, D)
    stages: list[Tensor]  # the backbone's maps
    intermediates: list[Tensor]  # its shortcut convolutions' maps

    def select(self, keep: Tensor) -> "RoIDetections":
        rows: dict[str, Any] = {name: getattr(self, name)[keep] for name in self._fields[:5]}
        return self._replace(layers=[layer[keep] for layer in self.layers], **rows)


def energy_score(foreground_logits: Tensor) -> Tensor:
    """S: minus the free energy, so that higher means more in-distribution."""
    logits = foreground_logits.float()
    if torch.onnx.is_in_onnx_export():  # logsumexp branches on the number of detections
        return logits[:, 0] - logits.log_softmax(-1)[:, 0]
    return logits.logsumexp(-1)


def boxes_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Each image's (n, 4) boxes as (R, 5) RoIs."""
    return torch.cat([F.pad(own, (1, 0), value=image) for image, own in enumerate(boxes)])


def output_layer(inputs: int, outputs: int, deviation: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=deviation)
    nn.init.zeros_(layer.bias)
    return layer


class TwoStage(nn.Module):
    """A subclass gives `feature_maps`, `box_head`, and a `classifier` and `regressor`."""

    classifier: nn.Module
    regressor: nn.Module
    confidence_cut: Tensor
    score_cuts: Tensor

    def __init__(
        self, config: RcnnConfig, backbone: Backbone, classes: int, score_names: Sequence[OodScore]
    ) -> None:
        super().__init__()
        self.config, self.classes, self.score_names = config, classes, tuple(score_names)
        self.normalize, self.backbone, self.rpn = Normalize(), backbone, RPN(config)
        # θ, and each score's γ. Both are fitted on held-out training images.
        self.register_buffer("confidence_cut", torch.tensor(0.5, dtype=torch.float64))
        self.register_buffer("score_cuts", torch.full((len(score_names),), -math.inf).double())

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                rate = "backbone" if name.startswith("backbone.") and "neck" not in name else "main"
                groups.setdefault(rate, []).append(parameter)
        return [{"params": params, "rate": rate, "clip": False} for rate, params in groups.items()]

    def stages(self, batch: Batch, intermediates: list[Tensor] | None = None) -> list[Tensor]:
        pixels = pad_to_multiple(self.normalize(batch), self.backbone.strides[-1])
        stages: list[Tensor] = self.backbone(pixels, intermediates, batch.unpadded_sizes)
        return stages

    def feature_maps(self, stages: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def enhance(self, maps: list[Tensor]) -> list[Tensor]:
        """SR-VAE's structure enhancement goes here."""
        return maps

    def enhanced_maps(self, batch: Batch) -> list[Tensor]:
        return self.enhance(self.feature_maps(self.stages(batch)))

    def pool(self, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        return pool_regions(maps, rois, self.config.finest_stride, self.config.pool)

    def box_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """(R, D) each: a hidden layer, and the RoI's features."""
        raise NotImplementedError

    def classify(self, features: Tensor) -> Tensor:
        with in_float32(features):  # bf16 logits near 10 lie 0.06 apart
            logits: Tensor = self.classifier(features.float())
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """(R, K)"""
        return logits.softmax(1)[:, :-1]

    def ranks(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """What orders the detections in NMS."""
        return probabilities

    def deltas(self, features: Tensor) -> Tensor:
        """(R, K, 4). A regressor with four outputs serves every class."""
        deltas: Tensor = self.regressor(features).float().unflatten(1, (-1, 4))
        return deltas.expand(-1, self.classes, -1)

    # Training

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Weighted losses by name."""
        return self.training_pass(batch).losses

    def training_pass(self, batch: Batch) -> RoIOutputs:
        maps, enhanced, rois, labels, offsets, losses = self.regions(batch)
        pooled = self.pool(enhanced, rois)
        _, features = self.box_head(pooled)
        logits = self.classify(features)
        losses |= self.head_losses(features, logits, labels, offsets)
        return RoIOutputs(maps, enhanced, rois, labels, pooled, features, logits, losses)

    def regions(self, batch: Batch) -> SampledRoIs:
        maps = self.feature_maps(self.stages(batch))
        enhanced = self.enhance(maps)
        levels = self.rpn(enhanced)
        # One empty slot more, so that an image with no object has a nearest one too.
        boxes = F.pad(batch.targets.boxes * batch.targets.valid[..., None], (0, 0, 0, 1))
        labels, losses = F.pad(batch.targets.labels, (0, 1)), self.rpn.losses(levels, boxes)
        proposals = pad_sequence(self.rpn.propose(levels, batch.sizes), batch_first=True)
        rois, labels, wanted = self.sample_rois(torch.cat([proposals, boxes], 1), boxes, labels)
        offsets = encode(rois[:, 1:], wanted).where(labels[:, None] < self.classes, 0)
        return SampledRoIs(maps, enhanced, rois, labels, offsets, losses)

    def class_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="sum") / max(len(labels), 1)

    def head_losses(
        self, features: Tensor, logits: Tensor, labels: Tensor, offsets: Tensor
    ) -> dict[str, Tensor]:
        columns = labels.clamp(max=self.classes - 1)[:, None, None]
        errors = self.deltas(features).take_along_dim(columns, 1)[:, 0] - offsets
        box = (errors.abs().sum(1) * (labels < self.classes)).sum() / max(len(labels), 1)
        return {"class": self.class_loss(logits, labels), "box": self.config.box_weight * box}

    def sample_rois(
        self, regions: Tensor, boxes: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """RoIs with their labels and nearest true boxes."""
        best, nearest = iou(regions[:, :, None], boxes[:, None]).max(-1)
        size, foreground = self.config.region_samples, best >= FOREGROUND_IOU
        most = max(1, int(size * self.config.foreground_share))
        positive, negative = sample(foreground, has_area(regions) & ~foreground, size, most)
        images, picks = (positive | negative).nonzero().unbind(1)
        nearest = nearest[images, picks]
        labels = labels[images, nearest].where(positive[images, picks], self.classes)
        return (
            torch.cat([images[:, None], regions[images, picks]], 1),
            labels,
            boxes[images, nearest],
        )

    # Inference

    def detect(self, batch: Batch) -> RoIDetections:
        """A detection is a (RoI, class) pair that passes the lowest score, NMS and the cap."""
        intermediates: list[Tensor] = []
        stages = self.stages(batch, intermediates)
        maps = self.enhance(self.feature_maps(stages))
        proposals = self.rpn.propose(self.rpn(maps), batch.sizes)
        rois = boxes_to_rois(proposals)
        pooled = self.pool(maps, rois)
        hidden, features = self.box_head(pooled)
        logits = self.classify(features)
        scores = self.probabilities(logits)
        ranks = self.ranks(logits, scores)
        boxes = decode(rois[:, None, 1:], self.deltas(features))  # (R, K, 4)
        boxes = boxes.clamp(min=0).minimum(batch.sizes.repeat(1, 2)[rois[:, 0].long(), None])
        candidates, pairs = (scores > MIN_SCORE) & has_area(boxes), []
        for image in range(len(proposals)):
            own = (candidates & (rois[:, :1] == image)).nonzero()
            rows, labels = own.unbind(1)
            rest = ranks[rows, labels], labels, self.config.nms_iou, TOP_DETECTIONS
            pairs.append(own[batched_nms_topk(boxes[rows, labels], *rest)])
        rows, labels = torch.cat(pairs).unbind(1)
        return RoIDetections(
            torch.cat([rois[rows, :1], boxes[rows, labels]], 1),
            scores[rows, labels],
            labels,
            scores[rows].amax(1),
            logits[rows, :-1],
            [layer[rows] for layer in (pooled, hidden, features)],
            stages,
            intermediates,
        )

    @property
    def usable_scores(self) -> tuple[OodScore, ...]:
        return self.score_names

    def ood_score(self, found: RoIDetections, name: OodScore) -> Tensor:
        """(N,), higher for in-distribution objects."""
        return energy_score(found.logits)
