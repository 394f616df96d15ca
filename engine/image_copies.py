"""A run's folder keeps copies of the images that it will replay, so that it can be moved."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engine.checks import image_digests
from util.distributed import barrier
from util.files import atomic_write
from util.process import is_main_process
from util.structures import Sample

FOLDER = "exemplars"  # beside the checkpoint; a copy is named by the digest of its content


def copy_images(samples: list[Sample], run_folder: Path) -> list[Sample]:
    """Copies the images into a checkpoint's folder, and returns the samples at their new paths."""
    copies = []
    for sample, digest in zip(samples, image_digests(samples), strict=True):
        path = run_folder / FOLDER / f"{digest}{sample.path.suffix.lower()}"
        if is_main_process() and not path.exists():
            _copy(sample.path, path)
        copies.append(replace(sample, path=path))
    barrier()
    return copies


def is_copy(sample: Sample) -> bool:
    """Tells whether a checkpoint's exemplar is one that `copy_images` stored."""
    return sample.path.parent.name == FOLDER


def _copy(source: Path, target: Path) -> None:
    """Copies a file. An earlier task's copy never changes, so a hard link to it saves the space."""
    if source.parts[-2:] == target.parts[-2:]:
        with suppress(OSError):  # it is on another file system
            target.parent.mkdir(parents=True, exist_ok=True)
            target.hardlink_to(source)
            return
    with atomic_write(target) as file:
        file.write(source.read_bytes())
