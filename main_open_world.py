"""Train and evaluate one task of open-world detection.

One command does every stage (pseudo-labels, training, exemplars, replay, thresholds, evaluation),
skips those that are done, and resumes after an interruption.

examples:
  torchrun main_open_world.py --task 1        (on the built-in scenes, if there is no data/)
  torchrun --nproc-per-node 4 main_open_world.py --task 1 --benchmark mowod --download
  python main_open_world.py --eval --checkpoint runs/scenes/o1o/task1

The defaults below are those of --preset paper on M-OWOD. A later task, and --eval, start from
the flags of the checkpoint that they open.
"""

from collections.abc import Sequence
from typing import Any

from engine.config.command import Command, run
from util.config import Parser
from util.errors import one_line_errors


def get_parser() -> Parser:
    return Command.parser(__doc__)


def job(command: Command, *arguments: Any) -> None:
    from engine.open_world.run_task import run_task
    from engine.open_world.tables import evaluate_tasks  # they need torch

    (evaluate_tasks if command.eval else run_task)(command, *arguments)


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    run(Command(), vars(get_parser().parse_args(argv)), job)


if __name__ == "__main__":
    main()
