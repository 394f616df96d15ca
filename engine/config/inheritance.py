"""Which flags a run takes from the checkpoint that it starts from.

A setting comes from the last of these that gives it: the preset, an inherited flag, what a typed
flag implies, a typed flag.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

from engine.config.common import SHARED_BY_STAGES
from engine.config.ood import OodConfig
from engine.config.open_world import Config
from util.config import to_flat_dict

C_co = TypeVar("C_co", Config, OodConfig, covariant=True)

# A typed flag on the left would have no effect beside a stored flag on the right.
SUPERSEDES = {
    "epochs": ("steps", "least_steps"),
    "steps": ("epochs",),
    "short_side": ("train_sides",),
    "views": ("view_budget",),
    "cue": ("pseudo_labels",),
}


class Start(Protocol[C_co]):
    """This is the part of a checkpoint that settings depend on. It needs no torch."""

    @property
    def config(self) -> C_co: ...

    @property
    def flags(self) -> dict[str, Any]: ...


def inherit(
    start: Start[Any], typed: Mapping[str, Any], later_stages: Sequence[str]
) -> dict[str, Any]:
    """Returns the stored flags that no typed flag replaces or supersedes.

    `later_stages` are the prefixes of the schedules that the first stage's flags reach. The model's
    flags are left out, because a run takes that section whole from `start.config`.
    """
    settings = to_flat_dict(start.config)
    stages = [name.removesuffix("lr_drops") for name in settings if name.endswith("lr_drops")]
    dropped = {*typed, *asdict(start.config.model)}
    stretched = {}
    for stage in stages:
        # The typed flags that reach this stage, by their names without a prefix.
        reaching = {
            name.removeprefix(stage): typed[name] for name in typed if name.startswith(stage)
        }
        length = reaching.get("steps") or reaching.get("epochs")
        if stage in later_stages:
            shared = typed.keys() & SHARED_BY_STAGES
            reaching = {name: typed[name] for name in shared} | reaching
            length = length or typed.get("steps") or typed.get("epochs")
        for name in reaching:
            dropped |= {stage + other for other in (name, *SUPERSEDES.get(name, ()))}
        if length and (drops := start.flags.get(f"{stage}lr_drops")):
            stretch = length / (settings[f"{stage}steps"] or settings[f"{stage}epochs"])
            stretched[f"{stage}lr_drops"] = [drop * stretch for drop in drops]
    return {name: value for name, value in (start.flags | stretched).items() if name not in dropped}
