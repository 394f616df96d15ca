"""The open-world benchmarks: M-OWOD and S-OWOD, `scenes`, and a user's dataset."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from datasets.benchmark import (
    BaseBenchmark,
    FolderConfig,
    is_synthetic,
    list_digest,
    listing,
)
from datasets.coco_classes import COCO_IDS, COCO_NAMES, coco_classes
from datasets.custom.dataset import CUSTOM_IDENTITY, CustomDataset
from datasets.data_folder import DataFolder
from datasets.download import official_list
from datasets.scenes.cache import CLASSES, read_scenes
from util.errors import UserError
from util.process import log
from util.structures import UNKNOWN, ClassSplit, FileIds, Sample

BUILT_IN = ("mowod", "sowod", "scenes")
MAX_QUERIES = 900
NO_REPEATS = "only mowod has a test list with repeats; drop --test-list"


@dataclass(frozen=True, kw_only=True)
class DataConfig(FolderConfig):
    benchmark: Annotated[
        str | None,
        "mowod, sowod, scenes, or the path of your own dataset: a YAML file, a COCO file, or a VOC "
        "or YOLO folder. Default: mowod if there is data or --download is given, else scenes",
        "NAME|PATH",
    ] = None
    grouping: Annotated[
        Literal["A", "B", "C", "D"], "of classes into superclasses; A to C are for task 1 alone"
    ] = "D"


class Published(NamedTuple):
    """Describes an official image list: its file, its length, and the digest of its ids."""

    name: str
    lines: int
    digest: str


TRAIN_LISTS = {
    "mowod": (
        Published("TOWOD/owod_t1_train.txt", 16551, "2e0f30546c8848b7"),
        Published("TOWOD/owod_t2_train.txt", 45520, "c119e5c882099de0"),
        Published("TOWOD/owod_t3_train.txt", 39402, "293cc41d5e3460ac"),
        Published("TOWOD/owod_t4_train.txt", 40260, "f6f876bcd527b7f6"),
    ),
    "sowod": (
        Published("OWDETR/owdetr_t1_train.txt", 89490, "6273a555668895fb"),
        Published("OWDETR/owdetr_t2_train.txt", 55870, "d765885c416a4691"),
        Published("OWDETR/owdetr_t3_train.txt", 39402, "293cc41d5e3460ac"),
        Published("OWDETR/owdetr_t4_train.txt", 38903, "01bca7d62b0b7d88"),
    ),
}
TEST_LISTS = {
    ("mowod", False): Published("TOWOD/owod_all_task_test_nodup.txt", 9119, "3ad48d8be0ad4fa7"),
    ("mowod", True): Published("TOWOD/owod_all_task_test.txt", 10246, "3ad48d8be0ad4fa7"),
    ("sowod", False): Published("OWDETR/owdetr_test.txt", 4952, "2c1b0b95805fe965"),
}
REPLAY_LISTS = {  # each task's file, and their digests
    "mowod": (
        "TOWOD/o1o_exemplars/learned_owod_t{}_ft.txt",
        ("52b87ff2c9c54e4b", "3a893c0768619331", "e20e87b8e2bf61c6", "1f5b65682c46e969"),
    ),
    "sowod": (
        "OWDETR/o1o_exemplars/learned_owdetr_t{}_ft.txt",
        ("f3c652f0b190b426", "7f81a3fb6c066d17", "a46d031154dc20c3", "f355b12d3d153de8"),
    ),
}


class Benchmark(BaseBenchmark, ABC):
    """Gives the training and test images of each open-world task.

    Its lists hold every object of every task; `Sample.only` drops what a stage may not see.
    """

    tasks = 4
    counts_absent_classes = True  # whether a class without test objects enters mAP, as 0

    def __init__(self, config: DataConfig, classes: ClassSplit) -> None:
        super().__init__(config, classes)
        self.config = config

    @abstractmethod
    def train(self, task: int) -> list[Sample]:
        """Returns a task's training images, in order of id."""

    @abstractmethod
    def test(self, split: str = "test", repeats: bool = False) -> list[Sample]:
        """Returns the images to score. `repeats` asks for M-OWOD's older list."""

    def classes_for(self, task: int, learned: ClassSplit | None) -> ClassSplit:
        """Returns the classes of a task's model. `learned` are those of the one it starts from."""
        return self.classes

    def min_queries(self, task: int) -> int:
        """Returns how many queries a task's images call for, or 0 to keep the preset's."""
        return 0

    def file_ids(self, category_ids: Collection[str], source: Path) -> FileIds:
        """Returns what the ids of a standard results file stand for, given those that it uses."""
        names = (*self.classes.names, UNKNOWN)
        return FileIds({}, dict(zip(map(str, self.classes.category_ids), names, strict=True)))

    def describe(self, samples: list[Sample], split: str, repeats: bool) -> dict[str, Any]:
        """Returns the fields by which a result names the images that it was measured on."""
        return {"benchmark": self.name, "subset": self.is_partial} | listing(split, samples)

    def earlier_images(self, ids: list[str], task: int, whole: bool = True) -> list[Sample]:
        """Finds replay images among the training images of tasks 1 to `task`."""
        if not ids:
            return []
        pool = {sample.id: sample for t in range(1, task + 1) for sample in self.train(t)}
        missing = [image_id for image_id in ids if image_id not in pool]
        if missing and whole and not self.is_partial:
            raise UserError(
                f"the replay image {missing[0]} is not among {self.name}'s training images; use "
                "the data of the earlier tasks, or pass --subset"
            )
        return [pool[image_id] for image_id in ids if image_id in pool]

    def authors_exemplars(self, task: int) -> list[str]:
        """Returns the ids of the replay images that O1O's authors published for a task."""
        raise UserError(f"the authors have no replay lists for {self.name}; drop --replay-lists")

    def _showing(self, samples: list[Sample], task: int) -> list[Sample]:
        """Returns the samples that show a class which the task introduces."""
        introduced = set(self.classes.introduced(task))
        return [sample for sample in samples if not introduced.isdisjoint(sample.labels.tolist())]


