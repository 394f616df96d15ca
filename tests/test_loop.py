"""Teaching, and the tutorial's loop from training through discovery to teaching."""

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
from engine.open_world import self_labels, teach
from engine.open_world.new_classes import expand_class_heads
from tests.conftest import (
    ROOT,
    error_of,
    open_world,
    read,
    same_weights,
    stamps,
    voc_xml,
    write_dataset,
    write_noise,
)
from util.structures import ClassSplit, Detections, Sample

pytestmark = pytest.mark.usefixtures("no_figures")


def lesson(folder, name):
    return write_dataset(folder, [name], seed=ord(name[0]))


@pytest.fixture
def stages(monkeypatch):
    """Returns the samples of each training stage. Every detector is sure of the same two boxes."""

    def confident(found, model, scoring):
        boxes, labels = np.array([[44.0, 2, 62, 30], [24, 2, 42, 30]]), [4, model.known - 1]
        return Detections(boxes, np.ones(2), np.array(labels), found.classes)

    def spy(model, samples, schedule, run, stage, **options):
        seen[stage] = samples
        return fit(model, samples, schedule, run, stage, **options)

    seen, fit = {}, teach.fit
    monkeypatch.setattr(self_labels, "postprocess", confident)
    monkeypatch.setattr(teach, "fit", spy)
    return seen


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
    lessons = {sample.id[:5] for sample in load_checkpoint(start).exemplars}
    assert lessons == {"train", "task2", "task3"}
    flags = ["--task=3", "--checkpoint", tmp_path / "taught/task2", "--output", tmp_path / "next"]
    assert "knows other classes" in error_of(capsys, main_open_world.main, *flags)


def test_known_objects_are_labelled_and_an_interruption_and_a_move_change_nothing(
    trained, tmp_path, monkeypatch, stages
):
    def stop_at_replay(model, samples, schedule, run, stage, **options):
        if stage == "replay":
            raise KeyboardInterrupt
        return fit(model, samples, schedule, run, stage, **options)

    flags = ["--checkpoint", trained / "task1", "--teach", lesson(tmp_path / "a", "bolt")]
    open_world(*flags, "--output", tmp_path / "whole")
    assert [sample.labels.tolist() for sample in stages["train"]] == [[6, 4, 5]] * 3
    assert len(stages["replay"]) == 3 + len(load_checkpoint(trained / "task1").exemplars)
    fit = teach.fit
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(teach, "fit", stop_at_replay)
        open_world(*flags, "--output", tmp_path / "broken")
    flags[-1] = (tmp_path / "a").rename(tmp_path / "b") / "objects.json"
    open_world(*flags, "--output", tmp_path / "broken")
    assert same_weights(tmp_path / "whole/task2", tmp_path / "broken/task2")


def test_a_rejected_crop_is_never_labelled_by_the_detector(trained, tmp_path, stages):
    content = read(path := lesson(tmp_path, "bolt"))
    content["annotations"].pop()  # image 3 is there for its rejected crop alone
    content["rejected"] = [
        {"image_id": 1, "bbox": [45, 2, 17, 27]},
        {"image_id": 3, "bbox": [24, 3, 18, 27]},
    ]
    path.write_text(json.dumps(content))
    open_world("--teach", path, "--checkpoint", trained / "task1", "--output", tmp_path / "run")
    assert [sample.labels.tolist() for sample in stages["train"]] == [[6, 5], [6, 4, 5]]
    assert [sample.labels.tolist() for sample in stages["replay"][:3]] == [[6, 5], [6, 4, 5], [4]]


def test_a_lesson_may_hold_only_known_classes_and_repeat_an_exemplar(trained, tmp_path, stages):
    start = load_checkpoint(trained / "task1")
    content, exemplar = read(path := lesson(tmp_path, "Cube")), start.exemplars[0]
    shutil.copy(exemplar.path, tmp_path / "1.png")
    content["images"][0] |= {"width": 96, "height": 96}
    path.write_text(json.dumps(content))
    open_world("--teach", path, "--checkpoint", start.path, "--output", tmp_path / "run")
    taught = load_checkpoint(tmp_path / "run/task2")
    assert taught.classes.names == CLASSES.names[:6] and taught.digest != start.digest
    assert all(sample.labels[0] == CLASSES.names.index("cube") for sample in stages["train"])
    assert stages["train"][0].id == exemplar.id
    assert len(stages["replay"]) == len(taught.exemplars) == len(start.exemplars) + 2
    assert read(tmp_path / "run/task2/metrics.json")["map_both"] is not None


def test_test_images_are_never_taught_and_one_lesson_without_replay_loses_no_exemplar(
    run_copy, tmp_path
):
    start, path = load_checkpoint(run_copy / "task2"), lesson(tmp_path, "bolt")
    content = read(path)
    shutil.copy(read_scenes("test", 20)[-1].path, tmp_path / "1.png")  # beyond --max-images
    content["images"][0] |= {"width": 96, "height": 96}
    path.write_text(json.dumps(content))
    open_world("--teach", path, "--checkpoint", start.path, "--no-replay")
    taught = load_checkpoint(run_copy / "task3")
    assert taught.provenance["images"] == 2 and len(taught.exemplars) == len(start.exemplars) + 2


def test_true_boxes_beat_detections_which_beat_pseudo_labels():
    old, new = (ClassSplit(names, names, (len(names),)) for names in (("a",), ("a", "b")))
    boxes = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10.0], [60, 0, 70, 10]])
    sample = Sample("", ROOT, (99, 99)).with_objects(boxes[:3], np.array([1, 2, 2]))
    found = Detections(boxes[[0, 1, 3]], np.ones(3), np.array([0, 0, 1]), old)
    result = self_labels.merge_pseudo_labels(sample, found, new)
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
    rng = np.random.default_rng(0)
    (tmp_path / "BCCD/Annotations").mkdir(parents=True)
    for stem in "abcde":
        write_noise(tmp_path / f"BCCD/JPEGImages/{stem}.JPG", rng)
        (tmp_path / f"BCCD/Annotations/{stem}.xml").write_text(voc_xml(boxes))
    (tmp_path / "cells.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.S)[1])
    small = {
        "main_open_world.py": ["--preset=tiny", "--short-side=48", "--max-steps=2", "--cue=none"],
        "predict.py": ["--min-score=0"],
    }
    lines = re.findall(r"^(?:python|torchrun) (.*)", text, re.M)
    commands = [shlex.split(line.replace("--epochs 0", "")) for line in lines]  # tiny cannot

    def named_groups():
        content = read(path := tmp_path / "found/discovered.json")
        content["categories"] = [{"id": 1, "name": "wbc"}]
        content["annotations"] = [box | {"category_id": 1} for box in content["annotations"]]
        (path := path.with_name("named.json")).write_text(json.dumps(content))
        return path

    lessons = iter([named_groups, lambda: lesson(tmp_path / "drawn", "platelets")])
    for script, *flags in commands:
        if "--teach" in flags:
            flags[flags.index("--teach") + 1] = str(next(lessons)())
        __import__(script.removesuffix(".py")).main([*flags, *small.get(script, [])])
    assert len(commands) >= 4 and (tmp_path / "cells.onnx").exists()
    shutil.copy("BCCD/JPEGImages/a.JPG", "smear.jpg")
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    assert json.loads((tmp_path / "runs/cells/o1o/task3/metrics.json").read_text())["task"] == 3
