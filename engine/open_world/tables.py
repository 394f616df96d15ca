"""`main_open_world.py --eval`: the paper's table, of finished tasks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets.benchmark import is_custom
from datasets.open_world import open_benchmark
from engine.checkpoint import FILE_NAME, Checkpoint, load_checkpoint
from engine.config.command import Command
from engine.config.open_world import Config
from engine.open_world.evaluate import evaluate_task
from engine.run import Record, Run, locked
from engine.runtime import Runtime
from evaluation.tables import (
    caption,
    markdown,
    metrics_table,
    notes,
    paper_table,
    scoring_of,
    show_tables,
)
from util.config import override_sections, to_flat_dict
from util.errors import UserError
from util.process import log


def log_metrics(record: Record) -> None:
    """Prints one task's table, with a row for each source of images if there are several."""
    sources = record["by_source"] if len(record["by_source"]) > 1 else {}
    table = metrics_table({f"task {record['task']}": record} | sources, scoring_of(record))
    log("\n".join(["", caption(record), markdown(table), *notes(record)]))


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
        wanted = (
            benchmark if is_custom(flags.get("benchmark")) else flags.get("benchmark", benchmark)
        )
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


def evaluate_tasks(command: Command, flags: dict[str, Any], runtime: Runtime) -> None:
    """Prints and writes the paper's table. Flags that only concern training are ignored."""
    shared = {"subset", "max_images", "scoring", "eval_on", "test_list", "official_batches"}
    usable = shared | {"data", "short_side", "long_side", "threshold"}
    changes = {name: value for name, value in flags.items() if name in usable}
    if is_custom(flags.get("benchmark")):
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
        log(f"{config.data.benchmark}, task {checkpoint.task}: evaluating {checkpoint.path}")
        if benchmark is None or benchmark.config != config.data:
            benchmark = open_benchmark(config.data, command.download)
        run = Run(config, checkpoint.flags, None, runtime, output / f"task{checkpoint.task}")
        with locked(run.folder):
            record, folder = evaluate_task(run, checkpoint, benchmark)
        log(f"  results in {folder}")
        # Like the first task's own results, the table of another evaluation gets another name.
        name = f"results-{benchmark.name}" + (f"-{folder.name}" if folder.parent != output else "")
        stem = stems.setdefault((output, benchmark.name), output / name)
        records.setdefault(stem, []).append(record)
    for stem, own in records.items():
        own.sort(key=lambda record: record["task"])
        by_task = {f"task {record['task']}": record for record in own}
        details = metrics_table(by_task, scoring_of(own[0]))
        tables = {stem.name: paper_table(own), f"{stem.name}-details": details}
        show_tables(stem.parent, tables, caption(own[0]), notes(own[-1]))
