"""What a task starts from: the earlier task's checkpoint, and the settings that follow from it."""

import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from datasets.benchmark import is_custom
from datasets.open_world import Benchmark
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.config.command import Command
from engine.config.open_world import Config
from util.config import override_sections
from util.errors import UserError
from util.process import log

MOST_QUERIES = 900


def find_start(command: Command, flags: dict[str, Any]) -> tuple[int, Checkpoint[Config] | None]:
    """The task to train, and the checkpoint that it starts from."""
    task, output = command.task or 1, command.output_folder(flags)
    if command.checkpoint:
        start = load_checkpoint(Path(command.checkpoint), flags.get("benchmark"))
        task = command.task or start.task + 1
        if command.teach and task != start.task + 1:
            raise UserError(f"--teach trains task {start.task + 1} of {start.path}; drop --task")
        if task == 1 and is_custom(flags.get("benchmark")):  # any run can start a user's dataset
            return task, start
    elif task == 1:
        return task, None
    elif (output / f"task{task - 1}" / FILE_NAME).exists():
        start = load_checkpoint(output / f"task{task - 1}")
    else:
        raise UserError(
            f"task {task} starts from {output / f'task{task - 1}'}, which is not trained; first "
            f"run `torchrun main_open_world.py --task {task - 1} --output "
            f"{shlex.quote(str(output))}` with the same other flags"
        )
    start.require(flags.get("benchmark"), max(1, task - 1))
    return task, start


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
    known = benchmark.classes.known(task - 1)
    if start and task > 1:
        learnt = start.classes.names[: start.classes.known(start.task)]
        if list(map(benchmark.classes.label_or_unknown, learnt)) != list(range(known)):
            raise UserError(
                f"{start.path} knows other classes than {benchmark.name} has before task {task}; "
                "add classes with --teach, or start again with --task 1"
            )


def with_enough_queries(
    config: Config, benchmark: Benchmark, task: int, start: Checkpoint[Config] | None
) -> Config:
    """Returns the config with more queries if the images are crowded: half as many again as the
    objects of all but the most crowded tenth."""
    if start and not config.model.dense_queries:  # each of its queries has trained weights
        return config
    known = range(benchmark.classes.known(task))
    counts = [len(sample.only(known).labels) for sample in benchmark.train(task)]
    queries = min(MOST_QUERIES, math.ceil(1.5 * np.quantile(counts, 0.9)))
    if queries <= config.model.queries:
        return config
    log(f"its images are crowded, so the detector gets {queries} queries")
    return override_sections(config, {"queries": queries})
