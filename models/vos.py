"""VOS (Du et al., ICLR 2022): outliers from the tails of class-conditional Gaussians, and the
uncertainty loss, which SR-VAE shares. K classes, D features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.faster_rcnn import FasterRCNN
from models.layers import MLP, in_float32
from models.ood_config import BaselineConfig, RcnnConfig, UncertaintyConfig
from util.batch import Batch

DRAWS = 10_000  # of which the least likely one is the outlier
IMAGES_PER_OUTLIER = 2  # each of the authors' GPUs makes one for each class


class UncertaintyLoss(nn.Module):
    """Trains φ(S), by binary cross-entropy, to give 1 for real objects and 0 for outliers."""

    def __init__(self) -> None:
        super().__init__()
        self.phi = MLP(1, 512, 1)

    def forward(self, inliers: Tensor, outliers: Tensor) -> Tensor:
        scores = torch.cat([inliers, outliers]).float()
        targets = torch.cat([torch.ones_like(inliers), torch.zeros_like(outliers)]).float()
        with in_float32(scores):
            logits = self.phi(scores[:, None])[:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
        return loss / len(scores) if len(inliers) and len(outliers) else 0 * loss


def mean_scores(inliers: Tensor, outliers: Tensor) -> dict[str, Tensor]:
    """Returns the mean energy score of both sides, for TensorBoard."""
    sides = {"watch/inlier_score": inliers, "watch/outlier_score": outliers}
    return {name: scores.detach().sum() / max(len(scores), 1) for name, scores in sides.items()}


class GaussianOutliers(nn.Module):
    """Queues each class's recent RoI features, and samples outliers from their Gaussians."""

    queues: Tensor  # (K, length, D), each a ring buffer
    added: Tensor  # (K,), how many features each has ever taken

    def __init__(self, classes: int, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("queues", torch.zeros(classes, length, width))
        self.register_buffer("added", torch.zeros(classes, dtype=torch.long))

    @torch.no_grad()
    def push(self, features: Tensor, labels: Tensor) -> None:
        """Adds each feature to its class's queue, in place of the oldest."""
        classes, length, _ = self.queues.shape
        one_hot = F.one_hot(labels, classes)
        position = self.added[labels] + (one_hot.cumsum(0) * one_hot).sum(1) - 1
        self.added += one_hot.sum(0)
        overwritten = position < self.added[labels] - length  # by a later feature of this push
        rows = (~overwritten & features.isfinite().all(1)).nonzero()[:, 0]
        self.queues[labels[rows], position[rows] % length] = features[rows].float()

    def gaussians(self) -> tuple[Tensor, Tensor]:
        """Returns the means of the classes with two entries or more, and their covariance."""
        _, length, width = self.queues.shape
        counts = self.added.clamp(max=length)
        classes = (counts >= 2).nonzero()[:, 0]
        queues, counts = self.queues[classes], counts[classes, None]
        filled = torch.arange(length, device=counts.device) < counts
        means = queues.sum(1) / counts
        centred = (queues - means[:, None])[filled]
        covariance = centred.T @ centred / counts.sum().clamp(min=1)
        return means, covariance + 1e-4 * torch.eye(width, device=counts.device)

    @torch.no_grad()
    def sample(self, per_class: int) -> Tensor:
        """Returns outliers for each class, each the least likely of `DRAWS` Gaussian samples.

        That sample is μ + r·L·u, with u uniform on the sphere and r² the largest of as many χ²
        draws, so it is drawn directly.
        """
        from scipy.stats import chi2  # slow to import

        with in_float32(self.queues):
            means, covariance = self.gaussians()
            means, width = means.repeat(per_class, 1), len(covariance)
            uniform = torch.rand(len(means), 1, dtype=torch.float64).clamp(min=1e-300)
            squared = chi2.isf(-(uniform.log() / DRAWS).expm1().numpy(), width)
            radii = torch.from_numpy(squared).float().sqrt().to(means.device, non_blocking=True)
            directions = F.normalize(torch.randn_like(means), dim=1)
            return means + radii * directions @ _square_root(covariance).T


def _square_root(covariance: Tensor) -> Tensor:
    """Returns L with L·Lᵀ = Σ. That needs float64, so the CPU computes it."""
    exact = covariance.cpu().double()
    factor, failed = torch.linalg.cholesky_ex(exact)
    if failed:  # with large features and few entries, rounding outweighs the 1e-4
        values, vectors = torch.linalg.eigh(exact)
        factor = vectors * values.clamp(min=1e-4).sqrt()
    root: Tensor = factor.float().to(covariance.device, non_blocking=True)
    return root


class VOS(FasterRCNN):
    """Trains Faster R-CNN against Gaussian outliers, and scores detections by their energy."""

    find_unused_parameters = True

    def __init__(
        self,
        config: RcnnConfig,
        classes: int,
        uncertainty: UncertaintyConfig,
        baselines: BaselineConfig,
    ) -> None:
        super().__init__(config, classes, ["vos"])
        self.uncertainty_config = uncertainty
        self.outliers = GaussianOutliers(classes, baselines.queue, config.hidden)
        self.class_weights = nn.Parameter(torch.rand(classes))
        self.uncertainty = UncertaintyLoss()

    def weighted_score(self, logits: Tensor) -> Tensor:
        """Returns S_w = log Σ relu(w)·exp(f), summed over the foreground classes."""
        return (logits[:, :-1] + self.class_weights.clamp(min=1e-6).log()).logsumexp(1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        outputs, config = self.training_pass(batch), self.uncertainty_config
        foreground = outputs.foreground()
        self.outliers.push(outputs.features[foreground], outputs.labels[foreground])
        loss = outputs.logits.new_zeros(())
        inliers = self.weighted_score(outputs.logits[foreground])
        outliers = inliers[:0]
        if batch.progress >= config.uncertainty_start:
            features = self.outliers.sample(math.ceil(len(batch.images) / IMAGES_PER_OUTLIER))
            outliers = self.weighted_score(self.classify(features))
            loss = config.uncertainty_weight * self.uncertainty(inliers, outliers)
        watched = {"watch/queued_classes": (self.outliers.added >= 2).sum().float()}
        return outputs.losses | {"uncertainty": loss} | watched | mean_scores(inliers, outliers)
