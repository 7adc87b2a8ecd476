"""The order in which training visits a dataset."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from sgg.structures.batch import SampleIndex

BATCHES_PER_GROUP = 8
SEQUENTIAL_BATCH_SIZE = 16


def group_indices(indices: Sequence[SampleIndex]) -> list[Sequence[SampleIndex]]:
    """Return consecutive batches, for a pass without gradients."""
    starts = range(0, len(indices), SEQUENTIAL_BATCH_SIZE)
    return [indices[start : start + SEQUENTIAL_BATCH_SIZE] for start in starts]


@dataclass(frozen=True)
class BatchSampler:
    """Seeded batches over any number of epochs, independent of workers and processes.

    Attributes:
        sizes: [items] a sort key. Within each group of batches, similar items share a batch,
            which reduces padding.
        batch_size: Items in a batch, over all processes.
        seed: With `stage_name` and the epoch, it seeds the order and each sample.
        repeat_factors: [items] how often each is sampled in an epoch, if not once.
    """

    sizes: np.ndarray
    batch_size: int
    seed: int = 0
    stage_name: str = ""
    repeat_factors: np.ndarray | None = None

    @property
    def steps_per_epoch(self) -> int:
        factors = self.repeat_factors
        sample_count = len(self.sizes) if factors is None else round(factors.sum())
        return math.ceil(sample_count / self.batch_size)

    def iterate_batches(self, first_step: int = 0) -> Iterator[list[SampleIndex]]:
        """Yield the batches from `first_step` on, exactly as an uninterrupted run receives them."""
        first_epoch, skipped_steps = divmod(first_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            rng = np.random.default_rng([self.seed, zlib.crc32(self.stage_name.encode()), epoch])
            order = rng.permutation(len(self.sizes))
            if self.repeat_factors is not None:  # systematic sampling keeps the epoch's length
                ends, total = self.repeat_factors[order].cumsum(), round(self.repeat_factors.sum())
                points = (np.arange(total) + rng.random()) * ends[-1] / total
                order = rng.permutation(order[ends.searchsorted(points).clip(max=len(ends) - 1)])
            groups = np.arange(len(order)) // (self.batch_size * BATCHES_PER_GROUP)
            order = order[np.lexsort((self.sizes[order], groups))]
            seeds = rng.integers(2**62, size=len(order))
            for start in rng.permutation(np.arange(0, len(order), self.batch_size))[skipped_steps:]:
                rows = slice(start, start + self.batch_size)
                yield list(map(SampleIndex, order[rows].tolist(), seeds[rows].tolist()))
            skipped_steps = 0
