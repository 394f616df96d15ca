"""`--cue features` (ours): boxes around groups of neighbouring cells with like features."""

import numpy as np
import torch
from scipy import ndimage
from scipy.special import expit

from models.novelty import box_embedding, context_embedding
from util.arrays import unit
from util.boxes import nms_mask
from util.structures import Array

COMPONENTS = 48  # of the features; fewer make the clustering faster
USUAL_CELLS = 768
LEAST_FILL = 0.45  # of its box: the background between objects fills less
LEAST_CELLS, KEPT, FOREGROUND_PRIOR = 12, 100, 0.1


def _principal(cells: Array) -> Array:
    """Centres the cells, and projects them on about their first principal axes."""
    cells = cells - cells.mean(0)
    axes = cells.T @ np.random.default_rng(0).standard_normal((len(cells), COMPONENTS), np.float32)
    return np.asarray(cells @ np.linalg.qr(cells.T @ (cells @ axes))[0])


def _foreground(features: Array) -> Array:
    """Returns an (h, w) mask, grown from the cells that are least like the border."""
    border = np.concatenate([features[0], features[-1], features[1:-1, 0], features[1:-1, -1]])
    similarity = np.sort((features @ border.T).clip(0))[..., -(len(border) // 4 + 1) :].mean(-1)
    mask = similarity < similarity.min() + 0.3 * np.ptp(similarity)
    for _ in range(2):
        if mask.any() and not mask.all():
            mask = features @ (unit(features[mask].mean(0)) - unit(features[~mask].mean(0))) > 0
    return np.asarray(mask)


def foreground_boxes(features: Array) -> Array:
    """Returns the corners of each foreground region of an (h, w, C) map, as fractions."""
    mask = _foreground(unit(features))
    patches = ndimage.label(mask)[0]
    sizes = np.bincount(patches.ravel())[1:]
    boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in ndimage.find_objects(patches)])
    return np.asarray(boxes.reshape(-1, 4)[sizes >= LEAST_CELLS] / (mask.shape[::-1] * 2))


def object_segments(features: Array) -> tuple[Array, Array]:
    """Returns the boxes of foreground regions and smaller segments as fractions, and their scores.

    A score is about the chance of a whole object, which is unlike its surroundings.
    """
    if features[..., 0].size < LEAST_CELLS:
        return np.zeros((0, 4)), np.zeros(0)
    extent = features.shape[1::-1] * 2
    wholes, (boxes, priors) = foreground_boxes(features), _ward_segments(unit(features))
    boxes = np.concatenate([wholes * extent, boxes]).round()
    priors = np.concatenate([np.full(len(wholes), FOREGROUND_PRIOR), priors])
    feature_map, corners = torch.from_numpy(features), torch.from_numpy(boxes).float()
    embeddings = box_embedding(feature_map, corners)
    similarity = (embeddings * context_embedding(feature_map, corners)).sum(1).numpy()
    borders = (boxes == (0, 0, *extent[:2])).sum(1)
    scores = expit(3.3 - 6.7 * similarity + 0.5 * np.log(priors + 1e-6) - 0.5 * borders)
    order = np.argsort(-scores, kind="stable")
    return boxes[order] / extent, scores[order]


def _ward_segments(features: Array) -> tuple[Array, Array]:
    """Returns the boxes of the nodes of Ward's tree in cells, and their scores.

    A good node is large, unlike the image as a whole, not long and thin, and away from the border.
    """
    from sklearn.cluster import ward_tree  # slow to import
    from sklearn.feature_extraction.image import grid_to_graph

    height, width, _ = features.shape
    cells = _principal(features.reshape(height * width, -1))
    count = len(cells)
    cells /= np.sqrt(np.square(cells).sum() / count) + 1e-6  # a uniform image has odd parts too
    merges = ward_tree(cells, connectivity=grid_to_graph(height, width))[0]
    sums = np.pad(np.c_[cells, np.ones(count)], ((0, count - 1), (0, 0)))
    rows, columns = np.divmod(np.arange(len(sums)), width)
    reach = np.c_[-columns, -rows, columns + 1, rows + 1]  # so that a union is a maximum
    for node, (first, second) in enumerate(merges.tolist(), count):
        sums[node] = sums[first] + sums[second]
        reach[node] = np.maximum(reach[first], reach[second])
    sums, boxes = sums[count:-1], np.abs(reach[count:-1])
    size, sides = sums[:, -1], boxes[:, 2:] - boxes[:, :2]
    borders = (boxes == (0, 0, width, height)).sum(1)
    logits = (
        3.1 * np.log(np.linalg.norm(sums[:, :-1], axis=1) / size + 1e-3)
        + 1.8 * np.log(size * USUAL_CELLS / count)
        - np.abs(np.log(sides[:, 0] / sides[:, 1]))
        - 0.2 * borders
        - 8
    )
    solid = np.flatnonzero((size >= LEAST_FILL * sides.prod(1)) & (borders < 2))
    best = solid[np.argsort(-logits[solid], kind="stable")[: 4 * KEPT]]
    best = best[nms_mask(boxes[best], 0.7)][:KEPT]
    return boxes[best], expit(logits[best])
