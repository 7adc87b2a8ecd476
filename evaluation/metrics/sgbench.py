"""sgbench's pair recall, instance recall and predicate rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgg.evaluation.kernel import compiled
from sgg.evaluation.kernel.matching import MISSED
from sgg.evaluation.match_inputs import DualListPrediction, MatchInputs
from sgg.evaluation.metrics.base import Metric
from sgg.evaluation.metrics.recall import Hits, MetricValues, compute_nan_mean, is_in_top_k

Record = tuple[np.ndarray, float, np.ndarray]


@compiled
def _rank_pairs(relations: np.ndarray, gt_indices: np.ndarray, triplets: np.ndarray) -> np.ndarray:
    """Return the rank of the first triplet on each unique ground-truth pair, or MISSED."""
    ranks, length = np.empty(len(relations), np.int32), 0
    for row in range(len(relations)):
        subject, object, is_duplicate = relations[row, 0], relations[row, 1], False
        for other in range(row):
            is_duplicate |= (relations[other, 0] == subject) & (relations[other, 1] == object)
        if is_duplicate:
            continue
        ranks[length] = MISSED
        for rank in range(len(triplets)):
            if gt_indices[triplets[rank, 0]] == subject and gt_indices[triplets[rank, 1]] == object:
                ranks[length] = rank
                break
        length += 1
    return ranks[:length]


@compiled
def _compute_instance_recall(gt_indices: np.ndarray, gt_count: int) -> float:
    is_matched = np.zeros(gt_count + 1, np.int64)
    for gt_index in gt_indices:
        is_matched[gt_index + 1] = 1
    return is_matched[1:].sum() / max(gt_count, 1)


@compiled
def _find_predicate_ranks(
    relations: np.ndarray,
    gt_indices: np.ndarray,
    scores: np.ndarray,
    pairs: np.ndarray,
    matrix: np.ndarray,
    predicates: np.ndarray,
    num_predicates: int,
) -> np.ndarray:
    """Return [M]: each ground-truth predicate's rank among those of its pair, or MISSED."""
    ranks, is_labelled = np.empty(len(relations), np.int32), len(predicates) > 0
    best_scores = np.empty(num_predicates, np.float32)
    positions = np.empty(num_predicates, np.int64)
    for index in range(len(relations)):
        gt_subject, gt_object = relations[index, 0], relations[index, 1]
        best_scores[:] = -np.inf
        for row in range(len(pairs)):
            subject, object = pairs[row, 0], pairs[row, 1]
            if gt_indices[subject] == gt_subject and gt_indices[object] == gt_object:
                weight = np.float32(1) if is_labelled else scores[subject] * scores[object]
                for column in range(matrix.shape[1]):
                    predicate = predicates[row] if is_labelled else column
                    score = weight * matrix[row, column]
                    if score > best_scores[predicate]:
                        best_scores[predicate] = score
                        positions[predicate] = row * matrix.shape[1] + column
        target, rank = relations[index, 2], 0
        for other in range(num_predicates):
            is_tie = best_scores[other] == best_scores[target]
            rank += best_scores[other] > best_scores[target]
            rank += is_tie & (positions[other] < positions[target])
        ranks[index] = MISSED if best_scores[target] == -np.inf else rank
    return ranks


@dataclass
class SgbenchMetrics(Metric[Record]):
    ks: Sequence[int]
    num_predicates: int

    def measure_image(self, inputs: MatchInputs) -> Record:
        relations, gt_indices, prediction = inputs.relations, inputs.gt_indices, inputs.prediction
        triplets, _ = inputs.rank_constrained(inputs.candidates, self.ks[-1])
        ranks = _find_predicate_ranks(
            relations, gt_indices, inputs.scores, *inputs.ng_candidates[:3], self.num_predicates
        )
        if isinstance(prediction, DualListPrediction) and not prediction.unconstrained:
            ranks[:] = MISSED
        instance_recall = _compute_instance_recall(gt_indices, len(inputs.gt_boxes))
        return _rank_pairs(relations, gt_indices, triplets), instance_recall, ranks

    def reduce_records(self, records: list[Record], hits: Hits) -> MetricValues:
        if not records:
            return MetricValues(dict.fromkeys([*(f"PR@{k}" for k in self.ks), "InstR", "PRank"]))
        pair_ranks, instance_recall, predicate_ranks = zip(*records, strict=True)
        counts = np.array(list(map(len, pair_ranks)))
        image_indices = np.repeat(np.arange(len(counts)), counts)
        values, ranks = MetricValues(), np.concatenate(pair_ranks)
        for k in self.ks:
            recalls = np.bincount(image_indices, is_in_top_k(ranks, k)) / counts
            values.metrics[f"PR@{k}"] = float(recalls.mean())
        values.metrics["InstR"] = float(np.mean(instance_recall))

        ranks = np.concatenate(predicate_ranks)
        is_ranked = ranks != MISSED
        keys = (hits.image_indices * hits.num_predicates + hits.predicates)[is_ranked]
        group_indices = np.unique(keys, return_inverse=True)[1]
        means = np.bincount(group_indices, ranks[is_ranked]) / np.bincount(group_indices)
        values.metrics["PRank"] = compute_nan_mean(means)
        return values
