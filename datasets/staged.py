"""The benchmarks of SR-VAE's two hosts: class-incremental, and open-vocabulary detection."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Literal

from datasets.benchmark import BaseBenchmark, FolderConfig, deterministic_subset, is_synthetic
from datasets.coco_classes import ALIASES, COCO_IDS, COCO_NAMES, coco_classes, split_names
from datasets.data_folder import DataFolder
from datasets.scenes.cache import CLASSES, read_scenes
from util.structures import ClassSplit, Sample

Host = Literal["ood", "iod", "oca"]

INCREMENTAL = {"voc-10+10": 10, "voc-15+5": 15, "voc-19+1": 19, "scenes-6+4": 6}  # old classes
OPEN_VOCABULARY = ("coco-open-vocabulary", "scenes-open-vocabulary")

_SPELLINGS = [pair for alias in ALIASES for pair in (alias, alias[::-1])]
_NOVEL = split_names(
    "airplane, bus, cat, dog, cow, elephant, umbrella, tie, snowboard, skateboard, cup, knife, "
    "cake, couch, keyboard, sink, scissors"
)
_UNSCORED = split_names(
    "traffic light, fire hydrant, stop sign, parking meter, sports ball, baseball bat, "
    "baseball glove, tennis racket, wine glass, hot dog, potted plant, dining table, cell phone, "
    "teddy bear, hair drier"
)
# Two families that share no word. If the base classes linked every colour to every shape, their
# vectors would span the novel ones, and stage 1 would know those already.
_SCENES_BASE = split_names(
    "red sphere, red cube, green sphere, green cube, blue cone, blue arch, yellow cone, yellow arch"
)
_SCENES_NOVEL = split_names("red cone, green arch, blue sphere, yellow cube")


def host_of(benchmark: str | None) -> Host:
    """Returns the protocol of a `--benchmark` value. An open benchmark has it as `host`."""
    if benchmark in INCREMENTAL:
        return "iod"
    return "oca" if benchmark in OPEN_VOCABULARY else "ood"


def staged_classes(benchmark: str) -> ClassSplit:
    """Returns the old and new classes, or the base, the novel and those that only tags name."""
    if benchmark in INCREMENTAL:
        names = CLASSES.names[:10] if is_synthetic(benchmark) else coco_classes("mowod").names[:20]
        old = INCREMENTAL[benchmark]
        return ClassSplit.flat(names[:old], names[old:], aliases=_SPELLINGS)
    if is_synthetic(benchmark):
        return ClassSplit.flat(_SCENES_BASE, _SCENES_NOVEL, [])
    base = [name for name in COCO_NAMES if name not in _NOVEL + _UNSCORED]
    classes = ClassSplit.flat(base, _NOVEL, _UNSCORED, aliases=_SPELLINGS)
    return replace(classes, ids=tuple(COCO_IDS[COCO_NAMES.index(name)] for name in classes.names))


class StagedBenchmark(BaseBenchmark, ABC):
    """Gives the images of iOD's or OCA's stages.

    Its first task holds the old or base classes, and its second the new or novel ones.
    """

    def __init__(self, config: FolderConfig) -> None:
        super().__init__(config, staged_classes(str(config.benchmark)))
        self.host = host_of(config.benchmark)

    @abstractmethod
    def _images(self, split: Literal["train", "test"]) -> list[Sample]:
        """Returns every image of a split, with every object."""

    @cached_property
    def pool(self) -> list[Sample]:
        """Returns every training image, with every object but COCO's crowds."""
        samples = sorted(self._images("train"), key=lambda sample: sample.id)
        samples = self._capped(samples, "training")
        if self.host == "oca":
            return [sample.select(~sample.difficult) for sample in samples]
        return samples

    def train(self, task: int) -> list[Sample]:
        """Returns the images that show the task's classes, with those classes' boxes alone."""
        samples = [sample.only(self.classes.introduced(task)) for sample in self.pool]
        return self._capped([sample for sample in samples if len(sample.labels)], f"stage {task}")

    def rehearsal(self, count: int) -> list[Sample]:
        """Returns `count` images for each class, with all their boxes."""
        chosen: dict[str, Sample] = {}
        for label in range(self.classes.unknown):
            showing = [s for s in self.pool if label in s.labels and s.id not in chosen]
            chosen |= {s.id: s for s in deterministic_subset(showing, count, "rehearsal")}
        return list(chosen.values())

    def test(self) -> list[Sample]:
        """Returns the test images that show a scored class, with those classes' boxes alone."""
        scored = range(self.classes.known(2))
        samples = [sample.only(scored) for sample in self._images("test")]
        return self._capped([sample for sample in samples if len(sample.labels)], "test")


class PublishedStagedBenchmark(StagedBenchmark):
    """Reads VOC 2007 for incremental detection, or COCO for open-vocabulary detection."""

    def __init__(self, config: FolderConfig, downloading: bool = False) -> None:
        super().__init__(config)
        self.data = DataFolder(config, downloading, self.report)
        self.data.require()

    def _images(self, split: Literal["train", "test"]) -> list[Sample]:
        if self.host == "iod":
            return self.data.voc(2007, "trainval" if split == "train" else "test", self.classes)
        return self.data.coco("train2017" if split == "train" else "val2017", self.classes.label)


class ScenesStagedBenchmark(StagedBenchmark):
    """Gives rendered scenes that show the benchmark's classes alone."""

    is_synthetic = True

    def _images(self, split: Literal["train", "test"]) -> list[Sample]:
        return read_scenes(split, self.max_images, self.classes.names, self.classes)


def open_staged_benchmark(config: FolderConfig, downloading: bool = False) -> StagedBenchmark:
    """Opens `config.benchmark`, which is an incremental or an open-vocabulary one."""
    if is_synthetic(config.benchmark):
        return ScenesStagedBenchmark(config)
    return PublishedStagedBenchmark(config, downloading)
