"""Exemplar selection: the images of each new class's highest- and lowest-scoring objects.

Later tasks replay these images. `object_scores` gives the scores, and `extremes` is the rule that
chooses by them. Their settings are `ReplayConfig`, in engine/config/open_world.py.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from datasets.open_world import Benchmark
from engine.checks import check_images
from engine.config.open_world import Config
from engine.infer import infer
from engine.run import Run
from models.deformable_detr import DeformableDETR
from util.batch import Batch
from util.structures import Array, Sample


def select_exemplars(
    run: Run[Config],
    model: DeformableDETR,
    samples: list[Sample],
    labels: Iterable[int],
    earlier: list[str],
    task: int,
) -> list[str]:
    """Returns the ids on the replay list after a task.

    The list is the `earlier` one and the exemplars of the classes `labels` among the task's
    training images `samples`, cut at random to the task's cap.
    """
    config = run.config.replay

    def score(batch: Batch, group: Sequence[Sample]) -> list[Array]:
        padded = zip(object_scores(model, batch), group, strict=True)
        return [scores[: len(sample.labels)] for scores, sample in padded]

    if len(samples) <= config.keep_all:
        new = [sample.id for sample in samples]
    else:
        model.eval()
        scores = infer(score, samples, run, "exemplars")
        new = extremes(samples, scores, labels, config.exemplars)
    ids = sorted({*earlier, *new})
    cap = config.replay_caps[task - 1] if task <= len(config.replay_caps) else len(ids)
    order = np.random.default_rng([run.config.run.seed, task]).permutation(len(ids))
    return sorted(ids[index] for index in order[:cap])


def object_scores(model: DeformableDETR, batch: Batch) -> Array:
    """Returns each target's class probability at the query matched to it, or NaN, as (B, T)."""
    outputs = model.last_layer(batch)
    target_of_query = model.assign(outputs, batch).cpu().numpy()  # (B, Q), -1 if there is none
    probabilities = model.confidence(outputs).cpu().numpy()  # (B, Q, known + 1)
    labels = batch.targets.labels.clamp(max=model.known).cpu().numpy()
    images, queries = np.nonzero(target_of_query >= 0)
    targets = target_of_query[images, queries]
    scores = np.full(labels.shape, np.nan)
    scores[images, targets] = probabilities[images, queries, labels[images, targets]]
    return scores


def extremes(
    samples: Sequence[Sample], scores: Sequence[Array], labels: Iterable[int], count: int
) -> list[str]:
    """Returns the ids of the images with each class's `count` lowest and highest scores."""
    image_of_object = np.repeat(np.arange(len(samples)), [len(s.labels) for s in samples])
    all_labels = np.concatenate([sample.labels for sample in samples])
    all_scores = np.concatenate(scores)
    chosen: set[int] = set()
    for label in labels:
        objects = np.flatnonzero((all_labels == label) & ~np.isnan(all_scores))
        ascending = objects[np.argsort(all_scores[objects], kind="stable")]
        images = image_of_object[ascending].tolist()
        chosen.update(images[:count], images[-count:])
    return [samples[index].id for index in sorted(chosen)]


def earlier_exemplars(
    run: Run[Config], model: DeformableDETR, benchmark: Benchmark, task: int
) -> list[str]:
    """Returns the ids on the replay list before `task`."""
    if run.start is None or task == 1:
        return []
    if run.start.exemplars is not None:
        return [sample.id for sample in run.start.exemplars]
    ids: list[str] = []
    for earlier_task in range(1, task):  # an official checkpoint comes without exemplars
        introduced = benchmark.classes.introduced(earlier_task)
        samples = [sample.only(introduced) for sample in benchmark.train(earlier_task)]
        check_images(samples)
        ids = select_exemplars(run, model, samples, introduced, ids, earlier_task)
    return ids
