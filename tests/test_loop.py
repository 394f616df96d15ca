"""Video, discovery, its page in a browser, and teaching."""

import json
import re
import shlex
import shutil
import tracemalloc

import av
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import main_open_world
import oddspot
import predict
from datasets.custom.dataset import CustomDataset
from datasets.scenes.cache import CLASSES, read_scenes
from engine.build import build_model
from engine.checkpoint import load_checkpoint
from engine.deploy import discover
from engine.open_world import teach
from engine.open_world.new_classes import expand_class_heads
from tests.conftest import ROOT, error_of, open_world, read, same_weights, stamps
from tests.test_own_datasets import write_coco, write_voc
from util.arrays import unit
from util.draw import draw_boxes
from util.images import read_image
from util.structures import ClassSplit, Detections, Sample
from util.video import read_frames, video_writer

HOSTILE = '<img src=x onerror="document.title=1"><!--<script>'


def write_clip(path, count):
    picture = read_image(read_scenes("test", 1)[0].path).crop((0, 0, 95, 71))
    with video_writer(path) as write:
        for number in range(count):
            write(picture, number / 10)
    return path


def run_predict(run, output, *flags):
    predict.main([str(flag) for flag in ("--checkpoint", run, "--output", output, *flags)])


def test_a_video_is_detected_and_drawn_at_its_own_pace(trained, tmp_path, capsys):
    write_clip(tmp_path / "in/clip.MP4", 7)
    (tmp_path / "in/cut.mp4").write_bytes(b"not a video")
    flags = ["--checkpoint", trained / "task1", "--output", tmp_path / "out", "--min-score=0"]
    line = error_of(capsys, predict.main, *flags, "--every=3", "--discover", tmp_path / "in")
    assert "cut.mp4 is not a readable video" in line
    records = read(tmp_path / "out/detections.json")
    assert {record["image_id"] for record in records} == {"clip#0", "clip#3", "clip#6"}
    times = [frame.seconds for frame in read_frames(tmp_path / "out/drawn/clip.mp4")]
    assert times == pytest.approx([0, 0.3, 0.6])
    for image in read(tmp_path / "out/discovered.json")["images"]:
        assert Image.open(image["file_name"]).size == (image["width"], image["height"])


def test_a_phones_video_is_read_upright(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as video:
        stream = video.add_stream("h264", 25, width=64, height=32)
        if not hasattr(stream, "set_display_rotation"):
            pytest.skip("this PyAV can read a rotation, but not write one")
        stream.set_display_rotation(-90)
        pixels = np.zeros((32, 64, 3), np.uint8)
        pixels[:, :16] = 255
        video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)) + stream.encode(None))
    (frame,) = read_frames(tmp_path / "a.mp4")
    assert np.abs(np.asarray(frame.image, int) - np.rot90(pixels, -1)).mean() < 5


def test_a_longer_video_takes_no_more_memory(trained, tmp_path):
    def peak(frames):
        clip = write_clip(tmp_path / f"{frames}.mp4", frames)
        tracemalloc.start()
        run_predict(trained / "task1", tmp_path / "out", "--min-score=0.5", clip)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(60) < peak(6) + 200_000


def test_a_result_draws_itself_and_names_are_legible_in_other_scripts(trained):
    path = read_scenes("test", 1)[0].path
    found = oddspot.load(trained / "task1", min_score=0)(path)
    assert found.select(slice(2)).draw().tobytes() != found.select(slice(0)).draw().tobytes()
    blank, box = Image.new("RGB", (200, 200)), np.array([[20, 50, 150, 150]])
    names = ("кот", "дом", "γάτ", "äöü", "\U000e0fff" * 3)  # the last is in no font
    assert len({draw_boxes(blank, box, [name]).tobytes() for name in names}) == len(names)


def looks_around(centres, count, rng):
    looks = np.repeat(centres, count, 0) + 0.04 * rng.normal(size=(len(centres) * count, 64))
    return looks / np.linalg.norm(looks, axis=1, keepdims=True)


@pytest.mark.parametrize("kinds", [1, 3])
def test_groups_are_pure_and_the_best_comes_first(kinds):
    looks = looks_around(np.eye(64)[:kinds], 12, np.random.default_rng(0))
    kind = np.repeat(np.arange(kinds), 12)
    groups, others = discover.group_by_looks(looks, 0.1 + 0.3 * kind, np.zeros(len(kind)))
    assert all(len(set(kind[rows])) == 1 for rows in groups) and len(others) < 6 * kinds
    assert list(dict.fromkeys(kind[rows[0]] for rows in groups)) == list(range(kinds))[::-1]


