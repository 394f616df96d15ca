"""The stages of `--teach`: one task more, from any annotated images and a finished run.

Nobody has labelled the known objects of the lesson, nor the new objects of the exemplars, and
training would take both for background. So the detector labels them: the first before it learns
the new classes, and the second after. With `--epochs 0`, the new classes stay in closed form.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from datasets.benchmark import deterministic_subset
from datasets.open_world import Benchmark
from engine.build import restore_model
from engine.checkpoint import Checkpoint, OptimizerState
from engine.checks import check_images, image_digests
from engine.config.open_world import Config
from engine.features import fit_statistics
from engine.infer import infer, to_detections
from engine.open_world.closed_form import fit_prototypes
from engine.open_world.exemplars import earlier_exemplars, select_exemplars
from engine.open_world.lesson import Lesson, claim_lesson, trains_lesson_head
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
from models.taught_detr import LessonDETR, PrototypeDETR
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
SURE, DOUBTFUL = 0.5, 0.2  # the lowest probabilities of a found instance
IMAGES_PER_BACKGROUND = 4  # the lesson head's images with a taught class, for each without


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

    earlier_config = replace(
        config, model=replace(config.model, taught_by=start.config.model.taught_by)
    )
    earlier_model = restore_model(start, earlier_config, run.runtime.device)
    run.runtime.place(earlier_model)
    replayed = exemplars_to_replay(run, start, earlier_model, benchmark)
    replayed = relabelled(replayed, start.classes, lesson.classes)
    model, state = initial_model(run, lesson.classes, lesson.task, lesson.samples)
    if not config.train_later.is_empty:
        preflight(run, model, lesson.samples, config.train_later)
    names = ", ".join(lesson.classes.names[label] for label in lesson.labels)
    log(f"teaching {names}, with {len(replayed):,} exemplars")

    # 1. The earlier detector labels the objects that it was trained on, and its unknowns
    taught, others = merge_repeated_images(lesson, replayed)
    labels = set(range(start.classes.unknown + 1)) - set(_outside_decoder(earlier_model))
    taught = self_label(run, earlier_model, taught, sorted(labels), lesson)
    del earlier_model

    # 2. With a general head, the lesson's classes are fitted in closed form
    labelled = taught + others
    if isinstance(model, PrototypeDETR):
        fit_statistics(run, model, labelled)
        fit_prototypes(run, model, labelled, lesson.labels, lesson.rejected_crops)

    # 3. Training
    if isinstance(model, LessonDETR) and trains_lesson_head(lesson, config, start):
        labelled = train_lesson_head(run, model, labelled, lesson)
    elif not config.train_later.is_empty:
        labelled, state = train_detector(run, model, state, taught, others, lesson, bool(replayed))

    # 4. Exemplars
    ids, candidates = [sample.id for sample in replayed], labelled[: len(taught)]
    kept = set(select_exemplars(run, model, candidates, lesson.labels, ids, lesson.task))
    exemplars = [sample for sample in labelled if sample.id in kept]
    if not config.replay.replay:  # later lessons may still replay the earlier ones
        exemplars = relabelled(start.exemplars or [], start.classes, lesson.classes) + exemplars

    source = {"cue": "the earlier detector", "geometry": "none", "taught": lesson.path.name}
    return run.finish(
        model,
        model.classes,
        lesson.task,
        samples=lesson.samples,
        batch_size=config.train_later.batch_size,
        optimizer_state=state,
        exemplars=store_exemplars(run, exemplars),
        provenance=task_provenance(run, lesson.task, is_lesson=True) | source,
    )


def train_lesson_head(
    run: Run[Config], model: LessonDETR, samples: list[Sample], lesson: Lesson
) -> list[Sample]:
    """Trains the lesson head alone, and returns `samples` with the instances that were found."""
    found, taught = find_instances(run, model, samples, lesson), _outside_decoder(model)
    known = [sample.only(range(model.known)) for sample in samples]
    labelled = [merge_objects(*pair, lesson.classes) for pair in zip(known, found, strict=True)]
    showing = [sample for sample in labelled if np.isin(sample.labels, taught).any()]
    background = [sample for sample in labelled if not np.isin(sample.labels, taught).any()]
    background = deterministic_subset(background, len(showing) // IMAGES_PER_BACKGROUND)
    model.train_lesson_head_alone()
    fit(model, showing + background, run.config.train_later, run, "train")
    return [merge_objects(*pair, lesson.classes) for pair in zip(samples, found, strict=True)]


def train_detector(
    run: Run[Config],
    model: DeformableDETR,
    state: OptimizerState,
    taught: list[Sample],
    others: list[Sample],
    lesson: Lesson,
    replays: bool,
) -> tuple[list[Sample], OptimizerState]:
    """Trains on the lesson's images `taught`, and then also on the exemplars `others`.

    Returns both with the instances of the new classes that were found, and the optimiser's state.
    """
    config, labelled = run.config, taught + others
    if isinstance(model, PrototypeDETR):
        found = find_instances(run, model, labelled, lesson)
        labelled = [
            merge_objects(*pair, lesson.classes) for pair in zip(labelled, found, strict=True)
        ]
    named = without_rejected_only(labelled[: len(taught)], lesson)
    state = fit(model, named, config.train_later, run, "train", optimizer_state=state)
    if not isinstance(model, PrototypeDETR):  # only now can it find the new classes
        labelled = label_new_classes(run, model, named, labelled, lesson)
    if replays:
        state = fit(model, labelled, config.train_replay, run, "replay", optimizer_state=state)
    fit_thresholds(run, model, labelled)
    return labelled, state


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


def _outside_decoder(model: DeformableDETR) -> list[int]:
    """Returns the known classes that a prototype or the lesson head finds."""
    if not isinstance(model, PrototypeDETR):
        return []
    return [label for label in range(model.known) if not model.is_trained[label]]


def find_instances(
    run: Run[Config], model: PrototypeDETR, samples: list[Sample], lesson: Lesson
) -> list[Sample]:
    """Returns the images with only the model's boxes of the classes outside its decoder.

    Training would take those objects for background. A doubtful one is labelled unknown.
    """

    def find(batch: Batch, group: Sequence[Sample]) -> list[Sample]:
        (found,) = to_detections(model.detect_taught(batch), group, model.classes)
        found = _without_rejected(found.select(found.scores >= DOUBTFUL), group[0], lesson)
        labels = np.where(found.scores >= SURE, found.labels, model.classes.unknown)
        return [group[0].with_objects(found.boxes, labels)]

    if not _outside_decoder(model):
        return [sample.select(slice(0)) for sample in samples]
    model.eval()
    return _labelled_once(
        run, lambda: infer(find, samples, run, "searching", batching="alone"), samples
    )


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
    """Returns the sample with the detections merged in, under the labels of `classes`."""
    detected = sample.with_objects(found.boxes.clip(0, sample.size * 2), found.labels)
    (detected,) = relabelled([detected], found.classes, classes)
    return merge_objects(sample, detected, classes)


def merge_objects(sample: Sample, detected: Sample, classes: ClassSplit) -> Sample:
    """Returns the sample with the detected objects that lie on none of its known ones.

    Its unknown boxes, which are pseudo-labels, give way to those objects.
    """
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
