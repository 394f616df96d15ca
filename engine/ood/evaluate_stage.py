"""Evaluating one stage of iOD or OCA."""

from functools import partial
from pathlib import Path

from datasets.benchmark import listing
from datasets.staged import StagedBenchmark, host_of
from engine.build import restore_ood_model
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig
from engine.evaluations import Record, evaluated, images_key
from engine.infer import detect_all, postprocess_ood
from engine.runtime import Runtime
from evaluation.figures import draw_images, plot_losses
from evaluation.results import write_detections
from evaluation.staged import incremental_metrics, vocabulary_metrics
from util.arrays import spaced
from util.process import is_main_process
from util.structures import CLIP, Sample
from util.tensorboard import TensorBoardLogger, read_losses

DRAWN_IMAGES = 8


def _measure(
    checkpoint: Checkpoint[OodConfig],
    config: OodConfig,
    benchmark: StagedBenchmark,
    samples: list[Sample],
    runtime: Runtime,
    folder: Path,
) -> Record:
    stage, classes, host = checkpoint.task, checkpoint.classes, host_of(benchmark.name)
    model = restore_ood_model(checkpoint, runtime.device)
    runtime.place(model)
    _, found = detect_all(model, samples, classes, config.images, runtime, "evaluating")
    if not is_main_process():
        return {}
    metrics = (incremental_metrics if host == "iod" else vocabulary_metrics)(
        samples, found, classes
    )

    images = ((s.id, s.path.name, own) for s, own in zip(samples, found, strict=True))
    write_detections(folder / "detections.json", images)
    rows = spaced(len(samples), DRAWN_IMAGES)
    drawn = (
        [samples[row] for row in rows],
        [postprocess_ood(found[row], model, None) for row in rows],
    )
    with TensorBoardLogger(folder, "evaluation") as curves:
        sheet = draw_images(folder / "figures" / "detections.png", *drawn)
        curves.picture("detections", sheet, stage)
        curves.metrics(metrics, stage)
    if losses := read_losses(folder):
        plot_losses(folder / "figures" / "losses.png", losses)

    authors = config.vocabulary.regions and checkpoint.provenance.get("encoder") == CLIP
    whole = not (benchmark.is_partial or benchmark.is_synthetic or config.run.max_steps)
    whole = whole and config.run.preset == "paper" and stage == 3
    record: Record = {"host": host, "benchmark": benchmark.name, "stage": stage}
    record |= {"subset": benchmark.is_partial} | listing("test", samples)
    return record | {"published": whole and (host == "iod" or bool(authors))} | metrics


def evaluate_stage(
    checkpoint: Checkpoint[OodConfig],
    config: OodConfig,
    benchmark: StagedBenchmark,
    runtime: Runtime,
    folder: Path,
) -> tuple[Record, Path]:
    check_images(samples := benchmark.test())
    measure = partial(_measure, checkpoint, config, benchmark, samples)
    return evaluated(measure, images_key(samples), checkpoint, config.images, runtime, folder)
