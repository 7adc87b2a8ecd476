"""`predict` for paths, PIL images and arrays, shared by runs and ONNX files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from types import GeneratorType
from typing import NamedTuple, overload

import numpy as np
from PIL import Image

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import ArrayLike, Prediction, SceneGraph, as_array
from sgg.data_prep.images import ImageLike, read_image_size, to_rgb_image
from sgg.data_prep.ink import is_ink_name
from sgg.data_prep.normalised_boxes import are_boxes_normalised
from sgg.data_prep.task import Task
from sgg.data_prep.validation.limits import MAX_BOXES
from sgg.data_prep.vocabulary import NameIndex, Vocabulary
from sgg.inference.graph import Graph
from sgg.inference.ink_graph import InkGraph

CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 4, 256


class _Request(NamedTuple):
    source: Path | Image.Image
    graph: SceneGraph  # the size, and the boxes and labels that the caller provided
    task: Task


class ImagePredictor(ABC):
    """Validates the inputs of `predict`, and passes them to `_predict_images` in chunks."""

    @property
    def reads_ink(self) -> bool:
        return False

    @property
    def uses_gpu(self) -> bool:
        return False

    @property
    def chunk_size(self) -> int:
        """The images per call of `_predict_images`. On a GPU, they amortise starting workers."""
        return GPU_CHUNK_SIZE if self.uses_gpu else CPU_CHUNK_SIZE

    @property
    @abstractmethod
    def vocabulary(self) -> Vocabulary: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies everything that the predictions depend on."""

    @abstractmethod
    def check_task(self, task: Task) -> None:
        """Raise `InputError` if `task` is unsupported for an image outside a dataset."""

    @abstractmethod
    def _predict_images(
        self, images: Sequence[Image.Image], graphs: Sequence[SceneGraph], task: Task
    ) -> list[Prediction]:
        """Return a prediction for each graph. If `images` is empty, read the graphs' files."""

    @overload
    def predict(
        self,
        image: list[ImageLike] | tuple[ImageLike, ...],
        boxes: ArrayLike = None,
        labels: ArrayLike = None,
    ) -> list[Graph]: ...
    @overload
    def predict(
        self, image: ImageLike, boxes: ArrayLike = None, labels: ArrayLike = None
    ) -> Graph: ...
    def predict(
        self,
        image: ImageLike | Sequence[ImageLike],
        boxes: ArrayLike = None,
        labels: ArrayLike = None,
    ) -> Graph | list[Graph]:
        """Return the graph of a path, a PIL image or an RGB array; for a list, a list of graphs.

        Args:
            boxes: [N, 4] x1, y1, x2, y2 in pixels, instead of detections. For a list, one each.
            labels: [N] class names or indices of `boxes`. If None, the model classifies them.
        """
        image = list(image) if isinstance(image, GeneratorType | map) else image
        if not isinstance(image, list | tuple):
            return self.predict([image], [boxes], [labels])[0]  # type: ignore[list-item]
        annotations = [[None] * len(image) if x is None else x for x in (boxes, labels)]
        if set(map(len, annotations)) != {len(image)}:
            raise InputError(f"With {len(image)} images, boxes and labels need an entry for each.")
        requests = list(map(self._build_request, range(len(image)), image, *annotations))
        graphs, graph_class = [], InkGraph if self.reads_ink else Graph
        for (task, _), group in groupby(requests, lambda r: (r.task, r.graph.image is None)):
            has_detected_boxes = task is Task.SGDET and not self.reads_ink
            while chunk := list(islice(group, self.chunk_size)):
                images = [r.source for r in chunk if isinstance(r.source, Image.Image)]
                predictions = self._predict_images(images, [r.graph for r in chunk], task)
                for (source, graph, _), prediction in zip(chunk, predictions, strict=True):
                    size = graph.width, graph.height
                    graphs.append(
                        graph_class(prediction, self.vocabulary, size, source, has_detected_boxes)
                    )
        return graphs

    def _build_request(
        self, index: int, image: ImageLike, boxes: ArrayLike, labels: ArrayLike
    ) -> _Request:
        """Validate one input. Only the header of a file is read."""
        if boxes is None and labels is not None:
            raise InputError("Labels need their boxes. Pass boxes=... too.")
        task = Task.SGDET if boxes is None else Task.SGCLS if labels is None else Task.PREDCLS
        self.check_task(task)
        source: Path | Image.Image
        if isinstance(image, str | PathLike) and Path(image).is_file():
            source = path = Path(image).absolute()
            name, size = str(image), read_image_size(Path(image))
        else:
            source = to_rgb_image(image)  # raises for a missing file
            name, size, path = str(index), source.size, None
        if self.reads_ink and not (path and is_ink_name(path.name)):
            raise InputError(f"Image {name} has no strokes, and this model reads ink. Give InkML.")
        boxes = _validate_boxes([] if boxes is None else boxes, size, name)
        labels = [0] * len(boxes) if labels is None else self._parse_labels(labels, name)
        return _Request(source, SceneGraph(name, *size, boxes, labels, [], path), task)

    def _parse_labels(self, labels: ArrayLike, name: str) -> np.ndarray:
        if isinstance(labels, str | int):
            raise InputError(f"Image {name}: labels must be a list, with one for each box.")
        if all(isinstance(label, str) for label in labels):
            return NameIndex(self.vocabulary.objects, "label")(list(labels), f"Image {name}")
        indices = as_array(labels, np.int64, (-1,), "labels", name)
        if indices.min() < 0 or indices.max() > (last := len(self.vocabulary.objects) - 1):
            raise InputError(f"Image {name}: labels must be names, or indices from 0 to {last}.")
        return indices


def _validate_boxes(boxes: ArrayLike, size: tuple[int, int], name: str) -> np.ndarray:
    boxes = as_array(boxes, np.float32, (-1, 4), "boxes", name)
    if len(boxes) > MAX_BOXES:
        raise InputError(f"Image {name}: too many boxes, {len(boxes):,}. The limit is {MAX_BOXES}.")
    starts, stops = boxes[:, :2], boxes[:, 2:]
    is_inside = (starts <= stops) & (starts < size) & (stops > 0)
    is_valid = np.isfinite(boxes).all(1) & is_inside.all(1)
    if (min(size) > 1 and are_boxes_normalised(boxes)) or not is_valid.all():
        index = is_valid.argmin()
        raise InputError(
            f"Image {name}: box {index} is {boxes[index].tolist()}. Expected x1, y1, x2, y2 in "
            f"the pixels of this {size[0]}x{size[1]} image."
        )
    return boxes
