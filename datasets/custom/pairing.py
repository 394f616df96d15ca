"""Pairs images with their annotation files, in the formats that have one file for each image."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from datasets.custom.paths import as_on_disk, child, listing, split_named
from util.errors import UserError
from util.image_files import image_suffixes, is_image
from util.structures import name_key

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "label_list.txt")
NOT_LABELS = ("readme", "license", "train.", "val.", "valid.", "test.", *NAME_FILES)


class ImageFinder:
    """Finds the images of VOC's and LabelMe's files by stem: the paths in them are often stale."""

    def __init__(self, root: Path, files_under: Callable[[Path], list[Path]]) -> None:
        self.root, self.files_under = root, files_under
        self.annotation_of: dict[Path, Path] = {}

    @cached_property
    def homes(self) -> list[Path]:
        """Returns the folders of images in and just above the root, the nearest first."""
        folders = (self.root, *self.root.parents[:2])
        return list(filter(None, (child(folder, "JPEGImages", "images") for folder in folders)))

    @cached_property
    def _by_stem(self) -> dict[str, set[Path]]:
        by_stem: dict[str, set[Path]] = {}
        for folder in (self.root, *self.homes[:1]):
            for path in filter(is_image, self.files_under(folder)):
                for stem in (path.stem, path.name):  # a.xml, or a.jpg.xml
                    by_stem.setdefault(name_key(stem), set()).add(path)
        return by_stem

    def has_image_beside(self, file: Path) -> bool:
        images = self._by_stem.get(name_key(file.stem), ())
        return any(image.parent == file.parent for image in images)

    def with_subfolders(self, files: list[Path], everywhere: list[Path]) -> list[Path]:
        """Returns the annotation files, with those of the root's subfolders that belong with them.

        They do if both lie beside their images. A subfolder that is named like a split is not
        taken.
        """
        if len(everywhere) <= len(files) or not any(map(self.has_image_beside, files)):
            return files
        deeper = [file for file in everywhere if file.parent != files[0].parent]
        deeper = [file for file in deeper if split_named(file.parent.name) is None]
        return files + list(filter(self.has_image_beside, deeper))

    def image_of(self, file: Path, written: str = "") -> Path | None:
        """Returns the image that has an annotation file's stem.

        It is sought beside the file, at the path `written` in it, in a folder named like the
        file's, and then in the nearest folder of images.
        """
        named = as_on_disk(file.parent / written.replace("\\", "/"))
        if written and not self.has_image_beside(file) and named.is_file():
            images = [Path(os.path.normpath(named))]
        else:
            images = self._namesakes(file, named.name)
        if len(images) > 1:
            raise UserError(f"{file} could belong to {images[0]} or {images[1]}; remove one")
        if images and (other := self.annotation_of.setdefault(images[0], file)) != file:
            raise UserError(
                f"{other} and {file} both belong to {images[0]}; remove one, or restore its image"
            )
        return images[0] if images else None

    def _namesakes(self, file: Path, written_name: str) -> list[Path]:
        split = split_named(file.parent.name)
        images = [
            image
            for image in sorted(self._by_stem.get(name_key(file.stem), ()))
            if split is None or split_named(image.parent.name) in (None, split)
        ]
        for preferred in (
            [image for image in images if image.parent == file.parent],
            [image for image in images if image.parent.name == file.parent.name],
            [image for image in images if image.parent.parent == file.parent.parent],
            [image for image in images if image.parent in self.homes],
            [image for image in images if image.stem == file.stem],
            [image for image in images if image.name == written_name],
        ):
            images = [image for image in images if image in preferred] or images
        return images


def label_folders(folder: Path) -> list[Path]:
    """Returns where YOLO's label files for a folder of images may lie, the usual place first:
    under labels/ in place of the path's last images/, beside the images, or in a labels/ there."""
    places = [folder, folder / "labels"]
    for above in (folder, *folder.parents):
        if above.name.casefold() in ("images", "jpegimages"):
            places.insert(0, above.with_name("labels") / folder.relative_to(above))
            break
    return list(map(as_on_disk, places))


def pair_labels(images: list[Path]) -> tuple[dict[Path, Path], list[Path]]:
    """Returns the YOLO label file of each image that has one, and the files that have no image."""
    by_folder: dict[Path, list[Path]] = {}
    for image in images:
        by_folder.setdefault(image.parent, []).append(image)
    files: dict[Path, Path] = {}
    orphans: list[Path] = []
    for folder, members in by_folder.items():
        # Another split's list may name the folder's other images.
        names = [name for name in listing(folder).names if name.lower().endswith(image_suffixes())]
        stems = {name.rpartition(".")[0] for name in names} | {image.stem for image in members}
        for place in label_folders(folder):
            label_of, unmatched = _match_stems(stems, place)
            orphans += unmatched
            if label_of:
                files |= {m: place / label_of[m.stem] for m in members if m.stem in label_of}
                break
    paired = set(files.values())
    return files, [file for file in dict.fromkeys(orphans) if file not in paired]


def _match_stems(stems: set[str], folder: Path) -> tuple[dict[str, str], list[Path]]:
    """Returns each stem's text file in a folder, and the folder's other label files."""
    present, label_of = listing(folder), {}
    for stem in stems:
        name = present.find(f"{stem}.txt")
        # In another spelling, it may be another image's.
        if name and (name[:-4] == stem or name[:-4] not in stems):
            label_of[stem] = name
    matched = set(label_of.values())
    texts = [name for name in present.names if name.lower().endswith(".txt")]
    others = [n for n in texts if n not in matched and not n.lower().startswith(NOT_LABELS)]
    return label_of, [folder / name for name in others]
