"""The only training loop: its steps, their schedule, the curves, and resuming.

Step n's images, augmentation and random numbers depend on the seed and n alone, so a run that
resumes needs no saved random state, and repeats the unbroken one.
"""

import math
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from datasets.loader import BatchSpec, GroupedBatchSampler, TaggedImages, load_step, mix_sources
from datasets.transforms import ImageConfig
from engine.checkpoint import OptimizerState
from engine.config.common import Schedule
from engine.migration import migrate_weights
from engine.run import Run
from engine.runtime import Runtime
from engine.storage import load, save
from engine.time_left import TimeLeft, feature_seconds
from engine.trainer import WATCHED, BeforeStep, Trainer
from util.batch import Step
from util.distributed import all_gather, barrier, broadcast, get_rank, world_size
from util.errors import UserError
from util.process import is_main_process, progress
from util.structures import Sample
from util.tensorboard import TensorBoardLogger

GPU_MULTIPLE = 32  # of a batch's sides: cuDNN plans its convolutions anew for each shape
EVALUATE_EVERY = 600  # seconds at least
EVALUATION_SHARE = 0.05  # of the time at most
BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {rate_fmt}{postfix}]"  # not tqdm's estimate


def derived_seed(*parts: object) -> int:
    """Returns a seed that depends on `parts` alone."""
    return zlib.crc32(repr(parts).encode())


def lr_factor(schedule: Schedule, step: int, per_epoch: int, steps: int) -> float:
    """Returns the learning rate at `step` of `steps`, as a share of its peak."""
    unit = 1 if schedule.steps else per_epoch
    factor = 0.1 ** sum(step >= drop * unit for drop in schedule.lr_drops)
    if step < schedule.warmup:
        factor *= 0.001 + 0.999 * step / schedule.warmup
    if schedule.cosine:
        factor *= (1 + math.cos(math.pi * step / steps)) / 2
    return factor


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
    evaluate: Callable[[], dict[str, float]] | None = None,
    later_images: float = 0,
) -> OptimizerState:
    """Trains one stage, or what is left of it, and returns the optimiser's state.

    `images` replaces the run's sizes and augmentation. `tagged` takes half of each step's loss.
    `evaluate` gives metrics to plot now and then. `later_images` is the task's work after this
    stage, in training images, for the estimate of the time left.
    """
    runtime, path = run.runtime, run.folder / "stages" / f"{stage}.pt"
    seed, images = derived_seed(run.config.run.seed, stage), images or run.config.images
    sampler = _sampler(samples, images, schedule.batch_size, seed, runtime, stage)
    tagged_sampler = None
    if tagged:
        tagged_sampler = _sampler(
            tagged.samples, tagged.images, tagged.batch_size, seed + 1, runtime, stage
        )

    def batch_specs(step: int) -> list[BatchSpec]:
        specs = sampler.batch_specs(step)
        return mix_sources(specs, tagged_sampler.batch_specs(step)) if tagged_sampler else specs

    trainer = Trainer(model.train(), schedule, runtime, before_step)
    trainer.restore(optimizer_state or OptimizerState())
    first = _resume(trainer, path) if broadcast(path.exists()) else 0
    last = count_steps(schedule, sampler.per_epoch, run.config.run.max_steps)
    if first == last:
        return trainer.optimizer_state()

    recent: list[dict[str, Tensor]] = []  # the losses since the last point of the curves
    logged_at = saved_at = time.monotonic()
    evaluate_at = logged_at + EVALUATE_EVERY
    time_left = TimeLeft(sampler, first, last, later_images)
    multiple = GPU_MULTIPLE if runtime.on_gpu and images.multiple == 1 else 1
    read = partial(load_step, multiple=multiple)
    loader = runtime.load(read, map(batch_specs, range(first, last)))
    with (
        TensorBoardLogger(run.folder, stage, first) as logger,
        progress(loader, stage, initial=first, total=last, unit="step", bar_format=BAR) as bar,
    ):
        for step, batches in enumerate(bar, first):
            _seed_step(derived_seed(seed, step, get_rank()), runtime)
            factor, done = lr_factor(schedule, step, sampler.per_epoch, last), step + 1
            position = Step(step, step / last, factor, sampler.samples_of(step))
            try:
                recent.append(trainer.step(batches, position))
            except torch.OutOfMemoryError:
                raise UserError(
                    f"{runtime.device} ran out of memory on {len(batches[0].images)} images; run "
                    "again with a smaller --device-batch, which resumes with the same total batch"
                ) from None
            if done % runtime.machine.log_every and done < last:
                continue

            curves = _curves(_mean_losses(recent, done, sampler, stage))
            now = time.monotonic()
            curves["rate"] = schedule.lr * factor
            curves["images_per_second"] = len(recent) * sampler.batch_size / (now - logged_at)
            logger.scalars(curves, done)
            time_left.record(done, now, feature_seconds(model))
            status = [f"loss {curves['loss/total']:.2f}", *time_left.report()]
            bar.set_postfix_str(", ".join(status), refresh=False)
            recent, logged_at = [], now
            if broadcast(done == last or now - saved_at >= runtime.machine.save_every):
                _require_finite(model, done, stage)
                if is_main_process():
                    logger.flush()
                    _save(trainer, path, done)
                saved_at = time.monotonic()
            if evaluate and done < last and broadcast(now >= evaluate_at):
                model.eval()
                logger.scalars(evaluate(), done)
                model.train()
                time_left.forget()
                logged_at = time.monotonic()
                evaluate_at = logged_at + max(EVALUATE_EVERY, (logged_at - now) / EVALUATION_SHARE)
    barrier()
    if world_size() > 1:  # statistics that each process gathered alone now agree
        model.load_state_dict(load(path)["model"])
    return trainer.optimizer_state()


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


