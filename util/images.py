"""Decoding images to 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from util.errors import UserError, first_line

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")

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


def read_image(path: Path, annotated_size: tuple[int, int] | None = None) -> Image.Image:
    """Decode upright, unless the annotated size shows that boxes were drawn on the stored pixels."""
    with opened(path) as image:
        return to_rgb(image if image.size == annotated_size else ImageOps.exif_transpose(image))


def check_image(path: Path, annotated_size: tuple[int, int]) -> None:
    """Raise unless the whole file decodes, at the size that its annotation gives."""
    with opened(path) as image:
        if image.size == annotated_size:
            image.draft(None, (1, 1))  # reads every byte of a JPEG, at an eighth of the size
            image.load()
        elif (size := ImageOps.exif_transpose(image).size) != annotated_size:
            raise UserError(
                f"{path} is {size[0]} x {size[1]} pixels, but its annotation says "
                f"{annotated_size[0]} x {annotated_size[1]}; restore the original image"
            )
