"""Triplet deduplication. A ranking that is optimised for recall has many near-duplicates."""

import numpy as np

from sgg.data_prep.graph import Prediction

MAX_CANDIDATES, MAX_TRIPLETS = 300, 10
MIN_RELATIVE_SCORE = 0.3  # of the top score, since no absolute threshold suits all models
CLOSE_IOU, COINCIDENT_IOU, NESTED_FRACTION = 0.4, 0.85, 0.8
Triplet = tuple[int, int, int]


def rank_triplets(
    prediction: Prediction, max_count: int | None = MAX_CANDIDATES
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top triplets [T, 3] of subject, object and predicate, and their scores [T]."""
    predicates, scores = prediction.get_top_predicates()
    order = np.argsort(-scores, kind="stable")[:max_count]
    order = order[scores[order] > 0]
    return np.column_stack([prediction.pairs, predicates])[order], scores[order]


def find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return the ascending indices of the first occurrence of each row of `keys`."""
    return np.sort(np.unique(keys, return_index=True, axis=0)[1])


class _BoxOverlaps:
    """Matrices [N, N] that indicate which detections are duplicates."""

    def __init__(self, boxes: np.ndarray, labels: np.ndarray) -> None:
        starts, stops = boxes[:, :2], boxes[:, 2:]
        sizes = np.minimum(stops[:, None], stops) - np.maximum(starts[:, None], starts)
        intersection = sizes.clip(0).prod(2)
        self.areas, self.labels = (stops - starts).prod(1), labels
        union = self.areas[:, None] + self.areas - intersection
        is_nested = intersection > NESTED_FRACTION * np.minimum(self.areas[:, None], self.areas)
        self.is_close = (intersection > CLOSE_IOU * union) | np.eye(len(boxes), dtype=bool)
        self.is_same = (self.is_close | is_nested) & (labels[:, None] == labels)
        self.is_touching = (intersection > 0) & (labels[:, None] == labels)
        self.is_coincident = self.is_same | (intersection > COINCIDENT_IOU * union)

    def find_representative(self, box: int, selected: list[Triplet]) -> int:
        """Return the first box of `selected` that shows the same object as `box`, or `box`."""
        return next((i for triplet in selected for i in triplet[:2] if self.is_same[box, i]), box)

    def is_duplicate(self, new: Triplet, old: Triplet) -> bool:
        (s, o, predicate), (old_s, old_o, old_predicate) = new, old
        if predicate != old_predicate:
            return False
        small, large = (0, 1) if self.areas[s] < self.areas[o] else (1, 0)
        conflicts = new[small] == old[small] and self.labels[new[large]] == self.labels[old[large]]
        is_part = s == old_s and self.is_touching[o, old_o]
        return conflicts or is_part or (self.is_close[s, old_s] and self.is_close[o, old_o])


def deduplicate_triplets(
    prediction: Prediction, max_count: int = MAX_CANDIDATES, *, merge_boxes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `max_count` triplets [T, 3] and their scores, one for each unordered pair.

    With `merge_boxes`, a box is replaced by a higher-ranked box of the same object. A triplet is
    then dropped if a higher-ranked one has its predicate and any of these: nearly the same two
    boxes; the same smaller box and the same label for the larger (one person wears a shirt); the
    same subject and a touching object of the same label.
    """
    triplets, scores = rank_triplets(prediction)
    overlaps = _BoxOverlaps(prediction.boxes, prediction.labels)
    selected, indices = list[Triplet](), []
    for index, (s, o, p) in enumerate(triplets.tolist()):
        if len(selected) == max_count:
            break
        if merge_boxes:
            s, o = (overlaps.find_representative(box, selected) for box in (s, o))
            is_duplicate = any(overlaps.is_duplicate((s, o, p), old) for old in selected)
            if is_duplicate or overlaps.is_coincident[s, o]:
                continue
        if all({s, o} != {*old[:2]} for old in selected):
            selected.append((s, o, p))
            indices.append(index)
    return np.array(selected, np.int64).reshape(-1, 3), scores[indices]


def count_confident(scores: np.ndarray) -> int:
    """Return how many of the descending `scores` are shown by default."""
    return int((scores[:MAX_TRIPLETS] >= MIN_RELATIVE_SCORE * scores.max(initial=0)).sum())
