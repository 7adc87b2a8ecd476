"""The streaming evaluator, which scores predictions one image at a time."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import ArrayLike, Prediction, SceneGraph
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.checks import check_image
from sgg.evaluation.kernel import matching
from sgg.evaluation.match_inputs import NO_INDICES, MatchInputs
from sgg.evaluation.metrics import recall
from sgg.evaluation.metrics.base import Metric
from sgg.evaluation.metrics.box_ap import BoxAP
from sgg.evaluation.metrics.cross_protocol import CrossProtocolMeanRecall
from sgg.evaluation.metrics.diagnosis import MissDiagnosis, select_gallery_ids
from sgg.evaluation.metrics.frequency import ZeroShot, group_predicates, validate_triplets
from sgg.evaluation.metrics.precision import SCORE_WTD_K, ThresholdMetrics, WeightedMeanAP
from sgg.evaluation.metrics.sgbench import SgbenchMetrics
from sgg.evaluation.protocols import find_protocol
from sgg.evaluation.result import DEFAULT_KS, PerImage, PerPredicate, Result, get_versions


class _ImageState(NamedTuple):
    hits: np.ndarray
    auxiliary_hits: np.ndarray
    has_prediction: bool
    records: Sequence[Any]  # one per optional metric


class Evaluator:
    """Accumulates metrics. It stores a few ranks per ground-truth relation, and no predictions.

    Args:
        zero_shot: Rows of (subject label, object label, predicate) that count as zero-shot.
        train: The training split, or its relations as such rows. It determines the head, body and
            tail groups, and the zero-shot triplets if `zero_shot` is None.
        ks: The values of K for R@K and its variants.
        threshold: Adds the precision and recall of the triplets with at least this score.
        box_ap: Adds COCO box AP, for which the predicted boxes are stored.
        diagnose: The evaluated split. Adds the causes of misses and a gallery, for reports.
        model_vocabulary: `vocabulary` followed by classes that only the model has, if predictions
            are indexed by it. A triplet with such a class keeps its rank and matches nothing.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        task: str = "sgdet",
        protocol: str = "standard",
        zero_shot: ArrayLike = None,
        *,
        train: Split | ArrayLike = None,
        ks: Sequence[int] = DEFAULT_KS,
        threshold: float | None = None,
        box_ap: bool = False,
        diagnose: Split | None = None,
        model_vocabulary: Vocabulary | None = None,
    ) -> None:
        self.vocabulary, self.task = vocabulary, Task.parse(task)
        self._model_vocabulary = model_vocabulary = model_vocabulary or vocabulary
        for field in Vocabulary.__struct_fields__:
            names = getattr(vocabulary, field)
            if getattr(model_vocabulary, field)[: len(names)] != names:
                raise InputError(f"model_vocabulary.{field} must start with vocabulary.{field}.")
        self.protocol = options = find_protocol(protocol)
        self.ks, self.threshold = sorted({int(k) for k in ks}), threshold
        if not self.ks or self.ks[0] < 1:
            raise InputError(f"Each K must be at least 1, got {list(ks)}.")
        if not vocabulary.predicates:
            raise InputError("The vocabulary has no predicate, so there is nothing to score.")
        if threshold is not None and not np.isfinite(threshold):
            raise InputError(f"The threshold must be a finite number, got {threshold}.")
        min_top_k = SCORE_WTD_K if options.extra_metrics == "wmAP" else 1
        self._top_k = min(max(self.ks[-1], min_top_k), 2**31 - 1)

        train = train.get_triplets() if isinstance(train, Split) else train
        seen, self._zero_shot = None, None
        if train is not None and len(train):
            seen = validate_triplets(train, vocabulary, "train")
            self._zero_shot = ZeroShot.from_triplets(seen, is_explicit=False)
        if zero_shot is not None:
            unseen = validate_triplets(zero_shot, vocabulary, "zero_shot")
            self._zero_shot = ZeroShot.from_triplets(unseen, is_explicit=True)
        self._groups, self._group_source = group_predicates(vocabulary, seen)

        self._metrics: list[Metric[Any]] = []
        if other_protocol := options.mean_recall_protocol:
            self._metrics.append(CrossProtocolMeanRecall(other_protocol, self.ks, self._groups))
        if options.extra_metrics == "wmAP":
            self._metrics.append(WeightedMeanAP())
        if options.extra_metrics == "sgbench":
            self._metrics.append(SgbenchMetrics(self.ks, len(model_vocabulary.predicates)))
        if threshold is not None:
            self._metrics.append(ThresholdMetrics(threshold))
        if box_ap:
            self._metrics.append(BoxAP(len(model_vocabulary.objects), options.inclusive_box_ap))
        gallery_ids = None if diagnose is None else select_gallery_ids(diagnose)
        if gallery_ids is not None:
            gallery_vocabulary = Vocabulary(model_vocabulary.objects, vocabulary.predicates)
            self._metrics.append(MissDiagnosis(gallery_vocabulary, gallery_ids, self._top_k))
        self._settings = {
            "vocabulary": vocabulary,
            "model_vocabulary": model_vocabulary,
            "task": self.task,
            "protocol": options,
            "ks": self.ks,
            "zero_shot or train": (self._zero_shot, list(map(list, self._groups.values()))),
            "threshold": threshold,
            "box_ap": box_ap,
            "diagnose": gallery_ids,
        }
        self.reset()

    def reset(self) -> None:
        """Discard all images, for example between the epochs of a training loop."""
        self._images: dict[str, _ImageState] = {}

    def update(self, truth: SceneGraph, prediction: Prediction | None) -> None:
        """Score `prediction` against the ground truth of one image. None means no prediction."""
        if truth.id in self._images:
            raise InputError(f"Image {truth.id} is scored twice. Provide one prediction per image.")
        if prediction is None:
            prediction = Prediction(id=truth.id, boxes=[], labels=[], pairs=[], predicate_scores=[])
        check_image(truth, prediction, self.task, self._model_vocabulary)
        inputs = MatchInputs(truth, prediction, self.task, self.protocol)
        records = [m.measure_image(inputs) for m in self._metrics] if self._metrics else ()
        hits = inputs.compute_hits(self._top_k)
        self._images[truth.id] = _ImageState(*hits, len(prediction.pairs) > 0, records)

    def merge(self, *others: "Evaluator") -> Self:
        """Add the images of `others`. An image that several evaluators have counts once."""
        for other in others:
            for name, setting in self._settings.items():
                if other._settings[name] != setting:
                    raise InputError(f"Cannot merge evaluators that differ in {name}.")
        for other in others:
            for id, image in other._images.items():
                stored_hits = self._images.setdefault(id, image).hits
                if stored_hits is not image.hits and not np.array_equal(
                    stored_hits[:, : matching.RANK], image.hits[:, : matching.RANK]
                ):
                    raise InputError(f"Two different images have the id {id!r}. Ids must differ.")
        return self

    def gathered(self) -> Self:
        """Return a new evaluator with the images of all `torch.distributed` ranks (collective)."""
        import torch.distributed as dist

        evaluators = [self]
        if dist.is_available() and dist.is_initialized():
            evaluators *= dist.get_world_size()
            dist.all_gather_object(evaluators, self)
        merged = copy(self)
        merged.reset()
        return merged.merge(*evaluators)

    def score_split(self, split: Split, predictions: Iterable[Prediction]) -> Result:
        """Score `predictions`, in any order. The other images of `split` have no prediction."""
        return score_predictions([self], split, predictions)[0]

    def compute(self) -> Result:
        """Return the result of the images added so far."""
        protocol, names = self.protocol, self.vocabulary.predicates
        scored = annotated = {id: image for id, image in self._images.items() if len(image.hits)}
        if not protocol.counts_empty_images:
            scored = {id: image for id, image in annotated.items() if image.has_prediction}
        hits = recall.Hits([image.hits for image in scored.values()], protocol, len(names))
        unseen = self._zero_shot.find_indices(hits.triplets) if self._zero_shot else NO_INDICES

        values = recall.compute_mean_recalls(hits, self.ks, self._groups)
        for index, metric in enumerate(self._metrics):
            images = self._images if metric.uses_all_images else scored
            records = [image.records[index] for image in images.values()]
            values.update(metric.reduce_records(records, hits))
        auxiliary = recall.stack_hits([image.auxiliary_hits for image in scored.values()])
        has_boxes = self.task is not Task.SGDET
        columns = hits.columns[[matching.PREDICATE, matching.RANK, matching.NG_RANK]].tolist()
        return Result(
            metrics=recall.compute_recalls(hits, self.ks, unseen, values, auxiliary, has_boxes),
            task=self.task,
            protocol=protocol.name,
            averaging="pooled" if protocol.pooled else "per image",
            images=len(scored),
            images_without_relations=len(self._images) - len(annotated),
            images_without_prediction=sum(not image.has_prediction for image in annotated.values()),
            zero_shot=self._zero_shot.describe_source() if self._zero_shot else None,
            zero_shot_relations=len(unseen),
            predicate_groups=self._group_source,
            threshold=self.threshold,
            versions=get_versions("numba"),
            per_predicate=self._summarize_predicates(hits, values.per_predicate),
            per_image=PerImage(list(scored), hits.counts.tolist(), list(names), *columns),
            diagnosis=values.diagnosis,
        )

    def _summarize_predicates(
        self, hits: recall.Hits, columns: dict[str, np.ndarray]
    ) -> dict[str, PerPredicate]:
        counts = np.bincount(hits.predicates, minlength=hits.num_predicates).tolist()
        groups = {index: name for name, indices in self._groups.items() for index in indices}
        return {
            name: PerPredicate(
                counts[index],
                groups.get(index),
                {key: recall.replace_nan(column[index]) for key, column in columns.items()},
            )
            for index, name in enumerate(self.vocabulary.predicates)
        }


def score_predictions(
    evaluators: Sequence[Evaluator],
    split: Split,
    predictions: Iterable[Prediction],
    *,
    gather: bool = False,
) -> list[Result]:
    """Run `score_split` for all `evaluators` in one pass. With `gather`, merge all ranks."""
    indices = {id: index for index, id in enumerate(split.ids)}
    for prediction in predictions:
        if prediction.id not in indices:
            raise split.make_unknown_image_error(prediction.id)
        ground_truth = split[indices[prediction.id]]
        for evaluator in evaluators:
            evaluator.update(ground_truth, prediction)
    evaluators = [evaluator.gathered() if gather else evaluator for evaluator in evaluators]
    for evaluator in evaluators:
        for id, index in indices.items():
            if id not in evaluator._images:
                evaluator.update(split[index], None)
        # Restore the split's order, so that rounding does not depend on the prediction order.
        evaluator._images = dict.fromkeys(indices) | evaluator._images  # type: ignore[assignment]
    return [evaluator.compute() for evaluator in evaluators]
