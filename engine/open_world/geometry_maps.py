"""The pictures that the proposal network looks at: normals, depth or the images themselves."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from datasets.pseudo_labels import DEPTH_MODEL
from datasets.scenes.cache import folder as scenes_folder
from engine.checks import check_images
from engine.config.open_world import Config
from engine.runtime import Runtime
from models.geometry import load_estimator, picture_of_depth
from util.distributed import barrier, get_shard
from util.errors import UserError
from util.files import atomic_write, cache_folder, digest, file_stamp
from util.image_files import find_images
from util.images import is_whole, opened, read_image
from util.process import log, progress
from util.structures import Array, Sample

VERSION = 2  # of the cached maps


def geometry_source(config: Config) -> str:
    """As results name it."""
    if config.pseudo.cue in ("rgb", "features", "none"):
        return "none"
    return config.pseudo.geometry or ("true" if config.data.benchmark == "scenes" else DEPTH_MODEL)


def _cached(
    samples: list[Sample], recipe: list[object], prepare: Callable[[], Callable[[Sample], Array]]
) -> list[Sample]:
    """Point the samples at their maps. `prepare` is called only if one has to be made."""
    folder = cache_folder() / f"maps-v{VERSION}" / digest(recipe)
    maps = [
        replace(s, path=folder / f"{digest([file_stamp(s.path), s.size])}.jpg") for s in samples
    ]
    pairs = list(zip(samples, maps, strict=True))
    local_rank, local_size = (
        int(os.environ.get(f"LOCAL_{n}", d)) for n, d in (("RANK", 0), ("WORLD_SIZE", 1))
    )
    make = None
    # The second round is for nodes that do not share a cache.
    first = get_shard(range(len(pairs)))
    second = [row for row in range(local_rank, len(pairs), local_size) if row not in first]
    for rows in (first, second):
        share = (pairs[row] for row in rows)
        if missing := [(s, made.path) for s, made in share if not is_whole(made.path, made.size)]:
            make = make or prepare()
            for sample, path in progress(missing, "maps"):
                with torch.no_grad(), atomic_write(path, durable=False) as file:
                    Image.fromarray(make(sample)).save(file, "JPEG", quality=95, subsampling=0)
        barrier()
    return maps


def _from_folder(samples: list[Sample], folder: Path, cue: str) -> list[Sample]:
    """A colour picture is read as it is; a single channel holds distances."""
    files = {path.stem: path for path in find_images(folder)}
    if missing := [sample.id for sample in samples if sample.id not in files]:
        raise UserError(
            f"{folder} has no map for {len(missing):,} images, such as {missing[0]}; each needs a "
            "picture with its own stem"
        )
    maps = [replace(sample, path=files[sample.id]) for sample in samples]
    check_images(maps)

    def holds_distances(sample: Sample) -> bool:
        with opened(sample.path) as image:
            return len(image.getbands()) == 1 and image.mode != "P"

    def convert(sample: Sample) -> Array:
        with opened(sample.path) as image:
            return picture_of_depth(np.asarray(image), cue)

    converted = _cached(list(filter(holds_distances, maps)), ["distances", cue], lambda: convert)
    by_id = {sample.id: sample for sample in converted}
    return [by_id.get(sample.id, sample) for sample in maps]


def cue_images(samples: list[Sample], config: Config, runtime: Runtime) -> list[Sample]:
    """The same samples, with their paths pointing at the cue."""
    cue, source = config.pseudo.cue, geometry_source(config)
    if cue == "rgb":
        return samples
    if config.pseudo.geometry is None and config.data.benchmark == "scenes":
        return _from_folder(samples, scenes_folder() / cue, cue)
    if Path(source).is_dir() and not (Path(source) / "config.json").exists():
        return _from_folder(samples, Path(source), cue)

    def prepare() -> Callable[[Sample], Array]:
        if source == "omnidata":
            log("Omnidata's weights and code are for non-commercial use only.")
        estimate = load_estimator(source, cue, runtime.device)
        return lambda sample: estimate(read_image(sample.path, sample.size))

    weights = [file_stamp(path) for path in sorted(Path(source).glob("*"))]  # if it is local
    return _cached(samples, [source, *weights, cue], prepare)
