"""A user's dataset as an OOD benchmark: its first task's classes are in distribution."""

from pathlib import Path
from typing import Any

from datasets.benchmark import is_synthetic
from datasets.custom.dataset import CUSTOM_IDENTITY, CustomDataset
from datasets.custom.splits import hold_out
from datasets.ood import (
    HELD_OUT_SALT,
    ImageSet,
    OodBenchmark,
    OodDataConfig,
    PublishedOodBenchmark,
    ScenesOodBenchmark,
)
from util.errors import UserError
from util.structures import ClassSplit, Sample, relabelled


class CustomOodBenchmark(OodBenchmark):
    """Reads a user's dataset under the OOD protocol.

    With `learned`, a trained detector's classes, the dataset is opened for testing alone.
    """

    def __init__(
        self, config: OodDataConfig, downloading: bool = False, learned: ClassSplit | None = None
    ) -> None:
        if config.tuning_classes:
            raise UserError(
                "--tuning-classes is for the built-in benchmarks; list tasks in a YAML file"
            )
        path = Path(str(config.benchmark))
        self.dataset = CustomDataset(
            path, config.subset, test_only=learned is not None, split_by_id=config.split_by_id
        )
        self.learned = learned
        super().__init__(config, downloading)
        self.report = self.data.report = self.dataset.report

    def identity(self) -> dict[str, Any]:
        return CUSTOM_IDENTITY | {"classes": list(self.classes.names)}

    def summary(self) -> str:
        return self.dataset.summary()

    def test(self) -> ImageSet:
        """Returns the test images without those that show an unknown object, unless most do."""
        samples = self._images("test")
        showing_known = [s for s in samples if (s.labels < self.classes.unknown).any()]
        if 2 * sum(map(self._is_in_distribution, showing_known)) > len(showing_known):
            source, samples = "test", list(filter(self._is_in_distribution, samples))
        else:
            source = "test, with unknown objects"
            ood_ids = {sample.id for sample in self._unknown_alone()}
            samples = [sample for sample in samples if sample.id not in ood_ids]
        return ImageSet(source, self._capped(samples, "test"))

    def mixed(self) -> ImageSet | None:
        samples = self._capped(self._images("test"), "test")
        return None if all(map(self._is_in_distribution, samples)) else ImageSet("test", samples)

    def _id_classes(self) -> ClassSplit:
        classes = self.dataset.classes
        return self.learned or classes.extended(0, classes, classes.introduced(1))

    def _trainable(self) -> list[Sample]:
        return [sample.only(range(self.classes.unknown)) for sample in self._images("train")]

    def _default_sets(self) -> dict[str, ImageSet]:
        samples = self._unknown_alone()
        return {"others": ImageSet("test, the other classes alone", samples)} if samples else {}

    def _hold_out(self, samples: list[Sample], count: int) -> list[Sample]:
        if not count or self.config.split_by_id:
            return super()._hold_out(samples, count)
        missing = self.dataset.missing
        return hold_out(samples, count, self.report, salt=HELD_OUT_SALT, missing=missing)

    def _images(self, split: str) -> list[Sample]:
        return relabelled(self.dataset.split(split), self.dataset.classes, self.classes)

    def _unknown_alone(self) -> list[Sample]:
        """Returns the test images that show an unknown object and no known one."""
        samples = self._without_known(self._images("test"))
        return [sample for sample in samples if len(sample.labels)]


def open_ood_benchmark(
    config: OodDataConfig, downloading: bool = False, learned: ClassSplit | None = None
) -> OodBenchmark:
    """Opens `config.benchmark` under the OOD protocol.

    Given a trained detector's classes as `learned`, a user's dataset needs no training split, and
    one that has no splits is all test images.
    """
    if config.is_custom:
        return CustomOodBenchmark(config, downloading, learned)
    if is_synthetic(config.benchmark):
        return ScenesOodBenchmark(config, downloading)
    return PublishedOodBenchmark(config, downloading)
