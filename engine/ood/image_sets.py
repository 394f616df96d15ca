"""The sets of images that an OOD detector is evaluated on, without any that it has learnt."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from datasets.custom.ood import open_ood_benchmark
from datasets.ood import ImageSet, OodBenchmark, OodDataConfig
from engine.checkpoint import Checkpoint
from engine.checks import check_images, image_digests
from engine.config.ood import OodConfig
from engine.trained_images import copies_among, was_trained_on, without_trained
from util.errors import UserError
from util.process import log
from util.structures import Sample

BUILT_IN_SETS = ("coco", "openimages")


class ImageSets(NamedTuple):
    test: ImageSet  # in distribution
    ood: dict[str, ImageSet]
    mixed: ImageSet | None  # known and unknown objects in the same images
    is_partial: bool

    def all(self) -> list[ImageSet]:
        sets = [self.test, *self.ood.values()]
        return [*sets, self.mixed] if self.mixed else sets

    def distinct_samples(self) -> list[Sample]:
        """Returns each image once, though the mixed set shares images with the others."""
        by_path = {sample.path: sample for images in self.all() for sample in images.samples}
        return list(by_path.values())


def read_image_sets(
    benchmark: OodBenchmark, training: list[Sample], checkpoint: Checkpoint[OodConfig] | None
) -> ImageSets:
    """Reads and checks the test images, the OOD sets and the mixed set, and prints their account.

    Images are left out if they copy one of `training`, or one that `checkpoint` was trained on. A
    published list stands as it is.
    """
    sets = ImageSets(
        benchmark.test(), benchmark.ood_sets(), benchmark.mixed(), benchmark.is_partial
    )
    for images in sets.all():
        check_images(images.samples)
    if checkpoint and benchmark.config.is_custom:
        sets = _without_trained(sets, checkpoint, benchmark.config.benchmark)
    id_images = training + sets.test.samples
    id_digests = {*image_digests(id_images), *(checkpoint.trained_images if checkpoint else ())}
    for name, images in sets.ood.items():
        if not images.published:
            sets.ood[name] = _without_id_images(benchmark, name, images, id_images, id_digests)

    if summary := benchmark.summary():
        log(summary)
    if not sets.ood:
        log(
            "there is no OOD set, since no test image shows unknown objects alone, so FPR95 and "
            "AUROC are not measured; --ood-sets adds one, now or later with --eval"
        )
    return sets


def read_for_evaluation(
    data: OodDataConfig, checkpoint: Checkpoint[OodConfig], downloading: bool
) -> ImageSets:
    """Returns the sets of `--eval`.

    A custom dataset without splits is all test images, unless it is the run's, and unchanged.
    """
    data.require_present()
    learned = None
    if data.is_custom and not _is_training_dataset(data, checkpoint):
        learned = checkpoint.classes
    benchmark = open_ood_benchmark(data, downloading, learned)
    if checkpoint.classes.names != benchmark.classes.names:
        raise UserError(f"{checkpoint.path} has other classes than {data.benchmark}")
    training = []
    if data.ood_sets:  # an edited copy is recognised only beside its original
        as_trained = checkpoint.config.data if learned else _as_trained(data, checkpoint)
        with suppress(UserError):  # the training images are gone
            trained, held_out = open_ood_benchmark(as_trained).training()
            training = [sample for sample in trained + held_out if sample.path.exists()]
    return read_image_sets(benchmark, training, checkpoint)


def _as_trained(data: OodDataConfig, checkpoint: Checkpoint[OodConfig]) -> OodDataConfig:
    """Returns the run's data settings, at the paths that the data now has."""
    return replace(checkpoint.config.data, benchmark=data.benchmark, data=data.data)


def _is_training_dataset(data: OodDataConfig, checkpoint: Checkpoint[OodConfig]) -> bool:
    with suppress(UserError):  # it has no training split; any other fault is raised again later
        benchmark = open_ood_benchmark(_as_trained(data, checkpoint))
        trained, _ = benchmark.training()
        same_classes = benchmark.classes.names == checkpoint.classes.names
        return same_classes and all(was_trained_on(checkpoint, trained))
    return False


def _without_trained(
    sets: ImageSets, checkpoint: Checkpoint[OodConfig], benchmark: str | None
) -> ImageSets:
    unseen = without_trained(sets.distinct_samples(), [checkpoint], benchmark)
    paths = {sample.path for sample in unseen}

    def filtered(images: ImageSet) -> ImageSet:
        samples = [sample for sample in images.samples if sample.path in paths]
        if not samples:
            raise UserError(
                f"{checkpoint.path} was trained on every image of the list {images.source!r}; "
                "pass other images as --benchmark or --ood-sets"
            )
        return images._replace(samples=samples)

    return sets._replace(
        test=filtered(sets.test),
        ood={name: filtered(images) for name, images in sets.ood.items()},
        mixed=filtered(sets.mixed) if sets.mixed else None,
    )


def _without_id_images(
    benchmark: OodBenchmark,
    name: str,
    images: ImageSet,
    id_images: list[Sample],
    id_digests: Collection[str],
) -> ImageSet:
    """Returns an OOD set without its in-distribution images, which would count as errors."""
    config, samples = benchmark.config, images.samples
    pairs = zip(samples, image_digests(samples), strict=True)
    copies = {sample.path for sample, digest in pairs if digest in id_digests}
    # Finding edited copies decodes every image, so a protocol's usual sets are spared it.
    if config.ood_sets and (config.is_custom or name not in BUILT_IN_SETS):
        copies |= copies_among(samples, [sample.path for sample in id_images]).keys()
    kept = []
    for sample in samples:
        if sample.path in copies:
            benchmark.report.add("OOD images left out as copies of ID images", sample.path)
        elif (sample.labels != benchmark.classes.unknown).any():
            benchmark.report.add("OOD images left out for a box of an ID class", sample.path)
        else:
            kept.append(sample)
    if not kept:
        raise UserError(
            f"every image of the OOD set {name} has a box of an in-distribution class, or copies "
            "a training or test image; pass other images as --ood-sets"
        )
    return images._replace(samples=kept)
