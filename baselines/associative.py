"""Pixels to graphs by associative embedding, of Newell and Deng (NeurIPS 2017).

Relations are detected in the cells of the detector's feature map, not between enumerated pairs.
Each predicts a subject tag and an object tag, and is linked to the boxes with the nearest tags.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import BoxEncoder, build_mlp, to_attention_mask

TAG_DIM, SLOTS, PUSH_MARGIN, MAX_RELATIONS = 8, 6, 8.0, 200
EMPTY_SLOT_WEIGHT, TAG_WEIGHT = 0.02, 0.05


class AssociativeEmbedding(sgg.RelationModel):
    """The detector's boxes are rasterised into the map, as the paper's ground-truth boxes are."""

    needs = ("features", "feature_map")
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": {"epochs": 12}}

    def __init__(
        self, spec: sgg.HeadSpec, hidden: sgg.Count = 128, dropout: sgg.Fraction = 0.1
    ) -> None:
        super().__init__(spec)
        self.box = BoxEncoder(spec, hidden, 2 * dropout)
        self.tag = build_mlp(hidden, hidden, TAG_DIM)
        self.cell = nn.Sequential(nn.Dropout(dropout), nn.Linear(spec.map_dim, hidden))
        self.place, self.paint = build_mlp(2, hidden, hidden), nn.Linear(hidden, hidden)
        self.layer = nn.TransformerDecoderLayer(hidden, 1, hidden, dropout, batch_first=True)
        self.predicates = nn.Linear(hidden, SLOTS * (spec.num_predicates + 1))
        self.ends = build_mlp(hidden, hidden, SLOTS * 2 * TAG_DIM)

    def get_stage_schedules(self, task: sgg.Task, schedule: Any) -> list[tuple[sgg.Task, Any]]:
        return [(sgg.Task.SGCLS if task is sgg.Task.SGDET else task, schedule)]

    def _run_network(self, entities: sgg.Entities) -> tuple[Tensor, Tensor, Tensor]:
        """Return box tags [B, N, D], logits [B, T, SLOTS, C] and slot tags [B, T, SLOTS, 2, D]."""
        grid, boxes = entities.feature_map, self.box(entities)
        assert grid
        points, corners = grid.centres[:, :, None], entities.boxes[:, None]
        is_inside = ((points >= corners[..., :2]) & (points <= corners[..., 2:])).all(-1)
        box_map = F.normalize(is_inside * entities.scores[:, None], 1, -1) @ self.paint(boxes)
        cells = self.layer(
            self.cell(grid.features) + self.place(grid.centres * 4 - 2) + box_map,
            boxes,
            tgt_key_padding_mask=~grid.mask,
            memory_key_padding_mask=~to_attention_mask(entities.mask),
        )
        logits = self.predicates(cells).float().unflatten(2, (SLOTS, -1))
        slot_tags = self.ends(cells).float().unflatten(2, (SLOTS, 2, TAG_DIM))
        return self.tag(boxes).float(), logits, slot_tags

    def losses(self, entities: sgg.Entities, truth: sgg.Truth) -> dict[str, sgg.Mean]:
        (tags, logits, slot_tags), grid = self._run_network(entities), entities.feature_map
        assert grid
        relations, inverse = np.unique(truth.relation_array, axis=0, return_inverse=True)
        active_counts = np.bincount(inverse.ravel()[~truth.ignored_array], minlength=len(relations))
        columns = torch.from_numpy(np.vstack([relations.T, active_counts]))
        image, subject, object, predicate, active_count = columns.to(tags.device, non_blocking=True)
        corners = truth.boxes[image, subject] + truth.boxes[image, object]
        midpoints = (corners[:, :2] + corners[:, 2:]) / 4
        offsets = (grid.centres[image] - midpoints[:, None]).square().sum(-1)
        cell = offsets.where(grid.mask[image], torch.inf).argmin(1)
        target_tags = torch.stack([tags[image, subject], tags[image, object]], 1)
        pull = (slot_tags[image, cell] - target_tags[:, None]).square().sum((2, 3))  # [M, SLOTS]
        log_probs = logits[image, cell].log_softmax(-1).take_along_dim(predicate[:, None, None], 2)
        costs = TAG_WEIGHT * pull - log_probs[..., 0]
        matched, slots = _match_slots(costs, image * grid.mask.shape[1] + cell)

        background = logits.shape[-1] - 1
        targets = torch.full(logits.shape[:3], background, device=logits.device)
        targets[image[matched], cell[matched], slots] = predicate.where(active_count > 0, -1)[
            matched
        ]
        targets = targets.where(grid.mask[..., None], -1).flatten()
        weight = F.pad(logits.new_ones(background), (0, 1), value=EMPTY_SLOT_WEIGHT)
        total = F.cross_entropy(
            logits.flatten(0, 2), targets, weight, ignore_index=-1, reduction="sum"
        )
        distances = (torch.sub(*sgg.Pairs.all(entities).ends(tags)).square().sum(1) + 1e-6).sqrt()
        return {
            "predicate": sgg.Mean(total, (weight[targets] * (targets >= 0)).sum()),
            "pull": sgg.Mean(TAG_WEIGHT * pull[matched, slots].sum(), len(matched)),
            "push": sgg.Mean((PUSH_MARGIN - distances).relu().sum(), len(distances)),
        }

    def predict(self, entities: sgg.Entities) -> sgg.Relations:
        (tags, logits, slot_tags), grid = self._run_network(entities), entities.feature_map
        assert grid
        probs = (logits.softmax(-1)[..., :-1] * grid.mask[..., None, None]).flatten(1, 2)
        slots = probs.amax(-1).argsort(dim=1, descending=True, stable=True)[:, :MAX_RELATIONS]
        image = torch.arange(len(slots), device=slots.device)[:, None].expand_as(slots)
        offsets = slot_tags.flatten(1, 2)[image, slots][..., None, :] - tags[:, None, None]
        distances = offsets.square().sum(-1).where(entities.mask[:, None, None], torch.inf)
        (subject, object), scores = distances.argmin(-1).unbind(-1), probs[image, slots]
        mask = (subject != object) & scores.any(-1)
        # The first slot of each pair takes the maximum score of all slots with that pair.
        keys = (subject * tags.shape[1] + object).where(mask, -1)
        first_slots = (keys[:, :, None] == keys[:, None]).byte().argmax(2)
        scores = scores.scatter_reduce(1, first_slots[..., None].expand_as(scores), scores, "amax")
        mask &= first_slots == torch.arange(slots.shape[1], device=slots.device)
        pairs = sgg.Pairs(image.flatten(), subject.flatten(), object.flatten(), entities)
        return sgg.Relations(pairs, scores.flatten(0, 1), mask=mask.flatten())


def _match_slots(costs: Tensor, cells: Tensor) -> tuple[Tensor, ...]:
    """Return the indices of the matched relations, and their slots.

    Each relation takes a slot in its entry of `cells` [M], by `costs` [M, SLOTS]. A cell with more
    than `SLOTS` relations leaves some unmatched.
    """
    # One transfer; float32 holds cell indices up to 2**24 exactly.
    table = torch.column_stack([costs.detach().nan_to_num(0, 0, 0), cells]).cpu().double()
    count, weights, cells = len(costs), 1 + table[:, :-1], table[:, -1]
    # Each relation has an extra "unmatched" column, which costs more than all others together.
    weights = F.pad(weights, (0, 1), value=1 + float(weights.sum()))
    slots = cells.unique(return_inverse=True)[1][:, None] * SLOTS + torch.arange(SLOTS)
    columns = torch.column_stack([slots, count * SLOTS + torch.arange(count)])
    offsets = torch.arange(count + 1) * (SLOTS + 1)
    arrays = tuple(tensor.flatten().numpy() for tensor in (weights, columns.int(), offsets.int()))
    graph = csr_array(arrays, shape=(count, count * (SLOTS + 1)))
    rows, columns = map(torch.from_numpy, min_weight_full_bipartite_matching(graph))
    matches = torch.stack([rows, columns % SLOTS])[:, columns < count * SLOTS]
    return matches.long().to(costs.device, non_blocking=True).unbind()
