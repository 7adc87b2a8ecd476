"""EGTR's layers around the transformer: the feature levels, and the entity and relation heads."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.modeling.one_stage.backbone import Backbone
from sgg.modeling.one_stage.deformable import DecoderOutputs, LevelLayout
from sgg.modeling.one_stage.layers import MLP, compute_sine_positions
from sgg.structures.boxes import from_cxcywh
from sgg.structures.grids import apply_group_norm, compute_cell_centres
from sgg.structures.images import ImageBatch
from sgg.structures.losses import full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import copy_to_device

STRIDES = (8, 16, 32, 64)
NORM_GROUP_COUNT = 32
INITIAL_LABEL_PROB, INITIAL_SIZE_LOGIT = 0.01, -2.0
REFERENCE_EPSILON, COUNT_EPSILON = 1e-5, 1e-12


def _get_channel_mask(maps: PaddedTensor, backbone: Backbone) -> Tensor | None:
    """Return [B, 1, h, w] the valid cells, or None if no padding must be hidden."""
    return maps.get_mask(2)[:, None] if maps.is_padded and backbone.is_exact else None


def _concatenate_levels(levels: Sequence[Tensor]) -> Tensor:
    """Convert maps [B, h, w, ...] to tokens [B, T, ...]."""
    return torch.cat([level.flatten(1, 2) for level in levels], 1)


class FeatureLevels(nn.Module):
    """Projects three maps with `channels` to `dim`, and derives a coarser one from the last."""

    def __init__(self, channels: Sequence[int], dim: int) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(count, dim, 1) for count in channels]
        self.convolutions = nn.ModuleList([*convolutions, nn.Conv2d(channels[-1], dim, 3, 2, 1)])
        self.norms = nn.ModuleList(nn.GroupNorm(NORM_GROUP_COUNT, dim) for _ in STRIDES)
        self.level_embed = nn.Parameter(torch.randn(len(STRIDES), dim))

    def project_maps(self, images: ImageBatch, backbone: Backbone) -> list[PaddedTensor]:
        """Return one map [B, h, w, dim] for each of STRIDES."""
        maps, levels = backbone(images)[1:], []
        inputs = [feature_map.values.permute(0, 3, 1, 2) for feature_map in maps]
        last_mask = _get_channel_mask(maps[-1], backbone)
        inputs.append(inputs[-1] if last_mask is None else inputs[-1] * last_mask)
        for index, stride in enumerate(STRIDES):
            values = self.convolutions[index](inputs[index])
            mask = _get_channel_mask(backbone.wrap_map(images, values, stride), backbone)
            values = apply_group_norm(cast(nn.GroupNorm, self.norms[index]), values, mask)
            levels.append(backbone.wrap_map(images, values, stride))
        return levels

    def forward(
        self, images: ImageBatch, backbone: Backbone
    ) -> tuple[Tensor, Tensor, Tensor, LevelLayout]:
        """Return the arguments of `DeformableTransformer`."""
        levels, dim = self.project_maps(images, backbone), self.level_embed.shape[1]
        positions = [
            compute_sine_positions(level, dim, offset=0.5) + embedding
            for level, embedding in zip(levels, self.level_embed, strict=True)
        ]
        shapes = [(level.values.shape[1], level.values.shape[2]) for level in levels]
        valid_shapes = np.stack([level.shapes[:, :2] for level in levels], 1)
        all_sizes = np.concatenate([[shapes], valid_shapes])[..., ::-1].astype(np.float32)
        sizes, mask = copy_to_device(all_sizes, images.values.device), None
        if any(level.is_padded for level in levels):
            mask = _concatenate_levels([level.get_mask(2) for level in levels])[..., None]
        return (
            _concatenate_levels([level.values for level in levels]),
            _concatenate_levels(positions),
            _concatenate_levels([compute_cell_centres(level) for level in levels]),
            LevelLayout(shapes, sizes[0], sizes[1:], mask),
        )


class EntityHead(nn.Module):
    """Classifies each query, and regresses its box around its reference point."""

    def __init__(self, dim: int, label_count: int) -> None:
        super().__init__()
        self.class_embed, self.bbox_embed = nn.Linear(dim, label_count), MLP(dim, dim, dim, 4)
        nn.init.constant_(self.class_embed.bias, -math.log(1 / INITIAL_LABEL_PROB - 1))
        weight, bias = self.bbox_embed.layers[-1].parameters()
        nn.init.zeros_(weight)
        nn.init.zeros_(bias[:2])
        nn.init.constant_(bias[2:], INITIAL_SIZE_LOGIT)

    @full_precision
    def forward(self, states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [..., Q, labels] and the boxes [..., Q, 4], as corners from 0 to 1.

        Args:
            states: [..., Q, dim].
            references: [1, Q, 2].
        """
        states, offsets = states.float(), F.pad(references.logit(REFERENCE_EPSILON), (0, 2))
        return self.class_embed(states), from_cxcywh((self.bbox_embed(states) + offsets).sigmoid())


