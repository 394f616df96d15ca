"""COCO's JSON annotations."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datasets.formats.shapes import ENCLOSED, class_name, ordered_corners
from util.boxes import enclosing_box, read_boxes, rotated_box, xywh_to_xyxy, xyxy_to_xywh
from util.errors import UserError, describe
from util.files import atomic_write, cache_folder, digest, file_stamp, read_json
from util.images import upright_size
from util.report import InputReport
from util.structures import Array, Sample, id_text

VERSION = 2  # of the cached columns
CACHED_FROM = 30_000_000  # bytes: a smaller file parses in a moment


class Columns(NamedTuple):
    """Holds a COCO file as arrays. Ids are text, since files write them as numbers or strings."""

    image_ids: Array  # (images,)
    files: Array  # (images,)
    sizes: Array  # (images, 2), which are 0 where the file has none
    category_ids: Array  # (categories,)
    names: Array  # (categories,)
    supercategories: Array  # (categories,)
    image: Array  # (objects,), a row of `files`
    category: Array  # (objects,), a row of `names`
    boxes: Array  # (objects, 4)
    crowds: Array  # (objects,)


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and "images" in content


def read_coco(
    path: Path, folder: Path, label: Callable[[str], int], open_world: bool = False
) -> list[Sample]:
    """Reads a file whose images lie in `folder`. `label` gives a class name's index.

    Crowds are marked difficult. With `open_world`, it reads as those benchmarks do: only the images
    that have annotations, in order of their first one; with crowds as ordinary objects; and in
    VOC's whole pixels, which grows a box by about one.
    """
    columns = _read_columns(path)
    labels = [label(name) for name in columns.names.tolist()]
    if open_world:
        boxes = np.trunc(columns.boxes + 1) - (1, 1, 0, 0)
        columns = columns._replace(boxes=boxes, crowds=np.zeros_like(columns.crowds))
    samples = coco_samples(columns, [folder / name for name in columns.files.tolist()], labels)
    if open_world:
        return [samples[row] for row in dict.fromkeys(columns.image.tolist())]
    return samples


def coco_samples(columns: Columns, paths: list[Path], labels: list[int]) -> list[Sample]:
    """Returns each image's sample, given the images' paths and the categories' labels."""
    order = np.argsort(columns.image, kind="stable")
    starts = np.searchsorted(columns.image[order], np.arange(len(paths) + 1)).tolist()
    classes = np.array(labels, np.int64)[columns.category[order]]
    boxes, crowds = columns.boxes[order], columns.crowds[order]
    rows_of = map(slice, starts, starts[1:])
    return [
        Sample(path.stem, path, tuple(size), boxes[rows], classes[rows], crowds[rows], "coco")
        for path, size, rows in zip(paths, columns.sizes.tolist(), rows_of, strict=True)
    ]


def with_sizes(samples: list[Sample]) -> list[Sample]:
    """Returns the samples, with each size that the file lacks read from the image."""
    return [s if min(s.size) > 0 else replace(s, size=upright_size(s.path)) for s in samples]


def parse_coco(content: Any, path: Path, report: InputReport) -> Columns:
    """Returns the columns of the parsed file `path`."""
    with _blaming(path):
        images = _by_id(content["images"], "file_name", "image", path)
        annotations = content.get("annotations") or []
        listed = content["categories"] if annotations else []
        categories = _by_id(listed, "name", "category", path)
        sizes = [[image.get("width") or 0, image.get("height") or 0] for image in images.values()]
        return Columns(
            np.array(list(images), str),
            np.array([image["file_name"].strip() for image in images.values()], str),
            np.array(sizes, np.float64).reshape(-1, 2).astype(np.int64),
            np.array(list(categories), str),
            np.array([class_name(item["name"]) for item in categories.values()], str),
            np.array([str(item.get("supercategory") or "") for item in categories.values()], str),
            _rows(annotations, "image_id", images),
            _rows(annotations, "category_id", categories),
            _boxes(annotations, path, report),
            np.array([int(item.get("iscrowd") or 0) for item in annotations], bool),
        )


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{path} is not a COCO annotation file ({describe(error)}); mend or restore it"
        ) from error


