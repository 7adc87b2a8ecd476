"""Validation of evaluator inputs. It is required, because the kernel has no bounds checks."""

import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.kernel import compiled
from sgg.evaluation.match_inputs import NO_INDICES, DualListPrediction

BOX_TOLERANCE = 1.0  # pixels: the maximum difference between a ground-truth box and its copy
INFINITY = np.float32(np.inf)

PREDICTION_ERRORS = (
    "a box is NaN or infinite.",
    "a box ends before it starts. Boxes are x1, y1, x2, y2, not x, y, w, h.",
    "a label is outside 0 to {last_label}. Labels are 0-based, with no background class.",
    "a box's score is negative, NaN or infinite. Scores are multiplied, so use probabilities.",
    "a pair points to a box that the prediction does not have. Box indices count from 0.",
    "a predicate is outside 0 to {last_predicate}. Predicates are 0-based, with no background.",
    "a predicate's or triplet's score is NaN or infinite. Has the model diverged?",
    "a predicate's score is negative. Scores are multiplied, so use probabilities, not logits.",
)


@compiled
def _has_out_of_range(values: np.ndarray, limit: float) -> bool:
    """Return whether a value is outside [0, `limit`) or NaN."""
    is_invalid = False
    for index in range(len(values)):
        is_invalid |= not ((values[index] >= 0) & (values[index] < limit))
    return is_invalid


@compiled
def _has_non_finite(values: np.ndarray) -> bool:
    is_invalid = False
    for index in range(len(values)):
        is_invalid |= not abs(values[index]) < INFINITY
    return is_invalid


@compiled
def _find_prediction_error(
    boxes: np.ndarray,
    labels: np.ndarray,
    scores: np.ndarray,
    pairs: np.ndarray,
    values: np.ndarray,
    predicates: np.ndarray,
    num_labels: int,
    num_predicates: int,
) -> int:
    """Return the index of the first error in PREDICTION_ERRORS, or -1. All arrays are flat."""
    is_inverted = False
    for box in range(len(scores)):
        is_inverted |= boxes[4 * box + 2] < boxes[4 * box] - BOX_TOLERANCE
        is_inverted |= boxes[4 * box + 3] < boxes[4 * box + 1] - BOX_TOLERANCE
    is_out_of_range = _has_out_of_range(values, INFINITY)  # labelled triplets may be negative
    errors = (
        _has_non_finite(boxes),
        is_inverted,
        _has_out_of_range(labels, num_labels),
        _has_out_of_range(scores, INFINITY),
        _has_out_of_range(pairs, len(scores)),
        _has_out_of_range(predicates, num_predicates),
        is_out_of_range and _has_non_finite(values),
        is_out_of_range and len(predicates) == 0,
    )
    for index, error in enumerate(errors):
        if error:
            return index
    return -1


@compiled
def _is_ground_truth_invalid(
    boxes: np.ndarray,
    labels: np.ndarray,
    relations: np.ndarray,
    num_labels: int,
    num_predicates: int,
) -> bool:
    is_invalid = len(boxes) != 4 * len(labels) or _has_non_finite(boxes)
    is_invalid |= _has_out_of_range(labels, num_labels)
    for row in range(len(relations)):
        subject, object, predicate = relations[row, 0], relations[row, 1], relations[row, 2]
        is_invalid |= min(subject, object, predicate) < 0
        is_invalid |= max(subject, object) >= len(labels) or predicate >= num_predicates
    return is_invalid


@compiled
def _compute_box_distance(a: np.ndarray, row_a: int, b: np.ndarray, row_b: int) -> float:
    distance = 0.0
    for column in range(4):
        distance = max(distance, abs(a[row_a, column] - b[row_b, column]))
    return distance


@compiled
def _find_reordered_box(boxes: np.ndarray, gt_boxes: np.ndarray) -> int:
    """Return the first index i where box i copies a ground-truth box other than i, or -1."""
    for index in range(len(boxes)):
        if _compute_box_distance(boxes, index, gt_boxes, index) > BOX_TOLERANCE:
            for other in range(len(gt_boxes)):
                if _compute_box_distance(boxes, index, gt_boxes, other) <= BOX_TOLERANCE:
                    return index
    return -1


