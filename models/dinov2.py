"""DINOv2 (Oquab et al., 2024), through timm. It learnt from 142 million images without labels."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from models.layers import Linear, attention

PATCH = 14

Sizes = list[list[int]] | None  # of padded images: each one's own width and height
Cache = Callable[[str, Callable[[], Tensor]], Tensor]  # by key, and how to compute what it lacks


def timm_name(backbone: str) -> str:
    return f"vit_{backbone.removeprefix('dinov2_')}_patch14_dinov2"


class SelfAttention(nn.Module):
    """timm's layer, with our faster product."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = layer.qkv, layer.proj, layer.num_heads

    def forward(self, x: Tensor, **masks: object) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        output: Tensor = self.proj(attention(query, key, value).transpose(1, 2).flatten(2))
        return output


class PatchFeatures(nn.Module):
    """The patches of the middle layer and of the last, side by side."""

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
        depth = len(self.vit.blocks)
        layers = self.vit.forward_intermediates(
            pixels, [depth // 2 - 1, depth - 1], True, norm=True, intermediates_only=True
        )
        return torch.cat([patches.permute(0, 2, 3, 1) for patches, _ in layers], -1)

    def _of_one_image(self, pixels: Tensor) -> Tensor:
        if self.cache is None or pixels.requires_grad:
            return self.compute(pixels[None])[0]
        state = hashlib.sha256(pixels.permute(1, 2, 0).contiguous().numpy().data)
        key = f"{state.hexdigest()[:32]}-{pixels.shape[2]}"
        return self.cache(key, lambda: self.compute(pixels[None])[0])

    def forward(self, pixels: Tensor, sizes: Sizes) -> Tensor:
        """(B, 2·width, h, w). With `sizes`, no image attends to its padding."""
        if sizes is None and self.cache is None:
            return self.compute(pixels).permute(0, 3, 1, 2)
        height, width = (side // PATCH for side in pixels.shape[2:])
        kind = pixels.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else pixels.dtype
        maps = pixels.new_empty(len(pixels), height, width, 2 * self.width, dtype=dtype)
        for index in range(len(pixels)):
            columns, rows = (
                (-(-side // PATCH) for side in sizes[index]) if sizes else (width, height)
            )
            own = pixels[index, :, : rows * PATCH, : columns * PATCH]
            maps[index, :rows, :columns] = self._of_one_image(own)
            maps[index, rows:] = maps[index, :, columns:] = 0
        return maps.permute(0, 3, 1, 2)
