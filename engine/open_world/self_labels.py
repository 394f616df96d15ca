"""Labels the objects that a lesson's images and the exemplars have no boxes for.

Nobody has labelled the known objects of the lesson, nor the new objects of the exemplars, and
training would take both for background. So the detector labels them itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from engine.checks import image_digests
from engine.config.open_world import Config
from engine.infer import infer, to_detections
from engine.open_world.lesson import Lesson
from engine.open_world.thresholds import fit_thresholds
from engine.predictions import postprocess, predict_detections
from engine.run import Run, once
from engine.storage import load, save
from models.deformable_detr import DeformableDETR
from models.taught_detr import PrototypeDETR
from util.batch import Batch
from util.boxes import iou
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


def outside_decoder(model: DeformableDETR) -> list[int]:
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

    if not outside_decoder(model):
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
