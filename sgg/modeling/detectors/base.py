"""The interface of detectors, and their optional capabilities."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from sgg.config.training import Schedule
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.images import ResizeLimits, require_images
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.base import BaseModel
from sgg.modeling.stages import Stage, StatisticsStage
from sgg.structures.entities import FeatureMap, Queries
from sgg.structures.features import Detections, Feature, FeatureSpec
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import ExecutionConfig


class Detector(BaseModel, ABC):
    """Detects objects in a batch of images, and extracts features for boxes.

    Boxes are x1, y1, x2, y2 from 0 to 1. No method reads a file or the feature cache:
    `get_feature_specs` declares what depends on what, and the data path does the rest.
    """

    input_name: ClassVar[str] = "images"
    """What `encode_inputs` receives: "images", "ink" or "metadata"; see `FeatureSpec.inputs`."""

    region_feature: ClassVar[str] = "encoding"
    """The feature that `pool_regions` receives."""

    supports_padding = True
    """False if padding would change a result, so that only equal shapes may share a pass."""

    adapted = False  # trained on the vocabulary; otherwise it only provides features
    resize_limits = ResizeLimits()
    max_detections: int
    feature_dim: int
    region_dim = 0
    map_dim = 0

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_device_marker").device

    @property
    def box_region_dim(self) -> int:
        """The channels of `pool_box_regions`."""
        return self.region_dim

    @classmethod
    @abstractmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        """Build a detector for stored weights to be loaded into, without network access."""

    @classmethod
    def from_pretrained(cls, vocabulary: Vocabulary, **settings: Any) -> Self:
        """Build the detector that training starts from, with outputs for `vocabulary`."""
        return cls.from_config(vocabulary, {}, **settings)

    def get_architecture(self) -> dict[str, Any]:
        """Return what `from_config` needs, as JSON values. Cache keys include them."""
        return {}

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[Stage | StatisticsStage]:
        """Yield the training stages. Each is executed before the next is requested."""
        yield from ()

    def check_split(self, split: Split, error_context: str) -> None:
        """Raise `InputError` if `split` cannot be processed, before any work starts."""
        require_images(split, error_context)

    def prepare_inference(self, execution: ExecutionConfig) -> None:
        """Discard anything derived from earlier weights, and compile if `execution` asks."""

    def encode_inputs(self, inputs: Any) -> Feature:
        """Return what the methods below share, such as the feature maps of an `ImageBatch`."""
        return inputs

    def detect_objects(self, encoding: Feature) -> Detections:
        """Return at most `max_detections` detections for each image."""
        raise NotImplementedError

    @abstractmethod
    def extract_box_features(self, encoding: Feature, boxes: PaddedTensor) -> PaddedTensor:
        """Return the features [B, N, feature_dim] of `boxes` [B, N, 4]."""

    def classify_boxes(self, box_features: PaddedTensor, boxes: PaddedTensor) -> PaddedTensor:
        """Return label probabilities [B, N, labels] of boxes that are known to hold an object."""
        raise NotImplementedError

    def pool_regions(
        self, maps: Feature, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        """Return RoI features [n, region_dim, output_size, output_size], if `region_dim` is set.

        Args:
            maps: The batch's `region_feature`.
            image_indices: [n] the image of each box, ascending.
            boxes: [n, 4].
        """
        raise NotImplementedError

    def pool_box_regions(
        self, maps: Feature, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        """As `pool_regions`, but with the `box_region_dim` channels that the box head reads."""
        return self.pool_regions(maps, image_indices, boxes, output_size)

    def get_network_sizes(self, maps: Feature) -> Tensor | None:
        """Return [B, 2] the resized width and height, if its box convention depends on them."""
        return None

    def get_region_layers(self) -> list[nn.Linear]:
        """Return the layers that embed a flattened 7x7 box region, for a head to start from."""
        return []

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        """Return how each feature is computed. By default all depend on all of the weights.

        The features of detections are stored with those detections, so the two cannot disagree.
        A subclass may add "box_logits", the `Entities.detector_logits` of ground-truth boxes.
        """
        spec, settings = partial(FeatureSpec, cacheable=self.learns), self.get_architecture()
        return {
            "encoding": FeatureSpec(
                self.encode_inputs, (self.input_name,), [self], settings, cacheable=False
            ),
            "detections": spec(self.detect_objects, ("encoding",), (), self.detection_settings),
            "detection_features": spec(self._attach_features, ("encoding", "detections")),
            "proposal_features": spec(
                partial(self._attach_features, use_proposals=True), ("encoding", "detections")
            ),
            "box_features": spec(self._extract_half_features, ("encoding", "boxes")),
            "box_label_probs": spec(self.classify_boxes, ("box_features", "boxes")),
        }

    @property
    def detection_settings(self) -> tuple[Any, ...]:
        """The settings that change `detect_objects` without changing a weight."""
        return tuple(getattr(self, name, None) for name in ("max_detections", "min_score", "nms"))

    def _extract_half_features(self, encoding: Feature, boxes: PaddedTensor) -> PaddedTensor:
        """Features are rounded whether or not they are cached, so the cache changes no result."""
        return self.extract_box_features(encoding, boxes).to_half()

    def _attach_features(
        self, encoding: Feature, parts: Feature, *, use_proposals: bool = False
    ) -> Feature:
        detections = Detections(*parts)
        boxes = (use_proposals and detections.proposals) or detections.boxes
        return self._extract_half_features(encoding, boxes), *parts

    def require_capability(self, protocol: type) -> Any:
        """Return this detector, or raise `InputError` if it does not implement `protocol`."""
        if not isinstance(self, protocol):
            raise InputError(
                "This model needs the encoder and queries of the original DETR. Use the detector "
                "detr, with a source of that architecture."
            )
        return self


@runtime_checkable
class FeatureMapDetector(Protocol):
    """A detector that has the feature "encoder_map", [B, H, W, map_dim]."""

    def build_feature_map(self, encoder_map: PaddedTensor) -> FeatureMap:
        """Flatten the map, and add position embeddings."""


@runtime_checkable
class QueryDetector(FeatureMapDetector, Protocol):
    """A detector with object queries. `trains` is none, heads, decoder, transformer or all."""

    def get_query_inputs(self, trains: str) -> tuple[str, ...]:
        """Return the names of the frozen features that `compute_queries` reads."""

    def compute_queries(
        self, features: Mapping[str, Feature], trains: str
    ) -> tuple[FeatureMap, Queries]:
        """Return the encoded images and the queries, with gradients for the part `trains`."""

    def get_trainable_part(self, trains: str) -> tuple[nn.Module, dict[nn.Module, float]]:
        """Return the modules of the part `trains`, and their learning-rate multipliers."""

    def get_query_heads(self) -> tuple[nn.Linear, list[nn.Linear]]:
        """Return the class layer, and the layers of the box MLP."""
