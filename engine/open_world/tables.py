"""`main_open_world.py --eval` evaluates finished tasks, and prints the paper's table of them."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from datasets.benchmark import benchmark_name, is_custom
from engine.checkpoint import FILE_NAME, Checkpoint, OptimizerState, load_checkpoint
from engine.config.command import Command
from engine.config.open_world import Config
from engine.open_world.evaluate import evaluate_task
from engine.open_world.evaluation_set import evaluation_set, open_for_evaluation
from engine.open_world.start import follows
from engine.run import Run, report_tables
from engine.run_folder import locked
from engine.runtime import Runtime
from evaluation.tables import caption, notes, result_tables
from util.config import override_sections, to_flat_dict
from util.errors import UserError
from util.process import log

# One table has one protocol, so the first task's values of these settings serve every task.
PROTOCOL_FLAGS = {"subset", "max_images", "scoring", "eval_on", "test_list", "official_batches"}
EVALUATION_FLAGS = PROTOCOL_FLAGS | {"data", "short_side", "long_side", "threshold"}


def evaluate_tasks(command: Command, typed: Mapping[str, Any], runtime: Runtime) -> None:
    """Prints and writes a table for each benchmark. Flags that concern training are ignored."""
    checkpoints = _find_checkpoints(command, typed)
    first_task = to_flat_dict(checkpoints[0].config)
    changes = {name: first_task[name] for name in PROTOCOL_FLAGS}
    changes |= {name: typed[name] for name in EVALUATION_FLAGS & typed.keys()}
    if is_custom(typed.get("benchmark")):
        changes["benchmark"] = typed["benchmark"]
    by_benchmark: dict[str, list[Checkpoint[Config]]] = {}
    for checkpoint in checkpoints:
        name = benchmark_name(changes.get("benchmark", checkpoint.config.data.benchmark))
        by_benchmark.setdefault(name, []).append(checkpoint)
    for tasks in by_benchmark.values():
        _evaluate_table(command, tasks, changes, runtime)


def _evaluate_table(
    command: Command,
    checkpoints: list[Checkpoint[Config]],
    changes: Mapping[str, Any],
    runtime: Runtime,
) -> None:
    """Evaluates the tasks on the images that none of them was trained on, and shows their table."""
    last = checkpoints[-1]  # it knows best where the dataset is, and what has been trained on
    last_config = override_sections(last.config, changes)
    benchmark = open_for_evaluation(last_config, last, command.download)
    images = evaluation_set(last_config, benchmark, last.task, checkpoints)
    if summary := benchmark.summary():
        log(summary)
    records, folders = [], []
    for checkpoint in checkpoints:
        task, implied = checkpoint.task, checkpoint.config.images.implied(changes)
        config = override_sections(checkpoint.config, implied | dict(changes))
        log(f"{benchmark.name}, task {task}: evaluating {checkpoint.path}")
        if config.evaluation.eval_on == "train":  # each task has its own list
            images = evaluation_set(config, benchmark, task, [])
        output = _output_folder(command, checkpoint)
        run = Run(config, checkpoint.flags, None, runtime, output / f"task{task}")
        with locked(run.folder):
            record, folder = evaluate_task(run, checkpoint, images)
        log(f"  results in {folder}")
        records.append(record)
        folders.append(folder)
    name = f"results-{benchmark.name}"
    if folders[0].name.startswith("eval-"):  # like the results, their table lies beside the first
        name += f"-{folders[0].name}"
    report_tables(output, result_tables(name, records), caption(records[0]), notes(*records))


def _output_folder(command: Command, checkpoint: Checkpoint[Config]) -> Path:
    """Returns the folder that gets task<N>/: by default, the checkpoint's run if it lies in one."""
    in_run = checkpoint.path.parts[-2:] == (f"task{checkpoint.task}", FILE_NAME)
    if in_run and command.output is None:
        return checkpoint.path.parent.parent
    return command.output_folder(checkpoint.flags)


def _find_checkpoints(command: Command, typed: Mapping[str, Any]) -> list[Checkpoint[Config]]:
    """Returns the checkpoints that the flags ask for, in order of task."""
    given = Path(command.checkpoint or command.output_folder(typed))
    benchmark = typed.get("benchmark")
    if command.checkpoint and (not given.is_dir() or (given / FILE_NAME).exists()):
        checkpoint = load_checkpoint(given, benchmark, command.task)
        checkpoint.require(benchmark, command.task)
        return [checkpoint]
    paths = sorted(given.glob(f"task{command.task or '[0-9]*'}/{FILE_NAME}"))
    if command.checkpoint and not paths:
        paths = sorted(given.rglob("*.pth"))
    found: dict[tuple[int, str], Checkpoint[Config]] = {}
    for checkpoint in map(load_checkpoint, paths):
        task, stored = checkpoint.task, str(checkpoint.config.data.benchmark)
        fits_benchmark = benchmark in (None, stored) or is_custom(benchmark)
        if command.task not in (None, task) or not fits_benchmark:
            continue
        if other := found.get((task, stored)):
            raise UserError(
                f"{other.path} and {checkpoint.path} are both task {task}; keep one there"
            )
        found[task, stored] = replace(checkpoint, optimizer_state=OptimizerState())  # it is large
    if not found:
        raise UserError(
            f"{given} holds no trained task of the kind asked for; run `torchrun "
            "main_open_world.py --task 1` first, or pass --output or --checkpoint"
        )
    return _without_stale([found[key] for key in sorted(found)])


def _without_stale(checkpoints: list[Checkpoint[Config]]) -> list[Checkpoint[Config]]:
    """Returns the tasks before the first one that did not start from the task before it."""
    for index, (earlier, later) in enumerate(pairwise(checkpoints), 1):
        is_next = later.path.name == FILE_NAME and later.task == earlier.task + 1
        if is_next and not follows(later.path.parent, earlier):
            stale = ", ".join(str(checkpoint.path.parent) for checkpoint in checkpoints[index:])
            log(
                f"task {later.task} did not start from today's task {earlier.task}, so the table "
                f"leaves out {stale}. Delete and train them again, or pass --task"
            )
            return checkpoints[:index]
    return checkpoints
