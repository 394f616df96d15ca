"""Turns the user's choice of device and precision into what the loops need."""

import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from engine.config.common import Machine
from engine.devices import choose_device, describe_device
from engine.feature_cache import FeatureCache
from models.dinov2 import PatchFeatures
from models.transformer import Layer
from util.distributed import all_gather, world_size
from util.errors import UserError
from util.process import cores_per_process

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu" or not torch.cpu.get_capabilities().get("avx512_bf16"):
        return False
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # which obeys ONEDNN_MAX_CPU_ISA


class _Reader(Dataset[T | UserError]):
    """Lets a `DataLoader` call any function, and hands its `UserError` back as a value."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self.read = read

    def __getitem__(self, request: Any) -> T | UserError:
        try:
            return self.read(request)
        except UserError as error:  # raised in a worker, it would arrive inside a traceback
            return error


def _or_raise(loaded: T | UserError) -> T:
    if isinstance(loaded, UserError):
        raise loaded
    return loaded


class Runtime:
    """Holds this process's device and precision, and moves models and batches to them."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.device = choose_device(machine.device)
        self.on_gpu = self.device.type == "cuda"
        self.precision = machine.precision
        if machine.precision == "auto":
            self.precision = "bf16" if _has_native_bf16(self.device) else "fp32"

    def describe(self) -> str:
        """Returns the lines that say where a run works. Every process must call it."""
        devices = Counter(all_gather(describe_device(self.device)))
        names = [
            f"{count} x {name}" if self.on_gpu and count > 1 else name
            for name, count in devices.items()
        ]
        processes = "1 process" if world_size() == 1 else f"{world_size()} processes"
        text = f"running on {' and '.join(names)}, in {processes}, in {self.precision}"
        used = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.on_gpu and used < (cards := torch.cuda.device_count()):
            text += (
                f"\nthis uses {used} of this machine's {cards} GPUs; "
                f"`torchrun --nproc-per-node {cards}` uses them all"
            )
        return text

    def for_weights(self, provenance: Mapping[str, Any]) -> "Runtime":
        """Returns the runtime for stored weights: `auto` is bf16 only if they trained in it."""
        if self.machine.precision == "auto" and provenance.get("precision") != "bf16":
            return Runtime(replace(self.machine, precision="fp32"))
        return self

    def place(self, model: nn.Module) -> None:
        """Moves a filled model to the device. On a CPU, its frozen features are cached."""
        for part in model.to(self.device).modules():
            # Not the backbone: Inductor fails on channels-last maps of changing sizes.
            if self.machine.compile and isinstance(part, Layer):
                part.compile(dynamic=True)
            if isinstance(part, PatchFeatures) and not part.fine_tune and self.device.type == "cpu":
                part.cache = FeatureCache(part, self.precision, self.machine.feature_cache)

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns a context in which matrix products take this precision."""
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def uncompiled(self) -> AbstractContextManager[Any]:
        """Returns a context for inference, whose many shapes would exhaust `torch.compile`."""
        return torch.compiler.set_stance("force_eager") if self.machine.compile else nullcontext()

    def images_at_once(self, short_side: int) -> int:
        """Returns how many images of this size go through the device in one batch."""
        # At the paper's size, the authors' 6 on a GPU; on a CPU, where padding only costs, 1.
        pixels = (6 if self.on_gpu else 1) * 800**2
        return self.machine.device_batch or max(1, pixels // short_side**2)

    @property
    def workers(self) -> int:
        """Returns the number of loader processes that this process starts."""
        if self.machine.workers is not None:
            return self.machine.workers
        return min(8, cores_per_process() - 1) if self.on_gpu else 0

    def load(self, read: Callable[[Any], T], requests: Iterable[Any]) -> Iterator[T]:
        """Returns `map(read, requests)`, computed in the loader processes if there are any."""
        if self.workers:
            gc.freeze()  # or each worker's collector would write to, and so copy, every object
        loader = DataLoader(
            _Reader(read),
            batch_size=None,
            sampler=requests,
            num_workers=self.workers,
            pin_memory=self.on_gpu,
            generator=torch.Generator(),  # or starting it would draw from the model's stream
        )
        batches = iter(loader)
        gc.unfreeze()
        return map(_or_raise, batches)
