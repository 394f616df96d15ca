"""The OOD benchmarks: VOC, BDD100K or `scenes` in distribution, against sets without their classes.

Objects of any other class are labelled unknown. VOS's published files are read where they exist;
otherwise each set is built by rule from the native download, and named so.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from datasets.benchmark import BaseBenchmark, FolderConfig, deterministic_subset
from datasets.coco_classes import ALIASES
from datasets.custom.unread import count_unread
from datasets.data_folder import DataFolder
from datasets.formats.bdd import read_bdd
from datasets.formats.coco import read_coco, with_sizes
from datasets.formats.open_images import BOXES, read_open_images
from datasets.formats.voc import read_ids
from datasets.scenes.cache import CLASSES, read_scenes
from util.config import require
from util.errors import UserError
from util.image_files import distinct_ids, files_under, is_image
from util.images import upright_size
from util.process import log
from util.structures import ClassSplit, Sample, relabelled

MIN_HELD_OUT, MAX_HELD_OUT = 25, 1000
HELD_OUT_SALT = "held out"
TUNING_SOURCE = "images of the tuning classes alone"


@dataclass(frozen=True, kw_only=True)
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
        f"share of the training images (at most {MAX_HELD_OUT:,}) that fit the thresholds and are "
        "not trained on; 0 trains and fits on all",
    ] = 0.02
    tuning_classes: Annotated[
        tuple[str, ...],
        "for choosing settings: train without these classes, and take them as the OOD set. No test "
        "image is then read",
    ] = ()
    ood_sets: Annotated[
        tuple[str, ...],
        "coco, openimages, a folder of images, or any COCO-format set as FILE or FILE=IMAGES. "
        "Without it, coco, and openimages if it is there",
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


class OodBenchmark(BaseBenchmark, ABC):
    """Gives the in-distribution images and the OOD sets of the OOD protocol.

    Its classes are in distribution. `--tuning-classes` takes some out, to serve as OOD set.
    """

    def __init__(self, config: OodDataConfig, downloading: bool = False) -> None:
        self.config = config
        self.all_classes = classes = self._id_classes()
        tuning = {classes.label(name, "--tuning-classes") for name in config.tuning_classes}
        self.tuning_names = tuple(classes.names[label] for label in sorted(tuning))
        if self.tuning_names:
            names = [name for name in classes.names if name not in self.tuning_names]
            if not names:
                raise UserError("--tuning-classes names every class; leave some to train on")
            classes = ClassSplit.flat(names, aliases=classes.aliases)
        super().__init__(config, classes)
        self.data = DataFolder(config, downloading, self.report)  # `--ood-sets` may draw on it

    def training(self) -> tuple[list[Sample], list[Sample]]:
        """Returns the images to train on, and those that fit the thresholds."""
        samples = self._capped(sorted(self._trainable(), key=lambda sample: sample.id), "training")
        count = math.ceil(self.config.held_out * len(samples))
        if count:
            count = max(count, min(MIN_HELD_OUT, len(samples) // 8))
        held_out = self._hold_out(samples, min(count, len(samples) - 1, MAX_HELD_OUT))
        ids = {sample.id for sample in held_out}
        trained = [sample for sample in samples if sample.id not in ids]
        return trained, held_out or deterministic_subset(trained, MAX_HELD_OUT)

    @abstractmethod
    def test(self) -> ImageSet:
        """Returns the in-distribution test images."""

    @abstractmethod
    def mixed(self) -> ImageSet | None:
        """Returns images with known and unknown objects together, if there are any.

        On those, no score can win by recognising the dataset.
        """

    def ood_sets(self) -> dict[str, ImageSet]:
        """Returns each set of images without an in-distribution object, by name."""
        if self.config.ood_sets and not self.tuning_names:
            sets = self._given_sets()
        else:
            sets = self._default_sets()
        left_out = self._left_out(sets)
        for name, (source, samples, published) in sets.items():
            kept = [sample for sample in samples if sample.id not in left_out]
            published = published and len(kept) == len(samples) and not self.is_partial
            sets[name] = ImageSet(source, self._capped(kept, f"{name} OOD"), published)
        return sets

    def _id_classes(self) -> ClassSplit:
        return ID_CLASSES[str(self.config.benchmark)]

    @abstractmethod
    def _trainable(self) -> list[Sample]:
        """Returns the training images, before any is held out."""

    @abstractmethod
    def _default_sets(self) -> dict[str, ImageSet]:
        """Returns the tuning set if there is one, and otherwise the benchmark's usual OOD sets."""

    def _hold_out(self, samples: list[Sample], count: int) -> list[Sample]:
        return deterministic_subset(samples, count, HELD_OUT_SALT)

    def _is_in_distribution(self, sample: Sample) -> bool:
        return bool((sample.labels != self.classes.unknown).all())

    def _without_known(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if (sample.labels == self.classes.unknown).all()]

    def _left_out(self, sets: dict[str, ImageSet]) -> set[str]:
        """Returns the ids that `--leave-out` lists."""
        if not self.config.leave_out:
            return set()
        ids = {Path(name).stem for name in read_ids(Path(self.config.leave_out))}
        ids |= {stem.zfill(12) for stem in ids if stem.isdecimal()}  # COCO's numbers
        if ids.isdisjoint(sample.id for images in sets.values() for sample in images.samples):
            raise UserError(f"{self.config.leave_out} names no OOD image; list their ids")
        return ids

    def _given_sets(self) -> dict[str, ImageSet]:
        """Returns the sets that `--ood-sets` names."""
        sets = {}
        for given in self.config.ood_sets:
            name, images = self._ood_set(given)
            if name in sets:
                raise UserError(f"--ood-sets has two sets called {name}; rename one file")
            if not images.samples:
                raise UserError(
                    f"the OOD set {given} has no images here; check --ood-sets and --data"
                )
            sets[name] = images
        return sets

    def _ood_set(self, given: str) -> tuple[str, ImageSet]:
        """Returns the name and the images of coco, openimages, FOLDER, FILE or FILE=IMAGES."""
        if given == "coco":
            return given, self._coco_set()
        if given == "openimages":
            return given, self._open_images_set()
        if (folder := Path(given).resolve()).is_dir():
            return folder.name, ImageSet(f"the images of {folder.name}", self._read_folder(folder))
        path, _, images = (given, "", "") if Path(given).exists() else given.partition("=")
        if is_image(file := Path(path)):
            raise UserError(f"--ood-sets {given} is one image; pass its folder, or a COCO file")
        return file.stem, ImageSet(file.name, self._read_other(file, Path(images or file.parent)))

    def _coco_set(self) -> ImageSet:
        name = f"coco/annotations/instances_val2017_{_PUBLISHED_COCO.get(self.name)}.json"
        if (file := self.data.find(name)) and self.data.has(_COCO_IMAGES):
            return ImageSet(file.name, self._read_other(file, self.root / _COCO_IMAGES), True)
        return ImageSet("COCO val2017, by rule", self._without_known(self._coco()))

    def _open_images_set(self) -> ImageSet:
        if file := self.data.find("*/ood_classes_rm_overlap/COCO-Format/val_coco_format.json"):
            samples = self._read_other(file, file.parent.with_name("images"))
            return ImageSet("ood_classes_rm_overlap", samples, True)
        root, samples = self.root / "openimages", []
        if (root / BOXES).exists():
            samples = read_open_images(root, self.classes.unknown, self.data.keeps)
        return ImageSet("Open Images validation, by rule", samples)

    def _coco(self) -> list[Sample]:
        return self.data.coco("val2017", lambda name, _: self.classes.label_or_unknown(name))

    def _read_folder(self, folder: Path) -> list[Sample]:
        """Reads images without their labels, so that every one counts as OOD."""
        files = files_under(folder, self.report)
        paths = list(filter(is_image, files))
        count_unread(sorted(set(files) - set(paths)), self.report)
        ids = distinct_ids(paths) if paths else []
        return list(map(Sample, ids, paths, map(upright_size, paths)))

    def _read_other(self, file: Path, images: Path) -> list[Sample]:
        """Reads a COCO file that has classes beyond the benchmark's."""
        samples = read_coco(file, images, self.classes.label_or_unknown)
        return with_sizes(self.data.present(samples))


