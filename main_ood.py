"""Train and evaluate a detector that tells out-of-distribution (OOD) objects from its own classes.

One command does every stage (training, fitting the scores and thresholds, evaluation), skips those
that are done, and resumes after an interruption.

examples:
  torchrun main_ood.py                       (SR-VAE on the built-in scenes, if there is no data/)
  torchrun --nproc-per-node 8 main_ood.py --benchmark voc --method vos --download
  python main_ood.py --eval --output runs/voc
  torchrun main_ood.py --benchmark scenes-6+4               (SR-VAE in iOD; --method plain is iOD)
  torchrun main_ood.py --benchmark scenes-open-vocabulary   (the same for OCA)
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from datasets.custom.ood import open_ood_benchmark
from datasets.staged import host_of, open_staged_benchmark
from engine.config.command import ood_parser, parse_ood
from engine.config.ood_presets import make_ood_config, ood_flags
from util.config import Parser
from util.errors import one_line_errors
from util.process import log, tune_allocators


def get_parser() -> Parser:
    return ood_parser(__doc__)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    command, typed, machine = parse_ood(get_parser(), argv)
    tune_allocators()

    # Only now: torch takes seconds to import, which --help and a mistyped flag should not cost.
    from engine.checkpoint import load_ood_checkpoint
    from engine.checks import check_images
    from engine.identity import stored_outlier_flags, with_stored_split
    from engine.ood.evaluate import evaluate_run
    from engine.ood.evaluate_stage import evaluate_stage
    from engine.ood.image_sets import read_image_sets
    from engine.ood.iod import IodHost
    from engine.ood.oca import OcaHost
    from engine.ood.stages import train_stages
    from engine.ood.tables import evaluate_runs, log_ood_metrics, log_stage_metrics
    from engine.ood.train import train_method
    from engine.run import Run, log_locations
    from engine.run_folder import locked
    from engine.runtime import Runtime
    from util.distributed import process_group

    runtime = Runtime(machine)
    with process_group(runtime.device):
        log(runtime.describe())
        if command.eval:
            evaluate_runs(command, typed, runtime)
            return

        # The settings
        start = load_ood_checkpoint(Path(command.checkpoint)) if command.checkpoint else None
        flags = ood_flags(typed, start)
        folder = command.output_folder(flags)
        typed = stored_outlier_flags(folder) | typed
        config = with_stored_split(make_ood_config(typed, start), folder, start)
        log(f"{flags['benchmark']}: {config.model.method}, preset {config.run.preset}, in {folder}")
        run = Run(config, flags, start, runtime, folder)

        # The test images are read first, so that a fault in them shows before any training.
        if host_of(config.data.benchmark) == "ood":
            benchmark = open_ood_benchmark(config.data, command.download)
            trained, held_out = benchmark.training()
            sets = read_image_sets(benchmark, trained + held_out, start)
            with locked(folder):
                checkpoint = train_method(run, benchmark, trained, held_out)
                record, results = evaluate_run(run, checkpoint, sets)
            log_ood_metrics(record)
        else:
            staged = open_staged_benchmark(config.data, command.download)
            check_images(staged.test())
            host = IodHost(run, staged) if staged.host == "iod" else OcaHost(run, staged)
            if summary := staged.summary():
                log(summary)
            records = []
            with locked(folder):
                for checkpoint in train_stages(run, host):
                    stage_run = replace(run, folder=checkpoint.path.parent)
                    record, results = evaluate_stage(stage_run, checkpoint, staged)
                    records.append(record)
            log_stage_metrics(records)
        log_locations(results)


if __name__ == "__main__":
    main()
