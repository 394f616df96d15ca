"""The only training loop: its steps, their schedule, curves and resuming.

Step n's images, augmentation and random numbers depend on the seed and n alone, so a run that
resumes needs no saved random state, and repeats the unbroken one.
"""

import math
import time
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from datasets.loader import BatchSpec, GroupedBatchSampler, TaggedImages, load_step, mix_sources
from datasets.transforms import ImageConfig
from engine.checkpoint import OptimizerState
from engine.config.common import Schedule
from engine.run import Run
from engine.runtime import Runtime
from engine.storage import load, save
from engine.trainer import WATCHED, BeforeStep, Trainer
from util.batch import Step
from util.distributed import all_gather, barrier, broadcast, get_rank, world_size
from util.errors import UserError
from util.process import is_main_process, progress
from util.structures import Sample
from util.tensorboard import TensorBoardLogger


def derived_seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def lr_factor(schedule: Schedule, step: int, per_epoch: int, steps: int) -> float:
    unit = 1 if schedule.steps else per_epoch
    factor = 0.1 ** sum(step >= drop * unit for drop in schedule.lr_drops)
    if step < schedule.warmup:
        factor *= 0.001 + 0.999 * step / schedule.warmup
    return factor * ((1 + math.cos(math.pi * step / steps)) / 2 if schedule.cosine else 1)


def _sampler(
    samples: list[Sample],
    images: ImageConfig,
    batch_size: int,
    seed: int,
    runtime: Runtime,
    stage: str,
) -> GroupedBatchSampler:
    device_batch = runtime.images_at_once(images.short_side)
    sampler = GroupedBatchSampler(samples, images, batch_size, device_batch, seed)
    if sampler.batch_size < world_size():
        raise UserError(
            f"stage {stage} has {sampler.batch_size} images in a step, for {world_size()} "
            "processes; start fewer processes"
        )
    return sampler


def _advice(stage: str) -> str:
    flag = "--proposal-lr" if stage == "proposals" else "--lr"
    return f"the last good checkpoint stays. Try a lower {flag}, in a new --output"


def _mean_losses(
    recent: list[dict[str, Tensor]], done: int, steps: GroupedBatchSampler, stage: str
) -> dict[str, float]:
    """Over the steps since the last call and over the processes. Stops a run that diverged."""
    names = list(recent[0])
    values = torch.stack([torch.stack(list(losses.values())) for losses in recent]).cpu()
    faults = []
    for row, column in (~values.isfinite()).nonzero()[:1].tolist():
        step = done - len(recent) + row
        faults.append((step, names[column], [sample.id for sample, _ in steps.images(step)]))
    shares = all_gather((faults, values.mean(0).tolist()))
    if faults := [fault for own, _ in shares for fault in own]:
        step, name, images = min(faults)
        raise UserError(
            f"the {name} loss is not finite at step {step + 1} of stage {stage}, on images "
            f"{', '.join(images)}; {_advice(stage)}"
        )
    return {name: sum(means[index] for _, means in shares) for index, name in enumerate(names)}


def fit(
    model: nn.Module,
    samples: list[Sample],
    schedule: Schedule,
    run: Run[Any],
    stage: str,
    *,
    images: ImageConfig | None = None,
    optimizer_state: OptimizerState | None = None,
    before_step: BeforeStep | None = None,
    tagged: TaggedImages | None = None,
) -> OptimizerState:
    """Trains one stage, or what is left of it, and returns the optimiser's state.

    `images` replaces the run's sizes and augmentation. `tagged` takes half of each step's loss.
    """
    runtime, folder, path = run.runtime, run.folder, run.folder / "stages" / f"{stage}.pt"
    seed, images = derived_seed(run.config.run.seed, stage), images or run.config.images
    steps = _sampler(samples, images, schedule.batch_size, seed, runtime, stage)
    tagged_steps = tagged and _sampler(*tagged, seed + 1, runtime, stage)

    def batch_specs(step: int) -> list[BatchSpec]:
        specs = steps.batch_specs(step)
        return mix_sources(specs, tagged_steps.batch_specs(step)) if tagged_steps else specs

    last = schedule.steps or max(math.ceil(schedule.epochs * steps.per_epoch), schedule.least_steps)
    last = min(last, run.config.run.max_steps or last)
    first, scaler_state = 0, None
    if broadcast(path.exists()):
        saved = load(path)
        model.load_state_dict(saved["model"])
        first, optimizer_state, scaler_state = saved["step"], saved["moments"], saved["scaler"]
        if before_step:
            before_step.load_state_dict(saved["before_step"])
    if first == last:
        return optimizer_state or {}
    trainer = Trainer(model.train(), schedule, runtime, before_step)
    trainer.restore(optimizer_state or {})
    if scaler_state:
        trainer.scaler.load_state_dict(scaler_state)

    recent: list[dict[str, Tensor]] = []
    logged_at = saved_at = time.monotonic()
    loader = runtime.load(load_step, map(batch_specs, range(first, last)))
    with (
        TensorBoardLogger(folder, stage, first) as curves,
        progress(loader, stage, initial=first, total=last, unit="step") as bar,
    ):
        for step, batches in enumerate(bar, first):
            torch.default_generator.manual_seed(derived_seed(seed, step, get_rank()))
            if runtime.on_gpu:
                torch.cuda.manual_seed(derived_seed(seed, step, get_rank()))
            factor, done = lr_factor(schedule, step, steps.per_epoch, last), step + 1
            now_at = Step(step, step / last, factor, [sample for sample, _ in steps.images(step)])
            try:
                recent.append(trainer.step(batches, now_at))
            except torch.OutOfMemoryError:
                raise UserError(
                    f"{runtime.device} ran out of memory on {len(batches[0].images)} images; run "
                    "again with a smaller --device-batch, which resumes with the same total batch"
                ) from None
            if done % runtime.machine.log_every and done < last:
                continue
            losses, now = _mean_losses(recent, done, steps, stage), time.monotonic()
            speed = len(recent) * steps.batch_size / (now - logged_at)
            scalars = {name: losses.pop(name) for name in list(losses) if name.startswith(WATCHED)}
            scalars |= {f"loss/{name}": value for name, value in losses.items()}
            scalars |= {"loss/total": sum(losses.values()), "rate": schedule.lr * factor}
            curves.scalars(scalars | {"images_per_second": speed}, done)
            bar.set_postfix(loss=f"{sum(losses.values()):.2f}", refresh=False)
            recent, logged_at = [], now
            if broadcast(done == last or now - saved_at >= runtime.machine.save_every):
                _require_finite(model, done, stage)
                if is_main_process():
                    curves.flush()
                    state = {"step": done, "model": model.state_dict()}
                    state |= {"moments": trainer.optimizer_state()}
                    state |= {"before_step": before_step and before_step.state_dict()}
                    save(path, state | {"scaler": trainer.scaler.state_dict()})
                saved_at = time.monotonic()
    barrier()
    if world_size() > 1:  # statistics that each process gathered alone now agree
        model.load_state_dict(load(path)["model"])
    return trainer.optimizer_state()


def _require_finite(model: nn.Module, step: int, stage: str) -> None:
    """A finite loss can still have a gradient that ruins the weights."""
    if not nn.utils.get_total_norm(model.parameters()).isfinite():
        raise UserError(
            f"the weights are not finite after step {step} of stage {stage}; {_advice(stage)}"
        )
