"""A run is reused exactly if its weights cannot differ, and seeds share one lineage."""

import hashlib
import importlib
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import sgg
from sgg.api import build_training_config
from sgg.benchmark import Benchmark
from sgg.modeling import registry
from sgg.modeling.code_digest import hash_installed_model
from sgg.modeling.registry import find_model
from sgg.training.checkpoint import TrainingState
from sgg.training.train import train_model
from sgg.utils.device import ExecutionConfig
from tests.model_fixtures import CPU, GATED

HEAD = """
import sgg
{imports}

@sgg.register("mine")
class Mine(sgg.PredicateHead):
    def forward(self, entities, pairs):
        {local_imports}
        return [{call}(x) for x in pairs if x in {{"a", "b"}}]
"""
SETTINGS = {"epochs": 2, "hidden": 8}


@pytest.fixture
def annotations(data):
    """The dataset without its images."""
    splits = {name: replace(s, image_paths=[""] * len(s)) for name, s in data.splits.items()}
    return sgg.Dataset("labels", data.vocabulary, splits)


@pytest.mark.parametrize("source", ["file", "decorator", "package"])
@pytest.mark.parametrize(
    ("imports", "local_imports", "call"),
    [
        ("from my_models.layers import scale", "", "scale"),
        ("import my_models.layers", "", "my_models.layers.scale"),
        ("", "from my_models import layers", "layers.scale"),
    ],
)
def test_code_digest_follows_imports_and_ignores_comments(
    tmp_path, monkeypatch, source, imports, local_imports, call
):
    root = tmp_path / ("site-packages" if source == "package" else "project")
    (package := root / "my_models").mkdir(parents=True)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(registry, "_decorated", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {
        "__init__": "",
        "head": HEAD.format(imports=imports, local_imports=local_imports, call=call),
        "layers": "from .constants import FACTOR\ndef scale(x):\n    return FACTOR * x\n",
        "constants": "FACTOR = 2\n",
        "unused": "FACTOR = 2\n",
    }

    def compute_digest(module="head", old="", new=""):
        for name, text in (files | {module: files[module].replace(old, new)}).items():
            (package / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        try:
            if source == "file":
                return find_model(str(package / "head.py")).code_digest
            if source == "package":
                return hash_installed_model(importlib.import_module("my_models.head").Mine)
            exec((package / "head.py").read_text(), {"__name__": "notebook"})
            return find_model("mine").code_digest
        finally:
            for name in [name for name in sys.modules if name.startswith("my_models")]:
                del sys.modules[name]

    original = compute_digest()
    assert original == compute_digest(
        "head", "pairs):", 'pairs):\n        """Text."""  # comment\n'
    )
    assert original == compute_digest("head", "Head):", 'Head):\n    """Text."""\n')
    assert original == compute_digest("head", " for x", "\n for x")
    assert original == compute_digest("layers", "FACTOR * x", "(FACTOR*x)  # comment")
    assert original == compute_digest("unused", "2", "3")
    assert original != compute_digest("head", '"b"', '"c"')
    assert original != compute_digest("head", "Head):", "Head):\n    version = 2")
    assert original != compute_digest("layers", "*", "+")
    assert original != compute_digest("constants", "2", "3")


@pytest.mark.parametrize(
    "value",
    [
        "SimpleNamespace(scale=2)",
        "torch.tensor([2])",
        "partial(max, 2)",
        "Config(2)",
        "Schedule(epochs=2)",
        "Path('weights2.pt')",
        "range(2)",
        "np.int16(2)",
        "torch.nn.Dropout(0.2)",
    ],
)
def test_code_digest_covers_the_state_of_a_global_object(monkeypatch, value):
    monkeypatch.setattr(registry, "_decorated", {})
    imports = """
import numpy as np
import torch
from functools import partial
from pathlib import Path
from sgg.config.training import Schedule
from types import SimpleNamespace
class Config:
    def __init__(self, scale): self.scale = scale
"""

    def compute_digest(value):
        source = HEAD.format(imports=f"{imports}VALUE = {value}", local_imports="", call="VALUE")
        exec(source, {"__name__": "notebook"})
        return find_model("mine").code_digest

    assert compute_digest(value) == compute_digest(value) != compute_digest(value.replace("2", "3"))


def test_inference_setting_is_scored_again_without_retraining(annotations, tmp_path):
    def run_benchmark(directory, **settings):
        overrides = {f"motifs.{key}": value for key, value in (SETTINGS | settings).items()}
        benchmark = Benchmark(
            annotations, tmp_path / directory, CPU, ["motifs"], overrides=overrides
        )
        return benchmark.run()[0]

    baseline, path = run_benchmark("reused"), tmp_path / "reused/runs/motifs-predcls-seed0"
    modified_time = (path / "model.safetensors").stat().st_mtime_ns
    fingerprint = sgg.load(path).fingerprint
    reused, fresh = (run_benchmark(name, logit_adjustment=5) for name in ("reused", "fresh"))
    assert (path / "model.safetensors").stat().st_mtime_ns == modified_time
    assert reused.per_image == fresh.per_image != baseline.per_image
    assert (reused.variant, reused.recipe_fingerprint) == (fresh.variant, fresh.recipe_fingerprint)
    assert sgg.load(path).model.logit_adjustment == 5
    assert sgg.load(path).fingerprint != fingerprint
    assert run_benchmark("reused").per_image == baseline.per_image


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("multigraph", {}, {"logit_adjustment", "mean_recall_weight"}),
        ("sgtr", {}, {"test_top", "picks"}),
        ("motifs", {"keep": "best"}, set()),
    ],
)
def test_settings_that_training_reads_are_not_inference_only(model, settings, expected):
    entry = find_model(model)
    assert entry.get_inference_only_settings(entry.resolve_settings("quick", settings)) == expected


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("model", ["motifs", GATED], ids=["built-in", "file"])
def test_run_of_an_earlier_release_is_reused_or_resumed(
    annotations, tmp_path, monkeypatch, model, is_interrupted
):
    config = build_training_config(model, annotations, settings=SETTINGS)
    train, save, saves = (
        partial(train_model, config, tmp_path, ExecutionConfig()),
        TrainingState.save,
        [],
    )

    def save_and_interrupt(*arguments):
        saves.append(save(*arguments))
        if is_interrupted and len(saves) == 1:
            raise InterruptedError

    monkeypatch.setattr(TrainingState, "save", save_and_interrupt)
    if is_interrupted:
        with pytest.raises(InterruptedError):
            train()
    else:
        train()
    (file,) = tmp_path.rglob("run.json")
    info = json.loads(file.read_text())
    file_digest = hashlib.sha256(Path(GATED.rpartition(":")[0]).read_bytes()).hexdigest()[:16]
    info["recipe"]["code"] = "f1310f6ce80e76a4" if model == "motifs" else file_digest
    del info["lineage"], info["checksum"], info["recipe"]["settings"]["crop"]
    info["recipe"]["settings"]["precision"], info["versions"]["sgg-suite"] = "fp32", "0.3.0"
    file.write_text(json.dumps(info))
    assert train(resume=True).config == config.run_config
    assert len(saves) == 2


