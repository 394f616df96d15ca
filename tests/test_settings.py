"""Presets, inherited and typed flags, and the help. None of it trains."""

import re
import shlex
from types import SimpleNamespace

import pytest

from datasets.transforms import fitted_size
from engine.config.command import ood_parser, open_world_parser, parse_ood, parse_open_world
from engine.config.ood_presets import make_ood_config, ood_flags
from engine.config.open_world_presets import make_config, task_flags
from util.config import to_flat_dict
from util.errors import UserError

OPEN_WORLD, OOD = open_world_parser("About it.\n"), ood_parser("About it.\n")
RESNET18 = "timm/resnet18.a1_in1k"


def after_tasks(*lines):
    """Returns the last checkpoint's config and flags, after a task for each line of flags."""
    start = None
    for task, line in enumerate(lines, 1):
        opening = "--checkpoint=earlier" if start else "--benchmark=scenes"
        _, typed, _ = parse_open_world(OPEN_WORLD, [opening, *shlex.split(line)])
        config = make_config(typed, task, start)
        start = SimpleNamespace(config=config, flags=task_flags(typed, start))
    return start


def after_ood_runs(*lines):
    start = None
    for line in lines:
        opening = "--checkpoint=earlier" if start else "--benchmark=scenes"
        _, typed, _ = parse_ood(OOD, [opening, *shlex.split(line)])
        start = SimpleNamespace(config=make_ood_config(typed, start), flags=ood_flags(typed, start))
    return start


def settings_of(checkpoint, names):
    settings = to_flat_dict(checkpoint.config)
    return {name: settings[name] for name in names}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["--steps 100", "--epochs 3"], {"later_steps": None, "later_epochs": 3}),
        (["--steps 100", "--epochs 3", ""], {"replay_steps": None, "replay_epochs": 3}),
        (["--steps 100", "--later-epochs 3"], {"later_steps": None, "replay_steps": 100}),
        (["--later-epochs 5", "--steps 40"], {"later_steps": 40}),
        (["--replay-steps 9", "--epochs 2"], {"replay_steps": None, "replay_epochs": 2}),
        (["--proposal-steps 9", "--proposal-epochs 2"], {"proposal_steps": None}),
        (["--proposal-steps 9", "--epochs 2"], {"proposal_steps": 9}),
        (["--least-steps 500", "--epochs 1"], {"later_least_steps": 0}),
        (["--later-batch-size 2", "--batch-size 6"], {"later_batch_size": 6}),
        (["--later-lr 0.5", "--lr 0.03"], {"later_lr": pytest.approx(0.02)}),
        (["--train-sides 64 96", "--short-side 128"], {"train_sides": []}),
        (["--epochs 10 --later-lr-drops 8", "--steps 1000"], {"later_lr_drops": [800]}),
        (["--epochs 10 --later-lr-drops 8", "--epochs 10", ""], {"later_lr_drops": [8]}),
        (["--pseudo-labels {task}.json", "--cue rgb"], {"pseudo_labels": None, "cue": "rgb"}),
        (["--preset laptop", "--pseudo-labels b.json"], {"pseudo_labels": "b.json", "cue": "rgb"}),
        (["--preset laptop --pseudo-labels a.json", ""], {"pseudo_labels": None, "cue": "none"}),
        (["--cue none", "--pseudo-labels b.json"], {"pseudo_labels": "b.json", "cue": "normals"}),
    ],
)
def test_a_typed_flag_wins_over_an_inherited_one(lines, expected):
    assert settings_of(after_tasks(*lines), expected) == expected


@pytest.mark.parametrize(
    ("lines", "weights", "lr"),
    [
        (["", "--proposal-backbone resnet18"], RESNET18, 2e-5),
        (["--proposal-backbone resnet18"] * 2, RESNET18, 2e-5),
        (["", "--proposal-backbone resnet18", ""], RESNET18, 2e-5),
        (["--proposal-backbone resnet18", "--proposal-backbone tiny"], "none", None),
        (["--proposal-backbone-weights a.pt", "--proposal-backbone resnet18"], RESNET18, 2e-5),
        (["--proposal-backbone-weights a.pt", "--proposal-backbone tiny"], "a.pt", 2e-5),
        (["--backbone-weights none --proposal-backbone resnet18"], "none", None),
        (["--preset paper --backbone-weights none", ""], "none", None),
    ],
)
def test_the_proposal_backbone_gets_weights_and_a_rate_that_fit(lines, weights, lr):
    config = after_tasks(*lines).config
    assert (config.proposals.backbone_weights, config.train_proposals.backbone_lr) == (weights, lr)


@pytest.mark.parametrize(
    "line",
    [
        "--backbone resnet18 --width 32 --no-objectness --lr 0.01 --short-side 64",
        "--preset laptop --dense-queries --steps 7 --lr-drops 5",
        "--benchmark mowod --method prob --architecture deformable --backbone-weights none",
    ],
)
def test_a_later_task_is_the_same_whether_or_not_the_flags_are_repeated(line):
    first = after_tasks(line).config
    assert after_tasks(line, "").config == after_tasks(line, line).config == first


def test_the_detector_comes_from_the_checkpoint_and_not_from_its_flags():
    start = after_tasks("--queries 20")
    start.flags |= {"queries": 5, "backbone_weights": "none"}  # as the first release stored them
    config = make_config({"proposal_backbone": "resnet18"}, 2, start)
    assert (config.model.queries, config.proposals.backbone_weights) == (20, RESNET18)


