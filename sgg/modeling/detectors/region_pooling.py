"""RoIAlign as a weighted sum of map cells, on padded channels-last maps [B, h, w, C].

It equals torchvision's `roi_align` with `aligned=False` on each unpadded map. On a CPU it is
several times faster, because it reads each cell's channels as one vector.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.structures.padded import PaddedTensor


def align_regions(
    maps: PaddedTensor, image_indices: Tensor, boxes: Tensor, output_size: int, sampling_ratio: int
) -> Tensor:
    """Return the regions [n, output_size, output_size, C], without a device wait.

    Args:
        maps: [B, h, w, C].
        image_indices: [n] the image of each box.
        boxes: [n, 4] in cells of `maps`.
        sampling_ratio: The samples along each axis of a bin.
    """
    height, width, channels = maps.values.shape[1:]
    lengths = maps.device_shapes[image_indices, :2].flip(1)[..., None]
    sample_count = output_size * sampling_ratio
    fractions = (torch.arange(sample_count, device=boxes.device) + 0.5) / sample_count
    starts, stops = boxes[..., None].chunk(2, 1)
    points = starts + fractions * (stops - starts).clamp(min=1)  # [n, 2, sample_count]
    # The first and the last cell extend by one cell, and the map is zero beyond that.
    sample_weights = ((points >= -1) & (points <= lengths))[..., None] / sampling_ratio
    points = points.clamp(min=0).minimum(lengths - 1)
    lower = points.long()
    cells = torch.stack([lower, (lower + 1).minimum(lengths - 1)], -1)
    weights = torch.stack([1 - points.frac(), points.frac()], -1) * sample_weights
    shape = len(boxes), 2, output_size, 2 * sampling_ratio
    (columns, rows), (x_weights, y_weights) = (x.view(shape).unbind(1) for x in (cells, weights))
    row_starts = (image_indices[:, None, None] * height + rows) * width
    indices = row_starts[:, :, None, :, None] + columns[:, None, :, None]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None]
    regions = F.embedding_bag(
        indices.flatten(3).flatten(0, 2),
        maps.values.flatten(0, 2),
        mode="sum",
        per_sample_weights=weights.flatten(3).flatten(0, 2),
    )
    return regions.view(len(boxes), output_size, output_size, channels)
