"""RelTR's set losses. Entities and triplets are matched separately, in each decoder layer."""

import numpy as np
import torch
from torch import Tensor

from sgg.modeling import matcher
from sgg.modeling.one_stage.reltr_network import Outputs
from sgg.modeling.query_matching import compute_focal_cost
from sgg.structures.boxes import iou
from sgg.structures.entities import Truth
from sgg.structures.losses import LossDict, Mean
from sgg.utils.device import HostTransfer

PREDICATE_COST_WEIGHT, ENDPOINT_LOSS_WEIGHT, DETECTED_IOU = 0.5, 0.5, 0.7


def _compute_cost(
    logits: Tensor, boxes: Tensor, images: Tensor, labels: Tensor, target_boxes: Tensor
) -> Tensor:
    """Return [L, M, Q] from `logits` and `boxes` [L, B, Q, ...], and M targets in `images`."""
    box_cost = matcher.compute_box_cost(boxes.index_select(1, images), target_boxes)
    return compute_focal_cost(logits.mT[:, images, labels]) + box_cost


class RelTRCriterion:
    """The matches of `outputs` to `truth`, and the losses that follow from them.

    Attributes:
        entity_matches: [3, n] from `matcher.copy_matches`, as `triplet_matches` is.
    """

    def __init__(self, outputs: Outputs, truth: Truth) -> None:
        self.outputs, self.truth, device = outputs, truth, truth.boxes.device
        entity_images, indices = matcher.get_target_indices(truth.counts, device)
        self.entity_targets = self._get_targets(entity_images, indices)
        rows = np.column_stack([truth.relation_array, truth.ignored_array])
        columns = matcher.copy_target_rows(rows, device)
        images, self.predicates, self.is_ignored = columns[0], columns[3], columns[4] > 0
        self.endpoint_targets = self._get_targets(images, columns[1:3])
        with torch.no_grad():
            entity_cost = _compute_cost(
                outputs.entity_logits, outputs.entity_boxes, entity_images, *self.entity_targets
            )
            predicate_logits = outputs.predicate_logits.mT[:, images, self.predicates]
            triplet_cost = PREDICATE_COST_WEIGHT * compute_focal_cost(predicate_logits)
            for logits, boxes, labels, target_boxes in zip(
                outputs.endpoint_logits, outputs.endpoint_boxes, *self.endpoint_targets, strict=True
            ):
                triplet_cost += _compute_cost(logits, boxes, images, labels, target_boxes)
        entity_costs, triplet_costs = HostTransfer([entity_cost, triplet_cost]).wait()
        relation_counts = np.bincount(rows[:, 0], minlength=len(truth.counts))
        self.entity_matches = matcher.copy_matches(
            matcher.solve_assignments(entity_costs, truth.counts),
            outputs.entity_logits.shape[:3],
            device,
        )
        self.triplet_matches = matcher.copy_matches(
            matcher.solve_assignments(triplet_costs, relation_counts),
            outputs.predicate_logits.shape[:3],
            device,
        )

    def _get_targets(self, images: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.truth.labels[images, indices], self.truth.boxes[images, indices]

    @torch.no_grad()
    def find_detected_endpoints(self) -> Tensor:
        """Return [2, L, B, R] whether each endpoint has the label and box of a true object."""
        outputs, truth = self.outputs, self.truth
        labels = outputs.endpoint_logits[..., :-1].argmax(-1, keepdim=True)
        overlaps = iou(outputs.endpoint_boxes[..., None, :], truth.boxes[:, None])
        is_same_label = (labels == truth.labels[:, None]) & truth.mask[:, None]
        return (is_same_label & (overlaps >= DETECTED_IOU)).any(-1)

    def _compute_predicate_loss(self) -> Mean:
        log_probs = self.outputs.predicate_logits.log_softmax(-1)
        (_, output, target), shape = self.triplet_matches, log_probs.shape[:-1]
        classes = self.predicates.new_full(shape, log_probs.shape[-1] - 1)
        classes.view(-1).index_copy_(0, output, self.predicates[target])
        weights = log_probs.new_full(shape, matcher.NO_OBJECT_WEIGHT)
        weights.view(-1).index_copy_(0, output, (~self.is_ignored[target]).float())
        errors = -log_probs.gather(-1, classes[..., None]).squeeze(-1) * weights
        return Mean(errors.sum((1, 2)), weights.sum((1, 2)))

    def compute_losses(self) -> LossDict:
        """Return the weighted terms "label", "l1", "giou" and "predicate" of each layer."""
        outputs, truth = self.outputs, self.truth
        entity_label, entity_weight, entity_l1, entity_giou = matcher.compute_matched_losses(
            outputs.entity_logits.log_softmax(-1),
            outputs.entity_boxes,
            self.entity_matches,
            *self.entity_targets,
        )
        # An unmatched endpoint that detects a true object is not trained towards the background.
        log_probs = outputs.endpoint_logits.log_softmax(-1)
        background = log_probs[..., -1:].masked_fill(self.find_detected_endpoints()[..., None], 0)
        endpoint_terms = matcher.compute_matched_losses(
            torch.cat([log_probs[..., :-1], background], -1),
            outputs.endpoint_boxes,
            self.triplet_matches,
            *self.endpoint_targets,
        )
        label, weight, l1, giou = (term.sum(0) for term in endpoint_terms)
        target_count = int(truth.counts.sum()) + len(truth.relation_array)
        losses = {
            "label": Mean(entity_label + ENDPOINT_LOSS_WEIGHT * label, entity_weight + weight),
            "l1": Mean(entity_l1 + l1, target_count),
            "giou": Mean(entity_giou + giou, target_count),
            "predicate": self._compute_predicate_loss(),
        }
        weights = np.tile([1, *matcher.DETR_WEIGHTS, 1], (len(label), 1))
        return matcher.split_layer_losses(losses, weights)
