"""Knows an image by its content, whatever its file is called and wherever it lies.

A digest finds identical files, and a thumbnail near copies. Both are cached, and so are the links
found in a set of images, so that a later call costs one `stat` for each file.
"""

import hashlib
import os
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from PIL import Image, ImageOps

from util.errors import UserError
from util.files import atomic_write, cache_folder, digest, file_digest, read_json, write_json
from util.images import opened, to_rgb
from util.process import cores_per_process, progress
from util.structures import Array

CACHE = "fingerprints-v1"
THUMBNAIL_SIDE, DETAILED_SIDE = 64, 192
MAX_TRIES = 2  # near copies of one image that are compared in detail
IDENTICAL = -1.0  # the error of two equal files, which sorts before any other
FILES_AT_ONCE = 100  # in one thread's turn
SMALL_TABLE = 10**6  # bytes: a smaller cache file is merged into the next one
CLOCK_TICK_NS = 2 * 10**9  # FAT's, the coarsest
UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)  # cut short, or gone


class Link(NamedTuple):
    """Names two images that are copies or near copies, by their indices in the given lists."""

    first: int
    second: int
    error: float
    is_copy: bool  # they are one photograph; within one list, only equal files are marked so
    affine: list[list[float]] | None  # see util/keypoints.py; None for equal files


def content_digests(paths: Sequence[Path]) -> list[str]:
    """Returns 16 hex digits of the SHA-256 of each file, which is read only if it has changed."""
    return [f"{number:016x}" for number in _digests(paths).tolist()]


def find_copies(paths: Sequence[Path], originals: Sequence[Path]) -> dict[Path, Path]:
    """Returns the original of each image in `paths` that copies one of `originals`.

    A copy is the same file, or the same photograph encoded again, resized or augmented.
    """
    links = link_images(paths, originals)
    return {paths[link.first]: originals[link.second] for link in reversed(links) if link.is_copy}


def link_images(paths: Sequence[Path], originals: Sequence[Path] | None = None) -> list[Link]:
    """Returns links from `paths` to their copies and near copies, the closest first.

    Those are sought among `originals`, or else among `paths`. An image with many of them is linked
    to a few.
    """
    everything = [*paths, *(originals or ())]
    if len(everything) < 2 or not paths or (originals is not None and not originals):
        return []
    digests = _digests(everything)
    recipe = [originals is None, len(paths), hashlib.sha256(digests.tobytes()).hexdigest()]
    cached = cache_folder() / CACHE / "links" / f"{digest(recipe)}.json"
    with suppress(UserError, OSError, TypeError):  # it is absent, or cut short
        return [Link(*fields) for fields in read_json(cached)]
    if originals is None:
        links = _links_within(everything, digests)
    else:
        links = _links_between(everything, digests, len(paths))
    links.sort(key=lambda link: link.error)
    with suppress(UserError, OSError):  # the cache may be read-only
        write_json(cached, links)
    return links


def _links_within(paths: list[Path], digests: Array) -> list[Link]:
    from util.near_copies import match_within  # SciPy would slow every command's start

    _, distinct, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    firsts = enumerate(distinct[copy_of].tolist())
    links = [Link(row, first, IDENTICAL, True, None) for row, first in firsts if row != first]
    for match in match_within(_thumbnails(paths, digests, distinct)):
        first, second = distinct[[match.first, match.second]].tolist()
        links.append(Link(first, second, match.error, False, match.affine.tolist()))
    return links


def _links_between(paths: list[Path], digests: Array, count: int) -> list[Link]:
    """Returns links from the first `count` paths to the others, which are numbered from 0."""
    from util.near_copies import match_between

    originals = {number: row for row, number in enumerate(digests[count:].tolist())}
    links, others = [], []
    for row, number in enumerate(digests[:count].tolist()):
        if number in originals:
            links.append(Link(row, originals[number], IDENTICAL, True, None))
        else:
            others.append(row)
    rows = np.array([*others, *(count + row for row in originals.values())])
    matches = match_between(_thumbnails(paths, digests, rows), len(others)) if others else []

    tries: Counter[int] = Counter()
    for match in progress(sorted(matches, key=lambda match: match.error), "copies", delay=2):
        first, second = rows[[match.first, match.second]].tolist()
        tries[first] += 1
        if tries[first] <= MAX_TRIES:
            is_copy = _is_copy(paths[first], paths[second], match.affine)
            links.append(Link(first, second - count, match.error, is_copy, match.affine.tolist()))
    return links


def _thumbnails(paths: list[Path], digests: Array, rows: Array) -> Array:
    thumbnails = np.zeros((len(rows), THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
    return _cached("thumbnails", digests[rows], [paths[i] for i in rows], _thumbnail, thumbnails)


def _is_copy(first: Path, second: Path, affine: Array) -> bool:
    """Compares two near copies in more detail than their thumbnails have."""
    from util.near_copies import is_same_photograph

    images = [_read_small(path, 2 * DETAILED_SIDE) for path in (first, second)]
    smallest = min(*images[0].size, *images[1].size)
    side = min(max(THUMBNAIL_SIDE, smallest // 2), DETAILED_SIDE)  # above any resampling's blur
    squares = [np.asarray(_square(image, side), np.float32) for image in images]
    return is_same_photograph(squares[0], squares[1], affine)


def _thumbnail(path: Path) -> Array | int:
    try:
        grey = _read_small(path, THUMBNAIL_SIDE).convert("L")
    except UserError:  # a blank matches nothing, and the check before training names the file
        return 0
    return np.asarray(_square(grey, THUMBNAIL_SIDE))


def _read_small(path: Path, min_side: int) -> Image.Image:
    """Decodes an image upright, and a JPEG at the smallest scale that keeps `min_side` pixels."""
    with opened(path) as image:
        image.draft(None, (min_side, min_side))
        ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)


def _square(image: Image.Image, side: int) -> Image.Image:
    return image.resize((side, side), Image.Resampling.BILINEAR)


def _digests(paths: Sequence[Path]) -> Array:
    now_ns = time.time_ns()
    try:
        stamps = np.array([_stamp(path, now_ns) for path in paths], np.uint64)
    except (FileNotFoundError, NotADirectoryError):
        missing = [path for path in paths if not path.exists()]
        raise UserError(
            f"{missing[0]} does not exist ({len(missing):,} images are missing); restore them, or "
            "pass --subset to go on without them"
        ) from None
    digests = np.zeros(len(paths), np.uint64)
    return _cached("digests", stamps, paths, lambda path: int(file_digest(path)[:16], 16), digests)


def _stamp(path: Path, now_ns: int) -> int:
    """Returns a number that changes when the file does, or 0 if a change could still go unseen."""
    name = os.fsencode(path)
    status = os.stat(name)  # noqa: PTH116 - faster, and there may be 100,000
    if abs(now_ns - status.st_ctime_ns) < CLOCK_TICK_NS:
        return 0
    # Copying and unzipping can keep the size and the modification time, but not st_ctime.
    fields = zlib.crc32(name), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hash(fields) % 2**64  # integers hash alike in every process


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
