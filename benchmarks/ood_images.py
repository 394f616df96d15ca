"""The images on which `benchmarks.ood_pairs` compares OOD methods."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from datasets.benchmark import deterministic_subset
from datasets.custom.dataset import CustomDataset
from datasets.custom.ood import open_ood_benchmark
from datasets.ood import OodDataConfig
from util.structures import ClassSplit, Sample, relabelled

TUNING_SHARE = 1 / 3  # of each set of OOD photographs
DOMAIN_IMAGES = 120  # at most: those of one dataset are much alike


class Images(NamedTuple):
    classes: ClassSplit
    train: list[Sample]
    test: list[Sample]  # in distribution
    ood: dict[str, list[Sample]]

    def lists(self) -> list[list[Sample]]:
        return [self.train, self.test, *self.ood.values()]


def scenes(data: OodDataConfig) -> Images:
    """Returns a run's scenes. With `--tuning-classes`, they hold no test image or OOD shape."""
    benchmark = open_ood_benchmark(data)
    ood = {name: images.samples for name, images in benchmark.ood_sets().items()}
    return Images(benchmark.classes, benchmark.training()[0], benchmark.test().samples, ood)


def photographs(
    data: OodDataConfig, domains: Sequence[Path], also_known: Sequence[str], tuning: bool
) -> Images:
    """Returns VOC, against the images of COCO, Open Images and `domains` without a VOC class.

    For tuning, held-out training images and a third of the OOD images replace the others.
    """
    benchmark = open_ood_benchmark(data)
    classes, (train, held_out) = benchmark.classes, benchmark.training()
    everyday = benchmark.data.coco("train2017", lambda name, _: classes.label_or_unknown(name))
    everyday += [sample for images in benchmark.ood_sets().values() for sample in images.samples]
    sets = {"COCO and Open Images": _part(_without_known(everyday, classes), tuning)}
    for path in domains:
        dataset = CustomDataset(path.resolve(), subset=False)
        known = {dataset.classes.label_or_unknown(name) for name in also_known}
        samples = dataset.split("train") + dataset.split("test")
        samples = [sample for sample in samples if known.isdisjoint(sample.labels)]
        samples = _without_known(relabelled(samples, dataset.classes, classes), classes)
        samples = _part(deterministic_subset(samples, DOMAIN_IMAGES), tuning)
        sets.setdefault("other domains", []).extend(samples)
    return Images(classes, train, held_out if tuning else benchmark.test().samples, sets)


def _part(samples: list[Sample], tuning: bool) -> list[Sample]:
    """Returns the images that are kept for tuning, or all the others."""
    kept = deterministic_subset(samples, round(TUNING_SHARE * len(samples)), "tuning")
    paths = {sample.path for sample in kept}
    return [sample for sample in samples if (sample.path in paths) == tuning]


def _without_known(samples: list[Sample], classes: ClassSplit) -> list[Sample]:
    return [sample for sample in samples if (sample.labels == classes.unknown).all()]
