"""The only inference loop. Batches are formed before they are shared out, so that no result
depends on the number of processes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from datasets.loader import load_for_inference
from datasets.transforms import ImageConfig
from engine.runtime import Hardware
from util.batch import Batch
from util.distributed import join_shards, my_shard
from util.process import progress
from util.structures import ClassSplit, Detections, Sample

T = TypeVar("T")

Batching = Literal["alone", "same_size", "official"]


def _groups(samples: Sequence[Sample], batching: Batching, at_once: int) -> list[list[int]]:
    indices = list(range(len(samples)))
    if batching == "official":  # four contiguous shards, each in batches of 6
        shard, at_once = -(-len(samples) // 4), 6
        runs = [indices[start : start + shard] for start in range(0, len(samples), shard)]
    elif batching == "same_size":
        indices.sort(key=lambda index: samples[index].size)
        runs = [list(run) for _, run in groupby(indices, lambda index: samples[index].size)]
    else:
        runs = [[index] for index in indices]
    return [run[start : start + at_once] for run in runs for start in range(0, len(run), at_once)]


def infer(
    function: Callable[[Batch, Sequence[Sample]], Sequence[T]],
    samples: Sequence[Sample],
    images: ImageConfig,
    hardware: Hardware,
    title: str,
    batching: Batching = "same_size",
) -> list[T]:
    """Every process gets each sample's result. `function` gives one for each image of a batch."""
    groups = _groups(samples, batching, hardware.images_at_once(images.short_side))
    mine = [[samples[index] for index in group] for group in my_shard(groups)]
    loader = hardware.load(partial(load_for_inference, images), mine)
    results = []
    with torch.no_grad(), hardware.autocast(), hardware.uncompiled():
        for group, batch in zip(mine, progress(loader, title, total=len(mine)), strict=True):
            results.append(function(batch.to(hardware.device), group))
    placed = {
        index: result
        for group, own in zip(groups, join_shards(results), strict=True)
        for index, result in zip(group, own, strict=True)
    }
    return [placed[index] for index in range(len(samples))]


def to_detections(
    selected: tuple[Tensor, Tensor, Tensor], samples: Sequence[Sample], classes: ClassSplit
) -> list[Detections]:
    """From what `model.select` gives, to the pixels of the original images."""
    boxes, scores, labels = (tensor.cpu().numpy() for tensor in selected)
    return [
        Detections(
            boxes[index] * np.array(sample.size * 2, np.float32),
            scores[index],
            labels[index],
            classes,
        )
        for index, sample in enumerate(samples)
    ]
