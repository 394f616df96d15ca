"""Sampling, sharding and collation. Order and augmentation depend on seed and step alone."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from datasets.transforms import (
    Augmentation,
    Example,
    ImageConfig,
    for_inference,
    for_training,
    sample_augmentation,
)
from util.batch import Batch, Targets
from util.distributed import get_rank, world_size
from util.images import read_image
from util.structures import Array, Sample

MOST_VIEWS = 1500  # of all images together, beyond the whole ones
POOL = 40  # steps whose images are sorted by size together


def collate(examples: Sequence[Example]) -> Batch:
    sizes: Array = np.array([example.pixels.shape[1::-1] for example in examples])
    slots = max(len(example.labels) for example in examples)
    images = np.zeros((len(examples), *sizes.max(0)[::-1], 3), np.uint8)
    boxes = np.zeros((len(examples), slots, 4), np.float32)
    labels, valid = np.zeros(boxes.shape[:2], np.int64), np.zeros(boxes.shape[:2], bool)
    for index, (pixels, own_boxes, own_labels) in enumerate(examples):
        count = len(own_labels)
        images[index, : pixels.shape[0], : pixels.shape[1]] = pixels
        boxes[index, :count], labels[index, :count], valid[index, :count] = own_boxes, own_labels, 1
    return Batch(
        torch.from_numpy(images),
        torch.from_numpy(sizes),
        sizes.tolist() if (sizes != sizes[0]).any() else None,
        Targets(*map(torch.from_numpy, (boxes, labels, valid))),
    )


class BatchSpec(NamedTuple):
    """All that loading one batch needs. A loader's workers are sent these, and so never touch, and
    thereby copy, the list of all samples."""

    images: Sequence[tuple[Sample, Augmentation]]
    loss_weight: float  # its share of the step's loss
    tagged: bool = False


class TaggedImages(NamedTuple):
    """A second source of training images, which have tags in place of true boxes."""

    samples: list[Sample]
    images: ImageConfig
    batch_size: int


def mix_sources(boxed: Sequence[BatchSpec], tagged: Sequence[BatchSpec]) -> list[BatchSpec]:
    """Returns the batches of a step in which each source takes half of the loss."""
    both = [*boxed, *(spec._replace(tagged=True) for spec in tagged)]
    return [spec._replace(loss_weight=spec.loss_weight / 2) for spec in both]


def load_step(specs: Sequence[BatchSpec]) -> list[Batch]:
    """Reads, augments and collates the batches of one step."""
    batches = []
    for spec in specs:
        batch = collate([for_training(*image) for image in spec.images])
        batches.append(batch._replace(loss_weight=spec.loss_weight, tagged=spec.tagged))
    return batches


def load_for_inference(config: ImageConfig, samples: Sequence[Sample]) -> Batch:
    return collate([for_inference(read_image(s.path, s.size), s, config) for s in samples])


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _by_shape(augmentation: Augmentation) -> tuple[float, ...]:
    """Portraits and then landscapes, in bands of the short side, along which the long side rises
    and falls in turn: neighbours then differ little in either."""
    (short, long), band = sorted(augmentation.size), min(augmentation.size) // 32
    side = 1 if augmentation.size[0] >= augmentation.size[1] else -1
    return side * band, long if band % 2 else -long, short


class GroupedBatchSampler:
    """Which images each step has, and how they are framed. An epoch drops its last, partial step.

    Every image is augmented by itself, as in DETR. Steps are then formed from images that came out
    at about one size, which spares most of the padding.
    """

    def __init__(
        self,
        samples: list[Sample],
        config: ImageConfig,
        batch_size: int,
        device_batch: int,
        seed: int,
    ) -> None:
        self.samples, self.config, self.seed = samples, config, seed
        self.batch_size, self.device_batch = min(batch_size, len(samples)), device_batch
        self.per_epoch = len(samples) // self.batch_size
        self.views = config.views and min(
            config.views, max(config.whole_views, MOST_VIEWS // len(samples))
        )
        self._pool = lru_cache(maxsize=4)(self._form_pool)  # loading runs ahead of training

    def _form_pool(self, epoch: int, first: int) -> list[list[tuple[Sample, Augmentation]]]:
        order, size = _epoch_order(self.seed, epoch, len(self.samples)), self.batch_size
        images = []
        for place in range(first * size, min(first + POOL, self.per_epoch) * size):
            index, step = int(order[place]), epoch * self.per_epoch + place // size
            sample, rng = self.samples[index], np.random.default_rng([self.seed, step, index])
            view = self.views and int(rng.integers(self.views))
            images.append((sample, sample_augmentation(sample, self.config, rng, view)))
        rows = sorted(range(len(images)), key=lambda row: _by_shape(images[row][1]))
        steps = sorted(rows[start : start + size] for start in range(0, len(rows), size))
        return [[images[row] for row in step] for step in steps]

    def images(self, step: int) -> list[tuple[Sample, Augmentation]]:
        """Of all processes."""
        epoch, position = divmod(step, self.per_epoch)
        return self._pool(epoch, position - position % POOL)[position % POOL]

    def batch_specs(self, step: int) -> list[BatchSpec]:
        """This process's batches."""
        rows = np.array_split(np.arange(self.batch_size), world_size())[get_rank()]
        mine = self.images(step)[rows[0] : rows[-1] + 1]
        parts = (mine[at : at + self.device_batch] for at in range(0, len(mine), self.device_batch))
        return [BatchSpec(part, len(part) / self.batch_size) for part in parts]
