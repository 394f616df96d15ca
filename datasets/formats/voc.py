"""PASCAL VOC's XML annotations and image lists."""

from collections.abc import Callable
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from datasets.formats.shapes import ordered_corners
from datasets.formats.xml_files import read_xml
from util.errors import UserError, first_line
from util.files import read_lines
from util.images import upright_size
from util.report import InputReport
from util.structures import Sample

EDGES = ("xmin", "ymin", "xmax", "ymax")


def read_ids(path: Path) -> list[str]:
    """Returns the distinct lines of a list file, in order."""
    return list(dict.fromkeys(read_lines(path)))


def read_voc(
    annotation: Path, image: Path, label: Callable[[str, Path], int], source: str
) -> Sample:
    """Reads one image's annotation. `label` gives the index of a class that a file names."""
    if not annotation.exists():
        raise UserError(
            f"{annotation} does not exist; restore it, or pass --subset to go on without it"
        )
    return parse_voc(read_xml(annotation), annotation, image, label, source, InputReport())


def parse_voc(
    root: Element,
    annotation: Path,
    image: Path,
    label: Callable[[str, Path], int],
    source: str,
    report: InputReport,
) -> Sample:
    """Returns the sample that the root element of the file `annotation` describes."""
    try:
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        names, rows, difficult = [], [], []
        for item in root.iter("object"):
            for box in item.findall("bndbox") or [item]:  # some files give an object several
                names.append(_text(item, "name"))
                rows.append([float(_text(box, edge)) for edge in EDGES])
                difficult.append(_is_difficult(item))
        report.add("boxes of objects' parts, ignored", annotation, len(root.findall("object/part")))
        boxes = np.array(rows).reshape(-1, 4)
        if not np.isfinite(boxes).all():
            raise ValueError("a box is not finite")
        width, height = (
            int(float(root.findtext(f"size/{side}", "").strip() or 0))
            for side in ("width", "height")
        )
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{annotation} is not a VOC annotation ({first_line(error)}); mend or restore it"
        ) from error
    return Sample(
        annotation.stem,
        image,
        (width, height) if min(width, height) > 0 else upright_size(image),
        # VOC counts pixels from 1, and includes both ends.
        ordered_corners(boxes, annotation, report) - (1, 1, 0, 0),
        np.array([label(name, annotation) for name in names], np.int64),
        np.array(difficult, bool),
        source,
    )


def _text(element: Element, tag: str) -> str:
    text = element.findtext(tag, "").strip()
    if not text:
        raise ValueError(f"an object has no <{tag}>")
    return text


def _is_difficult(item: Element) -> bool:
    """Reads the flag as a number or as a word, such as "Unspecified"."""
    text = item.findtext("difficult", "").strip().casefold()
    try:
        return float(text) > 0
    except ValueError:
        return text in ("true", "yes")
