"""`main_ood.py` and its datasets, end to end on a few images."""

import json
import shutil
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.run import get_args_parser

import main_ood
import oddspot
import predict
from datasets.formats.bdd import read_bdd
from datasets.ood import ID_CLASSES, OodBenchmark, OodDataConfig
from datasets.scenes.cache import CLASSES, read_scenes
from engine import train
from scripts.programs_to_evaluate import programs
from tests.conftest import (
    TWO_PROCESSES,
    command,
    error_of,
    ood,
    read,
    same_weights,
    shared,
    stamps,
    write_noise,
)

QUICK = ["--benchmark=scenes", "--max-images=8", "--steps=6", "--batch-size=4"]
SCORES = ["msp", "odin", "mahalanobis", "gram", "energy", "safe", "distance"]


def test_a_run_leaves_its_results(ood_runs):
    metrics = read(ood_runs / "plain/metrics.json")
    assert list(metrics["ood"]) == SCORES and metrics["subset"]
    assert all(0 <= metrics["ood"][name]["shapes"]["auroc"] <= 100 for name in SCORES)
    figures = {path.stem for path in (ood_runs / "sr_vae/figures").iterdir()}
    assert {"panels", "roc", "scores-sr_vae", "detections-shapes", "losses"} <= figures
    tags = EventAccumulator(str(ood_runs / "sr_vae/tensorboard/train")).Reload().Tags()["scalars"]
    terms = ("class", "augmented_class", "kl", "distance", "cycle", "uncertainty")
    assert {f"loss/{term}" for term in terms} <= set(tags)
    assert set(read(ood_runs / "plain/detections.json")[0]["ood_scores"]) == set(SCORES)


def test_run_eval_finds_the_runs_and_changes_none(ood_runs, tmp_path):
    root = shutil.copytree(ood_runs, tmp_path / "runs")
    before = stamps(root)
    done = command("bash", "run_eval.sh", "--output", root)
    assert done.returncode == 0, done.stderr
    titles = [line.split(",")[0] for line in (root / "results-ood.csv").read_text().splitlines()]
    assert titles == ["Method", *SCORES, "sr_vae"]
    assert (root / "figures/detections-shapes.png").exists()
    assert before.items() <= stamps(root).items()


def test_run_eval_chooses_the_program(ood_runs, trained, tmp_path, monkeypatch):
    assert programs(["--checkpoint", str(ood_runs / "plain/checkpoint.pt")]) == ["ood"]
    assert programs([f"--output={trained}"]) == programs(["--task", "1"]) == ["open_world"]
    assert programs(["--benchmark", "bdd"]) == programs(["--method", "vos"]) == ["ood"]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ood_runs, "runs/scenes")
    assert programs([]) == ["ood"]
    shutil.copytree(trained, "runs/scenes/o1o")
    assert programs([]) == ["open_world", "ood"] and programs(["--scoring=paper"]) == ["open_world"]


def test_objects_under_the_stored_threshold_are_unknown(ood_runs, tmp_path, capsys):
    paths = [sample.path for sample in read_scenes("test", 8, CLASSES.names[10:])]
    for run, scoring in (("sr_vae", "sr_vae"), ("plain", "energy")):
        gamma = read(ood_runs / run / "metrics.json")["stored"]["gamma"][scoring]
        found = oddspot.load(ood_runs / run, min_score=0)(paths)
        rejected = np.concatenate([own.ood_scores[scoring] < gamma for own in found])
        assert [name == "unknown" for own in found for name in own.names] == rejected.tolist()
        assert 0 < rejected.mean() < 1
    flags = ["--checkpoint", ood_runs / "plain", "--output", tmp_path, *paths]
    predict.main([*map(str, flags), "--scoring=distance", "--min-score=0.1"])
    assert {name for r in read(tmp_path / "detections.json") for name in r["ood_scores"]} == {
        "distance"
    }
    assert "has no scoring vos" in error_of(capsys, predict.main, *flags, "--scoring=vos")


