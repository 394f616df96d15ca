"""`main_ood.py`: from its flags to one trained and evaluated run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from datasets.custom.ood import open_ood_benchmark
from datasets.staged import StagedBenchmark, host_of
from engine.checkpoint import Checkpoint, load_ood_checkpoint
from engine.checks import check_images
from engine.config.command import OodCommand
from engine.config.ood import OodConfig
from engine.config.ood_presets import BOX_COUNTS, make_ood_config
from engine.ood.evaluate import TestSets, evaluate_run
from engine.ood.evaluate_stage import evaluate_stage
from engine.ood.stages import train_stages
from engine.ood.train import train_method
from engine.run import locked, say_where
from engine.runtime import Runtime
from evaluation.ood_tables import additions_table, ood_caption, ood_notes, protocol_table
from evaluation.staged import stage_caption, stage_table
from evaluation.tables import markdown
from util.process import log


def _inherited(start: Checkpoint[OodConfig], typed: dict[str, Any]) -> dict[str, Any]:
    """Its detector and image size, and its data unless another benchmark is typed. A later stage
    of iOD or OCA takes every flag."""
    config, benchmark = start.config, start.config.data.benchmark
    kept = {*asdict(config.images), *BOX_COUNTS}
    if {host_of(benchmark), host_of(typed.get("benchmark"))} != {"ood"}:
        start.require(typed.get("benchmark"), None)
        kept |= start.flags.keys()
    elif typed.get("benchmark", benchmark) == benchmark:
        kept |= asdict(config.data).keys()
    flags = {name: value for name, value in start.flags.items() if name in kept}
    model = {name: value for name, value in asdict(config.model).items() if name not in BOX_COUNTS}
    return flags | model | {"preset": config.run.preset, "benchmark": benchmark}


def run_method(command: OodCommand, flags: dict[str, Any], runtime: Runtime) -> None:
    start = load_ood_checkpoint(Path(command.checkpoint)) if command.checkpoint else None
    flags = command.with_benchmark((_inherited(start, flags) if start else {}) | flags)
    config, folder = make_ood_config(flags), command.output_folder(flags)
    log(f"{flags['benchmark']}: {config.model.method}, preset {config.run.preset}, in {folder}")
    job = _run_ood if host_of(config.data.benchmark) == "ood" else _run_stages
    say_where(job(config, flags, start, command.download, runtime, folder))


def _run_stages(
    config: OodConfig,
    flags: dict[str, Any],
    start: Checkpoint[OodConfig] | None,
    downloading: bool,
    runtime: Runtime,
    folder: Path,
) -> Path:
    benchmark, rows = StagedBenchmark(config.data, downloading), {}
    check_images(benchmark.test())
    with locked(folder):
        for checkpoint in train_stages(config, flags, benchmark, start, runtime, folder):
            record, results = evaluate_stage(
                checkpoint, config, benchmark, runtime, checkpoint.path.parent
            )
            rows[f"stage {checkpoint.task}"] = [record]
    log(f"\n{stage_caption(record)}\n\n{markdown(stage_table(rows))}")
    return results


def _run_ood(
    config: OodConfig,
    flags: dict[str, Any],
    start: Checkpoint[OodConfig] | None,
    downloading: bool,
    runtime: Runtime,
    folder: Path,
) -> Path:
    benchmark = open_ood_benchmark(config.data, downloading)
    sets = TestSets.read(benchmark)  # whatever is wrong with them shows before any training
    with locked(folder):
        checkpoint = train_method(config, flags, benchmark, start, runtime, folder)
        record, folder = evaluate_run(checkpoint, config, sets, runtime, folder)
    rows = {str(config.model.method): [record]}
    log(f"\n{ood_caption(record)}\n\n{markdown(protocol_table(rows))}")
    log("\n".join(["", markdown(additions_table(rows)), *ood_notes(rows)]))
    return folder
