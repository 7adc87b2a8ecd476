"""Post-norm transformer layers. Position embeddings are added to queries and keys, not values."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from sgg.modeling.sgtr.layers import compute_sine_embedding
from sgg.structures.grids import get_grid_sizes
from sgg.structures.padded import PaddedTensor

POSITION_EPSILON = 1e-6


def compute_sine_positions(maps: PaddedTensor, dim: int, offset: float = 1.0) -> Tensor:
    """Return [B, H, W, dim] the embedding of (cell index + `offset`) / the unpadded cell count."""
    steps = [torch.arange(length, device=maps.values.device) for length in maps.values.shape[1:3]]
    cells = torch.stack(torch.meshgrid(*steps, indexing="ij")[::-1], -1)
    sizes = get_grid_sizes(maps)[:, None, None] + POSITION_EPSILON
    return compute_sine_embedding((cells + offset) / sizes, dim)


def initialize_matrices(module: nn.Module) -> None:
    """Give each weight matrix of `module` Xavier-uniform values."""
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)


class MLP(nn.Module):
    """Linear `layers` between consecutive `dims`, with a ReLU after all but the last."""

    def __init__(self, *dims: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(dims))

    def forward(self, states: Tensor) -> Tensor:
        """Map `states` [..., dims[0]] to [..., dims[-1]]."""
        for index, layer in enumerate(self.layers):
            states = layer(states.relu() if index else states)
        return states


class FeedForward(nn.Module):
    """A residual feed-forward block. `hidden_dropout` is `dropout` by default."""

    def __init__(
        self, dim: int, hidden_dim: int, dropout: float, hidden_dropout: float | None = None
    ) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(dim, hidden_dim), nn.Linear(hidden_dim, dim)
        self.norm, self.dropout = nn.LayerNorm(dim), nn.Dropout(dropout)
        self.hidden_dropout = nn.Dropout(dropout if hidden_dropout is None else hidden_dropout)

    def forward(self, states: Tensor) -> Tensor:
        """Return the updated `states` [..., dim]."""
        hidden = self.hidden_dropout(self.linear1(states).relu())
        return self.norm(states + self.dropout(self.linear2(hidden)))


class Attention(nn.Module):
    """A residual block of self-attention or cross-attention."""

    def __init__(self, dim: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(dim, head_count, dropout, batch_first=True)
        self.norm, self.dropout = nn.LayerNorm(dim), nn.Dropout(dropout)

    def forward(
        self,
        states: Tensor,
        positions: Tensor,
        memory: tuple[Tensor, Tensor] | None = None,
        padding_mask: Tensor | None = None,
        *,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `states` [B, T, dim], and the head-averaged weights [B, T, S].

        Args:
            positions: Broadcast to `states`.
            memory: The keys and values [B, S, dim] of cross-attention.
            padding_mask: [B, S], true for the keys to ignore.
            need_weights: If false, the weights are None, which allows a fused kernel.
        """
        queries = states + positions
        keys, values = memory or (queries, states)
        attended, weights = self.attention(queries, keys, values, padding_mask, need_weights)
        return self.norm(states + self.dropout(attended)), weights