def count_steps(schedule: Schedule, per_epoch: int, max_steps: int | None) -> int:
    """Returns the number of steps in a stage whose epochs have `per_epoch` steps."""
    steps = schedule.steps or max(math.ceil(schedule.epochs * per_epoch), schedule.least_steps)
    return min(steps, max_steps or steps)


def _seed_step(seed: int, runtime: Runtime) -> None:
    torch.default_generator.manual_seed(seed)
    if runtime.on_gpu:
        torch.cuda.manual_seed(seed)


def _save(trainer: Trainer, path: Path, steps_done: int) -> None:
    """Writes all that `_resume` needs."""
    state = {
        "step": steps_done,
        "model": trainer.model.state_dict(),
        "moments": trainer.optimizer_state().moments,
        "before_step": trainer.before and trainer.before.state_dict(),
        "scaler": trainer.scaler.state_dict(),
    }
    save(path, state)


def _resume(trainer: Trainer, path: Path) -> int:
    """Loads what `_save` wrote, and returns the number of steps that are done."""
    saved = load(path)
    trainer.model.load_state_dict(migrate_weights(saved["model"]))
    trainer.restore(OptimizerState(trainer.schedule.optimizer, saved["moments"]))
    if trainer.before:
        trainer.before.load_state_dict(saved["before_step"])
    if saved["scaler"]:
        trainer.scaler.load_state_dict(saved["scaler"])
    return int(saved["step"])


def _mean_losses(
    recent: list[dict[str, Tensor]], steps_done: int, sampler: GroupedBatchSampler, stage: str
) -> dict[str, float]:
    """Returns each loss of all processes, averaged over `recent`. Stops a run that diverged."""
    names = list(recent[0])
    values = torch.stack([torch.stack(list(losses.values())) for losses in recent]).cpu()
    local_faults = [
        (steps_done - len(recent) + row, names[column])
        for row, column in (~values.isfinite()).nonzero()[:1].tolist()
    ]
    shares = all_gather((local_faults, values.mean(0).tolist()))
    if faults := [fault for rank_faults, _ in shares for fault in rank_faults]:
        step, name = min(faults)
        images = ", ".join(sample.id for sample in sampler.samples_of(step))
        raise UserError(
            f"the {name} loss is not finite at step {step + 1} of stage {stage}, on images "
            f"{images}; {_advice(stage)}"
        )
    return {name: sum(means[index] for _, means in shares) for index, name in enumerate(names)}


def _curves(means: dict[str, float]) -> dict[str, float]:
    """Returns a model's outputs under their TensorBoard names, with the total loss."""
    watched = {name: value for name, value in means.items() if name.startswith(WATCHED)}
    losses = {f"loss/{name}": value for name, value in means.items() if name not in watched}
    return watched | losses | {"loss/total": sum(losses.values())}


def _require_finite(model: nn.Module, step: int, stage: str) -> None:
    """Raises if a gradient has ruined the weights, which it can while the loss is finite."""
    if not nn.utils.get_total_norm(model.parameters()).isfinite():
        raise UserError(
            f"the weights are not finite after step {step} of stage {stage}; {_advice(stage)}"
        )


def _advice(stage: str) -> str:
    flag = "--proposal-lr" if stage == "proposals" else "--lr"
    return f"the last good checkpoint stays. Try a lower {flag}, in a new --output"
