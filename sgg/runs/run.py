"""The public interface of a trained run: loading, prediction and evaluation."""

from collections.abc import Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sgg.config.settings import Settings
from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction, SceneGraph
from sgg.data_prep.store import open_dataset
from sgg.data_prep.task import Task
from sgg.evaluation.result import Result
from sgg.evaluation.scoring import ScoringConfig
from sgg.inference.image_predictor import ImagePredictor
from sgg.inference.split_predictor import BATCH_SIZE
from sgg.modeling.registry import get_registered_model, import_model_code
from sgg.runs.directory import RunDirectory
from sgg.runs.evaluate import evaluate_run
from sgg.runs.loading import LoadedRun
from sgg.runs.trust import read_trusted_code
from sgg.utils.device import ExecutionConfig


class Run(LoadedRun, ImagePredictor):
    """A trained run, from `sgg.load` or `sgg.train`."""

    def __repr__(self) -> str:
        return f"Run({self.info.config.model!r} in {str(self.path)!r})"

    @property
    def reads_ink(self) -> bool:
        return bool(self.detector and self.detector.input_name == "ink")

    @property
    def uses_gpu(self) -> bool:
        return self.execution.device.type != "cpu"

    def check_task(self, task: Task) -> None:
        builder = self.create_predictor(task).builder
        if builder.uses_detector and not builder.reads_images:
            raise InputError(
                f"{self.path} takes its detections from a file, so it cannot process a new image. "
                "Use `sgg eval --predictions`, or train on a detector."
            )

    def _predict_images(
        self, images: Sequence[Image.Image], graphs: Sequence[SceneGraph], task: Task
    ) -> list[Prediction]:
        predictor = self.create_predictor(task)
        predictor.extractor = copy(self.extractor)
        predictor.extractor.cache = None  # images outside a dataset are rarely seen twice
        return list(predictor.predict_split(Split.from_graphs(graphs), images))

    def predict_split(
        self, split: Split, task: str, batch_size: int = BATCH_SIZE
    ) -> Iterator[Prediction]:
        """Yield each image's ranked pairs. `split` must use this run's class indices."""
        predictor = self.create_predictor(Task.parse(task), batch_size)
        self.check_split(split, predictor.builder.task)
        return predictor.predict_split(split)

    def evaluate(
        self,
        data: Dataset | str | Path,
        task: str,
        *,
        split: str = "test",
        protocol: str = "standard",
        batch_size: int = BATCH_SIZE,
        save_to: Path | None = None,
        **options: Any,
    ) -> Result:
        """Score this run on a split, and write its predictions to `save_to` if that is set.

        The options are `zero_shot`, `ks`, `threshold` and `box_ap`.
        """
        scoring = ScoringConfig(Task.parse(task), [protocol], **options)
        dataset = data if isinstance(data, Dataset) else open_dataset(data)
        with evaluate_run(self, dataset, scoring, split, batch_size, save_to) as (result,):
            return result


def load(
    path: str | Path,
    *,
    device: str | torch.device | None = None,
    cache: bool = True,
    trust_code: bool = False,
    settings: Settings | None = None,
    precision: str = "fp32",
    compile: bool = False,
    workers: int | None = None,
) -> Run:
    """Load a run directory. It needs neither its dataset nor network access.

    Args:
        cache: Whether the detector's features are stored in the feature cache.
        trust_code: Consent to execute the model's file, for a run that someone else trained.
        settings: Changes to the settings that no weight depends on.
        precision: `fp32`, or `bf16` for the networks. Boxes and scores stay float32.
        compile: Whether the networks go through `torch.compile`.
        workers: The number of data loader processes. By default, 0 on a CPU.
    """
    if (directory := RunDirectory(path)).path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is an exported file. `sgg predict` and `sgg.OnnxRun` run those.")
    execution = ExecutionConfig.from_options(
        device, precision=precision, compile=compile, workers=workers, cache=cache
    )
    return load_run(directory, execution, settings or {}, trust_code=trust_code)


def load_run(
    directory: RunDirectory,
    execution: ExecutionConfig,
    overrides: Settings,
    *,
    trust_code: bool = False,
) -> Run:
    if (info := directory.read_info()).config.task is Task.SKETCH:
        raise InputError(
            f"{directory.path} is a recogniser. Use `sgg sketch`, or `sgg.load_sketch`."
        )
    if info.has_code:
        code = read_trusted_code(directory.code, consent=trust_code)
        entry = import_model_code(info.config.model, code, directory.code)
    else:
        entry = get_registered_model(info.config.model)
    return Run.from_directory(directory, info, entry, execution, overrides)
