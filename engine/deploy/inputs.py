"""Finding the images and videos among the paths that `predict.py` is given. Needs no torch."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from util.errors import UserError
from util.image_files import (
    SKIPPED_OUTPUTS,
    distinct_ids,
    files_under,
    image_suffixes,
    is_image,
    may_hold_pixels,
    media_type,
    relative_names,
)
from util.images import Frame, read_image_frames
from util.outputs import outputs_among
from util.process import progress
from util.report import InputReport

# Probing takes milliseconds, so a suffix such as .npy is given up after this many files in a row.
MAX_MISSES = 200


class Input(NamedTuple):
    """Describes one file to detect objects in."""

    id: str
    name: str  # its path from the folder that holds all inputs
    path: Path
    is_video: bool

    def frames(self, every: int) -> Iterator[Frame]:
        """Yields the file's one image, or every Nth of its frames or pages."""
        if not self.is_video:
            yield from read_image_frames(self.path, every)
            return
        from util.video import frame_count, read_frames  # PyAV is slow to import

        count = frame_count(self.path)
        total = count and len(range(0, count, every))
        yield from progress(read_frames(self.path, every), self.name, total=total, leave=False)


def find_inputs(given: Sequence[Path], report: InputReport) -> list[Input]:
    """Returns the given files and the images and videos under the given folders, once each."""
    is_video: dict[Path, bool] = {}
    if missing := [path for path in given if not path.exists()]:
        raise UserError(f"{missing[0]} does not exist; check the path")
    outputs = outputs_among(given)
    for path in given:
        root = Path(os.path.abspath(path))  # noqa: PTH100 - a link keeps its name
        if path in outputs:
            report.add(SKIPPED_OUTPUTS, path)
        elif root.is_dir():
            is_video |= _media_under(root, report)
        else:
            is_video[root] = _is_video(root, Counter())
    if not is_video:
        raise UserError(
            f"{given[0]} holds only what oddspot wrote, which is never taken as input; pass the "
            "original images"
        )
    paths = list(is_video)
    names = [name.as_posix() for name in relative_names(paths)]
    ids = distinct_ids(paths)
    # The frames of clip.mp4 are clip#0, clip#1 and so on, unless a file has such an id.
    taken = {image_id.rpartition("#")[0].casefold() for image_id in ids}
    return [
        Input(name if image_id.casefold() in taken else image_id, name, path, is_video[path])
        for image_id, name, path in zip(ids, names, paths, strict=True)
    ]


def _media_under(folder: Path, report: InputReport) -> dict[Path, bool]:
    """Returns each image and video under a folder, with whether it is a video."""
    is_video: dict[Path, bool] = {}
    local = InputReport()
    misses: Counter[str] = Counter()
    for path in files_under(folder, local):
        if _is_video(path, misses):
            is_video[path] = True
        elif is_image(path) or _is_unreadable(path):
            is_video[path] = False
        else:
            local.add("files skipped because they are neither images nor videos", path)
    if not is_video and SKIPPED_OUTPUTS not in local.counts():
        raise UserError(f"{folder} holds no images or videos; check the path")
    report.extend(local)
    return is_video


def _is_video(path: Path, misses: Counter[str]) -> bool:
    """Tells whether PyAV is to read a file. `misses` counts each suffix's other files in a row."""
    kind = media_type(path)
    # PyAV opens an iPhone's HEIC image too, but gives one tile of it.
    if path.suffix.lower() in image_suffixes() or kind.startswith("image/"):
        return False
    if not kind.startswith("video/") and not may_hold_pixels(path):
        return False
    from util.video import has_video_suffix, is_video  # PyAV is slow to import

    if has_video_suffix(path):  # even if it begins like an image, as Motion JPEG does
        return is_video(path)
    if misses[path.suffix] >= MAX_MISSES or is_image(path):
        return False
    found = is_video(path)
    misses[path.suffix] = 0 if found or not path.suffix else misses[path.suffix] + 1
    return found


def _is_unreadable(path: Path) -> bool:
    """Tells whether images are lost with this entry, so that it must be named as an error."""
    if path.is_dir() or not os.access(path, os.R_OK):  # a closed folder or file, or a broken link
        return not media_type(path).startswith("text/")
    return media_type(path).startswith("image/") and may_hold_pixels(path)
