"""Sampling of training pairs. Each image draws from its own seed, on the host."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.modeling.pairwise.targets import MATCH_IOU
from sgg.structures.boxes import iou, is_overlapping
from sgg.structures.entities import Entities, Truth
from sgg.structures.padded import pad_arrays
from sgg.structures.pairs import Pairs
from sgg.utils.device import copy_to_device, find_nonzero

# Neural Motifs' limits per image: of all pairs, and of the positive (related) ones.
MAX_GT_PAIRS, MAX_GT_POSITIVES = 256, 64
MAX_DETECTED_PAIRS, MAX_DETECTED_POSITIVES = 64, 16
SGB_PAIRS_PER_RELATION = 4
SORT_KEY_LIMIT = 2**24
POSITIVE_KEY_OFFSET = 100.0  # exceeds the range of Gumbel noise


def _count_pairs(pairs: Pairs) -> np.ndarray:
    """Return [B] the pairs of each image. It waits for the device only if they are unknown."""
    if pairs.counts is not None:
        return pairs.counts
    return np.bincount(pairs.image.cpu().numpy(), minlength=len(pairs.entities.mask))


def _sample_sort_keys(counts: np.ndarray, targets: Truth, min_count: int = 1) -> np.ndarray:
    """Return [P] random keys below `SORT_KEY_LIMIT`; 0 in images with under `min_count` pairs."""
    keys, stops = np.zeros(counts.sum(), np.int64), counts.cumsum()
    generator = np.random.RandomState(0)  # reseeding is cheaper than a new generator
    for image in np.flatnonzero(counts >= min_count).tolist():
        generator.seed(targets.seeds[image] % 2**32)
        count, stop = counts[image], stops[image]
        keys[stop - count : stop] = generator.randint(SORT_KEY_LIMIT, size=count)
    return keys


def limit_pairs(pairs: Pairs, max_count: int, targets: Truth) -> Pairs:
    """Return at most `max_count` pairs per image: positives first, then random negatives."""
    assert pairs.targets is not None
    counts = _count_pairs(pairs)
    if counts.max() <= max_count:
        return pairs
    keys = copy_to_device(_sample_sort_keys(counts, targets, max_count + 1), pairs.image.device)
    groups = pairs.targets[:, -1].long().add(pairs.image, alpha=2)
    order = keys.add(groups, alpha=SORT_KEY_LIMIT).argsort(stable=True)
    ranks = np.arange(len(pairs)) - np.repeat(counts.cumsum() - counts, counts)
    indices = copy_to_device(np.flatnonzero(ranks < max_count), order.device)
    selected = pairs[order[indices].sort().values]
    selected.counts = counts.clip(max=max_count)
    return selected


def sample_gt_pairs(pairs: Pairs, is_positive: np.ndarray, targets: Truth) -> Pairs:
    """Return Motifs' sample for ground-truth boxes, whose limits are pooled over the batch.

    Args:
        is_positive: [P] on the host, from `classify_pairs`.
    """
    order = _sample_sort_keys(_count_pairs(pairs), targets).argsort(kind="stable")
    is_negative, image_count = ~is_positive[order], len(targets.mask)
    positives = order[~is_negative][: MAX_GT_POSITIVES * image_count]
    negatives = order[is_negative][: MAX_GT_PAIRS * image_count - len(positives)]
    is_selected = np.zeros_like(is_positive)
    is_selected[positives] = is_selected[negatives] = True
    return pairs.filter_rows(is_selected)


def _pad_relations(targets: Truth) -> tuple[np.ndarray, np.ndarray]:
    """Return [B, R, 5] subject, object, predicate, is valid and is active; and the counts [B]."""
    relations = targets.relation_array
    counts = np.bincount(relations[:, 0], minlength=len(targets.counts))
    rows = np.column_stack([relations[:, 1:], np.ones(len(relations), int), ~targets.ignored_array])
    return pad_arrays(np.split(rows, counts.cumsum()[:-1])), counts


def _sample_gumbel_noise(
    entities: Entities, relation_counts: np.ndarray, targets: Truth
) -> list[Tensor]:
    """Return noise for relations [B, R], their subjects and objects [B, R, N], and pairs [B, N, N].

    The valid entries of an image do not depend on the padding.
    """
    (image_count, length), max_count = entities.mask.shape, max(relation_counts.max(), 1)
    shapes = (max_count,), (max_count, length), (max_count, length), (length, length)
    arrays = [np.zeros((image_count, *shape), np.float32) for shape in shapes]
    for image, (rows, boxes) in enumerate(zip(relation_counts, entities.counts, strict=True)):
        generator = np.random.default_rng(targets.seeds[image])
        valid_shapes = (rows,), (rows, boxes), (rows, boxes), (boxes, boxes)
        for array, shape in zip(arrays, valid_shapes, strict=True):
            array[image][tuple(map(slice, shape))] = generator.gumbel(size=shape)
    return [copy_to_device(array, entities.mask.device) for array in arrays]


class _DetectionSampler:
    """The matches between a batch's R padded relations and its N detections, with random noise."""

    def __init__(self, entities: Entities, targets: Truth) -> None:
        assert entities.target_labels is not None
        self.entities, device = entities, entities.mask.device
        relations, relation_counts = _pad_relations(targets)
        gt_subjects, gt_objects, self.predicates, is_valid, is_active = copy_to_device(
            relations, device
        ).unbind(-1)
        self.is_active = is_active.bool()  # [B, R]
        self.relation_noise, self.subject_noise, self.object_noise, self.pair_noise = (
            _sample_gumbel_noise(entities, relation_counts, targets)
        )
        ious = iou(targets.boxes[:, :, None], entities.boxes[:, None])  # [B, G, N]
        is_same_label = targets.labels[:, :, None] == entities.target_labels[:, None]
        ious = ious * (is_same_label & (ious >= MATCH_IOU) & targets.mask[:, :, None])
        self.subject_ious = ious.take_along_dim(gt_subjects[..., None], 1) * is_valid[..., None]
        self.object_ious = ious.take_along_dim(gt_objects[..., None], 1)  # [B, R, N]
        self.is_pair = ~torch.eye(entities.mask.shape[1], dtype=torch.bool, device=device)
        is_foreground = ious.any(1)
        # [B, N, N] the pairs of foreground boxes that match no relation.
        self.is_negative = is_foreground[:, :, None] & is_foreground[:, None] & self.is_pair
        self.is_negative &= self.subject_ious.mT @ self.object_ious == 0

    def select_pairs(
        self, keys: Tensor, indices: Tensor, num_predicates: int, max_positives: int, max_count: int
    ) -> Pairs:
        """Return up to `max_count` pairs per image, positives first, after one device wait.

        Args:
            keys: [B, R, K] the random priority of each relation's K pairs; -inf for no pair.
            indices: [B, R, K] of those pairs among the N x N.
        """
        length, predicates = self.entities.mask.shape[1], self.predicates[..., None].expand_as(keys)
        keys = (keys + POSITIVE_KEY_OFFSET).where(self.is_active[..., None], -torch.inf).flatten(1)
        keys, positives = keys.topk(min(max_positives, keys.shape[1]))
        # The candidates of an image are its positives, followed by all N x N pairs.
        keys = torch.cat([keys, self.pair_noise.where(self.is_negative, -torch.inf).flatten(1)], 1)
        all_indices = torch.arange(length**2, device=keys.device).expand(len(keys), -1)
        indices = torch.cat([indices.flatten(1).gather(1, positives), all_indices], 1)
        labels = predicates.flatten(1).gather(1, positives)
        labels = F.pad(labels, (0, length**2), value=num_predicates)
        keys, candidates = keys.topk(min(max_count, keys.shape[1]))
        is_selected = keys > -torch.inf
        counts = is_selected.sum(1).cpu().numpy()
        images, ranks = find_nonzero(is_selected, int(counts.sum())).unbind(1)
        selected = images, candidates[images, ranks]
        indices, soft_labels = indices[selected], F.one_hot(labels[selected], num_predicates + 1)
        pairs = Pairs(
            images, indices // length, indices % length, self.entities, soft_labels.float()
        )
        pairs.counts = counts
        return pairs


