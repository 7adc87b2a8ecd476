"""Graph assembling: linking predicate nodes to entity nodes, and extracting the triplets."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.modeling.base import Relations
from sgg.modeling.corner_shift import RELEASE_SHIFT, shift_corners
from sgg.modeling.query_matching import match_given_boxes
from sgg.modeling.sgtr.network import PredicateNodes
from sgg.structures.boxes import compute_giou, from_cxcywh, get_centres
from sgg.structures.entities import Entities, Queries
from sgg.structures.pairs import Pairs
from sgg.utils.device import copy_to_device

EXPONENT = 0.6  # of the class and confidence terms of the correspondence
SAME_BOX_GIOU, DUPLICATE_GIOU = 0.95, 0.8
MAX_TRIPLETS = 300
NMS_STEPS = 10  # iterations between convergence checks; an exported graph stops after these


def build_detected_nodes(entities: Entities, queries: Queries, box_shift: float = 0) -> Entities:
    """Return one entity for each of the Q `queries`. Only `pixel_boxes` include `box_shift`."""
    boxes, (scores, labels) = queries.boxes.detach(), queries.label_probs.max(-1)
    nodes = replace(
        entities,
        mask=torch.ones_like(labels, dtype=torch.bool),
        pixel_boxes=shift_corners(boxes, box_shift) * entities.sizes.tile(2)[:, None],
        boxes=boxes,
        labels=labels,
        label_probs=queries.label_probs,
        scores=scores,
    )
    if not torch.compiler.is_exporting():
        nodes.set_counts(np.full(len(labels), labels.shape[1]))
    return nodes


def build_matched_nodes(entities: Entities, queries: Queries) -> Entities:
    """Apply the "matched" rule: each ground-truth box takes the label of its matched query.

    Matching uses DETR's box cost. Labels are unchanged in PredCls, and for unmatched boxes.
    """
    if entities.labels_given:
        return entities
    return match_given_boxes(entities, queries.boxes, queries.label_probs)[0]


def to_input_pixels(nodes: Entities, queries: Queries) -> Entities:
    """Return `nodes` with `sizes` and `pixel_boxes` in the pixels of the DETR's resized input."""
    assert queries.input_sizes is not None
    sizes = copy_to_device(queries.input_sizes, nodes.sizes.device)
    scales = (sizes / nodes.sizes).tile(2)[:, None]
    return replace(nodes, sizes=sizes, pixel_boxes=nodes.pixel_boxes * scales)


@torch.no_grad()
def compute_correspondence(
    predicates: PredicateNodes, nodes: Entities, as_released: bool = False, box_shift: float = 0
) -> Tensor:
    """Return M [2, ..., B, R, N]: each entity's score as each query's subject and object.

    M = cos(classes)^0.6 * max(GIoU, 0) * score^0.6 / (1 + L1 distance of centres in pixels),
    and -1 for padding. `as_released` shifts the entities' centres, `box_shift` the GIoU's boxes.
    """
    indicator_probs = F.normalize(predicates.label_logits.softmax(-1)[..., :-1], dim=-1)
    similarity = indicator_probs @ F.normalize(nodes.label_probs, dim=-1).mT
    indicator_boxes, boxes = (shift_corners(x.boxes, box_shift) for x in (predicates, nodes))
    giou = compute_giou(indicator_boxes[..., None, :], boxes[:, None]).clamp(min=0)
    offsets = predicates.centres[..., None, :] - get_centres(nodes.boxes)[:, None]
    offsets = offsets - as_released * RELEASE_SHIFT / 2
    distance = (offsets.abs() * nodes.sizes[:, None, None]).sum(-1)
    matrix = (similarity * nodes.scores[:, None]) ** EXPONENT * giou / (1 + distance)
    return matrix.where(nodes.mask[:, None], -1)


def select_endpoints(
    predicates: PredicateNodes,
    nodes: Entities,
    top_k: int,
    as_released: bool = False,
    box_shift: float = 0,
) -> tuple[Tensor, Tensor]:
    """Return the `top_k` entity indices for each query's roles, and their M: [2, ..., B, R, K].

    A query's k-th subject is paired with its k-th object.
    """
    matrix = compute_correspondence(predicates, nodes, as_released, box_shift)
    scores, indices = matrix.sort(dim=-1, descending=True, stable=True)
    return indices[..., :top_k], scores[..., :top_k]


def select_predicates(predicates: PredicateNodes, max_count: int) -> tuple[Tensor, Tensor, int]:
    """Return the highest (query, predicate) probabilities [B, T], their flat indices, and C.

    An index is query * C + predicate. In the focal form a query can recur; in the softmax form
    each contributes only its best predicate.
    """
    if predicates.focal:
        probs = predicates.logits.sigmoid()
        candidate_count = probs[0].numel()
    else:
        probs = predicates.logits.softmax(-1)[..., :-1]
        best_probs, columns = probs.max(-1, keepdim=True)
        probs = torch.full_like(probs, -1).scatter(-1, columns, best_probs)
        candidate_count = probs.shape[1]
    return *probs.flatten(1).topk(min(max_count, candidate_count)), probs.shape[-1]


