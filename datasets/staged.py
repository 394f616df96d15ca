"""The benchmarks of SR-VAE's two hosts: class-incremental, and open-vocabulary detection."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

from datasets.benchmark import DataFolder, FolderConfig, deterministic_subset
from datasets.coco_classes import ALIASES, coco_classes, split_names
from datasets.formats.coco import read_coco
from datasets.scenes.cache import CLASSES, read_scenes
from util.structures import ClassSplit, Sample

Host = Literal["ood", "iod", "oca"]

INCREMENTAL = {"voc-10+10": 10, "voc-15+5": 15, "voc-19+1": 19, "scenes-6+4": 6}  # old classes
OPEN_VOCABULARY = ("coco-open-vocabulary", "scenes-open-vocabulary")

COCO_NAMES = split_names(  # in order of category id, which is that of OCA's class vectors
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, "
    "fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, "
    "bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, "
    "sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, "
    "bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, "
    "carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, "
    "tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, "
    "refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
)
COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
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
_DRAWN_BASE = split_names(
    "red sphere, red cube, green sphere, green cube, blue cone, blue arch, yellow cone, yellow arch"
)
_DRAWN_NOVEL = split_names("red cone, green arch, blue sphere, yellow cube")


def host_of(benchmark: str | None) -> Host:
    return "iod" if benchmark in INCREMENTAL else "oca" if benchmark in OPEN_VOCABULARY else "ood"


def staged_classes(benchmark: str) -> ClassSplit:
    """The old and the new classes; or the base, the novel, and those that only tags name."""
    if benchmark in INCREMENTAL:
        voc, old = benchmark.startswith("voc"), INCREMENTAL[benchmark]
        names = list(coco_classes("mowod").names[:20] if voc else CLASSES.names[:10])
        return ClassSplit.flat(names[:old], names[old:], aliases=_SPELLINGS)
    if benchmark.startswith("coco"):
        base = [name for name in COCO_NAMES if name not in _NOVEL + _UNSCORED]
        classes = ClassSplit.flat(base, _NOVEL, _UNSCORED, aliases=_SPELLINGS)
        return replace(classes, ids=tuple(COCO_IDS[COCO_NAMES.index(n)] for n in classes.names))
    return ClassSplit.flat(_DRAWN_BASE, _DRAWN_NOVEL, [])


class StagedBenchmark(DataFolder):
    def __init__(self, config: FolderConfig, downloading: bool = False) -> None:
        name = str(config.benchmark)
        super().__init__(config, name, staged_classes(name), downloading)

    def _images(self, split: Literal["train", "test"]) -> list[Sample]:
        if self.is_synthetic:
            return read_scenes(split, self.most, self.classes.names, self.classes)
        if self.name in INCREMENTAL:
            return self._voc(2007, "trainval" if split == "train" else "test")
        part = "train2017" if split == "train" else "val2017"
        if part not in self._parts:
            file, folder = f"coco/annotations/instances_{part}.json", f"coco/{part}"
            label = partial(self.classes.label, source=self.root / file)
            found = (
                read_coco(self.root / file, self.root / folder, label)
                if self._has(file, folder)
                else []
            )
            self._parts[part] = self._present(found)
        return self._parts[part]

    @cached_property
    def pool(self) -> list[Sample]:
        """Every training image, with every object but COCO's crowds."""
        samples = self._capped(sorted(self._images("train"), key=lambda s: s.id), "training")
        return (
            [s.select(~s.difficult) for s in samples] if self.name in OPEN_VOCABULARY else samples
        )

    def train(self, task: int) -> list[Sample]:
        """The images that show the task's classes, with those classes' boxes alone."""
        samples = [sample.only(self.classes.introduced(task)) for sample in self.pool]
        return self._capped([sample for sample in samples if len(sample.labels)], f"stage {task}")

    def rehearsal(self, count: int) -> list[Sample]:
        """`count` images for each class, with all their boxes."""
        pool, chosen = self.pool, dict[str, Sample]()
        for label in range(self.classes.unknown):
            showing = [s for s in pool if label in s.labels and s.id not in chosen]
            chosen |= {s.id: s for s in deterministic_subset(showing, count, "rehearsal")}
        return list(chosen.values())

    def test(self) -> list[Sample]:
        samples = [s.only(range(self.classes.known(2))) for s in self._images("test")]
        return self._capped([sample for sample in samples if len(sample.labels)], "test")
