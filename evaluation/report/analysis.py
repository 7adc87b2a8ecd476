"""Error analysis of one result, for the plots of a report."""

import numpy as np

from sgg.evaluation.metrics.recall import compute_relation_weights, is_in_top_k
from sgg.evaluation.result import CAUSES, Result

HIT = len(CAUSES)


def compute_outcomes(result: Result, k: int) -> np.ndarray:
    """Return, for each ground-truth relation, `HIT` or the index of its miss cause at `k`."""
    assert result.per_image and result.diagnosis
    is_hit = is_in_top_k(np.array(result.per_image.ranks, np.int32), k)
    return np.where(is_hit, HIT, np.array(result.diagnosis.causes, np.int64))


def count_outcomes(result: Result, k: int) -> list[int]:
    """Return the number of misses of each cause, and then the number of hits."""
    return np.bincount(compute_outcomes(result, k), minlength=HIT + 1).tolist()


def compute_confusion_matrix(result: Result) -> np.ndarray:
    """Return [ground truth, predicted] predicate counts of the relations whose pair was matched."""
    per_image, diagnosis = result.per_image, result.diagnosis
    assert per_image and diagnosis
    rows, size = np.array(per_image.predicates, np.int64), len(per_image.predicate_names)
    causes, predicted = np.array([diagnosis.causes, diagnosis.predicted_predicates], np.int64)
    indices = rows * size + np.where(causes == CAUSES.index("Wrong predicate"), predicted, rows)
    return np.bincount(indices[predicted >= 0], minlength=size**2).reshape(size, size)


def compute_recall_curve(result: Result, max_k: int) -> np.ndarray:
    """Return [max_k] R@1 to R@max_k."""
    assert result.per_image
    images = np.repeat(np.arange(len(result.per_image.ids)), result.per_image.relations)
    weights = compute_relation_weights(images, np.zeros_like(images), result.averaging == "pooled")
    is_hit = is_in_top_k(ranks := np.array(result.per_image.ranks, np.int32), max_k)
    return np.bincount(ranks[is_hit], weights[is_hit], max_k).cumsum() / (weights.sum() or 1)


def sort_predicates(result: Result) -> list[str]:
    """Return the names of the predicates that have ground truth, by descending count."""
    counts = {name: p.relations for name, p in result.per_predicate.items() if p.relations}
    return sorted(counts, key=lambda name: (-counts[name], name))
