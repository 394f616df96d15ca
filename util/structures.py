"""The NumPy types that flow between readers, models and evaluators.

Boxes are x1 y1 x2 y2, in pixels from 0 of the upright original image.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import numpy.typing as npt

from util.errors import UserError, nearest

if TYPE_CHECKING:
    from PIL.Image import Image

Array = npt.NDArray[Any]

UNKNOWN = "unknown"
MAX_BOXES = 2000  # in one image
CLIP = "openai/clip-vit-base-patch32"  # the encoder of OCA's authors
UNGROUPED = ""  # the superclass of a user's class, until clustering has given it one


def name_spelling(name: str) -> str:
    """Returns a name without stray spaces, and with é as one character: macOS stores two."""
    return normalize("NFC", " ".join(name.split()))


def id_text(value: object) -> str:
    """Returns an id from a file as text that is the same for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def name_key(name: str) -> str:
    """Returns what two spellings of one name have in common, whatever their letter case."""
    return name_spelling(name).casefold()


@dataclass(frozen=True)
class ClassSplit:
    """Lists a benchmark's classes in order of introduction. Unknown is the index after the last."""

    names: tuple[str, ...]
    superclasses: tuple[str, ...]  # each class's superclass, by name
    task_sizes: tuple[int, ...]
    aliases: tuple[tuple[str, str], ...] = ()  # (another spelling, name)
    superclass_order: tuple[str, ...] = ()  # where it is not that of their first classes
    ids: tuple[int, ...] = ()  # a dataset's category ids, where they are not the indices
    unknown_id: int = 0  # above those of the dataset's other classes too

    @classmethod
    def flat(cls, *tasks: Sequence[str], aliases: Iterable[tuple[str, str]] = ()) -> Self:
        """Returns tasks in which every class is a superclass. Other names' aliases are left out."""
        names = tuple(name for task in tasks for name in task)
        kept = tuple((alias, name) for alias, name in aliases if name in names)
        return cls(names, names, tuple(map(len, tasks)), kept)

    @property
    def unknown(self) -> int:
        return len(self.names)

    @property
    def superclass_names(self) -> tuple[str, ...]:
        """Returns the superclasses in order of introduction, so the known ones come first."""
        return self.superclass_order or tuple(dict.fromkeys(self.superclasses))

    @property
    def superclass_of(self) -> tuple[int, ...]:
        return tuple(map(self.superclass_names.index, self.superclasses))

    def known(self, task: int) -> int:
        """Returns how many classes tasks 1 to `task` introduce."""
        return sum(self.task_sizes[:task])

    def introduced(self, task: int) -> range:
        return range(self.known(task - 1), self.known(task))

    def name(self, label: int) -> str:
        return UNKNOWN if label == self.unknown else self.names[label]

    @cached_property
    def category_ids(self) -> tuple[int, ...]:
        """Returns each label's id in a results file, with unknown's last."""
        ids = self.ids or tuple(range(self.unknown))
        return (*ids, max(self.unknown_id, max(ids, default=-1) + 1))

    def extended(self, tasks: int, other: "ClassSplit", labels: Sequence[int]) -> "ClassSplit":
        """Returns the first `tasks` tasks, and then `other`'s classes `labels` as one more."""
        known = self.known(tasks)
        names, ids = self.names[:known], list(self.category_ids[:known])
        for label in labels:
            wanted = other.category_ids[label]
            ids.append(max(ids) + 1 if wanted in ids else wanted)
        return ClassSplit(
            names + tuple(other.names[label] for label in labels),
            self.superclasses[:known] + tuple(other.superclasses[label] for label in labels),
            (*self.task_sizes[:tasks], len(labels)),
            tuple(alias for alias in self.aliases if alias[1] in names),
            ids=tuple(ids),
            unknown_id=max(self.category_ids[-1] if tasks else 0, other.category_ids[-1]),
        )

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {name_spelling(name): label for label, name in enumerate(self.names)}

    @cached_property
    def _by_key(self) -> dict[str, int]:
        """Returns the labels by `name_key`, without classes that differ only in letter case."""
        uses = Counter(map(name_key, self.names))
        labels = {name_key(n): i for i, n in enumerate(self.names) if uses[name_key(n)] == 1}
        return labels | {name_key(other): labels[name_key(name)] for other, name in self.aliases}

    def label_or_unknown(self, name: str) -> int:
        """Returns the index of a class, in any accepted spelling, or else that of unknown."""
        in_any_case = self._by_key.get(name_key(name), self.unknown)
        return self._by_spelling.get(name_spelling(name), in_any_case)

    def label(self, name: str, source: object) -> int:
        """Returns the index of a class that must exist. `source` is the file that names it."""
        label = self.label_or_unknown(name)
        if label == self.unknown:
            raise UserError(
                f"{source} names the class {name!r}, which this benchmark lacks"
                f"{nearest(name, self._by_key)}; correct the name or the benchmark"
            )
        return label

    def labels_in(self, other: "ClassSplit") -> list[int]:
        """Returns each class's label in `other`, by name, or `other`'s unknown where it lacks one.
        If k and K are both classes here, neither stands for the other there."""
        labels = []
        for name in self.names:
            if name_key(name) in self._by_key:
                aliases = [alias for alias, meant in self.aliases if meant == name]
                labels.append(min(map(other.label_or_unknown, [name, *aliases])))
            else:
                labels.append(other._by_spelling.get(name_spelling(name), other.unknown))
        return labels