def test_whole_objects_are_grouped_apart_from_their_parts_and_come_first():
    looks = looks_around(np.eye(64)[:1], 12, np.random.default_rng(0))
    groups, _ = discover.group_by_looks(looks, np.ones(12), np.repeat([0.2, 0.8], [7, 5]))
    assert [sorted(rows) for rows in groups] == [[*range(7, 12)], [*range(7)]]


def test_discovery_keeps_the_best_objects_and_copes_with_none(tmp_path, monkeypatch):
    monkeypatch.setattr(discover, "MOST_OBJECTS", 2)
    discovery, boxes = discover.Discovery(), np.tile([0.0, 0, 9, 9], (3, 1))
    assert discovery.write(tmp_path, ()) == 0
    discovery.add(
        tmp_path, Image.new("RGB", (9, 9)), boxes, np.array([0.5, 0.2, 0.9]), np.eye(3), np.ones(3)
    )
    discovery.write(tmp_path, ())
    assert [item["score"] for item in read(tmp_path / discover.GROUPS)["annotations"]] == [0.9, 0.5]


def test_the_page_from_opening_it_to_the_saved_file(tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on the PATH")
    discovery, picture = discover.Discovery(), read_image(read_scenes("test", 1)[0].path)
    looks = looks_around(np.eye(64)[:4], 5, np.random.default_rng(0))
    for row, look in enumerate(looks):
        picture.save(path := tmp_path / f"{HOSTILE}{row}.png")
        box = np.array([[row, 2, 60, 70.0]])
        discovery.add(path, picture, box, np.array([0.9 - row // 5 / 5]), look[None], [1])
    assert discovery.write(tmp_path, (f"</script>{HOSTILE}",)) == 4

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / discover.PAGE).as_uri())
        groups = page.locator("section")
        assert groups.count() == 4 and page.locator("#save").is_disabled()
        groups.nth(0).locator("input").fill("  Bolt ")
        dropped = groups.nth(0).locator(".crop").first
        dropped.click()
        groups.nth(1).locator("input").fill(HOSTILE)
        groups.nth(2).locator("select").select_option("group-1")
        assert (
            groups.count() == 3 and groups.nth(0).locator(".count").inner_text() == "9 of 10 kept"
        )
        with page.expect_download() as download:
            page.locator("#save").click()
        download.value.save_as(tmp_path / "elsewhere/named.json")
        assert page.title() == "Unknown objects" and not errors and len(requests) == 1
        dropped = dropped.get_attribute("title")

    dataset = CustomDataset(tmp_path / "elsewhere/named.json", needs_test=False)
    assert dataset.classes.names == ("Bolt", HOSTILE)
    saved = {int(s.boxes[0, 0]): (s.labels[0], str(s.path)) for s in dataset.splits["train"]}
    expected = {row: (row // 5 % 2, str(tmp_path / f"{HOSTILE}{row}.png")) for row in range(15)}
    assert saved == {row: own for row, own in expected.items() if own[1] != dropped}


def lesson(folder, name):
    return write_coco(folder / "a.json", dict.fromkeys("abc", [(name, (4, 4, 40, 40))]), {name: 3})


def test_teaching_twice_grows_the_classes_and_leaves_earlier_runs_alone(run_copy, tmp_path, capsys):
    before, start = stamps(run_copy), run_copy / "task1"
    for task, name in ((2, "bolt"), (3, "ring")):
        flags = ["--teach", lesson(tmp_path / name, name), "--checkpoint", start]
        open_world(*flags, "--output", tmp_path / "taught")
        start = tmp_path / f"taught/task{task}"
    assert stamps(run_copy) == before
    assert oddspot.load(start).names == (*CLASSES.names[:6], "bolt", "ring")
    by_class = read(start / "metrics.json")["ap_per_class"]
    assert by_class["bolt"] is None and by_class["ring"] is not None  # scenes shows only rings
    folders = {sample.path.parent.name for sample in load_checkpoint(start).exemplars}
    assert folders == {"images", "bolt", "ring"}
    assert "knows every class" in error_of(capsys, main_open_world.main, *flags[:3], start)
    flags = ["--task=3", "--checkpoint", tmp_path / "taught/task2", "--output", tmp_path / "next"]
    assert "knows other classes" in error_of(capsys, main_open_world.main, *flags)


def test_known_objects_are_labelled_in_the_lesson_and_an_interruption_changes_nothing(
    trained, tmp_path, monkeypatch
):
    def confident(found, model, scoring):
        return Detections(np.array([[44.0, 2, 62, 30]]), np.ones(1), np.array([4]), found.classes)

    def spy(model, samples, *rest):
        seen.setdefault(rest[5], samples)
        if rest[5] == "replay" and stops and stops.pop():
            raise KeyboardInterrupt
        return fit(model, samples, *rest)

    seen, fit, stops = {}, teach.fit, [True, False]
    monkeypatch.setattr(teach, "postprocess", confident)
    monkeypatch.setattr(teach, "fit", spy)
    flags = ["--teach", lesson(tmp_path, "bolt"), "--checkpoint", trained / "task1", "--output"]
    open_world(*flags, tmp_path / "whole")
    assert [sample.labels.tolist() for sample in seen["train"]] == [[6, 4]] * 3
    assert len(seen["replay"]) == 3 + len(load_checkpoint(trained / "task1").exemplars)
    with pytest.raises(SystemExit, match="130"):
        open_world(*flags, tmp_path / "broken")
    open_world(*flags, tmp_path / "broken")
    assert same_weights(tmp_path / "whole/task2", tmp_path / "broken/task2")


def test_test_images_are_never_taught_and_one_lesson_without_replay_loses_no_exemplar(
    run_copy, tmp_path
):
    start, path = load_checkpoint(run_copy / "task2"), lesson(tmp_path, "bolt")
    content = read(path)
    content["images"][0]["file_name"] = str(read_scenes("test", 1)[0].path)
    path.write_text(json.dumps(content))
    open_world("--teach", path, "--checkpoint", start.path, "--no-replay")
    taught = load_checkpoint(run_copy / "task3")
    assert taught.provenance["images"] == 2 and len(taught.exemplars) == len(start.exemplars) + 2


def test_true_boxes_beat_detections_which_beat_pseudo_labels():
    old, new = (ClassSplit(names, names, (len(names),)) for names in (("a",), ("a", "b")))
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10.0], [60, 0, 70, 10]])
    sample = Sample("", ROOT, (99, 99)).with_objects(boxes[:3], np.array([1, 2, 2]))
    found = Detections(boxes[[0, 1, 3]], np.ones(3), np.array([0, 0, 1]), old)
    result = teach.completed(sample, found, new)
    assert dict(zip(result.boxes[:, 0], result.labels, strict=True)) == {0: 1, 20: 0, 40: 2, 60: 2}


def test_a_grown_model_scores_the_old_classes_as_before(trained):
    start = load_checkpoint(trained / "task1")
    other = ClassSplit(("bolt",), ("metal",), (1,))
    models = [
        build_model(start.config, classes, task)
        for classes, task in ((start.classes, 1), (start.classes.extended(1, other, [0]), 2))
    ]
    queries, boxes = torch.randn(1, 1, 5, 64), torch.rand(1, 1, 5, 4)
    for model in models:
        expand_class_heads(start, model).load_into(model)
    old, new = (model.confidence(model.heads(queries, boxes)) for model in models)
    torch.testing.assert_close(new[..., [*range(6), -1]], old)


def test_the_tutorials_commands(tmp_path, monkeypatch):
    """At a small scale, with every unknown object named as the page would save it."""
    text = (ROOT / "docs/tutorial.md").read_text()
    monkeypatch.chdir(tmp_path)
    boxes = [("rbc", (2, 2, 30, 30)), ("platelets", (40, 2, 60, 20)), ("wbc", (30, 22, 60, 46))]
    write_voc(tmp_path / "BCCD", dict.fromkeys("abcde", boxes))
    (tmp_path / "cells.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.S)[1])
    small = {
        "main_open_world.py": ["--preset=tiny", "--short-side=48", "--max-steps=2", "--cue=none"],
        "predict.py": ["--min-score=0"],
    }
    commands = [shlex.split(line) for line in re.findall(r"^(?:python|torchrun) (.*)", text, re.M)]
    for script, *flags in commands:
        if "--teach" in flags:
            shutil.copy("found/discovered.json", flags[flags.index("--teach") + 1])
        __import__(script.removesuffix(".py")).main([*flags, *small.get(script, [])])
    assert len(commands) >= 4 and (tmp_path / "cells.onnx").exists()
    shutil.copy("BCCD/JPEGImages/a.JPG", "smear.jpg")
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    assert json.loads((tmp_path / "runs/cells/o1o/task2/metrics.json").read_text())["task"] == 2


def test_a_large_group_outranks_four_patches_that_look_whole():
    rng, is_cell = np.random.default_rng(0), np.arange(404) >= 204
    looks = unit(np.eye(40)[np.r_[[0] * 4, rng.integers(2, 40, 200), [1] * 200]] + 0.01)
    scores, wholeness = np.where(is_cell, 0.72, 0.6), 0.8 * (np.arange(404) < 4)
    assert is_cell[discover.group_by_looks(looks, scores, wholeness)[0][0]].all()
