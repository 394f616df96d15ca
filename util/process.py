"""This process: its cores, its allocator and its console. Needs no torch."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def is_main_process() -> bool:
    """Whether this process prints and writes the run's files."""
    return os.environ.get("RANK", "0") == "0"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cores_per_process() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def tune_allocators() -> None:
    """Stop glibc from returning large tensors to the system, only to fault them in again; and
    Python from searching annotations, which are millions of small objects, for cycles."""
    gc.set_threshold(100_000)
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)  # never


def log(text: str) -> None:
    if is_main_process():
        tqdm.write(text)
        sys.stdout.flush()


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> "tqdm[Any]":
    """A bar with the time left. In a log file it writes a line every half minute."""
    return tqdm(
        items,
        desc=title,
        disable=not is_main_process(),
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        **options,
    )
