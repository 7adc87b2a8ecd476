"""RelTR's transformer and heads. A leading axis of length 2 is the subject, then the object."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sgg.modeling.one_stage.layers import MLP, Attention, FeedForward
from sgg.structures.boxes import from_cxcywh
from sgg.structures.losses import full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import copy_to_device

EXTRA_LOGITS = 2  # after the classes: one that is never a target, and then the background
MASK_SIZE, POOLED_MASK_SIZE = 28, 8


class Memory(NamedTuple):
    """The encoded image, as `Attention` takes it."""

    keys_and_values: tuple[Tensor, Tensor]  # each [B, T, dim]
    padding_mask: Tensor | None  # [B, T]


class Outputs(NamedTuple):
    """The float32 predictions of L decoder layers, for Q entity queries and R triplet queries."""

    entity_logits: Tensor  # [L, B, Q, labels + 2]
    entity_boxes: Tensor  # [L, B, Q, 4] corners, relative to the image and not clipped
    endpoint_logits: Tensor  # [2, L, B, R, labels + 2]
    endpoint_boxes: Tensor  # [2, L, B, R, 4]
    predicate_logits: Tensor  # [L, B, R, predicates + 2]


class EncoderLayer(nn.Module):
    def __init__(self, dim: int, head_count: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.to_self = Attention(dim, head_count, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)

    def forward(self, states: Tensor, positions: Tensor, padding_mask: Tensor | None) -> Tensor:
        """Return the updated `states` [B, T, dim]. The arguments are those of `Attention`."""
        return self.feed_forward(self.to_self(states, positions, None, padding_mask)[0])


class EntityLayer(EncoderLayer):
    def __init__(self, dim: int, head_count: int, hidden_dim: int, dropout: float) -> None:
        super().__init__(dim, head_count, hidden_dim, dropout)
        self.to_image = Attention(dim, head_count, dropout)

    def forward(self, states: Tensor, positions: Tensor, memory: Memory) -> Tensor:  # type: ignore[override]
        """Return the updated `states` [B, Q, dim], whose `positions` are [Q, dim]."""
        states, _ = self.to_self(states, positions)
        return self.feed_forward(self.to_image(states, positions, *memory)[0])


class EndpointLayer(nn.Module):
    """The decoder branch of the subjects, or that of the objects."""

    def __init__(self, dim: int, head_count: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        self.to_image = Attention(dim, head_count, dropout)
        self.to_entities = Attention(dim, head_count, dropout)
        self.feed_forward = FeedForward(dim, hidden_dim, dropout)

    def forward(
        self, states: Tensor, positions: Tensor, memory: Memory, entities: Tensor, has_output: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `states` [B, R, dim], and their attention to the image [B, R, T].

        The attention is None unless `has_output`.
        """
        states, weights = self.to_image(states, positions, *memory, need_weights=has_output)
        states, _ = self.to_entities(states, positions, (entities, entities))
        return self.feed_forward(states), weights


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, head_count: int, hidden_dim: int, dropout: float) -> None:
        super().__init__()
        sizes = dim, head_count, hidden_dim, dropout
        self.entities = EntityLayer(*sizes)
        self.coupling = Attention(dim, head_count, dropout)
        self.endpoints = nn.ModuleList(EndpointLayer(*sizes) for _ in range(2))


