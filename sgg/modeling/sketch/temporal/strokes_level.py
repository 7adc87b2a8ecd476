"""The stroke level: for each class, a hidden Markov model with mixtures of diagonal Gaussians."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PSEUDO_COUNT = 0.1


class StrokeLevel(nn.Module):
    """C HMMs of S states, each with K components over observations of D dimensions."""

    entry: Tensor  # [C, S] initial probabilities
    move: Tensor  # [C, S, S + 1] transition probabilities; the last column ends the symbol
    shares: Tensor  # [C, S, K] mixture weights
    means: Tensor  # [C, S, K, D]
    variances: Tensor  # [C, S, K, D]

    def __init__(
        self, classes: int, states: int, components: int, dim: int, min_variance: float
    ) -> None:
        super().__init__()
        self.min_variance, shape = min_variance, (classes, states, components)
        sizes = {"entry": (classes, states), "move": (classes, states, states + 1), "shares": shape}
        for name, size in sizes.items():
            self.register_buffer(name, torch.full(size, 1 / size[-1]))
        self.register_buffer("means", torch.zeros(*shape, dim))
        self.register_buffer("variances", torch.ones(*shape, dim))

    def score_components(self, observations: Tensor, label: int | slice = slice(None)) -> Tensor:
        """Return [T, ..., S, K] each component's log weighted density of `observations` [T, D]."""
        means, precisions = self.means[label], 1 / self.variances[label]
        constant = (means**2 * precisions - precisions.log() + math.log(2 * math.pi)).sum(-1)
        quadratic = torch.inner(observations**2, precisions)
        linear = torch.inner(observations, means * precisions)
        return self.shares[label].log() - (constant + (quadratic - 2 * linear)) / 2

    def fit(self, label: int, symbols: Sequence[Tensor], iteration_count: int) -> list[float]:
        """Run Baum-Welch on the `symbols` of one class, each [length, D].

        The states start as equal segments of a symbol, and the last is reserved for symbols of
        one primitive. Returns the log likelihood at each iteration.
        """
        observations, (states, components) = torch.cat(list(symbols)), self.shares.shape[1:]
        indices_by_length, initial_states = defaultdict(list), list[float]()
        for length in map(len, symbols):
            indices_by_length[length].append(torch.arange(length) + len(initial_states))
            segments = torch.linspace(0, max(states - 2, 0), length).round().tolist()
            initial_states += [states - 1] if length == 1 else segments
        groups = [torch.stack(rows).to(observations.device) for rows in indices_by_length.values()]
        initial_components = torch.randint(components, [len(observations)])
        assignments = torch.tensor(initial_states).long() * components + initial_components
        weights = F.one_hot(assignments, states * components).to(observations)
        self._fit_mixtures(label, observations, weights)
        history = []
        for _ in range(iteration_count):
            # The gradient of the log likelihood for a log probability is its expected count.
            scores = self.score_components(observations, label)
            log_probs = [self.entry[label].log(), self.move[label].log(), scores]
            with torch.enable_grad():
                entry, transitions, scores = (value.requires_grad_() for value in log_probs)
                emissions = scores.logsumexp(-1)
                total = torch.cat(
                    [compute_log_likelihood(entry, transitions, emissions[rows]) for rows in groups]
                ).sum()
                entry_counts, transition_counts, weights = torch.autograd.grad(total, log_probs)
            self.entry[label] = F.normalize(entry_counts + PSEUDO_COUNT, 1, -1)
            self.move[label] = F.normalize(transition_counts + PSEUDO_COUNT, 1, -1)
            self._fit_mixtures(label, observations, weights.flatten(1))
            history.append(float(total.detach()))
        return history

    def _fit_mixtures(self, label: int, observations: Tensor, weights: Tensor) -> None:
        """Every component also gets a pseudo-count of the whole class, so that none is empty."""
        weights = weights + PSEUDO_COUNT / len(observations)
        counts, shape = weights.sum(0)[:, None], self.means.shape[1:]
        means = weights.T @ observations / counts
        variances = weights.T @ observations**2 / counts - means**2
        self.means[label] = means.view(shape)
        self.variances[label] = variances.clamp(self.min_variance).view(shape)
        self.shares[label] = F.normalize(counts.view(shape[:2]), 1, -1)


def compute_log_likelihood(entry: Tensor, transitions: Tensor, emissions: Tensor) -> Tensor:
    """Return [symbols] by the forward algorithm.

    The arguments are log probabilities: [S], [S, S + 1] and [symbols, length, S].
    """
    first, *rest = emissions.unbind(1)
    scores = entry + first
    for emission in rest:
        scores = (scores[..., None] + transitions[:, :-1]).logsumexp(1) + emission
    return (scores + transitions[:, -1]).logsumexp(1)