@pytest.mark.parametrize("method", ["sr_vae", "vos", "gan"])
def test_resuming_restores_generators_queues_and_the_gan(method, tmp_path, monkeypatch):
    flags = [*QUICK, f"--method={method}", "--log-every=1", "--save-every=0"]
    flags += ["--generator-start=0", "--uncertainty-start=0.3"]
    ood(*flags, "--output", tmp_path / "whole")
    save = train.save

    def stop_after(path, state):
        save(path, state)
        if state["step"] == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(train, "save", stop_after)
    with pytest.raises(SystemExit, match="130"):
        ood(*flags, "--output", tmp_path / "broken")
    ood(*flags, "--output", tmp_path / "broken")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_two_processes_with_late_losses_and_undefined_metrics(downloads, tmp_path):
    flags = ["--data", downloads, "--subset", "--preset=tiny", "--short-side=48", "--steps=3"]
    done = command(*TWO_PROCESSES, "main_ood.py", *flags, "--output", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    metrics = read(tmp_path / "run/metrics.json")
    assert metrics["training"]["processes"] == 2
    assert (metrics["ood"]["sr_vae"]["coco"]["fpr95"] is None) == ("ndefined" in done.stdout)


def test_another_rate_in_one_folder_and_the_other_programs_checkpoint(ood_runs, trained, capsys):
    flags = [*QUICK, "--output", ood_runs / "sr_vae"]
    assert "holds a run with" in error_of(capsys, main_ood.main, *flags)
    wrong = error_of(capsys, main_ood.main, "--eval", "--checkpoint", trained / "task1")
    assert "main_open_world.py" in wrong


def test_help_needs_no_torch_and_torchrun_passes_every_flag():
    code = "import main_ood, sys; main_ood.get_parser(); sys.exit('torch' in sys.modules)"
    assert command(sys.executable, "-c", code).returncode == 0
    flags = [flag for action in main_ood.get_parser()._actions for flag in action.option_strings]
    assert get_args_parser().parse_args(["main_ood.py", *flags]).training_script_args == flags


def test_training_thresholds_and_tuning_keep_their_images_apart():
    benchmark = OodBenchmark(OodDataConfig("scenes", max_images=20, held_out=0.2))
    trained, held_out = benchmark.training()
    assert len(held_out) == 4 and {s.id for s in trained}.isdisjoint(s.id for s in held_out)
    unknown = benchmark.classes.unknown
    assert all((s.labels < unknown).all() for s in trained + benchmark.test().samples)
    assert all((s.labels == unknown).all() for s in benchmark.ood_sets()["shapes"].samples)
    tuning = OodBenchmark(OodDataConfig("scenes", max_images=20, tuning_classes=("Arch",)))
    sets = [tuning.test(), tuning.mixed(), *tuning.ood_sets().values()]
    assert "arch" not in tuning.classes.names
    assert all(sample.id.startswith("val") for own in sets for sample in own.samples)


def test_ood_sets_by_rule_from_published_files_and_with_images_left_out(downloads, tmp_path):
    def coco(**settings):
        config = OodDataConfig("voc", str(downloads), **settings)
        source, samples, published = OodBenchmark(config).ood_sets()["coco"]
        return source, [int(sample.id) for sample in samples], published

    assert coco() == ("COCO val2017, by rule", [4], False)  # the others show a dog
    content = read(downloads / "coco/annotations/instances_val2017.json")
    file = downloads / "coco/annotations/instances_val2017_ood_rm_overlap.json"
    file.write_text(json.dumps(content | {"images": content["images"][1:], "annotations": []}))
    assert coco() == (file.name, [2, 3, 4], True)
    (tmp_path / "out.txt").write_text("3\r\n\r\n", "utf-8-sig")
    assert coco(leave_out=str(tmp_path / "out.txt")) == (file.name, [2, 4], False)


def test_both_releases_of_bdds_labels_read_alike(tmp_path):
    def labels(*names):
        box = {"x1": 1.5, "y1": 2, "x2": 30, "y2": 40}
        objects = [{"category": name, "box2d": box} for name in names] + [{"category": "lane"}]
        frames = [{"name": "a.jpg", "labels": objects}, {"name": "empty.jpg"}]
        (tmp_path / "labels.json").write_text(json.dumps(frames))
        samples = read_bdd(tmp_path / "labels.json", tmp_path, ID_CLASSES["bdd"])
        return [sample.labels.tolist() for sample in samples]

    old, new = (
        labels("person", "bike", "motor"),
        labels("pedestrian", "bicycle", "trailer", "motorcycle"),
    )
    assert old == new == [[0, 7, 6], []]


def test_bdds_files_for_each_image_are_read_where_they_unpack(tmp_path):
    write_noise(image := tmp_path / "bdd100k/100k/val/a.jpg", np.random.default_rng(0))
    objects = [{"category": "bike", "box2d": {"x1": 1, "y1": 2, "x2": 30, "y2": 40}}]
    content = {"name": "a", "frames": [{"objects": [*objects, {"category": "area/drivable"}]}]}
    image.with_suffix(".json").write_text(json.dumps(content))
    (sample,) = OodBenchmark(OodDataConfig("bdd", str(tmp_path))).test().samples
    assert (sample.path, sample.labels.tolist()) == (image, [7])
    assert sample.boxes.tolist() == [[1, 2, 30, 40]]


def test_open_images_drops_images_with_a_known_class_or_its_part(downloads):
    root = downloads / "openimages"
    for name in "abc":
        write_noise(root / f"validation/{name}.jpg", np.random.default_rng(0))
    (root / "class-descriptions-boxable.csv").write_text("/m/1,Tomato\n/m/2,Human eye\n/m/3,Dog\n")
    rows = [f"{image},/m/{code},0.25,0.5,0,1,0" for image, code in ("a1", "b1", "b2", "c3")]
    header = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf"
    (root / "validation-annotations-bbox.csv").write_text("\n".join([header, ", ,", *rows]))
    (sample,) = OodBenchmark(OodDataConfig("voc", str(downloads))).ood_sets()["openimages"].samples
    assert (sample.id, sample.boxes.tolist()) == ("a", [[16, 0, 32, 48]])


@pytest.mark.parametrize("name", ["voc", "bdd"])
def test_the_real_downloads_give_sets_without_known_objects(name):
    benchmark = OodBenchmark(OodDataConfig(name, str(shared("data/mini")), subset=True))
    sets = benchmark.ood_sets()
    assert list(sets) == ["coco", "openimages"] and benchmark.training()[0]
    unknown = benchmark.classes.unknown
    assert all((s.labels == unknown).all() for own in sets.values() for s in own.samples)


def test_a_run_from_a_checkpoint_keeps_its_data_and_scales_its_boxes_to_the_size(tmp_path):
    small = ["--steps=1", "--method=vos"]
    ood(
        "--benchmark=scenes",
        "--max-images=6",
        "--short-side=48",
        *small,
        "--output",
        tmp_path / "a",
    )
    ood("--checkpoint", tmp_path / "a", *small, "--output", tmp_path / "b")
    ood("--checkpoint", tmp_path / "a", "--short-side=96", *small, "--output", tmp_path / "c")
    configs = [read(tmp_path / name / "config.json") for name in "bc"]
    found = [(own["max_images"], own["short_side"], own["per_level"]) for own in configs]
    assert found == [(6, 48, 32), (6, 96, 96)]
