"""Every command replaces only what it wrote, and what it wrote is never read as input.

Before a command writes into a folder, it claims the names that it will use there. A hidden marker
file records them, so the folder may hold the user's files too, and can be moved or copied.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

from util.errors import UserError
from util.files import PARTIAL, read_json, write_json

MARKER = ".oddspot.json"
Owner = Literal["run", "predictions"]
Claims = dict[str, list[str]]  # each owner's names, which may hold wildcards
ORIGINS = {"run": "belongs to a run", "predictions": "belongs to predict.py's results"}

UNMARKED_RUN_NAMES = (  # of version 0.1
    "config.json",
    "checkpoint.pt",
    "stages",
    "stage[12]",
    "tensorboard",
    "exemplars.txt",
    "pseudo_labels.json",
    "class_vectors.npz",
    "metrics.json",
    "detections.json",
    "detections-*.json",
    "figures",
    "eval-????????",
)
RUN_NAMES = (*UNMARKED_RUN_NAMES, "exemplars")
TABLE_SUFFIXES = (".md", ".csv", ".tex")
# Pillow's JPEG header at quality 92, without metadata, into its first quantisation table.
DRAWING_HEADER = bytes.fromhex("ffd8ffe000104a46494600010100000100010000ffdb00430003020202020203")


def claim_outputs(folder: Path, owner: Owner, names: Iterable[str]) -> None:
    """Records that `owner` writes the files and folders `names` directly inside `folder`.

    Names may hold wildcards. Raises if one of them exists and `owner` did not write it.
    """
    present = _listing(folder)
    claims = _claims(folder, present)
    claimed = claims.get(owner, [])
    new = [name for name in dict.fromkeys(names) if name not in claimed]
    for other, taken in claims.items():
        if other != owner and (clash := [name for name in new if _matches(name, taken)]):
            raise UserError(
                f"{folder / clash[0]} {ORIGINS.get(other, 'is taken')}; choose another --output"
            )
    for name in present:
        if _matches(name, new) and not _matches(name, claimed):
            raise foreign_file_error(folder / name)
    if new:
        write_json(folder / MARKER, claims | {owner: claimed + new})


def foreign_file_error(path: Path) -> UserError:
    """Returns the refusal to overwrite a file of the user's."""
    return UserError(
        f"{path} was not written by oddspot, and would be overwritten; move it, or choose another "
        "--output"
    )


@contextmanager
def lock_outputs(folder: Path) -> Iterator[None]:
    """Keeps other commands out of a folder, and removes what a killed write left among its outputs.

    The system frees the lock when its holder dies, so a killed command never blocks the next.
    """
    from filelock import FileLock, Timeout  # slow to import

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(
            f"another run is using {folder}; wait for it, or choose another --output"
        ) from None
    with lock:
        nested = [path for name in outputs_in(folder) for path in (folder / name).rglob(PARTIAL)]
        for partial in (*folder.glob(PARTIAL), *nested):
            partial.unlink()
        yield


def outputs_in(folder: Path, present: Collection[str] | None = None) -> set[str]:
    """Returns the names in `folder` that a command wrote. `present` spares listing it again."""
    present = _listing(folder) if present is None else present
    claimed = [name for names in _claims(folder, present).values() for name in names]
    return {name for name in present if _matches(name, claimed)} if claimed else set()


def outputs_among(paths: Iterable[Path]) -> set[Path]:
    """Returns the paths that a command wrote, or that lie in such a folder. Links are followed."""
    names_in = cache(outputs_in)
    outputs = set()
    for path in paths:
        real = path.resolve()
        if any(part.name in names_in(part.parent) for part in (real, *real.parents[:-1])):
            outputs.add(path)
    return outputs


def is_output(path: Path) -> bool:
    """Tells whether a command wrote `path`, or a folder above it. It lists each of those."""
    return bool(outputs_among([path]))


def _listing(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, PermissionError):
        return sorted(os.listdir(folder))  # noqa: PTH208 - ten times as fast as `iterdir`
    return []


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _claims(folder: Path, present: Collection[str]) -> Claims:
    if MARKER not in present:
        return _unmarked_claims(folder, present)
    claims = read_json(folder / MARKER)
    try:
        return {owner: [str(name) for name in names] for owner, names in claims.items()}
    except (AttributeError, TypeError):
        raise UserError(f"{folder / MARKER} is damaged; delete it") from None


def _unmarked_claims(folder: Path, present: Collection[str]) -> Claims:
    """Recognises the outputs of version 0.1, which wrote no marker, by their content."""
    run: list[str] = []
    predictions: list[str] = []
    records = [folder / name for name in ("config.json", "metrics.json") if name in present]
    if any(map(_is_run_record, records)):
        run += UNMARKED_RUN_NAMES
    elif "drawn" in present and _holds_predictions(folder):
        predictions += ["detections.json", "drawn"]
        predictions += [name for name in ("discover.html", "discovered.json") if name in present]
        if any((folder / "frames").rglob("*#[0-9]*.jpg")):
            predictions.append("frames")
    for table in (name for name in present if name.endswith(".tex")):
        forms = [table.removesuffix(".tex") + suffix for suffix in TABLE_SUFFIXES]
        if table.startswith("results-") and all(form in present for form in forms):
            run += forms
    if "results-ood.tex" in run and (folder / "figures" / "roc.png").exists():
        run.append("figures")  # the comparison of several OOD runs
    return {"run": run, "predictions": predictions}


def _head(path: Path, size: int) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""


def _is_run_record(path: Path) -> bool:
    with suppress(ValueError, RecursionError):
        record = json.loads(_head(path, 10**7))
        return isinstance(record, dict) and record.get("format") == 1 and "method" in record
    return False


def _holds_predictions(folder: Path) -> bool:
    """Tells whether `predict.py` wrote the folder's detections file, or else its drawings."""
    first_record = rb'\[\{"image_id": ".*?", "file_name": ".*?", "category_id": \d+, "category": "'
    if re.match(first_record, _head(folder / "detections.json", 10**4)):
        return True
    # It found nothing, or was interrupted.
    drawings = (path for path in (folder / "drawn").rglob("[!.]*") if path.is_file())
    is_empty = _head(folder / "detections.json", 10) in (b"", b"[]\n")
    return is_empty and (folder / ".lock").exists() and any(map(is_drawing, islice(drawings, 10)))


def is_drawing(path: Path) -> bool:
    """Tells whether an image or a video has the encoder's settings of version 0.1's drawings."""
    head = _head(path, 1000)
    if path.suffix == ".mp4":
        return b"x264" in head and b" subme=2 " in head
    return path.suffix == ".jpg" and head.startswith(DRAWING_HEADER)
