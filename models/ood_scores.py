"""Post-hoc OOD scores, which are computed from a trained detector's detections.

To add one, put its name in `PostHocName` (models/ood_config.py), write its class here, and give it
a case in `build_score`. N detections, K classes, D features; higher means in-distribution.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.backbone import Backbone
from models.cpu_state import CpuStateModule
from models.layers import in_float32
from models.novelty import ClassDistance, box_embedding
from models.ood_config import PostHocName
from models.roi_align import roi_align
from models.two_stage import RoIDetections, TwoStage, energy_score
from util.batch import Batch
from util.distributed import all_gather

ODIN_TEMPERATURE = 1000
GRAM_POWERS = 10
FGSM_STEP = 8  # of 255
SAFE_EPOCHS, SAFE_BATCH = 5, 128


class PostHocScore(CpuStateModule):
    """Scores a trained detector's detections.

    Its buffers are saved with the detector. So are the attributes that `cpu_state` names, which
    stay on the CPU.
    """

    @property
    def fitted(self) -> bool:
        """Tells whether the score has its statistics. If not, its row reads as undefined."""
        return True

    def score(self, detections: RoIDetections) -> Tensor:
        """Returns the (N,) scores, which are higher for in-distribution objects."""
        raise NotImplementedError


class FittedScore(PostHocScore):
    """Scores detections by statistics of the confident detections on the training images."""

    def update(self, detections: RoIDetections) -> None:
        """Adds one batch of this process's detections to the statistics."""
        raise NotImplementedError

    def finalize(self) -> None:
        """Combines the statistics of all processes, after the last `update`."""
        raise NotImplementedError


def build_score(name: PostHocName, detector: TwoStage) -> PostHocScore:
    classes, width, hidden = detector.classes, detector.config.width, detector.config.hidden
    match name:
        case "msp":
            return MaxSoftmax(temperature=1)
        case "odin":
            return MaxSoftmax(ODIN_TEMPERATURE)
        case "mahalanobis":
            return Mahalanobis(classes, hidden)
        case "gram":
            return Gram(classes, [width, hidden, hidden])
        case "energy":
            return Energy()
        case "safe":
            return SAFE(detector.backbone.intermediates)
        case "distance":
            return Distance(classes, detector.backbone)


class Energy(PostHocScore):
    """Scores a detection by the log-sum-exp of its logits (Liu et al., 2020)."""

    def score(self, detections: RoIDetections) -> Tensor:
        return energy_score(detections.logits)


