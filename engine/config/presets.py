"""The rules that both programs' presets share."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from datasets.benchmark import is_custom
from datasets.transforms import ImageConfig
from engine.config.common import Schedule

LAPTOP_IMAGES = ImageConfig(420, 700, (420, 252, 140), False, zoom=0.4, multiple=14, views=6)


def tiny_images(drawn: bool) -> ImageConfig:
    return ImageConfig(96 if drawn else 160, 266, (), crop=False, zoom=0.15, recolour=drawn)


def default_preset(benchmark: str) -> str:
    return (
        "tiny" if benchmark.startswith("scenes") else "laptop" if is_custom(benchmark) else "paper"
    )


def implied_schedules(
    first: Schedule, later: Mapping[str, Schedule], typed: Mapping[str, Any]
) -> dict[str, Any]:
    """The first stage's typed flags reach the later stages, which `later` has by their prefix."""
    implied: dict[str, Any] = {}
    for name in typed.keys() & asdict(first).keys() - {"lr_drops"}:
        for prefix, schedule in later.items():
            if name == "steps" and f"{prefix}epochs" in typed:
                continue
            implied[prefix + name] = typed[name]
            if name in ("lr", "backbone_lr") and getattr(first, name):  # in proportion
                implied[prefix + name] *= getattr(schedule, name) / getattr(first, name)
    for prefix, schedule in {"": first, **later}.items():
        implied |= schedule.implied(implied | dict(typed), prefix)
    return implied


def implied_by_backbone(
    usual: Any, typed: Mapping[str, Any], stages: Sequence[str], prefix: str = ""
) -> dict[str, Any]:
    """Another backbone than the preset's takes weights, a stride and a rate that fit it. `usual`
    is the preset's section, and `stages` are the prefixes of its schedules."""
    implied: dict[str, Any] = {}
    backbone, weights = typed.get(f"{prefix}backbone", usual.backbone), usual.backbone_weights
    if backbone != usual.backbone:
        weights = {"tiny": "none", "resnet18": "timm/resnet18.a1_in1k"}.get(backbone, "dino")
        implied[f"{prefix}backbone_weights"] = weights
    if (is_dinov2 := backbone.startswith("dinov2")) != usual.backbone.startswith("dinov2"):
        implied[f"{prefix}finest_stride"] = 14 if is_dinov2 else 8
    is_random = typed.get(f"{prefix}backbone_weights", weights).lower() == "none"
    if is_random != (usual.backbone_weights == "none"):
        rate = None if is_random else Schedule.backbone_lr
        implied |= {f"{stage}backbone_lr": rate for stage in stages}
    return implied
