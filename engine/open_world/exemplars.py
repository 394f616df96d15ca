"""Exemplar selection: the images of each new class's easiest and hardest objects."""

from collections.abc import Sequence

import numpy as np

from datasets.open_world import Benchmark
from engine.checks import check_images
from engine.config.open_world import Config
from engine.infer import infer
from engine.run import Run
from models.deformable_detr import DeformableDETR
from util.batch import Batch
from util.structures import Array, Sample


def object_scores(model: DeformableDETR, batch: Batch) -> Array:
    """(B, T): each target's score for its own class, at the query matched to it; else NaN."""
    outputs = model.last_layer(batch)
    assigned, confidence = model.assign(outputs, batch).cpu().numpy(), model.confidence(outputs)
    labels = batch.targets.labels.clamp(max=model.known).cpu().numpy()
    images, queries = np.nonzero(assigned >= 0)
    targets = assigned[images, queries]
    scores = np.full(labels.shape, np.nan)
    scores[images, targets] = confidence.cpu().numpy()[images, queries, labels[images, targets]]
    return scores


def extremes(
    samples: Sequence[Sample], scores: Sequence[Array], labels: range, count: int
) -> list[str]:
    """The images of each class's `count` lowest-scoring objects and `count` highest."""
    images = np.repeat(np.arange(len(samples)), [len(sample.labels) for sample in samples])
    all_labels = np.concatenate([sample.labels for sample in samples])
    all_scores = np.concatenate(scores)
    chosen: set[int] = set()
    for label in labels:
        rows = np.flatnonzero((all_labels == label) & ~np.isnan(all_scores))
        ranked = images[rows[np.argsort(all_scores[rows], kind="stable")]].tolist()
        chosen.update(ranked[:count], ranked[-count:])
    return [samples[index].id for index in sorted(chosen)]


def select_exemplars(
    run: Run[Config], model: DeformableDETR, samples: list[Sample], earlier: list[str], task: int
) -> list[str]:
    """The replay list after a task, from its unaugmented training images and the last list."""

    def score(batch: Batch, group: Sequence[Sample]) -> list[Array]:
        rows = zip(object_scores(model, batch), group, strict=True)
        return [scores[: len(sample.labels)] for scores, sample in rows]

    config, new = run.config, [sample.id for sample in samples]
    if len(samples) > config.replay.keep_all:
        model.eval()
        scores = infer(score, samples, run, "exemplars")
        new = extremes(samples, scores, model.classes.introduced(task), config.replay.exemplars)
    united = sorted({*earlier, *new})
    order = np.random.default_rng([config.run.seed, task]).permutation(len(united))
    caps = config.replay.replay_caps
    return sorted(united[index] for index in order[: caps[task - 1] if task <= len(caps) else None])


def earlier_exemplars(
    run: Run[Config], model: DeformableDETR, benchmark: Benchmark, task: int
) -> list[str]:
    """Returns the ids on the replay list before `task`."""
    if run.start is None or task == 1:
        return []
    if run.start.exemplars is not None:
        return [sample.id for sample in run.start.exemplars]
    exemplars: list[str] = []
    for earlier in range(1, task):  # an official checkpoint comes without them
        samples = [s.only(benchmark.classes.introduced(earlier)) for s in benchmark.train(earlier)]
        check_images(samples)
        exemplars = select_exemplars(run, model, samples, exemplars, earlier)
    return exemplars
