"""`scenes`, the built-in benchmark: rendered on first use, then read from the cache."""

import multiprocessing
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from datasets.scenes.render import SIDE, render
from util.errors import UserError
from util.files import atomic_write, cache_folder, digest, read_json, write_json
from util.process import progress, usable_cores
from util.structures import ClassSplit, Sample

VERSION = 2  # of the images and their files: raise it with any change to either
IMAGES = {"train": 4000, "val": 400, "test": 200}
IMAGES_OF_SOME_SHAPES = {"train": 4000, "val": 600, "test": 600}

_TASKS = (
    {"sphere": "round", "capsule": "round", "cube": "angular", "arch": "angular"}
    | {"cone": "pointed", "diamond": "pointed"},
    {"cylinder": "turned", "dumbbell": "turned", "steps": "angular", "dome": "round"},
    {"mushroom": "turned", "hourglass": "turned", "wedge": "pointed"},
    {"table": "open", "jack": "open", "ring": "open"},
)
CLASSES = ClassSplit(
    names=tuple(name for task in _TASKS for name in task),
    superclasses=tuple(group for task in _TASKS for group in task.values()),
    task_sizes=tuple(map(len, _TASKS)),
)
# Half of all objects belong to task 1, whose classes are the common ones in COCO too.
FREQUENCIES = {name: 1 / 6 if name in _TASKS[0] else 1 / 10 for name in CLASSES.names}


def folder() -> Path:
    """Returns the folder with `images/`, `normals/`, `depth/` and each split's list of objects."""
    return cache_folder() / f"scenes-v{VERSION}"


def _write_scene(root: Path, split: str, shapes: Sequence[str], index: int) -> dict[str, Any]:
    rng = np.random.default_rng([zlib.crc32(split.encode()), index])
    scene = render(rng, dict.fromkeys(shapes, 1.0) or FREQUENCIES)
    name = f"{split}_{index:05d}"
    layers = {
        "images": scene.image,
        "normals": np.rint(127.5 * (scene.normals + 1)).astype(np.uint8),
        "depth": np.rint(100 * scene.depth).astype(np.uint16),
    }
    sizes = {}
    for kind, pixels in list(layers.items())[: 1 if shapes else None]:
        level = int(kind != "images")  # their pixel noise would not compress anyway
        with atomic_write(root / kind / f"{name}.png", durable=False) as file:
            Image.fromarray(pixels).save(file, "PNG", compress_level=level)
            sizes[kind] = file.tell()
    return {"id": name, "boxes": scene.boxes, "names": scene.names, "bytes": sizes}


def _are_whole(records: list[dict[str, Any]]) -> bool:
    root = folder()
    return all(
        (root / f"{kind}/{record['id']}.png").stat().st_size == size
        for record in records
        for kind, size in record["bytes"].items()
    )


def _end_with_parent() -> None:
    """Ends this worker when its parent ends, or a killed command's would wait for ever."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _render_split(split: str, shapes: Sequence[str], count: int) -> list[dict[str, Any]]:
    write = partial(_write_scene, folder(), split, shapes)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(usable_cores(), 8), context, _end_with_parent) as pool:
        scenes = pool.map(write, range(count), chunksize=25)
        return list(progress(scenes, f"rendering scenes ({split})", total=count))


def read_scenes(
    split: str, count: int | None = None, shapes: Sequence[str] = (), classes: ClassSplit = CLASSES
) -> list[Sample]:
    """Returns the split's first `count` images, with every object of all four tasks.

    With `shapes` they are other images, which show those classes alone and have no maps.
    """
    size = (IMAGES_OF_SOME_SHAPES if shapes else IMAGES)[split]
    count = min(count or size, size)
    if shapes:
        split = f"{split}-{digest(shapes)[:6]}"
    index = folder() / f"{split}.json"
    folder().mkdir(parents=True, exist_ok=True)
    with FileLock(folder() / f"{split}.lock"):
        records: list[dict[str, Any]] = []
        with suppress(UserError, OSError):  # it or an image is absent, or cut short
            stored = read_json(index)
            records = stored if _are_whole(stored[:count]) else []
        if len(records) < count:
            records = _render_split(split, shapes, count)
            write_json(index, records)  # last, so that it vouches for the images
    return [
        Sample(
            record["id"],
            folder() / "images" / f"{record['id']}.png",
            (SIDE, SIDE),
            np.array(record["boxes"], np.float32).reshape(-1, 4),
            np.array([classes.label(name, index) for name in record["names"]], np.int64),
            np.zeros(len(record["names"]), bool),
            "scenes",
        )
        for record in records[:count]
    ]
