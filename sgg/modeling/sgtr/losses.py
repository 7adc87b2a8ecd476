"""Matching of SGTR's candidates to the ground-truth triplets, and the losses of the matches."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.modeling import matcher
from sgg.modeling.corner_shift import RELEASE_SHIFT, shift_corners, shift_detr_boxes
from sgg.modeling.sgtr.assembling import select_endpoints
from sgg.modeling.sgtr.network import PredicateNodes
from sgg.structures.boxes import compute_giou, compute_l1_distance, get_centres
from sgg.structures.entities import Entities, Truth
from sgg.structures.losses import Mean, full_precision
from sgg.utils.device import HostTransfer

COST_BASE, LABEL_COST, L1_COST = 32.0, 0.5, 0.6
LABEL_WEIGHT, NO_RELATION_WEIGHT, AUXILIARY_WEIGHT = 0.3, 0.08, 0.5
FOCAL_ALPHA = 0.25
MAX_CANDIDATES = 4096


@dataclass(frozen=True)
class LossConfig:
    """The values that differ between the authors' recipes. The defaults are Visual Genome's."""

    top_k: int = 25
    cost_centres: float = 0.6
    cost_giou: float = 1.0
    cost_correspondence: float = 0.01
    indicator_boxes: float = 0.5
    as_released: bool = False
    entity_weights: tuple[float, float] = (1.0, 1.0)  # of L1 and GIoU, in the DETR's last layer
    follows_release: bool = False  # in its targets, its choice between matches, and its shift

    @property
    def box_shift(self) -> float:
        return RELEASE_SHIFT * self.follows_release


@dataclass
class Triplets:
    """A batch's M ground-truth triplets, ordered by image. The axis of length 2 is the role."""

    counts: np.ndarray  # [B] on the host
    images: Tensor  # [M]
    predicates: Tensor  # [M]
    labels: Tensor  # [2, M]
    boxes: Tensor  # [2, M, 4]
    ignored: Tensor  # [M] by resampling

    @classmethod
    def from_targets(cls, targets: Truth) -> Self:
        """Collect the unique relations. A duplicate would train two queries on one target."""
        rows, inverse = np.unique(targets.relation_array, axis=0, return_inverse=True)
        active_counts = np.bincount(inverse.ravel()[~targets.ignored_array], minlength=len(rows))
        counts = np.bincount(rows[:, 0], minlength=len(targets.mask))
        table = np.column_stack([rows, active_counts])
        columns = matcher.copy_target_rows(table, targets.mask.device)
        endpoints = columns[0], columns[1:3]
        labels, boxes = targets.labels[endpoints], targets.boxes[endpoints]
        return cls(counts, columns[0], columns[3], labels, boxes, columns[4] == 0)


def sample_pair_predicates(targets: Truth) -> Truth:
    """Keep one random relation of each ordered pair, in the host arrays of `targets`."""
    rows = targets.relation_array
    counts = np.bincount(rows[:, 0], minlength=len(targets.seeds))
    # A child generator is independent of the augmentation, which has the same seed.
    generators = (np.random.default_rng(seed).spawn(1)[0] for seed in targets.seeds)
    order = np.concatenate(list(map(np.random.Generator.random, generators, counts))).argsort()
    selected = order[np.unique(rows[order, :3], axis=0, return_index=True)[1]]
    return replace(
        targets, relation_array=rows[selected], ignored_array=targets.ignored_array[selected]
    )


