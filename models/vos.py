"""VOS (Du et al., ICLR 2022): outliers from the tails of class-conditional Gaussians, and the
uncertainty loss, which SR-VAE shares. K classes, D features."""

import torch
import torch.nn.functional as F
from scipy.stats import chi2
from torch import Tensor, nn

from models.faster_rcnn import FasterRCNN
from models.layers import MLP, in_float32
from models.ood_config import BaselineConfig, RcnnConfig, UncertaintyConfig
from util.batch import Batch

DRAWS = 10_000  # of which the least likely one is the outlier
IMAGES_PER_OUTLIER = 2  # each of the authors' GPUs makes one for each class


class UncertaintyLoss(nn.Module):
    """Binary cross-entropy of φ(S): 1 for in-distribution RoIs, 0 for virtual outliers."""

    def __init__(self) -> None:
        super().__init__()
        self.phi = MLP(1, 512, 1)

    def forward(self, inliers: Tensor, outliers: Tensor) -> Tensor:
        scores = torch.cat([inliers, outliers]).float()
        wanted = torch.cat([torch.ones_like(inliers), torch.zeros_like(outliers)]).float()
        with in_float32(scores):
            logits = self.phi(scores[:, None])[:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        return loss / len(scores) if len(inliers) and len(outliers) else 0 * loss


def watched_scores(inliers: Tensor, outliers: Tensor) -> dict[str, Tensor]:
    """Mean S of both, for the curves."""
    sides = {"watch/inlier_score": inliers, "watch/outlier_score": outliers}
    return {name: scores.detach().sum() / max(len(scores), 1) for name, scores in sides.items()}


class GaussianOutliers(nn.Module):
    queues: Tensor  # (K, length, D), each a ring
    added: Tensor  # (K,), how many features each has ever taken

    def __init__(self, classes: int, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("queues", torch.zeros(classes, length, width))
        self.register_buffer("added", torch.zeros(classes, dtype=torch.long))

    @torch.no_grad()
    def push(self, features: Tensor, labels: Tensor) -> None:
        classes, length, _ = self.queues.shape
        members = F.one_hot(labels, classes)
        place = self.added[labels] + (members.cumsum(0) * members).sum(1) - 1
        self.added += members.sum(0)
        # Without the features that this very push would overwrite, or that would poison the queue.
        kept = (place >= self.added[labels] - length) & features.isfinite().all(1)
        self.queues[labels[kept], place[kept] % length] = features[kept].float()

    def gaussians(self) -> tuple[Tensor, Tensor]:
        """The means of the classes with two entries or more, and their shared covariance."""
        _, length, width = self.queues.shape
        counts = self.added.clamp(max=length)
        queues, counts = self.queues[counts >= 2], counts[counts >= 2, None]
        filled = torch.arange(length, device=counts.device) < counts
        means = queues.sum(1) / counts
        centred = (queues - means[:, None])[filled]
        covariance = centred.T @ centred / counts.sum().clamp(min=1)
        return means, covariance + 1e-4 * torch.eye(width, device=counts.device)

    @torch.no_grad()
    def sample(self, per_class: int) -> Tensor:
        """The least likely of `DRAWS` samples is μ + r·L·u, with u uniform on the sphere and r²
        the largest of as many χ² draws. So draw that one directly."""
        with in_float32(self.queues):
            means, covariance = self.gaussians()
            means, width = means.repeat(per_class, 1), len(covariance)
            uniform = torch.rand(len(means), 1, dtype=torch.float64).clamp(min=1e-300)
            squared = chi2.isf(-(uniform.log() / DRAWS).expm1().numpy(), width)
            radii = torch.from_numpy(squared).to(means).sqrt()
            directions = F.normalize(torch.randn_like(means), dim=1)
            return means + radii * directions @ _square_root(covariance).T


def _square_root(covariance: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(covariance.double())
    if failed:  # with large features and few entries, rounding outweighs the 1e-4
        values, vectors = torch.linalg.eigh(covariance.double())
        factor = vectors * values.clamp(min=1e-4).sqrt()
    root: Tensor = factor.float()
    return root


class VOS(FasterRCNN):
    find_unused_parameters = True

    def __init__(
        self, config: RcnnConfig, classes: int, uncertainty: UncertaintyConfig, own: BaselineConfig
    ) -> None:
        super().__init__(config, classes, ["vos"])
        self.uncertainty_config = uncertainty
        self.outliers = GaussianOutliers(classes, own.queue, config.hidden)
        self.class_weights = nn.Parameter(torch.rand(classes))
        self.uncertainty = UncertaintyLoss()

    def weighted_score(self, logits: Tensor) -> Tensor:
        """S_w = log Σ relu(w)·exp(f), over the foreground."""
        return (logits[:, :-1] + self.class_weights.clamp(min=1e-6).log()).logsumexp(1)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        run, config = self.training_pass(batch), self.uncertainty_config
        foreground = run.foreground
        self.outliers.push(run.features[foreground], run.labels[foreground])
        loss, inliers = run.logits.new_zeros(()), self.weighted_score(run.logits[foreground])
        outliers = inliers[:0]
        if batch.progress >= config.uncertainty_start:
            features = self.outliers.sample(-(-len(batch.images) // IMAGES_PER_OUTLIER))
            outliers = self.weighted_score(self.classify(features))
            loss = config.uncertainty_weight * self.uncertainty(inliers, outliers)
        watched = {"watch/queued_classes": (self.outliers.added >= 2).sum().float()}
        return run.losses | {"uncertainty": loss} | watched | watched_scores(inliers, outliers)
