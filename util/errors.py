"""Mistakes that the user can mend, and how a command reports them."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from util.commands import as_started
from util.console import tolerant_console

SYSTEM_ADVICE: dict[type[Exception], str] = {
    IsADirectoryError: "is a folder; pass a file",
    NotADirectoryError: "needs a folder where a file is; choose another path",
    PermissionError: "is closed to this user; change its permissions, or choose another path",
}


class UserError(Exception):
    """Reports bad input, in one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Returns the gist of a library's error, short enough to quote inside one of ours."""
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[0][:200]


def _tell_torchrun(line: str) -> None:
    """Writes the error file that torchrun quotes at the end of its own long report."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return
    # The earliest failure is quoted last, by whole seconds. Other processes fail after this one.
    timestamp = int(time.time()) - 1
    report = {"message": {"message": f"\n\n{line}", "extraInfo": {"timestamp": timestamp}}}
    partial = Path(f"{path}.partial")  # torchrun may end this process at any moment
    partial.write_text(json.dumps(report))
    partial.replace(path)


def _with_advice(error: Exception) -> str:
    """Returns the error's text, or for a system's common ones the file and the fix."""
    path, advice = getattr(error, "filename", None), SYSTEM_ADVICE.get(type(error))
    return f"{path} {advice}" if path and advice else str(error)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Decorates a command so that bad input ends it with one line and status 1."""
    with tolerant_console():
        try:
            yield
        except (UserError, OSError) as error:
            line = as_started(f"error: {_with_advice(error)}")
            print(f"\n{line}", file=sys.stderr, flush=True)  # a progress bar may be unfinished
            _tell_torchrun(line)
            raise SystemExit(1) from None
        except KeyboardInterrupt:
            print("\ninterrupted; the same command resumes a training run", file=sys.stderr)
            raise SystemExit(130) from None


def nearest(name: str, choices: Iterable[str]) -> str:
    """Returns a hint for a name that may be a typo, or an empty string if nothing is close."""
    close = get_close_matches(name.strip().casefold(), list(choices), 1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def describe(error: BaseException) -> str:
    """Says what went wrong while picking values out of parsed JSON."""
    return f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
