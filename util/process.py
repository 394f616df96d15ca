"""This process's cores, allocator and log. Nothing here needs torch."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def is_main_process() -> bool:
    """Returns whether this process prints and writes the run's files."""
    return os.environ.get("RANK", "0") == "0"


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cores_per_process() -> int:
    """Returns an equal share of the cores for each process that torchrun started on this node."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def tune_allocators() -> None:
    """Makes the allocation of tensors and of annotations cheaper, for the whole process."""
    gc.set_threshold(100_000)  # annotations are millions of small objects, without cycles
    # By default glibc returns each large tensor to the system, only to fault it in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)  # never


def log(text: str) -> None:
    """Prints a line from the main process alone, above any progress bar."""
    if is_main_process():
        tqdm.write(text)
        sys.stdout.flush()


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> "tqdm[Any]":
    """Returns a progress bar. In a log file it writes a line every half minute."""
    options.setdefault("disable", not is_main_process())
    return tqdm(
        items,
        desc=title,
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        **options,
    )