class RelationHead(nn.Module):
    """Scores pairs of queries from the self-attention of `layer_count` decoder layers.

    Attributes:
        triplet_dist: [labels, labels, predicates] the log count of each triplet in training.
        rel_dist: [predicates] the fraction of the training relations with each predicate.
    """

    triplet_dist: Tensor
    rel_dist: Tensor

    def __init__(self, dim: int, layer_count: int, label_count: int, predicate_count: int) -> None:
        super().__init__()
        # The last projection of each role reads the decoder's output.
        self.subject_projections, self.object_projections = (
            nn.ModuleList(nn.Linear(dim, dim) for _ in range(layer_count + 1)) for _ in range(2)
        )
        self.rel_predictor_gate = nn.Linear(2 * dim, 1)
        self.rel_predictor = MLP(2 * dim, dim, dim, predicate_count)
        self.connectivity_layer = MLP(2 * dim, dim, dim, 1)
        self.register_buffer("triplet_dist", torch.zeros(label_count, label_count, predicate_count))
        self.register_buffer("rel_dist", torch.ones(predicate_count) / predicate_count)

    def set_statistics(self, counts: Tensor) -> None:
        """Fill the buffers from the training split's `counts` [labels, labels, predicates]."""
        pair_counts = counts.sum(-1, keepdim=True)
        self.triplet_dist.copy_((counts + COUNT_EPSILON / (pair_counts + COUNT_EPSILON)).log())
        self.rel_dist.copy_(counts.sum((0, 1)) / counts.sum().clamp(min=1))

    def adjust_logits(self, logits: Tensor, strength: float) -> Tensor:
        """Return `logits` [..., predicates] minus `strength` * the log of nonzero frequencies."""
        return logits - strength * self.rel_dist.where(self.rel_dist > 0, 1).log()

    def forward(
        self, decoded: DecoderOutputs, labels: Tensor, query_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of the predicates [B, N, N, predicates] and of connectivity [B, N, N].

        Args:
            labels: [B, N], which select the frequency bias.
            query_indices: [B, N] the queries to pair. By default, all of them.
        """
        roles = []
        for projections, inputs in (
            (self.subject_projections, decoded.queries),
            (self.object_projections, decoded.keys),
        ):
            layers = zip(projections, (*inputs, decoded.states[-1]), strict=True)
            roles.append(torch.stack([projection(states) for projection, states in layers], 2))
        if query_indices is not None:
            roles = [role.take_along_dim(query_indices[..., None, None], 1) for role in roles]

        def project_roles(layer: nn.Module) -> list[Tensor]:
            """Return the subject's and the object's terms [B, N, layers, C], without the bias."""
            weights = cast(Tensor, layer.weight).chunk(2, 1)
            return [F.linear(role, weight) for role, weight in zip(roles, weights, strict=True)]

        # A linear layer of a concatenation is a sum of two terms, and commutes with the gated sum.
        # So only the gates [B, N, N, layers] and the hidden states are computed for each pair.
        subjects, objects = (term[..., 0] for term in project_roles(self.rel_predictor_gate))
        gates = (subjects[:, :, None] + objects[:, None] + self.rel_predictor_gate.bias).sigmoid()
        outputs = []
        for first, *others in (self.rel_predictor.layers, self.connectivity_layer.layers):
            subjects, objects = project_roles(first)
            hidden = gates @ subjects
            hidden += (gates.transpose(1, 2) @ objects).transpose(1, 2)
            hidden += cast(Tensor, first.bias)
            for layer in others:
                hidden = layer(hidden.relu())
            outputs.append(hidden.float())
        bias = self.triplet_dist[labels[:, :, None], labels[:, None]]
        return outputs[0] + bias, outputs[1].squeeze(-1)
