"""Small NumPy and index helpers."""

import numpy as np

from util.structures import Array


def unit(vectors: Array) -> Array:
    """Returns the vectors L2-normalised along the last axis. Zeros stay zeros."""
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-6))


def spaced(count: int, most: int) -> range:
    """Returns up to `most` of `count` rows, evenly apart."""
    return range(0, count, max(1, count // most))[:most]
