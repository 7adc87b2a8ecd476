"""Predictions as JSON Lines: dataset records with a score on each object and relation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import open_text
from sgg.data_prep.graph import Prediction
from sgg.data_prep.records import ImageRecord, ObjectRecord, RelationRecord, read_records
from sgg.data_prep.vocabulary import NameIndex, Vocabulary

SIZE_TOLERANCE = 1  # pixels


def write(path: Path, predictions: Iterable[Prediction], vocabulary: Vocabulary) -> None:
    with open_text(path, "wt") as file:
        for prediction in predictions:
            labels = [vocabulary.objects[label] for label in prediction.labels.tolist()]
            boxes, scores = prediction.boxes.tolist(), prediction.scores.tolist()
            objects = list(map(ObjectRecord, boxes, labels, scores))
            relations = _to_relation_records(prediction, vocabulary.predicates)
            record = ImageRecord(id=prediction.id, objects=objects, relations=relations)
            file.write(msgspec.json.encode(record).decode() + "\n")


def _to_relation_records(prediction: Prediction, names: tuple[str, ...]) -> list[RelationRecord]:
    if not len(prediction.pairs):
        return []
    subjects, objects = prediction.pairs.T
    predicates, scores = prediction.get_top_predicates()
    score_maps: list[dict[str, float] | None] = [None] * len(prediction.pairs)
    if prediction.predicate_scores is not None:
        rows = (zip(names, row, strict=True) for row in prediction.predicate_scores.tolist())
        score_maps = [{name: score for name, score in row if score} for row in rows]
    predicate_names = [names[predicate] for predicate in predicates.tolist()]
    columns = (subjects.tolist(), predicate_names, objects.tolist(), scores.tolist(), score_maps)
    return list(map(RelationRecord, *columns))


def _check_image_size(context: str, record: ImageRecord, expected_size: Sequence[int]) -> None:
    size = record.width, record.height
    dimensions = zip(size, expected_size, strict=True)
    if any(a is not None and abs(a - b) > SIZE_TOLERANCE for a, b in dimensions):
        width, height = ("?" if length is None else length for length in size)
        raise InputError(
            f'{context}: image {str(record.id)!r} has "width" and "height" {width}x{height}, but '
            f"is {expected_size[0]}x{expected_size[1]} in the dataset. Rescale the boxes to the "
            'size in the dataset, and correct or remove "width" and "height".'
        )


def read(
    path: Path, vocabulary: Vocabulary, image_sizes: Mapping[str, Sequence[int]] | None = None
) -> Iterator[Prediction]:
    """Yield predictions. A record's size must match `image_sizes`, (width, height) by image id."""
    labels = NameIndex(vocabulary.objects, "label")
    predicates = NameIndex(vocabulary.predicates, "predicate")
    has_scores: bool | None = None  # determined by the first object of the file
    for context, record, _ in read_records(path, scored=True):
        if image_sizes and (expected_size := image_sizes.get(str(record.id))):
            _check_image_size(context, record, expected_size)
        object_scores = [item.score for item in record.objects]
        if object_scores and has_scores is None:
            has_scores = object_scores[0] is not None
        if object_scores.count(None) != (0 if has_scores else len(object_scores)):
            raise InputError(f'{context}: only some objects of the file have a "score", not all.')
        relations = record.relations or []
        score_maps = [scores for item in relations if (scores := item.predicate_scores) is not None]
        score_fields: dict[str, Any]
        if not score_maps:
            triplet_scores = [item.score for item in relations]
            if None in triplet_scores:
                index = triplet_scores.index(None)
                raise InputError(f'{context}: relation {index} has no "score" to rank it by.')
            indices = predicates([item.predicate for item in relations], context)
            score_fields = {"predicates": indices, "triplet_scores": triplet_scores}
        elif len(score_maps) == len(relations):
            matrix = np.zeros((len(score_maps), len(vocabulary.predicates)), np.float32)
            rows = np.repeat(np.arange(len(score_maps)), list(map(len, score_maps)))
            columns = predicates([name for row in score_maps for name in row], context)
            with np.errstate(over="ignore"):  # the evaluator rejects infinite scores
                matrix[rows, columns] = [score for row in score_maps for score in row.values()]
            score_fields = {"predicate_scores": matrix}
        else:
            raise InputError(f'{context}: set "predicate_scores" on every relation, or on none.')
        yield Prediction(
            id=record.id,
            boxes=[item.box for item in record.objects],
            labels=labels([item.label for item in record.objects], context),
            scores=object_scores if has_scores else None,
            pairs=[(item.subject, item.object) for item in relations],
            **score_fields,
        )
