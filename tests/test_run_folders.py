"""A run knows its images by their content, owns what it replays, and can be moved and shared."""

import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import main_ood
import main_open_world
from datasets.custom.dataset import CustomDataset
from datasets.scenes.cache import read_scenes
from engine import run_folder
from engine.checkpoint import OptimizerState, load_checkpoint
from engine.checks import check_images
from engine.config.common import Schedule
from engine.identity import first_difference, with_file_contents, with_stored_split
from engine.open_world.evaluation_set import open_for_evaluation
from engine.open_world.replay_images import replay_images, stored_exemplars
from engine.paths import make_absolute, make_relative
from engine.trainer import Trainer
from tests.conftest import bare_run, error_of, open_world, read, stamps, write_dataset
from util.config import to_flat_dict
from util.errors import UserError
from util.images import read_image
from util.structures import Sample

pytestmark = pytest.mark.usefixtures("no_figures")

FAST = ["--preset=tiny", "--short-side=48", "--max-steps=1", "--cue=none", "--keep-all=300"]
TRAIN = [*FAST, "--benchmark=parts/objects.json", "--output=run"]


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory, private_cache):
    """A dataset without splits and its run, which have since moved together."""
    folder = tmp_path_factory.mktemp("project") / "first"
    write_dataset(folder / "parts", ["nut", "screw"], count=10, suffix="bmp")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        open_world(*TRAIN)
    return folder.rename(folder.with_name("moved"))


@pytest.fixture
def project(trained_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_project, tmp_path / "project"))
    return Path.cwd()


def refusal(capsys, *flags):
    return error_of(capsys, main_open_world.main, *flags)


def split(name):
    return [sample.path for sample in CustomDataset(Path("parts/objects.json")).split(name)]


def repaint(path):
    """Changes the pixels, and keeps the file's size and time."""
    status = path.stat()
    with Image.open(path) as image:
        inverted = Image.fromarray(255 - np.asarray(image))
    inverted.save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def scored(folder):
    """Returns the file names of the images in the one further evaluation of a task."""
    (path,) = Path(folder).glob("eval-*/detections.json")
    return {record["file_name"] for record in read(path)}


def commands_in(line):
    return [shlex.split(command)[2:] for command in re.findall(r"`(torchrun .*?)`", line)]


# Images are known by their content


def test_a_moved_run_is_trained_and_evaluated_already(project, capsys):
    before = stamps(project / "run/task1")
    open_world(*TRAIN)
    open_world("--eval", "--output=run")
    assert "already trained" in capsys.readouterr().out and stamps(project / "run/task1") == before


def test_other_pixels_are_another_evaluation_or_a_conflict(project, capsys):
    tested, trained = split("test"), split("train")
    declare_splits(trained, tested)
    flags = [*TRAIN, "--benchmark=parts/splits.yaml"]
    open_world(*flags)
    assert not list(project.glob("run/task1/eval-*"))
    repaint(tested[0])
    open_world(*flags)
    assert scored("run/task1") == {path.name for path in tested}
    repaint(trained[0])
    line = refusal(capsys, *flags)
    assert "other pixels in its training images" in line and "--output run-2" in line
    assert not re.search("[0-9a-f]{16}", line)


def declare_splits(trained, tested):
    """Writes the dataset's split down, so that other pixels do not draw it again."""
    content = read("parts/objects.json")
    for name, paths in (("train", trained), ("test", tested)):
        names = {path.name for path in paths}
        images = [image for image in content["images"] if image["file_name"] in names]
        ids = {image["id"] for image in images}
        boxes = [box for box in content["annotations"] if box["image_id"] in ids]
        part = content | {"images": images, "annotations": boxes}
        Path(f"parts/{name}.json").write_text(json.dumps(part))
    Path("parts/splits.yaml").write_text("train: train.json\ntest: test.json\n")


