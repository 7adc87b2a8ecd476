"""The base of Faster R-CNN detectors, independent of the library that implements them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.training import Schedule
from sgg.data_prep.images import ResizeLimits
from sgg.modeling.detectors.base import Detector
from sgg.modeling.stages import Stage
from sgg.structures.batch import Batch
from sgg.structures.boxes import select_top_indices, suppressed_by_class
from sgg.structures.features import Detections
from sgg.structures.images import ImageBatch
from sgg.structures.losses import LossDict, full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import HostTransfer

Encoding = tuple[PaddedTensor, ...]
"""An empty [B, H, W, 0], whose shapes are the image sizes; then the feature maps [B, C, h, w]."""


def average_losses(losses: Sequence[dict[str, Tensor]]) -> LossDict:
    """Return the mean of each loss term over `losses`, which has one entry for each image."""
    return {name: torch.stack([terms[name] for terms in losses]).mean() for name in losses[0]}


def get_box_scales(images: PaddedTensor) -> Tensor:
    """Return [B, 1, 4] the factors from boxes of 0 to 1 to boxes in pixels."""
    return images.device_shapes[:, None, :2].flip(-1).tile(2)


class TwoStageDetector(Detector):
    """Each proposal is one object, with its best label that survives per-class NMS.

    The feature maps are too large to cache, so the detections and box features are cached.
    The abstract methods take and return boxes in pixels of the resized image.
    """

    network: Any

    def __init__(
        self, resize_limits: tuple[int, int], max_detections: int, min_score: float, nms: float
    ) -> None:
        super().__init__()
        self.resize_limits, self.nms = ResizeLimits(*resize_limits), nms
        self.max_detections, self.min_score = max_detections, min_score

    @abstractmethod
    def _extract_maps(self, images: ImageBatch) -> Sequence[PaddedTensor]:
        """Return the backbone's feature maps, each [B, C, h, w]."""

    @abstractmethod
    def _generate_proposals(self, encoding: Encoding) -> PaddedTensor:
        """Return the RPN's boxes [B, N, 4]."""

    @abstractmethod
    def _pool_boxes(self, encoding: Encoding, image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Return the RoI features [n, C, h, w] of `boxes` [n, 4]. `image_indices` [n] ascend."""

    @abstractmethod
    def _predict_boxes(self, features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [n, labels + 1] with the background last, and boxes [n, labels, 4]."""

    def _compute_image_losses(
        self, images: ImageBatch, boxes: list[Tensor], labels: list[Tensor], seeds: Sequence[int]
    ) -> LossDict:
        """Return the mean losses of single images, given their ground truth and sampling seeds."""
        raise NotImplementedError

    @property
    def _box_head(self) -> nn.Module:
        return self.network.roi_heads.box_head

    def _embed_regions(self, regions: Tensor) -> Tensor:
        return self._box_head(regions).flatten(1)

    def get_region_layers(self) -> list[nn.Linear]:
        return [m for m in self._box_head.modules() if isinstance(m, nn.Linear)]

    def encode_inputs(self, inputs: ImageBatch) -> Encoding:
        """Encode `inputs`, which must have one shape unless `supports_padding` is true."""
        return self._build_encoding(inputs, self._extract_maps(inputs))

    @staticmethod
    def _build_encoding(images: ImageBatch, maps: Sequence[PaddedTensor]) -> Encoding:
        levels = (level.map_values(lambda values: values.float().contiguous()) for level in maps)
        return images.replace_values(images.values[..., :0], 2), *levels

    def pool_regions(
        self, maps: Encoding, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        pixel_boxes = boxes * get_box_scales(maps[0])[image_indices, 0]
        regions = self._pool_boxes(maps, image_indices, pixel_boxes)
        if regions.shape[2:] == (output_size, output_size):
            return regions
        return F.adaptive_avg_pool2d(regions, output_size)

    def _embed_boxes(self, encoding: Encoding, boxes: Tensor) -> Tensor:
        """Return the features [B * N, feature_dim] of `boxes` [B, N, 4] in pixels."""
        image_indices = torch.arange(boxes.shape[:2].numel(), device=boxes.device) // boxes.shape[1]
        return self._embed_regions(self._pool_boxes(encoding, image_indices, boxes.flatten(0, 1)))

    def extract_box_features(self, encoding: Encoding, boxes: PaddedTensor) -> PaddedTensor:
        features = self._embed_boxes(encoding, boxes.values * get_box_scales(encoding[0]))
        return boxes.replace_values(features.unflatten(0, (len(boxes), -1)))

    @full_precision
    def classify_boxes(self, box_features: PaddedTensor, boxes: PaddedTensor) -> PaddedTensor:
        logits, _ = self._predict_boxes(*(x.values.flatten(0, 1) for x in (box_features, boxes)))
        return boxes.replace_values(logits[:, :-1].softmax(-1).unflatten(0, (len(boxes), -1)))

    @full_precision
    def detect_objects(self, encoding: Encoding) -> Detections:
        images, proposals = encoding[0], self._generate_proposals(encoding)
        scales, batch_shape = get_box_scales(images), (len(images), -1)
        # An image without proposals gets its whole area as one.
        image_boxes = F.pad(scales[..., 2:].float(), (2, 0))
        proposals = PaddedTensor(
            proposals.values.where(proposals.get_mask()[..., None], image_boxes),
            proposals.shapes[:, :1].clip(1),
        )
        features = self._embed_boxes(encoding, proposals.values)
        logits, class_boxes = self._predict_boxes(features, proposals.values.flatten(0, 1))
        probs = logits.softmax(-1)[:, :-1].unflatten(0, batch_shape)
        probs = probs * proposals.get_mask()[..., None]
        class_boxes = (class_boxes.unflatten(0, batch_shape) / scales[:, None]).clamp(0, 1)
        scores, labels = suppressed_by_class(class_boxes, probs, self.nms, self.min_score).max(-1)
        top = select_top_indices(scores, self.max_detections)
        boxes = class_boxes.take_along_dim(labels[..., None, None], 2)[:, :, 0]
        parts = (boxes, probs, labels, (proposals.values / scales).clamp(0, 1), class_boxes)
        (counts,) = HostTransfer([(scores.gather(1, top) > self.min_score).sum(1, True)]).wait()
        rows = torch.arange(len(images), device=top.device)[:, None], top
        return Detections(*(PaddedTensor(part[rows], counts.copy())[:] for part in parts))

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[Stage]:
        yield Stage("", self.network, self._compute_losses, schedule, features=("images",))

    def _compute_losses(self, batch: Batch) -> LossDict:
        images, targets = batch.features["images"], batch.targets
        boxes, labels = (
            PaddedTensor(values, targets.counts[:, None]).unpad()
            for values in (targets.boxes * get_box_scales(images), targets.labels)
        )
        return self._compute_image_losses(images, boxes, labels, targets.seeds)
