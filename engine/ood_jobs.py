"""The two jobs of `main_ood.py`: one method's stages, or the table of finished runs."""

import re
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from datasets.folder import is_own
from datasets.ood import OodBenchmark
from datasets.own_ood import OwnOodBenchmark, open_ood_benchmark
from engine.build import build_ood_model
from engine.checkpoint import FILE_NAME, Checkpoint, load_ood_checkpoint
from engine.checks import check_images
from engine.devices import Hardware
from engine.ood_command import OodCommand, finished_ood_runs
from engine.ood_config import OodConfig, make_ood_config
from engine.ood_fitting import fit_thresholds
from engine.ood_report import TestSets, compare_runs, evaluate_run
from engine.run_folder import claim, locked, tidy, training_record
from engine.train import fit
from evaluation.ood_tables import additions_table, ood_caption, ood_notes, protocol_table
from evaluation.tables import markdown, write_table
from models.backbone import load_pretrained
from models.gan import Adversary, GanDetector
from util.config import override_sections, to_flat_dict
from util.distributed import agreed
from util.errors import UserError
from util.process import is_first, say
from util.structures import annotation_digest

EVALUATION_FLAGS = {"data", "ood_sets", "leave_out"}  # the weights do not depend on them


def train_method(
    config: OodConfig,
    flags: dict[str, Any],
    benchmark: OodBenchmark,
    start: Checkpoint[OodConfig] | None,
    hardware: Hardware,
    folder: Path,
) -> Checkpoint[OodConfig]:
    classes, (trained, held_out) = benchmark.classes, benchmark.training()
    settings = {k: v for k, v in to_flat_dict(config).items() if k not in EVALUATION_FLAGS}
    if isinstance(benchmark, OwnOodBenchmark):
        say(benchmark.dataset.summary())
        settings |= {"benchmark": "your own", "classes": list(classes.names)}  # it may move
    settings["training_annotations"] = annotation_digest(trained + held_out)
    claim(folder, {"program": "ood"} | settings | {"starting_weights": start and start.digest})
    if agreed((folder / FILE_NAME).exists()):
        say(f"{folder} is already trained")
        return load_ood_checkpoint(tidy(folder))

    check_images(trained + held_out)
    say(f"{len(trained):,} training images, {len(classes.names)} classes")
    torch.manual_seed(config.run.seed)
    model = build_ood_model(config, classes)
    if start:
        _start_from(start, model, benchmark)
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
        provenance = training_record(config.run, config.train.batch_size, trained, hardware)
        provenance["backbone_weights"] = config.model.backbone_weights
        weights = model.state_dict()
        Checkpoint(
            folder / FILE_NAME, config, flags, classes, 1, weights, {}, [], provenance
        ).save()
    return load_ood_checkpoint(tidy(folder))


def _start_from(start: Checkpoint[OodConfig], model: torch.nn.Module, data: OodBenchmark) -> None:
    """Any method may start from any other's detector: it takes the trained weights that it has
    too, and fits its own statistics."""
    if start.classes.names != data.classes.names:
        raise UserError(f"{start.path} has other classes; pass a checkpoint of this benchmark")
    start.fill(build_ood_model(start.config, start.classes))
    shared = {name for name, _ in model.named_parameters() if not name.startswith("safe.")}
    shared |= {name for name in model.state_dict() if name.startswith("backbone.")}
    taken = {name: value for name, value in start.weights.items() if name in shared}
    replace(start, weights=model.state_dict() | taken).fill(model)


def run_method(command: OodCommand, flags: dict[str, Any], hardware: Hardware) -> None:
    start = load_ood_checkpoint(Path(command.checkpoint)) if command.checkpoint else None
    if start:
        inherited = asdict(start.config.model) | {"preset": start.config.run.preset}
        flags = {"benchmark": start.config.data.benchmark} | inherited | flags
    flags = command.with_benchmark(flags)
    config, folder = make_ood_config(flags), command.output_folder(flags)
    say(f"{flags['benchmark']}: {config.model.method}, preset {config.run.preset}, in {folder}")
    benchmark = open_ood_benchmark(config.data, command.download)
    sets = TestSets.read(benchmark)  # whatever is wrong with them shows before any training
    with locked(folder):
        checkpoint = train_method(config, flags, benchmark, start, hardware, folder)
        record, folder = evaluate_run(checkpoint, config, sets, hardware, folder)
    rows = {str(config.model.method): [record]}
    say(f"\n{ood_caption(record)}\n\n{markdown(protocol_table(rows))}")
    say("\n".join(["", markdown(additions_table(rows)), *ood_notes(rows)]))
    say(f"Results: {folder}    Pictures: {folder / 'figures'}")
    say(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")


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
    rows: dict[str, list[dict[str, Any]]] = {}
    folders: dict[str, Path] = {}
    sets: dict[object, TestSets] = {}
    for run in runs:
        checkpoint = load_ood_checkpoint(run)
        checkpoint.require(flags.get("benchmark"), None)
        config = override_sections(checkpoint.config, changes)
        say(f"{config.data.benchmark}: evaluating {checkpoint.path}")
        if config.data not in sets:
            sets[config.data] = TestSets.read(open_ood_benchmark(config.data, command.download))
        folder = checkpoint.path.parent
        if checkpoint.classes.names != sets[config.data].classes.names:
            raise UserError(f"{checkpoint.path} has other classes than {config.data.benchmark}")
        if command.checkpoint and (command.output or checkpoint.path.name != FILE_NAME):
            folder = command.output_folder(checkpoint.flags) / run.relative_to(root)
        with locked(folder):
            record, folder = evaluate_run(checkpoint, config, sets[config.data], hardware, folder)
        parts = [part for part in run.relative_to(root).parts if not re.fullmatch(r"seed\d+", part)]
        title = "/".join(parts) or config.model.method
        rows.setdefault(title, []).append(record)
        folders.setdefault(title, folder)
    captions = {ood_caption(record) for records in rows.values() for record in records}
    if len(captions) > 1:
        raise UserError(
            f"the runs in {root} were scored on different images; pass one run's folder as "
            "--output, or the same --ood-sets and --max-images for all"
        )
    # The table of one run lies with its results, and so is kept apart from other evaluations'.
    output = folder if runs == [root] else Path(command.output or root)
    tables = {"results-ood": protocol_table(rows), "results-ood-additions": additions_table(rows)}
    say(f"\n{(caption := captions.pop())}")
    for name, table in tables.items():
        say(f"\n{markdown(table)}")
        if is_first():
            write_table(output / name, table, caption)
    if is_first() and len(rows) > 1:
        compare_runs(folders, output / "figures")
    say("\n".join([*ood_notes(rows), "", f"Tables: {output / 'results-ood'}.md, .csv and .tex"]))
