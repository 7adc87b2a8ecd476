"""Iterative message passing, of Xu et al. (CVPR 2017), and the IMP+ of the Motifs paper."""

from typing import Any, ClassVar

import torch
from torch import nn

import sgg
from sgg.baselines.layers import (
    AppearanceEncoder,
    BoxEncoder,
    build_mlp,
    build_zero_linear,
    refine_labels,
)

QUICK = {"epochs": 12, "batch_size": 4, "lr": 0.015, "weight_decay": 0.01, "frequency_bias": False}


class IMP(sgg.PredicateHead):
    """Nodes and edges are GRUs, which pass gated messages to each other in rounds.

    Args:
        places: Whether an edge receives the pair geometry, as in IMP+, or only the union box.
    """

    needs = ("features", "union")
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": QUICK}

    def __init__(
        self,
        spec: sgg.HeadSpec,
        hidden: sgg.Count = 64,
        rounds: sgg.Count = 2,
        places: bool = False,
        dropout: sgg.Fraction = 0.2,
    ) -> None:
        super().__init__(spec)
        self.rounds, self.places = rounds, places
        self.box = BoxEncoder(spec, hidden, dropout)
        self.place = build_mlp(spec.geometry_dim if places else 4, hidden, hidden)
        self.appearance = AppearanceEncoder(spec.region_dim, hidden, dropout)
        self.node_cell, self.edge_cell = nn.GRUCell(hidden, hidden), nn.GRUCell(hidden, hidden)
        # Four gates σ(w·[node, edge]): to and from the subject, and likewise the object.
        self.node_gates, self.edge_gates = nn.Linear(hidden, 4, bias=False), nn.Linear(hidden, 4)
        # A plain sum of the two node states would be symmetric in subject and object.
        self.as_object = nn.Linear(hidden, hidden, bias=False)
        self.correction = build_zero_linear(hidden, spec.num_labels + 1)
        self.out = nn.Linear(hidden, spec.num_predicates + 1)

    @sgg.full_precision
    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """Return logits [P, predicates + 1] and label logits [B, N, labels + 1]."""
        shape = entities.mask.shape
        geometry = pairs.geometry if self.places else sgg.enclosing(*pairs.ends(entities.boxes))
        nodes = self.node_cell(self.box(entities).flatten(0, 1))
        edges = self.edge_cell(self.place(geometry) + self.appearance(pairs.union))
        subjects, objects = pairs.flat_indices
        endpoints = torch.cat([subjects, objects])
        degree = endpoints.new_zeros(len(nodes)).index_add(0, endpoints, torch.ones_like(endpoints))
        for _ in range(self.rounds):
            padded_nodes = nodes.view(*shape, -1)
            subject, object = pairs.ends(padded_nodes, self.as_object(padded_nodes))
            node_logits = pairs.ends(*self.node_gates(padded_nodes).chunk(2, -1))
            gates = (torch.cat(node_logits, 1) + self.edge_gates(edges)).sigmoid().split(1, 1)
            messages = torch.zeros_like(nodes).index_add(0, subjects, gates[1] * edges)
            messages = messages.index_add(0, objects, gates[3] * edges)
            edges = self.edge_cell(gates[0] * subject + gates[2] * object, edges)
            nodes = self.node_cell(messages / degree.clamp(1)[:, None], nodes)
        label_logits, _ = refine_labels(entities, self.correction(nodes.view(*shape, -1)))
        return sgg.HeadOutput(self.out(edges), label_logits)


class IMPPlus(IMP):
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": QUICK | {"rounds": 3, "places": True}}
