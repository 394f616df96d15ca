"""Decoding images to 8-bit RGB."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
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
    """Decode upright, unless the annotated size shows that the boxes are on the stored pixels."""
    with opened(path) as image:
        if image.size != annotated_size:
            ImageOps.exif_transpose(image, in_place=True)
        pixels = to_rgb(image)
        pixels.info = {}  # or whoever receives it might turn it again
        return pixels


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


def find_images(inputs: Sequence[Path], skipped: Path) -> list[tuple[str, str, Path]]:
    """Each image's id, file name and path. Ids are stems, made longer only where they collide."""
    paths: dict[Path, None] = {}
    for given in inputs:
        if not given.exists():
            raise UserError(f"{given} does not exist; check the path")
        if given.resolve().is_relative_to(skipped.resolve()):
            raise UserError(f"{given} would be overwritten; choose another --output")
        root = Path(os.path.abspath(given))  # noqa: PTH100 - a link keeps its own name
        found = [
            path
            for path in sorted(root.rglob("*"))
            if path.suffix.lower() in IMAGE_SUFFIXES
            and not path.is_dir()
            and not any(part.startswith(".") for part in path.relative_to(root).parts)
            and not path.parent.resolve().is_relative_to(skipped.resolve())
        ]
        if root.is_dir() and not found:
            raise UserError(f"{given} holds no images ({' '.join(IMAGE_SUFFIXES)}); check the path")
        paths |= dict.fromkeys(found or [root])
    common = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(common) for path in paths]
    ids = [name.stem for name in names]
    for longer in ([name.with_suffix("") for name in names], names):
        uses = Counter(map(str.casefold, ids))  # some file systems ignore case
        ids = [
            i if uses[i.casefold()] == 1 else n.as_posix() for i, n in zip(ids, longer, strict=True)
        ]
    return list(zip(ids, map(Path.as_posix, names), paths, strict=True))
