"""BDD100K's labels, in one file (the 2018 release, and det_20) or one for each image."""

from pathlib import Path
from typing import Any

import numpy as np

from util.boxes import read_boxes, sort_corners
from util.errors import UserError, describe
from util.files import read_json
from util.structures import ClassSplit, Sample, name_key

SIZE = (1280, 720)
NOT_CLASSES = {"other person", "other vehicle", "trailer"}  # det_20 has them; no benchmark does


def _sample(frame: Any, path: Path, folder: Path, classes: ClassSplit) -> Sample:
    objects = [  # lanes and drivable areas have no box
        item
        for item in frame.get("labels") or []
        if item.get("box2d") and name_key(item["category"]) not in NOT_CLASSES
    ]
    boxes = read_boxes([[item["box2d"][e] for e in ("x1", "y1", "x2", "y2")] for item in objects])
    labels = np.array([classes.label(item["category"], path) for item in objects], np.int64)
    file = folder / frame["name"]
    return Sample(file.stem, file, SIZE, source="bdd").with_objects(sort_corners(boxes), labels)


def read_bdd(labels: Path, folder: Path, classes: ClassSplit) -> list[Sample]:
    """Reads the images in `folder` from `labels`, which is a file or a folder of files."""
    samples, path = [], labels
    try:
        for path in sorted(labels.glob("*.json")) if labels.is_dir() else [labels]:
            frames = read_json(path)
            if path != labels:
                frames = [{"name": f"{path.stem}.jpg", "labels": frames["frames"][0]["objects"]}]
            samples += [_sample(frame, path, folder, classes) for frame in frames]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not a BDD100K label file ({describe(error)}); mend or restore it"
        ) from error
    return samples
