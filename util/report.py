"""The account of a command's input: all that was ignored, merged, clipped or dropped."""

from dataclasses import dataclass, field


@dataclass
class _Entry:
    count: int
    example: str
    advice: str


@dataclass
class InputReport:
    """Counts each kind of departure from the input, and keeps the first example of each."""

    _entries: dict[str, _Entry] = field(default_factory=dict)

    def add(self, what: str, example: object, count: int = 1, advice: str = "") -> None:
        """Counts cases of `what`, a plural phrase such as "boxes clipped to their image"."""
        if count:
            self._entries.setdefault(what, _Entry(0, str(example), advice)).count += int(count)

    def extend(self, other: "InputReport") -> None:
        """Adds the counts of another report to this one."""
        for what, entry in other._entries.items():
            self.add(what, entry.example, entry.count, entry.advice)

    def counts(self) -> dict[str, int]:
        """Returns the count of each kind, in the order in which they were met."""
        return {what: entry.count for what, entry in self._entries.items()}

    def lines(self) -> list[str]:
        """Returns one line for each kind, with its count, its example and any advice."""
        lines = []
        for what, entry in self._entries.items():
            example = entry.example if entry.count == 1 else f"such as {entry.example}"
            advice = f"; {entry.advice}" if entry.advice else ""
            lines.append(f"{what}: {entry.count:,} ({example}){advice}")
        return lines
