"""`main_ood.py` and its datasets, end to end on a few images."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.run import get_args_parser

import main_ood
import oddspot
import predict
from datasets.custom.ood import open_ood_benchmark
from datasets.formats.bdd import read_bdd
from datasets.ood import ID_CLASSES, OodDataConfig
from datasets.scenes.cache import CLASSES, read_scenes
from engine import train
from engine.checkpoint import load_ood_checkpoint
from engine.config.ood_presets import make_ood_config, ood_flags
from engine.ood.train import train_method
from engine.run_folder import locked
from models import ood_scores
from scripts.programs_to_evaluate import programs
from tests.conftest import (
    TWO_PROCESSES,
    bare_run,
    command,
    error_of,
    ood,
    read,
    same_weights,
    shared,
    stamps,
    weights_of,
    write_noise,
)
from tests.ood_helpers import without_figures  # noqa: F401
from util.errors import UserError

QUICK = ["--benchmark=scenes", "--max-images=8", "--steps=6", "--batch-size=4"]
SCORES = ["msp", "odin", "mahalanobis", "gram", "energy", "safe", "distance"]


def open_benchmark(name, **settings):
    return open_ood_benchmark(OodDataConfig(benchmark=name, **settings))


def train_alone(folder, start=None, **flags):
    """Trains on a few scenes as `main_ood.py` does, and evaluates nothing."""
    if start is None:
        flags = {"benchmark": "scenes", "max_images": 8, "batch_size": 4} | flags
    run = bare_run(folder, make_ood_config(flags, start), start, log_every=1, save_every=0)
    run = replace(run, flags=ood_flags(flags, start))
    with locked(folder):
        benchmark = open_ood_benchmark(run.config.data)
        return train_method(run, benchmark, *benchmark.training())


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


def test_eval_finds_the_runs_and_changes_none(ood_runs, tmp_path):
    root = shutil.copytree(ood_runs, tmp_path / "runs")
    before = stamps(root)
    ood("--eval", "--output", root)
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
        rejected = np.concatenate([one.ood_scores[scoring] < gamma for one in found])
        assert [name == "unknown" for one in found for name in one.names] == rejected.tolist()
        assert 0 < rejected.mean() < 1
    flags = ["--checkpoint", ood_runs / "plain", "--output", tmp_path, *paths]
    predict.main([*map(str, flags), "--scoring=distance", "--min-score=0.1"])
    assert {name for r in read(tmp_path / "detections.json") for name in r["ood_scores"]} == {
        "distance"
    }
    assert "has no scoring vos" in error_of(capsys, predict.main, *flags, "--scoring=vos")


@pytest.mark.parametrize("method", ["sr_vae", "vos", "gan"])
def test_resuming_restores_generators_queues_and_the_gan(method, tmp_path, monkeypatch):
    flags = {"method": method, "steps": 4, "short_side": 48}
    flags |= {"generator_start": 0, "uncertainty_start": 0.25}
    train_alone(tmp_path / "whole", **flags)
    save = train.save

    def stop_after(path, state):
        save(path, state)
        if state["step"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(train, "save", stop_after)
    with pytest.raises(KeyboardInterrupt):
        train_alone(tmp_path / "broken", **flags)
    train_alone(tmp_path / "broken", **flags)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


IN_ONE_PROCESS_GROUP = """
import contextlib, json, sys
sys.path.insert(0, ".")

if __name__ == "__main__":
    import main_ood, pytest, torch
    from tests.ood_helpers import skip_figures
    from util import distributed

    skip_figures(pytest.MonkeyPatch())
    with distributed.process_group(torch.device("cpu")):
        distributed.process_group = lambda device: contextlib.nullcontext()
        for flags in json.loads(sys.argv[1]):
            main_ood.main([*flags, "--device=cpu"])
