"""Atomic writes, JSON, digests and the cache folder."""

import errno
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from util.errors import UserError, first_line

MAX_JSON_BYTES = 4 * 10**9  # nine times COCO's training file; parsing takes several times more
MAX_TEXT_BYTES = 100 * 10**6  # of a list, a table or one image's labels
PARTIAL = f".*{'[0-9a-f]' * 32}.partial"  # matches what a killed `atomic_write` leaves


def cache_folder() -> Path:
    """Returns the folder for all that can be made again, since datasets may be read-only."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oddspot"
    return Path(os.environ.get("ODDSPOT_CACHE") or default)


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yields a file that replaces `path` only once it is whole. `durable` survives a power cut."""
    partial = path.with_name(f".{uuid4().hex}.partial")  # the name may leave no room to add to
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        fix = "set ODDSPOT_CACHE to" if path.is_relative_to(cache_folder()) else "choose"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = f"free some space or {fix}"
        raise UserError(
            f"cannot write {path} ({error.strerror or error}); {fix} another folder, then run again"
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str, durable: bool = True) -> None:
    """Writes UTF-8 atomically. A file name's undecodable bytes become escapes that JSON reads."""
    with atomic_write(path, durable) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Writes strict JSON atomically."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False, ensure_ascii=False) + "\n")


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Returns a file's content, and refuses one that is too large to be what is expected."""
    try:
        if path.stat().st_size > max_bytes:
            megabytes = max_bytes // 10**6
            limit = f"{megabytes // 1000} GB" if megabytes >= 1000 else f"{megabytes} MB"
            raise UserError(f"{path} is larger than {limit}; check the path, or split it")
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path") from None


def read_json(path: Path) -> Any:
    """Returns a JSON file's parsed content."""
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON ({first_line(error)}); mend it or fetch it again"
        ) from error


def read_lines(path: Path) -> list[str]:
    """Returns a UTF-8 file's lines that are not blank, stripped of spaces at both ends."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return list(filter(None, map(str.strip, text.splitlines())))


def digest(lines: Iterable[object]) -> str:
    """Returns 16 hex digits of the SHA-256 of the lines, each followed by a newline."""
    text = "".join(f"{line}\n" for line in lines)
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def file_stamp(path: Path) -> str:
    """Returns a text that changes when the file does, without reading the file."""
    status = path.stat()
    return f"{path.absolute()}:{status.st_size}:{status.st_mtime_ns}"


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    """Returns the hash of a file's content, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
