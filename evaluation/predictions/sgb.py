"""`eval_results.pytorch` of Scene-Graph-Benchmark and PySGG, which includes the ground truth."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path

import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, SceneGraph, as_array
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.checks import check_prediction
from sgg.evaluation.predictions.conversion import align_with_gt_boxes, remove_background
from sgg.evaluation.predictions.torch_files import BoxList, load

FILE_TYPE = "an eval_results.pytorch"
MAX_CLASSES = 2**16  # without a dataset, a larger class index is treated as corruption


class Dump:
    """A loaded file. Its images have no ids, so their indices are used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        match load(path, FILE_TYPE):
            case {"groundtruths": [*targets], "predictions": [*predictions]} if targets:
                self._predictions = predictions
            case _:
                raise InputError(f'{path} is not {FILE_TYPE}: no "groundtruths" or "predictions".')
        if len(targets) != len(self._predictions):
            counts = f"{len(targets):,} ground truths and {len(self._predictions):,} predictions"
            raise InputError(f"{path} has {counts}. Expected one of each per image.")
        self.ground_truth = Split.from_graphs(list(starmap(self._parse_graph, enumerate(targets))))

    @contextmanager
    def _translate_errors(self, index: int) -> Iterator[None]:
        try:
            yield
        except (KeyError, AttributeError, TypeError, ValueError, IndexError) as error:
            problem = f"it lacks the field {error}" if isinstance(error, KeyError) else str(error)
            problem = problem.removeprefix(f"Image {index}: ").rstrip(".")
            raise InputError(
                f"{self.path}, image {index}: {problem}. Expected a relation model's test output."
            ) from None

    def _parse_graph(self, index: int, box_list: BoxList) -> SceneGraph:
        with self._translate_errors(index):
            fields = box_list.extra_fields
            size, boxes = _get_image_size(box_list), _get_xyxy_boxes(box_list)
            graph = SceneGraph(index, *size, boxes, fields["labels"], fields["relation_tuple"])
        graph.labels, graph.relations = graph.labels - 1, graph.relations - [0, 0, 1]
        return graph

    def infer_vocabulary(self, min_labels: int = 0) -> Vocabulary:
        """Return placeholder class names, for scoring without a dataset."""
        num_labels = max(min_labels, int(self.ground_truth.labels.max(initial=0)) + 1)
        num_predicates = int(self.ground_truth.relations[:, 2].max(initial=0)) + 1
        for index, box_list in enumerate(self._predictions):
            with self._translate_errors(index):
                fields = box_list.extra_fields
                predicted_labels = as_array(fields["pred_labels"], np.int64, (-1,), "labels", None)
                num_labels = max(num_labels, int(predicted_labels.max(initial=0)))
                num_predicates = max(num_predicates, fields["pred_rel_scores"].shape[-1] - 1)
        return Vocabulary(
            tuple(f"class {index + 1}" for index in range(min(num_labels, MAX_CLASSES))),
            tuple(f"predicate {index + 1}" for index in range(min(num_predicates, MAX_CLASSES))),
        )

    def iter_predictions(self, vocabulary: Vocabulary, task: Task) -> Iterator[Prediction]:
        for index, box_list in enumerate(self._predictions):
            target = self.ground_truth[index]
            with self._translate_errors(index):
                fields = box_list.extra_fields
                scale = np.divide((target.width, target.height), _get_image_size(box_list))
                prediction = Prediction(
                    id=target.id,
                    boxes=_get_xyxy_boxes(box_list) * np.float32(np.tile(scale, 2)),
                    labels=fields["pred_labels"],
                    scores=fields["pred_scores"],
                    pairs=fields["rel_pair_idxs"],
                    predicate_scores=fields["pred_rel_scores"],
                )
            prediction = remove_background(prediction)
            if len(prediction.boxes) < len(target.boxes):  # empty boxes are not passed to the model
                check_prediction(prediction, vocabulary)
                prediction = align_with_gt_boxes(prediction, target, task)
            yield prediction


def _get_image_size(box_list: BoxList) -> tuple[int, int]:
    width, height = as_array(box_list.size, np.int64, (2,), "size", None).tolist()
    if min(width, height) < 1:
        raise InputError("its size must be at least 1 by 1.")
    return width, height


def _get_xyxy_boxes(box_list: BoxList) -> np.ndarray:
    boxes = as_array(box_list.bbox, np.float32, (-1, 4), "boxes", None).copy()
    if box_list.mode == "xywh":
        boxes[:, 2:] = boxes[:, :2] + (boxes[:, 2:] - 1).clip(min=0)
    return boxes
