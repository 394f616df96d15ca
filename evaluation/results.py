"""Detections to and from the results file: COCO's list, with names."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from util.boxes import read_boxes, read_scores, xywh_to_xyxy, xyxy_to_xywh
from util.errors import UserError, describe
from util.files import atomic_write, read_json
from util.structures import (
    UNKNOWN,
    Array,
    ClassSplit,
    Detections,
    ImageIndex,
    OodDetections,
    Sample,
    name_key,
)


def _rounded(found: Detections) -> tuple[Array, Array]:
    boxes, scores = found.boxes.astype(np.float64), found.scores.astype(np.float64)
    return xyxy_to_xywh(boxes).round(4), scores.round(6)


def as_written(found: Detections) -> Detections:
    """What reading the file back gives, so that a run's metrics equal `score.py`'s to the digit."""
    boxes, scores = _rounded(found)
    return replace(found, boxes=xywh_to_xyxy(boxes), scores=scores)


def write_detections(path: Path, images: Iterable[tuple[str, str, Detections]]) -> None:
    """From each image's id, file name and detections; an image at a time."""
    with atomic_write(path) as file:
        separator = "["
        for image_id, file_name, found in images:
            boxes, scores = _rounded(found)
            ids = [found.classes.category_ids[label] for label in found.labels.tolist()]
            rows = zip(ids, found.names, boxes.tolist(), scores.tolist(), strict=True)
            image: dict[str, object] = {"image_id": image_id, "file_name": file_name}
            records = [
                image | {"category_id": label, "category": name, "bbox": box, "score": score}
                for label, name, box, score in rows
            ]
            if isinstance(found, OodDetections):
                for row, record in enumerate(records):
                    record["roi_confidence"] = float(found.confidence[row])
                    record["ood_scores"] = {k: float(v[row]) for k, v in found.ood_scores.items()}
            if records:
                file.write((separator + json.dumps(records, allow_nan=False)[1:-1]).encode())
                separator = ",\n"
        file.write(b"[]\n" if separator == "[" else b"]\n")


def read_detections(
    path: Path, samples: Sequence[Sample], classes: ClassSplit
) -> tuple[list[Detections], list[object]]:
    """Each sample's detections, and the file's image ids that are not among the samples."""

    @cache
    def label(name: str) -> int:
        return classes.unknown if name_key(name) == UNKNOWN else classes.label(name, path)

    rows_of: dict[object, list[int]] = {}
    try:
        records = read_json(path)
        if not isinstance(records, list):
            raise TypeError("it is not a list")
        for row, record in enumerate(records):
            rows_of.setdefault(record["image_id"], []).append(row)
        boxes = xywh_to_xyxy(read_boxes([record["bbox"] for record in records]))
        labels = np.array([label(record["category"]) for record in records], np.int64)
        scores = read_scores([record["score"] for record in records])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} is not a results file ({describe(error)}); it must be a list whose entries "
            "have image_id, category (a name), bbox and score"
        ) from error
    index = ImageIndex(samples, path)
    rows_by_id: dict[str | None, list[int]] = {}
    for reference, rows in rows_of.items():
        rows_by_id.setdefault(index.find(reference), []).extend(rows)
    everything = Detections(boxes, scores, labels, classes)
    found = [everything.select(np.array(rows_by_id.get(s.id, []), np.int64)) for s in samples]
    return found, [reference for reference in rows_of if index.find(reference) is None]
