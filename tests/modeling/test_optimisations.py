"""Optimisations change a model's results by rounding at most."""

import inspect

import numpy as np
import pytest
import timm
import torch
import typer
from scipy.optimize import linear_sum_assignment
from torch import nn
from transformers.models.detr.modeling_detr import replace_batch_norm

import sgg
from benchmarks import checkpoints, interface
from benchmarks.gpu import compute_score_error
from sgg.baselines.associative import SLOTS, _match_slots
from sgg.cli import app
from sgg.config.settings import get_arguments
from sgg.config.training import Schedule
from sgg.data.transforms import TrainingTransform
from sgg.inference import split_predictor
from sgg.modeling.detectors.detr import Detr
from sgg.modeling.detectors.resnet import FusedResNet, is_plain_resnet
from sgg.modeling.wide_linear import WideLinear
from sgg.training.stage_runner import StageRunner
from sgg.training.validation import compute_validation_box_ap
from sgg.utils.device import ExecutionConfig
from tests.model_fixtures import GATED, SMALL, as_options
from tests.modeling.test_contract import assert_close


@torch.no_grad()
def create_resnet(name):
    torch.manual_seed(0)
    network = timm.create_model(name, zero_init_last=False, features_only=True).eval()
    replace_batch_norm(network)
    for buffer in network.buffers():
        buffer.uniform_(0.5, 1)
    return network


@pytest.mark.parametrize("name", ["resnet18", "resnet26d"])
@torch.no_grad()
def test_fused_resnet_equals_original_and_leaves_it_unchanged(name):
    network = create_resnet(name)
    pixels, keys = torch.randn(2, 3, 65, 48), list(network.state_dict())
    actual, expected = FusedResNet(network)(pixels)[-1], network(pixels)[-1]
    scale = expected.max()
    torch.testing.assert_close(actual / scale, expected / scale, atol=1e-5, rtol=0)
    assert list(network.state_dict()) == keys
    assert sum("running" in key for key in FusedResNet(network).state_dict()) <= 2  # a deep stem's
    assert is_plain_resnet(network) == (name == "resnet18")  # the other has average pooling


@pytest.mark.parametrize("name", ["resnet18", "resnet26"])
@torch.no_grad()
def test_masked_resnet_is_exact_in_float64(name):
    network = create_resnet(name).double()
    pixels, mask = torch.randn(1, 3, 128, 128).double(), torch.zeros(1, 1, 128, 128, dtype=bool)
    mask[..., :65, :47] = True
    actual = FusedResNet(network, is_frozen=False)(pixels, mask)[-1][..., :3, :2]
    torch.testing.assert_close(actual, network(pixels[..., :65, :47])[-1], atol=0, rtol=1e-9)


def test_backbone_is_fused_again_after_training(data, tiny_detr):
    settings = tiny_detr | {"trains": "all", "dense_epochs": 0}
    detr = Detr.from_pretrained(data.vocabulary, **get_arguments(Detr, settings))
    schedule, split = (
        Schedule(epochs=1, batch_size=4, lr=0.01, validate_every=1),
        data.split("test"),
    )
    StageRunner(
        "detr",
        schedule,
        transform=TrainingTransform(data.split("train"), data.vocabulary),
        detector=detr,
        validate=lambda: compute_validation_box_ap(detr, split, data.vocabulary, ExecutionConfig()),
    ).run_stages(detr.build_stages(schedule, 0))
    images = sgg.ImageBatch(torch.randint(256, (1, 64, 64, 3), dtype=torch.uint8))
    with torch.no_grad():
        actual = detr.extract_backbone_maps(images)[-1].values.permute(0, 3, 1, 2)
        expected = detr.network.model.backbone.model(images.normalize_pixels()).feature_maps[-1]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_wide_linear_equals_linear():
    layer, rows = WideLinear(40, 24), torch.randn(7, 40)
    with torch.no_grad():
        torch.testing.assert_close(layer(rows), nn.Linear.forward(layer, rows))
        assert layer(rows[:0]).shape == (0, 24)


def test_slot_matching_equals_matching_each_cell():
    torch.manual_seed(0)
    cells, costs = torch.tensor([5] * (SLOTS + 2) + [0, 9, 9]), torch.rand(SLOTS + 5, SLOTS)
    expected = set()
    for indices in (torch.where(cells == cell)[0] for cell in (0, 5, 9)):
        rows, slots = linear_sum_assignment(costs[indices])
        expected |= set(zip(indices[rows].tolist(), slots.tolist(), strict=True))
    assert (
        set(zip(*(side.tolist() for side in _match_slots(costs, cells)), strict=True)) == expected
    )
    assert [len(side) for side in _match_slots(costs[:0], cells[:0])] == [0, 0]


def test_batch_with_too_many_pairs_is_split(train, mixed, monkeypatch):
    run, split = train("multigraph"), sgg.Split.from_graphs(mixed)  # of 2, 5, 1 and 7 boxes
    expected = list(run.predict_split(split, "sgcls"))
    monkeypatch.setattr(split_predictor, "MAX_CPU_PAIRS", 30)
    predictor = run.create_predictor(sgg.Task.SGCLS)
    assert list(predictor.plan_batches(split, range(4))) == [[0, 1, 2], [3]]
    for pair in zip(expected, predictor.predict_split(split), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", ["multigraph", "sgtr"])
def test_bf16_is_labelled_and_shares_no_features_with_float32(cli, train, scenes, data, name):
    run, test = train(name), data.split("test")
    before = list(run.predict_split(test, "sgcls"))
    command = ("eval", run.path, "--data", scenes, "--task", "sgdet", "--precision")
    assert f"{name} (precision=bf16)" in cli(*command, "bf16").out
    assert "Use fp32 or bf16" in cli(*command, "half", fails=True).err
    half = sgg.load(run.path, precision="bf16")
    assert half.extractor._get_cache_key("encoding") != run.extractor._get_cache_key("encoding")
    errors = [
        compute_score_error(*pair, same_pairs=False)
        for pair in zip(before, half.predict_split(test, "sgcls"), strict=True)
    ]
    assert 0 < np.median(errors) < 0.1


@pytest.mark.slow
def test_compiling_changes_neither_the_weights_nor_their_names(
    cli, train, scenes, detector, tmp_path
):
    graphs = []

    def record_graph(graph, inputs, **_):
        graphs.append(graph)
        return graph

    options = ("--data", scenes, "--detector", detector.path, *as_options(SMALL[GATED]))
    with torch.compiler.set_stance(force_backend=record_graph):
        cli("train", GATED, *options, "--compile", "--out", tmp_path)
    assert graphs
    torch.testing.assert_close(
        *(run.model.state_dict() for run in (sgg.load(tmp_path), train(GATED)))
    )


def test_benchmark_times_every_command_and_public_function():
    def list_commands(command, words):
        for name, child in getattr(command, "commands", {}).items():
            if hasattr(child, "commands"):
                yield from list_commands(child, [*words, name])
            else:
                yield " ".join([*words, name])

    timed = {row[0].partition(",")[0] for row in interface.COMMANDS + interface.CALLS}
    timed |= {*checkpoints.TIMED_NAMES}
    functions = {name for name in sgg.__all__ if inspect.isfunction(getattr(sgg, name))}
    instant = {"full_precision", "glove_files", "register"}
    assert {*list_commands(typer.main.get_command(app), []), *functions} - timed == instant
