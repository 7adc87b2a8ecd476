"""Heuristic checks for valid boxes that are probably in the wrong scale or of another task."""

from collections.abc import Iterable, Iterator

import numpy as np

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction
from sgg.data_prep.normalised_boxes import are_boxes_normalised
from sgg.data_prep.task import Task

MIN_CHECKED_IMAGES, MAX_CHECKED_IMAGES = 20, 200
MIN_EXTENT, MAX_EXTENT = 0.75, 1.25  # the largest box coordinate, as a fraction of the image size


class BoxChecker:
    """Compares the boxes of the first MAX_CHECKED_IMAGES SGDet predictions with `split`."""

    def __init__(self, split: Split, task: Task) -> None:
        self._split, self._task = split, task
        self._extents: list[float] = []
        self._boxes: list[np.ndarray] = []
        self._all_ground_truth = True

    def check_predictions(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Yield `predictions`, then raise `InputError` if their boxes are normalised."""
        indices = {id: index for index, id in enumerate(self._split.ids)}
        for prediction in predictions:
            is_checked = self._task is Task.SGDET and len(self._extents) < MAX_CHECKED_IMAGES
            if is_checked and prediction.id in indices:
                boxes, target = prediction.boxes, self._split[indices[prediction.id]]
                if len(boxes) and len(target.boxes) and not are_boxes_normalised(target.boxes):
                    self._extents.append((boxes[:, 2:] / (target.width, target.height)).max())
                    self._boxes.append(boxes.copy())
                    is_equal = (boxes[:, None] == target.boxes).all(2)
                    self._all_ground_truth &= bool(is_equal.any(1).all())
            yield prediction
        if self._boxes and are_boxes_normalised(np.concatenate(self._boxes)):
            raise InputError("its boxes run from 0 to 1. Multiply them by the image size.")

    def get_warnings(self) -> list[str]:
        """Return the warnings about the predictions checked so far."""
        if not self._extents:
            return []
        if self._all_ground_truth:
            return ["Every box equals a ground-truth box. Is the task predcls or sgcls, not sgdet?"]
        is_small = len(self._extents) >= MIN_CHECKED_IMAGES and max(self._extents) < MIN_EXTENT
        if is_small or np.median(self._extents) > MAX_EXTENT:
            problem = "never come near the edges of" if is_small else "mostly extend far beyond"
            return [f"The boxes {problem} their images. Expected pixels of the original image."]
        return []
