"""Loading samples: annotations, cached features, and pixels where the cache cannot replace them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_128_digest

from sgg.data.feature_cache import FeatureCache
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import compute_file_digest
from sgg.data_prep.graph import AS_DISPLAYED, SceneGraph
from sgg.data_prep.images import ResizeLimits, read_image, resize_image
from sgg.data_prep.ink import read_single_drawing
from sgg.data_prep.ink.strokes import Ink
from sgg.structures.batch import SampleIndex
from sgg.structures.images import ImageMetadata

Transform = Callable[[SceneGraph, SampleIndex], tuple[SceneGraph, np.ndarray | None]]


@dataclass(frozen=True)
class FeatureRequest:
    """The features that a batch must end up with. It holds no weights, so workers can receive it.

    Attributes:
        names: The requested features.
        inputs: The inputs of each feature that the detector computes. The dataset loads the rest.
        cache_keys: The key of each feature that is cached.
        resize_limits: For the input "images".
    """

    names: tuple[str, ...] = ()
    inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    cache_keys: Mapping[str, str] = field(default_factory=dict)
    resize_limits: ResizeLimits = ResizeLimits()  # noqa: RUF009

    def find_dependencies(self, name: str) -> set[str]:
        """Return `name` and everything that it is computed from."""
        return {name}.union(*map(self.find_dependencies, self.inputs.get(name, ())))


@dataclass
class Sample:
    """One image, with its boxes sorted by their corners, since a file's order can leak the pairs.

    Attributes:
        box_order: [N] the index in the dataset of each box.
        ignored: [M] which relations the loss ignores, if resampling is on.
        features: Unpadded arrays by name.
        cache_misses: The sample key of each feature that the cache lacks.
    """

    graph: SceneGraph
    box_order: np.ndarray
    seed: int
    ignored: np.ndarray | None
    dropped_relation_count: int
    features: dict[str, Any] = field(default_factory=dict)
    cache_misses: dict[str, bytes] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        if self.graph.image is None:
            raise InputError(f"Image {self.graph.id} has no image file, and this model needs one.")
        return self.graph.image

    @cached_property
    def _image_key(self) -> bytes:
        # The stated size decides whether the EXIF orientation applies.
        # The preliminary resize is omitted: such a view is never cached.
        view = (self.graph.width, self.graph.height, *self.graph.view[:-1])
        return f"{compute_file_digest(self.path)} {view}".encode()

    def compute_cache_key(self, uses_boxes: bool) -> bytes:
        """Return a digest of the file's bytes, the view and, if `uses_boxes`, the boxes."""
        return xxh3_128_digest(self._image_key + self.graph.boxes.tobytes() * uses_boxes)


@dataclass(frozen=True)
class SceneGraphDataset:
    """A map-style dataset for `DataLoader`, indexed by `SampleIndex`.

    Attributes:
        graphs: A split, or any other sequence of graphs.
        sort_by_label: Whether labels order equal boxes. Only PredCls may reveal them.
        transform: Augmentation and resampling.
        images: Decoded images that replace the graphs' files.
        request: What to load for the detector.
        cache: Read for the features that have a key in `request`.
    """

    graphs: Sequence[SceneGraph]
    sort_by_label: bool = False
    transform: Transform | None = None
    images: Sequence[Image.Image] = ()
    request: FeatureRequest = field(default_factory=FeatureRequest)
    cache: FeatureCache | None = None

    def __len__(self) -> int:
        return len(self.graphs)

    def load_annotations(self, index: SampleIndex) -> Sample:
        """Return a sample that has no features yet."""
        graph = original = self.graphs[index.position]
        graph, ignored = self.transform(graph, index) if self.transform else (graph, None)
        graph, box_order = graph.sort_boxes(by_label=self.sort_by_label)
        dropped_count = len(original.relations) - len(graph.relations)
        return Sample(graph, box_order, index.seed, ignored, dropped_count)

    def __getitems__(self, indices: Sequence[SampleIndex]) -> list[Sample]:
        """Load a batch. If the cache lacks a feature for any sample, its inputs are loaded."""
        samples = list(map(self.load_annotations, indices))
        pending, visited = list(self.request.names), set[str]()
        while pending:
            if (name := pending.pop()) in visited:
                continue
            visited.add(name)
            if name not in self.request.inputs:
                for sample, index in zip(samples, indices, strict=True):
                    sample.features[name] = self._load_input(name, sample, index)
            elif not self._read_cache(name, samples):
                pending += self.request.inputs[name]
        return samples

    def compute_cache_keys(self, name: str, samples: Sequence[Sample]) -> list[bytes]:
        """Return the sample key of the feature `name` for each sample."""
        uses_boxes = "boxes" in self.request.find_dependencies(name)
        return [sample.compute_cache_key(uses_boxes) for sample in samples]

    def _read_cache(self, name: str, samples: Sequence[Sample]) -> bool:
        if not (self.cache and name in self.request.cache_keys):
            return False
        keys = self.compute_cache_keys(name, samples)
        entries = self.cache.read_entries(self.request.cache_keys[name], keys)
        is_complete = all(entry is not None for entry in entries)
        for sample, key, entry in zip(samples, keys, entries, strict=True):
            if is_complete:
                sample.features[name] = entry
            elif entry is None:
                sample.cache_misses[name] = key
        return is_complete

    def _load_input(self, name: str, sample: Sample, index: SampleIndex) -> Any:
        graph, size = sample.graph, (sample.graph.width, sample.graph.height)
        if name == "boxes":
            return (graph.boxes / np.array(size * 2, np.float32)).clip(0, 1)
        if name == "metadata":
            return ImageMetadata(graph.id, graph.split, size, graph.view)
        if name in ("ink", "annotated_ink"):
            if graph.view != AS_DISPLAYED:
                raise InputError("Ink is not flipped, cropped or scaled. Leave those settings out.")
            if (ink := read_single_drawing(sample.path)).size != size:
                raise InputError(
                    f"{sample.path} has changed since it was imported. Import it again."
                )
            # The file's symbols are ground truth, which only training may see.
            return ink if name == "annotated_ink" else Ink(ink.strokes, str(sample.path))
        limits = self.request.resize_limits
        limits = limits._replace(short_side=graph.view.short_side or limits.short_side)
        if self.images:
            image = self.images[index.position]
        else:
            image = read_image(sample.path, size, graph.view)
        if short_side := graph.view.preliminary_short_side:
            image = resize_image(image, ResizeLimits(short_side, sys.maxsize, rounding="floor"))
        return np.asarray(resize_image(image, limits))
