"""Finding images and videos, and giving each an id."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from util.errors import UserError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".tif", ".tiff", ".webp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")


def images_under(folder: Path, suffixes: Sequence[str] = IMAGE_SUFFIXES) -> list[Path]:
    """At any depth, without hidden files and folders."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _relative(paths: Sequence[Path]) -> list[Path]:
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common) for path in paths]


def distinct_ids(paths: Sequence[Path]) -> list[str]:
    """The stems of distinct absolute paths, made longer only where they collide."""
    names = _relative(paths)
    ids = [name.stem for name in names]
    for longer in ([name.with_suffix("") for name in names], names):
        uses = Counter(map(str.casefold, ids))  # some file systems ignore case
        ids = [
            i if uses[i.casefold()] == 1 else n.as_posix() for i, n in zip(ids, longer, strict=True)
        ]
    return ids


def find_inputs(inputs: Sequence[Path], skipped: Sequence[Path]) -> list[tuple[str, str, Path]]:
    """Each image's and video's id, file name and path. `skipped` are folders that we write."""
    paths: dict[Path, None] = {}
    skipped = [folder.resolve() for folder in skipped]
    for given in inputs:
        if not given.exists():
            raise UserError(f"{given} does not exist; check the path")
        if any(map(given.resolve().is_relative_to, skipped)):
            raise UserError(f"{given} would be overwritten; choose another --output")
        root = Path(os.path.abspath(given))  # noqa: PTH100 - a link keeps its own name
        # An iPhone's format is listed so that it is named as unreadable, not passed over.
        found = images_under(root, (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".heic"))
        found = [p for p in found if not any(map(p.parent.resolve().is_relative_to, skipped))]
        if root.is_dir() and not found:
            suffixes = " ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
            raise UserError(f"{given} holds no images or videos ({suffixes}); check the path")
        paths |= dict.fromkeys(found or [root])
    names = map(Path.as_posix, _relative(list(paths)))
    return list(zip(distinct_ids(list(paths)), names, paths, strict=True))
