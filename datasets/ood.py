"""The OOD benchmarks: VOC, BDD100K or `scenes` in distribution, against sets without their classes.

Objects of any other class are labelled unknown. VOS's published files are read where they exist;
otherwise each set is built by rule from the native download, and named so.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np

from datasets.benchmark import DataFolder, FolderConfig, benchmark_name, deterministic_subset
from datasets.coco_classes import ALIASES
from datasets.formats.bdd import read_bdd
from datasets.formats.coco import read_coco
from datasets.formats.open_images import BOXES, read_open_images
from datasets.formats.voc import read_ids
from datasets.scenes.cache import CLASSES, read_scenes
from util.config import require
from util.errors import UserError
from util.process import log
from util.structures import ClassSplit, Sample, relabelled

FEWEST_HELD_OUT, MOST_HELD_OUT = 25, 1000


@dataclass(frozen=True)
class OodDataConfig(FolderConfig):
    benchmark: Annotated[
        str | None,
        "OOD detection: voc, bdd, scenes, or the path of your own dataset. Incremental (iOD): "
        "voc-10+10, voc-15+5, voc-19+1, scenes-6+4. Open vocabulary (OCA): coco-open-vocabulary, "
        "scenes-open-vocabulary. Default: voc if there is data or --download, else scenes",
        "NAME|PATH",
    ] = None
    held_out: Annotated[
        float,
        f"share of the training images (at most {MOST_HELD_OUT:,}) that fit the thresholds and are "
        "not trained on; 0 trains and fits on all",
    ] = 0.02
    tuning_classes: Annotated[
        tuple[str, ...],
        "for choosing settings: train without these classes, and take them as the OOD set. No test "
        "image is then read",
    ] = ()
    ood_sets: Annotated[
        tuple[str, ...],
        "coco, openimages, or any COCO-format set as FILE or FILE=IMAGES. Without it, coco, and "
        "openimages if it is there",
        "SET",
    ] = ()
    leave_out: Annotated[str | None, "a list of OOD images' ids not to score", "FILE"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "held_out", "from 0 to 0.5", lambda share: 0 <= share <= 0.5)


_VOC = (
    "person, bird, cat, cow, dog, horse, sheep, airplane, bicycle, boat, bus, car, motorcycle, "
    "train, bottle, chair, dining table, potted plant, couch, tv"
)
_BDD = "pedestrian, rider, car, truck, bus, train, motorcycle, bicycle, traffic light, traffic sign"
_BDD_ALIASES = (  # the 2018 release's names, and COCO's
    ("person", "pedestrian"),
    ("bike", "bicycle"),
    ("motor", "motorcycle"),
    ("stop sign", "traffic sign"),
)
ID_CLASSES = {
    "voc": ClassSplit.flat(_VOC.split(", "), aliases=[(voc, coco) for coco, voc in ALIASES]),
    "bdd": ClassSplit.flat(_BDD.split(", "), aliases=_BDD_ALIASES),
    "scenes": ClassSplit.flat(CLASSES.names[: CLASSES.known(2)]),
}
_PUBLISHED_COCO = {"voc": "ood_rm_overlap", "bdd": "ood_wrt_bdd_rm_overlap"}
_COCO, _COCO_IMAGES = "coco/annotations/instances_val2017.json", "coco/val2017"


class ImageSet(NamedTuple):
    source: str  # which list of images this is
    samples: list[Sample]
    published: bool = False  # the very images of the papers' table


class OodBenchmark(DataFolder):
    def __init__(self, config: OodDataConfig, downloading: bool = False) -> None:
        self.config, self.all_classes = config, self._id_classes(config)
        self.tuning = sorted(
            {self.all_classes.label(name, "--tuning-classes") for name in config.tuning_classes}
        )
        names = [name for i, name in enumerate(self.all_classes.names) if i not in self.tuning]
        if not names:
            raise UserError("--tuning-classes names every class; leave some to train on")
        classes = self.all_classes
        if self.tuning:
            classes = ClassSplit.flat(names, aliases=classes.aliases)
        super().__init__(config, benchmark_name(config.benchmark), classes, downloading)

    def _id_classes(self, config: OodDataConfig) -> ClassSplit:
        return ID_CLASSES[str(config.benchmark)]

    def training(self) -> tuple[list[Sample], list[Sample]]:
        """The images to train on, and those that fit the thresholds."""
        samples = self._capped(sorted(self._trainable(), key=lambda sample: sample.id), "training")
        count = int(np.ceil(self.config.held_out * len(samples)))
        count = min(count and max(count, min(FEWEST_HELD_OUT, len(samples) // 8)), len(samples) - 1)
        held_out = deterministic_subset(samples, min(count, MOST_HELD_OUT), "held out")
        ids = {sample.id for sample in held_out}
        trained = [sample for sample in samples if sample.id not in ids]
        return trained, held_out or deterministic_subset(trained, MOST_HELD_OUT)

    def _trainable(self) -> list[Sample]:
        return [s for s in self._pool if len(s.labels) and self._is_in_distribution(s)]

    def test(self) -> ImageSet:
        if self.name == "scenes":
            split = "val" if self.tuning else "test"
            return ImageSet(f"scenes {split}", self._scenes(split, self.classes.names))
        if self.tuning:
            return ImageSet("held-out training images", self.training()[1])
        source, samples = self._own("test")
        return ImageSet(source, self._capped(samples, "test"), not self.is_partial)

    def ood_sets(self) -> dict[str, ImageSet]:
        sets = self._tuning_set() if self.tuning else self._test_sets()
        left_out = set()
        if self.config.leave_out:
            left_out = {Path(name).stem for name in read_ids(Path(self.config.leave_out))}
            left_out |= {stem.zfill(12) for stem in left_out if stem.isdecimal()}  # COCO's numbers
            if left_out.isdisjoint(sample.id for own in sets.values() for sample in own.samples):
                raise UserError(f"{self.config.leave_out} names no OOD image; list their ids")
        for name, (source, samples, published) in sets.items():
            kept = [sample for sample in samples if sample.id not in left_out]
            published = published and len(kept) == len(samples) and not self.is_partial
            sets[name] = ImageSet(source, self._capped(kept, f"{name} OOD"), published)
        return sets

    def mixed(self) -> ImageSet | None:
        """Images with known and unknown objects together, so that no score can win by
        recognising the dataset."""
        if self.name == "scenes":
            shapes = self.all_classes.names if self.tuning else CLASSES.names
            split = "val" if self.tuning else "test"
            return ImageSet(f"scenes {split}", self._scenes(split, shapes))
        if self.tuning or not (self.root / _COCO).exists() or not self._coco:
            return None
        return ImageSet("COCO val2017", self._capped(self._coco, "mixed"))

    def _is_in_distribution(self, sample: Sample) -> bool:
        return bool((sample.labels != self.classes.unknown).all())

    def _without_known(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if (sample.labels == self.classes.unknown).all()]

    def _find(self, *patterns: str) -> Path | None:
        return next(
            (path for pattern in patterns for path in sorted(self.root.glob(pattern))), None
        )

    def _scenes(self, split: str, shapes: tuple[str, ...]) -> list[Sample]:
        return relabelled(read_scenes(split, self.most, shapes), CLASSES, self.classes)

    @cached_property
    def _pool(self) -> list[Sample]:
        if self.name == "scenes":
            return self._scenes("train", self.classes.names)
        return relabelled(self._own("train")[1], self.all_classes, self.classes)

    def _own(self, split: Literal["train", "test"]) -> tuple[str, list[Sample]]:
        """A split of the in-distribution set. Difficult objects are ordinary ones here."""
        source, samples = self._read_voc(split) if self.name == "voc" else self._read_bdd(split)
        return source, [replace(s, difficult=np.zeros(len(s.labels), bool)) for s in samples]

    def _converted(self, file: Path, images: Path) -> tuple[str, list[Sample]]:
        label = partial(self.all_classes.label, source=file)
        return file.name, self._present(read_coco(file, images, label))

    def _read_voc(self, split: str) -> tuple[str, list[Sample]]:
        if file := self._find("voc0712_train_all.json", "*/voc0712_train_all.json"):
            file = file if split == "train" else file.with_name("val_coco_format.json")
            return self._converted(file, file.with_name("JPEGImages"))
        parts = [(2007, "trainval"), (2012, "trainval")] if split == "train" else [(2007, "test")]
        return f"VOC {split}", [  # the protocol does not move VOC's corners by a pixel
            replace(sample, boxes=sample.boxes + (1, 1, 0, 0))
            for part in parts
            for sample in self._voc(*part, self.all_classes)
        ]

    def _read_bdd(self, split: str) -> tuple[str, list[Sample]]:
        split = "val" if split == "test" else split
        usual = f"bdd100k/images/100k/{split}"
        images = self._find(usual, f"bdd100k/100k/{split}") or self.root / usual
        if file := self._find(f"bdd100k/{split}_bdd_converted.json"):
            return self._converted(file, images)
        names = [f"det_20/det_{split}.json", f"bdd100k_labels_images_{split}.json", f"100k/{split}"]
        labels = self._find(*(f"bdd100k/labels/{name}" for name in names))
        if labels := labels or (images if any(images.glob("*.json")) else None):
            return labels.name, self._present(read_bdd(labels, images, self.all_classes))
        raise UserError(
            f"{self.root / 'bdd100k'} holds no {split} labels; download BDD100K's labels and its "
            "100K images, and unpack both there"
        )

    def _foreign(self, file: Path, images: Path) -> list[Sample]:
        return self._present(read_coco(file, images, self.classes.label_or_unknown))

    @cached_property
    def _coco(self) -> list[Sample]:
        found = self._has(_COCO, _COCO_IMAGES)
        return self._foreign(self.root / _COCO, self.root / _COCO_IMAGES) if found else []

    def _tuning_set(self) -> dict[str, ImageSet]:
        if self.name == "scenes":
            samples = self._scenes("val", tuple(self.all_classes.names[i] for i in self.tuning))
        else:
            samples = self._without_known([sample for sample in self._pool if len(sample.labels)])
        return {"tuning": ImageSet("images of the tuning classes alone", samples)}

    def _test_sets(self) -> dict[str, ImageSet]:
        if self.name == "scenes" and not self.config.ood_sets:
            samples = self._scenes("test", CLASSES.names[len(self.classes.names) :])
            return {"shapes": ImageSet("scenes test, the other six shapes", samples)}
        sets = {}
        for given in self.config.ood_sets or ("coco", "openimages"):
            name, own = self._ood_set(given)
            if name in sets:
                raise UserError(f"--ood-sets has two sets called {name}; rename one file")
            if own.samples:
                sets[name] = own
            elif self.config.ood_sets:
                raise UserError(
                    f"the OOD set {given} has no images here; check --ood-sets and --data"
                )
            else:
                log(f"{self.root} has no {name} images, so that OOD set is left out")
        if not sets:
            raise UserError(
                f"{self.root} holds no OOD set; add coco/ or openimages/, or --ood-sets"
            )
        return sets

    def _ood_set(self, given: str) -> tuple[str, ImageSet]:
        if given == "coco":
            name = f"coco/annotations/instances_val2017_{_PUBLISHED_COCO.get(self.name)}.json"
            if (file := self._find(name)) and self._has(_COCO_IMAGES):
                samples = self._foreign(file, self.root / _COCO_IMAGES)
                return given, ImageSet(file.name, samples, True)
            return given, ImageSet("COCO val2017, by rule", self._without_known(self._coco))
        if given == "openimages":
            if file := self._find("*/ood_classes_rm_overlap/COCO-Format/val_coco_format.json"):
                samples = self._foreign(file, file.parent.with_name("images"))
                return given, ImageSet("ood_classes_rm_overlap", samples, True)
            root, samples = self.root / "openimages", []
            if (root / BOXES).exists():
                samples = read_open_images(root, self.classes.unknown, self.subset)
            return given, ImageSet("Open Images validation, by rule", samples)
        path, _, images = (given, "", "") if Path(given).exists() else given.partition("=")
        file = Path(path)
        return file.stem, ImageSet(file.name, self._foreign(file, Path(images or file.parent)))
