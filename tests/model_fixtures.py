"""Small trained models that the tests share, and access to their inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.data.dataset import SceneGraphDataset
from sgg.structures.batch import SampleIndex
from sgg.training.config import SourceRun

CPU = torch.device("cpu")
GATED = f"{Path(__file__).parents[1] / 'examples/gated.py'}:Gated"
RELEASED = {"released": True, "trained_bias": True, "sampling": "motifs", "sgdet_epochs": 1}
SMALL = {
    "freq": {},
    "freq-overlap": {},
    "motifs": {"epochs": 2, "hidden": 16, "pair_width": 16},
    "motifs-random": {"epochs": 1, "hidden": 16, "pair_width": 16},
    "motifs-nocontext": {"epochs": 1, "pair_width": 16, **RELEASED},
    "motifs-confidence": {"epochs": 1, "hidden": 16, "pair_width": 16, **RELEASED},
    "multigraph": {"epochs": 2, "hidden": 16},
    GATED: {"epochs": 2, "hidden": 16},
    "sgtr": {"epochs": 2, "queries": 8, "ffn": 32},
}


def as_options(settings, prefix=""):
    """Return `settings` as `--set` arguments."""
    return [part for key, value in settings.items() for part in ("--set", f"{prefix}{key}={value}")]


def load_batch(run, graphs, task):
    """Return `graphs` as one batch, with the features that `run` reads for `task`."""
    builder = run.create_builder(sgg.Task.parse(task))
    dataset = SceneGraphDataset(graphs, builder.task is sgg.Task.PREDCLS)
    indices = [SampleIndex(position) for position in range(len(graphs))]
    (batch,) = run.extractor.iterate_batches(dataset, builder.feature_names, [indices])
    return batch


def build_inputs(run, graphs, task):
    """Return the entities and the ground truth of `graphs`."""
    batch = load_batch(run, graphs, task)
    return run.create_builder(sgg.Task.parse(task)).build_entities(batch), batch.targets


def build_entities(run, graphs, task):
    return build_inputs(run, graphs, task)[0]


@pytest.fixture(scope="session")
def data(scenes):
    return sgg.open_dataset(scenes)


@pytest.fixture(scope="session")
def detector(data, tiny_detr, tmp_path_factory):
    """The run of a tiny DETR, as a `SourceRun`."""
    run = sgg.train("detr", data, tmp_path_factory.mktemp("detr"), settings=tiny_detr, device=CPU)
    return SourceRun.from_path(run.path)


@pytest.fixture(scope="session")
def train(data, detector, tmp_path_factory):
    """A function that trains a small model on the tiny detector, and returns the run."""

    def train_small_model(name, **overrides):
        directory, settings = tmp_path_factory.mktemp("run"), SMALL[name] | overrides
        return sgg.train(name, data, directory, settings=settings, detector=detector, device=CPU)

    return train_small_model


@pytest.fixture(scope="session", params=SMALL, ids=lambda name: name.rpartition(":")[2])
def run(request, train):
    """A trained run of each model in `SMALL`."""
    return train(request.param)


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Four noise images of different shapes, with 2, 5, 1 and 7 boxes."""
    rng, directory, graphs = np.random.default_rng(0), tmp_path_factory.mktemp("mixed"), []
    for count, width, height in [(2, 200, 90), (5, 100, 230), (1, 64, 64), (7, 160, 120)]:
        path = directory / f"{count}.png"
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
        boxes = np.sort(rng.random((count, 2, 2)), 1).reshape(-1, 4) * ([width, height] * 2)
        relations = [(box, box + 1, box % 3) for box in range(count - 1)]
        labels = rng.integers(4, size=count)
        graphs.append(sgg.SceneGraph(count, width, height, boxes, labels, relations, path))
    return graphs