@dataclass(frozen=True, slots=True)
class Sample:
    """Describes one image and its objects, without the pixels."""

    id: str
    path: Path
    size: tuple[int, int]  # width, height
    boxes: Array = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    labels: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    difficult: Array = field(default_factory=lambda: np.zeros(0, bool))
    source: str = ""

    def select(self, keep: Array | slice) -> Self:
        boxes, labels, difficult = self.boxes[keep], self.labels[keep], self.difficult[keep]
        # `replace` would be slow.
        return type(self)(self.id, self.path, self.size, boxes, labels, difficult, self.source)

    def joined(self, other: "Sample") -> Self:
        """Returns the sample with the other's objects appended."""
        return replace(
            self,
            boxes=np.concatenate([self.boxes, other.boxes]),
            labels=np.concatenate([self.labels, other.labels]),
            difficult=np.concatenate([self.difficult, other.difficult]),
        )

    def with_objects(self, boxes: Array, labels: Array) -> Self:
        """Returns the same image with other objects, none of them difficult."""
        return replace(self, boxes=boxes, labels=labels, difficult=np.zeros(len(labels), bool))

    def only(self, labels: range) -> Self:
        """Returns the sample without the objects that a stage may not see."""
        kept = [row for row, label in enumerate(self.labels.tolist()) if label in labels]
        return self if len(kept) == len(self.labels) else self.select(np.array(kept, np.int64))


def relabelled(samples: list[Sample], old: ClassSplit, new: ClassSplit) -> list[Sample]:
    """Returns the samples with the labels of `new`, by name. A class that it lacks is unknown."""
    if old.names == new.names:
        return samples
    table = np.array([*old.labels_in(new), new.unknown])
    return [replace(sample, labels=table[sample.labels]) for sample in samples]


def relocated(samples: list[Sample], moved: Iterable[Sample]) -> list[Sample]:
    """Returns the samples at the paths that `moved` has for their ids."""
    paths = {sample.id: sample.path for sample in moved}
    return [replace(sample, path=paths.get(sample.id, sample.path)) for sample in samples]


def to_records(samples: Iterable[Sample]) -> list[dict[str, Any]]:
    """Returns the samples as plain values, which a checkpoint can hold."""
    return [
        {"id": s.id, "path": str(s.path.absolute()), "size": list(s.size)}
        | {"boxes": s.boxes.tolist(), "labels": s.labels.tolist()}
        for s in samples
    ]


def from_records(records: Iterable[dict[str, Any]]) -> list[Sample]:
    return [
        Sample(record["id"], Path(record["path"]), tuple(record["size"])).with_objects(
            np.array(record["boxes"]).reshape(-1, 4), np.array(record["labels"], np.int64)
        )
        for record in records
    ]


