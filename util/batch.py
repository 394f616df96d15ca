"""The tensor types that a model receives. NamedTuples, which the loader pins as they are."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from util.structures import Sample


class Targets(NamedTuple):
    boxes: Tensor  # (B, T, 4), x1 y1 x2 y2 in pixels of the resized image
    labels: Tensor  # (B, T); a pseudo-box is labelled unknown
    valid: Tensor  # (B, T); false on the slots that only fill the batch up

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


class Batch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8, padded at the bottom and right
    sizes: Tensor  # (B, 2), width and height before padding
    unpadded_sizes: list[list[int]] | None  # the same on the host; None if no image is padded
    targets: Targets
    # This batch's share of the targets of the whole step, over all processes and accumulated
    # batches. Dividing losses by it makes the update independent of how a step is split.
    num_boxes: Tensor | None = None
    loss_weight: float = 1.0  # its share of the step's loss
    tagged: bool = False  # its images have tags in place of true boxes
    progress: float = 0.0  # the share of the stage's steps that are done
    fakes: Tensor | None = None  # generated images, in GAN synthesis

    @property
    def padded(self) -> bool:
        return self.unpadded_sizes is not None

    def to(self, device: torch.device) -> "Batch":
        return self._replace(
            images=self.images.to(device, non_blocking=True),
            sizes=self.sizes.to(device, non_blocking=True),
            targets=self.targets.to(device),
        )


class Step(NamedTuple):
    """Tells a method how far its stage has come."""

    number: int = 0
    progress: float = 0.0  # the share of its steps that are done
    lr_factor: float = 1.0
    samples: Sequence[Sample] = ()  # of this step, over all processes
