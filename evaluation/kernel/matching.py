"""Match ranked triplets to ground-truth relations.

IoUs use the dtype of the boxes and Scene-Graph-Benchmark's order of operations, so that values
at the threshold round identically. Shapes: G ground-truth boxes, M relations, N predicted boxes.
"""

from typing import Any

import numpy as np

from sgg.evaluation.kernel import compiled

MISSED = -1
IOU_THRESHOLD, DUPLICATE_IOU_THRESHOLD = 0.5, 0.9

# Matching rules: which of the relations with the same labels and predicate a triplet matches.
MATCH_ALL = 0  # all with IoU >= threshold
MATCH_BEST_UNMATCHED = 1  # the unmatched one with the highest IoU
MATCH_BEST = 2  # the one with the highest IoU > threshold, even if it is already matched

# Columns of `find_first_hits`. A phrase is matched by the union of its subject and object boxes.
SUBJECT_LABEL, OBJECT_LABEL, PREDICATE, RANK, PHRASE_RANK, NG_RANK, NG_PHRASE_RANK = range(7)
NUM_COLUMNS = 7

Box = tuple[Any, Any, Any, Any]


@compiled
def _get_box(boxes: np.ndarray, row: int) -> Box:
    return boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]


@compiled
def _get_union_box(a: Box, b: Box) -> Box:
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


@compiled
def _compute_iou(a: Box, b: Box, inclusive: bool) -> Any:
    """Return the IoU. With `inclusive`, both corner pixels belong to a box."""
    offset, zero = np.float32(inclusive), np.float32(0)
    width = max(min(a[2], b[2]) - max(a[0], b[0]) + offset, zero)
    height = max(min(a[3], b[3]) - max(a[1], b[1]) + offset, zero)
    area_a = (a[2] - a[0] + offset) * (a[3] - a[1] + offset)
    area_b = (b[2] - b[0] + offset) * (b[3] - b[1] + offset)
    union = area_a + area_b - width * height
    return width * height / union if union > 0 else 1.0 - offset  # sgbench matches empty boxes


@compiled
def find_first_hits(
    gt_boxes: np.ndarray,
    gt_labels: np.ndarray,
    relations: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    gt_indices: np.ndarray,
    constrained: np.ndarray,
    unconstrained: np.ndarray,
    rule: int,
    inclusive: bool,
) -> np.ndarray:
    """Return [M, NUM_COLUMNS]: each relation's classes and the 0-based ranks of its first hits.

    Args:
        relations: [M, 3] subject box, object box, predicate.
        gt_indices: [N] the result of `assign_boxes`, or empty to match by IoU.
        constrained: [K, 3] triplets ranked under the graph constraint.
        unconstrained: [K, 3] triplets ranked without it.
        rule: One of the `MATCH_*` constants.
    """
    hits = np.empty((len(relations), NUM_COLUMNS), np.int32)
    predicate_mask = 0  # one bit per ground-truth predicate, modulo 64
    for row in range(len(relations)):
        hits[row, SUBJECT_LABEL] = gt_labels[relations[row, 0]]
        hits[row, OBJECT_LABEL] = gt_labels[relations[row, 1]]
        hits[row, PREDICATE] = relations[row, 2]
        predicate_mask |= 1 << (relations[row, 2] & 63)

    for column in range(RANK, NUM_COLUMNS):
        triplets = constrained if column < NG_RANK else unconstrained
        for row in range(len(relations)):
            hits[row, column] = MISSED
        for rank in range(len(triplets)):
            subject, object, predicate = triplets[rank, 0], triplets[rank, 1], triplets[rank, 2]
            if not predicate_mask >> (predicate & 63) & 1:
                continue
            best_row, best_iou = -1, 0.0
            for row in range(len(relations)):
                if (
                    (hits[row, PREDICATE] != predicate)
                    | (hits[row, SUBJECT_LABEL] != labels[subject])
                    | (hits[row, OBJECT_LABEL] != labels[object])
                    | ((hits[row, column] != MISSED) & (rule != MATCH_BEST))
                ):
                    continue
                a, b = relations[row, 0], relations[row, 1]
                gt_subject, gt_object = _get_box(gt_boxes, a), _get_box(gt_boxes, b)
                endpoints = _get_box(boxes, subject), _get_box(boxes, object)
                if column in (PHRASE_RANK, NG_PHRASE_RANK):
                    gt_union = _get_union_box(gt_subject, gt_object)
                    iou = _compute_iou(gt_union, _get_union_box(*endpoints), inclusive)
                elif len(gt_indices):
                    iou = 1.0 if gt_indices[subject] == a and gt_indices[object] == b else 0.0
                else:
                    subject_iou = _compute_iou(gt_subject, endpoints[0], inclusive)
                    iou = min(subject_iou, _compute_iou(gt_object, endpoints[1], inclusive))
                if iou < IOU_THRESHOLD or (iou == IOU_THRESHOLD and rule == MATCH_BEST):
                    continue
                if rule == MATCH_ALL:
                    hits[row, column] = rank
                elif iou > best_iou:
                    best_row, best_iou = row, iou
            if best_row >= 0 and hits[best_row, column] == MISSED:
                hits[best_row, column] = rank
    return hits


