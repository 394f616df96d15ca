"""A run's folder: who may write to it, and whether it holds the run that was asked for."""

import platform
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from datasets.benchmark import list_digest
from engine.checkpoint import C, Checkpoint, open_checkpoint
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from engine.runtime import Runtime
from oddspot import __version__
from util.distributed import all_gather, barrier, broadcast, world_size
from util.errors import UserError
from util.files import read_json, write_json
from util.process import is_main_process, log
from util.structures import Sample

FORMAT = 1  # of config.json and metrics.json, and so of the folder
PARTIAL = ".*.partial"  # what a killed write leaves
OWN_FOLDERS = ("stage*", "figures", "eval-*", "drawn", "frames")  # any other may be another run's


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise UserError(f"{path} is not from this version of oddspot; choose another --output")
    return record


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its holder dies, so a killed run never blocks the next."""
    with ExitStack() as stack:
        free = True
        if is_main_process():
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
                own = [part for name in OWN_FOLDERS for part in folder.glob(f"{name}/**/{PARTIAL}")]
                for partial in (*folder.glob(PARTIAL), *own):
                    partial.unlink()
            except Timeout:
                free = False
        if not broadcast(free):
            raise UserError(
                f"another run is using {folder}; wait for it, or choose another --output"
            )
        yield


def other_evaluation(folder: Path, key: str) -> Path:
    return folder / f"eval-{key[:8]}"


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")}
    return {"oddspot": __version__, "python": platform.python_version()} | libraries


def training_record(
    config: Config | OodConfig, batch_size: int, samples: list[Sample], runtime: Runtime
) -> dict[str, Any]:
    return asdict(config.run) | {
        "backbone_weights": config.model.backbone_weights,
        "total_batch": min(batch_size, len(samples)),
        "processes": world_size(),
        "precision": runtime.precision,
        "images": len(samples),
        "list_digest": list_digest(samples),
        "versions": versions(),
    }


def remove_resume_files(folder: Path) -> Path:
    """Once the checkpoint is written, nothing is left to resume."""
    barrier()
    if is_main_process():
        shutil.rmtree(folder / "stages", ignore_errors=True)
    return folder


def finished(checkpoint: Checkpoint[C]) -> Checkpoint[C]:
    """Saves it, and gives every process what was saved."""
    if is_main_process():
        checkpoint.save()
    return open_checkpoint(remove_resume_files(checkpoint.path.parent))


def say_where(folder: Path) -> None:
    log(f"Results: {folder}    Pictures: {folder / 'figures'}")
    log(f"Curves: tensorboard --logdir {shlex.quote(str(folder / 'tensorboard'))}")


def _start_afresh(folder: Path, identity: dict[str, Any]) -> None:
    if (folder / "metrics.json").exists():  # of some other checkpoint: it makes way, and is kept
        aside = other_evaluation(folder, read_record(folder / "metrics.json")["evaluation"]["key"])
        aside.mkdir(exist_ok=True)
        detections = [path.name for path in folder.glob("detections*.json")]
        for name in ("figures", "tensorboard", *detections, "metrics.json"):
            if (folder / name).exists():
                (folder / name).replace(aside / name)
    for name in ("exemplars.txt", "class_vectors.npz"):
        (folder / name).unlink(missing_ok=True)
    write_json(folder / "config.json", {"format": FORMAT} | identity, indent=1)


def claim(folder: Path, identity: dict[str, Any]) -> bool:
    """Record what this folder's run is, or raise if it already holds work on another. True if its
    training is done."""
    path = folder / "config.json"
    results = "checkpoint.pt", "stages", "stage1", "stage2", "pseudo_labels.json"
    if is_main_process() and not any((folder / name).exists() for name in results):
        _start_afresh(folder, identity)
    if not broadcast(path.exists()):
        raise UserError(f"{folder} holds a run but no config.json; choose another --output")
    if not all(all_gather(path.exists())):
        raise UserError(f"some nodes cannot see {folder}; put --output on a shared file system")
    stored = read_record(path)
    for name, value in identity.items():
        if stored.get(name) != value:
            raise UserError(
                f"{folder} holds a run with {name.replace('_', '-')} {stored.get(name)}, not "
                f"{value}; repeat its flags, or choose another --output"
            )
    if done := broadcast((folder / "checkpoint.pt").exists()):
        log(f"{folder} is already trained")
    return done
