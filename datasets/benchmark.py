"""The `--data` folder, as both families of benchmarks read it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from datasets.download import download
from datasets.formats.voc import read_ids, read_voc
from util.config import require_positive
from util.errors import UserError
from util.files import digest
from util.structures import ClassSplit, Sample


@dataclass(frozen=True)
class FolderConfig:
    benchmark: Annotated[str | None, "each program has its own"] = None
    data: Annotated[str, "holds VOCdevkit/, coco/ and the rest, as they unpack", "DIR"] = "data"
    subset: Annotated[bool, "use the images and sources that are present"] = False
    max_images: Annotated[int | None, "use a fixed sample of each list, for quick trials"] = None

    def __post_init__(self) -> None:
        require_positive(self, "max_images")


def is_custom(benchmark: str | None) -> bool:
    return Path(benchmark or "").is_absolute()


def checked_benchmark(typed: str, built_in: Sequence[str]) -> str:
    """A built-in benchmark's name, or the absolute path of a user's dataset."""
    if typed.casefold() in built_in:
        return typed.casefold()
    if not Path(typed).exists():
        raise UserError(
            f"--benchmark {typed} is neither a path that exists nor one of {', '.join(built_in)}"
        )
    return str(Path(typed).resolve())


def benchmark_name(benchmark: str | None) -> str:
    """For folders and tables. A user's dataset takes the last part of its path that says much."""
    path, generic = Path(str(benchmark)), r"_?annotations.*|data(set)?|result|train.*|instances_.*"
    parts = (path.stem, *reversed(path.parent.parts[1:]))
    name = next((part for part in parts if not re.fullmatch(generic, part, re.I)), "own")
    return name.replace(".", "-")


def default_benchmark(published: str, data: str | None, downloading: bool) -> str:
    """`data` is None unless it was typed."""
    root = Path(FolderConfig.data)
    found = (root / "VOCdevkit").is_dir() or (root / "coco").is_dir()
    return published if data is not None or downloading or found else "scenes"


def require_data_folder(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"the data folder {root} does not exist; correct --data, or add --download")


def list_digest(samples: list[Sample]) -> str:
    return digest(sorted({sample.id for sample in samples}))


def listing(name: str, samples: list[Sample]) -> dict[str, Any]:
    """How a result names the images that it was measured on."""
    return {"list": name, "images": len(samples), "list_digest": list_digest(samples)}


def deterministic_subset(samples: list[Sample], count: int, salt: str = "") -> list[Sample]:
    """As if at random, but by id alone: not by seed, order or annotations."""
    chosen = set(sorted({s.id for s in samples}, key=lambda i: digest([salt + i]))[:count])
    return [sample for sample in samples if sample.id in chosen]


class DataFolder:
    def __init__(
        self, config: FolderConfig, name: str, classes: ClassSplit, downloading: bool
    ) -> None:
        self.name, self.classes, self.downloading = name, classes, downloading
        self.root, self.subset, self.most = Path(config.data), config.subset, config.max_images
        self._parts: dict[str, list[Sample]] = {}
        self.is_synthetic = name.startswith("scenes") and not is_custom(config.benchmark)
        if not self.is_synthetic and not is_custom(config.benchmark) and not downloading:
            require_data_folder(self.root)

    @property
    def is_partial(self) -> bool:
        return self.subset or self.most is not None

    def _capped(self, samples: list[Sample], what: str) -> list[Sample]:
        if not samples:
            raise UserError(
                f"{self.root} holds none of {self.name}'s {what} images; --data must hold "
                "the datasets' folders as the downloads unpack"
            )
        return samples if self.most is None else deterministic_subset(samples, self.most)

    def _present(self, samples: list[Sample]) -> list[Sample]:
        return [s for s in samples if not self.subset or os.access(s.path, os.F_OK)]

    def _has(self, *needed: str) -> bool:
        """Of paths that `--download` provides."""
        for path in needed:
            if self.downloading:
                download(self.root, path)
            if not (self.root / path).exists() and not self.subset:
                raise UserError(
                    f"{self.root / path} does not exist; pass --download to fetch it, or --subset "
                    "to go on without it"
                )
        return all((self.root / path).exists() for path in needed)

    def _voc(self, year: int, split: str, classes: ClassSplit | None = None) -> list[Sample]:
        listed = f"VOCdevkit/VOC{year}/ImageSets/Main/{split}.txt"
        if listed not in self._parts:
            folder = self.root / f"VOCdevkit/VOC{year}"
            files = [
                (folder / "Annotations" / f"{stem}.xml", folder / "JPEGImages" / f"{stem}.jpg")
                for stem in (read_ids(self.root / listed) if self._has(listed) else [])
            ]
            self._parts[listed] = [
                read_voc(annotation, image, (classes or self.classes).label, "voc")
                for annotation, image in files
                if not self.subset or (annotation.exists() and image.exists())
            ]
        return self._parts[listed]
