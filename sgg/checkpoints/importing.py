"""Recognising a checkpoint, converting it, and writing it as a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from sgg.checkpoints.base import Checkpoint, Conversion, ConvertedModule, Converter
from sgg.config.settings import Settings, get_arguments, group_by_model
from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.image_digests import compute_files_digest
from sgg.data_prep.store import open_dataset
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.published import VG150_VOCABULARY, get_published_vocabulary
from sgg.evaluation.result import get_versions
from sgg.modeling.detectors.base import Detector
from sgg.modeling.registry import build_head_spec, get_registered_model
from sgg.runs.directory import RunDirectory
from sgg.runs.fingerprint import compute_fingerprint, compute_run_fingerprint
from sgg.runs.loading import fork_rng
from sgg.runs.metadata import DetectorInfo, ImportSource, Lineage, RunConfig, RunInfo
from sgg.runs.reuse import ReusePolicy
from sgg.runs.run import Run, load
from sgg.runs.training_images import TrainingImages
from sgg.utils.logging import logger
from sgg.utils.weights import write_tensors

CONVERTER_MODULES = ("sgtr", "sgb", "reltr", "egtr")
PRESET = "paper"


def import_checkpoint(
    path: str | Path,
    out: str | Path,
    *,
    data: Dataset | str | Path | None = None,
    settings: Settings | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
) -> Run:
    """Import a checkpoint into the run directory `out`, as `sgg import-checkpoint` does.

    Args:
        path: A checkpoint of SGTR, Scene-Graph-Benchmark, RelTR or EGTR.
        data: The dataset whose classes it predicts, if they are not VG150's.
        settings: Overrides of its configuration. `DETECTOR.KEY` is a setting of its detector.
    """
    write_imported_run(Path(path), Path(out), data, settings or {}, overwrite=overwrite)
    return load(out, device=device)


def write_imported_run(
    path: Path,
    output_directory: Path,
    data: Dataset | str | Path | None,
    overrides: Settings,
    *,
    overwrite: bool,
) -> RunInfo:
    """Convert and validate the whole checkpoint, and only then write its run."""
    if path.is_dir():
        files = sorted(map(str, [*path.rglob("*.pth"), *path.rglob("*.ckpt")]))
        example = f", such as {', '.join(files[:3])}" if files else ""
        raise InputError(f"{path} is a directory. Give the checkpoint file{example}.")
    dataset = data if data is None or isinstance(data, Dataset) else open_dataset(data)
    checkpoint = Checkpoint.from_file(path)
    converter, tensor_count = _find_converter(checkpoint), len(checkpoint.tensors)
    with fork_rng(), _translate_layout_errors(path, converter):
        vocabulary = _select_vocabulary(path, *converter.count_classes(checkpoint), dataset)
        conversion = converter.convert_checkpoint(checkpoint, vocabulary)
        if names := list(checkpoint.tensors):
            raise InputError(
                f"{path} has {len(names):,} tensors that the supported {converter.CODEBASE} "
                f"architecture lacks, such as {', '.join(names[:3])}. Score that model's "
                "predictions with `sgg score` instead."
            )
        _resolve_settings(conversion, overrides)
        detector, model = _build_modules(path, conversion, vocabulary)
    info = _create_run_info(path, conversion, vocabulary, detector)
    info.imported = ImportSource(converter.CODEBASE, path.name, conversion.task)
    info.dataset = dataset.name if dataset else "vg150"
    info.fingerprint = compute_run_fingerprint(info, model)

    directory, policy = RunDirectory(output_directory), ReusePolicy(info.config.settings)
    directory.find_resumable_run(info.config, policy, resume=False, overwrite=overwrite)
    with directory.write_run(info, policy, resume=False, overwrite=overwrite):
        staging = directory.staging
        for file, module in ((staging.detector_weights, detector), (staging.model_weights, model)):
            if module:
                write_tensors(file, module.state_dict())
    task = f", trained for {conversion.task.heading}" if conversion.task else ""
    logger.info(
        f"Imported {tensor_count:,} tensors of {converter.CODEBASE} to {output_directory}: "
        f"{info.config.model}{task}, with the {vocabulary.describe()} of {info.dataset}."
    )
    return info


@contextmanager
def _translate_layout_errors(path: Path, converter: Converter) -> Iterator[None]:
    """A tensor of the wrong rank, or an option of the wrong type, can fail in any operation."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise InputError(
            f"{path}, or its configuration, does not have the layout of {converter.CODEBASE} "
            f"({error!r}). Give the files as that code wrote them."
        ) from error


