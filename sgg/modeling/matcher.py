"""DETR's set prediction: Hungarian matching of outputs to objects, and its losses.

A cost tensor has one row for each of the batch's M targets, which are ordered by image.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from sgg.structures.boxes import compute_giou, compute_l1_distance
from sgg.structures.entities import Truth
from sgg.structures.losses import Mean, full_precision
from sgg.structures.padded import pad_arrays
from sgg.utils.device import HostTransfer, copy_to_device

L1_WEIGHT, GIOU_WEIGHT, NO_OBJECT_WEIGHT = 5.0, 2.0, 0.1
DETR_WEIGHTS = (L1_WEIGHT, GIOU_WEIGHT)
Layers = Sequence[tuple[Tensor, Tensor]]  # logits [B, Q, labels + 1] and boxes [B, Q, 4]


def copy_target_rows(rows: np.ndarray, device: torch.device) -> Tensor:
    """Return the columns [n, M] of `rows` [M, n] on `device`. Zeros pad M to at least 1."""
    return copy_to_device(pad_arrays([rows])[0].T, device)


def get_target_indices(counts: np.ndarray, device: torch.device) -> Tensor:
    """Return [2, M] each target's image and index within it, from the targets per image [B]."""
    return copy_target_rows(np.argwhere(np.arange(counts.max()) < counts[:, None]), device)


