"""Finding a file whose name another system wrote: in another case, accent form or folder."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from util.structures import name_key


@lru_cache(maxsize=64)
def _listing(folder: Path, modified: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for path in sorted(folder.iterdir()):
        names.setdefault(name_key(path.name), []).append(path.name)
    return names


def child(folder: Path, *names: str) -> Path | None:
    """The first of these that the folder has: as it is spelt, or in just one other way."""
    present = _listing(folder.absolute(), folder.stat().st_mtime_ns) if folder.is_dir() else {}
    for name in names:
        alike = present.get(name_key(name), [])
        if len(alike) == 1 or (folder / name).exists():
            return folder / (alike[0] if len(alike) == 1 else name)
    return None


def as_on_disk(path: Path) -> Path:
    """Unchanged if it exists, or if nothing like it does."""
    if path.exists() or path.parent == path:
        return path
    return child(as_on_disk(path.parent), path.name) or path


def located(written: str, folders: Sequence[Path]) -> Path:
    """Some programs write a path of the labeller's own computer, so its end is enough."""
    path = Path(written.replace("\\", "/"))
    if path.is_absolute() and path.is_file():
        return path
    tails = (
        spelt(folder.joinpath(*path.parts[start:]))
        for spelt in (Path, as_on_disk)
        for start in range(len(path.parts))
        for folder in folders
    )
    return next(filter(Path.is_file, tails), folders[0] / path)
