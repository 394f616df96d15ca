"""The stages of `--teach`: one task more, from any annotated images and a finished run.

With a general head, new classes are fitted in closed form and then train the lesson head alone.
Any other lesson trains the whole detector, and replays the exemplars.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datasets.benchmark import deterministic_subset
from datasets.open_world import Benchmark
from engine.build import restore_model
from engine.checkpoint import Checkpoint, OptimizerState
from engine.checks import check_images
from engine.config.open_world import Config
from engine.features import fit_statistics
from engine.open_world.closed_form import fit_prototypes
from engine.open_world.exemplars import earlier_exemplars, select_exemplars
from engine.open_world.lesson import Lesson, claim_lesson, trains_lesson_head
from engine.open_world.records import task_provenance
from engine.open_world.replay_images import store_exemplars, stored_exemplars
from engine.open_world.self_labels import (
    find_instances,
    label_new_classes,
    merge_objects,
    merge_repeated_images,
    outside_decoder,
    self_label,
    without_rejected_only,
)
from engine.open_world.task import initial_model
from engine.open_world.thresholds import fit_thresholds
from engine.preflight import preflight
from engine.run import Run
from engine.train import fit
from models.deformable_detr import DeformableDETR
from models.taught_detr import LessonDETR, PrototypeDETR
from util.process import log
from util.structures import (
    Sample,
    relabelled,
)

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
    labels = set(range(start.classes.unknown + 1)) - set(outside_decoder(earlier_model))
    taught = self_label(run, earlier_model, taught, sorted(labels), lesson)
    del earlier_model

    # 2. With a general head, the lesson's classes are fitted in closed form
    labelled = taught + others
    if isinstance(model, PrototypeDETR):
        if not start.task:  # a later lesson leaves them, since the trained classes' scores use them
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
    found, taught = find_instances(run, model, samples, lesson), outside_decoder(model)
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
