"""Decides which flags a run takes from the checkpoint that it starts from.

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
    """Describes the part of a checkpoint that settings depend on. It needs no torch."""

    @property
    def config(self) -> C_co: ...

    @property
    def flags(self) -> dict[str, Any]: ...


def _superseded(typed: Mapping[str, Any], stage: str, is_later: bool) -> set[str]:
    """Returns the flags with a stage's prefix that the typed flags replace or supersede."""
    names = {name.removeprefix(stage) for name in typed if name.startswith(stage)}
    if is_later:
        names |= typed.keys() & SHARED_BY_STAGES
    names |= {other for name in names for other in SUPERSEDES.get(name, ())}
    return {stage + name for name in names}


def _length(flags: Mapping[str, Any], stage: str) -> Any:
    """Returns the steps or else the epochs that the flags give a stage, or None."""
    return flags.get(f"{stage}steps") or flags.get(f"{stage}epochs")


def inherit(
    start: Start[Any], typed: Mapping[str, Any], later_stages: Sequence[str]
) -> dict[str, Any]:
    """Returns the stored flags that no typed flag replaces or supersedes.

    A stage is known by the prefix of its flags, and the first stage has none. Its flags also reach
    `later_stages`. The model's flags are left out: a run takes that section from `start.config`.
    """
    settings, flags = to_flat_dict(start.config), dict(start.flags)
    stages = [name.removesuffix("epochs") for name in settings if name.endswith("epochs")]
    dropped = set(asdict(start.config.model))
    for stage in stages:
        is_later = stage in later_stages
        dropped |= _superseded(typed, stage, is_later)

        # Stored rate drops keep their place in a stage whose length is typed.
        length = _length(typed, stage)
        if is_later and not length:
            length = _length(typed, "")
        if length and (drops := flags.get(f"{stage}lr_drops")):
            stretch = length / _length(settings, stage)
            flags[f"{stage}lr_drops"] = [drop * stretch for drop in drops]
    return {name: value for name, value in flags.items() if name not in dropped}
