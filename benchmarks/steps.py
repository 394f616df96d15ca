"""Runs a benchmark's commands once each, and keeps their times and logs beside their results."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from util.errors import UserError
from util.files import digest, read_json, write_json

RECORD, LOG = "step.json", "log.txt"


@dataclass(kw_only=True)
class Step:
    """Holds what is kept of one command. Its times add up over the attempts that it took."""

    command: list[str] = field(default_factory=list)
    inputs: str = ""  # a digest of what the command reads
    is_finished: bool = False
    attempts: int = 0
    wall_seconds: float = 0
    cpu_seconds: float = 0


def run_step(folder: Path, program: Path, arguments: Sequence[object], inputs: object) -> Step:
    """Runs a Python program with `folder` as its `--output`, unless it has finished there.

    Raises if it fails, or if the folder's result came from other arguments or `inputs`.
    """
    words, inputs_digest = [program.name, *map(str, arguments)], digest([inputs])
    step = Step(**read_json(folder / RECORD)) if (folder / RECORD).exists() else Step()
    if step.is_finished:
        if (step.command, step.inputs) != (words, inputs_digest):
            raise UserError(
                f"{folder} was made with other flags or inputs; delete it, or choose another "
                "--output"
            )
        return step

    print(f"running {program.name}; its output goes to {folder / LOG}", flush=True)
    step = replace(step, command=words, inputs=inputs_digest, attempts=step.attempts + 1)
    write_json(folder / RECORD, asdict(step), indent=1)  # so that a killed attempt is counted
    command = [sys.executable, str(program), *words[1:], f"--output={folder}"]
    start = os.times()
    try:
        with (folder / LOG).open("ab") as log:
            process = subprocess.run(command, stdout=log, stderr=subprocess.STDOUT)
        step.is_finished = process.returncode == 0
    finally:
        end = os.times()
        step.wall_seconds += end.elapsed - start.elapsed
        step.cpu_seconds += end.children_user - start.children_user
        step.cpu_seconds += end.children_system - start.children_system
        write_json(folder / RECORD, asdict(step), indent=1)
    if not step.is_finished:
        last_line = (folder / LOG).read_text(errors="replace").strip().rpartition("\n")[2]
        raise UserError(
            f"{program.name} ended with status {process.returncode} ({last_line}); see "
            f"{folder / LOG}"
        )
    return step
