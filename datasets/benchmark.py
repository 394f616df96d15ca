"""What every benchmark has, whatever its protocol and wherever its images come from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from util.config import require_positive
from util.errors import UserError
from util.files import digest
from util.report import InputReport
from util.structures import ClassSplit, Sample


@dataclass(frozen=True, kw_only=True)
class FolderConfig:
    benchmark: Annotated[str | None, "its choices differ from program to program"] = None
    data: Annotated[str, "holds VOCdevkit/, coco/ and the rest, as they unpack", "DIR"] = "data"
    subset: Annotated[bool, "use the images and sources that are present"] = False
    max_images: Annotated[int | None, "use a fixed sample of each list, for quick trials"] = None
    split_by_id: bool = False  # no flag: runs of version 0.1 keep the split that it gave a dataset

    def __post_init__(self) -> None:
        require_positive(self, "max_images")

    @property
    def is_custom(self) -> bool:
        """Tells whether the benchmark is a user's dataset."""
        return is_custom(self.benchmark)

    @property
    def is_missing(self) -> bool:
        """Tells whether the benchmark is a user's dataset that has moved or is gone."""
        return self.is_custom and not Path(str(self.benchmark)).exists()

    def require_present(self) -> None:
        """Raises if a trained run's dataset is missing."""
        if self.benchmark is None:
            raise UserError("the run was made from lessons alone; pass a test set as --benchmark")
        if self.is_missing:
            raise UserError(
                f"the run's dataset, {benchmark_name(self.benchmark)}, is not where it was; pass "
                "its path, or another set, as --benchmark"
            )


def is_custom(benchmark: str | None) -> bool:
    """Returns whether a checked `--benchmark` value is the path of a user's dataset."""
    return Path(benchmark or "").is_absolute()


def is_synthetic(benchmark: str | None) -> bool:
    """Returns whether a checked `--benchmark` value names rendered scenes, under any protocol."""
    return (benchmark or "").startswith("scenes")


def checked_benchmark(typed: str, built_in: Sequence[str]) -> str:
    """Returns a built-in benchmark's name, or the absolute path of a user's dataset."""
    if typed.casefold() in built_in:
        return typed.casefold()
    if not Path(typed).exists():
        raise UserError(
            f"--benchmark {typed} is neither a path that exists nor one of {', '.join(built_in)}"
        )
    return str(Path(typed).resolve())


def benchmark_name(benchmark: str | None) -> str:
    """Returns the name for folders and tables: for a path, its last part that is not generic."""
    path = Path(str(benchmark))
    generic = r"_?annotations.*|data(set)?|result|train.*|instances_.*"
    parts = (path.stem, *reversed(path.parent.parts[1:]))
    name = next((part for part in parts if not re.fullmatch(generic, part, re.I)), "own")
    return name.replace(".", "-")


def default_benchmark(published: str, data: str | None, downloading: bool) -> str:
    """Returns `published` if `--data` was typed or its data is at hand, and otherwise scenes."""
    root = Path(FolderConfig.data)
    found = (root / "VOCdevkit").is_dir() or (root / "coco").is_dir()
    return published if data is not None or downloading or found else "scenes"


def require_data_folder(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"the data folder {root} does not exist; correct --data, or add --download")


def list_digest(samples: list[Sample]) -> str:
    return digest(sorted({sample.id for sample in samples}))


def listing(name: str, samples: list[Sample]) -> dict[str, Any]:
    """Returns the fields by which a result names the images that it was measured on."""
    return {"list": name, "images": len(samples), "list_digest": list_digest(samples)}


def deterministic_subset(samples: list[Sample], count: int, salt: str = "") -> list[Sample]:
    """Returns `count` samples, chosen as if at random but by id alone: not by seed or order."""
    ids = {sample.id for sample in samples}
    shuffled = sorted(ids, key=lambda image_id: digest([salt + image_id]))
    chosen = set(shuffled[:count])
    return [sample for sample in samples if sample.id in chosen]


class BaseBenchmark:
    """Holds what all benchmarks share: a name, the classes, and the account of what was read.

    Each protocol has one subclass for each source: published data, scenes or a custom dataset.
    """

    is_synthetic = False

    def __init__(self, config: FolderConfig, classes: ClassSplit) -> None:
        self.name = benchmark_name(config.benchmark)
        self.classes = classes
        self.root = Path(config.data)
        self.subset = config.subset
        self.max_images = config.max_images
        self.report = InputReport()  # it fills as lists are read

    @property
    def is_partial(self) -> bool:
        """Returns whether its lists may lack some of the protocol's images."""
        return self.subset or self.max_images is not None

    def identity(self) -> dict[str, Any]:
        """Returns the entries that a run's identity takes in place of its settings'."""
        return {}

    def summary(self) -> str:
        """Returns the account of what has been read so far, which may be empty."""
        return "\n".join(self.report.lines())

    def _capped(self, samples: list[Sample], what: str) -> list[Sample]:
        """Returns at most `--max-images` of a list, which must not be empty."""
        if not samples:
            raise UserError(
                f"{self.root} holds none of {self.name}'s {what} images; --data must hold "
                "the datasets' folders as the downloads unpack"
            )
        if self.max_images is None:
            return samples
        return deterministic_subset(samples, self.max_images)
