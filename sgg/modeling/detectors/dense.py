"""A small dense detection head on frozen feature maps, with a class and a box for each cell.

The queries of a briefly fine-tuned DETR rarely detect new classes. This head does.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.structures.boxes import (
    compute_giou,
    from_cxcywh,
    get_centres,
    get_sizes,
    iou,
    select_top_indices,
)
from sgg.structures.entities import Truth
from sgg.structures.grids import apply_group_norm, compute_cell_centres, get_grid_sizes, resize_maps
from sgg.structures.losses import Mean, full_precision
from sgg.structures.padded import PaddedTensor

MAX_REDUCED_DIM, HIDDEN_DIM, DROPOUT = 256, 128, 0.15
MAX_POSITIVE_CELLS, GIOU_WEIGHT, MAX_CANDIDATES = 9, 2.0, 400
INITIAL_BIAS = -5.5


class ChannelReduction(nn.Module):
    """PCA of a feature map's channels, which makes the map small enough to cache."""

    mean: Tensor
    basis: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.output_dim = min(channels, MAX_REDUCED_DIM)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("basis", torch.zeros(channels, self.output_dim))

    def fit(self, cells: Tensor) -> None:
        """Estimate the mean and the principal components of `cells` [n, channels]."""
        centred = cells - self.mean.copy_(cells.mean(0))
        variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(cells))
        variances = variances[-self.output_dim :].clamp(min=0)
        # Partial whitening amplifies weak components, but less than full whitening would noise.
        scales = (variances + 1e-4 * variances.mean() + 1e-12) ** -0.25
        scales /= (variances * scales**2).mean().sqrt() + 1e-12
        self.basis.copy_(axes[:, -self.output_dim :] * scales)

    def forward(self, maps: PaddedTensor) -> PaddedTensor:
        """Project `maps` [B, H, W, channels] to [B, H, W, output_dim]."""
        return maps.replace_values((maps.values.float() - self.mean) @ self.basis, 2)


