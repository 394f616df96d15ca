"""CVAT's XML annotations, "for images" and "for video": one file for a whole task or project."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from datasets.formats.shapes import ENCLOSED, WITHOUT_AREA, Shape, class_name
from util.boxes import enclosing_box, rotated_box
from util.errors import UserError, describe
from util.report import InputReport
from util.structures import Array

OUTLINES = ("polygon", "mask")  # an object that is partly hidden may have several


class CvatImage(NamedTuple):
    name: str  # a video frame's has no suffix
    subset: str
    size: tuple[int, int]
    shapes: list[Shape]


def parse_cvat(root: Element, file: Path, report: InputReport) -> list[CvatImage]:
    """Returns the images that a file's root element describes."""
    try:
        if root.find("track") is not None:
            return _frames(root, file, report)
        return [
            CvatImage(
                image.attrib["name"],
                image.get("subset", ""),
                (int(float(image.get("width") or 0)), int(float(image.get("height") or 0))),
                list(_shapes(image, None, f"{image.attrib['name']} in {file}", report)),
            )
            for image in root.iter("image")
        ]
    except (KeyError, ValueError, OverflowError) as error:
        raise UserError(
            f"{file} is not a CVAT annotation file ({describe(error)}); mend or restore it"
        ) from error


def _frames(root: Element, file: Path, report: InputReport) -> list[CvatImage]:
    """Returns the frames in which a track has a shape. CVAT writes the interpolated ones too."""
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1 or root.find("image") is not None:
        raise UserError(f'{file} has the tracks of several tasks; export it as "CVAT for images"')
    width, height = (int(root.findtext(f".//original_size/{s}") or 0) for s in ("width", "height"))
    frames: dict[str, CvatImage] = {}
    for track in tracks:
        for item in track:
            if item.get("outside") != "1":  # which marks where the object has left
                name = f"frame_{int(item.attrib['frame']):06d}"
                empty = CvatImage(name, track.get("subset", ""), (width, height), [])
                shapes = _shapes([item], track.attrib["label"], f"{name} in {file}", report)
                frames.setdefault(name, empty).shapes.extend(shapes)
    return list(frames.values())


def _shapes(
    items: Iterable[Element], track_label: str | None, place: str, report: InputReport
) -> Iterator[Shape]:
    for item in items:
        box = _box(item)
        if box is None:
            report.add(WITHOUT_AREA, f"a {item.tag} of {place}")
            continue
        report.add(ENCLOSED, place, item.tag != "box" or _rotation(item) != 0)
        is_part = item.tag in OUTLINES and item.get("group_id", "0") != "0"
        name = class_name(track_label or item.attrib["label"])
        yield Shape(name, enclosing_box(box), item.get("group_id") if is_part else None)


def _rotation(item: Element) -> float:
    return float(item.get("rotation") or 0)


def _box(item: Element) -> Array | None:
    """Returns the corners around a shape, or None if it is of a kind that has no area."""

    def numbers(*names: str) -> Array:
        return np.array([float(item.attrib[name]) for name in names])

    match item.tag:
        case "box":
            box = numbers("xtl", "ytl", "xbr", "ybr")
            return rotated_box(box, _rotation(item)) if _rotation(item) else box
        case "polygon":
            return enclosing_box(item.attrib["points"].replace(";", ",").split(","))
        case "mask":
            corner = numbers("left", "top")
            return np.concatenate([corner, corner + numbers("width", "height")])
        case "ellipse":
            centre, radii = numbers("cx", "cy"), numbers("rx", "ry")
            angle = np.radians(_rotation(item))
            reach = np.hypot(radii * np.cos(angle), radii[::-1] * np.sin(angle))
            return np.concatenate([centre - reach, centre + reach])
    return None
