"""Lessons on the general head: without a checkpoint, in closed form, and how they are scored."""

import json
from functools import partial

import numpy as np
import pytest
import torch

import main_open_world
import oddspot
import predict
from datasets.loader import collate
from datasets.transforms import Example
from engine.build import build_model
from engine.config.open_world_presets import make_config
from engine.deploy import torch_detector
from engine.open_world import lesson as lessons
from engine.untrained import untrained_checkpoint
from models.assignment import point_grid
from models.prototypes import Prototypes, box_shapes
from tests.conftest import error_of, open_world, read, write_dataset
from util.structures import ClassSplit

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


def test_a_large_lesson_is_scored_on_images_that_it_holds_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lessons, "LARGE_LESSON", 10)
    path = write_dataset(tmp_path / "bolts", ["bolt"], count=10)
    open_world("--teach", path, "--output", tmp_path / "run", "--epochs=0", *QUICK)
    record = read(tmp_path / "run/task1/metrics.json")
    assert (record["training"]["images"], record["images"]) == (8, 2)
    assert record["class_report"]["known_classes"]["bolt"]["ap50"] is not None


def test_a_crowded_lesson_gains_queries(tmp_path):
    content = read(path := write_dataset(tmp_path / "bolts", ["bolt"], count=1))
    boxes = [[6 * x, 6 * y, 5, 5] for x in range(10) for y in range(8)]
    content["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    path.write_text(json.dumps(content))
    open_world("--teach", path, "--output", tmp_path / "run", "--epochs=0", *QUICK)
    assert read(tmp_path / "run/task1/config.json")["queries"] == 120


def test_a_box_of_the_usual_shape_lands_on_a_response_that_no_head_sees():
    prototypes, extent = Prototypes(2, 4), torch.tensor([[[16.0, 12, 16, 12]]])
    for label, box in enumerate([[0.0, 0, 8, 8], [1.0, 1, 4, 3]]):
        prototypes.fit(label, torch.eye(4)[[label]], box_shapes(torch.tensor([box]), extent[0]))
    maps = torch.eye(4)[3].repeat(1, 12, 16, 1)
    maps[0, 4:6, 9:12] = torch.eye(4)[1]
    boxes = prototypes.boxes_at_peaks(
        prototypes.responses(maps), point_grid(24, 32, "cpu") / 2, extent, 1
    )
    assert boxes[0, 0].tolist() == pytest.approx([9, 4, 12, 6], abs=0.25)


def test_rejected_crops_lower_their_like_and_leave_other_classes():
    prototypes, (bolt, nut, rust) = Prototypes(2, 3), torch.eye(3)
    prototypes.fit(0, (bolt + 0.5 * rust)[None], torch.zeros(1, 2))
    prototypes.fit(1, nut[None], torch.zeros(1, 2))
    before = prototypes.cosines(torch.eye(3))
    prototypes.reject(rust.repeat(8, 1), [0])
    after = prototypes.cosines(torch.eye(3))
    assert after[2, 0] < before[2, 0] - 0.1 and after[0, 0] > before[0, 0]
    assert torch.equal(after[:, 1], before[:, 1])


def test_the_lesson_head_takes_no_doubtful_box_for_background():
    config = make_config(SMALL | {"benchmark": None, "taught_by": "lesson_head"}, 1)
    model = build_model(config, ClassSplit.flat(["bolt"]), 1).eval()
    model.train_lesson_head_alone()
    pixels = np.random.default_rng(0).integers(0, 255, (56, 56, 3), np.uint8)

    def loss(doubtful_width):
        batch = collate([Example(pixels, np.array([[0, 0, doubtful_width, 56]]), np.array([1]))])
        return model(batch)["dense_class"].item()

    assert loss(1) > loss(28) > loss(56) == 0
