"""The total direct effect (TDE), of Tang et al. (CVPR 2020)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import sgg
from sgg.baselines.layers import build_mlp

MIN_MOMENTUM = 0.0005


class RunningMean(nn.Module):
    """A cumulative average at first, so that a short run is unbiased; later an exponential one."""

    mean: Tensor
    batches: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("batches", torch.zeros(()))

    @torch.no_grad()
    def add_batch(self, total: Tensor, row_count: Tensor) -> None:
        """Update the mean with `total` [dim], the sum of `row_count` rows, which may be 0."""
        self.batches += row_count > 0
        momentum = (1 / self.batches.clamp(min=1)).clamp(min=MIN_MOMENTUM) * (row_count > 0)
        self.mean.lerp_(total.float() / row_count.clamp(min=1), momentum)


class DirectEffect(nn.Module):
    """A separately supervised context branch, minus its counterfactual output for mean features.

    The paper's union and frequency branches cancel in that difference, so they are omitted.
    """

    def __init__(self, spec: sgg.HeadSpec, hidden: int, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.place = nn.Sequential(build_mlp(spec.geometry_dim, hidden, hidden), nn.Sigmoid())
        self.out = nn.Linear(hidden, spec.num_predicates + 1)
        self.average_box, self.average_place = RunningMean(hidden), RunningMean(hidden)

    def compute_loss(self, boxes: Tensor, fused: Tensor, pairs: sgg.Pairs) -> sgg.Mean:
        """Update the running means. `fused` [P, hidden] is computed from `boxes` [B, N, hidden]."""
        assert pairs.targets is not None
        mask, gates = pairs.entities.mask, self.place(pairs.geometry)
        self.average_box.add_batch(boxes.float().where(mask[..., None], 0).sum((0, 1)), mask.sum())
        self.average_place.add_batch(gates.float().sum(0), pairs.image.new_full((), len(pairs)))
        logits = self.out(fused * gates).float()
        targets = pairs.targets / mask.sum(1, keepdim=True)[pairs.image]  # as `loss_per=image`
        return sgg.Mean(F.cross_entropy(logits, targets, reduction="sum"), len(mask))

    def forward(self, fused: Tensor, fused_means: Tensor, pairs: sgg.Pairs) -> Tensor:
        """Return effects [P, predicates] from the features [P, hidden] of actual and mean boxes."""
        counterfactual = self.out(fused_means * self.average_place.mean)
        factual = self.out(fused * self.place(pairs.geometry))
        return (factual - self.strength * counterfactual)[:, :-1]
