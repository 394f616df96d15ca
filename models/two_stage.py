"""Faster R-CNN without its backbone and heads: sampling, losses and detection as VOS's protocol
sets them. It exposes its feature maps, RoI features and logits to the methods that extend it.

B images, R RoIs, N detections, K classes, D features; background is column K, and boxes are corners
in pixels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from models.backbone import Backbone, Normalize, pad_to_multiple
from models.cpu_state import CpuStateModule
from models.layers import in_float32
from models.ood_config import OodScore, RcnnConfig
from models.predictions import DisplayThresholds, Predictions
from models.regions import (
    batched_nms_topk,
    clip_boxes,
    decode,
    encode,
    nonempty,
    pool_rois,
    sample,
)
from models.rpn import RPN
from util.batch import Batch
from util.box_ops import iou

FOREGROUND_IOU, MIN_SCORE, TOP_DETECTIONS = 0.5, 0.05, 100


class SampledRoIs(NamedTuple):
    """Holds the first stage's results in training: the feature maps and the sampled RoIs."""

    maps: list[Tensor]  # F
    enhanced: list[Tensor]  # E, which the RPN and RoIAlign read
    rois: Tensor  # (R, 5): the image's index, and the box
    labels: Tensor  # (R,)
    target_deltas: Tensor  # (R, 4), to each RoI's ground-truth box; 0 for background
    losses: dict[str, Tensor]  # the RPN's


class RoIOutputs(NamedTuple):
    """Holds both stages' results in training, for the sampled RoIs."""

    maps: list[Tensor]
    enhanced: list[Tensor]
    rois: Tensor
    labels: Tensor
    pooled: Tensor  # (R, C, p, p)
    features: Tensor  # (R, D)
    logits: Tensor  # (R, K + 1)
    losses: dict[str, Tensor]

    def foreground(self) -> Tensor:
        """Returns the indices of the RoIs that lie on an object. This waits for the device."""
        background = self.logits.shape[1] - 1
        return (self.labels < background).nonzero()[:, 0]


class RoIDetections(NamedTuple):
    """Holds a batch's detections, image by image and best first, with all that a score may read."""

    rois: Tensor  # (N, 5): the image's index, and the refined box
    scores: Tensor  # (N,), the probability of the label
    labels: Tensor  # (N,)
    confidence: Tensor  # (N,), the RoI's highest foreground probability
    logits: Tensor  # (N, K), without background
    pooled: Tensor  # (N, C, p, p), RoIAlign's output
    hidden: Tensor  # (N, D), the box head's first layer
    features: Tensor  # (N, D), its last layer, which the classifier reads
    backbone_maps: list[Tensor]  # (B, C, h, w) each, finest first
    intermediates: list[Tensor]  # the maps of the backbone's shortcut convolutions

    def select(self, keep: Tensor) -> "RoIDetections":
        """Returns the detections that a mask or a list of indices keeps."""
        per_detection: dict[str, Any] = {
            name: value[keep] for name, value in self._asdict().items() if isinstance(value, Tensor)
        }
        return self._replace(**per_detection)


def energy_score(foreground_logits: Tensor) -> Tensor:
    """Returns the negative free energy S = logsumexp(logits), which is high in distribution."""
    logits = foreground_logits.float()
    if torch.onnx.is_in_onnx_export():  # logsumexp branches on the number of detections
        return logits[:, 0] - logits.log_softmax(-1)[:, 0]
    return logits.logsumexp(-1)


