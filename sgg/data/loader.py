"""Collation, and the `DataLoader` that runs the dataset in worker processes."""

import atexit
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from sgg.data.dataset import Sample, SceneGraphDataset
from sgg.data_prep.errors import InputError
from sgg.structures.batch import Batch, SampleIndex
from sgg.structures.entities import Truth
from sgg.structures.features import Feature, map_feature
from sgg.structures.images import ImageBatch
from sgg.structures.padded import PaddedTensor, pad_arrays
from sgg.utils.device import ExecutionConfig


def _collate_feature(name: str, values: Sequence[Any]) -> Feature:
    if type(values[0]) not in (np.ndarray, tuple):
        return list(values)
    batch_type = ImageBatch if name == "images" else PaddedTensor
    return map_feature(lambda *arrays: batch_type.from_arrays(arrays), *values)


def collate_samples(samples: Sequence[Sample]) -> Batch:
    """Pad `samples` into one batch on the host."""
    graphs, ignored = [s.graph for s in samples], [s.ignored for s in samples]
    cache_misses: dict[str, dict[int, bytes]] = {}
    for index, sample in enumerate(samples):
        for name, key in sample.cache_misses.items():
            cache_misses.setdefault(name, {})[index] = key
    return Batch(
        image_ids=[graph.id for graph in graphs],
        sizes=torch.from_numpy(np.array([(g.width, g.height) for g in graphs], np.float32)),
        pixel_boxes=torch.from_numpy(pad_arrays([graph.boxes for graph in graphs])),
        box_order=pad_arrays([sample.box_order for sample in samples]),
        targets=Truth.from_graphs(
            graphs, [sample.seed for sample in samples], [x for x in ignored if x is not None]
        ),
        features={
            name: _collate_feature(name, [sample.features[name] for sample in samples])
            for name in samples[0].features
        },
        cache_misses=cache_misses,
        dropped_relation_count=sum(sample.dropped_relation_count for sample in samples),
    )


@dataclass
class _BatchDataset(Dataset[Batch | InputError]):
    """Returns an `InputError` as a value, since `DataLoader` would add a traceback to its text."""

    dataset: SceneGraphDataset

    def __getitem__(self, indices: Sequence[SampleIndex]) -> Batch | InputError:
        try:
            return collate_samples(self.dataset.__getitems__(indices))
        except InputError as error:
            return error


def _ignore_signals(worker_id: int) -> None:
    """A signal to the process group must leave the workers alive until the checkpoint is saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load_batches(
    dataset: SceneGraphDataset,
    index_batches: Iterable[Sequence[SampleIndex]],
    execution: ExecutionConfig,
) -> Iterator[Batch]:
    """Yield the batch of each list of indices, in order, on `execution.device`."""
    remaining = iter(index_batches)
    first_batches = list(islice(remaining, execution.workers + 1))
    loader = DataLoader(
        _BatchDataset(dataset),
        batch_size=None,
        sampler=chain(first_batches, remaining),
        num_workers=min(len(first_batches), execution.workers) if first_batches[1:] else 0,
        pin_memory=execution.device.type == "cuda",
        worker_init_fn=_ignore_signals,
        generator=torch.Generator(),  # or the loader would advance the global generator
    )
    batches = iter(loader)
    # The workers ignore SIGTERM, so they are stopped here, also if this generator is abandoned.
    atexit.register(stop_workers := getattr(batches, "_shutdown_workers", lambda: None))
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch.to(execution.device)
    finally:
        atexit.unregister(stop_workers)
        stop_workers()
