"""SGTR's generator of predicate nodes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sgg.modeling.base import HeadSpec
from sgg.modeling.sgtr.layers import DecoderLayer, EncoderLayer, compute_sine_embedding
from sgg.structures.boxes import from_cxcywh, get_centres
from sgg.structures.entities import FeatureMap, Queries
from sgg.structures.losses import full_precision

ROLES = ("subject", "object")
FOCAL_INITIAL_BIAS = -4.6  # every predicate starts at a probability of 0.01


@dataclass
class PredicateNodes:
    """The output for R queries. The axis of length 2 is the role: subject, object.

    In training, an axis of the L decoder rounds precedes B in every field.
    """

    logits: Tensor  # [B, R, predicates]; in the softmax form one more, for "no relation"
    centres: Tensor  # [2, B, R, 2] the predicted centre of each endpoint, 0 to 1
    label_logits: Tensor  # [2, B, R, labels + 1] of the indicators; the last is "no object"
    boxes: Tensor  # [2, B, R, 4] of the indicators, 0 to 1
    focal: bool = True


class IndicatorHead(nn.Module):
    """Predicts the class and box of a predicate's subject or object, as DETR's heads do."""

    def __init__(self, dim: int, num_labels: int) -> None:
        super().__init__()
        self.label = nn.Linear(dim, num_labels + 1)
        self.box = nn.Sequential(
            nn.Linear(dim, dim),
            nn.ReLU(),
            nn.Linear(dim, dim),
            nn.ReLU(),
            nn.Linear(dim, 4),
        )

    def copy_weights(self, label: nn.Linear, box: list[nn.Linear]) -> None:
        """Initialise from the DETR's classifier and box layers."""
        for layer, source in zip([self.label, *self.box[::2]], [label, *box], strict=True):
            layer.load_state_dict(source.state_dict())

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [..., labels + 1] and boxes [..., 4] from `states` [..., dim]."""
        return self.label(states), from_cxcywh(self.box(states).sigmoid())


class PredicateGenerator(nn.Module):
    """The predicate encoder, the compositional queries and the structural decoder."""

    def __init__(
        self,
        spec: HeadSpec,
        query_count: int,
        encoder_layers: int,
        rounds: int,
        head_count: int,
        ffn_dim: int,
        dropout: float,
        focal: bool,
    ) -> None:
        super().__init__()
        self.focal = focal
        dim = spec.map_dim
        layer_args = (dim, head_count, ffn_dim, dropout)
        self.encoder = nn.ModuleList(EncoderLayer(*layer_args) for _ in range(encoder_layers))
        self.encoder_norm = nn.LayerNorm(dim)

        self.tables = nn.Parameter(torch.randn(3, query_count, dim))  # subject, object, predicate
        self.entity_place = nn.Linear(dim, dim)
        self.initialiser = DecoderLayer(*layer_args)
        self.split = nn.Sequential(nn.LayerNorm(dim), nn.ReLU(), nn.Linear(dim, 3 * dim))

        self.predicate_layers, self.subject_layers, self.object_layers = (
            nn.ModuleList(DecoderLayer(*layer_args) for _ in range(rounds)) for _ in range(3)
        )
        self.predicate_norm, self.indicator_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.fuse_subject, self.fuse_object = nn.Linear(dim, dim), nn.Linear(dim, dim)

        self.predicate_head = nn.Linear(dim, spec.num_predicates + (not focal))
        if focal:
            nn.init.constant_(self.predicate_head.bias, FOCAL_INITIAL_BIAS)
        self.centre_head = nn.Linear(dim, 4)
        self.subject_head, self.object_head = (IndicatorHead(dim, spec.num_labels) for _ in ROLES)

    def forward(
        self, image: FeatureMap, nodes: Queries, all_rounds: bool = False
    ) -> PredicateNodes:
        """Return the output of the last decoder round, or with `all_rounds` that of each.

        Args:
            image: The DETR encoder's features [B, T, dim].
            nodes: The DETR decoder's Q entity nodes.
        """
        tokens, bias = image.features, image.attention_bias
        for layer in self.encoder:
            tokens = layer(tokens, image.positions, bias)
        tokens = self.encoder_norm(tokens)
        image_memory = (tokens + image.positions, tokens)
        entity_memory = (nodes.features, nodes.features)

        subject_table, object_table, predicate_table = self.tables
        positions = compute_sine_embedding(get_centres(nodes.boxes), tokens.shape[-1])
        keys = nodes.features + self.entity_place(positions)
        queries = self.initialiser(predicate_table.expand(len(tokens), -1, -1), 0, (keys, keys))
        subject, object, predicate = self.split(queries).chunk(3, -1)

        rounds = []
        for predicate_layer, subject_layer, object_layer in zip(
            self.predicate_layers, self.subject_layers, self.object_layers, strict=True
        ):
            predicate = predicate_layer(predicate, predicate_table, image_memory, bias)
            subject = self.indicator_norm(subject_layer(subject, subject_table, entity_memory))
            object = self.indicator_norm(object_layer(object, object_table, entity_memory))
            fused = self.fuse_subject(subject) + self.fuse_object(object)
            predicate = self.predicate_norm(predicate) + fused.relu()
            rounds.append((subject, object, predicate))
        states = map(torch.stack, zip(*rounds, strict=True)) if all_rounds else rounds[-1]
        return self._apply_heads(*states)

    @full_precision
    def _apply_heads(self, subject: Tensor, object: Tensor, predicate: Tensor) -> PredicateNodes:
        indicators = self.subject_head(subject.float()), self.object_head(object.float())
        label_logits, boxes = map(torch.stack, zip(*indicators, strict=True))
        centres = torch.stack(self.centre_head(predicate.float()).sigmoid().chunk(2, -1))
        logits = self.predicate_head(predicate.float())
        return PredicateNodes(logits, centres, label_logits, boxes, self.focal)
