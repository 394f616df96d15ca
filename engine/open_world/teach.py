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
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.open_world import Config
from engine.infer import infer, to_detections
from engine.open_world.evaluate import evaluation_samples
from engine.open_world.exemplars import earlier_exemplars, select_exemplars
from engine.open_world.task import initial_model, task_identity
from engine.open_world.thresholds import fit_thresholds, postprocess
from engine.run import Run, once
from engine.storage import load, save
from engine.train import fit
from models.deformable_detr import DeformableDETR
from util.batch import Batch
from util.boxes import iou
from util.errors import UserError
from util.process import log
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
    run: Run[Config], earlier: DeformableDETR, start: Checkpoint[Config], benchmark: Benchmark
) -> list[Sample]:
    exemplars = start.exemplars
    if exemplars is None:
        ids = earlier_exemplars(run, earlier, benchmark, start.task + 1)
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
    run: Run[Config],
    model: DeformableDETR,
    samples: list[Sample],
    labels: Sequence[int],
    classes: ClassSplit,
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
    return infer(label, samples, run, "labelling", batching="alone")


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


def teach(run: Run[Config], benchmark: Benchmark, lesson: Path) -> Checkpoint[Config]:
    """Trains the task after `run.start`'s on the lesson, and returns its checkpoint."""
    config, start = run.config, run.start
    assert start is not None
    task, (classes, given) = start.task + 1, read_lesson(lesson, start, benchmark)
    if done := run.claim(task_identity(config, classes, task, given)):
        return done

    run.runtime.place(earlier := restore_model(start, config, run.runtime.device))
    exemplars = _exemplars(run, earlier, start, benchmark) if config.replay.replay else []
    exemplars, new = relabelled(exemplars, start.classes, classes), classes.introduced(task)
    for samples in (given, exemplars, evaluation_samples(benchmark, config, task)):
        check_images(samples)
    model, state = initial_model(run, classes, task, given)
    log(f"teaching {', '.join(classes.names[new.start :])}, with {len(exemplars):,} exemplars")

    # 1. The earlier detector labels the objects that it knows, and its unknowns as pseudo-labels
    both = _one_for_each_image(given, exemplars, classes)
    taught, rest = both[: len(given)], both[len(given) :]
    every_label = range(start.classes.unknown + 1)
    taught = _self_labelled(run, earlier, taught, every_label, classes)
    del earlier

    # 2. Training on the new images
    state = fit(model, taught, config.train_later, run, "train", optimizer_state=state)

    # 3. The new detector labels the new objects that nobody has
    def label_new_classes() -> dict[str, Any]:
        fit_thresholds(run, model, taught)
        return {"samples": to_records(_self_labelled(run, model, taught + rest, new, classes))}

    path = once(run.folder / "stages" / "labels.pt", label_new_classes, save)
    labelled = from_records(load(path)["samples"])

    # 4. Replay, on both
    if exemplars:
        state = fit(model, labelled, config.train_replay, run, "replay", optimizer_state=state)

    # 5. Exemplars and thresholds
    ids = [sample.id for sample in exemplars]
    kept = set(select_exemplars(run, model, labelled[: len(given)], ids, task))
    fit_thresholds(run, model, labelled)

    unused = [] if exemplars else relabelled(start.exemplars or [], start.classes, classes)
    return run.finish(
        model,
        model.classes,
        task,
        samples=given,
        batch_size=config.train_later.batch_size,
        optimizer_state=state,
        exemplars=unused + [sample for sample in labelled if sample.id in kept],
        provenance={"cue": "the earlier detector", "geometry": "none", "taught": lesson.name},
    )
