"""Finding a file whose name another system wrote: in another case, accent form or folder."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath

from util.image_files import image_suffixes
from util.outputs import outputs_in
from util.structures import name_key

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def split_named(name: str) -> str | None:
    """Returns the split that a name such as Train, valid or val2017 stands for."""
    word = re.sub(r"[ _-]?\d+$", "", name).casefold()
    return next((split for split, words in SPLIT_NAMES.items() if word in words), None)


class Listing:
    """Holds the names in one folder, without hidden ones and without our outputs."""

    def __init__(self, folder: Path) -> None:
        is_listable = folder.is_dir() and os.access(folder, os.R_OK)  # a parent may not be
        names = sorted(os.listdir(folder)) if is_listable else []  # noqa: PTH208 - faster
        outputs = outputs_in(folder, names)
        self.names = dict.fromkeys(n for n in names if n[0] != "." and n not in outputs)
        self._spellings: dict[str, list[str]] = {}
        for name in self.names:
            self._spellings.setdefault(name_key(name), []).append(name)

    def find(self, name: str) -> str | None:
        """Returns the name as it is spelt here: exactly, or in just one other way."""
        if name in self.names:
            return name
        spellings = self._spellings.get(name_key(name), [])
        return spellings[0] if len(spellings) == 1 else None

    def find_image(self, name: str) -> str | None:
        """Finds a name that may lack its suffix, as those of CVAT's video frames do."""
        suffixes = [""] if name.lower().endswith(image_suffixes()) else ["", *image_suffixes()]
        return next(filter(None, (self.find(name + suffix) for suffix in suffixes)), None)


@lru_cache(maxsize=64)
def _listing(folder: Path, modified: int) -> Listing:
    return Listing(folder)


def listing(folder: Path) -> Listing:
    """Returns a folder's names, which are read again only if the folder has changed."""
    return _listing(folder.absolute(), folder.stat().st_mtime_ns if folder.is_dir() else 0)


def child(folder: Path, *names: str) -> Path | None:
    """Returns the first of these that the folder has, however it spells it."""
    found = next(filter(None, map(listing(folder).find, names)), None)
    return folder / found if found else None


def files_in(folder: Path | None, *suffixes: str) -> list[Path]:
    """Returns the files directly in a folder that have one of these suffixes."""
    if folder is None:
        return []
    return [folder / name for name in listing(folder).names if name.lower().endswith(suffixes)]


def subfolders(folder: Path) -> list[Path]:
    """Returns the folders directly in a folder, without the one that macOS adds to archives."""
    paths = (folder / name for name in listing(folder).names if name != "__MACOSX")
    return [path for path in paths if path.suffix.lower() not in image_suffixes() and path.is_dir()]


def as_on_disk(path: Path) -> Path:
    """Returns the path as it is spelt on disk, or unchanged if nothing like it exists."""
    if path.exists() or path.parent == path:
        return path
    return child(as_on_disk(path.parent), path.name) or path


def locate(written: Sequence[str], bases: Sequence[Path], exact: bool = False) -> list[Path | None]:
    """Returns the image that each written path names, or None where it is missing.

    Relative paths start at one of `bases`. Some programs write paths of the labeller's computer,
    so unless `exact`, the end of a path is enough. All the images of one written folder must then
    lie in one real folder, so that a missing image is never replaced by another of its name.
    """
    rows_of: dict[str, list[int]] = {}
    names = []
    for row, path in enumerate(written):
        folder, slash, name = path.replace("\\", "/").rpartition("/")
        rows_of.setdefault(folder + slash, []).append(row)
        names.append(name)
    # If an absolute folder is here, the paths are this computer's.
    exact = exact or any(len(f) > 1 and f[0] == "/" and Path(f).is_dir() for f in rows_of)

    found: list[Path | None] = [None] * len(written)
    for folder, rows in rows_of.items():
        most = 0
        for candidate in _candidate_folders(PurePosixPath(folder), bases, exact):
            present = listing(candidate)
            spelt = [present.find_image(names[row]) for row in rows]
            if (count := sum(map(bool, spelt))) > most:
                most = count
                for row, spelling in zip(rows, spelt, strict=True):
                    found[row] = candidate / spelling if spelling else None
            if most == len(rows):
                break
    return found


def _candidate_folders(
    written: PurePosixPath, bases: Sequence[Path], exact: bool
) -> Iterator[Path]:
    """Yields the folders that a written one may stand for, the most literal first."""
    for start in range(len(written.parts) + 1):
        folders = (as_on_disk(base.joinpath(*written.parts[start:])) for base in bases)
        present = [folder for folder in dict.fromkeys(folders) if folder.is_dir()]
        yield from present
        if exact or any(map(_holds_images, present)):  # it is here, so what it lacks is missing
            return


def _holds_images(folder: Path) -> bool:
    return any(name.lower().endswith(image_suffixes()) for name in listing(folder).names)
