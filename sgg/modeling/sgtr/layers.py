"""Pre-norm transformer layers. Position embeddings are added to queries and keys, not values."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    """A residual block of self-attention or cross-attention."""

    def __init__(self, dim: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.attention = nn.MultiheadAttention(dim, head_count, dropout, batch_first=True)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        states: Tensor,
        positions: Tensor | float,
        memory: tuple[Tensor, Tensor] | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Return the updated `states` [B, T, dim].

        Args:
            positions: Broadcast to `states`.
            memory: The keys and values [B, S, dim] of cross-attention.
            bias: [B, 1, 1, S] added to the attention logits: -inf for the keys to ignore.
        """
        normalized, attention = self.norm(states), self.attention
        queries, dim = normalized + positions, attention.embed_dim
        # Each input, with how many of the query, key and value projections it feeds.
        if memory is None:
            inputs = [(queries, 2), (normalized, 1)]
        elif memory[0] is memory[1]:
            inputs = [(queries, 1), (memory[0], 2)]
        else:
            inputs = [(queries, 1), (memory[0], 1), (memory[1], 1)]
        sizes, parts = [count * dim for _, count in inputs], list[Tensor]()
        parameters = attention.in_proj_weight.split(sizes), attention.in_proj_bias.split(sizes)
        for (source, count), weight, offset in zip(inputs, *parameters, strict=True):
            projected = F.linear(source, weight, offset)
            parts += projected.chunk(count, -1) if count > 1 else [projected]
        head_shape = attention.num_heads, attention.head_dim
        query, key, value = (part.unflatten(-1, head_shape).transpose(1, 2) for part in parts)
        dropout = attention.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(query, key, value, bias, dropout)
        return states + self.dropout(attention.out_proj(attended.transpose(1, 2).flatten(2)))


def build_feed_forward(dim: int, hidden_dim: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(dim),
        nn.Linear(dim, hidden_dim),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden_dim, dim),
        nn.Dropout(dropout),
    )


class EncoderLayer(nn.Module):
    def __init__(self, dim: int, head_count: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.to_self = Attention(dim, head_count, dropout)
        self.feed_forward = build_feed_forward(dim, hidden_dim, dropout)

    def forward(self, states: Tensor, positions: Tensor, bias: Tensor | None) -> Tensor:
        """Return the updated `states` [B, T, dim]. The arguments are those of `Attention`."""
        states = self.to_self(states, positions, bias=bias)
        return states + self.feed_forward(states)


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, head_count: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.to_self = Attention(dim, head_count, dropout)
        self.to_memory = Attention(dim, head_count, dropout)
        self.feed_forward = build_feed_forward(dim, hidden_dim, dropout)

    def forward(
        self,
        states: Tensor,
        positions: Tensor | float,
        memory: tuple[Tensor, Tensor],
        bias: Tensor | None = None,
    ) -> Tensor:
        """Return the updated `states` [B, T, dim]. The arguments are those of `Attention`."""
        states = self.to_memory(self.to_self(states, positions), positions, memory, bias)
        return states + self.feed_forward(states)


def compute_sine_embedding(points: Tensor, dim: int) -> Tensor:
    """Embed `points` [..., 2] (x and y, 0 to 1) as [..., dim]: the first half is y, then x."""
    steps = torch.arange(0, dim // 2, 2, device=points.device)
    angles = points.flip(-1)[..., None] * (2 * math.pi) / 10000 ** (steps / (dim // 2))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)
