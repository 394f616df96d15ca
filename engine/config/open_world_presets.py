"""The presets of `main_open_world.py`, and how inherited and typed flags change one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from datasets.benchmark import is_synthetic
from datasets.pseudo_labels import PseudoLabelConfig
from engine.config.common import Schedule
from engine.config.inheritance import Start, inherit
from engine.config.open_world import Config, EvaluationConfig, ReplayConfig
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
from models.config import LossConfig, ModelConfig, ProposalConfig
from util.config import override, override_sections
from util.errors import UserError
from util.process import log

LATER_STAGES = ("later_", "replay_")  # the prefixes of their flags
SIZE_FLAGS = {"short_side", "long_side", "train_sides"}


def paper(benchmark: str) -> Config:
    """Returns O1O's published recipe."""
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
    """Returns PROB's schedule, which O1O's Table 3 quotes for PROB on plain Deformable DETR."""
    config = paper(benchmark)
    if benchmark == "sowod":
        drop = 31
        replay_epochs, replay_drop = (90 if task == 4 else 70), 50
    else:
        drop = 35
        replay_epochs = 70 if task == 4 else 60
        replay_drop = {3: 35, 4: 50}.get(task, 40)
    return replace(
        config,
        train=Schedule(epochs=41, batch_size=20, lr_drops=(drop,)),
        train_later=replace(config.train_later, batch_size=20),
        train_replay=Schedule(epochs=replay_epochs, batch_size=20, lr_drops=(replay_drop,)),
        replay=replace(config.replay, keep_moments=False, exemplars=20 if task == 4 else 25),
    )


def tiny(benchmark: str) -> Config:
    """Returns a recipe for two CPU cores. It was chosen on the validation split of scenes."""
    synthetic = is_synthetic(benchmark)
    schedule = Schedule(
        epochs=9,
        batch_size=8,
        lr=3e-3,
        backbone_lr=None,
        lr_drops=(),
        cosine=True,
        warmup=50,
        weight_decay=0.05,
        clip=1,
    )
    return Config(
        train=schedule,
        evaluation=EvaluationConfig(scoring="objectness"),
        images=tiny_images(synthetic),
        model=ModelConfig(
            backbone="tiny",
            backbone_weights="none",
            width=64,
            heads=8,
            levels=1 if synthetic else 3,
            encoder_layers=0,
            decoder_layers=3,
            feedforward=128,
            queries=16 if synthetic else 50,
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
            cue="normals" if synthetic else "rgb", pseudo_count=5, pseudo_score=0.45, pseudo_iou=0.3
        ),
        proposals=ProposalConfig(
            backbone="tiny",
            backbone_weights="none",
            width=32,
            hidden=128,
            finest_stride=8,
            levels=1 if synthetic else 3,
            anchor_scale=4,
            anchor_samples=8,  # more would draw the unknown objects as negatives
            per_level=24,
            region_samples=32,
            pool=4,
        ),
        train_proposals=replace(schedule, epochs=1.5, lr=2e-3, warmup=20),
        train_later=replace(schedule, epochs=6, lr=2e-3),
        replay=ReplayConfig(
            replay_caps=(300, 500, 650, 800) if synthetic else ReplayConfig.replay_caps
        ),
        train_replay=replace(schedule, epochs=20, lr=2e-3),
    )


def laptop() -> Config:
    """Returns a small O1O on frozen DINOv2 features, which a CPU trains on photographs."""
    base = tiny("photographs")
    schedule = Schedule(
        epochs=12,
        batch_size=8,
        lr=2e-3,
        backbone_lr=1e-5,
        lr_drops=(),
        cosine=True,
        warmup=50,
        optimizer="muon",
        weight_decay=0.05,
        clip=1,
        least_steps=1000,
    )
    return replace(
        base,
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
        loss=replace(base.loss, denoising_groups=0, objectness_weight=1),
        pseudo=PseudoLabelConfig(cue="none", pseudo_count=5, pseudo_score=0.3, pseudo_iou=0.3),
        replay=ReplayConfig(keep_all=300),
        train_later=replace(schedule, epochs=6, lr=1.5e-3, warmup=20, least_steps=300),
        train_replay=replace(schedule, epochs=8, lr=1e-3, warmup=20, least_steps=500),
    )


def laptop_with_general_head() -> Config:
    """Returns `laptop` for a user's dataset. A pretrained head needs fewer views and steps."""
    base = laptop()
    return replace(
        base,
        train=replace(base.train, least_steps=600),
        images=replace(base.images, train_sides=(420, 280), views=4),
        model=replace(base.model, general_head="packaged"),
        pseudo=PseudoLabelConfig(cue="general", pseudo_count=20, pseudo_score=0.55, pseudo_iou=0.4),
        train_later=replace(base.train_later, least_steps=0),
        train_replay=replace(base.train_replay, epochs=4, least_steps=200),
    )


def _takes_general_head(flags: Mapping[str, Any], start: Start[Config] | None) -> bool:
    """Tells whether a run under `laptop` is built on a general head."""
    if "general_head" in flags:
        return bool(flags["general_head"] != "none")
    if start:
        return start.config.model.has_general_head
    # The packaged head has seen the published benchmarks' unknown classes, and reads one backbone.
    usual, model = laptop().model, _model(laptop().model, flags)
    is_usual = (model.backbone, model.backbone_weights) == (usual.backbone, usual.backbone_weights)
    return default_preset(flags["benchmark"]) == "laptop" and is_usual and model.fits_general_head


