"""Mistakes that the user can mend, and how a command reports them."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """Bad input. The message is one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Decorate a command so that bad input ends it with one line and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack a class name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (UserError, OSError) as error:
        # The blank lines set it apart from torchrun's own report, which follows.
        print(f"\nerror: {error}\n", file=sys.stderr, flush=True)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print("\ninterrupted; the same command resumes a training run", file=sys.stderr)
        raise SystemExit(130) from None


def nearest(name: str, choices: Iterable[str]) -> str:
    """A hint for a name that may be a typo; empty if nothing is close."""
    close = get_close_matches(name.strip().casefold(), list(choices), 1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def describe(error: BaseException) -> str:
    """What went wrong while picking values out of parsed JSON."""
    return f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
