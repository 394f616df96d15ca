"""Reads the files of a user's dataset, in whichever format they are, and finds their images."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from datasets.custom.boxes import CENTRES, XYWH, refuse_misread_boxes
from datasets.custom.categories import CategoryIndex
from datasets.custom.description import Description
from datasets.custom.layout import NOT_BOXES, json_files
from datasets.custom.pairing import NAME_FILES, ImageFinder, pair_labels
from datasets.custom.paths import child, files_in, locate, split_named
from datasets.custom.unread import other_format, why_no_annotations
from datasets.formats.coco import coco_samples, is_coco, parse_coco, with_sizes
from datasets.formats.cvat import parse_cvat
from datasets.formats.labelme import embedded_image, is_labelme, parse_labelme
from datasets.formats.shapes import shapes_to_sample
from datasets.formats.voc import parse_voc, read_ids
from datasets.formats.xml_files import read_xml
from datasets.formats.yolo import read_class_names, read_yolo
from util.errors import UserError
from util.files import read_json
from util.image_files import files_under, is_image
from util.report import InputReport
from util.structures import Sample, name_key

BACKGROUND_ADVICE = "label or remove any that show an object"
RELEASED_PAGE = "Model-labelled unknown objects"  # in the `info` of version 0.1's discovery files


class NoAnnotationsError(UserError):
    """Says that a source holds nothing readable. Only a split that is needed ends the run."""


class CocoIds(NamedTuple):
    """Holds what the ids of one COCO file stand for."""

    images: dict[str, Path]
    categories: dict[str, str]


class DatasetReader:
    """Turns sources into samples, and remembers what it met on the way."""

    def __init__(
        self, root: Path, description: Description, subset: bool, report: InputReport
    ) -> None:
        self.root, self.description, self.subset, self.report = root, description, subset, report
        self.categories = CategoryIndex(report)
        self.files_under = cache(partial(files_under, report=report))
        self.class_names = cache(partial(read_class_names, report=report))
        self.accounted: set[Path] = set(description.files)  # files that were read, or counted
        self.missing: set[Path] = set()  # images that annotations name in vain
        self.unlabelled: set[Path] = set()  # images that are counted as having no label file
        self.split_of: dict[Path, str] = {}  # the images to which a CVAT project gives a split
        self.coco_ids: dict[Path, CocoIds] = {}
        names = list(description.names.values())
        if len(set(map(name_key, names))) < len(names):  # it keeps k and K apart in any format
            self.categories.labels(names, root)

    def read(self, sources: Sequence[Path]) -> list[Sample]:
        """Reads one split. Raises NoAnnotationsError if none of its sources can be read."""
        images = [source for source in sources if source.is_file() and is_image(source)]
        others = dict.fromkeys(sources).keys() - images
        reads = [partial(self._read_source, source) for source in sources if source in others]
        if images:
            reads.append(partial(self._read_images, images, self.root))
        samples, errors = [], []
        for read in reads:
            try:
                samples += read()
            except NoAnnotationsError as error:
                errors.append(error)
        if errors and not samples:
            raise errors[0]
        for problem in errors:
            self.report.add("folders without annotations, left out", problem)
        return samples

    def _read_source(self, source: Path) -> list[Sample]:
        if not source.exists():
            raise UserError(f"{source} does not exist; check the path")
        if source.is_dir():
            return self._read_folder(source)
        if source.suffix.lower() == ".txt":
            return self._read_list(source)
        if problem := other_format(source):
            raise UserError(problem)
        read = self._read_xml_files if source.suffix.lower() == ".xml" else self._read_json_files
        if not (samples := read([source], source.parent)):
            raise self._nothing_in(source, [], [source])
        return samples

    def _read_folder(self, folder: Path) -> list[Sample]:
        """Tries the usual places of each format, and then every depth."""
        files, finder = self.files_under(folder), ImageFinder(folder, self.files_under)
        xml = [file for file in files if file.suffix.lower() == ".xml"]
        json = [file for file in files if file.suffix.lower() == ".json"]
        json = [file for file in json if not file.name.startswith(NOT_BOXES)]
        usual = files_in(child(folder, "annotations"), ".xml") or files_in(folder, ".xml")
        if samples := self._read_xml_files(finder.with_subfolders(usual, xml), folder):
            return samples
        usual = [] if child(folder, "labels") else json_files(folder)
        if samples := self._read_json_files(finder.with_subfolders(usual, json), folder):
            return samples
        images = list(filter(is_image, self.files_under(child(folder, "images") or folder)))
        samples = (
            self._read_yolo(images, folder)
            or self._read_xml_files(xml, folder)
            or self._read_json_files(json, folder)
        )
        if not samples:
            raise self._nothing_in(folder, images, files)
        return samples

    def _read_list(self, file: Path) -> list[Sample]:
        """Reads a list of VOC's ids, of images, or of images each followed by its XML file."""
        self.accounted.add(file)
        sets = next((p for p in file.parents if p.name.casefold() == "imagesets"), None)
        root, lines = sets.parent if sets else file.parent, read_ids(file)
        if not lines:
            raise NoAnnotationsError(f"{file} lists no images; add a line for each")
        pairs = [re.fullmatch(r"(.+?\.\w+)\s+(.+\.xml)", line, re.I) for line in lines]
        if all(pairs):
            images = self._locate([pair[1] for pair in pairs if pair], [root], file)
            annotations = self._locate([pair[2] for pair in pairs if pair], [root], file)
            return [
                self._parse_voc(read_xml(annotation), annotation, image)
                for image, annotation in zip(images, annotations, strict=True)
                if self._keeps(image) and self._keeps(annotation)
            ]
        xml = files_in(child(root, "annotations"), ".xml") or files_in(root, ".xml")
        by_stem = {name_key(path.stem): path for path in xml} | {path.stem: path for path in xml}
        listed = [by_stem.get(line) or by_stem.get(name_key(line)) for line in lines]
        if sets or any(listed):
            if None in listed:
                stem = lines[listed.index(None)]
                raise UserError(f"{file} lists {stem!r}, which has no XML file; remove that line")
            return self._read_xml_files(list(filter(None, listed)), root)
        bases = list(filter(None, (root, child(root, "images", "JPEGImages"))))
        images = list(filter(self._keeps, self._locate(lines, bases, file)))
        if missing := [image for image in images if image in self.missing]:
            raise UserError(
                f"{file} lists {missing[0]}, which does not exist; restore it, or pass --subset"
            )
        return self._read_images(images, root)

    def _read_images(self, images: list[Path], root: Path) -> list[Sample]:
        """Reads the label files of the given images."""
        if samples := self._read_yolo(images, root):
            return samples
        stems, wanted = {name_key(image.stem) for image in images}, set(images)
        files = [file for file in self.files_under(root) if name_key(file.stem) in stems]
        samples = self._read_xml_files([f for f in files if f.suffix.lower() == ".xml"], root)
        samples = samples or self._read_json_files(
            [file for file in files if file.suffix.lower() == ".json"], root
        )
        if samples := [sample for sample in samples if sample.path in wanted]:
            return samples
        raise self._nothing_in(root, images, [])

    def _read_xml_files(self, files: Sequence[Path], root: Path) -> list[Sample]:
        """Reads VOC's files, one for each image, and CVAT's, one for many."""
        samples, finder = [], ImageFinder(root, self.files_under)
        for file in files:
            element = read_xml(file)
            if element.tag == "annotations":
                samples += self._parse_cvat(element, file)
            elif image := finder.image_of(file):
                samples.append(self._parse_voc(element, file, image))
            elif element.tag == "annotation":
                self._lacks_image(file)
        return samples

    def _read_json_files(self, files: Sequence[Path], root: Path) -> list[Sample]:
        """Reads LabelMe's files if there are any, and otherwise one COCO file."""
        samples, coco, finder = [], {}, ImageFinder(root, self.files_under)
        for file in files:
            content = read_json(file)
            if is_labelme(content):
                samples += self._parse_labelme(content, file, finder)
            elif is_coco(content):
                coco[file] = content
            elif samples and finder.has_image_beside(file):
                raise UserError(f"{file} is not a LabelMe annotation; mend or remove it")
        if samples or not coco:
            return samples
        if len(coco) > 1:
            raise UserError(
                f"{root} holds {len(coco)} COCO files; name the annotation file, or list several "
                "under `train:` in a YAML file"
            )
        ((file, content),) = coco.items()
        return self._parse_coco(content, file)

    def _parse_voc(self, element: Element, file: Path, image: Path) -> Sample:
        self.accounted.add(file)
        return parse_voc(element, file, image, self.categories.label, "voc", self.report)

    def _parse_labelme(self, content: Any, file: Path, finder: ImageFinder) -> list[Sample]:
        self.accounted.add(file)
        image = finder.image_of(file, str(content.get("imagePath") or ""))
        if not (image := image or embedded_image(content, file)):
            self._lacks_image(file)
            return []
        label = partial(self.categories.label, source=file)
        return [parse_labelme(content, file, image, label, self.report)]

    def _parse_cvat(self, element: Element, file: Path) -> list[Sample]:
        self.accounted.add(file)
        items = parse_cvat(element, file, self.report)
        names = list(dict.fromkeys(shape.name for item in items for shape in item.shapes))
        labels = dict(zip(names, self.categories.labels(names, file), strict=True))
        samples = []
        for subset in dict.fromkeys(item.subset for item in items):
            members = [item for item in items if item.subset == subset]
            bases = _image_folders(file, subset or file.stem)
            images = self._locate([item.name for item in members], bases, file)
            for item, image in zip(members, images, strict=True):
                if self._keeps(image):
                    label = labels.__getitem__
                    samples.append(
                        shapes_to_sample(item.shapes, image, item.size, label, self.report)
                    )
                    self.split_of[image] = split_named(subset) or "train"
        return samples

    def _parse_coco(self, content: Any, file: Path) -> list[Sample]:
        self.accounted.add(file)
        columns = parse_coco(content, file, self.report)
        names, ids = columns.names.tolist(), columns.category_ids.tolist()
        labels = self.categories.labels(names, file)
        used = np.unique(columns.category).tolist()
        self.categories.set_ids(
            [(labels[i], _number(ids[i]), str(columns.supercategories[i])) for i in used], file
        )
        images = self._coco_images(content, file, columns.files.tolist())
        by_id = dict(zip(columns.image_ids.tolist(), images, strict=True))
        self.coco_ids[file] = CocoIds(by_id, dict(zip(ids, names, strict=True)))

        samples = coco_samples(columns, images, labels)
        samples = with_sizes([sample for sample in samples if self._keeps(sample.path)])
        refuse_misread_boxes(samples, XYWH, file)
        return samples

    def _coco_images(self, content: Any, file: Path, written: list[str]) -> list[Path]:
        """Finds a COCO file's images. Those of the discovery page lie exactly where it says."""
        if isinstance(discovery := content.get("discovery"), dict):
            folder = discovery.get("folder")
            bases = [file.parent, *([Path(folder)] if isinstance(folder, str) else [])]
            images = self._locate(written, bases, file, exact=True)
            if not self.subset and (missing := self.missing.intersection(images)):
                raise UserError(
                    f"{min(missing)} does not exist; restore it, or move {file} into the folder "
                    "that holds discover.html"
                )
            for image_folder in {image.parent for image in images}:  # it holds unnamed ones too
                self.accounted.update(self.files_under(image_folder))
            return images
        bases = _image_folders(file, file.stem.removeprefix("instances_"))
        return self._locate(written, bases, file, exact=RELEASED_PAGE in str(content.get("info")))

    def _read_yolo(self, images: list[Path], source: Path) -> list[Sample]:
        """Reads the images with their label files, or returns nothing if none has one."""
        files, orphans = pair_labels(images)
        if not files:
            return []
        self.accounted.update(files.values(), orphans)
        unlabelled = [image for image in images if image not in files]
        if orphans:
            self.report.add("label files that match no image, ignored", orphans[0], len(orphans))
        if shared := [file for file, uses in Counter(files.values()).items() if uses > 1]:
            what = "label files that match several images, given to each"
            self.report.add(what, shared[0], len(shared), "give each image a different name")
        if unlabelled and 2 * len(orphans) >= len(unlabelled) and not self.subset:
            what = "images without a label file, left out since the unmatched files may be theirs"
            self.report.add(what, unlabelled[0], len(unlabelled), "give both the same name")
            self.accounted.update(unlabelled)
            images = list(files)
        elif unlabelled:
            self.unlabelled.update(unlabelled)
            what = "images without a label file, taken for background"
            self.report.add(what, unlabelled[0], len(unlabelled), BACKGROUND_ADVICE)

        labels_in = cache(partial(self._yolo_labels, source=source))
        samples = []
        for image in images:
            file = files.get(image)
            labels = labels_in(file.parent) if file else {}
            samples.append(read_yolo(image, file, labels, self.description.keypoints, self.report))
        refuse_misread_boxes(samples, CENTRES, source)
        return samples

    def _yolo_labels(self, folder: Path, source: Path) -> dict[int, int]:
        """Returns the label of each class number in a folder of label files."""
        names, file = self.description.names, self.root
        if not names:
            top = self.root if self.root in source.parents else source.parent
            above = [p for p in (folder, *folder.parents) if p.is_relative_to(top)]
            found = (child(place, *NAME_FILES) for place in (folder, *above, source))
            if not (found_file := next(filter(None, found), None)):
                raise UserError(
                    f"{source} has YOLO labels but no class names; add classes.txt, or pass a "
                    "data.yaml with names"
                )
            names, file = self.class_names(found_file), found_file
            self.accounted.add(file)
        labels = dict(zip(names, self.categories.labels(list(names.values()), file), strict=True))
        self.categories.set_ids([(label, number, "") for number, label in labels.items()], file)
        return labels

    def _locate(
        self, written: list[str], bases: list[Path], file: Path, exact: bool = False
    ) -> list[Path]:
        """Returns the file that each written path names, and notes those that are missing."""
        paths, written_as = [], dict[Path, str]()
        for text, path in zip(written, locate(written, bases, exact), strict=True):
            text = text.replace("\\", "/")
            if path is None:
                self.missing.add(path := bases[0] / text)
            elif Path(first := written_as.setdefault(path, text)) != Path(text):
                raise UserError(
                    f"{file} names {first} and {text}, but only one image of that name is here; "
                    "restore the other"
                )
            paths.append(path)
        return paths

    def _keeps(self, image: Path) -> bool:
        """Tells whether to keep an image. Without `--subset`, a missing one is named when used."""
        if self.subset and image in self.missing:
            self.report.add("missing images, left out under --subset", image)
            return False
        return True

    def _lacks_image(self, annotation: Path) -> None:
        if not self.subset:
            raise UserError(f"{annotation} has no image of its name; restore it, or pass --subset")
        self.accounted.add(annotation)
        self.report.add("annotation files without an image, left out under --subset", annotation)

    def _nothing_in(self, source: Path, images: list[Path], files: list[Path]) -> UserError:
        nearby = self.files_under(self.root) if images else []
        unread = [file for file in nearby if file not in self.accounted]
        return NoAnnotationsError(why_no_annotations(source, images, files, unread))


def _image_folders(file: Path, part: str) -> list[Path]:
    """Returns the folders from which an annotation file's paths may start, the likeliest first."""
    folders = []
    for root in (file.parent, file.parent.parent):
        for images in filter(None, (child(root, "images", "JPEGImages", "data"), root)):
            folders += [child(images, part), images]
    return [folder for folder in folders if folder and folder.is_dir()]


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else None
