"""Finding images and videos, and giving each an id."""

import mimetypes
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from util.errors import UserError
from util.images import image_formats
from util.outputs import is_output, outputs_in

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".tif", ".tiff", ".webp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")
CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")  # no text file holds one


def files_under(folder: Path) -> list[Path]:
    """Returns the files at any depth, sorted, without hidden ones and without our own outputs.

    Linked folders are followed, unless they lead back up. A folder is listed only once, under
    its real name if that lies in `folder` too.
    """
    if not folder.is_dir():
        return []
    files: list[str] = []
    visited: set[str] = set()
    pending = deque([str(folder)])
    while pending:
        current = pending.popleft()
        if (real := os.path.realpath(current)) in visited:
            continue
        visited.add(real)
        for entry in _entries(current):
            if not entry.is_dir():
                if entry.is_file() or entry.is_symlink():  # a broken link is named when it is read
                    files.append(entry.path)
            elif not entry.is_symlink():
                pending.appendleft(entry.path)
            elif not _leads_up(entry.path, (real, folder)) and not is_output(Path(entry.path)):
                pending.append(entry.path)  # after every real folder
    return [Path(file) for file in sorted(files, key=lambda file: file.split(os.sep))]  # noqa: PTH206


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    outputs = outputs_in(Path(folder), entries)
    return (entries[name] for name in sorted(entries) if name[0] != "." and name not in outputs)


def _leads_up(link: str, folders: Sequence[str | Path]) -> bool:
    target = Path(link).resolve()
    return any(Path(folder).resolve().is_relative_to(target) for folder in folders)


@cache
def image_suffixes() -> tuple[str, ...]:
    """Returns the suffixes, in lower case, of the formats that Pillow reads."""
    formats = Image.registered_extensions()
    return tuple(suffix for suffix in formats if formats[suffix] in image_formats())


@cache
def media_type(suffix: str) -> str:
    """Returns the MIME type that a suffix stands for, such as "text/xml", or ""."""
    return mimetypes.MimeTypes().types_map[True].get(suffix, "")  # the same on every system


def may_hold_pixels(path: Path) -> bool:
    """Tells cheaply whether a file is worth offering to Pillow or PyAV: text and labels are not."""
    kind = media_type(path.suffix.lower())
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        return False
    with suppress(OSError), path.open("rb", buffering=0) as file:
        head = file.read(1024)
        return bool(CONTROL_BYTES.search(head)) or "\ufffd" in head.decode(errors="replace")[:-1]
    return False


def is_image(path: Path) -> bool:
    """Tells whether Pillow reads files with this suffix, or recognises this file's content.

    A suffix is trusted without opening the file. That keeps large folders fast, and lets the
    reader name a damaged image, which would otherwise be passed over.
    """
    if path.suffix.lower() in image_suffixes():
        return True
    if not may_hold_pixels(path):
        return False
    try:
        with Image.open(path, formats=image_formats()):
            return True
    except Image.DecompressionBombError:
        return True
    except (UnidentifiedImageError, OSError, ValueError):
        return False


def find_images(folder: Path) -> list[Path]:
    """Returns the images among `files_under(folder)`."""
    return [path for path in files_under(folder) if is_image(path)]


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
