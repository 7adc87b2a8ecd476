"""Rank the triplets of one image by score.

Products are float32 and use Scene-Graph-Benchmark's order of operations, so that the same scores
tie. The earlier row wins a tie. Shapes: N boxes, P rows of pairs.
"""

import numpy as np

from sgg.evaluation.kernel import compiled

# Deduplication modes of the constrained list.
ALLOW_DUPLICATES, UNIQUE_PAIRS, UNIQUE_TRIPLETS = range(3)
NO_MIN_SCORE = float(np.finfo(np.float32).min)
MAX_INSERTION_TOP_K = 512  # above this, sorting is faster than insertion


def _compute_row_maxima(matrix: np.ndarray) -> np.ndarray:
    max_scores = np.empty(len(matrix), np.float32)
    for row in range(len(matrix)):
        max_score = matrix[row, 0]
        for column in range(matrix.shape[1]):
            value = matrix[row, column]
            max_score = value if value > max_score else max_score
        max_scores[row] = max_score
    return max_scores


# The scores are validated as finite, so fastmath is safe. It lets the maximum be vectorised.
compute_row_maxima = compiled(_compute_row_maxima, fastmath=True)


@compiled
def _find_nth_best(matrix: np.ndarray, row: int, max_score: float, n: int) -> int:
    """Return the column of the highest (n = 0) or second highest (n = 1) score of `row`."""
    first = 0
    while matrix[row, first] != max_score:
        first += 1
    if n == 0:
        return first
    second = 1 if first == 0 else 0
    for column in range(matrix.shape[1]):
        if column != first and matrix[row, column] > matrix[row, second]:
            second = column
    return second


def _insert_sorted(keys: np.ndarray, items: np.ndarray, slot: int, key: float, item: int) -> None:
    """Insert into the descending `keys[:slot]`, after equal keys, overwriting `slot`."""
    while slot > 0 and keys[slot - 1] < key:
        keys[slot], items[slot] = keys[slot - 1], items[slot - 1]
        slot -= 1
    keys[slot], items[slot] = key, item


_insert = compiled(_insert_sorted, inline="always")


@compiled
def _select_top_rows(
    keys: np.ndarray, groups: np.ndarray, max_per_group: int, top_k: int
) -> np.ndarray:
    """Return the `top_k` rows by key, at most `max_per_group` per group. Skip keys of -inf."""
    top_keys, rows, length = np.empty(top_k, np.float32), np.empty(top_k, np.int64), 0
    top_groups = np.empty(top_k, np.int64)  # unordered: used only to count a group's rows
    for row in range(len(keys)):
        key, group = keys[row], groups[row]
        if key == -np.inf or (length == top_k and key <= top_keys[top_k - 1]):
            continue
        group_size = 0
        for index in range(length):
            group_size += top_groups[index] == group
        if group_size >= max_per_group:
            slot = length - 1
            while groups[rows[slot]] != group:
                slot -= 1
            if key <= top_keys[slot]:
                continue
        elif length < top_k:
            slot, top_groups[length] = length, group
            length += 1
        else:
            slot, index = top_k - 1, 0
            while top_groups[index] != groups[rows[slot]]:
                index += 1
            top_groups[index] = group
        _insert(top_keys, rows, slot, key, row)
    return rows[:length]


