"""sgbench submissions with boxes. They have no scores: the triplet order is the ranking."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import msgspec
import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import decode_record, read_json
from sgg.data_prep.graph import Prediction, as_array
from sgg.evaluation.match_inputs import DualListPrediction


class _Box(msgspec.Struct, gc=False):
    bbox: list[float]
    category: int


class _Image(msgspec.Struct):
    id: str | int
    triplets: list[tuple[int, int, int]]
    ng_triplets: list[tuple[int, int, int]] | None = None
    annotation: list[_Box] | None = None  # the layout that sgbench parses
    bboxes: list[list[float]] | None = None  # the layout in its documentation
    categories: list[int] | None = None


class _Submission(msgspec.Struct):
    images: list[msgspec.Raw]


def read(path: Path) -> Iterator[Prediction]:
    if is_zipfile(path):
        raise InputError(f"{path} is a zip archive, the format for masks. Only boxes are scored.")
    for index, text in enumerate(read_json(path, _Submission, "an sgbench submission").images):
        image = decode_record(text, _Image, f"{path}, entry {index} of its images")
        boxes, labels = image.bboxes, image.categories
        if image.annotation is not None:
            boxes = [item.bbox[:4] for item in image.annotation]
            labels = [item.category for item in image.annotation]
        if boxes is None or labels is None:
            raise InputError(f'{path}, image {image.id}: it has no "annotation" with its boxes.')
        ranked = _to_ranked_fields(image.triplets, image)
        prediction = DualListPrediction(id=image.id, boxes=boxes, labels=labels, **ranked)
        prediction.unconstrained = None
        if image.ng_triplets:
            ranked = _to_ranked_fields(image.ng_triplets, image)
            prediction.unconstrained = Prediction(id=image.id, boxes=boxes, labels=labels, **ranked)
        yield prediction


def _to_ranked_fields(triplets: list[tuple[int, int, int]], image: _Image) -> dict[str, Any]:
    rows = as_array(list(dict.fromkeys(triplets)), np.int64, (-1, 3), "triplets", str(image.id))
    scores = 1 / np.arange(1, len(rows) + 1, dtype=np.float32)
    return {"pairs": rows[:, :2], "predicates": rows[:, 2], "triplet_scores": scores}
