"""VTransE, of Zhang et al. (CVPR 2017), in Tang's form: a predicate is a translation."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import sgg
from sgg.baselines.context import QUICK_PRESET, ContextHead
from sgg.baselines.layers import build_mlp
from sgg.baselines.released import (
    PAPER_PRESET,
    ReleasedNetwork,
    build_role_layer,
    build_xavier_linear,
    compute_branch_loss,
    gather_roles,
    predict_labels,
)
from sgg.baselines.sgb.features import PAIR_BOXES_DIM, compute_pair_boxes


class ReleasedVTransE(ReleasedNetwork):
    """Logits = Linear((S - O) ⊙ geometry) + Linear(union) + bias. Each term also has a loss."""

    takes_bias = False

    def build_layers(self, hidden: int, embedding: int, appearance: int, dropout: float) -> None:
        self.classifier = nn.Linear(self.box.output_dim, self.spec.num_labels + 1)
        self.edge_input = nn.Linear(self.box.output_dim, hidden)
        self.roles = build_role_layer(hidden, appearance)
        self.geometry = nn.Sequential(
            build_xavier_linear(PAIR_BOXES_DIM, hidden),
            nn.ReLU(),
            build_xavier_linear(hidden, appearance),
            nn.ReLU(),
        )
        self.context_out = nn.Linear(appearance, self.spec.num_predicates + 1, bias=False)
        self.visual_out = build_xavier_linear(appearance, self.spec.num_predicates + 1)
        self.bias = sgg.TrainedBias(self.spec.num_labels, self.spec.num_predicates)

    def fit_statistics(self, train: sgg.Split) -> None:
        self.bias.fit_counts(train, self.spec.vocabulary)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        inputs = self.box(entities)
        labels = predict_labels(entities, label_logits := self.classifier(inputs))
        positions = inputs.split(self.box.dims, -1)[2]
        states = self.edge_input(self.build_edge_inputs(inputs, positions, labels)).relu()
        translations = torch.sub(*gather_roles(self.roles(states), pairs))
        branches = {
            "context": self.context_out(translations * self.geometry(compute_pair_boxes(pairs))),
            "visual": self.visual_out(self.union(pairs)),
            "frequency": self.bias(labels, pairs, None),
        }
        logits = torch.stack([term.float() for term in branches.values()]).sum(0)
        output = sgg.HeadOutput(logits, label_logits, labels=labels)
        if (targets := pairs.targets) is not None:
            output.losses = {name: compute_branch_loss(v, targets) for name, v in branches.items()}
        return output


class VTransE(ContextHead):
    released_network = ReleasedVTransE
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": QUICK_PRESET, "paper": PAPER_PRESET}

    @classmethod
    def find_unused_settings(cls, settings: dict[str, Any]) -> dict[str, str]:
        unused = super().find_unused_settings(settings)
        names = "dropout", "frequency_bias", "bias_weight", "bias_smoothing", "trained_bias"
        return unused | dict.fromkeys(names if settings["released"] else (), "released=true")

    def build_layers(self, hidden: int, dropout: float) -> None:
        self.place = build_mlp(self.spec.geometry_dim, hidden, hidden)
        self.embed = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout(dropout))

    def encode_objects(self, boxes: Tensor, structure: Tensor) -> Tensor:
        return boxes

    def encode_edges(self, states: Tensor, structure: Tensor) -> Tensor:
        return self.embed(states)

    def fuse_endpoints(self, subject: Tensor, object: Tensor) -> Tensor:
        return subject - object

    def classify_pairs(self, fused: Tensor, pairs: sgg.Pairs) -> Tensor:
        return self.out(fused * self.place(pairs.geometry)) + self.second_out(self.pair(pairs))