class PublishedBenchmark(Benchmark):
    """Reads M-OWOD or S-OWOD in place, from VOC and COCO."""

    def __init__(self, config: DataConfig, downloading: bool = False) -> None:
        super().__init__(config, classes_of(config))
        self.data = DataFolder(config, downloading, self.report)
        self.data.require()

    def train(self, task: int) -> list[Sample]:
        if self.name == "mowod" and task == 1:
            pool = samples = self._voc(2007, "trainval") + self._voc(2012, "trainval")
        else:
            pool = self._coco("train2017")
            samples = self._showing(pool, task)
        samples = self._checked(samples, pool, TRAIN_LISTS[self.name][task - 1])
        # The order of COCO's file depends on later tasks' annotations.
        samples = sorted(samples, key=lambda sample: sample.id)
        return self._capped(samples, f"task {task}'s training")

    def test(self, split: str = "test", repeats: bool = False) -> list[Sample]:
        if (self.name, repeats) not in TEST_LISTS:
            raise UserError(NO_REPEATS)
        if split != "test":
            raise UserError(f"{self.name} has no {split} split; drop --eval-on")
        pool = samples = self._coco("val2017")
        if self.name == "mowod":
            voc = self._voc(2007, "test")
            samples = voc + [sample for task in (2, 3, 4) for sample in self._showing(pool, task)]
            pool = voc + pool
        if not repeats:
            samples = list({sample.id: sample for sample in samples}.values())
        return self._capped(self._checked(samples, pool, TEST_LISTS[self.name, repeats]), "test")

    def describe(self, samples: list[Sample], split: str, repeats: bool) -> dict[str, Any]:
        if split == "test":
            split = Path(TEST_LISTS[self.name, repeats].name).stem
        return super().describe(samples, split, repeats)

    def file_ids(self, category_ids: Collection[str], source: Path) -> FileIds:
        """Takes the ids for COCO's or for class indices, if they can be only one of the two."""
        indices = super().file_ids(category_ids, source)
        coco = FileIds({}, dict(zip(map(str, COCO_IDS), COCO_NAMES, strict=True)))
        fitting = [ids for ids in (indices, coco) if set(category_ids) <= ids.categories.keys()]
        if category_ids and len(fitting) != 1:
            raise UserError(
                f"{source}: its category_id values do not show whether they are COCO's ids or "
                f'{self.name}\'s class indices; give each entry its class name as "category"'
            )
        return fitting[0]

    def authors_exemplars(self, task: int) -> list[str]:
        name, digests = REPLAY_LISTS[self.name]
        return official_list(name.format(task), digests[task - 1])

    def _voc(self, year: int, split: str) -> list[Sample]:
        return self.data.voc(year, split, self.classes)

    def _coco(self, split: str) -> list[Sample]:
        return self.data.coco(split, self.classes.label, open_world=True)

    def _checked(
        self, samples: list[Sample], pool: list[Sample], published: Published
    ) -> list[Sample]:
        """Returns the derived list if it is the published one, and otherwise fetches that."""
        found = len(samples), list_digest(samples)
        if self.config.subset or found == (published.lines, published.digest):
            return samples
        ids = []
        if len(samples) > published.lines // 2:
            log(f"the derived list differs from {published.name}; using the official one")
            ids = official_list(published.name, published.digest)
        by_id = {sample.id: sample for sample in pool}
        if not ids or set(ids) - by_id.keys():
            raise UserError(
                f"{self.root} gives {len(samples):,} images for {Path(published.name).stem}, not "
                f"the {published.lines:,} published ones; complete the download, or pass --subset"
            )
        return [by_id[image_id] for image_id in ids]