def _read_columns(path: Path) -> Columns:
    """Parses a file, a large one only once: COCO's training file takes seconds and gigabytes."""
    if not path.is_file() or path.stat().st_size < CACHED_FROM:
        return parse_coco(read_json(path), path, InputReport())
    cached = cache_folder() / f"annotations-v{VERSION}" / f"{digest([file_stamp(path)])}.npz"
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):  # absent, or cut short
        return Columns(**np.load(cached))
    columns = parse_coco(read_json(path), path, InputReport())
    with suppress(UserError), atomic_write(cached) as file:  # the cache may be read-only
        np.savez(file, **columns._asdict())
    return columns


def _by_id(items: list[Any], name: str, kind: str, path: Path) -> dict[str, Any]:
    """Returns images or categories by id. One id must not stand for two different `name`s."""
    by_id: dict[str, Any] = {}
    for item in items:
        first = by_id.setdefault(id_text(item["id"]), item)
        if first[name] != item[name]:
            raise UserError(
                f"{path} gives the {kind} id {item['id']} to both {first[name]} and {item[name]}, "
                f"so their boxes cannot be told apart; give each {kind} a different id"
            )
    return by_id


def _rows(annotations: list[Any], key: str, listed: dict[str, Any]) -> Array:
    """Returns the row in `listed` of the image or category that each annotation refers to."""
    row_of = {text: row for row, text in enumerate(listed)}
    references = [item[key] for item in annotations]
    found = {reference: row_of.get(id_text(reference)) for reference in set(references)}
    rows = [found[reference] for reference in references]
    if None in rows:
        stray = rows.index(None)
        raise ValueError(f"annotation {stray + 1} has {key} {references[stray]}, which it lacks")
    return np.array(rows, np.int64)


def _boxes(annotations: list[Any], path: Path, report: InputReport) -> Array:
    """Returns each annotation's corners: its bbox's, or else its segmentation's."""
    rows = [item.get("bbox") for item in annotations]
    for row, item in enumerate(annotations):
        if rows[row] in (None, [], [0, 0, 0, 0]) and item.get("segmentation"):
            rows[row] = _segmentation_bbox(item["segmentation"])
            report.add(ENCLOSED, path)
        elif not rows[row]:
            raise ValueError(f"annotation {row + 1} has neither a bbox nor a segmentation")
    boxes = ordered_corners(xywh_to_xyxy(read_boxes(rows)), path, report)
    for row, item in enumerate(annotations):
        attributes = item.get("attributes")  # CVAT writes the box as it was before its rotation
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
        if degrees and isinstance(degrees, int | float):
            boxes[row] = rotated_box(boxes[row], degrees)
            report.add(ENCLOSED, path)
    return boxes


def _segmentation_bbox(segmentation: Any) -> Array:
    """Returns x, y, width and height of a run-length encoded mask, or of a list of polygons."""
    if not isinstance(segmentation, dict):
        coordinates = np.concatenate([np.ravel(polygon) for polygon in segmentation])
        return np.asarray(xyxy_to_xywh(enclosing_box(coordinates)[None])[0])

    from pycocotools import mask  # type: ignore[import-untyped]  # few files need it

    height, width = map(int, segmentation["size"])
    if min(height, width) <= 0:
        raise ValueError("a mask has no size")
    encoded = {"size": [height, width], "counts": segmentation["counts"]}
    if isinstance(encoded["counts"], list):
        encoded["counts"] = list(map(int, encoded["counts"]))
        if sum(encoded["counts"]) > height * width:
            raise ValueError("a mask's counts exceed its size")
        encoded = mask.frPyObjects(encoded, height, width)
    return np.asarray(mask.toBbox(encoded))
