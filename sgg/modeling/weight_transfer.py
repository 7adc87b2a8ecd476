"""Initialising a model from weights that were trained for another vocabulary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from sgg.data_prep.vocabulary import Vocabulary

EXTRA_LABELS, EXTRA_PREDICATES = 1, 3  # by which the probe model's vocabulary is larger
IndexPair = tuple[Tensor, Tensor]  # corresponding indices in the target and in the source


@dataclass
class ClassMapping:
    """For each target class, the index of the source class that initialises it, or None."""

    source_indices: Sequence[int | None]
    source_count: int

    @classmethod
    def from_names(cls, source_names: Sequence[str], target_names: Sequence[str]) -> Self:
        """Map each of `target_names` to the source class of the same name."""
        indices = {name: index for index, name in enumerate(source_names)}
        return cls([indices.get(name) for name in target_names], len(source_names))

    def map_axis(
        self,
        size: int,
        source_size: int,
        block_size: int,
        background_first: bool,
        max_extra: int = 1,
    ) -> IndexPair | None:
        """Match an axis that has `block_size` entries for each class; None if the sizes disagree.

        The axis may have `max_extra` more blocks, such as the background, at its start or its end.
        """
        count = len(self.source_indices)
        background_count = size // block_size - count
        expected_size = block_size * (self.source_count + background_count)
        if (
            not 0 <= background_count <= max_extra
            or size % block_size
            or source_size != expected_size
        ):
            return None
        shift = background_count * background_first
        pairs = [(i + shift, j + shift) for i, j in enumerate(self.source_indices) if j is not None]
        start, source_start = (0, 0) if background_first else (count, self.source_count)
        pairs += [(start + i, source_start + i) for i in range(background_count)]
        starts = torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T * block_size
        target, source = (starts[..., None] + torch.arange(block_size)).flatten(1)
        return target, source


@dataclass
class TransferReport:
    """Tensor names, by what happened to them."""

    copied: list[str] = field(default_factory=list)
    by_class: list[str] = field(default_factory=list)  # rows of shared classes were copied
    reset: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # tensors of the source that were not loaded


@torch.no_grad()
def transfer_weights(
    module: nn.Module,
    build: Callable[[Vocabulary], nn.Module],
    vocabulary: Vocabulary,
    weights: Mapping[str, Tensor],
    labels: ClassMapping,
    predicates: ClassMapping,
) -> TransferReport:
    """Copy the compatible `weights` into `module`, which is `build(vocabulary)`.

    A class axis is one that grows in a probe model built for a larger vocabulary, so sizes that
    coincide have no effect. Buffers with a class axis hold counts, and are not copied.
    """
    larger_vocabulary = Vocabulary(
        tuple(map(str, range(len(vocabulary.objects) + EXTRA_LABELS))),
        tuple(map(str, range(len(vocabulary.predicates) + EXTRA_PREDICATES))),
    )
    with torch.device("meta"):
        probe = build(larger_vocabulary).state_dict()
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    background_first, report = getattr(module, "background_first", False), TransferReport()
    max_extra = getattr(module, "max_extra_classes", 1)

    def map_axis(size: int, source_size: int, probe_size: int) -> IndexPair | None:
        if not (growth := probe_size - size):
            return (torch.arange(size),) * 2 if size == source_size else None
        if growth == EXTRA_PREDICATES:
            return predicates.map_axis(size, source_size, 1, background_first, max_extra)
        return labels.map_axis(size, source_size, growth, background_first, max_extra)

    for name, value in module.state_dict().items():
        source, by_class = weights.get(name), value.shape != probe[name].shape
        if source is not None and not by_class and source.shape == value.shape:
            value.copy_(source)
            report.copied.append(name)
            continue
        axes = []
        if source is not None and by_class and source.ndim == value.ndim and name in parameters:
            axes = list(map(map_axis, value.shape, source.shape, probe[name].shape))
        if source is None or not axes or None in axes:
            report.reset.append(name)
            continue
        target_indices, source_indices = (
            torch.meshgrid(*axis, indexing="ij") for axis in zip(*filter(None, axes), strict=True)
        )
        value[target_indices] = source[source_indices].to(value)
        report.by_class.append(name)
    report.unused = sorted(weights.keys() - {*report.copied, *report.by_class})
    return report
