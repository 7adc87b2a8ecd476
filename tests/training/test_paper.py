"""The `paper` presets at full size, for one step on real images, from random weights."""

import pytest
import torch
from transformers import DetrConfig, TimmBackboneConfig

import sgg
from sgg.api import build_training_config
from sgg.data_prep.store import write_dataset
from sgg.modeling.detectors.detr_base import build_network
from sgg.training.checkpoint import TrainingState
from sgg.utils.weights import read_tensors
from tests.model_fixtures import as_options


@pytest.mark.slow
def test_paper_presets_train_one_step_and_list_published_results(
    cli, shared, tmp_path, monkeypatch
):
    monkeypatch.setattr(TrainingState, "save", lambda *_: None)  # a checkpoint would be 2 GB
    source = sgg.open_dataset(shared / "data/vg150-photos")
    splits = {name: split[:1] for name, split in source.splits.items()}
    write_dataset(sgg.Dataset("subset", source.vocabulary, splits), tmp_path / "subset.h5")
    backbone = TimmBackboneConfig(backbone="resnet101", out_indices=[1, 2, 3, 4])
    network = build_network(source.vocabulary, DetrConfig(backbone_config=backbone).to_diff_dict())
    network.save_pretrained(tmp_path / "r101")

    one_step = {"steps": 1, "keep": "last"}
    rcnn = one_step | {"source": "none", "proposals": 30, "max_detections": 5, "min_score": 0}
    options = [
        *as_options(one_step | {"source": tmp_path / "r101"}, "detr."),
        *as_options(rcnn, "faster-rcnn."),
        *as_options(one_step, "*."),
        *as_options({"warm_up_start": 0.01}, "sgtr."),  # the preset's first update is below 1 ulp
    ]
    command = ("--data", tmp_path / "subset.h5", "--models", "motifs,sgtr", "--preset", "paper")
    table = cli("benchmark", *command, "--out", tmp_path / "out", *options).out
    assert "SGTR release (quoted)" in table and " 58.50 |" in table
    assert "do not all share one detector (faster-rcnn" in table

    def read_weights(run, part="model"):
        return read_tensors(tmp_path / f"out/runs/{run}/{part}.safetensors")

    name = "model.backbone.model.layer4.0.downsample.0.weight"
    assert not read_weights("detr", "detector")[f"network.{name}"].equal(network.state_dict()[name])
    name = "network.class_labels_classifier.weight"
    assert not read_weights("sgtr-seed0", "detector")[name].equal(
        read_weights("detr", "detector")[name]
    )
    assert (read_weights("sgtr-seed0")["generator.predicate_head.bias"] != torch.tensor(-4.6)).all()
    first, second = read_weights("motifs-sgcls-seed0"), read_weights("motifs-seed0")
    assert first["head.object_context.cells.0.from_input.weight"].shape == (6 * 512, 4424)
    copy, original = first["head.pair.layers.1.weight"], read_weights("faster-rcnn", "detector")
    assert 0 < (copy - original["network.roi_heads.box_head.fc6.weight"]).abs().max() < 1e-3
    assert not first["head.decoder.out.bias"].equal(second["head.decoder.out.bias"])


def test_paper_preset_trains_predcls_as_sgcls(data):
    splits = data.splits | {"val": data.split("test")}
    dataset = sgg.Dataset("d", data.vocabulary, splits)
    config = build_training_config("motifs", dataset, task="predcls", preset="paper").run_config
    assert (config.task, config.detector) == ("sgcls", "faster-rcnn")


def test_open_images_selects_its_paper_preset(data):
    vocabulary = sgg.Vocabulary(data.vocabulary.objects, ["holds", "interacts_with", "inside_of"])
    splits = data.splits | {"val": data.split("test")}
    dataset = sgg.Dataset("oi", vocabulary, splits)
    config = build_training_config("sgtr", dataset, preset="paper").run_config
    assert (config.preset, config.settings["predicate_loss"]) == ("paper-open-images", "softmax")
    assert config.detector_settings["short_side"] == 720
