"""Sampling, sharding and collation. Order and augmentation depend on seed and step alone."""

from collections.abc import Sequence
from functools import lru_cache
from operator import truediv

import numpy as np
import torch
from torch.utils.data import Dataset

from datasets.transforms import Example, ImageConfig, for_inference, for_training
from util.batch import Batch, Targets
from util.distributed import my_rank, world_size
from util.images import read_image
from util.structures import Array, Sample

MOST_VIEWS = 1500  # of all images together, beyond two of each


def collate(examples: Sequence[Example]) -> Batch:
    sizes = np.array([example.pixels.shape[1::-1] for example in examples])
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
        bool((sizes != sizes[0]).any()),
        Targets(*map(torch.from_numpy, (boxes, labels, valid))),
    )


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, epoch]).permutation(count)


class TrainingSteps(Dataset[list[Batch]]):
    """Item n holds this process's batches of step n. An epoch drops its last, partial step."""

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
        self.views = config.views and min(config.views, max(2, MOST_VIEWS // len(samples)))
        self.rank, self.world_size = my_rank(), world_size()  # loader workers cannot ask

    def indices(self, step: int) -> list[int]:
        """A step's images are shared out by shape, so that a batch needs little padding."""
        epoch, position = divmod(step, self.per_epoch)
        order = _epoch_order(self.seed, epoch, len(self.samples))[position * self.batch_size :]
        chosen = sorted(order[: self.batch_size], key=lambda i: truediv(*self.samples[i].size))
        return list(np.array_split(chosen, self.world_size)[self.rank].tolist())

    def __getitem__(self, step: int) -> list[Batch]:
        examples = []
        for index in self.indices(step):
            rng = np.random.default_rng([self.seed, step, index])
            view = self.views and int(rng.integers(self.views))
            examples.append(for_training(self.samples[index], self.config, rng, view))
        starts = range(0, len(examples), self.device_batch)
        return [collate(examples[start : start + self.device_batch]) for start in starts]


class InferenceBatches(Dataset[Batch]):
    def __init__(self, groups: Sequence[Sequence[Sample]], config: ImageConfig) -> None:
        self.groups, self.config = groups, config

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Batch:
        return collate(
            [
                for_inference(read_image(sample.path, sample.size), sample, self.config)
                for sample in self.groups[index]
            ]
        )
