"""Finding the files and images under a folder, and giving each an id."""

import mimetypes
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image

from util.images import image_formats, is_thumbnail
from util.outputs import is_output, outputs_in
from util.report import InputReport

CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")  # no text file holds one
SKIPPED_OUTPUTS = "files and folders skipped because oddspot wrote them"


def files_under(folder: Path, report: InputReport | None = None) -> list[Path]:
    """Returns the files at any depth, sorted, without hidden ones and without our own outputs.

    Linked folders are followed, unless they lead back up. A folder is listed only once, under its
    real name if that lies in `folder` too. Broken links and folders that cannot be listed are
    returned as files, so that the caller can name them.
    """
    report = InputReport() if report is None else report
    files: list[str] = []
    visited: set[Path] = set()
    pending = deque([folder] if folder.is_dir() else [])
    while pending:
        current = pending.popleft()
        if current.resolve() in visited:
            report.add("linked folders skipped because they repeat another", current)
            continue
        visited.add(current.resolve())
        try:
            entries = _users_entries(current, report)
        except PermissionError:
            files.append(str(current))
            continue
        for entry in entries:
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.appendleft(Path(entry.path))
                elif entry.is_file():
                    files.append(entry.path)
            elif not (link := Path(entry.path)).is_dir():
                files.append(entry.path)
            elif _leads_up(link, (current, folder)):
                report.add("linked folders skipped because they lead back up", link)
            elif is_output(link):
                report.add(SKIPPED_OUTPUTS, link)
            else:
                pending.append(link)  # after every real folder
    files.sort(key=lambda file: file.split(os.sep))  # noqa: PTH206 - as paths sort, but faster
    return [Path(file) for file in files]


def _users_entries(folder: Path, report: InputReport) -> list[os.DirEntry[str]]:
    """Lists a folder without hidden entries and without what a command wrote there."""
    with os.scandir(folder) as listing:
        entries = {entry.name: entry for entry in listing}
    outputs = outputs_in(folder, entries)
    for name in sorted(outputs):
        report.add(SKIPPED_OUTPUTS, folder / name)
    return [entries[name] for name in sorted(entries) if name[0] != "." and name not in outputs]


def _leads_up(link: Path, folders: Iterable[Path]) -> bool:
    return any(folder.resolve().is_relative_to(link.resolve()) for folder in folders)


@cache
def image_suffixes() -> tuple[str, ...]:
    """Returns the suffixes, in lower case, of the formats that Pillow reads."""
    formats = Image.registered_extensions()
    return tuple(suffix for suffix in formats if formats[suffix] in image_formats())


@cache
def _media_types() -> dict[str, str]:
    return mimetypes.MimeTypes().types_map[True]  # Python's table, the same on every system


def media_type(path: Path) -> str:
    """Returns the MIME type that a file's suffix stands for, such as "text/xml", or ""."""
    return _media_types().get(path.suffix.lower(), "")


def may_hold_pixels(path: Path) -> bool:
    """Tells cheaply whether a file is worth offering to Pillow or PyAV: text and labels are not."""
    kind = media_type(path)
    if kind.startswith("text/") or kind.endswith(("json", "xml")) or not path.is_file():
        return False
    with suppress(OSError), path.open("rb", buffering=0) as file:
        head = file.read(1024)
        is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]  # the last may be cut
        return not head or not is_utf8 or bool(CONTROL_BYTES.search(head))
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
        with Image.open(path, formats=_formats_with_signatures()) as image:
            return not is_thumbnail(image)  # which is all that Pillow sees of a camera's raw file
    except Exception as error:  # Pillow raises many kinds on bytes that only begin like an image
        return isinstance(error, Image.DecompressionBombError)


@cache
def _formats_with_signatures() -> tuple[str, ...]:
    return tuple(name for name in image_formats() if Image.OPEN[name][1] is not None)


def find_images(folder: Path, report: InputReport | None = None) -> list[Path]:
    """Returns the images among `files_under(folder)`."""
    return [path for path in files_under(folder, report) if is_image(path)]


def relative_names(paths: Sequence[Path]) -> list[Path]:
    """Returns each absolute path from the deepest folder that holds them all."""
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common) for path in paths]


def distinct_ids(paths: Sequence[Path]) -> list[str]:
    """Returns the stems of distinct absolute paths, with folder and suffix where they collide."""
    names = relative_names(paths)
    ids = [name.stem for name in names]
    for longer_names in ([name.with_suffix("") for name in names], names):
        uses = Counter(map(str.casefold, ids))  # some file systems ignore case
        ids = [
            image_id if uses[image_id.casefold()] == 1 else name.as_posix()
            for image_id, name in zip(ids, longer_names, strict=True)
        ]
    return ids
