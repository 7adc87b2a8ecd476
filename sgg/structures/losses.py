"""Loss terms that stay exact when a batch is split between processes or micro-batches."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

P = ParamSpec("P")
T = TypeVar("T")


class Mean(NamedTuple):
    """A numerator and a denominator. Both are summed over the whole batch before dividing."""

    total: Tensor
    rows: Tensor | float

    def times(self, weight: float) -> "Mean":
        """Return this term multiplied by `weight`."""
        return Mean(self.total * weight, self.rows)

    @property
    def value(self) -> Tensor:
        rows = torch.as_tensor(self.rows)
        return self.total / rows.where(rows > 0, 1)


LossDict = Mapping[str, Tensor | Mean]
"""Training minimises their sum. "name/anything" is logged as a part of "name"."""


def sum_losses(losses: LossDict) -> Tensor:
    """Return the scalar that training minimises."""
    return torch.stack([t.value if isinstance(t, Mean) else t for t in losses.values()]).sum()


def compute_cross_entropy(logits: Tensor, targets: Tensor, weight: Tensor | None = None) -> Mean:
    """Return the mean cross-entropy.

    Args:
        logits: [n, classes].
        targets: Class indices [n], or soft labels [n, classes].
        weight: [classes], for a weighted mean.
    """
    total = F.cross_entropy(logits.float(), targets, weight, reduction="sum")
    if weight is None:
        return Mean(total, len(logits))
    return Mean(total, (weight[targets] if targets.ndim == 1 else targets * weight).sum())


def full_precision(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` to run with autocast disabled, as boxes and counts need."""

    @wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return function(*arguments, **keywords)
        return function(*arguments, **keywords)

    return wrapper