def boxes_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Joins each image's (n, 4) boxes into (R, 5) RoIs, with the image's index in front."""
    rois = [F.pad(image_boxes, (1, 0), value=image) for image, image_boxes in enumerate(boxes)]
    return torch.cat(rois)


def output_layer(inputs: int, outputs: int, std: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class TwoStage(CpuStateModule):
    """Detects in two stages. A subclass gives `feature_maps`, `box_head` and both output layers."""

    classifier: nn.Module
    regressor: nn.Module
    cpu_state = ("confidence_cut", "score_cuts")

    def __init__(self, config: RcnnConfig, backbone: Backbone, classes: int) -> None:
        super().__init__()
        self.config, self.classes = config, classes
        self.normalize, self.backbone, self.rpn = Normalize(), backbone, RPN(config)
        # θ, the confidence that a detection must reach, is fitted on held-out training images.
        self.confidence_cut = torch.tensor(0.5, dtype=torch.float64)
        self.score_names: tuple[OodScore, ...] = ()
        self.score_cuts = torch.zeros(0, dtype=torch.float64)  # each score's threshold γ

    @property
    def known(self) -> int:
        """Returns the number of classes that the model can detect."""
        return self.classes

    @property
    def device(self) -> torch.device:
        return self.rpn.conv.weight.device

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Splits the parameters by learning rate: the pretrained backbone's, and the main one."""
        groups: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                is_backbone = name.startswith("backbone.") and "neck" not in name
                groups.setdefault("backbone" if is_backbone else "main", []).append(parameter)
        return [{"params": params, "rate": key, "clip": False} for key, params in groups.items()]

    def backbone_maps(
        self, batch: Batch, intermediates: list[Tensor] | None = None
    ) -> list[Tensor]:
        """Returns the backbone's maps, and appends those of its shortcuts to `intermediates`."""
        pixels = pad_to_multiple(self.normalize(batch), self.backbone.strides[-1])
        maps: list[Tensor] = self.backbone(pixels, intermediates, batch.unpadded_sizes)
        return maps

    def feature_maps(self, backbone_maps: Sequence[Tensor]) -> list[Tensor]:
        """Returns the maps that both stages work on, such as an FPN's."""
        raise NotImplementedError

    def enhance(self, maps: list[Tensor]) -> list[Tensor]:
        """Returns the maps unchanged. SR-VAE overrides this with its structure enhancement."""
        return maps

    def enhanced_maps(self, batch: Batch) -> list[Tensor]:
        return self.enhance(self.feature_maps(self.backbone_maps(batch)))

    def pool(self, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        return pool_rois(maps, rois, self.config.finest_stride, self.config.pool)

    def box_head(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the box head's hidden layer and its output features, as (R, D) each."""
        raise NotImplementedError

    def roi_features(self, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Returns the box head's (R, D) features of RoIs on these maps."""
        _, features = self.box_head(self.pool(maps, rois))
        return features

    def classify(self, features: Tensor) -> Tensor:
        """Returns the (R, K + 1) class logits."""
        with in_float32(features):  # bf16 logits near 10 lie 0.06 apart
            logits: Tensor = self.classifier(features.float())
        return logits

    def probabilities(self, logits: Tensor) -> Tensor:
        """Returns the (R, K) probabilities of the foreground classes."""
        return logits.softmax(1)[:, :-1]

    def nms_scores(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Returns the (R, K) values by which NMS ranks the detections."""
        return probabilities

    def deltas(self, features: Tensor) -> Tensor:
        """Returns the (R, K, 4) box deltas. A regressor with four outputs serves every class."""
        deltas: Tensor = self.regressor(features).float().unflatten(1, (-1, 4))
        return deltas.expand(-1, self.classes, -1)

    # Training

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the weighted losses by name."""
        return self.training_pass(batch).losses

    def training_pass(self, batch: Batch) -> RoIOutputs:
        """Runs both stages on a labelled batch, and returns their losses and what they computed."""
        maps, enhanced, rois, labels, target_deltas, losses = self.sampled_rois(batch)
        pooled = self.pool(enhanced, rois)
        _, features = self.box_head(pooled)
        logits = self.classify(features)
        losses |= self.head_losses(features, logits, labels, target_deltas)
        return RoIOutputs(maps, enhanced, rois, labels, pooled, features, logits, losses)

    def sampled_rois(self, batch: Batch) -> SampledRoIs:
        """Runs the RPN, and samples RoIs from its proposals and the ground-truth boxes."""
        maps = self.feature_maps(self.backbone_maps(batch))
        enhanced = self.enhance(maps)
        levels = self.rpn(enhanced)
        # One empty slot more, so that an image with no object has a box to match too.
        gt_boxes = F.pad(batch.targets.boxes * batch.targets.valid[..., None], (0, 0, 0, 1))
        gt_labels = F.pad(batch.targets.labels, (0, 1))
        losses = self.rpn.losses(levels, gt_boxes)
        proposals = pad_sequence(self.rpn.propose(levels, batch.sizes), batch_first=True)
        proposals = torch.cat([proposals, gt_boxes], 1)
        rois, labels, matched_boxes = self.label_and_sample_proposals(
            proposals, gt_boxes, gt_labels
        )
        target_deltas = encode(rois[:, 1:], matched_boxes).where(labels[:, None] < self.classes, 0)
        return SampledRoIs(maps, enhanced, rois, labels, target_deltas, losses)

    def label_and_sample_proposals(
        self, proposals: Tensor, gt_boxes: Tensor, gt_labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the sampled (R, 5) RoIs, their labels, and the boxes that they are matched to."""
        best_iou, matched = iou(proposals[:, :, None], gt_boxes[:, None]).max(-1)
        foreground = best_iou >= FOREGROUND_IOU
        background = nonempty(proposals) & ~foreground
        size = self.config.region_samples
        max_positives = max(1, int(size * self.config.foreground_share))
        positive, negative = sample(foreground, background, size, max_positives)
        images, picks = (positive | negative).nonzero().unbind(1)
        matched = matched[images, picks]
        rois = torch.cat([images[:, None], proposals[images, picks]], 1)
        labels = gt_labels[images, matched].where(positive[images, picks], self.classes)
        return rois, labels, gt_boxes[images, matched]

    def class_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="sum") / max(len(labels), 1)

    def head_losses(
        self, features: Tensor, logits: Tensor, labels: Tensor, target_deltas: Tensor
    ) -> dict[str, Tensor]:
        """Returns the box head's class loss, and its L1 box loss on the foreground RoIs."""
        columns = labels.clamp(max=self.classes - 1)[:, None, None]
        errors = self.deltas(features).take_along_dim(columns, 1)[:, 0] - target_deltas
        box = (errors.abs().sum(1) * (labels < self.classes)).sum() / max(len(labels), 1)
        return {"class": self.class_loss(logits, labels), "box": self.config.box_weight * box}

    # Inference

    def detect(self, batch: Batch) -> RoIDetections:
        """Returns each image's best (RoI, class) pairs that pass `MIN_SCORE` and NMS."""
        intermediates: list[Tensor] = []
        backbone_maps = self.backbone_maps(batch, intermediates)
        maps = self.enhance(self.feature_maps(backbone_maps))
        proposals = self.rpn.propose(self.rpn(maps), batch.sizes)
        rois = boxes_to_rois(proposals)
        pooled = self.pool(maps, rois)
        hidden, features = self.box_head(pooled)
        logits = self.classify(features)
        scores = self.probabilities(logits)
        nms_scores, nms_iou = self.nms_scores(logits, scores), self.config.nms_iou
        boxes = decode(rois[:, None, 1:], self.deltas(features))  # (R, K, 4)
        boxes = clip_boxes(boxes, batch.sizes[rois[:, 0].long()])
        candidates = (scores > MIN_SCORE) & nonempty(boxes)
        kept_pairs = []
        for image in range(len(proposals)):
            pairs = (candidates & (rois[:, :1] == image)).nonzero()
            rows, labels = pairs.unbind(1)
            keep = batched_nms_topk(
                boxes[rows, labels], nms_scores[rows, labels], labels, nms_iou, TOP_DETECTIONS
            )
            kept_pairs.append(pairs[keep])
        rows, labels = torch.cat(kept_pairs).unbind(1)
        return RoIDetections(
            rois=torch.cat([rois[rows, :1], boxes[rows, labels]], 1),
            scores=scores[rows, labels],
            labels=labels,
            confidence=scores[rows].amax(1),
            logits=logits[rows, :-1],
            pooled=pooled[rows],
            hidden=hidden[rows],
            features=features[rows],
            backbone_maps=backbone_maps,
            intermediates=intermediates,
        )

    def predict(self, batch: Batch, scoring: OodScore | None) -> Predictions:
        """Detects objects, and labels as unknown those whose OOD score is under its threshold γ."""
        detections = self.detect(batch)
        images, labels = detections.rois[:, 0].long(), detections.labels
        boxes = detections.rois[:, 1:] / batch.sizes.repeat(1, 2)[images]
        extras = {"roi_confidence": detections.confidence}
        if scoring:
            extras["ood_scores"] = scores = self.compute_score(detections, scoring)
            rejected = scores < self.gamma(scoring).to(scores.dtype)
            labels = labels.masked_fill(rejected.to(labels.device), self.classes)
        return Predictions(images, boxes, detections.scores, labels, extras)

    def display_thresholds(self, scoring: OodScore | None) -> DisplayThresholds:
        """Returns θ, for known and unknown objects alike."""
        theta = float(self.confidence_cut)
        return DisplayThresholds(known=theta, unknown=theta)

    @property
    def scorings(self) -> tuple[OodScore, ...]:
        """Returns the OOD scores that can be computed, the default first. iOD and OCA have none."""
        return ()

    def compute_score(self, detections: RoIDetections, name: OodScore) -> Tensor:
        """Returns one of `scorings`, as (N,). A score that needs float64 is on the CPU."""
        raise NotImplementedError

    def gamma(self, name: OodScore) -> Tensor:
        """Returns the threshold γ, under which a score calls a detection unknown."""
        return self.score_cuts[self.score_names.index(name)]
