"""Which layers Muon takes."""

import pytest
import torch

from engine.build import build_model, build_ood_model
from engine.config.ood_presets import make_ood_config
from engine.config.open_world_presets import make_config
from engine.muon import Muon, is_hidden
from util.structures import ClassSplit


def hidden_layers(method, count):
    names = tuple(f"class {index}" for index in range(count))
    classes = ClassSplit.flat(names)
    flags = {"benchmark": "scenes", "method": method}
    if method == "o1o":
        model = build_model(make_config(flags, 1), classes, 1)
    else:
        model = build_ood_model(make_ood_config(flags), classes)
    return {name for name, weights in model.named_parameters() if is_hidden(name, weights)}


@pytest.mark.parametrize("method", ["o1o", "sr_vae", "generalized_odin"])
def test_many_classes_make_no_layer_a_hidden_one(method):
    few = hidden_layers(method, 10)
    assert len(few) > 5 and hidden_layers(method, 40) == few


def test_muons_old_momentum_for_a_class_layer_does_not_enter_adamw():
    def optimizer(name):
        return Muon([{"params": [head], "param_names": [name]}], lr=0.01, weight_decay=0)

    head = torch.nn.Parameter(torch.zeros(40, 32))
    earlier, later = optimizer("linear.weight"), optimizer("class_embed.0.weight")
    head.grad = torch.ones_like(head)
    earlier.step()
    later.load_state_dict(later.state_dict() | {"state": earlier.state_dict()["state"]})
    before, head.grad = head.detach().clone(), torch.full_like(head, 1e-4)
    later.step()
    torch.testing.assert_close(head.detach(), before - 0.01, atol=1e-5, rtol=0)  # Adam's first step
