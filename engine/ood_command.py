"""What `main_ood.py` was asked to do, and the checks that need no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from datasets.folder import (
    benchmark_name,
    checked_benchmark,
    default_benchmark,
    require_data_folder,
)
from datasets.ood import ID_CLASSES
from datasets.staged import INCREMENTAL, OPEN_VOCABULARY
from engine.ood_config import OodConfig
from engine.ood_presets import make_ood_config
from util.config import to_flat_dict
from util.files import read_json

BUILT_IN = (*ID_CLASSES, *INCREMENTAL, *OPEN_VOCABULARY)


@dataclass(frozen=True)
class OodCommand:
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
        """Those of the typed flags that change the config."""
        flags = {name: typed[name] for name in to_flat_dict(OodConfig()) if name in typed}
        if "benchmark" in flags:
            flags["benchmark"] = checked_benchmark(flags["benchmark"], BUILT_IN)
        make_ood_config(self.with_benchmark(flags))
        if "data" in flags and not self.download:
            require_data_folder(Path(flags["data"]))
        return flags

    def with_benchmark(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        benchmark = default_benchmark("voc", flags.get("data"), self.download)
        return {"benchmark": benchmark} | dict(flags)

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
