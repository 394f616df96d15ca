"""Clustering the embeddings of a folder's boxes, and whitening them for the page's rankings."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from util.arrays import unit
from util.structures import Array

DIMENSIONS = 128
SHRINKAGE = 5  # times the mean variance: only the strongest directions are damped
FEW_BOXES = 20  # so few are hardly whitened, since that would only amplify their noise
MIN_GROUP = 3
MANY_CLUSTERS = 48  # the most, up to about 1,000 crops
MIN_HEIGHT = 1.4  # of a split in Ward's tree; that of two unrelated crops
MERGING_DISTANCE = 0.12  # the cosine distance of two clusters' means
MIN_SIMILARITY = 0.3  # of a crop to its group's mean
REPEAT_PENALTY = 0.5


def whiten(embeddings: Array) -> Array:
    """Returns the whitened principal components, L2-normalised, as (N, DIMENSIONS).

    The dot product of a row with the mean of some examples then ranks boxes about as the linear
    discriminant Σ⁻¹(mean of the examples − μ) does, which needs no negative examples.
    """
    centred = embeddings - embeddings.mean(0, dtype=float)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    floor = SHRINKAGE * variances.mean() + FEW_BOXES / len(centred) * variances.sum()
    whitening = axes / np.sqrt(variances + floor + 1e-12)
    return unit(centred @ whitening[:, -DIMENSIONS:])


def _cosine_distances(directions: Array) -> Array:
    """Returns the distances of all pairs of unit vectors, in SciPy's condensed form."""
    return np.asarray(1 - squareform(directions @ directions.T, checks=False).clip(max=1))


def cluster(whitened: Array, scores: Array) -> list[Array]:
    """Returns each group's rows, with the best group first and its most typical rows first.

    A mixed group is of no use, while two groups can take one name. So Ward's method cuts the crops
    finely, which parts even classes that look alike, and only nearly equal clusters merge again.
    """
    if len(whitened) < MIN_GROUP:
        return []
    tree, most = linkage(whitened, "ward"), max(MANY_CLUSTERS, round(1.5 * len(whitened) ** 0.5))
    labels = fcluster(tree, max(MIN_HEIGHT, tree[-most:, 2].min()), "distance") - 1
    if labels.any():
        means = unit(np.stack([whitened[labels == n].mean(0) for n in range(labels.max() + 1)]))
        tree = linkage(_cosine_distances(means), "average")
        labels = fcluster(tree, MERGING_DISTANCE, "distance")[labels]
    groups = []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        similarity = whitened[rows] @ unit(whitened[rows].mean(0, keepdims=True))[0]
        order = np.argsort(-similarity * scores[rows], kind="stable")
        groups.append(rows[order[similarity[order] > MIN_SIMILARITY]])
    return _best_first([rows for rows in groups if len(rows) >= MIN_GROUP], whitened, scores)


def _best_first(groups: list[Array], whitened: Array, scores: Array) -> list[Array]:
    """Orders the groups. One that resembles an earlier one waits, so that each kind comes soon."""
    # Mostly by its ten best scores, so that neither size nor one lucky box puts a group first.
    merits = np.array([np.sort(scores[rows])[-10:].sum() * len(rows) ** 0.1 for rows in groups])
    means = unit(
        np.array([whitened[rows].mean(0) for rows in groups]).reshape(-1, whitened.shape[1])
    )
    similarities = means @ means.T
    order: list[int] = []
    for _ in groups:
        left = merits * (1 - REPEAT_PENALTY * similarities[:, order].max(1, initial=0))
        left[order] = -np.inf
        order.append(int(left.argmax()))
    return [groups[index] for index in order]
