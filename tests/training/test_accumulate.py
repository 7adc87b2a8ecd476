"""Gradient accumulation gives the update of the whole batch."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from accelerate import PartialState
from torch import nn
from torchvision.models import detection

import sgg
from sgg.config.training import Schedule
from sgg.modeling.stages import Stage
from sgg.structures.losses import Mean
from sgg.training.stage_runner import StageRunner
from tests.model_fixtures import SMALL

ONE_STEP = {"optimizer": "sgd", "lr": 1, "decay": "milestones", "steps": 1, "clip": 1e9}
FEW_SAMPLES = {"rpn_batch_size_per_image": 16, "box_batch_size_per_image": 8}
HEADS = ["motifs", "multigraph", "transformer", "vctree", "vtranse", "penet", "imp", "vrd"]


def train_one_step(module, compute_losses, accumulate):
    schedule = Schedule(**ONE_STEP, batch_size=4, accumulate=accumulate, weight_decay=0)
    stage = Stage("", module, compute_losses, schedule, sample_sizes=np.zeros(4))
    StageRunner("test", schedule).run_stages([stage])


@pytest.mark.parametrize("accumulate", [1, 2, 3, 4, 9])
def test_each_term_is_divided_by_its_denominator_over_the_batch(accumulate):
    module = nn.ParameterList([torch.zeros(4), torch.zeros(4)])
    box_counts, pair_counts = torch.tensor([1, 2, 3, 4]), torch.tensor([0, 0, 1, 7])

    def compute_losses(indices):
        positions = [index.position for index in indices]
        terms = {
            "box": Mean(-(module[0] * box_counts)[positions].sum(), box_counts[positions].sum())
        }
        if pair_counts[positions].any():
            terms["pair"] = Mean(
                -(module[1] * pair_counts)[positions].sum(), pair_counts[positions].sum()
            )
        return terms

    train_one_step(module, compute_losses, accumulate)
    assert module[0].tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert module[1].tolist() == pytest.approx([0, 0, 1 / 8, 7 / 8])


def test_counting_pass_repeats_random_numbers_and_leaves_statistics_unchanged():
    module, calls = nn.BatchNorm1d(1, momentum=None), []

    def compute_losses(indices):
        calls.append((torch.rand(()).item(), torch.is_grad_enabled()))
        values = torch.tensor([[float(index.position)] for index in indices])
        return {"value": Mean(module(values).sum(), len(indices))}

    train_one_step(module, compute_losses, accumulate=2)
    random_values, has_gradient = zip(*calls, strict=True)
    assert random_values[:2] == random_values[2:] and has_gradient == (False, False, True, True)
    assert (module.num_batches_tracked, module.running_mean) == (2, 1.5)


@pytest.fixture
def compute_gradients(mixed, tmp_path, monkeypatch):
    """Return a function that trains on the mixed images, and lists each step's gradient."""
    vocabulary = sgg.Vocabulary(["ball", "crate", "cone", "kite"], "xyz")
    data = sgg.Dataset("mixed", vocabulary, {"train": sgg.Split.from_graphs(mixed)})
    gradients = []

    def record_gradient(parameters, max_norm):
        gradients.append(torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]))
        return gradients[-1].norm()

    monkeypatch.setattr(nn.utils, "clip_grad_norm_", record_gradient)
    monkeypatch.setattr(nn.functional, "dropout", lambda values, *args, **kwargs: values)

    def train_model(name, accumulate, settings, **options):
        gradients.clear()
        settings = settings | ONE_STEP | {"lr": 1e-9, "batch_size": 4, "accumulate": accumulate}
        directory = tmp_path / str(accumulate)
        sgg.train(name, data, directory, settings=settings, device="cpu", **options)
        return list(gradients)

    return train_model


def assert_equal_gradients(actual_gradients, expected_gradients):
    assert expected_gradients
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", [*HEADS, "associative", "sgtr"])
def test_relation_model_gradient_equals_whole_batch(compute_gradients, detector, name):
    settings = SMALL.get(name, {}) | ({} if name == "vrd" else {"dropout": 0})
    expected, actual = (
        compute_gradients(name, accumulate, settings, detector=detector) for accumulate in (1, 2)
    )
    assert_equal_gradients(actual, expected)


def test_detr_gradient_equals_whole_batch(compute_gradients, tiny_detr):
    settings = tiny_detr | {"trains": "all", "auxiliary": True}
    assert_equal_gradients(*(compute_gradients("detr", count, settings) for count in (2, 1)))


def test_conditional_detr_loss_ignores_other_processes(
    compute_gradients, tiny_detr, tmp_path, monkeypatch
):
    original = transformers.AutoConfig.from_pretrained(tiny_detr["source"])
    names = ("backbone_config", "d_model", "num_queries", "id2label")
    names += ("encoder_layers", "decoder_layers", "encoder_ffn_dim", "decoder_ffn_dim")
    config = transformers.ConditionalDetrConfig(**{key: getattr(original, key) for key in names})
    transformers.ConditionalDetrForObjectDetection(config).save_pretrained(tmp_path / "source")
    settings = tiny_detr | {"source": str(tmp_path / "source")}
    expected = compute_gradients("detr", 1, settings)
    monkeypatch.setattr(PartialState, "_shared_state", {"num_processes": 2})
    assert_equal_gradients(compute_gradients("detr", 2, settings), expected)
    assert PartialState._shared_state == {"num_processes": 2}


def test_faster_rcnn_gradient_equals_whole_batch(compute_gradients, monkeypatch):
    monkeypatch.setattr(detection, "FasterRCNN", partial(detection.FasterRCNN, **FEW_SAMPLES))
    settings = {"backbone": "resnet18-fpn", "source": "none", "short_side": 32, "long_side": 64}
    assert_equal_gradients(*(compute_gradients("faster-rcnn", count, settings) for count in (2, 1)))
