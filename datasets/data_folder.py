"""The `--data` folder, which holds the published datasets as their downloads unpack."""

import os
from collections.abc import Callable
from pathlib import Path

from datasets.benchmark import FolderConfig, require_data_folder
from datasets.download import download
from datasets.formats.coco import read_coco
from datasets.formats.voc import read_ids, read_voc
from util.errors import UserError
from util.report import InputReport
from util.structures import ClassSplit, Sample

MISSING = "images left out under --subset, since their files are missing"


class DataFolder:
    """Reads each part of VOC and COCO once, after downloading it if that is allowed."""

    def __init__(self, config: FolderConfig, downloading: bool, report: InputReport) -> None:
        self.root = Path(config.data)
        self.subset = config.subset
        self.downloading = downloading
        self.report = report
        self._parts: dict[str, list[Sample]] = {}

    def require(self) -> None:
        """Raises unless the folder exists or will be made by a download."""
        if not self.downloading:
            require_data_folder(self.root)

    def find(self, *patterns: str) -> Path | None:
        """Returns the first path that matches one of the glob patterns."""
        matches = (path for pattern in patterns for path in sorted(self.root.glob(pattern)))
        return next(matches, None)

    def has(self, *needed: str) -> bool:
        """Returns whether all these downloadable paths exist, as they must without `--subset`."""
        for path in needed:
            if self.downloading:
                download(self.root, path)
            if not (self.root / path).exists() and not self.subset:
                raise UserError(
                    f"{self.root / path} does not exist; pass --download to fetch it, or --subset "
                    "to go on without it"
                )
        missing = [self.root / path for path in needed if not (self.root / path).exists()]
        if missing:
            self.report.add("missing sources left out under --subset", missing[0])
        return not missing

    def present(self, samples: list[Sample]) -> list[Sample]:
        """Returns the samples, without those whose image is missing if `--subset` is given."""
        return [sample for sample in samples if self.keeps(sample.path)]

    def voc(self, year: int, split: str, classes: ClassSplit) -> list[Sample]:
        """Returns the images of one of VOC's lists."""
        listed = f"VOCdevkit/VOC{year}/ImageSets/Main/{split}.txt"
        if listed not in self._parts:
            folder, samples = self.root / f"VOCdevkit/VOC{year}", []
            for stem in read_ids(self.root / listed) if self.has(listed) else []:
                annotation = folder / "Annotations" / f"{stem}.xml"
                image = folder / "JPEGImages" / f"{stem}.jpg"
                if self.keeps(annotation) and self.keeps(image):
                    samples.append(read_voc(annotation, image, classes.label, "voc"))
            self._parts[listed] = samples
        return self._parts[listed]

    def coco(
        self, split: str, label: Callable[[str, Path], int], open_world: bool = False
    ) -> list[Sample]:
        """Returns the images of train2017 or val2017. See `read_coco` for the other arguments."""
        if split not in self._parts:
            annotations, images = f"coco/annotations/instances_{split}.json", f"coco/{split}"
            samples = []
            if self.has(annotations, images):
                file, folder = self.root / annotations, self.root / images
                samples = read_coco(file, folder, lambda name: label(name, file), open_world)
            self._parts[split] = self.present(samples)
        return self._parts[split]

    def keeps(self, path: Path) -> bool:
        """Tells whether to use a file, and counts it if `--subset` lets it be missing."""
        if self.subset and not os.access(path, os.F_OK):
            self.report.add(MISSING, path)
            return False
        return True
