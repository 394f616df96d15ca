"""Turns dataclass fields into flags, and into plain dicts and back.

A config is a frozen dataclass of sections. A section is a frozen dataclass whose fields read
`lr: Annotated[float, "peak learning rate"] = 2e-4`, and is one group of the help.
"""

import argparse
import dataclasses
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from util.commands import as_started
from util.errors import UserError, nearest

C = TypeVar("C")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Wraps at spaces alone, so that a flag or a name with hyphens can be copied."""
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, and takes no abbreviations (torchrun would claim some).

    Given a `summary`, `--help` shows that in place of the flags, and `--help-all` shows them all.
    """

    def __init__(self, description: str | None, arguments: str = "", summary: str = "") -> None:
        super().__init__(
            description=as_started(description or ""),
            usage=f"%(prog)s [flags] {arguments}".strip(),
            allow_abbrev=False,
            formatter_class=_Formatter,
            add_help=not summary,
        )
        self.summary = summary
        if summary:
            self.add_argument("-h", "--help", action=_ShowSummary, help="show the common flags")
        self.add_argument(
            "--help-all", action="help", help="show every flag" if summary else argparse.SUPPRESS
        )

    def error(self, message: str) -> NoReturn:
        hint = ""
        if mistyped := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            hint = nearest(mistyped[1], self._option_string_actions)
        raise UserError(f"{message}{hint}; see {'--help-all' if self.summary else '--help'}")


class _ShowSummary(argparse.Action):
    def __init__(self, **options: Any) -> None:
        super().__init__(nargs=0, default=argparse.SUPPRESS, **options)

    def __call__(self, parser: Any, *_: Any, **__: Any) -> NoReturn:
        print(parser.format_usage(), parser.description, parser.summary, sep="\n", end="")
        raise SystemExit(0)


def require(section: Any, names: str, allowed: str, test: Callable[[Any], bool]) -> None:
    """Raises for the first of the named fields whose value fails the test. None always passes."""
    for name in names.split():
        value = getattr(section, name)
        values = value if isinstance(value, tuple) else (value,)
        if not all(item is None or test(item) for item in values):
            raise UserError(f"{name.replace('_', '-')} is {value}, but must be {allowed}")


def require_positive(section: Any, names: str) -> None:
    require(section, names, "above 0", lambda value: 0 < value < math.inf)


def require_at_least_zero(section: Any, names: str) -> None:
    require(section, names, "0 or more", lambda value: 0 <= value < math.inf)


def require_fraction(section: Any, names: str) -> None:
    require(section, names, "from 0 to 1", lambda value: 0 <= value <= 1)


def _annotated_fields(cls: type) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Yields each annotated field's name, its type, and the strings that follow the type."""
    for name, hint in get_type_hints(cls, include_extras=True).items():
        if get_origin(hint) is Annotated:
            kind, *notes = get_args(hint)
            yield name, kind, tuple(notes)


def _sections(cls: type) -> Iterator[tuple[str, type, str, str]]:
    """Yields each section's name, class, title, and the prefix of its flags."""
    for name, kind, (title, *prefix) in _annotated_fields(cls):
        yield name, kind, title, "".join(prefix)


def _flag_options(kind: Any) -> dict[str, Any]:
    """Returns the options of `add_argument` that parse a value of this type."""
    arguments = get_args(kind)
    if NoneType in arguments:
        return _flag_options(next(item for item in arguments if item is not NoneType))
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
    """Adds a section's fields as flags. Only the flags that were typed come back from parsing."""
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
    """Adds the flags of each section of a config."""
    for name, kind, title, prefix in _sections(type(defaults)):
        add_flags(parser, kind, title, prefix, getattr(defaults, name))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


def override(section: C, flags: Mapping[str, Any], prefix: str = "") -> C:
    """Returns the section with the fields replaced that `flags` names under this prefix."""
    names = [field.name for field in dataclasses.fields(section)]  # type: ignore[arg-type]
    changes = {name: _tuples(flags[prefix + name]) for name in names if prefix + name in flags}
    try:
        return dataclasses.replace(section, **changes)  # type: ignore[type-var]
    except UserError as error:  # `require` starts with the field's name, and knows no prefix
        raise UserError(prefix.replace("_", "-") + str(error)) from None


def override_sections(config: C, flags: Mapping[str, Any]) -> C:
    """Returns the config with the fields replaced that `flags` names, in every section."""
    changes = {
        name: override(getattr(config, name), flags, prefix)
        for name, _, _, prefix in _sections(type(config))
    }
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def to_flat_dict(config: Any) -> dict[str, Any]:
    """Returns every setting under its flag's name. `override_sections` reads that back."""
    return {
        prefix + key: list(value) if isinstance(value, tuple) else value
        for name, _, _, prefix in _sections(type(config))
        for key, value in vars(getattr(config, name)).items()
    }
