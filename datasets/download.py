"""Downloads and checks the VOC and COCO archives, and the authors' image lists."""

import filecmp
import hashlib
import shutil
import tarfile
import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from zipfile import BadZipFile, ZipFile

from filelock import FileLock
from tqdm import tqdm

from util.disk import require_space
from util.errors import UserError, first_line
from util.files import atomic_write, cache_folder, digest
from util.process import progress

CHUNK = 2**20
RETRY_WAITS = (1, 4, 15)  # seconds after each failure in a row that brought no new byte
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


def _byte_progress(title: str, total: int | None, initial: int = 0) -> "tqdm[Any]":
    """Returns a bar that is drawn whatever the rank, since any process may win the lock."""
    return progress(
        None, title, total=total, initial=initial, unit="B", unit_scale=True, disable=False
    )


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, partial: Path) -> None:
    """Appends what the file lacks, or starts it again if the server offers no ranges."""
    start = max(0, _size(partial) - 1)  # a range must not be empty
    with urlopen(Request(url, headers={"Range": f"bytes={start}-"}), timeout=60) as response:
        start = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
        size = response.length and start + response.length
        if size:  # unpacked, images take about as much again
            what = f"{partial.stem} and its contents"
            require_space(partial.parent, 2 * size - _size(partial), what)
        title = f"downloading {partial.stem}"
        with partial.open("ab") as file, _byte_progress(title, size, start) as bar:
            file.truncate(start)
            while chunk := response.read(CHUNK):
                bar.update(file.write(chunk))
    if size and _size(partial) < size:
        raise OSError("the connection broke")


def _fetch(url: str, partial: Path) -> None:
    """Downloads a file, and tries again for as long as that brings more of it."""
    failures, largest = 0, _size(partial)
    while True:
        try:
            return _fetch_rest(url, partial)
        except (OSError, HTTPException) as error:
            if _size(partial) > largest:
                failures, largest = 0, _size(partial)
            refused = isinstance(error, HTTPError) and error.code < HTTPStatus.TOO_MANY_REQUESTS
            if refused or failures == len(RETRY_WAITS):
                raise
            tqdm.write(f"{url}: {first_line(error)}; trying again")
            time.sleep(RETRY_WAITS[failures])
            failures += 1


def _check_md5(partial: Path, expected: str) -> None:
    """Deletes the file and raises if its checksum is wrong."""
    md5 = hashlib.md5(usedforsecurity=False)
    title = f"checking {partial.stem}"
    with partial.open("rb") as file, _byte_progress(title, _size(partial)) as bar:
        while chunk := file.read(CHUNK):
            md5.update(chunk)
            bar.update(len(chunk))
    if md5.hexdigest() != expected:
        partial.unlink()
        raise OSError("its checksum is wrong")


def _extract_all(file: Path, sizes: dict[Any, int], extract: Callable[[Any], object]) -> None:
    with _byte_progress(f"unpacking {file.name}", sum(sizes.values())) as bar:
        for member, size in sizes.items():
            extract(member)
            bar.update(size)


def _unpack(file: Path, root: Path) -> None:
    """Unpacks COCO's zip files into `root`/coco, and VOC's tar files into `root`."""
    if file.suffix == ".zip":
        with ZipFile(file) as zipped:
            sizes = {member: member.file_size for member in zipped.infolist()}
            _extract_all(file, sizes, lambda member: zipped.extract(member, root / "coco"))
    else:
        with tarfile.open(file) as tar:
            tar_sizes = {member: member.size for member in tar}
            _extract_all(file, tar_sizes, lambda member: tar.extract(member, root, filter="data"))


def _move_missing(source: Path, root: Path) -> None:
    """Moves each file of `source` to the same place under `root`, unless a file is there."""
    edited = []
    for file in sorted(path for path in source.rglob("*") if path.is_file()):
        target = root / file.relative_to(source)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # A linked folder may lie on another disk, where a move is a copy that can be cut short.
            Path(shutil.move(file, target.with_name(f".{file.name}.partial"))).replace(target)
        elif not filecmp.cmp(file, target, shallow=False):
            edited.append(target)
    if edited:
        tqdm.write(
            f"files that differ from the archive's, kept as they are: {len(edited):,} (such as "
            f"{edited[0]}); results on them may not compare with published ones"
        )


def download(root: Path, needed: str) -> None:
    """Fetches and unpacks the archive that provides the path `needed`, unless that is done."""
    archive = next(item for item in ARCHIVES if fnmatch(needed, item.provides))
    file = root / ".downloads" / archive.url.rpartition("/")[2]

    def is_done() -> bool:
        return (root / needed).exists() and not file.exists()  # the archive stays until unpacked

    if is_done():
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if is_done():  # by another process
            return
        try:
            if not file.exists():
                partial = file.with_name(f"{file.name}.part")
                _fetch(archive.url, partial)
                _check_md5(partial, archive.md5)
                partial.replace(file)
            _unpack(file, unpacked := file.with_name(f"{file.name}.unpacked"))
            _move_missing(unpacked, root)
            shutil.rmtree(unpacked)
        except (OSError, HTTPException, tarfile.TarError, BadZipFile) as error:
            raise UserError(
                f"cannot download and unpack {archive.url} ({first_line(error)}); run again to go "
                f"on, or delete {file.parent} and unpack it yourself to give {root / needed}"
            ) from error
        file.unlink()


def official_list(name: str, expected_digest: str) -> list[str]:
    """Returns one of the authors' lists of image ids, fetched once and checked by its digest."""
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
