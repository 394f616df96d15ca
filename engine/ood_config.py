"""Every setting of an OOD run, and its recipes. The defaults are the protocol's, on VOC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from datasets.ood import OodDataConfig
from datasets.transforms import ImageConfig
from engine.config import RunConfig, Schedule
from engine.presets import LAPTOP_IMAGES, default_preset, tiny_images
from models.ood_config import BaselineConfig, RcnnConfig, SrVaeConfig, UncertaintyConfig
from util.config import override_sections


@dataclass(frozen=True)
class OodConfig:
    run: Annotated[RunConfig, "recipe"] = RunConfig()
    data: Annotated[OodDataConfig, "data"] = OodDataConfig()
    model: Annotated[RcnnConfig, "detector"] = RcnnConfig()
    train: Annotated[Schedule, "training"] = Schedule(
        17.4, 16, 0.02, None, (12000, 16000), warmup=100, optimizer="sgd", clip=0, steps=18000
    )
    images: Annotated[ImageConfig, "images"] = ImageConfig(crop=False)
    sr_vae: Annotated[SrVaeConfig, "SR-VAE"] = SrVaeConfig()
    uncertainty: Annotated[UncertaintyConfig, "SR-VAE and VOS"] = UncertaintyConfig()
    baselines: Annotated[BaselineConfig, "baselines"] = BaselineConfig()


def paper(benchmark: str) -> OodConfig:
    config = OodConfig()
    if benchmark != "bdd":
        return config
    train = replace(config.train, steps=90000, lr_drops=(60000, 80000))
    return replace(config, train=train, baselines=BaselineConfig(queue=300))


def tiny(benchmark: str) -> OodConfig:
    """Small enough for two CPU cores. Its settings were chosen with `--tuning-classes`."""
    drawn = benchmark == "scenes"
    return OodConfig(
        data=OodDataConfig(held_out=0.05),
        model=RcnnConfig(
            backbone="tiny",
            backbone_weights="none",
            width=32,
            hidden=128,
            finest_stride=8,
            levels=1 if drawn else 3,
            anchor_scale=3.5,
            anchor_samples=64,
            per_level=96,
            proposals=24 if drawn else 48,
            region_samples=24 if drawn else 32,
            pool=4,
            foreground_share=0.6,
            box_weight=0.25,
        ),
        train=Schedule(
            9, 8, 6e-3, None, (), cosine=True, warmup=50, optimizer="muon", weight_decay=0.1, clip=1
        ),
        images=tiny_images(drawn),
        baselines=BaselineConfig(queue=300, gan_width=8, safe_images=2000),
    )


def laptop() -> OodConfig:
    """A small Faster R-CNN on frozen DINOv2 features, which a CPU trains on photographs."""
    base = tiny("photographs")
    model = replace(
        base.model,
        backbone="dinov2_small",
        backbone_weights="dino",
        width=64,
        hidden=256,
        finest_stride=14,
        levels=4,
        anchor_scale=3,
        per_level=200,
        proposals=100,
        region_samples=48,
    )
    train = replace(base.train, epochs=10, lr=1e-3, backbone_lr=1e-5, least_steps=600)
    baselines = replace(base.baselines, safe_images=100)
    return replace(base, model=model, train=train, images=LAPTOP_IMAGES, baselines=baselines)


def make_ood_config(typed: Mapping[str, Any]) -> OodConfig:
    """`typed` names the benchmark."""
    benchmark = typed["benchmark"]
    preset = typed.get("preset") or default_preset(benchmark)
    base = laptop() if preset == "laptop" else {"tiny": tiny, "paper": paper}[preset](benchmark)
    implied = base.train.implied(typed)
    if "short_side" in typed:
        area = min(1, (typed["short_side"] / base.images.short_side) ** 2)
        implied["train_sides"] = ()
        for name in ("per_level", "proposals", "region_samples"):
            count = getattr(base.model, name)
            implied[name] = max(min(count, 32), round(count * area))
    return override_sections(base, implied | dict(typed) | {"preset": preset})