class Decoder(nn.Module):
    """Each embedding holds a query's position, and then its initial states."""

    def __init__(
        self, dim: int, entity_count: int, triplet_count: int, layers: Sequence[DecoderLayer]
    ) -> None:
        super().__init__()
        self.entity_queries = nn.Embedding(entity_count, 2 * dim)
        self.triplet_queries = nn.Embedding(triplet_count, 3 * dim)
        self.roles = nn.Embedding(2, dim)
        self.layers = nn.ModuleList(layers)

    def forward(self, memory: Memory, all_layers: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Decode, and return the results of each layer if `all_layers`, or else of the last.

        Returns:
            The entities [L, B, Q, dim], the endpoints [2, L, B, R, dim], and the endpoints'
            detached attention to the image [2, L, B, R, T].
        """
        batch_size = len(memory.keys_and_values[0])
        entity_positions, entities = self.entity_queries.weight.chunk(2, -1)
        positions, *initial_states = self.triplet_queries.weight.chunk(3, -1)
        role_positions = (positions + self.roles.weight[:, None]).flatten(0, 1)
        entities = entities.expand(batch_size, -1, -1)
        endpoints = torch.cat(initial_states).expand(batch_size, -1, -1)
        outputs = []
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            has_output = all_layers or layer is self.layers[-1]
            entities = layer.entities(entities, entity_positions, memory)
            roles = layer.coupling(endpoints, role_positions)[0].chunk(2, 1)
            results = [
                branch(role, positions, memory, entities, has_output)
                for branch, role in zip(layer.endpoints, roles, strict=True)
            ]
            states, weights = zip(*results, strict=True)
            endpoints = torch.cat(states, 1)
            if has_output:
                outputs.append((entities, torch.stack(states), torch.stack(weights).detach()))
        entity_layers, endpoint_layers, weight_layers = zip(*outputs, strict=True)
        return (
            torch.stack(entity_layers),
            torch.stack(endpoint_layers, 1),
            torch.stack(weight_layers, 1),
        )


def resize_attention(weights: Tensor, maps: PaddedTensor, includes_padding: bool) -> Tensor:
    """Resize attention over the valid cells of `maps` by nearest-neighbour sampling.

    Args:
        weights: [2, L, B, R, T], in the order of `flatten_maps`.
        includes_padding: Resize the batch's padded grid, instead of each image's own.

    Returns:
        [L * B * R, 2, MASK_SIZE, MASK_SIZE].
    """
    lengths = maps.shapes[:, :2, None]
    grids = np.array(maps.values.shape[1:3])[None, :, None] if includes_padding else lengths
    steps = (grids / MASK_SIZE).astype(np.float32)  # as torch rounds them
    cells = (np.arange(MASK_SIZE, dtype=np.float32) * steps).astype(np.int64)
    rows, columns = cells[:, 0, :, None], cells[:, 1, None]
    is_valid = (rows < lengths[:, :1]) & (columns < lengths[:, 1:])
    host_indices = np.where(is_valid, rows * lengths[:, 1:] + columns, -1)
    indices = copy_to_device(host_indices, weights.device).flatten(1)[:, None]
    samples = weights.gather(-1, indices.clamp(min=0).expand(*weights.shape[:-1], -1))
    return (samples * (indices >= 0)).movedim(0, -2).reshape(-1, 2, MASK_SIZE, MASK_SIZE)


class BoxHead(nn.Module):
    def __init__(self, dim: int, label_count: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(dim, label_count + EXTRA_LOGITS)
        self.regressor = MLP(dim, dim, dim, 4)

    @full_precision
    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [..., labels + 2] and boxes [..., 4] of `states` [..., dim]."""
        states = states.float()
        return self.classifier(states), from_cxcywh(self.regressor(states).sigmoid())


class PredicateClassifier(nn.Module):
    """`mask_dims` are the output sizes of two convolutions and two linear layers."""

    def __init__(self, dim: int, predicate_count: int, mask_dims: Sequence[int]) -> None:
        super().__init__()
        first_channels, second_channels, hidden_dim, mask_dim = mask_dims
        self.mask_convolutions = nn.Sequential(
            nn.Conv2d(2, first_channels, 3, 2, 3),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(first_channels),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(first_channels, second_channels, 3, 1, 1),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(second_channels),
        )
        self.mask_projection = MLP(second_channels * POOLED_MASK_SIZE**2, hidden_dim, mask_dim)
        self.classifier = MLP(2 * dim + mask_dim, dim, predicate_count + EXTRA_LOGITS)

    def forward(self, endpoints: Tensor, masks: Tensor) -> Tensor:
        """Return [L, B, R, predicates + 2] from `endpoints` and `resize_attention`'s `masks`."""
        maps = self.mask_convolutions(masks.contiguous(memory_format=torch.channels_last))
        spatial = self.mask_projection(maps.flatten(1)).unflatten(0, endpoints.shape[1:-1])
        return self.classifier(torch.cat([*endpoints, spatial], -1)).float()
