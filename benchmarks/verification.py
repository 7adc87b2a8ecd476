"""Checksum verification"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import sgg
from benchmarks import synthetic
from benchmarks.timing import format_seconds, print_header, print_row
from sgg.data.feature_cache import FeatureCache
from sgg.data_prep.store import write_dataset

REPEATS, SCORED_IMAGES, CACHE_ENTRIES = 9, 2000, 50
Workloads = dict[str, Callable[[], object]]


class NullHash:
    """Replaces the hash function, so that the same code runs without reading the content."""

    def update(self, buffer: object) -> None:
        pass

    def hexdigest(self) -> str:
        return "0" * 16


@contextmanager
def disable_hashing() -> Iterator[None]:
    """Replace the hash functions of stored files and of cache entries."""
    with (
        patch("sgg.data_prep.checksums.xxh3_64", NullHash),
        patch("sgg.data.feature_cache.xxh3_64_intdigest", lambda *_: 0),
    ):
        yield


def create_workloads(directory: Path, dataset: sgg.Dataset) -> Workloads:
    """Write one file of each format into `directory`, and return the calls that read them."""
    write_dataset(dataset, dataset_path := directory / "dataset.h5")
    vocabulary, test = dataset.vocabulary, dataset.split("test")[:SCORED_IMAGES]
    predictions = (
        sgg.Prediction(**synthetic.create_noisy_prediction(graph, vocabulary, seed))
        for seed, graph in enumerate(test)
    )
    sgg.write_predictions(predictions_path := directory / "predictions.h5", predictions, vocabulary)
    subset = sgg.Dataset(dataset.name, vocabulary, {"test": test})
    score = partial(sgg.score_file, predictions_path, subset)
    score().save(result_path := directory / "result.json")
    run_path = synthetic.create_untrained_run("multigraph", directory / "model").path
    cache, features = FeatureCache(), np.ones((2048, 19, 25), np.float16)

    sample_keys = [index.to_bytes(16, "little") for index in range(CACHE_ENTRIES)]
    cache.write_entries(directory.name, dict.fromkeys(sample_keys, features))

    def read_entries(dtype: torch.dtype) -> None:
        for key in sample_keys:
            (entry,) = cache.read_entries(directory.name, [key])
            torch.from_numpy(entry).to(dtype)

    read_entries(torch.float16)
    return {
        "`open_dataset`, the size of VG150": partial(sgg.open_dataset, dataset_path),
        f"`score_file`, {SCORED_IMAGES:,} images in HDF5": score,
        "`Result.load` of that": partial(sgg.Result.load, result_path),
        "`load`, `multigraph` on DETR-R50": partial(sgg.load, run_path),
        f"{CACHE_ENTRIES} cache entries of 1.9 MB, as float32": partial(
            read_entries, torch.float32
        ),
        "The same entries, only read": partial(read_entries, torch.float16),
    }


def measure_cpu_seconds(workload: Callable[[], object]) -> float:
    gc.collect()
    start = time.process_time()
    workload()
    return time.process_time() - start


def main(directory: Path) -> None:
    dataset = synthetic.create_dataset(
        {"train": synthetic.VG150_TRAIN_SIZE, "test": synthetic.VG150_TEST_SIZE}
    )
    verified = create_workloads(directory / "verified", dataset)
    with disable_hashing():
        unverified = create_workloads(directory / "unverified", dataset)
    print_header("Work", "Without hashing, CPU s", "Verified, CPU s", "Added")
    for name in verified:
        samples = []
        for _ in range(REPEATS):
            with disable_hashing():
                baseline = measure_cpu_seconds(unverified[name])
            samples.append((baseline, measure_cpu_seconds(verified[name])))
        baseline, total = np.min(samples, axis=0)
        print_row(name, *map(format_seconds, (baseline, total)), f"{total / baseline - 1:+.0%}")
