"""Ranks and collective operations. The same calls work in one process."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from util.process import cores_per_process

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Joins the processes that torchrun started, if it started several."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cpu":  # torchrun leaves each process a single thread
        torch.set_num_threads(cores_per_process())
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        timeout=timedelta(hours=2),  # others wait while the main process writes large files
        device_id=device if device.type == "cuda" else None,
    )
    yield
    dist.barrier()
    dist.destroy_process_group()  # not after a failure, where it could wait for ever


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def all_reduce(tensor: Tensor, operation: Literal["sum", "min", "max"] = "sum") -> Tensor:
    """Combines the tensor over the processes, in place, and returns it."""
    if world_size() > 1:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation.upper()))
    return tensor


def all_gather(value: T) -> list[T]:
    """Returns every process's value, in order of rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Returns the main process's value, for decisions that depend on a clock or on files."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def get_shard(items: Sequence[T]) -> Sequence[T]:
    """Returns this process's items. Shards are never padded, so each item is done exactly once."""
    return items[get_rank() :: world_size()]


def join_shards(shard: list[T]) -> list[T]:
    """Returns every process's results for its `get_shard`, in the order of the items."""
    shards = all_gather(shard)
    joined: list[Any] = [None] * sum(map(len, shards))
    for index, part in enumerate(shards):
        joined[index :: len(shards)] = part
    return joined