def test_a_dataset_that_has_changed_is_scored_on_all_that_was_never_trained_on(project):
    tested = {path.name for path in split("test")}
    more = write_dataset(Path("parts/more"), ["nut", "screw"], count=10, seed=1)
    content, added = read("parts/objects.json"), read(more)
    for image in added["images"]:
        content["images"] += [
            image | {"id": -image["id"], "file_name": f"more/{image['file_name']}"}
        ]
    content["annotations"] += [box | {"image_id": -box["image_id"]} for box in added["annotations"]]
    Path("parts/objects.json").write_text(json.dumps(content))
    open_world("--eval", "--output=run")
    assert scored("run/task1") == tested | {image["file_name"] for image in added["images"]}


@pytest.mark.parametrize("most", [None, 3])
def test_another_folder_is_scored_whole_but_for_copies_of_training_images(project, capsys, most):
    other = write_dataset(Path("other"), ["nut", "screw"], count=8, seed=1, suffix="bmp")
    for number in range(4):
        shutil.copy(split("train")[number], f"other/{number + 1}.bmp")
    open_world(
        "--eval", "--output=run", "--benchmark", other, *([f"--max-images={most}"] * bool(most))
    )
    names = scored("run/task1")
    assert len(names) == (most or 4) and names <= {f"{number}.bmp" for number in range(5, 9)}
    assert "trained on, left out: 4" in capsys.readouterr().out


def test_a_resized_export_of_training_images_is_not_scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes = iter(read_scenes("test", 8))
    for folder, count, suffix in (("parts", 5, "png"), ("export", 3, "jpg")):
        file = write_dataset(Path(folder), ["nut"], count, suffix=suffix)
        file.write_text(file.read_text().replace(": 64", ": 96").replace(": 48", ": 96"))
        for number in range(1, count + 1):
            read_image(next(scenes).path).save(f"{folder}/{number}.{suffix}")
    open_world(*TRAIN, "--keep-all=0", "--replay-caps=1")
    (exemplar,) = load_checkpoint(Path("run/task1")).exemplars
    original = next(path for path in split("train") if path.stem != exemplar.id)
    read_image(original).resize((80, 80)).resize((96, 96)).save("export/2.jpg")
    open_world("--eval", "--output=run", "--benchmark=export/objects.json")
    assert scored("run/task1") == {"1.jpg", "3.jpg"}


def test_a_fine_tuned_run_is_not_scored_on_what_it_started_from(project):
    trained, tested = split("train"), split("test")
    declare_splits(trained[:4], trained[4:] + tested)
    flags = ["--checkpoint=run/task1", "--task=1", "--output=tuned"]
    open_world(*flags, "--benchmark=parts/splits.yaml")
    metrics = read("tuned/task1/metrics.json")
    assert (metrics["images"], metrics["list"]) == (len(tested), "test without training images")


def test_a_set_of_training_images_alone_is_refused(project, capsys):
    other = write_dataset(Path("other"), ["nut"], count=2, suffix="bmp")
    for number in range(2):
        shutil.copy(split("train")[number], f"other/{number + 1}.bmp")
    assert "trained on every" in refusal(capsys, "--eval", "--output=run", "--benchmark", other)


def test_copies_of_test_images_are_not_taught_though_max_images_hides_them(project, capsys):
    lesson = write_dataset(Path("lesson"), ["bolt"], count=4, seed=1, suffix="bmp")
    tested = split("test")
    for number, path in enumerate(tested):
        shutil.copy(path, f"lesson/{number + 1}.bmp")
    open_world("--teach", lesson, "--checkpoint=run/task1", "--max-images=1")
    assert load_checkpoint(Path("run/task2")).provenance["images"] == 4 - len(tested) == 2
    assert "skipped as copies of test images: 2" in capsys.readouterr().out


def test_a_file_that_a_setting_names_may_move_but_not_change(tmp_path):
    config = bare_run(tmp_path).config
    for folder, content in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "weights.pth").write_text(content)
    stored, moved, changed, absent = (
        with_file_contents({"backbone_weights": str(tmp_path / folder / "weights.pth")})
        for folder in "abcd"
    )
    assert not first_difference(stored, moved, config) and not first_difference(
        stored, absent, config
    )
    assert "content in the file of --backbone-weights" in first_difference(stored, changed, config)


