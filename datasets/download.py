"""Checked downloads: the VOC and COCO archives, and the authors' image lists."""

import shutil
from contextlib import suppress
from fnmatch import fnmatch
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from tarfile import TarError
from typing import NamedTuple
from urllib.request import Request, urlopen
from zipfile import BadZipFile

from filelock import FileLock

from util.errors import UserError, first_line
from util.files import atomic_write, cache_folder, digest, file_digest
from util.process import progress

_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO = "https://s3.amazonaws.com/images.cocodataset.org"  # COCO's own name has no certificate
LISTS_URL = (
    "https://raw.githubusercontent.com/misraya/O1O/e7c7bd57d1d2a7d169030f40fe85d0a6af9855a1"
    "/data/OWOD/ImageSets"
)


class Archive(NamedTuple):
    url: str
    md5: str
    provides: str  # a pattern of paths under the data folder


ARCHIVES = (
    Archive(
        f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar",
        "c52e279531787c972589f7e41ab4ae64",
        "VOCdevkit/VOC2007/ImageSets/Main/trainval.txt",
    ),
    Archive(
        f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar",
        "b6e924de25625d8de591ea690078ad9f",
        "VOCdevkit/VOC2007/ImageSets/Main/test.txt",
    ),
    Archive(
        f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar",
        "6cd6e144f989b92b3379bac3b3de84fd",
        "VOCdevkit/VOC2012/ImageSets/Main/trainval.txt",
    ),
    Archive(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2", "coco/train2017"),
    Archive(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80", "coco/val2017"),
    Archive(
        f"{_COCO}/annotations/annotations_trainval2017.zip",
        "f4bbac642086de4f52a3fdda2de5fa2c",
        "coco/annotations/instances_*.json",
    ),
)


def _fetch(archive: Archive, partial: Path) -> None:
    """Goes on from what an interrupted call left, if the server allows."""
    have = partial.stat().st_size if partial.exists() else 0
    start = max(0, have - 1)  # a range must not be empty
    with urlopen(
        Request(archive.url, headers={"Range": f"bytes={start}-"}), timeout=60
    ) as response:
        start = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        size = response.length and start + response.length
        options = {"initial": start, "total": size, "unit": "B", "unit_scale": True}
        with partial.open("ab") as file, progress(None, partial.stem, **options) as bar:
            file.truncate(start)
            while chunk := response.read(2**20):
                bar.update(file.write(chunk))
    if size and partial.stat().st_size < size:
        raise OSError("the connection broke")
    if file_digest(partial, "md5") != archive.md5:
        partial.unlink()
        raise OSError("its checksum is wrong")


def download(root: Path, needed: str) -> None:
    """Fetch and unpack the archive that provides the path `needed`, unless that is done."""
    archive = next(item for item in ARCHIVES if fnmatch(needed, item.provides))
    file = root / ".downloads" / archive.url.rpartition("/")[2]
    if (root / needed).exists() and not file.exists():  # the archive stays until it is unpacked
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if (root / needed).exists() and not file.exists():  # another process did it
            return
        try:
            if not file.exists():
                _fetch(archive, partial := file.with_name(f"{file.name}.part"))
                partial.replace(file)
            if file.suffix == ".zip":
                shutil.unpack_archive(file, root / "coco")
            else:
                shutil.unpack_archive(file, root, filter="data")
        except (OSError, HTTPException, TarError, BadZipFile) as error:
            raise UserError(
                f"cannot download and unpack {archive.url} ({first_line(error)}); run again to go "
                f"on, or delete {file.parent} and unpack it yourself to give {root / needed}"
            ) from error
        file.unlink()


def official_list(name: str, expected_digest: str) -> list[str]:
    """One of the authors' lists of image ids, fetched once and checked by its set's digest."""
    path = cache_folder() / "lists" / name

    def checked(content: bytes) -> list[str]:
        ids = content.decode("utf-8-sig").split()
        if digest(sorted(set(ids))) != expected_digest:
            raise ValueError("it does not hold the published ids")
        return ids

    with suppress(OSError, ValueError):  # absent, or cut short
        return checked(path.read_bytes())
    try:
        with urlopen(f"{LISTS_URL}/{name}", timeout=30) as response:
            ids = checked(content := response.read())
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(
            f"cannot get the official list {LISTS_URL}/{name} ({first_line(error)}); "
            f"save it as {path}"
        ) from error
    with atomic_write(path) as file:
        file.write(content)
    return ids
