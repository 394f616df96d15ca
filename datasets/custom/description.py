"""The YAML file that describes a dataset: ours, or the data.yaml of Ultralytics and Roboflow."""

from collections import Counter
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from datasets.custom.paths import SPLIT_NAMES, as_on_disk, split_named
from datasets.formats.yolo import read_class_names
from util.errors import UserError
from util.files import read_bytes
from util.report import InputReport

KEYS = (*SPLIT_NAMES, "path", "tasks", "superclasses", "names", "crowds")
OTHER_PROGRAMS_KEYS = ("nc", "roboflow", "kpt_shape", "flip_idx", "download", "channels")
VALUE_TYPES: dict[str, Any] = {"superclasses": dict, "crowds": str, "names": list | dict}
MAX_YAML_BYTES = 10**6


@dataclass
class Description:
    """Holds where a dataset keeps its splits, and what it says of its classes."""

    splits: dict[str, list[Path]]  # annotation files, lists, folders or images
    tasks: list[list[str]] = field(default_factory=list)
    superclasses: dict[str, list[str]] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)  # of YOLO's class numbers
    keypoints: bool = False  # follow each YOLO box
    crowds_are_objects: bool = False
    files: list[Path] = field(default_factory=list)  # the YAML files that said all this


class _Loader(yaml.BaseLoader):
    """Keeps every value as text, since a class may be called no, on or 007, and loses no key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = Counter(str(key.value) for key, _ in node.value)
        if twice := [key for key, count in keys.items() if count > 1]:
            raise yaml.YAMLError(f"it has the key {twice[0]!r} twice")
        return super().construct_mapping(node, deep)


def read_description(file: Path, report: InputReport) -> Description:
    """Reads a YAML file. The paths of its splits exist."""
    content: dict[str, Any] = {}
    splits: dict[str, list[str]] = {}
    for key, value in _load(file).items():
        if value in ("", "null", "~", [], {}):
            continue
        if split := split_named(key):
            splits.setdefault(split, []).extend(_texts(file, key, value))
        else:
            content[key.casefold()] = value
    for key in content:
        if key not in KEYS + OTHER_PROGRAMS_KEYS:
            _refuse_typo(file, key, content, set(KEYS) - content.keys() - splits.keys())
            report.add("YAML keys ignored", f"`{key}` in {file}")

    tasks, groups = content.get("tasks", []), content.get("superclasses", {})
    if not isinstance(tasks, list) or not all(isinstance(task, list) and task for task in tasks):
        raise UserError(f"{file}: `tasks` must hold a line such as `- [bolt, nut]` for each task")
    if not isinstance(groups, dict):
        raise UserError(f"{file}: `superclasses` must hold lines such as `fastener: [bolt, nut]`")
    if content.get("crowds", "ignore") not in ("ignore", "objects"):
        raise UserError(f"{file}: `crowds` must be ignore or objects")
    names = _class_names(file, content.get("names", []), report)
    if names and content.get("nc", str(len(names))) != str(len(names)):
        what = "YAML files whose `nc` is not the number of their `names`, read by the names"
        report.add(what, file, advice="a name too many or too few shifts the later classes")
    return Description(
        _located_splits(file, splits, content),
        [_texts(file, "tasks", task) for task in tasks],
        {group: _texts(file, "superclasses", members) for group, members in groups.items()},
        names,
        keypoints="kpt_shape" in content,
        crowds_are_objects=content.get("crowds") == "objects",
        files=[file],
    )


def _load(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_bytes(file, MAX_YAML_BYTES), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from error
        problem = " ".join(str(error).split())[:200]
        raise UserError(f"{file} is not valid YAML ({problem}); mend it") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold lines such as `train: <annotations>`")
    return content


def _texts(file: Path, key: str, value: Any) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, str) for item in values):
        raise UserError(f"{file}: `{key}` must hold names, or lists of them such as [a, b]")
    return values


def _refuse_typo(file: Path, key: str, content: dict[str, Any], missing: set[str]) -> None:
    """Raises if a key resembles a missing one and its value suits that one.

    Other programs add keys such as `task: detect`, which are no typos.
    """
    value = content[key]
    for meant in get_close_matches(key, missing):
        if meant in (*SPLIT_NAMES, "path") and isinstance(value, str):
            suits = any(path.exists() for path in _places(file, value, content))
        else:
            suits = isinstance(value, VALUE_TYPES.get(meant, list))
        if suits:
            raise UserError(
                f"{file} has the key {key!r} (did you mean {meant!r}?); correct or remove it"
            )


def _class_names(file: Path, names: Any, report: InputReport) -> dict[int, str]:
    if isinstance(names, str) and (file.parent / names).is_file():
        return read_class_names(file.parent / names, report)
    if not isinstance(names, dict):
        return dict(enumerate(_texts(file, "names", names)))
    if not all(map(str.isdecimal, names)):
        raise UserError(f"{file}: `names` must be a list, or hold lines such as `0: bolt`")
    return dict(zip(map(int, names), _texts(file, "names", list(names.values())), strict=True))


def _places(file: Path, written: str, content: dict[str, Any]) -> list[Path]:
    """Returns where a path may lie, the likeliest first.

    Roboflow writes ../test/images for a folder beside its file, and its Python package puts the
    export's name first.
    """
    path = Path(written.replace("\\", "/"))
    roots = [file.parent / root for root in _texts(file, "path", content.get("path", []))]
    places = [root / path for root in (*roots, file.parent)]
    if path.parts[:1] == ("..",):
        beside = file.parent.joinpath(*path.parts[1:])
        return [beside, *places] if "roboflow" in content else [*places, beside]
    if "roboflow" in content:
        places.append(file.parent.joinpath(*path.parts[-2:]))
    return places


def _located_splits(
    file: Path, splits: dict[str, list[str]], content: dict[str, Any]
) -> dict[str, list[Path]]:
    located: dict[str, list[Path]] = {}
    for split in SPLIT_NAMES:
        for written in splits.get(split, []):
            places = _places(file, written, content)
            found = next(filter(Path.exists, chain(places, map(as_on_disk, places))), None)
            # Roboflow names all three splits, whichever the export has.
            is_optional = "roboflow" in content and written.startswith("..") and split != "train"
            if found:
                located.setdefault(split, []).append(found)
            elif not is_optional:
                raise UserError(f"{file} names {written}, which does not exist; correct the path")
    return located
