"""Evaluating one stage of iOD or OCA."""

from pathlib import Path
from typing import Any

from datasets.folder import listing
from datasets.staged import StagedBenchmark, host_of
from engine.build import restore_ood_model
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.curves import Curves, read_losses
from engine.devices import Hardware
from engine.ood_config import OodConfig
from engine.ood_detection import detect_all, shown_ood
from engine.run_folder import FORMAT, evaluation_folder, images_key, read_record, versions
from evaluation.figures import draw_images, plot_losses
from evaluation.results import write_detections
from evaluation.staged import incremental_metrics, vocabulary_metrics
from util.distributed import agreed
from util.files import digest, write_json
from util.process import is_first
from util.structures import CLIP

DRAWN_IMAGES = 8


def evaluate_stage(
    checkpoint: Checkpoint[OodConfig],
    config: OodConfig,
    benchmark: StagedBenchmark,
    hardware: Hardware,
    folder: Path,
) -> tuple[dict[str, Any], Path]:
    """The metrics, and the folder that holds them. The same evaluation is never run twice."""
    samples, classes, host = benchmark.test(), checkpoint.classes, host_of(benchmark.name)
    check_images(samples)
    hardware = hardware.for_weights(checkpoint.provenance)
    sizes = config.images.short_side, config.images.long_side
    key = digest([checkpoint.digest, sizes, images_key(samples), hardware.precision])
    folder = evaluation_folder(folder, checkpoint.path, key)
    if agreed((folder / "metrics.json").exists()):
        return read_record(folder / "metrics.json"), folder

    model = restore_ood_model(checkpoint, hardware.device)
    hardware.place(model)
    _, found = detect_all(model, samples, classes, config.images, hardware, "evaluating")
    record: dict[str, Any] = {}
    if is_first():
        record = {"format": FORMAT, "method": config.model.method, "host": host}
        record |= {"benchmark": benchmark.name, "stage": checkpoint.task}
        record |= {"subset": benchmark.is_partial} | listing("test", samples)
        authors = config.vocabulary.regions and checkpoint.provenance.get("encoder") == CLIP
        whole = not (benchmark.is_partial or benchmark.is_drawn or config.run.max_steps)
        whole = whole and config.run.preset == "paper" and checkpoint.task == 3
        record["published"] = whole and (host == "iod" or bool(authors))  # the papers' protocol
        measure = incremental_metrics if host == "iod" else vocabulary_metrics
        record |= (metrics := measure(samples, found, classes))
        record["evaluation"] = {"key": key, "short_side": sizes[0], "versions": versions()}
        record["evaluation"]["precision"] = hardware.precision
        record["training"] = checkpoint.provenance

        images = ((s.id, s.path.name, own) for s, own in zip(samples, found, strict=True))
        write_detections(folder / "detections.json", images)
        rows = range(0, len(samples), max(1, len(samples) // DRAWN_IMAGES))[:DRAWN_IMAGES]
        drawn = [samples[row] for row in rows], [shown_ood(found[row], model, None) for row in rows]
        with Curves(folder, "evaluation") as curves:
            sheet = draw_images(folder / "figures" / "detections.png", *drawn)
            curves.picture("detections", sheet, checkpoint.task)
            numbers = {f"metrics/{k}": v for k, v in metrics.items() if isinstance(v, float)}
            curves.scalars(numbers, checkpoint.task)
        if losses := read_losses(folder):
            plot_losses(folder / "figures" / "losses.png", losses)
        write_json(folder / "metrics.json", record, indent=1)  # last: it vouches for the rest
    return agreed(record), folder
