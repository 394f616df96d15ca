"""Video, discovery, its page in a browser, and teaching."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch

import main_open_world
import oddspot
from datasets.scenes.cache import CLASSES, read_scenes
from engine.build import build_model
from engine.checkpoint import load_checkpoint
from engine.open_world import teach
from engine.open_world.new_classes import expand_class_heads
from tests.conftest import ROOT, error_of, open_world, read, same_weights, stamps
from tests.test_own_datasets import write_coco, write_voc
from util.structures import ClassSplit, Detections, Sample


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

    def spy(model, samples, schedule, run, stage, **options):
        seen.setdefault(stage, samples)
        if stage == "replay" and stops and stops.pop():
            raise KeyboardInterrupt
        return fit(model, samples, schedule, run, stage, **options)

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
    result = teach.merge_pseudo_labels(sample, found, new)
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
            flags[flags.index("--teach") + 1] = "found/discovered.json"
        __import__(script.removesuffix(".py")).main([*flags, *small.get(script, [])])
    assert len(commands) >= 4 and (tmp_path / "cells.onnx").exists()
    shutil.copy("BCCD/JPEGImages/a.JPG", "smear.jpg")
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    assert json.loads((tmp_path / "runs/cells/o1o/task2/metrics.json").read_text())["task"] == 2
