"""Dataset statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sgg.data_prep.dataset import Dataset, ImportStep, Split, compute_segment_ids
from sgg.data_prep.filters import drop_empty_boxes

CONDITIONS = {"Nothing": (), "The subject": (0,), "The object": (1,), "Both labels": (0, 1)}
HOLDOUT_STRIDE = 5  # with only one split, every fifth image is held out


def count_after_filters(train: Split) -> list[ImportStep]:
    """Return the size of `train` after each filter, counting only images with a relation."""

    def count_step(name: str, split: Split, keep: np.ndarray | slice = slice(None)) -> ImportStep:
        images = compute_segment_ids(split.relation_offsets)[keep]
        return ImportStep(name, len(np.unique(images)), len(split.boxes), len(images))

    usable = drop_empty_boxes(train)
    subjects, objects = usable.get_relation_endpoints().T
    pairs = np.unique(subjects * len(usable.boxes) + objects, return_index=True)[1]
    a, b = usable.boxes[subjects], usable.boxes[objects]
    overlap_mask = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + 1 > 0).all(1)
    return [
        count_step("As imported", train),
        count_step("Without empty boxes (every model)", usable),
        count_step("... and between two boxes (learnt models)", usable, subjects != objects),
        count_step("... and overlapping (FREQ+OVERLAP)", usable, overlap_mask),
        count_step("... and one for each pair (other codebases)", usable, pairs),
    ]


def count_predicates(data: Dataset) -> list[tuple[str, int]]:
    """Return each predicate's count over all splits, in descending order."""
    names = data.vocabulary.predicates
    counts = sum(np.bincount(s.relations[:, 2], minlength=len(names)) for s in data.splits.values())
    return sorted(zip(names, np.asarray(counts).tolist(), strict=True), key=lambda item: -item[1])


class PredicateAccuracy(NamedTuple):
    method: str
    accuracy: dict[str, list[float]]  # for each condition, the top-k accuracy at each k


def measure_predicate_accuracy(data: Dataset, ks: Sequence[int]) -> PredicateAccuracy | None:
    """Return the top-k accuracy of predicate frequencies conditioned on labels (Zellers et al.)."""
    names = [name for name, split in data.splits.items() if len(split.relations)]
    if not names:
        return None
    first = data.splits[names[0]]
    train = first.get_triplets()
    if len(names) > 1:
        test = data.splits[names[1]].get_triplets()
        method = f"counted on {names[0]}, tried on {names[1]}"
    else:
        holdout_mask = compute_segment_ids(first.relation_offsets) % HOLDOUT_STRIDE == 0
        train, test = train[~holdout_mask], train[holdout_mask]
        method = f"tried on every fifth image of {names[0]}, counted on the rest"
    if not (len(train) and len(test)):
        return None
    sizes = len(data.vocabulary.objects), len(data.vocabulary.predicates)
    ranks = {name: _rank_predicates(train, test, keys, *sizes) for name, keys in CONDITIONS.items()}
    accuracy = {name: [float((rank < k).mean()) for k in ks] for name, rank in ranks.items()}
    return PredicateAccuracy(method, accuracy)


def _rank_predicates(
    train: np.ndarray, test: np.ndarray, columns: tuple[int, ...], labels: int, predicates: int
) -> np.ndarray:
    """Rank each `test` predicate by its `train` count given `columns`, then by its total count."""
    overall = np.argsort(-np.bincount(train[:, 2], minlength=predicates), kind="stable").argsort()
    weights = np.array([labels * predicates * (0 in columns), predicates * (1 in columns), 0])
    cells, counts = np.unique(train @ weights + overall[train[:, 2]], return_counts=True)
    queries = test @ weights + overall[test[:, 2]]
    conditions = cells // predicates
    ranks = np.lexsort((-counts, conditions)).argsort() - conditions.searchsorted(conditions)
    positions = cells.searchsorted(queries)
    matches = positions.clip(max=len(cells) - 1)
    # Predicates unseen under a condition rank after the seen ones, in the overall order.
    offsets = conditions.searchsorted(queries // predicates, "right") - positions
    return np.where(cells[matches] == queries, ranks[matches], offsets + queries % predicates)
