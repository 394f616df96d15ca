"""The images that the proposal network sees: normal maps, depth maps or the photographs."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from datasets.benchmark import is_synthetic
from datasets.pseudo_labels import DEPTH_MODEL
from datasets.scenes.cache import folder as scenes_folder
from engine.checks import check_images, image_digests
from engine.config.open_world import Config
from engine.runtime import Runtime
from models.geometry import load_estimator, map_of_depth
from util.disk import format_size, require_space
from util.distributed import barrier, get_shard
from util.errors import UserError
from util.files import atomic_write, cache_folder, digest
from util.fingerprint import content_digests
from util.image_files import find_images
from util.images import is_whole, opened, read_image
from util.process import log, progress
from util.structures import Array, Sample, relocated

VERSION = 3  # of the cached maps
BYTES_PER_PIXEL = 0.6  # of a cached map, roughly
TRUE_MAPS = "true"


def geometry_source(config: Config) -> str:
    """Returns where the maps come from, as results name it. A local source has no folder there."""
    source = _source(config)
    return Path(source).name if Path(source).is_absolute() else source


def cue_images(samples: list[Sample], config: Config, runtime: Runtime) -> list[Sample]:
    """Returns the samples with the paths of their maps, which are made if they are missing."""
    cue, source = config.pseudo.cue, _source(config)
    if cue == "rgb":
        return samples
    if source == TRUE_MAPS:
        return _from_folder(samples, scenes_folder() / cue, cue)
    if Path(source).is_dir() and not (Path(source) / "config.json").exists():
        return _from_folder(samples, Path(source), cue)

    @cache  # it is loaded only if a map is missing
    def estimator() -> Callable[[Image.Image], Array]:
        if source == "omnidata":
            log("Omnidata's weights and code are for non-commercial use only.")
        return load_estimator(source, cue, runtime.device)

    def estimate(sample: Sample) -> Array:
        return estimator()(read_image(sample.path, sample.size))

    local_files = sorted(filter(Path.is_file, Path(source).glob("*")))
    model_key = content_digests(local_files) or [source]  # a folder's content, or else a hub name
    return _cached(samples, [*model_key, cue], estimate)


def _source(config: Config) -> str:
    if config.pseudo.cue in ("rgb", "features", "general", "none"):
        return "none"
    default = TRUE_MAPS if is_synthetic(config.data.benchmark) else DEPTH_MODEL
    return config.pseudo.geometry or default


def _cached(
    samples: list[Sample], recipe: list[str], make: Callable[[Sample], Array]
) -> list[Sample]:
    """Returns the samples with the paths of their cached maps, and makes those that are missing."""
    folder = cache_folder() / f"maps-v{VERSION}" / digest(recipe)
    paths = [folder / f"{content}.jpg" for content in image_digests(samples)]
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shard = get_shard(range(len(samples)))
    # The second round is for nodes that do not share a cache.
    node_shard = [row for row in range(local_rank, len(samples), local_size) if row not in shard]
    for rows in (shard, node_shard):
        if missing := [row for row in rows if not is_whole(paths[row], samples[row].size)]:
            local_pixels = sum(math.prod(samples[row].size) for row in missing)
            size = BYTES_PER_PIXEL * local_pixels * len(samples) / len(rows)  # of all processes
            require_space(folder, size, "the maps")
            log(f"making maps in {folder}, which will take about {format_size(size)}")
            for row in progress(missing, "maps"):
                with torch.no_grad(), atomic_write(paths[row], durable=False) as file:
                    image = Image.fromarray(make(samples[row]))
                    image.save(file, "JPEG", quality=95, subsampling=0)
        barrier()
    return [replace(sample, path=path) for sample, path in zip(samples, paths, strict=True)]


def _from_folder(samples: list[Sample], folder: Path, cue: str) -> list[Sample]:
    """Finds each image's map by its stem. A single channel holds distances, and is converted."""
    ids, files = {sample.id for sample in samples}, dict[str, Path]()
    for path in find_images(folder):
        if path.stem in ids and files.setdefault(path.stem, path) != path:
            raise UserError(
                f"{files[path.stem]} and {path} could both be the map of {path.stem}; pass a "
                "folder that holds one kind of map"
            )
    if missing := [sample.id for sample in samples if sample.id not in files]:
        raise UserError(
            f"{folder} has no map for {len(missing):,} images, such as {missing[0]}; each needs an "
            "image file with the same stem"
        )
    maps = [replace(sample, path=files[sample.id]) for sample in samples]
    check_images(maps)

    def holds_distances(sample: Sample) -> bool:
        with opened(sample.path) as image:
            return len(image.getbands()) == 1 and image.mode != "P"

    def convert(sample: Sample) -> Array:
        with opened(sample.path) as image:
            return map_of_depth(np.asarray(image), cue)

    distances = [sample for sample in maps if holds_distances(sample)]
    return relocated(maps, _cached(distances, ["distances", cue], convert))
