"""Evaluating one stage of iOD or OCA."""

from functools import partial
from pathlib import Path

from datasets.benchmark import listing
from datasets.staged import StagedBenchmark
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig
from engine.ood.detect import draw_examples, restore_and_detect
from engine.run import Run, images_key, write_outputs
from engine.run_folder import Record
from evaluation.ood import DetectedSet
from evaluation.staged import HOST_METRICS
from models.two_stage import TwoStage
from util.structures import CLIP

DRAWN_IMAGES = 8


def evaluate_stage(
    run: Run[OodConfig], checkpoint: Checkpoint[OodConfig], benchmark: StagedBenchmark
) -> tuple[Record, Path]:
    """Returns the stage's metrics, and the folder that holds them with its figures."""
    samples = benchmark.test()
    check_images(samples)

    def measure(run: Run[OodConfig], result: tuple[TwoStage, DetectedSet]) -> Record:
        model, detected = result
        metrics = HOST_METRICS[benchmark.host](samples, detected.detections, checkpoint.classes)
        grid = draw_examples(run.folder / "figures/detections.png", model, detected, DRAWN_IMAGES)
        write_outputs(
            run.folder,
            detections={"detections.json": detected},
            images={"detections": grid},
            scalars={f"metrics/{name}": value for name, value in metrics.items()},
            step=checkpoint.task,
        )
        return {
            "host": benchmark.host,
            "benchmark": benchmark.name,
            "stage": checkpoint.task,
            "subset": benchmark.is_partial,
            **listing("test", samples),
            "published": _follows_the_papers(checkpoint, benchmark),
            **metrics,
        }

    detect = partial(restore_and_detect, checkpoint, samples)
    return run.evaluate_once(checkpoint, images_key(samples), detect, measure)


def _follows_the_papers(checkpoint: Checkpoint[OodConfig], benchmark: StagedBenchmark) -> bool:
    """Tells whether the stage's figures may stand beside the published ones."""
    config = checkpoint.config
    if benchmark.is_partial or benchmark.is_synthetic or config.run.max_steps:
        return False
    if config.run.preset != "paper" or checkpoint.task != 3:
        return False
    authors_inputs = config.vocabulary.regions and checkpoint.provenance.get("encoder") == CLIP
    return benchmark.host == "iod" or bool(authors_inputs)
