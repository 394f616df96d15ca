"""The rules that both programs' presets share."""

from collections.abc import Mapping, Sequence
from typing import Any

from datasets.benchmark import is_custom
from datasets.transforms import ImageConfig
from engine.config.common import SHARED_BY_STAGES, Schedule
from models.config import ModelConfig, ProposalConfig

USUAL_WEIGHTS = {"tiny": "none", "resnet18": "timm/resnet18.a1_in1k"}  # the others take DINO's
LAPTOP_IMAGES = ImageConfig(420, 700, (420, 252, 140), False, zoom=0.4, multiple=14, views=6)


def tiny_images(drawn: bool) -> ImageConfig:
    return ImageConfig(96 if drawn else 160, 266, (), crop=False, zoom=0.15, recolour=drawn)


def default_preset(benchmark: str) -> str:
    return (
        "tiny" if benchmark.startswith("scenes") else "laptop" if is_custom(benchmark) else "paper"
    )


def implied_schedules(
    first: Schedule, later: Mapping[str, Schedule], flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns what the flags imply for each stage. `later` has the later stages by their prefix."""
    implied = first.implied(flags)
    for prefix, schedule in later.items():
        passed_on = {prefix + name: flags[name] for name in flags.keys() & SHARED_BY_STAGES}
        if f"{prefix}epochs" in flags:
            passed_on.pop(f"{prefix}steps", None)
        for name in flags.keys() & {"lr", "backbone_lr"}:
            first_lr, later_lr = getattr(first, name), getattr(schedule, name)
            if first_lr and later_lr:  # the stages keep their proportion
                passed_on[prefix + name] *= later_lr / first_lr
        implied |= passed_on | schedule.implied(passed_on | dict(flags), prefix)
    return implied


def implied_by_backbone(
    section: ModelConfig | ProposalConfig, flags: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Returns the weights and the stride that fit a backbone other than the section's."""
    backbone = flags.get(f"{prefix}backbone", section.backbone)
    implied: dict[str, Any] = {}
    if backbone != section.backbone:
        implied[f"{prefix}backbone_weights"] = USUAL_WEIGHTS.get(backbone, "dino")
    is_dinov2 = backbone.startswith("dinov2")
    if is_dinov2 != section.backbone.startswith("dinov2"):
        implied[f"{prefix}finest_stride"] = 14 if is_dinov2 else 8
    return implied


def implied_by_weights(weights: str, preset_weights: str, stages: Sequence[str]) -> dict[str, Any]:
    """Returns each stage's backbone rate, if the preset's was chosen for the other kind of weights.

    Random weights learn at the full rate, and pretrained ones slowly.
    """
    is_random = weights.lower() == "none"
    if is_random == (preset_weights == "none"):
        return {}
    lr = None if is_random else Schedule.backbone_lr
    return {f"{stage}backbone_lr": lr for stage in stages}
