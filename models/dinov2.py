"""Runs DINOv2 (Oquab et al., 2024), which learnt from 142 million unlabelled images."""

import hashlib
import math
from collections.abc import Callable

from torch import Tensor, nn

from models.layers import product_dtype
from models.vit import PATCH, VisionTransformer

SIZES = {  # width, depth, heads
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "giant": (1536, 40, 24),
}
REGISTERS = 4

Sizes = list[list[int]] | None  # each padded image's width and height before padding
Cache = Callable[[str, Callable[[], Tensor]], Tensor]  # takes a key, and what computes its tensor


def timm_name(backbone: str) -> str:
    """Returns timm's name for a backbone such as dinov2_small, or dinov2_small_reg."""
    size = backbone.split("_")[1]
    registers = "_reg4" if backbone.endswith("_reg") else ""
    return f"vit_{size}_patch14{registers}_dinov2"


def backbone_name(width: int, has_registers: bool) -> str | None:
    """Returns our name for the DINOv2 of this width, or None if there is none."""
    suffix = "_reg" if has_registers else ""
    return next((f"dinov2_{name}{suffix}" for name in SIZES if SIZES[name][0] == width), None)


class PatchFeatures(nn.Module):
    """Returns the patch tokens of the middle layer and of the last, concatenated."""

    def __init__(self, backbone: str, fine_tune: bool) -> None:
        super().__init__()
        self.width, depth, heads = SIZES[backbone.split("_")[1]]
        registers = REGISTERS if backbone.endswith("_reg") else 0
        self.vit = VisionTransformer(self.width, depth, heads, registers).requires_grad_(fine_tune)
        self.fine_tune = fine_tune
        self.cache: Cache | None = None

    def compute(self, pixels: Tensor) -> Tensor:
        """Returns the features of (B, 3, H, W) pixels as (B, h, w, 2·width), without the cache."""
        return self.vit.patch_maps(pixels)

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
        dtype = product_dtype(pixels)
        maps = pixels.new_empty(len(pixels), height, width, 2 * self.width, dtype=dtype)
        for index in range(len(pixels)):
            columns, rows = width, height
            if sizes:
                columns, rows = (math.ceil(side / PATCH) for side in sizes[index])
            unpadded = pixels[index, :, : rows * PATCH, : columns * PATCH]
            maps[index, :rows, :columns] = self._of_one_image(unpadded)
            maps[index, rows:] = maps[index, :, columns:] = 0
        return maps.permute(0, 3, 1, 2)
