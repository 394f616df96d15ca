"""Stores and finds the images that later tasks replay.

A task's folder holds a copy of each exemplar from a custom dataset or a lesson, so it can be moved
and shared. A built-in benchmark's exemplars are not copied, but found in it again by their ids.
"""

from contextlib import suppress

from datasets.open_world import Benchmark
from engine.checkpoint import Checkpoint
from engine.checks import image_digests
from engine.config.open_world import Config
from engine.image_copies import copy_images, is_copy
from engine.run import Run
from engine.trained_images import is_from_lesson
from util.errors import UserError
from util.process import log
from util.structures import Sample, relabelled, relocated


def store_exemplars(run: Run[Config], exemplars: list[Sample]) -> list[Sample]:
    """Copies the images that no built-in benchmark has into the run's folder, and returns all."""
    copies_all = run.config.data.is_custom
    wanted = [s for s in exemplars if (copies_all or is_from_lesson(s)) and s.path.exists()]
    return relocated(exemplars, copy_images(wanted, run.folder))


def stored_exemplars(
    start: Checkpoint[Config], benchmark: Benchmark | None, subset: bool
) -> list[Sample]:
    """Returns the checkpoint's exemplars, with the boxes that it stored and images that exist."""
    exemplars = start.exemplars or []
    if benchmark and (missing := _missing(exemplars)):
        with suppress(UserError):  # the benchmark has no training images
            exemplars = relocated(exemplars, _found_again(missing, benchmark))
    if missing := _missing(exemplars):
        loss = (
            f"{len(missing):,} images that the run replays are missing, such as {missing[0].path}"
        )
        if not subset or len(missing) == len(exemplars):
            raise UserError(
                f"{loss}; restore them, pass the whole task folder as --checkpoint, or name their "
                "dataset with --benchmark or --data"
            )
        log(f"{loss}; --subset goes on without them")
    return [sample for sample in exemplars if sample.path.exists()]


def replay_images(
    run: Run[Config], benchmark: Benchmark, ids: list[str], task: int
) -> list[Sample]:
    """Returns the images `ids` with the benchmark's boxes, for a planned task to replay.

    Where a custom dataset no longer trains on one, the run's copy and its stored boxes stand in.
    """
    by_id = {}
    if run.start:
        copies = [s for s in run.start.exemplars or [] if is_copy(s) and s.path.exists()]
        by_id = {s.id: s for s in relabelled(copies, run.start.classes, benchmark.classes)}
    found = benchmark.earlier_images([i for i in ids if i not in by_id], task)
    found += benchmark.earlier_images([i for i in ids if i in by_id], task, whole=False)
    by_id |= {sample.id: sample for sample in found}
    return [by_id[image_id] for image_id in ids if image_id in by_id]


def _missing(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.path.exists()]


def _found_again(missing: list[Sample], benchmark: Benchmark) -> list[Sample]:
    """Returns the benchmark's images of the same ids, unless a copy's name shows other content."""
    expected = {sample.id: sample.path.stem for sample in missing if is_copy(sample)}
    found = benchmark.earlier_images([s.id for s in missing], benchmark.tasks, whole=False)
    pairs = zip(found, image_digests(found), strict=True)
    return [sample for sample, digest in pairs if expected.get(sample.id, digest) == digest]
