"""The lifecycle of every run: reuse or resume, lock, train, save and publish."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import write_atomically, write_json
from sgg.evaluation.result import get_versions
from sgg.runs.directory import RunDirectory
from sgg.runs.fingerprint import compute_run_fingerprint
from sgg.runs.loading import fork_rng
from sgg.runs.metadata import RunInfo
from sgg.runs.run import Run
from sgg.runs.trust import record_trusted_code
from sgg.training.config import BaseTrainingConfig, TrainingConfig
from sgg.training.pipelines import SceneGraphPipeline, SketchPipeline, TrainingPipeline, get_lineage
from sgg.training.sketch_config import SketchTrainingConfig
from sgg.training.stage_runner import StageRunner
from sgg.utils.device import ExecutionConfig
from sgg.utils.logging import format_duration, logger


def train_model(
    config: TrainingConfig | SketchTrainingConfig,
    output_directory: Path,
    execution: ExecutionConfig,
    *,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
) -> RunInfo:
    """Train a detector, a relation model or a recogniser into `output_directory`.

    Args:
        resume: Reuse a finished run of this configuration, or continue from its checkpoint.
        overwrite: Replace a conflicting run, instead of raising `InputError`.
        tensorboard: Whether to write TensorBoard logs.
    """
    run_config, policy, code = config.run_config, config.reuse_policy, config.entry.code
    directory, distributed = RunDirectory(output_directory), execution.distributed
    start_time, flags = monotonic(), {"resume": resume, "overwrite": overwrite}
    find_run = partial(directory.find_resumable_run, run_config, policy, **flags)
    existing_run = distributed.run_on_main(find_run)
    if code:
        record_trusted_code(code)
    if existing_run and existing_run.fingerprint:
        logger.info(f"Reusing the finished run in {directory.path}.")
        if isinstance(config, SketchTrainingConfig):
            return existing_run
        return distributed.run_on_main(partial(_update_reused_run, config, directory, existing_run))
    processes = f", {distributed.world_size} processes" if distributed.world_size > 1 else ""
    logger.info(
        f"Training {run_config.model} {config.description}: preset {run_config.preset}, "
        f"seed {run_config.seed}, device {execution.device}{processes}."
    )

    with fork_rng(execution.device), ExitStack() as stack:
        # The networks are built before the directory is modified, so an error loses no earlier run.
        pipeline = _create_pipeline(config, execution)
        info = _create_run_info(config, pipeline, existing_run)
        distributed.run_on_main(
            partial(stack.enter_context, directory.write_run(info, policy, **flags))
        )
        writer = _open_summary_writer(directory, tensorboard and distributed.is_main)
        create_runner = partial(
            StageRunner,
            execution=execution,
            seed=run_config.seed,
            checkpoint_directory=directory.staging.checkpoints,
            summary_writer=stack.enter_context(writer),
        )
        info.detector = pipeline.run_stages(create_runner)
        info.fingerprint = compute_run_fingerprint(info, pipeline.model)
        info.has_code, seconds = bool(code), monotonic() - start_time
        info.training_seconds = round(seconds - pipeline.caching_seconds, 1)
        if distributed.is_main:
            pipeline.write_files(directory.staging)
            if code:
                with write_atomically(directory.staging.code) as temporary_path:
                    temporary_path.write_bytes(code)
        distributed.wait_for_all()
    logger.info(f"Saved {run_config.model} to {directory.path}, after {format_duration(seconds)}.")
    return distributed.run_on_main(lambda: info)


def load_trained_run(config: TrainingConfig, path: Path, execution: ExecutionConfig) -> Run:
    """Load the run that `train_model` wrote for `config`, sharing its source run's detector."""
    directory, source, detector = RunDirectory(path), config.detector_plan.source, None
    info, execution = directory.read_info(), replace(execution, compile=False)
    if source and info.detector == source.info.detector:
        detector = source.get_detector(execution.device)
    return Run.from_directory(directory, info, config.entry, execution, {}, detector)


def _create_pipeline(
    config: TrainingConfig | SketchTrainingConfig, execution: ExecutionConfig
) -> TrainingPipeline:
    if isinstance(config, SketchTrainingConfig):
        return SketchPipeline(config, execution)
    return SceneGraphPipeline(config, execution)


def _create_run_info(
    config: BaseTrainingConfig, pipeline: TrainingPipeline, resumed_run: RunInfo | None
) -> RunInfo:
    info = RunInfo(config=config.run_config, dataset=config.dataset_name, lineage=pipeline.lineage)
    info.versions = get_versions("torch")
    if resumed_run:
        if changes := resumed_run.config.list_differences(config.run_config):
            logger.info(f"Resuming with other settings ({'; '.join(changes)}).")
        info.changed_on_resume = [*resumed_run.changed_on_resume, *changes]
    return info


def _update_reused_run(config: TrainingConfig, directory: RunDirectory, info: RunInfo) -> RunInfo:
    """Store the requested inference settings, and the lineage if the run lacks it."""
    lineage = get_lineage(config, trains_detector=config.run_config.trains_detector)
    if info.lineage:
        sources = {"source_detector": lineage.source_detector, "init": lineage.init}
        lineage = msgspec.structs.replace(info.lineage, **sources)
    info = msgspec.structs.replace(info, lineage=lineage)
    if info != directory.read_info():
        write_json(directory.info_file, info)
    return info


@contextmanager
def _open_summary_writer(directory: RunDirectory, is_enabled: bool) -> Iterator[Any]:
    if not is_enabled:
        yield None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard") from None
    with SummaryWriter(directory.tensorboard) as writer:
        yield writer
