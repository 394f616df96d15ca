"""The tensor types that a model receives. NamedTuples, which the loader pins as they are."""

from typing import NamedTuple

import torch
from torch import Tensor


class Targets(NamedTuple):
    boxes: Tensor  # (B, T, 4), x1 y1 x2 y2 in pixels of the resized image
    labels: Tensor  # (B, T); a pseudo-box is labelled unknown
    valid: Tensor  # (B, T); false on the slots that only fill the batch up

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(tensor.to(device, non_blocking=True) for tensor in self))


class Batch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8, padded at the bottom and right
    sizes: Tensor  # (B, 2), width and height before padding
    padded: bool  # known on the host, so that models skip their masks without waiting
    targets: Targets
    # This batch's share of the targets of the whole step, over all processes and accumulated
    # batches. Dividing losses by it makes the update independent of how a step is split.
    target_share: Tensor | None = None
    progress: float = 0.0  # the share of the stage's steps that are done
    fakes: Tensor | None = None  # generated images, in GAN synthesis

    @property
    def own_sizes(self) -> Tensor | None:
        """None if every image fills the batch."""
        return self.sizes if self.padded else None

    def to(self, device: torch.device) -> "Batch":
        return self._replace(
            images=self.images.to(device, non_blocking=True),
            sizes=self.sizes.to(device, non_blocking=True),
            targets=self.targets.to(device),
        )