class MaxSoftmax(PostHocScore):
    """Scores a detection by its highest softmax probability: MSP, or ODIN at a high temperature."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def score(self, detections: RoIDetections) -> Tensor:
        logits = detections.logits.cpu().double()  # in float32, confident detections would tie
        return (logits / self.temperature).softmax(1).amax(1)


class Mahalanobis(FittedScore):
    """Scores box-head features by their distance to the nearest class mean (Lee et al., 2018)."""

    cpu_state = ("counts", "means", "whitening")

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.counts = torch.zeros(classes, dtype=torch.float64)
        # Until `finalize`, these two hold the sums of the features and of their outer products.
        self.means = torch.zeros(classes, width, dtype=torch.float64)
        self.whitening = torch.zeros(width, width, dtype=torch.float64)  # W, with W·Wᵀ = Σ⁺

    @property
    def fitted(self) -> bool:
        return bool(self.counts.any())

    def update(self, detections: RoIDetections) -> None:
        features = detections.features.cpu().double()
        one_hot = F.one_hot(detections.logits.argmax(1).cpu(), len(self.counts)).double()
        self.counts += one_hot.sum(0)
        self.means += one_hot.T @ features
        self.whitening += features.T @ features

    def finalize(self) -> None:
        self.counts, sums, products = (
            torch.stack(all_gather(local)).sum(0)
            for local in (self.counts, self.means, self.whitening)
        )
        total = self.counts.sum().clamp(min=1)
        self.means = sums / self.counts.clamp(min=1)[:, None]
        covariance = (products - sums.T @ self.means) / total
        values, vectors = torch.linalg.eigh(covariance)
        # Dead ReLU units make Σ singular, so this takes its pseudo-inverse.
        nonzero = values > 1e-10 * products.trace() / total / len(values)
        self.whitening = vectors * values.where(nonzero, torch.inf).rsqrt()

    def score(self, detections: RoIDetections) -> Tensor:
        features = detections.features.cpu().double() @ self.whitening
        means = self.means[self.counts > 0] @ self.whitening
        return -(features[:, None] - means).square().sum(-1).amin(1) / 2


def gram_values(layer: Tensor) -> Tensor:
    """Returns the p-th roots of the row sums of A^p (A^p)ᵀ for p up to 10, as (N, 10·C).

    `layer` is (N, C) or (N, C, h, w).
    """
    values = layer.cpu().double().reshape(*layer.shape[:2], layer.shape[2:].numel())
    power, roots = torch.ones_like(values), []
    for p in range(1, GRAM_POWERS + 1):
        power = power * values
        sums = (power @ power.sum(1)[..., None])[..., 0]  # without building the matrix
        roots.append(sums.sign() * sums.abs() ** (1 / p))
    return torch.cat(roots, 1)


class Gram(FittedScore):
    """Scores how far a RoI's Gram values lie outside its class's range (Sastry and Oore, 2020).

    After `finalize`, `weigh_layers` takes the deviations of detections that it was not fitted on.
    """

    cpu_state = ("low", "high", "usual")

    def __init__(self, classes: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.sizes = [GRAM_POWERS * count for count in channels]
        self.low = torch.full((classes, sum(self.sizes)), torch.inf, dtype=torch.float64)
        self.high = -self.low
        self.usual = torch.ones(len(channels), dtype=torch.float64)  # each layer's mean deviation

    @property
    def fitted(self) -> bool:
        return bool(self.low[0, 0].isfinite())

    def _values_and_labels(self, detections: RoIDetections) -> tuple[Tensor, Tensor]:
        layers = detections.pooled, detections.hidden, detections.features
        values = torch.cat([gram_values(layer) for layer in layers], 1)
        return values, detections.logits.argmax(1).cpu()

    def update(self, detections: RoIDetections) -> None:
        values, labels = self._values_and_labels(detections)
        self.low.scatter_reduce_(0, labels[:, None].expand_as(values), values, "amin")
        self.high.scatter_reduce_(0, labels[:, None].expand_as(values), values, "amax")

    def finalize(self) -> None:
        low = torch.stack(all_gather(self.low)).amin(0)
        high = torch.stack(all_gather(self.high)).amax(0)
        detected = low <= high  # a class that was never detected takes the range of all classes
        self.low, self.high = low.where(detected, low.amin(0)), high.where(detected, high.amax(0))

    def deviations(self, detections: RoIDetections) -> Tensor:
        """Returns how far each layer's values lie outside the class's range, as (N, layers)."""
        values, labels = self._values_and_labels(detections)
        low, high = self.low[labels], self.high[labels]
        outside = (low - values).relu() / (low.abs() + 1e-6)
        outside += (values - high).relu() / (high.abs() + 1e-6)
        return torch.stack([part.sum(1) for part in outside.split(self.sizes, 1)], 1)

    def weigh_layers(self, deviations: Tensor) -> None:
        if len(deviations):
            self.usual = deviations.mean(0).clamp(min=1e-6)

    def score(self, detections: RoIDetections) -> Tensor:
        return -(self.deviations(detections) / self.usual).sum(1)


class SAFE(PostHocScore):
    """Scores by an MLP that tells clean objects from attacked ones (Wilson et al., ICCV 2023)."""

    statistics: Tensor  # (2, D): the features' mean and standard deviation

    def __init__(self, channels_and_strides: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.strides = [stride for _, stride in channels_and_strides]
        width = sum(channels for channels, _ in channels_and_strides)
        self.mlp = nn.Sequential(
            nn.Linear(width, width // 2),
            nn.ReLU(),
            nn.Linear(width // 2, width // 4),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(width // 4, 1),
        ).requires_grad_(False)
        self.register_buffer("statistics", torch.zeros(2, width))

    @property
    def fitted(self) -> bool:
        return bool(self.statistics.any())

    def features(self, intermediates: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Returns the mean of each of the backbone's shortcut maps over each box, as (N, D)."""
        maps = zip(intermediates, self.strides, strict=True)
        return torch.cat([roi_align(x, rois, 1, stride).flatten(1) for x, stride in maps], 1)

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        """Trains the MLP on the (N, D) features of the same boxes before and after the attack."""
        if not len(clean):
            return
        std, mean = torch.std_mean(clean.float(), 0, correction=0)
        self.statistics.copy_(torch.stack([mean, std + 1e-3 * std.mean() + 1e-6]))
        self.train().requires_grad_()
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-3, momentum=0.9)
        for _ in range(SAFE_EPOCHS):
            for rows in torch.randperm(len(clean)).split(SAFE_BATCH // 2):
                features = torch.cat([clean[rows], attacked[rows]]).to(self.statistics)
                clean_logits, attacked_logits = self(features).chunk(2)
                F.softplus(torch.cat([-clean_logits, attacked_logits])).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        mean, std = self.statistics
        with in_float32(features):
            logits: Tensor = self.mlp((features - mean) / std)
        return logits[:, 0]

    def score(self, detections: RoIDetections) -> Tensor:
        return self.forward(self.features(detections.intermediates, detections.rois))


def attacked_intermediates(detector: TwoStage, batch: Batch) -> list[Tensor]:
    """Returns the backbone's shortcut maps after one FGSM step up the detection loss."""
    with torch.enable_grad(), in_float32(batch.images):  # in fp16 this gradient would vanish
        pixels = batch.images.float().requires_grad_()
        losses = detector.training_pass(batch._replace(images=pixels)).losses
        (grad,) = torch.autograd.grad(list(losses.values()), pixels)
    attacked = (pixels + FGSM_STEP * grad.sign()).clamp(0, 255)
    intermediates: list[Tensor] = []
    detector.backbone_maps(batch._replace(images=attacked), intermediates)
    return intermediates


class Distance(ClassDistance, PostHocScore):
    """Scores a box by its backbone embedding's distance to the detected class. This one is ours.

    Unlike the box head, a pretrained backbone has not learnt to drop all but the known classes.
    """

    def __init__(self, classes: int, backbone: Backbone) -> None:
        channels, stride = backbone.pretrained_shape
        super().__init__(classes, channels)
        self.stride, self.select_map = stride, backbone.select_pretrained_features

    def embeddings(self, detections: RoIDetections) -> Tensor:
        """Returns each box's L2-normalised embedding, as (N, D)."""
        maps = self.select_map(detections.backbone_maps, detections.intermediates)
        images, boxes = detections.rois[:, :1], detections.rois[:, 1:] / self.stride
        by_image = [
            box_embedding(features, boxes) * (images == image)
            for image, features in enumerate(maps.permute(0, 2, 3, 1))
        ]
        return torch.stack(by_image).sum(0)

    def score(self, detections: RoIDetections) -> Tensor:
        distances = self.forward(self.embeddings(detections))
        return -distances.gather(1, detections.labels[:, None])[:, 0]
