"""A finished task or run: its weights, and all that using them or going on from them needs."""

import hashlib
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from datasets.benchmark import is_custom
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from engine.official import convert_official
from engine.storage import load, save
from util.config import override, override_sections, to_flat_dict
from util.errors import UserError, describe
from util.structures import ClassSplit, Sample, from_records, to_records

FILE_NAME = "checkpoint.pt"
PROGRAMS = {"open_world": Config, "ood": OodConfig}

OptimizerState = dict[str, dict[str, Tensor]]  # the optimiser's state, by parameter name
C = TypeVar("C", Config, OodConfig)


@dataclass
class Checkpoint(Generic[C]):
    path: Path
    config: C
    flags: dict[str, Any]  # as typed; the next task starts from them
    classes: ClassSplit
    task: int
    weights: dict[str, Tensor]
    optimizer_state: OptimizerState = field(default_factory=dict)
    exemplars: list[Sample] | None = None  # None if they were never selected
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def program(self) -> str:
        return "ood" if isinstance(self.config, OodConfig) else "open_world"

    def save(self) -> None:
        content: dict[str, Any] = {
            "program": self.program,
            "method": self.config.model.method,
            "config": to_flat_dict(self.config),
        }
        content |= {"flags": self.flags, "classes": asdict(self.classes), "task": self.task}
        content |= {"model": self.weights, "provenance": self.provenance}
        exemplars = self.exemplars and to_records(self.exemplars)
        content["training"] = {"moments": self.optimizer_state, "exemplars": exemplars}
        save(self.path, content)

    @cached_property
    def digest(self) -> str:
        state = hashlib.sha256()
        for name in sorted(self.weights):
            state.update(self.weights[name].cpu().numpy().tobytes())
        return state.hexdigest()[:16]

    def require(self, benchmark: str | None, task: int | None) -> None:
        """Raise if the user asked for another. A user's dataset may move, so its path is free."""
        benchmark = None if is_custom(benchmark) else benchmark
        own = self.config.data.benchmark, self.task
        if (wanted := (benchmark or own[0], task or own[1])) != own:
            raise UserError(
                f"{self.path} is task {own[1]} of {own[0]}, but task {wanted[1]} of {wanted[0]} is "
                "needed; pass that checkpoint, or correct --benchmark and --task"
            )

    def load_into(self, model: nn.Module) -> None:
        """Strictly: every key must be there, at its shape, and no other."""
        expected = {key: value.shape for key, value in model.state_dict().items()}
        given = {key: getattr(value, "shape", None) for key, value in self.weights.items()}
        if wrong := [key for key in expected | given if expected.get(key) != given.get(key)]:
            key = wrong[0]
            fault = "missing" if key not in given else "misshapen" if key in expected else "extra"
            raise UserError(
                f"{self.path} does not fit the model: {key} is {fault}, and {len(wrong) - 1} more "
                "differ; pass a whole checkpoint, and no flags that change its architecture"
            )
        model.load_state_dict(self.weights)


def open_checkpoint(
    path: Path, benchmark: str | None = None, task: int | None = None
) -> Checkpoint[Any]:
    """From our file, a run's folder or an official file; for the last, the arguments override."""
    if path.is_dir():
        if not (path / FILE_NAME).exists():
            runs = sorted(path.glob(f"*/{FILE_NAME}"))
            fix = f"pass {runs[-1].parent}" if runs else "pass the folder of a finished run"
            raise UserError(f"{path} holds no {FILE_NAME}; {fix}")
        path = path / FILE_NAME
    content = load(path)
    try:
        if "format" not in content:
            content = convert_official(content, benchmark, task) | {"program": "open_world"}
        return Checkpoint(
            path,
            override_sections(PROGRAMS[content["program"]](), content["config"]),
            content["flags"],
            override(ClassSplit((), (), ()), content["classes"]),
            content["task"],
            dict(content["model"]),
            content["training"]["moments"],
            content["training"]["exemplars"] and from_records(content["training"]["exemplars"]),
            content["provenance"],
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path} is not an O1O or oddspot checkpoint ({describe(error)}); pass a task's "
            f"{FILE_NAME} or an official O1O .pth"
        ) from error


def load_checkpoint(
    path: Path, benchmark: str | None = None, task: int | None = None
) -> Checkpoint[Config]:
    return _of_program(open_checkpoint(path, benchmark, task), "open_world")


def load_ood_checkpoint(path: Path) -> Checkpoint[OodConfig]:
    return _of_program(open_checkpoint(path), "ood")


def _of_program(checkpoint: Checkpoint[Any], wanted: str) -> Checkpoint[Any]:
    if checkpoint.program != wanted:
        raise UserError(
            f"{checkpoint.path} is of the other program; pass it to main_{checkpoint.program}.py"
        )
    return checkpoint
