"""COCO's JSON annotations."""

from pathlib import Path
from typing import Any

import numpy as np

from util.boxes import corners, read_boxes
from util.errors import UserError, describe
from util.files import read_json
from util.structures import ClassSplit, Sample


def _samples(content: Any, path: Path, folder: Path, classes: ClassSplit) -> list[Sample]:
    images = {image["id"]: image for image in content["images"]}
    label_of = {
        item["id"]: classes.label(str(item["name"]), path) for item in content["categories"]
    }
    annotations = content["annotations"]
    rows_of: dict[Any, list[int]] = {}
    for row, item in enumerate(annotations):
        if item["image_id"] not in images or item["category_id"] not in label_of:
            raise ValueError(f"annotation {row + 1} refers to an image or category that it lacks")
        rows_of.setdefault(item["image_id"], []).append(row)
    labels = np.array([label_of[item["category_id"]] for item in annotations], np.int64)
    boxes = corners(read_boxes([item["bbox"] for item in annotations]))
    boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
    samples = []
    for image_id, rows in rows_of.items():
        image = images[image_id]
        file, size = folder / image["file_name"], (int(image["width"]), int(image["height"]))
        difficult = np.zeros(len(rows), bool)
        samples.append(Sample(file.stem, file, size, boxes[rows], labels[rows], difficult, "coco"))
    return samples


def read_coco(path: Path, folder: Path, classes: ClassSplit) -> list[Sample]:
    """The images that have annotations, in order of their first one. Crowds count as objects."""
    try:
        return _samples(read_json(path), path, folder, classes)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not a COCO annotation file ({describe(error)}); mend or restore it"
        ) from error
