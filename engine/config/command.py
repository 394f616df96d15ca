"""The command lines of both training programs: their parsers, checks and output folders."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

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
from engine.config.help import ABOUT_DEFAULTS, OOD_SUMMARY, OPEN_WORLD_SUMMARY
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
from util.process import log

OOD_BUILT_IN = (*ID_CLASSES, *INCREMENTAL, *OPEN_VOCABULARY)  # the default comes first


@dataclass(frozen=True, kw_only=True)
class Command:
    """These flags say what `main_open_world.py` does. They are no part of a run's settings."""

    task: Annotated[
        int | None,
        "the task to train; task N starts from task N-1 in the same --output. Default: 1, or the "
        "task after --checkpoint's, or with --eval every trained task",
    ] = None
    eval: Annotated[bool, "evaluate only"] = False
    teach: Annotated[
        str | None,
        "train --checkpoint's next task on the new classes of this: the file that the discovery "
        "page saves, or any annotated set. Without --checkpoint, it makes a first detector",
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
        "the run's folder, which gets task<N>/. Default: runs/<benchmark>/<method>, or with "
        "--teach the checkpoint's run",
        "DIR",
    ] = None
    download: Annotated[bool, "fetch the VOC and COCO archives that are missing"] = False

    def __post_init__(self) -> None:
        require_positive(self, "task")
        if self.teach and self.eval:
            raise UserError("--teach scores what it has taught; drop --eval")
        if self.teach and not Path(self.teach).exists():
            raise UserError(f"{self.teach} does not exist; correct --teach")

    def benchmark(self, flags: Mapping[str, Any]) -> str:
        """Returns the benchmark that the flags name, or else the default one."""
        default = default_benchmark(BUILT_IN[0], flags.get("data"), self.download)
        return str(flags.get("benchmark", default))

    def output_folder(self, flags: Mapping[str, Any]) -> Path:
        """Returns the run's folder, which holds a folder for each task."""
        if self.output:
            return Path(self.output)
        if self.teach and self.checkpoint:
            start = Path(self.checkpoint)
            folder = start if start.is_dir() else start.parent
            if re.fullmatch(r"task\d+", folder.name):
                return folder.parent
        method = flags.get("method", Config.model.method)
        if self.teach and not flags.get("benchmark"):  # the run has no dataset
            return Path("runs", benchmark_name(str(Path(self.teach).resolve())), method)
        return Path("runs", benchmark_name(self.benchmark(flags)), method)


@dataclass(frozen=True, kw_only=True)
class OodCommand:
    """These flags say what `main_ood.py` does. They are no part of a run's settings."""

    eval: Annotated[bool, "evaluate every run under --output, and print their table"] = False
    checkpoint: Annotated[
        str | None,
        "start from these weights (of iOD or OCA: go on with the next stage), or with --eval "
        "evaluate them",
        "PATH",
    ] = None
    output: Annotated[
        str | None,
        "the run's folder. Default: runs/<benchmark>/<method>; with --eval and no --method, "
        "runs/<benchmark>",
        "DIR",
    ] = None
    download: Annotated[bool, "fetch the VOC and COCO archives that are missing"] = False

    def benchmark(self, flags: Mapping[str, Any]) -> str:
        """Returns the benchmark that the flags name, or else the default one."""
        default = default_benchmark(OOD_BUILT_IN[0], flags.get("data"), self.download)
        return str(flags.get("benchmark", default))

    def output_folder(self, flags: Mapping[str, Any]) -> Path:
        """Returns the run's folder, or for an evaluation of all methods the folder above it."""
        if self.output:
            return Path(self.output)
        folder = Path("runs", benchmark_name(self.benchmark(flags)))
        if self.eval and not self.checkpoint and "method" not in flags:
            return folder
        return folder / str(flags.get("method", OodConfig.model.method))


def _parser(
    description: str | None, summary: str, command: type, defaults: Config | OodConfig
) -> Parser:
    parser = Parser(description, summary=summary)
    add_flags(parser, command, "what to do")
    parser.add_argument_group("settings", ABOUT_DEFAULTS)
    add_section_flags(parser, defaults)
    add_flags(parser, Machine, "machine")
    return parser


def open_world_parser(description: str | None) -> Parser:
    """Returns the parser of `main_open_world.py`. It gives back only the flags that were typed."""
    return _parser(description, OPEN_WORLD_SUMMARY, Command, Config())


