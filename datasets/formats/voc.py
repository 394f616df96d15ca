"""PASCAL VOC's XML annotations and image lists."""

from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from util.errors import UserError, first_line
from util.files import read_bytes, read_lines
from util.images import upright_size
from util.structures import Sample


def read_ids(path: Path) -> list[str]:
    """The distinct ids of a list file, in order."""
    return list(dict.fromkeys(read_lines(path)))


def _text(element: ElementTree.Element, tag: str) -> str:
    text = (element.findtext(tag) or "").strip()
    if not text:
        raise ValueError(f"an object has no <{tag.rpartition('/')[2]}>")
    return text


def read_voc(
    annotation: Path, image: Path, label: Callable[[str, Path], int], source: str
) -> Sample:
    """`label` gives the index of a class that a file names."""
    if not annotation.exists():
        raise UserError(
            f"{annotation} does not exist; restore it, or pass --subset to go on without it"
        )
    try:
        root = ElementTree.fromstring(read_bytes(annotation))
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        objects = root.findall("object")
        names = [_text(item, "name") for item in objects]
        edges = ("xmin", "ymin", "xmax", "ymax")
        boxes = np.array([[float(_text(item, f"bndbox/{e}")) for e in edges] for item in objects])
        if not np.isfinite(boxes).all():
            raise ValueError("a box is not finite")
        difficult = [int((item.findtext("difficult") or "").strip() or 0) for item in objects]
        size = tuple(
            int(float((root.findtext(f"size/{side}") or "").strip() or 0))
            for side in ("width", "height")
        )
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        raise UserError(
            f"{annotation} is not a VOC annotation ({first_line(error)}); mend or restore it"
        ) from error
    if min(size) <= 0:
        size = upright_size(image)
    corners = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
    return Sample(
        annotation.stem,
        image,
        (size[0], size[1]),
        corners - (1, 1, 0, 0),  # VOC counts pixels from 1, and includes both ends
        np.array([label(name, annotation) for name in names], np.int64),
        np.array(difficult, bool),
        source,
    )
