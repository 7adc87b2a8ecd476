"""The prototype-based embedding network, PE-Net, of Zheng et al. (CVPR 2023)."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import (
    BoxEncoder,
    PairEncoder,
    build_mlp,
    build_zero_linear,
    refine_labels,
)
from sgg.baselines.released import (
    MILESTONE_PRESET,
    BoxInputs,
    DualFormHead,
    LabelEmbedding,
    predict_labels,
)
from sgg.baselines.sgb.features import UnionFeatures

INITIAL_SCALE, PROTOTYPE_MARGIN, SAMPLE_MARGIN, HARD_NEGATIVES = 1 / 0.07, 7.0, 1.0, 10
PAPER_PRESET = MILESTONE_PRESET | {
    "hidden": 2048,
    "embedding": 300,
    "dropout": 0.2,
    "frequency_bias": False,
    "max_pairs": 512,
    "batch_size": 8,
    "lr": 0.008,
    "steps": 60_000,
    "milestones": [28_000, 48_000],
}


class _GatedFusion(nn.Module):
    """R(base + sign·σ(Linear[base, visual])⊙visual), where R(y) = LN(y + ReLU(Linear y))."""

    def __init__(self, dim: int, dropout: float, sign: int) -> None:
        super().__init__()
        self.sign, self.gate, self.norm = sign, nn.Linear(2 * dim, dim), nn.LayerNorm(dim)
        self.residual = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Dropout(dropout))

    def forward(self, base: Tensor, visual: Tensor) -> Tensor:
        """Fuse two tensors [..., dim] into one."""
        mixed = base + self.sign * self.gate(torch.cat([base, visual], -1)).sigmoid() * visual
        return self.norm(mixed + self.residual(mixed))


class PENet(DualFormHead):
    """Scores a pair by cosine similarity to prototypes, built from the predicates' word vectors.

    Args:
        glove: A GloVe text file, or a directory of them, to initialise the word vectors.
        released: Use the authors' form, with trainable RoI layers.
        appearance: The dimension of its box and union features.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {"epochs": 6, "frequency_bias": False},
        "paper": PAPER_PRESET,
    }

    def __init__(
        self,
        spec: sgg.HeadSpec,
        hidden: sgg.Count = 64,
        embedding: sgg.Count = 100,
        dropout: sgg.Fraction = 0.1,
        glove: str | None = None,
        released: bool = False,
        appearance: sgg.Count = 4096,
    ) -> None:
        super().__init__(spec, released, glove)
        self.label_words = LabelEmbedding(spec.num_labels, embedding)
        self.predicate_words = nn.Embedding(spec.num_predicates + 1, embedding)
        if released:
            self._build_released_layers(hidden, embedding, appearance, dropout)
        else:
            self._build_cached_layers(hidden, dropout)
        word_dim = math.ceil(hidden / 2) if released else hidden
        self.meanings = nn.ModuleList(build_mlp(embedding, word_dim, hidden) for _ in range(3))
        self.gates = nn.ModuleList(_GatedFusion(hidden, dropout, sign) for sign in (1, 1, -1))
        activation = nn.Sequential(nn.ReLU(), nn.Dropout(dropout)) if released else nn.ReLU()
        self.project = nn.Sequential(activation, build_mlp(hidden, hidden, 2 * hidden))
        self.log_scale = nn.Parameter(torch.tensor(INITIAL_SCALE).log())

    def _build_cached_layers(self, hidden: int, dropout: float) -> None:
        self.box: nn.Module = BoxEncoder(self.spec, hidden, 2 * dropout)
        self.pair: nn.Module = PairEncoder(self.spec, hidden, 2 * dropout)
        self.correction = build_zero_linear(hidden, self.spec.num_labels + 1)
        self.roles, self.shared = nn.Linear(hidden, 2 * hidden), build_mlp(hidden, hidden, hidden)

    def _build_released_layers(
        self, hidden: int, embedding: int, appearance: int, dropout: float
    ) -> None:
        self.box = box = BoxInputs(self.spec, embedding, appearance)
        union, label_dim = UnionFeatures(self.spec, appearance), math.ceil(hidden / 4)
        self.pair = nn.Sequential(union, build_mlp(appearance, hidden, hidden))
        self.classifier = nn.Sequential(
            nn.Linear(box.output_dim, label_dim), nn.Linear(label_dim, self.spec.num_labels + 1)
        )
        self.roles = nn.Linear(box.visual_dim, 2 * hidden)
        self.shared = build_mlp(hidden, 2 * hidden, hidden).insert(2, nn.Dropout(dropout))

    @classmethod
    def find_unused_settings(cls, settings: dict[str, Any]) -> dict[str, str]:
        return {} if settings["released"] else {"appearance": "released=false"}

    def prepare(self, train: sgg.Split, detector: sgg.Detector | None) -> None:
        super().prepare(train, detector)
        sgg.start_from_glove(
            self.predicate_words.weight, self.spec.vocabulary.predicates, self.glove
        )

    def forward(self, entities: sgg.Entities, pairs: sgg.Pairs) -> sgg.HeadOutput:
        """Return logits [P, predicates + 1], label logits and, in training, prototype losses."""
        boxes = self.box(entities)
        if self.released:
            label_logits: Tensor | None = self.classifier(boxes)
            labels = predict_labels(entities, label_logits)
            boxes = boxes[..., : self.roles.in_features]
        else:
            label_logits, labels = refine_labels(entities, self.correction(boxes))
        words, visual = self.label_words(labels), self.roles(boxes).chunk(2, -1)
        subject, object = pairs.ends(
            *(self.gates[n](self.meanings[n](words), self.shared(visual[n])) for n in (0, 1))
        )
        fused = (subject + object).relu() - (subject - object).square()
        embeddings = self.project(self.gates[2](fused, self.shared(self.pair(pairs)))).float()
        prototypes = self.project(self.meanings[2](self.predicate_words.weight)).float()
        logits = F.normalize(embeddings) @ F.normalize(prototypes).T * self.log_scale.exp()
        losses = {}
        if pairs.targets is not None:
            losses = compute_prototype_losses(embeddings, prototypes, pairs.targets, self.released)
        return sgg.HeadOutput(logits, label_logits, losses, labels if self.released else None)


