"""What the speed benchmarks share: timing in turns, and made-up photographs."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from util.boxes import xyxy_to_xywh
from util.files import write_json
from util.structures import Sample

ROOT = Path(__file__).parents[1]
CLASSES = 20
TARGETS = 8  # in each image; COCO has about 7


class Setting(NamedTuple):
    """Holds the conditions under which every part of the benchmark runs."""

    folder: Path  # for scratch files
    device: str
    repeats: int
    keep_memory: bool


class Row(NamedTuple):
    """Holds one row of the table, which compares a peer with oddspot in each round."""

    work: str
    theirs: Sequence[float]
    ours: Sequence[float]
    unit: str = "s"

    def cells(self) -> list[str]:
        """Returns the medians, and the range of the rounds' ratios."""
        ratios = np.divide(self.theirs, self.ours)
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        sides = (f"{median(side):.3g} {self.unit}" for side in (self.theirs, self.ours))
        return [self.work, *sides, f"{median(ratios):.2f}x{spread}"]


def run_python(*words: object) -> None:
    """Runs Python with these arguments in the checkout, and hides its output."""
    subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, check=True, capture_output=True)


def seconds(work: Callable[[], object]) -> float:
    """Returns the wall-clock time of one call, including what it queued on a GPU."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(works: Sequence[Callable[[], object]], repeats: int) -> list[Sequence[float]]:
    """Returns each function's times, with calls in turn after one round to warm up."""
    rounds = [[seconds(work) for work in works] for _ in range(repeats + 1)]
    return list(zip(*rounds[1:], strict=True))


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
        labels = rng.integers(0, CLASSES, TARGETS)
        samples.append(Sample(path.stem, path, size).with_objects(boxes, labels))
    return samples


def write_dataset(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Writes `count` photographs to train on and one to test, and returns their description."""
    folder.mkdir(exist_ok=True)
    test, *train = photographs(folder, count + 1, size)
    for split, samples in (("train", train), ("test", [test])):
        images = [{"id": s.id, "file_name": s.path.name} for s in samples]
        annotations = [
            {"image_id": s.id, "category_id": label, "bbox": box}
            for s in samples
            for label, box in zip(s.labels.tolist(), xyxy_to_xywh(s.boxes).tolist(), strict=True)
        ]
        categories = [{"id": label, "name": f"class {label}"} for label in range(CLASSES)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_json(folder / f"{split}.json", content)
    (folder / "data.yaml").write_text("train: train.json\ntest: test.json")
    return folder / "data.yaml"
