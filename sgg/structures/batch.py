"""What the sampler and the data loader produce."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sgg.structures.entities import Truth
from sgg.structures.features import Feature, get_tensors, map_feature


class SampleIndex(NamedTuple):
    """One use of a dataset item. All of its randomness derives from `seed`."""

    position: int
    seed: int = 0


@dataclass
class Batch:
    """B collated images.

    Attributes:
        image_ids: One for each image.
        sizes: [B, 2] width and height in pixels.
        pixel_boxes: [B, G, 4] the ground-truth boxes in pixels, sorted by their corners.
        box_order: [B, G] on the host: the index in the dataset of each of those boxes.
        targets: The ground truth, in the same box order.
        features: By name, what the dataset loaded and what the detector has computed from it.
        cache_misses: For each feature to be cached, the key of each image that lacks an entry.
        dropped_relation_count: How many relations random crops removed.
    """

    image_ids: list[str]
    sizes: Tensor
    pixel_boxes: Tensor
    box_order: np.ndarray
    targets: Truth
    features: dict[str, Feature] = field(default_factory=dict)
    cache_misses: dict[str, dict[int, bytes]] = field(default_factory=dict)
    dropped_relation_count: int = 0

    def __len__(self) -> int:
        return len(self.image_ids)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        features = {
            name: map_feature(lambda part: part.map_values(function), feature)
            for name, feature in self.features.items()
            if get_tensors(feature)
        }
        return replace(
            self,
            sizes=function(self.sizes),
            pixel_boxes=function(self.pixel_boxes),
            targets=self.targets.map_tensors(function),
            features=self.features | features,
        )

    def pin_memory(self) -> Self:
        """Return a copy in page-locked memory. `DataLoader` calls this in its pinning thread."""
        return self._map_tensors(Tensor.pin_memory)

    def to(self, device: torch.device) -> Self:
        """Queue the copy of every tensor to `device`."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))
