"""Runs DINOv2 (Oquab et al., 2024), which learnt from 142 million unlabelled images, by timm."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from models.layers import Linear, attention

PATCH = 14
SIZES_BY_WIDTH = {384: "small", 768: "base", 1024: "large", 1536: "giant"}

Sizes = list[list[int]] | None  # each padded image's width and height before padding
Cache = Callable[[str, Callable[[], Tensor]], Tensor]  # takes a key, and what computes its tensor


def timm_name(backbone: str) -> str:
    """Returns timm's name for a backbone such as dinov2_small, or dinov2_small_reg."""
    size = backbone.split("_")[1]
    registers = "_reg4" if backbone.endswith("_reg") else ""
    return f"vit_{size}_patch14{registers}_dinov2"


def backbone_name(width: int, has_registers: bool) -> str | None:
    """Returns our name for the DINOv2 of this width, or None if there is none."""
    if width not in SIZES_BY_WIDTH:
        return None
    return f"dinov2_{SIZES_BY_WIDTH[width]}" + ("_reg" if has_registers else "")


class SelfAttention(nn.Module):
    """Runs timm's attention layer through our `attention`, which is faster on a CPU."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = layer.qkv, layer.proj, layer.num_heads

    def forward(self, x: Tensor, **masks: object) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        output: Tensor = self.proj(attention(query, key, value).transpose(1, 2).flatten(2))
        return output


class PatchFeatures(nn.Module):
    """Returns the patch tokens of the middle layer and of the last, concatenated."""

    def __init__(self, backbone: str, fine_tune: bool) -> None:
        from timm import create_model  # slow to import

        super().__init__()
        self.vit: Any = create_model(timm_name(backbone), dynamic_img_size=True)
        self.requires_grad_(fine_tune)
        self.fine_tune, self.width = fine_tune, self.vit.embed_dim
        self.cache: Cache | None = None
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.__class__ = Linear
        for block in self.vit.blocks:
            block.attn = SelfAttention(block.attn)

    def compute(self, pixels: Tensor) -> Tensor:
        """Returns the features of (B, 3, H, W) pixels as (B, h, w, 2·width), without the cache."""
        depth = len(self.vit.blocks)
        layers = self.vit.forward_intermediates(
            pixels,
            indices=[depth // 2 - 1, depth - 1],
            return_prefix_tokens=True,
            norm=True,
            intermediates_only=True,
        )
        return torch.cat([patches.permute(0, 2, 3, 1) for patches, _ in layers], -1)

    def _of_one_image(self, pixels: Tensor) -> Tensor:
        if self.cache is None or pixels.requires_grad:
            return self.compute(pixels[None])[0]
        checksum = hashlib.sha256(pixels.permute(1, 2, 0).contiguous().numpy().data)
        key = f"{checksum.hexdigest()[:32]}-{pixels.shape[2]}"
        return self.cache(key, lambda: self.compute(pixels[None])[0])

    def forward(self, pixels: Tensor, sizes: Sizes) -> Tensor:
        """Returns (B, 2·width, h, w) features. With `sizes`, no image attends to its padding."""
        if sizes is None and self.cache is None:
            return self.compute(pixels).permute(0, 3, 1, 2)
        height, width = (side // PATCH for side in pixels.shape[2:])
        dtype = pixels.dtype
        if torch.is_autocast_enabled(pixels.device.type):
            dtype = torch.get_autocast_dtype(pixels.device.type)
        maps = pixels.new_empty(len(pixels), height, width, 2 * self.width, dtype=dtype)
        for index in range(len(pixels)):
            columns, rows = width, height
            if sizes:
                columns, rows = (math.ceil(side / PATCH) for side in sizes[index])
            unpadded = pixels[index, :, : rows * PATCH, : columns * PATCH]
            maps[index, :rows, :columns] = self._of_one_image(unpadded)
            maps[index, rows:] = maps[index, :, columns:] = 0
        return maps.permute(0, 3, 1, 2)
