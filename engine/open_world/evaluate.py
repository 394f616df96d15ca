"""The evaluation stage: one pass over the images gives every scoring's metrics, and figures."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from engine.build import restore_model
from engine.checkpoint import Checkpoint
from engine.config.open_world import Config
from engine.infer import infer, to_detections
from engine.open_world.evaluation_set import EvaluationSet
from engine.predictions import postprocess
from engine.run import Run, images_key, write_outputs
from engine.run_folder import Record
from evaluation.class_figures import plot_class_report
from evaluation.class_report import ClassReport
from evaluation.figures import draw_across_tasks, draw_images, plot_embeddings
from evaluation.open_world import evaluate
from evaluation.results import as_written, read_detections
from models.deformable_detr import DeformableDETR
from models.o1o import O1O
from util.arrays import spaced
from util.batch import Batch
from util.errors import UserError
from util.structures import UNKNOWN, Array, ClassSplit, Detections, Sample, relabelled

DRAWN_IMAGES = 8
EMBEDDED_IMAGES = 1000  # whose queries are plotted


class ImageResult(NamedTuple):
    """Holds what the evaluation keeps of each image."""

    by_scoring: dict[str, Detections]
    queries: Array  # (N, C), the embeddings of those matched to its objects
    labels: Array  # (N,), of those objects


def evaluate_task(
    run: Run[Config], checkpoint: Checkpoint[Config], images: EvaluationSet
) -> tuple[Record, Path]:
    """Returns the task's metrics, and the folder that holds them with its figures."""
    classes = images.benchmark.classes
    samples = relabelled(images.samples, classes, checkpoint.classes)
    names = classes.names, checkpoint.classes.names
    return run.evaluate_once(
        checkpoint,
        inputs=(checkpoint.task, run.config.evaluation, names, images_key(images.samples)),
        detect=partial(_detect, checkpoint, samples),
        measure=partial(_measure, checkpoint, images),
    )


