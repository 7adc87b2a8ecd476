"""The offset that SGTR's release adds to x2 and y2 whenever it converts a box to corners."""

from dataclasses import replace

import torch
from torch import Tensor

from sgg.modeling.matcher import Layers
from sgg.structures.entities import Truth

RELEASE_SHIFT = 0.001


def shift_corners(boxes: Tensor, shift: float = RELEASE_SHIFT) -> Tensor:
    """Return `boxes` [..., 4] with `shift` added to x2 and y2."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + shift], -1) if shift else boxes


def shift_detr_boxes(layers: Layers, targets: Truth, shift: float) -> tuple[Layers, Truth]:
    """Shift predicted and ground-truth boxes. It changes their GIoU, not their L1 distance."""
    shifted_layers = [(logits, shift_corners(boxes, shift)) for logits, boxes in layers]
    return shifted_layers, replace(targets, boxes=shift_corners(targets.boxes, shift))
