"""Where a user's dataset keeps its splits."""

import re
from dataclasses import replace
from pathlib import Path

from datasets.custom.description import Description, read_description
from datasets.custom.paths import SPLIT_NAMES, child, files_in, split_named, subfolders
from util.errors import UserError
from util.image_files import image_suffixes
from util.report import InputReport

Splits = dict[str, list[Path]]

YAML_SUFFIXES = (".yaml", ".yml")
# COCO's other kinds of annotation, and Label Studio's notes.
NOT_BOXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "notes.")
PART_FOLDERS = ("images", "jpegimages", "annotations", "labels")


def find_layout(path: Path, report: InputReport, within: tuple[Path, ...] = ()) -> Description:
    """Describes the dataset at a file or folder. `within` are the YAML files that led here."""
    if path.suffix.lower() in YAML_SUFFIXES:
        return _described(path, report, within)
    if not path.is_dir():
        is_json = path.suffix.lower() == ".json"
        return Description(_with_siblings(path) if is_json else {"train": [path]})
    files = [file for file in files_in(path, *YAML_SUFFIXES) if file.resolve() not in within]
    usual = [file for file in files if file.stem.casefold() in ("data", "dataset")]
    candidates = usual if usual or within else files
    if len(candidates) == 1:
        return _described(candidates[0], report, within)
    if splits := _splits_of(path):
        return Description(splits)
    if inner := _only_subfolder(path):
        return find_layout(inner, report, within)
    return Description({"train": [path]})


def json_files(folder: Path) -> list[Path]:
    """Returns the JSON files in a folder, or else in its annotations/, that may hold boxes."""
    files = files_in(folder, ".json") or files_in(child(folder, "annotations"), ".json")
    return [file for file in files if not file.name.startswith(NOT_BOXES)]


def _described(file: Path, report: InputReport, within: tuple[Path, ...]) -> Description:
    if file.resolve() in within:
        raise UserError(f"{file} names itself as its training data; name the annotations")
    outer = read_description(file, report)
    if not outer.splits and not outer.names:
        raise UserError(f"{file} has no `train:`; add the path of the training annotations")
    sources = outer.splits.get("train", []) if outer.splits else [file.parent]
    if len(sources) != 1:
        return outer
    # One path may be a whole dataset, to which this file adds tasks or a test split.
    inner = find_layout(sources[0], report, (*within, file.resolve()))
    others = {split: paths for split, paths in outer.splits.items() if split != "train"}
    return replace(
        outer,
        splits=inner.splits | others,
        names=outer.names or inner.names,
        keypoints=outer.keypoints or inner.keypoints,
        crowds_are_objects=outer.crowds_are_objects or inner.crowds_are_objects,
        files=outer.files + inner.files,
    )


def _only_subfolder(folder: Path) -> Path | None:
    """Returns the one subfolder into which an archive was unpacked, if that is all there is."""
    inner = subfolders(folder)
    if len(inner) != 1 or inner[0].name.casefold() in PART_FOLDERS:
        return None
    if inner[0].resolve() in (folder.resolve(), *folder.resolve().parents):  # a link back up
        return None
    return None if files_in(folder, ".json", ".xml", *image_suffixes()) else inner[0]


def _splits_of(folder: Path) -> Splits:
    """Returns the splits that a folder's lists, file names or subfolders give, if any do."""
    if sets := child(folder, "ImageSets"):
        if splits := _list_files(child(sets, "Main") or sets):
            return splits
    elif child(folder, "obj.names") and (splits := _list_files(folder)):  # CVAT's YOLO export
        return splits
    if splits := _named_json_files(folder):
        return splits
    if child(folder, "annotations.xml"):  # CVAT's file gives each image its split
        return {"train": [folder]}
    for root in filter(None, (folder, child(folder, "annotations"), child(folder, "images"))):
        if "train" in (splits := _named_folders(root)):
            return splits
    if splits := _list_files(folder):
        return splits
    splits = _named_folders(folder)  # val and test, and nothing else
    return splits if len(splits) == len(subfolders(folder)) > 1 else {}


def _list_files(folder: Path) -> Splits:
    def find(*stems: str) -> Path | None:
        file = child(folder, *(f"{stem}.txt" for stem in stems))
        labels_an_image = file and child(folder, *(file.stem + s for s in image_suffixes()))
        return None if labels_an_image else file

    found = {split: find(*words) for split, words in SPLIT_NAMES.items()}
    both = find("trainval")
    if both and (found["test"] or not found["train"]):
        found |= {"train": both, "val": None}
    return {split: [file] for split, file in found.items() if file} if found["train"] else {}


def _named_folders(root: Path) -> Splits:
    splits: Splits = {}
    for folder in subfolders(root):
        if split := split_named(folder.name):
            splits.setdefault(split, []).append(folder)
    return {split: splits[split] for split in SPLIT_NAMES if split in splits}


def _named_json_files(folder: Path) -> Splits:
    """Returns the COCO files by the split in their names, as in train2.json or x_val.json."""
    files = json_files(folder)
    trained = [file for file in files if "train" in file.name.casefold()]
    trained = [file for file in trained if "val" not in file.name.casefold()] or trained
    if not trained or _is_per_image(trained[0]):
        return {}
    splits = _with_siblings(trained[0]) | {"train": trained}
    for file in files:
        named = set(map(split_named, re.findall("[a-zA-Z]+", file.stem))) - {None}
        if named in ({"val"}, {"test"}) and file not in trained:
            split = str(named.pop())
            splits[split] = list(dict.fromkeys([*splits.get(split, []), file]))
    return {split: splits[split] for split in SPLIT_NAMES if split in splits}


def _is_per_image(file: Path) -> bool:
    """Tells LabelMe's train_001.json from a COCO file, without parsing either."""
    with file.open("rb") as stream:
        return re.search(rb'"(shapes|imageData)"\s*:', stream.read(4096)) is not None


def _with_siblings(file: Path) -> Splits:
    """Pairs train/x.json with valid/x.json, and x_train.json with x_val.json."""
    splits = {"train": [file]}
    in_split_folder = split_named(file.parent.name) == "train"
    for split in ("val", "test"):
        others: list[Path | None] = []
        if in_split_folder:
            folders = _named_folders(file.parent.parent).get(split, [])
            others = [child(folder, file.name) for folder in folders]
        elif "train" in file.name.casefold():
            words = SPLIT_NAMES[split]
            names = [re.sub("train(ing)?", word, file.name, flags=re.I) for word in words]
            others = [child(file.parent, *names)]
        if found := [other for other in others if other]:
            splits[split] = found
    return splits
