"""The optimiser, schedule and augmentation settings of the published recipes."""

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.config.settings import get_arguments, resolve_settings
from sgg.config.training import Augmentation, Schedule
from sgg.data.dataset import FeatureRequest, SceneGraphDataset
from sgg.data.sampler import BatchSampler
from sgg.data.transforms import TrainingTransform
from sgg.structures.batch import SampleIndex
from sgg.training.trainer import Trainer
from sgg.utils.device import ExecutionConfig

SGB_SCHEDULE = Schedule(**get_arguments(Schedule, sgg.SGB_RECIPE))


def train_linear_layer(gradients, validate=None, **settings):
    """Return the two weights and the bias, which start at 1, after SGD on constant `gradients`."""
    layer = torch.nn.Linear(2, 1)
    torch.nn.utils.vector_to_parameters(torch.ones(3), layer.parameters())

    def get_parameters():
        return torch.cat([layer.weight[0], layer.bias])

    def compute_losses(_):
        return {"linear": get_parameters() @ torch.tensor(gradients)}

    defaults = {"steps": 1, "optimizer": "sgd", "lr": 1, "weight_decay": 0, "decay": "milestones"}
    schedule = Schedule(**defaults | settings)
    stage = sgg.Stage("linear", layer, compute_losses, schedule, validate=validate)
    Trainer(stage, BatchSampler(np.zeros(8), 8, 0, stage.name), iter, ExecutionConfig()).train()
    return get_parameters().tolist()


@pytest.mark.parametrize(
    ("per_tensor", "bias_gradient", "expected_updates"),
    [
        (False, 12, [3 / 13, 4 / 13, 12 / 13]),
        (True, 12, [0.6, 0.8, 1]),
        (True, 0.5, [0.6, 0.8, 0.5]),
    ],
)
def test_gradient_clipping(per_tensor, bias_gradient, expected_updates):
    parameters = train_linear_layer([3.0, 4.0, bias_gradient], clip=1, clip_per_tensor=per_tensor)
    assert [1 - value for value in parameters] == pytest.approx(expected_updates, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize(("decay_biases", "expected_bias"), [(True, 0.75), (False, 1)])
def test_bias_weight_decay(optimizer, decay_biases, expected_bias):
    settings = {"optimizer": optimizer, "weight_decay": 0.25, "decay_biases": decay_biases}
    assert train_linear_layer([0.0] * 3, **settings) == [0.75, 0.75, expected_bias]


def test_warm_up_is_linear_from_warm_up_start():
    rates = [SGB_SCHEDULE.compute_learning_rate(step, 50_000, 0) for step in (0, 250, 499, 500)]
    assert rates == pytest.approx([0.012, 0.066, 0.119784, 0.12])


def test_plateau_requires_consecutive_validations_within_threshold():
    scores = [0.3, 0.3005, 0.302, 0.3025, 0.3029, 0.2, 0.2, 0.4, 0.4, 0.4]
    counts = [SGB_SCHEDULE.count_plateaus(scores[:length]) for length in range(1, 11)]
    assert counts == [0, 0, 0, 0, 1, 1, 2, 2, 2, 3]


@pytest.mark.parametrize(("cooldown", "validation_count"), [(0, 7), (2, 11)])
def test_training_ends_at_max_plateaus(cooldown, validation_count):
    scores = [0.5] * 20
    settings = {"plateau_validations": 2, "plateau_cooldown": cooldown, "max_plateaus": 3}
    train_linear_layer([0.0] * 3, scores.pop, epochs=None, steps=20, decay="plateau", **settings)
    assert len(scores) == 20 - validation_count


@pytest.mark.parametrize("override", [{"max_plateaus": 3}, {"warm_up_start": 0.1}])
def test_setting_without_effect_is_rejected(override):
    with pytest.raises(sgg.InputError, match="has no effect"):
        resolve_settings("model", [Schedule], {"decay": "milestones"}, override)


def test_preliminary_resize_applies_to_half_of_the_images():
    """Resizing a checkerboard to half of its size and back makes it uniformly grey."""
    image = Image.fromarray((np.indices((16, 32)).sum(0) % 2 * 255).astype(np.uint8))
    split = sgg.Split.from_graphs([sgg.SceneGraph("a", 32, 16, [[0, 0, 8, 8]], [0], [])])
    augmentation = Augmentation(preliminary_scales=(8,))
    transform = TrainingTransform(split, sgg.Vocabulary("a", ["on"]), augmentation)
    request = FeatureRequest(names=("images",), resize_limits=sgg.ResizeLimits(16, 32))
    dataset = SceneGraphDataset(split, transform=transform, images=[image], request=request)
    samples = dataset.__getitems__([SampleIndex(0, seed) for seed in range(200)])
    pixels = np.stack([sample.features["images"] for sample in samples])
    assert pixels.shape == (200, 16, 32) and not augmentation.is_cacheable
    assert 80 < (pixels.std((1, 2)) < 5).sum() == 200 - (pixels == image).all((1, 2)).sum() < 120
