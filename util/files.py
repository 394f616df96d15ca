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
        raise UserError(
            f"cannot write {path} ({error.strerror or error}); free some space or choose "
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


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise UserError(f"{path} is larger than {MAX_JSON_BYTES // 10**9} GB; split it")
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; check the path") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON ({first_line(error)}); mend it or fetch it again"
        ) from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, without their margins."""
    try:
        return list(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def digest(lines: Iterable[object]) -> str:
    """The first 16 hex digits of the SHA-256 of the lines, each followed by a newline."""
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()[:16]


def file_stamp(path: Path) -> str:
    """Changes when the file does, and costs no read."""
    status = path.stat()
    return f"{path.absolute()}:{status.st_size}:{status.st_mtime_ns}"