def test_a_setting_that_a_stored_run_lacks_had_its_default(tmp_path):
    config = bare_run(tmp_path).config
    stored = {"seed": 42}
    assert first_difference(stored, {"pseudo_count": 20, "training_images": "ab"}, config) is None
    assert first_difference(stored, {"pseudo_count": 7}, config) == "pseudo-count 20, not 7"


def test_a_run_of_the_first_release_keeps_its_split_and_a_new_dataset_does_not(project):
    content, record = torch.load("run/task1/checkpoint.pt"), read("run/task1/config.json")
    new = load_checkpoint(Path("run/task1"))
    del content["config"]["split_by_id"], record["split_by_id"], content["training"]["images"]
    torch.save(content, "run/task1/checkpoint.pt")
    Path("run/task1/config.json").write_text(json.dumps(record))
    old = load_checkpoint(Path("run/task1"))
    other_data = replace(new.config, data=replace(new.config.data, benchmark="/other"))

    def by_id(config, folder, start, task):
        return with_stored_split(config, Path(folder), start, task).data.split_by_id

    assert by_id(new.config, "run/task1", None, 1) and by_id(new.config, "run/task2", old, 2)
    assert not by_id(new.config, "run/task2", new, 2) and not by_id(other_data, "tuned", old, 1)
    assert len(open_for_evaluation(old.config, old, downloading=False).test()) == 2


# A run owns what it replays


def test_a_task_folder_alone_is_taught_twice(project, tmp_path, monkeypatch, capsys):
    open_world("--teach", write_dataset(Path("bolts"), ["bolt"], seed=1), "--checkpoint=run/task1")
    old = load_checkpoint(Path("run/task2")).exemplars
    contents = {sample.id: sample.path.read_bytes() for sample in old}
    assert len(old) == 8 + 3 and old[-1].path.stat().st_nlink == 2  # shared with task 1
    shutil.copytree("run/task2", tmp_path / "elsewhere/task2")
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)

    lesson = write_dataset(Path("rings"), ["ring"], seed=2)
    open_world("--teach", lesson, "--checkpoint=elsewhere/task2")
    printed = capsys.readouterr().out
    assert "with 11 exemplars" in printed and "is not where it was" in printed
    new = load_checkpoint(Path("elsewhere/task3")).exemplars
    assert len(new) == 14 and contents.items() < {s.id: s.path.read_bytes() for s in new}.items()
    assert "as --benchmark" in refusal(capsys, "--eval", "--output=elsewhere")


def test_a_lesson_may_be_overwritten_by_the_next(project):
    for task, name in ((1, "bolt"), (2, "ring")):
        lesson = write_dataset(Path("found"), [name], seed=task)
        if task == 1:
            first = Path("found/1.png").read_bytes()
        open_world("--teach", lesson, f"--checkpoint=run/task{task}")
    exemplars = {s.id: s for s in load_checkpoint(Path("run/task3")).exemplars}
    assert exemplars["task2/1"].path.read_bytes() == first != Path("found/1.png").read_bytes()


def test_a_checkpoint_without_its_folder_finds_only_unchanged_exemplars(project):
    start = load_checkpoint(Path(shutil.copy("run/task1/checkpoint.pt", "alone.pt")))
    benchmark = main_open_world.open_benchmark(
        replace(start.config.data, benchmark=str(project / "parts/objects.json"))
    )
    assert [sample.path for sample in stored_exemplars(start, benchmark, False)] == split("train")
    repaint(split("train")[0])
    with pytest.raises(UserError, match="1 images that the run replays are missing"):
        stored_exemplars(start, benchmark, subset=False)
    assert len(stored_exemplars(start, benchmark, subset=True)) == 7