"""


def test_two_processes_with_late_losses_fitted_scores_and_both_hosts(downloads, ood_runs, tmp_path):
    """One launch serves all four, since starting it takes longer than they do."""
    few = ["--max-images=8", "--max-steps=2", "--batch-size=4", "--short-side=48"]
    commands = {
        "sr_vae": [
            f"--data={downloads}",
            "--subset",
            "--preset=tiny",
            "--short-side=48",
            "--steps=3",
        ],
        "plain": [f"--checkpoint={ood_runs / 'plain'}", "--max-images=12", "--steps=1"],
        "iod": ["--benchmark=scenes-6+4", "--warp-every=1", *few],
        "oca": ["--benchmark=scenes-open-vocabulary", *few],
    }
    (script := tmp_path / "all.py").write_text(IN_ONE_PROCESS_GROUP)
    flags = [[*flags, f"--output={tmp_path / name}"] for name, flags in commands.items()]
    done = command(*TWO_PROCESSES, script, json.dumps(flags))
    assert done.returncode == 0, done.stderr
    metrics = {name: read(tmp_path / name / "metrics.json") for name in commands}
    assert {record["training"]["processes"] for record in metrics.values()} == {2}
    undefined = metrics["sr_vae"]["ood"]["sr_vae"]["coco"]["fpr95"] is None
    assert undefined == ("ndefined" in done.stdout.partition("scenes: plain")[0])
    assert list(metrics["plain"]["stored"]["gamma"]) == SCORES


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
    benchmark = open_benchmark("scenes", max_images=20, held_out=0.2)
    trained, held_out = benchmark.training()
    assert len(held_out) == 4 and {s.id for s in trained}.isdisjoint(s.id for s in held_out)
    unknown = benchmark.classes.unknown
    assert all((s.labels < unknown).all() for s in trained + benchmark.test().samples)
    assert all((s.labels == unknown).all() for s in benchmark.ood_sets()["shapes"].samples)
    tuning = open_benchmark("scenes", max_images=20, tuning_classes=("Arch",))
    sets = [tuning.test(), tuning.mixed(), *tuning.ood_sets().values()]
    assert "arch" not in tuning.classes.names
    assert all(sample.id.startswith("val") for images in sets for sample in images.samples)


def test_ood_sets_by_rule_from_published_files_and_with_images_left_out(downloads, tmp_path):
    def coco(**settings):
        benchmark = open_benchmark("voc", data=str(downloads), **settings)
        source, samples, published = benchmark.ood_sets()["coco"]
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
    (sample,) = open_benchmark("bdd", data=str(tmp_path)).test().samples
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
    (sample,) = open_benchmark("voc", data=str(downloads)).ood_sets()["openimages"].samples
    assert (sample.id, sample.boxes.tolist()) == ("a", [[16, 0, 32, 48]])


@pytest.mark.parametrize("name", ["voc", "bdd"])
def test_the_real_downloads_give_sets_without_known_objects(name):
    benchmark = open_benchmark(name, data=str(shared("data/mini")), subset=True)
    sets = benchmark.ood_sets()
    assert list(sets) == ["coco", "openimages"] and benchmark.training()[0]
    unknown = benchmark.classes.unknown
    assert all((s.labels == unknown).all() for images in sets.values() for s in images.samples)


def test_a_run_from_a_checkpoint_keeps_its_data_and_scales_its_boxes_to_the_size(tmp_path):
    first = train_alone(tmp_path / "a", max_images=6, short_side=48, steps=1, method="vos")
    train_alone(tmp_path / "b", first, steps=1)
    train_alone(tmp_path / "c", first, steps=1, short_side=96)
    configs = [read(tmp_path / name / "config.json") for name in "bc"]
    found = [(c["max_images"], c["short_side"], c["per_level"]) for c in configs]
    assert found == [(6, 48, 32), (6, 96, 96)]


# Scores


def test_on_a_pretrained_backbone_every_method_fits_distance_and_predicts_with_it(
    ood_runs, tmp_path, capsys
):
    stored = weights_of(ood_runs / "sr_vae")
    backbone = {k.removeprefix("backbone."): x for k, x in stored.items() if "backbone." in k}
    torch.save(backbone, tmp_path / "backbone.pth")
    flags = ["--checkpoint", ood_runs / "sr_vae", "--backbone-weights", tmp_path / "backbone.pth"]
    ood(*flags, "--steps=1", "--held-out=0.2", "--output", run := tmp_path / "run")
    printed = capsys.readouterr().out
    assert "| sr_vae " in printed and 'line "sr_vae: distance" by default' in printed
    metrics = read(run / "metrics.json")
    assert 0 < metrics["ood"]["distance"]["shapes"]["auroc"] < 100
    gammas = metrics["stored"]["gamma"]
    assert gammas["distance"] < 0 and gammas["distance"] != gammas["sr_vae"]
    for score in ("distance", "sr_vae"):  # each γ suits its score
        assert metrics["ood"][score]["shapes"]["id_accepted_at_stored_gamma"] > 50
    assert oddspot.load(run).scoring == "distance"
    assert oddspot.load(run, scoring="sr_vae").scoring == "sr_vae"

    content = torch.load(run / "checkpoint.pt", weights_only=True)
    content["provenance"]["default_score"] = "sr_vae"  # as if the held-out images had chosen it
    torch.save(content, tmp_path / "chosen.pt")
    assert oddspot.load(tmp_path / "chosen.pt").scoring == "sr_vae"

    # Version 0.1.0 listed no scores, and fitted no distance for SR-VAE.
    del content["provenance"]["scores"], content["provenance"]["default_score"]
    weights = {k: x for k, x in content["model"].items() if not k.startswith("distance.")}
    content["model"] = weights | {"score_cuts": weights["score_cuts"][:1]}
    torch.save(content, tmp_path / "released.pt")
    assert oddspot.load(tmp_path / "released.pt").model.scorings == ("sr_vae",)


class NormGap(ood_scores.FittedScore):
    """A new score, with statistics to save."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean_norm", torch.zeros(()))
        self.norms = []

    def update(self, detections):
        self.norms.append(detections.features.norm(dim=1))

    def finalize(self):
        self.mean_norm = torch.cat(self.norms).mean()

    def score(self, detections):
        return -(detections.features.norm(dim=1) - self.mean_norm).abs()