class ScenesBenchmark(Benchmark):
    """Gives the rendered scenes, which come with true depth and normals."""

    is_synthetic = True

    def __init__(self, config: DataConfig) -> None:
        super().__init__(config, classes_of(config))

    def train(self, task: int) -> list[Sample]:
        count = self.max_images and self.tasks * self.max_images  # enough for every task
        samples = self._showing(read_scenes("train", count), task)
        return self._capped(samples, f"task {task}'s training")

    def test(self, split: str = "test", repeats: bool = False) -> list[Sample]:
        if repeats:
            raise UserError(NO_REPEATS)
        return self._capped(read_scenes(split, self.max_images), split)


class CustomBenchmark(Benchmark):
    """Reads a user's dataset. Task 1 trains on every image, so empty ones teach the background."""

    counts_absent_classes = False

    def __init__(self, config: DataConfig, test_only: bool = False) -> None:
        if config.grouping != "D":
            raise UserError("--grouping is for mowod and sowod; list superclasses in a YAML file")
        path = Path(str(config.benchmark))
        self.dataset = CustomDataset(
            path, config.subset, test_only=test_only, split_by_id=config.split_by_id
        )
        super().__init__(config, self.dataset.classes)
        self.tasks = self.dataset.tasks
        self.report = self.dataset.report

    def train(self, task: int) -> list[Sample]:
        samples = self.dataset.split("train")
        return self._capped(samples if task == 1 else self._showing(samples, task), "training")

    def test(self, split: str = "test", repeats: bool = False) -> list[Sample]:
        if repeats:
            raise UserError(NO_REPEATS)
        return self._capped(self.dataset.split(split), split)

    def identity(self) -> dict[str, Any]:
        return dict(CUSTOM_IDENTITY)

    def summary(self) -> str:
        return self.dataset.summary()

    def file_ids(self, category_ids: Collection[str], source: Path) -> FileIds:
        """Prefers the ids of the test split's COCO file to those of the dataset's classes."""
        given = self.dataset.test_file_ids()
        names = super().file_ids(category_ids, source).categories
        names |= given.categories
        skips_first = names.get("0") in self.classes.names and "0" not in category_ids
        if skips_first and UNKNOWN in map(names.get, category_ids):
            raise UserError(
                f"{source} seems to count the classes from 1, and {self.name} counts them from "
                '0; give each entry its class name as "category"'
            )
        return given._replace(categories=names)

    def classes_for(self, task: int, learned: ClassSplit | None) -> ClassSplit:
        """Returns the classes up to `task`: the model has no outputs for later ones."""
        earlier = learned or self.classes
        return earlier.extended(task - 1, self.classes, self.classes.introduced(task))

    def min_queries(self, task: int) -> int:
        known = range(self.classes.known(task))
        return queries_for([sample.only(known) for sample in self.train(task)])


def queries_for(samples: list[Sample]) -> int:
    """Returns 1.5 times the object count that nine in ten images stay within."""
    counts = [len(sample.labels) for sample in samples]
    return min(MAX_QUERIES, math.ceil(1.5 * np.quantile(counts, 0.9)))


def classes_of(config: DataConfig) -> ClassSplit:
    """Returns a built-in benchmark's classes, without reading its data."""
    if config.benchmark in TRAIN_LISTS:
        return coco_classes(config.benchmark, config.grouping)
    if config.grouping != "D":
        raise UserError("scenes has one grouping; drop --grouping, or choose mowod or sowod")
    return CLASSES


def open_benchmark(
    config: DataConfig, downloading: bool = False, test_only: bool = False
) -> Benchmark:
    """Opens `config.benchmark` under the open-world protocol.

    With `test_only`, a user's dataset needs no training split, and one that has no splits is all
    test images.
    """
    if config.is_custom:
        return CustomBenchmark(config, test_only)
    if is_synthetic(config.benchmark):
        return ScenesBenchmark(config)
    return PublishedBenchmark(config, downloading)