def extract_triplets(
    predicates: PredicateNodes,
    nodes: Entities,
    top_k: int,
    picks: int,
    as_released: bool = False,
    box_shift: float = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Expand the `picks` highest (query, predicate) scores into `top_k` triplets each.

    Returns:
        Rows [B, T, 3] of subject, object and predicate, their probabilities [B, T], and a mask
        [B, T] that is false for the rows to discard.
    """
    endpoints, _ = select_endpoints(predicates, nodes, top_k, as_released, box_shift)
    probs, indices, class_count = select_predicates(predicates, picks)
    image = torch.arange(len(probs), device=probs.device)[:, None]
    subject, object = endpoints[:, image, indices // class_count].flatten(2)  # each [B, T]
    probs = probs.repeat_interleave(endpoints.shape[-1], 1)
    predicate = (indices % class_count).repeat_interleave(endpoints.shape[-1], 1)
    rows = torch.stack([subject, object, predicate], -1)
    mask = (subject != object) & nodes.mask.gather(1, subject) & nodes.mask.gather(1, object)
    if nodes.boxes_given:
        return rows, probs, mask

    boxes = nodes.boxes
    if as_released:  # the release converts boxes that are already corners
        boxes = shift_corners(from_cxcywh(nodes.pixel_boxes))
    order, mask = apply_triplet_nms(rows, probs, mask, boxes, nodes.labels, nodes.scores)
    return (
        rows[image, order],
        probs.gather(1, order),
        mask & (mask.long().cumsum(1) <= MAX_TRIPLETS),
    )


def to_relations(
    nodes: Entities,
    rows: Tensor,
    scores: Tensor,
    mask: Tensor,
    class_count: int,
    as_released: bool = False,
) -> Relations:
    """Convert the `rows` [B, T, 3], `scores` [B, T] and `mask` [B, T] of `extract_triplets`."""
    subject, object, predicate = rows.unbind(-1)
    if as_released:
        pairs = flatten_pairs(subject, object, nodes)
        return Relations(pairs, scores.flatten(), predicate.flatten(), mask.flatten())

    # One row per pair, so that the graph constraint holds under every protocol.
    node_count = nodes.mask.shape[1]
    invalid_key = node_count**2  # it sorts last
    keys, order = (subject * node_count + object).where(mask, invalid_key).sort(1)
    pair_indices = F.pad((keys.diff() > 0).cumsum(1), (1, 0))
    length = min(keys.shape[1], invalid_key if nodes.boxes_given else MAX_TRIPLETS + 1)
    pair_keys = keys.new_full((len(keys), length), invalid_key).scatter_(1, pair_indices, keys)
    table = scores.new_zeros(len(keys), length * class_count)
    columns = pair_indices * class_count + predicate.gather(1, order)
    table.scatter_reduce_(1, columns, scores.where(mask, 0).gather(1, order), "amax")
    pairs = flatten_pairs(pair_keys // node_count % node_count, pair_keys % node_count, nodes)
    return Relations(pairs, table.view(-1, class_count), mask=pair_keys.flatten() < invalid_key)


def flatten_pairs(subject: Tensor, object: Tensor, nodes: Entities) -> Pairs:
    """Return the B * T pairs of the entity indices `subject` and `object` [B, T]."""
    image = torch.arange(len(subject), device=subject.device)[:, None].expand_as(subject)
    pairs = Pairs(image.flatten(), subject.flatten(), object.flatten(), nodes)
    pairs.counts = np.full(len(subject), subject.shape[1])
    return pairs


def apply_triplet_nms(
    rows: Tensor, probs: Tensor, mask: Tensor, boxes: Tensor, labels: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the triplets' indices [B, T] by descending score, and which of those survive [B, T].

    A triplet is removed if its two boxes coincide, or if it duplicates a surviving one: the same
    predicate and labels, nearly the same boxes, and a lower score with box scores squared.

    Args:
        rows: [B, T, 3] subject, object and predicate, with `probs` and a validity `mask` [B, T].
        boxes: [B, N, 4], with `labels` [B, N] and `scores` [B, N].
    """
    image = torch.arange(len(rows), device=rows.device)[:, None]
    giou = compute_giou(boxes[:, :, None], boxes[:, None])
    box_scores = scores.gather(1, rows[..., 0]) * scores.gather(1, rows[..., 1])
    order = (probs * box_scores).argsort(dim=1, descending=True, stable=True)
    subject, object, predicate = rows[image, order].unbind(-1)
    mask = mask.gather(1, order) & (giou[image, subject, object] < SAME_BOX_GIOU)
    priority = (probs * box_scores**2).gather(1, order)
    is_same_entity = (giou > DUPLICATE_GIOU) & (labels[:, :, None] == labels[:, None])

    def compare_entities(indices: Tensor) -> Tensor:
        """Return [B, T, T] `is_same_entity` between the entity `indices` [B, T]."""
        columns = is_same_entity.gather(2, indices[:, None].expand(-1, boxes.shape[1], -1))
        selected = columns.flatten(0, 1).index_select(
            0, (image * boxes.shape[1] + indices).flatten()
        )
        return selected.unflatten(0, indices.shape)

    is_same_pair = compare_entities(subject) & compare_entities(object)
    is_duplicate = is_same_pair & (predicate[:, :, None] == predicate[:, None])
    suppresses = (is_duplicate & (priority[:, :, None] > priority[:, None])).triu(1).float()
    # Only an earlier triplet can suppress one, so the fixed point equals greedy NMS.
    survivors = valid = mask[:, None].float()
    while True:
        for _ in range(NMS_STEPS):
            survivors, previous = valid.baddbmm(survivors, suppresses, alpha=-1).relu(), survivors
        if torch.compiler.is_exporting() or torch.equal(survivors, previous):
            return order, survivors[:, 0] > 0
