"""The folder that `predict.py` writes to, which holds one call's results at a time.

A hidden list records each file that was written, with its digest. The next call deletes those files
alone, and refuses the folder if the user has edited one.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.discovery.page import GROUPS, PAGE, retire_page
from util.errors import UserError
from util.files import digest, file_digest, read_json, write_text
from util.outputs import foreign_file_error, is_drawing, outputs_in

DETECTIONS, DRAWN, NOT_DONE = "detections.json", "drawn", "not_done.txt"
RETIRED_PAGES = f"discover-{'[0-9a-f]' * 8}.html"
FILE_LIST = ".oddspot-files.jsonl"
MAX_NAME_BYTES = 255  # on every common file system

Stamp = tuple[int, str] | None  # a file's modification time and digest; None if it is not known


class OutputFolder:
    """Tells the files that an earlier call wrote from all others, and records this call's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.claimed = outputs_in(path)
        if not (path / FILE_LIST).exists():
            lines = [json.dumps(entry) + "\n" for entry in self._unlisted().items()]
            write_text(path / FILE_LIST, "".join(lines))
        self.earlier = self._read_list()

    def require_replaceable(self) -> None:
        """Raises if an earlier result was edited, or the user has put a file in its place."""
        for name in (DETECTIONS, NOT_DONE, GROUPS):
            if name in self.claimed and name not in self.earlier:
                raise foreign_file_error(self.path / name)
        for name, stamp in self.earlier.items():
            if _is_edited(self.path / name, stamp):
                raise UserError(
                    f"{self.path / name} has been edited since predict.py wrote it, and would be "
                    "deleted; move it, or choose another --output"
                )

    def clear(self) -> None:
        """Deletes the earlier results. The page is renamed, and the images that it names stay."""
        if PAGE in self.claimed:
            retire_page(self.path)
        for name in self.earlier:
            (self.path / name).unlink(missing_ok=True)
        folders = {folder for name in self.earlier for folder in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it holds a file of the user's
                (self.path / folder).rmdir()
        (self.path / FILE_LIST).write_bytes(b"")

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields the path at which to write a new file, and records that it is ours."""
        path = self.path / name
        if os.path.lexists(path):
            raise foreign_file_error(path)
        self._record(name, None)  # first, in case the process is killed
        yield path
        if path.exists():
            self._record(name, (path.stat().st_mtime_ns, file_digest(path)))

    def move(self, name: str, new_name: str) -> None:
        """Renames a file that this call wrote."""
        with self.writing(new_name) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(path)

    def _record(self, name: str, stamp: Stamp) -> None:
        with (self.path / FILE_LIST).open("a", encoding="ascii") as file:
            file.write(json.dumps([name, stamp]) + "\n")

    def _read_list(self) -> dict[str, Stamp]:
        stamps: dict[str, Stamp] = {}
        for line in (self.path / FILE_LIST).read_bytes().splitlines():
            with suppress(ValueError, TypeError, IndexError):  # a line that a power cut left short
                name, stamp = json.loads(line)
                if Path(name).parts[0] in self.claimed and ".." not in Path(name).parts:
                    stamps[name] = (stamp[0], stamp[1]) if stamp else None
        return stamps

    def _unlisted(self) -> dict[str, Stamp]:
        """Returns the files of version 0.1, which kept no list."""
        stamps: dict[str, Stamp] = {DETECTIONS: None} if DETECTIONS in self.claimed else {}
        for path in (self.path / DRAWN).rglob("*") if DRAWN in self.claimed else ():
            if is_drawing(path):
                stamps[path.relative_to(self.path).as_posix()] = None
        if GROUPS in self.claimed:
            stamps[GROUPS] = None if _is_unnamed(self.path / GROUPS) else (0, "edited")
        return stamps


def _is_unnamed(groups: Path) -> bool:
    """Tells whether a file of discovered groups still has the names that it was written with."""
    with suppress(UserError, KeyError, TypeError):
        names = [category["name"] for category in read_json(groups)["categories"]]
        return all(re.fullmatch(r"group \d+|ungrouped", name) for name in names)
    return False


def _is_edited(path: Path, stamp: Stamp) -> bool:
    if stamp is None or not path.exists():
        return False
    modified, content = stamp
    return path.stat().st_mtime_ns != modified and file_digest(path) != content


def file_name(stem: str, suffix: str) -> str:
    """Returns `stem` with the suffix, cut to a length that a file system takes if it must be."""
    folder, separator, name = stem.rpartition("/")
    if len(os.fsencode(name + suffix)) > MAX_NAME_BYTES:
        name = f"{os.fsencode(name)[:200].decode(errors='ignore')}-{digest([name])}"
    return folder + separator + name + suffix
