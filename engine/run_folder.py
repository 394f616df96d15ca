"""A run's folder: who may write to it, and the records that say what it holds."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from engine.checkpoint import FILE_NAME
from engine.paths import names_only
from util.distributed import broadcast
from util.errors import UserError
from util.files import read_json, write_json
from util.outputs import claim_outputs, is_output, lock_outputs
from util.process import is_main_process

Record = dict[str, Any]  # what config.json or metrics.json holds

FORMAT = 1  # of those two files, and so of the folder
TRAINING_RESULTS = (FILE_NAME, "stages", "stage1", "stage2", "pseudo_labels.json")
EVALUATION_RESULTS = (
    "figures",
    "tensorboard",
    "detections.json",
    "detections-*.json",
    "metrics.json",  # last, since it vouches for the others
)


def read_record(path: Path) -> Record:
    """Reads a run's config.json or metrics.json."""
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise UserError(f"{path} is not from this version of oddspot; choose another --output")
    return record


def write_record(path: Path, record: Record) -> None:
    """Writes a run's config.json or metrics.json, which name files without their folders."""
    write_json(path, {"format": FORMAT} | names_only(record), indent=1)


def holds_training(folder: Path) -> bool:
    """Tells whether any stage of training has left a result in the folder."""
    return any((folder / name).exists() for name in TRAINING_RESULTS)


def is_writable(folder: Path) -> bool:
    """Tells whether the folder can be written to, or else made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return os.access(nearest, os.W_OK)


def other_evaluation(folder: Path, key: str) -> Path:
    """Returns the folder of an evaluation that is not the run's first."""
    return folder / f"eval-{key[:8]}"


def unused_folder(output: Path) -> Path:
    """Returns a folder beside `output` that does not exist yet, to suggest as `--output`."""
    if output.name in ("", ".."):
        output /= "run"
    candidates = (output.with_name(f"{output.name}-{number}") for number in count(2))
    return next(path for path in candidates if not path.exists())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other commands out of the folder. A read-only folder needs no lock."""
    with ExitStack() as stack:

        def lock() -> None:
            if is_writable(folder):
                stack.enter_context(lock_outputs(folder))

        _on_main_process(lock)
        yield


def reserve(folder: Path, names: Iterable[str]) -> None:
    """Raises unless a run may write `names` into the folder, and marks them as its outputs."""

    def claim() -> None:
        if not is_writable(folder):
            raise UserError(
                f"{folder} is read-only; pass a writable folder as --output, and a trained run as "
                "--checkpoint"
            )
        if not is_output(folder):  # such as stage1/, which is the run's as a whole
            claim_outputs(folder, "run", names)

    _on_main_process(claim)


def clear_for_training(folder: Path) -> None:
    """Removes what an earlier run left, but keeps an evaluation of some other checkpoint aside."""
    if (folder / "metrics.json").exists():
        key = read_record(folder / "metrics.json")["evaluation"]["key"]
        aside = other_evaluation(folder, key)
        aside.mkdir(exist_ok=True)
        for path in [path for name in EVALUATION_RESULTS for path in folder.glob(name)]:
            path.replace(aside / path.name)
    for name in ("exemplars.txt", "class_vectors.npz"):
        (folder / name).unlink(missing_ok=True)


def _on_main_process(action: Callable[[], object]) -> None:
    """Calls `action` on the main process, and raises its UserError on every process."""
    fault = None
    if is_main_process():
        try:
            action()
        except UserError as error:
            fault = str(error)
    if fault := broadcast(fault):
        raise UserError(fault)
