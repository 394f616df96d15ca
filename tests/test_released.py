"""Run folders that version 0.1.0 wrote still open, detect, evaluate and continue.

`released/make.py` wrote them. These tests use only what a user has: commands, `oddspot.load` and
the files themselves.
"""

import json
import lzma
import re
import tarfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

import oddspot
from util.box_ops import nms_topk
from util.files import cache_folder

ARCHIVE = Path(__file__).parent / "released" / "0.1.0.tar.xz"
OPEN_WORLD = ["tiny/task1", "tiny/task2", "laptop/task1", "laptop/task2"]
FINISHED = [*OPEN_WORLD, "sr_vae", "plain", "iod", "oca"]
CHECKPOINTS = [*FINISHED, "iod/stage1", "iod/stage2", "oca/stage1", "oca/stage2"]
CPU = "--device=cpu --precision=fp32"


def read(path):
    return json.loads(Path(path).read_text())


def stored(run, file="checkpoint.pt"):
    return torch.load(Path("runs", run, file), weights_only=True)


def run_command(command):
    program, *flags = command.split()
    import_module(program).main(flags)


def program_of(run):
    return "main_open_world" if run in OPEN_WORLD else "main_ood"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The archive without its compression, which is slow to undo."""
    path = tmp_path_factory.mktemp("released") / "runs.tar"
    path.write_bytes(lzma.decompress(ARCHIVE.read_bytes()))
    return path


@pytest.fixture
def release(archive, tmp_path, monkeypatch):
    """Unpacks the runs into the working folder, and returns what the release recorded of them."""
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = read("expected.json")
    size = [expected["dinov2"][key] for key in ("embed_dim", "depth", "num_heads")]
    monkeypatch.setattr("models.dinov2.SIZES", {"small": size})
    return expected


def as_if_written_here(run, release):
    """Points a checkpoint's absolute paths at this machine's folders, as a user's own would."""

    def relocated(value):
        if isinstance(value, dict):
            return {key: relocated(item) for key, item in value.items()}
        if isinstance(value, list):
            return [relocated(item) for item in value]
        if isinstance(value, str):
            value = value.replace(f"{release['folder']}/cache", str(cache_folder()))
            return value.replace(release["folder"], str(Path.cwd()))
        return value

    torch.save(relocated(stored(run)), Path("runs", run, "checkpoint.pt"))


def assert_same_detections(found, expected):
    """Each of the ten best is found again. Another CPU may reorder near ties, so order is free."""
    assert len(found) == len(expected["scores"])
    assert found.scores == pytest.approx(expected["scores"], rel=1e-4)
    best = list(zip(expected["boxes"], expected["scores"], expected["names"], strict=True))[:10]
    for box, score, name in best:
        same_box = np.abs(found.boxes - box).max(1) < 0.05
        same_score = np.isclose(found.scores, score, rtol=1e-4)
        assert name in found.select(same_box & same_score).names


def best_scores(records):
    """Returns the highest score in each image."""
    ascending = sorted(records, key=lambda record: record["score"])
    return {record["image_id"]: record["score"] for record in ascending}


def assert_continues(before, after):
    """The backbone moves by no more than a step or two. The stored weights are rounded, so a fresh
    start, even from the same seed, would end over 0.02 away."""
    changes = [
        (after["model"][key] - weights).abs().max()
        for key, weights in before["model"].items()
        if key.startswith("backbone.") and weights.ndim == 4
    ]
    assert 0 < max(changes) < 0.007


@pytest.mark.parametrize("run", CHECKPOINTS)
def test_it_opens_whole_and_detects_the_same(release, run, monkeypatch):
    load = partial(oddspot.load, f"runs/{run}", device="cpu", precision="fp32")
    detector = load(min_score=0)
    weights = detector.model.state_dict()
    for key, value in stored(run)["model"].items():
        torch.testing.assert_close(weights[key], value, rtol=0, atol=0, equal_nan=True, msg=key)
    assert_same_detections(load()("data/scene.png"), release["default_detections"][f"runs/{run}"])

    # The release approximated `laptop`'s NMS, which changes detections too weak to be displayed.
    def approximate_nms(*arguments, exact=True):
        return nms_topk(*arguments, exact=False)

    for module in ("models.dense", "models.dense_detr"):
        monkeypatch.setattr(f"{module}.nms_topk", approximate_nms)
    everything = release["all_detections"][f"runs/{run}"]
    assert everything["scores"]
    assert_same_detections(detector("data/scene.png"), everything)


@pytest.mark.parametrize("run", ["tiny/task1", "sr_vae"])
def test_every_stored_setting_is_still_a_flag(release, run, capsys):
    """A renamed setting raises no error: the checkpoint opens with the default in its place."""
    with pytest.raises(SystemExit):
        run_command(f"{program_of(run)} --help-all")
    flags = set(re.findall(r"--([\w-]+)", capsys.readouterr().out))
    settings = {name.replace("_", "-") for name in stored(run)["config"]}
    assert len(settings) > 100 and not settings - flags


