"""The parts of `--preset laptop`: DINOv2, its cache, dense queries, segments and Muon."""

import numpy as np
import pytest
import timm
import torch

from datasets.loader import TrainingSteps, collate, load_step
from datasets.scenes import CLASSES, read_scenes
from datasets.transforms import Example, for_inference
from engine.build import build_model
from engine.feature_cache import FeatureCache
from engine.muon import Muon, orthogonalised
from engine.presets import LAPTOP_IMAGES, make_config
from models.criterion import relative_targets
from models.dinov2 import PatchFeatures
from models.segments import object_segments
from tests.conftest import QUICK, ood, open_world, read, same_weights
from tests.test_export import compare
from util.boxes import iou
from util.images import read_image

LAPTOP = ["--benchmark=scenes", "--preset=laptop", "--backbone-weights=none", "--short-side=56"]


@torch.no_grad()
def test_patch_features_equal_timms_alone_and_beside_a_larger_image():
    ours = PatchFeatures("dinov2_small", False).eval()
    plain = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True).eval()
    for block in ours.vit.blocks:
        block.ls1.gamma.fill_(1)  # or attention would add next to nothing
    plain.load_state_dict(ours.vit.state_dict())
    pixels = torch.randn(2, 3, 280, 294)
    maps = ours(pixels, torch.tensor([[294, 280], [42, 28]]))
    for own, image in ((maps[:1], pixels[:1]), (maps[1:, :, :2, :3], pixels[1:, :, :28, :42])):
        layers = plain.forward_intermediates(image, [5, 11], norm=True, intermediates_only=True)
        torch.testing.assert_close(own, torch.cat(layers, 1), atol=1e-4, rtol=0)
    assert not maps[1, :, 2:].any() and not maps[1, :, :, 3:].any()


def test_the_cache_keeps_its_budget_and_mends_a_cut_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDSPOT_CACHE", str(tmp_path))
    network, computed = torch.nn.Linear(2, 2), []

    def fetch(cache, key):
        return cache(key, lambda: computed.append(key) or torch.full((1000,), 1 / 3))

    cache = FeatureCache(network, "fp32", 5e-6)  # room for two
    values = [fetch(cache, key) for key in "abcabc"]
    assert computed == [*"abcc"] and all(torch.equal(own, values[0]) for own in values)
    later = FeatureCache(network, "fp32", 5e-6)
    fetch(later, "a"), fetch(later, "d")  # b makes way
    assert sorted(path.stem[-1] for path in tmp_path.rglob("*.npy")) == ["a", "d"]
    next(tmp_path.rglob("*a.npy")).write_bytes(b"\x93NUM")
    assert torch.equal(fetch(later, "a"), values[0])
    fetch(FeatureCache(torch.nn.Linear(2, 2), "fp32", 1), "d")  # other weights
    assert computed == [*"abccdad"]


def test_views_repeat_across_seeds_and_the_first_is_the_test_image():
    (sample,) = read_scenes("train", 1)
    steps = [TrainingSteps([sample], LAPTOP_IMAGES, 1, 1, seed) for seed in (1, 2)]
    first, second = (
        {load_step(own.orders(n))[0].images.numpy().tobytes() for n in range(40)} for own in steps
    )
    assert first == second and len(first) == LAPTOP_IMAGES.views
    assert for_inference(read_image(sample.path), sample, LAPTOP_IMAGES).pixels.tobytes() in first


def test_a_dense_head_learns_to_put_its_first_queries_on_the_objects():
    torch.manual_seed(0)
    config = make_config({"benchmark": "scenes", "dense_queries": True, "queries": 200}, 1)
    model = build_model(config, CLASSES, 1)
    boxes = np.array([[4, 4, 30, 24], [40, 20, 60, 46]])
    pixels = np.random.default_rng(0).integers(0, 255, (96, 80, 3), np.uint8)
    empty = Example(pixels, boxes[:0], np.zeros(0, int))
    batch = collate([Example(pixels[:48, :64], boxes, np.array([2, CLASSES.unknown])), empty])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(60):
        cells = model.decode(batch)[2]
        sum(model.dense.losses(cells, relative_targets(batch), 2, config.loss).values()).backward()
        optimizer.step(), optimizer.zero_grad()
    anchors = model.dense.queries(cells, 200)[1][0, :2]
    ordered = anchors[anchors[:, 0].argsort()]
    torch.testing.assert_close(ordered, relative_targets(batch).boxes[0], atol=0.05, rtol=0)
    assert all(loss.isfinite() for loss in model(collate([empty])).values())


def test_the_best_segment_is_the_patch_that_stands_out():
    rng = np.random.default_rng(0)
    features = rng.normal(size=64) + 0.2 * rng.normal(size=(20, 30, 64))
    features[4:12, 6:15] += 2 * rng.normal(size=64)
    boxes, scores = object_segments(features.astype(np.float32))
    assert iou(boxes[0], np.array([6 / 30, 4 / 20, 15 / 30, 12 / 20])) > 0.99 and scores[0] > 0.5
    assert len(object_segments(np.zeros((1, 2, 64), np.float32))[0]) == 0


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


def test_the_cache_changes_no_weight_and_the_run_exports(tmp_path):
    for name, gigabytes in (("cached", 1), ("computed", 0)):
        open_world(*LAPTOP, *QUICK, "--feature-cache", gigabytes, "--output", tmp_path / name)
    assert same_weights(tmp_path / "cached/task1", tmp_path / "computed/task1")
    assert read(tmp_path / "cached/task1/metrics.json")["training"]["cue"] == "features"
    compare(tmp_path / "cached/task1", tmp_path / "model.onnx", [(84, 56), (112, 154)])


@pytest.mark.parametrize("flags", [["--method=plain"], ["--fine-tune"]])
def test_the_ood_program_takes_the_same_backbone(tmp_path, flags):
    ood(*LAPTOP, *flags, "--max-images=4", "--steps=3", "--output", tmp_path)
    assert read(tmp_path / "metrics.json")["map"] >= 0
