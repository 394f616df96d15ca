"""Standard output and error that never end a command: the work matters more than its log."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast


class _TolerantStream:
    """Passes text on to a stream, and discards it once the pipe or the terminal has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.is_terminal = stream, stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self._outliving_the_reader():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._outliving_the_reader():
            self.stream.flush()

    @contextmanager
    def _outliving_the_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (isinstance(error, BrokenPipeError) or self.is_terminal):
                raise  # a full disk would lose output that someone wants
            # Libraries, child processes and Python's last flush write to the descriptor too.
            with Path(os.devnull).open("w") as null:
                os.dup2(null.fileno(), self.stream.fileno())


def _tolerant(stream: TextIO | None) -> TextIO:
    if stream is None:  # it was closed at the start; no result file may take its descriptor
        stream = Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(stream, io.TextIOWrapper):  # a console may lack a class name's letters
        stream.reconfigure(errors="backslashreplace")
    return cast(TextIO, _TolerantStream(stream))


@contextmanager
def tolerant_console() -> Iterator[None]:
    """Lets a command go on when nobody reads what it prints, as after `| head -1`."""
    with redirect_stdout(_tolerant(sys.stdout)), redirect_stderr(_tolerant(sys.stderr)):
        try:
            yield
        finally:
            sys.stdout.flush()
