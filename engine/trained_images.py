"""Tells which images a run was trained on, so that it is never scored on them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets.open_world import DataConfig, open_benchmark
from engine.checkpoint import Checkpoint
from engine.checks import image_digests
from util.distributed import broadcast
from util.errors import UserError
from util.fingerprint import content_digests, find_copies
from util.process import is_main_process, log
from util.structures import Sample

LESSON_PREFIX = "task{}/"  # of the ids of taught images, since a dataset's may have their names


def is_from_lesson(sample: Sample) -> bool:
    """Tells whether an exemplar came with `--teach`, and so is in no benchmark."""
    return bool(re.match(LESSON_PREFIX.format(r"\d+"), sample.id))


def was_trained_on(checkpoint: Checkpoint[Any], samples: Sequence[Sample]) -> list[bool]:
    """Tells for each of a dataset's training images whether the checkpoint was trained on it."""
    data = checkpoint.config.data
    if data.split_by_id and data.is_custom:
        # Version 0.1.0 stored no digests. Only exemplars of other names show another dataset.
        exemplars = {sample.id for sample in checkpoint.exemplars or []}
        is_its_dataset = not exemplars or any(sample.id in exemplars for sample in samples)
        return [is_its_dataset] * len(samples)
    return [digest in checkpoint.trained_images for digest in image_digests(samples)]


def copies_among(samples: Sequence[Sample], originals: Sequence[Path]) -> dict[Path, Path]:
    """Returns the original of each image that is a copy or near copy. One process searches."""
    paths = [sample.path for sample in samples]
    return broadcast(find_copies(paths, originals) if originals and is_main_process() else {})


def without_trained(
    samples: list[Sample], checkpoints: Sequence[Checkpoint[Any]], benchmark: str | None
) -> list[Sample]:
    """Returns the test images of `benchmark` that no checkpoint was trained on, and logs the rest.

    An unchanged file is always recognised. A re-encoded or augmented copy is recognised as long as
    its original can be found.
    """
    trained = frozenset[str]().union(*(checkpoint.trained_images for checkpoint in checkpoints))
    pairs = zip(samples, image_digests(samples), strict=True)
    seen = {sample.path for sample, digest in pairs if digest in trained}
    others = [sample for sample in samples if sample.path not in seen]
    originals = seen | _other_originals(checkpoints, benchmark, trained)
    seen |= copies_among(others, sorted(originals)).keys()
    if seen:
        log(f"test images that the run was trained on, left out: {len(seen):,} ({min(seen)})")
    return [sample for sample in samples if sample.path not in seen]


def _other_originals(
    checkpoints: Sequence[Checkpoint[Any]], benchmark: str | None, trained: frozenset[str]
) -> set[Path]:
    """Returns the training images that reading `benchmark` did not compare with its test images."""
    paths: set[Path] = set()
    for checkpoint in checkpoints:
        is_elsewhere = checkpoint.config.data.benchmark != benchmark
        exemplars = checkpoint.exemplars or []
        paths |= {s.path for s in exemplars if is_elsewhere or is_from_lesson(s)}
    for data in {checkpoint.config.data for checkpoint in checkpoints}:
        if data.benchmark != benchmark and data.is_custom:
            with suppress(UserError):  # the dataset is gone
                paths |= _training_images(data, trained)
    return set(filter(Path.exists, paths))


def _training_images(data: Any, trained: frozenset[str]) -> set[Path]:
    config = DataConfig(benchmark=data.benchmark, subset=True, split_by_id=data.split_by_id)
    paths = [sample.path for sample in open_benchmark(config).train(1)]
    pairs = zip(paths, content_digests(paths), strict=True)
    return {path for path, digest in pairs if digest in trained or data.split_by_id}
