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

from engine.command import Command
from engine.config import Config, Machine
from util.config import Parser, add_flags, add_section_flags, override
from util.errors import one_line_errors
from util.process import keep_freed_memory


def get_parser() -> Parser:
    parser = Parser(__doc__)
    add_flags(parser, Command, "what to do")
    add_section_flags(parser, Config())
    add_flags(parser, Machine, "machine")
    return parser


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    typed = vars(get_parser().parse_args(argv))
    command, machine = override(Command(), typed), override(Machine(), typed)
    flags = command.checked_flags(typed)
    keep_freed_memory()

    # Only now: torch takes seconds to import, which --help and a mistyped flag should not cost.
    from engine.devices import Hardware
    from engine.jobs import evaluate_tasks, run_task
    from util.distributed import process_group

    hardware = Hardware(machine)
    with process_group(hardware.device):
        (evaluate_tasks if command.eval else run_task)(command, flags, hardware)


if __name__ == "__main__":
    main()
