"""Writing detections and their images as a YOLO or a COCO dataset that trains another model."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml
from PIL import Image

from datasets.custom.splits import split_off_test
from engine.deploy.output_folder import OutputFolder
from util.boxes import xyxy_to_xywh
from util.files import atomic_write, digest, write_json, write_text
from util.images import is_plain
from util.report import InputReport
from util.structures import ClassSplit, Detections, Sample

JPEG_QUALITY = 95  # of frames, and of images that other programs would read differently


class DatasetExport:
    """Collects images with their detections. A subclass writes the annotations of one format."""

    folder: ClassVar[str]  # in the output folder
    train_images: ClassVar[str]  # in `folder`
    val_images: ClassVar[str]

    def __init__(self, output: OutputFolder, classes: ClassSplit, known: int) -> None:
        self.output, self.classes = output, classes
        self.labels = sorted([*range(known), classes.unknown], key=classes.category_ids.__getitem__)
        self.samples: list[Sample] = []
        self.stems: set[str] = set()
        self.report = InputReport()  # of the split

    def add(self, image_id: str, image: Image.Image, path: Path | None, found: Detections) -> None:
        """Stores an upright image and its detections. `path` is None for a frame or a page."""
        stem = re.sub(r"[^\w-]+", "_", image_id).encode()[:200].decode(errors="ignore")
        if stem.casefold() in self.stems:
            stem = f"{stem}-{digest([image_id])}"
        self.stems.add(stem.casefold())
        is_copied = path and path.suffix.lower() in (".jpg", ".jpeg", ".png") and is_plain(path)
        suffix = path.suffix.lower() if path and is_copied else ".jpg"
        name = f"{self.folder}/{self.train_images}/{stem}{suffix}"
        with self.output.writing(name) as copy, atomic_write(copy, durable=False) as file:
            if path and is_copied:
                with path.open("rb") as original:
                    shutil.copyfileobj(original, file)
            else:
                image.save(file, "JPEG", quality=JPEG_QUALITY)
        boxes = found.boxes.astype(float).clip(0, image.size * 2)
        has_area = (boxes[:, 2:] - boxes[:, :2]).min(1) > 0
        sample = Sample(stem, copy, image.size).with_objects(boxes, found.labels)
        self.samples.append(sample.select(has_area))

    def write(self) -> None:
        """Moves the validation images apart, and writes the annotations of both splits."""
        train, val = self.samples, list[Sample]()
        if len(self.samples) > 1:
            train, val = split_off_test(self.samples, self.report)
        self._write_annotations(train, [self._moved(sample) for sample in val])

    def _moved(self, sample: Sample) -> Sample:
        name = f"{self.folder}/{self.val_images}/{sample.path.name}"
        self.output.move(f"{self.folder}/{self.train_images}/{sample.path.name}", name)
        return replace(sample, path=self.output.path / name)

    def _write_annotations(self, train: list[Sample], val: list[Sample]) -> None:
        raise NotImplementedError


class YoloExport(DatasetExport):
    """Writes Ultralytics' layout: `data.yaml`, `images/` and a text file each under `labels/`."""

    folder, train_images, val_images = "yolo", "images/train", "images/val"

    def _write_annotations(self, train: list[Sample], val: list[Sample]) -> None:
        numbers = {label: number for number, label in enumerate(self.labels)}
        for split, samples in (("train", train), ("val", val)):
            for sample in samples:
                corners = sample.boxes / (sample.size * 2)
                centres = (corners[:, :2] + corners[:, 2:]) / 2
                boxes = np.hstack([centres, corners[:, 2:] - corners[:, :2]])
                lines = [
                    f"{numbers[label]} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
                    for label, (x, y, width, height) in zip(sample.labels, boxes, strict=True)
                ]
                with self.output.writing(f"{self.folder}/labels/{split}/{sample.id}.txt") as path:
                    write_text(path, "".join(lines), durable=False)
        # Without a `path`, the splits are relative to this file. Ultralytics requires a `val`.
        content = {
            "train": self.train_images,
            "val": self.val_images if val else self.train_images,
            "names": {number: self.classes.name(label) for label, number in numbers.items()},
        }
        text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
        with self.output.writing(f"{self.folder}/data.yaml") as path:
            write_text(path, f"# Model-labelled by oddspot\n{text}")


class CocoExport(DatasetExport):
    """Writes a folder for each split, which holds its images and its annotation file."""

    folder, train_images, val_images = "coco", "train", "valid"

    def _write_annotations(self, train: list[Sample], val: list[Sample]) -> None:
        for split, samples in ((self.train_images, train), (self.val_images, val)):
            if samples:
                with self.output.writing(f"{self.folder}/{split}/_annotations.coco.json") as path:
                    write_json(path, self._content(samples))

    def _content(self, samples: list[Sample]) -> dict[str, Any]:
        category_ids = self.classes.category_ids
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id, sample in enumerate(samples, 1):
            width, height = sample.size
            images.append(
                {"id": image_id, "file_name": sample.path.name, "width": width, "height": height}
            )
            boxes = xyxy_to_xywh(sample.boxes.round(2)).round(2).tolist()
            for label, box in zip(sample.labels, boxes, strict=True):
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": category_ids[label],
                        "bbox": box,
                        "area": round(box[2] * box[3], 2),
                        "iscrowd": 0,
                    }
                )
        return {
            "info": {"description": "Model-labelled by oddspot"},
            "images": images,
            "annotations": annotations,
            "categories": [
                {"id": category_ids[label], "name": self.classes.name(label)}
                for label in self.labels
            ],
        }


EXPORTS = {export.folder: export for export in (YoloExport, CocoExport)}
