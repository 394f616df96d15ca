"""Train and evaluate one task of open-world detection.

One command does every stage (pseudo-labels, training, exemplars, replay, thresholds, evaluation),
skips those that are done, and resumes after an interruption.

examples:
  torchrun main_open_world.py --task 1        (on the built-in scenes, if there is no data/)
  torchrun --nproc-per-node 4 main_open_world.py --task 1 --benchmark mowod --download
  python main_open_world.py --eval --checkpoint runs/scenes/o1o/task1
"""

from collections.abc import Sequence
from pathlib import Path

from datasets.open_world import CustomBenchmark, open_benchmark
from engine.config.command import open_world_parser, parse_open_world
from engine.config.open_world_presets import make_config, task_flags
from util.config import Parser
from util.errors import one_line_errors
from util.process import log, tune_allocators


def get_parser() -> Parser:
    return open_world_parser(__doc__)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    command, typed, machine = parse_open_world(get_parser(), argv)
    tune_allocators()

    # Only now: torch takes seconds to import, which --help and a mistyped flag should not cost.
    from engine.open_world.evaluate import evaluate_task
    from engine.open_world.start import find_start, require_planned, with_enough_queries
    from engine.open_world.tables import evaluate_tasks, log_metrics
    from engine.open_world.task import train_task
    from engine.open_world.teach import teach
    from engine.run import Run, locked, log_locations
    from engine.runtime import Runtime
    from util.distributed import process_group

    runtime = Runtime(machine)
    with process_group(runtime.device):
        if command.eval:
            evaluate_tasks(command, typed, runtime)
            return

        task, start = find_start(command, typed)
        config, flags = make_config(typed, task, start), task_flags(typed, start)
        folder = command.output_folder(flags) / f"task{task}"
        recipe = f"{config.model.method}, preset {config.run.preset}"
        log(f"{flags['benchmark']}, task {task}: {recipe}, in {folder}")

        benchmark = open_benchmark(config.data, command.download)
        if not command.teach:
            require_planned(task, benchmark, start)
            if isinstance(benchmark, CustomBenchmark):
                log(benchmark.dataset.summary())
                if "queries" not in typed:
                    config = with_enough_queries(config, benchmark, task, start)

        run = Run(config, flags, start, runtime, folder)
        with locked(folder):
            if command.teach:
                checkpoint = teach(run, benchmark, Path(command.teach))
            else:
                checkpoint = train_task(run, benchmark, task)
            record, results = evaluate_task(run, checkpoint, benchmark)
        log_metrics(record)
        log_locations(results)


if __name__ == "__main__":
    main()