@compiled
def _is_one_based(labels: np.ndarray, gt_labels: np.ndarray) -> bool:
    """Return whether `labels` equal `gt_labels + 1` and are not a constant placeholder."""
    is_shifted, is_varied = True, False
    for index in range(len(labels)):
        is_shifted &= labels[index] == gt_labels[index] + 1
        is_varied |= labels[index] != labels[0]
    return is_shifted and is_varied


def check_image(
    target: SceneGraph, prediction: Prediction, task: Task, vocabulary: Vocabulary
) -> None:
    """Raise `InputError` unless the pair can be scored for `task` with `vocabulary`."""
    if prediction.id != target.id:
        raise InputError(f"Image {target.id} is scored against the prediction {prediction.id}.")
    sizes = len(vocabulary.objects), len(vocabulary.predicates)
    if _is_ground_truth_invalid(target.boxes.ravel(), target.labels, target.relations, *sizes):
        raise InputError(
            f"Image {target.id}: the ground truth is invalid for {vocabulary.describe()}. Expected "
            "finite boxes, 0-based labels, and relations as subject box, object box, predicate."
        )
    check_prediction(prediction, vocabulary)
    if task is not Task.SGDET and len(prediction.boxes):
        _check_box_alignment(prediction, target, task)


def check_prediction(prediction: Prediction, vocabulary: Vocabulary) -> None:
    """Raise `InputError` if a shape, index or value of `prediction` is invalid for `vocabulary`."""
    num_labels, num_predicates = len(vocabulary.objects), len(vocabulary.predicates)
    boxes, labels, pairs = prediction.boxes, prediction.labels, prediction.pairs
    scores = prediction.scores
    if prediction.predicate_scores is None:
        values, predicates = prediction.triplet_scores, prediction.predicates
        assert values is not None and predicates is not None
        row_count = len(predicates)
    else:
        values, predicates, row_count = prediction.predicate_scores, NO_INDICES, len(pairs)
        if len(values) and (column_count := values.shape[1]) != num_predicates:
            hint = "Drop the background column." if column_count == num_predicates + 1 else ""
            raise InputError(
                f"Image {prediction.id}: predicate_scores has {column_count} columns, but the "
                f"vocabulary has {num_predicates} predicates. {hint or 'Is it the right dataset?'}"
            )
    if not (len(boxes) == len(labels) == len(scores) and len(pairs) == len(values) == row_count):
        raise InputError(f"Image {prediction.id}: the prediction's arrays differ in length.")
    arrays = boxes.ravel(), labels, scores, pairs.ravel(), values.ravel(), predicates
    error = _find_prediction_error(*arrays, num_labels, num_predicates)
    if error >= 0:
        limits = {"last_label": num_labels - 1, "last_predicate": num_predicates - 1}
        raise InputError(f"Image {prediction.id}: {PREDICTION_ERRORS[error].format(**limits)}")
    if type(prediction) is DualListPrediction and prediction.unconstrained:
        check_prediction(prediction.unconstrained, vocabulary)


def _check_box_alignment(prediction: Prediction, target: SceneGraph, task: Task) -> None:
    """Check that predicted box i corresponds to ground-truth box i, as PredCls and SGCls need."""
    if len(prediction.boxes) != len(target.boxes):
        raise InputError(
            f"Image {target.id}: the prediction has {len(prediction.boxes)} boxes, but {task} "
            f"needs the {len(target.boxes)} ground-truth boxes. For detections, use the task sgdet."
        )
    if (index := _find_reordered_box(prediction.boxes, target.boxes)) >= 0:
        raise InputError(
            f"Image {target.id}: box {index} of the prediction is a different ground-truth box. "
            f"{task} needs them in the dataset's order."
        )
    if task is Task.PREDCLS and _is_one_based(prediction.labels, target.labels):
        raise InputError(
            f"Image {target.id}: every label is one above the ground truth. Labels and predicates "
            "are 0-based, with no background class."
        )