@compiled
def rank_constrained(
    scores: np.ndarray,
    pairs: np.ndarray,
    matrix: np.ndarray,
    predicates: np.ndarray,
    max_scores: np.ndarray,
    box_groups: np.ndarray,
    sort_by_score: bool,
    deduplication: int,
    predicates_per_pair: int,
    min_score: float,
    top_k: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top triplets under the graph constraint, [K, 3], and their scores, [K].

    Args:
        scores: [N] box scores.
        pairs: [P, 2] subject and object box indices.
        matrix: [P, predicates] predicate scores, or [P, 1] scores of labelled triplets.
        predicates: [P] for labelled triplets, otherwise empty.
        max_scores: [P] the maximum of each row of `matrix`.
        box_groups: [N] the result of `matching.merge_duplicate_boxes`, or empty.
        predicates_per_pair: 1 or 2.
        min_score: Triplets with a lower score are dropped.
    """
    is_labelled, per_row = len(predicates) > 0, min(predicates_per_pair, matrix.shape[1])
    count = len(matrix) * per_row
    values, keys = np.empty(count, np.float32), np.empty(count, np.float32)
    groups = np.empty(count, np.int64)
    for row in range(len(matrix)):
        subject, object = pairs[row, 0], pairs[row, 1]
        for n in range(per_row):
            index, value = row * per_row + n, max_scores[row]
            if per_row > 1:  # PySGG multiplies in this order for Open Images
                column = _find_nth_best(matrix, row, value, n)
                value = scores[subject] * scores[object] * matrix[row, column]
            elif not is_labelled:
                value = value * scores[subject] * scores[object]
            values[index] = value
            keys[index] = -np.inf if value < min_score else value if sort_by_score else -index
            if deduplication == ALLOW_DUPLICATES:
                groups[index] = index
            elif len(box_groups):
                groups[index] = box_groups[subject] * len(scores) + box_groups[object]
            else:
                groups[index] = subject * len(scores) + object
            if deduplication == UNIQUE_TRIPLETS:
                column = 0 if is_labelled else _find_nth_best(matrix, row, max_scores[row], n)
                groups[index] += (predicates[row] if is_labelled else column) * len(scores) ** 2

    indices = _select_top_rows(keys, groups, predicates_per_pair, min(top_k, count))
    triplets, top_scores = np.empty((len(indices), 3), np.int64), np.empty(len(indices), np.float32)
    for rank, index in enumerate(indices):
        row, n = (index, 0) if per_row == 1 else (index // 2, index % 2)
        triplets[rank, 0], triplets[rank, 1] = pairs[row, 0], pairs[row, 1]
        top_scores[rank] = values[index]
        column = 0 if is_labelled else _find_nth_best(matrix, row, max_scores[row], n)
        triplets[rank, 2] = predicates[row] if is_labelled else column
    return triplets, top_scores


@compiled
def rank_unconstrained(
    scores: np.ndarray,
    pairs: np.ndarray,
    matrix: np.ndarray,
    predicates: np.ndarray,
    max_scores: np.ndarray,
    top_k: int,
    use_sort: bool | None,
) -> np.ndarray:
    """Return the top triplets among all predicates of all pairs, [K, 3].

    The arrays are as in `rank_constrained`. `use_sort` is True, or None for a `top_k` up to
    MAX_INSERTION_TOP_K: with None, numba prunes the sort and compiles in half the time.
    """
    is_labelled, column_count = len(predicates) > 0, matrix.shape[1]
    top_k = min(top_k, matrix.size)
    capacity = top_k if use_sort is None else matrix.size
    keys, indices = np.empty(capacity, np.float32), np.empty(capacity, np.int64)
    length, min_score = 0, -np.inf
    for row in range(len(matrix)):
        weight = np.float32(1) if is_labelled else scores[pairs[row, 0]] * scores[pairs[row, 1]]
        if weight * max_scores[row] <= min_score:
            continue
        for column in range(column_count):
            key = weight * matrix[row, column]
            if use_sort is not None:
                keys[length] = -key
                length += 1
            elif key > min_score:
                _insert(keys, indices, min(length, top_k - 1), key, row * column_count + column)
                length = min(length + 1, top_k)
                if length == top_k:
                    min_score = keys[top_k - 1]
    if use_sort is not None:
        indices = np.argsort(keys[:length], kind="mergesort")

    triplets = np.empty((min(length, top_k), 3), np.int64)
    for rank in range(len(triplets)):
        row, column = (indices[rank], 0) if is_labelled else divmod(indices[rank], column_count)
        triplets[rank, 0], triplets[rank, 1] = pairs[row, 0], pairs[row, 1]
        triplets[rank, 2] = predicates[row] if is_labelled else column
    return triplets


@compiled
def find_annotated_pairs(pairs: np.ndarray, relations: np.ndarray, box_count: int) -> np.ndarray:
    """Return the indices of the rows of `pairs` [P, 2] that have a ground-truth relation."""
    is_annotated = np.zeros((box_count, box_count), np.bool_)
    for row in range(len(relations)):
        is_annotated[relations[row, 0], relations[row, 1]] = True
    rows, length = np.empty(len(pairs), np.int64), 0
    for row in range(len(pairs)):
        rows[length] = row
        length += is_annotated[pairs[row, 0], pairs[row, 1]]
    return rows[:length]
