"""Visual relationship detection with language priors, of Lu et al. (ECCV 2016)."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import AppearanceEncoder, build_zero_linear


class VRD(sgg.PredicateHead):
    """A visual score of the union box, at least 1, times a language score of the two labels.

    Both are in log space here, and are trained by cross-entropy instead of the ranking losses.

    Args:
        glove: Word vectors, which are then frozen. Without them the embeddings are learned.
    """

    needs = ("union",)
    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": {"frequency_bias": False, "lr": 5e-3}}

    def __init__(
        self, spec: sgg.HeadSpec, embedding: sgg.Count = 100, glove: str | None = None
    ) -> None:
        super().__init__(spec)
        self.glove, class_count = glove, spec.num_predicates + 1
        self.words = nn.Embedding(spec.num_labels, embedding).requires_grad_(glove is None)
        self.language = build_zero_linear(embedding, 2 * class_count)  # subject and object terms
        self.visual = AppearanceEncoder(spec.region_dim, class_count, 0.2)

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        return sgg.glove_files(settings["glove"], settings["embedding"])

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        sgg.start_from_glove(self.words.weight, self.spec.vocabulary.objects, self.glove)

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> torch.Tensor:
        """Return logits [P, predicates + 1]."""
        language = torch.add(*pairs.ends(*self.language(self.words(entities.labels)).chunk(2, -1)))
        return language + F.softplus(torch.zeros_like(language) + self.visual(pairs.union))