def _solve_sparse_assignment(costs: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the matched rows and columns. Each row has ascending `costs` at column `indices`."""
    # A column that only one row lists is always free, so that row needs none of its later columns.
    is_exclusive = np.bincount(indices.ravel())[indices] == 1
    is_needed = is_exclusive.cumsum(1) == is_exclusive
    unique_indices, inverse = np.unique(indices[is_needed], return_inverse=True)
    matrix = np.full((len(costs), len(unique_indices)), np.inf)
    matrix[is_needed.nonzero()[0], inverse] = costs[is_needed]
    rows, columns = linear_sum_assignment(matrix)
    return rows, unique_indices[columns]


def solve_assignments(
    costs: np.ndarray, counts: np.ndarray, candidates: np.ndarray | None = None
) -> np.ndarray:
    """Return [4, n] the layer, image, output and target of the cheapest one-to-one matches.

    Args:
        costs: [L, M, outputs], for L layers that are matched independently.
        counts: [B] the targets of each image.
        candidates: If `costs` has only each target's lowest costs, in ascending order: the output
            of each. An optimum assigns each of an image's G targets one of its G cheapest outputs.
    """
    # A diverged model must reach the trainer, which names the loss that is not finite.
    costs = np.where(np.isfinite(costs), costs, 0)
    outputs = np.full(costs.shape[:2], -1)
    spans = zip((counts.cumsum() - counts).tolist(), counts.tolist(), strict=True)
    for layer, (start, count) in product(range(len(costs)), spans):
        block = costs[layer, start : start + count]
        if candidates is None:
            rows, columns = linear_sum_assignment(block)
        else:
            indices = candidates[layer, start : start + count, :count]
            rows, columns = _solve_sparse_assignment(block[:, :count], indices)
        outputs[layer, start + rows] = columns
    layers, targets = np.nonzero(outputs >= 0)
    images = np.repeat(np.arange(len(counts)), counts)[targets]
    return np.stack([layers, images, outputs[layers, targets], targets])


def compute_box_cost(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return [..., M, Q] from `boxes` [..., M, Q, 4] and `target_boxes` [M, 4]."""
    pair = boxes, target_boxes[:, None]
    return L1_WEIGHT * compute_l1_distance(*pair) - GIOU_WEIGHT * compute_giou(*pair)


def copy_matches(matches: np.ndarray, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return [3, n] the layer, flat index into `shape` (L, B, Q) and target of `matches` [4, n]."""
    outputs = np.ravel_multi_index(tuple(matches[:3]), shape)
    return copy_to_device(np.stack([matches[0], outputs, matches[3]]), device)


def compute_matched_losses(
    log_probs: Tensor, boxes: Tensor, matches: Tensor, labels: Tensor, target_boxes: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the cross-entropy of all outputs, its denominator, and the matches' L1 and GIoU loss.

    Each is a sum for each layer, of shape [..., L].

    Args:
        log_probs: [..., L, B, Q, labels + 1]. An unmatched output's label is the last, "no object".
        boxes: [..., L, B, Q, 4].
        matches: [3, n] from `copy_matches`.
        labels: [..., M], with `target_boxes` [..., M, 4].
    """
    (layer, output, target), no_object = matches, log_probs.shape[-1] - 1
    classes = labels.new_full(log_probs.shape[:-1], no_object)
    classes.flatten(-3).index_copy_(-1, output, labels.index_select(-1, target))
    weights = torch.where(classes == no_object, NO_OBJECT_WEIGHT, 1.0)
    errors = -(log_probs.gather(-1, classes[..., None]).squeeze(-1) * weights).sum((-2, -1))
    pair = boxes.flatten(-4, -2).index_select(-2, output), target_boxes.index_select(-2, target)
    zeros = torch.zeros_like(errors)
    return (
        errors,
        weights.sum((-2, -1)),
        zeros.index_add(-1, layer, compute_l1_distance(*pair)),
        zeros.index_add(-1, layer, 1 - compute_giou(*pair)),
    )


def split_layer_losses(losses: Mapping[str, Mean], weights: np.ndarray) -> dict[str, Mean]:
    """Return scalar terms "name/depth" from T `losses` of shape [L], times `weights` [L, T]."""
    totals = torch.stack([loss.total for loss in losses.values()], 1)
    totals = totals * copy_to_device(weights.astype(np.float32), totals.device)
    counts = {
        name: rows.unbind() if isinstance(rows, Tensor) else [rows] * len(weights)
        for name, (_, rows) in losses.items()
    }
    terms = zip(product(range(len(weights)), losses), totals.flatten().unbind(), strict=True)
    return {f"{name}/{i + 1}": Mean(total, counts[name][i]) for (i, name), total in terms}


class DetrCriterion:
    """The matching `costs` [L, M, Q] of L decoder layers, and the losses that follow from them."""

    def __init__(self, layers: Layers, targets: Truth) -> None:
        logits, self.boxes = map(torch.stack, zip(*layers, strict=True))
        self.log_probs, self.counts = logits.float().log_softmax(-1), targets.counts
        image, index = get_target_indices(self.counts, logits.device)
        self.targets = labels, boxes = targets.labels[image, index], targets.boxes[image, index]
        with torch.no_grad():
            label_probs = self.log_probs.mT[:, image, labels].exp()
            self.costs = compute_box_cost(self.boxes.index_select(1, image), boxes) - label_probs

    def compute_losses(
        self,
        costs: np.ndarray,
        last_weights: tuple[float, float],
        earlier_weights: tuple[float, float],
    ) -> dict[str, Mean]:
        """Match by the host copy of `costs`. The weights are those of `compute_detr_losses`."""
        assignments = solve_assignments(costs, self.counts)
        matches = copy_matches(assignments, self.boxes.shape[:3], self.boxes.device)
        label, label_weight, l1, giou = compute_matched_losses(
            self.log_probs, self.boxes, matches, *self.targets
        )
        count = matches.shape[1] // len(costs)
        losses = {
            "label": Mean(label, label_weight),
            "l1": Mean(l1, count),
            "giou": Mean(giou, count),
        }
        weights = [(1, *earlier_weights)] * (len(costs) - 1) + [(1, *last_weights)]
        return split_layer_losses(losses, np.array(weights))


@full_precision
def compute_detr_losses(
    layers: Layers,
    targets: Truth,
    last_weights: tuple[float, float] = DETR_WEIGHTS,
    earlier_weights: tuple[float, float] = DETR_WEIGHTS,
) -> dict[str, Mean]:
    """Return the losses of each decoder layer, which is matched independently.

    Args:
        last_weights: With `earlier_weights`, those of the L1 and GIoU losses, but not of matching.
    """
    criterion = DetrCriterion(layers, targets)
    (costs,) = HostTransfer([criterion.costs]).wait()
    return criterion.compute_losses(costs, last_weights, earlier_weights)
