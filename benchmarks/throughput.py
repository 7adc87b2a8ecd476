"""Throughput on one device, beside the limit that the networks alone allow, with a profile."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

import sgg
from benchmarks import synthetic
from sgg.inference.split_predictor import PendingPredictions, SplitPredictor
from sgg.modeling import matcher
from sgg.modeling.detectors.detr import Detr
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.modeling.pairwise.model import PairwiseModel
from sgg.modeling.sgtr.network import PredicateGenerator
from sgg.training.trainer import Trainer
from sgg.utils.device import HostTransfer

PROFILED_STEPS = 3
# Host time is attributed to the innermost of these calls.
PHASES = [
    (_BaseDataLoaderIter, "__next__", "loader"),
    (FeatureExtractor, "extract_features", "detector"),
    (HostTransfer, "wait", "waiting"),
    (matcher, "linear_sum_assignment", "Hungarian"),
    (torch.Tensor, "backward", "backward"),
    (PendingPredictions, "collect_predictions", "unpacking"),
]
NETWORKS = [
    (FeatureExtractor, "extract_features"),
    (Detr, "compute_queries"),
    (PredicateGenerator, "forward"),
    (PairwiseModel, "_run_head"),
]


class _Finished(Exception):
    pass


def _iterate_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple) or is_dataclass(value):
        for item in value if isinstance(value, list | tuple) else vars(value).values():
            yield from _iterate_tensors(item)


@dataclass
class Meter:
    """Times the calls of a step function, and then ends the work by raising `_Finished`.

    Attributes:
        milliseconds: Per step: "step", "networks" (replayed alone on one prepared batch), "kernels"
            (the time that the device is busy), and the host's time in each of `PHASES`.
    """

    device: torch.device
    warm_up_steps: int
    timed_steps: int
    milliseconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def __post_init__(self) -> None:
        self._step, self._start, self._nested = 0, 0.0, [0.0]
        self._network_calls: dict[object, Callable[[], Any]] = {}
        self.profiler = torch.profiler.profile()

    def _read_clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter()

    def _time_phase(self, function: Any, phase: str) -> Any:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            start = perf_counter()
            self._nested.append(0.0)
            try:
                return function(*arguments, **keywords)
            finally:
                seconds, nested_seconds = perf_counter() - start, self._nested.pop()
                self._nested[-1] += seconds
                if 0 <= self._step - self.warm_up_steps < self.timed_steps:
                    self.milliseconds[phase] += 1000 * (seconds - nested_seconds) / self.timed_steps

        return wrapper

    def _record_network(self, function: Any) -> Any:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            name, uses_grad = self.device.type, torch.is_grad_enabled()
            autocast = name, torch.get_autocast_dtype(name), torch.is_autocast_enabled(name)

            def replay_call() -> Any:
                with torch.autocast(*autocast), torch.set_grad_enabled(uses_grad):
                    return function(*arguments, **keywords)

            self._network_calls[function] = replay_call
            return function(*arguments, **keywords)

        return wrapper

    def _replay_networks(self) -> None:
        outputs = [call() for call in self._network_calls.values()]
        if trained := [tensor for tensor in _iterate_tensors(outputs) if tensor.grad_fn]:
            torch.autograd.backward(trained, list(map(torch.ones_like, trained)))

    def count_step(self) -> None:
        """To be called after each step."""
        self._step += 1
        if (timed := self._step - self.warm_up_steps) == 0:
            self._start = self._read_clock()
        elif timed == self.timed_steps:
            self.milliseconds["step"] = 1000 * (self._read_clock() - self._start) / timed
            self.profiler.start()
        elif timed == self.timed_steps + PROFILED_STEPS:
            self._read_clock()
            self.profiler.stop()
            events = self.profiler.key_averages()
            kernels = (
                e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation
            )
            total = sum(event.self_device_time_total for event in kernels)
            self.milliseconds["kernels"] = total / 1000 / PROFILED_STEPS
            self._replay_networks()
            start = self._read_clock()
            for _ in range(PROFILED_STEPS):
                self._replay_networks()
            self.milliseconds["networks"] = 1000 * (self._read_clock() - start) / PROFILED_STEPS
            raise _Finished

    @contextmanager
    def measure_calls(self, owner: type, name: str) -> Iterator[None]:
        """Within the block, each call of the method `name` of `owner` is one step."""
        method = getattr(owner, name)

        def run_step(*arguments: Any) -> Any:
            output = method(*arguments)
            self.count_step()
            return output

        with ExitStack() as stack, suppress(_Finished):
            for target, attribute in NETWORKS:
                wrapper = self._record_network(getattr(target, attribute))
                stack.enter_context(patch.object(target, attribute, wrapper))
            for target, attribute, phase in PHASES:
                wrapper = self._time_phase(getattr(target, attribute), phase)
                stack.enter_context(patch.object(target, attribute, wrapper))
            stack.enter_context(patch.object(owner, name, run_step))
            yield


@dataclass
class Workloads:
    """The timed work, with random weights, on the train split of `data`."""

    data: sgg.Dataset
    directory: Path
    device: torch.device
    compile: bool = False
    step_count: int = 30

    def _get_detector(self, preset: str, name: str = "detr") -> Path:
        """Return an untrained detector run that keeps `max_detections` boxes for every image."""
        if not (path := self.directory / f"{name}-{preset}").exists():
            settings = self._get_detector_settings(preset, name) | {"steps": 0, "min_score": 0}
            options = {"preset": preset, "device": self.device, "cache": False, "workers": 0}
            sgg.train(name, self.data, path, settings=settings, **options)
        return path

    def _get_detector_settings(self, preset: str, name: str = "detr") -> dict[str, Any]:
        if name != "detr":
            return {"source": "none", "keep": "last", "decay": "cosine"}
        backbone = "resnet101" if preset == "paper" else "resnet50"
        if not (source := self.directory / backbone).exists():
            synthetic.write_random_detr(source, backbone)
        return {"source": str(source)}

    def _repeat_split(self, image_count: int) -> sgg.Split:
        split = self.data.split("train")
        return split.take([index % len(split) for index in range(image_count)])

    def measure_training(self, model: str, preset: str, batch_size: int, **settings: Any) -> Meter:
        """Time optimiser steps. `settings` may include `task` and `detector`, a detector's name."""
        meter, task = (
            Meter(self.device, self.step_count, self.step_count),
            settings.pop("task", None),
        )
        name, step_count = settings.pop("detector", "detr"), 2 * self.step_count + 8
        settings |= {"batch_size": batch_size, "keep": "last", "validate_every": None}
        settings |= {"decay": "cosine", "milestones": [], "lr": 1e-6}
        if model == "detr":
            settings |= self._get_detector_settings(preset)
        # One long epoch, as on a large dataset: no checkpoint falls among the timed steps.
        split = self._repeat_split(step_count * batch_size)
        with meter.measure_calls(Trainer, "run_step"):
            sgg.train(
                model,
                replace(self.data, splits={"train": split}),
                self.directory / "run",
                task=task,
                detector=None if model == "detr" else self._get_detector(preset, name),
                preset=preset,
                settings=settings,
                device=self.device,
                compile=self.compile,
                overwrite=True,
            )
        return meter

    def load_run(self, model: str, preset: str, precision: str) -> sgg.Run:
        """Return an untrained run that reads no cached feature."""
        if not (path := self.directory / f"{model}-{preset}").exists():
            settings = {"steps": 0, "keep": "last", "validate_every": None}
            options = {"detector": self._get_detector(preset), "device": self.device}
            sgg.train(model, self.data, path, preset=preset, settings=settings, **options)
        options = {"cache": False, "precision": precision, "compile": self.compile}
        return sgg.load(path, device=self.device, **options)

    def measure_inference(self, model: str, preset: str, batch_size: int, precision: str) -> Meter:
        """Time batches from files to predictions."""
        run, meter = (
            self.load_run(model, preset, precision),
            Meter(self.device, self.step_count, 48),
        )
        split = self._repeat_split((self.step_count + 64) * batch_size)
        with meter.measure_calls(SplitPredictor, "start_prediction"):
            for _ in run.predict_split(split, "sgdet", batch_size):
                pass
        return meter

    def measure_latency(self, model: str, precision: str) -> float:
        """Return the median milliseconds of `Run.predict` on one file."""
        run, milliseconds = self.load_run(model, "quick", precision), []
        for path in self._repeat_split(4 * self.step_count).image_paths:
            start = perf_counter()
            run.predict(path)
            milliseconds.append(1000 * (perf_counter() - start))
        return median(milliseconds[len(milliseconds) // 2 :])
