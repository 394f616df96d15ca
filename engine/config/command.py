"""What both training programs do around their jobs. Until one starts, it needs no torch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from datasets.benchmark import checked_benchmark, default_benchmark, require_data_folder
from engine.config.open_world import Machine
from util.config import Parser, add_flags, add_section_flags, override, to_flat_dict
from util.process import tune_allocators

if TYPE_CHECKING:
    from engine.runtime import Hardware


class Program:
    """A subclass is a dataclass of the flags that say what to do."""

    defaults: ClassVar[Any]  # its config
    built_in: ClassVar[Sequence[str]]  # its benchmarks, with the default first
    download: bool

    @classmethod
    def parser(cls, description: str | None) -> Parser:
        parser = Parser(description)
        add_flags(parser, cls, "what to do")
        add_section_flags(parser, cls.defaults)
        add_flags(parser, Machine, "machine")
        return parser

    def check(self, flags: Mapping[str, Any]) -> None:
        """Raise if the flags make no config."""
        raise NotImplementedError

    def checked_flags(self, typed: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the typed flags that change the config."""
        flags = {name: typed[name] for name in to_flat_dict(self.defaults) if name in typed}
        if "benchmark" in flags:
            flags["benchmark"] = checked_benchmark(flags["benchmark"], self.built_in)
        self.check(flags)
        if "data" in flags and not self.download:
            require_data_folder(Path(flags["data"]))
        return flags

    def with_benchmark(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        benchmark = default_benchmark(self.built_in[0], flags.get("data"), self.download)
        return {"benchmark": benchmark} | dict(flags)


P = TypeVar("P", bound=Program)


def run(
    program: P, typed: Mapping[str, Any], job: Callable[[P, dict[str, Any], "Hardware"], None]
) -> None:
    command, machine = override(program, typed), override(Machine(), typed)
    flags = command.checked_flags(typed)
    tune_allocators()

    # Only now: torch takes seconds to import, which --help and a mistyped flag should not cost.
    from engine.runtime import Hardware
    from util.distributed import process_group

    hardware = Hardware(machine)
    with process_group(hardware.device):
        job(command, flags, hardware)
