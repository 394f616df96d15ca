"""The sets of images that an OOD detector is evaluated on."""

from typing import NamedTuple

from datasets.ood import ImageSet, OodBenchmark
from engine.checks import check_images
from util.structures import Sample


class ImageSets(NamedTuple):
    test: ImageSet  # in distribution
    ood: dict[str, ImageSet]
    mixed: ImageSet | None  # known and unknown objects in the same images
    is_partial: bool

    def all(self) -> list[ImageSet]:
        return [self.test, *self.ood.values(), *([self.mixed] if self.mixed else [])]

    def distinct_samples(self) -> list[Sample]:
        """Returns each image once, though the mixed set shares images with the others."""
        by_path = {sample.path: sample for images in self.all() for sample in images.samples}
        return list(by_path.values())


def read_image_sets(benchmark: OodBenchmark) -> ImageSets:
    """Reads and checks the benchmark's test images, OOD sets and mixed set."""
    sets = ImageSets(
        benchmark.test(), benchmark.ood_sets(), benchmark.mixed(), benchmark.is_partial
    )
    for images in sets.all():
        check_images(images.samples)
    return sets
