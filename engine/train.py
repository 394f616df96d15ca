"""The only training loop: precision, DDP, accumulation, clipping, schedule, curves and resuming.

Step n's images, augmentation and random numbers depend on the seed and n alone, so a run that
resumes needs no saved random state, and repeats the unbroken one.
"""

import math
import time
import warnings
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from datasets.loader import TrainingSteps
from datasets.transforms import ImageConfig
from engine.config import RunConfig, Schedule
from engine.curves import Curves
from engine.devices import Hardware
from engine.muon import Muon
from engine.storage import load, save
from util.batch import Batch
from util.distributed import agreed, barrier, gather, my_rank, total, world_size
from util.errors import UserError
from util.process import is_first, progress
from util.structures import Sample

Moments = dict[str, dict[str, Tensor]]  # the optimiser's state, by parameter name
WATCHED = "watch/"  # a model's outputs that are named so are plotted, and are not losses


class BeforeStep(Protocol):
    """Work of a method's own before each update, such as training a GAN."""

    def __call__(self, batches: list[Batch]) -> tuple[list[Batch], dict[str, Tensor]]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


def derived_seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def rate_factor(schedule: Schedule, step: int, per_epoch: int, steps: int) -> float:
    unit = 1 if schedule.steps else per_epoch
    factor = 0.1 ** sum(step >= drop * unit for drop in schedule.lr_drops)
    if step < schedule.warmup:
        factor *= 0.001 + 0.999 * step / schedule.warmup
    return factor * ((1 + math.cos(math.pi * step / steps)) / 2 if schedule.cosine else 1)


