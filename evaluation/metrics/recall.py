"""Recall metrics, computed from first-hit ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from sgg.evaluation.kernel import matching
from sgg.evaluation.protocols import Protocol
from sgg.evaluation.result import Diagnosis

Metrics = dict[str, float | None]
Number = TypeVar("Number", float, np.ndarray)


@dataclass
class MetricValues:
    """Metrics of the split, and per-predicate arrays with NaN where a value is undefined."""

    metrics: Metrics = field(default_factory=dict)
    per_predicate: dict[str, np.ndarray] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None

    def update(self, other: "MetricValues") -> None:
        self.diagnosis = self.diagnosis or other.diagnosis
        self.metrics |= other.metrics
        self.per_predicate |= other.per_predicate


def replace_nan(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN."""
    return None if np.isnan(value) else float(value)


def divide_or_nan(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Divide in float64, with NaN for 0 / 0."""
    with np.errstate(invalid="ignore"):
        return np.divide(numerator, denominator, dtype=np.float64)


def compute_nan_mean(values: np.ndarray) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else None


def is_in_top_k(ranks: np.ndarray, k: int) -> np.ndarray:
    """Return whether each 0-based rank is a hit within the top `k`."""
    return (ranks != matching.MISSED) & (ranks < min(k, np.iinfo(ranks.dtype).max))


def compute_harmonic_mean(a: Number, b: Number) -> Number:
    return 2 * a * b / (a + b + (a + b == 0))


def compute_relation_weights(
    image_indices: np.ndarray, predicates: np.ndarray, pooled: bool
) -> np.ndarray:
    """Return each relation's weight in the recall of its predicate, [M].

    Unless `pooled`, the weights of one predicate in one image sum to 1.
    """
    if pooled:
        return np.ones(len(image_indices))
    keys = image_indices.astype(np.int64) * (predicates.max(initial=0) + 1) + predicates
    _, group_indices, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return 1 / group_sizes[group_indices]


def stack_hits(images: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate per-image hits and transpose them to [NUM_COLUMNS, M]."""
    return np.concatenate([np.empty((0, matching.NUM_COLUMNS), np.int32), *images]).T.copy()


class Hits:
    """The concatenated first hits of all scored images, and the protocol's averages of them."""

    def __init__(self, images: list[np.ndarray], protocol: Protocol, num_predicates: int) -> None:
        self.protocol, self.num_predicates = protocol, num_predicates
        self.counts = np.fromiter(map(len, images), np.int64, len(images))
        self.image_indices = np.repeat(np.arange(len(images)), self.counts)
        self.columns = stack_hits(images)
        self.predicates = self.columns[matching.PREDICATE]
        self.triplets = self.columns[: matching.RANK].T

    def compute_recall(
        self, recalled: np.ndarray, subset: np.ndarray | None = None
    ) -> float | None:
        """Return the recall of the mask `recalled` [M], over all relations or a `subset`."""
        image_indices, counts = self.image_indices, self.counts
        if subset is not None:
            image_indices, recalled = image_indices[subset], recalled[subset]
            counts = np.bincount(image_indices)
        if self.protocol.pooled:
            return compute_pooled_recall(recalled)
        hit_counts = np.bincount(image_indices[recalled], minlength=len(counts))
        return compute_nan_mean(divide_or_nan(hit_counts, counts))

    @cached_property
    def _weights(self) -> np.ndarray:
        return compute_relation_weights(self.image_indices, self.predicates, self.protocol.pooled)

    def compute_predicate_recalls(self, recalled: np.ndarray) -> np.ndarray:
        """Return each predicate's recall: pooled, or averaged over the images that contain it."""
        size, weights = self.num_predicates, self._weights
        hit_weights = np.bincount(self.predicates[recalled], weights[recalled], size)
        return divide_or_nan(hit_weights, np.bincount(self.predicates, weights, size))

    def compute_mean_recall(self, recalls: np.ndarray) -> float | None:
        is_absent, rule = np.isnan(recalls), self.protocol.absent_predicates
        if not len(self.image_indices) or (rule == "undefined" and is_absent.any()):
            return None
        return compute_nan_mean(np.nan_to_num(recalls) if rule == "zero" else recalls)


def compute_pooled_recall(recalled: np.ndarray) -> float | None:
    return float(recalled.mean()) if len(recalled) else None


def compute_mean_recalls(
    hits: Hits, ks: Sequence[int], groups: dict[str, np.ndarray]
) -> MetricValues:
    """Return mR and per-predicate recall, with and without the graph constraint, and group mR."""
    values = MetricValues()
    for prefix, column in (("", matching.RANK), ("ng-", matching.NG_RANK)):
        for k in ks:
            recalls = hits.compute_predicate_recalls(is_in_top_k(hits.columns[column], k))
            values.per_predicate[f"{prefix}R@{k}"] = recalls
            values.metrics[f"{prefix}mR@{k}"] = hits.compute_mean_recall(recalls)
    for name, members in groups.items():
        for k in ks:
            recalls = values.per_predicate[f"R@{k}"][members]
            values.metrics[f"{name}-mR@{k}"] = hits.compute_mean_recall(recalls)
    return values


def compute_recalls(
    hits: Hits,
    ks: Sequence[int],
    zero_shot_indices: np.ndarray,
    values: MetricValues,
    auxiliary: np.ndarray,
    has_gt_boxes: bool,
) -> Metrics:
    """Return all recall variants at each K, in table order.

    Args:
        zero_shot_indices: The indices of the zero-shot relations of `hits`.
        values: The mean recalls and optional metrics, which are merged into the output.
        auxiliary: [NUM_COLUMNS, M] the auxiliary hits of `MatchInputs.compute_hits`.
        has_gt_boxes: Whether the task provides the ground-truth boxes.
    """
    by_k: dict[int, Metrics] = {k: {} for k in ks}
    for k, metrics in by_k.items():
        for prefix, column, phrase_column in (
            ("", matching.RANK, matching.PHRASE_RANK),
            ("ng-", matching.NG_RANK, matching.NG_PHRASE_RANK),
        ):
            recalled = is_in_top_k(hits.columns[column], k)
            accuracy = compute_pooled_recall(is_in_top_k(auxiliary[column], k))
            r, mr = hits.compute_recall(recalled), values.metrics[f"{prefix}mR@{k}"]
            metrics |= {
                f"{prefix}R": r,
                f"{prefix}mR": mr,
                f"{prefix}F": None if r is None or mr is None else compute_harmonic_mean(r, mr),
                f"{prefix}zR": hits.compute_recall(recalled, zero_shot_indices),
                f"{prefix}A": accuracy if has_gt_boxes else None,
                f"{prefix}phr-R": hits.compute_recall(is_in_top_k(hits.columns[phrase_column], k)),
            }
        recalled = is_in_top_k(auxiliary[matching.RANK], k)
        metrics["merged-R"] = None if has_gt_boxes else hits.compute_recall(recalled)
    return {f"{name}@{k}": by_k[k][name] for name in by_k[ks[0]] for k in ks} | values.metrics
