"""Compare every model's results on a GPU with those on the CPU, and measure their throughput."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import sgg
from benchmarks import matching, synthetic
from benchmarks.throughput import PHASES, Meter, Workloads
from benchmarks.timing import print_header, print_row
from sgg.modeling.registry import RECOGNISER_GROUP, get_registered_model, list_model_names
from sgg.utils.device import ExecutionConfig
from sgg.utils.logging import logger

# Features are rounded to half precision, and a value may round the other way on a GPU.
TOLERANCE = 0.02
SHORT_SCHEDULE = {"steps": 3, "batch_size": 2}
RELEASED = {"released": True, "trained_bias": True, "sampling": "motifs", "sgdet_epochs": 1}
RCNN_SETTINGS = {"backbone": "resnet18-fpn", "source": "none", "short_side": 64, "proposals": 8}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgtr, with its DETR": ("sgtr", {"trains_detector": "decoder", "predicate_loss": "softmax"}),
    "multigraph, sampled": ("multigraph", {"max_pairs": 4}),
    "transformer, with TDE": ("transformer", {"tde": True}),
    "motifs, as released": ("motifs", RELEASED),
}
TINY_ONE_STAGE = {"backbone": "tiny", "source": "none", "short_side": 64, "dim": 64, "ffn": 64}
MOTIFS = {"detector": "faster-rcnn"}
# The batch size, the target in images per second, and the measurement. Training has the default
# precision.
WORKLOADS: dict[str, tuple[int, int | str, Callable[[Workloads, int], Meter]]] = {
    "sgtr-training": (24, 150, lambda w, n: w.measure_training("sgtr", "paper", n)),
    "detr-training": (18, 100, lambda w, n: w.measure_training("detr", "paper", n)),
    "sgtr-inference-bf16": (32, 450, lambda w, n: w.measure_inference("sgtr", "paper", n, "bf16")),
    "sgtr-inference-fp32": (32, "", lambda w, n: w.measure_inference("sgtr", "paper", n, "fp32")),
    "multigraph-inference-bf16": (
        32,
        800,
        lambda w, n: w.measure_inference("multigraph", "quick", n, "bf16"),
    ),
    "multigraph-training": (256, 10_000, lambda w, n: w.measure_training("multigraph", "quick", n)),
    "motifs-training": (
        6,
        150,
        lambda w, n: w.measure_training("motifs", "paper", n, task="sgcls", **MOTIFS),
    ),
    "motifs-training-sgdet": (
        6,
        40,
        lambda w, n: w.measure_training("motifs", "paper", n, epochs=0, **MOTIFS),
    ),
}


def compute_score_error(
    expected: sgg.Prediction, actual: sgg.Prediction, *, same_pairs: bool
) -> float:
    """Return the maximum difference of ranking scores, relative to the best expected score.

    With `same_pairs` the scores are compared pair by pair, and otherwise the top 20 by rank.
    """

    def sort_scores(prediction: sgg.Prediction) -> np.ndarray:
        scores = prediction.get_top_predicates()[1]
        if same_pairs:
            return scores[np.lexsort(prediction.pairs.T)]
        return np.sort(np.pad(scores, (20, 0)))[-20:]

    expected_scores = sort_scores(expected)
    errors = np.abs(expected_scores - sort_scores(actual))
    return float(errors.max(initial=0) / expected_scores.max(initial=1e-30))


def compute_missing_box_fraction(expected: sgg.Prediction, actual: sgg.Prediction) -> float:
    """Return the fraction of expected boxes with no match, by label and within two pixels."""
    is_close = np.abs(expected.boxes[:, None] - actual.boxes).max(2) <= 2
    is_matched = (is_close & (expected.labels[:, None] == actual.labels)).any(1)
    return float((~is_matched).sum() / max(len(is_matched), 1))


def compare_models(
    directory: Path, device: torch.device, detr_settings: dict[str, Any]
) -> Iterator[tuple[str, float]]:
    """Train each model on `device`. Yield its label and maximum error."""
    data = synthetic.create_dataset(
        {"train": 6, "test": 3},
        directory / "images",
        mean_boxes=4,
        vocabulary=synthetic.create_vocabulary(5, 4),
    )
    test = data.split("test")
    for name, settings in (("detr", detr_settings), ("faster-rcnn", RCNN_SETTINGS)):
        settings = SHORT_SCHEDULE | {"min_score": 0, "max_detections": 8} | settings
        sgg.train(name, data, directory / name, settings=settings, device=device, cache=False)
    models = {n: (n, {}) for n in list_model_names() if not get_registered_model(n).is_detector}
    for label, (name, settings) in (models | VARIANTS).items():
        detector = directory / ("faster-rcnn" if settings is RELEASED else "detr")
        settings = {} if name.startswith("freq") else SHORT_SCHEDULE | settings
        path, options = directory / "runs" / label, {"detector": detector, "settings": settings}
        if is_one_stage := get_registered_model(name).is_one_stage:
            options = {"settings": settings | TINY_ONE_STAGE}
        gpu_run = sgg.train(name, data, path, device=device, **options)
        runs, errors = (sgg.load(path, device="cpu"), gpu_run), []
        scores_all_pairs = not (is_one_stage or name.startswith(("sgtr", "associative", "freq")))
        for task in sgg.Task.of_graphs():
            same_pairs = scores_all_pairs and task is not sgg.Task.SGDET
            for pair in zip(*(list(run.predict_split(test, task)) for run in runs), strict=True):
                errors.append(compute_missing_box_fraction(*pair))
                errors.append(compute_score_error(*pair, same_pairs=same_pairs))
        yield label, max(errors)


def compare_recognisers(directory: Path, device: torch.device) -> Iterator[tuple[str, float]]:
    """Train each sketch recogniser on `device`. Yield its name and maximum score error."""
    ink_directory = directory / "ink"
    synthetic.write_drawings(ink_directory, 32)
    for label in range(4):
        (ink_directory / f"photo/{label}").mkdir(parents=True)
        synthetic.create_image((64, 64), label).save(ink_directory / f"photo/{label}/0.jpg")
    overrides = {
        "sketchnet": {"source": "none", "side": 32},
        "temporal": {"copies": 0, "rounds": 2},
    }
    for name in list_model_names(RECOGNISER_GROUP):
        settings, path = SHORT_SCHEDULE | overrides.get(name, {}), directory / name
        gpu_run = sgg.train_sketch(name, ink_directory, path, settings=settings, device=device)
        scores = [
            [
                np.mean([symbol["score"] for symbol in record.get("symbols", [record])])
                for record in run.predict(ink_directory / "0.ndjson")
            ]
            for run in (sgg.load_sketch(path, device="cpu"), gpu_run)
        ]
        yield name, float(np.abs(np.subtract(*scores)).max())


def print_throughput(workloads: Workloads, names: Collection[str]) -> None:
    """Print a row for each of `WORKLOADS` in `names`: its rate, its limit and its profile."""
    phases = [phase for *_, phase in PHASES]
    columns = ["Images per second", "Networks alone", "Target", "Step, ms", "Device busy, ms"]
    print_header("Work", *columns, *(f"Host: {phase}" for phase in [*phases, "other"]))
    for name, (batch_size, target, measure) in WORKLOADS.items():
        if name in names:
            times = measure(workloads, batch_size).milliseconds
            rates = (f"{1000 * batch_size / times[key]:,.0f}" for key in ("step", "networks"))
            host = [times[phase] for phase in phases]
            profile = [times["step"], times["kernels"], *host, times["step"] - sum(host)]
            print_row(f"{name}, batch {batch_size}", *rates, target, *(f"{t:.1f}" for t in profile))


def main() -> None:
    parts = ("check", *WORKLOADS, "latency", "matching")
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; default: all"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--data", help="a dataset with images; default: synthetic JPEGs")
    parser.add_argument("--steps", type=int, default=30, help="timed steps, after as many untimed")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    for unknown in set(selected := options.parts or parts) - set(parts):
        parser.error(f"unknown part {unknown!r}")
    try:
        device = ExecutionConfig.from_options(options.device).device
        data = sgg.open_dataset(options.data) if options.data else None
    except sgg.InputError as error:
        sys.exit(str(error))
    logger.setLevel(logging.ERROR)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{card}, torch {torch.__version__}, {data.name if data else 'synthetic images'}")
    errors = [0.0]
    with TemporaryDirectory() as name:
        directory, os.environ["SGG_CACHE"] = Path(name), f"{name}/cache"
        if "check" in selected:
            settings = {"source": synthetic.write_random_detr(directory / "source", "resnet50")}
            print_header("Model", "Maximum error to the CPU")
            for label, error in chain(
                compare_models(directory, device, settings),
                compare_recognisers(directory / "sketch", device),
            ):
                print_row(label, f"{error:.1e}")
                errors.append(error)
        data = data or synthetic.create_mixed_dataset(256, directory / "mixed")
        workloads = Workloads(data, directory / "timed", device, options.compile, options.steps)
        print_throughput(workloads, selected)
        if "latency" in selected:
            print_header("`Run.predict` on one file, `multigraph`", "Median, ms", "Target")
            for precision in ("fp32", "bf16"):
                print_row(precision, f"{workloads.measure_latency('multigraph', precision):.1f}", 9)
        if "matching" in selected:
            matching.main(directory / "matching", device)
    if not (max_error := np.max(errors)) <= TOLERANCE:  # NaN fails too
        sys.exit(f"The maximum error, {max_error:.3f}, exceeds {TOLERANCE}.")


if __name__ == "__main__":
    main()
