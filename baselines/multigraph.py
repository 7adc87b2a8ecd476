"""The multigraph head: attention between pair states, restricted to several graphs."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import (
    BoxEncoder,
    build_mlp,
    build_zero_linear,
    compute_relatedness_loss,
    refine_labels,
    to_attention_mask,
)

GRAPHS = ("shared subject", "shared object", "chained", "overlap", "nearness")
MAX_DISTANCE = 0.15  # between the centres of two union boxes, relative to the image
MIN_IOU = 0.3  # of two union boxes
MAX_LOGIT = 15.0  # bounds attention logits, so that their exponential cannot overflow
QUICK = {
    "rounds": 2,
    "layers": 1,
    "epochs": 6,
    "weight_decay": 0.01,
    "bias_weight": 0.6,
    "loss_per": "image",
}


class GraphLayer(nn.Module):
    """A transformer layer in which each attention head is masked by one graph."""

    def __init__(self, dim: int, graph_count: int, dropout: float) -> None:
        super().__init__()
        self.graph_count, inner_dim = graph_count, graph_count * max(dim // 4, 1)
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * inner_dim))
        self.merge = build_zero_linear(inner_dim, dim)
        mlp = build_mlp(dim, dim, dim)
        mlp[-1] = build_zero_linear(dim, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), mlp)
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, edges: Tensor) -> Tensor:
        """Update `states` [B, K, dim]. `edges` [B, graph_count, K, K] is the attention mask."""
        queries, keys, values = (
            self.project(states).unflatten(-1, (3, self.graph_count, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(queries, keys, values, edges)
        states = states + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        return states + self.dropout(self.feed_forward(states))


class SharedEndpointLayer(nn.Module):
    """Attention among all pairs that share a subject, and all that share an object.

    Each box attends once to its pairs, and each pair then receives messages from its two boxes.
    So the cost is linear in the number of pairs.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.head_count = math.gcd(dim, 4)
        self.norm, self.appeal = nn.LayerNorm(dim), nn.Linear(dim, 2 * self.head_count)
        self.box = build_mlp(3 * dim, dim, 2 * dim)
        self.own, self.standing = nn.Linear(dim, dim), nn.Linear(2 * self.head_count, dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, states: Tensor, pairs: sgg.Pairs) -> Tensor:
        """Return the updated `states` [P, dim]."""
        mask, normalized = pairs.entities.mask, self.norm(states)
        logits = MAX_LOGIT * (self.appeal(normalized).float() / MAX_LOGIT).tanh()
        weights, pooled = [], []
        for box, scores in zip(pairs.flat_indices, logits.exp().chunk(2, 1), strict=True):
            weights.append(scores / _sum_by_box(box, scores, mask).index_select(0, box))
            messages = weights[-1][..., None] * normalized.unflatten(1, (self.head_count, -1))
            pooled.append(_sum_by_box(box, messages.flatten(1), mask).unflatten(0, mask.shape))
        box_counts = mask.sum(1).clamp(min=1)[:, None, None]
        image_mean = torch.add(*pooled).sum(1, keepdim=True) / (2 * box_counts)
        roles = self.box(torch.cat([*pooled, image_mean.expand_as(pooled[0])], -1)).chunk(2, -1)
        subject, object = pairs.ends(*(role.contiguous() for role in roles))
        update = self.own(normalized) + subject + object + self.standing(torch.cat(weights, 1))
        return states + self.out(update.relu())