def _find_converter(checkpoint: Checkpoint) -> Converter:
    converters = [cast(Converter, import_module(f"{__package__}.{n}")) for n in CONVERTER_MODULES]
    for converter in converters:
        if converter.matches_checkpoint(checkpoint):
            return converter
    raise InputError(
        f"{checkpoint.path} is not a checkpoint of {', '.join(c.CODEBASE for c in converters)}: "
        f"its first tensor is {next(iter(checkpoint.tensors))}. Another detector's weights can be "
        "the `source` of `sgg train`, and another model's predictions go to `sgg score`."
    )


def _select_vocabulary(
    path: Path, object_count: int, predicate_count: int | None, data: Dataset | None
) -> Vocabulary:
    vocabulary = get_published_vocabulary(data.vocabulary) if data else VG150_VOCABULARY
    has_predicates = predicate_count in (None, len(vocabulary.predicates))
    if object_count == len(vocabulary.objects) and has_predicates:
        return vocabulary
    name = data.name if data else "VG150"
    predicates = "" if predicate_count is None else f" and {predicate_count} predicates"
    raise InputError(
        f"{path} has {object_count} object classes{predicates}, and {name} has "
        f"{vocabulary.describe()}. Pass the dataset that it was trained on as --data."
    )


def _resolve_settings(conversion: Conversion, overrides: Settings) -> None:
    """Replace each module's settings with its preset's, its own, and then `overrides`."""
    modules = list(filter(None, (conversion.model, conversion.detector)))
    groups = group_by_model(overrides, [module.name for module in modules], modules[0].name)
    for module in modules:
        entry = get_registered_model(module.name)
        module.settings = entry.resolve_settings(PRESET, module.settings, groups[module.name])


def _build_modules(
    path: Path, conversion: Conversion, vocabulary: Vocabulary
) -> tuple[Detector | None, nn.Module | None]:
    detector, model = None, None
    if converted := conversion.detector:
        cls = get_registered_model(converted.name).cls
        arguments = get_arguments(cls, converted.settings)
        detector = cls.from_config(vocabulary, converted.architecture, **arguments)
        _load_weights(path, detector, converted)
    if converted := conversion.model:
        entry = get_registered_model(converted.name)
        spec = build_head_spec(vocabulary, entry.get_needs(converted.settings), detector)
        _load_weights(path, model := entry.build_model(spec, converted.settings), converted)
    return detector, model


def _load_weights(path: Path, module: nn.Module, converted: ConvertedModule) -> None:
    for name, tensor in converted.weights.items():
        if tensor.isnan().any():
            raise InputError(f"{path} is damaged: {name} holds NaN. Use an earlier checkpoint.")
    try:
        module.load_state_dict(converted.weights)
    except RuntimeError as error:
        problem = str(error).splitlines()[1].strip()[:300]
        raise InputError(
            f"{path} does not fit the architecture of {converted.name}. {problem} Check that the "
            "checkpoint is complete, and that the configuration beside it is its own."
        ) from None


def _create_run_info(
    path: Path, conversion: Conversion, vocabulary: Vocabulary, detector: Detector | None
) -> RunInfo:
    main = cast(ConvertedModule, conversion.model or conversion.detector)
    unknown_images = TrainingImages(is_complete=False)
    fields: dict[str, Any] = dict.fromkeys(("training_images", "source_detector", "init"))
    config = RunConfig(
        model=main.name,
        code=get_registered_model(main.name).code_digest,
        task=conversion.task or Task.SGDET,
        preset=PRESET,
        settings=main.settings,
        seed=0,
        vocabulary=vocabulary,
        training_data="",
        detector=conversion.detector.name if conversion.detector else None,
        detector_settings=conversion.detector.settings if conversion.detector else None,
        local_files=compute_files_digest([path]),
        **fields,
    )
    lineage = Lineage(model_images=unknown_images, detector_images=unknown_images)
    info = RunInfo(config=config, dataset="", lineage=lineage, versions=get_versions("torch"))
    if detector and (converted := conversion.detector):
        architecture = detector.get_architecture()
        info.detector = DetectorInfo(
            name=converted.name,
            settings=converted.settings,
            architecture=architecture,
            adapted=True,
            fingerprint=compute_fingerprint([converted.settings, architecture], detector),
        )
    return info
