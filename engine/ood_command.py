"""What `main_ood.py` was asked to do, and the checks that need no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from datasets.benchmark import benchmark_name
from datasets.ood import ID_CLASSES
from datasets.staged import INCREMENTAL, OPEN_VOCABULARY
from engine.config.command import Program
from engine.config.ood import OodConfig
from engine.config.ood_presets import make_ood_config
from util.errors import UserError
from util.files import read_json

BUILT_IN = (*ID_CLASSES, *INCREMENTAL, *OPEN_VOCABULARY)


@dataclass(frozen=True)
class OodCommand(Program):
    defaults, built_in = OodConfig(), BUILT_IN

    eval: Annotated[bool, "evaluate every run under --output, and print their table"] = False
    checkpoint: Annotated[
        str | None,
        "start from these weights (of iOD or OCA: go on with the next stage), or with --eval "
        "evaluate them",
        "PATH",
    ] = None
    output: Annotated[
        str | None,
        "Default: runs/<benchmark>/<method>; with --eval and no --method, runs/<benchmark>",
        "DIR",
    ] = None
    download: Annotated[bool, "fetch the VOC and COCO archives that are missing"] = False

    def checked_flags(self, typed: Mapping[str, Any]) -> dict[str, Any]:
        if typed.get("compile"):
            raise UserError("only the open-world detector can be compiled; drop --compile")
        return super().checked_flags(typed)

    def check(self, flags: Mapping[str, Any]) -> None:
        make_ood_config(self.with_benchmark(flags))

    def output_folder(self, flags: Mapping[str, Any]) -> Path:
        method = flags.get("method", "" if self.eval and not self.checkpoint else "sr_vae")
        name = benchmark_name(self.with_benchmark(flags)["benchmark"])
        return Path(self.output or f"runs/{name}/{method}")


def finished_ood_runs(folder: Path) -> list[Path]:
    """The folder if it is one; else those up to three levels below it."""
    for patterns in (["checkpoint.pt"], ["*/" * depth + "checkpoint.pt" for depth in (1, 2, 3)]):
        runs = sorted(path.parent for pattern in patterns for path in folder.glob(pattern))
        configs = {
            run: read_json(run / "config.json") for run in runs if (run / "config.json").exists()
        }
        if found := [run for run, config in configs.items() if config.get("program") == "ood"]:
            return found
    return []
