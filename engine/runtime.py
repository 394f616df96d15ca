"""Turning the user's choice of device and precision into what the loops need."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from engine.config.common import Machine
from engine.feature_cache import FeatureCache
from models.dinov2 import PatchFeatures
from models.transformer import Layer
from util.errors import UserError
from util.process import cores_per_process

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device).tolist()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(
            f"this process has no device {name}; pass --device cpu, or start no more processes "
            f"than there are GPUs ({torch.cuda.device_count()})"
        ) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _Reader(Dataset[T | UserError]):
    def __init__(self, read: Callable[[Any], T]) -> None:
        self.read = read

    def __getitem__(self, order: Any) -> T | UserError:
        try:
            return self.read(order)
        except UserError as error:  # raised in a worker, it would arrive inside a traceback
            return error


def _or_raise(loaded: T | UserError) -> T:
    if isinstance(loaded, UserError):
        raise loaded
    return loaded


class Runtime:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.device = machine, _choose_device(machine.device)
        self.on_gpu, self.precision = self.device.type == "cuda", machine.precision
        if machine.precision == "auto":
            self.precision = "bf16" if _has_native_bf16(self.device) else "fp32"

    def for_weights(self, provenance: Mapping[str, Any]) -> "Runtime":
        """`auto` takes bf16 only for weights that were trained, and so checked, in it."""
        if self.machine.precision == "auto" and provenance.get("precision") != "bf16":
            return Runtime(replace(self.machine, precision="fp32"))
        return self

    def place(self, model: nn.Module) -> None:
        """Move a filled model here. On a CPU, its frozen features go through the cache."""
        for part in model.to(self.device).modules():
            # Not the backbone: Inductor fails on channels-last maps of changing sizes.
            if self.machine.compile and isinstance(part, Layer):
                part.compile(dynamic=True)
            if isinstance(part, PatchFeatures) and not part.fine_tune and self.device.type == "cpu":
                part.cache = FeatureCache(part, self.precision, self.machine.feature_cache)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, DTYPES[self.precision])

    def uncompiled(self) -> AbstractContextManager[Any]:
        """For inference, whose many shapes would use up the compiler's eight variants."""
        return torch.compiler.set_stance("force_eager") if self.machine.compile else nullcontext()

    def images_at_once(self, short_side: int) -> int:
        """At the paper's size, the authors' 6 on a GPU; on a CPU, where padding only costs, 1."""
        return self.machine.device_batch or max(
            1, (6 if self.on_gpu else 1) * 800**2 // short_side**2
        )

    def load(self, read: Callable[[Any], T], orders: Iterable[Any]) -> Iterator[T]:
        """`map`, in worker processes if there are any."""
        workers = self.machine.workers
        if workers is None:
            workers = min(8, cores_per_process() - 1) if self.on_gpu else 0
        if workers:
            gc.freeze()  # or each worker's collector would write to, and so copy, every object
        loader = DataLoader(
            _Reader(read),
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            pin_memory=self.on_gpu,
            generator=torch.Generator(),  # or starting it would draw from the model's stream
        )
        batches = iter(loader)
        gc.unfreeze()
        return map(_or_raise, batches)
