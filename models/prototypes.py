"""Classes in closed form (ours): a class is the mean embedding of its examples.

Embeddings are compared after whitening by the statistics of all of the general head's boxes in the
user's images, as in linear discriminant analysis. That needs no negative examples.

B images, Q boxes, K classes, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers import in_float32

SHRINKAGE = 2.0  # of the covariance, in units of its mean eigenvalue
TEMPERATURE = 0.1  # of the softmax over the classes' cosines
NO_CLASS_COSINE = 0.3  # what "none of them" scores in that softmax


class Whitening(nn.Module):
    mean: Tensor  # (D,)
    matrix: Tensor  # (D, D)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width))

    def fit(self, embeddings: Tensor) -> None:
        embeddings = embeddings.double()
        values, vectors = torch.linalg.eigh(embeddings.T.cov(correction=0))
        floor = SHRINKAGE * values.mean() + 1e-8
        self.mean.copy_(embeddings.mean(0))
        self.matrix.copy_(vectors * (values.clamp(min=0) + floor).rsqrt())

    def forward(self, embeddings: Tensor) -> Tensor:
        """Returns the embeddings whitened and L2-normalised."""
        with in_float32(embeddings):
            return F.normalize((embeddings - self.mean) @ self.matrix, dim=-1)


def prototype_scores(cosines: Tensor, objectness: Tensor) -> Tensor:
    """Returns each box's score for each class, from its (B, Q, K) cosines with the class means."""
    posterior = (F.pad(cosines, (0, 1), value=NO_CLASS_COSINE) / TEMPERATURE).softmax(-1)
    scores = (posterior[..., :-1] * cosines.clamp(min=0)).sqrt() * objectness[..., None]
    return 1 - (1 - scores) ** 2  # to the range of trained classes, whose threshold they share