def annotation_digest(samples: Iterable[Sample]) -> str:
    """Returns a digest that changes with any id, size, box or label, but not with the paths."""
    state = hashlib.sha256()
    for sample in samples:
        state.update(f"{sample.id} {sample.size} {len(sample.labels)}".encode())
        for values in (sample.boxes.astype(np.float64), sample.labels, sample.difficult):
            state.update(values.tobytes())
    return state.hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class Detections:
    """Holds what a detector found in one image, best first."""

    boxes: Array  # (N, 4)
    scores: Array  # (N,)
    labels: Array  # (N,), indices into `classes`
    classes: ClassSplit = field(repr=False)
    drawer: Callable[["Detections"], "Image"] | None = field(default=None, repr=False, kw_only=True)

    def draw(self) -> "Image":
        """Returns the image that the detector was called on, with these boxes."""
        if self.drawer is None:
            raise ValueError("only what a detector's call returns knows its image")
        return self.drawer(self)

    @property
    def names(self) -> list[str]:
        return [self.classes.name(label) for label in self.labels.tolist()]

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, keep: Array | slice) -> Self:
        return replace(
            self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep]
        )

    def joined(self, others: Sequence[Self]) -> Self:
        """Returns these detections with the others appended."""
        boxes, scores, labels = (
            np.concatenate([getattr(part, name) for part in (self, *others)])
            for name in ("boxes", "scores", "labels")
        )
        return replace(self, boxes=boxes, scores=scores, labels=labels)


@dataclass(frozen=True, slots=True)
class OodDetections(Detections):
    """Holds detections, with the values that decide whether each is in distribution."""

    confidence: Array  # (N,), the highest probability that its RoI gave to any class
    ood_scores: dict[str, Array]  # (N,) each; higher is more in-distribution

    def select(self, keep: Array | slice) -> Self:
        scores = {name: values[keep] for name, values in self.ood_scores.items()}
        chosen = Detections.select(self, keep)
        return replace(chosen, confidence=self.confidence[keep], ood_scores=scores)

    def joined(self, others: Sequence[Self]) -> Self:
        parts = (self, *others)
        scores = {
            n: np.concatenate([part.ood_scores[n] for part in parts]) for n in self.ood_scores
        }
        confidence = np.concatenate([part.confidence for part in parts])
        return replace(Detections.joined(self, others), confidence=confidence, ood_scores=scores)


@dataclass(frozen=True, slots=True)
class CheckedDetections(Detections):
    """Holds another detector's detections, checked against their classes, and those it missed."""

    given_names: Array  # (N,), what it called each box, or None for one that it missed
    distances: Array  # (N,), of each box from that class, or NaN

    def select(self, keep: Array | slice) -> Self:
        chosen = Detections.select(self, keep)
        return replace(chosen, given_names=self.given_names[keep], distances=self.distances[keep])


class DisplayThresholds(NamedTuple):
    """Holds the lowest scores that are shown by default, and the most unknowns in one image."""

    known: float
    unknown: float
    max_unknowns: int | None = None


class FileIds(NamedTuple):
    """Holds what the ids of a dataset's COCO file stand for. Even its numbers are text here."""

    images: dict[str, str | None]  # the sample's id, or None for an image that is missing
    categories: dict[str, str]  # the class's name
    left_out: frozenset[str] = frozenset()  # the samples of the test split that are not scored


class ImageIndex:
    """Finds the images that a file refers to, by their id or, as COCO's files do, by a number."""

    def __init__(self, ids: Iterable[str], source: object) -> None:
        self.source = source
        self.ids = set(ids)
        self.by_number: dict[object, list[str]] = {}
        for stem in sorted(self.ids):
            if stem.isdecimal():
                self.by_number.setdefault(int(stem), []).append(stem)

    def find(self, reference: object) -> str | None:
        """Returns the id of the sample that a reference names, or None."""
        if isinstance(reference, str):
            if reference in self.ids:
                return reference
            # "000005" is a name, and must not find COCO's image 5; "5" is a number in quotes.
            reference = int(reference) if reference.isdecimal() and reference[0] != "0" else None
        stems = self.by_number.get(reference, [])
        if len(stems) > 1:
            raise UserError(
                f"{self.source}: image_id {reference} could be {stems[0]} or {stems[1]}; write "
                "each image_id as the file's stem, in quotes"
            )
        return stems[0] if stems else None
