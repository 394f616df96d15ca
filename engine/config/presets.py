"""The rules that both programs' presets share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from datasets.benchmark import is_custom, is_synthetic
from datasets.transforms import ImageConfig
from engine.config.common import SHARED_BY_STAGES, Schedule
from models.config import ModelConfig, ProposalConfig
from util.config import override

USUAL_WEIGHTS = {"tiny": "none", "resnet18": "timm/resnet18.a1_in1k"}  # the others take DINO's
DINOV2_ON_THE_HUB = re.compile(
    r"facebook/dinov2-(?P<registers>with-registers-)?(?P<size>small|base|large|giant)"
)
LAPTOP_IMAGES = ImageConfig(
    short_side=420,
    long_side=700,
    train_sides=(420, 252, 140),
    crop=False,
    zoom=0.4,
    multiple=14,
    views=6,
)


def tiny_images(synthetic: bool) -> ImageConfig:
    """Returns the sizes and the augmentation of `tiny`, for the scenes or for photographs."""
    return ImageConfig(
        short_side=96 if synthetic else 160,
        long_side=266,
        train_sides=(),
        crop=False,
        zoom=0.15,
        recolour=synthetic,
    )


def default_preset(benchmark: str | None) -> str:
    """Returns the preset that a benchmark takes without `--preset`."""
    if benchmark is None or is_custom(benchmark):
        return "laptop"
    return "tiny" if is_synthetic(benchmark) else "paper"


def area_ratio(images: ImageConfig, flags: Mapping[str, Any]) -> float:
    """Returns the share of the preset's image area that `--short-side` leaves, and at most 1."""
    short_side: int = flags.get("short_side", images.short_side)
    return min(1, (short_side / images.short_side) ** 2)


def implied_by_images(images: ImageConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what keeps the preset from overruling a typed size or number of views."""
    implied = images.implied(flags)
    if "short_side" in flags:
        implied |= {"train_sides": (), "crop": False}
    if "views" in flags:
        images = override(images, implied | dict(flags))
        if flags["views"] > images.whole_views:  # the budget never takes the whole views away
            implied["view_budget"] = None
    return implied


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
    """Returns the backbone that the flags mean, with weights and a stride that fit it."""
    backbone: str = section.backbone
    if named := DINOV2_ON_THE_HUB.fullmatch(flags.get(f"{prefix}backbone_weights", "")):
        backbone = f"dinov2_{named['size']}" + ("_reg" if named["registers"] else "")
    backbone = flags.get(f"{prefix}backbone", backbone)
    implied: dict[str, Any] = {f"{prefix}backbone": backbone}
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
