"""A training epoch, with and without the feature cache"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import sgg
from benchmarks.synthetic import create_dataset, write_random_detr
from benchmarks.timing import format_seconds, measure_seconds, print_header, print_row
from sgg.training.trainer import Trainer

IMAGE_COUNT = 48


def measure_training_seconds(model: str, data: sgg.Dataset, **options: Any) -> float:
    """Return the time that `sgg.train` spends in the training loop, after filling the cache."""
    train, durations = Trainer.train, []

    def time_training(trainer: Trainer) -> None:
        durations.append(measure_seconds(partial(train, trainer)))

    with patch.object(Trainer, "train", time_training), TemporaryDirectory() as directory:
        sgg.train(model, data, directory, **options)
    return sum(durations)


def main(directory: Path) -> None:
    data = create_dataset({"train": IMAGE_COUNT}, directory / "images")
    settings = {"source": write_random_detr(directory / "source", "resnet50"), "steps": 0}
    sgg.train("detr", data, directory / "detr", settings=settings, device="cpu")
    options = {"detector": directory / "detr", "settings": {"epochs": 1}, "device": "cpu"}
    print_header("Model", "Without the cache, s", "From the cache, s", "Ratio")
    for name in ("motifs", "multigraph", "sgtr"):
        uncached, cached = (
            measure_training_seconds(name, data, cache=cache, **options) for cache in (False, True)
        )
        print_row(
            f"`{name}`", *map(format_seconds, (uncached, cached)), f"{uncached / cached:.1f}x"
        )
