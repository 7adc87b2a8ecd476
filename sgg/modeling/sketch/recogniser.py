"""The interface of sketch recognisers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from sgg.config.training import Schedule
from sgg.data_prep.sketch_collection import Sketch
from sgg.modeling.base import BaseModel
from sgg.modeling.stages import Stage

Record = dict[str, Any]
Metrics = dict[str, float | None]
Splits = dict[str, list[Sketch]]
TOP_K = 5


class Recogniser(BaseModel, ABC):
    """Classifies a drawing, or segments it into labelled symbols."""

    split_fractions: ClassVar[tuple[float, float, float]] = (0.75, 0.125, 0.125)
    """Train, val and test, for a collection without a published split."""

    reads_images: ClassVar[bool] = False
    """True if it reads raster images, and not strokes."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.gallery_paths: list[str] = []  # the images that a record can refer to

    @property
    def device(self) -> torch.device:
        return next(iter(self.state_dict().values())).device

    def resize_buffers(self, weights: dict[str, Tensor]) -> None:
        """Give the buffers whose shapes depend on the training data their shapes in `weights`."""

    @classmethod
    def collect_classes(cls, sketches: Sequence[Sketch]) -> list[str]:
        """Return the sorted class names that `sketches` are annotated with."""
        return sorted({str(sketch.label) for sketch in sketches if not sketch.is_photo})

    @abstractmethod
    def build_stages(self, splits: Splits, schedule: Schedule, seed: int) -> Iterator[Stage]:
        """Yield the training stages, and do the closed-form fitting between them.

        Each is executed before the next is requested. Its name is complete, and takes no prefix.
        """

    @abstractmethod
    def recognise(self, sketches: Sequence[Sketch]) -> list[Record]:
        """Return the prediction for each of `sketches`, as JSON values."""

    @abstractmethod
    def compute_metrics(self, sketches: Sequence[Sketch]) -> Metrics:
        """Score the predictions for `sketches` against their ground truth."""

    @abstractmethod
    def draw_prediction(self, sketch: Sketch, record: Record) -> Image.Image:
        """Visualise `record`, which `recognise` returned for `sketch`."""

    def get_class_indices(self, sketches: Sequence[Sketch]) -> list[int]:
        """Return the index in `classes` of each sketch's label."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return [indices[str(sketch.label)] for sketch in sketches]

    def build_record(self, probs: Tensor) -> Record:
        """Return the top class and the top-5 ranking of `probs` [classes]."""
        top = probs.topk(min(TOP_K, len(probs)))
        names = [self.classes[index] for index in top.indices]
        scores = [round(score, 5) for score in top.values.tolist()]
        ranking = dict(zip(names, scores, strict=True))
        return {"label": names[0], "score": scores[0], "ranking": ranking}

    def compute_accuracies(self, probs: Tensor, sketches: Sequence[Sketch]) -> Metrics:
        """Return the top-1 and top-5 accuracy of `probs` [sketches, classes]."""
        order = probs.cpu().argsort(dim=1, descending=True, stable=True)
        is_correct = order == order.new_tensor(self.get_class_indices(sketches))[:, None]
        return {
            "accuracy": is_correct[:, 0].double().mean().item(),
            "top-5": is_correct[:, :TOP_K].any(1).double().mean().item(),
        }