def _sum_by_box(box_indices: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(mask.numel(), values.shape[1]).index_add(0, box_indices, values)


def build_pair_graphs(subjects: Tensor, objects: Tensor, unions: Tensor, mask: Tensor) -> Tensor:
    """Return adjacency matrices [B, GRAPHS, K, K] over K pairs per image, with self-loops.

    Args:
        subjects: With `objects`, [B, K] box indices.
        unions: [B, K, 4] union boxes, from 0 to 1.
        mask: [B, K], true for valid pairs.
    """
    centres = (unions[..., :2] + unions[..., 2:]) / 2
    chained = subjects[:, :, None] == objects[:, None]
    edges = (
        subjects[:, :, None] == subjects[:, None],
        objects[:, :, None] == objects[:, None],
        chained | chained.mT,
        sgg.iou(unions[:, :, None], unions[:, None]) > MIN_IOU,
        (centres[:, :, None] - centres[:, None]).square().sum(-1) < MAX_DISTANCE**2,
    )
    self_loops = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
    return torch.stack(edges, 1) & mask[:, None, None] | self_loops


class Multigraph(sgg.PredicateHead):
    """Scores the relatedness of all pairs, and refines the top ones by graph attention.

    Args:
        hidden: The dimension of the states.
        rounds: Layers of attention among all pairs. With 0, the boxes attend to one another.
        layers: Layers of attention along the five graphs.
        kept: The number of pairs per image that enter those layers. The others keep their
            initial logits.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": QUICK,
        "quick-ink": QUICK | {"epochs": 30, "dropout": 0.0},  # ink features are noise-free
    }
    inference_settings = weight_affecting_settings = ("kept",)
    supports_onnx = True

    def __init__(
        self,
        spec: sgg.HeadSpec,
        hidden: sgg.Count = 128,
        rounds: sgg.Whole = 0,
        layers: sgg.Count = 2,
        kept: sgg.Count = 48,
        dropout: sgg.Fraction = 0.1,
    ) -> None:
        super().__init__(spec)
        self.kept, self.dropout = kept, nn.Dropout(2 * dropout)
        self.box = BoxEncoder(spec, hidden, 2 * dropout)
        self.scene = None if rounds else GraphLayer(hidden, 4, dropout)
        self.correction = build_zero_linear(hidden, spec.num_labels + 1)
        self.label = nn.Embedding(spec.num_labels, hidden)
        self.roles = nn.Sequential(
            nn.Identity() if rounds else nn.LayerNorm(hidden), nn.Linear(hidden, 2 * hidden)
        )
        self.place = build_mlp(spec.geometry_dim, hidden // 2 + 1, hidden)
        self.rounds = nn.ModuleList(SharedEndpointLayer(hidden) for _ in range(rounds))
        self.settle = nn.LayerNorm(hidden) if rounds else nn.ReLU()
        self.relatedness = nn.Linear(hidden, 1)
        self.detail = build_mlp(spec.geometry_dim, hidden, hidden)
        self.layers = nn.ModuleList(GraphLayer(hidden, len(GRAPHS), dropout) for _ in range(layers))
        self.first_out = build_zero_linear(hidden, spec.num_predicates + 1)
        self.out = nn.Sequential(
            nn.LayerNorm(hidden), build_zero_linear(hidden, spec.num_predicates + 1)
        )
        # Label embeddings of unit scale would dominate the geometry, and converge slowly.
        for table in (self.label.weight, self.box.label):
            nn.init.normal_(table, std=0.1)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """Return logits [P, predicates + 1], label logits and, in training, a relatedness loss."""
        boxes = self.box(entities)
        if self.scene:
            boxes = self.scene(boxes, to_attention_mask(entities.mask)[:, None, None])
        label_logits, labels = refine_labels(entities, self.correction(boxes))
        roles = self.roles(boxes + self.label(labels)).chunk(2, -1)
        subject, object = pairs.ends(*(self.dropout(role).contiguous() for role in roles))
        states = subject + object + subject * object + self.place(pairs.geometry)
        for layer in self.rounds:
            states = layer(states, pairs)
        states = self.settle(states)
        relatedness, logits = self.relatedness(states)[:, 0], self.first_out(states)

        if torch.compiler.is_exporting() or len(pairs):
            indices, mask = self._select_top_pairs(entities, pairs, relatedness.detach().float())
            unions = sgg.enclosing(*pairs.ends(entities.boxes))[indices]
            edges = build_pair_graphs(pairs.subject[indices], pairs.object[indices], unions, mask)
            selected = states.index_select(0, indices.flatten()).unflatten(0, indices.shape)
            selected = selected + self.detail(pairs.geometry[indices])
            for layer in self.layers:
                selected = layer(selected, edges)
            residual = self.out(selected).where(mask[..., None], 0).to(logits.dtype)
            logits = logits.index_add(0, indices.flatten(), residual.flatten(0, 1))
        losses = {}
        if pairs.targets is not None:
            losses["relatedness"] = compute_relatedness_loss(relatedness, 1 - pairs.targets[:, -1])
        return sgg.HeadOutput(logits, label_logits, {**losses})

    def _select_top_pairs(
        self, entities: sgg.Entities, pairs: sgg.Pairs, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return indices [B, K] into `pairs`, by relatedness times box scores, and their mask."""
        keys = logits.sigmoid() * torch.mul(*pairs.ends(entities.scores))
        order = keys.argsort(descending=True, stable=True)
        order = order[pairs.image[order].argsort(stable=True)]
        zeros, length = torch.zeros_like(entities.labels[:, 0]), entities.mask.shape[1]
        counts = zeros.index_add(0, pairs.image, torch.ones_like(order))
        ranks = torch.arange(torch.sym_min(self.kept, length * (length - 1)), device=order.device)
        indices = (counts.cumsum(0) - counts)[:, None] + ranks
        return order[indices.minimum(counts.sum() - 1)], ranks < counts[:, None]
