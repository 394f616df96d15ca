"""The stages of `--teach`: one task more, from any annotated images and a finished run.

Nobody has labelled the known objects of the new images, nor the new objects of the exemplars, and
training would take both for background. So the detector labels them: the first before it learns
the new classes, and the second after.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datasets.custom.dataset import CustomDataset
from datasets.open_world import Benchmark
from engine.build import restore_model
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.checks import check_images
from engine.config.open_world import Config
from engine.infer import infer, to_detections
from engine.open_world.evaluate import evaluation_samples
from engine.open_world.exemplars import select_exemplars
from engine.open_world.task import earlier_exemplars, provenance, starting_model, task_identity
from engine.open_world.thresholds import fit_thresholds, postprocess
from engine.run import claim, finished, remove_resume_files
from engine.runtime import Runtime
from engine.storage import load, save
from engine.train import fit
from models.deformable_detr import DeformableDETR
from util.batch import Batch
from util.boxes import iou
from util.distributed import broadcast
from util.errors import UserError
from util.process import is_main_process, log
from util.structures import (
    ClassSplit,
    Detections,
    Sample,
    from_records,
    relabelled,
    relocated,
    to_records,
)

SAME_OBJECT_IOU = 0.4


def read_lesson(
    path: Path, start: Checkpoint[Config], benchmark: Benchmark
) -> tuple[ClassSplit, list[Sample]]:
    """The run's known classes and the file's new ones, and the file's training images."""
    dataset, old = CustomDataset(path, benchmark.subset, needs_test=False), start.classes
    log(dataset.summary())
    own = dataset.classes
    known = old.extended(start.task, own, ())
    new = [
        i
        for i in range(own.known(dataset.tasks))
        if known.label_or_unknown(own.names[i]) == known.unknown
    ]
    if not new:
        raise UserError(f"{start.path} knows every class in {path}; name a new one")
    classes = old.extended(start.task, own, new)
    tested = {sample.path.resolve() for sample in benchmark.test()}
    samples = [sample for sample in dataset.splits["train"] if sample.path.resolve() not in tested]
    if skipped := len(dataset.splits["train"]) - len(samples):
        log(f"  {skipped:,} of them are {benchmark.name}'s test images, and are not trained on")
    if lost := [label for label in new if not any(label in s.labels for s in samples)]:
        raise UserError(f"{path} shows {own.names[lost[0]]!r} only in test images; add others")
    samples = relabelled(samples, own, classes)
    # An id of its own: the same picture may be an exemplar, or another may have its name.
    prefix = f"task{start.task + 1}/"
    return classes, [replace(s.only(range(classes.unknown)), id=prefix + s.id) for s in samples]


def _exemplars(
    earlier: DeformableDETR,
    start: Checkpoint[Config],
    config: Config,
    benchmark: Benchmark,
    runtime: Runtime,
) -> list[Sample]:
    exemplars = start.exemplars
    if exemplars is None:
        ids = earlier_exemplars(earlier, config, benchmark, start.task + 1, start, runtime)
        return [s.only(range(earlier.known)) for s in benchmark.earlier_images(ids, start.task)]
    if not all(sample.path.exists() for sample in exemplars):  # the dataset may have moved
        moved = benchmark.earlier_images([s.id for s in exemplars], benchmark.tasks, False)
        exemplars = relocated(exemplars, moved)
    if missing := [sample.path for sample in exemplars if not sample.path.exists()]:
        raise UserError(f"the exemplar {missing[0]} does not exist; restore it, or add --no-replay")
    return exemplars


def merge_pseudo_labels(sample: Sample, found: Detections, classes: ClassSplit) -> Sample:
    """With the detections that lie on none of its true boxes. A pseudo-label gives way to them."""

    def apart(first: Sample, second: Sample) -> Sample:
        overlaps = iou(first.boxes[:, None], second.boxes).max(1, initial=0)
        return first.select(overlaps <= SAME_OBJECT_IOU)

    detected = sample.with_objects(found.boxes.clip(0, sample.size * 2), found.labels)
    (detected,) = relabelled([detected], found.classes, classes)
    true = sample.only(range(classes.unknown))
    labelled = true.joined(apart(detected, true))
    return labelled.joined(apart(sample.select(sample.labels == classes.unknown), labelled))


