"""The open-world benchmarks: M-OWOD and S-OWOD, read in place from VOC and COCO, and `scenes`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from datasets.benchmark import (
    DataFolder,
    FolderConfig,
    benchmark_name,
    is_custom,
    list_digest,
    listing,
)
from datasets.coco_classes import coco_classes
from datasets.custom.dataset import CustomDataset
from datasets.download import official_list
from datasets.formats.coco import read_coco
from datasets.scenes.cache import CLASSES, read_scenes
from util.errors import UserError
from util.process import log
from util.structures import ClassSplit, Sample

BUILT_IN = ("mowod", "sowod", "scenes")


@dataclass(frozen=True)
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


def classes_of(config: DataConfig) -> ClassSplit:
    if config.benchmark in TRAIN_LISTS:
        return coco_classes(config.benchmark, config.grouping)
    if config.grouping != "D":
        raise UserError("scenes has one grouping; drop --grouping, or choose mowod or sowod")
    return CLASSES


class Benchmark(DataFolder):
    """Its lists hold every object of every task; `Sample.only` drops what a stage may not see."""

    tasks = 4

    def __init__(self, config: DataConfig, downloading: bool = False) -> None:
        super().__init__(config, str(config.benchmark), classes_of(config), downloading)
        self.config = config

    def train(self, task: int) -> list[Sample]:
        """In order of id: the order of COCO's file depends on later tasks' annotations."""
        if self.name == "scenes":
            samples = self._showing(read_scenes("train", self._scene_count), task)
        else:
            if self.name == "mowod" and task == 1:
                pool = samples = self._voc(2007, "trainval") + self._voc(2012, "trainval")
            else:
                pool = self._coco("train2017")
                samples = self._showing(pool, task)
            samples = self._checked(samples, pool, TRAIN_LISTS[self.name][task - 1])
        return self._capped(
            sorted(samples, key=lambda sample: sample.id), f"task {task}'s training"
        )

    def test(self, split: str = "test", repeats: bool = False) -> list[Sample]:
        """`repeats` gives M-OWOD's older list, which has an image once for each of its tasks."""
        if repeats and self.name != "mowod":
            raise UserError("only mowod has a test list with repeats; drop --test-list")
        if self.name == "scenes":
            return self._capped(read_scenes(split, self.config.max_images), split)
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
        """How a result names the images that it was measured on."""
        if self.name in TRAIN_LISTS and split == "test" and not is_custom(self.config.benchmark):
            split = Path(TEST_LISTS[self.name, repeats].name).stem
        return {"benchmark": self.name, "subset": self.is_partial} | listing(split, samples)

    def earlier_images(self, ids: list[str], task: int, whole: bool = True) -> list[Sample]:
        """Find replay images among the training images of tasks 1 to `task`."""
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
        if self.name not in REPLAY_LISTS:
            raise UserError(
                f"the authors have no replay lists for {self.name}; drop --replay-lists"
            )
        name, digests = REPLAY_LISTS[self.name]
        return official_list(name.format(task), digests[task - 1])

    @property
    def _scene_count(self) -> int | None:
        return self.config.max_images and 4 * self.config.max_images  # enough for every task

    def _showing(self, samples: list[Sample], task: int) -> list[Sample]:
        introduced = set(self.classes.introduced(task))
        return [sample for sample in samples if not introduced.isdisjoint(sample.labels.tolist())]

    def _coco(self, split: str) -> list[Sample]:
        if split not in self._parts:
            annotations, folder = f"coco/annotations/instances_{split}.json", f"coco/{split}"
            samples = []
            if self._has(annotations, folder):
                label = partial(self.classes.label, source=self.root / annotations)
                samples = read_coco(self.root / annotations, self.root / folder, label, whole=False)
            self._parts[split] = self._present(samples)
        return self._parts[split]

    def _checked(
        self, samples: list[Sample], pool: list[Sample], published: Published
    ) -> list[Sample]:
        """The derived list if it is the published one, else the published one."""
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


class CustomBenchmark(Benchmark):
    """A user's dataset. Task 1 trains on every image, so that empty ones teach the background."""

    def __init__(self, config: DataConfig) -> None:
        if config.grouping != "D":
            raise UserError("--grouping is for mowod and sowod; list superclasses in a YAML file")
        self.config, self.dataset = (
            config,
            CustomDataset(Path(str(config.benchmark)), config.subset),
        )
        name = benchmark_name(config.benchmark)
        DataFolder.__init__(self, config, name, self.dataset.classes, False)
        self.tasks = self.dataset.tasks

    def train(self, task: int) -> list[Sample]:
        samples = self.dataset.splits["train"]
        return self._capped(samples if task == 1 else self._showing(samples, task), "training")

    def test(self, split: str = "test", repeats: bool = False) -> list[Sample]:
        if repeats or split not in self.dataset.splits:
            raise UserError(f"{self.dataset.path} has no such list; drop --eval-on and --test-list")
        return self._capped(self.dataset.splits[split], split)


def open_benchmark(config: DataConfig, downloading: bool = False) -> Benchmark:
    return (
        CustomBenchmark(config) if is_custom(config.benchmark) else Benchmark(config, downloading)
    )
