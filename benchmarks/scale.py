"""Scale and limits"""

from pathlib import Path

import numpy as np

import sgg
from benchmarks import synthetic
from benchmarks.timing import measure_command, print_header, print_row
from sgg.data_prep.store import write_dataset
from sgg.data_prep.validation.limits import MAX_BOXES


def repeat_first_boxes(data: sgg.Dataset, box_count: int) -> sgg.Dataset:
    """Return `data` with `box_count` boxes in the first image of each split."""
    splits = {}
    for name, (first, *remaining) in data.splits.items():
        indices = np.arange(box_count) % len(first.boxes)
        boxes = first.boxes[indices] + np.arange(box_count)[:, None] / 10
        first = first.replace(boxes=boxes, labels=first.labels[indices])
        splits[name] = sgg.Split.from_graphs([first, *remaining])
    return sgg.Dataset(data.name, data.vocabulary, splits)


def benchmark_dataset(
    label: str, data: sgg.Dataset, directory: Path, *, fails: bool = False
) -> None:
    """Print the time and memory of `sgg train` and `sgg eval` on `data`."""
    write_dataset(data, directory / "data.h5")
    options = ("--data", "data.h5", "--task", "predcls")
    train = ("train", "multigraph", *options, "--out", "run", "--overwrite", "--set", "epochs=1")
    training, evaluation = (
        measure_command("sgg", *arguments, cwd=directory, fails=fails)
        for arguments in (train, ("eval", "run", *options))
    )
    print_row(label, *training.cells, *evaluation.cells)


def main(directory: Path) -> None:
    print_header("Labels", "`sgg train`, s", "Peak MB", "`sgg eval`, s", "Peak MB")
    for divisor in (10, 1):
        sizes = {
            "train": synthetic.VG150_TRAIN_SIZE // divisor,
            "test": synthetic.VG150_TEST_SIZE // divisor,
        }
        label = "{train:,} and {test:,} images".format(**sizes)
        benchmark_dataset(label, synthetic.create_dataset(sizes), directory)
    sizes = {"train": 500, "test": 500}
    data = synthetic.create_dataset(sizes)
    benchmark_dataset("500 and 500", data, directory)
    label = f"One of each with {MAX_BOXES} boxes"
    benchmark_dataset(label, repeat_first_boxes(data, MAX_BOXES), directory)
    label = "With 1,000 boxes: rejected"
    benchmark_dataset(label, repeat_first_boxes(data, 1000), directory, fails=True)
    data = synthetic.create_dataset(sizes, vocabulary=synthetic.create_vocabulary(600, 300))
    benchmark_dataset("600 labels and 300 predicates", data, directory)

    print_header("Image", "`sgg predict --draw`, s", "Peak MB")
    run = synthetic.create_untrained_run("multigraph", directory / "model")
    for label, size in (("0.5", (800, 600)), ("100", (12_000, 8_400)), ("200", (16_000, 12_500))):
        synthetic.create_image(size).save(directory / "image.jpg")
        arguments = ("predict", run.path, "image.jpg", "--out", f"{label}.jsonl", "--draw", "drawn")
        fails = label == "200"
        measurement = measure_command("sgg", *arguments, cwd=directory, fails=fails)
        print_row(f"{label} megapixels{': rejected' * fails}", *measurement.cells)
