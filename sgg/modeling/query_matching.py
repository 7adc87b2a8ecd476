"""Matching a decoder's queries to ground-truth boxes."""

from dataclasses import replace

import torch
from torch import Tensor

from sgg.modeling.matcher import compute_box_cost, get_target_indices, solve_assignments
from sgg.structures.entities import Entities
from sgg.utils.device import HostTransfer, copy_to_device

FOCAL_ALPHA, LOG_EPSILON = 0.25, 1e-8


def compute_focal_cost(logits: Tensor) -> Tensor:
    """Return [...] Deformable DETR's class cost, from the `logits` [...] of the true classes."""
    probs = logits.sigmoid()
    positive = FOCAL_ALPHA * (1 - probs) ** 2 * (probs + LOG_EPSILON).log()
    return (1 - FOCAL_ALPHA) * probs**2 * (1 - probs + LOG_EPSILON).log() - positive


def match_given_boxes(
    entities: Entities, boxes: Tensor, label_probs: Tensor
) -> tuple[Entities, Tensor]:
    """Apply the "matched" rule: each ground-truth box takes one query, by DETR's box cost.

    Args:
        boxes: [B, Q, 4] of the queries, from 0 to 1, with their `label_probs` [B, Q, labels].

    Returns:
        `entities`, in SGCls with their queries' labels, and [B, N] the index of each one's query.
        The index is -1 for padding, and for the boxes that remain if there are more than Q.
    """
    device = entities.mask.device
    images, indices = get_target_indices(entities.counts, device)
    cost = compute_box_cost(boxes[images], entities.boxes[images, indices])
    matches = solve_assignments(HostTransfer([cost[None]]).wait()[0], entities.counts)
    image, query, target = copy_to_device(matches[1:], device)
    matched = image, indices[target]
    query_indices = torch.full_like(entities.labels, -1).index_put(matched, query)
    if entities.labels_given:
        return entities, query_indices
    probs = entities.label_probs.index_put(matched, label_probs[image, query])
    scores, labels = probs.max(-1)
    return replace(entities, labels=labels, label_probs=probs, scores=scores), query_indices