@pytest.mark.parametrize("run", FINISHED)
def test_its_command_finds_it_trained_and_evaluates_the_same(release, run, capsys):
    if run == "laptop/task2":  # its command names no dataset
        as_if_written_here("laptop/task1", release)
    folder = Path("runs", run)
    checkpoint = (folder / "checkpoint.pt").read_bytes()
    metrics, detections = read(folder / "metrics.json"), read(folder / "detections.json")
    for name in ("metrics.json", "detections.json"):
        (folder / name).unlink()

    run_command(release["commands"][run])

    assert "already trained" in capsys.readouterr().out
    assert (folder / "checkpoint.pt").read_bytes() == checkpoint
    assert read(folder / "metrics.json")["images"] == metrics["images"]
    best = best_scores(read(folder / "detections.json"))
    assert best and best == pytest.approx(best_scores(detections), rel=1e-4, abs=2e-6)


@pytest.mark.parametrize(
    ("flags", "table"),
    [
        ("main_open_world --output=runs/tiny", "tiny/results-scenes.csv"),
        (
            "main_open_world --output=runs/laptop --benchmark=data/boxes",
            "laptop/results-boxes.csv",
        ),
        ("main_ood --output=runs/plain", "plain/results-ood.csv"),
        ("main_ood --output=runs/iod", "iod/results-incremental.csv"),
        ("main_ood --output=runs/oca", "oca/results-open-vocabulary.csv"),
    ],
)
def test_eval_makes_a_table_and_keeps_the_stored_metrics(release, flags, table):
    metrics = {path: path.read_text() for path in Path("runs").rglob("metrics.json")}
    run_command(f"{flags} --eval {CPU}")
    # Results may be measured again, and then go beside the stored ones, under another name.
    table = Path("runs", table)
    (written, *_) = table.parent.rglob(f"{table.stem}*.csv")
    assert len(written.read_text().splitlines()) > 1
    assert metrics == {path: path.read_text() for path in metrics}


def test_the_next_task_starts_from_its_weights_and_exemplars(release):
    as_if_written_here("tiny/task2", release)
    run_command(f"main_open_world --output=runs/tiny --task=3 --max-steps=1 {CPU}")
    before, after = stored("tiny/task2"), stored("tiny/task3")
    assert_continues(before, after)
    assert after["config"]["feedforward"] == before["config"]["feedforward"] == 16
    exemplars = [Path(f"runs/tiny/task{task}/exemplars.txt").read_text().split() for task in (2, 3)]
    assert exemplars[0] and set(exemplars[0]) < set(exemplars[1])


def test_a_taught_run_is_taught_again_and_replays_every_lesson(release):
    as_if_written_here("laptop/task2", release)
    run_command(
        f"main_open_world --checkpoint=runs/laptop/task2 --teach=data/white --max-steps=1 {CPU}"
    )
    before, after = stored("laptop/task2"), stored("laptop/task3")
    assert_continues(before, after)
    assert sorted(oddspot.load("runs/laptop/task3").names) == ["blue", "green", "red", "white"]
    assert len(after["training"]["exemplars"]) == len(before["training"]["exemplars"]) + 4


def test_the_unknown_score_keeps_its_limit_until_training_replaces_it(release):
    as_if_written_here("laptop/task2", release)
    run_command(
        f"main_open_world --checkpoint=runs/laptop/task2 --teach=data/white --max-steps=1 {CPU}"
    )
    old, new = (oddspot.load(f"runs/laptop/task{task}").model for task in (2, 3))
    assert old.display_thresholds("objectness")[1:] == (pytest.approx(0.55), 5)
    assert new.display_thresholds("objectness").max_unknowns is None
    for name, value in old.unknown_score.state_dict().items():
        assert (value != new.unknown_score.get_buffer(name)).all(), name


def test_a_stopped_stage_resumes_from_its_last_step(release):
    saved = stored("stopped/task1", "stages/train.pt")
    pseudo_labels = Path("runs/stopped/task1/pseudo_labels.json").read_text()
    run_command(release["commands"]["stopped/task1"])
    finished = stored("stopped/task1")
    assert_continues(saved, finished)
    steps = {int(state["step"]) for state in finished["training"]["moments"].values()}
    assert (saved["step"], steps) == (2, {3})
    assert Path("runs/stopped/task1/pseudo_labels.json").read_text() == pseudo_labels


def test_another_ood_method_starts_from_its_weights(release):
    flags = "--method=vos --max-steps=1 --warmup=0 --lr=1e-3 --output=runs/next"
    run_command(f"main_ood --checkpoint=runs/sr_vae {flags} {CPU}")
    assert_continues(stored("sr_vae"), stored("next"))


@pytest.mark.parametrize(
    ("run", "flags"), [("iod", "--rehearsal=store"), ("oca", "--class-vectors=vectors.npz")]
)
def test_stage_3_follows_from_stage_2(release, run, flags):
    """iOD rehearses on its stored images, and OCA reads the class vectors that it saved."""
    as_if_written_here(f"{run}/stage2", release)
    Path("runs/oca/class_vectors.npz").rename("vectors.npz")
    start = f"--checkpoint=runs/{run}/stage2 {flags}"
    run_command(f"main_ood {start} --max-steps=1 --output=runs/next {CPU}")
    before, after = stored(f"{run}/stage2"), stored("next")
    assert after["task"] == 3
    assert_continues(before, after)
    if run == "oca":
        torch.testing.assert_close(after["model"]["vectors"], before["model"]["vectors"])
