"""Operations on padded feature maps [B, H, W, C]. Each equals its result on the unpadded maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.structures.entities import FeatureMap
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import round_up_to_bucket

CELL_BUCKET = 64


def get_grid_sizes(maps: PaddedTensor) -> Tensor:
    """Return [B, 2] the width and height of each map, in cells."""
    return maps.device_shapes[:, :2].flip(1)


def compute_cell_centres(maps: PaddedTensor) -> Tensor:
    """Return [B, H, W, 2] x and y of each cell, from 0 to 1 within its own map."""
    steps = [torch.arange(length, device=maps.values.device) for length in maps.values.shape[1:3]]
    cells = torch.stack(torch.meshgrid(*steps, indexing="ij")[::-1], -1)
    return (cells + 0.5) / get_grid_sizes(maps)[:, None, None]


def flatten_maps(maps: PaddedTensor, positions: Tensor) -> FeatureMap:
    """Return the cells of `maps` and their `positions` [B, H, W, C] in row-major order."""
    grids = (maps.values, positions, compute_cell_centres(maps))
    features, positions, centres = (grid.flatten(1, 2) for grid in grids)
    if not maps.is_padded:
        return FeatureMap(features, positions, maps.get_mask(2).flatten(1), centres, False)
    length = round_up_to_bucket(int(maps.shapes[:, :2].prod(1).max()), CELL_BUCKET, features.device)
    cells = torch.arange(length, device=features.device)
    heights, widths = maps.device_shapes[:, :2, None].unbind(1)
    mask = cells < heights * widths
    indices = ((cells // widths * maps.values.shape[2] + cells % widths) * mask)[..., None]
    features, positions, centres = (
        grid.take_along_dim(indices, 1) * mask[..., None] for grid in (features, positions, centres)
    )
    return FeatureMap(features, positions, mask, centres)


def unflatten_cells(cells: Tensor, like: PaddedTensor) -> PaddedTensor:
    """Invert `flatten_maps`: arrange `cells` [B, T, C] as the maps `like` are."""
    height, width = like.values.shape[1:3]
    if like.is_padded:
        rows, columns = (torch.arange(length, device=cells.device) for length in (height, width))
        indices = (rows[:, None] * like.device_shapes[:, 1, None, None] + columns) * like.get_mask(
            2
        )
        cells = cells.take_along_dim(indices.flatten(1)[..., None], 1)
    return like.replace_values(cells.unflatten(1, (height, width)), 2)


def compute_box_means(maps: PaddedTensor, boxes: Tensor) -> Tensor:
    """Return [B, N, C] the mean of `maps` over `boxes` [B, N, 4], which run from 0 to 1.

    It equals aligned 1x1 RoIAlign with adaptive sampling. That operation is separable, so it is
    computed as one matrix product, which is much faster on wide maps.
    """
    grid_sizes, weights = get_grid_sizes(maps).float(), []
    for axis, length in enumerate((maps.values.shape[2], maps.values.shape[1])):
        size = grid_sizes[:, axis, None, None]
        start, end = (boxes[..., corner, None] * size - 0.5 for corner in (axis, axis + 2))
        steps, sample_count = torch.arange(length, device=boxes.device), (end - start).ceil()
        divisor = sample_count.clamp(min=1)
        samples = (start + (steps + 0.5) * (end - start) / divisor).clamp(min=0).minimum(size - 1)
        bilinear_weights = (1 - (samples[..., None] - steps).abs()).clamp(min=0)
        weights.append((bilinear_weights * (steps < sample_count)[..., None]).sum(2) / divisor)
    cell_weights = weights[1][..., None] * weights[0][:, :, None]
    return cell_weights.flatten(2) @ maps.values.flatten(1, 2).float()


def replicate_borders(maps: PaddedTensor) -> Tensor:
    """Return [B, H, W, C] with each map's last row and column repeated through its padding."""
    values = maps.values
    for axis in (1, 2) if maps.is_padded else ():
        steps = torch.arange(values.shape[axis], device=values.device)
        indices = steps.minimum(maps.device_shapes[:, axis - 1, None] - 1)
        values = values.take_along_dim(indices.unsqueeze(3 - axis)[..., None], axis)
    return values


def resize_maps(maps: PaddedTensor, like: PaddedTensor) -> Tensor:
    """Return [B, C, H, W] each map resized bilinearly to the size that it has in `like`."""
    values = maps.values.permute(0, 3, 1, 2)
    if not (maps.is_padded or like.is_padded):
        return F.interpolate(values, like.values.shape[1:3], mode="bilinear")
    sizes = get_grid_sizes(maps)[:, None, None]
    points = (compute_cell_centres(like) * sizes).clamp(min=0.5).minimum(sizes - 0.5)
    x, y = points[..., 0] / values.shape[3], points[..., 1] / values.shape[2]
    return F.grid_sample(values.float(), torch.stack([x, y], -1) * 2 - 1, align_corners=False)


def apply_group_norm(norm: nn.GroupNorm, values: Tensor, mask: Tensor | None) -> Tensor:
    """Normalise `values` [B, C, H, W] over the cells in `mask` [B, 1, H, W], and zero the rest."""
    if mask is None:
        return norm(values)
    groups, group_mask = values.float().unflatten(1, (norm.num_groups, -1)), mask[:, None]
    count = group_mask.sum((3, 4), keepdim=True) * groups.shape[2]
    centred = groups - (groups * group_mask).sum((2, 3, 4), keepdim=True) / count
    variance = (centred.square() * group_mask).sum((2, 3, 4), keepdim=True) / count
    normalized = (centred * (variance + norm.eps).rsqrt()).flatten(1, 2)
    return (normalized * norm.weight[:, None, None] + norm.bias[:, None, None]) * mask
