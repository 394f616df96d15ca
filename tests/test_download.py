"""Downloading and unpacking archives."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from datasets import download
from util.errors import UserError


@pytest.fixture
def serve(monkeypatch):
    """Serves one archive on this machine, with ranges, and breaks off after `most` bytes."""
    state = {"sent": 0, "requests": 0}
    monkeypatch.setattr(download, "RETRY_WAITS", (0, 0))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state["requests"] += 1
            if state["errors"] and (status := state["errors"].pop(0)):
                self.send_error(status)
                return
            rest = state["content"][int(self.headers["Range"][6:-1]) :]
            self.send_response(206)
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            state["sent"] += self.wfile.write(rest[: state["most"]])

    def offer(name, content, most=None, errors=()):
        url, md5 = f"http://127.0.0.1:{httpd.server_port}/{name}", hashlib.md5(content).hexdigest()
        monkeypatch.setattr(download, "ARCHIVES", [download.Archive(url, md5, "coco/a")])
        state.update(content=content, most=most, errors=list(errors))
        return state

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield offer
        httpd.shutdown()


def zipped(**files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_a_broken_download_is_tried_again_from_where_it_stopped(serve, tmp_path):
    content = zipped(a="x" * 2000)
    state = serve("a.zip", content, most=400, errors=[None, 503, 503])
    with pytest.raises(UserError, match="503.*run again"):
        download.download(tmp_path, "coco/a")
    download.download(tmp_path, "coco/a")  # five more breaks, each with progress
    assert (tmp_path / "coco/a").read_text() == "x" * 2000 and state["sent"] < len(content) + 9
    requests = state["requests"]
    download.download(tmp_path, "coco/a")
    assert state["requests"] == requests


def test_a_missing_or_wrong_file_is_asked_for_once_and_not_unpacked(serve, tmp_path):
    state = serve("a.zip", zipped(a="x"), errors=[404])
    state["content"] = zipped(a="y")
    for cause in ("404", "checksum is wrong"):
        with pytest.raises(UserError, match=cause):
            download.download(tmp_path, "coco/a")
    assert state["requests"] == 2 and not (tmp_path / "coco").exists()


def test_any_rank_shows_each_phase(serve, tmp_path, monkeypatch, capsys):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("coco/a"), io.BytesIO())
    serve("a.tar", buffer.getvalue())
    monkeypatch.setenv("RANK", "3")
    download.download(tmp_path, "coco/a")
    shown = capsys.readouterr().err
    assert all(f"{phase} a.tar" in shown for phase in ("downloading", "checking", "unpacking"))
    assert (tmp_path / "coco/a").exists()


def test_a_file_that_is_there_already_is_kept_and_named_if_it_differs(serve, tmp_path, capsys):
    serve("a.zip", zipped(a="new", b="new", c="new"))
    (tmp_path / "coco").mkdir()
    (tmp_path / "coco/b").write_text("old")
    (tmp_path / "coco/c").write_text("new")
    download.download(tmp_path, "coco/a")
    found = {path.name: path.read_text() for path in (tmp_path / "coco").iterdir()}
    assert found == {"a": "new", "b": "old", "c": "new"}
    assert f"kept as they are: 1 (such as {tmp_path / 'coco/b'})" in capsys.readouterr().out
    assert not list(tmp_path.glob(".downloads/*/"))


def test_there_must_be_room_for_an_archive_and_its_contents(serve, tmp_path, monkeypatch):
    serve("a.zip", zipped(a="x" * 10**6))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.4e6))
    with pytest.raises(UserError, match="needs 2 MB for a.zip and its contents.* 1 MB free"):
        download.download(tmp_path, "coco/a")
    assert not list(tmp_path.rglob("*.part"))


def test_an_archive_cannot_write_outside_its_folder(serve, tmp_path):
    serve("a.zip", zipped(**{"a": "", "../../out": "", str(tmp_path / "out"): ""}))
    download.download(tmp_path / "zip", "coco/a")
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../out"), io.BytesIO())
    serve("a.tar", buffer.getvalue())
    with pytest.raises(UserError, match="outside the destination"):
        download.download(tmp_path / "tar", "coco/a")
    assert not (tmp_path / "out").exists()
