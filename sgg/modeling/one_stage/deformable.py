"""Deformable DETR's post-norm transformer, with attention that samples through `grid_sample`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.modeling.one_stage.layers import FeedForward
from sgg.structures.losses import full_precision


@dataclass(frozen=True)
class TransformerConfig:
    """The sizes of the encoder and the decoder."""

    dim: int
    head_count: int
    hidden_dim: int
    encoder_layers: int
    decoder_layers: int
    level_count: int
    point_count: int  # the samples of one head in one level
    query_count: int
    dropout: float


class LevelLayout(NamedTuple):
    """How L feature maps are flattened and concatenated into T tokens."""

    shapes: list[tuple[int, int]]  # the padded height and width of each level
    sizes: Tensor  # [L, 2] the padded width and height
    valid_sizes: Tensor  # [B, L, 2] the unpadded width and height
    mask: Tensor | None  # [B, T, 1], true for valid tokens; None without padding

    def to_cells(self, points: Tensor) -> Tensor:
        """Convert `points` [B, Q, 2], 0 to 1 in the unpadded image, to cells [B, Q, L, 2]."""
        return points[:, :, None] * self.valid_sizes[:, None]


class DeformableAttention(nn.Module):
    """Each head averages a few bilinear samples of each level, around a reference point."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        dim, head_count = config.dim, config.head_count
        self.sample_shape = head_count, config.level_count, config.point_count
        self.sampling_offsets = nn.Linear(dim, 2 * math.prod(self.sample_shape))
        self.attention_weights = nn.Linear(dim, math.prod(self.sample_shape))
        self.value_proj, self.output_proj = nn.Linear(dim, dim), nn.Linear(dim, dim)
        # Initially, each head looks in its own direction, and point k is k cells away.
        angles = torch.arange(head_count) * (2 * math.pi / head_count)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), math.inf)
        offsets = directions[:, None, None] * torch.arange(1, config.point_count + 1)[:, None]
        self.sampling_offsets.bias = nn.Parameter(offsets.expand(*self.sample_shape, 2).flatten())
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            nn.init.zeros_(parameter)
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(
        self, queries: Tensor, references: Tensor, memory: Tensor, layout: LevelLayout
    ) -> Tensor:
        """Return [B, Q, dim].

        Args:
            queries: [B, Q, dim], with their position embeddings added.
            references: [B, Q, L, 2] from `layout.to_cells`.
            memory: [B, T, dim].
        """
        head_count = self.sample_shape[0]

        def split_heads(tensor: Tensor) -> Tensor:
            """Convert [B, N, heads * C] to [B * heads, N, C]."""
            return tensor.unflatten(2, (head_count, -1)).transpose(1, 2).flatten(0, 1)

        values = self.value_proj(memory).float()
        values = split_heads(values if layout.mask is None else values * layout.mask)
        offsets = self.sampling_offsets(queries).float().unflatten(-1, (*self.sample_shape, 2))
        grids = (references[:, :, None, :, None] + offsets) * (2 / layout.sizes[:, None]) - 1
        weights = split_heads(self.attention_weights(queries).float()).softmax(-1)
        # With the points before the queries, the weighted sum adds contiguous rows.
        levels = zip(
            values.mT.split([height * width for height, width in layout.shapes], -1),
            layout.shapes,
            grids.permute(3, 0, 2, 4, 1, 5).flatten(1, 2),
            weights.mT.contiguous()[:, None].chunk(len(layout.shapes), 2),
            strict=True,
        )
        first, *others = (
            (F.grid_sample(level.unflatten(-1, shape), grid, align_corners=False) * weight).sum(2)
            for level, shape, grid, weight in levels
        )
        return self.output_proj(sum(others, first).view(len(queries), -1, queries.shape[1]).mT)