class Optimisation:
    """One update from a step's batches. The model gives named losses, and `parameter_groups`."""

    def __init__(
        self, model: Any, schedule: Schedule, hardware: Hardware, before: BeforeStep | None = None
    ) -> None:
        self.model, self.schedule, self.hardware, self.before = model, schedule, hardware, before
        backbone_lr = schedule.lr if schedule.backbone_lr is None else schedule.backbone_lr
        rates = {"main": schedule.lr, "slow": schedule.lr / 10, "backbone": backbone_lr}
        groups = [group | {"peak": rates[group["rate"]]} for group in model.parameter_groups()]
        options: Any = {"lr": schedule.lr, "weight_decay": schedule.weight_decay, "fused": True}
        self.optimizer = (
            torch.optim.SGD(groups, momentum=0.9, **options | {"fused": False})
            if schedule.optimizer == "sgd"
            else (Muon if schedule.optimizer == "muon" else torch.optim.AdamW)(groups, **options)
        )
        names = {parameter: name for name, parameter in model.named_parameters()}
        self.names = [names[parameter] for group in groups for parameter in group["params"]]
        self.clipped_together: dict[object, list[Tensor]] = {}
        for group in groups:
            self.clipped_together.setdefault(group["clip"], []).extend(group["params"])
        self.scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.parallel = None
        if world_size() > 1:
            # For a 1 x 1 kernel, channels-last strides differ in name only.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            late = getattr(model, "has_late_starters", False)  # parts that wait for their loss
            self.parallel = DistributedDataParallel(
                model, gradient_as_bucket_view=True, find_unused_parameters=late
            )

    def moments(self) -> Moments:
        return {self.names[i]: state for i, state in self.optimizer.state_dict()["state"].items()}

    def restore(self, moments: Moments) -> None:
        state = {index: moments[name] for index, name in enumerate(self.names) if name in moments}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def step(
        self, batches: list[Batch], step_images: int, factor: float, progress: float = 0
    ) -> dict[str, Tensor]:
        """Returns this process's share of each loss."""
        device = self.hardware.device
        counts = torch.stack([batch.targets.valid.sum() for batch in batches])
        targets = total(counts.sum().to(device, non_blocking=True)).clamp(min=1)
        batches = [batch.to(device)._replace(progress=progress) for batch in batches]
        batches, watched = self.before(batches) if self.before else (batches, {})
        sums = {name: value.detach() / world_size() for name, value in watched.items()}
        for batch in batches:
            share = len(batch.images) / step_images
            waits = self.parallel is not None and batch is not batches[-1]
            with self.parallel.no_sync() if self.parallel and waits else nullcontext():
                with self.hardware.autocast():
                    inputs = batch._replace(target_share=targets * share)
                    losses = (self.parallel or self.model)(inputs)
                values = [v.detach() if k.startswith(WATCHED) else v for k, v in losses.items()]
                terms = share * torch.stack(values)
                self.scaler.scale(terms.sum() * world_size()).backward()  # DDP takes the mean
            for name, term in zip(losses, terms.detach(), strict=True):
                sums[name] = sums[name] + term if name in sums else term
        self.scaler.unscale_(self.optimizer)
        for parameters in self.clipped_together.values() if self.schedule.clip else ():
            nn.utils.clip_grad_norm_(parameters, self.schedule.clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        with self.hardware.autocast():  # for Muon's products
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return sums


def _advice(stage: str) -> str:
    flag = "--proposal-lr" if stage == "proposals" else "--lr"
    return f"the last good checkpoint stays. Try a lower {flag}, in a new --output"


def _mean_losses(
    recent: list[dict[str, Tensor]], done: int, steps: TrainingSteps, stage: str
) -> dict[str, float]:
    """Over the steps since the last call and over the processes. Stops a run that diverged."""
    names = list(recent[0])
    values = torch.stack([torch.stack(list(losses.values())) for losses in recent]).cpu()
    faults = []
    for row, column in (~values.isfinite()).nonzero()[:1].tolist():
        step = done - len(recent) + row
        faults.append((step, names[column], [steps.samples[i].id for i in steps.indices(step)]))
    shares = gather((faults, values.mean(0).tolist()))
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
    images: ImageConfig,
    schedule: Schedule,
    run: RunConfig,
    hardware: Hardware,
    folder: Path,
    stage: str,
    moments: Moments | None = None,
    before_step: BeforeStep | None = None,
) -> Moments:
    """Train one stage, or what is left of it. `folder` gets `stages/` and `tensorboard/`."""
    seed, path = derived_seed(run.seed, stage), folder / "stages" / f"{stage}.pt"
    at_once = hardware.images_at_once(images.short_side)
    steps = TrainingSteps(samples, images, schedule.batch_size, at_once, seed)
    if steps.batch_size < world_size():
        raise UserError(
            f"stage {stage} has {steps.batch_size} images in a step, for {world_size()} processes; "
            "start fewer processes"
        )
    last = schedule.steps or max(math.ceil(schedule.epochs * steps.per_epoch), schedule.least_steps)
    last = min(last, run.max_steps or last)
    first, scaler_state = 0, None
    if agreed(path.exists()):
        saved = load(path)
        model.load_state_dict(saved["model"])
        first, moments, scaler_state = saved["step"], saved["moments"], saved["scaler"]
        if before_step:
            before_step.load_state_dict(saved["before_step"])
    if first == last:
        return moments or {}
    optimisation = Optimisation(model.train(), schedule, hardware, before_step)
    optimisation.restore(moments or {})
    if scaler_state:
        optimisation.scaler.load_state_dict(scaler_state)

    recent: list[dict[str, Tensor]] = []
    logged_at = saved_at = time.monotonic()
    loader = hardware.load(steps, range(first, last))
    with (
        Curves(folder, stage, first) as curves,
        progress(loader, stage, initial=first, total=last, unit="step") as bar,
    ):
        for step, batches in enumerate(bar, first):
            torch.default_generator.manual_seed(derived_seed(seed, step, my_rank()))
            if hardware.on_gpu:
                torch.cuda.manual_seed(derived_seed(seed, step, my_rank()))
            factor, done = rate_factor(schedule, step, steps.per_epoch, last), step + 1
            try:
                recent.append(optimisation.step(batches, steps.batch_size, factor, step / last))
            except torch.OutOfMemoryError:
                raise UserError(
                    f"{hardware.device} ran out of memory on {len(batches[0].images)} images; run "
                    "again with a smaller --device-batch, which resumes with the same total batch"
                ) from None
            if done % hardware.machine.log_every and done < last:
                continue
            losses, now = _mean_losses(recent, done, steps, stage), time.monotonic()
            speed = len(recent) * steps.batch_size / (now - logged_at)
            scalars = {name: losses.pop(name) for name in list(losses) if name.startswith(WATCHED)}
            scalars |= {f"loss/{name}": value for name, value in losses.items()}
            scalars |= {"loss/total": sum(losses.values()), "rate": schedule.lr * factor}
            curves.scalars(scalars | {"images_per_second": speed}, done)
            bar.set_postfix(loss=f"{sum(losses.values()):.2f}", refresh=False)
            recent, logged_at = [], now
            if agreed(done == last or now - saved_at >= hardware.machine.save_every):
                _require_finite(model, done, stage)
                if is_first():
                    curves.flush()
                    state = {"step": done, "model": model.state_dict()}
                    state |= {"moments": optimisation.moments()}
                    state |= {"before_step": before_step and before_step.state_dict()}
                    save(path, state | {"scaler": optimisation.scaler.state_dict()})
                saved_at = time.monotonic()
    barrier()
    if world_size() > 1:  # statistics that each process gathered alone now agree
        model.load_state_dict(load(path)["model"])
    return optimisation.moments()


def _require_finite(model: nn.Module, step: int, stage: str) -> None:
    """A finite loss can still have a gradient that ruins the weights."""
    if not nn.utils.get_total_norm(model.parameters()).isfinite():
        raise UserError(
            f"the weights are not finite after step {step} of stage {stage}; {_advice(stage)}"
        )
