"""The classes of a user's dataset: which names are one class, and in which task each comes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from datasets.custom.description import Description
from util.errors import UserError, nearest
from util.report import InputReport
from util.structures import UNGROUPED, UNKNOWN, ClassSplit, name_key, name_spelling


class CategoryIndex:
    """Lists the classes met so far. Each keeps its first spelling, id and supercategory."""

    def __init__(self, report: InputReport) -> None:
        self.report = report
        self.names: list[str] = []
        self.ids: dict[int, int] = {}
        self.supercategories: dict[int, str] = {}
        self._by_spelling: dict[str, int] = {}
        self._by_key: dict[str, int] = {}

    def find(self, name: str) -> int | None:
        """Returns the label of a name, in its exact spelling or else in any."""
        return self._by_spelling.get(name_spelling(name), self._by_key.get(name_key(name)))

    def label(self, name: str, source: object) -> int:
        """Returns the label of a name that was typed freely, so that Dog and dog are one class."""
        label = self.find(name)
        if label is None:
            return self._add(name)
        if name_spelling(name) not in self._by_spelling:
            self._by_spelling[name_spelling(name)] = label
            self.report.add(
                "other spellings of a class name, merged",
                f"{name.strip()!r} into {self.names[label]!r}, in {source}",
                advice="if they are two classes, list both under `names:` in a YAML file",
            )
        return label

    def labels(self, names: Sequence[str], source: object) -> list[int]:
        """Returns the labels of one list's names. There, k and K are two classes."""
        spellings = dict.fromkeys(map(name_spelling, names))
        uses = Counter(map(name_key, spellings))
        present = set(map(name_spelling, self.names))
        for name in names:
            if uses[name_key(name)] > 1 and name_spelling(name) not in present:
                self._add(name)
                present.add(name_spelling(name))
        return [self.label(name, source) for name in names]

    def set_ids(self, used: Iterable[tuple[int, int | None, str]], source: Path) -> None:
        """Takes the label, id and supercategory of each category that has boxes in one file."""
        seen = set()
        for label, number, supercategory in used:
            if label in seen:
                place = f"{self.names[label]!r} in {source}"
                self.report.add("categories that repeat another's name, merged", place)
            seen.add(label)
            if number is not None:
                self.ids.setdefault(label, number)
            self.supercategories.setdefault(label, supercategory)

    def in_order(self, labels: Iterable[int]) -> list[int]:
        """Returns the labels that are classes, by id and then by name. Unknown is no class."""
        classes = (label for label in set(labels) if name_key(self.names[label]) != UNKNOWN)
        return sorted(classes, key=lambda label: (self.ids.get(label, 0), self.names[label]))

    def _add(self, name: str) -> int:
        label = len(self.names)
        self.names.append(" ".join(name.split()))
        self._by_spelling[name_spelling(name)] = label
        self._by_key.setdefault(name_key(name), label)
        return label


def plan_classes(
    categories: CategoryIndex,
    description: Description,
    trained: list[int],
    present: list[int],
    path: Path,
) -> ClassSplit:
    """Returns the planned tasks' classes and then, as one more task, the others of `present`.
    Only the labels in `trained` can be planned, and without a plan they are task 1."""
    names = categories.names

    def find(name: str) -> int:
        label = categories.find(name)
        if label not in present:  # an empty parent category may have the very spelling
            label = next((i for i in present if name_key(names[i]) == name_key(name)), None)
        if label is None:
            hint = nearest(name, [name_key(names[i]) for i in present])
            raise UserError(
                f"{path} names the class {name!r}, which has no box{hint}; correct or remove the "
                "name"
            )
        return label

    tasks = [list(map(find, task)) for task in description.tasks] or [trained]
    planned = list(chain(*tasks))
    groups = [
        (find(name), group)
        for group, members in description.superclasses.items()
        for name in members
    ]
    for key, labels in (("tasks", planned), ("superclasses", [label for label, _ in groups])):
        if twice := [label for label, count in Counter(labels).items() if count > 1]:
            raise UserError(f"{path} names {names[twice[0]]!r} twice under {key}; keep one")
    if unseen := [label for label in planned if label not in trained]:
        raise UserError(
            f"{path}: no training image shows {names[unseen[0]]!r}; add one, or take it out of "
            "the tasks"
        )

    group_of = dict(groups)
    given = {categories.supercategories.get(label, "") for label in tasks[0]}
    divides_classes = 1 < len(given) < len(tasks[0]) and not given & {"", "none"}
    if not groups and divides_classes:
        group_of = categories.supercategories
    order = planned + [label for label in present if label not in planned]
    ids = [categories.ids.get(label, index) for index, label in enumerate(order)]
    if shared := [number for number, count in Counter(ids).items() if count > 1]:
        what = "category ids that two classes share, so that detections number the classes from 0"
        categories.report.add(what, shared[0], len(shared))
    return ClassSplit(
        tuple(names[label] for label in order),
        tuple(group_of.get(label, UNGROUPED) for label in order),
        (*map(len, tasks), len(order) - len(planned)),
        ids=() if shared else tuple(ids),
    )
