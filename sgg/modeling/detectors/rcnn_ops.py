"""torchvision's RPN and RoI pooling on padded batches. Each image gets its single-image result.

Feature maps are `PaddedTensor`s [B, C, h, w]. Boxes are in pixels of the resized image.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from sgg.modeling.detectors.two_stage import get_box_scales
from sgg.structures.boxes import compute_nms_mask, get_sizes, select_top_indices
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import HostTransfer, copy_to_device, find_nonzero

SIZE_MULTIPLE = 32
OUT_OF_BOUNDS = -1e4  # a coordinate at which RoIAlign reads no cell
LEVEL_EPSILON = 1e-6  # of torchvision's LevelMapper


def compute_extents(images: PaddedTensor) -> np.ndarray:
    """Return [B, 2] the height and width to which torchvision pads each image when it is alone."""
    return -(-images.shapes[:, :2] // SIZE_MULTIPLE) * SIZE_MULTIPLE


def decode_boxes(coder: Any, deltas: Tensor, boxes: Tensor) -> Tensor:
    """Apply `deltas` [..., 4] to `boxes` [..., 4] as the BoxCoder `coder` does, with no wait."""
    sizes = get_sizes(boxes)
    centres = deltas[..., :2] / coder.weights[0] * sizes + (boxes[..., :2] + 0.5 * sizes)
    log_scales = (deltas[..., 2:] / coder.weights[2]).clamp(max=coder.bbox_xform_clip)
    half_sizes = 0.5 * log_scales.exp() * sizes
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)


def run_rpn_head(head: Any, level: PaddedTensor) -> PaddedTensor:
    """Return [B, h, w, anchors, 5] each anchor's objectness logit, followed by its box deltas."""
    values, cells = level.values, PaddedTensor(level.values[:, 0], level.shapes[:, 1:])
    mask = cells.get_mask(2)[:, None] if cells.is_padded else None
    for block in head.conv:
        values = block(values if mask is None else values * mask)
    logits, deltas = (
        layer(values).permute(0, 2, 3, 1) for layer in (head.cls_logits, head.bbox_pred)
    )
    return cells.replace_values(torch.cat([logits[..., None], deltas.unflatten(3, (-1, 4))], 4), 2)


