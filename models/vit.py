"""The vision transformer of DINOv2, with timm's names for its weights. timm is slow to import.

B images, N tokens, D channels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers import Linear, attention

PATCH = 14
GRID = 37  # patches on each side of the images that it was trained on
GATED_WIDTH = 1536  # the giant's MLP is a SwiGLU


def _normal(*shape: int, deviation: float = 0.02) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(0, deviation))


class PatchEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, PATCH, PATCH)

    def forward(self, pixels: Tensor) -> Tensor:
        patches: Tensor = self.proj(pixels).flatten(2).mT
        return patches


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = Linear(width, 3 * width), Linear(width, width), heads

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        output: Tensor = self.proj(attention(query, key, value))
        return output


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.is_gated = width == GATED_WIDTH
        hidden = 8 * width // 3 if self.is_gated else 4 * width
        self.fc1, self.fc2 = Linear(width, (1 + self.is_gated) * hidden), Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_gated:
            gate, value = self.fc1(x).chunk(2, -1)
            hidden = F.silu(gate) * value
        else:
            hidden = self.fc1(x, "gelu")
        output: Tensor = self.fc2(hidden)
        return output


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), 1e-5))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        """Adds the scaled branch to `x`."""
        return torch.addcmul(x, branch, self.gamma)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, 1e-6), SelfAttention(width, heads)
        self.ls1 = LayerScale(width)
        self.norm2, self.mlp = nn.LayerNorm(width, 1e-6), FeedForward(width)
        self.ls2 = LayerScale(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.ls1(x, self.attn(self.norm1(x)))
        output: Tensor = self.ls2(x, self.mlp(self.norm2(x)))
        return output


class VisionTransformer(nn.Module):
    """Its tokens are the class token, any registers, and then the patches row by row."""

    def __init__(self, width: int, depth: int, heads: int, registers: int) -> None:
        super().__init__()
        self.cls_token = _normal(1, 1, width, deviation=1e-6)
        self.reg_token = _normal(1, registers, width, deviation=1e-6) if registers else None
        # With registers, the class token's position is part of the token.
        self.pos_embed = _normal(1, GRID**2 + (not registers), width)
        self.patch_embed = PatchEmbedding(width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-6)

    def embed(self, pixels: Tensor) -> Tensor:
        """Returns the (B, N, D) tokens of pixels whose sides are multiples of a patch."""
        grid = self.pos_embed[:, -(GRID**2) :].unflatten(1, (GRID, GRID)).permute(0, 3, 1, 2)
        size = [side // PATCH for side in pixels.shape[2:]]
        positions = F.interpolate(grid, size, mode="bicubic", antialias=True).flatten(2).mT
        if self.reg_token is None:
            prefix = self.cls_token + self.pos_embed[:, :1]
        else:
            prefix = torch.cat([self.cls_token, self.reg_token], 1)
        patches = self.patch_embed(pixels) + positions
        return torch.cat([prefix.expand(len(patches), -1, -1), patches], 1)

    def patch_maps(self, pixels: Tensor) -> Tensor:
        """Returns the patch tokens of the middle layer and of the last, as (B, h, w, 2·D)."""
        size = [side // PATCH for side in pixels.shape[2:]]
        x, layers = self.embed(pixels), []
        for number, block in enumerate(self.blocks, 1):
            x = block(x)
            if number in (len(self.blocks) // 2, len(self.blocks)):
                layers.append(self.norm(x[:, -math.prod(size) :]))
        return torch.unflatten(torch.cat(layers, -1), 1, size)

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns each image's class token, as (B, D)."""
        x = self.embed(pixels)
        for block in self.blocks:
            x = block(x)
        token: Tensor = self.norm(x[:, 0])
        return token
