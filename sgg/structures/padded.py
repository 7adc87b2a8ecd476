"""A batch of arrays of different shapes, as one padded tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sgg.utils.device import copy_to_device

FLOAT16_MAX = torch.finfo(torch.float16).max


def pad_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays [n, ...] as [B, N, ...] with zeros. N is at least 1, so no axis 1 is empty."""
    length, *other_lengths = map(max, zip(*(array.shape for array in arrays), strict=True))
    padded = np.zeros((len(arrays), max(length, 1), *other_lengths), arrays[0].dtype)
    for target, array in zip(padded, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return padded


@dataclass(frozen=True, eq=False)
class PaddedTensor:
    """One item for each image. Item i occupies the start of every axis of `values[i]`.

    Attributes:
        values: [B, ...]. The padding is finite, and otherwise unspecified.
        lengths: [B, K] on the host: each item's lengths along its first K axes, so that code can
            use them without waiting for the device. None if nothing is padded.
    """

    values: Tensor
    lengths: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> Self:
        """Pad host arrays with zeros."""
        lengths = np.array([array.shape for array in arrays])
        return cls(torch.from_numpy(pad_arrays(arrays)), lengths)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> Self:
        """Pad tensors with zeros, on their device."""
        return cls.concatenate([cls(tensor[None]) for tensor in tensors])

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join batches along the batch axis."""
        if len(batches) == 1 and batches[0].values.shape[1]:
            return batches[0]
        shapes = np.concatenate([batch.shapes for batch in batches])
        length, *other_lengths = np.max([batch.values.shape[1:] for batch in batches], 0).tolist()
        values = batches[0].values.new_zeros(len(shapes), max(length, 1), *other_lengths)
        start = 0
        for batch in batches:
            stop, item_shape = start + len(batch), batch.values.shape[1:]
            values[start:stop, *map(slice, item_shape)], start = batch.values, stop
        return cls(values, shapes)

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, images: slice) -> Self:
        """Select items, and crop the padding that none of them needs."""
        shapes = self.shapes[images]
        length, *other_lengths = shapes.max(0).tolist()
        values = self.values[images, : max(length, 1), *map(slice, other_lengths)]
        return type(self)(values, shapes)

    @cached_property
    def shapes(self) -> np.ndarray:
        """[B, values.ndim - 1] on the host: the unpadded shape of each item."""
        shapes = np.tile(self.values.shape[1:], (len(self), 1))
        if self.lengths is not None:
            shapes[:, : self.lengths.shape[1]] = self.lengths
        return shapes

    @property
    def counts(self) -> np.ndarray:
        """[B] on the host: each item's length along its first axis."""
        return self.shapes[:, 0]

    @cached_property
    def is_padded(self) -> bool:
        return self.lengths is not None and bool((self.shapes != self.values.shape[1:]).any())

    @cached_property
    def device_shapes(self) -> Tensor:
        """[B, values.ndim - 1] `shapes` on the device of `values`."""
        if self.is_padded:
            return copy_to_device(self.shapes, self.values.device)
        # An exported graph keeps these lengths symbolic.
        lengths = [
            self.values.new_full((self.values.shape[0],), length, dtype=torch.long)
            for length in self.values.shape[1:]
        ]
        return torch.stack(lengths, 1)

    def get_mask(self, axis_count: int = 1) -> Tensor:
        """Return the validity mask: [B, N] of sequences, or [B, H, W] with `axis_count` 2."""
        shape, device = self.values.shape[: axis_count + 1], self.values.device
        if not self.is_padded:
            return torch.ones(shape, dtype=torch.bool, device=device)
        masks = [
            torch.arange(length, device=device) < self.device_shapes[:, axis, None]
            for axis, length in enumerate(shape[1:])
        ]
        return masks[0] if axis_count == 1 else masks[0][:, :, None] & masks[1][:, None]

    def replace_values(self, values: Tensor, axis_count: int = 1) -> "PaddedTensor":
        """Return `values`, padded along their first `axis_count` axes as this tensor is."""
        return PaddedTensor(values, self.shapes[:, :axis_count] if self.is_padded else None)

    def map_values(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function that keeps the shape of `values`."""
        return replace(self, values=function(self.values))

    def to_half(self) -> Self:
        """Round to float16, which halves the size of a cached feature."""
        return self.map_values(
            lambda values: values.float().clamp(-FLOAT16_MAX, FLOAT16_MAX).half()
        )

    def unpad(self) -> list[Tensor]:
        """Return each item without its padding."""
        items = zip(self.values, self.shapes.tolist(), strict=True)
        return [item[*map(slice, shape)] for item, shape in items]
