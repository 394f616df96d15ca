"""`main_open_world.py`, end to end on a few images."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.run import get_args_parser

import main_open_world
import oddspot
import score
from datasets import open_world as benchmarks
from datasets.scenes.cache import CLASSES, read_scenes
from engine.checkpoint import load_checkpoint
from engine.config.common import Schedule
from engine.config.open_world_presets import make_config
from engine.open_world import task as stages
from engine.train import lr_factor
from engine.trainer import Trainer
from tests.conftest import (
    QUICK,
    ROOT,
    SMALL,
    TWO_PROCESSES,
    command,
    error_of,
    open_world,
    read,
    same_weights,
    stamps,
    voc_xml,
    weights_of,
    write_dataset,
    write_downloads,
    write_noise,
)
from util.files import cache_folder
from util.tensorboard import read_losses

pytestmark = pytest.mark.usefixtures("no_figures")  # `trained` has them

SCENES = ["--benchmark", "scenes", *QUICK]


def refusal(capsys, *flags):
    return error_of(capsys, main_open_world.main, *flags)


def test_a_run_leaves_its_results(trained, capsys):
    folder = trained / "task2"
    metrics = read(folder / "metrics.json")
    assert metrics["subset"] and metrics["training"]["geometry"] == "true"
    assert (metrics["training"]["seed"], metrics["training"]["total_batch"]) == (42, 4)
    assert metrics["training"]["kernel"] == ("cuda" if torch.cuda.is_available() else "cpu")
    changed = metrics["training"]["changed_settings"]
    assert changed["pseudo_score"] == 0.1 and not {"lr", "seed", "max_images"} & changed.keys()
    assert list(metrics["ap_per_class"]) == list(CLASSES.names[:10])
    figures = {path.stem for path in (folder / "figures").iterdir()}
    assert figures == {
        "detections",
        "top10",
        "embeddings",
        "pseudo_labels",
        "losses",
        "across_tasks",
    }
    curves = read_losses(folder)
    assert (
        list(curves) == ["proposals", "train", "replay"]
        and "denoising_superclass" in curves["train"]
    )
    tags = EventAccumulator(str(folder / "tensorboard/evaluation")).Reload().Tags()
    assert tags["images"] == ["detections"] and "metrics/map_both" in tags["scalars"]
    names = {record["category"] for record in read(trained / "task1/detections.json")}
    assert names <= {*CLASSES.names[:6], "unknown"}

    capsys.readouterr()
    score.main(
        [
            "--benchmark=scenes",
            "--task=2",
            "--max-images=12",
            "--json",
            str(folder / "detections.json"),
        ]
    )
    assert json.loads(capsys.readouterr().out).items() <= metrics.items()


def test_each_stage_sees_only_its_labels(run_copy, monkeypatch):
    seen, fit = {}, stages.fit

    def spy(model, samples, schedule, run, stage, **options):
        seen[stage] = (
            {int(label) for sample in samples for label in sample.labels},
            {s.id for s in samples},
        )
        return fit(model, samples, schedule, run, stage, **options)

    monkeypatch.setattr(stages, "fit", spy)
    open_world("--task", 3, "--output", run_copy)  # the other flags come from task 2
    assert seen["train"][0] == {10, 11, 12, 16}
    assert {0, 6, 10, 16} <= seen["replay"][0] <= {*range(13), 16}
    assert seen["replay"][1] > set((run_copy / "task2/exemplars.txt").read_text().split())


def test_earlier_classes_boxes_change_nothing_outside_the_replay_list(
    trained, tmp_path, monkeypatch
):
    flags = ["--checkpoint", trained / "task1", "--exemplars=1", "--output"]
    open_world(*flags, tmp_path / "true")
    listed = (tmp_path / "true/task2/exemplars.txt").read_text().split()
    moved = set()

    def scrambled(split, count):
        samples = read_scenes(split, count)
        for row, sample in enumerate(samples):
            if split == "train" and sample.id not in listed and (sample.labels < 6).any():
                samples[row] = replace(
                    sample, boxes=sample.boxes + 5 * (sample.labels < 6)[:, None]
                )
                moved.add(sample.id)
        return samples

    monkeypatch.setattr(benchmarks, "read_scenes", scrambled)
    open_world(*flags, tmp_path / "moved")
    benchmark = benchmarks.open_benchmark(load_checkpoint(tmp_path / "moved/task2").config.data)
    assert moved & {sample.id for sample in benchmark.train(2)}
    assert same_weights(tmp_path / "true/task2", tmp_path / "moved/task2")
    assert len({path.read_text() for path in tmp_path.glob("*/task2/pseudo_labels.json")}) == 1


def test_unknown_objects_annotations_change_nothing(trained, tmp_path, monkeypatch):
    def scrambled(split, count):
        return [
            replace(
                s,
                boxes=s.boxes + 5 * (s.labels >= 6)[:, None],
                labels=np.where(s.labels < 6, s.labels, 15),
            )
            for s in read_scenes(split, count)
        ]

    monkeypatch.setattr(benchmarks, "read_scenes", scrambled)
    shutil.rmtree(*cache_folder().glob("proposals-v*"))
    open_world(*SCENES, "--output", tmp_path)
    assert same_weights(tmp_path / "task1", trained / "task1")


def test_a_finished_run_is_left_alone(run_copy, capsys):
    before = stamps(run_copy)
    open_world(*SCENES, "--output", run_copy)
    assert "| task 1 " in capsys.readouterr().out
    assert "seed 42, not 1" in refusal(capsys, *SCENES, "--output", run_copy, "--seed", 1)
    assert "with lr" in refusal(capsys, *SCENES, "--output", run_copy, "--lr", 0.5)
    assert "max-images 12, not 13" in refusal(
        capsys, *SCENES, "--output", run_copy, "--max-images", 13
    )
    with FileLock(run_copy / "task1/.lock"):
        assert "another run is using" in refusal(capsys, *SCENES, "--output", run_copy)
    assert stamps(run_copy) == before

    open_world("--eval", "--output", run_copy, "--scoring", "max_class")
    assert stamps(run_copy).items() > before.items()
    (other,) = run_copy.glob("task1/eval-*/metrics.json")
    assert (
        read(run_copy / "task1/metrics.json")["by_scoring"]["max_class"].items()
        <= read(other).items()
    )


def test_without_replay_only_the_new_classes_are_trained(trained, run_copy):
    shutil.rmtree(run_copy / "task2")
    for task in (1, 2):  # task 1 has no replay, so the flag does not conflict with it
        open_world(*SCENES, "--task", task, "--output", run_copy, "--no-replay")
    assert "replay" not in read_losses(run_copy / "task2")
    assert read_losses(run_copy / "task2")["train"] == read_losses(trained / "task2")["train"]


def test_loader_workers_change_nothing(trained, tmp_path):
    open_world(*SCENES, "--output", tmp_path, "--workers=2")
    assert same_weights(tmp_path / "task1", trained / "task1")


def test_a_pseudo_label_file_replaces_the_network_unless_the_cue_is_none(trained, tmp_path, capsys):
    given = [*SCENES, "--pseudo-labels", trained / "task{task}/pseudo_labels.json"]
    open_world(*given, "--output", tmp_path / "file")
    assert same_weights(tmp_path / "file/task1", trained / "task1")
    open_world(*given, "--cue=none", "--output", tmp_path / "none")
    assert not same_weights(tmp_path / "none/task1", trained / "task1")
    given[-1] = trained / "task2/pseudo_labels.json"
    assert "still unknown" in refusal(capsys, *given, "--output", tmp_path / "leak")


def test_training_moves_another_checkpoints_results_aside(trained, tmp_path):
    open_world("--eval", "--checkpoint", trained / "task1", "--output", tmp_path)
    open_world(*SCENES, "--seed=7", "--cue=none", "--output", tmp_path)
    paths = tmp_path / "task1/metrics.json", *tmp_path.glob("task1/eval-*/metrics.json")
    assert [read(path)["training"]["seed"] for path in paths] == [7, 42]


def test_one_table_has_one_test_list(run_copy, capsys):
    open_world("--task=3", "--eval-on=train", "--cue=none", "--output", run_copy)
    open_world("--eval", "--output", run_copy)
    (tested,) = run_copy.glob("task3/eval-*/metrics.json")
    assert read(tested)["list"] == "test"


def test_later_classes_in_coco_change_nothing_through_replay(downloads, tmp_path):
    path = downloads / "coco/annotations/instances_train2017.json"
    for name in "ab":
        for task in (1, 2):
            flags = ["--data", downloads, "--subset", "--task", task, "--output", tmp_path / name]
            open_world(*SMALL, *flags, "--max-steps=2")
        content = read(path)
        kept = [item for item in content["annotations"] if item["category_id"] <= 40]
        first = {"image_id": 107, "category_id": 70, "bbox": [1, 1, 9, 9]}
        path.write_text(json.dumps(content | {"annotations": [first, *kept]}))
    assert same_weights(tmp_path / "a/task2", tmp_path / "b/task2")


def test_a_missing_task_names_the_command(tmp_path, capsys):
    line = refusal(capsys, *SCENES, "--task", 3, "--output", tmp_path)
    assert f"torchrun main_open_world.py --task 2 --output {tmp_path}" in line


def test_run_eval_prints_and_writes_the_table(run_copy):
    done = command("bash", "run_eval.sh", "--output", run_copy)
    assert (
        "T2 mAP prev" in done.stdout and "A-OSE" in done.stdout and "published" not in done.stdout
    )
    figure = f"{read(run_copy / 'task2/metrics.json')['unknown_recall']:.1f}"
    assert all(
        figure in (run_copy / f"results-scenes.{kind}").read_text() for kind in ("md", "csv", "tex")
    )


class Killed(BaseException):
    pass


def test_stopped_after_every_write_it_ends_as_an_unbroken_run(run_copy, tmp_path, monkeypatch):
    """With dropout, across a rate drop, and between all stages."""
    flags = ["--task", 2, "--checkpoint", run_copy / "task1", "--seed", 7, "--dropout", 0.1]
    flags += ["--later-lr-drops", 0.5, "--save-every", 0, "--log-every", 1, "--max-images", 8]
    open_world(*flags, "--output", tmp_path / "unbroken")
    shutil.rmtree(*cache_folder().glob("proposals-v*"))
    replace_file, written = os.replace, set()

    def replace_then_die(source, target):
        replace_file(source, target)
        if str(target).endswith(".pt") or (
            target not in written and not str(target).endswith(".png")
        ):
            written.add(target)
            raise Killed

    monkeypatch.setattr(os, "replace", replace_then_die)
    for stops in range(40):  # noqa: B007
        try:
            open_world(*flags, "--output", tmp_path / "broken")
            break
        except Killed:
            pass
    assert 15 <= stops < 39
    broken, unbroken = tmp_path / "broken/task2", tmp_path / "unbroken/task2"
    assert same_weights(broken, unbroken) and read_losses(broken) == read_losses(unbroken)
    assert read(broken / "detections.json") == read(unbroken / "detections.json")
    assert not (broken / "stages").exists()


def test_a_killed_process_resumes(tmp_path):
    flags = [*SCENES, "--cue", "none", "--max-steps", 25, "--save-every", 0, "--log-every", 2]
    arguments = [sys.executable, "main_open_world.py", *map(str, flags), "--output", tmp_path / "a"]
    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "a/task1/stages/train.pt").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    for name in "ab":
        open_world(*flags, "--output", tmp_path / name)
    assert read(tmp_path / "a/task1/detections.json") == read(tmp_path / "b/task1/detections.json")


IN_ONE_GROUP = """
import contextlib, json, sys, pytest, torch
import main_open_world
from tests.conftest import skip_open_world_figures
from util import distributed

