"""The Transformer head of Scene-Graph-Benchmark: both contexts are self-attention."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import sgg
from sgg.baselines.context import QUICK_PRESET, ContextHead
from sgg.baselines.layers import to_attention_mask
from sgg.baselines.released import (
    MILESTONE_PRESET,
    ReleasedNetwork,
    build_role_layer,
    build_xavier_linear,
    gather_roles,
    predict_labels,
)
from sgg.baselines.sgb import features

OBJECT_LAYERS, EDGE_LAYERS = 2, 1
RELEASED_OBJECT_LAYERS, RELEASED_EDGE_LAYERS, RELEASED_HEAD_COUNT = 4, 2, 8
POSITION_DROPOUT = 0.1


class _PositionEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden, dropout = features.POSITION_HIDDEN_DIM, nn.Dropout(POSITION_DROPOUT)
        first, second = nn.Linear(9, hidden), nn.Linear(hidden, features.POSITION_DIM)
        self.layers = nn.Sequential(first, nn.ReLU(), dropout, second, nn.ReLU(), dropout)

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, POSITION_DIM]."""
        return self.layers(features.compute_box_positions(entities))


def _build_released_encoder(hidden: int, layer_count: int, dropout: float) -> nn.ModuleList:
    layers, head_count = nn.ModuleList(), math.gcd(hidden, RELEASED_HEAD_COUNT)
    for _ in range(layer_count):
        layer = nn.TransformerEncoderLayer(
            hidden, head_count, 4 * hidden, dropout, batch_first=True
        )
        layer.dropout.p = 0.0  # the authors have none inside the feed-forward block
        std = (2 / (hidden + hidden / head_count)) ** 0.5
        nn.init.normal_(layer.self_attn.in_proj_weight, std=std)
        nn.init.xavier_normal_(layer.self_attn.out_proj.weight)
        layers.append(layer)
    return layers


class ReleasedTransformer(ReleasedNetwork):
    """Logits = Linear(Linear([S, O]) ⊙ union) + Linear([S, O])."""

    def build_position(self) -> nn.Module:
        return _PositionEmbedding()

    def build_layers(self, hidden: int, embedding: int, appearance: int, dropout: float) -> None:
        self.object_input = nn.Linear(self.box.output_dim, hidden)
        self.object_layers = _build_released_encoder(hidden, RELEASED_OBJECT_LAYERS, dropout)
        self.classifier = nn.Linear(hidden, self.spec.num_labels + 1)
        self.edge_input = nn.Linear(self.box.dims[0] + hidden + embedding, hidden)
        self.edge_layers = _build_released_encoder(hidden, RELEASED_EDGE_LAYERS, dropout)
        self.roles = build_role_layer(hidden, hidden)
        self.gate = build_xavier_linear(2 * hidden, appearance)
        self.out = build_xavier_linear(appearance, self.spec.num_predicates + 1)
        self.context_out = build_xavier_linear(2 * hidden, self.spec.num_predicates + 1)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        inputs = self.box(entities)
        context = _run_encoder(self.object_layers, self.object_input(inputs), entities.mask)
        labels = predict_labels(entities, label_logits := self.classifier(context))
        states = self.edge_input(self.build_edge_inputs(inputs, context, labels))
        roles = self.roles(_run_encoder(self.edge_layers, states, entities.mask))
        fused = torch.cat(gather_roles(roles, pairs), 1)
        logits = self.out(self.gate(fused) * self.union(pairs)) + self.context_out(fused)
        return sgg.HeadOutput(logits, label_logits, labels=labels)


class Transformer(ContextHead):
    released_network = ReleasedTransformer
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": QUICK_PRESET,
        "paper": MILESTONE_PRESET
        | {"batch_size": 16, "lr": 0.016, "steps": 16_000, "milestones": [10_000]},
    }

    def build_layers(self, hidden: int, dropout: float) -> None:
        def build_encoder(layer_count: int) -> nn.ModuleList:
            head_count = 4 if hidden % 4 == 0 else 1
            return nn.ModuleList(
                nn.TransformerEncoderLayer(
                    hidden, head_count, 2 * hidden, dropout, batch_first=True
                )
                for _ in range(layer_count)
            )

        self.object_layers, self.edge_layers = map(build_encoder, (OBJECT_LAYERS, EDGE_LAYERS))

    def encode_objects(self, boxes: Tensor, structure: Tensor) -> Tensor:
        return _run_encoder(self.object_layers, boxes, structure)

    def encode_edges(self, states: Tensor, structure: Tensor) -> Tensor:
        return _run_encoder(self.edge_layers, states, structure)


def _run_encoder(layers: nn.ModuleList, states: Tensor, mask: Tensor) -> Tensor:
    for layer in layers:
        states = layer(states, src_key_padding_mask=~to_attention_mask(mask))
    return states