def select_anchors(
    output: PaddedTensor, cell_anchors: Tensor, strides: np.ndarray, max_count: int
) -> Tensor:
    """Return [B, K, 9] the logit, deltas and box of one level's best anchors, by descending logit.

    Args:
        output: The result of `run_rpn_head`. Its padding gets the logit -inf.
        cell_anchors: [anchors, 4] those of the first cell.
        strides: [B, 2] each image's vertical and horizontal stride.
    """
    values, device = output.values.detach(), output.values.device
    width, anchor_count = values.shape[2:4]
    logits = values[..., 0]
    if output.is_padded:
        logits = logits.where(output.get_mask(2)[..., None], -torch.inf)
    logits, indices = logits.flatten(1).topk(min(max_count, logits.shape[1:].numel()))
    steps = copy_to_device(np.tile(strides[:, None, ::-1], 2), device)
    cells = indices // anchor_count
    shifts = torch.stack([cells % width, cells // width] * 2, -1) * steps
    anchors = shifts + copy_to_device(cell_anchors, device)[indices % anchor_count]
    deltas = values.flatten(1, 3)[..., 1:].take_along_dim(indices[..., None], 1)
    return torch.cat([logits[..., None], deltas, anchors], -1)


def suppress_within_levels(
    boxes: Tensor, scores: Tensor, is_candidate: Tensor, levels: Sequence[Tensor], threshold: float
) -> Tensor:
    """Return [B, N] whether each of `boxes` [B, N, 4] is a candidate that survives its level's NMS.

    Args:
        levels: Each [B, K, ...], in the order of `boxes`. Only their shapes are read.
    """
    group_indices = np.arange(len(boxes) * len(levels)).reshape(len(boxes), -1)
    groups = copy_to_device(group_indices.repeat([x.shape[1] for x in levels], 1), boxes.device)
    return compute_nms_mask(boxes, scores, groups, is_candidate, threshold)


def select_top_boxes(boxes: Tensor, scores: Tensor, mask: Tensor, max_count: int) -> PaddedTensor:
    """Return the best `boxes` [B, N, 4] in `mask` [B, N], by descending non-negative `scores`."""
    top = select_top_indices(scores.where(mask, -1), max_count)
    (counts,) = HostTransfer([mask.gather(1, top).sum(1, True)]).wait()
    return PaddedTensor(boxes.take_along_dim(top[..., None], 1), counts.copy())[:]


def select_proposals(
    rpn: Any, outputs: Sequence[PaddedTensor], images: PaddedTensor
) -> PaddedTensor:
    """Return the proposals [B, N, 4] by descending score. It waits for the device three times.

    Args:
        rpn: torchvision's `RegionProposalNetwork`.
        outputs: The result of `run_rpn_head` for each level.
        images: [B, H, W, ...], of which only the shapes are read.
    """
    extents = compute_extents(images)
    # torchvision derives strides from the extent, so those of the last level differ between images.
    levels = [
        select_anchors(output, cell_anchors, extents // output.shapes[:, :2], rpn.pre_nms_top_n())
        for output, cell_anchors in zip(outputs, rpn.anchor_generator.cell_anchors, strict=True)
    ]
    logits, deltas, anchors = torch.cat(levels, 1).split([1, 4, 4], -1)
    boxes = decode_boxes(rpn.box_coder, deltas, anchors).clamp(min=0)
    boxes, scores = boxes.minimum(get_box_scales(images)), logits[..., 0].sigmoid()
    is_candidate = (get_sizes(boxes) >= rpn.min_size).all(-1) & (logits[..., 0] > -torch.inf)
    is_kept = suppress_within_levels(boxes, scores, is_candidate, levels, rpn.nms_thresh)
    return select_top_boxes(boxes, scores, is_kept, rpn.post_nms_top_n())


def _pool_level(pooler: Any, level: PaddedTensor, stride: int, rois: Tensor) -> Tensor:
    """Return the RoIAlign of `rois` [n, 5]: rows of image index and box.

    RoIAlign repeats the last row and column of a map for one cell, and reads zeros beyond that.
    To keep both rules, each map and its boxes move to the bottom right of the padded tensor.
    """
    values = level.values
    if level.is_padded:
        height, width = values.shape[2:]
        margins = (height, width) - level.shapes[:, 1:]
        offsets = copy_to_device(margins @ (width, 1), values.device)[:, None, None]
        sources = (torch.arange(height * width, device=values.device) - offsets).clamp(min=0)
        values = values.flatten(2).gather(2, sources.expand(-1, values.shape[1], -1))
        values = values.unflatten(2, (height, width))
        shifts = np.pad(np.tile(margins[:, ::-1] * stride, 2), ((0, 0), (1, 0)))
        rois = rois + copy_to_device(shifts, rois.device)[rois[:, 0].long()]
    return roi_align(values, rois, pooler.output_size, 1 / stride, pooler.sampling_ratio)


def pool_levels(
    pooler: Any, encoding: Sequence[PaddedTensor], image_indices: Tensor, boxes: Tensor
) -> Tensor:
    """Return [n, C, 7, 7] what the `MultiScaleRoIAlign` `pooler` computes, with no wait.

    Args:
        encoding: The images [B, H, W, ...], of which only the shapes are read; then the maps.
        image_indices: [n] the image of each box.
        boxes: [n, 4].
    """
    images, *maps = encoding[: len(pooler.featmap_names) + 1]
    strides = [int(compute_extents(images)[0, 0] // level.shapes[0, 1]) for level in maps]
    rois = torch.cat([image_indices[:, None].to(boxes.dtype), boxes], 1)
    if len(maps) == 1:
        return _pool_level(pooler, maps[0], strides[0], rois)
    scales = get_sizes(boxes).prod(1).clamp(min=0).sqrt() / pooler.canonical_scale
    box_strides = 2 ** (pooler.canonical_level + scales.log2() + LEVEL_EPSILON).floor()
    box_strides = box_strides.clamp(strides[0], strides[-1])
    # On a GPU `find_nonzero` pads its result with -1, which selects this extra row.
    rois = torch.cat([rois, F.pad(rois.new_full((1, 4), OUT_OF_BOUNDS), (1, 0))])
    regions = rois.new_zeros(len(rois), maps[0].values.shape[1], *pooler.output_size)
    for level, stride in zip(maps, strides, strict=True):
        indices = find_nonzero(box_strides.round() == stride, len(boxes))[:, 0]
        regions[indices] = _pool_level(pooler, level, stride, rois[indices])
    return regions[:-1]
