"""What every import shares: bad input, the vocabulary, and the commands that take its run."""

import os

import pytest
import torch
from PIL import Image

import sgg
from sgg.data_prep.images import ResizeLimits
from sgg.data_prep.store import write_dataset
from sgg.evaluation.published import VG150_VOCABULARY
from sgg.modeling.registry import find_model
from tests.checkpoints.sgb_fixtures import write_tiny_checkpoint
from tests.checkpoints.test_reltr import build_tiny_weights


@pytest.mark.parametrize(
    ("limits", "size", "expected"),
    [
        (ResizeLimits(256, 320, rounding="floor"), (150, 129), (297, 256)),
        (ResizeLimits(256, 320, rounding="half-up"), (150, 129), (298, 256)),
        (ResizeLimits(600, 1000, rounding="floor"), (100, 350), (286, 1001)),
        (ResizeLimits(3, 100, rounding="half-up"), (2, 3), (3, 5)),
        (ResizeLimits(3, 100), (2, 3), (3, 4)),
    ],
)
def test_resize_rules_match_known_values(limits, size, expected):
    assert limits.compute_size(size) == expected


def test_vg150_vocabulary_matches_dataset(shared):
    assert sgg.open_dataset(shared / "data/vg150-photos").vocabulary == VG150_VOCABULARY


def test_other_class_counts_require_dataset(data, tmp_path):
    path = write_tiny_checkpoint(tmp_path / "source", len(data.vocabulary.objects))
    with pytest.raises(sgg.InputError, match=r"4 object classes, and VG150 has 150 .* --data"):
        sgg.import_checkpoint(path, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert sgg.import_checkpoint(path, tmp_path / "run", data=data).vocabulary == data.vocabulary


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_stored_code_is_not_executed(cli, tmp_path):
    content = {"model": build_tiny_weights(), "args": Payload(tmp_path / "executed")}
    torch.save(content, path := tmp_path / "checkpoint.pth")
    assert "Error: " in cli("import-checkpoint", path, "--out", tmp_path / "run", fails=True).err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "holds no weights"),
        ({"fc.weight": torch.ones(1)}, "is not a checkpoint of SGTR, .* fc.weight"),
        (build_tiny_weights() | {"extra.weight": torch.ones(1)}, "1 tensors .* extra.weight"),
        (build_tiny_weights() | {"input_proj.bias": torch.full([8], torch.nan)}, "holds NaN"),
        (build_tiny_weights() | {"input_proj.bias": torch.ones(9)}, "does not fit"),
    ],
)
def test_invalid_checkpoint_writes_nothing(tmp_path, content, message):
    torch.save(content, path := tmp_path / "checkpoint.pth")
    with pytest.raises(sgg.InputError, match=message):
        sgg.import_checkpoint(path, tmp_path / "run")
    with pytest.raises(sgg.InputError, match=r"is a directory.*checkpoint\.pth"):
        sgg.import_checkpoint(tmp_path, tmp_path / "run")
    assert list(tmp_path.iterdir()) == [path]


def test_imported_run_is_a_benchmark_row(cli, tmp_path):
    Image.effect_noise((64, 48), 50).save(image := tmp_path / "image.png")
    graph = sgg.SceneGraph(0, 64, 48, [[0, 0, 30, 30], [9, 9, 60, 40]], [0, 1], [(0, 1, 0)], image)
    splits = {"test": sgg.Split.from_graphs([graph])}
    write_dataset(sgg.Dataset("one", VG150_VOCABULARY, splits), data := tmp_path / "one.h5")
    torch.save(build_tiny_weights(), path := tmp_path / "checkpoint.pth")
    run, output_directory = tmp_path / "run", tmp_path / "benchmark"
    cli("import-checkpoint", path, "--out", run, "--set", "short_side=64")
    assert "--overwrite" in cli("import-checkpoint", path, "--out", run, fails=True).err
    command = "benchmark", "--data", data, "--models", run, "--out", output_directory
    first, second = cli(*command), cli(*command)
    assert "reltr (imported, duplicates kept)" in first.out and second.out == first.out
    assert "Scoring" in first.err and "Scoring" not in second.err and "Excluded" not in second.err
    results = map(sgg.Result.load, (output_directory / "results").iterdir())
    assert {result.task for result in results} == set(sgg.Task.of_graphs())
    assert "as_released=False" in cli(*command, "--set", "*.as_released=false").out
    assert len(list((output_directory / "results").iterdir())) == 6
    torch.save(build_tiny_weights(), path)
    cli("import-checkpoint", path, "--out", run, "--set", "short_side=64", "--overwrite")
    assert cli(*command).err.count("its run has been replaced") == 6
    assert len(list((output_directory / "results").iterdir())) == 3


def test_tensor_of_wrong_rank_is_rejected(tmp_path):
    tensors = {"roi_heads.box.predictor.cls_score.weight": torch.tensor(1.0)}
    with pytest.raises(sgg.InputError, match="does not have the layout of Scene-Graph-Benchmark"):
        sgg.import_checkpoint(write_tiny_checkpoint(tmp_path, tensors=tensors), tmp_path / "run")


def test_init_keeps_default_of_setting_that_its_run_lacks():
    settings = find_model("sgtr").select_architecture_settings({"queries": 7})
    assert (settings["queries"], settings["follows_release"]) == (7, False)
