"""The stages of one OOD method. Each is skipped if its result is already in the folder."""

import torch

from datasets.custom.ood import CustomOodBenchmark
from datasets.ood import OodBenchmark
from engine.build import build_ood_model, take_weights
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig, training_settings
from engine.ood.thresholds import fit_thresholds
from engine.run import Run
from engine.train import fit
from models.gan import Adversary, GanDetector
from util.errors import UserError
from util.process import log
from util.structures import annotation_digest


def train_method(run: Run[OodConfig], benchmark: OodBenchmark) -> Checkpoint[OodConfig]:
    """Trains the method, fits its thresholds, and returns its checkpoint."""
    config, start = run.config, run.start
    classes, (trained, held_out) = benchmark.classes, benchmark.training()
    settings = training_settings(config)
    if isinstance(benchmark, CustomOodBenchmark):
        log(benchmark.dataset.summary())
        settings |= {"benchmark": "your own", "classes": list(classes.names)}  # it may move
    settings["training_annotations"] = annotation_digest(trained + held_out)
    if done := run.claim(settings):
        return done

    check_images(trained + held_out)
    log(f"{len(trained):,} training images, {len(classes.names)} classes")
    torch.manual_seed(config.run.seed)
    model = build_ood_model(config, classes)
    if start and start.classes.names != classes.names:
        raise UserError(f"{start.path} has other classes; pass a checkpoint of this benchmark")
    take_weights(model, start, config)
    run.runtime.place(model)

    # 1. Training
    adversary = Adversary(model) if isinstance(model, GanDetector) else None
    fit(model, trained, config.train, run, "train", before_step=adversary)

    # 2. Thresholds, and the post-hoc scores
    fit_thresholds(run, model, trained, held_out, classes)

    return run.finish(model, classes, 1, samples=trained, batch_size=config.train.batch_size)
