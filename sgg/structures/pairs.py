"""Ordered pairs of entities, as flat rows over a batch."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from sgg.data_prep.errors import InputError
from sgg.structures.boxes import compute_pair_geometry, enclosing, is_overlapping
from sgg.structures.entities import Entities
from sgg.utils.device import copy_to_device, find_nonzero


@dataclass
class Pairs:
    """P pairs, ordered by image. Index any [B, N, ...] tensor with `[image, subject]`."""

    image: Tensor  # [P]
    subject: Tensor  # [P]
    object: Tensor  # [P]
    entities: Entities
    targets: Tensor | None = None  # [P, predicates + 1] soft labels, in training; last: none
    # [B] on the host: the pairs of each image, if known. `dataclasses.replace` resets it.
    counts: np.ndarray | None = field(default=None, init=False, repr=False)

    @classmethod
    def all(cls, entities: Entities) -> "Pairs":
        """Return every ordered pair of two different entities."""
        mask = entities.mask
        diagonal = torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
        is_pair = mask[:, :, None] & mask[:, None] & ~diagonal
        counts = None if torch.compiler.is_exporting() else entities.counts * (entities.counts - 1)
        indices = is_pair.nonzero() if counts is None else find_nonzero(is_pair, int(counts.sum()))
        pairs = cls(indices[:, 0], indices[:, 1], indices[:, 2], entities)
        pairs.counts = counts
        return pairs

    @classmethod
    def overlapping(cls, entities: Entities) -> "Pairs":
        """Return the pairs whose boxes overlap, and all pairs of an image in which none do."""
        pairs = cls.all(entities)
        mask = select_overlapping(
            *pairs.ends(entities.pixel_boxes), pairs.image, len(entities.mask)
        )
        return pairs.filter_rows(mask.cpu().numpy())

    def filter_rows(self, mask: np.ndarray) -> "Pairs":
        """Return the rows in the host `mask` [P], with their `counts`, without a device wait."""
        rows = np.flatnonzero(mask)
        selected = self[copy_to_device(rows, self.image.device)]
        if self.counts is not None:
            selected.counts = np.diff(rows.searchsorted(self.counts.cumsum()), prepend=0)
        return selected

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: Tensor | slice) -> "Pairs":
        if isinstance(rows, Tensor) and rows.dtype == torch.bool and rows.shape == self.image.shape:
            rows = rows.nonzero()[:, 0]  # one device wait, instead of one for each field
        targets = None if self.targets is None else self.targets[rows]
        return Pairs(
            self.image[rows], self.subject[rows], self.object[rows], self.entities, targets
        )

    def ends(self, values: Tensor, for_objects: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the subjects' and the objects' rows [P, ...] of `values` [B, N, ...].

        With `for_objects`, the objects' rows come from that tensor instead.
        """
        has_entity_axis = values.shape[1] == self.entities.mask.shape[1]
        subjects, objects = (
            self.flat_indices if has_entity_axis else self._flatten_indices(values.shape[1])
        )
        rows = values.flatten(0, 1)  # `index_select` has a much faster gradient than indexing
        object_rows = rows if for_objects is None else for_objects.flatten(0, 1)
        return rows.index_select(0, subjects), object_rows.index_select(0, objects)

    def _flatten_indices(self, length: int) -> tuple[Tensor, Tensor]:
        offsets = self.image * length
        return offsets + self.subject, offsets + self.object

    @cached_property
    def flat_indices(self) -> tuple[Tensor, Tensor]:
        """The subjects' and the objects' indices [P] into the B x N flattened entities."""
        return self._flatten_indices(self.entities.mask.shape[1])

    @cached_property
    def geometry(self) -> Tensor:
        """[P, spec.geometry_dim] offsets, size ratios and overlaps of the two boxes."""
        return compute_pair_geometry(*self.ends(self.entities.boxes))

    @cached_property
    def union(self) -> Tensor:
        """[P, spec.region_dim] the pooled features of the union box."""
        return self.union_crops(1).flatten(1)

    def union_crops(self, side: int = 7) -> Tensor:
        """Return [P, spec.region_dim, side, side] RoI features. Use `parts` to bound memory."""
        if self.entities.regions is None:
            raise InputError('Union features are computed only on request. Add "union" to `needs`.')
        return self.entities.regions(self.image, enclosing(*self.ends(self.entities.boxes)), side)

    def parts(self, size: int) -> list["Pairs"]:
        """Return consecutive chunks of at most `size` rows; one empty chunk if there is no pair."""
        return [self[start : start + size] for start in range(0, max(len(self), 1), size)]


def select_overlapping(
    subject_boxes: Tensor, object_boxes: Tensor, image_indices: Tensor, image_count: int
) -> Tensor:
    """Return a mask [P] of the pairs that overlap, or whose image has no overlapping pair.

    Args:
        subject_boxes: [P, 4] in pixels.
        object_boxes: [P, 4] in pixels.
        image_indices: [P], each below `image_count`.
    """
    overlaps = is_overlapping(subject_boxes, object_boxes)
    counts = image_indices.new_zeros(image_count).index_add(0, image_indices, overlaps.long())
    return overlaps | (counts[image_indices] == 0)
