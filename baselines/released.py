"""What the `released` forms of the heads built on Scene-Graph-Benchmark share."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.sgb import features
from sgg.baselines.sgb.context import compute_soft_labels, decode_labels

PAPER_PRESET = sgg.SGB_RECIPE | {"released": True, "hidden": 512}
MILESTONE_PRESET = PAPER_PRESET | {"decay": "milestones", "validate_every": None}


class DualFormHead(sgg.PredicateHead):
    """A head with a small form on cached features, and the authors' form if `released` is set."""

    needs = ("features", "union")
    detectors: ClassVar[dict[str, str]] = {"paper": "sgb-rcnn"}

    def __init__(self, spec: sgg.HeadSpec, released: bool, glove: str | None) -> None:
        super().__init__(spec)
        self.released, self.glove = released, glove

    @classmethod
    def needs_with(cls, settings: dict[str, Any]) -> tuple[str, ...]:
        return features.NEEDS if settings.get("released") else cls.needs

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        return sgg.glove_files(settings["glove"], settings["embedding"])

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        if self.released:
            features.initialize_from_detector(self, detector)
        for module in self.modules():
            if isinstance(module, LabelEmbedding):
                sgg.start_from_glove(module.weight, self.spec.vocabulary.objects, self.glove)


class LabelEmbedding(nn.Embedding):
    """An embedding whose leading rows are initialised from GloVe vectors of the object classes."""


class BoxInputs(nn.Module):
    """Concatenates each box's RoI features, its soft label embedding and its position embedding.

    Args:
        position: Maps entities to [B, N, `features.POSITION_DIM`]; by default that of Motifs.
    """

    def __init__(
        self, spec: sgg.HeadSpec, embedding: int, appearance: int, position: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.appearance = features.BoxFeatures(spec, appearance)
        self.label = LabelEmbedding(spec.num_labels + 1, embedding)
        self.position = position or features.PositionFeatures()
        self.dims = [self.appearance.output_dim, embedding, features.POSITION_DIM]
        self.output_dim = sum(self.dims)
        self.visual_dim = self.dims[0] or self.output_dim  # without images, all inputs substitute

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, output_dim]. Splitting it by `dims` gives the three parts."""
        label = compute_soft_labels(entities, self.label.num_embeddings - 1) @ self.label.weight
        return torch.cat([self.appearance(entities), label, self.position(entities)], -1)


def build_xavier_linear(input_dim: int, output_dim: int) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_role_layer(hidden: int, role_dim: int) -> nn.Linear:
    """Return the layer that maps an edge context to the subject and object vectors."""
    layer = nn.Linear(hidden, 2 * role_dim)
    nn.init.normal_(layer.weight, std=10 / hidden**0.5)
    nn.init.zeros_(layer.bias)
    return layer


def gather_roles(roles: Tensor, pairs: sgg.Pairs) -> tuple[Tensor, Tensor]:
    """Return the subjects' and the objects' vectors [P, D] from `roles` [B, N, 2D]."""
    return pairs.ends(*(role.contiguous() for role in roles.chunk(2, -1)))


def predict_labels(entities: sgg.Entities, logits: Tensor | None) -> Tensor:
    """Return labels [B, N] from `logits` [B, N, labels + 1], without teacher forcing."""
    if logits is None or entities.labels_given:
        return entities.labels
    if entities.target_labels is not None:
        return logits[..., :-1].argmax(-1)
    return decode_labels(entities, logits)


def compute_branch_loss(logits: Tensor, targets: Tensor) -> sgg.Mean:
    """Return the cross-entropy of `logits` and `targets`, both [P, predicates + 1]."""
    return sgg.Mean(F.cross_entropy(logits.float(), targets, reduction="sum"), len(logits))


class ReleasedNetwork(nn.Module):
    """The authors' form of a context head. `forward` is that of a `PredicateHead`.

    Args:
        hidden: The dimension of both contexts.
        embedding: The dimension of the label embeddings.
        appearance: The dimension of the box and union features.
    """

    takes_bias = True

    def __init__(
        self, spec: sgg.HeadSpec, hidden: int, embedding: int, appearance: int, dropout: float
    ) -> None:
        super().__init__()
        self.spec, self.box = spec, BoxInputs(spec, embedding, appearance, self.build_position())
        self.union = features.UnionFeatures(spec, appearance)
        self.label = LabelEmbedding(spec.num_labels, embedding)
        self.build_layers(hidden, embedding, appearance, dropout)

    def build_position(self) -> nn.Module | None:
        """Return the `position` argument of `BoxInputs`."""
        return None

    def build_layers(self, hidden: int, embedding: int, appearance: int, dropout: float) -> None:
        """Create the remaining submodules."""
        raise NotImplementedError

    def fit_statistics(self, train: sgg.Split) -> None:
        """Initialise the weights that depend on the training split."""

    def build_edge_inputs(self, inputs: Tensor, context: Tensor, labels: Tensor) -> Tensor:
        """Concatenate the RoI features in `inputs`, `context` and the embedding of `labels`."""
        return torch.cat([inputs[..., : self.box.dims[0]], context, self.label(labels)], -1)
