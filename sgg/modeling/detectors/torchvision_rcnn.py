"""The base of the Faster R-CNN detectors that are built from torchvision's modules."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.modeling.detectors.rcnn_ops import compute_extents, decode_boxes
from sgg.modeling.detectors.resnet import FusedResNet
from sgg.modeling.detectors.two_stage import TwoStageDetector
from sgg.structures.images import ImageBatch
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import ExecutionConfig


class TorchvisionRcnn(TwoStageDetector):
    """Runs `network.backbone` fused and masked, and `network.roi_heads.box_predictor`."""

    background_first = True

    def __init__(
        self, resize_limits: tuple[int, int], max_detections: int, min_score: float, nms: float
    ) -> None:
        super().__init__(resize_limits, max_detections, min_score, nms)
        self._execution = ExecutionConfig()
        self._fused_backbones: dict[tuple[bool, torch.device], nn.Module] = {}  # not in state_dict

    def _normalize_pixels(self, images: ImageBatch) -> Tensor:
        """Return the backbone's input [B, 3, H, W]."""
        return images.normalize_pixels()

    def prepare_inference(self, execution: ExecutionConfig) -> None:
        self._execution = execution
        self._fused_backbones.clear()

    def _get_fused_backbone(self, is_frozen: bool) -> nn.Module:
        if (key := (is_frozen, self.device)) not in self._fused_backbones:
            self._fused_backbones[key] = FusedResNet(self.network.backbone, is_frozen=is_frozen)
            self._execution.compile_modules([self._fused_backbones[key]] if is_frozen else [])
        return self._fused_backbones[key]

    def _extract_maps(self, images: ImageBatch, *, is_frozen: bool = True) -> list[PaddedTensor]:
        """Each image is padded with zeros to its extent, and masked beyond that."""
        images, extents = images.pad_to_bucket(), compute_extents(images)
        pixels = self._normalize_pixels(images)
        if images.is_padded:
            pixels = pixels * images.get_mask(2)[:, None]
        bottom, right = (extents.max(0) - pixels.shape[2:]).clip(0).tolist()
        pixels = F.pad(pixels, (0, right, 0, bottom)) if bottom or right else pixels
        cells = PaddedTensor(pixels[:, 0], extents)
        mask = cells.get_mask(2)[:, None] if cells.is_padded else None
        if pixels.is_cpu and not is_frozen and mask is None:
            output = self.network.backbone(pixels.contiguous())  # channels-last trains slower here
        else:
            output = self._get_fused_backbone(is_frozen)(pixels, mask)
        levels = [output] if isinstance(output, Tensor) else list(output.values())
        maps, first_stride = [], pixels.shape[2] // levels[0].shape[2]
        for index, level in enumerate(levels):
            sizes = -(-extents // (first_stride << index))
            maps.append(PaddedTensor(level, np.insert(sizes, 0, level.shape[1], axis=1)))
        return maps

    def _predict_boxes(self, features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.network.roi_heads
        logits, deltas = heads.box_predictor(features)
        class_deltas = deltas.unflatten(1, (-1, 4))[:, 1:]
        return logits.roll(-1, 1), decode_boxes(heads.box_coder, class_deltas, boxes[:, None])