def ood_parser(description: str | None) -> Parser:
    """Returns the parser of `main_ood.py`. It gives back only the flags that were typed."""
    return _parser(description, OOD_SUMMARY, OodCommand, OodConfig())


def _typed_settings(
    args: Mapping[str, Any], defaults: Config | OodConfig, built_in: Sequence[str]
) -> dict[str, Any]:
    """Returns the typed flags that change the config, with a user's dataset as an absolute path."""
    typed = {name: args[name] for name in to_flat_dict(defaults) if name in args}
    if "benchmark" in typed:
        typed["benchmark"] = checked_benchmark(typed["benchmark"], built_in)
    return typed


def _require_data(typed: Mapping[str, Any], downloading: bool) -> None:
    if "data" in typed and not downloading:
        require_data_folder(Path(typed["data"]))


def _note_missing_general_head(config: Config) -> None:
    """Says so if other flags have cost a user's dataset the general head that it would get."""
    is_laptop = config.run.preset == "laptop" and is_custom(config.data.benchmark)
    if not is_laptop or config.model.has_general_head:
        return
    if config.model.fits_general_head:
        cause = "the packaged one reads only dinov2_small with DINOv2's own weights"
        fix = "scripts/train_general_head.py --backbone NAME trains one for --general-head"
    else:
        cause = "it needs --dense-queries, --objectness, --width 96 and a frozen DINOv2"
        fix = "--general-head none hides this line"
    log(
        f"this run has no general head, since {cause}. It will find fewer unknown objects, and "
        f"cannot be taught in 0 epochs; {fix}"
    )


def parse_open_world(
    parser: Parser, argv: Sequence[str] | None
) -> tuple[Command, dict[str, Any], Machine]:
    """Returns what to do, the typed settings and how to run, or raises for a wrong flag.

    A run that starts from no checkpoint gets the default benchmark among its typed settings.
    """
    args = vars(parser.parse_args(argv))
    command, machine = override(Command(), args), override(Machine(), args)
    typed = _typed_settings(args, Config(), BUILT_IN)
    benchmark, task = command.benchmark(typed), command.task or 1
    opens_checkpoint = command.checkpoint or command.eval or command.teach
    if task > 4 and not opens_checkpoint and not is_custom(benchmark):
        raise UserError(f"task is {task}, but must be from 1 to 4; --teach adds more")
    if command.eval or not opens_checkpoint:  # else what is valid depends on the checkpoint
        config = make_config(typed | {"benchmark": benchmark}, task)  # raises before torch loads
        if task == 1 and not command.eval and "general_head" not in typed:
            _note_missing_general_head(config)
    if "pseudo_labels" in typed and typed.get("cue", "none") != "none":
        raise UserError("--pseudo-labels takes the place of --cue; pass one of them")
    _require_data(typed, command.download)
    if task == 1 and not opens_checkpoint:
        typed["benchmark"] = benchmark
    if command.teach:  # one lesson without replay must not make every later one forget
        typed.setdefault("replay", True)
    return command, typed, machine


def parse_ood(
    parser: Parser, argv: Sequence[str] | None
) -> tuple[OodCommand, dict[str, Any], Machine]:
    """Returns what to do, the typed settings and how to run, or raises for a wrong flag.

    A run that starts from no checkpoint gets the default benchmark among its typed settings.
    """
    args = vars(parser.parse_args(argv))
    command, machine = override(OodCommand(), args), override(Machine(), args)
    if machine.compile:
        raise UserError("only the open-world detector can be compiled; drop --compile")
    typed = _typed_settings(args, OodConfig(), OOD_BUILT_IN)
    benchmark = command.benchmark(typed)
    if command.eval or not command.checkpoint:  # else what is valid depends on the checkpoint
        make_ood_config(typed | {"benchmark": benchmark})  # raises before torch is imported
    _require_data(typed, command.download)
    if not (command.checkpoint or command.eval):
        typed["benchmark"] = benchmark
    return command, typed, machine


def _is_ood_run(folder: Path) -> bool:
    config = folder / "config.json"
    return config.exists() and read_json(config).get("program") == "ood"


def finished_ood_runs(folder: Path) -> list[Path]:
    """Returns the folder if it is a finished OOD run, and else those up to three levels below."""
    if (folder / "checkpoint.pt").exists() and _is_ood_run(folder):
        return [folder]
    patterns = ("*/checkpoint.pt", "*/*/checkpoint.pt", "*/*/*/checkpoint.pt")
    runs = sorted(path.parent for pattern in patterns for path in folder.glob(pattern))
    return list(filter(_is_ood_run, runs))
