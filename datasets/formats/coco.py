"""COCO's JSON annotations."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from util.boxes import read_boxes, xywh_to_xyxy
from util.errors import UserError, describe
from util.files import atomic_write, cache_folder, digest, file_stamp, read_json
from util.structures import Array, Sample

VERSION = 1  # of the cached columns
SIDES = ("width", "height")  # Label Studio may leave them null
CACHED_FROM = 30_000_000  # bytes: a smaller file parses in a moment


class Columns(NamedTuple):
    files: Array  # (images,)
    sizes: Array  # (images, 2)
    names: Array  # (categories,)
    image: Array  # (objects,), a row of `files`
    category: Array  # a row of `names`
    boxes: Array
    crowds: Array


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path} is not a COCO annotation file ({describe(error)}); mend or restore it"
        ) from error


def _columns(content: Any) -> Columns:
    images = {image["id"]: image for image in content["images"]}
    annotations = content.get("annotations", [])
    names = {item["id"]: item["name"] for item in (content["categories"] if annotations else [])}
    if any(name is None or not str(name).strip() for name in names.values()):
        raise ValueError("a category has no name")
    rows = []
    for key, listed in (("image_id", images), ("category_id", names)):
        row_of = {value: row for row, value in enumerate(listed)}
        rows.append(np.array([row_of.get(item[key], -1) for item in annotations], np.int64))
    if len(strays := np.flatnonzero(np.minimum(*rows) < 0)):
        raise ValueError(f"annotation {strays[0] + 1} refers to an image or category that it lacks")
    boxes = xywh_to_xyxy(read_boxes([item["bbox"] for item in annotations]))
    return Columns(
        np.array([image["file_name"] + "" for image in images.values()], str),
        np.array([[int(image[side] or 0) for side in SIDES] for image in images.values()]),
        np.array([*map(str, names.values())], str),
        rows[0],
        rows[1],
        np.hstack([np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])]),
        np.array([int(item.get("iscrowd") or 0) for item in annotations], bool),
    )


def _read_columns(path: Path) -> Columns:
    """COCO's own training file takes many seconds and gigabytes to parse, so it is parsed once."""
    if not path.is_file() or path.stat().st_size < CACHED_FROM:
        return _columns(read_json(path))
    cached = cache_folder() / f"annotations-v{VERSION}" / f"{digest([file_stamp(path)])}.npz"
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):  # absent, or cut short
        return Columns(**np.load(cached))
    columns = _columns(read_json(path))
    with atomic_write(cached) as file:
        np.savez(file, **columns._asdict())
    return columns


def _samples(
    columns: Columns, folder: Path, label: Callable[[str], int], whole: bool
) -> list[Sample]:
    files, sizes, names, image, category, boxes, crowds = columns
    order, wanted = np.argsort(image, kind="stable"), np.arange(len(files))
    ends = np.searchsorted(image[order], np.arange(len(files) + 1))
    if not whole:
        wanted = np.flatnonzero(np.diff(ends))
        wanted = wanted[np.argsort(order[ends[wanted]])]
        boxes, crowds = np.trunc(boxes + 1) - (1, 1, 0, 0), np.zeros_like(crowds)
    labels = np.array([*map(label, names.tolist())], np.int64)[category[order]]
    boxes, crowds, samples = boxes[order], crowds[order], []
    each = (column[wanted].tolist() for column in (files, sizes, ends, ends[1:]))
    for name, size, first, end in zip(*each, strict=True):
        file, rows = folder / name, slice(first, end)
        samples.append(
            Sample(file.stem, file, tuple(size), boxes[rows], labels[rows], crowds[rows], "coco")
        )
    return samples


def read_coco(
    path: Path, folder: Path, label: Callable[[str], int], open_world: bool = False
) -> list[Sample]:
    """`label` gives a class name's index. Crowds are marked difficult.

    With `open_world`, it reads as the open-world benchmarks do: only the images that have
    annotations, in order of their first one; with crowds as ordinary objects; and in VOC's whole
    pixels, which grows a box by about one.
    """
    with _blaming(path):
        return _samples(_read_columns(path), folder, label, not open_world)


def coco_samples(
    content: Any, path: Path, folder: Path, label: Callable[[str], int]
) -> list[Sample]:
    with _blaming(path):
        return _samples(_columns(content), folder, label, True)
