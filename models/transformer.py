"""The deformable encoder and decoder, and their positional embeddings.

B images, S tokens over L levels, Q queries, C channels, M heads, P points.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.denoising import NoisedQueries
from models.layers import (
    MLP,
    Dropout,
    Linear,
    by_rows,
    feed_forward,
    fused_attention,
    in_float32,
    inverse_sigmoid,
)
from models.ops.deform_attn import deform_attn


class Levels(NamedTuple):
    """Describes how the tokens lie on the feature maps."""

    shapes: list[int]  # each level's height and width in turn
    sizes: Tensor  # (L, 2), the same as width and height
    valid_ratios: Tensor  # (B or 1, L, 2), the share of each that is not padding
    padding: Tensor | None  # (B, S)


def sine_embedding(values: Tensor, channels: int) -> Tensor:
    """Embeds (..., N) values as (..., N·channels) sines and cosines of falling frequency."""
    steps = torch.arange(0, channels, 2, device=values.device, dtype=values.dtype)
    angles = values[..., None] * (2 * math.pi) / 10000 ** (steps / channels)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def clones(module: nn.Module, count: int) -> nn.ModuleList:
    return nn.ModuleList(deepcopy(module) for _ in range(count))


class DeformableAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layout = config.heads, config.levels, config.points
        self.sampling_offsets = Linear(config.width, 2 * math.prod(self.layout))
        self.attention_weights = Linear(config.width, math.prod(self.layout))
        self.value_proj = Linear(config.width, config.width)
        self.output_proj = Linear(config.width, config.width)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Points each head along a different direction, with equal attention weights."""
        heads, levels, points = self.layout
        angles = torch.arange(heads) * 2 * math.pi / heads
        rays = torch.stack([angles.cos(), angles.sin()], -1)
        rays /= rays.abs().amax(-1, keepdim=True)
        star = rays[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.bias.copy_(star.expand(heads, levels, points, 2).flatten())
        self.sampling_offsets.weight.zero_()
        self.attention_weights.weight.zero_()
        for layer in (self.attention_weights, self.value_proj, self.output_proj):
            layer.bias.zero_()

    def forward(self, query: Tensor, reference: Tensor, tokens: Tensor, levels: Levels) -> Tensor:
        output: Tensor = self.output_proj(self.sample(query, reference, tokens, levels))
        return output

    def sample(self, query: Tensor, reference: Tensor, tokens: Tensor, levels: Levels) -> Tensor:
        """Samples the tokens around `reference`: (B or 1, Q, L, 2) points or (B, Q, L, 4) boxes."""
        heads, _, points = self.layout
        value = self.value_proj(tokens)
        if levels.padding is not None:
            value = value.masked_fill(levels.padding[..., None], 0)
        weights = self.attention_weights(query).unflatten(-1, (heads, -1))
        weights = weights.softmax(-1, dtype=reference.dtype).unflatten(-1, self.layout[1:])
        is_box = reference.shape[-1] == 4
        step = reference[..., 2:] / (2 * points) if is_box else 1 / levels.sizes[None, None]

        def each_point(xy: Tensor) -> Tensor:  # a long last axis vectorises; one of 2 does not
            return xy.repeat(1, 1, 1, points).flatten(2)[:, :, None]  # (B, Q, 1, L·P·2)

        offsets = self.sampling_offsets(query).unflatten(-1, (heads, -1))
        locations = torch.addcmul(each_point(reference[..., :2]), offsets, each_point(step))
        locations = locations.view(*weights.shape, 2)  # (B, Q, M, L, P, 2)
        return deform_attn(value.unflatten(-1, (heads, -1)), levels.shapes, locations, weights)


class Layer(nn.Module):
    """Holds what encoder and decoder layers share, under the official checkpoints' names."""

    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__()
        self.linear1 = Linear(config.width, config.feedforward)
        self.linear2 = Linear(config.feedforward, config.width)
        self.norm1, self.norm2 = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.drop = Dropout(dropout)

    def feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.drop(feed_forward(x, self.linear1, self.linear2, self.drop))
        return output


class EncoderLayer(Layer):
    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__(config, dropout)
        self.self_attn = DeformableAttention(config)

    def forward(self, x: Tensor, position: Tensor, reference: Tensor, levels: Levels) -> Tensor:
        sampled = self.self_attn.sample(x + position, reference, x, levels)
        # Chunks are the slower way, but they decide which dropout masks a seed draws.
        return by_rows(self.update, x, sampled) if self.training else self.update(x, sampled)

    def update(self, x: Tensor, sampled: Tensor) -> Tensor:
        x = self.norm1(x + self.drop(self.self_attn.output_proj(sampled)))
        output: Tensor = self.norm2(x + self.feed_forward(x))
        return output


class DecoderLayer(Layer):
    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__(config, dropout)
        self.self_attn = nn.MultiheadAttention(config.width, config.heads, dropout)
        self.cross_attn = DeformableAttention(config)
        self.norm3 = nn.LayerNorm(config.width)

    def self_attention(self, h: Tensor, position: Tensor, attn_mask: Tensor | None) -> Tensor:
        """Computes `nn.MultiheadAttention`, with one product for queries and keys."""
        attention, width = self.self_attn, h.shape[-1]
        weights = attention.in_proj_weight.split(2 * width)
        biases = attention.in_proj_bias.split(2 * width)
        query, key = F.linear(h + position, weights[0], biases[0]).chunk(2, -1)
        value = F.linear(h, weights[1], biases[1])
        query, key, value = (
            x.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for x in (query, key, value)
        )
        dropout = attention.dropout if self.training else 0.0
        with in_float32(h) if h.is_cpu else nullcontext():  # a CPU's 16-bit kernel is the slower
            query, key, value = (x.to(h.dtype) for x in (query, key, value))
            mixed = fused_attention(query, key, value, attn_mask, dropout)
        output: Tensor = attention.out_proj(mixed.transpose(1, 2).flatten(2))
        return output

    def forward(
        self,
        h: Tensor,
        position: Tensor,
        reference: Tensor,
        attn_mask: Tensor | None,
        tokens: Tensor,
        levels: Levels,
    ) -> Tensor:
        h = self.norm2(h + self.drop(self.self_attention(h, position, attn_mask)))
        h = self.norm1(h + self.drop(self.cross_attn(h + position, reference, tokens, levels)))
        output: Tensor = self.norm3(h + self.feed_forward(h))
        return output


def _initialise(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    for part in module.modules():
        if isinstance(part, DeformableAttention):
            part.reset_parameters()


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__()
        self.layers = clones(EncoderLayer(config, dropout), config.encoder_layers)
        _initialise(self)
        if config.encoder_layers:
            self.level_embed = nn.Parameter(torch.randn(config.levels, config.width))

    def forward(self, maps: Sequence[Tensor], padding: Tensor | None) -> tuple[Tensor, Levels]:
        """Encodes (B, C, H, W) maps as (B, S, C) tokens. `padding` is the images' mask."""
        x = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        dtype = torch.promote_types(x.dtype, torch.float32)
        valid_masks = [  # (B or 1, H, W): 1 on the image, 0 on padding
            x.new_ones(1, *level.shape[2:], dtype=dtype)
            if padding is None
            else 1 - F.interpolate(padding[None].to(dtype), level.shape[2:])[0]
            for level in maps
        ]
        ratios = [torch.stack([f[:, 0].mean(1), f[:, :, 0].mean(1)], -1) for f in valid_masks]
        shapes = [side for level in maps for side in level.shape[2:]]
        levels = Levels(
            shapes,
            torch.tensor(shapes, dtype=dtype).view(-1, 2).flip(1).to(x.device, non_blocking=True),
            torch.stack(ratios, 1),
            None if padding is None else torch.cat([f.flatten(1) == 0 for f in valid_masks], 1),
        )
        if self.layers:
            position, reference = self.token_positions(valid_masks, levels)
            for layer in self.layers:
                x = layer(x, position, reference, levels)
        return x, levels

    def token_positions(
        self, valid_masks: Sequence[Tensor], levels: Levels
    ) -> tuple[Tensor, Tensor]:
        """Returns positional embeddings (B or 1, S, C) and reference points (B or 1, S, L, 2)."""
        embeddings, centres = [], []
        for index, image in enumerate(valid_masks):
            down, along = image.cumsum(1), image.cumsum(2)
            y, x = (down - 0.5) / (down[:, -1:] + 1e-6), (along - 0.5) / (along[..., -1:] + 1e-6)
            embedding = sine_embedding(torch.stack([y, x], -1), self.level_embed.shape[1] // 2)
            embeddings.append(embedding.flatten(1, 2) + self.level_embed[index])
            cells = torch.ones_like(image[0])
            cells = torch.stack([cells.cumsum(1), cells.cumsum(0)], -1).flatten(0, 1) - 0.5
            centres.append(cells / (levels.valid_ratios[:, None, index] * levels.sizes[index]))
        reference_points = torch.cat(centres, 1)[:, :, None] * levels.valid_ratios[:, None]
        return torch.cat(embeddings, 1), reference_points


def _box_head(width: int) -> MLP:
    head = MLP(width, width, width, 4)
    nn.init.zeros_(head.last.weight)
    nn.init.zeros_(head.last.bias)
    return head


class AnchorDecoder(nn.Module):
    """In DAB-DETR's decoder, a query is a content vector and a box, which each layer refines."""

    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__()
        width = config.width
        self.layers = clones(DecoderLayer(config, dropout), config.decoder_layers)
        self.ref_point_head = MLP(2 * width, width, width)
        if config.decoder_layers > 1:
            self.query_scale = MLP(width, width, width)
        _initialise(self)
        if not config.dense_queries:
            self.tgt_embed = nn.Embedding(config.queries, width - 1)
            self.refpoint_embed = nn.Embedding(config.queries, 4)
        head = _box_head(width)
        self.bbox_embed = clones(head, config.decoder_layers)
        if not config.dense_queries:  # the first layer alone starts by shrinking
            nn.init.constant_(head.last.bias[2:], -2)
        self.bbox_embed[0] = head

    def forward(
        self,
        tokens: Tensor,
        levels: Levels,
        noised: NoisedQueries | None,
        start: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns every layer's queries (N, B, Q, C) and boxes (N, B, Q, 4), noised ones first.
        `start` takes the place of the learned contents and anchors."""
        h, anchors = start or (self.tgt_embed.weight, self.refpoint_embed.weight.sigmoid())
        h = F.pad(h, (0, 1)).expand(len(tokens), -1, -1)  # indicator 0
        anchors = anchors.expand(len(tokens), -1, -1)
        attn_mask = None
        if noised is not None:
            content, noised_boxes, attn_mask = noised
            h, anchors = torch.cat([content, h], 1), torch.cat([noised_boxes, anchors], 1)
        ratios = levels.valid_ratios.repeat(1, 1, 2)[:, None]
        queries, boxes = [], []
        for index, (layer, box_head) in enumerate(zip(self.layers, self.bbox_embed, strict=True)):
            reference = anchors[:, :, None] * ratios  # (B, Q, L, 4)
            x, y, width, height = reference[:, :, 0].unbind(-1)
            embedding = sine_embedding(torch.stack([y, x, width, height], -1), h.shape[-1] // 2)
            position = self.ref_point_head(embedding)
            if index:
                position = position * self.query_scale(h)
            h = layer(h, position, reference, attn_mask, tokens, levels)
            queries.append(h)
            boxes.append((box_head(h) + inverse_sigmoid(anchors)).sigmoid())
            anchors = boxes[-1].detach()
        return torch.stack(queries), torch.stack(boxes)


class PointDecoder(nn.Module):
    """In Deformable DETR's decoder, a query keeps one reference point through all layers."""

    def __init__(self, config: ModelConfig, dropout: float) -> None:
        super().__init__()
        self.layers = clones(DecoderLayer(config, dropout), config.decoder_layers)
        self.reference_points = nn.Linear(config.width, 2)
        _initialise(self)
        nn.init.zeros_(self.reference_points.bias)
        self.query_embed = nn.Embedding(config.queries, 2 * config.width)
        self.bbox_embed = _box_head(config.width)
        nn.init.constant_(self.bbox_embed.last.bias[2:], -2)

    def forward(self, tokens: Tensor, levels: Levels, noised: None) -> tuple[Tensor, Tensor]:
        position, h = self.query_embed.weight.expand(len(tokens), -1, -1).chunk(2, -1)
        points = self.reference_points(position).to(levels.sizes.dtype).sigmoid()
        reference = points[:, :, None] * levels.valid_ratios[:, None]
        layers = []
        for layer in self.layers:
            h = layer(h, position, reference, None, tokens, levels)
            layers.append(h)
        queries = torch.stack(layers)
        return queries, (
            self.bbox_embed(queries) + F.pad(inverse_sigmoid(points), (0, 2))
        ).sigmoid()
