"""Executing a model's stages: the sampler, the data path and the trainer of each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch

from sgg.config.training import Augmentation, Schedule
from sgg.data.dataset import SceneGraphDataset
from sgg.data.sampler import BatchSampler, group_indices
from sgg.data.transforms import TrainingTransform
from sgg.data_prep.task import Task
from sgg.modeling.detectors.base import Detector
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.modeling.stages import Stage, StatisticsStage
from sgg.structures.batch import Batch, SampleIndex
from sgg.training.trainer import BatchLoader, Trainer
from sgg.utils.device import ExecutionConfig, supports_bf16
from sgg.utils.logging import logger


@dataclass
class StageRunner:
    """Executes the stages of one detector, relation model or recogniser.

    Attributes:
        model_name: The prefix of each stage's name.
        schedule: Of the main stage. Its `steps` also limits the images that statistics use.
        transform: The training split and its augmentation; None if the model holds its data.
        detector: Computes each stage's `features`.
        validate: The default of `Stage.validate`.
        caching_seconds: The time spent filling the feature cache so far.
    """

    model_name: str
    schedule: Schedule
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    seed: int = 0
    transform: TrainingTransform | None = None
    detector: Detector | None = None
    validate: Callable[[], float] | None = None
    checkpoint_directory: Path | None = None
    summary_writer: Any = None
    caching_seconds: float = 0.0

    def run_stages(self, stages: Iterable[Stage | StatisticsStage]) -> None:
        """Execute each stage before requesting the next."""
        for stage in stages:
            if isinstance(stage, StatisticsStage):
                self._fit_statistics(stage)
                continue
            validate = stage.validate or (None if stage.is_auxiliary else self.validate)
            stage = replace(
                stage, name=f"{self.model_name} {stage.name}".strip(), validate=validate
            )
            if stage.sample_sizes is None:
                self._train_on_split(stage)
            else:
                self._train(stage, self._build_sampler(stage, stage.sample_sizes), iter)
            stage.module.eval()

    def _create_extractor(self) -> FeatureExtractor:
        """A detector that runs once for each image is not worth compiling."""
        return FeatureExtractor(self.detector, replace(self.execution, compile=False))

    def _build_sampler(
        self, stage: Stage, sizes: np.ndarray, repeat_factors: np.ndarray | None = None
    ) -> BatchSampler:
        return BatchSampler(sizes, stage.schedule.batch_size, self.seed, stage.name, repeat_factors)

    def _train(self, stage: Stage, sampler: BatchSampler, load_batches: BatchLoader) -> None:
        if stage.schedule.count_steps(sampler.steps_per_epoch):
            outputs = self.checkpoint_directory, self.summary_writer
            Trainer(stage, sampler, load_batches, self.execution, *outputs).train()

    def _train_on_split(self, stage: Stage) -> None:
        assert self.transform
        transform, split = self.transform, self.transform.split
        if stage.is_auxiliary and not transform.augmentation.is_cacheable:
            transform = replace(transform, augmentation=Augmentation())
        extractor = self._create_extractor()
        has_frozen_inputs = not extractor.uses_parameters(stage.features, stage.module)
        is_cacheable = has_frozen_inputs and transform.augmentation.is_cacheable
        sizes = np.diff(split.box_offsets) * (stage.task is not Task.SGDET)
        if stage.features and (not is_cacheable or extractor.requires_pixels(stage.features)):
            # The backbone runs at each step, so it takes the stage's precision, and images of
            # similar aspect ratio share a batch.
            if (precision := stage.schedule.precision) == "auto":
                precision = "bf16" if supports_bf16(self.execution.device) else "fp32"
            stage = replace(stage, schedule=replace(stage.schedule, precision=precision))
            cache = self.execution.cache and is_cacheable
            execution = replace(self.execution, precision=precision, cache=cache)
            extractor = FeatureExtractor(self.detector, execution, stage.module)
            sizes = split.sizes[:, 0] / split.sizes[:, 1]
        sampler = self._build_sampler(stage, sizes, transform.repeat_factors)
        dataset = SceneGraphDataset(split, stage.task is Task.PREDCLS, transform)
        epoch_count = stage.schedule.count_steps(sampler.steps_per_epoch) / sampler.steps_per_epoch
        views = [None, transform.flip_graph] if transform.augmentation.flip else [None]
        for view in views if epoch_count >= len(views) else ():
            self._populate_cache(extractor, replace(dataset, transform=view), stage)
        dropped_count = 0

        def load_batches(index_batches: Iterable[Sequence[SampleIndex]]) -> Iterator[Batch]:
            nonlocal dropped_count
            for batch in extractor.iterate_batches(dataset, stage.features, index_batches):
                dropped_count += batch.dropped_relation_count
                yield batch

        self._train(stage, sampler, load_batches)
        if dropped_count := dropped_count // min(stage.schedule.accumulate, 2):  # loaded twice
            logger.info(f"  Crops removed {dropped_count:,} relations, over all samples.")

    def _populate_cache(
        self,
        extractor: FeatureExtractor,
        dataset: SceneGraphDataset,
        stage: Stage | StatisticsStage,
    ) -> None:
        start_time, names = monotonic(), dict.fromkeys([*stage.features, *stage.cached_features])
        extractor.populate_cache(dataset, names, "Caching features")
        self.caching_seconds += monotonic() - start_time

    def _fit_statistics(self, stage: StatisticsStage) -> None:
        assert self.transform
        dataset, schedule = SceneGraphDataset(self.transform.split), self.schedule
        extractor, count = self._create_extractor(), len(dataset)
        max_count = (
            count if schedule.steps is None else max(schedule.steps, 1) * schedule.batch_size
        )
        if max_count >= count:
            self._populate_cache(extractor, dataset, stage)
        if stage.max_images:
            count = min(count, stage.max_images, max_count)
        positions = np.linspace(0, len(dataset) - 1, count).astype(int).tolist()
        index_batches = group_indices(list(map(SampleIndex, positions)))
        with torch.no_grad():
            stage.fit(extractor.iterate_batches(dataset, stage.features, index_batches))
        if self.execution.distributed.world_size > 1:
            state = {name: value.cpu() for name, value in stage.module.state_dict().items()}
            stage.module.load_state_dict(self.execution.distributed.run_on_main(lambda: state))
