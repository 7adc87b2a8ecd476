"""Metrics that penalise false positives: Open Images' wmAP, and precision at a threshold."""

import sys
from dataclasses import dataclass

import numpy as np

from sgg.evaluation.kernel import matching
from sgg.evaluation.match_inputs import MatchInputs
from sgg.evaluation.metrics.base import Metric
from sgg.evaluation.metrics.recall import Hits, MetricValues, divide_or_nan, is_in_top_k

NO_LIMIT = sys.maxsize
SCORE_WTD_K = 50  # the K of the recall term of score_wtd
WMAP_METRICS = ("wmAP_rel", "wmAP_phr", "score_wtd")
Record = tuple[np.ndarray, np.ndarray, np.ndarray]


def _mark_true_positives(hits: np.ndarray, column: int, length: int) -> np.ndarray:
    """Return [length]: whether each ranked triplet is the first hit of some relation."""
    is_correct = np.zeros(length + 1, bool)
    is_correct[hits[:, column]] = True  # MISSED (-1) indexes the extra last element
    return is_correct[:-1]


def _compute_average_precision(is_correct: np.ndarray, relation_count: int) -> float:
    """Return the all-point interpolated AP of the ranked list `is_correct`."""
    precision = is_correct.cumsum() / np.arange(1, len(is_correct) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(divide_or_nan(envelope[is_correct].sum(), relation_count))


class WeightedMeanAP(Metric[Record]):
    """Per-predicate AP over all images, weighted by the number of ground-truth relations."""

    def measure_image(self, inputs: MatchInputs) -> Record:
        triplets, scores = inputs.rank_constrained(inputs.candidates, NO_LIMIT)
        hits = inputs.match_triplets(triplets, rule=matching.MATCH_BEST)
        columns = matching.RANK, matching.PHRASE_RANK
        is_correct = [_mark_true_positives(hits, column, len(scores)) for column in columns]
        return triplets[:, 2].astype(np.int32), scores, np.array(is_correct).T

    def reduce_records(self, records: list[Record], hits: Hits) -> MetricValues:
        if not records:
            return MetricValues(dict.fromkeys(WMAP_METRICS))
        predicates, scores, is_correct = map(np.concatenate, zip(*records, strict=True))
        gt_counts = np.bincount(hits.predicates, minlength=hits.num_predicates)
        boundaries = np.bincount(predicates, minlength=hits.num_predicates).cumsum()
        is_correct, total = is_correct[np.lexsort((-scores, predicates))], gt_counts.sum()
        recall = is_in_top_k(hits.columns[matching.RANK], SCORE_WTD_K).mean()
        values, score = MetricValues(), 0.2 * float(recall)
        for column, suffix in enumerate(("rel", "phr")):
            ranked_lists = np.split(is_correct[:, column], boundaries)[: hits.num_predicates]
            aps = np.array(list(map(_compute_average_precision, ranked_lists, gt_counts)))
            values.per_predicate[f"AP_{suffix}"] = aps
            values.metrics[f"wmAP_{suffix}"] = mean_ap = float(np.nansum(aps * gt_counts) / total)
            score += 0.4 * mean_ap
        values.metrics["score_wtd"] = score
        return values


@dataclass
class ThresholdMetrics(Metric[Record]):
    """Precision and recall of all triplets that score at least `threshold`, pooled over images."""

    threshold: float

    def measure_image(self, inputs: MatchInputs) -> Record:
        min_score = float(np.float32(self.threshold))
        triplets, _ = inputs.rank_constrained(inputs.candidates, NO_LIMIT, min_score)
        hits, predicates = inputs.match_triplets(triplets), triplets[:, 2]
        is_correct = _mark_true_positives(hits, matching.RANK, len(triplets))
        recalled = hits[hits[:, matching.RANK] != matching.MISSED, matching.PREDICATE]
        return np.bincount(predicates).astype(np.int32), predicates[is_correct], recalled

    def reduce_records(self, records: list[Record], hits: Hits) -> MetricValues:
        size = max([hits.num_predicates, *(len(record[0]) for record in records)])
        predicted, correct, recalled = np.zeros((3, size))
        for counts, correct_predicates, recalled_predicates in records:
            predicted[: len(counts)] += counts
            np.add.at(correct, correct_predicates, 1)
            np.add.at(recalled, recalled_predicates, 1)
        values, gt_counts = MetricValues(), np.bincount(hits.predicates, minlength=size)
        fractions = {"precision": (correct, predicted), "recall": (recalled, gt_counts)}
        for name, (count, total) in fractions.items():
            values.metrics[name] = float(count.sum() / total.sum()) if total.any() else None
            values.per_predicate[name] = divide_or_nan(count, total)[: hits.num_predicates]
        return values
