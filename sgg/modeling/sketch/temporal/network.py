"""The two-level model as one sparse transition graph, and decoding on it.

A state is a slot, a class and a stroke-level state. The slot is empty, or holds the class and
state of a suspended symbol. Between two primitives a path passes through non-emitting nodes (a
symbol ends, a class is entered, the suspended symbol resumes), which keeps the graph sparse.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sgg.evaluation.kernel import compiled

CONTINUES, FOLLOWS, INTERRUPTS, RESUMES = range(4)  # how a primitive relates to the previous one
MAX_LOG_GAP = 30.0  # a term this far below the maximum does not change a floating-point sum


@dataclass
class Probabilities:
    """The parameters of the model, for C classes of S states."""

    first: np.ndarray  # [C] the class of the first symbol
    next: np.ndarray  # [C, C] the class of the next symbol
    entry: np.ndarray  # [C, S] the initial state
    transition: np.ndarray  # [C, S, S] the next state, given that the symbol does not end
    end: np.ndarray  # [C, S] that the symbol ends
    suspend: np.ndarray  # [C] that the symbol is suspended, given that it does not end
    interrupter: np.ndarray  # [C, C] the class that starts while one is suspended
    resume: np.ndarray  # [C] that the suspended symbol resumes when the interrupter ends


class _Edges(NamedTuple):
    """Sorted by target. The nodes are previous states, non-emitting nodes, and next states."""

    offsets: np.ndarray  # [nodes + 1] the first edge into each node
    sources: np.ndarray
    weights: np.ndarray
    types: np.ndarray  # all but CONTINUES need a pen lift

    @classmethod
    def from_pairs(
        cls, node_count: int, sources: np.ndarray, targets: np.ndarray, *columns: np.ndarray
    ) -> Self:
        order = targets.argsort(kind="stable")
        offsets = targets[order].searchsorted(np.arange(node_count + 1))
        return cls(offsets, sources[order], *(column[order] for column in columns))


@compiled
def _run_trellis(
    offsets: np.ndarray,
    sources: np.ndarray,
    weights: np.ndarray,
    types: np.ndarray,
    initial: np.ndarray,
    emissions: np.ndarray,
    pen_lifts: np.ndarray,
    sum_paths: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return log probabilities [T, states], and backpointers unless `sum_paths`.

    They are those of all paths to each state if `sum_paths`, and otherwise of the best path.
    """
    (length, slot_size), states, nodes = emissions.shape, len(initial), len(offsets) - 1
    scores, values = np.empty((length, states)), np.empty(nodes)
    backpointers = np.zeros((0 if sum_paths else length, nodes - states), np.int32)
    values[nodes - states :] = initial
    for time in range(length):
        for node in range(states, nodes if time else 0):
            best, total = -np.inf, 0.0
            for edge in range(offsets[node], offsets[node + 1]):
                value = values[sources[edge]] + weights[edge]
                if value > best and (pen_lifts[time - 1] or types[edge] == CONTINUES):
                    best = value
                    if not sum_paths:
                        backpointers[time, node - states] = edge
            for edge in range(
                offsets[node], offsets[node + 1] if sum_paths and best > -np.inf else 0
            ):
                gap = values[sources[edge]] + weights[edge] - best
                if gap > -MAX_LOG_GAP and (pen_lifts[time - 1] or types[edge] == CONTINUES):
                    total += np.exp(gap) if gap else 1.0
            values[node] = best + np.log(total) if total > 1 else best
        for slot in range(0, states, slot_size):
            for state in range(slot_size):
                value = values[nodes - states + slot + state]
                scores[time, slot + state] = value + emissions[time, state]
        values[:states] = scores[time]
    return scores, backpointers


