"""A detector with no images and no weights, for checking a head."""

import zlib
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.base import Detector
from sgg.structures.entities import FeatureMap
from sgg.structures.features import Detections, FeatureSpec
from sgg.structures.grids import compute_cell_centres, flatten_maps
from sgg.structures.images import ImageMetadata
from sgg.structures.padded import PaddedTensor

FEATURE_DIM, STRIDE = 32, 32


class StubDetector(Detector):
    """Every output is a function of the image's id and the box, so it is independent of order."""

    input_name, region_feature, learns, adapted = "metadata", "projection", False, True
    feature_dim = region_dim = map_dim = FEATURE_DIM

    def __init__(self, num_labels: int, max_detections: int = 6) -> None:
        super().__init__()
        self.num_labels, self.max_detections = num_labels, max_detections

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        return cls(len(vocabulary.objects))

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        return super().get_feature_specs() | {
            "projection": FeatureSpec(self._sample_projection, ("metadata",), cacheable=False),
            "encoder_map": FeatureSpec(self._compute_map, ("metadata",), cacheable=False),
            "box_label_probs": FeatureSpec(self._classify, ("metadata", "boxes"), cacheable=False),
        }

    def _sample_uniform(self, images: Sequence[ImageMetadata], *shape: int) -> Tensor:
        seeds = [zlib.crc32(f"{image.id}{shape}".encode()) for image in images]
        values = [torch.rand(shape, generator=torch.Generator().manual_seed(s)) for s in seeds]
        return torch.stack(values).to(self.device)

    def _sample_projection(
        self, images: Sequence[ImageMetadata], dim: int = FEATURE_DIM
    ) -> PaddedTensor:
        return PaddedTensor(20 * (self._sample_uniform(images, 4, dim) - 0.5))

    def extract_box_features(self, encoding: Any, boxes: PaddedTensor) -> PaddedTensor:
        return boxes.replace_values((boxes.values @ self._sample_projection(encoding).values).sin())

    def _classify(self, images: Sequence[ImageMetadata], boxes: PaddedTensor) -> PaddedTensor:
        projection = self._sample_projection(images, self.num_labels).values
        return boxes.replace_values((2 * (boxes.values @ projection).sin()).softmax(-1))

    def pool_regions(
        self, maps: PaddedTensor, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        features = (boxes[..., None] * maps.values[image_indices]).sum(1).sin()
        return features[..., None, None].expand(-1, -1, output_size, output_size)

    def detect_objects(self, encoding: Sequence[ImageMetadata]) -> Detections:
        corners = self._sample_uniform(encoding, self.max_detections, 2, 2).sort(2).values
        boxes = PaddedTensor.concatenate([PaddedTensor(corners.flatten(2))])
        probs = 0.9 * self._classify(encoding, boxes).values
        return Detections(
            boxes, boxes.replace_values(probs), boxes.replace_values(probs.argmax(-1))
        )

    def _compute_map(self, images: Sequence[ImageMetadata]) -> PaddedTensor:
        shapes = [[max(side // STRIDE, 1) for side in image.size[::-1]] for image in images]
        grid = PaddedTensor.from_tensors([torch.zeros(*s, 1, device=self.device) for s in shapes])
        projection = self._sample_projection(images).values[:, None]
        return grid.replace_values((compute_cell_centres(grid).tile(2) @ projection).sin(), 2)

    def build_feature_map(self, encoder_map: PaddedTensor) -> FeatureMap:
        """Flatten `encoder_map` [B, H, W, map_dim]."""
        return flatten_maps(encoder_map, encoder_map.values.roll(1, -1))
