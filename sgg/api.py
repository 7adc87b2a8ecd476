"""The Python entry points for training."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sgg.config.settings import Settings, group_by_model
from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.store import open_dataset
from sgg.data_prep.task import Task
from sgg.modeling.registry import find_model, find_recogniser
from sgg.runs.run import Run
from sgg.runs.sketch_run import SketchRun, load_sketch
from sgg.training.config import (
    SourceRun,
    TrainingConfig,
    TrainingOptions,
    parse_detector_option,
    resolve_config,
    select_detector,
)
from sgg.training.sketch_config import resolve_sketch_config
from sgg.training.train import load_trained_run, train_model
from sgg.utils.device import ExecutionConfig


def build_training_config(
    model: str,
    data: Dataset,
    *,
    task: str | None = None,
    detector: SourceRun | str | Path | None = None,
    init: SourceRun | str | Path | None = None,
    preset: str = "quick",
    seed: int = 0,
    settings: Settings | None = None,
) -> TrainingConfig:
    """Validate the options of `sgg train`. In `settings`, `detr.KEY` is a detector's setting."""
    entry, parsed_task = find_model(model), Task.parse(task) if task else None
    options = TrainingOptions(entry, data, parsed_task, preset, seed)
    if init:
        source = init if isinstance(init, SourceRun) else SourceRun.from_path(init)
        options = replace(options, init=source)
    options = replace(options, detector=parse_detector_option(detector))
    detector_name = select_detector(options).name
    overrides = group_by_model(settings or {}, [model, detector_name], model)
    options = replace(options, overrides=overrides.pop(model))
    return resolve_config(replace(options, detector_overrides=overrides.get(detector_name, {})))


def train(
    model: str,
    data: Dataset | str | Path,
    out: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    device: str | torch.device | None = None,
    cache: bool = True,
    compile: bool = False,
    workers: int | None = None,
    **options: Any,
) -> Run:
    """Train into the run directory `out`, as `sgg train` does.

    The other options are `task`, `detector`, `init`, `preset`, `seed` and the dict `settings`.
    """
    if not isinstance(model, str):
        raise InputError('Name the model: put @sgg.register("mine") on the class, and pass "mine".')
    dataset, path = data if isinstance(data, Dataset) else open_dataset(data), Path(out)
    execution = ExecutionConfig.from_options(device, compile=compile, workers=workers, cache=cache)
    config = build_training_config(model, dataset, **options)
    train_model(
        config, path, execution, resume=resume, overwrite=overwrite, tensorboard=tensorboard
    )
    return load_trained_run(config, path, execution)


def train_sketch(
    model: str,
    data: str | Path,
    out: str | Path,
    *,
    preset: str = "quick",
    seed: int = 0,
    settings: Settings | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> SketchRun:
    """Train a recogniser into the run directory `out`, as `sgg sketch train` does."""
    entry, execution = find_recogniser(model), ExecutionConfig.from_options(device)
    if execution.distributed.world_size > 1:
        raise InputError("Recognisers train in one process. Run this without torchrun.")
    config = resolve_sketch_config(entry, Path(data), preset, seed, settings or {})
    train_model(config, Path(out), execution, resume=resume, overwrite=overwrite)
    return load_sketch(out, device=execution.device)
