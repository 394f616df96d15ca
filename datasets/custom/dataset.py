"""A user's dataset: its classes and tasks, and its splits with the faulty boxes mended."""

import os
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from datasets.custom.files import CategoryIndex, read_split
from datasets.custom.layout import Layout, find_layout
from util.errors import UserError, nearest
from util.files import digest
from util.image_files import distinct_ids
from util.report import InputReport
from util.structures import UNGROUPED, UNKNOWN, ClassSplit, Sample, name_key, relabelled

TEST_SHARE = 0.2  # of the images, if the dataset has no split of its own
LISTED_CLASSES = 12
CUSTOM_IDENTITY = {"benchmark": "your own"}  # in place of its path, since a dataset may move


class CustomDataset:
    """`classes` has the planned tasks first, and then, as one more, whatever they do not name."""

    def __init__(
        self, path: Path, subset: bool = False, needs_test: bool = True, test_only: bool = False
    ) -> None:
        self.path, layout = path, find_layout(path)
        self.notes: list[str] = []
        self.report = InputReport()
        categories = CategoryIndex(layout.yolo_names, layout.keypoints, subset)
        splits = {
            name: [sample for source in sources for sample in read_split(source, categories)]
            for name, sources in layout.splits.items()
        }
        splits = self._mended(splits)
        self.splits = self._apart(splits, needs_test and not test_only)
        if test_only:
            self.splits.setdefault("test", self.splits["train"])
        self.classes = self._classes(layout, categories)
        self.tasks = len(layout.tasks) or 1
        for name, samples in self.splits.items():
            self.splits[name] = relabelled(samples, ClassSplit.flat(categories.names), self.classes)

    def split(self, name: str) -> list[Sample]:
        if name not in self.splits:
            raise UserError(f"{self.path} has no {name} split; drop --eval-on")
        return self.splits[name]

    def _mended(self, splits: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
        """One sample for each image of a split, under an id that no other image has."""
        for name, samples in splits.items():
            merged: dict[Path, Sample] = {}
            for sample in samples:
                path = Path(os.path.abspath(sample.path))  # noqa: PTH100 - a link keeps its name
                merged[path] = _united(merged.get(path), replace(sample, path=path))
            splits[name] = list(merged.values())
        if not splits["train"]:
            raise UserError(
                f"{self.path} holds no annotated training images; pass a COCO file, a folder of "
                "VOC XML, or YOLO images with their labels"
            )
        paths = list(dict.fromkeys(sample.path for sample in chain(*splits.values())))
        ids, dropped = dict(zip(paths, distinct_ids(paths), strict=True)), []
        for name, samples in splits.items():
            for index, sample in enumerate(samples):
                boxes = sample.boxes.clip(0, sample.size * 2)
                kept = (boxes[:, 2:] - boxes[:, :2] > 1).all(1)  # in VOC, no width reads as 1
                dropped += [sample.path] * int((~kept).sum())
                if name == "train" and sample.source == "coco":
                    kept &= ~sample.difficult  # a crowd is not one object
                samples[index] = replace(sample, id=ids[sample.path], boxes=boxes, source="own")
                samples[index] = samples[index].select(kept)
            samples.sort(key=lambda sample: sample.id)
        if dropped:
            self.notes.append(
                f"dropped {len(dropped):,} boxes that are empty or outside their image, as in "
                f"{dropped[0]}"
            )
        return splits

    def _apart(self, splits: dict[str, list[Sample]], needs_test: bool) -> dict[str, list[Sample]]:
        """No image is both trained and tested on. Without a test split, val takes its place."""
        train = {sample.id for sample in splits["train"]}
        for name in sorted(splits.keys() - {"train"}):
            if repeated := sum(sample.id in train for sample in splits[name]):
                self.notes.append(f"{repeated:,} {name} images are training images, and not scored")
                splits[name] = [sample for sample in splits[name] if sample.id not in train]
            if not any(len(sample.labels) for sample in splits[name]):
                self.notes.append(f"the {name} split has no box, and is left out")
                del splits[name]
        if "test" not in splits and "val" in splits:
            splits["test"] = splits["val"]
        if "test" not in splits and needs_test:
            if len(train) < 2:
                raise UserError(f"{self.path} has one image; training and testing need two")
            splits["test"] = _held_out(splits["train"])
            held_out = {sample.id for sample in splits["test"]}
            splits["train"] = [sample for sample in splits["train"] if sample.id not in held_out]
            self.notes.append(f"it has no test split, so {len(held_out):,} images are held out")
        return splits

    def _classes(self, layout: Layout, categories: CategoryIndex) -> ClassSplit:
        def used(samples: list[Sample]) -> list[int]:
            labels = set(np.concatenate([sample.labels for sample in samples]).tolist())
            labels -= {categories.label(UNKNOWN)}
            return sorted(labels, key=lambda i: (categories.ids.get(i, 0), categories.names[i]))

        trained, present = used(self.splits["train"]), used(list(chain(*self.splits.values())))
        if not trained:
            raise UserError(f"{self.path} has no box in its training images; label some")
        if untrained := [categories.names[label] for label in present if label not in trained]:
            self.notes.append(f"no training image shows {', '.join(untrained)}: unknown here")
        known = {name_key(categories.names[label]): label for label in present}

        def find(name: str) -> int:
            if name_key(name) not in known:
                raise UserError(
                    f"{self.path} names the class {name!r}, which has no box"
                    f"{nearest(name, known)}; correct or remove the name"
                )
            return known[name_key(name)]

        tasks = [list(map(find, task)) for task in layout.tasks] or [trained]
        planned = list(chain(*tasks))
        groups = [(find(n), group) for group, names in layout.superclasses.items() for n in names]
        for key, labels in (("tasks", planned), ("superclasses", [label for label, _ in groups])):
            if twice := [label for label, count in Counter(labels).items() if count > 1]:
                raise UserError(
                    f"{self.path} names {categories.names[twice[0]]!r} twice under {key}; keep one"
                )
        if unseen := [label for label in planned if label not in trained]:
            raise UserError(
                f"{self.path}: no training image shows {categories.names[unseen[0]]!r}; add one, "
                "or take it out of the tasks"
            )
        group_of = dict(groups)
        given = {categories.supercategories.get(label, "") for label in tasks[0]}
        if not groups and 1 < len(given) < len(tasks[0]) and not given & {"", "none"}:
            group_of = categories.supercategories
        order = planned + [label for label in present if label not in planned]
        ids = [categories.ids.get(label, index) for index, label in enumerate(order)]
        return ClassSplit(
            tuple(categories.names[label] for label in order),
            tuple(group_of.get(label, UNGROUPED) for label in order),
            (*map(len, tasks), len(order) - len(planned)),
            ids=tuple(ids) if len(set(ids)) == len(ids) else (),
        )

    def summary(self) -> str:
        names, lines = (*self.classes.names, UNKNOWN), [f"{self.path}:"]
        for split, samples in self.splits.items():
            if split == "val" and [s.id for s in samples] == [s.id for s in self.splits["test"]]:
                continue
            counts = Counter(label for sample in samples for label in sample.labels.tolist())
            listed = [f"{names[label]} {n:,}" for label, n in counts.most_common(LISTED_CLASSES)]
            if len(counts) > LISTED_CLASSES:
                listed.append(f"and {len(counts) - LISTED_CLASSES} more classes")
            lines.append(
                f"{split}: {len(samples):,} images, {counts.total():,} boxes ({', '.join(listed)})"
            )
        return "\n  ".join(lines + self.notes + self.report.lines())


def _held_out(samples: list[Sample]) -> list[Sample]:
    """As if at random, but by id. A class's last image stays, unless every image is one."""
    shuffled = sorted(samples, key=lambda sample: digest([sample.id]))
    chosen: list[Sample] = []
    images_of = Counter(label for sample in samples for label in set(sample.labels.tolist()))
    for sample in shuffled:
        labels = set(sample.labels.tolist())
        if len(chosen) < TEST_SHARE * len(samples) and all(images_of[i] > 1 for i in labels):
            images_of.subtract(labels)
            chosen.append(sample)
    return sorted(chosen or shuffled[:1], key=lambda sample: sample.id)


def _united(first: Sample | None, second: Sample) -> Sample:
    """An image that is listed twice has the boxes of both, each once."""
    if first is None:
        return second
    return first.joined(second.select(~(second.boxes[:, None] == first.boxes).all(-1).any(1)))
