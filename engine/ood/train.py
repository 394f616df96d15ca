"""The stages of one OOD method. Each is skipped if its result is already in the folder."""

from pathlib import Path
from typing import Any

import torch

from datasets.custom.ood import CustomOodBenchmark
from datasets.ood import OodBenchmark
from engine.build import build_ood_model, take_weights
from engine.checkpoint import FILE_NAME, Checkpoint, load_ood_checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig, training_settings
from engine.ood.thresholds import fit_thresholds
from engine.run import claim, finished, remove_resume_files, training_record
from engine.runtime import Runtime
from engine.train import fit
from models.gan import Adversary, GanDetector
from util.errors import UserError
from util.process import log
from util.structures import annotation_digest


def train_method(
    config: OodConfig,
    flags: dict[str, Any],
    benchmark: OodBenchmark,
    start: Checkpoint[OodConfig] | None,
    runtime: Runtime,
    folder: Path,
) -> Checkpoint[OodConfig]:
    classes, (trained, held_out) = benchmark.classes, benchmark.training()
    settings = training_settings(config)
    if isinstance(benchmark, CustomOodBenchmark):
        log(benchmark.dataset.summary())
        settings |= {"benchmark": "your own", "classes": list(classes.names)}  # it may move
    settings["training_annotations"] = annotation_digest(trained + held_out)
    if claim(folder, settings | {"starting_weights": start and start.digest}):
        return load_ood_checkpoint(remove_resume_files(folder))

    check_images(trained + held_out)
    log(f"{len(trained):,} training images, {len(classes.names)} classes")
    torch.manual_seed(config.run.seed)
    model = build_ood_model(config, classes)
    if start and start.classes.names != classes.names:
        raise UserError(f"{start.path} has other classes; pass a checkpoint of this benchmark")
    take_weights(model, start, config)
    runtime.place(model)

    # 1. Training
    adversary = Adversary(model) if isinstance(model, GanDetector) else None
    stage = config.train, config.run, runtime, folder, "train"
    fit(model, trained, config.images, *stage, before_step=adversary)

    # 2. Thresholds, and the post-hoc scores
    fit_thresholds(model, trained, held_out, classes, config, runtime)

    provenance = training_record(config, config.train.batch_size, trained, runtime)
    return finished(
        Checkpoint(
            folder / FILE_NAME, config, flags, classes, 1, model.state_dict(), provenance=provenance
        )
    )
