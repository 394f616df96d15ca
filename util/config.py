"""Dataclass fields to flags, and to and from plain dicts.

A config is a frozen dataclass of sections. A section is a frozen dataclass whose fields read
`lr: Annotated[float, "peak learning rate"] = 2e-4`, and is one group of `--help`.
"""

import argparse
import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from util.errors import UserError

C = TypeVar("C")


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, and takes no abbreviations (torchrun would claim some)."""

    def __init__(self, description: str | None, arguments: str = "") -> None:
        super().__init__(
            description=description,
            usage=f"%(prog)s [flags] {arguments}",
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")


def require(section: Any, names: str, allowed: str, test: Any) -> None:
    """For `__post_init__`: name the first field whose value fails the test."""
    for name in names.split():
        value = getattr(section, name)
        values = value if isinstance(value, tuple) else (value,)
        if not all(item is None or test(item) for item in values):
            raise UserError(f"{name.replace('_', '-')} is {value}, but must be {allowed}")


def require_positive(section: Any, names: str) -> None:
    require(section, names, "above 0", lambda value: 0 < value < float("inf"))


def require_at_least_zero(section: Any, names: str) -> None:
    require(section, names, "0 or more", lambda value: 0 <= value < float("inf"))


def require_fraction(section: Any, names: str) -> None:
    require(section, names, "from 0 to 1", lambda value: 0 <= value <= 1)


def _annotated_fields(cls: type) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    for name, hint in get_type_hints(cls, include_extras=True).items():
        if get_origin(hint) is Annotated:
            kind, *notes = get_args(hint)
            yield name, kind, tuple(notes)


def _sections(cls: type) -> Iterator[tuple[str, type, str, str]]:
    """Each section's name, class, title, and the prefix of its flags."""
    for name, kind, (title, *prefix) in _annotated_fields(cls):
        yield name, kind, title, "".join(prefix)


def _flag_options(kind: Any) -> dict[str, Any]:
    arguments = get_args(kind)
    if type(None) in arguments:
        return _flag_options(next(item for item in arguments if item is not types.NoneType))
    if get_origin(kind) is Literal:
        return {"choices": arguments}
    if get_origin(kind) is tuple:
        return _flag_options(arguments[0]) | {"nargs": "*"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": kind, "metavar": {int: "N", float: "X"}.get(kind, "NAME")}


def add_flags(
    parser: argparse.ArgumentParser, cls: type, title: str, prefix: str = "", defaults: Any = None
) -> None:
    """Add a section's fields as flags. Only the flags that were typed come back from parsing."""
    group = parser.add_argument_group(title)
    for name, kind, (text, *metavar) in _annotated_fields(cls):
        default = getattr(defaults or cls(), name)
        if isinstance(default, tuple):
            default = " ".join(map(str, default)) or "none"
        shown = "" if default is None else f" (default: {default})"
        options = _flag_options(kind)
        if metavar:
            options["metavar"] = metavar[0]
        group.add_argument(
            "--" + (prefix + name).replace("_", "-"),
            default=argparse.SUPPRESS,
            help=(text + shown).replace("%", "%%"),
            **options,
        )


def add_section_flags(parser: argparse.ArgumentParser, defaults: Any) -> None:
    for name, kind, title, prefix in _sections(type(defaults)):
        add_flags(parser, kind, title, prefix, getattr(defaults, name))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def override(section: C, typed: Mapping[str, Any], prefix: str = "") -> C:
    """Replace those fields of a section that `typed` names."""
    names = (field.name for field in dataclasses.fields(section))  # type: ignore[arg-type]
    changes = {name: _tuples(typed[prefix + name]) for name in names if prefix + name in typed}
    return dataclasses.replace(section, **changes)  # type: ignore[type-var]


def override_sections(config: C, typed: Mapping[str, Any]) -> C:
    changes = {
        name: override(getattr(config, name), typed, prefix)
        for name, _, _, prefix in _sections(type(config))
    }
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def to_flat_dict(config: Any) -> dict[str, Any]:
    """Every setting under its flag's name, as plain values; `override_sections` reads it back."""
    return {
        prefix + key: list(value) if isinstance(value, tuple) else value
        for name, _, _, prefix in _sections(type(config))
        for key, value in vars(getattr(config, name)).items()
    }
