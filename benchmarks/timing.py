"""What the speed benchmarks share: timing in turns, and made-up photographs."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from util.structures import Sample

TARGETS = 8  # in each image; COCO has about 7


class Setting(NamedTuple):
    """Holds the conditions under which every part of the benchmark runs."""

    folder: Path  # for scratch files
    device: str
    repeats: int
    keep_memory: bool


class Row(NamedTuple):
    """Holds one row of the table, which compares a peer with oddspot."""

    work: str
    theirs: float
    ours: float
    unit: str = "s"


def seconds(work: Callable[[], object]) -> float:
    """Returns the wall-clock time of one call, including what it queued on a GPU."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(works: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Returns each function's median time, with calls in turn after one round to warm up."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + 1)]
    return [median(times) for times in zip(*rounds[1:], strict=True)]


def timed(work: str, works: Sequence[Callable[[], object]], repeats: int) -> Row:
    """Returns the row for a peer's function and ours, which `works` holds in that order."""
    theirs, ours = in_turns(works, repeats)
    return Row(work, theirs, ours)


def photographs(folder: Path, count: int, size: tuple[int, int] = (640, 480)) -> list[Sample]:
    """Writes JPEG files of about a photograph's file size, and returns them with random boxes."""
    rng, samples = np.random.default_rng(0), []
    for number in range(count):
        path = folder / f"photograph{number}.jpg"
        coarse = rng.integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
        Image.fromarray(coarse).resize(size).save(path, quality=90)
        boxes = np.sort(rng.uniform(0, size, (TARGETS, 2, 2)), 1).reshape(-1, 4)
        labels = rng.integers(0, 20, TARGETS)
        samples.append(Sample(path.stem, path, size).with_objects(boxes, labels))
    return samples
