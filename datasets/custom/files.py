"""One split of a user's dataset, as labelling programs write it: COCO JSON, VOC XML or YOLO."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from datasets.formats.coco import coco_samples
from datasets.formats.voc import read_ids, read_voc
from datasets.formats.yolo import label_file, read_yolo
from datasets.paths import child, located
from util.errors import UserError
from util.files import read_json, read_lines
from util.image_files import images_under
from util.images import upright_size
from util.structures import Sample, name_key

NAME_FILES = ("classes.txt", "obj.names", "classes.names")


class CategoryIndex:
    """The classes met so far. Each keeps the spelling, id and supercategory that came first."""

    def __init__(self, yolo_names: dict[int, str], keypoints: bool, subset: bool) -> None:
        self.yolo_names, self.keypoints, self.subset = yolo_names, keypoints, subset
        self.names: list[str] = []
        self.ids: dict[int, int] = {}
        self.supercategories: dict[int, str] = {}
        self._labels: dict[str, int] = {}

    def label(self, name: str, source: object = None) -> int:
        if name_key(name) not in self._labels:
            self._labels[name_key(name)] = len(self.names)
            self.names.append(" ".join(name.split()))
        return self._labels[name_key(name)]


def files_in(folder: Path | None, suffix: str) -> list[Path]:
    paths = sorted(folder.iterdir()) if folder and folder.is_dir() else []
    return [path for path in paths if path.suffix.lower() == suffix and path.name[0] != "."]


def coco_files(folder: Path) -> list[Path]:
    """Without COCO's other kinds of annotation, and Label Studio's notes."""
    files = files_in(folder, ".json") or files_in(child(folder, "annotations"), ".json")
    others = ("captions_", "person_keypoints_", "notes.")
    return [file for file in files if not file.name.startswith(others)]


def read_split(source: Path, categories: CategoryIndex) -> list[Sample]:
    """From a COCO file, a list of images, or a folder in any of the three formats."""
    if not source.exists():
        raise UserError(f"{source} does not exist; check the path")
    if source.suffix.lower() == ".txt":
        return _listed(source, categories)
    if source.is_file():
        return _coco(source, categories)
    if annotations := _xml_files(source):
        return _voc(annotations, source, categories)
    if (files := coco_files(source)) and not child(source, "labels"):
        if len(files) > 1:
            raise UserError(f"{source} holds {len(files)} JSON files; name the annotation file")
        return _coco(files[0], categories)
    images = images_under(child(source, "images") or source)
    return _yolo(images, source, categories) or _voc(
        images_under(source, [".xml"]), source, categories
    )


def _coco(file: Path, categories: CategoryIndex) -> list[Sample]:
    content = read_json(file)
    samples = coco_samples(content, file, Path(), categories.label)
    for item in content.get("categories", []):
        label = categories.label(str(item["name"]))
        with suppress(ValueError, TypeError, OverflowError):  # an id that is no number is not kept
            categories.ids.setdefault(label, int(item["id"]))
        categories.supercategories.setdefault(label, str(item.get("supercategory") or ""))
    part = file.stem.removeprefix("instances_")
    folders = [
        folder
        for root in (file.parent, file.parent.parent)
        for images in (child(root, "images", "JPEGImages", "data"), root)
        if images
        for folder in (child(images, part), images)
        if folder and folder.is_dir()
    ]

    paths = {sample.path: located(str(sample.path), folders) for sample in samples}
    first = {path: written for written, path in reversed(paths.items())}
    if clash := next((w for w, path in paths.items() if first[path] != w), None):
        raise UserError(
            f"{file} names {first[paths[clash]]} and {clash}, but only one image of that name is "
            "here; restore the other"
        )
    kept = (s for s in samples if not categories.subset or paths[s.path].exists())
    placed = (replace(sample, path=paths[sample.path]) for sample in kept)
    return [s if min(s.size) > 0 else replace(s, size=upright_size(s.path)) for s in placed]


def _xml_files(folder: Path) -> list[Path]:
    return files_in(child(folder, "annotations"), ".xml") or files_in(folder, ".xml")


def _voc(annotations: Sequence[Path], root: Path, categories: CategoryIndex) -> list[Sample]:
    """An annotation's <path> and <filename> are often stale, so its stem finds its image: beside
    it, in a folder of the same name as its own, or else in the nearest folder of images."""
    homes = [child(folder, "JPEGImages", "images") for folder in (root, *root.parents[:2])]
    by_stem: dict[str, set[Path]] = {}
    for folder in filter(None, (root, next(filter(None, homes), None)) if annotations else ()):
        for path in images_under(folder):
            by_stem.setdefault(name_key(path.stem), set()).add(path)
    samples = []
    for file in annotations:
        images = sorted(by_stem.get(name_key(file.stem), ()))
        for narrowed in (
            [path for path in images if path.parent == file.parent],
            [path for path in images if path.parent.name == file.parent.name],
            [path for path in images if path.parent in homes],
            [path for path in images if path.stem == file.stem],
        ):
            images = [path for path in images if path in narrowed] or images
        if len(images) > 1:
            raise UserError(f"{file} could belong to {images[0]} or {images[1]}; remove one")
        if images:
            samples.append(read_voc(file, images[0], categories.label, "voc"))
        elif not categories.subset:
            raise UserError(f"{file} has no image of its name; restore it, or pass --subset")
    return samples


def _listed(file: Path, categories: CategoryIndex) -> list[Sample]:
    """VOC's ids under ImageSets, or else the paths of YOLO's images."""
    sets = next((p for p in file.parents if p.name.casefold() == "imagesets"), None)
    if sets is None:
        paths = [located(line, [file.parent]) for line in read_ids(file)]
        return _yolo(paths, file.parent, categories)
    files = _xml_files(sets.parent)
    by_stem = {name_key(path.stem): path for path in files} | {path.stem: path for path in files}
    ids = [stem if stem in by_stem else name_key(stem) for stem in read_ids(file)]
    if missing := [stem for stem in ids if stem not in by_stem]:
        raise UserError(f"{file} lists {missing[0]!r}, which has no XML file; remove that line")
    return _voc([by_stem[stem] for stem in ids], sets.parent, categories)


def _yolo(images: list[Path], source: Path, categories: CategoryIndex) -> list[Sample]:
    images = [image for image in images if not categories.subset or image.exists()]
    labelled = next((image for image in images if label_file(image).exists()), None)
    if labelled is None:
        return []
    names = categories.yolo_names
    if not names:
        folders = (label_file(labelled).parent, source, source.parent)
        file = next(filter(None, (child(folder, *NAME_FILES) for folder in folders)), None)
        if file is None:
            raise UserError(
                f"{source} has YOLO labels but no class names; add classes.txt, or pass a "
                "data.yaml with names"
            )
        names = dict(enumerate(read_lines(file)))
    labels = {number: categories.label(name) for number, name in names.items()}
    for number, label in labels.items():
        categories.ids.setdefault(label, number)
    return [read_yolo(image, labels, categories.keypoints) for image in images]
