"""The input of a detector."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.data_prep.graph import View
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import copy_to_device

SIZE_BUCKET = 64
IMAGENET_STATISTICS = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])  # mean, standard deviation


class ImageBatch(PaddedTensor):
    """Resized RGB images. `values` is uint8 [B, H, W, 3], padded at the bottom and the right."""

    def to_float(self) -> Tensor:
        """Return [B, 3, H, W] from 0 to 1, in channels-last memory format."""
        return self.values.permute(0, 3, 1, 2) / 255

    def normalize_pixels(
        self, statistics: Sequence[Sequence[float]] = IMAGENET_STATISTICS
    ) -> Tensor:
        """Return [B, 3, H, W] normalised by a mean and a deviation. The padding is not zero."""
        mean, std = copy_to_device(torch.tensor(statistics), self.values.device)[..., None, None]
        return (self.to_float() - mean) / std

    def pad_to_bucket(self) -> "ImageBatch":
        """Pad H and W to multiples of SIZE_BUCKET, so that a GPU sees few distinct shapes.

        An unpadded batch on a CPU is returned as it is.
        """
        if self.values.is_cpu and not self.is_padded:
            return self
        bottom, right = (-length % SIZE_BUCKET for length in self.values.shape[1:3])
        return ImageBatch(F.pad(self.values, (0, 0, 0, right, 0, bottom)), self.shapes)

    def wrap_map(self, feature_map: Tensor) -> PaddedTensor:
        """Return a network's map [B, C, h, w] of this batch as [B, h, w, C], with its lengths."""
        values = feature_map.permute(0, 2, 3, 1)
        if not self.is_padded:
            return PaddedTensor(values)
        stride = self.values.shape[1] // values.shape[1]
        return PaddedTensor(values, -(-self.shapes[:, :2] // stride))


class ImageMetadata(NamedTuple):
    """What identifies an image and its augmentation, for a detector that reads no pixels."""

    id: str
    split: str
    size: tuple[int, int]
    view: View
