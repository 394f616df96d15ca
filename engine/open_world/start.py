"""What a task starts from: the earlier task's checkpoint, and the benchmark's plan."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from datasets.benchmark import is_custom
from datasets.open_world import Benchmark
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.config.command import Command
from engine.config.open_world import Config
from engine.run_folder import holds_training, read_record
from engine.untrained import untrained_checkpoint
from util.boxes import xyxy_to_xywh
from util.config import override_sections
from util.errors import UserError
from util.process import log

SMALL_OBJECT_SIDE = 21  # pixels, or 1.5 of DINOv2's patches
MAX_ENLARGEMENT = 4 / 3  # which makes the backbone about twice as slow


def find_start(command: Command, typed: Mapping[str, Any]) -> tuple[int, Checkpoint[Config] | None]:
    """Returns the task to train, and the checkpoint that it starts from."""
    benchmark = typed.get("benchmark")
    if command.checkpoint or command.teach:
        path = command.checkpoint
        start = load_checkpoint(Path(path), benchmark) if path else untrained_checkpoint(typed)
        task = command.task or start.task + 1
        if command.teach and task != start.task + 1:
            raise UserError(f"--teach trains task {start.task + 1} of {start.path}; drop --task")
        if task == 1 and (is_custom(benchmark) or not path):  # any run can start a user's dataset
            return task, start
    elif (task := command.task or 1) == 1:
        return task, None
    else:
        start = _previous_task(command.output_folder(typed), task)
    start.require(benchmark, max(1, task - 1))
    return task, start


def follows(folder: Path, earlier: Checkpoint[Config]) -> bool:
    """Tells whether the task in `folder` started from these weights, as far as it has a record."""
    path = folder / "config.json"
    return not path.exists() or read_record(path)["starting_weights"] == earlier.digest


def require_planned(task: int, benchmark: Benchmark, start: Checkpoint[Config] | None) -> None:
    """Raises unless the benchmark plans this task after the classes that `start` knows."""
    if task > 1 and benchmark.config.grouping != "D":
        raise UserError(
            f"grouping {benchmark.config.grouping} exists for task 1 alone; use D from task 1 on"
        )
    if task > benchmark.tasks:
        raise UserError(
            f"task {benchmark.tasks} is {benchmark.name}'s last task; add --eval to evaluate it, "
            "or --teach to give it more classes"
        )
    if start and task > 1:
        learnt = start.classes.labels_in(benchmark.classes)[: start.classes.known(start.task)]
        if learnt != list(range(benchmark.classes.known(task - 1))):
            raise UserError(
                f"{start.path} knows other classes than {benchmark.name} has before task {task}; "
                "add classes with --teach, or start again with --task 1"
            )


def flags_of_earlier_release(folder: Path) -> dict[str, Any]:
    """Returns the flags that keep a run in `folder` on the detector that it was begun with.

    Version 0.1.0 had no general head, and another cue under `laptop`. Its command must still resume
    or reopen its run.
    """
    path = folder / "config.json"
    if not (holds_training(folder) and path.exists()):
        return {}
    stored = read_record(path)
    return {} if "general_head" in stored else {"general_head": "none", "cue": stored["cue"]}


def with_enough_queries(config: Config, queries: int, start: Checkpoint[Config] | None) -> Config:
    """Returns the config with at least this many queries, if its detector can gain them."""
    if start and not config.model.dense_queries:  # each of its queries has trained weights
        return config
    if queries <= config.model.queries:
        return config
    log(f"the images are crowded, so the detector gets {queries} queries")
    return override_sections(config, {"queries": queries})


def with_enough_resolution(config: Config, benchmark: Benchmark) -> Config:
    """Returns the config with larger images, if most known objects would be under 1.5 patches."""
    images, known = config.images, range(benchmark.classes.known(1))
    sides = [
        np.sqrt(xyxy_to_xywh(sample.only(known).boxes)[:, 2:].prod(1)) / min(sample.size)
        for sample in benchmark.train(1)
    ]
    median_side = images.short_side * float(np.median(np.concatenate(sides)))
    scale = min(SMALL_OBJECT_SIDE / median_side, MAX_ENLARGEMENT)
    if scale <= 1:
        return config

    def enlarged(side: int) -> int:
        return images.multiple * round(scale * side / images.multiple)

    log(f"the objects are small, so images get a short side of {enlarged(images.short_side)}")
    images = replace(
        images,
        short_side=enlarged(images.short_side),
        long_side=round(scale * images.long_side),
        train_sides=tuple(map(enlarged, images.train_sides)),
    )
    return replace(config, images=images)


def _previous_task(output: Path, task: int) -> Checkpoint[Config]:
    """Returns the checkpoint of the task before `task`, which must follow from those before it."""
    folders = [output / f"task{number}" for number in range(1, task)]
    if not (folders[-1] / FILE_NAME).exists():
        raise UserError(
            f"task {task} starts from {folders[-1]}, which is not trained; first run `torchrun "
            f"main_open_world.py --task {task - 1} --output {shlex.quote(str(output))}` with the "
            "same other flags"
        )
    for earlier, later in pairwise(folders):
        if (earlier / FILE_NAME).exists() and not follows(later, load_checkpoint(earlier)):
            raise UserError(
                f"{later} did not start from today's {earlier}; delete it and the later tasks and "
                f"train them again, or pass --checkpoint {shlex.quote(str(folders[-1]))}"
            )
    return load_checkpoint(folders[-1])
