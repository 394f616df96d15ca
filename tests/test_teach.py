"""Lessons on the general head: without a checkpoint, in closed form, and how they are scored."""

from functools import partial

import pytest

import main_open_world
import oddspot
import predict
from engine.deploy import torch_detector
from engine.untrained import untrained_checkpoint
from tests.conftest import error_of, open_world, read, write_dataset

pytestmark = pytest.mark.usefixtures("no_figures", "shallow_dinov2")
SMALL = {"general_head": "packaged", "backbone_weights": "none", "short_side": 56}
QUICK = ["--general-head=packaged", "--backbone-weights=none", "--short-side=56", "--max-steps=2"]


def test_a_bare_folder_becomes_a_detector(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        torch_detector, "untrained_checkpoint", lambda _: untrained_checkpoint(SMALL)
    )
    lesson = write_dataset(tmp_path / "bolts", ["bolt"], count=4)
    found = oddspot.load(min_score=0)(lesson.with_name("1.png"))
    assert set(found.names) == {"unknown"}
    predict.main(["--discover", "--min-score=0.01", "--output=found", str(lesson.parent)])
    assert read(tmp_path / "found/discovered.json")["annotations"]
    assert "--checkpoint" not in (tmp_path / "found/discover.html").read_text("utf-8")

    open_world("--teach", lesson, *QUICK)
    run = tmp_path / "runs/objects/o1o"
    lesson = write_dataset(tmp_path / "nuts", ["nut"], seed=1)
    open_world("--teach", lesson, "--checkpoint", run / "task1", "--epochs=0")
    assert oddspot.load(run / "task2").names == ("bolt", "nut")

    error = partial(error_of, capsys)
    assert "--benchmark" in error(main_open_world.main, "--eval", "--checkpoint", run / "task2")
    assert "--checkpoint" in error(main_open_world.main, "--teach", lesson, "--preset=tiny")
    assert "--checkpoint" in error(predict.main, "--scoring=paper", lesson.parent)
