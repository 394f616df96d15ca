"""Drawing boxes: known objects in green, unknown ones in blue, as the paper does."""

import math
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from util.errors import UserError
from util.files import atomic_write
from util.structures import UNKNOWN, Array, Detections

KNOWN_COLOUR, UNKNOWN_COLOUR = (0, 140, 60), (20, 90, 235)
SMALLEST_SIDE = 384  # smaller images are enlarged, so that labels do not cover them
LARGEST_SIDE = 65500  # that a JPEG holds


@cache
def load_font(size: int, file: str | None = None) -> ImageFont.FreeTypeFont:
    """Returns the font in `file`, or Matplotlib's DejaVu Sans: Pillow's has little but ASCII."""
    matplotlib = find_spec("matplotlib")  # which is slow to import
    assert matplotlib and matplotlib.origin
    default = Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    try:
        return ImageFont.truetype(file or str(default), size)
    except OSError:
        raise UserError(f"{file or default} is not a font; pass a .ttf or .otf as --font") from None


def draw_boxes(
    image: Image.Image,
    boxes: Array,
    names: Sequence[str],
    notes: Sequence[str] = (),
    side: int = 0,
    font: str | None = None,
) -> Image.Image:
    """Returns a copy with labelled boxes, the first on top. `side` sets its longer side."""
    side = side or min(max(*image.size, SMALLEST_SIDE), LARGEST_SIDE)
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    drawn = image.resize(size, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(drawn)
    extent = min(side, 4 * min(size))  # a long strip has no room for labels to suit its length
    face = load_font(max(12, extent // 55), font)
    corners = (boxes * scale).clip(0, np.array(size * 2) - 1).tolist()
    colours = [UNKNOWN_COLOUR if name == UNKNOWN else KNOWN_COLOUR for name in names]
    for box, colour in zip(corners[::-1], colours[::-1], strict=True):
        canvas.rectangle(box, outline=colour, width=max(2, extent // 300))
    for index in reversed(range(len(corners))):
        text = f"{names[index]} {notes[index]}" if notes else names[index]
        *_, width, height = face.getbbox(f"{text}g")  # the g adds a margin and a descender
        left = max(0, min(corners[index][0], size[0] - width))
        top = max(0, corners[index][1] - height)
        canvas.rectangle((left, top, left + width, top + height), fill=colours[index])
        canvas.text((left + 3, top - 1), text, "white", face)
    return drawn


def draw_detections(
    image: Image.Image, found: Detections, side: int = 0, font: str | None = None
) -> Image.Image:
    """Returns a copy of the image with each detection's box, name and score."""
    scores = [f"{score:.2f}" for score in found.scores]
    return draw_boxes(image, found.boxes, found.names, scores, side, font)


def image_grid(
    images: Sequence[Image.Image], titles: Sequence[str] = (), columns: int = 4
) -> Image.Image:
    """Returns the images side by side in rows, each under its title."""
    header, gap = 24 if titles else 0, 6
    width = max(image.width for image in images) + gap
    height = max(image.height for image in images) + gap + header
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    page = Image.new("RGB", (columns * width - gap, rows * height - gap), "white")
    for index, image in enumerate(images):
        left, top = index % columns * width, index // columns * height
        page.paste(image, (left, top + header))
        if titles:
            ImageDraw.Draw(page).text((left, top + 2), titles[index], "black", load_font(15))
    return page


def save_image(path: Path, image: Image.Image) -> None:
    """Writes an image atomically, in the format of the path's suffix."""
    with atomic_write(path, durable=False) as file:
        image.save(file, Image.registered_extensions()[path.suffix], quality=92)