if __name__ == "__main__":  # the processes that render scenes import this file
    skip_open_world_figures(pytest.MonkeyPatch())
    with distributed.process_group(torch.device("cpu")):
        distributed.process_group = lambda device: contextlib.nullcontext()
        for flags in json.loads(sys.argv[1]):
            main_open_world.main([*flags, "--device=cpu"])
"""
ONE_UPDATE = [*SCENES, "--cue=none", "--denoising-groups=0", "--optimizer=sgd", "--warmup=0"]
ONE_UPDATE += ["--lr=0.1", "--max-images=5", "--batch-size=5", "--max-steps=1", "--precision=fp32"]


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """The folder of several runs in two processes. They share one launch, which is slow."""
    folder = tmp_path_factory.mktemp("two")
    downloads = write_downloads(folder / "data")
    for stem in ("000005", "000007", "000009"):
        (downloads / f"VOCdevkit/VOC2007/Annotations/{stem}.xml").write_text(voc_xml([]))
    flags = [*SMALL, "--data", downloads, "--subset", "--output", folder / "run", "--method=prob"]
    lesson = write_dataset(folder / "lesson", ["bolt"])
    commands = [
        [*ONE_UPDATE, "--output", folder / "update", "--device-batch=2"],
        [*flags, "--task=1", "--cue=none"],
        [*flags, "--task=2", "--cue=rgb"],
        ["--teach", lesson, "--checkpoint", folder / "run/task2"],
    ]
    (script := folder / "commands.py").write_text(IN_ONE_GROUP)
    done = command(
        *TWO_PROCESSES, script, json.dumps(commands, default=str), env={"PYTHONPATH": ROOT}
    )
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return folder


def test_accumulation_and_two_processes_give_the_same_update(two_processes, tmp_path):
    open_world(*ONE_UPDATE, "--output", tmp_path / "whole")
    open_world(*ONE_UPDATE, "--output", tmp_path / "parts", "--device-batch=2")
    open_world(*ONE_UPDATE, "--output", tmp_path / "still", "--lr=1e-12")
    whole, parts, still = (weights_of(tmp_path / n / "task1") for n in ("whole", "parts", "still"))
    assert max((whole[key] - still[key]).abs().max() for key in whole if "embed" in key) > 1e-3
    for other in (parts, weights_of(two_processes / "update/task1")):
        torch.testing.assert_close(other, whole, atol=1e-5, rtol=0)


def test_two_processes_do_every_stage_though_one_draws_only_empty_images(two_processes):
    for task in (1, 2, 3):
        assert read(two_processes / f"run/task{task}/metrics.json")["training"]["processes"] == 2
    assert len(list(two_processes.glob("run/task3/exemplars/*"))) == 3


def test_an_image_is_detected_alike_alone_and_beside_a_larger_one(downloads, tmp_path):
    folder = downloads / "VOCdevkit/VOC2007"
    (folder / "Annotations/000002.xml").write_text(voc_xml([], (30, 90)))
    main_image = folder / "JPEGImages/000001.jpg"
    write_noise(folder / "JPEGImages/000002.jpg", np.random.default_rng(0), (30, 90))
    open_world(*SMALL, "--data", downloads, "--subset", "--output", tmp_path, "--cue=none")
    alone = oddspot.load(tmp_path / "task1", min_score=0)(main_image).scores
    beside = [
        r["score"] for r in read(tmp_path / "task1/detections.json") if r["image_id"] == "000001"
    ]
    assert beside == pytest.approx(alone, abs=1e-6)
    open_world("--eval", "--output", tmp_path, "--official-batches")
    padded = read(next(tmp_path.glob("task1/eval-*/detections.json")))
    assert [r["score"] for r in padded if r["image_id"] == "000001"] != pytest.approx(
        alone, abs=1e-6
    )


def test_a_full_disk_and_a_nan_keep_the_last_checkpoint(tmp_path, monkeypatch, capsys):
    flags = [*SCENES, "--cue=none", "--save-every=0", "--log-every=1", "--output", tmp_path]
    saved, fsync, step = tmp_path / "task1/stages/train.pt", os.fsync, Trainer.step

    def full(descriptor):
        if saved.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    def poisoned(self, *arguments):
        self.model.superclass_embed[0].bias.data[0] = torch.nan
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert f"cannot write {saved} (No space left" in refusal(capsys, *flags)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", poisoned)
        assert (
            "superclass loss is not finite at step 2 of stage train, on images train_0"
            in refusal(capsys, *flags)
        )
    assert torch.load(saved)["step"] == 1 and list(saved.parent.iterdir()) == [saved]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-200])


def rewrite(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "damage", "expected"),
    [
        ("VOCdevkit/VOC2007/JPEGImages/000007.jpg", truncate, "not a readable image"),
        ("coco/val2017/000000000003.jpg", truncate, "not a readable image"),
        ("VOCdevkit/VOC2007/Annotations/000007.xml", truncate, "not valid XML"),
        ("VOCdevkit/VOC2007/Annotations/000007.xml", rewrite(">40<", ">wide<"), "not a VOC"),
        ("VOCdevkit/VOC2007/Annotations/000001.xml", rewrite("dog", "dogg"), "did you mean 'dog'"),
        ("coco/annotations/instances_val2017.json", truncate, "not valid JSON"),
        ("coco/annotations/instances_val2017.json", rewrite("bbox", "box"), "neither a bbox"),
    ],
)
def test_a_bad_file_is_named_before_training(downloads, tmp_path, capsys, file, damage, expected):
    damage(downloads / file)
    line = refusal(capsys, *SMALL, "--data", downloads, "--subset", "--output", tmp_path / "run")
    assert file in line and expected in line
    assert not (tmp_path / "run/task1/tensorboard").exists()


def test_a_missing_image_is_an_error_without_subset(downloads, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        benchmarks.PublishedBenchmark, "_checked", lambda self, samples, *_: samples
    )
    (downloads / "VOCdevkit/VOC2007/JPEGImages/000007.jpg").unlink()
    line = refusal(capsys, *SMALL, "--data", downloads, "--output", tmp_path / "run")
    assert "000007.jpg does not exist" in line and "--subset" in line


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["text", "weights", "code", "newer", "absent"])
def test_a_wrong_checkpoint(tmp_path, capsys, kind):
    path = tmp_path / "c.pth"
    contents = {
        "weights": {"a": torch.ones(1)},
        "code": {"model": RunsCode(tmp_path / "ran")},
        "newer": {"format": 99},
    }
    if kind in contents:
        torch.save(contents[kind], path)
    elif kind == "text":
        path.write_text("<html>")
    assert str(path) in refusal(capsys, "--eval", "--checkpoint", path, "--output", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--data", "no/such"], "no/such does not exist"),
        (["--task", 5], "task is 5"),
        (["--lr", "nan"], "lr is nan"),
        (["--epoch", 1], "unrecognized"),
        (["--device", "abacus"], "no device abacus"),
        (["--method", "plain", "--scoring", "sum"], "no scoring sum"),
        (["--backbone-weights", "no.pth"], "no.pth"),
        (["--pseudo-labels", "no.json"], "no.json does not exist"),
        (["--eval"], "no trained task"),
    ],
)
def test_wrong_flags(tmp_path, capsys, flags, expected):
    assert expected in refusal(capsys, *SCENES, "--output", tmp_path, *flags)


def test_help_needs_no_torch_and_torchrun_passes_every_flag():
    code = "import sys, main_open_world, predict, score, oddspot; sys.exit('torch' in sys.modules)"
    assert command(sys.executable, "-c", code).returncode == 0
    parser = main_open_world.get_parser()
    flags = [flag for action in parser._actions for flag in action.option_strings]
    assert (
        get_args_parser().parse_args(["main_open_world.py", *flags]).training_script_args == flags
    )
    assert "--pseudo-count" in parser.format_help()


def test_the_papers_schedule():
    for benchmark, epochs in (("mowod", 30), ("sowod", 20)):
        schedule = make_config({"benchmark": benchmark}, 1).train
        factors = [
            lr_factor(schedule, 10 * epoch, 10, 300) for epoch in range(int(schedule.epochs))
        ]
        assert factors == [1] * 17 + [0.1] * (epochs - 17)
    shorter = make_config({"benchmark": "mowod", "epochs": 3}, 2)
    assert shorter.train_replay == Schedule(epochs=3, lr_drops=(1.5,))
    slower = make_config({"benchmark": "mowod", "lr": 1e-4, "batch_size": 4}, 2)
    rates = slower.train_later.lr, slower.train_replay.lr, slower.train_proposals.lr
    assert rates == pytest.approx((1e-5, 1e-4, 0.005))
    prob = make_config({"benchmark": "sowod", "method": "prob", "architecture": "deformable"}, 4)
    assert (prob.train_replay.epochs, prob.replay.exemplars, prob.loss.energy_weight) == (
        90,
        20,
        1e-3,
    )


def test_a_folder_of_official_files_is_evaluated_and_taught(official_file, downloads, tmp_path):
    flags = [
        "--data",
        downloads,
        "--subset",
        "--short-side=48",
        "--max-images=2",
        "--output",
        tmp_path,
    ]
    open_world("--eval", "--checkpoint", official_file.parent, *flags)
    evaluation = read(tmp_path / "task1/metrics.json")["evaluation"]
    assert (evaluation["scoring"], evaluation["threshold"]) == ("paper", pytest.approx(0.522))
    open_world("--checkpoint", official_file, *flags, "--cue=none", "--max-steps=1")
    assert len((tmp_path / "task2/exemplars.txt").read_text().split()) == 4
    lesson = write_dataset(tmp_path / "lesson", ["bolt"], count=1)
    flags += ["--output", tmp_path / "taught", "--max-steps=1"]
    open_world("--checkpoint", official_file, "--teach", lesson, *flags)
    assert len(load_checkpoint(tmp_path / "taught/task2").exemplars) == 3
