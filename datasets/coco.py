"""COCO's JSON annotations."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from util.boxes import corners, read_boxes
from util.errors import UserError, describe
from util.files import read_json
from util.structures import Sample


def _samples(content: Any, folder: Path, label: Callable[[str], int], whole: bool) -> list[Sample]:
    images = {image["id"]: image for image in content["images"]}
    annotations = content.get("annotations", []) if whole else content["annotations"]
    categories = content["categories"] if annotations else []
    if any(item["name"] is None or not str(item["name"]).strip() for item in categories):
        raise ValueError("a category has no name")
    label_of = {item["id"]: label(str(item["name"])) for item in categories}
    rows_of: dict[Any, list[int]] = {image_id: [] for image_id in images} if whole else {}
    for row, item in enumerate(annotations):
        if item["image_id"] not in images or item["category_id"] not in label_of:
            raise ValueError(f"annotation {row + 1} refers to an image or category that it lacks")
        rows_of.setdefault(item["image_id"], []).append(row)
    labels = np.array([label_of[item["category_id"]] for item in annotations], np.int64)
    boxes = corners(read_boxes([item["bbox"] for item in annotations]))
    boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
    crowds = np.array([whole and int(item.get("iscrowd") or 0) for item in annotations], bool)
    samples = []
    for image_id, rows in rows_of.items():
        image = images[image_id]
        file, size = folder / image["file_name"], (int(image["width"]), int(image["height"]))
        samples.append(
            Sample(file.stem, file, size, boxes[rows], labels[rows], crowds[rows], "coco")
        )
    return samples


def read_coco(
    path: Path, folder: Path, label: Callable[[str], int], whole: bool = True
) -> list[Sample]:
    """`label` gives a class name's index. Crowds are marked difficult.

    Without `whole`, it reads as the open-world benchmarks do: only the images that have
    annotations, in order of their first one, and with crowds as ordinary objects.
    """
    return coco_samples(read_json(path), path, folder, label, whole)


def coco_samples(
    content: Any, path: Path, folder: Path, label: Callable[[str], int], whole: bool = True
) -> list[Sample]:
    try:
        return _samples(content, folder, label, whole)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not a COCO annotation file ({describe(error)}); mend or restore it"
        ) from error
