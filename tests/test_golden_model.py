"""The model, its scoring and its losses, against outputs of the official code."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import oddspot
from datasets.coco_classes import coco_classes
from datasets.loader import collate
from datasets.transforms import Example
from engine.build import restore_model
from engine.checkpoint import load_checkpoint
from models.backbone import padding_mask
from models.config import LossConfig, ModelConfig
from models.criterion import match, matching_cost
from models.o1o import O1O
from tests.conftest import golden
from util.batch import Targets
from util.errors import UserError

RUNS = {"batch": [0, 1], "alone0": [0], "alone1": [1]}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def close(found, expected, atol, rtol=0):
    np.testing.assert_allclose(found.detach().double().cpu(), expected, atol=atol, rtol=rtol)


def batch_of(run):
    arrays = golden("model.npz")
    examples = [Example(arrays[f"image{i}"], np.zeros((0, 4)), np.zeros(0)) for i in RUNS[run]]
    return collate(examples).to(DEVICE)


@pytest.fixture(scope="module")
def models(official_file):
    torch.backends.cudnn.allow_tf32 = False
    checkpoints = {f"t{task}": load_checkpoint(official_file, task=task) for task in (1, 2)}
    return {name: restore_model(item, item.config, DEVICE) for name, item in checkpoints.items()}


@pytest.mark.parametrize("run", RUNS)
@torch.no_grad()
def test_outputs_and_detections(models, run):
    arrays = golden("model.npz")
    outputs = models["t1"].heads(*models["t1"].decode(batch_of(run))[:2])
    close(outputs["class"], arrays[f"{run}_class_logits"], 1e-4)
    close(outputs["superclass"], arrays[f"{run}_super_logits"], 1e-4)
    close(outputs["boxes"], arrays[f"{run}_boxes"], 1e-5)
    for task, model in models.items():
        last = model.last_layer(batch_of(run))
        close(model.scores(last, "sum")[..., -1], arrays[f"{run}_{task}_unknown_score"], 2e-5)
        for mode, scoring in (("final", "paper"), ("sigmoid", "sigmoid")):
            boxes, scores, labels = (x.cpu() for x in model.select(last, scoring))
            for row, image in enumerate(RUNS[run]):
                wanted = {
                    n: arrays[f"{run}_{task}_{mode}_{n}"][row]
                    for n in ("boxes", "scores", "labels")
                }
                pixels = boxes[row] * torch.tensor(arrays["original_sizes"][image][[1, 0, 1, 0]])
                # Near ties may swap ranks, so pair each detection by its label and box.
                apart = (pixels[None] - torch.tensor(wanted["boxes"])[:, None]).abs().amax(-1)
                apart += 1e6 * (labels[row][None] != torch.tensor(wanted["labels"])[:, None])
                distance, partner = apart.min(1)
                assert distance.max() < 1e-2
                assert len(set(partner.tolist())) == 100
                close(scores[row][partner], wanted["scores"], 2e-5)


@torch.no_grad()
def test_encoder(models):
    arrays, batch, model = golden("model.npz"), batch_of("batch"), models["t1"]
    close(model.backbone(model.normalize(batch))[-1][:, ::16], arrays["batch_backbone_c5"], 5e-4)
    tokens, levels = model.encoder(model.features(batch), padding_mask(batch))
    assert levels.shapes == arrays["batch_level_shapes"].flatten().tolist()
    close(levels.padding, arrays["batch_token_padding"], 0)
    close(levels.valid_ratios, arrays["batch_valid_ratios"], 1e-6)
    real = ~arrays["batch_token_padding"]
    close(tokens.cpu()[..., ::16][real], arrays["batch_encoder_output"][real], 2e-4)


@torch.no_grad()
def test_bfloat16(models):
    arrays, model = golden("model.npz"), models["t1"]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        outputs = model.heads(*model.decode(batch_of("alone1"))[:2])
    close(outputs["class"], arrays["alone1_class_logits"], 0.2)
    close(outputs["superclass"], arrays["alone1_super_logits"], 0.2)
    close(outputs["boxes"], arrays["alone1_boxes"], 0.015)


def test_trains_the_official_parameters_at_their_rates(models):
    manifest = golden("o1o_checkpoint.json")
    keys, official = manifest["optimizer"]["param_keys"], manifest["optimizer"]["param_groups"]
    sizes = [
        sum(np.prod(manifest["model"][keys[i]]["shape"]) for i in g["params"]) for g in official
    ]
    ours = {g["rate"]: sum(p.numel() for p in g["params"]) for g in models["t1"].parameter_groups()}
    never_read = (14 + 1) * 255  # sup_label_enc, and label_enc's last row
    assert [ours["main"] + never_read, ours["backbone"], ours["slow"]] == sizes


def test_module_prefix_loads_and_a_missing_key_does_not(official_file, tmp_path):
    content = torch.load(official_file, weights_only=False)
    content["model"] = {f"module.{key}": value for key, value in content["model"].items()}
    torch.save(content, tmp_path / "ddp.pth")
    detector = oddspot.load(tmp_path / "ddp.pth", short_side=64)
    assert float(detector.model.threshold) == pytest.approx(0.522)
    assert 1 <= detector(golden("model.npz")["image0"]).names.count("unknown") <= 3

    del content["model"]["module.class_embed.3.bias"]
    torch.save(content, tmp_path / "ddp.pth")
    with pytest.raises(UserError, match=r"class_embed\.3\.bias is missing"):
        oddspot.load(tmp_path / "ddp.pth")


@pytest.mark.parametrize("case", ["t1", "t2", "empty"])
def test_matching_losses_and_gradients(case):
    arrays, about = golden("losses.npz"), golden("losses.json")
    task, expected = "t2" if case == "t2" else "t1", about["cases"][case]
    config = ModelConfig(backbone="tiny", width=32, encoder_layers=0, objectness=False)
    model = O1O(config, LossConfig(), coco_classes("mowod"), int(task[1]))
    counts = torch.tensor(arrays["target_counts"]) * (case != "empty")
    valid = torch.arange(counts.max()) < counts[:, None]
    targets = Targets(torch.zeros(*valid.shape, 4).double(), valid.long(), valid)
    if case != "empty":
        targets.boxes[valid] = torch.tensor(arrays["target_boxes"]).double()
        targets.labels[valid] = torch.tensor(arrays[f"{task}_target_labels"]).long()
    names = {"class": "class_logits", "superclass": "super_logits", "boxes": "boxes"}
    leaves = {
        prefix + name: torch.tensor(arrays[prefix + name]).double().requires_grad_()
        for name in names.values()
        for prefix in ("denoising_", "")
    }
    outputs = {
        key: torch.cat([leaves[f"denoising_{name}"][:, :, : 5 * valid.shape[1]], leaves[name]], 2)
        for key, name in names.items()
    }

    losses = model.losses(outputs, targets, None)
    assert losses.keys() == expected["layers"][0].keys()
    for name, loss in losses.items():
        weight = about["weights"][name.removeprefix("denoising_")]
        close(loss, weight * sum(layer[name] for layer in expected["layers"]), 0, 5e-5)
    last = model.losses({key: value[1:] for key, value in outputs.items()}, targets, None)
    for name, loss in last.items():
        close(
            loss,
            about["weights"][name.removeprefix("denoising_")] * expected["layers"][1][name],
            0,
            5e-5,
        )
    close(sum(losses.values()), expected["total"], 0, 5e-5)
    if case == "empty":
        return
    sum(losses.values()).backward()
    for name, leaf in leaves.items():
        close(leaf.grad, arrays[f"{task}_grad_{name}"], 2e-5, 1e-4)

    arguments = leaves["class_logits"], leaves["boxes"], targets, model.loss
    close(matching_cost(*arguments).transpose(1, 2)[:, :, valid], arrays[f"{task}_cost"], 2e-4)
    assigned, (images, slots) = match(*arguments), valid.nonzero().T
    for layer, queries in enumerate(arrays[f"{task}_matched_query"]):
        assert assigned[layer, images, queries].tolist() == slots.tolist()
        assert (assigned[layer] >= 0).sum() == len(slots)

    model.loss = replace(model.loss, denoise_superclass_per_layer=True)
    both = (
        expected["denoising_superclass_of_layer_0"] + expected["layers"][1]["denoising_superclass"]
    )
    close(model.losses(outputs, targets, None)["denoising_superclass"], 2 * both, 0, 5e-5)
