"""DN-DETR's noised copies of the targets, which join the queries in training.

With T target slots in the batch, slot g·T + j is group g's copy of target j.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import LossConfig
from util.batch import Targets

MOST_COPIED = 100  # of an image's targets: attention grows with the square of the copies


class NoisedQueries(NamedTuple):
    content: Tensor  # (B, groups·T, C)
    boxes: Tensor  # (B, groups·T, 4)
    attn_mask: Tensor  # true where a query (row) may attend to another (column)


def denoising_targets(targets: Targets) -> Targets:
    """Returns the targets that get noised copies."""
    return Targets(*(values[:, :MOST_COPIED] for values in targets))


def noised_queries(
    targets: Targets, label_enc: nn.Embedding, queries: int, config: LossConfig
) -> NoisedQueries:
    """Returns the noised copies of the targets. No other query may attend to a group's copies."""
    groups, slots = config.denoising_groups, targets.labels.shape[1]
    labels, used = targets.labels.repeat(1, groups), targets.valid.repeat(1, groups)[..., None]
    flipped = torch.rand(labels.shape, device=labels.device) < config.label_noise
    labels = torch.where(flipped, torch.randint_like(labels, label_enc.num_embeddings), labels)
    content = F.pad(label_enc(labels), (0, 1), value=1) * used  # the last channel says "noised"

    boxes = targets.boxes.repeat(1, groups, 1)
    max_shift = config.box_noise * torch.cat([boxes[..., 2:] / 2, boxes[..., 2:]], -1)
    boxes = (boxes + max_shift * (2 * torch.rand_like(boxes) - 1)).clamp(1e-5, 1 - 1e-5)

    group = torch.arange(groups * slots + queries, device=labels.device) // max(slots, 1)
    is_matching = torch.arange(len(group), device=labels.device) >= groups * slots
    attn_mask = is_matching | (group[:, None] == group)
    return NoisedQueries(content, torch.where(used, boxes, 0.5), attn_mask)


def denoising_assignment(targets: Targets, groups: int) -> Tensor:
    """Assigns each copy to the target that it was made from, as (1, B, groups·T)."""
    slots = torch.arange(targets.valid.shape[1], device=targets.valid.device)
    return torch.where(targets.valid, slots, -1).repeat(1, 1, groups)
