"""The evaluation stage: one pass over the images gives every scoring's metrics, and figures."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datasets.benchmark import is_custom
from datasets.open_world import Benchmark
from engine.build import restore_model
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.open_world import Config
from engine.infer import infer, to_detections
from engine.open_world.thresholds import postprocess
from engine.run import Record, Run, images_key, write_outputs
from evaluation.figures import draw_across_tasks, draw_images, plot_embeddings
from evaluation.open_world import evaluate
from evaluation.results import as_written, read_detections
from models.deformable_detr import DeformableDETR
from models.o1o import O1O
from util.arrays import spaced
from util.batch import Batch
from util.errors import UserError
from util.structures import UNKNOWN, Array, Detections, Sample, relabelled

DRAWN_IMAGES = 8
EMBEDDED_IMAGES = 1000


class Seen(NamedTuple):
    """What the pass keeps of one image."""

    by_scoring: dict[str, Detections]
    queries: Array  # (N, C), those matched to its objects
    labels: Array  # (N,), of those objects


def evaluation_samples(benchmark: Benchmark, config: Config, task: int) -> list[Sample]:
    if config.evaluation.eval_on == "train":
        return benchmark.train(min(task, benchmark.tasks))
    return benchmark.test(config.evaluation.eval_on, config.evaluation.test_list == "repeats")


def _look(run: Run[Config], model: DeformableDETR, samples: list[Sample]) -> list[Seen]:
    embedded = {sample.id for sample in samples[:: 1 + len(samples) // EMBEDDED_IMAGES]}

    def see(batch: Batch, group: Sequence[Sample]) -> list[Seen]:
        outputs = model.last_layer(batch)
        found = {
            scoring: to_detections(model.select(outputs, scoring), group, model.classes)
            for scoring in model.scorings
        }
        labels = batch.targets.labels
        labels = labels.masked_fill(labels >= model.known, model.classes.unknown)
        assigned = model.assign(
            outputs, batch._replace(targets=batch.targets._replace(labels=labels))
        )
        seen = []
        for index, sample in enumerate(group):
            matched = (assigned[index] >= 0) & (sample.id in embedded)
            queries = outputs["queries"][index, matched].float().cpu().numpy()
            own = {str(scoring): detections[index] for scoring, detections in found.items()}
            seen.append(Seen(own, queries, labels[index, assigned[index, matched]].cpu().numpy()))
        return seen

    if run.config.evaluation.official_batches:
        return infer(see, samples, run, "evaluating", batching="official")
    distinct = list({sample.id: sample for sample in samples}.values())
    seen = infer(see, distinct, run, "evaluating", batching="alone")
    by_id = {sample.id: own for sample, own in zip(distinct, seen, strict=True)}
    return [by_id[sample.id] for sample in samples]


def _draw(
    folder: Path,
    samples: list[Sample],
    seen: list[Seen],
    model: DeformableDETR,
    config: Config,
    task: int,
) -> Any:
    """Writes the figures, and returns the sheet of detections."""
    figures, classes, scoring = folder / "figures", model.classes, config.evaluation.scoring
    rows = spaced(len(samples), DRAWN_IMAGES)
    drawn, found = [samples[row] for row in rows], [seen[row].by_scoring[scoring] for row in rows]
    draw_images(figures / "top10.png", drawn, [own.select(slice(10)) for own in found])
    labels = np.concatenate([own.labels for own in seen])
    if len(labels):
        groups = [(*classes.superclasses, UNKNOWN)[label] for label in labels]
        plot_embeddings(
            figures / "embeddings.png", np.concatenate([s.queries for s in seen]), groups
        )

    def variety(row: int) -> tuple[int, int]:  # objects of many tasks, in an uncrowded image
        tasks = np.searchsorted(np.cumsum(classes.task_sizes), samples[row].labels, "right")
        return len(set(tasks)), -len(tasks)

    row = max(range(len(samples)), key=variety)
    files = {t: folder.with_name(f"task{t}") / "detections.json" for t in range(1, task)}
    by_task = {}
    for earlier, path in files.items():
        with suppress(UserError):  # it is absent, or of a run with other classes
            by_task[earlier] = read_detections(path, [samples[row]], classes)[0][0]
    if by_task:
        by_task[task] = seen[row].by_scoring[scoring]
        draw_across_tasks(figures / "across_tasks.png", samples[row], by_task)
    best = model.scorings[0]  # as predict.py shows them
    kept = [postprocess(seen[row].by_scoring[best], model, best) for row in rows]
    return draw_images(figures / "detections.png", drawn, kept)


def evaluate_task(
    run: Run[Config], checkpoint: Checkpoint[Config], benchmark: Benchmark
) -> tuple[Record, Path]:
    """Returns the task's metrics, and the folder that holds them with its figures."""
    task, config, settings = checkpoint.task, run.config, run.config.evaluation
    samples = evaluation_samples(benchmark, config, task)
    samples = relabelled(samples, benchmark.classes, checkpoint.classes)
    check_images(samples)
    built_in, taught = not is_custom(config.data.benchmark), benchmark.classes != checkpoint.classes

    def detect(run: Run[Config]) -> tuple[DeformableDETR, list[Seen]]:
        model = restore_model(checkpoint, config, run.runtime.device)
        run.runtime.place(model)
        return model, _look(run, model, samples)

    def measure(run: Run[Config], detected: tuple[DeformableDETR, list[Seen]]) -> Record:
        model, seen = detected
        by_scoring, counts_absent = {}, built_in and not taught
        for scoring in model.scorings:
            found = [as_written(result.by_scoring[scoring]) for result in seen]
            by_scoring[scoring] = evaluate(samples, found, model.classes, task, counts_absent)
        metrics = by_scoring[settings.scoring]

        distinct = {sample.id: row for row, sample in enumerate(samples)}.values()
        found = [seen[row].by_scoring[settings.scoring] for row in distinct]
        write_outputs(
            run.folder,
            detections={"detections.json": ([samples[row] for row in distinct], found)},
            images={"detections": _draw(run.folder, samples, seen, model, config, task)},
            scalars={f"metrics/{name}": value for name, value in metrics.items()},
            step=task,
        )
        record = benchmark.describe(samples, settings.eval_on, settings.test_list == "repeats")
        record["list"] += " with taught classes" if built_in and taught else ""
        threshold = float(model.threshold) if isinstance(model, O1O) else None
        used = {"by_scoring": by_scoring, "evaluation": asdict(settings) | {"threshold": threshold}}
        return {"task": task} | record | metrics | used

    return run.evaluate_once(checkpoint, (task, settings, images_key(samples)), detect, measure)
