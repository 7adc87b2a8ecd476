"""A predicate head in one file: `sgg train examples/gated.py:Gated --data D --out RUN`."""

import torch
from torch import nn

import sgg


class Gated(sgg.PredicateHead):
    def __init__(self, spec: sgg.HeadSpec, hidden: int = 128):
        super().__init__(spec)
        self.subject = nn.Embedding(spec.num_labels, hidden)
        self.object = nn.Embedding(spec.num_labels, hidden)
        self.gate = nn.Linear(spec.geometry_dim, hidden)
        self.out = nn.Linear(hidden, spec.num_predicates + 1)  # last column: no relation

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> torch.Tensor:
        s = self.subject(entities.labels[pairs.image, pairs.subject])
        o = self.object(entities.labels[pairs.image, pairs.object])
        return self.out((s + o) * self.gate(pairs.geometry).sigmoid())