def test_a_new_score_gets_its_row_and_older_checkpoints_still_open(
    ood_runs, tmp_path, monkeypatch, capsys
):
    older = torch.load(ood_runs / "plain/checkpoint.pt", weights_only=True)
    del older["provenance"]["scores"]
    torch.save(older, tmp_path / "released.pt")
    with monkeypatch.context() as patch:
        for module in ("engine.build", "models.faster_rcnn"):
            patch.setattr(f"{module}.POST_HOC_SCORES", ("norm_gap", *SCORES))
        patch.setattr(
            "models.faster_rcnn.build_score",
            lambda name, model: ood_scores.build_score(name, model) or NormGap(),
        )
        for path in (ood_runs / "plain", tmp_path / "released.pt"):
            model = oddspot.load(path).model
            assert list(model.score_names) == SCORES
            assert torch.equal(model.score_cuts, older["model"]["score_cuts"])
        flags = ["--steps=1", "--max-images=8", "--safe-images=0", "--output", tmp_path / "new"]
        ood("--checkpoint", ood_runs / "plain", *flags)
    assert (
        "| norm_gap " in capsys.readouterr().out
        and weights_of(tmp_path / "new")["norm_gap.mean_norm"]
    )
    with pytest.raises(UserError, match="holds the score norm_gap, which this code lacks"):
        oddspot.load(tmp_path / "new")


@pytest.mark.parametrize(
    ("method", "key"), [("sr_vae", "plugin.structure.psi.weight"), ("vos", "fc2.bias")]
)
def test_a_start_that_lacks_a_weight_is_refused(ood_runs, tmp_path, method, key):
    start = load_ood_checkpoint(ood_runs / "sr_vae")
    del start.weights[key]
    with pytest.raises(UserError, match=f"{key} is missing"):
        train_alone(tmp_path, start, method=method, steps=1)
