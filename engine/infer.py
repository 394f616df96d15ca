"""The only inference loop.

Batches are formed before they are shared out, so that no result depends on the number of processes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from datasets.loader import load_for_inference
from datasets.transforms import ImageConfig
from engine.run import Run
from util.batch import Batch
from util.distributed import get_shard, join_shards
from util.process import progress
from util.structures import ClassSplit, Detections, Sample

T = TypeVar("T")

Batching = Literal["alone", "same_size", "official"]
OFFICIAL_PROCESSES, OFFICIAL_BATCH_SIZE = 4, 6  # as O1O's release evaluates, with padding


def infer(
    function: Callable[[Batch, Sequence[Sample]], Sequence[T]],
    samples: Sequence[Sample],
    run: Run[Any],
    title: str,
    *,
    images: ImageConfig | None = None,
    batching: Batching = "same_size",
) -> list[T]:
    """Returns each sample's result to every process.

    `function` gives one result for each image of a batch. `images` replaces the run's sizes.
    """
    runtime, images = run.runtime, images or run.config.images
    batches = _form_batches(samples, batching, runtime.images_at_once(images.short_side))
    local = [[samples[index] for index in indices] for indices in get_shard(batches)]
    loader = runtime.load(partial(load_for_inference, images), local)
    local_results = []
    with torch.no_grad(), runtime.autocast(), runtime.uncompiled():
        for group, batch in zip(local, progress(loader, title, total=len(local)), strict=True):
            local_results.append(function(batch.to(runtime.device), group))
    result_of: dict[int, T] = {}
    for indices, results in zip(batches, join_shards(local_results), strict=True):
        result_of.update(zip(indices, results, strict=True))
    return [result_of[index] for index in range(len(samples))]


def _form_batches(samples: Sequence[Sample], batching: Batching, size: int) -> list[list[int]]:
    """Returns the indices of the samples in each batch."""
    indices = list(range(len(samples)))
    if batching == "alone":
        return _chunks(indices, 1)
    if batching == "official":
        shards = _chunks(indices, math.ceil(len(samples) / OFFICIAL_PROCESSES))
        return [batch for shard in shards for batch in _chunks(shard, OFFICIAL_BATCH_SIZE)]
    indices.sort(key=lambda index: samples[index].size)
    by_size = groupby(indices, lambda index: samples[index].size)
    return [batch for _, alike in by_size for batch in _chunks(list(alike), size)]


def _chunks(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def to_detections(
    selected: tuple[Tensor, Tensor, Tensor], samples: Sequence[Sample], classes: ClassSplit
) -> list[Detections]:
    """Returns what `model.select` gives as detections in the pixels of the original images."""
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
