"""Atomic writes, JSON, digests and the cache folder."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from util.errors import UserError, first_line

MAX_JSON_BYTES = 4 * 10**9  # nine times COCO's training file; parsing takes several times more
MAX_TEXT_BYTES = 100 * 10**6  # of a list, a table or one image's labels


def cache_folder() -> Path:
    """Where everything that can be made again goes. Datasets may be read-only."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oddspot"
    return Path(os.environ.get("ODDSPOT_CACHE") or default)


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` only once it is whole. `durable` survives a power cut."""
    partial = path.with_name(f".{path.name}.{uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        choose = "set ODDSPOT_CACHE to" if path.is_relative_to(cache_folder()) else "choose"
        raise UserError(
            f"cannot write {path} ({error.strerror or error}); free some space or {choose} "
            "another folder, then run again"
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False, ensure_ascii=False) + "\n")


def read_bytes(path: Path, most: int = MAX_TEXT_BYTES) -> bytes:
    try:
        if path.stat().st_size > most:
            limit = f"{most // 10**9} GB" if most >= 10**9 else f"{most // 10**6} MB"
            raise UserError(f"{path} is larger than {limit}; check the path, or split it")
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON ({first_line(error)}); mend it or fetch it again"
        ) from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, without their margins."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return list(filter(None, map(str.strip, text.splitlines())))


def digest(lines: Iterable[object]) -> str:
    """The first 16 hex digits of the SHA-256 of the lines, each followed by a newline."""
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()[:16]


def file_stamp(path: Path) -> str:
    """Changes when the file does, and costs no read."""
    status = path.stat()
    return f"{path.absolute()}:{status.st_size}:{status.st_mtime_ns}"


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
