"""Structural validation of the annotations of a split."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from sgg.data_prep.dataset import Split, compute_segment_ids
from sgg.data_prep.normalised_boxes import are_boxes_normalised
from sgg.data_prep.validation.problems import Problem
from sgg.data_prep.vocabulary import Vocabulary

MAX_COORDINATE = 2.0**60  # beyond this, box areas overflow float32


def locate_records(
    split: Split, source: str, mask: np.ndarray, record_type: str
) -> Iterator[tuple[int, str]]:
    """Yield the index and error context of each "object" or "relation" selected by `mask`."""
    offsets = split.box_offsets if record_type == "object" else split.relation_offsets
    indices = np.flatnonzero(mask)
    for index, image in zip(indices, offsets.searchsorted(indices, "right") - 1, strict=True):
        yield (
            int(index),
            f"{source}, image {split.ids[image]}: {record_type} {index - offsets[image]}",
        )


def find_validation_errors(split: Split, vocabulary: Vocabulary, source: str) -> Iterator[Problem]:
    """Yield the errors in the ids, sizes, boxes, class indices and endpoints of `split`."""
    if len(set(split.ids)) < len(split):
        for id, count in Counter(split.ids).items():
            if count > 1:
                message = f"{source}: {count} images have the id {id!r}. Ids must differ."
                yield Problem("Repeated ids", message)
    for index in np.flatnonzero((split.sizes < 1).any(1)):
        message = f"{source}, image {split.ids[index]}: its size must be at least 1 by 1."
        yield Problem("Impossible sizes", message)
    if are_boxes_normalised(
        split.boxes[split.sizes.min(1)[compute_segment_ids(split.box_offsets)] > 1]
    ):
        yield Problem(
            "Impossible boxes",
            f"{source}: the box coordinates run from 0 to about 1, so the boxes look normalised. "
            "Multiply them by the image's width and height.",
        )

    def to_problems(kind: str, record_type: str, mask: np.ndarray, text: str) -> Iterator[Problem]:
        for _, context in locate_records(split, source, mask, record_type):
            yield Problem(kind, f"{context} {text}")

    boxes, (subjects, objects, predicates) = split.boxes, split.relations.T
    mask = ~(np.abs(boxes) < MAX_COORDINATE).all(1)
    text = "has a box that is not finite, or is too large. Correct it."
    yield from to_problems("Impossible boxes", "object", mask, text)

    text = (
        "has a box that ends before it starts. Corners are x1, y1, x2, y2, not x, y, w, h; a "
        "width or height is not negative."
    )
    mask = (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])
    yield from to_problems("Impossible boxes", "object", mask, text)

    for record_type, noun, indices, names in (
        ("object", "label", split.labels, vocabulary.objects),
        ("relation", "predicate", predicates, vocabulary.predicates),
    ):
        mask = (indices < 0) | (indices >= len(names))
        text = f"has a {noun} that is not in the vocabulary."
        yield from to_problems("Unknown classes", record_type, mask, text)

    box_counts = np.diff(split.box_offsets)[compute_segment_ids(split.relation_offsets)]
    mask = (np.minimum(subjects, objects) < 0) | (np.maximum(subjects, objects) >= box_counts)
    text = "points to an object that the image does not have. Indices start at 0."
    yield from to_problems("Relations to no object", "relation", mask, text)