@compiled
def assign_boxes(
    gt_boxes: np.ndarray,
    gt_labels: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    inclusive: bool,
) -> np.ndarray:
    """Return [N]: the ground-truth box of equal label with the highest IoU, or -1 if too low."""
    gt_indices = np.empty(len(boxes), np.int64)
    for box in range(len(boxes)):
        gt_indices[box], best_iou = -1, 0.0
        for gt_index in range(len(gt_boxes)):
            if labels[box] == gt_labels[gt_index]:
                iou = _compute_iou(_get_box(boxes, box), _get_box(gt_boxes, gt_index), inclusive)
                if iou >= IOU_THRESHOLD and iou > best_iou:
                    gt_indices[box], best_iou = gt_index, iou
    return gt_indices


@compiled
def merge_duplicate_boxes(boxes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return [N] group indices, or an empty array if there are no duplicate boxes.

    A group is a connected component of boxes with equal labels and a high IoU.
    """
    box_groups, has_duplicates = np.empty(len(boxes), np.int64), False
    for box in range(len(boxes)):
        box_groups[box] = box
        for other in range(box):
            old_group, new_group = box_groups[box], box_groups[other]
            if labels[box] == labels[other] and old_group != new_group:
                iou = _compute_iou(_get_box(boxes, box), _get_box(boxes, other), True)
                if iou >= DUPLICATE_IOU_THRESHOLD:
                    has_duplicates = True
                    for member in range(box + 1):
                        if box_groups[member] == old_group:
                            box_groups[member] = new_group
    return box_groups if has_duplicates else box_groups[:0]


@compiled
def deduplicate_relations(relations: np.ndarray) -> np.ndarray:
    """Return the first occurrence of each row of `relations` [M, 3], in order."""
    unique, length = np.empty_like(relations), 0
    for row in range(len(relations)):
        s, o, p = relations[row, 0], relations[row, 1], relations[row, 2]
        is_duplicate = False
        for i in range(length):
            is_duplicate |= (unique[i, 0] == s) & (unique[i, 1] == o) & (unique[i, 2] == p)
        unique[length, 0], unique[length, 1], unique[length, 2] = s, o, p
        length += not is_duplicate
    return unique[:length]


@compiled
def classify_misses(
    gt_boxes: np.ndarray,
    gt_labels: np.ndarray,
    relations: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    gt_indices: np.ndarray,
    pairs: np.ndarray,
    matrix: np.ndarray,
    predicates: np.ndarray,
    max_scores: np.ndarray,
    predicates_per_pair: int,
    unique_pairs: bool,
    inclusive: bool,
) -> np.ndarray:
    """Return [M, 2]: each relation's miss cause, and the top predicate of its best pair or -1.

    A cause is an index into `result.CAUSES`. The four arrays from `pairs` on are as in
    `ranking.rank_constrained`. Each row contributes its top `predicates_per_pair` predicates;
    with `unique_pairs`, that limit applies to all rows of a pair together.
    """
    is_match = np.zeros((len(gt_boxes), len(boxes)), np.bool_)
    match_levels = np.zeros(len(gt_boxes), np.int32)  # 1: box matches; 2: its label too
    has_match = np.zeros(len(boxes), np.bool_)
    for gt_index in range(len(gt_boxes)):
        for box in range(len(boxes)):
            iou = _compute_iou(_get_box(gt_boxes, gt_index), _get_box(boxes, box), inclusive)
            if iou >= IOU_THRESHOLD:
                is_same_label = labels[box] == gt_labels[gt_index]
                match_levels[gt_index] = max(match_levels[gt_index], 1 + is_same_label)
                is_assigned = not len(gt_indices) or gt_indices[box] == gt_index
                is_match[gt_index, box] = is_same_label and is_assigned
                has_match[box] |= is_same_label
    rows, count = np.empty(len(pairs), np.int64), 0
    for row in range(len(pairs)):
        rows[count] = row
        count += has_match[pairs[row, 0]] & has_match[pairs[row, 1]]

    diagnoses = np.empty((len(relations), 2), np.int32)
    for relation in range(len(relations)):
        a, b, gt_predicate = relations[relation, 0], relations[relation, 1], relations[relation, 2]
        predicted, best_score, is_ranked = -1, -np.inf, False
        for row in rows[:count]:
            subject, object = pairs[row, 0], pairs[row, 1]
            if not (is_match[a, subject] and is_match[b, object]):
                continue
            score, rank = max_scores[row], 0
            if len(predicates):
                top_predicate, gt_score = predicates[row], score
                rank = 0 if top_predicate == gt_predicate else predicates_per_pair
            else:
                score = score * scores[subject] * scores[object]
                top_predicate, gt_score = 0, matrix[row, gt_predicate]
                for other in range(matrix.shape[1]):
                    rank += (matrix[row, other], -other) > (gt_score, -gt_predicate)
                    if matrix[row, other] > matrix[row, top_predicate]:
                        top_predicate = other
            for other in rows[: count if unique_pairs and rank < predicates_per_pair else 0]:
                if other != row and pairs[other, 0] == subject and pairs[other, 1] == object:
                    rank += (max_scores[other], -other) > (gt_score, -row)
            is_ranked |= rank < predicates_per_pair
            if score > best_score:
                predicted, best_score = top_predicate, score
        cause = min(match_levels[a], match_levels[b])
        diagnoses[relation, 0] = cause + (cause == 2 and (is_ranked or predicted < 0))
        diagnoses[relation, 1] = predicted
    return diagnoses
