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

POOL = 40  # steps whose images are sorted by size together


def collate(examples: Sequence[Example], multiple: int = 1) -> Batch:
    """Returns the examples as one batch, padded to the largest image and the most boxes.

    Both sides are then padded up to a multiple of `multiple`.
    """
    sizes: Array = np.array([example.pixels.shape[1::-1] for example in examples])  # width, height
    padded_size = np.ceil(sizes.max(0) / multiple).astype(int) * multiple
    max_width, max_height = padded_size
    slots = max(len(example.labels) for example in examples)
    images = np.zeros((len(examples), max_height, max_width, 3), np.uint8)
    boxes = np.zeros((len(examples), slots, 4), np.float32)
    labels, valid = np.zeros(boxes.shape[:2], np.int64), np.zeros(boxes.shape[:2], bool)
    for index, example in enumerate(examples):
        (height, width), count = example.pixels.shape[:2], len(example.labels)
        images[index, :height, :width] = example.pixels
        boxes[index, :count] = example.boxes
        labels[index, :count] = example.labels
        valid[index, :count] = True
    return Batch(
        torch.from_numpy(images),
        torch.from_numpy(sizes),
        sizes.tolist() if (sizes != padded_size).any() else None,
        Targets(*map(torch.from_numpy, (boxes, labels, valid))),
    )


class BatchSpec(NamedTuple):
    """Holds all that a loader's worker needs to load one batch.

    The worker never touches the list of all samples, which would copy that list's memory.
    """

    images: Sequence[tuple[Sample, Augmentation]]
    loss_weight: float  # its share of the step's loss
    tagged: bool = False


class TaggedImages(NamedTuple):
    """Holds a second source of training images, which have tags in place of true boxes."""

    samples: list[Sample]
    images: ImageConfig
    batch_size: int


def mix_sources(boxed: Sequence[BatchSpec], tagged: Sequence[BatchSpec]) -> list[BatchSpec]:
    """Returns the batches of a step in which each source takes half of the loss."""
    both = [*boxed, *(spec._replace(tagged=True) for spec in tagged)]
    return [spec._replace(loss_weight=spec.loss_weight / 2) for spec in both]


def load_step(specs: Sequence[BatchSpec], multiple: int = 1) -> list[Batch]:
    """Reads, augments and collates the batches of one step."""
    batches = []
    for spec in specs:
        batch = collate([for_training(*image) for image in spec.images], multiple)
        batches.append(batch._replace(loss_weight=spec.loss_weight, tagged=spec.tagged))
    return batches


def load_for_inference(config: ImageConfig, samples: Sequence[Sample]) -> Batch:
    """Reads, resizes and collates the images, without augmentation."""
    return collate([for_inference(read_image(s.path, s.size), s, config) for s in samples])


@lru_cache(maxsize=4)
def _epoch_order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _by_shape(augmentation: Augmentation) -> tuple[float, ...]:
    """Returns a sort key under which neighbours differ little in width and height.

    Portraits come before landscapes, in bands of the short side. The long side rises in one band
    and falls in the next.
    """
    width, height = augmentation.size
    short, long = sorted((width, height))
    band = short // 32
    orientation = 1 if width >= height else -1
    return orientation * band, long if band % 2 else -long, short


class GroupedBatchSampler:
    """Chooses each step's images and their augmentation. An epoch drops its last, partial step.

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
        self.views = config.views_for(len(samples))
        self._pool = lru_cache(maxsize=4)(self._form_pool)  # loading runs ahead of training

    def _form_pool(self, epoch: int, first: int) -> list[list[tuple[Sample, Augmentation]]]:
        """Returns the images of `POOL` steps of an epoch, from its step `first` on."""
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
        """Returns the step's images on all processes, each with its augmentation."""
        epoch, position = divmod(step, self.per_epoch)
        return self._pool(epoch, position - position % POOL)[position % POOL]

    def samples_of(self, step: int) -> list[Sample]:
        """Returns the step's samples on all processes."""
        return [sample for sample, _ in self.images(step)]

    def batch_specs(self, step: int) -> list[BatchSpec]:
        """Returns this process's batches of the step."""
        rows = np.array_split(np.arange(self.batch_size), world_size())[get_rank()]
        local, size = self.images(step)[rows[0] : rows[-1] + 1], self.device_batch
        batches = (local[start : start + size] for start in range(0, len(local), size))
        return [BatchSpec(batch, len(batch) / self.batch_size) for batch in batches]
