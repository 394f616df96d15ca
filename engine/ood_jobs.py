"""The two jobs of `main_ood.py`: one method's stages, or the table of finished runs."""

import re
import shlex
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch

from datasets.folder import is_own
from datasets.ood import OodBenchmark
from datasets.own_ood import OwnOodBenchmark, open_ood_benchmark
from datasets.staged import StagedBenchmark, host_of
from engine.build import build_ood_model, take_weights
from engine.checkpoint import FILE_NAME, Checkpoint, load_ood_checkpoint
from engine.checks import check_images
from engine.devices import Hardware
from engine.ood_command import OodCommand, finished_ood_runs
from engine.ood_config import EVALUATION_FLAGS, OodConfig, training_settings
from engine.ood_fitting import fit_thresholds
from engine.ood_presets import make_ood_config
from engine.ood_report import TestSets, compare_runs, evaluate_run
from engine.run_folder import claim, locked, tidy, training_record
from engine.staged import train_stages
from engine.staged_report import evaluate_stage
from engine.train import fit
from evaluation.ood_tables import additions_table, ood_caption, ood_notes, protocol_table
from evaluation.staged import published_table, stage_caption, stage_table
from evaluation.tables import Table, markdown, write_table
from models.backbone import load_pretrained
from models.gan import Adversary, GanDetector
from util.config import override_sections
from util.errors import UserError
from util.process import is_first, say
from util.structures import annotation_digest


def train_method(
    config: OodConfig,
    flags: dict[str, Any],
    benchmark: OodBenchmark,
    start: Checkpoint[OodConfig] | None,
    hardware: Hardware,
    folder: Path,
) -> Checkpoint[OodConfig]:
    classes, (trained, held_out) = benchmark.classes, benchmark.training()
    settings = training_settings(config)
    if isinstance(benchmark, OwnOodBenchmark):
        say(benchmark.dataset.summary())
        settings |= {"benchmark": "your own", "classes": list(classes.names)}  # it may move
    settings["training_annotations"] = annotation_digest(trained + held_out)
    if claim(folder, settings | {"starting_weights": start and start.digest}):
        return load_ood_checkpoint(tidy(folder))

    check_images(trained + held_out)
    say(f"{len(trained):,} training images, {len(classes.names)} classes")
    torch.manual_seed(config.run.seed)
    model = build_ood_model(config, classes)
    if start:
        if start.classes.names != classes.names:
            raise UserError(f"{start.path} has other classes; pass a checkpoint of this benchmark")
        take_weights(start, model)
    else:
        load_pretrained(model.backbone, config.model.backbone_weights, "--backbone-weights")
    hardware.place(model)

    # 1. Training
    adversary = Adversary(model) if isinstance(model, GanDetector) else None
    stage = config.train, config.run, hardware, folder, "train"
    fit(model, trained, config.images, *stage, before_step=adversary)

    # 2. Thresholds, and the post-hoc scores
    fit_thresholds(model, trained, held_out, classes, config, hardware)

    if is_first():
        provenance = training_record(config, config.train.batch_size, trained, hardware)
        weights = model.state_dict()
        Checkpoint(
            folder / FILE_NAME, config, flags, classes, 1, weights, {}, [], provenance
        ).save()
    return load_ood_checkpoint(tidy(folder))


