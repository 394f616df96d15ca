"""Cues that tell an unknown object from background, from parts and from known objects (ours).

B images, N boxes, M known boxes, D features. Boxes are corners, in cells. Embeddings and patches
are whitened and L2-normalised.
"""

import torch
from torch import Tensor

from models.assignment import point_grid
from util.box_ops import ioa, iou

# At about twice the usual distance a box is of no known class. Farther says nothing more: bare
# background is often farthest of all.
FARTHEST = 0.6
SAME_MATERIAL, SAME_KIND = 0.2, 0.6  # the cosines from which a patch, or a box, resembles a box
LEAST_SPREAD = 0.003
PART_PENALTY, SAME_BOX_IOU = 0.4, 0.5


def _exceeds(cosines: Tensor, threshold: float) -> Tensor:
    """Returns about 1 above the threshold and 0 below it, with a slope between."""
    return (0.5 + 10 * (cosines - threshold)).clamp(0, 1)


def spread(boxes: Tensor, embeddings: Tensor, patches: Tensor) -> Tensor:
    """Returns the share of the (B, h, w, D) patches that resemble each box and lie outside it.

    It is large for ground, water or a pattern.
    """
    x, y = point_grid(patches.shape[1], patches.shape[2], boxes.device).unbind(-1)
    left, top, right, bottom = boxes[..., None].unbind(-2)
    is_outside = (x < left - 1) | (x > right + 1) | (y < top - 1) | (y > bottom + 1)
    resembles = _exceeds(embeddings @ patches.flatten(1, 2).mT, SAME_MATERIAL)
    return (resembles * is_outside).mean(-1) + LEAST_SPREAD


def recurrence(boxes: Tensor, embeddings: Tensor, objectness: Tensor) -> Tensor:
    """Returns the summed objectness of the boxes that resemble each box and lie apart from it."""
    is_apart = ioa(boxes[:, :, None], boxes[:, None]) < 0.1
    resembles = _exceeds(embeddings @ embeddings.mT, SAME_KIND)
    return (resembles * is_apart * objectness[:, None]).sum(-1)


def _is_part(boxes: Tensor, wholes: Tensor, similarity: Tensor) -> Tensor:
    """Returns from 0 to 1 how far each box lies in each whole and resembles it, as (B, N, M)."""
    return ioa(boxes[:, :, None], wholes[:, None]).square() * similarity.clamp(min=0).sqrt()


def known_overlap(boxes: Tensor, known: Tensor, similarity: Tensor, known_scores: Tensor) -> Tensor:
    """Returns a factor up to 1 for each box, from its (B, N, M) similarity to the known boxes.

    A box loses if it holds a known object, or if it lies in one and resembles it, as a part does.
    An object that lies on another and differs from it does not lose.
    """
    is_part = _is_part(boxes, known, similarity)
    holds_known = ioa(known[:, None], boxes[:, :, None]).square()
    return torch.exp(-((is_part + holds_known) * known_scores[:, None]).amax(-1) / 2)


def lower_parts(boxes: Tensor, embeddings: Tensor, scores: Tensor) -> Tensor:
    """Returns the scores, lowered for each box that lies in a better one and resembles it."""
    is_part = _is_part(boxes, boxes, embeddings @ embeddings.mT)
    is_better = scores[:, None] > scores[:, :, None]
    is_other = iou(boxes[:, :, None], boxes[:, None]) < SAME_BOX_IOU
    return scores * (1 - PART_PENALTY * (is_part * is_better * is_other).amax(-1))
