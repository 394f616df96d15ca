"""Keeps the images that are scored apart from those that are trained on, copies included."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from util.boxes import sort_corners
from util.files import digest
from util.fingerprint import Link, link_images
from util.report import InputReport
from util.structures import Sample

TEST_SHARE = 0.2  # of the images, if a dataset has no test split
ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}")  # its augmented copies share the start
MAX_OVERSHOOT = 1.5  # a group is passed over if it would make the held-out part this much too large
MAX_GROUP_RATIO = 2.5  # of a group to the held-out part, when no smaller one is left
MAX_GROUP_SHARE = 2 / 3  # of all images; a larger group is one long video, or one fixed scene
MAX_RIGID_ERROR, MAX_BOX_SHIFT = 0.01, 0.001  # of the image's side

Group = list[Sample]


def without_copies(
    samples: list[Sample],
    trained: list[Sample],
    split: str,
    report: InputReport,
    *,
    missing: Collection[Path] = (),
    strict: bool = False,
) -> list[Sample]:
    """Returns a given split without the training images and their copies.

    Near copies are only counted, since the split is the user's, unless `strict`. `missing` files
    cannot be compared.
    """
    trained_ids = {sample.id for sample in trained}
    kept = {sample.id: sample for sample in samples if sample.id not in trained_ids}
    if repeated := [sample.path for sample in samples if sample.id in trained_ids]:
        report.add(f"{split} images that are training images, left out", repeated[0], len(repeated))

    scored = [sample for sample in kept.values() if sample.path not in missing]
    originals = [sample for sample in trained if sample.path not in missing]
    similar: dict[str, str] = {}
    for link in link_images([s.path for s in scored], [s.path for s in originals]):
        sample, original = scored[link.first], originals[link.second]
        pair = f"{sample.path} and {original.path}"
        is_copy = link.is_copy and _has_same_objects(sample, original, link)
        if sample.id in kept and (is_copy or strict):
            del kept[sample.id]
            report.add(f"{split} images that are copies of training images, left out", pair)
        similar.setdefault(sample.id, pair)
    what = f"{split} images that closely resemble a training image, scored all the same"
    for image_id, pair in similar.items():
        if image_id in kept:
            report.add(what, pair)
    return list(kept.values())


def split_off_test(
    samples: list[Sample], report: InputReport, missing: Collection[Path] = (), by_id: bool = False
) -> tuple[list[Sample], list[Sample]]:
    """Returns the training samples, and a fifth to test on. There must be at least two.

    With `by_id` they are parted as version 0.1 did, whatever they show, and the test images with a
    near copy in training are left out.
    """
    count = TEST_SHARE * len(samples)
    uncompared = {sample.path for sample in samples} if by_id else missing
    tested = hold_out(samples, count, report, keep_classes=True, missing=uncompared)
    ids = {sample.id for sample in tested}
    trained = [sample for sample in samples if sample.id not in ids]
    if by_id:
        tested = without_copies(tested, trained, "test", report, missing=missing, strict=True)
    return trained, tested


def hold_out(
    samples: list[Sample],
    count: float,
    report: InputReport,
    *,
    salt: str = "",
    keep_classes: bool = False,
    missing: Collection[Path] = (),
) -> list[Sample]:
    """Returns about `count` samples, chosen as if at random but by id, each with its near copies.

    With `keep_classes`, a class's last image stays behind, unless every image is one.
    """
    shuffled = sorted(samples, key=lambda sample: digest([salt + sample.id]))
    pairs = _near_copies([sample for sample in samples if sample.path not in missing])
    # If no split keeps the groups whole, large ones are cut where their images differ most.
    for max_size in (len(samples), math.ceil(count), 1):
        groups = _groups(shuffled, pairs, max_size)
        chosen = _choose(groups, count, keep_classes)
        largest = max(map(len, groups))
        if 2 * len(chosen) >= count and largest <= MAX_GROUP_SHARE * len(samples):
            break
    ids = {sample.id for sample in chosen or shuffled[:1]}

    for group in groups:
        what = "images kept on one side of a held-out split, as copies or near copies of others"
        report.add(what, f"{group[-1].path} and {group[0].path}", len(group) - 1)
    crossing = [pair for pair in pairs if (pair[0].id in ids) != (pair[1].id in ids)]
    for sample in {s.id: s for pair in crossing for s in pair if s.id in ids}.values():
        what = "held-out images that closely resemble a training image"
        advice = (
            "no split avoids it, so the results are optimistic; add a test split of other images"
        )
        report.add(what, sample.path, advice=advice)
    return [sample for sample in samples if sample.id in ids]


def _has_same_objects(copy: Sample, original: Sample, link: Link) -> bool:
    """Tells whether a supposed copy has the original's boxes.

    Two photographs of a fixed scene may differ only in objects that are too small for the pixels to
    show it.
    """
    if link.affine is None:  # the files are equal
        return True
    if len(original.labels) and not len(copy.labels):
        return False
    affine = np.array(link.affine)
    is_rigid = np.abs(affine - affine.round()).max() < MAX_RIGID_ERROR  # a flip or a right angle
    affine = affine.round() if is_rigid else affine
    corners = copy.boxes.reshape(-1, 2) / copy.size - 0.5
    moved = np.c_[corners[:, ::-1], np.ones(len(corners))] @ affine
    boxes = sort_corners((moved[:, 1::-1] + 0.5).reshape(-1, 4))[:, None]  # (N, 1, 4), in fractions
    others = original.boxes / (original.size * 2)
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    if is_rigid:
        tolerance = MAX_BOX_SHIFT + 1 / min(*copy.size, *original.size)
        is_same = (np.abs(boxes - others) <= tolerance).all(-1)
    else:  # boxes were cropped, or drawn around rotated ones
        is_same = ((centres >= others[:, :2]) & (centres <= others[:, 2:])).all(-1)
    is_matched = (is_same & (copy.labels[:, None] == original.labels)).any(1)
    is_in_view = ((centres > 0) & (centres < 1)).all((1, 2))
    return bool(is_matched[is_in_view].all())


def _near_copies(samples: list[Sample]) -> list[tuple[Sample, Sample]]:
    """Returns the pairs of samples that must not be parted, the most certain first."""
    pairs, first_of = [], dict[str, Sample]()
    for sample in samples:
        if match := ROBOFLOW_NAME.fullmatch(sample.path.stem):
            first = first_of.setdefault(match[1], sample)
            if first is not sample:
                pairs.append((first, sample))
    links = link_images([sample.path for sample in samples])
    return pairs + [(samples[link.first], samples[link.second]) for link in links]


def _groups(
    samples: list[Sample], pairs: Iterable[tuple[Sample, Sample]], max_size: int
) -> list[Group]:
    """Joins the pairs in turn, unless a group would pass `max_size`. Groups keep their order."""
    group_of = {sample.id: [sample] for sample in samples}
    for first, second in pairs:
        small, large = sorted((group_of[first.id], group_of[second.id]), key=len)
        if small is not large and len(small) + len(large) <= max_size:
            large += small
            group_of |= dict.fromkeys((sample.id for sample in small), large)
    return list({group[0].id: group for group in group_of.values()}.values())


def _choose(groups: list[Group], count: float, keep_classes: bool) -> list[Sample]:
    """Takes groups in turn until they hold `count` samples."""

    def images_by_class(samples: Iterable[Sample]) -> Counter[int]:
        if not keep_classes:
            return Counter()
        return Counter(label for sample in samples for label in set(sample.labels.tolist()))

    left = images_by_class(sample for group in groups for sample in group)
    chosen: list[Sample] = []
    too_large = []
    for group in groups:
        if len(chosen) >= count:
            break
        if len(chosen) + len(group) > math.ceil(MAX_OVERSHOOT * count):
            too_large.append(group)
        elif all(left[label] > n for label, n in images_by_class(group).items()):
            left.subtract(images_by_class(group))
            chosen += group
    for group in sorted(too_large, key=len):
        is_needed = 2 * len(chosen) < count and len(group) <= MAX_GROUP_RATIO * count
        if is_needed and all(left[label] > n for label, n in images_by_class(group).items()):
            return chosen + group
    return chosen
