"""Open Images' validation boxes, as a set of images without the in-distribution classes."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np

from util.boxes import read_boxes
from util.errors import UserError, describe
from util.files import read_lines
from util.images import opened
from util.structures import Sample, name_key

BOXES = "validation-annotations-bbox.csv"
NAMES = ("class-descriptions-boxable.csv", "oidv7-class-descriptions-boxable.csv")
COLUMNS = ("ImageID", "LabelName", "IsGroupOf", "XMin", "YMin", "XMax", "YMax")
# VOC's and BDD100K's classes under Open Images' names, with their kinds, parts and parents.
BARRED = (
    "person, man, woman, boy, girl, clothing, footwear, mammal, animal, carnivore, "
    "bird, magpie, woodpecker, blue jay, ostrich, penguin, raven, chicken, eagle, owl, duck, "
    "canary, goose, swan, falcon, parrot, sparrow, turkey, cat, cattle, bull, dog, horse, mule, "
    "sheep, goat, vehicle, land vehicle, auto part, wheel, tire, bicycle wheel, "
    "vehicle registration plate, car, limousine, van, taxi, ambulance, golf cart, truck, bus, "
    "train, bicycle, unicycle, motorcycle, aircraft, airplane, fixed-wing aircraft, watercraft, "
    "boat, barge, gondola, canoe, bottle, furniture, chair, stool, couch, sofa bed, loveseat, "
    "studio couch, table, coffee table, kitchen & dining room table, desk, houseplant, flowerpot, "
    "television, computer monitor, traffic light, traffic sign, stop sign"
)


def _rows(path: Path) -> list[list[str]]:
    rows = ([cell.strip() for cell in row] for row in csv.reader(read_lines(path)))
    return list(filter(any, rows))


def read_open_images(root: Path, unknown: int, keeps: Callable[[Path], bool]) -> list[Sample]:
    """Returns the images with boxes, none of them of a barred class, whose files `keeps` accepts.
    Groups are marked difficult."""
    path = next((root / name for name in NAMES if (root / name).exists()), root / NAMES[0])
    try:
        names = {code: name_key(name) for code, name in _rows(path)}
        barred = {
            code
            for code, name in names.items()
            if name in BARRED.split(", ") or name.startswith("human ")
        }
        header, *rows = _rows(path := root / BOXES)
        place = {name.casefold(): index for index, name in enumerate(header)}
        places = [place[name.casefold()] for name in COLUMNS]
        objects: dict[str, list[list[str]]] = {}
        for row in rows:
            objects.setdefault(row[places[0]], []).append([row[index] for index in places[1:]])
        boxes = {
            image_id: read_boxes([item[2:] for item in items])
            for image_id, items in objects.items()
            if barred.isdisjoint(item[0] for item in items)
        }
    except (LookupError, ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is not Open Images' comma-separated file ({describe(error)}); restore it"
        ) from error
    samples = []
    for image_id, relative in boxes.items():
        file = root / "validation" / f"{image_id}.jpg"
        if keeps(file):
            with opened(file) as image:
                size = image.size
            groups = np.array([item[1] in ("1", "1.0") for item in objects[image_id]])
            labels = np.full(len(groups), unknown)
            samples.append(Sample(image_id, file, size, relative * (size * 2), labels, groups))
    return samples
