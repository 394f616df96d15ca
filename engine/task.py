"""The stages of one open-world task. Each is skipped if its result is already in the folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from datasets.open_world import Benchmark
from datasets.voc import read_ids
from engine.build import build_model, require_scoring
from engine.calibration import calibrate
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.checks import check_images
from engine.config import Config
from engine.devices import Hardware
from engine.maps import geometry_source
from engine.pseudo_labelling import add_pseudo_labels, given_proposals, make_proposals
from engine.replay import select_exemplars
from engine.report import evaluation_samples
from engine.run_folder import claim, tidy, training_record
from engine.train import fit
from models.backbone import load_pretrained
from models.deformable_detr import DeformableDETR
from util.config import to_flat_dict
from util.distributed import agreed, world_size
from util.errors import UserError
from util.files import write_text
from util.process import is_first, say
from util.structures import Sample, annotation_digest


def train_task(
    task: int,
    config: Config,
    flags: dict[str, Any],
    benchmark: Benchmark,
    start: Checkpoint[Config] | None,
    hardware: Hardware,
    folder: Path,
) -> Checkpoint[Config]:
    classes = benchmark.classes
    known, introduced = range(classes.known(task)), classes.introduced(task)
    # From here on, no object of a later task exists.
    samples = [sample.only(known) for sample in benchmark.train(task)]
    claim(folder, _identity(config, task, samples, start))
    if agreed((folder / FILE_NAME).exists()):
        say(f"{folder} is already trained")
        return load_checkpoint(tidy(folder))

    # Whatever can be wrong with the inputs shows before any training.
    _check_batches(config, task)
    check_images(samples)
    check_images(evaluation_samples(benchmark, config, task))
    model = _starting_model(config, benchmark, task, start).to(hardware.device)
    from_authors = config.replay.replay_lists == "authors"
    exemplars = benchmark.authors_exemplars(task) if from_authors else None
    earlier = exemplars or _earlier_exemplars(model, config, benchmark, task, start, hardware)
    replayed = [sample.only(known) for sample in benchmark.earlier_images(earlier, task)]
    check_images(replayed)
    everything = list({sample.id: sample for sample in samples + replayed}.values())
    say(f"{len(samples):,} training images, {len(known)} known classes ({len(introduced)} new)")

    # 1. Pseudo-labels
    proposals = given_proposals(samples, replayed, config, classes, task)
    if proposals is None:
        proposals = make_proposals(everything, config, classes, task, hardware, folder)

    # 2. Training, with the labels of this task's classes alone
    current = add_pseudo_labels([s.only(introduced) for s in samples], proposals, classes, config)
    schedule = config.train if task == 1 else config.train_later
    moments = start.moments if start and config.replay.keep_moments else {}
    moments = fit(
        model, current, config.images, schedule, config.run, hardware, folder, "train", moments
    )

    # 3. Exemplars
    listed = folder / "exemplars.txt"
    if agreed(listed.exists()):
        exemplars = read_ids(listed)
    else:
        exemplars = exemplars or select_exemplars(model, current, earlier, task, config, hardware)
        if is_first():
            write_text(listed, "".join(f"{image_id}\n" for image_id in exemplars))

    # 4. Replay, with the labels of every known class
    labelled, kept = add_pseudo_labels(everything, proposals, classes, config), set(exemplars)
    replay = [sample for sample in labelled if sample.id in kept]
    if task > 1 and config.replay.replay and replay:
        moments = moments if config.replay.keep_moments else {}
        stage = config.train_replay, config.run, hardware, folder, "replay"
        moments = fit(model, replay, config.images, *stage, moments)

    # 5. Thresholds
    calibrate(model, labelled, config, hardware)

    if is_first():
        provenance = _provenance(config, schedule.batch_size, samples, hardware)
        state = model.state_dict(), moments, exemplars, provenance
        Checkpoint(folder / FILE_NAME, config, flags, classes, task, *state).save()
    return load_checkpoint(tidy(folder))


def _identity(
    config: Config, task: int, samples: list[Sample], start: Checkpoint[Config] | None
) -> dict[str, Any]:
    """All that decides the weights. The data may move, and be evaluated in other ways."""
    free = {"data", *asdict(config.evaluation)}
    if task == 1:
        free |= {stage + name for stage in ("later_", "replay_") for name in asdict(config.train)}
        free.add("replay")
    else:
        free |= set(asdict(config.train))
    settings = {name: value for name, value in to_flat_dict(config).items() if name not in free}
    data = {"training_annotations": annotation_digest(samples)}
    return settings | data | {"starting_weights": start and start.digest}


def _check_batches(config: Config, task: int) -> None:
    stages = {"": config.train}
    if task > 1:
        stages = {"later-": config.train_later, "replay-": config.train_replay}
    if config.pseudo.cue != "none" and config.pseudo.pseudo_labels is None:
        stages["proposal-"] = config.train_proposals
    for prefix, schedule in stages.items():
        if schedule.batch_size < world_size():
            raise UserError(
                f"--{prefix}batch-size is {schedule.batch_size}, too few images for "
                f"{world_size()} processes; raise it, or start fewer"
            )


def _starting_model(
    config: Config, benchmark: Benchmark, task: int, start: Checkpoint[Config] | None
) -> DeformableDETR:
    torch.manual_seed(config.run.seed)
    model = build_model(config, benchmark.classes, task)
    require_scoring(model, config)
    if start:
        start.fill(model)
    else:
        load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
    return model


def _earlier_exemplars(
    model: DeformableDETR,
    config: Config,
    benchmark: Benchmark,
    task: int,
    start: Checkpoint[Config] | None,
    hardware: Hardware,
) -> list[str]:
    if start is None or task == 1:
        return []
    if start.exemplars is not None:
        return start.exemplars
    exemplars: list[str] = []
    for earlier in range(1, task):  # an official checkpoint comes without them
        samples = [s.only(benchmark.classes.introduced(earlier)) for s in benchmark.train(earlier)]
        check_images(samples)
        exemplars = select_exemplars(model, samples, exemplars, earlier, config, hardware)
    return exemplars


def _provenance(
    config: Config, batch_size: int, samples: list[Sample], hardware: Hardware
) -> dict[str, Any]:
    file = None if config.pseudo.cue == "none" else config.pseudo.pseudo_labels
    return training_record(config.run, batch_size, samples, hardware) | {
        "backbone_weights": config.model.backbone_weights,
        "cue": file or config.pseudo.cue,
        "geometry": "none" if file else geometry_source(config),
    }
