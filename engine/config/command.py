"""What both training programs do around their jobs. Until one starts, it needs no torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from datasets.benchmark import (
    benchmark_name,
    checked_benchmark,
    default_benchmark,
    is_custom,
    require_data_folder,
)
from datasets.ood import ID_CLASSES
from datasets.open_world import BUILT_IN
from datasets.staged import INCREMENTAL, OPEN_VOCABULARY
from engine.config.common import Machine
from engine.config.ood import OodConfig
from engine.config.ood_presets import make_ood_config
from engine.config.open_world import Config
from engine.config.open_world_presets import make_config
from util.config import (
    Parser,
    add_flags,
    add_section_flags,
    override,
    require_positive,
    to_flat_dict,
)
from util.errors import UserError
from util.files import read_json
from util.process import tune_allocators

if TYPE_CHECKING:
    pass


class Program:
    """A subclass is a dataclass of the flags that say what to do."""

    defaults: ClassVar[Any]  # its config
    built_in: ClassVar[Sequence[str]]  # its benchmarks, with the default first
    download: bool

    @classmethod
    def parser(cls, description: str | None) -> Parser:
        parser = Parser(description)
        add_flags(parser, cls, "what to do")
        add_section_flags(parser, cls.defaults)
        add_flags(parser, Machine, "machine")
        return parser

    def check(self, flags: Mapping[str, Any]) -> None:
        """Raise if the flags make no config."""
        raise NotImplementedError

    def checked_flags(self, typed: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the typed flags that change the config."""
        flags = {name: typed[name] for name in to_flat_dict(self.defaults) if name in typed}
        if "benchmark" in flags:
            flags["benchmark"] = checked_benchmark(flags["benchmark"], self.built_in)
        self.check(flags)
        if "data" in flags and not self.download:
            require_data_folder(Path(flags["data"]))
        return flags

    def with_benchmark(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        benchmark = default_benchmark(self.built_in[0], flags.get("data"), self.download)
        return {"benchmark": benchmark} | dict(flags)


if TYPE_CHECKING:
    from engine.runtime import Runtime

P = TypeVar("P", bound=Program)


def run(
    program: P, typed: Mapping[str, Any], job: Callable[[P, dict[str, Any], "Runtime"], None]
) -> None:
    command, machine = override(program, typed), override(Machine(), typed)
    flags = command.checked_flags(typed)
    tune_allocators()

    # Only now: torch takes seconds to import, which --help and a mistyped flag should not cost.
    from engine.runtime import Runtime
    from util.distributed import process_group

    runtime = Runtime(machine)
    with process_group(runtime.device):
        job(command, flags, runtime)


@dataclass(frozen=True)
class Command(Program):
    defaults, built_in = Config(), BUILT_IN

    task: Annotated[
        int | None,
        "from 1; task N starts from task N-1 in the same --output. Default: 1, or the task after "
        "--checkpoint's, or with --eval every trained task",
    ] = None
    eval: Annotated[bool, "evaluate only"] = False
    teach: Annotated[
        str | None,
        "train --checkpoint's next task on the new classes of this: the file that the discovery "
        "page saves, or any annotated set",
        "PATH",
    ] = None
    checkpoint: Annotated[
        str | None,
        "start from or evaluate this: a checkpoint, a task's folder or an official O1O .pth; "
        "with --eval, also a folder of official files",
        "PATH",
    ] = None
    output: Annotated[
        str | None,
        "gets task<N>/. Default: runs/<benchmark>/<method>, or with --teach the checkpoint's run",
        "DIR",
    ] = None
    download: Annotated[bool, "fetch the VOC and COCO archives that are missing"] = False

    def __post_init__(self) -> None:
        require_positive(self, "task")
        if self.teach and (self.eval or not self.checkpoint):
            raise UserError("--teach needs --checkpoint, the run to teach, and no --eval")
        if self.teach and not Path(self.teach).exists():
            raise UserError(f"{self.teach} does not exist; correct --teach")

    def check(self, flags: Mapping[str, Any]) -> None:
        planned = not (self.checkpoint or self.eval or is_custom(flags.get("benchmark")))
        if planned and (self.task or 1) > 4:
            raise UserError(f"task is {self.task}, but must be from 1 to 4; --teach adds more")
        make_config(self.with_benchmark(flags), self.task or 1)
        if "pseudo_labels" in flags and flags.get("cue", "none") != "none":
            raise UserError("--pseudo-labels takes the place of --cue; pass one of them")

    def output_folder(self, flags: Mapping[str, Any]) -> Path:
        if self.teach and self.checkpoint and not self.output:
            start = Path(self.checkpoint)
            folder = start if start.is_dir() else start.parent
            if re.fullmatch(r"task\d+", folder.name):
                return folder.parent
        benchmark, method = self.with_benchmark(flags)["benchmark"], flags.get("method", "o1o")
        return Path(self.output or f"runs/{benchmark_name(benchmark)}/{method}")


OOD_BUILT_IN = (*ID_CLASSES, *INCREMENTAL, *OPEN_VOCABULARY)


@dataclass(frozen=True)
class OodCommand(Program):
    defaults, built_in = OodConfig(), OOD_BUILT_IN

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
