"""Decoding images to 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from util.errors import UserError, first_line

MAX_PIXELS = 120_000_000

# Pillow warns from 89 million pixels on; MAX_PIXELS is the limit that we state and enforce.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@cache
def image_formats() -> tuple[str, ...]:
    """Returns the formats that Pillow decodes by itself, the usual ones first."""
    Image.preinit()
    Image.init()

    def is_decoded(name: str) -> bool:
        reader = Image.OPEN[name][0]
        is_stub = isinstance(reader, type) and issubclass(reader, ImageFile.StubImageFile)
        # Pillow only identifies MPEG, and would have Ghostscript run the program in an EPS file.
        return not is_stub and name not in ("MPEG", "EPS")

    return tuple(filter(is_decoded, Image.ID))


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily. Whatever goes wrong while it is decoded names the file."""
    try:
        with Image.open(path, formats=image_formats()) as image:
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


def check_image(path: Path, annotated_size: tuple[int, int], thorough: bool) -> None:
    """Raise unless the file is whole, at the size that its annotation gives. Unless `thorough`, a
    JPEG need only have its end, which takes a tenth of the time and finds a cut file."""
    with opened(path) as image:
        if image.size == annotated_size:
            image.fp.seek(-2, os.SEEK_END)  # type: ignore[attr-defined]
            if thorough or image.format != "JPEG" or image.fp.read() != b"\xff\xd9":  # type: ignore[attr-defined]
                image.draft(None, (1, 1))
                image.load()
        elif (size := ImageOps.exif_transpose(image).size) != annotated_size:
            raise UserError(
                f"{path} is {size[0]} x {size[1]} pixels, but its annotation says "
                f"{annotated_size[0]} x {annotated_size[1]}; restore the original image"
            )


def is_whole(path: Path, size: tuple[int, int]) -> bool:
    """Of a cached picture, which a power cut may have left short."""
    try:
        check_image(path, size, thorough=False)
    except UserError:
        return False
    return True
