"""Drawing boxes: known objects in green, unknown ones in blue, as the paper does."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from util.errors import UserError
from util.files import atomic_write
from util.structures import UNKNOWN, Array, Detections

KNOWN_COLOUR, UNKNOWN_COLOUR = (0, 140, 60), (20, 90, 235)
SMALLEST_SIDE = 384  # smaller images are enlarged, so that labels do not cover them


@cache
def load_font(size: int, file: str | None = None) -> ImageFont.FreeTypeFont:
    """Without a file, Matplotlib's DejaVu Sans: Pillow's own font has little beyond ASCII."""
    default = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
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
    """A copy of the image with labelled boxes, the first on top. `side` sets its longer side."""
    scale = (side or max(*image.size, SMALLEST_SIDE)) / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    picture = image.resize(size, Image.Resampling.BICUBIC)
    canvas, face = ImageDraw.Draw(picture), load_font(max(12, max(size) // 55), font)
    corners = (boxes * scale).clip(0, np.array(size * 2) - 1).tolist()
    colours = [UNKNOWN_COLOUR if name == UNKNOWN else KNOWN_COLOUR for name in names]
    for box, colour in zip(corners[::-1], colours[::-1], strict=True):
        canvas.rectangle(box, outline=colour, width=max(2, max(size) // 300))
    for index in reversed(range(len(corners))):
        text = f"{names[index]} {notes[index]}" if notes else names[index]
        *_, width, height = face.getbbox(f"{text}g")
        left = max(0, min(corners[index][0], size[0] - width))
        top = max(0, corners[index][1] - height)
        canvas.rectangle((left, top, left + width, top + height), fill=colours[index])
        canvas.text((left + 3, top - 1), text, "white", face)
    return picture


def draw_detections(
    image: Image.Image, found: Detections, side: int = 0, font: str | None = None
) -> Image.Image:
    scores = [f"{score:.2f}" for score in found.scores]
    return draw_boxes(image, found.boxes, found.names, scores, side, font)


def image_grid(
    pictures: Sequence[Image.Image], titles: Sequence[str] = (), columns: int = 4
) -> Image.Image:
    header, gap = 24 if titles else 0, 6
    width = max(picture.width for picture in pictures) + gap
    height = max(picture.height for picture in pictures) + gap + header
    columns = min(columns, len(pictures))
    rows = -(-len(pictures) // columns)
    page = Image.new("RGB", (columns * width - gap, rows * height - gap), "white")
    for index, picture in enumerate(pictures):
        left, top = index % columns * width, index // columns * height
        page.paste(picture, (left, top + header))
        if titles:
            ImageDraw.Draw(page).text((left, top + 2), titles[index], "black", load_font(15))
    return page


def save_image(path: Path, picture: Image.Image) -> None:
    with atomic_write(path, durable=False) as file:
        picture.save(file, Image.registered_extensions()[path.suffix], quality=92)
