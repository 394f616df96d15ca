"""Every command replaces only what it wrote, and what it wrote is never read as input.

Before a command writes into a folder, it claims the names that it will use there. A hidden marker
file records them, so the folder may hold the user's files too, and can be moved or copied.
"""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from util.errors import UserError
from util.files import read_json, write_json

MARKER = ".oddspot.json"
Owner = Literal["run", "predictions"]
Claims = dict[str, list[str]]  # each owner's names, which may hold wildcards

RUN_NAMES = (
    *("config.json", "checkpoint.pt", "stages", "stage[12]", "tensorboard"),
    *("exemplars.txt", "pseudo_labels.json", "class_vectors.npz"),
    *("metrics.json", "detections.json", "detections-*.json", "figures", "eval-????????"),
)
TABLE_SUFFIXES = (".md", ".csv", ".tex")


def claim_outputs(folder: Path, owner: Owner, names: Iterable[str]) -> None:
    """Records that `owner` writes the files and folders `names` directly inside `folder`.

    Names may hold wildcards. Raises if one of them exists and `owner` did not write it.
    """
    present = _listing(folder)
    claims = _claims(folder, present)
    claimed = claims.get(owner, [])
    new = [name for name in dict.fromkeys(names) if name not in claimed]
    for name in present:
        if _matches(name, new) and not _matches(name, claimed):
            other = next((other for other in claims if _matches(name, claims[other])), None)
            origin = {"run": "belongs to a run", "predictions": "was written by predict.py"}
            cause = origin.get(other or "", "was not written by oddspot")
            raise UserError(
                f"{folder / name} {cause}, and would be overwritten; move it, or choose another "
                "--output"
            )
    if new:
        write_json(folder / MARKER, claims | {owner: claimed + new})


def outputs_in(folder: Path, present: Collection[str] | None = None) -> set[str]:
    """Returns the names in `folder` that a command wrote. `present` spares listing it again."""
    present = _listing(folder) if present is None else present
    claimed = [name for names in _claims(folder, present).values() for name in names]
    return {name for name in present if _matches(name, claimed)} if claimed else set()


def is_output(path: Path) -> bool:
    """Tells whether a command wrote `path`, or a folder above it. Links are followed."""
    path = path.resolve()
    return any(part.name in outputs_in(part.parent) for part in (path, *path.parents[:-1]))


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
    if not isinstance(claims, dict) or not all(isinstance(v, list) for v in claims.values()):
        raise UserError(f"{folder / MARKER} is damaged; delete it")
    return claims


def _unmarked_claims(folder: Path, present: Collection[str]) -> Claims:
    """Recognises the outputs of version 0.1, which wrote no marker, by their content."""
    run, predictions = [], []
    if any(_is_run_record(folder / n) for n in ("config.json", "metrics.json") if n in present):
        run += RUN_NAMES
    elif "drawn" in present and _holds_predictions(folder, present):
        predictions += ["detections.json", "drawn"]
        if "discover.html" in present:
            predictions += ["discover.html", "discovered.json", "frames"]
    for table in (name for name in present if name.startswith("results-") and name[-4:] == ".tex"):
        forms = [table.removesuffix(".tex") + suffix for suffix in TABLE_SUFFIXES]
        if all(form in present for form in forms):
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


def _holds_predictions(folder: Path, present: Collection[str]) -> bool:
    """Tells whether `predict.py` locked the folder, and wrote its detections file if it has one."""
    if "detections.json" not in present:  # it was interrupted
        return ".lock" in present
    head = _head(folder / "detections.json", 10**4)
    if head == b"[]\n":
        return ".lock" in present
    first_record = rb'\[\{"image_id": ".*?", "file_name": ".*?", "category_id": \d+, "category": "'
    return re.match(first_record, head) is not None
