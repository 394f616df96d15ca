"""Downloading and unpacking archives."""

import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from datasets import download
from util.errors import UserError


@pytest.fixture
def serve(monkeypatch):
    """Serves one archive on this machine, with ranges, and breaks off after `most` bytes."""
    state = {"sent": 0}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            rest = state["content"][int(self.headers["Range"][6:-1]) :]
            self.send_response(206)
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            state["sent"] += self.wfile.write(rest[: state["most"]])

    def offer(name, content, most=None):
        url, md5 = f"http://127.0.0.1:{httpd.server_port}/{name}", hashlib.md5(content).hexdigest()
        monkeypatch.setattr(download, "ARCHIVES", [download.Archive(url, md5, "coco/a")])
        state.update(content=content, most=most)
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


def test_a_broken_download_goes_on_where_it_stopped(serve, tmp_path):
    state = serve("a.zip", content := zipped(a="x" * 2000), most=1000)
    for _ in range(2):
        with pytest.raises(UserError, match="the connection broke"):
            download.download(tmp_path, "coco/a")
    download.download(tmp_path, "coco/a")
    assert (tmp_path / "coco/a").read_text() == "x" * 2000 and state["sent"] < len(content) + 9


def test_an_archive_cannot_write_outside_its_folder(serve, tmp_path):
    serve("a.zip", zipped(**{"a": "", "../../out": "", str(tmp_path / "out"): ""}))
    download.download(tmp_path / "zip", "coco/a")
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../out"), io.BytesIO())
    serve("a.tar", buffer.getvalue())
    with pytest.raises(UserError, match="outside the destination"):
        download.download(tmp_path / "tar", "coco/a")
    assert not (tmp_path / "out").exists()
