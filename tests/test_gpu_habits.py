"""What makes a step fast on a GPU, as far as a CPU can show it."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.commands import padding
from datasets.loader import GroupedBatchSampler, collate
from datasets.scenes.cache import read_scenes
from datasets.transforms import ImageConfig
from engine.config.common import Machine
from engine.runtime import Runtime
from engine.trainer import Trainer
from models import layers
from models.criterion import relative_targets
from models.denoising import noised_queries
from tests.test_models import examples, tiny
from util.batch import Step

LAPTOP = {"preset": "laptop"}
PAPER = {"preset": "paper", "backbone": "resnet18", "encoder_layers": 1, "decoder_layers": 2}


def padded_batch(count=2):
    return collate(examples(count) + examples(3, size=(64, 56)))


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.to_host = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = function is torch.ops.aten._to_copy.default and args[0].is_meta
        if leaves and kwargs.get("device") == torch.device("cpu"):
            self.to_host += 1
            return torch.zeros(args[0].shape)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("flags", "waits"), [(PAPER, 1), (PAPER | {"method": "prob"}, 1), (LAPTOP, 0)]
)
def test_only_the_matcher_waits_for_the_device(flags, waits, monkeypatch):
    """The meta device has no values, so anything else that reads one raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    model, batch = tiny(**flags)[0].to("meta"), padded_batch().to(torch.device("meta"))
    with Copies() as copies:
        sum(model(batch).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert copies.to_host == waits


def test_the_work_of_a_step_does_not_grow_with_its_boxes(monkeypatch):
    model, config = tiny(**PAPER)
    trainer = Trainer(model, config.train, Runtime(Machine(device="cpu", precision="fp32")))
    assert trainer.optimizer.defaults["fused"] and padded_batch().images.dtype == torch.uint8

    def calls(count):
        with torch.profiler.profile() as profile:
            trainer.step([padded_batch(count)], Step())
        return sum(event.cpu_parent is None for event in profile.events())

    monkeypatch.setattr(layers, "LARGE_PRODUCT", 2**60)  # a CPU's own choice of kernel, by size
    calls(3)
    assert calls(3) == calls(40)


@pytest.mark.parametrize("flags", [PAPER, LAPTOP])
@pytest.mark.usefixtures("shallow_dinov2")
def test_the_model_compiles_as_one_graph(flags):
    (model, config), batch = tiny(**flags), padded_batch()
    compiled = partial(torch.compile, fullgraph=True, backend="eager")
    if config.model.dense_queries:
        compiled(model.decode_dense)(batch, [])
    else:
        noised = noised_queries(relative_targets(batch), model.label_enc, 100, config.loss)
        compiled(model.decode)(batch, noised)
    with torch.no_grad():
        expected = model.eval().last_layer(batch)
        found = compiled(model.last_layer)(batch)
    torch.testing.assert_close(found["boxes"], expected["boxes"], atol=1e-4, rtol=0)


def test_padding_to_a_multiple_is_marked_as_padding():
    batch = collate(examples(2, 1, size=(64, 40)), multiple=32)
    assert batch.images.shape == (2, 64, 64, 3) and batch.unpadded_sizes == [[40, 64]] * 2
    assert not collate(examples(2, size=(64, 32)), multiple=32).padded


def test_steps_need_little_padding_and_an_epoch_has_every_image_once():
    (row,) = padding(None)
    assert row.ours[0] < 10 and row.theirs[0] > 30
    samples = read_scenes("train", 48)
    steps = GroupedBatchSampler(samples, ImageConfig(), 6, 6, 0)
    epochs = [[s.id for n in range(e, e + 8) for s, _ in steps.images(n)] for e in (0, 8)]
    assert epochs[0] != epochs[1] and np.all(np.sort(epochs) == [s.id for s in samples])