def _detect(
    checkpoint: Checkpoint[Config], samples: list[Sample], run: Run[Config]
) -> tuple[DeformableDETR, list[ImageResult]]:
    model = restore_model(checkpoint, run.config, run.runtime.device)
    run.runtime.place(model)
    embedded = {sample.id for sample in samples[:: 1 + len(samples) // EMBEDDED_IMAGES]}
    detect = partial(_detect_batch, model, embedded)
    if run.config.evaluation.official_batches:
        return model, infer(detect, samples, run, "evaluating", batching="official")
    distinct = {sample.id: sample for sample in samples}  # M-OWOD's older list repeats images
    results = infer(detect, list(distinct.values()), run, "evaluating", batching="alone")
    by_id = dict(zip(distinct, results, strict=True))
    return model, [by_id[sample.id] for sample in samples]


def _detect_batch(
    model: DeformableDETR, embedded: set[str], batch: Batch, samples: Sequence[Sample]
) -> list[ImageResult]:
    """Returns each image's result. Only those whose ids are in `embedded` keep their queries."""
    outputs = model.last_layer(batch)
    found = {
        str(scoring): to_detections(model.select(outputs, scoring), samples, model.classes)
        for scoring in model.scorings
    }
    labels = batch.targets.labels
    labels = labels.masked_fill(labels >= model.known, model.classes.unknown)
    assigned = model.assign(outputs, batch._replace(targets=batch.targets._replace(labels=labels)))
    results = []
    for index, sample in enumerate(samples):
        matched = (assigned[index] >= 0) & (sample.id in embedded)
        result = ImageResult(
            by_scoring={scoring: found[scoring][index] for scoring in found},
            queries=outputs["queries"][index, matched].float().cpu().numpy(),
            labels=labels[index, assigned[index, matched]].cpu().numpy(),
        )
        results.append(result)
    return results


def _measure(
    checkpoint: Checkpoint[Config],
    images: EvaluationSet,
    run: Run[Config],
    detected: tuple[DeformableDETR, list[ImageResult]],
) -> Record:
    """Writes the detections and the figures, and returns the fields of metrics.json."""
    model, results = detected
    task, settings = checkpoint.task, run.config.evaluation
    benchmark = images.benchmark
    samples = relabelled(images.samples, benchmark.classes, checkpoint.classes)
    is_taught = benchmark.classes != checkpoint.classes
    counts_absent = benchmark.counts_absent_classes and not is_taught
    by_scoring = {}
    for scoring in model.scorings:
        found = [as_written(result.by_scoring[scoring]) for result in results]
        by_scoring[scoring] = evaluate(samples, found, model.classes, task, counts_absent)
    metrics = by_scoring[settings.scoring]

    rows = {sample.id: row for row, sample in enumerate(samples)}.values()  # each image once
    found = [results[row].by_scoring[settings.scoring] for row in rows]
    write_outputs(
        run.folder,
        detections={"detections.json": ([samples[row] for row in rows], found)},
        images={"detections": _draw_figures(run, model, samples, results, task)},
        scalars={f"metrics/{name}": value for name, value in metrics.items()},
        step=task,
    )

    listing = benchmark.describe(samples, settings.eval_on, settings.test_list == "repeats")
    listing["subset"] |= run.config.data.max_images is not None
    if benchmark.counts_absent_classes and is_taught:
        listing["list"] += " with taught classes"
    if images.left_out:
        listing["list"] += " without training images"
    threshold = float(model.threshold) if isinstance(model, O1O) else None
    details = {"by_scoring": by_scoring, "evaluation": asdict(settings) | {"threshold": threshold}}
    if not counts_absent:  # a user's dataset, or a taught run
        details |= _report_by_class(run, model, images, results, task)
    return {"task": task} | listing | metrics | details


def _report_by_class(
    run: Run[Config],
    model: DeformableDETR,
    images: EvaluationSet,
    results: list[ImageResult],
    task: int,
) -> Record:
    """Plots the class report, and returns its entry in metrics.json."""
    found = [as_written(result.by_scoring[run.config.evaluation.scoring]) for result in results]
    shown = [_as_shown(result, model) for result in results]
    report = ClassReport(images.samples, images.benchmark.classes, task, found=found, shown=shown)
    plot_class_report(run.folder / "figures", report)
    return report.fields()


def _as_shown(result: ImageResult, model: DeformableDETR) -> Detections:
    """Returns the detections that `predict.py` would show."""
    scoring = model.scorings[0]
    return postprocess(result.by_scoring[scoring], model, scoring)


def _draw_figures(
    run: Run[Config],
    model: DeformableDETR,
    samples: list[Sample],
    results: list[ImageResult],
    task: int,
) -> Image.Image:
    """Writes the figures, and returns the grid of the detections that `predict.py` would show."""
    figures = run.folder / "figures"
    found = [result.by_scoring[run.config.evaluation.scoring] for result in results]
    rows = spaced(len(samples), DRAWN_IMAGES)
    drawn = [samples[row] for row in rows]
    draw_images(figures / "top10.png", drawn, [found[row].select(slice(10)) for row in rows])

    labels = np.concatenate([result.labels for result in results])
    if len(labels):
        superclasses = (*model.classes.superclasses, UNKNOWN)
        queries = np.concatenate([result.queries for result in results])
        plot_embeddings(figures / "embeddings.png", queries, [superclasses[n] for n in labels])

    row = _most_varied(samples, model.classes)
    if by_task := _earlier_detections(run.folder, samples[row], model.classes, task):
        draw_across_tasks(figures / "across_tasks.png", samples[row], by_task | {task: found[row]})

    shown = [_as_shown(results[row], model) for row in rows]
    return draw_images(figures / "detections.png", drawn, shown)


def _most_varied(samples: list[Sample], classes: ClassSplit) -> int:
    """Returns the row of the least crowded image among those with objects of the most tasks."""
    task_ends = np.cumsum(classes.task_sizes)

    def variety(row: int) -> tuple[int, int]:
        tasks = np.searchsorted(task_ends, samples[row].labels, "right")
        return len(set(tasks)), -len(tasks)

    return max(range(len(samples)), key=variety)


def _earlier_detections(
    folder: Path, sample: Sample, classes: ClassSplit, task: int
) -> dict[int, Detections]:
    """Returns what each earlier task beside `folder` detected in the image."""
    by_task = {}
    for earlier in range(1, task):
        path = folder.with_name(f"task{earlier}") / "detections.json"
        with suppress(UserError):  # it is absent, or of a run with other classes
            detections, _ = read_detections(path, [sample], classes)
            by_task[earlier] = detections[0]
    return by_task
