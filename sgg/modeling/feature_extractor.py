"""The detector's step of the data path: it computes the features that a batch still lacks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from sgg.data.dataset import FeatureRequest, SceneGraphDataset
from sgg.data.feature_cache import FeatureCache
from sgg.data.loader import load_batches
from sgg.data.sampler import group_indices
from sgg.data_prep.images import ResizeLimits
from sgg.modeling.detectors.base import Detector
from sgg.structures.batch import Batch, SampleIndex
from sgg.structures.features import Feature, FeatureSpec, get_tensors, map_feature
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import ExecutionConfig, HostTransfer, enable_autocast, set_tf32
from sgg.utils.logging import logger, track_progress
from sgg.utils.weights import compute_weights_checksum

FEATURES_VERSION = 3  # part of every cache key: increment it when features are computed differently
MAX_PIXELS_PER_PASS = 2**25
INDEX_LOOKUP_SIZE = 4096


def compute_feature(
    name: str, specs: Mapping[str, FeatureSpec], features: dict[str, Feature]
) -> Feature:
    """Return the feature `name`, with float16 upcast, and add new results to `features`."""
    if name not in features:
        inputs = [compute_feature(source, specs, features) for source in specs[name].inputs]
        features[name] = specs[name].compute(*inputs)
    return map_feature(_upcast_half, features[name])


def _upcast_half(part: Feature) -> Feature:
    is_half = isinstance(part, PaddedTensor) and part.values.dtype == torch.float16
    return part.map_values(torch.Tensor.float) if is_half else part


class FeatureExtractor:
    """Runs the frozen parts of `detector`. Create a new one after its weights have changed."""

    def __init__(
        self, detector: Detector | None, execution: ExecutionConfig, model: Any = None
    ) -> None:
        """Without a `detector`, images are resized to the limits of the one-stage `model`."""
        self.detector, self.execution, self.model = detector, execution, model
        self.cache = FeatureCache() if execution.cache else None
        self.specs = detector.get_feature_specs() if detector else {}
        self._weight_checksums: dict[str, str] = {}
        if detector:
            detector.prepare_inference(execution)

    def _get_cache_key(self, name: str) -> str:
        """Return a digest of all that the feature depends on, other than the sample."""
        if not (self.detector and (spec := self.specs.get(name))):
            return name
        if name not in self._weight_checksums:
            self._weight_checksums[name] = compute_weights_checksum(*spec.modules)
        dependencies = (
            (FEATURES_VERSION, type(self.detector).__name__, self.detector.version, name),
            (self.execution.device.type, self.execution.precision, self.execution.compile),
            (self._weight_checksums[name], spec.settings),
            (self.detector.resize_limits, *map(self._get_cache_key, spec.inputs)),
        )
        return xxh3_128_hexdigest(repr(dependencies).encode())

    def requires_pixels(self, names: Iterable[str]) -> bool:
        """Return whether `names` need decoded images even when the cache is complete."""
        return any(
            self.requires_pixels(spec.inputs) and not spec.cacheable
            if (spec := self.specs.get(name))
            else name == "images"
            for name in names
        )

    def uses_parameters(self, names: Iterable[str], module: torch.nn.Module) -> bool:
        """Return whether any of the features `names` depends on a parameter of `module`."""
        specs, parameters = (
            [self.specs[n] for n in names if n in self.specs],
            {*module.parameters()},
        )
        return any(
            self.uses_parameters(spec.inputs, module)
            or not parameters.isdisjoint(torch.nn.ModuleList(spec.modules).parameters())
            for spec in specs
        )

    def attach_request(
        self, dataset: SceneGraphDataset, names: Collection[str]
    ) -> SceneGraphDataset:
        """Return `dataset`, set to load the features `names` or what they are computed from."""
        self.specs = self.detector.get_feature_specs() if self.detector else {}  # current settings
        inputs = {name: spec.inputs for name, spec in self.specs.items()}
        resize_limits = getattr(self.detector or self.model, "resize_limits", ResizeLimits())
        request = FeatureRequest(tuple(names), inputs, {}, resize_limits)
        if not self.cache or dataset.images:
            return replace(dataset, request=request)
        required = set[str]().union(*map(request.find_dependencies, names))
        keys = {n: self._get_cache_key(n) for n in required & {*inputs} if self.specs[n].cacheable}
        return replace(dataset, request=replace(request, cache_keys=keys), cache=self.cache)

    def iterate_batches(
        self,
        dataset: SceneGraphDataset,
        names: Collection[str],
        index_batches: Iterable[Sequence[SampleIndex]],
    ) -> Iterator[Batch]:
        """Yield batches on the device, whose `features` are exactly `names`."""
        dataset = self.attach_request(dataset, names)
        for batch in load_batches(dataset, index_batches, self.execution):
            yield self.extract_features(batch, names)

    @torch.no_grad()
    def extract_features(self, batch: Batch, names: Collection[str]) -> Batch:
        """Compute the features `names` from `batch.features`, and store the cache misses."""
        features, execution = dict(batch.features), self.execution
        if outputs := [name for name in {*names, *batch.cache_misses} if name not in features]:
            with (
                enable_autocast(execution.precision, execution.device),
                set_tf32(execution.precision != "fp32", execution.device),
            ):
                passes = [self._run_pass(part, outputs) for part in self._split_batch(batch)]
            for name, parts in zip(outputs, zip(*passes, strict=True), strict=True):
                features[name] = map_feature(lambda *x: PaddedTensor.concatenate(x), *parts)
        if batch.cache_misses:
            self._write_cache(features, batch.cache_misses)
        return replace(
            batch, features={name: compute_feature(name, {}, features) for name in names}
        )

    def _run_pass(self, features: dict[str, Feature], names: Sequence[str]) -> list[Feature]:
        for name in names:
            compute_feature(name, self.specs, features)
        return [features[name] for name in names]

    def _split_batch(self, batch: Batch) -> Iterator[dict[str, Feature]]:
        """Yield the features of each group of images that shares a pass through the networks.

        A CPU gains nothing from a batch, and would pay for the padding, so it takes one image.
        """
        starts, images = [0], batch.features.get("images")
        if self.execution.device.type == "cpu":
            starts = list(range(len(batch)))
        elif images is not None and self.detector:
            max_count = max(1, MAX_PIXELS_PER_PASS // images.values.shape[1:3].numel())
            for index in range(1, len(batch)):
                is_same_shape = np.array_equal(images.shapes[index], images.shapes[index - 1])
                can_share = is_same_shape or self.detector.supports_padding
                if index - starts[-1] == max_count or not can_share:
                    starts.append(index)
        for rows in map(slice, starts, [*starts[1:], len(batch)]):
            yield {
                name: map_feature(lambda part: part[rows], feature)  # noqa: B023
                for name, feature in batch.features.items()
            }

    def _write_cache(
        self, features: Mapping[str, Feature], misses: Mapping[str, Mapping[int, bytes]]
    ) -> None:
        assert self.cache
        tensors = [part for name in misses for part in get_tensors(features[name])]
        arrays = dict(zip(tensors, HostTransfer([t.values for t in tensors]).wait(), strict=True))

        def extract_row(row: int, part: PaddedTensor) -> np.ndarray:
            return arrays[part][row][tuple(map(slice, part.shapes[row]))]

        for name, keys in misses.items():
            entries = {
                key: map_feature(partial(extract_row, row), features[name])
                for row, key in keys.items()
            }
            self.cache.write_entries(self._get_cache_key(name), entries)

    def _find_uncached(self, dataset: SceneGraphDataset, names: Sequence[str]) -> list[SampleIndex]:
        """Return this rank's distinct samples that lack an entry, sorted by aspect ratio."""
        assert self.cache
        indices = map(SampleIndex, self.execution.distributed.get_shard(range(len(dataset))))
        uncached: dict[tuple[bytes, ...], tuple[float, SampleIndex]] = {}
        while chunk := list(islice(indices, INDEX_LOOKUP_SIZE)):
            samples = list(map(dataset.load_annotations, chunk))
            keys = [dataset.compute_cache_keys(name, samples) for name in names]
            is_missing = list(map(self.cache.find_missing, map(self._get_cache_key, names), keys))
            for row in np.flatnonzero(np.any(is_missing, 0)):
                aspect_ratio = samples[row].graph.width / samples[row].graph.height
                uncached[tuple(column[row] for column in keys)] = aspect_ratio, chunk[row]
        return [index for _, index in sorted(uncached.values())]

    def populate_cache(
        self, dataset: SceneGraphDataset, names: Collection[str], description: str
    ) -> None:
        """Cache the features `names` of every image, in one pass that the processes share."""
        dataset, distributed = self.attach_request(dataset, names), self.execution.distributed
        if not (self.cache and (names := [n for n in names if n in dataset.request.cache_keys])):
            return
        if indices := self._find_uncached(dataset, names):
            groups, initial_bytes = group_indices(indices), self.cache.written_bytes
            # The first batch gives the size estimate, so it has the median aspect ratio.
            groups = groups[(len(groups) - 1) // 2 :] + groups[: (len(groups) - 1) // 2]
            batches = self.iterate_batches(dataset, names, groups)
            for number, batch in enumerate(track_progress(batches, len(groups), description)):
                if not number and (byte_count := self.cache.written_bytes - initial_bytes):
                    total = byte_count / len(batch) * len(indices) * distributed.world_size
                    logger.info(
                        f"{description}: about {total / 1e6:,.1f} MB of disk in "
                        f"{self.cache.directory}; {self.cache.get_free_bytes() / 1e9:,.1f} GB free."
                    )
        distributed.wait_for_all()
