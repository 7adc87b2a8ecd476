"""The validation scores that control training. Every rank receives the same score."""

from dataclasses import replace

import torch

from sgg.data.dataset import SceneGraphDataset
from sgg.data.sampler import group_indices
from sgg.data_prep.dataset import Split
from sgg.data_prep.graph import Prediction
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.evaluator import Evaluator, score_predictions
from sgg.inference.split_predictor import SplitPredictor
from sgg.modeling.base import RelationModel
from sgg.modeling.detectors.base import Detector
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.structures.batch import SampleIndex
from sgg.utils.device import ExecutionConfig, HostTransfer
from sgg.utils.logging import track_progress


def compute_validation_recall(
    model: RelationModel, builder: EntityBuilder, split: Split, execution: ExecutionConfig
) -> float:
    """Return R@100 of `model` on `split`."""
    if builder.trains_detector == "none":  # its features are computed once
        execution = replace(execution, compile=False)
    else:  # features of weights that still change are not cached
        builder = replace(builder, trains_detector="none")
        execution = replace(execution, cache=False)
    predictor = SplitPredictor(model, FeatureExtractor(builder.detector, execution, model), builder)
    shards = execution.distributed.get_shard(predictor.split_into_shards(len(split)))
    predictions = predictor.predict_shards(split, shards)
    (result,) = score_predictions(
        [Evaluator(model.spec.vocabulary, builder.task, ks=[100])],
        split,
        track_progress(predictions, sum(map(len, shards)), "Validating"),
        gather=execution.distributed.world_size > 1,
    )
    return result.metrics["R@100"] or 0.0


@torch.no_grad()
def compute_validation_box_ap(
    detector: Detector, split: Split, vocabulary: Vocabulary, execution: ExecutionConfig
) -> float:
    """Return the box AP of `detector` on `split`, at an IoU of 0.5."""
    evaluator = Evaluator(vocabulary, box_ap=True)
    extractor = FeatureExtractor(detector, replace(execution, cache=False))
    positions = execution.distributed.get_shard(range(len(split)))
    index_batches = group_indices(list(map(SampleIndex, positions)))
    batches = extractor.iterate_batches(SceneGraphDataset(split), ["detections"], index_batches)
    tracked = track_progress(batches, len(index_batches), "Validating")
    for batch, batch_indices in zip(tracked, index_batches, strict=True):
        boxes, probs, labels = (part.values for part in batch.features["detections"][:3])
        scores = probs.gather(-1, labels[..., None])[..., 0]
        arrays = HostTransfer([boxes * batch.sizes.tile(2)[:, None], labels, scores]).wait()
        for row, count in enumerate(batch.features["detections"][0].counts):
            graph = split[batch_indices[row].position]
            fields = dict(
                zip(("boxes", "labels", "scores"), (a[row, :count] for a in arrays), strict=True)
            )
            evaluator.update(
                graph, Prediction(id=graph.id, pairs=[], predicate_scores=[], **fields)
            )
    return evaluator.gathered().compute().metrics["box-AP50"] or 0.0
