import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file

from datasets.loader import collate
from datasets.scenes.cache import CLASSES
from datasets.transforms import Example
from engine.build import build_model
from engine.config.common import Machine
from engine.config.ood_presets import make_ood_config
from engine.config.open_world_presets import make_config
from engine.open_world.exemplars import extremes, object_scores
from engine.runtime import Runtime
from engine.trainer import Trainer
from models.backbone import RGB_STATISTICS, build_backbone
from models.criterion import Goals, relative_targets
from models.denoising import noised_queries
from models.layers import Dropout, Linear, feed_forward
from models.pretrained import load_pretrained
from models.proposals import ProposalNetwork, centerness
from models.regions import decode, encode, sample
from util.batch import Step
from util.box_ops import box_cxcywh_to_xyxy, giou
from util.errors import UserError
from util.structures import Sample


def examples(*counts, size=(48, 48)):
    rng = np.random.default_rng(0)
    made = []
    for count in counts:
        corner = rng.uniform(0, 20, (count, 2))
        boxes = np.hstack([corner, corner + rng.uniform(8, 25, (count, 2))])
        made.append(
            Example(
                rng.integers(0, 255, (*size, 3), np.uint8), boxes, rng.choice([0, 3, 5, 16], count)
            )
        )
    return made


def tiny(**flags):
    torch.manual_seed(0)
    config = make_config({"benchmark": "scenes"} | flags, 1)
    return build_model(config, CLASSES, 1), config


@pytest.mark.parametrize("method", ["o1o", "prob", "plain"])
@pytest.mark.parametrize("architecture", ["dn_dab", "deformable"])
@pytest.mark.parametrize("counts", [(3, 0), (0, 0), (150, 1)])
def test_every_parameter_gets_a_finite_gradient(method, architecture, counts):
    """DDP waits for ever for one that gets none."""
    model, _ = tiny(
        method=method, architecture=architecture, encoder_layers=1, levels=3, dropout=0.1
    )
    losses = model(collate(examples(counts[0]) + examples(counts[1], size=(40, 56))))
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_in_16_bits_is_close_to_one_in_32(precision):
    losses = []
    for chosen in ("fp32", precision):
        model, config = tiny(encoder_layers=1, denoising_groups=0)
        step = Trainer(model, config.train, Runtime(Machine(device="cpu", precision=chosen))).step
        losses.append(float(sum(step([collate(examples(2, 3))], Step()).values())))
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.03)


def test_detached_objectness_changes_nothing_else():
    """Not even through the clipping."""
    (with_it, config), (without, _) = tiny(detach_objectness=True, clip=0.1), tiny(objectness=False)
    without.load_state_dict(
        {k: v for k, v in with_it.state_dict().items() if "objectness" not in k}
    )
    before = with_it.objectness_embed[0].last.bias.clone()
    for model in (with_it, without):
        trainer = Trainer(model, config.train, Runtime(Machine(device="cpu")))
        for step in range(2):
            torch.manual_seed(step)
            trainer.step([collate(examples(2, 3))], Step())
    assert all(
        torch.equal(value, with_it.state_dict()[k]) for k, value in without.state_dict().items()
    )
    assert not torch.equal(before, with_it.objectness_embed[0].last.bias)
    assert make_config({"benchmark": "mowod"}, 1).loss.detach_objectness


@pytest.mark.parametrize("local", [False, True])
def test_denoising_is_divided_by_the_whole_step_unless_the_recipe_says_otherwise(local):
    model, _ = tiny(local_denoising_divisor=local, label_noise=0, box_noise=0)
    batch = collate(examples(2, 1))
    alone, shared = (model(batch._replace(num_boxes=torch.tensor(n))) for n in (3, 6))
    for name, loss in alone.items():
        ratio = 1 if local and name.startswith("denoising") else 2
        torch.testing.assert_close(loss, ratio * shared[name])


def test_noised_queries_leak_nothing_to_ordinary_ones_or_other_groups():
    model, config = tiny()
    batch = collate(examples(2, 1))
    content, boxes, visible = noised_queries(
        relative_targets(batch), model.label_enc, config.model.queries, config.loss
    )
    assert content[0, :, -1].all() and not content[1, 1].any()  # the indicator; an unused slot
    queries, *_ = model.decode(batch, (content, boxes, visible))
    torch.testing.assert_close(
        queries[:, :, -config.model.queries :], model.decode(batch)[0], atol=1e-4, rtol=0
    )
    changed, *_ = model.decode(
        batch, (content + (torch.arange(len(content[0])) == 0)[:, None], boxes, visible)
    )
    moved = (changed - queries).abs().amax((0, 1, 3)) > 1e-4
    assert moved.nonzero().flatten().tolist() == [0, 1]


