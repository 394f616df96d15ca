"""The three-stage loop that iOD and OCA share.

Each stage leaves a checkpoint: the last one in the run's folder, and the others in `stage<N>/`.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from datasets.benchmark import deterministic_subset
from datasets.staged import StagedBenchmark
from engine.build import take_weights
from engine.checkpoint import FILE_NAME, Checkpoint
from engine.checks import require_batches
from engine.config.ood import OodConfig, training_settings
from engine.image_copies import copy_images
from engine.ood.detect import detect_all
from engine.ood.thresholds import fit_theta
from engine.run import Run
from util.errors import UserError
from util.process import log
from util.structures import Sample, annotation_digest

THRESHOLD_IMAGES = 200
BATCH_FLAGS = {1: "batch-size", 2: "second-batch-size", 3: "third-batch-size"}


class StageResult(NamedTuple):
    """Holds what a stage's checkpoint records besides its weights."""

    samples: list[Sample]  # the images that it trained on, with their ground-truth boxes
    exemplars: list[Sample]  # the images that a later stage replays
    provenance: dict[str, Any]


class Host(Protocol):
    """Trains the detector that SR-VAE is plugged into: iOD or OCA."""

    benchmark: StagedBenchmark
    images: list[Sample]  # all that any stage may train on
    stages: list[int]  # those of 1, 2 and 3 that the settings leave on
    identity: dict[str, Any]  # its other inputs that decide the weights

    def build_model(self) -> Any:
        """Returns its untrained detector."""

    def train_stage(self, run: Run[OodConfig], model: Any) -> StageResult:
        """Trains stage `model.stage`. `run.start` is the stage before."""


def train_stages(run: Run[OodConfig], host: Host) -> Iterator[Checkpoint[OodConfig]]:
    """Trains the stages that are left after `run.start`, and yields each one's checkpoint."""
    config, start = run.config, run.start
    stages = [stage for stage in host.stages if start is None or stage > start.task]
    if start and not stages:
        raise UserError(
            f"no stage is left after {start.path}; add --eval, or pass an earlier stage's folder"
        )
    require_batches({BATCH_FLAGS[stage]: config.schedule(stage).batch_size for stage in stages})
    identity = training_settings(config) | host.identity
    identity["training_annotations"] = annotation_digest(host.images)
    done = run.claim(identity, host.images)

    for stage in stages:
        folder = run.folder if stage == stages[-1] else run.folder / f"stage{stage}"
        checkpoint = run.finished(folder / FILE_NAME)
        if done and not checkpoint:  # the user has deleted an earlier stage of a finished run
            continue
        checkpoint = checkpoint or _train_stage(run, host, stage, folder / FILE_NAME)
        yield checkpoint
        run = replace(run, start=checkpoint)


def _train_stage(run: Run[OodConfig], host: Host, stage: int, path: Path) -> Checkpoint[OodConfig]:
    """Trains one stage from `run.start`, fits θ, and saves the checkpoint to `path`."""
    config, classes = run.config, host.benchmark.classes
    log(f"stage {stage}")
    torch.manual_seed(config.run.seed)
    model = host.build_model()
    take_weights(model, run.start, config)
    run.runtime.place(model)
    model.set_stage(stage)
    result = host.train_stage(run, model)

    subset = deterministic_subset(result.samples, THRESHOLD_IMAGES)
    fit_theta(model, detect_all(run, model.eval(), subset, classes, "thresholds"))
    return run.finish(
        model,
        classes,
        task=stage,
        samples=result.samples,
        batch_size=config.schedule(stage).batch_size,
        exemplars=copy_images(result.exemplars, path.parent),
        provenance=result.provenance,
        path=path,
    )
