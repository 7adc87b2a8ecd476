"""Restoring the detector, relation model or recogniser of a run, and verifying its weights."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from sgg.config.settings import Settings, get_arguments
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.images import require_images
from sgg.data_prep.task import Task
from sgg.data_prep.validation.limits import check_box_counts
from sgg.data_prep.vocabulary import Vocabulary
from sgg.inference.split_predictor import BATCH_SIZE, SplitPredictor
from sgg.modeling.base import HeadSpec, RelationModel
from sgg.modeling.detectors.base import Detector
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.modeling.registry import ModelEntry, build_head_spec, get_registered_model
from sgg.modeling.sketch.recogniser import Recogniser
from sgg.runs.directory import RunDirectory
from sgg.runs.fingerprint import compute_fingerprint, compute_run_fingerprint
from sgg.runs.metadata import RunInfo
from sgg.utils.device import CPU, ExecutionConfig
from sgg.utils.weights import load_weights, read_tensors


def fork_rng(device: torch.device = CPU) -> AbstractContextManager[None]:
    """Return a context that restores the default generators of the CPU and of `device`."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def read_run_weights(info: RunInfo, path: Path) -> dict[str, Tensor]:
    """Read a weight file of a run, which must have a checksum if `info.has_checksums`."""
    return read_tensors(path, requires_checksum=info.has_checksums)


def _check_fingerprint(path: Path, actual: str, expected: str | None) -> None:
    if actual != expected:
        raise InputError(
            f"{path} is damaged: its weights do not match the fingerprint in run.json. Copy the "
            "run again, or retrain it."
        )


def load_detector(directory: RunDirectory, info: RunInfo, device: torch.device) -> Detector | None:
    """Return the run's detector in evaluation mode, or None if it has none."""
    if (stored := info.detector) is None:
        return None
    cls, config, path = (
        get_registered_model(stored.name).cls,
        info.config,
        directory.detector_weights,
    )
    with fork_rng():
        arguments = get_arguments(cls, stored.settings)
        detector = cls.from_config(config.vocabulary, stored.architecture, **arguments)
    load_weights(detector, read_run_weights(info, path), path)
    # The fingerprint of an inherited or jointly trained detector has other inputs.
    if config.detector and not (config.trains_detector or info.has_checksums):
        actual = compute_fingerprint([stored.settings, stored.architecture], detector)
        _check_fingerprint(path, actual, stored.fingerprint)
    detector.adapted = stored.adapted
    return detector.to(device).eval()


def load_model(
    directory: RunDirectory, info: RunInfo, entry: ModelEntry, spec: HeadSpec, settings: Settings
) -> Any:
    """Return the run's `RelationModel` or `Recogniser`, on the CPU and in evaluation mode."""
    weights = read_run_weights(info, path := directory.model_weights)
    with fork_rng():
        if isinstance(model := entry.build_model(spec, settings), Recogniser):
            model.resize_buffers(weights)
    load_weights(model, weights, path)
    if not info.has_checksums:
        _check_fingerprint(path, compute_run_fingerprint(info, model), info.fingerprint)
    return model.eval()


@dataclass(repr=False)
class LoadedRun:
    """A relation model with its detector. The run of a detector alone has no `model`.

    Attributes:
        needs: What `model` needs from `detector`.
        changed_settings: The inference settings that differ from the stored ones.
        ms_per_image: The time from features to ranked pairs, in the latest evaluation.
    """

    path: Path
    info: RunInfo
    entry: ModelEntry
    model: RelationModel | None
    detector: Detector | None
    extractor: FeatureExtractor
    needs: tuple[str, ...]
    changed_settings: Settings = field(default_factory=dict)
    ms_per_image: float = 0.0

    @classmethod
    def from_directory(
        cls,
        directory: RunDirectory,
        info: RunInfo,
        entry: ModelEntry,
        execution: ExecutionConfig,
        overrides: Settings,
        detector: Detector | None = None,
    ) -> Self:
        """Restore a finished run. Pass its `detector` if that is already in memory."""
        stored, model = info.config.settings, None
        settings = entry.apply_inference_overrides(entry.default_settings | stored, overrides)
        detector = detector or load_detector(directory, info, execution.device)
        needs = entry.get_needs(settings)
        if not entry.is_detector:
            spec = build_head_spec(info.config.vocabulary, needs, detector)
            model = load_model(directory, info, entry, spec, settings).to(execution.device)
            execution.compile_modules(model.children())
        changes = {key: settings[key] for key in overrides if settings[key] != stored.get(key)}
        if execution.precision != "fp32":
            changes["precision"] = execution.precision
        extractor = FeatureExtractor(detector, execution, model)
        return cls(directory.path, info, entry, model, detector, extractor, needs, changes)

    @property
    def execution(self) -> ExecutionConfig:
        return self.extractor.execution

    @property
    def vocabulary(self) -> Vocabulary:
        return self.info.config.vocabulary

    @property
    def fingerprint(self) -> str:
        """Identifies the weights and the inference settings."""
        trained = (self.info.trained_config or self.info.config).settings
        changes = {k: v for k, v in self.info.config.settings.items() if trained.get(k, v) != v}
        changes |= self.changed_settings
        return " ".join([str(self.info.fingerprint), *(f"{k}={v}" for k, v in changes.items())])

    @property
    def tasks(self) -> list[Task]:
        """The tasks that this run can be evaluated on."""
        if self.model is None:
            return []
        is_adapted = self.info.detector and self.info.detector.adapted
        return Task.of_graphs() if is_adapted or "images" in self.needs else [Task.PREDCLS]

    def create_builder(self, task: Task) -> EntityBuilder:
        return EntityBuilder(self.detector, self.needs, len(self.vocabulary.objects), task)

    def create_predictor(self, task: Task, batch_size: int = BATCH_SIZE) -> SplitPredictor:
        """Return a predictor, or raise `InputError` if this run does not support `task`."""
        if self.model is None:
            raise InputError(
                f"{self.path} holds a detector and no relation model. Train one on it: "
                f"sgg train motifs --detector {self.path} ..."
            )
        if task not in self.tasks:
            raise InputError(
                f"{self.path} can only do predcls: it has no detector for its classes. Train with "
                f"--task {task} on a dataset with images."
            )
        return SplitPredictor(self.model, self.extractor, self.create_builder(task), batch_size)

    def check_split(self, split: Split, task: Task) -> None:
        """Raise `InputError` if `split` cannot be processed for `task`."""
        error_context = f"{task.heading} with {self.path}"
        if task is not Task.SGDET:
            check_box_counts(split, error_context)
        if self.detector and self.create_builder(task).uses_detector:
            self.detector.check_split(split, error_context)
        elif "images" in self.needs:
            require_images(split, error_context)