class SelfAttention(nn.Module):
    """Multi-head attention that also returns its projected queries and keys."""

    def __init__(self, dim: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.q_proj, self.k_proj = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.v_proj, self.out_proj = nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, states: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, the queries and the keys for `states`. All are [B, Q, dim]."""
        inputs = states + positions
        projected = self.q_proj(inputs), self.k_proj(inputs), self.v_proj(states)
        query, key, value = (
            part.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for part in projected
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        return self.out_proj(attended.transpose(1, 2).flatten(2)), *projected[:2]


class DeformableLayer(nn.Module):
    """Deformable attention and a feed-forward network: an encoder layer, or a decoder's end."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.attention, self.norm = DeformableAttention(config), nn.LayerNorm(config.dim)
        self.feed_forward = FeedForward(config.dim, config.hidden_dim, config.dropout, 0.0)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        states: Tensor,
        positions: Tensor,
        references: Tensor,
        memory: Tensor,
        layout: LevelLayout,
    ) -> Tensor:
        """Return the updated `states` [B, Q, dim]. See `DeformableAttention` for the arguments."""
        attended = self.attention(states + positions, references, memory, layout)
        return self.feed_forward(self.norm(states + self.dropout(attended)))


class DecoderLayer(nn.Module):
    """Self-attention between the queries, followed by a `DeformableLayer`."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attn = SelfAttention(config.dim, config.head_count)
        self.self_attn_layer_norm = nn.LayerNorm(config.dim)
        self.dropout, self.deformable = nn.Dropout(config.dropout), DeformableLayer(config)

    def forward(
        self,
        states: Tensor,
        positions: Tensor,
        references: Tensor,
        memory: Tensor,
        layout: LevelLayout,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated `states` [B, Q, dim], and the self-attention's queries and keys."""
        attended, queries, keys = self.self_attn(states, positions)
        states = self.self_attn_layer_norm(states + self.dropout(attended))
        return self.deformable(states, positions, references, memory, layout), queries, keys


class DecoderOutputs(NamedTuple):
    """One tensor [B, Q, dim] for each decoder layer, and the queries' reference points."""

    states: tuple[Tensor, ...]
    queries: tuple[Tensor, ...]  # of the self-attention, unscaled
    keys: tuple[Tensor, ...]
    references: Tensor  # [1, Q, 2] x and y, 0 to 1


class DeformableTransformer(nn.Module):
    """The single-stage encoder and decoder, without box refinement."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(DeformableLayer(config) for _ in range(config.encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.query_position_embeddings = nn.Embedding(config.query_count, 2 * config.dim)
        self.reference_points = nn.Linear(config.dim, 2)
        self.dropout = nn.Dropout(config.dropout)
        nn.init.xavier_uniform_(self.reference_points.weight)
        nn.init.zeros_(self.reference_points.bias)

    def get_sampling_modules(self) -> list[nn.Module]:
        """Return the layers that predict where to sample, which need a lower learning rate."""
        attentions = (m for m in self.modules() if isinstance(m, DeformableAttention))
        return [self.reference_points, *(attention.sampling_offsets for attention in attentions)]

    def forward(
        self, tokens: Tensor, positions: Tensor, centres: Tensor, layout: LevelLayout
    ) -> DecoderOutputs:
        """Encode `tokens` [B, T, dim], and decode the queries.

        Args:
            positions: [B, T, dim] the position and level embeddings.
            centres: [B, T, 2] x and y of each token, 0 to 1 in the unpadded image.
        """
        memory, references = self.dropout(tokens), layout.to_cells(centres)
        for layer in self.encoder:
            memory = layer(memory, positions, references, memory, layout)
        positions, states = self.query_position_embeddings.weight[None].chunk(2, -1)
        points = full_precision(self.reference_points.forward)(positions).sigmoid()
        states, references = states.expand(len(tokens), -1, -1), layout.to_cells(points)
        outputs = []
        for layer in self.decoder:
            outputs.append(layer(states, positions, references, memory, layout))
            states = outputs[-1][0]
        all_states, queries, keys = zip(*outputs, strict=True)
        return DecoderOutputs(all_states, queries, keys, points)
