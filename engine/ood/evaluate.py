"""An OOD run's evaluation stage: one pass over each set gives every score's metrics and figures."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from datasets.benchmark import benchmark_name, listing
from datasets.loader import load_for_inference
from datasets.ood import ImageSet, OodBenchmark
from engine.build import restore_ood_model
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.ood import OodConfig
from engine.infer import detect_all, postprocess_ood
from engine.run import Record, Run, images_key, write_outputs
from evaluation.figures import draw_images
from evaluation.ood import ConfidentDetections, Detected, evaluate_ood
from evaluation.ood_figures import draw_panels, plot_histograms, plot_rocs
from evaluation.roc import METRICS, RocMetrics
from models.sr_vae import SRVAE
from models.two_stage import TwoStage
from util.arrays import spaced
from util.files import write_json
from util.structures import ClassSplit, Sample

DRAWN_IMAGES = 4


class TestSets(NamedTuple):
    test: ImageSet
    ood: dict[str, ImageSet]
    mixed: ImageSet | None
    is_partial: bool
    classes: ClassSplit

    @classmethod
    def read(cls, benchmark: OodBenchmark) -> "TestSets":
        sets = cls(
            benchmark.test(),
            benchmark.ood_sets(),
            benchmark.mixed(),
            benchmark.is_partial,
            benchmark.classes,
        )
        for own in sets.all():
            check_images(own.samples)
        return sets

    def all(self) -> list[ImageSet]:
        return [self.test, *self.ood.values(), *([self.mixed] if self.mixed else [])]


def _described(images: ImageSet) -> dict[str, Any]:
    return listing(images.source, images.samples) | {"published": images.published}


def _draw_panels(path: Path, model: SRVAE, samples: list[Sample], config: OodConfig) -> None:
    torch.manual_seed(config.run.seed)
    rows = []
    for sample in samples:
        batch = load_for_inference(config.images, [sample]).to(model.confidence_cut.device)
        columns, lines = (-(-batch.sizes[0] // config.model.finest_stride)).tolist()
        with torch.no_grad():
            panels = model.panels(batch)
        rows.append({name: x[0, :lines, :columns].cpu().numpy() for name, x in panels.items()})
    draw_panels(path, samples, rows)


def _draw(
    folder: Path,
    model: TwoStage,
    sets: Mapping[str, Detected],
    metrics: Mapping[str, Any],
    config: OodConfig,
) -> dict[str, Any]:
    """Writes the figures, and returns each set's sheet of detections. The test set comes first."""
    figures, best, sheets = folder / "figures", model.usable_scores[-1], {}
    for name, (samples, found) in sets.items():
        rows = spaced(len(samples), DRAWN_IMAGES)
        kept = [postprocess_ood(found[row], model, best) for row in rows]
        path = figures / f"detections-{name}.png"
        sheets[name] = draw_images(path, [samples[row] for row in rows], kept)
    test, *_ = sets.values()
    if isinstance(model, SRVAE):
        drawn = [test.samples[row] for row in spaced(len(test.samples), DRAWN_IMAGES)]
        _draw_panels(figures / "panels.png", model, drawn, config)
    if metrics["theta"] is None or not metrics["images_without_detection"]:
        return sheets
    inside, outside = (
        ConfidentDetections(test, metrics["theta"]),
        list(metrics["images_without_detection"]),
    )
    kept_ood = {name: ConfidentDetections(sets[name], metrics["theta"]) for name in outside}
    rocs: dict[str, dict[str, list[float]]] = {name: {} for name in outside}
    for score in model.usable_scores:
        inliers = inside.scores(score)
        outliers = {name: own.scores(score) for name, own in kept_ood.items()}
        values = {"in distribution": inliers.values} | {k: v.values for k, v in outliers.items()}
        plot_histograms(figures / f"scores-{score}.png", score, values, metrics["gamma"][score])
        for name, own in outliers.items():
            rocs[name][score] = RocMetrics(inliers, own).roc()
    write_json(figures / "roc.json", rocs)
    plot_rocs(figures / "roc.png", rocs)
    return sheets


def _detect(
    checkpoint: Checkpoint[OodConfig], sets: TestSets, run: Run[OodConfig]
) -> tuple[TwoStage, Detected]:
    model = restore_ood_model(checkpoint, run.runtime.device)
    run.runtime.place(model)
    distinct = list({s.path: s for own in sets.all() for s in own.samples}.values())
    return model, detect_all(model, distinct, checkpoint.classes, run, "evaluating")


def _measure(sets: TestSets, run: Run[OodConfig], result: tuple[TwoStage, Detected]) -> Record:
    (model, seen), config = result, run.config
    by_path = {sample.path: found for sample, found in zip(*seen, strict=True)}

    def detected(images: ImageSet) -> Detected:
        return Detected(images.samples, [by_path[sample.path] for sample in images.samples])

    test, mixed = detected(sets.test), sets.mixed and detected(sets.mixed)
    ood = {name: detected(own) for name, own in sets.ood.items()}
    cuts = dict(zip(model.score_names, model.score_cuts.tolist(), strict=True))
    stored = {str(n): cuts[n] if cuts[n] > -torch.inf else None for n in model.usable_scores}
    metrics = evaluate_ood(test, ood, mixed, stored)

    drawn = {"id-test": test} | ood | ({"mixed": mixed} if mixed else {})
    grids = _draw(run.folder, model, drawn, metrics, config)
    scalars = {"metrics/map": metrics["map"]} | {
        f"{metric}/{score}/{name}": own[metric]
        for score, by_set in metrics["ood"].items()
        for name, own in by_set.items()
        for metric in METRICS
    }
    write_outputs(
        run.folder,
        detections={"detections.json": test} | {f"detections-{n}.json": ood[n] for n in ood},
        images={f"detections/{name}": grid for name, grid in grids.items()},
        scalars=scalars,
        step=1,
    )

    record: Record = {"benchmark": benchmark_name(config.data.benchmark), "subset": sets.is_partial}
    record |= _described(sets.test) | metrics
    record["ood"] = {  # a score that could not be fitted is there too, as undefined
        name: metrics["ood"].get(name, dict.fromkeys(ood, dict.fromkeys(METRICS)))
        for name in model.score_names
    }
    record["ood_sets"] = {name: _described(own) for name, own in sets.ood.items()}
    record["mixed_set"] = sets.mixed and _described(sets.mixed)
    return record | {"stored": {"theta": float(model.confidence_cut), "gamma": stored}}


def evaluate_run(
    run: Run[OodConfig], checkpoint: Checkpoint[OodConfig], sets: TestSets
) -> tuple[Record, Path]:
    """Returns the run's metrics, and the folder that holds them with its figures."""
    inputs = [images_key(own.samples) for own in sets.all()], list(sets.ood)
    detect, measure = partial(_detect, checkpoint, sets), partial(_measure, sets)
    return run.evaluate_once(checkpoint, inputs, detect, measure)
