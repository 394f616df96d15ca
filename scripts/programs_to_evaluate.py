"""Prints each program whose runs the flags point at, for run_eval.sh."""

import sys
from pathlib import Path
from typing import NamedTuple

from datasets.benchmark import checked_benchmark
from datasets.open_world import BUILT_IN
from engine.config.command import (
    OOD_BUILT_IN,
    Command,
    OodCommand,
    finished_ood_runs,
    ood_parser,
    open_world_parser,
)
from util.config import override
from util.errors import UserError, one_line_errors

HELP_FLAGS = {"-h", "--help", "--help-all"}


class Reading(NamedTuple):
    """Holds what one program makes of the flags."""

    program: str
    has_unknown_flags: bool
    has_runs: bool


def _read(program: str, argv: list[str]) -> Reading | None:
    """Returns None if the program refuses a value, such as the other's method or benchmark."""
    is_ood = program == "ood"
    parser = ood_parser(None) if is_ood else open_world_parser(None)
    try:
        args, unknown_flags = parser.parse_known_args(["--eval", *argv])
        flags = vars(args)
        command = override(OodCommand(), flags) if is_ood else override(Command(), flags)
        if "benchmark" in flags:
            built_in = OOD_BUILT_IN if is_ood else BUILT_IN
            flags["benchmark"] = checked_benchmark(flags["benchmark"], built_in)
    except UserError:
        return None
    folder = Path(command.checkpoint or command.output_folder(flags))
    if folder.name == "checkpoint.pt":
        folder = folder.parent
    runs = finished_ood_runs(folder) if is_ood else list(folder.glob("task*/checkpoint.pt"))
    return Reading(program, bool(unknown_flags), bool(runs))


def programs(argv: list[str]) -> list[str]:
    """Returns the programs that have runs to evaluate, or else the one that can say why not."""
    argv = [word for word in argv if word not in HELP_FLAGS]
    readings = [reading for name in ("open_world", "ood") if (reading := _read(name, argv))]
    if not readings:
        return ["open_world"]
    fitting = [reading for reading in readings if not reading.has_unknown_flags] or readings
    return [reading.program for reading in fitting if reading.has_runs] or [fitting[0].program]


@one_line_errors()
def main() -> None:
    print(*programs(sys.argv[1:]))


if __name__ == "__main__":
    main()
