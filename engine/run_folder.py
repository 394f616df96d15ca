"""A task's folder: who may write to it, and whether it holds the run that was asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from util.distributed import agreed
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


def claim(folder: Path, identity: dict[str, Any]) -> None:
    """Record what this folder's run is, or raise if it already holds work on another."""
    path = folder / "config.json"
    results = ("checkpoint.pt", "stages", "pseudo_labels.json")
    if not agreed(path.exists() and any((folder / name).exists() for name in results)):
        if agreed(any((folder / name).exists() for name in results)):
            raise UserError(f"{folder} holds a run but no config.json; choose another --output")
        if is_first():
            write_json(path, {"format": FORMAT} | identity, indent=1)
        return
    stored = read_record(path)
    for name, value in identity.items():
        if stored.get(name) != value:
            raise UserError(
                f"{folder} holds a run with {name.replace('_', '-')} {stored.get(name)}, not "
                f"{value}; repeat its flags, or choose another --output"
            )
