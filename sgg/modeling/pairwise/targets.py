"""The training targets of entities and pairs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.structures.boxes import iou
from sgg.structures.entities import Entities, Truth
from sgg.structures.pairs import Pairs
from sgg.utils.device import HostTransfer

MATCH_IOU = 0.5
KEY_BASE = 2**21  # above every box index and label index


def match_entities(
    entities: Entities, targets: Truth, *, by_label: bool = True
) -> tuple[Tensor, Tensor]:
    """Return [B, N] the index of each entity's ground-truth box, and [B, N] whether it has one.

    With `by_label`, a box of the entity's label is preferred among those above `MATCH_IOU`.
    """
    if entities.boxes_given:
        indices = torch.arange(entities.mask.shape[1], device=entities.mask.device)
        return indices.expand_as(entities.mask), entities.mask
    ious = iou(entities.boxes[:, :, None], targets.boxes[:, None]) * targets.mask[:, None]
    is_preferred = (ious >= MATCH_IOU) & (entities.labels[:, :, None] == targets.labels[:, None])
    best_scores, indices = (ious + is_preferred * by_label).max(-1)
    return indices, (best_scores >= MATCH_IOU) & entities.mask


def count_predicates(
    keys: Tensor, predicates: Tensor, query_keys: Tensor, size: int, weights: Tensor | None = None
) -> Tensor:
    """Return [..., size] for each of `query_keys` [...], the predicate histogram of that key.

    Args:
        keys: [M] the key of each relation.
        predicates: [M], each below `size`.
        weights: [M] what each relation counts as; by default 1.
    """
    sorted_keys = F.pad(keys.sort().values, (0, 1), value=2**62)  # a sentinel above every key
    table = torch.zeros(len(sorted_keys), size, device=keys.device)
    values = table.new_ones(len(keys)) if weights is None else weights.to(table)
    table.view(-1).index_add_(
        0, predicates.add(torch.searchsorted(sorted_keys, keys), alpha=size), values
    )
    indices = torch.searchsorted(sorted_keys, query_keys)
    return table[indices.where(sorted_keys[indices] == query_keys, len(keys))]


def compute_pair_targets(
    pairs: Pairs,
    gt_indices: Tensor,
    is_matched: Tensor,
    targets: Truth,
    num_predicates: int,
    weights: Tensor | None = None,
) -> Tensor:
    """Return soft labels [P, predicates + 1]: each pair's annotations, or else "no relation".

    Args:
        gt_indices: With `is_matched`, [B, N] from `match_entities`.
        weights: [M] of the relations in `targets`.
    """
    *endpoints, predicates = targets.relations.T
    gt_keys, keys = encode_keys(*endpoints), _encode_matched_pairs(pairs, gt_indices, is_matched)
    counts = count_predicates(gt_keys, predicates, keys, num_predicates + 1, weights)
    totals = counts.sum(1)
    counts[:, -1] = totals == 0
    return counts.div_(totals.clamp(min=1)[:, None])


def _encode_matched_pairs(pairs: Pairs, gt_indices: Tensor, is_matched: Tensor) -> Tensor:
    """Return [P] the key of each pair's ground-truth boxes, or -1 if either box has none."""
    keys = encode_keys(pairs.image, *pairs.ends(gt_indices))
    if pairs.entities.boxes_given:
        return keys
    return keys.where(torch.logical_and(*pairs.ends(is_matched)), -1)


def classify_pairs(
    pairs: Pairs, gt_indices: Tensor, is_matched: Tensor, targets: Truth
) -> tuple[np.ndarray, np.ndarray]:
    """Return host masks [P] of the positive pairs, and of those with only ignored relations.

    It sets `pairs.counts`, and waits once unless `pairs` are all pairs of ground-truth boxes.
    """
    box_counts, is_active = targets.counts, ~targets.ignored_array
    counts = box_counts * (box_counts - 1)
    if pairs.entities.boxes_given and np.array_equal(pairs.counts, counts):  # type: ignore[arg-type]
        image, subject, object, _ = targets.relation_array.T
        rows = (counts.cumsum() - counts)[image] + subject * (box_counts[image] - 1)
        keys, gt_keys = np.arange(len(pairs)), rows + object - (object > subject)
    elif len(pairs):
        device_keys = _encode_matched_pairs(pairs, gt_indices, is_matched)
        tensors = [pairs.image, device_keys, encode_keys(*targets.relations.T[:3])]
        images, keys, gt_keys = HostTransfer(tensors).wait()
        pairs.counts = np.bincount(images, minlength=len(counts))
    else:
        pairs.counts = np.zeros_like(counts)
        return np.zeros(0, bool), np.zeros(0, bool)
    is_positive = np.isin(keys, gt_keys[is_active])
    return is_positive, np.isin(keys, gt_keys[~is_active]) & ~is_positive


def encode_keys(keys: Tensor, *indices: Tensor) -> Tensor:
    """Pack the image indices `keys`, and up to two box or label `indices`, into one integer."""
    for index in indices:
        keys = index.add(keys, alpha=KEY_BASE)
    return keys
