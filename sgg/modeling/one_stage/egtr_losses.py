"""EGTR's matching and losses. The matches are solved on the host, which also builds the targets."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from sgg.modeling.matcher import (
    DETR_WEIGHTS,
    GIOU_WEIGHT,
    compute_box_cost,
    copy_matches,
    get_target_indices,
    solve_assignments,
    split_layer_losses,
)
from sgg.modeling.query_matching import FOCAL_ALPHA, LOG_EPSILON, compute_focal_cost
from sgg.structures.boxes import compute_giou, compute_l1_distance
from sgg.structures.entities import Truth
from sgg.structures.losses import Mean, full_precision
from sgg.utils.device import HostTransfer, copy_to_device


@dataclass(frozen=True)
class LossConfig:
    """The settings of `EGTR` with the same names."""

    label_weight: float
    relation_weight: float
    connectivity_weight: float
    smoothing: float
    matched_negatives: int
    unmatched_negatives: int


class ObjectMatches(NamedTuple):
    """The last layer's match of each ground-truth object, as host arrays [B, G]."""

    queries: np.ndarray  # -1 for padding, and for the objects that remain if there are more than Q
    uncertainties: np.ndarray  # 0 to 1, increasing with the matching cost


class EntityCriterion:
    """Starts the matching of L decoder layers. Only `compute_losses` waits for the device.

    Args:
        logits: [L, B, Q, labels], with `boxes` [L, B, Q, 4].
    """

    def __init__(self, logits: Tensor, boxes: Tensor, truth: Truth, config: LossConfig) -> None:
        self.logits, self.boxes, self.truth, self.config = logits, boxes, truth, config
        image, index = get_target_indices(truth.counts, logits.device)
        self.labels, self.target_boxes = truth.labels[image, index], truth.boxes[image, index]
        with torch.no_grad():
            label_costs = config.label_weight * compute_focal_cost(logits.mT[:, image, self.labels])
            box_costs = compute_box_cost(boxes.index_select(1, image), self.target_boxes)
        self.transfer = HostTransfer([label_costs + box_costs])

    @full_precision
    def compute_losses(self) -> tuple[dict[str, Mean], ObjectMatches]:
        """Return the focal, L1 and GIoU losses of each layer, and the last layer's matches."""
        logits, (costs,) = self.logits, self.transfer.wait()
        assignments = solve_assignments(costs, self.truth.counts)
        layer, output, target = copy_matches(assignments, logits.shape[:3], logits.device)
        positives = output * logits.shape[-1] + self.labels[target]
        one_hot = logits.new_zeros(logits.numel()).index_fill(0, positives, 1).view_as(logits)
        focal = sigmoid_focal_loss(logits, one_hot, FOCAL_ALPHA).sum((1, 2, 3))
        pair = self.boxes.flatten(0, 2).index_select(0, output), self.target_boxes[target]
        zeros, count = torch.zeros_like(focal), int(self.truth.counts.sum())
        losses = {
            "label": Mean(focal, count),
            "l1": Mean(zeros.index_add(0, layer, compute_l1_distance(*pair)), count),
            "giou": Mean(zeros.index_add(0, layer, 1 - compute_giou(*pair)), count),
        }
        weights = np.tile((self.config.label_weight, *DETR_WEIGHTS), (len(logits), 1))
        return split_layer_losses(losses, weights), self._collect_matches(costs, assignments)

    def _collect_matches(self, costs: np.ndarray, assignments: np.ndarray) -> ObjectMatches:
        counts, config, shape = self.truth.counts, self.config, self.truth.labels.shape
        _, image, query, target = assignments[:, assignments[0] == len(costs) - 1]
        index = image, target - (counts.cumsum() - counts)[image]
        min_cost = config.label_weight * (1 - FOCAL_ALPHA) * math.log(LOG_EPSILON) - GIOU_WEIGHT
        queries, uncertainties = np.full(shape, -1), np.ones(shape)
        queries[index] = query
        uncertainties[index] = expit(costs[-1, target, query] - min_cost + logit(config.smoothing))
        return ObjectMatches(queries, uncertainties)


def _sum_hard_negatives(logits: Tensor, is_candidate: Tensor, counts: np.ndarray) -> Mean:
    """Return the loss of each image's `counts` [B] largest candidates among `logits` [B, ...]."""
    candidates = logits.where(is_candidate, -torch.inf).flatten(1)
    largest = candidates.topk(min(int(counts.max()), candidates.shape[1])).values
    ranks = torch.arange(largest.shape[1], device=logits.device)
    is_selected = (ranks < copy_to_device(counts, logits.device)[:, None]) & (largest > -torch.inf)
    return Mean((F.softplus(largest) * is_selected).sum(), is_selected.sum())


@full_precision
def compute_relation_losses(
    logits: Tensor,
    connectivity: Tensor,
    truth: Truth,
    matches: ObjectMatches,
    config: LossConfig,
    *,
    samples_negatives: bool,
) -> dict[str, Mean]:
    """Return the binary cross-entropies, each computed as softplus(logit) - target * logit.

    Args:
        logits: [B, Q, Q, predicates], with `connectivity` [B, Q, Q].
        samples_negatives: Use only the hardest negatives, instead of every entry of `logits`.
    """
    device, (image, *endpoints, predicate) = logits.device, truth.relation_array.T
    queries = matches.queries[image, np.stack(endpoints)]
    targets = (1 - matches.uncertainties[image, np.stack(endpoints)]).prod(0).astype(np.float32)
    is_matched = (queries >= 0).all(0)
    entries = np.ravel_multi_index((image, *queries.clip(0), predicate), logits.shape)
    rows = np.flatnonzero(is_matched & ~truth.ignored_array)
    rows = rows[np.unique(entries[rows], return_index=True)[1]]
    positives = logits.flatten().index_select(0, copy_to_device(entries[rows], device))
    if samples_negatives:
        is_negative = torch.ones_like(logits, dtype=torch.bool)
        is_negative.view(-1).index_fill_(0, copy_to_device(entries[is_matched], device), False)
        has_object = (matches.queries[..., None] == np.arange(logits.shape[1])).any(1)
        query_mask = copy_to_device(has_object, device)
        pair_mask = query_mask[:, :, None, None] & query_mask[:, None, :, None]
        counts = np.bincount(image[rows], minlength=len(logits))
        terms = [
            Mean(F.softplus(positives).sum(), len(rows)),
            _sum_hard_negatives(logits, is_negative & pair_mask, counts * config.matched_negatives),
            _sum_hard_negatives(logits, ~pair_mask, counts * config.unmatched_negatives),
        ]
    else:
        terms = [Mean(F.softplus(logits).sum(), logits.numel())]
    target_term = -(positives * copy_to_device(targets[rows], device)).sum()
    relation = Mean(sum((t.total for t in terms), target_term), sum(t.rows for t in terms))
    related = copy_to_device(np.unique(entries[is_matched] // logits.shape[-1]), device)
    total = F.softplus(connectivity).sum() - connectivity.flatten().index_select(0, related).sum()
    return {
        "relation": relation.times(config.relation_weight),
        "connectivity": Mean(total, connectivity.numel()).times(config.connectivity_weight),
    }
