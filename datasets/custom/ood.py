"""A user's dataset as an OOD benchmark: its first task's classes are in distribution."""

from pathlib import Path

from datasets.benchmark import is_custom
from datasets.custom.dataset import CustomDataset
from datasets.ood import ImageSet, OodBenchmark, OodDataConfig
from util.errors import UserError
from util.structures import ClassSplit, Sample, relabelled


class CustomOodBenchmark(OodBenchmark):
    def _id_classes(self, config: OodDataConfig) -> ClassSplit:
        if config.tuning_classes:
            raise UserError(
                "--tuning-classes is for the built-in benchmarks; list tasks in a YAML file"
            )
        self.dataset = CustomDataset(Path(str(config.benchmark)), config.subset)
        classes = self.dataset.classes
        return classes.extended(0, classes, classes.introduced(1))

    def _images(self, split: str) -> list[Sample]:
        return relabelled(self.dataset.splits[split], self.dataset.classes, self.classes)

    def _trainable(self) -> list[Sample]:
        return [sample.only(range(self.classes.unknown)) for sample in self._images("train")]

    def test(self) -> ImageSet:
        """Without the images that show an unknown object, unless most of them do."""
        samples = self._images("test")
        clean = list(filter(self._is_in_distribution, samples))
        if 2 * sum(len(s.labels) > 0 for s in clean) > len(samples) - len(
            self._without_known(samples)
        ):
            return ImageSet("test", self._capped(clean, "test"))
        samples = [s for s in samples if not len(s.labels) or s.labels.min() < self.classes.unknown]
        return ImageSet("test, with unknown objects", self._capped(samples, "test"))

    def mixed(self) -> ImageSet | None:
        samples = self._capped(self._images("test"), "test")
        return None if all(map(self._is_in_distribution, samples)) else ImageSet("test", samples)

    def _test_sets(self) -> dict[str, ImageSet]:
        if self.config.ood_sets:
            return super()._test_sets()
        samples = [s for s in self._without_known(self._images("test")) if len(s.labels)]
        return {"others": ImageSet("test, the other classes alone", samples)} if samples else {}


def open_ood_benchmark(config: OodDataConfig, downloading: bool = False) -> OodBenchmark:
    return (CustomOodBenchmark if is_custom(config.benchmark) else OodBenchmark)(
        config, downloading
    )
