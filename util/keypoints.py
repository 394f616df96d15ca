"""Keypoints of a grey thumbnail, and the affine map that takes one thumbnail's to another's.

A point is (row, column, 1), in fractions of the image from its centre, and a map is a 3 x 3 matrix
that multiplies it from the right.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from util.arrays import unit
from util.structures import Array

SCALES = 1.1 * 1.3 ** np.arange(7)  # of the Gaussian pyramid, in pixels
MIN_RESPONSE = 0.3  # in grey levels
MAX_KEYPOINTS = 40
RINGS = np.array([0.8, 1.6, 2.4, 3.2, 4.0])  # a descriptor's radii, in units of its scale
SPOKES = np.exp(2j * np.pi * np.arange(12) / 12)
HARMONICS = 3
DESCRIPTOR_LENGTH = 127  # the norm at which descriptors are stored as int8
TRIPLES = np.array(list(combinations(range(12), 3)))  # RANSAC's samples, among the best matches
MIN_TRIPLE_AREA = 0.0036  # of the image; a thinner triangle fixes no map
INLIER_DISTANCE = 0.0235
MIN_SIMILARITY = 0.7
MIN_INLIERS = 6
MAX_AREA_RATIO = 2.8
MAX_STRETCH = 2.0  # along one axis, relative to the other


class Keypoints(NamedTuple):
    points: Array  # (K, 3)
    descriptors: Array  # (K, D) int8, the same under rotation, mirroring and contrast


@cache
def _gaussian(side: int, sigma: float) -> Array:
    return np.asarray(ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0))


def blur(image: Array, sigma: float) -> Array:
    """Returns a square image under a Gaussian filter. At these sizes, matrices do it fastest."""
    matrix = _gaussian(len(image), sigma)
    return np.asarray(matrix @ image @ matrix.T)


def find_keypoints(thumbnail: Array) -> Keypoints:
    """Returns the strongest extrema of a square image's difference of Gaussians."""
    side = len(thumbnail)
    pyramid = np.stack([blur(thumbnail, sigma) for sigma in SCALES])
    response = np.abs(np.diff(pyramid, axis=0))
    level, row, column = np.nonzero((response == _local_max(response)) & (response > MIN_RESPONSE))
    margin = np.minimum(np.minimum(row, column), side - 1 - np.maximum(row, column))
    inside = np.flatnonzero(margin >= 3 * SCALES[level])
    best = inside[np.argsort(-response[level, row, column][inside])[:MAX_KEYPOINTS]]
    level, row, column = level[best], row[best], column[best]

    around = np.array([[-1], [0], [1]])
    y = row + _vertex(*response[level, row + around, column])
    x = column + _vertex(*response[level, row, column + around])
    points = np.c_[(y + 0.5) / side - 0.5, (x + 0.5) / side - 0.5, np.ones(len(y))]
    return Keypoints(points, _describe(pyramid, level, y, x))


def _local_max(values: Array) -> Array:
    """Returns the maximum over each element's neighbours, faster than `maximum_filter` does."""
    for axis in range(values.ndim):
        source = values.swapaxes(0, axis)
        widened = source.copy(order="K")
        np.maximum(widened[1:], source[:-1], out=widened[1:])
        np.maximum(widened[:-1], source[1:], out=widened[:-1])
        values = widened.swapaxes(0, axis)
    return values


def _vertex(before: Array, peak: Array, after: Array) -> Array:
    """Returns the offset from `peak` of the top of the parabola through three values."""
    curvature = np.minimum(before - 2 * peak + after, -1e-6)
    return np.asarray((before - after) / (2 * curvature))


def _describe(pyramid: Array, level: Array, y: Array, x: Array) -> Array:
    """Returns descriptors made of the circular harmonics of rings around each point."""
    level, y, x = (values[:, None, None] for values in (level, y, x))
    offsets = SCALES[level] * RINGS[:, None] * SPOKES  # (K, rings, spokes)
    where = np.broadcast_arrays(level, y + offsets.imag, x + offsets.real)
    rings = ndimage.map_coordinates(pyramid, where, order=1, mode="nearest")
    harmonics = fft.rfft(rings - rings.mean((1, 2), keepdims=True))
    means, waves = harmonics[..., 0].real, harmonics[..., 1 : HARMONICS + 1]
    # Rotation shifts all rings' phases alike and mirroring negates them; neither changes these.
    first, second = np.triu_indices(len(RINGS))
    products = (waves[:, first] * waves[:, second].conj()).real.reshape(-1, len(first) * HARMONICS)
    descriptors = unit(np.hstack([means, np.sign(products) * np.sqrt(np.abs(products))]))
    return np.asarray(np.rint(DESCRIPTOR_LENGTH * descriptors), np.int8)


def estimate_affine(first: Keypoints, second: Keypoints) -> Array | None:
    """Returns the map from `first`'s points to `second`'s that RANSAC finds, if it finds one."""
    if min(len(first.points), len(second.points)) < MIN_INLIERS:
        return None
    similarity = first.descriptors.astype(np.float32) @ second.descriptors.T / DESCRIPTOR_LENGTH**2
    rows = np.argsort(-similarity.max(1))
    source, target = first.points[rows], second.points[similarity.argmax(1)[rows]]

    triples = TRIPLES[TRIPLES[:, 2] < len(rows)]
    triples = triples[np.abs(np.linalg.det(source[triples])) / 2 > MIN_TRIPLE_AREA]
    maps = np.linalg.solve(source[triples], target[triples])
    maps = maps[_is_plausible(maps)]
    inliers = np.linalg.norm(source @ maps - target, axis=-1) < INLIER_DISTANCE
    if inliers.sum(1).max(initial=0) <= 3:  # any triple fits its own map
        return None
    best = inliers[inliers.sum(1).argmax()]
    affine = np.linalg.lstsq(source[best], target[best])[0]

    # The rough map shows more matches than the descriptors alone did.
    distances = np.linalg.norm((first.points @ affine)[:, None] - second.points, axis=-1)
    rows, columns = np.nonzero((distances < INLIER_DISTANCE) & (similarity > MIN_SIMILARITY))
    if len(rows) < MIN_INLIERS:
        return None
    return np.linalg.lstsq(first.points[rows], second.points[columns])[0]


def _is_plausible(maps: Array) -> Array:
    """Returns which of (N, 3, 3) maps scale and stretch no more than an augmentation does."""
    area = np.abs(np.linalg.det(maps))
    squared_scales = (maps[:, :2, :2] ** 2).sum((1, 2))
    is_even = squared_scales < (MAX_STRETCH + 1 / MAX_STRETCH) * area
    return np.asarray(is_even & (area > 1 / MAX_AREA_RATIO) & (area < MAX_AREA_RATIO))
