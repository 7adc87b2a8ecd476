"""Named outputs of a frozen detector, and how each is computed from the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from sgg.structures.padded import PaddedTensor

Feature = Any
"""A `PaddedTensor`, a tuple of them, or a list with one Python object for each image."""


@dataclass(frozen=True)
class FeatureSpec:
    """A deterministic function of a batch, in which no image affects another.

    Attributes:
        compute: Receives the features that `inputs` names, in that order.
        inputs: Other features, or what the dataset loads: "images" (an `ImageBatch`), "boxes"
            (the ground truth, [B, G, 4] from 0 to 1), "ink" or "metadata" (lists).
        modules: The modules whose weights `compute` reads.
        settings: Every other value that the output depends on.
        cacheable: False for an output that is too large or too cheap to store.
    """

    compute: Callable[..., Feature]
    inputs: tuple[str, ...]
    modules: Sequence[nn.Module] = ()
    settings: object = None
    cacheable: bool = True


class Detections(NamedTuple):
    """Each image's detections, usually by descending score. Boxes are corners from 0 to 1."""

    boxes: PaddedTensor  # [B, N, 4]
    label_probs: PaddedTensor  # [B, N, labels]
    labels: PaddedTensor  # [B, N]
    proposals: PaddedTensor | None = None  # [B, N, 4] before box regression
    class_boxes: PaddedTensor | None = None  # [B, N, labels, 4] the regressed box of each class
    logits: PaddedTensor | None = None  # [B, N, labels + 1], background last; needs the two above


def get_tensors(feature: Feature) -> list[PaddedTensor]:
    """Return the padded tensors that make up `feature`."""
    parts = feature if isinstance(feature, tuple) else (feature,)
    return [part for part in parts if isinstance(part, PaddedTensor)]


def map_feature(function: Callable[..., Any], *features: Feature) -> Feature:
    """Apply `function` to the corresponding parts of features that have one structure."""
    if isinstance(features[0], tuple):
        columns = zip(*features, strict=True)
        return tuple(function(*parts) for parts in columns if parts[0] is not None)
    return function(*features)
