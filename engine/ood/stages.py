"""The three stages of iOD and of OCA. Each leaves a checkpoint, which is then evaluated: the last
one in the run's folder, and the others in `stage<N>/` inside it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from datasets.benchmark import deterministic_subset
from datasets.loader import TaggedImages
from datasets.staged import StagedBenchmark, host_of
from engine.build import build_host, take_weights
from engine.checkpoint import FILE_NAME, Checkpoint
from engine.checks import check_images, require_batches
from engine.config.ood import OodConfig, training_settings
from engine.ood.iod import WarpStep
from engine.ood.oca import OcaInputs
from engine.ood.thresholds import fit_confidence
from engine.run import Run, once
from engine.train import fit
from models.iod import IOD
from models.oca import OCA
from util.distributed import broadcast
from util.errors import UserError
from util.process import log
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
    run: Run[OodConfig], model: IOD, benchmark: StagedBenchmark, stored: list[Sample]
) -> tuple[list[Sample], list[Sample]]:
    """The images that it trained on, and the image store after it."""
    stage, own = model.stage, run.config.incremental
    stores = WarpStep(model, stored, run.config, run.runtime) if stage < 3 else None
    if stage < 3:
        samples = benchmark.train(stage)
    else:
        samples = benchmark.rehearsal(own.stored_images) if own.rehearsal == "fresh" else stored
    if stage == 2 and own.distil:
        model.keep_teacher()
    fit(model, samples, run.config.schedule(stage), run, f"stage{stage}", before_step=stores)
    return samples, stores.images if stores else stored


def _oca_stage(run: Run[OodConfig], model: OCA, guide: OcaInputs) -> list[Sample]:
    stage, config = model.stage, run.config
    samples = boxed = guide.benchmark.train(1)
    tagged = None
    if stage > 1:
        samples, with_tags = guide.prepare(model, run.folder / "stages" / "regions.pt")
    if stage == 3:
        images = config.images.scaled(config.vocabulary.caption_scale)
        tagged = TaggedImages(with_tags, images, config.vocabulary.caption_batch)
    fit(model, samples, config.schedule(stage), run, f"stage{stage}", tagged=tagged)
    return boxed


def _train_stage(
    run: Run[OodConfig], benchmark: StagedBenchmark, guide: OcaInputs | None, stage: int, path: Path
) -> Checkpoint[OodConfig]:
    """Trains one stage from `run.start`, and saves its checkpoint to `path`."""
    config, start, classes = run.config, run.start, benchmark.classes
    log(f"stage {stage}")
    torch.manual_seed(config.run.seed)
    model = build_host(config, classes, torch.from_numpy(guide.vectors.vectors) if guide else None)
    take_weights(model, start, config)
    run.runtime.place(model)
    model.set_stage(stage)
    stored = relocated((start and start.exemplars) or [], benchmark.pool)
    check_images(stored)
    if isinstance(model, IOD):
        samples, stored = _iod_stage(run, model, benchmark, stored)
    elif guide:
        samples = _oca_stage(run, model, guide)
    fit_confidence(run, model, deterministic_subset(samples, THRESHOLD_IMAGES), classes)
    return run.finish(
        model,
        classes,
        stage,
        samples=samples,
        batch_size=config.schedule(stage).batch_size,
        exemplars=stored,
        provenance={"encoder": guide.vectors.encoder} if guide else {},
        path=path,
    )


def train_stages(
    run: Run[OodConfig], benchmark: StagedBenchmark
) -> Iterator[Checkpoint[OodConfig]]:
    """Trains the stages that are left after `run.start`, and yields each one's checkpoint."""
    config, start, folder = run.config, run.start, run.folder
    stages = planned_stages(config, start)
    paths = {stage: folder / f"stage{stage}" / FILE_NAME for stage in stages[:-1]}
    paths[stages[-1]] = folder / FILE_NAME
    guide = OcaInputs(run, benchmark) if host_of(benchmark.name) == "oca" else None
    images = guide.images if guide else benchmark.pool
    identity = training_settings(config) | {"training_annotations": annotation_digest(images)}
    if run.claim(identity | (guide.identity if guide else {})):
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
    if guide:
        once(folder / "class_vectors.npz", lambda: guide.vectors, lambda path, v: v.save(path))

    for stage, path in paths.items():
        checkpoint = run.finished(path) or _train_stage(run, benchmark, guide, stage, path)
        yield checkpoint
        run = replace(run, start=checkpoint)
