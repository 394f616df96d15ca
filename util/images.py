"""Decoding images to 8-bit RGB."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from util.errors import UserError, first_line

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".tif", ".tiff", ".webp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")

# Pillow warns from 89 million pixels on; MAX_PIXELS is the limit that we state and enforce.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily. Whatever goes wrong while it is decoded names the file."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path") from None
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{path} is not a readable image ({first_line(error)}); replace or remove it"
        ) from error


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return image.convert("RGB")


def _upright_size(image: Image.Image) -> tuple[int, int]:
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size


def upright_size(path: Path) -> tuple[int, int]:
    with opened(path) as image:
        return _upright_size(image)


def read_image(path: Path, annotated_size: tuple[int, int] | None = None) -> Image.Image:
    """Decode upright, unless the annotated size shows that the boxes are on the stored pixels."""
    with opened(path) as image:
        if image.size != annotated_size or _upright_size(image) == annotated_size:
            ImageOps.exif_transpose(image, in_place=True)
        pixels = to_rgb(image)
        pixels.info = {}  # or whoever receives it might turn it again
        return pixels


def check_image(path: Path, annotated_size: tuple[int, int]) -> None:
    """Raise unless the file is whole, at the size that its annotation gives."""
    with opened(path) as image:
        if image.size == annotated_size:
            image.fp.seek(-2, os.SEEK_END)  # type: ignore[attr-defined]
            # Decoding a JPEG takes ten times as long, and finds little but a missing end.
            if image.format != "JPEG" or image.fp.read() != b"\xff\xd9":  # type: ignore[attr-defined]
                image.load()
        elif (size := ImageOps.exif_transpose(image).size) != annotated_size:
            raise UserError(
                f"{path} is {size[0]} x {size[1]} pixels, but its annotation says "
                f"{annotated_size[0]} x {annotated_size[1]}; restore the original image"
            )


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
        found = [
            path
            for path in images_under(
                root, (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".heic")
            )  # the last, to name it as unreadable
            if not any(map(path.parent.resolve().is_relative_to, skipped))
        ]
        if root.is_dir() and not found:
            suffixes = " ".join(IMAGE_SUFFIXES + VIDEO_SUFFIXES)
            raise UserError(f"{given} holds no images or videos ({suffixes}); check the path")
        paths |= dict.fromkeys(found or [root])
    names = map(Path.as_posix, _relative(list(paths)))
    return list(zip(distinct_ids(list(paths)), names, paths, strict=True))
