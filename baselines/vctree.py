"""VCTree, of Tang et al. (CVPR 2019): both contexts are LSTMs over a learned tree."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.context import QUICK_PRESET, ContextHead
from sgg.baselines.layers import compute_log_prior, compute_relatedness_loss, select_labels
from sgg.baselines.motifs.inputs import apply_batch_norm
from sgg.baselines.released import (
    PAPER_PRESET,
    BoxInputs,
    LabelEmbedding,
    ReleasedNetwork,
    build_role_layer,
    build_xavier_linear,
    gather_roles,
    predict_labels,
)
from sgg.baselines.sgb import features
from sgg.baselines.sgb.context import compute_soft_labels
from sgg.baselines.tree_lstm import Tree, TreeCell, TreeLSTM, build_spanning_tree

SCORE_DIM, REDUCED_DIM = 32, 128
AREA_SCALE, PRIOR_EPSILON = 1024**2, 1e-3


def build_tree_targets(pairs: sgg.Pairs) -> Tensor:
    """Return [B, N, N] whether two boxes are related in either direction, according to `pairs`."""
    assert pairs.targets is not None
    image_count, box_count = pairs.entities.mask.shape
    targets = pairs.targets.new_zeros(image_count, box_count, box_count)
    targets = targets.index_put(
        (pairs.image, pairs.subject, pairs.object), 1 - pairs.targets[:, -1]
    )
    return targets.maximum(targets.mT)


def build_position_ordered_tree(scores: Tensor, entities: sgg.Entities) -> Tree:
    """Return the spanning tree of `scores` [B, N, N], with ties resolved from left to right.

    The authors' scores saturate, so ties are frequent.
    """
    centres = entities.boxes[..., ::2].mean(-1).where(entities.mask, torch.inf)
    order = centres.argsort(dim=1, stable=True)
    scores = scores.take_along_dim(order[..., None], 1).take_along_dim(order[:, None], 2)
    tree = build_spanning_tree(scores, entities.mask)
    return tree._replace(order=order.gather(1, tree.order))


def compute_overlap_features(boxes: Tensor, mask: Tensor) -> Tensor:
    """Return [B, N, 6] for the inclusive `boxes` [B, N, 4] in `mask` [B, N].

    The values are the number of boxes that intersect a box, itself included; the sums of those
    intersections and IoUs; their means; and the box's area.
    """
    starts, stops = boxes[..., :2], boxes[..., 2:]
    sides = stops[:, None].minimum(stops[:, :, None]) - starts[:, None].maximum(starts[:, :, None])
    intersections = (sides + 1).clamp(min=0).prod(-1) * mask[:, None]
    areas = (stops - starts + 1).prod(-1)
    ious = intersections / (areas[:, None] + areas[:, :, None] - intersections).clamp(min=1)
    counts = (intersections > 0).sum(2, keepdim=True)
    sums = torch.stack([intersections.sum(2) / AREA_SCALE, ious.sum(2)], -1)
    exclusive_areas = (stops - starts).prod(-1, keepdim=True) / AREA_SCALE
    return torch.cat([counts, sums, sums / counts.clamp(min=1), exclusive_areas], -1)


class TreeScorer(nn.Module):
    """Scores each two boxes as prior · σ(Linear([a ⊙ b, a, b, prior]))."""

    def __init__(self, spec: sgg.HeadSpec, box: BoxInputs, hidden: int) -> None:
        super().__init__()
        self.dims, self.visual_dim = box.dims, box.visual_dim
        self.appearance = build_xavier_linear(box.visual_dim, REDUCED_DIM)
        self.label = build_xavier_linear(box.dims[1], REDUCED_DIM)
        self.position, self.overlap = nn.Linear(9, REDUCED_DIM), nn.Linear(6, REDUCED_DIM)
        self.norm = nn.BatchNorm1d(2 * REDUCED_DIM, momentum=0.001)
        self.input = build_xavier_linear(4 * REDUCED_DIM, hidden)
        self.roles = nn.ModuleList(build_xavier_linear(hidden, hidden) for _ in range(2))
        self.prior = nn.Parameter(torch.zeros(spec.num_labels + 1, spec.num_labels + 1))
        self.gate = nn.Linear(3 * hidden + 1, 1)

    def forward(self, inputs: Tensor, entities: sgg.Entities) -> Tensor:
        """Return logits [B, N, N]. `inputs`, from `BoxInputs`, receive no gradient."""
        indices, mask = entities.get_valid_indices(), entities.mask
        overlaps = compute_overlap_features(features.compute_network_boxes(entities), mask)
        positions, rows = features.compute_box_positions(entities), inputs.detach()[indices]
        geometry = torch.cat([self.position(positions), self.overlap(overlaps)], -1)[indices]
        parts = [
            self.appearance(rows[:, : self.visual_dim]),
            self.label(rows.split(self.dims, 1)[1]),
            apply_batch_norm(self.norm, geometry.float()).relu(),
        ]
        rows = self.input(torch.cat(parts, 1)).relu()
        states = rows.new_zeros(*mask.shape, rows.shape[1]).index_put(indices, rows)
        first, second = (role(states).relu() for role in self.roles)
        probs = compute_soft_labels(entities, len(self.prior) - 1)
        prior = probs @ self.prior @ probs.mT
        # The gate is applied term by term, since its input would be [B, N, N, 3 · hidden + 1].
        weights = self.gate.weight.mT.split(states.shape[2])
        gates = (first * weights[0].mT) @ second.mT + first @ weights[1] + (second @ weights[2]).mT
        return prior * (gates + prior * weights[3] + self.gate.bias).sigmoid()


class ReleasedVCTree(ReleasedNetwork):
    """Logits = Linear(Linear(ReLU([S, O])) ⊙ union)."""

    def build_layers(self, hidden: int, embedding: int, appearance: int, dropout: float) -> None:
        input_dim, label_count = self.box.output_dim, self.spec.num_labels
        self.scorer, self.dropout = TreeScorer(self.spec, self.box, hidden), nn.Dropout(dropout)
        self.object_context = TreeLSTM(input_dim, hidden, released=True)
        self.decoder = TreeCell(input_dim + hidden + embedding, hidden, 1, highway=True)
        self.parent_label = LabelEmbedding(label_count + 1, embedding)  # the last is for the root
        self.classifier = nn.Linear(hidden, label_count + 1)
        self.edge_context = TreeLSTM(self.box.dims[0] + hidden + embedding, hidden, released=True)
        self.roles = build_role_layer(hidden, hidden)
        self.gate = build_xavier_linear(2 * hidden, appearance)
        self.out = build_xavier_linear(appearance, self.spec.num_predicates + 1)

    @torch.no_grad()
    def fit_statistics(self, train: sgg.Split) -> None:
        """Initialise the prior to the frequency bias, summed over predicates and directions."""
        counts = sgg.count_triplets(train, self.spec.vocabulary, overlapping=True)
        counts = F.pad(counts, (0, 0, 0, 1, 0, 1))
        counts[..., -1] += 1
        prior = (F.normalize(counts, 1, -1) + PRIOR_EPSILON).log().sum(-1)
        self.scorer.prior.copy_(prior + prior.T)

    def compute_label_logits(self, states: Tensor, tree: Tree) -> Tensor:
        """Decode `states` [B, N, D] top-down, conditioning each box on the label of its parent."""
        sorted_states, layer = (
            states.take_along_dim(tree.order[..., None], 1),
            self.decoder.from_input,
        )
        state_weight, label_weight = layer.weight.tensor_split([states.shape[2]], 1)
        projected_labels = F.linear(self.parent_label.weight, label_weight)
        cell_states, logits = self.decoder.create_states(states), []
        labels = tree.order.new_full(cell_states.shape[:2], self.spec.num_labels)
        dropout_mask = self.dropout(torch.ones_like(cell_states[:, 0, 0]))
        for node, projected in enumerate(
            F.linear(sorted_states, state_weight, layer.bias).unbind(1)
        ):
            parent = tree.parent[:, node, None]
            parent_labels = projected_labels.index_select(0, labels.gather(1, parent)[:, 0])
            cell_states = self.decoder(
                projected + parent_labels, cell_states, node, parent, dropout_mask
            )
            logits.append(self.classifier(cell_states[:, node, 0]))
            labels[:, node] = logits[-1][:, :-1].argmax(1)
        return torch.stack(logits, 1).take_along_dim(tree.order.argsort(1)[..., None], 1)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        inputs, mask, label_logits = self.box(entities), entities.mask, None
        scores = self.scorer(inputs, entities).float()
        tree = build_position_ordered_tree(scores.sigmoid(), entities)
        context = self.object_context(inputs, tree)
        if not entities.labels_given:
            label_logits = self.compute_label_logits(torch.cat([inputs, context], -1), tree)
        labels = predict_labels(entities, label_logits)
        states = self.edge_context(self.build_edge_inputs(inputs, context, labels), tree)
        fused = torch.cat(gather_roles(self.roles(states).relu(), pairs), 1)
        logits = self.out(self.gate(fused) * self.union(pairs))
        output = sgg.HeadOutput(logits, label_logits, labels=labels)
        if pairs.targets is not None:  # a mean over each image's N x N scores, and then over images
            weights = F.normalize(mask.float(), 1, 1)
            total = F.binary_cross_entropy_with_logits(
                scores,
                build_tree_targets(pairs),
                weights[:, None] * weights[..., None],
                reduction="sum",
            )
            output.losses["tree"] = sgg.Mean(total, len(mask))
        return output


class VCTree(ContextHead):
    released_network = ReleasedVCTree
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": QUICK_PRESET,
        "paper": PAPER_PRESET | {"dropout": 0.2},
    }

    def build_layers(self, hidden: int, dropout: float) -> None:
        self.ends = nn.Linear(hidden, 2 * SCORE_DIM)
        self.prior = nn.Parameter(torch.zeros(self.spec.num_labels, self.spec.num_labels))
        self.gate = nn.Linear(3 * SCORE_DIM + 1, 1)
        self.object_context, self.edge_context = TreeLSTM(hidden, hidden), TreeLSTM(hidden, hidden)
        self.decoder = TreeCell(hidden, hidden, 1)

    def infer_structure(self, boxes: Tensor, pairs: sgg.Pairs) -> tuple[Tree, dict[str, sgg.Mean]]:
        # Unnormalised, the least confident detection would score nearest to 0 and become the root.
        probs, losses = F.normalize(pairs.entities.label_probs, 1, -1), {}
        prior = probs @ (self.prior - 1) @ probs.mT
        subject, object = self.ends(boxes).relu().chunk(2, -1)
        subject, object = torch.broadcast_tensors(subject[:, :, None], object[:, None])
        gate_inputs = torch.cat([subject * object, subject, object, prior[..., None]], -1)
        logits = prior * self.gate(gate_inputs)[..., 0].sigmoid()
        if pairs.targets is not None:
            indices = pairs.image, pairs.subject, pairs.object
            targets = build_tree_targets(pairs)
            losses["tree"] = compute_relatedness_loss(logits[indices], targets[indices])
        return build_spanning_tree(logits.float().sigmoid(), pairs.entities.mask), losses

    def encode_objects(self, boxes: Tensor, structure: Tree) -> Tensor:
        return self.object_context(boxes, structure)

    def decode_labels(self, context: Tensor, entities: sgg.Entities, structure: Tree) -> Tensor:
        """Decode top-down, conditioning each box on the label of its parent."""
        image = torch.arange(len(context), device=context.device)
        prior, targets = compute_log_prior(entities.label_probs), entities.target_labels
        states, corrections = self.decoder.create_states(context), []
        embeddings = torch.zeros_like(states[:, :, 0])  # of each node's label
        nodes = zip(structure.order.T, structure.parent.T, strict=True)
        for node, (box, parent) in enumerate(nodes):
            projected = self.decoder.from_input(context[image, box] + embeddings[image, parent])
            states = self.decoder(projected, states, node, parent[:, None])
            corrections.append(self.correction(states[:, node, 0]))
            target = None if targets is None else targets[image, box]
            label = select_labels(prior[image, box] + corrections[-1], target)
            embeddings = embeddings.select_scatter(self.label(label), 1, node)
        return torch.stack(corrections, 1).take_along_dim(structure.order.argsort(1)[..., None], 1)

    def encode_edges(self, states: Tensor, structure: Tree) -> Tensor:
        return self.edge_context(states, structure)
