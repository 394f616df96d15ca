"""Measures how unlike the known classes a box is, in pretrained features (ours).

N boxes, K classes, D features. Boxes are corners, in cells of the (h, w, D) map.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers import in_float32

CORE = 0.7  # of a box's sides: its corners are mostly background
SHRINKAGE, PRIOR_OBJECTS = 0.1, 10
MAX_DISTANCE = 3  # also that from a class without objects
FOLDS, KEPT_SHARE, UNFITTED_LIMIT = 5, 0.95, 0.6  # see `ClassDistance.fit_limit`
KNOWN_SHARE = 0.99  # of known objects lie within the cap on the distance


def _cells_in(features: Tensor, boxes: Tensor, scale: float, margin: float = 0) -> Tensor:
    """Returns the share of each cell in each box, scaled about its centre, as (N, h·w)."""
    centre, half = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    half = (scale * half + margin).clamp(min=0.25)

    def covered(axis: int) -> Tensor:
        edges = torch.arange(features.shape[1 - axis], device=boxes.device)
        low, high = (centre - half)[:, axis, None], (centre + half)[:, axis, None]
        return (high.minimum(edges + 1) - low.maximum(edges)).clamp(min=0)

    return (covered(1)[:, :, None] * covered(0)[:, None]).flatten(1)


def _pooled(features: Tensor, cells: Tensor) -> Tensor:
    with in_float32(features):
        return F.normalize(cells @ features.flatten(0, 1).float(), dim=1, eps=1e-2)


def box_embedding(features: Tensor, boxes: Tensor) -> Tensor:
    """Returns each box's L2-normalised embedding, as (N, D)."""
    return _pooled(features, _cells_in(features, boxes, CORE))


def context_embedding(features: Tensor, boxes: Tensor) -> Tensor:
    """Returns the embedding of a ring around each box. A part resembles that ring."""
    return _pooled(features, _cells_in(features, boxes, 1.2, 1) - _cells_in(features, boxes, 1))


class ClassDistance(nn.Module):
    """Measures the Mahalanobis distance to each class's mean, relative to the class's spread."""

    means: Tensor  # (K, D)
    whitening: Tensor  # (D, D)
    usual: Tensor  # (K,), the mean log distance; -inf for a class that had no object
    limit: Tensor  # beyond it, `predict.py --known` calls a box unknown

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("whitening", torch.zeros(width, width))
        self.register_buffer("usual", torch.full((classes,), -torch.inf))
        self.register_buffer("limit", torch.tensor(UNFITTED_LIMIT))

    @property
    def fitted(self) -> bool:
        return bool(self.usual.isfinite().any())

    def fit(self, features: Tensor, labels: Tensor) -> None:
        if not len(features):
            return
        features, members = features.double(), F.one_hot(labels, len(self.means)).double()
        counts = members.sum(0)
        means = members.T @ features / counts.clamp(min=1)[:, None]
        offsets = features - means[labels]
        values, vectors = torch.linalg.eigh(offsets.T @ offsets / len(offsets))
        floor = (SHRINKAGE + len(values) / len(features)) * values.mean() + 1e-6
        whitening = vectors * (values.clamp(min=0) + floor).rsqrt()
        logs = (offsets @ whitening).norm(dim=1).clamp(min=1).log()
        usual = (members.T @ logs + PRIOR_OBJECTS * logs.mean()) / (counts + PRIOR_OBJECTS)
        self.means.copy_(means.where(counts[:, None] > 0, self.means.cpu()))
        self.whitening.copy_(whitening)
        self.usual.copy_(usual.where(counts > 0, -torch.inf))

    def fit_limit(self, features: Tensor, labels: Tensor, images: Tensor) -> None:
        """Fits the distance that 95% of objects stay within, by cross-validation over images.

        The objects that a class was fitted on lie much closer to it than new ones do.
        """
        distances = []
        for fold in range(FOLDS):
            held_out, rest = images % FOLDS == fold, ClassDistance(*self.means.shape)
            rest.fit(features[~held_out], labels[~held_out])
            held_out &= rest.usual[labels].isfinite()
            distances.append(rest(features[held_out].float()).gather(1, labels[held_out, None]))
        if len(measured := torch.cat(distances)) >= PRIOR_OBJECTS:
            self.limit.copy_(measured.quantile(KEPT_SHARE))

    def forward(self, features: Tensor) -> Tensor:
        """Returns (N, K) log distances from -1 to 3. An object of the class has about 0."""
        with in_float32(features):
            x, means = features @ self.whitening, self.means @ self.whitening
            squared = x.square().sum(1, keepdim=True) - 2 * x @ means.T + means.square().sum(1)
        return (squared.clamp(min=1e-6).log() / 2 - self.usual).clamp(-1, MAX_DISTANCE)


class UnknownScore(nn.Module):
    """Scores `DenseDETR`'s boxes as unknown objects, by a logistic regression that each run fits.

    A box's five cues are its distance from the nearest known class, its similarity to its ring, the
    logs of both heads' predicted IoU, and its best known score.
    """

    weights: Tensor  # (5,)
    bias: Tensor
    farthest: Tensor  # a greater distance says no more: bare background is often farthest of all
    exponent: Tensor  # of the probability
    max_shown: Tensor  # in one image; 0 is no limit

    def __init__(self) -> None:
        super().__init__()
        # Until the regression is fitted, the predicted IoU alone ranks the boxes.
        self.register_buffer("weights", torch.tensor([0.0, 0, 1, 1, 0]))
        self.register_buffer("bias", torch.tensor(0.0))
        self.register_buffer("farthest", torch.tensor(0.0))
        # With the root, unknown objects get about half of an image's 100 detections.
        self.register_buffer("exponent", torch.tensor(0.5))
        self.register_buffer("max_shown", torch.tensor(0))

    def capped(self, cues: Tensor) -> Tensor:
        return torch.cat([cues[..., :1].minimum(self.farthest), cues[..., 1:]], -1)

    def fit(self, cues: Tensor, is_unknown: Tensor, known_distances: Tensor) -> None:
        """Fits to (N, 5) cues. `known_distances` are those of known objects from their classes."""
        from sklearn.linear_model import LogisticRegression  # slow to import

        self.farthest.copy_(known_distances.quantile(KNOWN_SHARE))
        regression = LogisticRegression(solver="newton-cholesky")
        regression.fit(self.capped(cues).double().numpy(), is_unknown.numpy())
        self.weights.copy_(torch.from_numpy(regression.coef_[0]))
        self.bias.fill_(regression.intercept_[0])

    def forward(self, cues: Tensor) -> Tensor:
        odds = (self.capped(cues) * self.weights).sum(-1) + self.bias
        # ONNX Runtime's sigmoid is too coarse near 0.
        return (1 + (-odds).exp()).pow(-self.exponent)
