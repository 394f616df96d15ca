"""LabelMe's JSON annotations: one file for each image. AnyLabeling writes them too."""

import base64
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from datasets.formats.shapes import ENCLOSED, WITHOUT_AREA, Shape, class_name, shapes_to_sample
from util.boxes import enclosing_box
from util.errors import UserError, describe
from util.files import atomic_write, cache_folder
from util.report import InputReport
from util.structures import Sample, name_key

OUTLINES = ("polygon", "mask")  # an object that is partly hidden may have several
ROTATED = ("rotation", "oriented_rectangle", "quadrilateral")
NO_BOX = ("point", "points", "line", "linestrip", "cuboid")
NOT_OBJECTS = ("__ignore__", "_background_")


def is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content


def parse_labelme(
    content: Any, file: Path, image: Path, label: Callable[[str], int], report: InputReport
) -> Sample:
    """Returns the sample that a file's parsed content describes."""
    try:
        size = int(content.get("imageWidth") or 0), int(content.get("imageHeight") or 0)
        shapes = list(_shapes(content["shapes"], file, report))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{file} is not a LabelMe annotation ({describe(error)}); mend or restore it"
        ) from error
    return shapes_to_sample(shapes, image, size, label, report)


def embedded_image(content: Any, file: Path) -> Path | None:
    """Returns the image that the file itself holds, if any, after writing it to the cache."""
    try:
        data = base64.b64decode(content.get("imageData") or "")
    except (TypeError, ValueError) as error:
        raise UserError(f"{file} has damaged imageData; put its image beside it") from error
    if not data:
        return None
    folder = cache_folder() / "embedded-v1" / hashlib.sha256(data).hexdigest()[:16]
    path = folder / (file.stem + (".png" if data.startswith(b"\x89PNG") else ".jpg"))
    if not path.exists():
        with atomic_write(path) as output:
            output.write(data)
    return path


def _shapes(items: list[Any], file: Path, report: InputReport) -> Iterator[Shape]:
    for item in items:
        name, kind = class_name(item["label"]), name_key(item.get("shape_type") or "polygon")
        if name in NOT_OBJECTS:
            report.add(f"shapes called {' or '.join(NOT_OBJECTS)}, ignored", file)
            continue
        if kind in NO_BOX:
            report.add(WITHOUT_AREA, f"a {kind} in {file}")
            continue
        if kind not in ("rectangle", "circle", *OUTLINES, *ROTATED):
            raise ValueError(f"it has a shape of the unknown type {kind!r}")
        points = np.array(item["points"], np.float64)
        if kind == "circle":
            centre, on_rim = points
            radius = np.linalg.norm(on_rim - centre)
            points = np.array([centre - radius, centre + radius])
        report.add(ENCLOSED, file, kind != "rectangle")
        group = item.get("group_id") if kind in OUTLINES else None
        group = None if group is None else str(group)
        yield Shape(name, enclosing_box(points), group, item.get("difficult") is True)
