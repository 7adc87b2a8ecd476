"""The kernel's inputs for one image, after a task and a protocol are applied."""

import numpy as np

from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.task import Task
from sgg.evaluation.kernel import matching, ranking
from sgg.evaluation.protocols import Protocol

NO_INDICES = np.empty(0, np.int64)
NO_TRIPLETS = np.empty((0, 3), np.int64)
DEDUPLICATION_MODES = {
    "nothing": ranking.ALLOW_DUPLICATES,
    "pairs": ranking.UNIQUE_PAIRS,
    "triplets": ranking.UNIQUE_TRIPLETS,
}

# Pairs [P, 2], score matrix [P, predicates] or [P, 1], predicates [0] or [P], and row maxima [P].
Candidates = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _get_candidates(prediction: Prediction) -> Candidates:
    pairs, matrix = prediction.pairs, prediction.predicate_scores
    if matrix is not None:
        return pairs, matrix, NO_INDICES, ranking.compute_row_maxima(matrix)
    scores, predicates = prediction.triplet_scores, prediction.predicates
    assert scores is not None and predicates is not None
    return pairs, scores.reshape(-1, 1), predicates, scores


class DualListPrediction(Prediction):
    """A prediction with a separate ranked list for the metrics with no graph constraint."""

    __slots__ = ("unconstrained",)
    unconstrained: Prediction | None


class MatchInputs:
    """The arrays of one image. The arguments must have passed `checks.check_image`."""

    def __init__(
        self, ground_truth: SceneGraph, prediction: Prediction, task: Task, protocol: Protocol
    ) -> None:
        self.ground_truth, self.prediction = ground_truth, prediction
        self.task, self.protocol = task, protocol
        gt_boxes, gt_labels = ground_truth.boxes, ground_truth.labels
        boxes, labels, scores = prediction.boxes, prediction.labels, prediction.scores
        if task is not Task.SGDET and len(boxes):
            if task is Task.PREDCLS:
                boxes, labels, scores = gt_boxes, gt_labels, np.ones(len(boxes), np.float32)
            elif protocol.uses_gt_boxes:
                boxes = gt_boxes
        if protocol.float64_iou:
            gt_boxes, boxes = gt_boxes.astype(np.float64), boxes.astype(np.float64)
        self.gt_boxes, self.boxes, self.labels, self.scores = gt_boxes, boxes, labels, scores
        self.relations = ground_truth.relations
        if protocol.deduplicate_ground_truth:
            self.relations = matching.deduplicate_relations(self.relations)
        self.candidates = self.ng_candidates = _get_candidates(prediction)
        if type(prediction) is DualListPrediction and prediction.unconstrained:
            self.ng_candidates = _get_candidates(prediction.unconstrained)
        self.gt_indices = NO_INDICES  # per predicted box; empty if boxes are matched by IoU
        if protocol.matching == "boxes":
            self.gt_indices = matching.assign_boxes(
                gt_boxes, gt_labels, boxes, labels, protocol.inclusive
            )

    def rank_constrained(
        self,
        candidates: Candidates,
        top_k: int,
        min_score: float = ranking.NO_MIN_SCORE,
        box_groups: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the protocol's ranked triplets, [K, 3], and their scores, [K].

        With `box_groups`, the graph constraint applies to pairs of groups, under any protocol.
        """
        protocol = self.protocol
        if protocol.score_threshold is not None:
            lowest = np.nextafter(np.float32(protocol.score_threshold), np.float32(1))
            min_score = max(min_score, float(lowest))
        return ranking.rank_constrained(
            self.scores,
            *candidates,
            NO_INDICES if box_groups is None else box_groups,
            protocol.sort_by_score,
            DEDUPLICATION_MODES[protocol.deduplicate if box_groups is None else "pairs"],
            protocol.predicates_per_pair,
            min_score,
            min(top_k, protocol.max_triplets or top_k),
        )

    def match_triplets(
        self, constrained: np.ndarray, unconstrained: np.ndarray = NO_TRIPLETS, rule: int = -1
    ) -> np.ndarray:
        """Return the first hits, [M, NUM_COLUMNS]. `rule` defaults to the protocol's."""
        if rule < 0:
            is_greedy = self.protocol.matching == "best"
            rule = matching.MATCH_BEST_UNMATCHED if is_greedy else matching.MATCH_ALL
        return matching.find_first_hits(
            self.gt_boxes,
            self.ground_truth.labels,
            self.relations,
            self.boxes,
            self.labels,
            self.gt_indices,
            constrained,
            unconstrained,
            rule,
            self.protocol.inclusive,
        )

    def compute_hits(self, top_k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the first hits and the auxiliary hits, both [M, NUM_COLUMNS].

        The auxiliary hits follow the merging of duplicate boxes in SGDet (for merged-R), and the
        removal of unannotated pairs in the other tasks (for A).
        """
        candidates, ng_candidates = self.candidates, self.ng_candidates
        hits = self._rank_and_match(candidates, ng_candidates, top_k)
        if self.task is Task.SGDET:
            groups = matching.merge_duplicate_boxes(self.boxes, self.labels)
            if not len(groups) and self.protocol.deduplicate == "pairs":
                return hits, hits
            triplets, _ = self.rank_constrained(candidates, top_k, box_groups=groups)
            return hits, self.match_triplets(triplets)
        selected = ng_selected = self._select_annotated(candidates)
        if ng_candidates is not candidates:
            ng_selected = self._select_annotated(ng_candidates)
        return hits, self._rank_and_match(selected, ng_selected, top_k)

    def _rank_and_match(
        self, candidates: Candidates, ng_candidates: Candidates, top_k: int
    ) -> np.ndarray:
        ng_top_k = min(top_k, self.protocol.max_ng_triplets or top_k)
        use_sort = ng_top_k > ranking.MAX_INSERTION_TOP_K or None
        unconstrained = ranking.rank_unconstrained(self.scores, *ng_candidates, ng_top_k, use_sort)
        return self.match_triplets(self.rank_constrained(candidates, top_k)[0], unconstrained)

    def _select_annotated(self, candidates: Candidates) -> Candidates:
        pairs, matrix, predicates, max_scores = candidates
        indices = ranking.find_annotated_pairs(pairs, self.relations, len(self.gt_boxes))
        predicates = predicates[indices] if len(predicates) else predicates
        return pairs.take(indices, 0), matrix.take(indices, 0), predicates, max_scores[indices]
