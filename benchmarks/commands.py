"""Everything around the model, at COCO's size: padding, scoring, starting up, and `--help`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import ROOT, Row, Setting, photographs, run_python, seconds, timed
from datasets.loader import GroupedBatchSampler
from datasets.staged import COCO_NAMES
from datasets.transforms import ImageConfig
from util.files import cache_folder
from util.structures import Sample

SIZES = ((640, 480), (640, 427), (480, 640), (427, 640), (500, 375), (640, 360), (612, 612))
SHARES = (0.28, 0.3, 0.12, 0.12, 0.08, 0.05, 0.05)


def write_coco(setting: Setting, split: str, images: int, boxes: int) -> Path:
    """Writes annotations with polygons, as COCO's have. The images are links to a few files."""
    root, rng = setting.folder / "data/coco", np.random.default_rng(0)
    file = root / f"annotations/instances_{split}.json"
    if file.exists():
        return file
    for folder in (file.parent, root / split):
        folder.mkdir(parents=True, exist_ok=True)
    sources = photographs(root / split, 1 + images // 20_000)
    records = [
        {"id": n, "file_name": f"{n:012d}.jpg", "width": 640, "height": 480} for n in range(images)
    ]
    for number in range(images):
        (root / split / f"{number:012d}.jpg").hardlink_to(sources[number % len(sources)].path)
    polygon = [rng.uniform(0, 480, 48).round(2).tolist()]
    labels = np.where(rng.random(boxes) < 0.3, 0, rng.integers(80, size=boxes))  # many are people
    columns = rng.integers(images, size=boxes), labels, rng.uniform(5, 240, (boxes, 4)).round(2)
    annotations = [
        {
            "segmentation": polygon,
            "iscrowd": 0,
            "image_id": image,
            "bbox": box,
            "category_id": label,
        }
        for image, label, box in zip(*(column.tolist() for column in columns), strict=True)
    ]
    categories = [{"id": number, "name": name} for number, name in enumerate(COCO_NAMES)]
    file.write_text(
        json.dumps({"images": records, "annotations": annotations, "categories": categories})
    )
    return file


def padding(setting: Setting) -> Iterator[Row]:
    """Measures how much of a training batch is padding, on images of COCO's sizes."""
    rng, batch_size = np.random.default_rng(0), 6
    kinds = rng.choice(len(SIZES), 12_000, p=SHARES)
    samples = [Sample(str(number), Path(), SIZES[kind]) for number, kind in enumerate(kinds)]
    sampler = GroupedBatchSampler(samples, ImageConfig(), 24, batch_size, 0)
    images = [image for step in range(sampler.per_epoch) for image in sampler.images(step)]
    sizes = np.array([augmentation.size for _, augmentation in images])

    def percent(sizes: Any) -> float:
        padded_sizes = sizes.reshape(-1, batch_size, 2).max(1)
        padded_pixels = batch_size * padded_sizes.prod(1).sum()
        return float(100 * (1 - sizes.prod(1).sum() / padded_pixels))

    title = f"Padding at a batch of {batch_size}, against random batches"
    yield Row(title, [percent(rng.permutation(sizes))], [percent(sizes)], "%")


def scoring(setting: Setting) -> Iterator[Row]:
    """Times `score.py` on half a million detections."""
    annotations, rng = write_coco(setting, "val2017", 5000, 37_000), np.random.default_rng(0)
    names, count = [*COCO_NAMES[:9], "unknown"], 500_000
    columns = (
        rng.choice(names, count),
        rng.uniform(5, 240, (count, 4)).round(2),
        rng.random(count).round(6),
    )
    found = [
        {"image_id": f"{row // 100:012d}", "category": name, "bbox": box, "score": score}
        for row, (name, box, score) in enumerate(zip(*(c.tolist() for c in columns), strict=True))
    ]
    (file := setting.folder / "detections.json").write_text(json.dumps(found))
    parse = "import json, sys; [json.load(open(path)) for path in sys.argv[1:]]"
    flags = "--benchmark=sowod", "--subset", "--data", setting.folder / "data"
    works = (
        partial(run_python, "-c", parse, annotations, file),
        partial(run_python, "score.py", *flags, file),
    )
    yield timed("score.py on 5,000 images, against parsing its files", works, setting.repeats)


def train_until(setting: Setting, output: Path, marker: bytes, *flags: str) -> None:
    """Runs `main_open_world.py` with random weights, and ends it once it has printed `marker`."""
    words = [sys.executable, "main_open_world.py", "--cue=none", "--backbone-weights=none", *flags]
    words += [f"--output={output}", f"--device={setting.device}"]
    environment, seen = os.environ | {"ODDSPOT_CACHE": str(_empty_cache(setting))}, b""
    with subprocess.Popen(
        words, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as run:
        assert run.stderr
        while marker not in seen:
            seen += (part := os.read(run.stderr.fileno(), 4096))
            assert part, seen.decode()
        run.kill()


def _empty_cache(setting: Setting) -> Path:
    """Returns a cache folder that starts with nothing but the compiled kernels."""
    if not (folder := setting.folder / "cache").exists():
        folder.mkdir()
        (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
        (folder / "kernels").symlink_to(kernels)
    return folder


def start(setting: Setting) -> Iterator[Row]:
    """Times a run from its command to its first step, with an empty cache and a filled one."""
    write_coco(setting, "val2017", 5000, 37_000)
    file = write_coco(setting, "train2017", 118_000, 860_000)
    parse = "import json, sys; json.load(open(sys.argv[1]))"
    parsing = seconds(partial(run_python, "-c", parse, file))
    flags = "--benchmark=sowod", "--subset", f"--data={setting.folder / 'data'}"
    until_first_step = partial(train_until, setting, setting.folder / "run", b"train:", *flags)
    for title in ("the first time", "again"):
        work = f"To the first step on 118,000 images, {title}, against parsing"
        yield Row(work, [parsing], [seconds(until_first_step)])


def flags(setting: Setting) -> Iterator[Row]:
    """Times each command's `--help`."""
    for script in ("main_open_world", "main_ood", "predict", "score", "export"):
        works = (
            partial(run_python, "-c", "import torch"),
            partial(run_python, f"{script}.py", "--help"),
        )
        yield timed(f"{script}.py --help, against importing torch", works, 1)
