"""`--cue features` (ours): boxes around groups of neighbouring cells with like features."""

import numpy as np

from util.boxes import suppress
from util.structures import Array

COMPONENTS = 48  # of the features; fewer make the clustering faster
USUAL_CELLS = 768
LEAST_FILL = 0.45  # of its box: the background between objects fills less
KEPT = 50


def _principal(cells: Array) -> Array:
    """Unit vectors, less their mean, on about their first principal axes."""
    cells = cells / np.linalg.norm(cells, axis=1, keepdims=True).clip(1e-6)
    cells = cells - cells.mean(0)
    axes = cells.T @ np.random.default_rng(0).standard_normal((len(cells), COMPONENTS), np.float32)
    return np.asarray(cells @ np.linalg.qr(cells.T @ (cells @ axes))[0])


def object_segments(features: Array) -> tuple[Array, Array]:
    """From an (h, w, C) map: corners as fractions of it, and each one's chance to be an object.

    Every node of Ward's tree is a candidate. A good one is large, unlike the image as a whole, not
    long and thin, and away from the border.
    """
    from sklearn.cluster import ward_tree  # slow to import
    from sklearn.feature_extraction.image import grid_to_graph

    height, width, _ = features.shape
    cells = _principal(features.reshape(height * width, -1))
    if (count := len(cells)) < 4:
        return np.zeros((0, 4)), np.zeros(0)
    merges = ward_tree(cells, connectivity=grid_to_graph(height, width))[0]
    sums = np.pad(np.c_[cells, np.ones(count)], ((0, count - 1), (0, 0)))
    rows, columns = np.divmod(np.arange(len(sums)), width)
    reach = np.c_[-columns, -rows, columns + 1, rows + 1]  # so that a union is a maximum
    for node, (first, second) in enumerate(merges.tolist(), count):
        sums[node], reach[node] = (
            sums[first] + sums[second],
            np.maximum(reach[first], reach[second]),
        )
    sums, boxes = sums[count:-1], np.abs(reach[count:-1])
    size, sides = sums[:, -1], boxes[:, 2:] - boxes[:, :2]
    logits = (
        3.1 * np.log(np.linalg.norm(sums[:, :-1], axis=1) / size + 1e-3)
        + 1.8 * np.log(size * USUAL_CELLS / count)
        - np.abs(np.log(sides[:, 0] / sides[:, 1]))
        - 0.2 * (boxes == (0, 0, width, height)).sum(1)
        - 7
    )
    solid = np.flatnonzero(size >= LEAST_FILL * sides.prod(1))
    best = solid[np.argsort(-logits[solid], kind="stable")[: 4 * KEPT]]
    best = best[suppress(boxes[best], 0.7)][:KEPT]
    return boxes[best] / (width, height, width, height), 1 / (1 + np.exp(-logits[best]))
