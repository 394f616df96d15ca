"""The images of a discovery folder: copies to teach from, previews and thumbnails to look at."""

import base64
import io
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from util.files import atomic_write, file_digest
from util.structures import Array

ASSETS = "discovery"
PREVIEW_SIDE, THUMBNAIL_SIDE = 2048, 128
CONTEXT = 1.25  # a thumbnail's side, over its box's longer side


def store_image(output: Path, name: str, path: Path, image: Image.Image) -> dict[str, Any]:
    """Copies an image file into the output folder, and returns what the page needs to know of it.

    The copy is named by its content, so no later run can put other pixels under a saved box. The
    preview is there because browsers cannot show every format that Pillow reads.
    """
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", path.stem)[:60]
    stem = f"{readable}.{file_digest(path)[:16]}"
    suffix = path.suffix.lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,5}", path.suffix) else ".image"
    copy, preview = f"{ASSETS}/images/{stem}{suffix}", f"{ASSETS}/previews/{stem}.jpg"
    with path.open("rb") as source, atomic_write(output / copy, durable=False) as file:
        shutil.copyfileobj(source, file)
    scale = min(1, PREVIEW_SIDE / max(image.size))  # Pillow's thumbnail of a strip can be empty
    width, height = (max(1, round(scale * side)) for side in image.size)
    reduced = image.resize((width, height), reducing_gap=2)
    with atomic_write(output / preview, durable=False) as file:
        reduced.save(file, "JPEG", quality=85)
    return {
        "name": name.encode(errors="replace").decode(),  # a file's name need not be UTF-8
        "file_name": copy,
        "preview": preview,
        "width": image.width,
        "height": image.height,
    }


def thumbnail(image: Image.Image, box: Array) -> str:
    """Returns a square around the box as a JPEG in base 64. Its margin shows a part for a part."""
    side = CONTEXT * (box[2:] - box[:2]).max()
    corner = np.tile((box[:2] + box[2:] - side) / 2, 2)
    inside = (corner + (0, 0, side, side)).clip(0, image.size * 2)  # the rest stays grey
    left, top, right, bottom = np.rint((inside - corner) * THUMBNAIL_SIDE / side).astype(int)
    size = max(right - left, 1), max(bottom - top, 1)
    square = Image.new("RGB", (THUMBNAIL_SIDE, THUMBNAIL_SIDE), "gray")
    square.paste(image.resize(size, box=tuple(inside), reducing_gap=2), (left, top))
    square.save(buffer := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()
