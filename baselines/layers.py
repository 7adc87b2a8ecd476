"""Layers that several heads share: box and pair encoders, and label refinement."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg

MIN_PROBABILITY = 1e-6
BOTTLENECK_DIM = 32  # with more, a head overfits a dataset of a few hundred images


def build_mlp(input_dim: int, hidden: int, output_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, hidden), nn.ReLU(), nn.Linear(hidden, output_dim))


def build_zero_linear(input_dim: int, output_dim: int) -> nn.Linear:
    """Return a zero-initialised layer, so that training starts from the prior that it adds to."""
    layer = nn.Linear(input_dim, output_dim)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class AppearanceEncoder(nn.Module):
    """A bottleneck MLP over visual features."""

    def __init__(self, input_dim: int, dim: int, dropout: float) -> None:
        super().__init__()
        self.layers = None
        if input_dim:
            down, up = nn.Linear(input_dim, BOTTLENECK_DIM), nn.Linear(BOTTLENECK_DIM, dim, False)
            self.layers = nn.Sequential(nn.Dropout(dropout), down, nn.Tanh(), up)

    def forward(self, features: Tensor) -> Tensor | float:
        """Map [..., input_dim] to [..., dim]. Return 0 if `input_dim` is 0, without images."""
        return self.layers(features) if self.layers else 0.0


class BoxEncoder(nn.Module):
    def __init__(self, spec: sgg.HeadSpec, dim: int, dropout: float) -> None:
        super().__init__()
        self.label = nn.Parameter(torch.randn(spec.num_labels, dim) / 2)
        self.place = build_mlp(spec.box_geometry_dim, dim, dim)
        self.appearance = AppearanceEncoder(spec.feature_dim, dim, dropout)

    def forward(self, entities: sgg.Entities) -> Tensor:
        """Return [B, N, dim] from each box's label distribution, geometry and appearance."""
        label = F.normalize(entities.label_probs, 1, -1) @ self.label
        return label + self.place(entities.geometry) + self.appearance(entities.features)


class PairEncoder(nn.Module):
    def __init__(self, spec: sgg.HeadSpec, dim: int, dropout: float) -> None:
        super().__init__()
        self.place = build_mlp(spec.geometry_dim, dim, dim)
        self.appearance = AppearanceEncoder(spec.region_dim, dim, dropout)

    def forward(self, pairs: sgg.Pairs) -> Tensor:
        """Return [P, dim] from the union box's appearance, and geometry instead of box masks."""
        return self.place(pairs.geometry) + self.appearance(pairs.union)


def to_attention_mask(mask: Tensor) -> Tensor:
    """Return `mask` [B, N] with its first column set, since attention over no key is NaN."""
    return F.pad(mask[:, 1:], (1, 0), value=True)


def compute_log_prior(probs: Tensor) -> Tensor:
    """Return log probabilities [..., labels + 1] from `probs` [..., labels]; background is last."""
    return torch.cat([probs, 1 - probs.sum(-1, keepdim=True)], -1).clamp(MIN_PROBABILITY).log()


def apply_objectness(logits: Tensor, prior: Tensor) -> Tensor:
    """Rescale the foreground of `logits` [..., labels + 1] to the detector's objectness in `prior`.

    Only the background logit can then change the objectness; ground-truth boxes do not train it.
    """
    foreground = logits[..., :-1].log_softmax(-1) + prior[..., :-1].logsumexp(-1, keepdim=True)
    return torch.cat([foreground, logits[..., -1:]], -1)


def select_labels(logits: Tensor, targets: Tensor | None) -> Tensor:
    """Return the foreground argmax of `logits` [..., labels + 1], or else foreground `targets`."""
    labels = logits[..., :-1].argmax(-1)
    return labels if targets is None else labels.where(targets == logits.shape[-1] - 1, targets)


def refine_labels(entities: sgg.Entities, correction: Tensor) -> tuple[Tensor | None, Tensor]:
    """Add `correction` [B, N, labels + 1] to the detector's logits.

    Returns:
        The label logits, or None in PredCls; and the labels [B, N] for the head's later layers.
    """
    if entities.labels_given:
        return None, entities.labels
    prior = compute_log_prior(entities.label_probs)
    logits = apply_objectness(prior + correction, prior)
    return logits, select_labels(logits, entities.target_labels)


def compute_relatedness_loss(logits: Tensor, targets: Tensor) -> sgg.Mean:
    """Return the binary cross-entropy of `logits` [P] and `targets` [P]."""
    total = F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="sum")
    return sgg.Mean(total, len(logits))
