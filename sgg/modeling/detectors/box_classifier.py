"""Classifies a given box, which a DETR cannot do by itself."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sgg.structures.boxes import BOX_GEOMETRY_DIM, compute_box_geometry

HIDDEN_DIM, DROPOUT = 256, 0.5


class BoxClassifier(nn.Module):
    """An MLP over a box's standardised features and its geometry."""

    mean: Tensor
    spread: Tensor  # the standard deviation

    def __init__(self, feature_dim: int, num_labels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("spread", torch.ones(feature_dim))
        self.appearance = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(feature_dim, HIDDEN_DIM))
        self.geometry = nn.Linear(BOX_GEOMETRY_DIM, HIDDEN_DIM)
        self.out = nn.Sequential(nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(HIDDEN_DIM, num_labels))

    def fit_statistics(self, batches: Iterable[Tensor]) -> None:
        """Estimate the mean and the standard deviation from features [n, feature_dim]."""
        count, sums = 0, self.mean.new_zeros(2, len(self.mean))
        for features in batches:
            count += len(features)
            sums += torch.stack([features.sum(0), features.square().sum(0)])
        mean, mean_square = sums / max(count, 1)
        self.mean.copy_(mean)
        self.spread.copy_(((mean_square - mean**2).clamp(min=0) + 0.01).sqrt())

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return logits [..., labels] from `features` [..., feature_dim] and `boxes` [..., 4]."""
        appearance = self.appearance((features - self.mean) / self.spread)
        return self.out(appearance + self.geometry(compute_box_geometry(boxes)))