@pytest.mark.parametrize(("model", "message"), [("freq", "code"), ("detr", "detector code")])
def test_version_increment_retrains(data, tiny_detr, tmp_path, monkeypatch, model, message):
    settings = {f"detr.{key}": value for key, value in (tiny_detr | {"steps": 0}).items()}
    sgg.train("freq", data, tmp_path, settings=settings)
    monkeypatch.setattr(find_model(model).cls, "version", 2)
    with pytest.raises(sgg.InputError, match=rf"different run \({message}\)"):
        sgg.train("freq", data, tmp_path, settings=settings, resume=True)


def test_recipe_fingerprint_covers_the_lineage_without_seeds(annotations, tmp_path):
    def train_lineage(seed, source_size):
        source = sgg.Dataset(
            "d", annotations.vocabulary, {"train": annotations.split("train")[:source_size]}
        )
        path = tmp_path / f"{seed}-{source_size}"
        run = sgg.train("freq", source, path / "source", seed=seed)
        for name in ("child", "grandchild"):
            run = sgg.train("freq", annotations, path / name, seed=seed, init=run.path)
        return run.evaluate(annotations, "predcls").recipe_fingerprint

    assert train_lineage(0, 6) == train_lineage(1, 6) != train_lineage(1, 7)


def test_overwriting_the_detector_leaves_no_stale_seed(data, tiny_detr, tmp_path):
    overrides = {f"detr.{key}": value for key, value in (tiny_detr | {"steps": 0}).items()}
    benchmark = Benchmark(
        data, tmp_path, CPU, ["freq"], [sgg.Task.SGCLS], (0, 1), overrides=overrides
    )
    first, second = benchmark.run()
    assert first.recipe_fingerprint == second.recipe_fingerprint
    overrides = overrides | {"detr.max_detections": 3}
    (current,) = replace(benchmark, seeds=(0,), overrides=overrides, overwrite=True).run()
    assert current.recipe_fingerprint != second.recipe_fingerprint
    assert [file.name for file in (tmp_path / "results").iterdir()] == ["freq-sgcls-seed0.json"]


def test_results_on_a_changed_test_split_are_removed(annotations, tmp_path):
    Benchmark(annotations, tmp_path, CPU, ["freq"], seeds=(0, 1)).run()
    changed = replace(
        annotations, splits=annotations.splits | {"test": annotations.split("test")[:2]}
    )
    Benchmark(changed, tmp_path, CPU, ["freq"]).run()
    assert [sgg.Result.load(file).images for file in (tmp_path / "results").iterdir()] == [2]


def test_library_calls_preserve_global_random_state(data, detector, tmp_path):
    state = torch.get_rng_state()
    sgg.train("motifs", data, tmp_path, detector=detector.path, settings=SETTINGS)
    run = sgg.load(tmp_path)
    run.evaluate(data, "sgdet")
    run.predict(data.split("test")[0].image)
    assert torch.equal(torch.get_rng_state(), state)
