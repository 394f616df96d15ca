"""The stages of one open-world task. Each is skipped if its result is already in the folder."""

from dataclasses import asdict
from typing import Any

import torch

from datasets.benchmark import is_custom
from datasets.open_world import Benchmark
from engine.build import build_model, require_scoring
from engine.checkpoint import Checkpoint, OptimizerState
from engine.checks import check_images, require_batches
from engine.config.open_world import Config
from engine.open_world.evaluate import evaluation_samples
from engine.open_world.exemplars import earlier_exemplars, select_exemplars
from engine.open_world.geometry_maps import geometry_source
from engine.open_world.new_classes import cluster_superclasses, expand_class_heads
from engine.open_world.pseudo_labels import (
    add_pseudo_labels,
    given_file,
    given_proposals,
    make_proposals,
)
from engine.open_world.thresholds import fit_thresholds
from engine.run import Run, once
from engine.train import fit
from models.deformable_detr import DeformableDETR
from models.pretrained import load_pretrained
from util.config import to_flat_dict
from util.distributed import broadcast
from util.files import file_digest, read_lines, write_text
from util.process import is_main_process, log
from util.structures import UNGROUPED, ClassSplit, Sample, annotation_digest


def train_task(run: Run[Config], benchmark: Benchmark, task: int) -> Checkpoint[Config]:
    """Trains one task of the benchmark, and returns its checkpoint."""
    config, classes = run.config, benchmark.classes
    if is_custom(config.data.benchmark):  # the model has no place for later classes until they come
        earlier_classes = run.start.classes if run.start else classes
        classes = earlier_classes.extended(task - 1, classes, classes.introduced(task))
    known, introduced = range(classes.known(task)), classes.introduced(task)
    # From here on, no object of a later task exists.
    samples = [sample.only(known) for sample in benchmark.train(task)]
    if done := run.claim(task_identity(config, classes, task, samples)):
        return done

    # Whatever can be wrong with the inputs shows before any training.
    _check_batches(config, task)
    check_images(samples)
    check_images(evaluation_samples(benchmark, config, task))
    model, state = initial_model(run, classes, task, samples)
    classes = model.classes
    authors = benchmark.authors_exemplars(task) if config.replay.replay_lists == "authors" else []
    earlier = authors or earlier_exemplars(run, model, benchmark, task)
    replayed = [sample.only(known) for sample in benchmark.earlier_images(earlier, task)]
    check_images(replayed)
    everything = list({sample.id: sample for sample in samples + replayed}.values())
    log(f"{len(samples):,} training images, {len(known)} known classes ({len(introduced)} new)")

    # 1. Pseudo-labels
    proposals = given_proposals(samples, replayed, config, classes, task)
    if proposals is None:
        proposals = make_proposals(run, model, everything, task)

    # 2. Training, with the labels of this task's classes alone
    current = add_pseudo_labels([s.only(introduced) for s in samples], proposals, classes, config)
    schedule = config.train if task == 1 else config.train_later
    state = fit(model, current, schedule, run, "train", optimizer_state=state)

    # 3. Exemplars
    listed = once(
        run.folder / "exemplars.txt",
        make=lambda: authors or select_exemplars(run, model, current, earlier, task),
        write=lambda path, ids: write_text(path, "".join(f"{image_id}\n" for image_id in ids)),
    )
    kept = set(read_lines(listed))

    # 4. Replay, with the labels of every known class
    labelled = add_pseudo_labels(everything, proposals, classes, config)
    exemplars = [sample for sample in labelled if sample.id in kept]
    if task > 1 and config.replay.replay and exemplars:
        state = state if config.replay.keep_moments else {}
        state = fit(model, exemplars, config.train_replay, run, "replay", optimizer_state=state)

    # 5. Thresholds
    fit_thresholds(run, model, labelled)

    return run.finish(
        model,
        classes,
        task,
        samples=samples,
        batch_size=schedule.batch_size,
        optimizer_state=state,
        exemplars=exemplars,
        provenance=_pseudo_label_source(config),
    )


def task_identity(
    config: Config, classes: ClassSplit, task: int, samples: list[Sample]
) -> dict[str, Any]:
    """All that decides the weights. The data may move, and be evaluated in other ways."""
    free = {"data", *asdict(config.evaluation)}
    if task == 1:
        free |= {stage + name for stage in ("later_", "replay_") for name in asdict(config.train)}
        free.add("replay")
    else:
        free |= set(asdict(config.train))
    settings = {name: value for name, value in to_flat_dict(config).items() if name not in free}
    if is_custom(config.data.benchmark):
        settings["benchmark"] = "your own"
    known = classes.known(task)
    data: dict[str, Any] = {"training_annotations": annotation_digest(samples)}
    data["classes"] = [*classes.names[:known]]
    data["superclasses"] = [*classes.superclasses[:known]]
    if (file := given_file(config, task)) and broadcast(file.exists()):  # a finished run needs none
        data["pseudo_label_digest"] = broadcast(file_digest(file)[:16] if is_main_process() else "")
    return settings | data


def _check_batches(config: Config, task: int) -> None:
    stages = {"": config.train}
    if task > 1:
        stages = {"later-": config.train_later, "replay-": config.train_replay}
    if config.pseudo.cue not in ("none", "features") and config.pseudo.pseudo_labels is None:
        stages["proposal-"] = config.train_proposals
    require_batches({f"{prefix}batch-size": own.batch_size for prefix, own in stages.items()})


def initial_model(
    run: Run[Config], classes: ClassSplit, task: int, samples: list[Sample]
) -> tuple[DeformableDETR, OptimizerState]:
    """On its device, with the optimiser's moments. Its classes all have a superclass."""
    config, start, runtime = run.config, run.start, run.runtime

    def filled(classes: ClassSplit) -> tuple[DeformableDETR, OptimizerState]:
        torch.manual_seed(config.run.seed)
        model = build_model(config, classes, task)
        require_scoring(model, config)
        if start is None:
            load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
            return model, {}
        fitting = expand_class_heads(start, model)
        fitting.load_into(model)
        return model, fitting.optimizer_state if config.replay.keep_moments else {}

    model, moments = filled(classes)
    if UNGROUPED in classes.superclasses:
        model, moments = filled(cluster_superclasses(classes, samples, model.backbone, runtime))
    runtime.place(model)
    return model, moments


def _pseudo_label_source(config: Config) -> dict[str, str]:
    file = None if config.pseudo.cue == "none" else config.pseudo.pseudo_labels
    return {
        "cue": file or config.pseudo.cue,
        "geometry": "none" if file else geometry_source(config),
    }
