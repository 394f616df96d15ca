"""Decoding images to upright 8-bit RGB."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from util.bit_depth import to_8_bits
from util.deep_colour import decode_deep_colour, has_deep_colour
from util.errors import UserError, first_line
from util.structures import Array

MAX_PIXELS = 120_000_000
END_OF_JPEG = b"\xff\xd9"

# Pillow warns from 89 million pixels on; MAX_PIXELS is the limit that we state and enforce.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class Frame(NamedTuple):
    """Holds one image of a file."""

    image: Image.Image  # upright RGB
    number: int | None = None  # from 0; None if the file holds no other
    seconds: float | None = None  # None unless the file is a video or an animation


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
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Opens an image lazily. Whatever goes wrong while it is decoded names the file."""
    try:
        # Given a name, Pillow would map the file into memory, and so garble a rotated grey TIFF.
        with path.open("rb") as file, Image.open(file, formats=image_formats()) as image:
            _require_size(image)
            yield image
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path") from None
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged bytes
        cause = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, UnidentifiedImageError):
            cause = "it is damaged, or in a format that Pillow lacks"
        raise UserError(
            f"{path} is not a readable image ({cause}); replace or remove it"
        ) from error


def _require_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def from_array(pixels: Array) -> Image.Image:
    """Returns grey, RGB or RGBA pixels of any depth, with channels last, as an 8-bit RGB image."""
    pixels = np.asarray(pixels)
    channels = pixels.shape[2:]
    has_layout = pixels.ndim >= 2 and channels in ((), (1,), (3,), (4,))
    if not has_layout or pixels.dtype.kind not in "buif" or not pixels.size:
        raise UserError(
            "an image array must be H x W (grey) or H x W x 3 (RGB) numbers, such as uint8, not "
            f"{pixels.shape} {pixels.dtype}"
        )
    if channels:
        pixels = pixels[..., 0] if channels == (1,) else pixels[..., :3]
    image = Image.fromarray(to_8_bits(pixels))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_rgb(image: Image.Image) -> Image.Image:
    """Returns a copy in 8-bit RGB, without metadata. It is not turned upright."""
    if isinstance(image, ImageFile.ImageFile) and has_deep_colour(image):
        return from_array(decode_deep_colour(image))
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        # Pillow holds a TIFF's unsigned 32-bit values as signed ones.
        is_unsigned = image.format == "TIFF" and image.getexif().get(Tag.SampleFormat, 1) == 1
        return from_array(pixels.view(np.uint32) if image.mode == "I" and is_unsigned else pixels)
    rgb = image.convert("RGB")
    if "A" in image.getbands() and rgb.getcolors(1):  # one colour, so alpha holds the picture
        is_dark = np.asarray(rgb)[0, 0].mean() < 128
        page = Image.new("RGB", rgb.size, "white" if is_dark else "black")
        rgb = Image.composite(rgb, page, image.getchannel("A"))
    rgb.info = {}  # or whoever receives it might turn it again
    return rgb


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Returns a copy in 8-bit RGB, turned as its EXIF orientation says."""
    rgb = to_rgb(image)
    _turn_upright(rgb, image)
    return rgb


def _turn_upright(rgb: Image.Image, original: Image.Image) -> None:
    rgb.getexif()[Tag.Orientation] = _orientation(original)
    ImageOps.exif_transpose(rgb, in_place=True)


def _orientation(image: Image.Image) -> object:
    """Returns the EXIF orientation that is left to apply. Pillow itself applies a TIFF's."""
    if image.format == "TIFF":
        return 1
    if isinstance(image, ImageFile.ImageFile) and has_deep_colour(image):
        return Image.Image.getexif(image).get(Tag.Orientation, 1)  # PNG's would decode at 8 bits
    return image.getexif().get(Tag.Orientation, 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    is_on_its_side = _orientation(image) in (5, 6, 7, 8)
    return (image.height, image.width) if is_on_its_side else image.size


def upright_size(path: Path) -> tuple[int, int]:
    """Returns the width and height of the upright image, from the file's header."""
    with opened(path) as image:
        return _upright_size(image)


def read_image(path: Path, annotated_size: tuple[int, int] | None = None) -> Image.Image:
    """Decodes upright, unless the annotated size shows that the boxes are on the stored pixels."""
    with opened(path) as image:
        rgb = to_rgb(image)
        if image.size != annotated_size or _upright_size(image) == annotated_size:
            _turn_upright(rgb, image)
        return rgb


def is_plain(path: Path) -> bool:
    """Tells whether every program reads the file as we do: an upright 8-bit JPEG or PNG."""
    with opened(path) as image:
        is_usual = image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L")
        return is_usual and not has_deep_colour(image) and _orientation(image) == 1


def is_thumbnail(image: Image.Image) -> bool:
    """Tells whether a TIFF marks its current page as a smaller copy or a mask of another."""
    return image.format == "TIFF" and bool(image.getexif().get(Tag.NewSubfileType, 0) & 0b101)


def has_frames(image: Image.Image) -> bool:
    """Tells whether an opened image is an animation or has several pages."""
    # A phone's JPEG may carry a depth map as a second image, and Photoshop's frames are layers.
    if not getattr(image, "is_animated", False) or image.format in ("MPO", "PSD"):
        return False
    if image.format != "TIFF":
        return True
    has_second_page = len(list(islice(_pages(image), 2))) == 2
    image.seek(0)
    return has_second_page


def _pages(image: Image.Image) -> Iterator[Image.Image]:
    for index in count():
        try:
            image.seek(index)
        except EOFError:
            return
        if not is_thumbnail(image):
            _require_size(image)
            yield image


def read_image_frames(path: Path, every: int = 1) -> Iterator[Frame]:
    """Yields a still image, or every Nth frame of an animation or page of a TIFF."""
    with opened(path) as image:
        if not has_frames(image):
            yield Frame(to_upright_rgb(image))
            return
        seconds = 0.0
        for number, page in enumerate(_pages(image)):
            if number % every == 0:
                rgb = to_upright_rgb(page)
                yield Frame(rgb, number, seconds if image.format != "TIFF" else None)
            elif image.format != "TIFF":
                page.load()  # WebP gives a frame's duration only then
            seconds += (page.info.get("duration") or 100) / 1000  # browsers show 0 ms as 100


def check_image(path: Path, annotated_size: tuple[int, int], thorough: bool) -> None:
    """Raises unless the file is whole, at the size that its annotation gives.

    Unless `thorough`, a JPEG need only have its end, which takes a tenth of the time and finds a
    cut file.
    """
    with opened(path) as image:
        if image.size == annotated_size:
            assert image.fp is not None
            image.fp.seek(-len(END_OF_JPEG), os.SEEK_END)
            if thorough or image.format != "JPEG" or image.fp.read() != END_OF_JPEG:
                image.draft(None, (1, 1))
                image.load()
        elif (size := ImageOps.exif_transpose(image).size) != annotated_size:
            raise UserError(
                f"{path} is {size[0]} x {size[1]} pixels, but its annotation says "
                f"{annotated_size[0]} x {annotated_size[1]}; restore the original image"
            )


def is_whole(path: Path, size: tuple[int, int]) -> bool:
    """Tells whether a cached image is complete, since a power cut may have left it short."""
    try:
        check_image(path, size, thorough=False)
    except UserError:
        return False
    return True
