"""The only inference loop. Batches are formed before they are shared out, so that no result
depends on the number of processes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from datasets.loader import load_for_inference
from datasets.transforms import ImageConfig
from engine.run import Run
from evaluation.display import filter_detections
from models.ood_config import OodScore
from models.two_stage import TwoStage
from util.batch import Batch
from util.distributed import get_shard, join_shards
from util.errors import UserError
from util.process import progress
from util.structures import ClassSplit, Detections, OodDetections, Sample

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
    run: Run[Any],
    title: str,
    *,
    images: ImageConfig | None = None,
    batching: Batching = "same_size",
) -> list[T]:
    """Every process gets each sample's result. `function` gives one for each image of a batch."""
    runtime, images = run.runtime, images or run.config.images
    groups = _groups(samples, batching, runtime.images_at_once(images.short_side))
    mine = [[samples[index] for index in group] for group in get_shard(groups)]
    loader = runtime.load(partial(load_for_inference, images), mine)
    results = []
    with torch.no_grad(), runtime.autocast(), runtime.uncompiled():
        for group, batch in zip(mine, progress(loader, title, total=len(mine)), strict=True):
            results.append(function(batch.to(runtime.device), group))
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


def ood_detections(
    model: TwoStage,
    batch: Batch,
    samples: Sequence[Sample],
    classes: ClassSplit,
    names: Sequence[OodScore],
) -> list[OodDetections]:
    found = model.detect(batch)
    scores = {str(name): model.compute_score(found, name).double().cpu().numpy() for name in names}
    rois, *rest = (x.cpu().numpy() for x in (found.rois, found.scores, found.labels))
    images, sizes = rois[:, 0].astype(int), np.array([sample.size for sample in samples])
    for name, values in scores.items():
        if not np.isfinite(values).all():
            image = samples[images[~np.isfinite(values)][0]].path
            raise UserError(f"the {name} score is not finite on {image}; try --precision fp32")
    boxes = rois[:, 1:] * np.tile(sizes / batch.sizes.cpu().numpy(), 2)[images].astype(np.float32)
    confidence = found.confidence.cpu().numpy()
    everything = OodDetections(boxes, rest[0], rest[1], classes, confidence, scores)
    return [everything.select(images == index) for index in range(len(samples))]


def postprocess_ood(
    found: OodDetections, model: TwoStage, name: OodScore | None, min_score: float | None = None
) -> Detections:
    """Objects under γ become unknown. `min_score` replaces θ, and 0 keeps every detection."""
    if name:
        rejected = found.ood_scores[name] < float(model.score_cuts[model.score_names.index(name)])
        found = replace(found, labels=np.where(rejected, found.classes.unknown, found.labels))
    if min_score == 0:
        return found
    least = float(model.confidence_cut) if min_score is None else min_score
    return filter_detections(found, least, least, len(found))
