"""Loading DINOv2's weights as `transformers` saves them."""

import pytest
import torch
import transformers

from models.backbone import build_backbone
from models.pretrained import load_pretrained
from util.errors import UserError

pytestmark = pytest.mark.usefixtures("shallow_dinov2")


@pytest.mark.parametrize(
    ("kind", "name", "other"),
    [
        ("dinov2", "dinov2_small", "dinov2_small_reg"),
        ("dinov2_with_registers", "dinov2_small_reg", "resnet18"),
    ],
)
@torch.no_grad()
def test_the_backbone_gives_transformers_features(kind, name, other, tmp_path):
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, **sizes)
    reference = transformers.AutoModel.from_config(config).eval()
    for parameter in reference.parameters():  # so that no two of them are equal
        parameter += 0.02 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path)

    backbone, pixels = build_backbone(name, 32).eval(), torch.randn(1, 3, 518, 518)
    load_pretrained(backbone, str(tmp_path), "--backbone-weights")
    found = backbone.pretrained_features(pixels).flatten(2).mT
    expected = reference(pixels).last_hidden_state[:, -(37**2) :]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=f"add --backbone {name}$"):
        load_pretrained(build_backbone(other, 32), str(tmp_path), "--backbone-weights")
