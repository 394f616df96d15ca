"""Where a user's dataset keeps its splits, and what its YAML file says of its classes."""

import re
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from datasets.custom.files import coco_files, files_in
from datasets.paths import as_on_disk, child
from util.errors import UserError, nearest
from util.files import read_bytes

SPELLINGS = {
    "train": ("train", "training", "train2017"),
    "val": ("val", "valid", "validation", "val2017"),
    "test": ("test", "testing"),
}
KEYS = ("train", "val", "test", "tasks", "superclasses", "names", "path")
MAX_YAML_BYTES = 10**6


@dataclass
class Layout:
    splits: dict[str, list[Path]]  # train, and perhaps val and test
    tasks: list[list[str]] = field(default_factory=list)
    superclasses: dict[str, list[str]] = field(default_factory=dict)
    yolo_names: dict[int, str] = field(default_factory=dict)
    keypoints: bool = False  # follow each YOLO box


def find_layout(path: Path, within: tuple[Path, ...] = ()) -> Layout:
    """`within` are the YAML files that have led here."""
    if path.suffix.lower() in (".yaml", ".yml"):
        if path.resolve() in within:
            raise UserError(f"{path} names itself as its training data; name the annotations")
        return _described(path, (*within, path.resolve()))
    if path.is_file():
        return Layout(_with_siblings(path) if path.suffix.lower() == ".json" else {"train": [path]})
    files = [
        f for f in files_in(path, ".yaml") + files_in(path, ".yml") if f.resolve() not in within
    ]
    files = [file for file in files if file.stem.casefold() in ("data", "dataset")] or (
        [] if within else files
    )
    if len(files) == 1:
        return find_layout(files[0], within)
    return Layout(_splits_of(path))


def _with_siblings(file: Path) -> dict[str, list[Path]]:
    """train/x.json goes with valid/x.json, and x_train.json with x_val.json."""
    splits = {"train": [file]}
    for split in ("val", "test"):
        for spelling in SPELLINGS[split]:
            other: Path | None = None
            if file.parent.name.casefold() in SPELLINGS["train"]:
                folder = child(file.parent.parent, spelling)
                other = folder and child(folder, file.name)
            elif "train" in file.name.casefold():
                other = child(file.parent, re.sub("train", spelling, file.name, flags=re.I))
            if other:
                splits.setdefault(split, [other])
    return splits


def _splits_of(folder: Path) -> dict[str, list[Path]]:
    sets = child(folder, "ImageSets") or (folder if child(folder, "obj.names") else None)  # CVAT
    if lists := sets and (child(sets, "Main") or sets):
        found = {name: child(lists, *(f"{s}.txt" for s in own)) for name, own in SPELLINGS.items()}
        both = child(lists, "trainval.txt")
        if both and (found["test"] or not found["train"]):
            found |= {"train": both, "val": None}
        if found["train"]:
            return {name: [path] for name, path in found.items() if path}
    if trained := [file for file in coco_files(folder) if "train" in file.name.casefold()]:
        return _with_siblings(trained[0])
    for root in filter(None, (folder, child(folder, "annotations"), child(folder, "images"))):
        found = {name: child(root, *spellings) for name, spellings in SPELLINGS.items()}
        if found["train"]:
            return {name: [path] for name, path in found.items() if path}
    return {"train": [folder]}


def _described(file: Path, within: tuple[Path, ...]) -> Layout:
    try:
        # This loader keeps every value as text: a class may be called no, on or 007.
        content = yaml.load(read_bytes(file, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())[:200]
        raise UserError(f"{file} is not valid YAML ({problem}); mend it") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold lines such as `train: <annotations>`")
    spelt = {spelling: name for name, own in SPELLINGS.items() for spelling in own}
    content = {
        spelt.get(key.casefold(), key.casefold()): value
        for key, value in content.items()
        if value not in ("", "null", "~", [], {})
    }
    for key in content.keys() - KEYS:  # other programs add keys of their own, so only typos count
        if hint := nearest(key, set(KEYS) - content.keys()):
            raise UserError(f"{file} has the key {key!r}{hint}; correct or remove it")
    if "train" not in content:
        raise UserError(f"{file} has no `train:`; add the path of the training annotations")

    def texts(key: str, value: Any) -> list[str]:
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, list) or not all(isinstance(v, str) for v in values):
            raise UserError(f"{file}: `{key}` must hold names, or lists of them such as [a, b]")
        return values

    def locate(key: str, written: str) -> list[Path]:
        """Roboflow writes ../test/images for a folder beside its file, even if there is none, and
        its Python package puts the export's own name first."""
        path = Path(written.replace("\\", "/"))
        is_roboflows = "roboflow" in content and path.parts[:1] == ("..",)
        roots = [file.parent / root for root in texts("path", content.get("path", []))]
        paths = [root / path for root in (*roots, file.parent)]
        if path.parts[:1] == ("..",):
            paths.insert(0 if is_roboflows else len(paths), file.parent.joinpath(*path.parts[1:]))
        elif "roboflow" in content:
            paths.append(file.parent.joinpath(*path.parts[-2:]))
        if found := next(filter(Path.exists, chain(paths, map(as_on_disk, paths))), None):
            return [found]
        if key == "train" or not is_roboflows:
            raise UserError(f"{file} names {written}, which does not exist; correct the path")
        return []

    splits = {
        key: found
        for key in SPELLINGS
        if (found := [p for text in texts(key, content.get(key, [])) for p in locate(key, text)])
    }
    inner = Layout({})
    if len(splits["train"]) == 1:  # it may be a whole dataset, to which this file adds tasks
        inner = find_layout(splits.pop("train")[0], within)
    tasks, groups, names = (content.get(key, []) for key in ("tasks", "superclasses", "names"))
    if not isinstance(tasks, list) or not all(isinstance(task, list) and task for task in tasks):
        raise UserError(f"{file}: `tasks` must hold a line such as `- [bolt, nut]` for each task")
    if groups and not isinstance(groups, dict):
        raise UserError(f"{file}: `superclasses` must hold lines such as `fastener: [bolt, nut]`")
    if not isinstance(names, dict):
        names = {str(number): name for number, name in enumerate(texts("names", names))}
    if not all(map(str.isdecimal, names)):
        raise UserError(f"{file}: `names` must be a list, or hold lines such as `0: bolt`")
    return Layout(
        inner.splits | splits,
        [texts("tasks", task) for task in tasks],
        {group: texts("superclasses", members) for group, members in dict(groups).items()},
        dict(zip(map(int, names), texts("names", list(names.values())), strict=True))
        or inner.yolo_names,
        "kpt_shape" in content or inner.keypoints,
    )
