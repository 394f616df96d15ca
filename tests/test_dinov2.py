"""Our DINOv2 against timm's."""

import subprocess
import sys

import pytest
import timm
import torch

from models.dinov2 import SIZES, PatchFeatures, timm_name
from tests.conftest import ROOT


def ours_and_timms(name, monkeypatch):
    """Returns both with the same random weights, and two blocks."""
    size = name.split("_")[1]
    width, depth, heads = SIZES[size]
    with torch.device("meta"):
        assert len(timm.create_model(timm_name(name)).blocks) == depth
    monkeypatch.setitem(SIZES, size, (width, 2, heads))
    torch.manual_seed(0)
    plain = timm.create_model(timm_name(name), dynamic_img_size=True, depth=2, init_values=1.0)
    for parameter in plain.requires_grad_(False).parameters():  # so that no two of them are equal
        parameter += 0.01 * torch.randn_like(parameter)
    ours = PatchFeatures(name, False)
    ours.vit.load_state_dict(plain.state_dict())
    return ours.eval(), plain.eval()


def patch_maps(plain, pixels):
    return torch.cat(plain.forward_intermediates(pixels, norm=True, intermediates_only=True), 1)


@torch.no_grad()
def test_patch_features_equal_timms_alone_and_beside_a_larger_image(monkeypatch):
    ours, plain = ours_and_timms("dinov2_small", monkeypatch)
    pixels = torch.randn(2, 3, 280, 294)
    maps = ours(pixels, [[294, 280], [42, 28]])
    for patches, image in ((maps[:1], pixels[:1]), (maps[1:, :, :2, :3], pixels[1:, :, :28, :42])):
        torch.testing.assert_close(patches, patch_maps(plain, image), atol=1e-4, rtol=0)
    assert not maps[1, :, 2:].any() and not maps[1, :, :, 3:].any()


@torch.no_grad()
def test_features_follow_a_change_of_precision_and_of_weights(monkeypatch):
    ours, plain = ours_and_timms("dinov2_small", monkeypatch)
    pixels = torch.randn(1, 3, 280, 294)
    expected = patch_maps(plain, pixels)
    with torch.autocast("cpu", torch.bfloat16):
        assert 1e-4 < (ours(pixels, None) - expected).abs().mean() < 0.02
    torch.testing.assert_close(ours(pixels, None), expected, atol=1e-4, rtol=0)
    plain.blocks[0].mlp.fc1.weight.neg_()
    ours.vit.load_state_dict(plain.state_dict())
    torch.testing.assert_close(ours(pixels, None), patch_maps(plain, pixels), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["dinov2_small", "dinov2_base_reg", "dinov2_giant"])
@torch.no_grad()
def test_each_kind_has_timms_weights_in_order_and_its_tokens(name, monkeypatch):
    ours, plain = ours_and_timms(name, monkeypatch)
    assert list(ours.vit.state_dict()) == list(plain.state_dict())  # the cache's key hashes them
    pixels = torch.randn(2, 3, 42, 56)
    torch.testing.assert_close(ours(pixels, None), patch_maps(plain, pixels), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.vit(pixels), plain(pixels), atol=1e-4, rtol=0)


def test_building_it_imports_none_of_the_libraries_that_take_seconds():
    code = (
        "import sys, engine.build, engine.runtime, models.backbone;"
        "models.backbone.build_backbone('dinov2_small', 32);"
        "print(*{'timm', 'torchvision', 'torch._dynamo'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip()
