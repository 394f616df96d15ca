"""Tells the user which files of a dataset were not read, and why a source gave no annotations."""

from collections.abc import Collection, Iterable
from pathlib import Path

from datasets.custom.layout import NOT_BOXES, YAML_SUFFIXES
from datasets.custom.pairing import NAME_FILES, label_folders, pair_labels
from util.image_files import image_suffixes
from util.images import has_frames, opened
from util.report import InputReport

EXPORT = "export the labels as COCO JSON, VOC XML, YOLO text, LabelMe JSON or CVAT XML"
OTHER_FORMATS = {  # by suffix: what such a file is, and what to do
    (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"): "an archive; unpack it, and pass the folder",
    (".csv", ".tsv", ".xlsx", ".xls"): f"a table (CSV or spreadsheet), which is not read; {EXPORT}",
    (".tfrecord", ".record", ".parquet", ".jsonl"): f"in a format that is not read; {EXPORT}",
    (".heic", ".heif", ".dcm"): "an image that Pillow does not read; convert it to JPEG or PNG",
}
ANNOTATION_SUFFIXES = (".json", ".xml", ".csv", *YAML_SUFFIXES)
PAGED_SUFFIXES = (".gif", ".tif", ".tiff")


def count_unread(files: Iterable[Path], report: InputReport) -> None:
    """Counts the images and the annotation files among files that were not read."""
    for file in files:
        suffix = file.suffix.lower()
        is_yolo = suffix == ".txt" and "labels" in file.parts[-3:] and file.name not in NAME_FILES
        if suffix in image_suffixes():
            report.add("images that no annotation or list names, left out", file)
        elif (is_yolo or suffix in ANNOTATION_SUFFIXES) and not file.name.startswith(NOT_BOXES):
            report.add("annotation files that were not read", file)


def count_unread_pages(images: Iterable[Path], report: InputReport) -> None:
    """Counts the images that have pages or frames beyond the first, which alone is read."""
    for path in images:
        if path.suffix.lower() in PAGED_SUFFIXES:
            with opened(path) as image:
                report.add("images of several pages, read as their first", path, has_frames(image))


def other_format(file: Path) -> str | None:
    """Returns what to tell the user of a file in a format that people try and we do not read."""
    for suffixes, what in OTHER_FORMATS.items():
        if file.suffix.lower() in suffixes:
            return f"{file} is {what}"
    return None


def why_no_annotations(
    source: Path, images: list[Path], files: list[Path], unread: Collection[Path]
) -> str:
    """Returns the likeliest reason why a source has no annotations, and the fix.

    `unread` are the whole dataset's files that nothing has used so far.
    """
    if images:
        expected = label_folders(images[0].parent)[0]
        names = {f"{image.stem}.txt" for image in images}
        if misplaced := next((file for file in unread if file.name in names), None):
            return (
                f"{source} has no label files in {expected}, but {misplaced} looks like one; move "
                f"or rename {misplaced.parent} to that folder"
            )
        _, orphans = pair_labels(images)
        if orphans:
            return (
                f"no label file matches an image: there are {orphans[0]} and {images[0]}; give "
                "each the name of its image"
            )
    if problem := next(filter(None, map(other_format, files)), None):
        return problem
    if other := next((file for file in files if file.suffix.lower() in (".json", ".xml")), None):
        return f"{other} has no annotated images in a format that is read; {EXPORT}"
    return f"{source} holds no annotated images; {EXPORT}"