def _recipe(flags: Mapping[str, Any], task: int, start: Start[Config] | None) -> Config:
    """Returns the preset's config, before any flag changes it."""
    benchmark = flags["benchmark"]
    if flags["preset"] == "tiny":
        return tiny(benchmark)
    if flags["preset"] == "laptop":
        return laptop_with_general_head() if _takes_general_head(flags, start) else laptop()
    model = start.config.model if start else ModelConfig()
    method = flags.get("method", model.method)
    architecture = flags.get("architecture", model.architecture)
    if method == "prob" and architecture == "deformable":
        return released_prob(benchmark, task)
    return paper(benchmark)


def _model(model: ModelConfig, flags: Mapping[str, Any]) -> ModelConfig:
    """Returns the detector's section as the flags change it."""
    implied = implied_by_backbone(model, flags)
    on_dinov2 = implied["backbone"].startswith("dinov2")
    if not on_dinov2 or flags.get("architecture") == "deformable":
        implied["dense_queries"] = False
    return override(model, implied | dict(flags))


def _implied_for_proposals(recipe: Config, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the flags imply for the proposal network and its training."""
    network, schedule = recipe.proposals, recipe.train_proposals
    implied = implied_by_backbone(network, flags, "proposal_")
    if flags.get("backbone_weights", "").lower() == "none":
        implied["proposal_backbone_weights"] = "none"
    weights = (implied | dict(flags)).get("proposal_backbone_weights", network.backbone_weights)
    implied |= implied_by_weights(weights, network.backbone_weights, ["proposal_"])
    per_level = round(network.per_level * area_ratio(recipe.images, flags))
    implied["proposal_per_level"] = max(20, per_level)

    # A smaller batch takes a rate that is smaller in proportion.
    batch_size = min(flags.get("batch_size", schedule.batch_size), schedule.batch_size)
    batch_size = flags.get("proposal_batch_size", batch_size)
    implied["proposal_batch_size"] = batch_size
    implied["proposal_lr"] = schedule.lr * min(1, batch_size / schedule.batch_size)
    return implied | schedule.implied(flags, "proposal_")


def _implied(recipe: Config, model: ModelConfig, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the flags, and the detector that they make, imply for the other settings."""
    later = dict(zip(LATER_STAGES, (recipe.train_later, recipe.train_replay), strict=True))
    implied = implied_by_weights(
        model.backbone_weights, recipe.model.backbone_weights, ["", *later]
    )
    implied |= implied_schedules(recipe.train, later, flags)
    implied |= _implied_for_proposals(recipe, flags)
    implied |= implied_by_images(recipe.images, flags)
    if not model.objectness:
        implied["scoring"] = "paper"
    if recipe.pseudo.cue == "none" and flags.get("pseudo_labels"):
        implied["cue"] = "rgb"  # any cue but none lets the file be read
    return implied


def _inherited(start: Start[Config], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the earlier task's flags that still apply."""
    config, flags = start.config, inherit(start, typed, LATER_STAGES)
    flags.pop("threshold", None)  # each task fits one
    if flags.get("epochs") == 0:  # one task in closed form says nothing of the next
        del flags["epochs"]
    if "{task}" not in flags.get("pseudo_labels", ""):
        flags.pop("pseudo_labels", None)
    if typed.get("pseudo_labels") not in (None, config.pseudo.pseudo_labels):
        flags.pop("cue", None)
    flags.pop("proposal_backbone_weights", None)
    if typed.get("proposal_backbone") in (None, config.proposals.backbone):
        flags["proposal_backbone_weights"] = config.proposals.backbone_weights
    flags["benchmark"] = config.data.benchmark
    return flags | {"preset": config.run.preset, "method": config.model.method}


def task_flags(typed: Mapping[str, Any], start: Start[Config] | None) -> dict[str, Any]:
    """Returns the inherited and typed flags, which a checkpoint stores for the next task."""
    if start is None:
        return dict(typed)
    flags = _inherited(start, typed) | dict(typed)
    earlier_file = start.flags.get("pseudo_labels")
    if earlier_file and "pseudo_labels" not in flags and "cue" not in typed:
        log(f"{earlier_file} has no {{task}} in its path, so it is not used again")
    return flags


def with_prototypes(config: Config) -> Config:
    """Returns the config of a detector that can learn classes in closed form."""
    if config.model.taught_by != "none":
        return config
    return override_sections(config, {"taught_by": "prototypes"})


def make_config(
    typed: Mapping[str, Any], task: int, start: Start[Config] | None = None, is_lesson: bool = False
) -> Config:
    """Returns a task's settings. Without `start`, `typed` must name the benchmark."""
    flags = (_inherited(start, typed) if start else {}) | dict(typed)
    flags["preset"] = flags.get("preset") or default_preset(flags["benchmark"])
    recipe = _recipe(flags, task, start)
    # The start's detector is taken whole, since a preset may have changed since it was trained.
    model = _model(start.config.model if start else recipe.model, flags)
    if start and task > 1 and model.has_general_head and not flags.keys() & SIZE_FLAGS:
        recipe = replace(recipe, images=start.config.images)  # task 1 fitted them to its objects
    if is_lesson and model.has_general_head:  # it starts from the closed form, on few images
        brief = replace(recipe.train_later, epochs=4, batch_size=4, warmup=10, least_steps=120)
        recipe = replace(recipe, train_later=brief)
    config = override_sections(replace(recipe, model=model), _implied(recipe, model, flags) | flags)
    schedule = config.train if task == 1 else config.train_later
    if model.has_general_head and schedule.is_empty:
        config = with_prototypes(config)
    if model.has_general_head and flags["benchmark"] in ("mowod", "sowod"):
        raise UserError(
            f"the general head has seen {flags['benchmark']}'s unknown classes; drop --general-head"
        )
    return config
