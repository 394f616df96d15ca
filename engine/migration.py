"""Completes the weights that an earlier release stored, so that they detect what they did then."""

import torch
from torch import Tensor

from models.novelty import UNFITTED_LIMIT

# Version 0.1.0 had these in its code. They were fitted on COCO's unknown classes, so any further
# training replaces them.
FIRST_UNKNOWN_SCORE = {
    "weights": [5.5, -3.5, 0.7, 2.4, -0.9],
    "bias": -0.1,
    "farthest": 0.6,
    "exponent": 1 / 3,
    "max_shown": 5,
}


def migrate_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds what version 0.1.0 did not store: a `DenseDETR`'s unknown score, and a limit."""
    if "distance.usual" in weights:
        weights = {"distance.limit": torch.tensor(UNFITTED_LIMIT)} | weights
    added = {f"unknown_score.{k}": torch.tensor(v) for k, v in FIRST_UNKNOWN_SCORE.items()}
    is_dense_detr = "dense.small_norm.weight" in weights
    return weights | added if is_dense_detr and weights.keys().isdisjoint(added) else weights
