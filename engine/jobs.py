"""The two jobs of `main_open_world.py`: run one task, or evaluate finished ones."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from datasets.folder import is_own
from datasets.open_world import Benchmark, OwnBenchmark, open_benchmark
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.command import Command
from engine.config import Config
from engine.devices import Hardware
from engine.presets import make_config
from engine.report import evaluate_task
from engine.run_folder import locked
from engine.task import train_task
from engine.teach import teach
from evaluation.tables import caption, markdown, metrics_table, notes, paper_table, write_table
from util.config import override_sections, to_flat_dict
from util.errors import UserError
from util.process import is_first, say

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
        if task == 1 and is_own(flags.get("benchmark")):  # any run can start a user's dataset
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


def _queries_for(benchmark: Benchmark) -> int:
    """Half as many again as the objects of all but the most crowded tenth of the images."""
    known = benchmark.classes.introduced(1)
    counts = [len(sample.only(known).labels) for sample in benchmark.train(1)]
    return min(MOST_QUERIES, math.ceil(1.5 * np.quantile(counts, 0.9)))


def run_task(command: Command, flags: dict[str, Any], hardware: Hardware) -> None:
    task, start = _starting_point(command, flags)
    inherited = _inherited(start, flags) if start else {}
    if command.teach:  # one lesson without replay must not make every later one forget
        inherited.pop("replay", None)
    flags = command.with_benchmark(inherited | flags)
    config, folder = make_config(flags, task), command.output_folder(flags) / f"task{task}"
    say(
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
    if isinstance(benchmark, OwnBenchmark) and not command.teach:
        say(benchmark.dataset.summary())
        if "queries" not in flags and (queries := _queries_for(benchmark)) > config.model.queries:
            say(f"its images are crowded, so the detector gets {queries} queries")
            config = override_sections(config, {"queries": queries})
    with locked(folder):
        if command.teach and start:
            checkpoint = teach(
                Path(command.teach), config, flags, benchmark, start, hardware, folder
            )
        else:
            checkpoint = train_task(task, config, flags, benchmark, start, hardware, folder)
        record, folder = evaluate_task(checkpoint, config, benchmark, hardware, folder)
    _print_task(record, folder)


def _scoring(record: dict[str, Any]) -> str:
    return f"{record['evaluation']['scoring']} scoring"


def _print_task(record: dict[str, Any], folder: Path) -> None:
    sources = record["by_source"] if len(record["by_source"]) > 1 else {}
    table = metrics_table({f"task {record['task']}": record} | sources, _scoring(record))
    say("\n".join(["", caption(record), markdown(table), *notes(record)]))
    say(f"Results: {folder}    Pictures: {folder / 'figures'}")
    say(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")


def _checkpoints(command: Command, flags: dict[str, Any]) -> Iterator[Checkpoint[Config]]:
    given = Path(command.checkpoint or command.output_folder(flags))
    if command.checkpoint and (not given.is_dir() or (given / FILE_NAME).exists()):
        checkpoint = load_checkpoint(given, flags.get("benchmark"), command.task)
        checkpoint.require(flags.get("benchmark"), command.task)
        yield checkpoint
        return
    paths = sorted(given.glob(f"task{command.task or '[0-9]*'}/{FILE_NAME}"))
    if command.checkpoint and not paths:
        paths = sorted(given.rglob("*.pth"))
    tasks: dict[tuple[object, int], Path] = {}
    for checkpoint in map(load_checkpoint, paths):
        benchmark, task = checkpoint.config.data.benchmark, checkpoint.task
        wanted = benchmark if is_own(flags.get("benchmark")) else flags.get("benchmark", benchmark)
        if (wanted, command.task or task) != (benchmark, task):
            continue
        if (other := tasks.setdefault((benchmark, task), checkpoint.path)) != checkpoint.path:
            raise UserError(f"{other} and {checkpoint.path} are both task {task}; keep one there")
        yield checkpoint
    if not tasks:
        raise UserError(
            f"{given} holds no trained task of the kind asked for; run `torchrun "
            "main_open_world.py --task 1` first, or pass --output or --checkpoint"
        )


def evaluate_tasks(command: Command, flags: dict[str, Any], hardware: Hardware) -> None:
    """Prints and writes the paper's table. Flags that only concern training are ignored."""
    shared = {"subset", "max_images", "scoring", "eval_on", "test_list", "official_batches"}
    usable = shared | {"data", "short_side", "long_side", "threshold"}
    changes = {name: value for name, value in flags.items() if name in usable}
    if is_own(flags.get("benchmark")):
        changes["benchmark"] = flags["benchmark"]
    records: dict[Path, list[dict[str, Any]]] = {}
    stems: dict[tuple[Path, str], Path] = {}
    benchmark = None
    for checkpoint in _checkpoints(command, flags):
        config = override_sections(checkpoint.config, changes)
        changes |= {name: to_flat_dict(config)[name] for name in shared}  # one table, one protocol
        output = command.output_folder(checkpoint.flags)
        if command.output is None and checkpoint.path.parent.name == f"task{checkpoint.task}":
            output = checkpoint.path.parent.parent if checkpoint.path.name == FILE_NAME else output
        say(f"{config.data.benchmark}, task {checkpoint.task}: evaluating {checkpoint.path}")
        if benchmark is None or benchmark.config != config.data:
            benchmark = open_benchmark(config.data, command.download)
        with locked(folder := output / f"task{checkpoint.task}"):
            record, folder = evaluate_task(checkpoint, config, benchmark, hardware, folder)
        say(f"  results in {folder}")
        # Like the first task's own results, the table of another evaluation gets another name.
        name = f"results-{benchmark.name}" + (f"-{folder.name}" if folder.parent != output else "")
        records.setdefault(stems.setdefault((output, benchmark.name), output / name), []).append(
            record
        )
    for stem, own in records.items():
        own.sort(key=lambda record: record["task"])
        details = metrics_table(
            {f"task {record['task']}": record for record in own}, _scoring(own[0])
        )
        tables = {stem: paper_table(own), stem.with_name(f"{stem.name}-details"): details}
        say(f"\n{caption(own[0])}")
        for path, table in tables.items():
            say(f"\n{markdown(table)}")
            if is_first():
                write_table(path, table, caption(own[0]))
        say("\n".join([*notes(own[-1]), "", f"Tables: {stem}.md, .csv and .tex"]))