@pytest.mark.parametrize("after", [after_tasks, after_ood_runs])
@pytest.mark.parametrize(
    ("lines", "views"),
    [
        (["--preset laptop"], 3),
        (["--preset laptop --views 1000"], 1000),
        (["--preset laptop --views 6", ""], 6),
        (["--preset laptop --view-budget 9", "--views 5"], 5),
        (["--preset laptop --short-side 280 --views 3"], 3),
        (["--views 50 --view-budget 8000"], 4),
    ],
)
def test_typed_views_are_obeyed_on_a_large_dataset(after, lines, views):
    assert after(*lines).config.images.views_for(2000) == views


def test_dinov2s_hub_name_chooses_the_backbone():
    line = "--backbone-weights facebook/dinov2-base"
    assert after_tasks(line).config.model.backbone == "dinov2_base"
    assert after_tasks(f"--preset laptop {line}", "").config.model.dense_queries
    assert after_tasks(f"--backbone dinov2_large {line}").config.model.backbone == "dinov2_large"
    assert after_ood_runs(line).config.model.finest_stride == 14


def test_what_serves_one_task_is_not_inherited(capsys):
    config = after_tasks("--threshold 0.3 --pseudo-labels first.json", "").config
    assert (config.evaluation.threshold, config.pseudo.pseudo_labels) == (None, None)
    assert capsys.readouterr().out.count("first.json has no {task} in its path") == 1
    assert not after_tasks("--no-replay", "").config.replay.replay
    assert after_tasks("--no-replay", "--teach .").config.replay.replay


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["--benchmark scenes-6+4 --steps 9", "--epochs 3"], {"second_steps": None}),
        (["--benchmark scenes-6+4 --third-steps 9", ""], {"third_steps": 9}),
        (["--benchmark scenes-open-vocabulary", "--encoder drawn"], {"encoder": "drawn"}),
        (["--steps 9 --method vos --width 64", ""], {"steps": None, "method": "vos", "width": 64}),
        (["--proposals 7", "--short-side 48"], {"proposals": 7, "per_level": 32}),
        (["--held-out 0.3", ""], {"held_out": 0.3}),
        (["--held-out 0.3", "--benchmark voc"], {"held_out": 0.05, "preset": "tiny"}),
        (["--preset laptop --backbone-lr 1e-6"], {"backbone_lr": 1e-6}),
    ],
)
def test_what_an_ood_run_inherits(lines, expected):
    assert settings_of(after_ood_runs(*lines), expected) == expected


def test_a_stage_does_not_continue_on_another_benchmark():
    with pytest.raises(UserError, match=r"run on scenes-6\+4, but one on scenes is needed"):
        after_ood_runs("--benchmark scenes-6+4", "--benchmark scenes")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--later-lr 0", "^later-lr is 0.0, but must be above 0"),
        ("--proposal-pool -1", "^proposal-pool is -1"),
        ("--epochs -1", "^epochs is -1"),
        ("--replay-epoch=3", r"did you mean '--replay-epochs'\?\); see --help-all"),
    ],
)
def test_a_wrong_flag_is_named_as_it_was_typed(line, message):
    with pytest.raises(UserError, match=message):
        after_tasks(line)


def help_of(parser, flag, capsys):
    with pytest.raises(SystemExit) as stopped:
        parser.parse_args([flag])
    assert stopped.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("parser", [OPEN_WORLD, OOD])
def test_help_fits_a_screen_and_help_all_has_every_flag(parser, capsys):
    short, full = help_of(parser, "--help", capsys), help_of(parser, "--help-all", capsys)
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    assert set(re.findall(r"--[\w-]+", full)) >= actions.keys() - {"-h"}
    assert "About it." in short and len(short.splitlines()) <= 30
    assert max(map(len, short.splitlines())) <= 80
    entries = dict(re.findall(r"^  (--\S+)(.*(?:\n   .*)*)", short, re.M))
    assert 15 <= len(entries) <= 22
    for flag, text in entries.items():
        assert all(choice in text for choice in actions[flag].choices or ())


def test_help_breaks_no_name_at_a_hyphen(capsys, monkeypatch):
    for columns in range(60, 100, 3):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert not re.search(r"\w-\n", help_of(OOD, "--help-all", capsys))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backbone=dinov2_base", "train_general_head.py --backbone"),
        ("--backbone-weights=facebook/dinov2-with-registers-small", "reads only dinov2_small"),
        ("--fine-tune", "a frozen DINOv2"),
        ("--backbone=dinov2_base --general-head=none", None),
        ("--backbone=dinov2_base --preset=paper", None),
        ("--backbone=dinov2_base --preset=laptop --benchmark=mowod", None),
        ("--epochs=1", None),
    ],
)
def test_a_user_is_told_when_flags_cost_the_general_head(tmp_path, capsys, flags, words):
    parse_open_world(OPEN_WORLD, [f"--benchmark={tmp_path}", *flags.split()])
    said = capsys.readouterr().out
    assert "no general head" in said and words in said if words else not said


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({"short_side": 840}, (1120, 840)),
        ({"short_side": 840, "long_side": 700}, (700, 525)),
        ({"short_side": 210}, (280, 210)),
    ],
)
def test_a_typed_short_side_is_not_held_back_by_the_presets_long_side(flags, size):
    flags = {"benchmark": "scenes", "preset": "laptop"} | flags
    for images in (make_config(flags, 1).images, make_ood_config(flags).images):
        assert fitted_size((640, 480), images.short_side, images.long_side) == size


def test_the_packaged_head_is_refused_on_another_backbone_of_its_width(tmp_path):
    flags = {"benchmark": str(tmp_path), "backbone": "dinov2_small_reg"}
    with pytest.raises(UserError, match="reads only dinov2_small"):
        make_config(flags | {"general_head": "packaged"}, 1)
    assert make_config(flags | {"general_head": "head.safetensors"}, 1).model.has_general_head
