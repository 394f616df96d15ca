"""A finished task: its weights, and all that using them or going on from them needs."""

import hashlib
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.build import build_model
from engine.config import Config
from engine.official import convert_official
from engine.storage import load, save
from engine.train import Moments
from models.deformable_detr import DeformableDETR
from util.config import override, override_sections, to_flat_dict
from util.errors import UserError, describe
from util.structures import ClassSplit

FILE_NAME = "checkpoint.pt"


@dataclass
class Checkpoint:
    path: Path
    config: Config
    flags: dict[str, Any]  # as typed; the next task starts from them
    classes: ClassSplit
    task: int
    weights: dict[str, Tensor]
    moments: Moments = field(default_factory=dict)
    exemplars: list[str] | None = None  # None if they were never selected
    provenance: dict[str, Any] = field(default_factory=dict)

    def save(self) -> None:
        content: dict[str, Any] = {
            "method": self.config.model.method,
            "config": to_flat_dict(self.config),
        }
        content |= {"flags": self.flags, "classes": asdict(self.classes), "task": self.task}
        content |= {"model": self.weights, "provenance": self.provenance}
        save(
            self.path,
            content | {"training": {"moments": self.moments, "exemplars": self.exemplars}},
        )

    @cached_property
    def digest(self) -> str:
        state = hashlib.sha256()
        for name in sorted(self.weights):
            state.update(self.weights[name].cpu().numpy().tobytes())
        return state.hexdigest()[:16]

    def require(self, benchmark: str | None, task: int | None) -> None:
        """Raise if the user asked for another."""
        own = self.config.data.benchmark, self.task
        if (wanted := (benchmark or own[0], task or own[1])) != own:
            raise UserError(
                f"{self.path} is task {own[1]} of {own[0]}, but task {wanted[1]} of {wanted[0]} is "
                "needed; pass that checkpoint, or correct --benchmark and --task"
            )

    def fill(self, model: DeformableDETR) -> None:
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

    def model(self, config: Config, device: torch.device) -> DeformableDETR:
        """Ready for inference with the config's scoring."""
        model = build_model(config, self.classes, self.task)
        self.fill(model)
        require_scoring(model, config)
        if config.evaluation.threshold is not None:
            model.get_buffer("threshold").fill_(config.evaluation.threshold)
        return model.to(device).eval()


def require_scoring(model: DeformableDETR, config: Config) -> None:
    if config.evaluation.scoring not in model.scorings:
        raise UserError(
            f"this model has no scoring {config.evaluation.scoring}; pass --scoring with one of "
            + ", ".join(model.scorings)
        )
    if config.evaluation.threshold is not None and config.model.method != "o1o":
        raise UserError("only O1O has an unknown threshold; drop --threshold")


def load_checkpoint(
    path: Path, benchmark: str | None = None, task: int | None = None
) -> Checkpoint:
    """From our file, a task's folder or an official file; for the last, the arguments override."""
    if path.is_dir():
        if not (path / FILE_NAME).exists():
            tasks = sorted(path.glob(f"task*/{FILE_NAME}"))
            fix = f"pass {tasks[-1].parent}" if tasks else "pass the folder of a finished task"
            raise UserError(f"{path} holds no {FILE_NAME}; {fix}")
        path = path / FILE_NAME
    content = load(path)
    try:
        if "format" not in content:
            content = convert_official(content, benchmark, task)
        return Checkpoint(
            path,
            override_sections(Config(), content["config"]),
            content["flags"],
            override(ClassSplit((), (), ()), content["classes"]),
            content["task"],
            dict(content["model"]),
            content["training"]["moments"],
            content["training"]["exemplars"],
            content["provenance"],
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path} is not an O1O or oddspot checkpoint ({describe(error)}); pass a task's "
            f"{FILE_NAME} or an official O1O .pth"
        ) from error
