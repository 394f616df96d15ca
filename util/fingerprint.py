"""Knows an image by its content, whatever its file is called and wherever it lies."""

import hashlib
import os
import time
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np

from util.errors import UserError
from util.files import atomic_write, cache_folder, file_digest
from util.process import cores_per_process, progress
from util.structures import Array

CACHE = "fingerprints-v1"
FILES_AT_ONCE = 100  # in one thread's turn
SMALL_TABLE = 10**6  # bytes: a smaller cache file is merged into the next one
CLOCK_TICK_NS = 2 * 10**9  # FAT's, the coarsest
UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)  # cut short, or gone


def content_digests(paths: Sequence[Path]) -> list[str]:
    """Returns 16 hex digits of the SHA-256 of each file, which is read only if it has changed."""
    return [f"{number:016x}" for number in _digests(paths).tolist()]


def find_copies(paths: Sequence[Path], originals: Sequence[Path]) -> dict[Path, Path]:
    """Returns the original of each image in `paths` that is a copy of one of `originals`."""
    original_of = dict(zip(content_digests(originals), originals, strict=True))
    digests = zip(paths, content_digests(paths), strict=True)
    return {path: original_of[digest] for path, digest in digests if digest in original_of}


def _digests(paths: Sequence[Path]) -> Array:
    try:
        stamps = np.array([_stamp(path) for path in paths], np.uint64)
    except (FileNotFoundError, NotADirectoryError):
        missing = [path for path in paths if not path.exists()]
        raise UserError(
            f"{missing[0]} does not exist ({len(missing):,} images are missing); restore them, or "
            "pass --subset to go on without them"
        ) from None
    digests = np.zeros(len(paths), np.uint64)
    return _cached("digests", stamps, paths, lambda path: int(file_digest(path)[:16], 16), digests)


def _stamp(path: Path) -> int:
    """Returns a number that changes when the file does, or 0 if a change could still go unseen."""
    status = os.stat(path)  # noqa: PTH116 - faster, and there may be 100,000
    if abs(time.time_ns() - status.st_ctime_ns) < CLOCK_TICK_NS:
        return 0
    # Copying and unzipping can keep the size and the modification time, but not st_ctime.
    stamp = f"{path.absolute()}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return int.from_bytes(hashlib.blake2b(os.fsencode(stamp), digest_size=8).digest())


def _cached(
    kind: str, keys: Array, paths: Sequence[Path], compute: Callable[[Path], object], values: Array
) -> Array:
    """Fills `values` with each file's value, from the cache or computed. Key 0 is never stored."""
    folder, missing = cache_folder() / CACHE / kind, np.ones(len(keys), bool)
    for file in folder.glob("*.npz"):
        with suppress(*UNREADABLE), np.load(file) as table:
            stored = table["keys"]  # sorted
            rows = np.searchsorted(stored, keys).clip(max=len(stored) - 1)
            if (hits := missing & (stored[rows] == keys)).any():
                values[hits] = table["values"][rows[hits]]
                missing &= ~hits

    def fill(rows: Array) -> None:
        for row in rows.tolist():
            values[row] = compute(paths[row])

    rows = np.flatnonzero(missing)
    turns = [rows[start : start + FILES_AT_ONCE] for start in range(0, len(rows), FILES_AT_ONCE)]
    with ThreadPoolExecutor(cores_per_process()) as pool:
        list(progress(pool.map(fill, turns), f"image {kind}", total=len(turns), delay=2))
    if (new := missing & (keys != 0)).any():
        _store(folder, keys[new], values[new])
    return values


def _store(folder: Path, keys: Array, values: Array) -> None:
    """Adds one file to the cache in place of its small ones, unless the cache is read-only."""
    merged = []
    for file in folder.glob("*.npz"):
        with suppress(*UNREADABLE):
            if file.stat().st_size < SMALL_TABLE:
                merged.append(file)
                with np.load(file) as table:
                    stored_keys, stored_values = table["keys"], table["values"]
                keys = np.concatenate([keys, stored_keys])
                values = np.concatenate([values, stored_values])
    keys, rows = np.unique(keys, return_index=True)
    with suppress(UserError, OSError):
        with atomic_write(folder / f"{uuid4().hex}.npz") as output:
            np.savez(output, keys=keys, values=values[rows])
        for file in merged:
            file.unlink(missing_ok=True)
