"""One update of a model: precision, DDP, accumulation, clipping and the optimiser."""

import warnings
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.checkpoint import OptimizerState
from engine.config.common import Schedule
from engine.muon import Muon
from engine.runtime import Runtime
from util.batch import Batch, Step
from util.distributed import all_reduce, world_size

WATCHED = "watch/"  # a model's outputs that are named so are plotted, and are not losses


class BeforeStep(Protocol):
    """Work of a method's own before each update, such as training a GAN."""

    def __call__(
        self, batches: list[Batch], step: Step
    ) -> tuple[list[Batch], dict[str, Tensor]]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


def make_optimizer(groups: list[dict[str, Any]], schedule: Schedule) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": schedule.lr, "weight_decay": schedule.weight_decay}
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, **options)
    return (Muon if schedule.optimizer == "muon" else torch.optim.AdamW)(
        groups, fused=True, **options
    )


class Trainer:
    """One update from a step's batches. The model gives named losses, and `parameter_groups`."""

    def __init__(
        self, model: Any, schedule: Schedule, runtime: Runtime, before: BeforeStep | None = None
    ) -> None:
        self.model, self.schedule, self.runtime, self.before = model, schedule, runtime, before
        backbone_lr = schedule.lr if schedule.backbone_lr is None else schedule.backbone_lr
        rates = {"main": schedule.lr, "slow": schedule.lr / 10, "backbone": backbone_lr}
        groups = [group | {"peak": rates[group["rate"]]} for group in model.parameter_groups()]
        self.optimizer = make_optimizer(groups, schedule)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self.names = [names[parameter] for group in groups for parameter in group["params"]]
        self.clipped_together: dict[object, list[Tensor]] = {}
        for group in groups:
            self.clipped_together.setdefault(group["clip"], []).extend(group["params"])
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.parallel = None
        if world_size() > 1:
            # For a 1 x 1 kernel, channels-last strides differ in name only.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            late = getattr(model, "find_unused_parameters", False)  # parts that wait for their loss
            self.parallel = DistributedDataParallel(
                model, gradient_as_bucket_view=True, find_unused_parameters=late
            )

    def optimizer_state(self) -> OptimizerState:
        return {self.names[i]: state for i, state in self.optimizer.state_dict()["state"].items()}

    def restore(self, moments: OptimizerState) -> None:
        state = {index: moments[name] for index, name in enumerate(self.names) if name in moments}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def step(self, batches: list[Batch], step: Step) -> dict[str, Tensor]:
        """Returns this process's share of each loss."""
        device = self.runtime.device
        counts = torch.stack([batch.targets.valid.sum() for batch in batches])
        targets = all_reduce(counts.sum().to(device, non_blocking=True)).clamp(min=1)
        batches = [batch.to(device)._replace(progress=step.progress) for batch in batches]
        batches, watched = self.before(batches, step) if self.before else (batches, {})
        sums = {name: value.detach() / world_size() for name, value in watched.items()}
        for batch in batches:
            waits = self.parallel is not None and batch is not batches[-1]
            with self.parallel.no_sync() if self.parallel and waits else nullcontext():
                with self.runtime.autocast():
                    inputs = batch._replace(num_boxes=targets * batch.loss_weight)
                    losses = (self.parallel or self.model)(inputs)
                values = [v.detach() if k.startswith(WATCHED) else v for k, v in losses.items()]
                terms = batch.loss_weight * torch.stack(values)
                self.scaler.scale(terms.sum() * world_size()).backward()  # DDP takes the mean
            for name, term in zip(losses, terms.detach(), strict=True):
                sums[name] = sums[name] + term if name in sums else term
        self.scaler.unscale_(self.optimizer)
        for parameters in self.clipped_together.values() if self.schedule.clip else ():
            nn.utils.clip_grad_norm_(parameters, self.schedule.clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * step.lr_factor
        with self.runtime.autocast():  # for Muon's products
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return sums
