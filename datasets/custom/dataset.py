"""A user's dataset: its splits and classes, and the account of all that reading it left out."""

import os
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from datasets.custom.boxes import mend_boxes, refuse_wrong_units
from datasets.custom.categories import plan_classes
from datasets.custom.layout import find_layout
from datasets.custom.paths import SPLIT_NAMES, files_in
from datasets.custom.reader import BACKGROUND_ADVICE, DatasetReader, NoAnnotationsError
from datasets.custom.splits import split_off_test, without_copies
from datasets.custom.unread import count_unread, count_unread_pages
from util.errors import UserError
from util.image_files import distinct_ids, image_suffixes
from util.report import InputReport
from util.structures import UNKNOWN, ClassSplit, FileIds, Sample, name_key, relabelled

LISTED_CLASSES = 12
SOURCE = "own"  # how results name the images of a user's dataset
CUSTOM_IDENTITY = {"benchmark": "your own"}  # in place of its path, since a dataset may move
CROWD_ADVICE = (
    "if each is one object, set its iscrowd to 0, or add `crowds: objects` to a YAML file"
)

Splits = dict[str, list[Sample]]


class CustomDataset:
    """Reads the user's dataset at `path`.

    `classes` has the planned tasks first and then, as one more, whatever they do not name.

    A dataset without a test or val split gets one: a fifth of its images if `needs_test`, or all of
    them if `test_only`, in which case it needs no training split. `split_off_test` explains
    `split_by_id`.
    """

    def __init__(
        self,
        path: Path,
        subset: bool = False,
        needs_test: bool = True,
        test_only: bool = False,
        split_by_id: bool = False,
    ) -> None:
        self.path = path
        self.report = InputReport()
        self.is_held_out = False  # whether the test split is one that we made
        absolute = _absolute(path)
        self._description = find_layout(absolute, self.report)
        root = absolute if absolute.is_dir() else absolute.parent
        self._reader = DatasetReader(root, self._description, subset, self.report)
        self.missing = self._reader.missing

        splits = self._read_splits(test_only)
        self._count_unread(splits, absolute)
        splits = _with_ids({name: self._mend(samples) for name, samples in splits.items()})
        self._id_of = {sample.path: sample.id for sample in chain(*splits.values())}
        given = splits.get("test") or splits.get("val") or splits.get("train", [])
        splits = self._keep_apart(splits, needs_test, test_only, split_by_id)
        used = {sample.id for sample in chain(*splits.values())}
        self.left_out = frozenset(sample.id for sample in given) - used  # as copies
        self._count_unused_boxes(splits)
        self.classes = self._plan_classes(splits)
        self.tasks = len(self._description.tasks) or 1
        as_read = ClassSplit.flat(self._reader.categories.names)
        self.splits = {
            name: [replace(s, source=SOURCE) for s in relabelled(samples, as_read, self.classes)]
            for name, samples in splits.items()
        }

    def split(self, name: str) -> list[Sample]:
        """Returns the samples of train, val or test, in order of id."""
        if name not in self.splits:
            raise UserError(f"{self.path} has no {name} split; add one, or drop --eval-on")
        return self.splits[name]

    def summary(self) -> str:
        """Returns each split's images and boxes by class, and then the report's lines."""
        lines = [f"{self.path}:"]
        for split, samples in self.splits.items():
            if split == "val" and [s.id for s in samples] == [s.id for s in self.splits["test"]]:
                continue
            counts = Counter(label for sample in samples for label in sample.labels.tolist())
            commonest = counts.most_common(LISTED_CLASSES)
            listed = [f"{self.classes.name(label)} {count:,}" for label, count in commonest]
            if len(counts) > LISTED_CLASSES:
                listed.append(f"and {len(counts) - LISTED_CLASSES} more classes")
            lines.append(
                f"{split}: {len(samples):,} images, {counts.total():,} boxes ({', '.join(listed)})"
            )
        if self.is_held_out:
            lines.append(
                f"it has no test split, so {len(self.splits['test']):,} images are held out"
            )
        return "\n  ".join(lines + self.report.lines())

    def test_file_ids(self) -> FileIds:
        """Returns what the ids stand for in the COCO file of the test images, if there is one."""
        tested = {sample.path for sample in self.splits["test"]}
        for file in reversed(self._reader.coco_ids.values()):  # the test split is read last
            paths = {key: _absolute(path) for key, path in file.images.items()}
            if tested <= set(paths.values()):
                images = {key: self._id_of.get(path) for key, path in paths.items()}
                return FileIds(images, file.categories, self.left_out)
        return FileIds({}, {}, self.left_out)

    def _read_splits(self, test_only: bool) -> Splits:
        sources = self._description.splits
        if "train" not in sources and not test_only:
            raise UserError(
                f"{self.path} has no `train:` split, so it can only be scored; add the training "
                "annotations, or pass --eval"
            )
        needed = next(name for name in ("train", "test", "val") if name in sources)
        splits: Splits = {}
        for name in filter(sources.__contains__, SPLIT_NAMES):
            try:
                splits[name] = self._reader.read(sources[name])
            except NoAnnotationsError as error:
                if name == needed:
                    raise
                self.report.add("splits without annotations, left out", f"{name}: {error}")
        if not splits[needed]:
            raise self._error("holds no annotated images", "check the path")
        if list(splits) == ["train"]:  # a CVAT project gives each image its split
            by_split: Splits = {name: [] for name in SPLIT_NAMES}
            for sample in splits["train"]:
                by_split[self._reader.split_of.get(sample.path, "train")].append(sample)
            if by_split["train"]:
                return {name: samples for name, samples in by_split.items() if samples}
        return splits

    def _count_unread(self, splits: Splits, path: Path) -> None:
        """Counts the images and annotation files that lie with the dataset and are not in it."""
        paths = dict.fromkeys(sample.path for sample in chain(*splits.values()))
        images = set(map(_absolute, paths))
        folders = sorted({image.parent for image in images})
        files = [file for folder in folders for file in files_in(folder, *image_suffixes())]
        for folder in filter(Path.is_dir, (path, *chain(*self._description.splits.values()))):
            if folder == path or not (path.is_dir() and folder.is_relative_to(path)):
                files += self._reader.files_under(folder)
        used = images | set(map(_absolute, self._reader.accounted))
        distinct = dict.fromkeys(map(_absolute, files))
        count_unread((file for file in distinct if file not in used), self.report)
        count_unread_pages((image for image in paths if image not in self.missing), self.report)

    def _mend(self, samples: list[Sample]) -> list[Sample]:
        """Returns one sample for each image, with usable boxes."""
        refuse_wrong_units(samples, self.path)
        merged: dict[Path, Sample] = {}
        for sample in samples:
            if (path := _absolute(sample.path)) != sample.path:
                sample = replace(sample, path=path)
            if self._description.crowds_are_objects and sample.source == "coco":
                sample = sample.with_objects(sample.boxes, sample.labels)
            if not len(sample.labels) and sample.path not in self._reader.unlabelled:
                what = "images without a box, taken for background"
                self.report.add(what, path, advice=BACKGROUND_ADVICE)
            if path in merged:
                self.report.add("images that are listed twice, given the boxes of both", path)
                sample = _united(merged[path], sample)
            merged[path] = sample
        return mend_boxes(list(merged.values()), self.report)

    def _keep_apart(self, splits: Splits, needs_test: bool, test_only: bool, by_id: bool) -> Splits:
        """Returns splits in which no image is both trained on and scored."""
        trained = self._without_crowds(splits.get("train", []))
        scored = {}
        for name in [name for name in splits if name != "train"]:
            samples = without_copies(splits[name], trained, name, self.report, missing=self.missing)
            if any(len(sample.labels) for sample in samples):
                scored[name] = samples
            else:
                self.report.add("splits without a box to score, left out", name)
        if "val" in scored:
            scored.setdefault("test", scored["val"])
        if test_only and not scored:
            if not trained:
                raise self._error("has no test image with a box", "label some")
            scored, trained = {"test": trained}, []
        elif needs_test and not scored:
            if len(trained) < 2:
                raise UserError(f"{self.path} has one image; training and testing need two")
            trained, scored["test"] = split_off_test(trained, self.report, self.missing, by_id)
            if not scored["test"]:
                raise UserError(
                    f"every test image of {self.path} is a near copy of one that this run trained "
                    "on; train again, with a new --output"
                )
            self.is_held_out = True
        return ({"train": trained} if trained else {}) | scored

    def _without_crowds(self, samples: list[Sample]) -> list[Sample]:
        """Drops COCO's crowds, each of which is many objects, and keeps VOC's difficult ones."""
        kept = []
        for sample in samples:
            if sample.source == "coco" and sample.difficult.any():
                count = int(sample.difficult.sum())
                self.report.add("boxes marked iscrowd, dropped", sample.path, count, CROWD_ADVICE)
                sample = sample.select(~sample.difficult)
            kept.append(sample)
        return kept

    def _plan_classes(self, splits: Splits) -> ClassSplit:
        categories = self._reader.categories

        def classes_in(samples: list[Sample]) -> list[int]:
            return categories.in_order(np.concatenate([s.labels for s in samples]).tolist())

        present = classes_in(list(chain(*splits.values())))
        if "train" in splits:
            trained = classes_in(splits["train"])
        else:  # a class of the plan need not be among the test objects
            found = map(categories.find, chain(*self._description.tasks))
            planned = [label for label in found if label is not None]
            present = trained = categories.in_order(present + planned)
        if not trained:
            raise self._error("has no box to train on", "label some")
        if untrained := [categories.names[label] for label in present if label not in trained]:
            what = "classes that no training image shows, taken for unknown"
            self.report.add(what, untrained[0], len(untrained))
        return plan_classes(categories, self._description, trained, present, self.path)

    def _error(self, problem: str, fix: str) -> UserError:
        """Returns an error that quotes the report, which usually holds the cause."""
        return UserError(f"{self.path} {problem}; {'; '.join(self.report.lines()) or fix}")

    def _count_unused_boxes(self, splits: Splits) -> None:
        """Counts the boxes that are kept, and yet not scored or not trained on."""
        for sample in splits.get("test", []):
            count = int(sample.difficult.sum())
            if sample.source == "coco":
                what, advice = "test boxes marked iscrowd, not scored", CROWD_ADVICE
            else:
                what, advice = "test boxes marked difficult, not scored", ""
            self.report.add(what, sample.path, count, advice)
        advice = "that name means an object of no known class, so rename a real class"
        for label, name in enumerate(self._reader.categories.names):
            for sample in splits.get("train", []) if name_key(name) == UNKNOWN else []:
                count = int((sample.labels == label).sum())
                self.report.add(f"boxes of the class {name!r}, dropped", sample.path, count, advice)


def _absolute(path: Path) -> Path:
    """Returns a path without "..", in which a link keeps its name."""
    if path.is_absolute() and ".." not in path.parts:
        return path
    return Path(os.path.abspath(path))  # noqa: PTH100


def _with_ids(splits: Splits) -> Splits:
    """Gives each image an id that no other has, and sorts each split by it."""
    paths = list(dict.fromkeys(sample.path for sample in chain(*splits.values())))
    ids = dict(zip(paths, distinct_ids(paths), strict=True))
    return {
        name: sorted((replace(s, id=ids[s.path]) for s in samples), key=lambda sample: sample.id)
        for name, samples in splits.items()
    }


def _united(first: Sample, second: Sample) -> Sample:
    """Returns an image that is listed twice with the objects of both entries, each once."""
    same_box = (second.boxes[:, None] == first.boxes).all(-1)
    same_class = second.labels[:, None] == first.labels
    return first.joined(second.select(~(same_box & same_class).any(1)))
