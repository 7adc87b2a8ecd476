"""The ground-truth and the predicted graph of one image.

Boxes are float32 x1, y1, x2, y2 in the pixels of the original image. Labels and predicates are
0-based. Both types accept lists, NumPy arrays and tensors, and store NumPy arrays.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sgg.data_prep.errors import InputError

ArrayLike = Any


def as_array(
    value: ArrayLike, dtype: type, shape: tuple[int, ...], name: str, id: str | None
) -> np.ndarray:
    """Convert `value` to a C-contiguous, writable array of `dtype`.

    Args:
        shape: The expected shape; -1 matches any length.
        name, id: The field name and the image id, for error messages.
    """
    if type(value) is np.ndarray and value.dtype == dtype and value.flags.carray:
        dims = value.shape
        if len(dims) == len(shape) and shape[0] in (-1, dims[0]) and shape[-1] in (-1, dims[-1]):
            return value
    name = name if id is None else f"Image {id}: {name}"
    if hasattr(value, "detach"):  # a tensor, on any device and of any precision
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    try:
        source = np.asarray(value)
        with np.errstate(over="ignore", invalid="ignore"):  # later checks reject overflowed values
            array: np.ndarray = np.asarray(source, dtype, order="C")
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a rectangular array of numbers.") from None
    if dtype is np.int64 and source.dtype.kind == "f" and (array != source).any():
        raise InputError(f"{name} must be integers.")
    if array.shape[:1] == (0,) and shape[0] <= 0:
        return array.reshape([max(length, 0) for length in shape])
    if array.ndim != len(shape) or any(
        expected not in (-1, actual) for expected, actual in zip(shape, array.shape, strict=True)
    ):
        expected_text = ", ".join("any" if length < 0 else str(length) for length in shape)
        raise InputError(f"{name} has shape {list(array.shape)}, not [{expected_text}].")
    return array if array.flags.writeable else array.copy()


class View(NamedTuple):
    """The transform from an image file to the coordinate frame of its boxes."""

    raw_pixels: bool = False  # ignore the EXIF orientation
    stated_size: tuple[int, int] | None = None  # the annotated size before cropping
    window: tuple[float, float, float, float] | None = None  # the crop, from 0 to 1
    flipped: bool = False  # horizontally, after cropping
    short_side: int | None = None  # overrides the detector's input size
    preliminary_short_side: int | None = None  # of a resize that precedes the final one


AS_DISPLAYED, RAW_PIXELS = View(), View(raw_pixels=True)


class SceneGraph:
    """The ground truth of one image.

    Attributes:
        boxes: [N, 4].
        labels: [N].
        relations: [M, 3] rows of subject box, object box, predicate. Rows may repeat.
        image: The path of the image file, or None.
        split: The name of the split in which `id` is unique, if it comes from a dataset.
    """

    __slots__ = ("boxes", "height", "id", "image", "labels", "relations", "split", "view", "width")

    def __init__(
        self,
        id: str | int,
        width: int,
        height: int,
        boxes: ArrayLike,
        labels: ArrayLike,
        relations: ArrayLike,
        image: str | Path | None = None,
        view: View = AS_DISPLAYED,
        split: str = "",
    ) -> None:
        self.id, self.width, self.height = str(id), int(width), int(height)
        self.boxes = as_array(boxes, np.float32, (-1, 4), "boxes", self.id)
        self.labels = as_array(labels, np.int64, (len(self.boxes),), "labels", self.id)
        self.relations = as_array(relations, np.int64, (-1, 3), "relations", self.id)
        self.image = image if isinstance(image, Path) else Path(image) if image else None
        self.view, self.split = view, split

    def replace(self, **changes: Any) -> "SceneGraph":
        return SceneGraph(**{name: getattr(self, name) for name in self.__slots__} | changes)

    def sort_boxes(self, *, by_label: bool = False) -> tuple["SceneGraph", np.ndarray]:
        """Return this graph with its boxes sorted by coordinates, and [N] their original indices.

        Annotation files often list boxes in relation order, which leaks the ground-truth pairs.
        `by_label` breaks ties by label, for tasks in which the labels are an input.
        """
        order = np.lexsort((self.labels, *self.boxes.T) if by_label else self.boxes.T)
        relations = self.relations.copy()
        relations[:, :2] = order.argsort()[relations[:, :2]]
        graph = self.replace(
            boxes=self.boxes[order], labels=self.labels[order], relations=relations
        )
        return graph, order

    def __repr__(self) -> str:
        return f"SceneGraph({self.id!r}, {len(self.boxes)} boxes, {len(self.relations)} relations)"


class Prediction:
    """A model's output for one image, as scored pairs or as labelled triplets.

    Attributes:
        boxes: [N, 4].
        labels: [N].
        scores: [N] confidence in each label; ones if omitted.
        pairs: [P, 2] rows of subject box, object box.
        predicate_scores: [P, predicates], with no background column. A triplet's score is this
            times the scores of its two boxes.
        predicates: [P], for labelled triplets instead of `predicate_scores`.
        triplet_scores: [P] the final ranking score of each labelled triplet.
    """

    __slots__ = (
        "boxes",
        "id",
        "labels",
        "pairs",
        "predicate_scores",
        "predicates",
        "scores",
        "triplet_scores",
    )

    def __init__(
        self,
        *,
        id: str | int,
        boxes: ArrayLike,
        labels: ArrayLike,
        pairs: ArrayLike,
        scores: ArrayLike = None,
        predicate_scores: ArrayLike = None,
        predicates: ArrayLike = None,
        triplet_scores: ArrayLike = None,
    ) -> None:
        self.id = id = str(id)
        self.boxes = as_array(boxes, np.float32, (-1, 4), "boxes", id)
        box_count = len(self.boxes)
        self.labels = as_array(labels, np.int64, (box_count,), "labels", id)
        scores = np.ones(box_count, np.float32) if scores is None else scores
        self.scores = as_array(scores, np.float32, (box_count,), "scores", id)
        self.pairs = as_array(pairs, np.int64, (-1, 2), "pairs", id)
        pair_count = len(self.pairs)

        self.predicate_scores: np.ndarray | None = None
        self.predicates: np.ndarray | None = None
        self.triplet_scores: np.ndarray | None = None
        if predicate_scores is not None and predicates is None and triplet_scores is None:
            shape = (pair_count, -1)
            self.predicate_scores = as_array(
                predicate_scores, np.float32, shape, "predicate_scores", id
            )
        elif predicate_scores is None and predicates is not None and triplet_scores is not None:
            self.predicates = as_array(predicates, np.int64, (pair_count,), "predicates", id)
            self.triplet_scores = as_array(
                triplet_scores, np.float32, (pair_count,), "triplet_scores", id
            )
        else:
            raise InputError(
                f"Image {id}: pass either predicate_scores, or both predicates and triplet_scores."
            )

    def get_top_predicates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return [P] each pair's highest-scoring predicate, and [P] that triplet's score."""
        if (table := self.predicate_scores) is None:
            assert self.predicates is not None and self.triplet_scores is not None
            return self.predicates, self.triplet_scores
        if not table.size:
            return np.empty(0, np.int64), np.empty(0, np.float32)
        subjects, objects = self.pairs.T
        return table.argmax(1), table.max(1) * self.scores[subjects] * self.scores[objects]

    def __repr__(self) -> str:
        return f"Prediction({self.id!r}, {len(self.boxes)} boxes, {len(self.pairs)} pairs)"
