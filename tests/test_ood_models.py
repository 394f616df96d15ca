"""Faster R-CNN against torchvision's, SR-VAE's facts and traps, and each score by brute force."""

import math
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage, stats
from torch import nn
from torchvision.models import detection
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import box_iou, roi_align
from torchvision.ops.poolers import LevelMapper

from datasets.loader import collate
from datasets.ood import ID_CLASSES
from datasets.transforms import Example
from engine.build import build_ood_model
from engine.config.common import Machine
from engine.config.ood_presets import make_ood_config
from engine.runtime import Runtime
from engine.train import lr_factor
from engine.trainer import Trainer
from models import ood_scores, sr_vae
from models.gan import Adversary, uniformity_loss
from models.ood_baselines import contrastive_loss
from models.roi_align import roi_align as ours_roi_align
from models.rpn import match_anchors
from models.sr_vae import CycleVAE, RankingLoss, RecurrentVAE, SharedNoiseVAE, StructureEnhancement
from models.vos import GaussianOutliers, UncertaintyLoss
from util.batch import Step

METHODS = ["sr_vae", "vos", "plain", "generalized_odin", "csi", "gan"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def config_of(method, **flags):
    return make_ood_config({"benchmark": "scenes", "method": method} | flags)


def model_of(method, **flags):
    torch.manual_seed(0)
    return build_ood_model(config_of(method, **flags), ID_CLASSES["scenes"])


def batch_of(*counts, size=(64, 96), progress=1.0):
    rng, examples = np.random.default_rng(0), []
    for count in counts:
        corners = rng.uniform(0, 30, (count, 2))
        boxes = np.concatenate([corners, corners + rng.uniform(15, 30, (count, 2))], 1)
        boxes *= min(1, size[0] / 64)
        examples.append(
            Example(rng.integers(0, 255, (*size, 3), np.uint8), boxes, np.arange(count) % 2)
        )
    return collate(examples)._replace(progress=progress)


def touched(model, loss):
    """The top-level modules that get a gradient."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
    return {
        n.removeprefix("plugin.").split(".")[0]
        for n, g in zip(named, grads, strict=True)
        if g is not None and g.any()
    }


# The detector


def test_detections_equal_those_of_torchvisions_faster_rcnn_with_the_same_weights():
    small = {"backbone": "resnet18", "width": 16, "hidden": 32, "per_level": 200, "proposals": 150}
    ours, classes = model_of("plain", preset="paper", **small).eval(), 10
    for layer, scale in ((ours.classifier, 60), (ours.regressor, 200), (ours.rpn.outputs, 30)):
        layer.weight.data *= scale

    class Pyramid(nn.Module):
        out_channels = 16

        def forward(self, x):
            maps = ours.feature_maps(ours.backbone(x))
            return dict(zip("01234", [*maps, F.max_pool2d(maps[-1], 1, 2)], strict=True))

    class AlignedPool(type(detection.faster_rcnn.MultiScaleRoIAlign(["0"], 7, 0))):
        def forward(self, maps, boxes, sizes):
            levels = LevelMapper(2, 5)(boxes).tolist()
            pooled = [
                roi_align(maps[str(level)], [box[None]], 7, 1 / (4 << level), 0, aligned=True)
                for box, level in zip(boxes[0], levels, strict=True)
            ]
            return torch.cat(pooled)

    anchors = AnchorGenerator([(32 << level,) for level in range(5)], [(0.5, 1, 2)] * 5)
    unrounded = torch.tensor([[-1, -0.5, 1, 0.5], [-1, -1, 1, 1], [-0.5, -1, 0.5, 1]])
    unrounded *= torch.tensor([[2**0.5], [1], [2**0.5]])
    anchors.cell_anchors = [(16 << level) * unrounded for level in range(5)]
    theirs = detection.FasterRCNN(
        Pyramid(),
        min_size=128,
        rpn_anchor_generator=anchors,
        rpn_pre_nms_top_n_test=100,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=AlignedPool(["0"], 7, 0),
        box_head=detection.faster_rcnn.TwoMLPHead(16 * 49, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, classes + 1),
    ).eval()
    outputs = torch.arange(15).view(3, 5)
    for source, rows, target in (
        (ours.rpn.conv, ..., theirs.rpn.head.conv[0][0]),
        (ours.rpn.outputs, outputs[:, 4], theirs.rpn.head.cls_logits),
        (ours.rpn.outputs, outputs[:, :4].flatten(), theirs.rpn.head.bbox_pred),
        (ours.fc1, ..., theirs.roi_heads.box_head.fc6),
        (ours.fc2, ..., theirs.roi_heads.box_head.fc7),
        (ours.classifier, torch.arange(-1, classes), theirs.roi_heads.box_predictor.cls_score),
        (ours.regressor, torch.arange(-4, 4 * classes), theirs.roi_heads.box_predictor.bbox_pred),
    ):
        target.weight.data, target.bias.data = source.weight.data[rows], source.bias.data[rows]
    batch = batch_of(0, size=(128, 192))
    with torch.no_grad():
        found, (expected,) = ours.detect(batch), theirs([batch.images[0].permute(2, 0, 1) / 255])
    assert len(found.labels) == 100
    assert found.labels.tolist() == (expected["labels"] - 1).tolist()
    torch.testing.assert_close(found.scores, expected["scores"], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.rois[:, 1:], expected["boxes"], atol=1e-2, rtol=0)
    # Each detection carries its own RoI's logits and features through NMS.
    probabilities = ours.classify(found.features).softmax(1)[:, :-1]
    torch.testing.assert_close(probabilities[range(100), found.labels], found.scores)
    torch.testing.assert_close(probabilities.amax(1), found.confidence)


@pytest.mark.parametrize("at_once", [2, 64])
def test_anchors_are_matched_as_by_torchvision(monkeypatch, at_once):
    monkeypatch.setattr("models.regions.BOXES_AT_ONCE", at_once)
    model, batch = model_of("plain"), batch_of(4)
    anchors = model.rpn(model.feature_maps(model.backbone_maps(batch)))[0].anchors
    positive, negative, nearest = match_anchors(
        anchors, F.pad(batch.targets.boxes[0], (0, 0, 0, 1))
    )
    expected = Matcher(0.7, 0.3, True)(box_iou(batch.targets.boxes[0], anchors))
    assert torch.equal(positive, expected >= 0) and torch.equal(negative, expected == -1)
    assert torch.equal(nearest[positive], expected[positive])


def test_a_quarter_of_the_rois_are_foreground_and_true_boxes_are_among_them():
    share = make_ood_config({"benchmark": "voc"}).model.foreground_share
    run = model_of("plain", region_samples=8, foreground_share=share).training_pass(
        batch_of(5, 1, 0)
    )
    images = run.rois[:, 0].long()
    assert images.bincount().tolist() == [8, 8, 8]
    assert images[run.foreground()].bincount(minlength=3).tolist() in ([2, 1, 0], [2, 2, 0])


def test_the_protocols_schedules():
    for benchmark, steps, drop in (("voc", 18000, 12000), ("bdd", 90000, 60000)):
        config = make_ood_config({"benchmark": benchmark})
        rates = [lr_factor(config.train, s, 7, steps) for s in (0, 100, drop - 1, drop, steps - 1)]
        assert (config.train.steps, rates) == (steps, pytest.approx([0.001, 1, 1, 0.1, 0.01]))
        assert (drop - 1) / steps < config.uncertainty.uncertainty_start <= drop / steps
    assert make_ood_config({"benchmark": "voc", "steps": 900}).train.lr_drops == (600, 800)
    by_epochs = make_ood_config({"benchmark": "voc", "epochs": 9}).train
    assert (by_epochs.steps, by_epochs.lr_drops) == (None, pytest.approx((6, 8)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_steps_on_objects_and_on_none_and_detects(method, precision):
    model = model_of(method, width=8, hidden=16, gan_width=2)
    runtime = Runtime(Machine(device="cpu", precision=precision))
    before = Adversary(model) if method == "gan" else None
    trainer = Trainer(model, config_of(method).train, runtime, before)
    names = set()
    for counts, progress in (((3, 2), 0), ((3, 2), 0.9), ((0, 0), 0.9)):
        batch = batch_of(*counts, size=(24, 32))
        losses = trainer.step([batch], Step(progress=progress))
        assert torch.stack(list(losses.values())).isfinite().all()
        names.add(tuple(losses))
    assert len(names) == 1
    with torch.no_grad(), runtime.autocast():
        for batch in (batch_of(0, 0, size=(24, 32)), batch_of(0, size=(1, 1))):
            found = model.eval().detect(batch)
            assert found.logits.dtype == torch.float32
            assert all(model.compute_score(found, name).isfinite().all() for name in model.scorings)


@pytest.mark.parametrize("method", ["plain", "vos"])
def test_float64_is_saved_with_the_weights_but_never_moves_to_the_device(method):
    model, restored = model_of(method), model_of(method)
    exact = {key: x for key, x in model.state_dict().items() if x.dtype == torch.float64}
    assert {"confidence_cut", "score_cuts"} <= exact.keys()
    for tensor in exact.values():
        tensor.uniform_()
    restored.load_state_dict(model.state_dict())
    moved = restored.to("meta").state_dict()
    torch.testing.assert_close({key: moved[key] for key in exact}, exact, rtol=0, atol=0)
    assert all(buffer.dtype != torch.float64 for buffer in restored.buffers())  # DDP sends those
    without_theta = {key: x for key, x in model.state_dict().items() if key != "confidence_cut"}
    with pytest.raises(RuntimeError, match="Missing.*confidence_cut"):
        model.load_state_dict(without_theta)


# SR-VAE


def test_the_log_kernel():
    structure = StructureEnhancement(2)
    impulse = F.pad(torch.ones(1, 2, 1, 1), (4, 4, 4, 4))
    g = 128 * structure.response(impulse)[0, 1]
    assert g[4].tolist() == g[:, 4].tolist() == [2, 5, 0, -24, -40, -24, 0, 5, 2]
    assert (g.abs().sum(), g.sum(), torch.linalg.matrix_rank(g)) == (368, 0, 5)
    assert torch.equal(structure.kernel.bfloat16().float(), structure.kernel)
    assert not structure.response(torch.full((1, 2, 12, 12), 3.0))[..., 4:-4, 4:-4].any()

    nn.init.normal_(structure.psi.weight)
    x = torch.randn(1, 2, 11, 13)
    response = ndimage.correlate(x.numpy(), g.numpy()[None, None] / 128, mode="constant")
    torch.testing.assert_close(
        structure(x), structure.psi(torch.cat([x, torch.tensor(response)], 1))
    )


def test_it_starts_as_the_plain_detector_and_is_that_with_all_parts_off():
    batch, plain = batch_of(3, 1), model_of("plain")
    bare = model_of("sr_vae", structure=False, recurrent=False, cycle=False)
    losses = []
    for model in (plain, bare):
        torch.manual_seed(1)
        losses.append(model(batch))
    torch.testing.assert_close(*losses, atol=0, rtol=0)
    with torch.no_grad():
        first, second = plain.eval().detect(batch), model_of("sr_vae").eval().detect(batch)
    assert len(first.scores)
    torch.testing.assert_close(first[:5], second[:5])


@pytest.mark.parametrize(
    ("flags", "phi"), [({}, set()), ({"shared_noise": False, "ranking_margin": 0}, {"uncertainty"})]
)
def test_each_loss_reaches_only_its_parts(flags, phi):
    model = model_of("sr_vae", **flags)
    losses = model(batch_of(3, 2))
    assert touched(model, losses["distance"]) == touched(model, losses["cycle"]) == {"generator"}
    detector = {"backbone", "pyramid", "structure", "fc1", "fc2"}
    assert touched(model, losses["uncertainty"]) == detector | {"classifier"} | phi
    assert touched(model, losses["box"]) == detector | {"regressor"}
    assert touched(model, losses["augmented_class"]) == detector | {"classifier", "recurrent"}
    assert touched(model, losses["kl"]) == detector | {"recurrent"}


def test_the_late_losses_wait_for_their_start():
    model = model_of("sr_vae", generator_start=0.5, uncertainty_start=0.7)
    for progress, expected in ((0.49, [0, 0, 0]), (0.5, [1, 1, 0]), (0.7, [1, 1, 1])):
        losses = model(batch_of(2, progress=progress))
        assert [losses[name] > 0 for name in ("distance", "cycle", "uncertainty")] == expected


def test_the_recurrent_vae_follows_equations_3_and_4():
    vae, features = RecurrentVAE(16, 3), torch.rand(5, 16) + 1
    augmented, _, deviation = vae(features)
    assert deviation == pytest.approx(math.exp(-2)) and 0 < (augmented[0] - features).std() < 0.2
    for parameter in vae.parameters():
        nn.init.normal_(parameter, std=0.3)
    torch.manual_seed(1)
    augmented, kl, _ = vae(features)
    torch.manual_seed(1)
    state, expected = features, 0
    for step in range(3):
        sigma = -2 + 2 * vae.phi_sigma(state).tanh()
        state = vae.theta(vae.phi_mu(state) + torch.randn(5, 16) * sigma.exp()).relu()
        torch.testing.assert_close(augmented[step], state)
        expected += stats.entropy(state.detach().softmax(1), features.softmax(1), axis=1).mean() / 3
    assert kl.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("kind", [CycleVAE, SharedNoiseVAE])
def test_huge_features_overflow_nothing_in_16_bits(kind):
    vae, generator = RecurrentVAE(8, 3), kind(8, 1)
    for layer in (vae.phi_sigma, generator.w_sigma):
        nn.init.constant_(layer.weight, 1)
    features = 5000 * torch.rand(2, 8, 6, 6).half()
    with torch.autocast("cpu", torch.float16):
        _, kl, deviation = vae(features[:, :, 0, 0])
        outputs = [kl, *generator([features]), generator.outlier_map(features)]
        outputs.append(StructureEnhancement(8)(features))
    assert deviation <= 1 and all(x.isfinite().all() for x in outputs)


@pytest.mark.parametrize("kind", [CycleVAE, SharedNoiseVAE])
def test_flat_maps_and_no_rois_give_finite_losses_and_gradients(kind):
    generator = kind(4, 1)
    dis, cycle, _ = generator([torch.ones(2, 4, 5, 5), torch.randn(1, 4, 1, 1)])
    (dis + cycle).backward()
    assert dis == 0 and all(p.grad.abs().max() < 100 for p in generator.parameters())
    assert RecurrentVAE(4, 2)(torch.zeros(0, 4))[1] == 0
    assert UncertaintyLoss()(torch.zeros(0), torch.ones(3)) == 0
    assert RankingLoss(2)(torch.zeros(0), torch.zeros(0)) == 0


def test_the_generator_learns_its_distance_and_keeps_the_maps_statistics(monkeypatch):
    monkeypatch.setattr(sr_vae, "LOSS_CELLS", 100)
    generator, scale = CycleVAE(16, 0.8), torch.arange(1, 17)[:, None, None]
    optimizer, history = torch.optim.Adam(generator.parameters(), 1e-2), []
    for _ in range(150):
        dis, cycle, d = generator([maps := torch.randn(2, 16, 12, 15) * scale + 3])
        optimizer.zero_grad(), (dis + cycle).backward(), optimizer.step()
        history.append((d.item(), cycle.item()))
    assert history[0][0] > 1.2 and history[-1][0] == pytest.approx(0.8, abs=0.05)
    assert history[-1][1] < history[0][1] / 2
    outlier = generator.outlier_map(maps)
    moments = [torch.std_mean(x, (2, 3)) for x in (outlier, maps)]
    torch.testing.assert_close(*moments, atol=1e-2, rtol=1e-3)
    distance = ((outlier - maps) / scale).abs().mean() / ((maps - 3) / scale).abs().mean()
    assert distance == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize(
    ("kind", "low", "high"), [(CycleVAE, 0, 0.1), (SharedNoiseVAE, 0.6, 1)], ids=["cell", "shared"]
)
def test_only_shared_noise_outlasts_training_and_pooling(kind, low, high):
    generator = kind(16, 1)
    optimizer = torch.optim.Adam(generator.parameters(), 1e-2)
    for _ in range(60):
        dis, cycle, _ = generator([maps := 5 * torch.randn(8, 16, 8, 8) + 3])
        optimizer.zero_grad(), (dis + cycle).backward(), optimizer.step()
    pooled = torch.stack([generator.outlier_map(maps)[..., :4, :4].mean((2, 3)) for _ in range(20)])
    assert low < pooled.std(0).mean() / 5 < high
    assert pooled.mean() == pytest.approx(3, abs=1)


def test_the_ranking_loss_compares_each_object_with_its_outlier():
    inliers, outliers = torch.tensor([9.0, 1.0]), torch.tensor([7.0, -5.0])
    expected = (math.log(2) + math.log(1 + math.exp(-4))) / 2
    assert RankingLoss(2)(inliers, outliers).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "flags", [{}, {"benchmark": "bdd"}, {"benchmark": "scenes-6+4", "cycle": True}]
)
def test_new_runs_take_shared_noise_and_the_ranking_loss(flags):
    config = config_of("sr_vae", **flags).sr_vae
    assert config.cycle and config.shared_noise and config.ranking_margin


# The trained baselines


def test_the_uncertainty_loss_is_a_mean_over_all_rows():
    loss, scores = UncertaintyLoss(), torch.tensor([3.0, 1.0, 0.5, -2.0])
    sure = loss.phi(scores[:, None])[:, 0].sigmoid()
    torch.testing.assert_close(
        loss(scores[:3], scores[3:]), -(sure[:3].prod() * (1 - sure[3])).log() / 4
    )


def test_queues_are_first_in_first_out_and_a_rare_class_is_left_out():
    outliers, expected = GaussianOutliers(3, 5, 2), [deque(maxlen=5) for _ in range(3)]
    for labels in ([0, 1, 0], [], [0] * 7 + [1], [2, 0, 1]):
        features = torch.randn(len(labels), 2)
        outliers.push(features, torch.tensor(labels, dtype=torch.long))
        for row, label in zip(features.numpy(), labels, strict=True):
            expected[label].append(row)
    means, covariance = outliers.gaussians()
    kept = [np.array(queue) for queue in expected[:2]]
    centred = np.concatenate([rows - rows.mean(0) for rows in kept])
    np.testing.assert_allclose(means, [rows.mean(0) for rows in kept], atol=1e-6)
    np.testing.assert_allclose(covariance, centred.T @ centred / 8 + 1e-4 * np.eye(2), atol=1e-6)
    assert outliers.sample(4).shape == (8, 2)


def test_the_sampling_shortcut_draws_what_10000_samples_do():
    outliers = GaussianOutliers(1, 50, 3)
    outliers.push(torch.randn(50, 3) @ torch.randn(3, 3) + 5, torch.zeros(50, dtype=torch.long))
    (mean,), covariance = outliers.gaussians()
    gaussian = torch.distributions.MultivariateNormal(mean, covariance)
    draws = gaussian.sample((150, 10_000))
    slow, fast = draws[range(150), gaussian.log_prob(draws).argmin(1)], outliers.sample(3000)
    for measure in (gaussian.log_prob, lambda x: x[:, 0], lambda x: x[:, 1] - x[:, 2]):
        assert stats.ks_2samp(measure(slow), measure(fast)).pvalue > 0.01


def test_vos_survives_dead_weights_and_a_singular_covariance():
    model = model_of("vos")
    model.class_weights.data.fill_(-1)
    model.outliers.push(1e4 * torch.rand(3, 128), torch.zeros(3, dtype=torch.long))
    losses = model(batch_of(3, 2))
    assert 0 < losses["uncertainty"] < torch.inf and losses["watch/queued_classes"] == 2
    logits, model.class_weights.data = torch.randn(4, 11), torch.rand(10)
    expected = (model.class_weights * logits[:, :10].exp()).sum(1).log()
    torch.testing.assert_close(model.weighted_score(logits), expected)


def test_generalized_odin_scores_by_cosine_and_spares_its_weights_the_decay():
    model = model_of("generalized_odin")
    optimizer = Trainer(model, config_of("plain").train, Runtime(Machine(device="cpu"))).optimizer
    (spared,) = [group["params"] for group in optimizer.param_groups if not group["weight_decay"]]
    assert len(spared) == 1 and spared[0] is model.classifier.weight
    found = model.eval().detect(batch_of(0))
    cosines = F.cosine_similarity(found.features[:, None], model.classifier.weight[:10], -1)
    torch.testing.assert_close(model.ood_score(found, "generalized_odin"), cosines.amax(1))


def test_the_contrastive_and_uniformity_losses():
    rows = torch.randn(6, 4)
    weights = (F.cosine_similarity(rows[:, None], rows, -1) / 0.5).exp()
    terms = [weights[i, (i + 3) % 6] / (weights[i].sum() - weights[i, i]) for i in range(6)]
    torch.testing.assert_close(
        contrastive_loss(rows[:3], rows[3:]), -torch.stack(terms).log().mean()
    )
    expected = stats.entropy(np.ones((6, 4)), rows.softmax(1), axis=1).mean()
    assert uniformity_loss(rows) == pytest.approx(expected, rel=1e-5)


def test_the_adversary_trains_both_networks_and_not_the_detector():
    model = model_of("gan")
    adversary = Adversary(model)
    before = [parameter.clone() for parameter in adversary.networks.parameters()]
    batches, _ = adversary([batch_of(*[1] * 9), batch_of(1)], Step())
    assert [batch.fakes.shape for batch in batches] == [(2, 3, 100, 100), (1, 3, 100, 100)]
    assert not any(map(torch.equal, before, adversary.networks.parameters()))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert {"backbone", "classifier"} <= touched(model, model(batches[1])["uniformity"])


# The post-hoc scores


def test_the_logit_scores():
    model = model_of("plain").eval()
    with torch.no_grad():
        found = model.detect(batch_of(0))
    logits = torch.tensor([[30.0, 1, 0], [32, 1, 0], [2, 1, 1]])
    exact = np.exp(logits.double().numpy())
    scores = {n: model.compute_score(found._replace(logits=logits), n) for n in model.scorings}
    np.testing.assert_allclose(scores["msp"], exact[:, 0] / exact.sum(1), rtol=1e-15)
    np.testing.assert_allclose(scores["odin"], exact[:, 0] ** 1e-3 / (exact**1e-3).sum(1), 1e-12)
    np.testing.assert_allclose(scores["energy"], np.log(exact.sum(1)), rtol=1e-6)
    assert scores["msp"][0] < scores["msp"][1]  # a tie in 32 bits


def test_mahalanobis_with_a_dead_unit_and_an_unseen_class():
    score, features, labels = (
        ood_scores.Mahalanobis(3, 5),
        torch.rand(40, 5),
        torch.arange(40) % 2 * 2,
    )
    features[:, 3] = 0
    for rows in torch.arange(40).split(7):
        score.update(SimpleNamespace(features=features[rows], logits=F.one_hot(labels[rows], 3)))
    score.finalize()
    x, y, queries = features.double().numpy(), labels.numpy(), torch.rand(6, 5) / 4
    means = {label: x[y == label].mean(0) for label in (0, 2)}
    precision = np.linalg.pinv(np.cov((x - [means[label] for label in y]).T, bias=True))
    expected = [
        max(-(q - mean) @ precision @ (q - mean) / 2 for mean in means.values())
        for q in queries.numpy()
    ]
    np.testing.assert_allclose(score.score(SimpleNamespace(features=queries)), expected, rtol=1e-8)


def test_gram_against_the_matrices_themselves():
    def layers(count):
        return [torch.randn(count, 3, 2, 2), torch.rand(count, 4), torch.rand(count, 2)]

    def detections(layers, labels):
        fields = dict(zip(("pooled", "hidden", "features"), layers, strict=True))
        return SimpleNamespace(**fields, logits=F.one_hot(labels, 3))

    def values(layer):
        a = layer.double().numpy().reshape(len(layer), -1)
        sums = [(a**p @ (a**p).T).sum(1) for p in range(1, 11)]
        return np.concatenate([np.sign(s) * abs(s) ** (1 / p) for p, s in enumerate(sums, 1)])

    def deviations(rows, row, label):
        for index, layer in enumerate(rows):
            seen = [
                values(x) for x, y in zip(fitted[index], labels, strict=True) if label in (y, 2)
            ]
            low, high, v = np.min(seen, 0), np.max(seen, 0), values(layer[row])
            yield sum(
                (lo - x) / (abs(lo) + 1e-6) if x < lo else max(x - hi, 0) / (abs(hi) + 1e-6)
                for x, lo, hi in zip(v, low, high, strict=True)
            )

    gram, fitted, rest, queries = ood_scores.Gram(3, [3, 4, 2]), layers(8), layers(4), layers(3)
    gram.update(detections(fitted, labels := torch.arange(8) % 2))
    gram.finalize()
    gram.weigh_layers(gram.deviations(detections(rest, labels[:4])))
    usual = np.mean([list(deviations(rest, row, row % 2)) for row in range(4)], 0)
    expected = [-(list(deviations(queries, row, row)) / usual).sum() for row in range(3)]
    np.testing.assert_allclose(
        gram.score(detections(queries, torch.arange(3))), expected, rtol=1e-8
    )


def test_safe_pools_the_four_shortcuts_and_attacks_by_one_step(monkeypatch):
    model = model_of("plain", backbone="resnet50").eval()
    batch, intermediates, box = batch_of(2), [], torch.tensor([[0.0, 32, 0, 96, 64]])
    with torch.no_grad():
        stages = model.backbone_maps(batch, intermediates)
        body = model.backbone.body
        stem = body.maxpool(body.bn1(body.conv1(model.normalize(batch))).relu())
        inputs = zip(model.backbone.stages, [stem, *stages[:3]], strict=True)
        shortcuts = [stage[0].downsample(x) for stage, x in inputs]
        expected = torch.cat([x[..., x.shape[3] // 3 :].mean((2, 3)) for x in shortcuts], 1)
        torch.testing.assert_close(
            model.safe.features(intermediates, box), expected, atol=1e-4, rtol=1e-4
        )
    assert expected.shape == (1, 3840)

    model, seen = model_of("plain").eval(), []
    model.normalize.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].images))
    with torch.no_grad():
        ood_scores.attacked_intermediates(model, batch)
    change = (seen[-1] - batch.images).detach()
    assert change.abs().max() == change.abs().median() == 8 and 0 <= seen[-1].min() < 1
    assert seen[-1].max() == 255


def test_safe_learns_to_score_clean_features_higher():
    safe, clean = ood_scores.SAFE([(32, 8)]), 100 * torch.randn(4000, 32)
    safe.fit(clean, clean + 150)
    fresh = 100 * torch.randn(200, 32)
    assert safe(fresh).quantile(0.05) > safe(fresh + 150).quantile(0.95)


def test_distance_reads_the_backbones_last_map_in_the_box():
    model = model_of("plain").eval()
    with torch.no_grad():
        found = model.detect(batch_of(0))._replace(rois=torch.tensor([[0.0, 4, 4, 84, 84]]))
    mean = found.backbone_maps[-1][:, :, 2:9, 2:9].mean((2, 3))
    torch.testing.assert_close(model.distance.embeddings(found), mean / mean.norm())


def test_a_short_side_scales_the_counts_of_boxes():
    config = make_ood_config({"benchmark": "voc", "short_side": 400})
    assert config.model == replace(config.model, per_level=500, proposals=250, region_samples=128)


@pytest.mark.parametrize("size", [1, 4, 7])
def test_roi_align_and_its_gradient_are_torchvisions(size):
    features = torch.randn(2, 5, 9, 23, requires_grad=True)
    corners = (120 * torch.rand(200, 2, 2) - 15).sort(1).values.flatten(1)
    corners[0] = 8  # and many lie partly or wholly outside the map
    rois, grad = (
        torch.cat([torch.randint(2, (200, 1)), corners], 1),
        torch.randn(200, 5, size, size),
    )
    both = ours_roi_align(features, rois, size, 4), roi_align(features, rois, size, 1 / 4, 0, True)
    found, expected = ((x, torch.autograd.grad(x, features, grad)) for x in both)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
