"""Train and evaluate one task of open-world detection.

One command does every stage (pseudo-labels, training, exemplars, replay, thresholds, evaluation),
skips those that are done, and resumes after an interruption.

examples:
  torchrun main_open_world.py --task 1        (on the built-in scenes, if there is no data/)
  torchrun --nproc-per-node 4 main_open_world.py --task 1 --benchmark mowod --download
  python main_open_world.py --eval --checkpoint runs/scenes/o1o/task1
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from datasets.open_world import open_benchmark, queries_for
from engine.config.command import open_world_parser, parse_open_world
from engine.config.open_world_presets import SIZE_FLAGS, make_config, task_flags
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
    from engine.identity import with_stored_split
    from engine.open_world.evaluate import evaluate_task
    from engine.open_world.evaluation_set import evaluation_set, open_for_teaching
    from engine.open_world.lesson import lesson_test_set, read_lesson, with_model_for
    from engine.open_world.start import (
        find_start,
        flags_of_earlier_release,
        require_planned,
        with_enough_queries,
        with_enough_resolution,
    )
    from engine.open_world.tables import evaluate_tasks
    from engine.open_world.task import train_task
    from engine.open_world.teach import teach
    from engine.run import Run, log_locations
    from engine.run_folder import locked
    from engine.runtime import Runtime
    from evaluation.tables import task_summary
    from util.distributed import process_group

    runtime = Runtime(machine)
    with process_group(runtime.device):
        log(runtime.describe())
        if command.eval:
            evaluate_tasks(command, typed, runtime)
            return

        # The settings
        task, start = find_start(command, typed)
        flags = task_flags(typed, start)
        folder = command.output_folder(flags) / f"task{task}"
        settings = flags_of_earlier_release(folder) | typed
        config = make_config(settings, task, start, is_lesson=bool(command.teach))
        config = with_stored_split(config, folder, start, task)
        recipe = f"{config.model.method}, preset {config.run.preset}"
        log(f"{config.data.benchmark or command.teach}, task {task}: {recipe}, in {folder}")

        # The data
        if command.teach and start:
            benchmark = open_for_teaching(config, start, Path(command.teach), command.download)
            lesson = read_lesson(Path(command.teach), start, config, benchmark)
            config, queries = with_model_for(lesson, config, start), queries_for(lesson.samples)
        else:
            benchmark, lesson = open_benchmark(config.data, command.download), None
            require_planned(task, benchmark, start)
            queries = benchmark.min_queries(task)
            if task == 1 and config.model.has_general_head and not flags.keys() & SIZE_FLAGS:
                config = with_enough_resolution(config, benchmark)
        if "queries" not in typed:
            config = with_enough_queries(config, queries, start)
        earlier = [start] if start else []
        test_set = evaluation_set(config, benchmark, task, earlier) if benchmark else None

        # Training and evaluation
        run = Run(config, flags, start, runtime, folder)
        with locked(folder):
            if lesson:
                checkpoint = teach(run, lesson, benchmark, sys.argv[1:] if argv is None else argv)
            else:
                assert benchmark and test_set  # only teaching can do without them
                checkpoint = train_task(run, benchmark, task, test_set)
            scored = [evaluate_task(run, checkpoint, test_set)] if test_set else []
            if lesson and (lesson_images := lesson_test_set(lesson, checkpoint)):
                scored.append(evaluate_task(run, checkpoint, lesson_images))
        for record, results in scored:
            log(f"\n{task_summary(record)}")
            log_locations(results)
        if not scored:
            log(
                f"The detector is in {checkpoint.path}; nothing was scored, for lack of test images"
            )


if __name__ == "__main__":
    main()
