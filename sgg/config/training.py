"""The settings that all trainable models share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sgg.config.settings import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveFraction,
    Settings,
    Whole,
)
from sgg.data_prep.errors import InputError

WARM_UP_FRACTION = 0.15
PLATEAU_SETTINGS = ("plateau_validations", "plateau_threshold", "plateau_cooldown", "max_plateaus")


@dataclass(frozen=True)
class Schedule:
    """The optimiser, the learning-rate schedule and the length of one training stage."""

    epochs: Whole | None = 8
    steps: Whole | None = None  # training ends at whichever of the two comes first
    batch_size: Count = 8  # images in an optimiser step, over all processes
    accumulate: Count = 1  # micro-batches in an optimiser step
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: Positive = 2e-3
    weight_decay: NonNegative = 0.05
    decay_biases: bool = True  # false exempts the parameters with "bias" in their names
    clip: Positive = 5.0  # the maximum gradient norm
    clip_per_tensor: bool = False  # apply `clip` to each parameter, instead of to the global norm
    warm_up: Whole | None = None  # steps; by default 15% of them for cosine decay, otherwise 0
    warm_up_start: Fraction | None = None  # the first step's fraction of `lr`; default 1 / warm_up
    decay: Literal["cosine", "milestones", "plateau"] = "cosine"
    milestones: tuple[Positive, ...] = ()  # steps, or fractions of all steps if below 1
    drop: PositiveFraction = 0.1  # multiplies the learning rate at each milestone or plateau
    plateau_validations: Count = 4  # consecutive validations without improvement in a plateau
    plateau_threshold: NonNegative = 1e-4  # an improvement exceeds the best score by more than this
    plateau_cooldown: Whole = 1  # validations after a plateau that do not count towards the next
    max_plateaus: Count = 2  # training ends at this plateau
    keep: Literal["last", "best"] = "last"
    validate_every: Count | None = None  # steps; by default one epoch
    # "auto" is fp32 on a CPU. On CUDA it is bf16 if each step runs a backbone, and otherwise TF32.
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    def __post_init__(self) -> None:
        if self.epochs is None and self.steps is None:
            raise InputError("Training would never end. Set epochs or steps.")
        if self.milestones and self.decay != "milestones":
            raise InputError(
                f"milestones do nothing with decay={self.decay}. Set decay=milestones."
            )

    @staticmethod
    def find_unused_settings(settings: Settings) -> dict[str, str]:
        """Return each setting that has no effect, with the assignment that disables it."""
        decay, warm_up = settings["decay"], settings["warm_up"]
        unused = {} if decay == "plateau" else dict.fromkeys(PLATEAU_SETTINGS, f"decay={decay}")
        if decay == "cosine":
            unused["drop"] = "decay=cosine"
        if warm_up == 0 or (warm_up is None and decay != "cosine"):
            unused["warm_up_start"] = "warm_up=0"
        return unused

    @property
    def uses_validation(self) -> bool:
        return self.keep == "best" or self.decay == "plateau" or self.validate_every is not None

    def count_steps(self, steps_per_epoch: int) -> int:
        """Return the total number of optimiser steps."""
        epoch_limit = None if self.epochs is None else self.epochs * steps_per_epoch
        return min(limit for limit in (epoch_limit, self.steps) if limit is not None)

    def derive_auxiliary(
        self, epochs: int, batch_size: int, lr: float, **fields: Any
    ) -> "Schedule":
        """Return the schedule of an auxiliary stage, which shares `steps` and `precision`."""
        return Schedule(epochs, self.steps, batch_size, lr=lr, precision=self.precision, **fields)

    def compute_learning_rate(self, step: int, step_count: int, plateau_count: int) -> float:
        """Return the learning rate at the 0-based `step` of `step_count`."""
        warm_up = self.warm_up
        if warm_up is None:
            warm_up = math.ceil(WARM_UP_FRACTION * step_count) if self.decay == "cosine" else 0
        warm_up_factor = min(1, (step + 1) / max(warm_up, 1))
        if self.warm_up_start is not None and step < warm_up:
            warm_up_factor = self.warm_up_start + (1 - self.warm_up_start) * step / warm_up
        if self.decay == "cosine":
            progress = max(step - warm_up, 0) / max(step_count - warm_up, 1)
            return self.lr * warm_up_factor * (1 + math.cos(math.pi * progress)) / 2
        drop_count = sum(step >= (at if at >= 1 else at * step_count) for at in self.milestones)
        return self.lr * warm_up_factor * self.drop ** (drop_count + plateau_count)

    def count_plateaus(self, scores: Sequence[float]) -> int:
        """Return the number of plateaus in the validation `scores`."""
        best_score, plateau_count, stalled_count, cooldown = -math.inf, 0, 0, 0
        for score in scores if self.decay == "plateau" else ():
            if score > best_score + self.plateau_threshold:
                best_score, stalled_count = score, 0
            elif not cooldown:
                stalled_count += 1
            cooldown = max(cooldown - 1, 0)
            if stalled_count == self.plateau_validations:
                plateau_count, stalled_count, cooldown = plateau_count + 1, 0, self.plateau_cooldown
        return plateau_count


@dataclass(frozen=True)
class Augmentation:
    """Random transformations of the training images."""

    flip: bool = False  # flip half of the images horizontally
    crop: PositiveFraction = 1.0  # the minimum fraction of each side that a random crop keeps
    scales: tuple[Count, ...] = ()  # short sides to sample from, instead of the detector's
    # Short sides to sample from, for a resize of half of the images before the final one
    preliminary_scales: tuple[Count, ...] = ()

    @property
    def is_cacheable(self) -> bool:
        """Whether an image has few enough views for the feature cache."""
        return self.crop == 1 and not (self.scales or self.preliminary_scales)


@dataclass(frozen=True)
class Resampling:
    """Bi-level resampling: images with rare predicates repeat, and frequent ones are dropped."""

    resample: Fraction = 0.0  # t: predicates with a smaller fraction of the relations repeat
    resample_drop: NonNegative = 0.9  # gamma

    @staticmethod
    def find_unused_settings(settings: Settings) -> dict[str, str]:
        """Return each setting that has no effect, with the assignment that disables it."""
        return {} if settings["resample"] else {"resample_drop": "resample=0"}
