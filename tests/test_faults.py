"""Interruptions, damaged files and limits."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import main_open_world
from datasets.custom.dataset import CustomDataset
from datasets.formats import coco
from datasets.formats.voc import read_voc
from datasets.scenes.cache import CLASSES, read_scenes
from engine.checks import check_images
from engine.infer import infer
from evaluation.open_world import evaluate
from evaluation.results import read_detections, write_detections
from evaluation.staged import incremental_metrics
from tests.conftest import (
    QUICK,
    ROOT,
    TWO_PROCESSES,
    bare_run,
    error_of,
    open_world,
    same_weights,
    write_noise,
)
from util.errors import UserError, one_line_errors
from util.files import read_json, read_lines
from util.structures import Detections, Sample

pytestmark = pytest.mark.usefixtures("no_figures")


def test_parsed_annotations_are_cached_until_the_file_changes(downloads, tmp_path, monkeypatch):
    monkeypatch.setattr(coco, "CACHED_FROM", 0)
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path / "cache"))
    file = downloads / "coco/annotations/instances_val2017.json"

    def boxes():
        return [sample.boxes.tolist() for sample in coco.read_coco(file, tmp_path, len)]

    first = boxes()
    with monkeypatch.context() as patch:
        patch.setattr(coco, "read_json", None)
        assert boxes() == first
    (cached,) = tmp_path.rglob("*.npz")
    os.truncate(cached, 300)
    assert boxes() == first
    file.write_text(file.read_text().replace("3.2", "4.25"))
    assert boxes()[0][0][1] == 4.25


def test_cut_caches_are_made_again(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(Path(os.environ["ODDSPOT_CACHE"], "kernels"))
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path / "cache"))
    open_world("--benchmark=scenes", *QUICK, "--output", tmp_path / "first")
    cut = [*tmp_path.glob("cache/proposals-*/*"), *tmp_path.glob("cache/scenes-*/test.json")]
    cut += tmp_path.glob("cache/scenes-*/normals/train_00003.png")
    for path in cut:
        os.truncate(path, 100)
    open_world("--benchmark=scenes", *QUICK, "--output", tmp_path / "second")
    assert len(cut) == 3 and same_weights(tmp_path / "first/task1", tmp_path / "second/task1")


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")
def test_the_death_of_one_process_ends_the_other_and_a_cut_stage_is_named(tmp_path, capsys):
    flags = [
        "--benchmark=scenes",
        "--cue=none",
        "--max-images=12",
        "--steps=9999",
        "--save-every=0",
    ]
    flags += [f"--output={tmp_path}"]
    saved = tmp_path / "task1/stages/train.pt"
    with subprocess.Popen([*TWO_PROCESSES, "main_open_world.py", *flags], cwd=ROOT) as launcher:
        try:
            while not saved.exists() and launcher.poll() is None:
                time.sleep(0.1)
            children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
            os.kill(int(children.split()[-1]), signal.SIGKILL)
            assert launcher.wait(60) != 0
        finally:
            launcher.terminate()
    os.truncate(saved, 1000)
    assert "delete it, and that stage starts again" in error_of(
        capsys, main_open_world.main, *flags
    )


def test_damage_inside_a_jpeg_is_named_by_the_check_and_by_a_worker(tmp_path):
    write_noise(path := tmp_path / "a.jpg", np.random.default_rng(0))
    content = path.read_bytes()
    path.write_bytes(content[:-900] + b"\xff\xc4\x00\x01" + content[-896:])
    samples = [Sample("a", path, (64, 48))]
    with pytest.raises(UserError, match="a.jpg is not a readable image"):
        check_images(samples)
    with pytest.raises(UserError, match="^[^\n]*a.jpg is not a readable image[^\n]*$"):
        infer(None, samples, bare_run(tmp_path, workers=1), "")


def test_a_run_is_not_reused_for_other_pseudo_labels(tmp_path, capsys):
    file = tmp_path / "boxes.json"
    flags = ["--benchmark=scenes", *QUICK, "--pseudo-labels", file, "--output", tmp_path]
    boxes = [
        {"image_id": s.id, "bbox": [1, 1, 9, 9], "score": 0.9} for s in read_scenes("train", 48)
    ]
    file.write_text(json.dumps({"annotations": boxes}))
    open_world(*flags)
    file.write_text(file.read_text().replace("0.9", "0.8"))
    assert "file of --pseudo-labels" in error_of(capsys, main_open_world.main, *flags)


def test_ctrl_c_gives_one_line(capsys):
    with pytest.raises(SystemExit, match="130"), one_line_errors():
        raise KeyboardInterrupt
    assert "resumes" in capsys.readouterr().err


def read_xml(path):
    return read_voc(path, path, len, "")


def test_input_past_a_limit_is_refused_at_once(tmp_path):
    (tmp_path / "huge.json").touch()
    os.truncate(tmp_path / "huge.json", 5 * 10**9)
    with pytest.raises(UserError, match="huge.json is larger than 4 GB"):
        read_json(tmp_path / "huge.json")
    limits = ("a.txt", read_lines, 100), ("a.yaml", CustomDataset, 1), ("a.xml", read_xml, 100)
    for name, reader, most in limits:
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, most * 10**6 + 1)
        with pytest.raises(UserError, match=f"{name} is larger than {most} MB"):
            reader(tmp_path / name)
    sample = read_scenes("test", 1)[0].with_objects(np.ones((2001, 4)), np.zeros(2001, int))
    with pytest.raises(UserError, match="more than 2,000 boxes"):
        check_images([sample])


def scene(rng, number):
    boxes, labels = (
        np.sort(rng.uniform(0, 96, (5, 2, 2)), 1).reshape(-1, 4),
        rng.integers(8, size=5),
    )
    sample = Sample(f"é{number}", Path(), (96, 96)).with_objects(boxes, labels)
    scores = (np.arange(5) * 8 + number) / 50  # distinct, since ties follow the list's order
    return sample, Detections(
        boxes + rng.normal(0, 2, (5, 4)), scores, np.where(labels < 6, labels, 16), CLASSES
    )


@given(seed=st.integers(0, 10**6))
def test_metrics_ignore_the_images_order_and_boxes_survive_the_results_file(tmp_path_factory, seed):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "results.json"
    pairs = [scene(rng, number) for number in range(8)]
    (samples, found), shuffled = zip(*pairs, strict=True), [pairs[n] for n in rng.permutation(8)]
    for measure in (
        lambda *both: evaluate(*both, CLASSES, 1),
        lambda *both: incremental_metrics(*both, CLASSES),
    ):
        assert json.dumps(measure(samples, found)) == json.dumps(
            measure(*zip(*shuffled, strict=True))
        )
    write_detections(path, ((sample.id, "", boxes) for sample, boxes in shuffled))
    for first, again in zip(found, read_detections(path, samples, CLASSES)[0], strict=True):
        assert again.names == first.names and again.boxes == pytest.approx(first.boxes, abs=2e-4)
