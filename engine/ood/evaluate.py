"""Evaluating an OOD detector: one pass over the images gives every score's metrics and figures."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from datasets.benchmark import benchmark_name, listing
from datasets.loader import load_for_inference
from datasets.ood import ImageSet
from engine.checkpoint import Checkpoint
from engine.config.ood import OodConfig
from engine.ood.detect import draw_examples, restore_and_detect
from engine.ood.image_sets import ImageSets
from engine.run import Run, images_key, write_outputs
from engine.run_folder import Record
from evaluation.ood import DetectedSet, evaluate_ood
from evaluation.ood_figures import draw_panels, plot_scores
from evaluation.roc import METRICS
from models.sr_vae import SRVAE
from models.two_stage import TwoStage
from util.arrays import spaced
from util.structures import Sample

DRAWN_IMAGES = 4


def evaluate_run(
    run: Run[OodConfig], checkpoint: Checkpoint[OodConfig], sets: ImageSets
) -> tuple[Record, Path]:
    """Returns the run's metrics, and the folder that holds them with its figures."""
    inputs = [images_key(images.samples) for images in sets.all()], list(sets.ood)
    detect = partial(restore_and_detect, checkpoint, sets.distinct_samples())
    return run.evaluate_once(checkpoint, inputs, detect, partial(_measure, sets))


def _measure(sets: ImageSets, run: Run[OodConfig], result: tuple[TwoStage, DetectedSet]) -> Record:
    """Writes the detections and the figures, and returns the fields of `metrics.json`."""
    model, everything = result
    test = everything.of(sets.test.samples)
    ood = {name: everything.of(images.samples) for name, images in sets.ood.items()}
    mixed = everything.of(sets.mixed.samples) if sets.mixed else None
    gammas = _stored_gammas(model)
    metrics = evaluate_ood(test, ood, mixed, gammas)

    figures = run.folder / "figures"
    drawn = {"id-test": test}
    if mixed:
        drawn["mixed"] = mixed
    drawn |= ood
    grids = {
        name: draw_examples(figures / f"detections-{name}.png", model, detected, DRAWN_IMAGES)
        for name, detected in drawn.items()
    }
    if isinstance(model, SRVAE):
        _draw_panels(figures / "panels.png", model, sets.test.samples, run.config)
    if ood and metrics["theta"] is not None:
        plot_scores(figures, test, ood, metrics["theta"], metrics["gamma"])
    write_outputs(
        run.folder,
        detections={"detections.json": test} | {f"detections-{n}.json": ood[n] for n in ood},
        images={f"detections/{name}": grid for name, grid in grids.items()},
        scalars=_scalars(metrics),
        step=1,
    )

    undefined = {name: dict.fromkeys(METRICS) for name in ood}  # for a score that was not fitted
    return {
        "benchmark": benchmark_name(run.config.data.benchmark),
        "subset": sets.is_partial,
        **_describe(sets.test),
        **metrics,
        "ood": {name: metrics["ood"].get(name, undefined) for name in model.score_names},
        "ood_sets": {name: _describe(images) for name, images in sets.ood.items()},
        "mixed_set": _describe(sets.mixed) if sets.mixed else None,
        "stored": {
            "theta": float(model.confidence_cut),
            "gamma": gammas,
            "default_score": model.scorings[0],
        },
    }


def _stored_gammas(model: TwoStage) -> dict[str, float | None]:
    """Returns each usable score's γ, or None where there was nothing to fit it on."""
    gammas = {
        name: float(model.gamma(name)) for name in model.score_names if name in model.scorings
    }
    return {name: gamma if math.isfinite(gamma) else None for name, gamma in gammas.items()}


def _describe(images: ImageSet) -> dict[str, Any]:
    return listing(images.source, images.samples) | {"published": images.published}


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Returns the figures that go to TensorBoard, by tag."""
    scalars = {"metrics/map": metrics["map"]}
    for score, by_set in metrics["ood"].items():
        for name, figures in by_set.items():
            scalars |= {f"{metric}/{score}/{name}": figures[metric] for metric in METRICS}
    return scalars


def _draw_panels(path: Path, model: SRVAE, samples: list[Sample], config: OodConfig) -> None:
    """Draws SR-VAE's structure map and virtual OOD map of a few images, without their padding."""
    torch.manual_seed(config.run.seed)
    samples = [samples[row] for row in spaced(len(samples), DRAWN_IMAGES)]
    maps = []
    for sample in samples:
        batch = load_for_inference(config.images, [sample])
        width, height = (batch.sizes[0] / config.model.finest_stride).ceil().long().tolist()
        with torch.no_grad():
            panels = model.panels(batch.to(model.device))
        maps.append({name: x[0, :height, :width].cpu().numpy() for name, x in panels.items()})
    draw_panels(path, samples, maps)