def _self_labelled(
    model: DeformableDETR,
    samples: list[Sample],
    labels: Sequence[int],
    classes: ClassSplit,
    config: Config,
    runtime: Runtime,
) -> list[Sample]:
    """With what `predict.py` would show of these labels of the model."""
    scoring = model.scorings[0]

    def label(batch: Batch, group: Sequence[Sample]) -> list[Sample]:
        everything = to_detections(model.detect(batch, scoring), group, model.classes)
        kept = (postprocess(found, model, scoring) for found in everything)
        return [
            merge_pseudo_labels(sample, found.select(np.isin(found.labels, labels)), classes)
            for sample, found in zip(group, kept, strict=True)
        ]

    model.eval()
    return infer(label, samples, config.images, runtime, "labelling", "alone")


def _one_for_each_image(
    new: list[Sample], exemplars: list[Sample], classes: ClassSplit
) -> list[Sample]:
    """An exemplar that is taught again has the true boxes of both."""
    by_path = {sample.path: sample for sample in new}
    for exemplar in exemplars:
        if taught := by_path.get(exemplar.path):
            true = taught.only(range(classes.unknown))
            given = Detections(
                exemplar.boxes, np.ones(len(exemplar.labels)), exemplar.labels, classes
            )
            exemplar = replace(merge_pseudo_labels(true, given, classes), id=exemplar.id)
        by_path[exemplar.path] = exemplar
    return list(by_path.values())


def teach(
    lesson: Path,
    config: Config,
    flags: dict[str, Any],
    benchmark: Benchmark,
    start: Checkpoint[Config],
    runtime: Runtime,
    folder: Path,
) -> Checkpoint[Config]:
    task, (classes, given) = start.task + 1, read_lesson(lesson, start, benchmark)
    if claim(folder, task_identity(config, classes, task, given, start)):
        return load_checkpoint(remove_resume_files(folder))

    runtime.place(earlier := restore_model(start, config, runtime.device))
    exemplars = []
    if config.replay.replay:
        exemplars = _exemplars(earlier, start, config, benchmark, runtime)
    exemplars, new = relabelled(exemplars, start.classes, classes), classes.introduced(task)
    for samples in (given, exemplars, evaluation_samples(benchmark, config, task)):
        check_images(samples)
    model, moments = starting_model(config, classes, task, given, start, runtime)
    log(f"teaching {', '.join(classes.names[new.start :])}, with {len(exemplars):,} exemplars")
    stage = config.run, runtime, folder

    # 1. The earlier detector labels the objects that it knows, and its unknowns as pseudo-labels
    both = _one_for_each_image(given, exemplars, classes)
    taught, rest = both[: len(given)], both[len(given) :]
    every_label = range(start.classes.unknown + 1)
    taught = _self_labelled(earlier, taught, every_label, classes, config, runtime)
    del earlier

    # 2. Training on the new images
    moments = fit(model, taught, config.images, config.train_later, *stage, "train", moments)

    # 3. The new detector labels the new objects that nobody has
    path = folder / "stages" / "labels.pt"
    if not broadcast(path.exists()):
        fit_thresholds(model, taught, config, runtime)
        labelled = _self_labelled(model, taught + rest, new, classes, config, runtime)
        if is_main_process():
            save(path, {"samples": to_records(labelled)})
    labelled = broadcast(from_records(load(path)["samples"]) if is_main_process() else [])

    # 4. Replay, on both
    if exemplars:
        moments = fit(
            model, labelled, config.images, config.train_replay, *stage, "replay", moments
        )

    # 5. Exemplars and thresholds
    ids = [sample.id for sample in exemplars]
    kept = set(select_exemplars(model, labelled[: len(given)], ids, task, config, runtime))
    fit_thresholds(model, labelled, config, runtime)

    record = provenance(config, config.train_later.batch_size, given, runtime)
    record |= {"cue": "the earlier detector", "geometry": "none", "taught": lesson.name}
    unused = [] if exemplars else relabelled(start.exemplars or [], start.classes, classes)
    state = model.state_dict(), moments, unused + [s for s in labelled if s.id in kept], record
    return finished(Checkpoint(folder / FILE_NAME, config, flags, model.classes, task, *state))