class PublishedOodBenchmark(OodBenchmark):
    """Reads VOC or BDD100K as in-distribution data, and COCO and Open Images as OOD sets."""

    def __init__(self, config: OodDataConfig, downloading: bool = False) -> None:
        super().__init__(config, downloading)
        self.data.require()

    def test(self) -> ImageSet:
        if self.tuning_names:
            _, held_out = self.training()
            return ImageSet("held-out training images", held_out)
        source, samples, _ = self._read("test")
        return ImageSet(source, self._capped(samples, "test"), not self.is_partial)

    def mixed(self) -> ImageSet | None:
        if self.tuning_names or not (self.root / _COCO).exists() or not self._coco():
            return None
        return ImageSet("COCO val2017", self._capped(self._coco(), "mixed"))

    def _trainable(self) -> list[Sample]:
        return list(filter(self._is_in_distribution, self._pool))

    def _default_sets(self) -> dict[str, ImageSet]:
        if self.tuning_names:
            return {"tuning": ImageSet(TUNING_SOURCE, self._without_known(self._pool))}
        sets = {}
        for name, images in map(self._ood_set, ("coco", "openimages")):
            if images.samples:
                sets[name] = images
            else:
                log(f"{self.root} has no {name} images, so that OOD set is left out")
        if not sets:
            raise UserError(
                f"{self.root} holds no OOD set; add coco/ or openimages/, or --ood-sets"
            )
        return sets

    @cached_property
    def _pool(self) -> list[Sample]:
        """Returns the training images that have objects, with the tuning classes as unknown."""
        samples = [sample for sample in self._read("train").samples if len(sample.labels)]
        return relabelled(samples, self.all_classes, self.classes)

    def _read(self, split: Literal["train", "test"]) -> ImageSet:
        """Reads a split of the in-distribution set. Difficult objects are ordinary ones here."""
        images = self._read_voc(split) if self.name == "voc" else self._read_bdd(split)
        samples = [sample.with_objects(sample.boxes, sample.labels) for sample in images.samples]
        return ImageSet(images.source, samples)

    def _read_converted(self, file: Path, images: Path) -> ImageSet:
        """Reads one of the COCO files into which VOS's authors converted the dataset."""
        samples = read_coco(file, images, lambda name: self.all_classes.label(name, file))
        return ImageSet(file.name, self.data.present(samples))

    def _read_voc(self, split: str) -> ImageSet:
        if file := self.data.find("voc0712_train_all.json", "*/voc0712_train_all.json"):
            file = file if split == "train" else file.with_name("val_coco_format.json")
            return self._read_converted(file, file.with_name("JPEGImages"))
        parts = [(2007, "trainval"), (2012, "trainval")] if split == "train" else [(2007, "test")]
        samples = [  # the protocol does not move VOC's corners by a pixel
            replace(sample, boxes=sample.boxes + (1, 1, 0, 0))
            for year, name in parts
            for sample in self.data.voc(year, name, self.all_classes)
        ]
        return ImageSet(f"VOC {split}", samples)

    def _read_bdd(self, split: str) -> ImageSet:
        split = "val" if split == "test" else split
        usual = f"bdd100k/images/100k/{split}"
        images = self.data.find(usual, f"bdd100k/100k/{split}") or self.root / usual
        if file := self.data.find(f"bdd100k/{split}_bdd_converted.json"):
            return self._read_converted(file, images)
        names = [f"det_20/det_{split}.json", f"bdd100k_labels_images_{split}.json", f"100k/{split}"]
        labels = self.data.find(*(f"bdd100k/labels/{name}" for name in names))
        if labels is None and not any(images.glob("*.json")):
            raise UserError(
                f"{self.root / 'bdd100k'} holds no {split} labels; download BDD100K's labels and "
                "its 100K images, and unpack both there"
            )
        labels = labels or images
        return ImageSet(labels.name, self.data.present(read_bdd(labels, images, self.all_classes)))


class ScenesOodBenchmark(OodBenchmark):
    """Gives scenes of the first ten shapes as in-distribution data, and of the rest as OOD."""

    is_synthetic = True

    def test(self) -> ImageSet:
        return self._scored(self.classes.names)

    def mixed(self) -> ImageSet | None:
        return self._scored(self.all_classes.names if self.tuning_names else CLASSES.names)

    def _trainable(self) -> list[Sample]:
        return [sample for sample in self._read("train", self.classes.names) if len(sample.labels)]

    def _default_sets(self) -> dict[str, ImageSet]:
        if self.tuning_names:
            return {"tuning": ImageSet(TUNING_SOURCE, self._read("val", self.tuning_names))}
        samples = self._read("test", CLASSES.names[len(self.classes.names) :])
        return {"shapes": ImageSet("scenes test, the other six shapes", samples)}

    def _scored(self, shapes: tuple[str, ...]) -> ImageSet:
        split = "val" if self.tuning_names else "test"
        return ImageSet(f"scenes {split}", self._read(split, shapes))

    def _read(self, split: str, shapes: tuple[str, ...]) -> list[Sample]:
        return relabelled(read_scenes(split, self.max_images, shapes), CLASSES, self.classes)
