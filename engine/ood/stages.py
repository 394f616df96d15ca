"""The three stages of iOD and of OCA. Each leaves a checkpoint, which is then evaluated: the last
one in the run's folder, and the others in `stage<N>/` inside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from datasets.benchmark import deterministic_subset
from datasets.staged import StagedBenchmark, host_of
from engine.build import build_host, take_weights
from engine.checkpoint import FILE_NAME, Checkpoint, load_ood_checkpoint
from engine.checks import check_images, require_batches
from engine.config.ood import OodConfig, training_settings
from engine.ood.iod import WarpStep
from engine.ood.oca import OcaInputs
from engine.ood.thresholds import fit_confidence
from engine.run import claim, remove_resume_files, training_record
from engine.runtime import Runtime
from engine.train import Source, fit
from models.iod import IOD
from models.oca import OCA
from util.distributed import barrier, broadcast
from util.errors import UserError
from util.process import is_main_process, log
from util.structures import Sample, annotation_digest, relocated

THRESHOLD_IMAGES = 200
FLAGS = {1: "batch-size", 2: "second-batch-size", 3: "third-batch-size"}


def planned_stages(config: OodConfig, start: Checkpoint[OodConfig] | None) -> list[int]:
    wanted = [True, config.vocabulary.rkd, config.vocabulary.pis]
    if host_of(config.data.benchmark) == "iod":
        wanted = [True, True, config.incremental.rehearsal != "none"]
    done = start.task if start else 0
    stages = [stage for stage in range(done + 1, 4) if wanted[stage - 1]]
    if start and not stages:
        raise UserError(
            f"no stage is left after {start.path}; add --eval, or pass an earlier stage's folder"
        )
    return stages


def _iod_stage(
    model: IOD,
    config: OodConfig,
    benchmark: StagedBenchmark,
    stored: list[Sample],
    runtime: Runtime,
    folder: Path,
) -> tuple[list[Sample], list[Sample]]:
    """The images that it trained on, and the image store after it."""
    stage, own = model.stage, config.incremental
    stores = WarpStep(model, stored, config, runtime) if stage < 3 else None
    if stage < 3:
        samples = benchmark.train(stage)
    else:
        samples = benchmark.rehearsal(own.stored_images) if own.rehearsal == "fresh" else stored
    if stage == 2 and own.distil:
        model.keep_teacher()
    place = runtime, folder, f"stage{stage}"
    fit(model, samples, config.images, config.schedule(stage), config.run, *place, None, stores)
    return samples, stores.images if stores else stored


def _oca_stage(
    model: OCA, config: OodConfig, guide: OcaInputs, runtime: Runtime, folder: Path
) -> list[Sample]:
    stage, own = model.stage, config.vocabulary
    samples = boxed = guide.benchmark.train(1)
    captioned = None
    if stage > 1:
        samples, tagged = guide.prepare(model, folder / "stages" / "regions.pt")
    if stage == 3:
        captioned = Source(tagged, config.images.scaled(own.caption_scale), own.caption_batch)
    place = runtime, folder, f"stage{stage}"
    schedule = config.schedule(stage)
    fit(model, samples, config.images, schedule, config.run, *place, captioned=captioned)
    return boxed


def train_stages(
    config: OodConfig,
    flags: dict[str, Any],
    benchmark: StagedBenchmark,
    start: Checkpoint[OodConfig] | None,
    runtime: Runtime,
    folder: Path,
) -> Iterator[Checkpoint[OodConfig]]:
    stages, classes = planned_stages(config, start), benchmark.classes
    paths = {stage: folder / f"stage{stage}" / FILE_NAME for stage in stages[:-1]}
    paths[stages[-1]] = folder / FILE_NAME
    guide = OcaInputs(config, benchmark, runtime) if host_of(benchmark.name) == "oca" else None
    images = guide.images if guide else benchmark.pool
    identity = training_settings(config) | {"training_annotations": annotation_digest(images)}
    identity |= (guide.identity if guide else {}) | {"starting_weights": start and start.digest}
    if claim(folder, identity):
        paths = {stage: path for stage, path in paths.items() if broadcast(path.exists())}
    batches = {FLAGS[stage]: config.schedule(stage).batch_size for stage in stages}
    if guide and 3 in stages:
        batches["caption-batch"] = config.vocabulary.caption_batch
    require_batches(batches)
    if guide and start and start.provenance["encoder"] != guide.vectors.encoder:
        raise UserError(
            f"{start.path} learnt vectors of {start.provenance['encoder']}, not of "
            f"{guide.vectors.encoder}; pass the same --encoder or --class-vectors"
        )
    check_images(images)
    if guide and is_main_process() and not (folder / "class_vectors.npz").exists():
        guide.vectors.save(folder / "class_vectors.npz")

    for stage, path in paths.items():
        if not broadcast(path.exists()):
            log(f"stage {stage}")
            torch.manual_seed(config.run.seed)
            model = build_host(
                config, classes, torch.from_numpy(guide.vectors.vectors) if guide else None
            )
            take_weights(model, start, config)
            runtime.place(model)
            model.set_stage(stage)
            stored = relocated((start and start.exemplars) or [], images)
            check_images(stored)
            if isinstance(model, IOD):
                samples, stored = _iod_stage(model, config, benchmark, stored, runtime, folder)
            elif guide:
                samples = _oca_stage(model, config, guide, runtime, folder)
            fit_confidence(
                model, deterministic_subset(samples, THRESHOLD_IMAGES), classes, config, runtime
            )
            if is_main_process():
                batch_size = config.schedule(stage).batch_size
                record = training_record(config, batch_size, samples, runtime)
                record |= {"encoder": guide.vectors.encoder} if guide else {}
                weights = model.state_dict()
                Checkpoint(path, config, flags, classes, stage, weights, {}, stored, record).save()
            barrier()
        yield (start := load_ood_checkpoint(path))
    remove_resume_files(folder)