class Network:
    """Its methods take log densities `emissions` [T, C, S], and a mask `pen_lifts` [T - 1]."""

    def __init__(self, probs: Probabilities) -> None:
        self.class_count, self.class_size = probs.entry.shape
        self.slot_size = self.class_count * self.class_size
        # The state that each non-empty slot holds.
        self._suspended = np.flatnonzero(probs.suspend.repeat(self.class_size))
        self.slot_count = 1 + len(self._suspended)
        self.state_count = self.slot_size * self.slot_count
        self.node_count = count = 2 * self.state_count + self.slot_count * (
            2 * self.class_count + 1
        )
        groups = [np.broadcast_arrays(*group) for group in self._generate_edges(probs)]
        columns = [np.concatenate([x.ravel() for x in c]) for c in zip(*groups, strict=True)]
        sources, targets, edge_probs, types = (column[columns[2] > 0] for column in columns)
        weights, last = np.log(edge_probs), count - 1
        self._forward = _Edges.from_pairs(count, sources, targets, weights, types)
        self._backward = _Edges.from_pairs(count, last - targets, last - sources, weights, types)
        self._initial, self._final = np.full((2, self.state_count), -np.inf)
        with np.errstate(divide="ignore"):  # the slot is empty at the start and at the end
            self._initial[: self.slot_size] = np.log(probs.first[:, None] * probs.entry).ravel()
            self._final[: self.slot_size] = np.log(probs.end).ravel()

    def _generate_edges(
        self, p: Probabilities
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
        """Yield sources, targets and probabilities, which broadcast together, and their type."""
        slots, states, classes = self.slot_count, self.state_count, self.class_count
        before = np.arange(states).reshape(slots, classes, self.class_size)
        after = before + self.node_count - states
        ended, entered = states + np.arange(2 * slots * classes).reshape(2, slots, -1)
        resumed = entered.max() + np.arange(1, slots)
        label, state = np.divmod(self._suspended, self.class_size)
        continues = np.tile(1 - p.end, (slots, 1, 1))
        suspends = continues[0] * p.suspend[:, None]
        continues[0] -= suspends

        yield before[..., None], after[:, :, None], continues[..., None] * p.transition, CONTINUES
        yield before, ended[..., None], p.end, FOLLOWS
        yield ended[0, :, None], entered[0], p.next, FOLLOWS
        yield entered[..., None], after, p.entry, FOLLOWS
        interrupts = suspends[label, state, None] * p.interrupter[label]
        yield self._suspended[:, None], entered[1:], interrupts, INTERRUPTS
        interrupts_again = (1 - p.resume[label, None]) * p.interrupter[label]
        yield ended[1:, :, None], entered[1:, None], interrupts_again[:, None], FOLLOWS
        yield ended[1:], resumed[:, None], p.resume[label, None], RESUMES
        yield resumed[:, None], after[0, label], p.transition[label, state], RESUMES

    def find_best_path(
        self, emissions: np.ndarray, pen_lifts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Viterbi: return each primitive's symbol [T] and class [T], and the log probability."""
        flat = np.ascontiguousarray(emissions.reshape(len(emissions), -1), np.float64)
        scores, backpointers = _run_trellis(*self._forward, self._initial, flat, pen_lifts, False)
        node = int((final_scores := scores[-1] + self._final).argmax())
        states, edge_types = [node], []
        for time in range(len(flat) - 1, 0, -1):
            node, edge_type = node + self.node_count - self.state_count, CONTINUES
            while node >= self.state_count:
                edge = backpointers.item(time, node - self.state_count)
                node = self._forward.sources.item(edge)
                edge_type = max(edge_type, self._forward.types.item(edge))
            states.append(node)
            edge_types.append(edge_type)
        symbols, count, suspended = [0], 0, 0
        for edge_type in reversed(edge_types):
            suspended = symbols[-1] if edge_type == INTERRUPTS else suspended
            count += edge_type in (FOLLOWS, INTERRUPTS)
            symbols.append({CONTINUES: symbols[-1], RESUMES: suspended}.get(edge_type, count))
        labels = np.array(states[::-1]) % self.slot_size // self.class_size
        return np.array(symbols), labels, float(final_scores.max())

    def compute_posteriors(
        self, emissions: np.ndarray, pen_lifts: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Forward-backward: return class probabilities [T, C], and the log likelihood."""
        flat = np.ascontiguousarray(emissions.reshape(len(emissions), -1), np.float64)
        forward = _run_trellis(*self._forward, self._initial, flat, pen_lifts, True)[0]
        reversed_inputs = (np.flip(array).copy() for array in (self._final, flat, pen_lifts))
        backward = np.flip(_run_trellis(*self._backward, *reversed_inputs, True)[0])
        total = float(np.logaddexp.reduce(forward[-1] + self._final))
        joint = (forward + backward).reshape(len(flat), -1, self.slot_size) - flat[:, None] - total
        return np.exp(joint).sum(1).reshape(emissions.shape).sum(2), total
