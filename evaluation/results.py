"""Detections to and from the results file: COCO's list, with names."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from util.boxes import read_boxes, read_scores, xywh_to_xyxy, xyxy_to_xywh
from util.errors import UserError, describe
from util.files import atomic_write, read_json
from util.report import InputReport
from util.structures import (
    UNKNOWN,
    Array,
    CheckedDetections,
    ClassSplit,
    Detections,
    ImageIndex,
    OodDetections,
    Sample,
    id_text,
    name_key,
)

SKIPPED = -1  # the label of a detection that is not scored


def _rounded(found: Detections) -> tuple[Array, Array]:
    boxes, scores = found.boxes.astype(np.float64), found.scores.astype(np.float64)
    return xyxy_to_xywh(boxes).round(4), scores.round(6)


def as_written(found: Detections) -> Detections:
    """Returns what reading the file back gives, so that a run's metrics equal `score.py`'s."""
    boxes, scores = _rounded(found)
    return replace(found, boxes=xywh_to_xyxy(boxes), scores=scores)


def write_detections(path: Path, images: Iterable[tuple[str, str, Detections]]) -> None:
    """Writes a results file, an image at a time, from each one's id, file name and detections."""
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
            if isinstance(found, CheckedDetections):
                for row in np.flatnonzero(found.given_names).tolist():
                    records[row]["given_category"] = found.given_names[row]
                    records[row]["distance"] = round(float(found.distances[row]), 6)
            if records:
                file.write((separator + json.dumps(records, allow_nan=False)[1:-1]).encode())
                separator = ",\n"
        file.write(b"[]\n" if separator == "[" else b"]\n")


class ResultsFile:
    """Reads a COCO results list, whose entries give their class by name or by `category_id`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows_of: dict[object, list[int]] = {}  # by image_id
        try:
            records = read_json(path)
            if not isinstance(records, list):
                raise TypeError("it is not a list")
            for row, record in enumerate(records):
                self._rows_of.setdefault(record["image_id"], []).append(row)
            self._boxes = xywh_to_xyxy(read_boxes([record["bbox"] for record in records]))
            self._scores = read_scores([record["score"] for record in records])
            self._categories = list(map(_category, records))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{path} is not a results file ({describe(error)}); it must be a list whose "
                "entries have image_id, bbox, score, and category (a name) or category_id"
            ) from error
        distinct = dict.fromkeys(self._categories)
        self.names = [text for is_name, text in distinct if is_name]
        self.category_ids = [text for is_name, text in distinct if not is_name]

    def find_images(
        self, sample_ids: Iterable[str], coco_ids: Mapping[str, str | None]
    ) -> dict[object, str | None]:
        """Returns the sample id that each image_id of the file stands for, or None.

        They are all stems, or all ids of the dataset's COCO file, whichever explains more of them.
        Where both do, they are COCO's ids, as in any COCO results, unless each is a stem in quotes.
        """
        by_id = {reference: coco_ids.get(id_text(reference)) for reference in self._rows_of}
        id_count = sum(id_text(reference) in coco_ids for reference in self._rows_of)
        index = ImageIndex(sample_ids, self.path)
        if id_count == len(by_id) and not index.ids.issuperset(self._rows_of):
            return by_id
        by_stem = {reference: index.find(reference) for reference in self._rows_of}
        return by_id if id_count > sum(map(bool, by_stem.values())) else by_stem

    def detections(
        self,
        samples: Sequence[Sample],
        images: Mapping[object, str | None],
        classes: ClassSplit,
        name_of: Mapping[str, str],
        unscored: Collection[str],
        report: InputReport,
    ) -> list[Detections]:
        """Returns each sample's detections.

        `images` comes from `find_images`, and `name_of` names the category ids. Classes in
        `unscored` are skipped, and any other that `classes` lacks is an error.
        """
        label_of = {}
        for is_name, text in dict.fromkeys(self._categories):
            if not is_name and text not in name_of:
                raise UserError(
                    f"{self.path} has the category_id {text}, which the dataset lacks; use its "
                    'ids, or give each entry its class name as "category"'
                )
            name = text if is_name else name_of[text]
            if name_key(name) == UNKNOWN:
                label_of[is_name, text] = classes.unknown
            elif name in unscored and name not in classes.names:
                label_of[is_name, text] = SKIPPED
                count = self._categories.count((is_name, text))
                report.add("detections of classes that are not scored, skipped", repr(name), count)
            else:
                label_of[is_name, text] = classes.label(name, self.path)
        labels = np.array([label_of[category] for category in self._categories], np.int64)

        rows_by_id: dict[str | None, list[int]] = {}
        for reference, rows in self._rows_of.items():
            rows_by_id.setdefault(images[reference], []).extend(rows)
        everything, found = Detections(self._boxes, self._scores, labels, classes), []
        for sample in samples:
            chosen = np.array(rows_by_id.get(sample.id, []), np.int64)
            found.append(everything.select(chosen[labels[chosen] != SKIPPED]))
        return found


def _category(record: dict[str, object]) -> tuple[bool, str]:
    """Returns whether an entry gives its class by name, and that name or else its category_id."""
    name = record.get("category")
    return (True, name) if isinstance(name, str) else (False, id_text(record["category_id"]))


def read_detections(
    path: Path, samples: Sequence[Sample], classes: ClassSplit
) -> tuple[list[Detections], list[object]]:
    """Returns each sample's detections in a file of ours, and its image ids that name no sample."""
    file = ResultsFile(path)
    images = file.find_images([sample.id for sample in samples], {})
    found = file.detections(samples, images, classes, {}, (), InputReport())
    return found, [reference for reference, image_id in images.items() if image_id is None]


def recorded_classes(path: Path, task: int) -> list[str] | None:
    """Returns the classes known at a task to the run that wrote the results file `path`.

    That task's metrics.json must lie beside the file or in the run's folder.
    """
    runs = [
        folder.parent for folder in path.resolve().parents[:2] if folder.name.startswith("task")
    ]
    for folder in (path.parent, *(run / f"task{task}" for run in runs)):
        if (folder / "metrics.json").is_file():
            record = read_json(folder / "metrics.json")
            if isinstance(record, dict) and record.get("task") == task and "ap_per_class" in record:
                return list(record["ap_per_class"])
    return None
