"""The parts of `--preset laptop`: DINOv2, its cache, dense queries and Muon."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torchvision.ops import batched_nms

import predict
from datasets.loader import GroupedBatchSampler, collate, load_step
from datasets.scenes.cache import CLASSES, read_scenes
from datasets.transforms import Example, for_inference
from engine.build import build_model
from engine.config.open_world_presets import make_config
from engine.config.presets import LAPTOP_IMAGES
from engine.feature_cache import FeatureCache
from engine.muon import Muon, orthogonalised
from models.criterion import relative_targets
from models.novelty import ClassDistance, box_embedding, context_embedding
from tests.conftest import QUICK, ood, open_world, read, same_weights, write_noise
from tests.test_export import assert_loads_as, write
from util.box_ops import nms_topk
from util.files import cache_folder
from util.images import read_image

LAPTOP = ["--benchmark=scenes", "--preset=laptop", "--backbone-weights=none", "--short-side=56"]


def test_the_cache_keeps_its_budget_and_mends_a_cut_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path))
    network, computed = torch.nn.Linear(2, 2), []

    def fetch(cache, key):
        return cache(key, lambda: computed.append(key) or torch.full((1000,), 1 / 3))

    cache = FeatureCache(network, "fp32", 5e-6)  # room for two
    values = [fetch(cache, key) for key in "abcabc"]
    assert computed == [*"abcc"] and all(torch.equal(value, values[0]) for value in values)
    later = FeatureCache(network, "fp32", 5e-6)
    fetch(later, "a"), fetch(later, "d")  # b makes way
    assert sorted(path.stem[-1] for path in tmp_path.rglob("*.npy")) == ["a", "d"]
    next(tmp_path.rglob("*a.npy")).write_bytes(b"\x93NUM")
    assert torch.equal(fetch(later, "a"), values[0])
    fetch(FeatureCache(torch.nn.Linear(2, 2), "fp32", 1), "d")  # other weights
    assert computed == [*"abccdad"]


def test_views_repeat_across_seeds_and_the_first_is_the_test_image():
    (sample,) = read_scenes("train", 1)
    samplers = [GroupedBatchSampler([sample], LAPTOP_IMAGES, 1, 1, seed) for seed in (1, 2)]
    first, second = (
        {load_step(sampler.batch_specs(n))[0].images.numpy().tobytes() for n in range(40)}
        for sampler in samplers
    )
    assert first == second and len(first) == LAPTOP_IMAGES.views
    assert for_inference(read_image(sample.path), sample, LAPTOP_IMAGES).pixels.tobytes() in first


@pytest.mark.usefixtures("shallow_dinov2")
def test_both_dense_heads_learn_to_put_their_first_queries_on_the_objects():
    torch.manual_seed(0)
    model = build_model(make_config({"benchmark": "scenes", "preset": "laptop"}, 1), CLASSES, 1)
    patches = torch.randn(2, 768, 10, 10)
    model.backbone.body.forward = lambda pixels, sizes: patches[: len(pixels)]
    boxes, pixels = (
        np.array([[4, 4, 90, 74], [90, 80, 120, 106]]),
        np.zeros((140, 140, 3), np.uint8),
    )
    empty = Example(pixels, boxes[:0], np.zeros(0, int))
    batch = collate([Example(pixels[:112, :126], boxes, np.array([2, CLASSES.unknown])), empty])
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
    for _ in range(80):
        sum(model(batch).values()).backward()
        optimizer.step(), optimizer.zero_grad()
    assert all(loss.isfinite() for loss in model(collate([empty])).values())
    anchors = model.eval().decode_dense(batch, [])[3].anchors[0, [0, 160]]
    torch.testing.assert_close(anchors, relative_targets(batch).boxes[0], atol=0.06, rtol=0)


def test_nms_topk_is_nms_within_each_group():
    torch.manual_seed(0)
    corners, scores, groups = (
        torch.rand(80, 2, 2).sort(1).values.flatten(1),
        torch.rand(80),
        torch.randint(2, (80,)),
    )
    rows, kept = nms_topk(corners[None], scores[None], 0.4, 80, groups[None])
    expected = batched_nms(corners, scores, groups, 0.4)
    assert rows[kept > 0].tolist() == expected.tolist() and len(expected) < 70


def test_a_row_of_overlapping_boxes_keeps_every_second_one():
    row = torch.tensor([[2.0 * n, 0, 2 * n + 10, 10] for n in range(9)])
    rows, kept = nms_topk(row[None], torch.linspace(0.9, 0.1, 9)[None], 0.5, 9)
    assert rows[kept > 0].tolist() == [0, 2, 4, 6, 8]


def test_embeddings_and_distances_by_hand():
    torch.manual_seed(0)
    features, unit = torch.randn(30, 40, 6), lambda x: (x / x.norm())[None]
    box = torch.tensor([[8.5, 9.5, 18.5, 19.5]])
    torch.testing.assert_close(
        box_embedding(features, box), unit(features[11:18, 10:17].sum((0, 1)))
    )
    ring = features[8:22, 7:21].sum((0, 1)) - features[10:20, 9:19].sum((0, 1))
    torch.testing.assert_close(context_embedding(features, box + 0.5), unit(ring))

    points, labels = 50 * torch.randn(600, 6) @ torch.randn(6, 6), torch.arange(600) % 2
    (distance := ClassDistance(3, 6)).fit(points + 90 * labels[:, None], labels)
    offsets = points - torch.stack([points[labels == n].mean(0) for n in (0, 1)])[labels]
    covariance = offsets.T @ offsets / 600
    covariance += 0.11 * covariance.trace() / 6 * torch.eye(6)
    expected = np.log(cdist(points[:9], distance.means[:2], "mahalanobis", VI=covariance.inverse()))
    found = distance(points[:9])
    assert (found + distance.usual)[:, :2].numpy() == pytest.approx(expected, abs=1e-3)
    assert distance(points)[labels == 0, 0].mean().abs() < 0.1 and (found[:, 2] == 3).all()


def test_muon_orthogonalises_hidden_weights_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    matrix = torch.randn(30, 90)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalised(matrix[None])[0] @ right.T
    torch.testing.assert_close(inner, torch.eye(30), atol=0.35, rtol=0)
    hidden, bias, twin = (torch.nn.Parameter(torch.zeros(s)) for s in ((90, 30, 1, 1), 30, 30))
    hidden.grad, bias.grad, twin.grad = matrix.T[..., None, None], matrix[:, 0], matrix[:, 0]
    Muon([{"params": [hidden, bias]}], lr=0.1).step(), torch.optim.AdamW([twin], 0.1).step()
    assert torch.allclose(bias, twin)
    direction = -orthogonalised(matrix[None])[0].T * 0.1 * 0.2 * 90**0.5
    torch.testing.assert_close(hidden[..., 0, 0], direction, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("shallow_dinov2")
def test_the_cache_changes_no_weight_and_the_run_exports(tmp_path):
    for name, gigabytes in (("cached", 1), ("computed", 0)):
        open_world(*LAPTOP, *QUICK, "--feature-cache", gigabytes, "--output", tmp_path / name)
    assert same_weights(tmp_path / "cached/task1", tmp_path / "computed/task1")
    write(tmp_path / "cached/task1", tmp_path / "model.onnx")
    for size in ((84, 56), (112, 154)):
        assert_loads_as(tmp_path / "model.onnx", tmp_path / "cached/task1", size)


@pytest.mark.usefixtures("shallow_dinov2", "no_figures")
def test_only_discovery_stores_features_of_a_users_images_and_a_flag_stops_it(tmp_path):
    open_world(*LAPTOP, "--max-images=4", "--max-steps=1", "--output", tmp_path)
    write_noise(tmp_path / "photo.png", np.random.default_rng(7))
    before = set(cache_folder().glob("features-*/*.npy"))

    def stored_by(*flags):
        paths = [f"--checkpoint={tmp_path / 'task1'}", f"--output={tmp_path / 'found'}"]
        predict.main([*paths, *flags, str(tmp_path / "photo.png")])
        return set(cache_folder().glob("features-*/*.npy")) - before

    assert not stored_by() and not stored_by("--discover", "--feature-cache=0")
    assert len(stored_by("--discover")) == 1


@pytest.mark.parametrize("flags", [["--method=plain"], ["--fine-tune"]])
@pytest.mark.usefixtures("shallow_dinov2")
def test_the_ood_program_takes_the_same_backbone(tmp_path, flags):
    ood(*LAPTOP, *flags, "--max-images=4", "--steps=3", "--output", tmp_path)
    assert read(tmp_path / "metrics.json")["map"] >= 0
