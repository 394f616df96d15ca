"""The stages of one open-world task. Each is skipped if its result is already in the folder."""

from functools import partial
from pathlib import Path

import torch

from datasets.open_world import Benchmark
from engine.build import build_model, require_scoring
from engine.checkpoint import Checkpoint, OptimizerState
from engine.checks import check_images, require_batches
from engine.config.open_world import Config
from engine.open_world.closed_form import fit_prototypes
from engine.open_world.evaluation_set import EvaluationSet
from engine.open_world.exemplars import earlier_exemplars, select_exemplars
from engine.open_world.monitor import metric_curves, work_after_training
from engine.open_world.new_classes import cluster_superclasses, expand_class_heads
from engine.open_world.pseudo_labels import (
    add_pseudo_labels,
    given_proposals,
    make_proposals,
)
from engine.open_world.records import task_identity, task_provenance
from engine.open_world.replay_images import replay_images, store_exemplars
from engine.open_world.thresholds import fit_thresholds
from engine.preflight import preflight
from engine.run import Run, once
from engine.train import fit
from models.deformable_detr import DeformableDETR
from models.general_detr import GeneralDETR
from models.pretrained import load_pretrained
from models.taught_detr import PrototypeDETR
from util.errors import UserError
from util.files import write_text
from util.process import log
from util.structures import UNGROUPED, ClassSplit, Sample


def train_task(
    run: Run[Config], benchmark: Benchmark, task: int, test_set: EvaluationSet
) -> Checkpoint[Config]:
    """Trains one task of the benchmark, and returns its checkpoint. `test_set` is only plotted."""
    config = run.config
    classes = benchmark.classes_for(task, run.start.classes if run.start else None)
    known, introduced = range(classes.known(task)), classes.introduced(task)
    # From here on, no object of a later task exists.
    samples = [sample.only(known) for sample in benchmark.train(task)]
    if summary := benchmark.summary():
        log(summary)
    identity = task_identity(config, classes, task, samples) | benchmark.identity()
    if done := run.claim(identity, samples):
        return done

    # Whatever can be wrong with the inputs shows before any training.
    _check_batches(config, task)
    model, state = initial_model(run, classes, task, samples)
    classes = model.classes  # each now has a superclass
    authors = benchmark.authors_exemplars(task) if config.replay.replay_lists == "authors" else []
    earlier = authors or earlier_exemplars(run, model, benchmark, task)
    replayed = [sample.only(known) for sample in replay_images(run, benchmark, earlier, task)]
    check_images(replayed)
    schedule = config.train if task == 1 else config.train_later
    preflight(run, model, samples, schedule, extra_boxes=config.pseudo.pseudo_count)
    log(f"{len(samples):,} training images, {len(known)} known classes ({len(introduced)} new)")

    # The protocol gives earlier classes' boxes only in the images on the replay list.
    new = [sample.only(introduced) for sample in samples]

    # 1. Pseudo-labels
    proposals = given_proposals(new, replayed, config, classes, task)
    if proposals is None:
        proposals = make_proposals(run, model, _one_for_each_id(new + replayed), task)

    # 2. Training, with the labels of this task's classes alone
    current = add_pseudo_labels(new, proposals, classes, config)
    curves = partial(metric_curves, run, model, test_set, task)
    later = work_after_training(
        config, task, len(new), len(introduced), len(replayed), len(test_set.samples)
    )
    state = fit(
        model,
        current,
        schedule,
        run,
        "train",
        optimizer_state=state,
        evaluate=curves,
        later_images=later,
    )

    # 3. Exemplars
    def select() -> list[str]:
        return authors or select_exemplars(run, model, current, introduced, earlier, task)

    listed = once(run.folder / "exemplars.txt", select, _write_lines)
    kept = set(listed.read_text("utf-8", "surrogateescape").split("\n"))
    exemplars = [sample for sample in _one_for_each_id(samples + replayed) if sample.id in kept]
    exemplars = add_pseudo_labels(exemplars, proposals, classes, config)

    # 4. Replay, with the labels of every known class
    if task > 1 and config.replay.replay and exemplars:
        state = state if config.replay.keep_moments else OptimizerState()
        state = fit(
            model,
            exemplars,
            config.train_replay,
            run,
            "replay",
            optimizer_state=state,
            evaluate=curves,
        )

    # 5. Prototypes and thresholds, on images in which every known object is labelled
    labelled = exemplars if task > 1 and exemplars else current
    if schedule.is_empty and isinstance(model, PrototypeDETR):
        fit_prototypes(run, model, labelled, introduced)
    fit_thresholds(run, model, labelled)

    return run.finish(
        model,
        classes,
        task,
        samples=samples,
        batch_size=schedule.batch_size,
        optimizer_state=state,
        exemplars=store_exemplars(run, exemplars),
        provenance=task_provenance(run, task),
    )


def initial_model(
    run: Run[Config], classes: ClassSplit, task: int, samples: list[Sample]
) -> tuple[DeformableDETR, OptimizerState]:
    """Returns the model that a task starts with, on its device, and the optimiser's state.

    Classes that lack a superclass get one, by clustering their objects in `samples`.
    """
    config = run.config
    schedule = config.train if task == 1 else config.train_later
    if schedule.is_empty and not config.model.has_general_head:
        raise UserError("only a detector with a --general-head learns in 0 epochs; raise --epochs")

    def build(classes: ClassSplit) -> tuple[DeformableDETR, OptimizerState]:
        torch.manual_seed(config.run.seed)
        model = build_model(config, classes, task)
        require_scoring(model, config)
        if run.start is None:
            load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
            if isinstance(model, GeneralDETR):
                model.load_general_head()
            return model, OptimizerState()
        expanded = expand_class_heads(run.start, model)
        expanded.load_into(model)
        return model, expanded.optimizer_state if config.replay.keep_moments else OptimizerState()

    model, state = build(classes)
    if UNGROUPED in classes.superclasses:
        model, state = build(cluster_superclasses(classes, samples, model.backbone, run.runtime))
    run.runtime.place(model)
    return model, state


def _check_batches(config: Config, task: int) -> None:
    stages = {"": config.train}
    if task > 1:
        stages = {"later-": config.train_later, "replay-": config.train_replay}
    if config.pseudo.trains_proposal_network:
        stages["proposal-"] = config.train_proposals
    require_batches({f"{prefix}batch-size": stages[prefix].batch_size for prefix in stages})


def _one_for_each_id(samples: list[Sample]) -> list[Sample]:
    """Returns the last sample of each id."""
    return list({sample.id: sample for sample in samples}.values())


def _write_lines(path: Path, lines: list[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in lines))
