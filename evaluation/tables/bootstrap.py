"""Confidence intervals and paired tests, by resampling the scored images with replacement."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse, special

from sgg.evaluation.metrics.recall import (
    compute_harmonic_mean,
    compute_relation_weights,
    is_in_top_k,
)
from sgg.evaluation.protocols import find_protocol
from sgg.evaluation.result import Result

REPLICATES, CHUNK_SIZE = 1000, 250
SUPPORTED_KEY = re.compile(r"(ng-|)(R|mR|F)@(\d+)")
COMPONENTS = {"R": ("R",), "mR": ("mR",), "F": ("R", "mR")}


class Bootstrap:
    """Resamples R, mR and F of several results with shared draws, so that differences are paired.

    A recall is a mean over groups: one group for R, and one for each predicate for mR. Each
    group's recall is a ratio of two weighted sums over images, so a draw only reweights images.
    """

    def __init__(self, results: Sequence[Result], keys: Sequence[str]) -> None:
        id_lists = {tuple(r.per_image.ids) for r in results if r.per_image}
        index_by_id = {id: index for index, id in enumerate(sorted(set().union(*id_lists)))}
        self.image_count = len(index_by_id)
        self._indices = {ids: np.array([index_by_id[i] for i in ids], np.int32) for ids in id_lists}
        self._matrices: list[sparse.csr_array] = []  # each [groups, images]
        self._ratios: dict[tuple[int, str], tuple[int, int]] = {}  # two indices of `_matrices`
        self._denominators: dict[bytes, int] = {}
        requested = [match.groups() for key in keys if (match := SUPPORTED_KEY.fullmatch(key))]
        recalls = {(ng, part, int(k)) for ng, name, k in requested for part in COMPONENTS[name]}
        for result in results:
            self._add_result(result, recalls)
        self._sums = self._resample_sums() if self._matrices else []

    def _add_result(self, result: Result, recalls: set[tuple[str, str, int]]) -> None:
        if not (per_image := result.per_image) or not per_image.ids:
            return
        images = np.repeat(self._indices[tuple(per_image.ids)], per_image.relations)
        _, predicates = np.unique(np.array(per_image.predicates, np.int64), return_inverse=True)
        for name in {name for _, name, _ in recalls}:
            groups = predicates * (name == "mR")
            weights = compute_relation_weights(images, groups, result.averaging == "pooled")
            columns, group_count = (weights, groups, images), groups.max() + 1
            if (key := b"".join(column.tobytes() for column in columns)) not in self._denominators:
                self._denominators[key] = self._add_matrix(group_count, *columns)
            for ng in {ng for ng, _, _ in recalls}:
                ranks = np.array(per_image.ng_ranks if ng else per_image.ranks, np.int32)
                for k in (k for *prefix, k in recalls if prefix == [ng, name]):
                    is_hit = is_in_top_k(ranks, k)
                    hits = self._add_matrix(group_count, *(column[is_hit] for column in columns))
                    self._ratios[id(result), f"{ng}{name}@{k}"] = hits, self._denominators[key]

    def _add_matrix(self, group_count: int, weights: np.ndarray, *indices: np.ndarray) -> int:
        shape = group_count, self.image_count
        self._matrices.append(sparse.csr_array((weights.astype(np.float32), indices), shape))
        return len(self._matrices) - 1

    def _resample_sums(self) -> list[np.ndarray]:
        """Return [groups, 1 + REPLICATES] for each matrix. Column 0 is the original sample."""
        rng, stacked = np.random.default_rng(0), sparse.vstack(self._matrices, "csc")
        columns, count = [stacked.astype(np.float64).sum(1)[:, None]], self.image_count
        for _ in range(REPLICATES // CHUNK_SIZE):
            draws = rng.integers(count, size=(CHUNK_SIZE, count), dtype=np.int32)
            weights = np.array([np.bincount(row, None, count) for row in draws], np.float32)
            columns.append(stacked @ weights.T)
        return np.split(np.hstack(columns), np.cumsum([m.shape[0] for m in self._matrices])[:-1])

    def compute_replicates(
        self, seeds: Sequence[Sequence[tuple[Result, str]]]
    ) -> np.ndarray | None:
        """Return each seed's mean metric [seeds, 1 + REPLICATES], or None if one is unsupported."""
        metrics = [[self._compute_metric(*term) for term in terms] for terms in seeds]
        is_complete = metrics and all(values is not None for row in metrics for values in row)
        return np.array(metrics).mean(1) if is_complete else None

    def _compute_metric(self, result: Result, key: str) -> np.ndarray | None:
        """Return [1 + REPLICATES], or None if the ranks do not reproduce the stored value."""
        match, stored_value = SUPPORTED_KEY.fullmatch(key), result.metrics.get(key)
        if not match or stored_value is None:
            return None
        ng, name, k = match.groups()
        keys = [f"{ng}{part}@{k}" for part in COMPONENTS[name]]
        if any((id(result), key) not in self._ratios for key in keys):
            return None
        recalls = [self._compute_recall(result, key) for key in keys]
        values = compute_harmonic_mean(*recalls) if name == "F" else recalls[0]
        return values if abs(values[0] - stored_value) < 1e-6 else None

    def _compute_recall(self, result: Result, key: str) -> np.ndarray:
        assert result.per_image
        hits, totals = (self._sums[index] for index in self._ratios[id(result), key])
        # A predicate that a draw lacks keeps its recall, so that every mean is over the same ones.
        recalls = np.repeat(hits[:, :1] / totals[:, :1], hits.shape[1], 1)
        np.divide(hits, totals, out=recalls, where=totals > 0)
        counts_absent = "mR" in key and find_protocol(result.protocol).absent_predicates == "zero"
        return recalls.sum(0) / len(result.per_image.predicate_names if counts_absent else hits)


def compute_interval(replicates: np.ndarray, alpha: float) -> tuple[float, float]:
    """Return the percentile interval of the seeds' mean, from [seeds, 1 + REPLICATES]."""
    low, high = np.quantile(replicates[:, 1:].mean(0), [alpha / 2, 1 - alpha / 2]).tolist()
    return low, high


def run_paired_test(first: np.ndarray, second: np.ndarray, image_count: int) -> tuple[float, float]:
    """Return the difference of the means, and its two-sided p-value by Welch's t-test.

    Both arrays are [seeds, 1 + REPLICATES]. An empirical p-value could not be as small as a
    correction for many comparisons requires.
    """
    gains = first.mean(0) - second.mean(0)
    if image_count < 2 or abs(gain := float(gains[0])) < 1e-9:
        return 0.0, 1.0
    # Each component is a variance and its degrees of freedom.
    components = [(gains[1:].var() * image_count / (image_count - 1), image_count - 1)]
    for seeds in (replicates for replicates in (first, second) if len(replicates) > 1):
        seed_variance = seeds[:, 0].var(ddof=1)
        # Part of it is sampling noise of the images, which the first component already includes.
        image_noise = (seeds - seeds.mean(0))[:, 1:].var(1).sum() / (len(seeds) - 1)
        components.append((max(seed_variance - image_noise, 0) / len(seeds), len(seeds) - 1))
    variances, dofs = np.array(components).T
    if variances.sum() < 1e-14:  # all images have the same difference: use the sign test
        return gain, 2.0 ** (1 - image_count)
    dof = variances.sum() ** 2 / (variances**2 / dofs).sum()
    return gain, float(2 * special.stdtr(dof, -abs(gain) / np.sqrt(variances.sum())))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1)[order.argsort()].tolist()
