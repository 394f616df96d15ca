"""The presets of `main_ood.py`, and how inherited and typed flags change one."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from datasets.benchmark import is_synthetic
from datasets.ood import OodDataConfig
from datasets.staged import host_of
from datasets.transforms import ImageConfig
from engine.config.common import Schedule
from engine.config.inheritance import Start, inherit
from engine.config.ood import OodConfig
from engine.config.presets import (
    LAPTOP_IMAGES,
    area_ratio,
    default_preset,
    implied_by_backbone,
    implied_by_images,
    implied_by_weights,
    implied_schedules,
    tiny_images,
)
from models.ood_config import BaselineConfig, RcnnConfig, SrVaeConfig, VocabularyConfig
from util.config import override, override_sections
from util.errors import UserError

LATER_STAGES = ("second_", "third_")  # the prefixes of their flags
# These shrink with the area of the images, but not below `FEWEST_BOXES`.
BOX_COUNTS = ("per_level", "proposals", "train_proposals", "region_samples")
FEWEST_BOXES = 32
SR_VAE = SrVaeConfig(shared_noise=True, ranking_margin=2.0)  # of every preset


def paper(benchmark: str) -> OodConfig:
    """Returns the published recipe of the OOD protocol."""
    config = OodConfig()
    if benchmark != "bdd":
        return config
    train = replace(config.train, steps=90000, lr_drops=(60000, 80000))
    return replace(config, train=train, baselines=BaselineConfig(queue=300))


def tiny(benchmark: str) -> OodConfig:
    """Returns a recipe for two CPU cores. It was chosen with `--tuning-classes`."""
    synthetic = is_synthetic(benchmark)
    return OodConfig(
        data=OodDataConfig(held_out=0.05),
        model=RcnnConfig(
            backbone="tiny",
            backbone_weights="none",
            width=32,
            hidden=128,
            finest_stride=8,
            levels=1 if synthetic else 3,
            anchor_scale=3.5,
            anchor_samples=64,
            per_level=96,
            proposals=24 if synthetic else 48,
            region_samples=24 if synthetic else 32,
            pool=4,
            foreground_share=0.6,
            box_weight=0.25,
        ),
        train=Schedule(
            epochs=9,
            batch_size=8,
            lr=6e-3,
            backbone_lr=None,
            lr_drops=(),
            cosine=True,
            warmup=50,
            optimizer="muon",
            weight_decay=0.1,
            clip=1,
        ),
        images=tiny_images(synthetic),
        baselines=BaselineConfig(queue=300, gan_width=8, safe_images=2000),
    )


def laptop() -> OodConfig:
    """Returns a small Faster R-CNN on frozen DINOv2 features, which a CPU trains on photographs."""
    base = tiny("photographs")
    model = replace(
        base.model,
        backbone="dinov2_small",
        backbone_weights="dino",
        width=96,
        hidden=256,
        finest_stride=14,
        levels=4,
        anchor_scale=3,
        per_level=200,
        proposals=100,
        region_samples=48,
    )
    train = replace(
        base.train, epochs=10, lr=2e-3, weight_decay=0.05, backbone_lr=1e-5, least_steps=600
    )
    baselines = replace(base.baselines, safe_images=100)
    return replace(base, model=model, train=train, images=LAPTOP_IMAGES, baselines=baselines)


def paper_host(benchmark: str) -> OodConfig:
    """Returns a ResNet-50 C4 detector, with the schedules of iOD's and OCA's releases."""
    model = RcnnConfig(
        anchor_scale=2, anchor_octaves=5, per_level=12000, train_proposals=2000, pool=14
    )
    if host_of(benchmark) == "oca":
        train = replace(OodConfig.train, steps=90000, lr_drops=(60000, 80000), warmup=1000)
        return OodConfig(
            model=model,
            train=train,
            train_second=train,
            train_third=replace(train, batch_size=8),  # half of the authors' GPUs take captions
            images=ImageConfig(train_sides=(), crop=False),
        )
    config = OodConfig(model=replace(model, nms_iou=0.4 if benchmark == "voc-10+10" else 0.3))
    config = replace(config, train=replace(config.train_second, warmup=100))
    if benchmark not in ("voc-15+5", "voc-19+1"):
        return config
    return replace(
        config,
        train_second=replace(config.train_second, steps=2000, lr_drops=()),
        train_third=replace(config.train_third, steps=10000 if benchmark == "voc-15+5" else 3000),
    )


def small_host(base: OodConfig, benchmark: str) -> OodConfig:
    """Returns `tiny` or `laptop` as iOD and OCA need it: with one feature map and three stages."""
    train = replace(base.train, epochs=4)
    model = replace(base.model, pool=6, anchor_octaves=base.model.levels)
    second = replace(train, epochs=2, lr=train.lr / 3, least_steps=train.least_steps // 2)
    third = replace(second, epochs=20, lr=train.lr / 10, warmup=10, least_steps=0)
    if host_of(benchmark) == "oca":
        second = third = replace(second, lr=train.lr / 2)
        train = replace(train, epochs=2) if is_synthetic(benchmark) else train
    return replace(
        base,
        model=model,
        train=train,
        train_second=second,
        train_third=third,
        vocabulary=VocabularyConfig(caption_batch=8, caption_scale=1),
    )


def _recipe(preset: str, benchmark: str) -> OodConfig:
    """Returns the preset's config, before any flag changes it."""
    small = laptop() if preset == "laptop" else tiny(benchmark)
    if host_of(benchmark) == "ood":
        return replace(paper(benchmark) if preset == "paper" else small, sr_vae=SR_VAE)
    config = paper_host(benchmark) if preset == "paper" else small_host(small, benchmark)
    if benchmark == "scenes-open-vocabulary":  # here a colour is part of the class
        images = replace(config.images, recolour=False)
        vocabulary = replace(config.vocabulary, encoder="drawn")
        config = replace(config, images=images, vocabulary=vocabulary)
    return replace(config, sr_vae=replace(SR_VAE, cycle=False))  # C works against novel classes


