"""Conversions from the conventions of other codebases. They modify the prediction in place."""

import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.task import Task
from sgg.evaluation.checks import BOX_TOLERANCE

UNMATCHABLE_COORDINATE = np.float32(-1e6)


def remove_background(prediction: Prediction) -> Prediction:
    """Remove the background class, which is label 0 and predicate 0 in `prediction`."""
    # Label NMS can leave a box as background. Its triplets keep their ranks and match nothing.
    is_background = prediction.labels == 0
    prediction.boxes = np.where(is_background[:, None], UNMATCHABLE_COORDINATE, prediction.boxes)
    prediction.labels = prediction.labels - ~is_background
    if prediction.predicate_scores is not None:
        prediction.predicate_scores = prediction.predicate_scores[:, 1:].copy()
    if prediction.predicates is not None:
        prediction.predicates = prediction.predicates - 1
    return prediction


def align_with_gt_boxes(prediction: Prediction, target: SceneGraph, task: Task) -> Prediction:
    """Reindex the predicted copies of the ground-truth boxes to their order in `target`."""
    if task is Task.SGDET or not len(prediction.boxes):
        return prediction
    distance = np.abs(prediction.boxes[:, None] - target.boxes).max(2)
    distance[~(distance <= BOX_TOLERANCE)] = np.inf
    distance += 2 * BOX_TOLERANCE * (prediction.labels[:, None] != target.labels)
    gt_indices = np.zeros(len(prediction.boxes), np.int64)
    for box in np.argsort(distance.min(1, initial=np.inf), kind="stable"):
        if not np.isfinite(distance[box]).any():
            raise InputError(
                f"Image {prediction.id}: the box {prediction.boxes[box].tolist()} is not a "
                f"ground-truth box, which {task} needs. For detections, use the task sgdet."
            )
        gt_indices[box] = distance[box].argmin()
        distance[:, gt_indices[box]] = np.inf
    labels, scores = np.zeros_like(target.labels), np.zeros(len(target.labels), np.float32)
    labels[gt_indices], scores[gt_indices] = prediction.labels, prediction.scores
    prediction.boxes, prediction.labels, prediction.scores = target.boxes, labels, scores
    prediction.pairs = gt_indices[prediction.pairs]
    return prediction
