"""Keeps absolute paths out of a run's files, so that the run can be moved and shared.

A checkpoint stores each path relative to its own folder. To find the file again after the run alone
has moved, the user's cache remembers the absolute path under a key that the checkpoint holds.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from util.errors import UserError
from util.files import atomic_write, cache_folder, digest

Locations = dict[str, dict[str, Any]]  # for each relative path, the other ways to find its file

PATH_PAIR = re.compile(r"(?<=\.json)=")  # as in --ood-sets FILE=IMAGES


def make_relative(content: Any, folder: Path) -> tuple[Any, Locations]:
    """Returns `content` with its absolute paths made relative to `folder`, and their locations."""
    locations: Locations = {}

    @cache
    def relative(text: str) -> str:
        path = Path(text)
        if not path.is_absolute():
            return text
        key = digest([os.fsencode(path)])
        with suppress(UserError), atomic_write(_remembered(key)) as file:  # it may be read-only
            file.write(os.fsencode(path))
        stored = _nearby(path, folder) or f"{key}/{path.name}"
        locations[stored] = {"key": key, "from_working_folder": _nearby(path, Path.cwd())}
        return stored

    return _map_paths(content, relative), locations


def make_absolute(content: Any, folder: Path, locations: Locations) -> Any:
    """Undoes `make_relative`, for a file that now lies in `folder`."""

    @cache
    def absolute(text: str) -> str:
        if text not in locations:
            return text
        candidates = [folder.resolve() / text]
        if from_working_folder := locations[text]["from_working_folder"]:
            candidates.append(Path.cwd() / from_working_folder)
        with suppress(OSError):  # the run was trained elsewhere
            remembered = _remembered(locations[text]["key"]).read_bytes()
            candidates.insert(0, Path(os.fsdecode(remembered)))
        paths = [os.path.normpath(candidate) for candidate in candidates]
        return next(filter(os.path.exists, paths), paths[0])

    return _map_paths(content, absolute)


def names_only(record: dict[str, Any]) -> dict[str, Any]:
    """Returns nested dictionaries with each absolute path cut down to its last part."""

    def shorten(value: Any) -> Any:
        if isinstance(value, str) and Path(value).is_absolute():
            return Path(value).name
        return names_only(value) if isinstance(value, dict) else value

    return {key: shorten(value) for key, value in record.items()}


def _remembered(key: str) -> Path:
    return cache_folder() / "locations-v1" / f"{digest([key])}.txt"


def _nearby(path: Path, folder: Path) -> str | None:
    """Returns `path` relative to `folder`, unless that spells out the home or the whole path."""
    path, folder = path.resolve(), folder.resolve()
    common = next(filter(path.is_relative_to, (folder, *folder.parents)), None)
    if common is None or common == common.parent:
        return None
    if path.is_relative_to(Path.home()) and not common.is_relative_to(Path.home()):
        return None
    return os.path.relpath(path, folder)


def _map_paths(content: Any, convert: Callable[[str], str]) -> Any:
    """Applies `convert` to every string in nested dictionaries and lists."""
    if isinstance(content, dict):
        return {key: _map_paths(value, convert) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_map_paths(item, convert) for item in content]
    if isinstance(content, str):
        return "=".join(map(convert, PATH_PAIR.split(content)))
    return content
