"""The stages of one open-world task. Each is skipped if its result is already in the folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from datasets.benchmark import is_custom
from datasets.open_world import Benchmark
from engine.build import build_model, require_scoring
from engine.checkpoint import FILE_NAME, Checkpoint, OptimizerState, load_checkpoint
from engine.checks import check_images, require_batches
from engine.config.open_world import Config
from engine.open_world.evaluate import evaluation_samples
from engine.open_world.exemplars import select_exemplars
from engine.open_world.geometry_maps import geometry_source
from engine.open_world.new_classes import cluster_superclasses, expand_class_heads
from engine.open_world.pseudo_labels import (
    add_pseudo_labels,
    given_file,
    given_proposals,
    make_proposals,
)
from engine.open_world.thresholds import fit_thresholds
from engine.run import claim, finished, remove_resume_files, training_record
from engine.runtime import Runtime
from engine.train import fit
from models.deformable_detr import DeformableDETR
from models.pretrained import load_pretrained
from util.config import to_flat_dict
from util.distributed import broadcast
from util.files import file_digest, read_lines, write_text
from util.process import is_main_process, log
from util.structures import UNGROUPED, ClassSplit, Sample, annotation_digest


def train_task(
    task: int,
    config: Config,
    flags: dict[str, Any],
    benchmark: Benchmark,
    start: Checkpoint[Config] | None,
    runtime: Runtime,
    folder: Path,
) -> Checkpoint[Config]:
    classes = benchmark.classes
    if is_custom(config.data.benchmark):  # the model has no place for later classes until they come
        classes = (start.classes if start else classes).extended(
            task - 1, classes, classes.introduced(task)
        )
    known, introduced = range(classes.known(task)), classes.introduced(task)
    # From here on, no object of a later task exists.
    samples = [sample.only(known) for sample in benchmark.train(task)]
    if claim(folder, task_identity(config, classes, task, samples, start)):
        return load_checkpoint(remove_resume_files(folder))

    # Whatever can be wrong with the inputs shows before any training.
    _check_batches(config, task)
    check_images(samples)
    check_images(evaluation_samples(benchmark, config, task))
    model, moments = starting_model(config, classes, task, samples, start, runtime)
    classes = model.classes
    from_authors = config.replay.replay_lists == "authors"
    exemplars = benchmark.authors_exemplars(task) if from_authors else None
    earlier = exemplars or earlier_exemplars(model, config, benchmark, task, start, runtime)
    replayed = [sample.only(known) for sample in benchmark.earlier_images(earlier, task)]
    check_images(replayed)
    everything = list({sample.id: sample for sample in samples + replayed}.values())
    log(f"{len(samples):,} training images, {len(known)} known classes ({len(introduced)} new)")

    # 1. Pseudo-labels
    proposals = given_proposals(samples, replayed, config, classes, task)
    if proposals is None:
        proposals = make_proposals(everything, config, model, task, runtime, folder)

    # 2. Training, with the labels of this task's classes alone
    current = add_pseudo_labels([s.only(introduced) for s in samples], proposals, classes, config)
    schedule = config.train if task == 1 else config.train_later
    moments = fit(
        model, current, config.images, schedule, config.run, runtime, folder, "train", moments
    )

    # 3. Exemplars
    listed = folder / "exemplars.txt"
    if broadcast(listed.exists()):
        exemplars = read_lines(listed)
    else:
        exemplars = exemplars or select_exemplars(model, current, earlier, task, config, runtime)
        if is_main_process():
            write_text(listed, "".join(f"{image_id}\n" for image_id in exemplars))

    # 4. Replay, with the labels of every known class
    labelled, kept = add_pseudo_labels(everything, proposals, classes, config), set(exemplars)
    replay = [sample for sample in labelled if sample.id in kept]
    if task > 1 and config.replay.replay and replay:
        moments = moments if config.replay.keep_moments else {}
        stage = config.train_replay, config.run, runtime, folder, "replay"
        moments = fit(model, replay, config.images, *stage, moments)

    # 5. Thresholds
    fit_thresholds(model, labelled, config, runtime)

    record = provenance(config, schedule.batch_size, samples, runtime)
    state = model.state_dict(), moments, replay, record
    return finished(Checkpoint(folder / FILE_NAME, config, flags, classes, task, *state))


def task_identity(
    config: Config,
    classes: ClassSplit,
    task: int,
    samples: list[Sample],
    start: Checkpoint[Config] | None,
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
    return settings | data | {"starting_weights": start and start.digest}


def _check_batches(config: Config, task: int) -> None:
    stages = {"": config.train}
    if task > 1:
        stages = {"later-": config.train_later, "replay-": config.train_replay}
    if config.pseudo.cue not in ("none", "features") and config.pseudo.pseudo_labels is None:
        stages["proposal-"] = config.train_proposals
    require_batches({f"{prefix}batch-size": own.batch_size for prefix, own in stages.items()})


def starting_model(
    config: Config,
    classes: ClassSplit,
    task: int,
    samples: list[Sample],
    start: Checkpoint[Config] | None,
    runtime: Runtime,
) -> tuple[DeformableDETR, OptimizerState]:
    """On its device, with the optimiser's moments. Its classes all have a superclass."""

    def filled(classes: ClassSplit) -> tuple[DeformableDETR, OptimizerState]:
        torch.manual_seed(config.run.seed)
        model = build_model(config, classes, task)
        require_scoring(model, config)
        if start is None:
            load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
            return model, {}
        fitting = expand_class_heads(start, model)
        fitting.load_into(model)
        return model, fitting.moments if config.replay.keep_moments else {}

    model, moments = filled(classes)
    if UNGROUPED in classes.superclasses:
        model, moments = filled(cluster_superclasses(classes, samples, model.backbone, runtime))
    runtime.place(model)
    return model, moments


def earlier_exemplars(
    model: DeformableDETR,
    config: Config,
    benchmark: Benchmark,
    task: int,
    start: Checkpoint[Config] | None,
    runtime: Runtime,
) -> list[str]:
    if start is None or task == 1:
        return []
    if start.exemplars is not None:
        return [sample.id for sample in start.exemplars]
    exemplars: list[str] = []
    for earlier in range(1, task):  # an official checkpoint comes without them
        samples = [s.only(benchmark.classes.introduced(earlier)) for s in benchmark.train(earlier)]
        check_images(samples)
        exemplars = select_exemplars(model, samples, exemplars, earlier, config, runtime)
    return exemplars


def provenance(
    config: Config, batch_size: int, samples: list[Sample], runtime: Runtime
) -> dict[str, Any]:
    file = None if config.pseudo.cue == "none" else config.pseudo.pseudo_labels
    return training_record(config, batch_size, samples, runtime) | {
        "cue": file or config.pseudo.cue,
        "geometry": "none" if file else geometry_source(config),
    }
