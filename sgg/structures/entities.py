"""The inputs and targets of a relation model: B images, each padded to N entities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sgg.data_prep.graph import SceneGraph
from sgg.structures.boxes import compute_box_geometry
from sgg.structures.images import ImageBatch
from sgg.structures.padded import pad_arrays
from sgg.utils.device import find_nonzero


@dataclass
class FeatureMap:
    """The detector's encoded image, flattened to T cells. Valid cells come first."""

    features: Tensor  # [B, T, spec.map_dim]
    positions: Tensor  # [B, T, spec.map_dim] position embeddings
    mask: Tensor  # [B, T], true for valid cells
    centres: Tensor  # [B, T, 2] x and y of each cell, 0 to 1
    is_padded: bool = True  # false if `mask` is known to be all true

    @property
    def attention_bias(self) -> Tensor | None:
        """[B, 1, 1, T] to add to attention logits, or None if no cell is padding."""
        return torch.where(self.mask, 0.0, -torch.inf)[:, None, None] if self.is_padded else None


@dataclass
class Queries:
    """The outputs of a DETR's Q object queries, before suppression."""

    features: Tensor  # [B, Q, spec.map_dim]
    label_probs: Tensor  # [B, Q, labels]; the remainder to 1 is "no object"
    boxes: Tensor  # [B, Q, 4], 0 to 1
    # The logits and boxes of each decoder layer, with gradients if the detector is trained.
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    input_sizes: np.ndarray | Tensor | None = None  # [B, 2] on the host: the resized W and H


@dataclass
class Entities:
    """The boxes between which a model predicts relations. Padding is zero."""

    mask: Tensor  # [B, N], true for valid entities, which come first
    sizes: Tensor  # [B, 2] width and height in pixels
    pixel_boxes: Tensor  # [B, N, 4] x1, y1, x2, y2 in the original image
    boxes: Tensor  # [B, N, 4] the same, 0 to 1
    labels: Tensor  # [B, N]
    label_probs: Tensor  # [B, N, labels]; the remainder to 1 is "no object"
    scores: Tensor  # [B, N] the probability of each label
    features: Tensor  # [B, N, spec.feature_dim]
    boxes_given: bool  # ground-truth boxes: SGCls and PredCls
    labels_given: bool  # ground-truth labels: PredCls
    images: ImageBatch | None = None  # if the model needs "images"
    feature_map: FeatureMap | None = None  # if the model needs "feature_map"
    queries: Queries | None = None  # if the model needs "queries"
    class_boxes: Tensor | None = None  # [B, N, labels, 4], if needed and the detector has them
    guessed_probs: Tensor | None = None  # the detector's `label_probs` in PredCls, for "guesses"
    # For "union": (image indices [n], boxes [n, 4], size) -> [n, spec.region_dim, size, size].
    regions: Callable[[Tensor, Tensor, int], Tensor] | None = None
    target_labels: Tensor | None = None  # [B, N], only in training; `num_labels` is background
    # For "union": as `regions`, but pooled as for the detector's box head; spec.box_region_dim.
    box_regions: Callable[[Tensor, Tensor, int], Tensor] | None = None
    # For "union": [B, 2] the width and height at which the detector defines its boxes.
    network_sizes: Tensor | None = None
    # For "detector_outputs", except in PredCls: [B, N, labels + 1], with the background last.
    detector_logits: Tensor | None = None
    # The counts, with the mask and the mask version that they describe.
    _counts: tuple[np.ndarray, Tensor, int] | None = field(default=None, repr=False)

    @property
    def geometry(self) -> Tensor:
        """[B, N, spec.box_geometry_dim] the position, size and aspect ratio of each box."""
        return compute_box_geometry(self.boxes)

    @property
    def counts(self) -> np.ndarray:
        """[B] on the host: the entities of each image. It waits only if `mask` was changed."""
        counts, mask, version = self._counts or (None, None, None)
        if counts is None or mask is not self.mask or version != self._mask_version:
            self.set_counts(counts := self.mask.sum(1).cpu().numpy())
        return counts

    def set_counts(self, counts: np.ndarray) -> None:
        """Record the row sums [B] of the current `mask`."""
        self._counts = counts, self.mask, self._mask_version

    @property
    def _mask_version(self) -> int:
        return 0 if self.mask.is_inference() else self.mask._version

    def get_valid_indices(self) -> tuple[Tensor, ...]:
        """Return the image and entity indices of the valid entities, without a device wait."""
        return find_nonzero(self.mask, int(self.counts.sum())).unbind(1)


@dataclass
class Truth:
    """The ground truth of a batch, padded to G objects."""

    mask: Tensor  # [B, G]
    boxes: Tensor  # [B, G, 4], 0 to 1
    labels: Tensor  # [B, G]
    relations: Tensor  # [M, 4] rows of image, subject, object, predicate; ordered by image
    ignored: Tensor  # [M] true if resampling excludes the relation from the loss
    seeds: Sequence[int]  # one for each image, so that sampling is independent of the batch
    # On the host, for code that must not wait for the device:
    counts: np.ndarray  # [B] objects in each image
    relation_array: np.ndarray  # `relations`
    ignored_array: np.ndarray  # `ignored`

    @classmethod
    def from_graphs(
        cls,
        graphs: Sequence[SceneGraph],
        seeds: Sequence[int] = (),
        ignored: Sequence[np.ndarray] = (),
    ) -> Self:
        """Collate `graphs` on the host, without self-relations, which no model predicts.

        Args:
            graphs: B scene graphs.
            seeds: One for each graph; by default its index.
            ignored: For each graph, a boolean for each relation; by default all false.
        """
        counts = np.array([len(graph.labels) for graph in graphs])
        labels = pad_arrays([graph.labels for graph in graphs])
        sizes = np.array([(graph.width, graph.height) * 2 for graph in graphs], np.float32)
        boxes = (pad_arrays([graph.boxes for graph in graphs]) / sizes[:, None]).clip(0, 1)
        images = np.repeat(np.arange(len(graphs)), [len(graph.relations) for graph in graphs])
        relations = np.column_stack([images, np.concatenate([graph.relations for graph in graphs])])
        flags = np.concatenate(ignored) if ignored else np.zeros(len(relations), bool)
        is_pair = relations[:, 1] != relations[:, 2]
        relations, flags = relations[is_pair], flags[is_pair]
        arrays = np.arange(labels.shape[1]) < counts[:, None], boxes, labels, relations, flags
        tensors = dict(zip(_TRUTH_TENSORS, map(torch.from_numpy, arrays), strict=True))
        return cls(
            **tensors,
            seeds=seeds or range(len(graphs)),
            counts=counts,
            relation_array=relations,
            ignored_array=flags,
        )

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `function` applied to each tensor."""
        return replace(self, **{name: function(getattr(self, name)) for name in _TRUTH_TENSORS})  # type: ignore[arg-type]


_TRUTH_TENSORS = ("mask", "boxes", "labels", "relations", "ignored")
