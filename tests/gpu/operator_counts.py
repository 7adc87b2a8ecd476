"""Count the operators and the host waits of a training step and an inference batch.

Usage: python -m tests.gpu.operator_counts [NAME ...]. It prints JSON, with one entry for each name.
"""

import json
import logging
import os
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import sgg
from benchmarks import synthetic
from benchmarks.gpu import TINY_ONE_STAGE
from sgg.training.trainer import Trainer
from tests.checkpoints.sgb_fixtures import write_tiny_checkpoint
from tests.conftest import write_tiny_detr
from tests.gpu.simulated import operators, simulate_device, waits

BATCH_SIZES = (2, 24)
IMAGE_SIZES = [(64, 48), (40, 64), (56, 56), (64, 36)]
SHORT = {"steps": 2, "keep": "last", "validate_every": None, "decay": "cosine", "milestones": []}
DETR = {"short_side": 48, "long_side": 64, "max_detections": 6, "min_score": 0, "nms": 1}
RCNN = DETR | {"backbone": "resnet18-fpn", "source": "none", "proposals": 8}
MOTIFS = dict.fromkeys(("hidden", "embedding", "decoder_embedding", "appearance", "pair_width"), 8)
SGTR = {"queries": 8, "ffn": 8, "rounds": 2, "encoder_layers": 1, "scales": [40, 48], "picks": 8}
ONE_STAGE = TINY_ONE_STAGE | {"encoder_layers": 1, "decoder_layers": 2, "scales": [64, 72]}
ONE_STAGE |= {"preliminary_scales": [48]}
SGB = {"hidden": 8, "embedding": 8, "appearance": 16, "pair_width": 16, "union_channels": 8}
# For each name: the model, its preset, its detector and its settings.
CASES = {
    "sgtr": ("sgtr", "paper", "detr", SGTR),
    "multigraph": ("multigraph", "quick", "detr", {"hidden": 8}),
    "motifs": ("motifs", "paper", "faster-rcnn", MOTIFS | {"sgdet_epochs": 0}),
    "motifs-sgdet": ("motifs", "paper", "faster-rcnn", MOTIFS | {"epochs": 0}),
    "detr": ("detr", "paper", None, DETR | {"scales": [40, 48], "classifier_epochs": 0}),
    "reltr": ("reltr", "paper", None, ONE_STAGE | {"entity_queries": 8, "triplet_queries": 8}),
    "egtr": ("egtr", "paper", None, ONE_STAGE | {"queries": 8, "detector_epochs": 0}),
    "sgb-motifs": ("sgb-motifs", "paper", "sgb-rcnn", SGB),
    "sgb-causal-motifs": ("sgb-causal-motifs", "paper", "sgb-rcnn", SGB),
    "faster-rcnn": ("faster-rcnn", "quick", None, RCNN),
}


def create_dataset(directory):
    """Images of four shapes. Each has four boxes, as a recurrent model takes a step for each."""
    rng, graphs = np.random.default_rng(0), []
    for index in range(max(BATCH_SIZES)):
        size = np.add(IMAGE_SIZES[index % len(IMAGE_SIZES)], (index // len(IMAGE_SIZES), 0))
        synthetic.create_image(tuple(size), index).save(path := directory / f"{index}.png")
        boxes = (rng.random((4, 4)) + np.array([0, 0, 1, 1])) / 2 * np.tile(size, 2)
        relations = [(box, box + 1, box) for box in range(1 + index % 3)]
        graphs.append(sgg.SceneGraph(index, *size, boxes, rng.integers(5, size=4), relations, path))
    splits = {"train": sgg.Split.from_graphs(graphs)}
    return sgg.Dataset("mixed", synthetic.create_vocabulary(5, 4), splits)


def count_events(function, *arguments):
    operator_count, wait_count = operators.total(), len(waits)
    function(*arguments)
    return {"operators": operators.total() - operator_count, "waits": Counter(waits[wait_count:])}


def measure_case(name, directory, data, device):
    model, preset, detector, settings = CASES[name]
    source, report, run_step = {"source": str(directory / "source")}, {}, Trainer.run_step
    options = {"device": device, "overwrite": True}
    if detector == "sgb-rcnn":
        checkpoint = write_tiny_checkpoint(directory / "sgb", len(data.vocabulary.objects))
        sgg.import_checkpoint(checkpoint, directory / detector, data=data, overwrite=True)
    elif detector and not (directory / detector).exists():
        detector_settings = (DETR | source if detector == "detr" else RCNN) | {"steps": 0}
        sgg.train(detector, data, directory / detector, settings=detector_settings, device="cpu")
    options |= {"preset": preset, "detector": detector and directory / detector}
    options["task"] = "sgcls" if name == "sgb-motifs" else None
    for size in BATCH_SIZES:

        def record_step(*arguments, size=size):
            report[f"training {size}"] = count_events(run_step, *arguments)

        subset = sgg.Dataset("subset", data.vocabulary, {"train": data.split("train")[:size]})
        overrides = SHORT | settings | {"batch_size": size} | (source if model == "detr" else {})
        with patch.object(Trainer, "run_step", record_step):
            sgg.train(model, subset, directory / "run", settings=overrides, **options)
    run = sgg.load(directory / "run", device=device, cache=False)
    for size in (1, *BATCH_SIZES) if run.model else ():  # the first call fuses the backbone
        predictions = run.predict_split(data.split("train")[:size], "sgdet")
        report[f"inference {size}"] = count_events(list, predictions)
    report.pop("inference 1", None)
    return report


if __name__ == "__main__":
    logging.getLogger("sgg").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        root, os.environ["SGG_CACHE"] = Path(name), f"{name}/cache"
        write_tiny_detr(root / "source")
        dataset = create_dataset(root)
        with simulate_device() as simulated:
            reports = {n: measure_case(n, root, dataset, simulated) for n in sys.argv[1:] or CASES}
    print(json.dumps(reports, indent=1))
