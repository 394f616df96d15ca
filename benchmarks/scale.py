"""Each command's CPU time and peak memory on a usual input, and on one ten times as large.

The model is `tiny`, on one thread, so that what grows with the input shows.

examples:
  python -m benchmarks.scale
  python -m benchmarks.scale boxes pixels
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from evaluation.tables import markdown
from util.config import Parser
from util.errors import UserError, one_line_errors
from util.files import write_json
from util.process import progress
from util.video import video_writer

ROOT, SIZE, FULL_HD = Path(__file__).parents[1], (320, 240), (1920, 1080)
TRAINING = ["--preset=tiny", "--epochs=1", "--device=cpu"]

Command = list[object]


def _photograph(size: tuple[int, int], seed: int = 0) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(0, 256, (60, 80, 3), np.uint8)
    return Image.fromarray(coarse).resize(size)


def _boxes(count: int) -> list[list[float]]:
    return list(np.random.default_rng(count).uniform(8, 120, (count, 4)).round(1).tolist())


def _dataset(folder: Path, images: int, boxes: int = 7, first: int = 0) -> Path:
    """Writes a COCO file and its images, which all differ."""
    numbers = range(first, first + images)
    for number in numbers:
        _photograph(SIZE, number).save(folder / f"{number}.jpg")
    sides = {"width": SIZE[0], "height": SIZE[1]}
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} | sides for n in numbers],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(5)],
        "annotations": [
            {"image_id": numbers[row // boxes], "category_id": row % 5, "bbox": box}
            for row, box in enumerate(_boxes(images * boxes))
        ],
    }
    write_json(folder / "data.json", content)
    return folder / "data.json"


def _output(folder: Path) -> str:
    return f"--output={folder}-output"


def open_world(folder: Path, count: int, boxes: int = 7) -> Command:
    data = _dataset(folder, count, boxes)
    return ["main_open_world.py", f"--benchmark={data}", *TRAINING, "--cue=none", _output(folder)]


def ood(folder: Path, count: int) -> Command:
    return ["main_ood.py", f"--benchmark={_dataset(folder, count)}", *TRAINING, _output(folder)]


def boxes(folder: Path, count: int) -> Command:
    return open_world(folder, 20, count)


def split(folder: Path, count: int) -> Command:
    return [*open_world(folder, count), "--max-images=8"]


def _predict(folder: Path, *flags: str) -> Command:
    if not (run := folder.with_name("model-output") / "task1").exists():
        (data := folder.with_name("model")).mkdir()
        measure(open_world(data, 20))
    return ["predict.py", f"--checkpoint={run}", _output(folder), "--device=cpu", *flags, folder]


def discover(folder: Path, count: int) -> Command:
    _dataset(folder, count)
    return _predict(folder, "--discover", "--scoring=sum")  # three unknowns in each image


def photographs(folder: Path, count: int) -> Command:
    for number in range(count):
        _photograph((640, 480), number).save(folder / f"{number}.jpg")
    return _predict(folder)


def labels(folder: Path, count: int) -> Command:
    _dataset(folder, count)
    return _predict(folder, "--yolo", "--coco", "--scoring=sum")


def pixels(folder: Path, count: int) -> Command:
    side = round((count * 1e6) ** 0.5) - 1  # just within the limit, at 120 megapixels
    _photograph((side, side)).save(folder / "large.jpg")
    return _predict(folder)


def video(folder: Path, count: int) -> Command:
    with video_writer(folder / "clip.mp4") as write:
        for number in range(count):
            write(_photograph(FULL_HD, number // 10), number / 25)
    return _predict(folder, "--tiles=never")


def score(folder: Path, count: int) -> Command:
    _dataset(folder, count).replace(folder / "test.json")
    (folder / "train").mkdir()
    _dataset(folder / "train", 5, first=count)
    (folder / "data.yaml").write_text("train: train\ntest: test.json")
    found = [
        {
            "image_id": str(row // 100),
            "category": f"class {row % 5}",
            "bbox": box,
            "score": box[0] / 120,
        }
        for row, box in enumerate(_boxes(100 * count))
    ]
    write_json(results := folder.with_suffix(".json"), found)
    return ["score.py", f"--benchmark={folder / 'data.yaml'}", results]


# Each part writes an input of some size and returns its command. Its usual size and title follow.
PARTS: dict[str, tuple[Callable[[Path, int], Command], int, str]] = {
    "open_world": (open_world, 400, "images, a task of one epoch"),
    "ood": (ood, 400, "images, an OOD run of one epoch"),
    "boxes": (boxes, 200, "boxes in each of 20 images, a task"),
    "split": (split, 400, "images to split by near copies, a task on 8"),
    "photographs": (photographs, 200, "images of 640 x 480, `predict.py`"),
    "discover": (discover, 200, "images, `predict.py --discover`"),
    "labels": (labels, 200, "images, `predict.py --yolo --coco`"),
    "pixels": (pixels, 12, "megapixels, `predict.py`, which tiles them"),
    "video": (video, 30, "frames of 1080p, `predict.py --tiles never`"),
    "score": (score, 4000, "test images, `score.py`"),
}


def measure(command: Command) -> tuple[float, float]:
    """Runs a command, and returns its CPU time in seconds and its peak memory in gigabytes."""
    words = [sys.executable, *map(str, command)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    run = subprocess.Popen(
        words, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    log = run.stderr.read().decode() if run.stderr else ""
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise UserError(f"{command[0]} failed: {log[-500:]}")
    per_gigabyte = 1e9 if sys.platform == "darwin" else 1e6  # Linux counts kilobytes
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / per_gigabyte


@one_line_errors()
def main() -> None:
    parser = Parser(__doc__, "[PART...]")
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    names = parser.parse_args().parts
    if wrong := set(names) - PARTS.keys():
        raise UserError(f"there is no part {wrong.pop()}; see --help")
    table = [["Input", "Usual", "Ten times that"]]
    with TemporaryDirectory() as scratch:
        for name in progress(names, "measuring"):
            prepare, usual, title = PARTS[name]
            table.append([f"{usual:,} {title}"])
            for count in (usual, 10 * usual):
                (folder := Path(scratch, f"{name}{count}")).mkdir()
                seconds, gigabytes = measure(prepare(folder, count))
                table[-1].append(f"{seconds:.0f} s, {gigabytes:.1f} GB")
    print(markdown(table))


if __name__ == "__main__":
    main()
