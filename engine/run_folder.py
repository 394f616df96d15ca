"""A task's folder: who may write to it, and whether it holds the run that was asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from util.distributed import agreed, gather
from util.errors import UserError
from util.files import read_json, write_json
from util.process import is_first

FORMAT = 1  # of config.json and metrics.json, and so of the folder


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
        if is_first():
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
                for partial in folder.rglob(".*.partial"):  # left by a killed write
                    partial.unlink()
            except Timeout:
                free = False
        if not agreed(free):
            raise UserError(
                f"another run is using {folder}; wait for it, or choose another --output"
            )
        yield


def other_evaluation(folder: Path, key: str) -> Path:
    return folder / f"eval-{key[:8]}"


def _start_afresh(folder: Path, identity: dict[str, Any]) -> None:
    if (folder / "metrics.json").exists():  # of some other checkpoint: it makes way, and is kept
        aside = other_evaluation(folder, read_record(folder / "metrics.json")["evaluation"]["key"])
        aside.mkdir(exist_ok=True)
        for name in ("figures", "tensorboard", "detections.json", "metrics.json"):
            if (folder / name).exists():
                (folder / name).replace(aside / name)
    (folder / "exemplars.txt").unlink(missing_ok=True)
    write_json(folder / "config.json", {"format": FORMAT} | identity, indent=1)


def claim(folder: Path, identity: dict[str, Any]) -> None:
    """Record what this folder's run is, or raise if it already holds work on another."""
    path, results = folder / "config.json", ("checkpoint.pt", "stages", "pseudo_labels.json")
    if is_first() and not any((folder / name).exists() for name in results):
        _start_afresh(folder, identity)
    if not agreed(path.exists()):
        raise UserError(f"{folder} holds a run but no config.json; choose another --output")
    if not all(gather(path.exists())):
        raise UserError(f"some nodes cannot see {folder}; put --output on a shared file system")
    stored = read_record(path)
    for name, value in identity.items():
        if stored.get(name) != value:
            raise UserError(
                f"{folder} holds a run with {name.replace('_', '-')} {stored.get(name)}, not "
                f"{value}; repeat its flags, or choose another --output"
            )
