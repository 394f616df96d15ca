"""The stages of `--teach`: one task more, from any annotated images and a finished run.

Nobody has labelled the known objects of the lesson, nor the new objects of the exemplars, and
training would take both for background. So the detector labels them: the first before it learns
the new classes, and the second after. With `--epochs 0`, the new classes stay in closed form.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from datasets.open_world import Benchmark
from engine.build import restore_model
from engine.checkpoint import Checkpoint
from engine.checks import check_images, image_digests
from engine.config.open_world import Config
from engine.features import fit_statistics
from engine.infer import infer
from engine.open_world.exemplars import earlier_exemplars, select_exemplars
from engine.open_world.lesson import Lesson, claim_lesson
from engine.open_world.records import task_provenance
from engine.open_world.replay_images import store_exemplars, stored_exemplars
from engine.open_world.task import initial_model
from engine.open_world.thresholds import fit_thresholds
from engine.predictions import postprocess, predict_detections
from engine.preflight import preflight
from engine.run import Run, once
from engine.storage import load, save
from engine.train import fit
from models.deformable_detr import DeformableDETR
from models.general_detr import GeneralDETR
from util.batch import Batch
from util.boxes import iou
from util.process import log
from util.structures import (
    Array,
    ClassSplit,
    Detections,
    Sample,
    from_records,
    relabelled,
    relocated,
    to_records,
)

SAME_OBJECT_IOU = 0.4


def teach(
    run: Run[Config], lesson: Lesson, benchmark: Benchmark | None, argv: Sequence[str]
) -> Checkpoint[Config]:
    """Trains the task after `run.start`'s on the lesson, and returns its checkpoint."""
    config, start = run.config, run.start
    assert start is not None
    if benchmark and (summary := benchmark.summary()):
        log(summary)
    if done := claim_lesson(run, lesson, benchmark, argv):
        return done

    earlier_model = restore_model(start, config, run.runtime.device)
    run.runtime.place(earlier_model)
    replayed = exemplars_to_replay(run, start, earlier_model, benchmark)
    replayed = relabelled(replayed, start.classes, lesson.classes)
    model, state = initial_model(run, lesson.classes, lesson.task, lesson.samples)
    preflight(run, model, lesson.samples, config.train_later)
    names = ", ".join(lesson.classes.names[label] for label in lesson.labels)
    log(f"teaching {names}, with {len(replayed):,} exemplars")

    # 1. The earlier detector labels the objects that it knows, and its unknowns as pseudo-labels
    taught, others = merge_repeated_images(lesson, replayed)
    taught = self_label(run, earlier_model, taught, range(start.classes.unknown + 1), lesson)
    del earlier_model

    if isinstance(model, GeneralDETR):
        # 2. The new classes are fitted in closed form, and label their other instances
        labelled = fit_in_closed_form(run, model, taught + others, lesson)

        # 3. Training on the lesson
        named = without_rejected_only(labelled[: len(taught)], lesson)
        state = fit(model, named, config.train_later, run, "train", optimizer_state=state)
    else:
        # 2. Training on the lesson
        named = without_rejected_only(taught, lesson)
        state = fit(model, named, config.train_later, run, "train", optimizer_state=state)

        # 3. The new detector labels the objects of the new classes that nobody has labelled
        labelled = label_new_classes(run, model, named, taught + others, lesson)

    # 4. Replay, on the lesson and the exemplars
    if replayed:
        state = fit(model, labelled, config.train_replay, run, "replay", optimizer_state=state)

    # 5. Exemplars
    ids, candidates = [sample.id for sample in replayed], labelled[: len(taught)]
    kept = set(select_exemplars(run, model, candidates, lesson.labels, ids, lesson.task))
    exemplars = [sample for sample in labelled if sample.id in kept]
    if not config.replay.replay:  # later lessons may still replay the earlier ones
        exemplars = relabelled(start.exemplars or [], start.classes, lesson.classes) + exemplars

    # 6. Thresholds. Without a gradient step, the earlier ones still hold.
    if not config.train_later.is_empty:
        fit_thresholds(run, model, labelled)

    source = {"cue": "the earlier detector", "geometry": "none", "taught": lesson.path.name}
    return run.finish(
        model,
        model.classes,
        lesson.task,
        samples=lesson.samples,
        batch_size=config.train_later.batch_size,
        optimizer_state=state,
        exemplars=store_exemplars(run, exemplars),
        provenance=task_provenance(run, lesson.task) | source,
    )


def exemplars_to_replay(
    run: Run[Config], start: Checkpoint[Config], model: DeformableDETR, benchmark: Benchmark | None
) -> list[Sample]:
    """Returns the checked exemplars of `start`, whose detector is `model`."""
    if not run.config.replay.replay or not start.task:
        return []
    if start.exemplars is None and benchmark:  # an official checkpoint comes without them
        ids = earlier_exemplars(run, model, benchmark, start.task + 1)
        exemplars = [s.only(range(model.known)) for s in benchmark.earlier_images(ids, start.task)]
    else:
        exemplars = stored_exemplars(start, benchmark, run.config.data.subset)
    check_images(exemplars)
    return exemplars


