"""Long-tail debiasing of predicates, in the loss or at inference."""

import torch
from torch import Tensor
from torch.nn import functional as F

BETA = 0.9999  # of the effective number of samples
PSEUDO_COUNT = 10  # bounds the weight of a predicate with one or two training samples


def compute_class_weights(counts: Tensor, method: str) -> Tensor | None:
    """Return loss weights [predicates + 1] from training `counts` [predicates].

    The weights of predicates with a positive count average 1, and "no relation" has weight 1.
    """
    if method == "none":
        return None
    effective_counts = counts if method == "inverse" else (1 - BETA**counts) / (1 - BETA)
    weights = torch.where(counts > 0, 1 / effective_counts, 0)
    return F.pad(weights * (counts > 0).sum() / weights.sum(), (0, 1), value=1.0)


def adjust_probs(
    probs: Tensor, counts: Tensor, tau: float, mean_recall_weight: float = 0
) -> Tensor:
    """Shift `probs` [P, predicates] towards rare predicates, preserving the sum of each row.

    A true positive adds 1 / (all relations) to R, and 1 / (predicates x its count) to mR, so
    `recall_gains` favours the predicate that adds most to R + `mean_recall_weight` x mR.
    A predicate whose entry in `counts` [predicates] is 0 is treated as the most frequent.
    """
    if not (tau or mean_recall_weight):
        return probs
    positive_counts = counts.where(counts > 0, counts.max())
    recall_gains = 1 + mean_recall_weight * counts.mean() / (positive_counts + PSEUDO_COUNT)
    adjusted = probs * positive_counts.pow(-tau) * recall_gains
    return F.normalize(adjusted, 1, eps=1e-30) * probs.sum(1, keepdim=True)