class DenseHead(nn.Module):
    """Fuses reduced maps of several levels, and predicts at the resolution of the first."""

    def __init__(self, channels: Sequence[int], num_labels: int) -> None:
        super().__init__()
        reductions = [ChannelReduction(count) for count in channels]
        self.reductions = nn.ModuleList(reductions)
        self.inputs = nn.ModuleList(nn.Linear(level.output_dim, HIDDEN_DIM) for level in reductions)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(8, HIDDEN_DIM),
                nn.ReLU(),
                nn.Conv2d(HIDDEN_DIM, HIDDEN_DIM, 3, padding=dilation, dilation=dilation),
            )
            for dilation in (1, 3)
        )
        self.last = nn.Sequential(nn.GroupNorm(8, HIDDEN_DIM), nn.ReLU())
        self.label, self.box = nn.Linear(HIDDEN_DIM, num_labels), nn.Linear(HIDDEN_DIM, 4)
        nn.init.constant_(self.label.bias, INITIAL_BIAS)
        nn.init.zeros_(self.box.weight)
        nn.init.zeros_(self.box.bias)

    def fit_reductions(self, batches: Iterable[Sequence[PaddedTensor]]) -> None:
        """Fit each level's PCA to batches of unreduced maps [B, H, W, channels]."""
        for reduction, maps in zip(self.reductions, zip(*batches, strict=True), strict=True):
            assert isinstance(reduction, ChannelReduction)
            reduction.fit(torch.cat([level.values[level.get_mask(2)].float() for level in maps]))

    @full_precision
    def reduce_maps(self, levels: Sequence[PaddedTensor]) -> tuple[PaddedTensor, ...]:
        """Return each level's projection, rounded to float16."""
        pairs = zip(self.reductions, levels, strict=True)
        return tuple(reduction(level).to_half() for reduction, level in pairs)

    def forward(self, levels: Sequence[PaddedTensor]) -> tuple[Tensor, Tensor]:
        """Return logits [B, T, labels] and boxes [B, T, 4] for the T = H x W cells of level 0."""
        finest, *coarser = (
            level.replace_values(layer(F.dropout(level.values, DROPOUT, self.training)), 2)
            for layer, level in zip(self.inputs, levels, strict=True)
        )
        maps = finest.values.permute(0, 3, 1, 2)
        for level in coarser:
            maps = maps + resize_maps(level, finest)
        mask = finest.get_mask(2)[:, None] if finest.is_padded else None
        for norm, activation, conv in self.blocks:  # type: ignore[misc]
            maps = maps + conv(activation(apply_group_norm(norm, maps, mask)))  # type: ignore[has-type]
        last_norm = cast(nn.GroupNorm, self.last[0])
        cells = apply_group_norm(last_norm, maps, mask).relu().flatten(2).mT.float()
        offsets, log_sizes = full_precision(self.box)(cells).split(2, -1)
        sizes = log_sizes.clamp(max=3).exp() * 4 / get_grid_sizes(finest)[:, None]
        centres = compute_cell_centres(finest).flatten(1, 2) + offsets * sizes / 4
        return self.label(cells).float(), from_cxcywh(torch.cat([centres, sizes], -1))

    def select_candidates(self, levels: Sequence[PaddedTensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes [B, K, 4], label probabilities [B, K, labels] and a mask [B, K]."""
        (logits, boxes), mask = self(levels), levels[0].get_mask(2).flatten(1)
        top = select_top_indices(logits.amax(-1).where(mask, -torch.inf), MAX_CANDIDATES)
        boxes, logits = (gather_rows(values, top) for values in (boxes, logits))
        return boxes.clamp(0, 1), to_distribution(logits.sigmoid()), mask.gather(1, top)

    def compute_losses(self, levels: Sequence[PaddedTensor], targets: Truth) -> dict[str, Mean]:
        """Return the quality focal loss and the GIoU loss, both per positive cell."""
        (logits, boxes), mask = self(levels), levels[0].get_mask(2).flatten(1)
        centres = compute_cell_centres(levels[0]).flatten(1, 2)
        objects, is_positive = assign_cells(centres, mask, targets)
        target_boxes, labels = (
            gather_rows(targets.boxes, objects),
            targets.labels.gather(1, objects),
        )
        quality = iou(boxes, target_boxes).detach() * is_positive
        expected = torch.zeros_like(logits).scatter(-1, labels[..., None], quality[..., None])
        errors = F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
        focal = (errors * (logits.sigmoid() - expected).square()).sum(-1).where(mask, 0).sum()
        giou = (1 - compute_giou(boxes, target_boxes)).where(is_positive, 0).sum()
        count = is_positive.sum()
        return {"label": Mean(focal, count), "giou": Mean(GIOU_WEIGHT * giou, count)}


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return [B, K, C] the rows `indices` [B, K] of `values` [B, N, C]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[-1]))


def assign_cells(centres: Tensor, mask: Tensor, targets: Truth) -> tuple[Tensor, Tensor]:
    """Return [B, T] each cell's target object, and [B, T] whether it has one.

    An object claims its most central cells that lie inside it, and at least one. A cell that
    several objects claim goes to the smallest.

    Args:
        centres: [B, T, 2] of the cells.
        mask: [B, T], true for valid cells.
    """
    offsets = (centres[:, None] - get_centres(targets.boxes)[:, :, None]).abs()
    distances = offsets.square().sum(-1).where(mask[:, None], torch.inf)
    ranks, sizes = distances.argsort(dim=-1, stable=True).argsort(-1), get_sizes(targets.boxes)
    is_inside = (offsets <= sizes[:, :, None] / 2).all(-1) & mask[:, None]
    claims = ((is_inside & (ranks < MAX_POSITIVE_CELLS)) | (ranks == 0)) & targets.mask[..., None]
    areas, objects = (sizes[..., :1] * sizes[..., 1:]).where(claims, torch.inf).min(1)
    return objects, areas.isfinite()


def to_distribution(scores: Tensor) -> Tensor:
    """Scale independent class scores [..., labels], other than the best, to sum to at most 1."""
    best, labels = scores.max(-1, keepdim=True)
    scale = ((1 - best) / (scores.sum(-1, keepdim=True) - best).clamp(min=1e-9)).clamp(max=1)
    return (scores * scale).scatter(-1, labels, best)
