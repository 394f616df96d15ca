"""Finds in a run's first minute what would otherwise stop or slow it hours later."""

import copy
import gc
import math
import os
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import nn

from datasets.loader import GroupedBatchSampler, collate
from datasets.transforms import Example
from engine.config.common import Schedule
from engine.run import Run
from engine.runtime import Runtime
from engine.trainer import Trainer
from models.deformable_detr import DeformableDETR
from models.dinov2 import PatchFeatures
from models.gan import Adversary, GanDetector
from models.ops.kernels import kernel_name
from util.batch import Batch, Step
from util.disk import format_size, require_space
from util.distributed import all_gather, world_size
from util.errors import UserError
from util.process import log
from util.structures import Array, Sample

SHARED_MEMORY = Path("/dev/shm")
SURVEYED_STEPS = 120  # whose images' sizes stand for the whole stage's
PREFETCHED_STEPS = 2  # by each loader process: DataLoader's default
KERNELS = {"cuda": "the CUDA kernel", "cpu": "the CPU kernel", "pytorch": "the slow PyTorch path"}

Size = tuple[int, int]  # width and height


def preflight(
    run: Run[Any], model: nn.Module, samples: list[Sample], schedule: Schedule, extra_boxes: int = 0
) -> None:
    """Raises if `fit` with these arguments would run out of disk, shared memory or GPU memory.

    It changes no weight and no random stream. Every process must call it, with the model on its
    device. `extra_boxes` is the number of pseudo-labels that an image may yet gain.
    """
    runtime, images = run.runtime, run.config.images
    if isinstance(model, DeformableDETR):
        names = sorted(set(all_gather(kernel_name(runtime.device.type))))
        log(f"deformable attention runs on {' and '.join(KERNELS[name] for name in names)}")
    _check_disk(run.folder, model, schedule)
    if run.config.run.max_steps and not runtime.on_gpu:  # such a run is itself a trial
        return

    device_batch = runtime.images_at_once(images.short_side)
    sampler = GroupedBatchSampler(samples, images, schedule.batch_size, device_batch, seed=0)
    steps = range(min(sampler.per_epoch, SURVEYED_STEPS))
    sizes = [augmentation.size for step in steps for _, augmentation in sampler.images(step)]
    images_per_process = math.ceil(sampler.batch_size / world_size())
    _check_shared_memory(runtime, step_bytes=3 * images_per_process * fmean(map(math.prod, sizes)))

    labels = max((sample.labels for sample in samples), key=len)
    labels = np.resize(labels, len(labels) + extra_boxes)
    count = min(device_batch, images_per_process)
    _try_step(model, _made_up_batch(count, max(sizes, key=math.prod), labels), schedule, runtime)


def _check_disk(folder: Path, model: nn.Module, schedule: Schedule) -> None:
    """Raises unless there is room for the file that a stage resumes from, and for its successor."""
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    moments = 2 if schedule.optimizer == "adamw" else 1
    files = 1 if any(folder.glob("stages/*.pt")) else 2
    require_space(folder, files * (weights + moments * trained), "its checkpoints")


def _check_shared_memory(runtime: Runtime, step_bytes: float) -> None:
    """Raises unless the batches that loader processes prepare fit into shared memory."""
    if not runtime.workers or not SHARED_MEMORY.exists():
        return
    loaders = runtime.workers * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    needed, free = loaders * PREFETCHED_STEPS * step_bytes, shutil.disk_usage(SHARED_MEMORY).free
    if free < needed:
        raise UserError(
            f"the loader processes need {format_size(needed)} of {SHARED_MEMORY}, which has "
            f"{format_size(free)} free; start Docker with --shm-size 8g, or pass "
            f"--workers {int(runtime.workers * free / needed)}"
        )


def _made_up_batch(count: int, size: Size, labels: Array) -> Batch:
    """Returns `count` images of noise of this size, each with a random box for each label."""
    rng, (width, height) = np.random.default_rng(0), size
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    corners = rng.uniform(0, 0.5, (len(labels), 2))
    boxes = np.hstack([corners, corners + 0.4]) * (width, height, width, height)
    return collate([Example(pixels, boxes, labels)] * count)


def _try_step(model: nn.Module, batch: Batch, schedule: Schedule, runtime: Runtime) -> None:
    """Trains a copy of the model on the batch, and says how much of a GPU's memory that took."""
    count, height, width, _ = batch.images.shape
    described = f"the largest batch ({count} x {width} x {height} pixels)"
    try:
        with torch.random.fork_rng([runtime.device] if runtime.on_gpu else []):
            _train_copy(model, batch, schedule, runtime)
    except torch.OutOfMemoryError:
        remedy = f"--device-batch {count // 2}, which keeps the total batch"
        raise UserError(
            f"{runtime.device} ran out of memory on {described}; run again with "
            f"{remedy if count > 1 else 'a smaller --short-side'}"
        ) from None
    if runtime.on_gpu:
        peak = format_size(torch.cuda.max_memory_allocated(runtime.device))
        log(f"{type(model).__name__} takes {peak} of GPU memory on {described}")
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(runtime.device)


def _train_copy(model: nn.Module, batch: Batch, schedule: Schedule, runtime: Runtime) -> None:
    # The copy has None for its feature cache, so that it stores no features of noise.
    caches = {id(part.cache): None for part in model.modules() if isinstance(part, PatchFeatures)}
    model = copy.deepcopy(model, memo=caches).train()
    adversary = Adversary(model) if isinstance(model, GanDetector) else None
    trainer = Trainer(model, schedule, runtime, adversary)
    late_step = Step(progress=0.99, lr_factor=0)  # by then, every loss has started
    for _ in range(2 if runtime.on_gpu else 1):  # the second also holds the optimiser's moments
        trainer.step([batch], late_step)
