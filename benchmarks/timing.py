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
    folder: Path  # for scratch files
    device: str
    repeats: int
    keep_memory: bool


class Row(NamedTuple):
    work: str
    theirs: float
    ours: float
    unit: str = "s"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(works: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Each one's median, after a round to warm up."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + 1)]
    return [median(times) for times in zip(*rounds[1:], strict=True)]


def timed(work: str, works: Sequence[Callable[[], object]], repeats: int) -> Row:
    theirs, ours = in_turns(works, repeats)
    return Row(work, theirs, ours)


def photographs(folder: Path, count: int, size: tuple[int, int] = (640, 480)) -> list[Sample]:
    """JPEG files of about a photograph's weight, with random boxes."""
    rng, samples = np.random.default_rng(0), []
    for number in range(count):
        path = folder / f"photograph{number}.jpg"
        coarse = rng.integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
        Image.fromarray(coarse).resize(size).save(path, quality=90)
        boxes = np.sort(rng.uniform(0, size, (TARGETS, 2, 2)), 1).reshape(-1, 4)
        samples.append(
            Sample(path.stem, path, size).with_objects(boxes, rng.integers(0, 20, TARGETS))
        )
    return samples
