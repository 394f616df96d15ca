"""For run_eval.sh: prints each program whose runs the flags point at."""

import argparse
import sys
from pathlib import Path
from typing import get_args

import main_ood
import main_open_world
from datasets.benchmark import benchmark_name, default_benchmark
from engine.config.command import BUILT_IN, finished_ood_runs
from models.ood_config import OodMethod
from util.errors import UserError


def _takes(program: str, argv: list[str]) -> bool:
    try:
        (main_ood if program == "ood" else main_open_world).get_parser().parse_args(argv)
    except UserError:
        return False
    return True


def programs(argv: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("benchmark", "method", "output", "checkpoint", "data", "task"):
        parser.add_argument(f"--{name}", nargs="?")
    flags, _ = parser.parse_known_args(argv)
    method, benchmark = flags.method or "", flags.benchmark or ""
    if benchmark.casefold() in set(BUILT_IN) - {"scenes"} or method in set(get_args(OodMethod)) - {
        "plain"
    }:
        return ["ood"]
    if flags.task or benchmark.casefold() in ("mowod", "sowod") or method in ("o1o", "prob"):
        return ["open_world"]

    def folder(published: str, default_method: str) -> Path:
        if given := flags.checkpoint or flags.output:
            return Path(given).parent if Path(given).name == "checkpoint.pt" else Path(given)
        name = benchmark or default_benchmark(published, flags.data, "--download" in argv)
        name = benchmark_name(str(Path(name).resolve())) if Path(name).exists() else name
        return Path("runs", name, method or default_method)

    has_ood = bool(finished_ood_runs(folder("voc", "")))
    has_tasks = any(folder("mowod", "o1o").glob("task*/checkpoint.pt"))
    found = ["open_world"] * (has_tasks or not has_ood) + ["ood"] * has_ood
    return [
        name for name in found if len(found) == 1 or "--help" in argv or _takes(name, argv)
    ] or found


if __name__ == "__main__":
    print(*programs(sys.argv[1:]))
