"""Each recipe as a function that returns a whole config, and how typed flags change one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from datasets.pseudo_labels import PseudoLabelConfig
from engine.config.common import Schedule
from engine.config.open_world import Config, EvaluationConfig, ReplayConfig
from engine.config.presets import (
    LAPTOP_IMAGES,
    default_preset,
    implied_by_backbone,
    implied_schedules,
    tiny_images,
)
from models.config import LossConfig, ModelConfig, ProposalConfig
from util.config import override_sections


def paper(benchmark: str) -> Config:
    config = Config()
    if benchmark != "sowod":
        return config
    return replace(
        config,
        train=replace(config.train, epochs=20),
        loss=replace(config.loss, energy_weight=1e-3),
        replay=replace(config.replay, replay_caps=(850, 1679, 2345, 2664)),
    )


def released_prob(benchmark: str, task: int) -> Config:
    """PROB's own schedule, which O1O's Table 3 quotes for PROB on plain Deformable DETR."""
    config = paper(benchmark)
    drop, replays = 35, {2: (60, 40), 3: (60, 35), 4: (70, 50)}
    if benchmark == "sowod":
        drop, replays = 31, {2: (70, 50), 3: (70, 50), 4: (90, 50)}
    replay_epochs, replay_drop = replays.get(task, replays[2])
    return replace(
        config,
        train=Schedule(41, 20, lr_drops=(drop,)),
        train_later=replace(config.train_later, batch_size=20),
        train_replay=Schedule(replay_epochs, 20, lr_drops=(replay_drop,)),
        replay=replace(config.replay, keep_moments=False, exemplars=20 if task == 4 else 25),
    )


def tiny(benchmark: str) -> Config:
    """Small enough for two CPU cores. Its settings were chosen on scenes' validation split."""
    drawn = benchmark == "scenes"
    schedule = Schedule(9, 8, 3e-3, None, (), cosine=True, warmup=50, weight_decay=0.05, clip=1)
    return Config(
        train=schedule,
        evaluation=EvaluationConfig(scoring="objectness"),
        images=tiny_images(drawn),
        model=ModelConfig(
            backbone="tiny",
            backbone_weights="none",
            width=64,
            heads=8,
            levels=1 if drawn else 3,
            encoder_layers=0,
            decoder_layers=3,
            feedforward=128,
            queries=16 if drawn else 50,
        ),
        loss=LossConfig(
            l1_weight=3,
            giou_weight=1,
            detach_objectness=False,
            dropout=0,
            denoising_groups=2,
            denoise_superclass_per_layer=True,
            local_denoising_divisor=False,
        ),
        pseudo=PseudoLabelConfig(
            cue="normals" if drawn else "rgb", pseudo_count=5, pseudo_score=0.45, pseudo_iou=0.3
        ),
        proposals=ProposalConfig(
            backbone="tiny",
            backbone_weights="none",
            width=32,
            hidden=128,
            finest_stride=8,
            levels=1 if drawn else 3,
            anchor_scale=4,
            anchor_samples=8,  # more would draw the unknown objects as negatives
            per_level=24,
            region_samples=32,
            pool=4,
        ),
        train_proposals=replace(schedule, epochs=1.5, lr=2e-3, warmup=20),
        train_later=replace(schedule, epochs=6, lr=2e-3),
        replay=ReplayConfig(
            replay_caps=(300, 500, 650, 800) if drawn else ReplayConfig.replay_caps
        ),
        train_replay=replace(schedule, epochs=20, lr=2e-3),
    )


def laptop() -> Config:
    """A small O1O on frozen DINOv2 features, which a CPU trains on photographs."""
    schedule = Schedule(
        12, 8, 2e-3, 1e-5, (), True, 50, "muon", weight_decay=0.05, clip=1, least_steps=1000
    )
    return replace(
        tiny("photographs"),
        train=schedule,
        images=LAPTOP_IMAGES,
        model=ModelConfig(
            backbone="dinov2_small",
            width=96,
            heads=4,
            points=8,
            levels=1,
            encoder_layers=0,
            decoder_layers=2,
            feedforward=192,
            queries=60,
            dense_queries=True,
        ),
        loss=replace(tiny("photographs").loss, denoising_groups=0, objectness_weight=1),
        pseudo=PseudoLabelConfig(cue="features", pseudo_count=5, pseudo_score=0.3, pseudo_iou=0.3),
        replay=ReplayConfig(keep_all=300),
        train_later=replace(schedule, epochs=6, lr=1.5e-3, warmup=20, least_steps=300),
        train_replay=replace(schedule, epochs=8, lr=1e-3, warmup=20, least_steps=500),
    )


def _implied(base: Config, typed: Mapping[str, Any]) -> dict[str, Any]:
    """What typed flags mean for the settings that were not typed."""
    later = {"later_": base.train_later, "replay_": base.train_replay}
    implied = implied_by_backbone(base.model, typed, ["", *later])
    implied |= implied_by_backbone(base.proposals, typed, ["proposal_"], "proposal_")
    implied |= implied_schedules(base.train, later, typed)
    proposals = base.train_proposals
    batch_size = min(typed.get("batch_size", proposals.batch_size), proposals.batch_size)
    implied["proposal_batch_size"] = batch_size
    share = min(1, typed.get("proposal_batch_size", batch_size) / proposals.batch_size)
    implied["proposal_lr"] = proposals.lr * share
    implied |= proposals.implied(typed, "proposal_")
    if "short_side" in typed:
        area = min(1, (typed["short_side"] / base.images.short_side) ** 2)
        per_level = max(20, round(base.proposals.per_level * area))
        implied |= {"train_sides": (), "crop": False, "proposal_per_level": per_level}
    if typed.get("backbone_weights", "").lower() == "none":
        implied["proposal_backbone_weights"] = "none"
    if (
        not typed.get("backbone", "dinov2").startswith("dinov2")
        or typed.get("architecture") == "deformable"
    ):
        implied["dense_queries"] = False
    if typed.get("objectness") is False:
        implied["scoring"] = "paper"
    return implied


def make_config(typed: Mapping[str, Any], task: int) -> Config:
    """`typed` names the benchmark."""
    benchmark = typed["benchmark"]
    preset = typed.get("preset") or default_preset(benchmark)
    if preset == "tiny":
        base = tiny(benchmark)
    elif preset == "laptop":
        base = laptop()
    elif (typed.get("method"), typed.get("architecture")) == ("prob", "deformable"):
        base = released_prob(benchmark, task)
    else:
        base = paper(benchmark)
    return override_sections(base, _implied(base, typed) | dict(typed) | {"preset": preset})
