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

WATCHED = "watch/"  # a model's outputs with this prefix are plotted, and are not losses


class BeforeStep(Protocol):
    """Does a method's extra work before each update, such as training a GAN."""

    def __call__(
        self, batches: list[Batch], step: Step
    ) -> tuple[list[Batch], dict[str, Tensor]]: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


def make_optimizer(groups: list[dict[str, Any]], schedule: Schedule) -> torch.optim.Optimizer:
    """Returns the schedule's optimiser over the parameter groups."""
    options: dict[str, Any] = {"lr": schedule.lr, "weight_decay": schedule.weight_decay}
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, **options)
    if schedule.optimizer == "muon":
        return Muon(groups, fused=True, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


class Trainer:
    """Updates a model that returns named losses and has a method `parameter_groups`."""

    def __init__(
        self, model: Any, schedule: Schedule, runtime: Runtime, before: BeforeStep | None = None
    ) -> None:
        self.model, self.schedule, self.runtime, self.before = model, schedule, runtime, before
        backbone_lr = schedule.lr if schedule.backbone_lr is None else schedule.backbone_lr
        peak_lr = {"main": schedule.lr, "slow": schedule.lr / 10, "backbone": backbone_lr}
        name_of = {parameter: name for name, parameter in model.named_parameters()}
        groups = model.parameter_groups()
        self.clipped_together: dict[object, list[Tensor]] = {}
        for group in groups:
            group["peak_lr"] = peak_lr[group["rate"]]
            group["param_names"] = [name_of[parameter] for parameter in group["params"]]
            self.clipped_together.setdefault(group["clip"], []).extend(group["params"])
        self.names = [name for group in groups for name in group["param_names"]]
        self.optimizer = make_optimizer(groups, schedule)
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.ddp = None
        if world_size() > 1:
            # For a 1 x 1 kernel, channels-last strides differ in name only.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            self.ddp = DistributedDataParallel(
                model,
                gradient_as_bucket_view=True,
                find_unused_parameters=getattr(model, "find_unused_parameters", False),
            )

    def optimizer_state(self) -> OptimizerState:
        """Returns the optimiser's state by parameter name, which outlasts a change of the model."""
        by_index = self.optimizer.state_dict()["state"]
        moments = {self.names[index]: values for index, values in by_index.items()}
        return OptimizerState(self.schedule.optimizer, moments)

    def restore(self, state: OptimizerState) -> None:
        """Loads the state, unless another optimiser wrote it: its moments mean something else."""
        if state.optimizer != self.schedule.optimizer:
            return
        by_index = {
            index: state.moments[name]
            for index, name in enumerate(self.names)
            if name in state.moments
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": by_index})

    def step(self, batches: list[Batch], step: Step) -> dict[str, Tensor]:
        """Makes one update from a step's batches, and returns this process's share of each loss."""
        device = self.runtime.device
        local_boxes = torch.stack([batch.targets.valid.sum() for batch in batches]).sum()
        num_boxes = all_reduce(local_boxes.to(device, non_blocking=True)).clamp(min=1)
        batches = [batch.to(device)._replace(progress=step.progress) for batch in batches]
        batches, watched = self.before(batches, step) if self.before else (batches, {})
        sums = {name: value.detach() / world_size() for name, value in watched.items()}
        for batch in batches:
            is_last = batch is batches[-1]  # DDP exchanges the gradients once, after it
            with self.ddp.no_sync() if self.ddp and not is_last else nullcontext():
                losses = self._backward(batch._replace(num_boxes=num_boxes * batch.loss_weight))
            for name, loss in losses.items():
                sums[name] = sums[name] + loss if name in sums else loss
        self._update(step.lr_factor)
        return sums

    def _backward(self, batch: Batch) -> dict[str, Tensor]:
        """Adds one batch's gradients, and returns its weighted losses."""
        with self.runtime.autocast():
            losses = (self.ddp or self.model)(batch)
        values = [
            value.detach() if name.startswith(WATCHED) else value for name, value in losses.items()
        ]
        terms = batch.loss_weight * torch.stack(values)
        self.scaler.scale(terms.sum() * world_size()).backward()  # DDP takes the mean
        return dict(zip(losses, terms.detach(), strict=True))

    def _update(self, lr_factor: float) -> None:
        self.scaler.unscale_(self.optimizer)
        if self.schedule.clip:
            for parameters in self.clipped_together.values():
                nn.utils.clip_grad_norm_(parameters, self.schedule.clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        with self.runtime.autocast():  # for Muon's products
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