def test_a_planned_task_replays_an_exemplar_that_left_the_dataset(project):
    start = load_checkpoint(Path("run/task1"))
    benchmark = main_open_world.open_benchmark(start.config.data)
    gone = benchmark.dataset.splits["train"].pop()
    ids = [sample.id for sample in start.exemplars]
    *rest, copy = replay_images(bare_run(project, start.config, start), benchmark, ids, 1)
    assert copy.path.read_bytes() == gone.path.read_bytes() and (copy.boxes == gone.boxes).all()
    assert [sample.path.parent.name for sample in rest] == ["parts"] * 7


def test_built_in_images_are_not_copied(trained):
    assert not list(trained.glob("*/exemplars"))
    assert all(sample.path.exists() for sample in load_checkpoint(trained / "task2").exemplars)


# Paths


def test_no_file_of_a_run_holds_an_absolute_path_and_it_finds_its_dataset(project, monkeypatch):
    boxes = [{"image_id": path.stem, "bbox": [1, 1, 9, 9], "score": 1} for path in split("train")]
    Path("boxes.json").write_text(json.dumps({"annotations": boxes}))
    flags = [flag for flag in FAST if flag != "--cue=none"]
    flags += ["--benchmark", project / "parts/objects.json", "--data", project]
    open_world(*flags, "--pseudo-labels", project / "boxes.json", "--output", project / "new")
    lesson = write_dataset(project / "lesson", ["bolt"], seed=1)
    open_world("--teach", lesson, "--checkpoint", project / "new/task1", "--cue=none")
    for path in filter(Path.is_file, project.glob("new/**/*")):
        assert os.fsencode(project.parent.name) not in path.read_bytes(), path

    (far := project.parent / "a/b").mkdir(parents=True)
    moved = Path("new").rename(far / "c")
    for cache, working_folder in ((os.environ["ODDSPOT_CACHE"], far), (far / "cache", project)):
        monkeypatch.setenv("ODDSPOT_CACHE", str(cache))
        monkeypatch.chdir(working_folder)
        checkpoint = load_checkpoint(moved / "task2")
        dataset = str(project / "parts/objects.json")
        assert checkpoint.config.data.benchmark == checkpoint.flags["benchmark"] == dataset


def test_relative_paths_never_spell_out_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home/alice"))
    monkeypatch.chdir(tmp_path)
    content = {
        "benchmark": f"{home}/lr=0.1/caf\udce9",
        "ood_sets": [f"{home}/a.json={home}/images", "coco"],
        "pseudo_labels": "/elsewhere/task{task}/boxes.json",
        "backbone_weights": "timm/resnet50",
    }
    stored = make_relative(content, tmp_path / "scratch/run")
    assert "alice" not in repr(stored) and "elsewhere" not in repr(stored)
    assert make_absolute(stored[0], tmp_path / "moved", stored[1]) == content


# Conflicts


def test_a_conflicting_lesson_is_told_the_commands_that_work(project, capsys):
    flags = ["--teach", write_dataset(Path("lesson"), ["bolt"], seed=1), "--checkpoint=run/task1"]
    open_world(*flags)
    before = stamps(project / "run/task2")

    write_dataset(Path("lesson"), ["bolt"], count=4, seed=1)
    line = refusal(capsys, *flags)
    assert "other training images or boxes" in line
    open_world(*commands_in(line)[0])
    assert load_checkpoint(Path("run-2/task2")).provenance["images"] == 4

    write_dataset(Path("lesson"), ["ring"], seed=2)
    line = refusal(capsys, *flags, "--task", 2)
    assert "screw, bolt], not" in line
    open_world(*commands_in(line)[0])
    assert load_checkpoint(Path("run/task3")).classes.names == ("nut", "screw", "bolt", "ring")
    assert stamps(project / "run/task2") == before


def test_tasks_that_follow_other_weights_are_named_and_left_out(run_copy, capsys):
    retrained = load_checkpoint(run_copy / "task1")
    next(iter(retrained.weights.values())).add_(1)
    retrained.save()
    open_world("--eval", "--output", run_copy)
    printed = capsys.readouterr().out
    assert f"leaves out {run_copy / 'task2'}" in printed and "T2 " not in printed
    assert "did not start from today's" in refusal(capsys, "--task=3", "--output", run_copy)


