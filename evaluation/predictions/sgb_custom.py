"""`custom_prediction.json` of Scene-Graph-Benchmark, with `custom_data_info.json` beside it."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import decode_record, read_json
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.image_identity import match_file_names
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.checks import BOX_TOLERANCE, check_prediction
from sgg.evaluation.predictions.conversion import align_with_gt_boxes, remove_background
from sgg.evaluation.predictions.names import extend_vocabulary, remap_prediction

INFO_FILE = "custom_data_info.json"
DEFAULT_NETWORK_SIDES = (600, 1000)  # its default MIN_SIZE_TEST and MAX_SIZE_TEST


class _Info(msgspec.Struct):
    idx_to_files: list[str]
    ind_to_classes: list[str]
    ind_to_predicates: list[str]

    def to_vocabulary(self) -> Vocabulary:
        return Vocabulary(tuple(self.ind_to_classes[1:]), tuple(self.ind_to_predicates[1:]))


class _Image(msgspec.Struct):
    bbox: list[list[float]]
    bbox_labels: list[int]
    bbox_scores: list[float]
    rel_pairs: list[list[int]]
    rel_all_scores: list[list[float]]


def _read_info(path: Path) -> _Info:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if not path.with_name(INFO_FILE).exists():
        raise InputError(f"{path} needs the {INFO_FILE} of the same run in its directory.")
    return read_json(path.with_name(INFO_FILE), _Info, f"a {INFO_FILE}")


def read_model_vocabulary(path: Path, vocabulary: Vocabulary) -> Vocabulary:
    """Return `vocabulary` followed by the classes that only the model of `path` has."""
    info = _read_info(path)
    try:
        return extend_vocabulary(vocabulary, info.to_vocabulary())
    except InputError as error:
        raise InputError(f"{path.with_name(INFO_FILE)}: {error}.") from None


def read(
    path: Path, vocabulary: Vocabulary, split: Split, task: Task, resize_limits: tuple[int, int]
) -> Iterator[Prediction]:
    """Yield the predictions for `split`. `resize_limits` is (MIN_SIZE_TEST, MAX_SIZE_TEST)."""
    images = read_json(path, dict[int, msgspec.Raw], "a custom_prediction.json")
    info = _read_info(path)
    source_vocabulary = info.to_vocabulary()
    for index in images:
        if not 0 <= index < len(info.idx_to_files):
            raise InputError(f"{path}: {INFO_FILE} has no file {index}. Is it of the same run?")
    image_indices = match_file_names([info.idx_to_files[index] for index in images], split)
    for (index, text), image_index in zip(images.items(), image_indices, strict=True):
        target = split[image_index]
        image = decode_record(text, _Image, f"{path}, entry {index}")
        prediction = Prediction(
            id=target.id,
            boxes=image.bbox,
            labels=image.bbox_labels,
            scores=image.bbox_scores,
            pairs=image.rel_pairs,
            predicate_scores=image.rel_all_scores,
        )
        prediction.boxes = _rescale_boxes(prediction.boxes, target, resize_limits)
        check_prediction(prediction := remove_background(prediction), source_vocabulary)
        _sort_by_triplet_score(prediction)
        remap_prediction(prediction, source_vocabulary, vocabulary, str(path))
        yield align_with_gt_boxes(prediction, target, task)


def _sort_by_triplet_score(prediction: Prediction) -> None:
    """Sort the pairs by triplet score, as evaluation does. The file uses the predicate score."""
    assert prediction.predicate_scores is not None
    order = np.argsort(-prediction.get_top_predicates()[1], kind="stable")
    prediction.pairs = prediction.pairs[order]
    prediction.predicate_scores = prediction.predicate_scores[order]


def _rescale_boxes(boxes: np.ndarray, target: SceneGraph, limits: tuple[int, int]) -> np.ndarray:
    """Rescale `boxes` [N, 4] from the network's input size to the size of the original image."""
    size, (min_size, max_size) = np.array([target.width, target.height]), limits
    short_side, long_side = sorted(size.tolist())
    if long_side / short_side * min_size > max_size:
        min_size = round(max_size * short_side / long_side)
    input_size = np.where(size == short_side, min_size, int(min_size * long_side / short_side))
    if (boxes[:, 2:] > input_size + BOX_TOLERANCE).any():
        raise InputError(
            f"Image {target.id}: a box exceeds the {input_size[0]}x{input_size[1]} input of the "
            "network. Pass the run's MIN_SIZE_TEST and MAX_SIZE_TEST as --network-sides."
        )
    return boxes * np.tile(size / input_size, 2).astype(np.float32)