@torch.no_grad()
def compute_matching_cost(
    rounds: PredicateNodes, nodes: Entities, triplets: Triplets, config: LossConfig
) -> Tensor:
    """Return [L, M, R, K] each triplet's cost for the K candidates of its image's R queries."""
    shifts_centres, shift = config.as_released or config.follows_release, config.box_shift
    endpoints, scores = select_endpoints(rounds, nodes, config.top_k, shifts_centres, shift)
    images, gt_boxes = triplets.images, triplets.boxes[:, :, None]
    offsets = rounds.centres.index_select(2, images) - get_centres(gt_boxes)[:, None]
    predicate_probs = rounds.logits.softmax(-1).mT[:, images, triplets.predicates]
    query_cost = COST_BASE**-predicate_probs + config.cost_centres * offsets.abs().sum((0, -1))
    cost = (config.cost_correspondence * (1 - scores.mean(0))).index_select(1, images)
    cost += query_cost[..., None]
    indices = endpoints.flatten(3).index_select(2, images)

    def gather_endpoints(values: Tensor) -> tuple[Tensor, ...]:
        """Return `values` [2, M, N] at each candidate's subject and object, each [L, M, R, K]."""
        selected = values[:, None].expand(-1, len(cost), -1, -1).gather(3, indices)
        return selected.view(2, *cost.shape).unbind()

    # The power of a sum is a product, so it is computed for N entities, not R * K candidates.
    boxes, label_probs = nodes.boxes[images], nodes.label_probs.mT[images, triplets.labels]
    giou = compute_giou(shift_corners(boxes, shift), shift_corners(gt_boxes, shift)).clamp(min=0)
    cost.addcmul_(*gather_endpoints(COST_BASE**-label_probs), value=LABEL_COST)
    cost.addcmul_(*gather_endpoints(COST_BASE**-giou), value=config.cost_giou)
    for distances in gather_endpoints(compute_l1_distance(boxes, gt_boxes)):
        cost.add_(distances, alpha=L1_COST / 2)
    return cost


def select_candidates(cost: Tensor, triplets: Triplets) -> tuple[Tensor, Tensor]:
    """Return each triplet's G lowest costs [L, M, G], and their indices query * K + candidate.

    G is the most triplets in an image. Only an image's `MAX_CANDIDATES` candidates with the lowest
    cost for any of its triplets are eligible.

    Args:
        cost: [L, M, R, K] from `compute_matching_cost`.
    """
    cost = cost.flatten(2)
    round_count, _, candidate_count = cost.shape
    if (excess := candidate_count - MAX_CANDIDATES) > 0:
        min_costs = cost.new_full((round_count, len(triplets.counts), candidate_count), torch.inf)
        min_costs.scatter_reduce_(1, triplets.images[:, None].expand_as(cost), cost, "amin")
        excluded = min_costs.topk(excess, sorted=False).indices
        cost = cost.scatter(2, excluded.index_select(1, triplets.images), torch.inf)
    count = min(max(int(triplets.counts.max()), 1), candidate_count, MAX_CANDIDATES)
    costs, indices = cost.topk(count, largest=False)
    return costs, indices.int()


def match_candidates(
    costs: np.ndarray,
    candidates: np.ndarray,
    counts: np.ndarray,
    top_k: int,
    query_costs: np.ndarray | None = None,
) -> np.ndarray:
    """Return [4, n] the round, image, query and triplet of each match. A query keeps its cheapest.

    Args:
        costs: [L, M, G] from `select_candidates`, with the indices `candidates`.
        counts: [B] the triplets of each image.
        top_k: The candidates of each query.
        query_costs: [L, M, R] to choose between a query's matches, instead of their own costs.
    """
    matches = matcher.solve_assignments(costs, counts, candidates)
    layer, _, candidate, target = matches
    ranks = (candidates[layer, target] == candidate[:, None]).argmax(1)
    matches[2] //= top_k
    keys = np.ravel_multi_index(tuple(matches[:3]), matches[:3].max(1, initial=0) + 1)
    order = costs[layer, target, ranks].argsort(kind="stable")
    if query_costs is not None:
        order = order[query_costs[layer, target, matches[2]][order].argsort(kind="stable")]
    _, first_indices = np.unique(keys[order], return_index=True)
    return matches[:, order[first_indices]]


def compute_class_losses(rounds: PredicateNodes) -> Tensor:
    """Return [L, B, R, predicates + 1] each query's loss for each target; last is "no relation"."""
    logits = rounds.logits
    if not rounds.focal:
        return -logits.log_softmax(-1)
    probs = logits.sigmoid()
    positive = FOCAL_ALPHA * (1 - probs) ** 2 * F.softplus(-logits)
    negative = (1 - FOCAL_ALPHA) * probs**2 * F.softplus(logits)
    return negative.sum(-1, keepdim=True) + F.pad(positive - negative, (0, 1))