def test_unknown_scores_by_hand():
    model, _ = tiny()
    classes, groups = torch.tensor([0.4, 0.2, 0.1, 0.1, 0.1, 0.1]), torch.tensor([0.5, 0.3, 0.2])
    outputs = {
        "class": F.pad(classes.log(), (0, 11), value=9),
        "superclass": F.pad(groups.log(), (0, 3), value=9),
    }
    expected = {
        "sum": 1 - (0.6 * 0.5 + 0.2 * 0.3 + 0.2 * 0.2),
        "max_class": 0.8,
        "max_superclass": 0.5,
    }
    for scoring, unknown in expected.items():
        assert model.scores(outputs, scoring)[[0, -1]].tolist() == pytest.approx([0.2, unknown])
    model.fit_threshold(torch.linspace(0, 0.7, 101))
    assert float(model.threshold) == pytest.approx(0.665)
    assert model.scores(outputs, "paper")[-1] == 0


def test_objectness_finds_unknowns_with_a_single_superclass():
    config = make_config({"benchmark": "scenes"}, 1)
    model = build_model(config, replace(CLASSES, superclasses=("thing",) * 16), 1)
    outputs = {"class": torch.full((3, 17), -6.0), "superclass": torch.full((3, 2), -6.0)}
    outputs["objectness"] = torch.tensor([[3.0], [3.0], [-6.0]])  # known, unknown, background
    outputs["class"][0, 2] = outputs["superclass"][0, 0] = 3
    assert (model.scores(outputs, "objectness")[:, -1] > 0.5).tolist() == [False, True, False]


def test_probs_loss_and_score_by_hand():
    model, _ = tiny(method="prob", objectness=False, decoder_layers=1)
    queries, matched = torch.randn(1, 2, 5, 64), torch.rand(1, 2, 5) < 0.5
    outputs = {
        "queries": queries,
        "class": torch.randn(1, 2, 5, 17),
        "boxes": torch.rand(1, 2, 5, 4),
    }
    goals = Goals(torch.full((1, 2, 5), 16), outputs["boxes"], matched, torch.tensor(3))
    flat = queries.flatten(0, 2)
    energy = ((flat - flat.mean(0)) ** 2 / (flat.var(0, correction=0) + 1e-5)).sum(-1)
    expected = 8e-4 * energy[matched.flatten()].clamp(min=-64 * math.log(0.9)).sum() / 3
    torch.testing.assert_close(model.ordinary_losses(outputs, goals)["energy"], expected)

    energy = ((flat - 0.1 * flat.mean(0)) ** 2 / (0.9 + 0.1 * flat.var(0) + 1e-5)).sum(-1)
    scores = model.eval().scores({key: value[0] for key, value in outputs.items()}, "paper")
    expected = torch.exp(-1.3 * energy / 64) * outputs["class"][..., -1].flatten().sigmoid()
    torch.testing.assert_close(scores[..., -1].flatten(), expected)


def test_an_objects_exemplar_score_comes_from_its_own_query(monkeypatch):
    model, _ = tiny()
    batch = collate([examples(2)[0]._replace(labels=np.array([0, 5]))])
    outputs = {
        "boxes": torch.full((1, 9, 4), 0.01),
        "class": torch.zeros(1, 9, 17),
        "superclass": torch.zeros(1, 9, 6),
    }
    outputs["boxes"][0, [7, 2]] = relative_targets(batch).boxes[0]  # against the queries' order
    outputs["class"][0, 7, 0], outputs["class"][0, 2, 5] = math.log(3), -math.log(3)
    monkeypatch.setattr(model, "last_layer", lambda batch: outputs)
    assert object_scores(model, batch)[0] == pytest.approx([0.75 * 0.5, 0.25 * 0.5])


def test_exemplars_are_each_new_classs_extremes():
    samples = [
        Sample(str(i), None, (1, 1), labels=np.array([label]))
        for i, label in enumerate([1] * 6 + [0, 2])
    ]
    scores = [np.array([score]) for score in (0.5, 0.9, np.nan, 0.1, 0.4, 0.6, 0.0, 0.5)]
    assert extremes(samples, scores, range(1, 4), 1) == ["1", "3", "7"]


def test_giou_is_torchvisions():
    boxes = torch.rand(9, 4) + 0.01
    expected = torchvision.ops.generalized_box_iou(
        box_cxcywh_to_xyxy(boxes), box_cxcywh_to_xyxy(boxes)
    )
    torch.testing.assert_close(giou(boxes[:, None], boxes[None]), expected)


def test_fast_layers_equal_the_plain_ones():
    layer, x = Linear(256, 256), torch.randn(2, 700, 256, requires_grad=True)
    outputs = layer(x), F.linear(x, layer.weight, layer.bias)
    fast, plain = ((y, *torch.autograd.grad(y.square().mean(), [x, layer.weight])) for y in outputs)
    torch.testing.assert_close(fast, plain)
    dropped = Dropout(0.1)(torch.ones(301, 333))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert float(dropped.mean()) == pytest.approx(1, abs=0.005)


