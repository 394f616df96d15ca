"""Chooses the images that a task is scored on: the test images that it was never trained on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from datasets.benchmark import benchmark_name, deterministic_subset
from datasets.open_world import Benchmark, open_benchmark
from engine.checkpoint import Checkpoint
from engine.checks import check_images
from engine.config.open_world import Config
from engine.trained_images import was_trained_on, without_trained
from util.errors import UserError
from util.process import log
from util.structures import Sample


class EvaluationSet(NamedTuple):
    """Holds the images of a benchmark that are scored, with the benchmark's labels."""

    benchmark: Benchmark
    samples: list[Sample]
    left_out: int = 0  # test images that the run was trained on


def open_for_evaluation(
    config: Config, checkpoint: Checkpoint[Config], downloading: bool
) -> Benchmark:
    """Opens the benchmark of `--eval`.

    A custom dataset without splits is all test images, unless it is the run's, and unchanged.
    """
    config.data.require_present()
    return _open(config, checkpoint, downloading, keep_split_if=all)


def open_for_teaching(
    config: Config, start: Checkpoint[Config], lesson: Path, downloading: bool
) -> Benchmark | None:
    """Opens the benchmark of `--teach`, or returns None if it is gone: teaching does not need it.

    A custom dataset keeps its training split if the run uses any of it, so that the lesson may too.
    """
    if config.data.benchmark is None:
        return None
    if config.data.is_missing:
        log(
            f"the run's dataset, {benchmark_name(config.data.benchmark)}, is not where it was, so "
            "the result is not scored on it; --benchmark names a test set"
        )
        return None
    if str(lesson.resolve()) == config.data.benchmark:
        return open_benchmark(config.data, downloading)
    return _open(config, start, downloading, keep_split_if=any)


def evaluation_set(
    config: Config, benchmark: Benchmark, task: int, checkpoints: Sequence[Checkpoint[Config]]
) -> EvaluationSet:
    """Returns the checked images to score, without those that a checkpoint was trained on."""
    settings = config.evaluation
    if settings.eval_on == "train":
        listed, checkpoints = benchmark.train(min(task, benchmark.tasks)), []
    else:
        listed = benchmark.test(settings.eval_on, repeats=settings.test_list == "repeats")
    if not config.data.is_custom:  # a published list stands, unless a lesson got into it
        checkpoints = [
            checkpoint for checkpoint in checkpoints if "taught" in checkpoint.provenance
        ]
    unseen = without_trained(listed, checkpoints, config.data.benchmark) if checkpoints else listed
    if not unseen:
        raise UserError(
            f"the run was trained on every test image of {config.data.benchmark}; pass other "
            "images as --benchmark, or add --eval-on train"
        )
    samples = _capped(unseen, config)
    check_images(samples)
    return EvaluationSet(benchmark, samples, left_out=len(listed) - len(unseen))


def all_test_images(config: Config, benchmark: Benchmark) -> list[Sample]:
    """Returns every image that the run may be scored on, whatever `--max-images` is."""
    if benchmark.max_images:
        benchmark = open_benchmark(replace(benchmark.config, max_images=None))
    splits = ["test", "val"] if config.evaluation.eval_on == "val" else ["test"]
    return [sample for split in splits for sample in benchmark.test(split)]


def _open(
    config: Config,
    checkpoint: Checkpoint[Config],
    downloading: bool,
    keep_split_if: Callable[[list[bool]], bool],
) -> Benchmark:
    """Opens a dataset as for training if `all` or `any` of its training split was trained on."""
    if not config.data.is_custom:
        return open_benchmark(config.data, downloading)
    data = replace(config.data, max_images=None)  # `evaluation_set` applies it, to unseen images
    with suppress(UserError):  # it has no training split; any other fault is raised again below
        benchmark = open_benchmark(data)
        samples = _capped(benchmark.train(1), checkpoint.config)
        if keep_split_if(was_trained_on(checkpoint, samples)):
            return benchmark
    return open_benchmark(data, test_only=True)


def _capped(samples: list[Sample], config: Config) -> list[Sample]:
    most = config.data.max_images
    return deterministic_subset(samples, most) if most else samples