# Outputs


@pytest.mark.parametrize("name", ["config.json", "detections.json", "exemplars.txt", "stages/a"])
def test_a_users_file_is_never_replaced(tmp_path, capsys, name):
    for main, folder in ((main_open_world.main, tmp_path / "task1"), (main_ood.main, tmp_path)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
        line = error_of(capsys, main, "--benchmark=scenes", "--max-images=4", "--output", tmp_path)
        assert "was not written by oddspot" in line and (folder / name).read_text() == "{}"


@pytest.mark.parametrize("name", ["task1/figures/top10.png", "results-objects.csv"])
def test_an_evaluation_replaces_no_file_of_the_users(project, capsys, name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("kept")
    line = refusal(capsys, "--eval", "--checkpoint=run/task1", "--output=out")
    assert "was not written by oddspot" in line and path.read_text() == "kept"


def test_a_run_inside_its_dataset_is_not_read_as_data(tmp_path, capsys):
    write_dataset(tmp_path, ["nut"], count=5).unlink()
    for number in range(1, 6):
        (tmp_path / f"{number}.txt").write_text("0 0.5 0.5 0.4 0.4")
    (tmp_path / "classes.txt").write_text("nut")
    for _ in range(2):
        open_world(*FAST, "--benchmark", tmp_path, "--output", tmp_path / "run")
    assert list(tmp_path.glob("run/task1/exemplars/*.png"))
    assert "already trained" in capsys.readouterr().out


def test_a_read_only_run_is_shown_and_evaluated_elsewhere(project, monkeypatch, capsys):
    access = os.access  # the tests may run as root, whom no mode stops
    monkeypatch.setattr(
        run_folder.os,
        "access",
        lambda path, mode: "run" not in Path(path).parts and access(path, mode),
    )
    Path("run/task1/.lock").unlink()
    before = sorted(project.rglob("*"))
    open_world(*TRAIN)
    open_world("--eval", "--output=run")
    assert "T1 mAP" in capsys.readouterr().out
    flags = ["--eval", "--checkpoint=run", "--scoring=paper"]
    assert "read-only; pass a writable folder as --output" in refusal(capsys, *flags)
    assert sorted(project.rglob("*")) == before
    open_world(*flags, "--output=other")
    assert read("other/task1/metrics.json")["evaluation"]["scoring"] == "paper"


def test_a_cache_that_cannot_be_written_stops_no_check_and_no_checkpoint(project, monkeypatch):
    checkpoint = load_checkpoint(Path("run/task1"))
    Path("cache").mkdir()
    for name in ("checked-v2", "locations-v1"):
        Path("cache", name).touch()  # a file where the folder belongs
    monkeypatch.setenv("ODDSPOT_CACHE", str(project / "cache"))
    check_images([Sample("a", split("train")[0], (64, 48))])
    checkpoint.save()
    assert to_flat_dict(load_checkpoint(checkpoint.path).config) == to_flat_dict(checkpoint.config)


# The optimiser's state


@pytest.mark.parametrize("later", ["adamw", "sgd", "muon"])
def test_moments_are_carried_only_within_one_optimiser(tmp_path, later):
    model = torch.nn.Linear(32, 32)
    model.parameter_groups = lambda: [{"params": [model.weight], "rate": "main", "clip": 0}]
    runtime = bare_run(tmp_path).runtime
    first, second = (Trainer(model, Schedule(optimizer=n), runtime) for n in ("muon", later))
    model.weight.grad = torch.ones(32, 32)
    first.optimizer.step()
    second.restore(first.optimizer_state())
    assert bool(second.optimizer_state().moments) == (later == "muon")


def test_a_checkpoint_names_its_optimiser(project):
    checkpoint = load_checkpoint(Path("run/task1"))
    assert checkpoint.optimizer_state.optimizer == "adamw" and checkpoint.optimizer_state.moments
    replace(checkpoint, optimizer_state=OptimizerState("sgd")).save()
    assert load_checkpoint(checkpoint.path).optimizer_state.optimizer == "sgd"
