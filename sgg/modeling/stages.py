"""Training stages. Models declare them, and `sgg.training` executes them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from sgg.config.training import Schedule
from sgg.data_prep.task import Task
from sgg.structures.batch import Batch
from sgg.structures.losses import LossDict


@dataclass
class Stage:
    """Gradient descent on `module`.

    Attributes:
        name: Names the checkpoint, and seeds the sampler.
        compute_losses: Receives a `Batch` of the training split; or, with `sample_sizes`, a list
            of `SampleIndex`.
        lr_multipliers: Submodules that train at a multiple of the learning rate.
        features: The detector's features that each `Batch` needs.
        cached_features: More features to cache in the same pass over the images, for later stages.
        task: The task whose inputs the stage trains on.
        is_auxiliary: If true, the stage is not validated, and gets only cacheable augmentation.
        sample_sizes: [items] for a model that holds its own training data: the sampler's sort key.
        validate: Returns a score, of which higher is better. By default a detector's box AP50.
    """

    name: str
    module: nn.Module
    compute_losses: Callable[[Any], LossDict]
    schedule: Schedule
    lr_multipliers: Mapping[nn.Module, float] = field(default_factory=dict)
    features: tuple[str, ...] = ()
    cached_features: tuple[str, ...] = ()
    task: Task = Task.SGDET
    is_auxiliary: bool = False
    sample_sizes: np.ndarray | None = None
    validate: Callable[[], float] | None = None


@dataclass
class StatisticsStage:
    """One pass without gradients or augmentation, such as to estimate a mean and a variance.

    Attributes:
        module: Holds what `fit` sets. Every process ends up with the state of rank 0.
        fit: Receives the batches.
        features: The detector's features that each batch needs.
        max_images: The size of an evenly spaced subset of the training split, or None for all.
        cached_features: More features to cache in the same pass over the images.
    """

    module: nn.Module
    fit: Callable[[Iterable[Batch]], None]
    features: tuple[str, ...]
    max_images: int | None = None
    cached_features: tuple[str, ...] = ()