def _check(config: OodConfig, start: Start[OodConfig] | None) -> None:
    """Raises for settings of different sections that do not go together."""
    benchmark, vocabulary = str(config.data.benchmark), config.vocabulary
    earlier = start.config.data.benchmark if start else benchmark
    if earlier != benchmark and {host_of(earlier), host_of(benchmark)} != {"ood"}:
        raise UserError(
            f"--checkpoint is a run on {earlier}, but one on {benchmark} is needed; pass that "
            "checkpoint, or correct --benchmark"
        )
    if host_of(benchmark) != "ood" and config.model.method not in ("sr_vae", "plain"):
        raise UserError(f"{benchmark} takes --method sr_vae, or plain for its host alone")
    if (
        host_of(benchmark) == "oca"
        and vocabulary.encoder == "none"
        and not vocabulary.class_vectors
    ):
        raise UserError("--encoder none makes no class vectors; add --class-vectors")
    if vocabulary.encoder == "drawn" and benchmark != "scenes-open-vocabulary":
        raise UserError("--encoder drawn is for scenes-open-vocabulary; pass a CLIP model")


def _implied(recipe: OodConfig, model: RcnnConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the flags, and the detector that they make, imply for the other settings."""
    later = dict(zip(LATER_STAGES, (recipe.train_second, recipe.train_third), strict=True))
    implied = implied_by_weights(
        model.backbone_weights, recipe.model.backbone_weights, ["", *later]
    )
    implied |= implied_schedules(recipe.train, later, flags)
    implied |= implied_by_images(recipe.images, flags)
    area = area_ratio(recipe.images, flags)
    for name in BOX_COUNTS:
        count = getattr(recipe.model, name)
        if count is not None and count > FEWEST_BOXES:
            count = max(FEWEST_BOXES, round(count * area))
        implied[name] = count
    return implied


def ood_flags(typed: Mapping[str, Any], start: Start[OodConfig] | None) -> dict[str, Any]:
    """Returns the inherited and typed flags, which a checkpoint stores.

    A later stage of iOD or OCA inherits every flag. An OOD detector inherits the image sizes and
    box counts, and the data unless another benchmark is typed.
    """
    if start is None:
        return dict(typed)
    config, flags = start.config, inherit(start, typed, LATER_STAGES)
    benchmark = config.data.benchmark
    if host_of(benchmark) == "ood":
        kept = set(asdict(config.images))
        if typed.get("benchmark", benchmark) == benchmark:
            kept |= set(asdict(config.data))
        flags = {name: value for name, value in flags.items() if name in kept}
    flags |= {name: start.flags[name] for name in BOX_COUNTS if name in start.flags}
    flags |= {"benchmark": benchmark, "preset": config.run.preset, "method": config.model.method}
    return flags | dict(typed)


def make_ood_config(typed: Mapping[str, Any], start: Start[OodConfig] | None = None) -> OodConfig:
    """Returns a run's settings. Without `start`, `typed` must name the benchmark."""
    flags = ood_flags(typed, start)
    flags["preset"] = flags.get("preset") or default_preset(flags["benchmark"])
    recipe = _recipe(flags["preset"], flags["benchmark"])
    # The start's detector is taken whole, since a preset may have changed since it was trained.
    model = start.config.model if start else recipe.model
    model = override(model, implied_by_backbone(model, flags) | flags)
    config = override_sections(replace(recipe, model=model), _implied(recipe, model, flags) | flags)
    _check(config, start)
    return config
