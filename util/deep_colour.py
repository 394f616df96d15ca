"""Decoding all 16 bits of a colour image.

Pillow keeps only each value's high byte, which leaves a 12-bit camera's image black. Decoding the
file a second time, under a layout with the other byte order, gives the low bytes.
"""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile

from util.structures import Array

DEEP_LAYOUT = re.compile(r"(RGB[AX]?|LA|[RGBA]);16[BLN]")  # as Pillow's decoders name them


def has_deep_colour(image: ImageFile) -> bool:
    """Tells whether an image that is yet to be decoded has 16 bits in each of several channels."""
    return bool(image.fp and image.tile and DEEP_LAYOUT.fullmatch(_layout(_raw(image.tile[0]))))


def decode_deep_colour(image: ImageFile) -> Array:
    """Returns such an image's values as uint16, with channels last, and leaves it undecoded."""
    tiles = [_raw(tile) for tile in image.tile]
    if _layout(tiles[0]) == "LA;16B":  # its four bytes can be read as they lie
        return _decode(image, [_with_layout(tile, "RGBA") for tile in tiles]).view(">u2")[..., 0]
    swapped = [_with_layout(tile, _other_byte_order(_layout(tile))) for tile in tiles]
    high_bytes, low_bytes = _decode(image, tiles), _decode(image, swapped)
    return np.asarray(high_bytes.astype(np.uint16) << 8 | low_bytes)


def _decode(image: ImageFile, tiles: list[Any]) -> Array:
    assert image.fp is not None and image.format is not None
    twin = Image.open(image.fp, formats=[image.format])
    twin.seek(image.tell())
    twin.tile = tiles
    return np.asarray(twin)


def _raw(tile: Any) -> Any:
    """Returns a 16-bit PPM's tile for the raw decoder, and any other as it is."""
    is_deep_ppm = tile.codec_name == "ppm" and tile.args == ("RGB", 2**16 - 1)
    return tile._replace(codec_name="raw", args="RGB;16B") if is_deep_ppm else tile


def _layout(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_layout(tile: Any, layout: str) -> Any:
    return tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)


def _other_byte_order(layout: str) -> str:
    is_big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
    return layout[:-1] + ("L" if is_big_endian else "B")
