"""Box operations. Boxes are x1, y1, x2, y2 in the last axis; the other axes broadcast."""

import torch
from torch import Tensor

EPSILON = 1e-8
MIN_SIZE = 1e-3  # relative to the image; keeps the logarithms of empty boxes finite
BOX_GEOMETRY_DIM = 9
PAIR_GEOMETRY_DIM = 20
MAX_NMS_BOXES = 2**16  # on a GPU, one NMS call over N boxes allocates N * N / 8 bytes


def get_centres(boxes: Tensor) -> Tensor:
    """Return [..., 2] x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_sizes(boxes: Tensor) -> Tensor:
    """Return [..., 2] width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def to_cxcywh(boxes: Tensor) -> Tensor:
    """Convert corners to centre x, centre y, width, height."""
    return torch.cat([get_centres(boxes), get_sizes(boxes)], -1)


def from_cxcywh(boxes: Tensor) -> Tensor:
    """Convert centre x, centre y, width, height to corners."""
    centres, half_sizes = boxes[..., :2], boxes[..., 2:] / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)


def enclosing(a: Tensor, b: Tensor) -> Tensor:
    """Return [..., 4] the union box: the smallest that contains both `a` and `b`."""
    return torch.cat(
        [torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:])], -1
    )


def _get_intersection_sizes(a: Tensor, b: Tensor) -> Tensor:
    """Return the width and height of the intersection, which are negative across a gap."""
    return torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])


def is_overlapping(a: Tensor, b: Tensor) -> Tensor:
    """Return whether boxes in pixels share a pixel. Corners are inclusive (the +1 rule)."""
    return (_get_intersection_sizes(a, b) + 1 > 0).all(-1)


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]


def _compute_intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    intersection = _compute_area(_get_intersection_sizes(a, b).clamp(min=0))
    union = _compute_area(get_sizes(a)) + _compute_area(get_sizes(b)) - intersection
    return intersection, union.clamp(min=EPSILON)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Return [...] the intersection over union of boxes [..., 4]."""
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / union


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    """Return [...] the generalised IoU of boxes [..., 4]."""
    intersection, union = _compute_intersection_and_union(a, b)
    enclosing_area = _compute_area(get_sizes(enclosing(a, b))).clamp(min=EPSILON)
    return intersection / union - 1 + union / enclosing_area


def compute_l1_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return [...] DETR's distance between boxes: over centre, width and height."""
    return (to_cxcywh(a) - to_cxcywh(b)).abs().sum(-1)


def select_top_indices(scores: Tensor, max_count: int) -> Tensor:
    """Return the indices [..., K] of the highest `scores` [..., N], in a stable order."""
    # An exported graph would freeze the length of a slice.
    ranks = torch.arange(torch.sym_min(max_count, scores.shape[-1]), device=scores.device)
    return scores.argsort(dim=-1, descending=True, stable=True).index_select(-1, ranks)


def compute_nms_mask(
    boxes: Tensor, scores: Tensor, groups: Tensor, is_candidate: Tensor, threshold: float
) -> Tensor:
    """Return [...] whether each box is a candidate that survives NMS within its group.

    It waits for the device twice, and twice for each chunk if candidates exceed MAX_NMS_BOXES.

    Args:
        boxes: [..., 4].
        scores: [...].
        groups: [...] non-negative integers.
        is_candidate: [...].
        threshold: The IoU above which the lower-scoring box is removed.
    """
    from torchvision.ops import batched_nms, nms  # the import takes a second; PredCls needs none

    is_kept, indices = torch.zeros_like(is_candidate), is_candidate.nonzero().T
    if not indices.numel():
        return is_kept
    # float64 keeps coordinates exact after each group is offset.
    boxes, scores, groups = boxes[*indices].double(), scores[*indices].double(), groups[*indices]
    if boxes.is_cpu:  # `batched_nms` loops over the groups of a large input, which suits only a CPU
        selected = batched_nms(boxes, scores, groups, threshold)
    else:
        boxes = boxes + groups[:, None] * (boxes.max() - boxes.min() + 1)
        if (chunk_count := -(-len(boxes) // MAX_NMS_BOXES)) == 1:
            selected = nms(boxes, scores, threshold)
        else:
            chunks = [(groups % chunk_count == i).nonzero()[:, 0] for i in range(chunk_count)]
            selected = torch.cat([x[nms(boxes[x], scores[x], threshold)] for x in chunks])
    return is_kept.index_put_(tuple(indices[:, selected]), is_kept.new_ones(()))


def suppressed_by_class(boxes: Tensor, probs: Tensor, threshold: float, floor: float = 0) -> Tensor:
    """Return `probs` with 0 wherever per-class NMS removes the box.

    Args:
        boxes: [N, labels, 4], or [B, N, labels, 4] for a batch.
        probs: [N, labels], or [B, N, labels].
        threshold: The IoU above which the lower-scoring box is removed.
        floor: Probabilities up to this value are removed too.
    """
    group_shape = probs[..., :1, :].shape
    groups = torch.arange(group_shape.numel(), device=probs.device).view(group_shape)
    is_kept = compute_nms_mask(boxes, probs, groups.expand_as(probs), probs > floor, threshold)
    return probs.where(is_kept, 0)


def compute_box_geometry(boxes: Tensor) -> Tensor:
    """Return [..., BOX_GEOMETRY_DIM] corners, centre, log size and log aspect ratio.

    `boxes` run from 0 to 1, and the outputs have a scale of about 1.
    """
    log_sizes = get_sizes(boxes).clamp(min=MIN_SIZE).log()
    positions = torch.cat([boxes, get_centres(boxes)], -1)
    return torch.cat([positions * 4 - 2, log_sizes + 1.5, log_sizes.diff(dim=-1)], -1)


def compute_pair_geometry(subject: Tensor, object: Tensor) -> Tensor:
    """Return [..., PAIR_GEOMETRY_DIM] offsets, size ratios and overlaps of boxes from 0 to 1."""
    # Stacked boxes share each operator, and the IoU and the GIoU share their terms.
    starts, stops = torch.stack([subject, object]).chunk(2, -1)
    raw_sizes = stops - starts
    sizes = raw_sizes.clamp(min=MIN_SIZE)
    offset = torch.sub(*(starts + stops)) / 2
    start_pair, stop_pair = starts.unbind(), stops.unbind()
    inner_size = torch.minimum(*stop_pair) - torch.maximum(*start_pair)
    outer_size = torch.maximum(*stop_pair) - torch.minimum(*start_pair)
    areas = _compute_area(torch.stack([inner_size.clamp(min=0), outer_size, *raw_sizes, *sizes]))
    intersection, enclosing_area, subject_area, object_area, *clamped_areas = areas
    union = (subject_area + object_area - intersection).clamp(min=EPSILON)
    overlaps = intersection / torch.stack([union, *clamped_areas])
    giou = overlaps[0] - 1 + union / enclosing_area.clamp(min=EPSILON)
    ratios = torch.cat([*(offset / sizes), inner_size / torch.minimum(*sizes)], -1)
    columns = (ratios.asinh(), (subject - object) * 3, torch.div(*sizes).log(), *sizes.log() + 1.5)
    return torch.cat([*columns, torch.stack([*overlaps, giou], -1) * 2], -1)
