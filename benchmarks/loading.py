"""The data loader: one worker's throughput, and memory over an epoch of VG150's size"""

import resource
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import sgg
from benchmarks import synthetic
from benchmarks.timing import measure_seconds, print_header, print_row
from sgg.config.training import Augmentation
from sgg.data.dataset import FeatureRequest, SceneGraphDataset
from sgg.data.feature_cache import FeatureCache
from sgg.data.loader import load_batches
from sgg.data.sampler import BatchSampler
from sgg.data.transforms import TrainingTransform
from sgg.structures.batch import SampleIndex
from sgg.utils.device import ExecutionConfig

FILE_COUNT, FEATURE_DIM, VG150_TRAIN_COUNT = 512, 3328, 57_723
AUGMENTATION = Augmentation(flip=True, scales=(480, 510, 540, 570, 600))  # SGTR's
CACHED_FEATURES = {"box_features": "features", "box_label_probs": "probs"}  # what multigraph reads


def create_cached_dataset(split: sgg.Split) -> SceneGraphDataset:
    """Fill the cache with random features of the default detector's size."""
    inputs = dict.fromkeys(CACHED_FEATURES, ("images", "boxes"))
    request, cache = FeatureRequest(tuple(inputs), inputs, CACHED_FEATURES), FeatureCache()
    dataset = SceneGraphDataset(split, request=request, cache=cache)
    rows = np.random.default_rng(0).random((64, FEATURE_DIM), np.float32)
    tables = {"features": rows.astype(np.float16), "probs": rows[:, :150]}
    for start in range(0, len(split), FILE_COUNT):
        indices = map(SampleIndex, range(start, min(start + FILE_COUNT, len(split))))
        samples = list(map(dataset.load_annotations, indices))
        keys = dataset.compute_cache_keys("box_features", samples)
        for name, table in tables.items():
            entries = [table[: len(sample.graph.boxes)] for sample in samples]
            cache.write_entries(name, dict(zip(keys, entries, strict=True)))
    return dataset


def print_epoch(name: str, dataset: SceneGraphDataset, sizes: np.ndarray, batch_size: int) -> None:
    """Load one epoch in this process, and print its rate and the growth of resident memory."""
    sampler, megabytes = BatchSampler(sizes, batch_size), []

    def load_epoch() -> None:
        index_batches = islice(sampler.iterate_batches(), sampler.steps_per_epoch)
        for _ in load_batches(dataset, index_batches, ExecutionConfig()):
            page_count = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes.append(page_count * resource.getpagesize() / 1e6)

    rate = len(dataset) / measure_seconds(load_epoch)
    first_tenth = max(megabytes[: len(megabytes) // 10])
    print_row(
        name, f"{len(dataset):,}", f"{rate:,.0f}", f"{first_tenth:.0f}", f"{max(megabytes):.0f}"
    )


def main(directory: Path) -> None:
    data = synthetic.create_dataset({"train": FILE_COUNT}, directory / "images", (500, 375))
    split = data.split("train")
    print_header("Input", "Images", "Images per second", "MB in the first tenth", "MB in all")
    dataset = SceneGraphDataset(
        split,
        transform=TrainingTransform(split, data.vocabulary, AUGMENTATION),
        request=FeatureRequest(("images",)),
    )
    print_epoch("500x375 JPEGs, augmented", dataset, np.zeros(len(split)), 24)
    # The files repeat, but each image has boxes, and so cache entries, of its own.
    large = synthetic.create_dataset({"train": VG150_TRAIN_COUNT}).split("train")
    paths = [split.image_paths[index % FILE_COUNT] for index in range(len(large))]
    dataset = create_cached_dataset(replace(large, image_paths=paths))
    for epoch in ("first", "second"):
        print_epoch(f"Cached features, {epoch} epoch", dataset, np.diff(large.box_offsets), 256)
