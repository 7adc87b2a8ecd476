import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sgg.cli import main
from sgg.data_prep.export import export_dataset
from sgg.data_prep.synthetic import render_scenes

pytest_plugins = ["tests.model_fixtures"]
SHARED = Path(__file__).resolve().parents[2] / "shared"
SLOWEST_FILES = (
    "test_install",
    "test_learning",
    "test_paper",
    "test_onnx",
    "test_scale",
    "test_gpu",
)


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, to balance the load between workers."""
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session")
def shared():
    """Real datasets and golden values, which are not part of the repository."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the reference data is not beside this checkout")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SGG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `sgg` in this process. With `fails=True` it must exit with an error."""

    def run_cli(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sgg", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsys.readouterr()
        assert bool(exit.value.code) == fails, err
        return SimpleNamespace(out=out, err=err)

    return run_cli


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small JSON Lines dataset with images."""
    root = tmp_path_factory.mktemp("scenes")
    export_dataset(render_scenes(root / "images", {"train": 12, "test": 4}), root / "data")
    return root / "data"


def write_tiny_detr(directory):
    """Save a random DETR that is small enough to train in a second."""
    import torch
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 8, 16, 16],
        depths=[1, 1, 1, 1],
        layer_type="basic",
        out_features=["stage3", "stage4"],
    )
    config = DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=10,
        id2label={0: "person", 1: "kite", 2: "sports ball"},
        **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 32 for part in ("encoder", "decoder")},
    )
    torch.manual_seed(0)
    network = DetrForObjectDetection(config)
    with torch.no_grad():  # with default weights, all queries predict nearly the same box and class
        for name, parameter in network.named_parameters():
            if "backbone" not in name and parameter.ndim == 2:
                parameter.normal_(0, 1 if "query" in name else 0.25)
    network.save_pretrained(directory)


@pytest.fixture(scope="session")
def tiny_detr(tmp_path_factory):
    """The settings of that DETR."""
    write_tiny_detr(directory := tmp_path_factory.mktemp("tiny-detr"))
    epochs = {"head_epochs": 1, "epochs": 1, "classifier_epochs": 1, "dense_epochs": 1}
    return {"source": str(directory), "short_side": 96, **epochs}