@sgg.full_precision
def compute_prototype_losses(
    embeddings: Tensor, prototypes: Tensor, targets: Tensor, detach: bool = False
) -> dict[str, Tensor | sgg.Mean]:
    """Return losses that separate the prototypes, and pull each pair towards that of its target.

    Args:
        embeddings: [P, D].
        prototypes: [predicates + 1, D].
        targets: [P, predicates + 1].
        detach: Detach the second operand where prototypes are compared, as the authors do.
    """

    def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
        squared_norms = rows.square().sum(1, keepdim=True)
        return squared_norms - 2 * rows @ columns.T + columns.square().sum(1)

    count, normalized = len(prototypes), F.normalize(prototypes)
    others, unit_others = (p.detach() if detach else p for p in (prototypes, normalized))
    separations = compute_squared_distances(prototypes, others).topk(2, largest=False).values[:, 1]
    distances = compute_squared_distances(embeddings, prototypes)
    labels = targets.argmax(1, keepdim=True)
    negatives = distances.scatter(1, labels, torch.inf)
    negatives = negatives.topk(min(HARD_NEGATIVES, count - 1), largest=False).values
    hinge = (SAMPLE_MARGIN + distances.gather(1, labels)[:, 0] - negatives.mean(1)).relu()
    return {
        "likeness": (normalized @ unit_others.T).norm(dim=1).sum() / count**2,
        "apart": (PROTOTYPE_MARGIN - separations).relu().mean(),
        "nearest": sgg.Mean(hinge.sum(), len(embeddings)),
    }