def merge_repeated_images(
    lesson: Lesson, exemplars: list[Sample]
) -> tuple[list[Sample], list[Sample]]:
    """Returns the lesson's images and the other exemplars.

    An image that is in both takes the exemplar's id, and its boxes where the lesson has none.
    """
    taught, others = list(lesson.samples), []
    row_of = {digest: row for row, digest in enumerate(image_digests(taught))}
    for exemplar, digest in zip(exemplars, image_digests(exemplars), strict=True):
        if (row := row_of.get(digest)) is None:
            others.append(exemplar)
            continue
        scores = np.ones(len(exemplar.labels))
        stored = Detections(exemplar.boxes, scores, exemplar.labels, lesson.classes)
        stored = _without_rejected(stored, taught[row], lesson)
        taught[row] = replace(
            merge_pseudo_labels(taught[row], stored, lesson.classes), id=exemplar.id
        )
    return taught, others


def without_rejected_only(samples: list[Sample], lesson: Lesson) -> list[Sample]:
    """Returns the images in which something was named, or that were given as empty.

    The others are in the lesson for a rejected crop alone, and may show unnamed new objects.
    """
    unnamed = {s.path for s in lesson.samples if s.path in lesson.rejected and not len(s.labels)}
    return [sample for sample in samples if sample.path not in unnamed]


def fit_in_closed_form(
    run: Run[Config], model: GeneralDETR, samples: list[Sample], lesson: Lesson
) -> list[Sample]:
    """Fits each class's mean embedding. If training follows, returns `samples` with the other
    instances of the untrained classes, which it would take for background."""
    fit_statistics(run, model, samples)
    if run.config.train_later.is_empty:
        return samples
    untrained = [label for label in range(model.known) if not model.is_trained[label]]
    return _labelled_once(run, lambda: self_label(run, model, samples, untrained, lesson), samples)


def label_new_classes(
    run: Run[Config],
    model: DeformableDETR,
    trained: list[Sample],
    samples: list[Sample],
    lesson: Lesson,
) -> list[Sample]:
    """Returns `samples` with the model's boxes of the new classes, at thresholds for `trained`."""

    def label() -> list[Sample]:
        fit_thresholds(run, model, trained)
        return self_label(run, model, samples, lesson.classes.introduced(lesson.task), lesson)

    return _labelled_once(run, label, samples)


def _labelled_once(
    run: Run[Config], label: Callable[[], list[Sample]], samples: list[Sample]
) -> list[Sample]:
    """Returns what `label` makes of the samples, and keeps it for a run that resumes."""
    path = once(run.folder / "stages" / "labels.pt", lambda: {"samples": to_records(label())}, save)
    return relocated(from_records(load(path)["samples"]), samples)  # they may have moved since


def self_label(
    run: Run[Config],
    model: DeformableDETR,
    samples: list[Sample],
    labels: Sequence[int],
    lesson: Lesson,
) -> list[Sample]:
    """Returns the samples with what `predict.py` would show of the model's classes `labels`."""
    scoring = model.scorings[0]

    def label(batch: Batch, group: Sequence[Sample]) -> list[Sample]:
        labelled = []
        everything = predict_detections(model, batch, group, model.classes, scoring)
        for sample, found in zip(group, everything, strict=True):
            found = _without_rejected(postprocess(found, model, scoring), sample, lesson)
            found = found.select(np.isin(found.labels, labels))
            labelled.append(merge_pseudo_labels(sample, found, lesson.classes))
        return labelled

    model.eval()
    return infer(label, samples, run, "labelling", batching="alone")


def merge_pseudo_labels(sample: Sample, found: Detections, classes: ClassSplit) -> Sample:
    """Returns the sample with the detections that lie on none of its boxes of known classes.

    Its unknown boxes, which are pseudo-labels, give way to those detections.
    """
    detected = sample.with_objects(found.boxes.clip(0, sample.size * 2), found.labels)
    (detected,) = relabelled([detected], found.classes, classes)
    known = sample.only(range(classes.unknown))
    unknown = sample.select(sample.labels == classes.unknown)
    merged = known.joined(detected.select(_is_apart(detected.boxes, known.boxes)))
    return merged.joined(unknown.select(_is_apart(unknown.boxes, merged.boxes)))


def _without_rejected(found: Detections, sample: Sample, lesson: Lesson) -> Detections:
    """Drops the detections on the image's rejected crops, which then train as background."""
    rejected = lesson.rejected.get(sample.path)
    return found if rejected is None else found.select(_is_apart(found.boxes, rejected))


def _is_apart(boxes: Array, others: Array) -> Array:
    """Tells for each box whether it shows another object than every one of `others`."""
    return np.asarray(iou(boxes[:, None], others).max(1, initial=0) <= SAME_OBJECT_IOU)
