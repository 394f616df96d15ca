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
from util.config import to_flat_dict

EVALUATION_FLAGS = {"data", "ood_sets", "leave_out"}  # the weights do not depend on them
_OOD = Schedule(
    17.4, 16, 0.02, None, (12000, 16000), warmup=100, optimizer="sgd", clip=0, steps=18000
)
_IOD = replace(_OOD, batch_size=8, lr=0.005, warmup=0)


@dataclass(frozen=True)
class OodConfig:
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
    train_third: Annotated[Schedule, "their stage 3", "third_"] = replace(
        _IOD, lr=1e-4, lr_drops=(), steps=5000
    )

    def schedule(self, stage: int) -> Schedule:
        return (self.train, self.train_second, self.train_third)[stage - 1]


def training_settings(config: OodConfig) -> dict[str, Any]:
    """Those that decide the weights."""
    settings = {k: v for k, v in to_flat_dict(config).items() if k not in EVALUATION_FLAGS}
    return {"program": "ood"} | settings