def compute_predicate_loss(
    class_losses: Tensor, matches: Tensor, triplets: Triplets, focal: bool
) -> Mean:
    """Return each round's classification loss [L]. An unmatched query's target is "no relation".

    Args:
        class_losses: From `compute_class_losses`.
        matches: [3, n] from `copy_matches`.
    """
    (_, output, target), shape = matches, class_losses.shape[:3]
    predicate_count = class_losses.shape[-1] - 1
    classes = output.new_full((*shape, 1), predicate_count)
    classes.view(-1).index_copy_(0, output, triplets.predicates[target])
    weights = class_losses.new_full(shape, 1 if focal else NO_RELATION_WEIGHT)
    weights.view(-1).index_copy_(0, output, (~triplets.ignored[target]).to(weights.dtype))
    totals = (class_losses.gather(-1, classes).squeeze(-1) * weights).sum((1, 2))
    if focal:
        return Mean(totals * (shape[2] / predicate_count), int(triplets.counts.sum()))
    return Mean(totals, weights.sum((1, 2)))


@full_precision
def compute_sgtr_losses(
    rounds: PredicateNodes,
    nodes: Entities,
    targets: Truth,
    config: LossConfig,
    entity_layers: matcher.Layers = (),
) -> dict[str, Mean]:
    """Match each round independently. Earlier rounds have half weight, except in the focal loss.

    Args:
        rounds: The outputs of all L decoder rounds.
        entity_layers: The outputs of the DETR's decoder layers, if it is trained jointly.
    """
    triplets = Triplets.from_targets(
        sample_pair_predicates(targets) if config.follows_release else targets
    )
    cost = compute_matching_cost(rounds, nodes, triplets, config)
    tensors = list(select_candidates(cost, triplets))
    if config.follows_release:  # the release indexes the R * K candidates by query
        tensors.append(cost.flatten(2)[..., : cost.shape[2]].contiguous())
    if entity_layers:
        entity_inputs = shift_detr_boxes(entity_layers, targets, config.box_shift)
        entity_criterion = matcher.DetrCriterion(*entity_inputs)
        tensors.append(entity_criterion.costs)
    transfer = HostTransfer(tensors)
    # These need no matches, so the device computes them while the host solves the assignments.
    class_losses, log_probs = compute_class_losses(rounds), rounds.label_logits.log_softmax(-1)
    costs, candidates, *other_costs = transfer.wait()
    query_costs = other_costs[0] if config.follows_release else None
    assignments = match_candidates(costs, candidates, triplets.counts, cost.shape[-1], query_costs)
    matches = matcher.copy_matches(assignments, rounds.logits.shape[:3], cost.device)

    boxes, gt_boxes = (shift_corners(x, config.box_shift) for x in (rounds.boxes, triplets.boxes))
    label, label_weight, l1, giou = matcher.compute_matched_losses(
        log_probs, boxes, matches, triplets.labels, gt_boxes
    )
    (layer, output, target), count = matches, int(triplets.counts.sum())
    centres = rounds.centres.flatten(1, 3).index_select(1, output)
    distances = (centres - get_centres(triplets.boxes).index_select(1, target)).abs().sum((0, 2))
    terms = {
        "predicate": compute_predicate_loss(class_losses, matches, triplets, rounds.focal),
        "centres": Mean(distances.new_zeros(len(cost)).index_add(0, layer, distances), count),
        "label": Mean(label.sum(0), label_weight[0]),
        "l1": Mean(l1.sum(0), count),
        "giou": Mean(giou.sum(0), count),
    }
    box_weight = config.indicator_boxes
    weights = np.tile([1, 1, LABEL_WEIGHT, box_weight, box_weight], (len(cost), 1))
    weights[:-1, int(rounds.focal) :] *= AUXILIARY_WEIGHT
    losses = matcher.split_layer_losses(terms, weights)
    if entity_layers:
        entity_losses = entity_criterion.compute_losses(
            other_costs[-1], config.entity_weights, (1, 1)
        )
        losses |= {f"entity/{name}": loss for name, loss in entity_losses.items()}
    return losses
