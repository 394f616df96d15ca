"""`main_ood.py --eval`: evaluating finished runs, and printing the paper's tables of them."""

import re
from collections.abc import Hashable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from datasets.benchmark import is_custom
from datasets.staged import host_of, open_staged_benchmark
from engine.checkpoint import FILE_NAME, Checkpoint, load_ood_checkpoint
from engine.config.command import OodCommand, finished_ood_runs
from engine.config.ood import EVALUATION_FLAGS, OodConfig
from engine.ood.evaluate import evaluate_run
from engine.ood.evaluate_stage import evaluate_stage
from engine.ood.image_sets import ImageSets, read_for_evaluation
from engine.run import Run, report_tables
from engine.run_folder import Record, is_writable, locked, reserve
from engine.runtime import Runtime
from evaluation.ood_figures import compare_runs
from evaluation.ood_tables import Rows, additions_table, ood_caption, ood_notes, protocol_table
from evaluation.staged_tables import published_table, stage_caption, stage_table
from evaluation.tables import markdown
from util.config import override_sections
from util.errors import UserError
from util.process import is_main_process, log

CHANGEABLE_FLAGS = EVALUATION_FLAGS | {"subset", "max_images", "short_side", "long_side"}
STAGE_TABLES = {"iod": "results-incremental", "oca": "results-open-vocabulary"}


class Evaluation(NamedTuple):
    """Holds one evaluated run."""

    host: str
    title: str  # of its row, which it shares with the same run's other seeds
    record: Record
    folder: Path


def log_ood_metrics(record: Record) -> None:
    """Prints one OOD run's tables."""
    rows = {record["method"]: [record]}
    log(f"\n{ood_caption(record)}\n\n{markdown(protocol_table(rows))}")
    log("\n".join(["", markdown(additions_table(rows)), *ood_notes(rows)]))


def log_stage_metrics(records: list[Record]) -> None:
    """Prints the table of one iOD or OCA run, with a row for each stage."""
    rows = {f"stage {record['stage']}": [record] for record in records}
    log(f"\n{stage_caption(records[-1])}\n\n{markdown(stage_table(rows))}")


def evaluate_runs(command: OodCommand, flags: dict[str, Any], runtime: Runtime) -> None:
    """Prints and writes the paper's tables. The folders `<row>/seed<N>` make one row together."""
    root = Path(command.checkpoint or command.output_folder(flags))
    paths = finished_ood_runs(root) or ([root] if command.checkpoint else [])
    if not paths:
        raise UserError(
            f"{root} holds no finished OOD run; run `torchrun main_ood.py` first, or pass --output "
            "or --checkpoint"
        )
    changes = {name: value for name, value in flags.items() if name in CHANGEABLE_FLAGS}
    if is_custom(flags.get("benchmark")):  # a user's dataset may have moved, or be another one
        changes["benchmark"] = flags["benchmark"]

    evaluator, evaluations = _Evaluator(command.download), []
    for path in paths:
        checkpoint = load_ood_checkpoint(path)
        checkpoint.require(flags.get("benchmark"), None)
        if "benchmark" in changes and host_of(checkpoint.config.data.benchmark) != "ood":
            raise UserError(
                f"{checkpoint.path} can be scored only on {checkpoint.config.data.benchmark}; drop "
                "--benchmark"
            )
        implied = checkpoint.config.images.implied(changes)
        config = override_sections(checkpoint.config, implied | changes)
        log(f"{config.data.benchmark}: evaluating {checkpoint.path}")
        folder, relative = checkpoint.path.parent, path.relative_to(root)
        if command.checkpoint and (command.output or checkpoint.path.name != FILE_NAME):
            folder = command.output_folder(checkpoint.flags) / relative
        run = Run(config, checkpoint.flags, None, runtime, folder)
        record, folder = evaluator.evaluate(run, checkpoint)
        parts = [part for part in relative.parts if not re.fullmatch(r"seed\d+", part)]
        title = "/".join(parts) or config.model.method
        evaluations.append(Evaluation(host_of(config.data.benchmark), title, record, folder))

    # The table of one run lies with its results, and so is kept apart from other evaluations'.
    output = evaluations[0].folder if paths == [root] else Path(command.output or root)
    for host in ("ood", *STAGE_TABLES):
        if of_host := [evaluation for evaluation in evaluations if evaluation.host == host]:
            show = _show_ood if host == "ood" else _show_stages
            show(of_host, root, output)


class _Evaluator:
    """Evaluates runs one after another, and reads the data once for those that share it."""

    def __init__(self, downloading: bool) -> None:
        self.downloading = downloading
        self.open_staged = cache(partial(open_staged_benchmark, downloading=downloading))
        self.image_sets: dict[Hashable, ImageSets] = {}

    def evaluate(
        self, run: Run[OodConfig], checkpoint: Checkpoint[OodConfig]
    ) -> tuple[Record, Path]:
        data = run.config.data
        if host_of(data.benchmark) != "ood":
            with locked(run.folder):
                return evaluate_stage(run, checkpoint, self.open_staged(data))
        key = data, checkpoint.config.data, checkpoint.classes, checkpoint.trained_images
        if key not in self.image_sets:
            self.image_sets[key] = read_for_evaluation(data, checkpoint, self.downloading)
        with locked(run.folder):
            return evaluate_run(run, checkpoint, self.image_sets[key])


def _rows(evaluations: Sequence[Evaluation]) -> Rows:
    rows: dict[str, list[Record]] = {}
    for evaluation in evaluations:
        rows.setdefault(evaluation.title, []).append(evaluation.record)
    return rows


def _different_images(root: Path) -> UserError:
    return UserError(
        f"the runs in {root} were scored on different images; pass one run's folder as --output, "
        "or the same --ood-sets and --max-images for all"
    )


def _show_ood(evaluations: Sequence[Evaluation], root: Path, output: Path) -> None:
    captions = {ood_caption(evaluation.record) for evaluation in evaluations}
    if len(captions) > 1:
        raise _different_images(root)
    rows = _rows(evaluations)
    tables = {"results-ood": protocol_table(rows), "results-ood-additions": additions_table(rows)}
    report_tables(output, tables, captions.pop(), ood_notes(rows))
    if len(rows) > 1 and is_writable(output):
        reserve(output, ["figures"])
        figures: dict[str, Path] = {}
        for evaluation in evaluations:  # a row's first seed stands for it
            figures.setdefault(evaluation.title, evaluation.folder / "figures")
        if is_main_process():
            compare_runs(output / "figures", figures, rows)


def _show_stages(evaluations: Sequence[Evaluation], root: Path, output: Path) -> None:
    records = [evaluation.record for evaluation in evaluations]
    test_lists = {(record["benchmark"], record["list_digest"]) for record in records}
    if len(test_lists) > len({record["benchmark"] for record in records}):
        raise _different_images(root)
    name, rows = STAGE_TABLES[evaluations[0].host], _rows(evaluations)
    tables = {name: stage_table(rows)}
    if published := published_table(rows):
        tables[f"{name}-published"] = published
    captions = sorted({stage_caption(record) for record in records})
    report_tables(output, tables, "\n".join(captions), [])
