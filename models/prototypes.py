"""Classes in closed form (ours): a class is the mean embedding and the usual shape of its examples.

Embeddings are compared after whitening by the statistics of the general head's boxes in the user's
images, as in linear discriminant analysis. That needs no negative examples.

B images, S points, N boxes, K classes, D features. Boxes are corners, in cells.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.general_head import UPSAMPLING
from models.layers import in_float32
from util.box_ops import gather_rows, ioa

SHRINKAGE = 2.0  # of the covariance, in units of its mean eigenvalue
PROTOTYPE_SHRINKAGE = 8.0  # the mean of a few examples is noisy, and whitening amplifies that
TEMPERATURE = 0.1  # of the softmax over the classes' cosines
NO_CLASS_COSINE = 0.3  # what "none of them" scores in that softmax
PRIOR_DEVIATIONS, PRIOR_EXAMPLES = (0.6, 0.35), 2  # of a class's log size and log aspect
REJECTED_WEIGHT = 0.3
OVERLAP_PENALTY = 0.8


class Whitening(nn.Module):
    mean: Tensor  # (D,)
    matrix: Tensor  # (D, D)

    def __init__(self, width: int, shrinkage: float = SHRINKAGE) -> None:
        super().__init__()
        self.shrinkage = shrinkage
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width))

    def fit(self, embeddings: Tensor) -> None:
        embeddings = embeddings.double()
        values, vectors = torch.linalg.eigh(embeddings.T.cov(correction=0))
        floor = self.shrinkage * values.mean() + 1e-8
        self.mean.copy_(embeddings.mean(0))
        self.matrix.copy_(vectors * (values.clamp(min=0) + floor).rsqrt())

    def forward(self, embeddings: Tensor) -> Tensor:
        """Returns the embeddings whitened and L2-normalised."""
        with in_float32(embeddings):
            return F.normalize((embeddings - self.mean) @ self.matrix, dim=-1)


def box_shapes(boxes: Tensor, extent: Tensor) -> Tensor:
    """Returns each box's log size, as a share of its image's short side, and its log aspect."""
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0.1) / extent.amin(-1, keepdim=True)
    log_width, log_height = sides.log().unbind(-1)
    return torch.stack([log_width + log_height, log_width - log_height], -1) / 2


class Prototypes(nn.Module):
    directions: Tensor  # (K, D), whitened
    shapes: Tensor  # (K, 2), the mean of `box_shapes`
    variances: Tensor  # (K, 2), of `box_shapes`
    midpoints: Tensor  # (K,), the raw score that becomes a probability of 0.5

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.whitening = Whitening(width, PROTOTYPE_SHRINKAGE)
        self.register_buffer("directions", torch.zeros(classes, width))
        self.register_buffer("shapes", torch.zeros(classes, 2))
        self.register_buffer("variances", torch.ones(classes, 2))
        self.register_buffer("midpoints", torch.ones(classes))

    def fit(self, label: int, embeddings: Tensor, shapes: Tensor) -> None:
        """Fits one class to its examples' (N, D) embeddings and (N, 2) shapes."""
        count, prior = len(shapes), shapes.new_tensor(PRIOR_DEVIATIONS).square()
        squares = (shapes - shapes.mean(0)).square().sum(0) + PRIOR_EXAMPLES * prior
        self.directions[label] = self.whitening(embeddings.mean(0))
        self.shapes[label] = shapes.mean(0)
        self.variances[label] = squares / (count - 1 + PRIOR_EXAMPLES) * (1 + 1 / count)

    def reject(self, embeddings: Tensor, labels: list[int]) -> None:
        """Turns these classes away from the rejected crops that resemble them, as Rocchio does."""
        weights = self.posterior(self.cosines(embeddings))[:, labels]
        rejected = weights.T @ self.whitening(embeddings) / (weights.sum(0)[:, None] + 2)
        self.directions[labels] = F.normalize(self.directions[labels] - REJECTED_WEIGHT * rejected)

    def cosines(self, embeddings: Tensor) -> Tensor:
        with in_float32(embeddings):
            return torch.matmul(self.whitening(embeddings), self.directions.T)

    def posterior(self, cosines: Tensor) -> Tensor:
        """Lets the classes compete with each other, and with "none of them"."""
        return (F.pad(cosines, (0, 1), value=NO_CLASS_COSINE) / TEMPERATURE).softmax(-1)[..., :-1]

    def responses(self, maps: Tensor) -> Tensor:
        """Returns the cosines of (B, h, w, D) features at the heads' points, as (B, K, 2h, 2w)."""
        cosines = self.cosines(F.normalize(maps.float(), dim=-1)).permute(0, 3, 1, 2)
        return F.interpolate(cosines, scale_factor=UPSAMPLING, mode="bilinear").clamp(min=0)

    def shape_fit(self, boxes: Tensor, extent: Tensor) -> Tensor:
        """Returns from 0 to 1 how usual each box's shape is for each class, as (B, N, K)."""
        offsets = box_shapes(boxes, extent)[..., None, :] - self.shapes
        return 1 / (1 + (offsets.square() / self.variances).sum(-1) / 4)

    def boxes_at_peaks(
        self, responses: Tensor, points: Tensor, extent: Tensor, count: int
    ) -> Tensor:
        """Returns (B, count, 4) boxes of a class's usual shape, where its response is highest.

        They find the objects that no box head sees.
        """
        smooth = F.avg_pool2d(responses, 3, 1, 1)
        peaks, labels = (smooth * (smooth >= F.max_pool2d(smooth, 5, 1, 2))).flatten(2).max(1)
        best = F.pad(peaks, (0, count)).topk(count).indices.clamp(max=peaks.shape[1] - 1)
        labels, centres = labels.gather(1, best), points[best]
        size, aspect = self.shapes[labels].unbind(-1)
        half = torch.stack([size + aspect, size - aspect], -1).exp() * extent.amin(-1, True) / 2
        # One step of mean shift centres a box on its object.
        is_inside = ((points - centres[:, :, None]).abs() < half[:, :, None].clamp(min=0.6)).all(-1)
        weights = is_inside * gather_rows(responses.flatten(2), labels) ** 4 + 1e-12
        with in_float32(weights):
            centres = weights @ points / weights.sum(-1, keepdim=True)
        return torch.cat([centres - half, centres + half], -1).clamp(min=0).minimum(extent)

    def raw_scores(
        self, boxes: Tensor, embeddings: Tensor, objectness: Tensor, extent: Tensor
    ) -> Tensor:
        """Returns (B, N, K) scores. A box loses by holding or lying in a better one."""
        cosines = self.cosines(embeddings)
        scores = (self.posterior(cosines) * self.shape_fit(boxes, extent)).sqrt()
        scores = scores * cosines.clamp(min=0) * objectness[..., None] ** 1.5
        inside = ioa(boxes[:, :, None], boxes[:, None])
        is_better = scores[:, None] > scores[:, :, None]  # (B, N, N, K)
        overlap = (is_better * inside.maximum(inside.mT).square()[..., None]).amax(2)
        return scores * (1 - OVERLAP_PENALTY * overlap)

    def probabilities(self, raw_scores: Tensor) -> Tensor:
        """Brings raw scores to the range of the trained classes, whose threshold they share."""
        odds = (raw_scores / self.midpoints) ** 3
        return odds / (1 + odds)
