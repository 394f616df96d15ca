"""Checks for free disk space before work that would run out of it."""

import shutil
from pathlib import Path

from util.errors import UserError
from util.files import cache_folder


def format_size(size: float) -> str:
    """Returns a number of bytes as text, such as "19.3 GB" or "250 MB"."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def require_space(folder: Path, size: float, what: str) -> None:
    """Raises unless the disk of `folder`, which need not exist yet, has `size` bytes free."""
    absolute = folder.absolute()
    existing = next(path for path in (absolute, *absolute.parents) if path.exists())
    if (free := shutil.disk_usage(existing).free) < size:
        choose = "set ODDSPOT_CACHE to" if folder.is_relative_to(cache_folder()) else "choose"
        raise UserError(
            f"{folder} needs {format_size(size)} for {what}, and its disk has {format_size(free)} "
            f"free; free some space or {choose} another folder"
        )
