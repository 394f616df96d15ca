"""`main_ood.py --eval`: the paper's tables, of finished runs."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from datasets.benchmark import is_custom
from datasets.custom.ood import open_ood_benchmark
from datasets.staged import StagedBenchmark, host_of
from engine.checkpoint import FILE_NAME, load_ood_checkpoint
from engine.config.command import OodCommand, finished_ood_runs
from engine.config.ood import EVALUATION_FLAGS
from engine.ood.evaluate import TestSets, evaluate_run
from engine.ood.evaluate_stage import evaluate_stage
from engine.run import Record, Run, locked
from engine.runtime import Runtime
from evaluation.ood_figures import plot_rocs, stack_pictures
from evaluation.ood_tables import additions_table, ood_caption, ood_notes, protocol_table
from evaluation.staged import Rows, published_table, stage_caption, stage_table
from evaluation.tables import markdown, show_tables
from util.config import override_sections
from util.errors import UserError
from util.files import read_json
from util.process import is_main_process, log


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
    """Prints and writes the paper's table. Folders `<row>/seed<N>` make one row together."""
    root = Path(command.checkpoint or command.output_folder(flags))
    runs = finished_ood_runs(root) or ([root] if command.checkpoint else [])
    if not runs:
        raise UserError(
            f"{root} holds no finished OOD run; run `torchrun main_ood.py` first, or pass --output "
            "or --checkpoint"
        )
    usable = EVALUATION_FLAGS | {"subset", "max_images", "short_side", "long_side"}
    usable |= {"benchmark"} if is_custom(flags.get("benchmark")) else set()
    changes = {name: value for name, value in flags.items() if name in usable}
    by_host: dict[str, dict[str, list[dict[str, Any]]]] = {}
    folders: dict[str, Path] = {}
    read_sets = cache(lambda data: TestSets.read(open_ood_benchmark(data, command.download)))
    read_staged = cache(lambda data: StagedBenchmark(data, command.download))
    for run in runs:
        checkpoint = load_ood_checkpoint(run)
        checkpoint.require(flags.get("benchmark"), None)
        config = override_sections(checkpoint.config, changes)
        log(f"{config.data.benchmark}: evaluating {checkpoint.path}")
        host, folder = host_of(config.data.benchmark), checkpoint.path.parent
        data: Any = (read_sets if host == "ood" else read_staged)(config.data)
        if checkpoint.classes.names != data.classes.names:
            raise UserError(f"{checkpoint.path} has other classes than {config.data.benchmark}")
        if command.checkpoint and (command.output or checkpoint.path.name != FILE_NAME):
            folder = command.output_folder(checkpoint.flags) / run.relative_to(root)
        with locked(folder):
            evaluate = evaluate_run if host == "ood" else evaluate_stage
            evaluation = Run(config, checkpoint.flags, None, runtime, folder)
            record, folder = evaluate(evaluation, checkpoint, data)
        parts = [part for part in run.relative_to(root).parts if not re.fullmatch(r"seed\d+", part)]
        title = "/".join(parts) or config.model.method
        by_host.setdefault(host, {}).setdefault(title, []).append(record)
        if host == "ood":
            folders.setdefault(title, folder)
    # The table of one run lies with its results, and so is kept apart from other evaluations'.
    output = folder if runs == [root] else Path(command.output or root)
    if "ood" in by_host:
        _show_ood(by_host["ood"], root, output)
    for kind, name in (("iod", "results-incremental"), ("oca", "results-open-vocabulary")):
        if kind in by_host:
            _show_stages(name, by_host[kind], root, output)
    if is_main_process() and len(folders) > 1:
        _compare_runs(folders, output / "figures")


def _require_same_images(root: Path, lists: set[tuple[str, str]]) -> None:
    """Of pairs of a benchmark and what a run was scored on."""
    if len(lists) > len(dict(lists)):
        raise UserError(
            f"the runs in {root} were scored on different images; pass one run's folder as "
            "--output, or the same --ood-sets and --max-images for all"
        )


def _show_ood(rows: Rows, root: Path, output: Path) -> None:
    captions = {ood_caption(record) for runs in rows.values() for record in runs}
    _require_same_images(root, {("", caption) for caption in captions})
    tables = {"results-ood": protocol_table(rows), "results-ood-additions": additions_table(rows)}
    show_tables(output, tables, captions.pop(), ood_notes(rows))


def _show_stages(name: str, rows: Rows, root: Path, output: Path) -> None:
    records = [record for runs in rows.values() for record in runs]
    _require_same_images(root, {(record["benchmark"], record["list_digest"]) for record in records})
    tables = {name: stage_table(rows)}
    if published := published_table(rows):
        tables[f"{name}-published"] = published
    show_tables(output, tables, "\n".join(sorted(set(map(stage_caption, records)))), [])


def _compare_runs(runs: Mapping[str, Path], figures: Path) -> None:
    """Every run's ROC curves in one plot, and its detections beside the others'."""
    rocs: dict[str, dict[str, list[float]]] = {}
    pictures: dict[str, dict[str, Path]] = {}
    for title, folder in sorted(runs.items(), key=lambda item: item[0] != "plain"):
        path = folder / "figures" / "roc.json"
        for name, curves in (read_json(path) if path.exists() else {}).items():
            named = curves if len(curves) > 1 else dict(zip([title], curves.values(), strict=True))
            rocs.setdefault(name, {}).update(named)
        for picture in sorted(folder.glob("figures/detections-*.png")):
            pictures.setdefault(picture.name, {})[title] = picture
    if rocs:
        plot_rocs(figures / "roc.png", rocs)
    for name, by_title in pictures.items():
        stack_pictures(figures / name, by_title)
