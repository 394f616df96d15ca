"""A finished task or run: its weights, and all that using them or going on from them needs."""

import hashlib
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor, bfloat16, nn

from datasets.benchmark import is_custom
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from engine.migration import migrate_weights
from engine.official import convert_official
from engine.paths import make_absolute, make_relative
from engine.storage import load, save
from util.config import override, override_sections, to_flat_dict
from util.errors import UserError, describe
from util.structures import ClassSplit, Sample, from_records, to_records

FILE_NAME = "checkpoint.pt"
PROGRAMS = {"open_world": Config, "ood": OodConfig}

C = TypeVar("C", Config, OodConfig)


@dataclass(frozen=True)
class OptimizerState:
    """Carries an optimiser's moments from one stage or task to the next."""

    optimizer: str = ""  # as in --optimizer
    moments: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # by parameter name


@dataclass
class Checkpoint(Generic[C]):
    """Holds the content of `checkpoint.pt`. Paths are absolute here, and relative in the file."""

    path: Path
    config: C
    flags: dict[str, Any]  # as typed; the next task starts from them
    classes: ClassSplit
    task: int
    weights: dict[str, Tensor]
    optimizer_state: OptimizerState = OptimizerState()
    exemplars: list[Sample] | None = None  # None if they were never selected
    provenance: dict[str, Any] = field(default_factory=dict)
    trained_images: frozenset[str] = frozenset()  # content digests, with those of earlier tasks

    @property
    def program(self) -> str:
        return "ood" if isinstance(self.config, OodConfig) else "open_world"

    def save(self) -> None:
        folder = self.path.parent.absolute()
        with_paths = {
            "config": to_flat_dict(self.config),
            "flags": self.flags,
            "provenance": self.provenance,
            "exemplars": self.exemplars and _exemplar_records(self.exemplars, folder),
        }
        content, locations = make_relative(with_paths, folder)
        content["training"] = {
            "optimizer": self.optimizer_state.optimizer,
            "moments": self.optimizer_state.moments,
            "exemplars": content.pop("exemplars"),
            "images": " ".join(sorted(self.trained_images)),  # a list would be slow to load
        }
        content |= {
            "program": self.program,
            "method": self.config.model.method,
            "classes": asdict(self.classes),
            "task": self.task,
            "model": self.weights,
            "locations": locations,
        }
        save(self.path, content)

    @cached_property
    def digest(self) -> str:
        """Returns a digest of the weights alone."""
        state = hashlib.sha256()
        for name in sorted(self.weights):
            tensor = self.weights[name].cpu()
            tensor = tensor.float() if tensor.dtype == bfloat16 else tensor  # NumPy lacks that type
            state.update(tensor.numpy().tobytes())
        return state.hexdigest()[:16]

    def require(self, benchmark: str | None, task: int | None) -> None:
        """Raises if another benchmark or task was asked for. Any custom dataset will do."""
        stored = self.config.data.benchmark
        if benchmark is None or is_custom(benchmark):
            benchmark = stored
        task = task or self.task
        if (benchmark, task) != (stored, self.task):
            raise UserError(
                f"{self.path} is task {self.task} of {stored}, but task {task} of {benchmark} is "
                "needed; pass that checkpoint, or correct --benchmark and --task"
            )

    def load_into(self, model: nn.Module) -> None:
        """Loads the weights, which must have exactly the model's keys and shapes."""
        weights = migrate_weights(self.weights)
        expected = {key: value.shape for key, value in model.state_dict().items()}
        given = {key: getattr(value, "shape", None) for key, value in weights.items()}
        if wrong := [key for key in expected | given if expected.get(key) != given.get(key)]:
            key = wrong[0]
            fault = "misshapen" if key in expected else "extra"
            if key not in given:
                fault = "missing"
            raise UserError(
                f"{self.path} does not fit the model: {key} is {fault}, and {len(wrong) - 1} more "
                "differ; pass a whole checkpoint, and no flags that change its architecture"
            )
        model.load_state_dict(weights)


def open_checkpoint(
    path: Path, benchmark: str | None = None, task: int | None = None
) -> Checkpoint[Any]:
    """Opens our file, a run's folder or an official file.

    `benchmark` and `task` override what an official file says of itself.
    """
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
        return _from_content(path, content)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path} is not an O1O or oddspot checkpoint ({describe(error)}); pass a task's "
            f"{FILE_NAME} or an official O1O .pth"
        ) from error


def load_checkpoint(
    path: Path, benchmark: str | None = None, task: int | None = None
) -> Checkpoint[Config]:
    """Opens a checkpoint of `main_open_world.py`."""
    return _of_program(open_checkpoint(path, benchmark, task), "open_world")


def load_ood_checkpoint(path: Path) -> Checkpoint[OodConfig]:
    """Opens a checkpoint of `main_ood.py`."""
    return _of_program(open_checkpoint(path), "ood")


def _of_program(checkpoint: Checkpoint[Any], wanted: str) -> Checkpoint[Any]:
    if checkpoint.program != wanted:
        raise UserError(
            f"{checkpoint.path} is of the other program; pass it to main_{checkpoint.program}.py"
        )
    return checkpoint


def _from_content(path: Path, content: dict[str, Any]) -> Checkpoint[Any]:
    folder, training, task = path.resolve().parent, content["training"], content["task"]
    settings, flags, provenance, exemplars = make_absolute(
        [content["config"], content["flags"], content["provenance"], training["exemplars"]],
        folder,
        content.get("locations", {}),
    )
    # Version 0.1.0 did not store this. Any other new setting's default is what that version did.
    settings.setdefault("split_by_id", True)
    defaults = PROGRAMS[content["program"]]()
    optimizer = training.get("optimizer") or _last_optimizer(settings, task)
    return Checkpoint(
        path=path,
        config=override_sections(defaults, settings),
        flags=flags,
        classes=override(ClassSplit((), (), ()), content["classes"]),
        task=task,
        weights=dict(content["model"]),
        optimizer_state=OptimizerState(optimizer, training["moments"]),
        exemplars=exemplars and _exemplars_of(exemplars, folder),
        provenance=provenance,
        trained_images=frozenset(training.get("images", "").split()),
    )


def _last_optimizer(settings: dict[str, Any], task: int) -> str:
    """Returns the optimiser of a task's last stage, which version 0.1.0 did not store."""
    stage = "replay_" if settings.get("replay") else "later_"
    return str(settings.get("optimizer" if task == 1 else f"{stage}optimizer"))


def _exemplar_records(exemplars: list[Sample], folder: Path) -> list[dict[str, Any]]:
    """Returns records whose paths are relative to the run's folder, or to a `folder` they name."""
    records = to_records(exemplars)
    for record in records:
        path = Path(record["path"])
        if path.is_relative_to(folder):
            record["path"] = path.relative_to(folder).as_posix()
        else:  # few folders hold them all, so few locations are stored
            record |= {"folder": str(path.parent), "path": path.name}
    return records


def _exemplars_of(records: list[dict[str, Any]], folder: Path) -> list[Sample]:
    return from_records(
        record | {"path": folder / record.get("folder", "") / record["path"]} for record in records
    )
