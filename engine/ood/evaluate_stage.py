"""Evaluating one stage of iOD or OCA."""

from functools import partial
from pathlib import Path

from datasets.benchmark import listing
from datasets.staged import StagedBenchmark, host_of
from engine.build import restore_ood_model
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig
from engine.infer import detect_all, postprocess_ood
from engine.run import Record, Run, images_key, write_outputs
from evaluation.figures import draw_images
from evaluation.ood import Detected
from evaluation.staged import incremental_metrics, vocabulary_metrics
from models.two_stage import TwoStage
from util.arrays import spaced
from util.structures import CLIP, Sample

DRAWN_IMAGES = 8


def _detect(
    checkpoint: Checkpoint[OodConfig], samples: list[Sample], run: Run[OodConfig]
) -> tuple[TwoStage, Detected]:
    model = restore_ood_model(checkpoint, run.runtime.device)
    run.runtime.place(model)
    return model, detect_all(model, samples, checkpoint.classes, run, "evaluating")


def _measure(
    checkpoint: Checkpoint[OodConfig],
    benchmark: StagedBenchmark,
    run: Run[OodConfig],
    result: tuple[TwoStage, Detected],
) -> Record:
    stage, classes, host = checkpoint.task, checkpoint.classes, host_of(benchmark.name)
    config, (model, (samples, found)) = run.config, result
    metrics = (incremental_metrics if host == "iod" else vocabulary_metrics)(
        samples, found, classes
    )

    rows = spaced(len(samples), DRAWN_IMAGES)
    drawn = (
        [samples[row] for row in rows],
        [postprocess_ood(found[row], model, None) for row in rows],
    )
    write_outputs(
        run.folder,
        detections={"detections.json": (samples, found)},
        images={"detections": draw_images(run.folder / "figures" / "detections.png", *drawn)},
        scalars={f"metrics/{name}": value for name, value in metrics.items()},
        step=stage,
    )

    authors = config.vocabulary.regions and checkpoint.provenance.get("encoder") == CLIP
    whole = not (benchmark.is_partial or benchmark.is_synthetic or config.run.max_steps)
    whole = whole and config.run.preset == "paper" and stage == 3
    record: Record = {"host": host, "benchmark": benchmark.name, "stage": stage}
    record |= {"subset": benchmark.is_partial} | listing("test", list(samples))
    return record | {"published": whole and (host == "iod" or bool(authors))} | metrics


def evaluate_stage(
    run: Run[OodConfig], checkpoint: Checkpoint[OodConfig], benchmark: StagedBenchmark
) -> tuple[Record, Path]:
    """Returns the stage's metrics, and the folder that holds them with its figures."""
    check_images(samples := benchmark.test())
    detect = partial(_detect, checkpoint, samples)
    measure = partial(_measure, checkpoint, benchmark)
    return run.evaluate_once(checkpoint, images_key(samples), detect, measure)
