"""Every setting of a run of `main_ood.py`. The defaults are the OOD protocol's, on VOC."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from datasets.ood import OodDataConfig
from datasets.transforms import ImageConfig
from engine.config.common import RunConfig, Schedule
from models.ood_config import (
    BaselineConfig,
    IncrementalConfig,
    RcnnConfig,
    SrVaeConfig,
    UncertaintyConfig,
    VocabularyConfig,
)
from util.config import require_positive, to_flat_dict

EVALUATION_FLAGS = {"data", "ood_sets", "leave_out"}  # the weights do not depend on them
_OOD = Schedule(
    steps=18000,
    epochs=17.4,
    batch_size=16,
    lr=0.02,
    backbone_lr=None,
    lr_drops=(12000, 16000),
    warmup=100,
    optimizer="sgd",
    clip=0,
)
_IOD = replace(_OOD, batch_size=8, lr=0.005, warmup=0)


@dataclass(frozen=True, kw_only=True)
class OodConfig:
    """Holds the sections of a run's settings. A third string is the prefix of their flags."""

    run: Annotated[RunConfig, "recipe"] = RunConfig()
    data: Annotated[OodDataConfig, "data"] = OodDataConfig()
    model: Annotated[RcnnConfig, "detector"] = RcnnConfig()
    train: Annotated[Schedule, "training; typed, all but --lr-drops also reach later stages"] = _OOD
    images: Annotated[ImageConfig, "images"] = ImageConfig(crop=False)
    sr_vae: Annotated[SrVaeConfig, "SR-VAE"] = SrVaeConfig()
    uncertainty: Annotated[UncertaintyConfig, "SR-VAE and VOS"] = UncertaintyConfig()
    baselines: Annotated[BaselineConfig, "baselines"] = BaselineConfig()
    incremental: Annotated[IncrementalConfig, "iOD"] = IncrementalConfig()
    vocabulary: Annotated[VocabularyConfig, "OCA"] = VocabularyConfig()
    train_second: Annotated[Schedule, "stage 2 of iOD and OCA", "second_"] = _IOD
    train_third: Annotated[Schedule, "stage 3 of iOD and OCA", "third_"] = replace(
        _IOD, lr=1e-4, lr_drops=(), steps=5000
    )

    def __post_init__(self) -> None:
        for schedule in (self.train, self.train_second, self.train_third):
            require_positive(schedule, "epochs")

    def schedule(self, stage: int) -> Schedule:
        """Returns the schedule of stage 1, 2 or 3. An OOD detector has only the first."""
        return (self.train, self.train_second, self.train_third)[stage - 1]


def training_settings(config: OodConfig) -> dict[str, Any]:
    """Returns the settings that decide the weights, under their flags' names."""
    settings = to_flat_dict(config)
    deciding = {name: value for name, value in settings.items() if name not in EVALUATION_FLAGS}
    return {"program": "ood"} | deciding
