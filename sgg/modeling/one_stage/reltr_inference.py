"""From the last layer of RelTR's `Outputs` to scored pairs."""

from dataclasses import replace

import torch
from torch import Tensor

from sgg.modeling.base import Relations
from sgg.modeling.matcher import GIOU_WEIGHT, L1_WEIGHT
from sgg.modeling.one_stage.reltr_network import EXTRA_LOGITS, Outputs
from sgg.modeling.query_matching import match_given_boxes
from sgg.modeling.sgtr.assembling import build_detected_nodes, flatten_pairs
from sgg.structures.boxes import compute_giou, compute_l1_distance
from sgg.structures.entities import Entities, Queries


def _compute_label_probs(logits: Tensor) -> Tensor:
    return logits.softmax(-1)[..., :-EXTRA_LOGITS]


def _compute_predicate_probs(outputs: Outputs) -> Tensor:
    """Return [B, R, predicates]. The softmax excludes the background."""
    return outputs.predicate_logits[-1, ..., :-EXTRA_LOGITS].softmax(-1)


def extract_query_triplets(outputs: Outputs, entities: Entities) -> Relations:
    """Apply the authors' rule: query i is a pair of its own two boxes, i and R + i."""
    logits, boxes = (
        torch.cat([*values[:, -1]], 1)
        for values in (outputs.endpoint_logits, outputs.endpoint_boxes)
    )
    probs = logits.softmax(-1)
    nodes = build_detected_nodes(entities, Queries(boxes, probs[..., :-EXTRA_LOGITS], boxes))
    nodes = replace(nodes, scores=probs[..., :-1].amax(-1))  # the authors include the unused logit
    indices = torch.arange(boxes.shape[1], device=boxes.device).expand(len(boxes), -1)
    subject, object = indices.chunk(2, 1)
    pairs = flatten_pairs(subject, object, nodes)
    return Relations(pairs, _compute_predicate_probs(outputs).flatten(0, 1))


def link_triplets(outputs: Outputs, entities: Entities) -> Relations:
    """Link each endpoint to a node, and merge the queries that link the same pair.

    The nodes are the ground-truth boxes if they are provided, and otherwise the entity queries.
    An endpoint takes the node that minimises DETR's box cost minus the log of the probability that
    their labels agree. The two probabilities multiply the query's predicate scores.
    """
    boxes, label_probs = outputs.entity_boxes[-1], _compute_label_probs(outputs.entity_logits[-1])
    if not entities.boxes_given:
        nodes = build_detected_nodes(entities, Queries(boxes, label_probs, boxes.clamp(0, 1)))
    elif entities.labels_given:
        nodes = entities
    else:
        nodes, _ = match_given_boxes(entities, boxes, label_probs)

    agreement = _compute_label_probs(outputs.endpoint_logits[:, -1]) @ nodes.label_probs.mT
    box_pair = outputs.endpoint_boxes[:, -1, :, :, None], nodes.boxes[:, None]
    cost = L1_WEIGHT * compute_l1_distance(*box_pair) - GIOU_WEIGHT * compute_giou(*box_pair)
    cost = cost - agreement.clamp(min=torch.finfo(agreement.dtype).tiny).log()
    endpoints = cost.where(nodes.mask[:, None], torch.inf).argmin(-1, keepdim=True)  # [2, B, R, 1]
    scores = _compute_predicate_probs(outputs) * agreement.gather(-1, endpoints).prod(0)

    # The first query of each pair takes the maximum of all of them.
    first = (endpoints == endpoints.mT).all(0).byte().argmax(-1)
    scores = scores.scatter_reduce(1, first[..., None].expand_as(scores), scores, "amax")
    subject, object = endpoints.squeeze(-1)
    mask = (first == torch.arange(first.shape[1], device=first.device)) & (subject != object)
    pairs = flatten_pairs(subject, object, nodes)
    return Relations(pairs, scores.flatten(0, 1), mask=mask.flatten())