def sample_detected_pairs(entities: Entities, targets: Truth, num_predicates: int) -> Pairs:
    """Return Motifs' sample for SGDet, after one device wait.

    Each ground-truth relation draws one matching pair, in proportion to the product of its two
    IoUs. The negatives are overlapping pairs of foreground boxes that match no relation.
    """
    sampler, boxes = _DetectionSampler(entities, targets), entities.pixel_boxes
    sampler.is_negative &= is_overlapping(boxes[:, :, None], boxes[:, None])
    # The Gumbel-max trick draws a subject from its marginal, and then a different box as object.
    object_ious = sampler.object_ious
    marginals = sampler.subject_ious * (object_ious.sum(2, keepdim=True) - object_ious)
    subjects = (marginals.log() + sampler.subject_noise).argmax(2, keepdim=True)
    objects = (object_ious.scatter(2, subjects, 0).log() + sampler.object_noise).argmax(2, True)
    keys = sampler.relation_noise.where(marginals.any(2), -torch.inf)[..., None]
    indices = subjects * boxes.shape[1] + objects
    return sampler.select_pairs(
        keys, indices, num_predicates, MAX_DETECTED_POSITIVES, MAX_DETECTED_PAIRS
    )


def sample_sgb_pairs(
    entities: Entities, targets: Truth, num_predicates: int, max_count: int
) -> Pairs:
    """Return Scene-Graph-Benchmark's sample for SGDet: up to `max_count` pairs per image.

    Unlike in `sample_detected_pairs`, a relation draws up to four matching pairs, and negatives
    need not overlap. At most a quarter of `max_count` are positive.
    """
    sampler = _DetectionSampler(entities, targets)
    weights = sampler.subject_ious[..., None] * sampler.object_ious[:, :, None] * sampler.is_pair
    draws = (weights.log() + sampler.pair_noise[:, None]).flatten(2)
    draws, indices = draws.topk(min(SGB_PAIRS_PER_RELATION, draws.shape[2]))
    keys = draws + sampler.relation_noise[..., None]
    return sampler.select_pairs(keys, indices, num_predicates, -(-max_count // 4), max_count)
