"""Post-hoc OOD scores: they share one plain detector and one pass. Higher is in-distribution.

N detections, K classes, D features. The fitted ones keep their statistics in buffers.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.faster_rcnn import FasterRCNN
from models.layers import in_float32
from models.novelty import ClassDistance, box_embedding
from models.ood_config import OodScore, RcnnConfig
from models.regions import pool_rois
from models.two_stage import RoIDetections, energy_score
from util.batch import Batch
from util.distributed import all_reduce

ODIN_TEMPERATURE = 1000
GRAM_POWERS = 10
FGSM_STEP = 8  # of 255
SAFE_EPOCHS, SAFE_BATCH = 5, 128


def max_softmax(logits: Tensor, temperature: float = 1) -> Tensor:
    return (logits.double() / temperature).softmax(1).amax(1)


class Mahalanobis(nn.Module):
    """Class means with one shared covariance. `add` every feature, then `fit`."""

    counts: Tensor  # (K,)
    means: Tensor  # (K, D); sums until it is fitted
    whitening: Tensor  # (D, D), W with W·Wᵀ = Σ⁺; the features' products until it is fitted

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        shapes = {"counts": (classes,), "means": (classes, width), "whitening": (width, width)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    @property
    def fitted(self) -> bool:
        return bool(self.counts.any())

    def add(self, features: Tensor, labels: Tensor) -> None:
        features, members = features.double(), F.one_hot(labels, len(self.counts)).double()
        self.counts += members.sum(0)
        self.means += members.T @ features
        self.whitening += features.T @ features

    def fit(self) -> None:
        counts, sums, products = map(all_reduce, (self.counts, self.means, self.whitening))
        self.means = sums / counts.clamp(min=1)[:, None]
        values, vectors = torch.linalg.eigh(
            (products - sums.T @ self.means) / counts.sum().clamp(1)
        )
        # The pseudo-inverse: dead ReLU units make Σ singular.
        live = values > 1e-10 * products.trace() / counts.sum().clamp(min=1) / len(values)
        self.whitening = vectors * values.where(live, torch.inf).rsqrt()

    def forward(self, features: Tensor) -> Tensor:
        centres = self.means[self.counts > 0] @ self.whitening
        offsets = (features.double() @ self.whitening)[:, None] - centres
        return -offsets.square().sum(-1).amin(1) / 2


def gram_values(layer: Tensor) -> Tensor:
    """(N, 10·C) from (N, C) or (N, C, h, w): the p-th roots of the row sums of A^p (A^p)ᵀ."""
    values, roots = layer.double().reshape(*layer.shape[:2], layer.shape[2:].numel()), []
    power = torch.ones_like(values)
    for p in range(1, GRAM_POWERS + 1):
        power = power * values
        sums = (power @ power.sum(1)[..., None])[..., 0]  # without building the matrix
        roots.append(sums.sign() * sums.abs() ** (1 / p))
    return torch.cat(roots, 1)


class Gram(nn.Module):
    """Sastry and Oore, 2020. `add` most detections, `fit`, then `weigh` the layers on the rest."""

    low: Tensor  # (K, values)
    high: Tensor
    usual: Tensor  # (layers,), the mean deviation of in-distribution objects

    def __init__(self, classes: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.sizes = [GRAM_POWERS * count for count in channels]
        bounds = torch.full((classes, sum(self.sizes)), torch.inf, dtype=torch.float64)
        self.register_buffer("low", bounds)
        self.register_buffer("high", -bounds)
        self.register_buffer("usual", torch.ones(len(channels), dtype=torch.float64))

    @property
    def fitted(self) -> bool:
        return bool(self.low[0, 0].isfinite())

    def add(self, layers: Sequence[Tensor], labels: Tensor) -> None:
        values = torch.cat([gram_values(layer) for layer in layers], 1)
        self.low.scatter_reduce_(0, labels[:, None].expand_as(values), values, "amin")
        self.high.scatter_reduce_(0, labels[:, None].expand_as(values), values, "amax")

    def fit(self) -> None:
        """A class that was never detected takes the bounds of all classes."""
        low, high = all_reduce(self.low, "min"), all_reduce(self.high, "max")
        self.low, self.high = (
            low.where(low <= high, low.amin(0)),
            high.where(low <= high, high.amax(0)),
        )

    def deviations(self, layers: Sequence[Tensor], labels: Tensor) -> Tensor:
        """(N, layers)"""
        values = torch.cat([gram_values(layer) for layer in layers], 1)
        low, high = self.low[labels], self.high[labels]
        outside = (low - values).relu() / (low.abs() + 1e-6)
        outside += (values - high).relu() / (high.abs() + 1e-6)
        return torch.stack([part.sum(1) for part in outside.split(self.sizes, 1)], 1)

    def weigh(self, deviations: Tensor) -> None:
        if len(deviations):
            self.usual.copy_(deviations.mean(0).clamp(min=1e-6))

    def forward(self, layers: Sequence[Tensor], labels: Tensor) -> Tensor:
        return -(self.deviations(layers, labels) / self.usual).sum(1)


class SAFE(nn.Module):
    """Wilson et al., ICCV 2023: an MLP that tells clean objects from adversarially changed ones."""

    statistics: Tensor  # (2, D): the features' mean and deviation

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            *(nn.Linear(width, width // 2), nn.ReLU()),
            *(nn.Linear(width // 2, width // 4), nn.ReLU()),
            *(nn.Dropout(0.5), nn.Linear(width // 4, 1)),
        ).requires_grad_(False)
        self.register_buffer("statistics", torch.zeros(2, width))

    @property
    def fitted(self) -> bool:
        return bool(self.statistics.any())

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        if not len(clean):
            return
        deviation, mean = torch.std_mean(clean.float(), 0, correction=0)
        self.statistics.copy_(torch.stack([mean, deviation + 1e-3 * deviation.mean() + 1e-6]))
        optimizer = torch.optim.SGD(self.train().requires_grad_().parameters(), 1e-3, momentum=0.9)
        for _ in range(SAFE_EPOCHS):
            for rows in torch.randperm(len(clean)).split(SAFE_BATCH // 2):
                logits = self(torch.cat([clean[rows], attacked[rows]]).to(self.statistics))
                F.softplus(torch.cat([-logits[: len(rows)], logits[len(rows) :]])).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        with in_float32(features):
            logits: Tensor = self.mlp((features - self.statistics[0]) / self.statistics[1])
        return logits[:, 0]


class PlainDetector(FasterRCNN):
    def __init__(self, config: RcnnConfig, classes: int) -> None:
        names: list[OodScore] = ["msp", "odin", "mahalanobis", "gram", "energy", "safe", "distance"]
        super().__init__(config, classes, names)
        self.mahalanobis = Mahalanobis(classes, config.hidden)
        self.gram = Gram(classes, [config.width, config.hidden, config.hidden])
        self.safe = SAFE(sum(channels for channels, _ in self.backbone.intermediates))
        self.distance = ClassDistance(classes, self.backbone.pretrained_shape[0])

    @property
    def usable_scores(self) -> tuple[OodScore, ...]:
        """Without those that had no detection to be fitted on."""
        modules = dict(self.named_children())
        return tuple(n for n in self.score_names if n not in modules or modules[n].fitted)

    def safe_features(self, intermediates: Sequence[Tensor], rois: Tensor) -> Tensor:
        """(N, D): each shortcut's mean over the box."""
        maps = zip(intermediates, self.backbone.intermediates, strict=True)
        return torch.cat([pool_rois([x], rois, s, 1).flatten(1) for x, (_, s) in maps], 1)

    def backbone_features(self, found: RoIDetections) -> Tensor:
        """Ours: the backbone's last map in the box, at unit length. Unlike the box head, it has
        not been trained to drop all but the known classes."""
        general = self.backbone.select_pretrained_features(found.backbone_maps, found.intermediates)
        boxes, images = found.rois[:, 1:] / self.backbone.pretrained_shape[1], found.rois[:, :1]
        each = (
            box_embedding(own, boxes) * (images == i)
            for i, own in enumerate(general.permute(0, 2, 3, 1))
        )
        return torch.stack([*each]).sum(0)

    def attacked_intermediates(self, batch: Batch) -> list[Tensor]:
        """The shortcuts' maps after one FGSM step up the detection loss."""
        with torch.enable_grad(), in_float32(batch.images):  # in fp16 this gradient would vanish
            pixels = batch.images.float().requires_grad_()
            losses = self.training_pass(batch._replace(images=pixels)).losses
            (grad,) = torch.autograd.grad(list(losses.values()), pixels)
        intermediates: list[Tensor] = []
        self.backbone_maps(
            batch._replace(images=(pixels + FGSM_STEP * grad.sign()).clamp(0, 255)), intermediates
        )
        return intermediates

    def ood_score(self, found: RoIDetections, name: OodScore) -> Tensor:
        score: Tensor
        match name:
            case "msp":
                score = max_softmax(found.logits)
            case "odin":
                score = max_softmax(found.logits, ODIN_TEMPERATURE)
            case "mahalanobis":
                score = self.mahalanobis(found.layers[-1])
            case "gram":
                score = self.gram(found.layers, found.logits.argmax(1))
            case "safe":
                score = self.safe(self.safe_features(found.intermediates, found.rois))
            case "distance":
                distances = self.distance(self.backbone_features(found))
                score = -distances.gather(1, found.labels[:, None])[:, 0]
            case _:
                score = energy_score(found.logits)
        return score
