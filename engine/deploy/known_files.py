"""Reading the results of another detector for `predict.py --known`. Needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datasets.formats.yolo import read_class_names
from engine.deploy.inputs import Input
from engine.deploy.known import known_label
from evaluation.results import ResultsFile
from util.errors import UserError
from util.files import read_lines
from util.report import InputReport
from util.structures import ClassSplit, Detections, Sample

CLASS_LIST = "classes.txt"


class KnownResults:
    """Holds a COCO results file, or a folder of YOLO text files, by the inputs' image ids.

    All of it is read and checked at once, so that a fault in it costs no earlier result.
    """

    def __init__(
        self, path: Path, inputs: Sequence[Input], classes: ClassSplit, known: int
    ) -> None:
        self.path, self.inputs, self.classes, self.known = path, inputs, classes, known
        self.report, self.is_yolo = InputReport(), path.is_dir()
        self.by_id = self._read_yolo() if self.is_yolo else self._read_coco()

    def of(self, image_id: str, size: tuple[int, int]) -> Detections:
        """Returns an image's detections in its pixels. One without results has none."""
        found = self.by_id.get(image_id)
        if found is None:
            return Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64), self.classes)
        return replace(found, boxes=found.boxes * (size * 2)) if self.is_yolo else found

    def _read_coco(self) -> dict[str, Detections]:
        file, classes = ResultsFile(self.path), self.classes
        name_of = {str(number): classes.name(n) for n, number in enumerate(classes.category_ids)}
        for name in (*file.names, *(name_of[n] for n in file.category_ids if n in name_of)):
            known_label(name, classes, self.known, self.path)
        ids = {source.id for source in self.inputs}
        images = file.find_images(ids, {})
        for reference, image_id in images.items():
            if not image_id and str(reference).rpartition("#")[0] in ids:  # a frame or a page
                images[reference] = str(reference)
        self._require_some(images, "write each image_id as the file's stem")
        samples = [Sample(image_id, Path(), (0, 0)) for image_id in images.values() if image_id]
        found = file.detections(samples, images, classes, name_of, (), self.report)
        return {sample.id: image for sample, image in zip(samples, found, strict=True)}

    def _read_yolo(self) -> dict[str, Detections]:
        folder = self.path / "labels" if (self.path / "labels").is_dir() else self.path
        files = [file for file in sorted(folder.glob("[!.]*.txt")) if file.name != CLASS_LIST]
        if not files:
            raise UserError(f"{folder} holds no .txt file; pass the folder of YOLO's label files")
        id_of = self._ids_by_stem()
        images = {file: id_of(file.stem) for file in files}
        self._require_some(images, "name each file after its image")
        names = self._yolo_names(folder)
        return {
            images[file] or "": self._read_labels(file, names) for file in files if images[file]
        }

    def _ids_by_stem(self) -> Callable[[str], str | None]:
        """Returns a function from a label file's stem to its image's id, or to None."""
        sources: dict[str, list[Input]] = {}
        for source in self.inputs:
            sources.setdefault(source.path.stem, []).append(source)

        def id_of(stem: str) -> str | None:
            video, _, frame = stem.rpartition("_")  # Ultralytics counts frames from 1
            is_frame = stem not in sources and frame.isdecimal()
            matches = [
                s for s in sources.get(video if is_frame else stem, []) if s.is_video == is_frame
            ]
            if len(matches) > 1:
                raise UserError(
                    f"{stem}.txt in {self.path} could be of {matches[0].path} or of "
                    f"{matches[1].path}; pass one of them at a time"
                )
            if not matches:
                return None
            return f"{matches[0].id}#{int(frame) - 1}" if is_frame else matches[0].id

        return id_of

    def _yolo_names(self, folder: Path) -> dict[int, str]:
        """Returns the names in classes.txt, or else the dataset's in the order of their ids."""
        for file in (folder / CLASS_LIST, self.path / CLASS_LIST):
            if file.is_file():
                return read_class_names(file, self.report)
        by_id = dict(sorted(zip(self.classes.category_ids, self.classes.names, strict=False)))
        return by_id if 0 in by_id else dict(enumerate(by_id.values()))

    def _read_labels(self, file: Path, names: dict[int, str]) -> Detections:
        rows, labels = [], []
        for line in read_lines(file):
            try:
                number, x, y, width, height, score, *track = map(float, line.split())
                if len(track) > 1 or not all(
                    -0.5 <= n <= 1.5 for n in (x, y, width, height, score)
                ):
                    raise ValueError
            except ValueError:
                raise UserError(
                    f"{file} has the line {line[:60]!r}; each must be a class number, then x, y, "
                    "width and height as fractions, and a score, as Ultralytics' save_conf writes"
                ) from None
            if number not in names:
                raise UserError(
                    f"{file} has the class number {number:g}, which has no name; list the names "
                    f"in {file.with_name(CLASS_LIST)}"
                )
            rows.append([x - width / 2, y - height / 2, x + width / 2, y + height / 2, score])
            labels.append(known_label(names[int(number)], self.classes, self.known, file))
        table = np.reshape(rows, (-1, 5))
        return Detections(table[:, :4], table[:, 4], np.array(labels, np.int64), self.classes)

    def _require_some(self, images: Mapping[Any, str | None], fix: str) -> None:
        """Raises if no result is of an input, and otherwise counts those of other images."""
        strays = [reference for reference, image_id in images.items() if not image_id]
        if strays and len(strays) == len(images):
            raise UserError(
                f"{self.path} holds results for other images, such as {strays[0]}, and none for "
                f"{self.inputs[0].id}; pass those images, or {fix}"
            )
        if strays:
            self.report.add("known results for other images, ignored", strays[0], len(strays))