def run_method(command: OodCommand, flags: dict[str, Any], hardware: Hardware) -> None:
    start = load_ood_checkpoint(Path(command.checkpoint)) if command.checkpoint else None
    if start:
        inherited = asdict(start.config.model) | {"preset": start.config.run.preset}
        if {host_of(start.config.data.benchmark), host_of(flags.get("benchmark"))} != {"ood"}:
            start.require(flags.get("benchmark"), None)  # it is an earlier stage of the same run
            inherited = start.flags | inherited
        flags = {"benchmark": start.config.data.benchmark} | inherited | flags
    flags = command.with_benchmark(flags)
    config, folder = make_ood_config(flags), command.output_folder(flags)
    say(f"{flags['benchmark']}: {config.model.method}, preset {config.run.preset}, in {folder}")
    job = _run_ood if host_of(config.data.benchmark) == "ood" else _run_stages
    folder = job(config, flags, start, command.download, hardware, folder)
    say(f"Results: {folder}    Pictures: {folder / 'figures'}")
    say(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")


def _run_stages(
    config: OodConfig,
    flags: dict[str, Any],
    start: Checkpoint[OodConfig] | None,
    downloading: bool,
    hardware: Hardware,
    folder: Path,
) -> Path:
    benchmark, rows = StagedBenchmark(config.data, downloading), {}
    check_images(benchmark.test())
    with locked(folder):
        for checkpoint in train_stages(config, flags, benchmark, start, hardware, folder):
            record, results = evaluate_stage(
                checkpoint, config, benchmark, hardware, checkpoint.path.parent
            )
            rows[f"stage {checkpoint.task}"] = [record]
    say(f"\n{stage_caption(record)}\n\n{markdown(stage_table(rows))}")
    return results


def _run_ood(
    config: OodConfig,
    flags: dict[str, Any],
    start: Checkpoint[OodConfig] | None,
    downloading: bool,
    hardware: Hardware,
    folder: Path,
) -> Path:
    benchmark = open_ood_benchmark(config.data, downloading)
    sets = TestSets.read(benchmark)  # whatever is wrong with them shows before any training
    with locked(folder):
        checkpoint = train_method(config, flags, benchmark, start, hardware, folder)
        record, folder = evaluate_run(checkpoint, config, sets, hardware, folder)
    rows = {str(config.model.method): [record]}
    say(f"\n{ood_caption(record)}\n\n{markdown(protocol_table(rows))}")
    say("\n".join(["", markdown(additions_table(rows)), *ood_notes(rows)]))
    return folder


def evaluate_runs(command: OodCommand, flags: dict[str, Any], hardware: Hardware) -> None:
    """Prints and writes the paper's table. Folders `<row>/seed<N>` make one row together."""
    root = Path(command.checkpoint or command.output_folder(flags))
    runs = finished_ood_runs(root) or ([root] if command.checkpoint else [])
    if not runs:
        raise UserError(
            f"{root} holds no finished OOD run; run `torchrun main_ood.py` first, or pass --output "
            "or --checkpoint"
        )
    usable = EVALUATION_FLAGS | {"subset", "max_images", "short_side", "long_side"}
    usable |= {"benchmark"} if is_own(flags.get("benchmark")) else set()
    changes = {name: value for name, value in flags.items() if name in usable}
    by_host: dict[str, dict[str, list[dict[str, Any]]]] = {}
    folders: dict[str, Path] = {}
    read_sets = cache(lambda data: TestSets.read(open_ood_benchmark(data, command.download)))
    read_staged = cache(lambda data: StagedBenchmark(data, command.download))
    for run in runs:
        checkpoint = load_ood_checkpoint(run)
        checkpoint.require(flags.get("benchmark"), None)
        config = override_sections(checkpoint.config, changes)
        say(f"{config.data.benchmark}: evaluating {checkpoint.path}")
        host, folder = host_of(config.data.benchmark), checkpoint.path.parent
        data: Any = (read_sets if host == "ood" else read_staged)(config.data)
        if checkpoint.classes.names != data.classes.names:
            raise UserError(f"{checkpoint.path} has other classes than {config.data.benchmark}")
        if command.checkpoint and (command.output or checkpoint.path.name != FILE_NAME):
            folder = command.output_folder(checkpoint.flags) / run.relative_to(root)
        with locked(folder):
            evaluate = evaluate_run if host == "ood" else evaluate_stage
            record, folder = evaluate(checkpoint, config, data, hardware, folder)
        parts = [part for part in run.relative_to(root).parts if not re.fullmatch(r"seed\d+", part)]
        title = "/".join(parts) or config.model.method
        by_host.setdefault(host, {}).setdefault(title, []).append(record)
        if host == "ood":
            folders.setdefault(title, folder)
    # The table of one run lies with its results, and so is kept apart from other evaluations'.
    output = folder if runs == [root] else Path(command.output or root)
    for kind, rows in by_host.items():
        _write_tables(kind, rows, root, output)
    if is_first() and len(folders) > 1:
        compare_runs(folders, output / "figures")


def _write_tables(
    host: str, rows: dict[str, list[dict[str, Any]]], root: Path, output: Path
) -> None:
    records = [record for runs in rows.values() for record in runs]
    captions = {
        (r["benchmark"], (ood_caption if host == "ood" else stage_caption)(r)) for r in records
    }
    lists = {(record["benchmark"], record["list_digest"]) for record in records}
    if len(captions) > 1 if host == "ood" else len(lists) > len(dict(lists)):
        raise UserError(
            f"the runs in {root} were scored on different images; pass one run's folder as "
            "--output, or the same --ood-sets and --max-images for all"
        )
    tables: dict[str, Table]
    if host == "ood":
        tables = {
            "results-ood": protocol_table(rows),
            "results-ood-additions": additions_table(rows),
        }
        notes = ood_notes(rows)
    else:
        name = "results-incremental" if host == "iod" else "results-open-vocabulary"
        tables, notes = {name: stage_table(rows)}, []
        if published := published_table(rows):
            tables[f"{name}-published"] = published
    say(note := "\n" + "\n".join(text for _, text in sorted(captions)))
    for name, table in tables.items():
        say(f"\n{markdown(table)}")
        if is_first():
            write_table(output / name, table, note.strip())
    say("\n".join([*notes, "", f"Tables: {output / next(iter(tables))}.md, .csv and .tex"]))
