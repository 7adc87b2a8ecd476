"""Data for the report: the cause of each miss, and a gallery of example images."""

import zlib
from dataclasses import dataclass

import numpy as np

from sgg.data_prep.dataset import Split, compute_segment_ids
from sgg.data_prep.files import compute_file_digest
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.kernel import matching
from sgg.evaluation.match_inputs import MatchInputs
from sgg.evaluation.metrics.base import Metric
from sgg.evaluation.metrics.recall import Hits, MetricValues
from sgg.evaluation.result import Diagnosis, GalleryImage

GALLERY_SIZE, GALLERY_TRIPLETS, MAX_GALLERY_RELATIONS = 80, 20, 60
Record = tuple[np.ndarray, GalleryImage | None]


def select_gallery_ids(split: Split) -> frozenset[str]:
    """Return the ids of the gallery: one image per predicate, rarest first, then any others.

    The selection depends only on the ground truth, so it is the same for all models.
    """
    counts = np.diff(split.relation_offsets)
    sort_keys = np.array([zlib.crc32(id.encode()) for id in split.ids], np.int64)
    sort_keys += (counts > MAX_GALLERY_RELATIONS) << 33
    sort_keys += np.array([not path for path in split.image_paths]) << 34
    image_indices, predicates = compute_segment_ids(split.relation_offsets), split.relations[:, 2]
    order = np.lexsort((sort_keys[image_indices], predicates, np.bincount(predicates)[predicates]))
    per_predicate = image_indices[order][np.diff(predicates[order], prepend=-1) != 0]
    fallback = np.flatnonzero(counts)[sort_keys[counts > 0].argsort()[:GALLERY_SIZE]]
    selected = list(dict.fromkeys([*per_predicate.tolist(), *fallback.tolist()]))[:GALLERY_SIZE]
    return frozenset(split.ids[index] for index in selected)


@dataclass
class MissDiagnosis(Metric[Record]):
    vocabulary: Vocabulary
    gallery_ids: frozenset[str]
    top_k: int

    def measure_image(self, inputs: MatchInputs) -> Record:
        protocol = inputs.protocol
        causes = matching.classify_misses(
            inputs.gt_boxes,
            inputs.ground_truth.labels,
            inputs.relations,
            inputs.boxes,
            inputs.labels,
            inputs.scores,
            inputs.gt_indices,
            *inputs.candidates,
            protocol.predicates_per_pair,
            protocol.deduplicate == "pairs",
            protocol.inclusive,
        )
        is_selected = inputs.ground_truth.id in self.gallery_ids
        return causes, self._build_gallery_image(inputs) if is_selected else None

    def _build_gallery_image(self, inputs: MatchInputs) -> GalleryImage:
        """Record the top GALLERY_TRIPLETS triplets, and any lower-ranked ones that match."""
        ground_truth = inputs.ground_truth
        triplets = inputs.rank_constrained(inputs.candidates, self.top_k)[0]
        hits = inputs.match_triplets(triplets)[:, matching.RANK]
        ranks = np.union1d(np.arange(len(triplets))[:GALLERY_TRIPLETS], hits[hits >= 0])
        ranks = ranks[triplets[ranks, 2] < len(self.vocabulary.predicates)]
        box_indices, endpoints = np.unique(triplets[ranks, :2], return_inverse=True)
        rows = np.column_stack([endpoints.reshape(-1, 2), triplets[ranks, 2], ranks])
        path = ground_truth.image if ground_truth.image and ground_truth.image.is_file() else None
        return GalleryImage(
            ground_truth.id,
            (ground_truth.width, ground_truth.height),
            self._list_objects(ground_truth.labels, ground_truth.boxes),
            list(map(tuple, inputs.relations.tolist())),
            self._list_objects(inputs.labels[box_indices], inputs.boxes[box_indices]),
            list(map(tuple, rows.tolist())),
            str(path.resolve()) if path else None,
            compute_file_digest(path) if path else None,
            ground_truth.view.raw_pixels,
        )

    def _list_objects(self, labels: np.ndarray, boxes: np.ndarray) -> list:
        names = (self.vocabulary.objects[label] for label in labels.tolist())
        return list(zip(names, map(tuple, boxes.astype(float).round(1).tolist()), strict=True))

    def reduce_records(self, records: list[Record], hits: Hits) -> MetricValues:
        rows = [np.empty((0, 2), np.int32), *(record[0] for record in records)]
        causes, predicted = np.concatenate(rows).T
        predicted[predicted >= hits.num_predicates] = -1  # a predicate that only the model has
        examples = [example for _, example in records if example]
        return MetricValues(diagnosis=Diagnosis(causes.tolist(), predicted.tolist(), examples))
