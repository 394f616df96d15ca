"""Filling a backbone from published weights, or from the user's file."""

from pathlib import Path

import torch
from torch import Tensor, nn

from models.backbone import Backbone, Dinov2, ResNet
from models.dinov2 import timm_name
from util.errors import UserError, first_line

DINO_URL = "https://dl.fbaipublicfiles.com/dino/dino_resnet50_pretrain/dino_resnet50_pretrain.pth"


def _fetch(source: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    if source == "dino":
        return torch.hub.load_state_dict_from_url(DINO_URL, map_location="cpu", weights_only=True)
    path = Path(source)
    if not path.exists() and path.suffix not in (".pth", ".pt", ".bin", ".safetensors"):
        path = Path(hf_hub_download(source, "model.safetensors"))
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def load_pretrained(backbone: Backbone, source: str, flag: str) -> None:
    """Fill it from weights under torchvision's or timm's names. `flag` is what chose them."""
    if source.lower() == "none":
        return
    network: nn.Module = backbone.body if isinstance(backbone, ResNet) else backbone
    if isinstance(backbone, Dinov2):
        network = backbone.body.vit
        source = f"timm/{timm_name(backbone.name)}.lvd142m" if source == "dino" else source
    try:
        weights = _fetch(source)
    except Exception as error:  # the hub, the network and two file formats each have their own
        raise UserError(
            f"cannot get the backbone weights {source} ({first_line(error)}); pass {flag} "
            "with a hub name, a file, or none"
        ) from error
    weights = {key: value for key, value in weights.items() if not key.startswith("fc.")}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"{source} holds weights of another network than this backbone; pass {flag} with "
            "weights of the same network under torchvision's or timm's names, or none"
        ) from error
