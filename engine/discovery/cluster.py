"""Clustering the embeddings of a folder's boxes, and whitening them for the page's rankings."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from util.arrays import unit
from util.structures import Array

DIMENSIONS = 128
SHRINKAGE = 5  # times the mean variance: only the strongest directions are damped
MIN_GROUP = 3
MAX_DISTANCE = 0.7  # the mean cosine distance at which two clusters stay apart


def whiten(embeddings: Array) -> Array:
    """Returns the whitened principal components, L2-normalised, as (N, DIMENSIONS).

    The dot product of a row with the mean of some examples then ranks boxes about as the linear
    discriminant Σ⁻¹(mean of the examples − μ) does, which needs no negative examples.
    """
    centred = embeddings - embeddings.mean(0, dtype=float)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    whitening = axes / np.sqrt(variances + SHRINKAGE * variances.mean() + 1e-12)
    return unit(centred @ whitening[:, -DIMENSIONS:])


def _cosine_distances(directions: Array) -> Array:
    """Returns the distances of all pairs of unit vectors, in SciPy's condensed form."""
    return np.asarray(1 - squareform(directions @ directions.T, checks=False).clip(max=1))


def cluster(embeddings: Array, scores: Array, mean: Array) -> list[Array]:
    """Returns each group's rows, with the best group first and its most typical rows first.

    `mean` is that of all the folder's boxes, which have much in common. Whitening would damp the
    very directions in which frequent classes differ.
    """
    if len(embeddings) < MIN_GROUP:
        return []
    embeddings = embeddings.astype(np.float32)
    directions = unit(embeddings - mean)
    # Where one kind of object makes the mean, all the others seem alike once it is subtracted.
    distances = np.maximum(_cosine_distances(directions), _cosine_distances(unit(embeddings)))
    labels = fcluster(linkage(distances, "average"), MAX_DISTANCE, "distance")
    groups = []
    for label in np.flatnonzero(np.bincount(labels) >= MIN_GROUP):
        rows = np.flatnonzero(labels == label)
        similarity = directions[rows] @ directions[rows].mean(0)
        groups.append(rows[np.argsort(-similarity * scores[rows], kind="stable")])
    # By its ten best scores, so that neither size nor one lucky box puts a group first.
    return sorted(groups, key=lambda rows: -np.sort(scores[rows])[-10:].sum())
