"""The checks of a run's first minute."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch

from datasets.scenes.cache import read_scenes
from engine import preflight as checks
from engine.build import build_model, build_ood_model
from engine.config.ood_presets import make_ood_config
from engine.config.open_world_presets import make_config
from engine.preflight import preflight
from engine.trainer import Trainer
from models.geometry import STATISTICS
from models.proposals import ProposalNetwork
from tests.conftest import bare_run
from tests.test_models import CLASSES
from util.errors import UserError
from util.files import cache_folder
from util.structures import ClassSplit


@pytest.fixture
def samples():
    return [sample.only(range(6)) for sample in read_scenes("train", 12)]


def open_world_run(folder, machine=(), **flags):
    config = make_config({"benchmark": "scenes"} | flags, 1)
    run, model = bare_run(folder, config, **dict(machine)), build_model(config, CLASSES, 1)
    run.runtime.place(model)
    return run, model


def assert_leaves_no_trace(run, model, samples):
    weights, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    cached = set(cache_folder().glob("features*/**/*"))
    preflight(run, model, samples, run.config.train)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), stream)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert set(cache_folder().glob("features*/**/*")) == cached


@pytest.mark.parametrize("flags", [{"method": "prob"}, {"preset": "laptop", "short_side": 56}])
@pytest.mark.usefixtures("shallow_dinov2")
def test_an_open_world_trial_step_leaves_no_trace(flags, samples, tmp_path, capsys):
    assert_leaves_no_trace(*open_world_run(tmp_path, **flags), samples)
    assert "runs on the CPU kernel" in capsys.readouterr().out


def test_the_proposal_networks_trial_step_leaves_no_trace(samples, tmp_path):
    run = bare_run(tmp_path)
    network = ProposalNetwork(run.config.proposals, STATISTICS["normals"])
    assert_leaves_no_trace(run, network, samples)


@pytest.mark.parametrize("method", ["sr_vae", "vos", "gan", "csi"])
def test_an_ood_trial_step_leaves_no_trace(method, samples, tmp_path):
    config = make_ood_config({"benchmark": "scenes", "method": method, "batch_size": 2}, None)
    model = build_ood_model(config, ClassSplit.flat(list("abcdef")))
    assert_leaves_no_trace(bare_run(tmp_path, config), model, samples)


def test_the_trial_takes_the_largest_batch_and_names_the_remedy(samples, tmp_path, monkeypatch):
    def step(trainer, batches, position):
        assert batches[0].targets.valid.sum(1).tolist() == [most_boxes + 5] * 6
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "step", step)
    most_boxes = max(len(sample.labels) for sample in samples)
    run, model = open_world_run(tmp_path, {"device_batch": 6}, train_sides=(64, 128, 96))
    with pytest.raises(UserError, match=r"\(6 x 128 x 128 pixels\).*--device-batch 3"):
        preflight(run, model, samples, run.config.train, extra_boxes=5)


def test_a_small_disk_or_shared_memory_is_found_at_once(samples, tmp_path, monkeypatch):
    free = {tmp_path: 10**6, tmp_path / "shm": 10**6}
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(checks, "SHARED_MEMORY", tmp_path / "shm")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free[path]))
    run, model = open_world_run(tmp_path / "task1", {"workers": 8})
    with pytest.raises(UserError, match="task1 needs .* for its checkpoints"):
        preflight(run, model, samples, run.config.train)
    free[tmp_path] = 10**9  # each loader holds two steps of 8 images of 96 x 96 x 3 bytes
    with pytest.raises(UserError, match="need 4 MB of .*--shm-size.*--workers 2"):
        preflight(run, model, samples, run.config.train)
