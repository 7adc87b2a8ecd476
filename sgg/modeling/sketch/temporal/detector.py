"""The temporal model as the detector of an ink dataset."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.settings import Count, Positive, Whole
from sgg.config.training import Schedule
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.ink import is_ink_name
from sgg.data_prep.ink.strokes import Ink
from sgg.data_prep.validation.limits import MAX_BOXES
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.base import Detector
from sgg.modeling.sketch.temporal.model import Temporal
from sgg.modeling.sketch.temporal.symbols import SHAPE_DIM, compute_shape_features, find_strokes
from sgg.modeling.stages import Stage, StatisticsStage
from sgg.structures.batch import Batch
from sgg.structures.boxes import select_top_indices
from sgg.structures.features import Detections, FeatureSpec
from sgg.structures.padded import PaddedTensor


def _to_pixel_boxes(inks: Sequence[Ink], boxes: PaddedTensor) -> list[np.ndarray]:
    host_boxes = boxes.map_values(Tensor.cpu).unpad()
    return [values.numpy() * (ink.size * 2) for ink, values in zip(inks, host_boxes, strict=True)]


def _average_probs(stroke_probs: Tensor, groups: Iterable[Iterable[int]]) -> Tensor:
    """Return [groups, classes] the mean over each group of strokes; uniform for an empty one."""
    means = [stroke_probs[list(group)].mean(0).nan_to_num(1.0) for group in groups]
    return F.normalize(torch.stack(means), 1) if means else stroke_probs[:0]


class InkDetector(Detector):
    """Its box features are the shape and the endpoints of the strokes in a box."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": Temporal.presets["quick"]}
    input_name, feature_dim, max_detections = "ink", SHAPE_DIM, MAX_BOXES

    def __init__(
        self,
        classes: tuple[str, ...],
        *,
        states: Count = 6,
        weight: Positive = 0.3,
        encoder: Whole = 128,
        interspersed: bool = True,
    ) -> None:
        super().__init__()
        self.model = Temporal(
            classes, states=states, weight=weight, encoder=encoder, interspersed=interspersed
        )
        self.eval()

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        return cls(vocabulary.objects, **settings)

    def check_split(self, split: Split, error_context: str) -> None:
        super().check_split(split, error_context)
        for path in (path for path in split.image_paths if not is_ink_name(path)):
            raise InputError(f"{error_context}: {path} is not ink, the input of `temporal`.")

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[Stage | StatisticsStage]:
        inks: list[Ink] = []

        def collect_inks(batches: Iterable[Batch]) -> None:
            inks.extend(ink for batch in batches for ink in batch.features["annotated_ink"])

        yield StatisticsStage(nn.Identity(), collect_inks, ("annotated_ink",))
        for ink in inks:  # an import may have filtered the classes
            ink.symbols = [symbol for symbol in ink.symbols if symbol.label in self.model.classes]
        for stage in self.model.build_ink_stages(inks, schedule, seed):
            yield replace(stage, name="encoder", is_auxiliary=True)

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        settings = self.model.emission_weight, self.model.interspersed
        return super().get_feature_specs() | {
            "stroke_probs": FeatureSpec(self._classify_strokes, ("ink",), [self], settings),
            "detections": FeatureSpec(self._detect_symbols, ("ink", "stroke_probs")),
            "box_label_probs": FeatureSpec(self._classify_groups, ("ink", "stroke_probs", "boxes")),
        }

    def _collate_items(self, items: Iterable[Any]) -> PaddedTensor:
        batch = PaddedTensor.from_tensors(list(map(torch.as_tensor, items)))
        return batch.map_values(lambda values: values.to(self.device))

    def _classify_strokes(self, inks: Sequence[Ink]) -> PaddedTensor:
        """Return the label probabilities [B, strokes, classes]."""
        return self._collate_items(map(self.model.compute_stroke_probs, inks)).to_half()

    def _detect_symbols(self, inks: Sequence[Ink], stroke_probs: PaddedTensor) -> Detections:
        items = map(self._decode_drawing, inks, stroke_probs.map_values(Tensor.cpu).unpad())
        return Detections(*map(self._collate_items, zip(*items, strict=True)))

    def _decode_drawing(self, ink: Ink, stroke_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, label probabilities and labels of the symbols, by descending score."""
        if len(symbols := self.model.decode_symbols(ink)) > MAX_BOXES:
            raise InputError(f"{ink.error_context} has over {MAX_BOXES} symbols. Split it.")
        boxes = torch.tensor(list(map(ink.get_symbol_box, symbols))) / torch.tensor(ink.size * 2)
        labels = torch.tensor([self.model.classes.index(symbol.label) for symbol in symbols])
        probs = _average_probs(stroke_probs, [symbol.strokes for symbol in symbols])
        order = select_top_indices(probs.gather(1, labels[:, None])[:, 0], MAX_BOXES)
        return boxes[order], probs[order], labels[order]

    def extract_box_features(self, encoding: Sequence[Ink], boxes: PaddedTensor) -> PaddedTensor:
        pixel_boxes = _to_pixel_boxes(encoding, boxes)
        return self._collate_items(map(compute_shape_features, encoding, pixel_boxes))

    def _classify_groups(
        self, inks: Sequence[Ink], stroke_probs: PaddedTensor, boxes: PaddedTensor
    ) -> PaddedTensor:
        """Return [B, N, classes] the mean label probabilities of the strokes in `boxes`."""
        groups = [
            [find_strokes(ink, box)[0] for box in pixel_boxes]
            for ink, pixel_boxes in zip(inks, _to_pixel_boxes(inks, boxes), strict=True)
        ]
        probs = stroke_probs.map_values(Tensor.cpu).unpad()
        return self._collate_items(map(_average_probs, probs, groups))
