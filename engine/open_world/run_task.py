"""`main_open_world.py`: from its flags to one trained and evaluated task."""

import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from datasets.benchmark import is_custom
from datasets.open_world import Benchmark, CustomBenchmark, open_benchmark
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.config.command import Command
from engine.config.open_world import Config
from engine.config.open_world_presets import make_config
from engine.open_world.evaluate import evaluate_task
from engine.open_world.task import train_task
from engine.open_world.teach import teach
from engine.run import locked, say_where
from engine.runtime import Runtime
from evaluation.tables import caption, markdown, metrics_table, notes, scoring_of
from util.config import override_sections
from util.errors import UserError
from util.process import log

MOST_QUERIES = 900


def _starting_point(
    command: Command, flags: dict[str, Any]
) -> tuple[int, Checkpoint[Config] | None]:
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


def _inherited(start: Checkpoint[Config], typed: dict[str, Any]) -> dict[str, Any]:
    """The earlier task's flags that still apply."""
    dropped = {"threshold"}
    if "cue" in typed or "{task}" not in start.flags.get("pseudo_labels", ""):
        dropped.add("pseudo_labels")
    if "pseudo_labels" in typed and start.flags.get("pseudo_labels") != typed["pseudo_labels"]:
        dropped.add("cue")
    flags = {name: value for name, value in start.flags.items() if name not in dropped}
    if "pseudo_labels" in start.flags.keys() - flags.keys() - typed.keys() and "cue" not in typed:
        log(f"{start.flags['pseudo_labels']} has no {{task}} in its path, so it is not used again")
    if "proposal_backbone" not in typed:
        flags["proposal_backbone_weights"] = start.config.proposals.backbone_weights
    flags["preset"] = start.config.run.preset
    return flags | asdict(start.config.model)  # whole, since a preset may have changed meanwhile


def _require_planned(task: int, benchmark: Benchmark, start: Checkpoint[Config] | None) -> None:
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


def _queries_for(benchmark: Benchmark, task: int) -> int:
    """Half as many again as the objects of all but the most crowded tenth of the images."""
    known = range(benchmark.classes.known(task))
    counts = [len(sample.only(known).labels) for sample in benchmark.train(task)]
    return min(MOST_QUERIES, math.ceil(1.5 * np.quantile(counts, 0.9)))


def run_task(command: Command, typed: dict[str, Any], runtime: Runtime) -> None:
    task, start = _starting_point(command, typed)
    inherited = _inherited(start, typed) if start else {}
    if command.teach:  # one lesson without replay must not make every later one forget
        inherited.pop("replay", None)
    flags = command.with_benchmark(inherited | typed)
    config, folder = make_config(flags, task), command.output_folder(flags) / f"task{task}"
    log(
        f"{flags['benchmark']}, task {task}: {config.model.method}, preset {config.run.preset}, "
        f"in {folder}"
    )
    if task > 1 and config.data.grouping != "D" and not command.teach:
        raise UserError(
            f"grouping {config.data.grouping} exists for task 1 alone; use D from task 1 on"
        )
    benchmark = open_benchmark(config.data, command.download)
    if not command.teach:
        _require_planned(task, benchmark, start)
    if isinstance(benchmark, CustomBenchmark) and not command.teach:
        log(benchmark.dataset.summary())
        may_grow = start is None or config.model.dense_queries  # others have weights of their own
        queries = _queries_for(benchmark, task) if may_grow and "queries" not in typed else 0
        if queries > config.model.queries:
            log(f"its images are crowded, so the detector gets {queries} queries")
            config = override_sections(config, {"queries": queries})
    with locked(folder):
        if command.teach and start:
            checkpoint = teach(
                Path(command.teach), config, flags, benchmark, start, runtime, folder
            )
        else:
            checkpoint = train_task(task, config, flags, benchmark, start, runtime, folder)
        record, folder = evaluate_task(checkpoint, config, benchmark, runtime, folder)
    sources = record["by_source"] if len(record["by_source"]) > 1 else {}
    table = metrics_table({f"task {task}": record} | sources, scoring_of(record))
    log("\n".join(["", caption(record), markdown(table), *notes(record)]))
    say_where(folder)
