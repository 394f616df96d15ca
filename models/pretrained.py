"""Fills a backbone with published weights, or with those of a user's file."""

import re
from pathlib import Path

import torch
from torch import Tensor

from models.backbone import Backbone, Dinov2, ResNet
from models.dinov2 import backbone_name, timm_name
from util.errors import UserError, first_line

Weights = dict[str, Tensor]

DINO_URL = "https://dl.fbaipublicfiles.com/dino/dino_resnet50_pretrain/dino_resnet50_pretrain.pth"
FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")
TRANSFORMERS_TO_META = (  # DINOv2's names
    (r"^embeddings\.", ""),
    (r"^patch_embeddings\.projection", "patch_embed.proj"),
    (r"^position_embeddings", "pos_embed"),
    (r"^encoder\.layer", "blocks"),
    (r"^layernorm", "norm"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"mlp\.weights_in", "mlp.w12"),
    (r"mlp\.weights_out", "mlp.w3"),
)


def _fetch(source: str) -> Weights:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    if source == "dino":
        return torch.hub.load_state_dict_from_url(DINO_URL, map_location="cpu", weights_only=True)
    path = Path(source)
    if path.is_dir():  # as save_pretrained writes it
        path /= "model.safetensors"
    elif not path.exists() and path.suffix not in FILE_SUFFIXES:
        path = Path(hf_hub_download(source, "model.safetensors"))
    if path.suffix == ".safetensors":
        return load_file(path)
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def _with_meta_names(weights: Weights) -> Weights:
    """Returns `transformers`' DINOv2 weights under Meta's names, with one matrix for q, k, v."""
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in TRANSFORMERS_TO_META:
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def _with_timm_names(weights: Weights) -> Weights:
    """Returns DINOv2's weights as timm names them, from its names, Meta's or `transformers`'."""
    if "embeddings.mask_token" in weights:
        weights = _with_meta_names(weights)
    weights = {k.replace(".w12.", ".fc1.").replace(".w3.", ".fc2."): v for k, v in weights.items()}
    weights.pop("mask_token", None)
    if "register_tokens" in weights:
        positions = weights["pos_embed"]
        weights["reg_token"] = weights.pop("register_tokens")
        weights["pos_embed"] = positions[:, 1:]
        weights["cls_token"] = weights["cls_token"] + positions[:, :1]
    return weights


def _dinov2_in(weights: Weights) -> str | None:
    """Returns the name of the DINOv2 backbone that these weights are for, if they are for one."""
    names = {key.removeprefix("embeddings."): key for key in weights}
    if "cls_token" not in names or not any(re.search(r"\.(ls|layer_scale)1", key) for key in names):
        return None
    has_registers = "reg_token" in names or "register_tokens" in names
    return backbone_name(weights[names["cls_token"]].shape[-1], has_registers)


def load_pretrained(backbone: Backbone, source: str, flag: str) -> None:
    """Fills a backbone from a hub name, a file or "dino". Errors name `flag`, which chose it."""
    if source.lower() == "none":
        return
    if source == "dino" and isinstance(backbone, Dinov2):
        source = f"timm/{timm_name(backbone.name)}.lvd142m"
    try:
        weights = _fetch(source)
    except Exception as error:  # the hub, the network and two file formats each have their own
        raise UserError(
            f"cannot get the backbone weights {source} ({first_line(error)}); pass {flag} "
            "with a hub name, a file, or none"
        ) from error
    fitting = _dinov2_in(weights)
    if fitting and fitting != getattr(backbone, "name", None):
        raise UserError(
            f"{source} holds weights of another network than this backbone; add "
            f"{flag.removesuffix('-weights')} {fitting}"
        )
    try:
        if isinstance(backbone, Dinov2):
            backbone.body.vit.load_state_dict(_with_timm_names(weights))
        else:
            network = backbone.body if isinstance(backbone, ResNet) else backbone
            network.load_state_dict({k: v for k, v in weights.items() if not k.startswith("fc.")})
    except (RuntimeError, KeyError) as error:
        raise UserError(
            f"{source} holds weights of another network than this backbone; pass {flag} with "
            "weights of the same network under torchvision's or timm's names, or none"
        ) from error
