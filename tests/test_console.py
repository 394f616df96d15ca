"""How a command ends when its input is bad, and goes on when nobody reads its output."""

import os
import pty
import re
import subprocess
import sys

import pytest

import main_open_world
import score
from oddspot.__main__ import main as installed
from tests.conftest import ROOT, TWO_PROCESSES, command, error_of

CHATTY = """
import os, sys
from util.errors import one_line_errors
from util.process import log, progress

@one_line_errors()
def main():
    log("the first line")
    sys.stdin.read()
    with open(sys.argv[1], "w") as result:
        for step in progress(range(3), "work"):
            log("x" * 10_000)
            print("short", file=sys.stderr)
            os.write(1, b"as a library in C would")
        result.write("done")
    print("the last line stays in the buffer")

main()
"""
FAILING = """
import os, time
from util.errors import UserError, one_line_errors

@one_line_errors()
def main():
    if os.environ["RANK"] == "1":
        raise UserError("a.json is cut short; save it again")
    time.sleep(60)

main()
"""


@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
def test_the_work_goes_on_after_the_reader_has_left(tmp_path, connect, streams):
    reader, writer = connect()
    with subprocess.Popen(
        [sys.executable, "-c", CHATTY, tmp_path / "result"],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        **dict.fromkeys(streams, writer),
    ) as process:
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)
        process.communicate()
    assert (process.returncode, (tmp_path / "result").read_text()) == (0, "done")


@pytest.mark.parametrize("closing", [">&-", "2>&-", ">&- 2>&-"])
def test_the_work_is_done_with_closed_streams(tmp_path, closing):
    line = f'"$0" -c "$1" "$2" < /dev/null {closing}'
    done = command("bash", "-c", line, sys.executable, CHATTY, tmp_path / "result")
    assert (done.returncode, (tmp_path / "result").read_text()) == (0, "done"), done.stderr


def test_torchruns_report_ends_with_our_line(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    done = command(*TWO_PROCESSES, tmp_path / "failing.py", env={"PYTHONPATH": str(ROOT)})
    last = done.stderr.rstrip("=\n").splitlines()[-1]
    assert (done.returncode, last.strip()) == (1, "error: a.json is cut short; save it again")


def test_advice_names_the_command_that_the_user_has(tmp_path, monkeypatch, capsys):
    flags = ["--benchmark=scenes", "--task=2", f"--output={tmp_path}"]
    assert "`torchrun main_open_world.py --task 1" in error_of(capsys, main_open_world.main, *flags)
    monkeypatch.setattr(sys, "argv", ["oddspot", "open-world", *flags])
    assert "`oddspot open-world --task 1" in error_of(capsys, lambda _: installed())

    for name in ("open-world", "ood", "predict", "score", "export"):
        monkeypatch.setattr(sys, "argv", ["oddspot", name, "--help"])
        with pytest.raises(SystemExit):
            installed()
    shown = capsys.readouterr().out
    assert "torchrun --nproc-per-node 4 -m oddspot open-world --task 1" in shown
    assert not re.search(r"(python|torchrun) .*\.py ", shown)


def test_a_file_in_place_of_a_folder_or_the_reverse_is_said_in_words(tmp_path, capsys):
    (file := tmp_path / "notes").touch()
    line = error_of(
        capsys, main_open_world.main, "--benchmark=scenes", "--max-images=2", "--output", file
    )
    assert line.endswith("notes/task1 needs a folder where a file is; choose another path")
    line = error_of(capsys, score.main, "--benchmark=scenes", "--max-images=2", tmp_path)
    assert line == f"error: {tmp_path} is a folder; pass a file"
