"""What `main_open_world.py` was asked to do, and the checks that need no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from datasets.benchmark import benchmark_name, is_own
from datasets.open_world import BUILT_IN
from engine.config.command import Program
from engine.config.open_world import Config
from engine.config.open_world_presets import make_config
from util.config import require_positive
from util.errors import UserError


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
        planned = not (self.checkpoint or self.eval or is_own(flags.get("benchmark")))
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