def test_the_fused_feed_forward_has_dropouts_mean_and_its_own_gradient():
    first, second, drop = Linear(64, 512).double(), Linear(512, 64).double(), Dropout(0.25)
    x = torch.randn(64).double().repeat(3, 1000, 1).requires_grad_()

    def run(x):
        torch.manual_seed(0)
        return feed_forward(x, first, second, drop)

    plain = second(first(x[0, 0]).relu())
    torch.testing.assert_close(run(x).mean((0, 1)), plain, atol=0.02, rtol=0)
    assert run(x).std((0, 1)).min() > 0.05
    direction = torch.randn_like(x)
    slope = (run(x + 1e-8 * direction) - run(x)).sum() / 1e-8
    (gradient,) = torch.autograd.grad(run(x).sum(), x)
    torch.testing.assert_close((gradient * direction).sum(), slope, atol=1e-3, rtol=1e-3)
    drop.eval()
    torch.testing.assert_close(run(x)[2, 9], plain)


def test_the_backbone_is_torchvisions_and_takes_only_whole_weights(tmp_path):
    reference, x = torchvision.models.resnet18(), torch.randn(2, 3, 70, 50)
    reference(x)  # moves its statistics off 0 and 1
    save_file(reference.state_dict(), tmp_path / "w.safetensors")
    backbone = build_backbone("resnet18")
    load_pretrained(backbone, str(tmp_path / "w.safetensors"), "--flag")
    expected = torch.nn.Sequential(*list(reference.eval().children())[:-2])(x)
    torch.testing.assert_close(backbone(x)[-1], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="another network"):
        load_pretrained(build_backbone("tiny"), str(tmp_path / "w.safetensors"), "--flag")


def test_proposal_arithmetic():
    anchor, box = torch.tensor([[32.0, 32, 96, 96]]), torch.tensor([[40.0, 30, 100, 90]])
    assert float(centerness(anchor, box)) == pytest.approx(0.7140, abs=1e-4)
    assert float(centerness(anchor, box + 50)) == 0
    torch.testing.assert_close(decode(anchor, encode(anchor, box)), box)
    allowed = torch.arange(50) < torch.tensor([[3], [30]])
    positive, negative = sample(allowed, ~allowed, 16, 8)
    assert (positive.sum(1).tolist(), negative.sum(1).tolist()) == ([3, 8], [13, 8])
    assert not (positive & ~allowed).any() and not (negative & allowed).any()


@pytest.mark.parametrize("counts", [(2, 1), (0, 0)])
def test_the_proposal_pyramid_trains_and_proposes(counts):
    config = make_config({"benchmark": "mowod", "proposal_backbone": "resnet18"}, 1).proposals
    network = ProposalNetwork(replace(config, width=16, hidden=16, per_level=9), RGB_STATISTICS)
    batch = collate(examples(counts[0], size=(70, 90)) + examples(counts[1]))
    sum(network(batch).values()).backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)
    for boxes, scores in network.detect(batch):
        assert len(boxes) and boxes.min() >= 0 and boxes.max() <= 1
        assert (scores.diff() <= 0).all()


def test_another_backbone_takes_its_own_weights():
    def weights(benchmark, **typed):
        config = make_config({"benchmark": benchmark} | typed, 1)
        return config.model.backbone_weights, config.proposals.backbone_weights

    assert weights("mowod") == ("dino", "timm/resnet50.tv_in1k")
    assert weights("scenes", backbone="dinov2_small") == ("dino", "none")
    assert weights("mowod", backbone="tiny", proposal_backbone="resnet18") == (
        "none",
        "timm/resnet18.a1_in1k",
    )
    assert weights("scenes", backbone="resnet50", backbone_weights="none") == ("none", "none")


def test_a_crowded_image_does_not_grow_the_noised_queries():
    model, lengths = tiny()[0], []
    model.decoder.register_forward_hook(lambda _, __, output: lengths.append(output[0].shape[2]))
    for count in (100, 300):
        model(collate(examples(count)))
    assert lengths == [216, 216]


def test_another_backbone_takes_a_stride_and_a_rate_that_fit():
    def fitted(benchmark, **typed):
        config = make_ood_config({"benchmark": benchmark} | typed)
        return config.model.backbone_weights, config.model.finest_stride, config.train.backbone_lr

    assert fitted("scenes", backbone="dinov2_small") == ("dino", 14, 2e-5)
    assert fitted("voc", preset="laptop", backbone="tiny") == ("none", 8, None)
    assert fitted("scenes", backbone="resnet50", backbone_lr=0.1) == ("dino", 8, 0.1)


def test_a_later_stages_typed_flag_wins():
    typed = {"benchmark": "mowod", "steps": 100, "replay_epochs": 3, "batch_size": 4}
    config = make_config(typed | {"proposal_batch_size": 16}, 2)
    assert (config.train_later.steps, config.train_replay.steps) == (100, None)
    assert config.train_proposals.lr == 0.02 == 4 * make_config(typed, 2).train_proposals.lr
    typed = {"benchmark": "mowod", "preset": "laptop", "least_steps": 0}
    assert make_config(typed, 2).train_replay.least_steps == 0
