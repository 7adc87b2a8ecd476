"""Scoring a run on a split, and recording the provenance of each result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.image_digests import compute_split_files_digest
from sgg.data_prep.task import Task
from sgg.evaluation.evaluator import score_predictions
from sgg.evaluation.predictions import check_predictions_path
from sgg.evaluation.published import is_vg150
from sgg.evaluation.result import Result, get_versions
from sgg.evaluation.scoring import ScoringConfig, attach_dataset
from sgg.inference.shards import PredictionShards, lock_predictions_file
from sgg.inference.split_predictor import SplitPredictor
from sgg.modeling.detectors.pretraining import is_pretrained_on_coco
from sgg.runs.loading import LoadedRun, fork_rng
from sgg.runs.training_images import HELD_OUT_SPLITS, UNCHECKED_CAVEAT
from sgg.utils.logging import track_progress
from sgg.utils.weights import compute_weights_digest

VISUAL_GENOME_FORMATS = ("vg-raw", "gqa", "gqa200")
COCO_CAVEAT = (
    "The detector was first trained on COCO, which shares images with Visual Genome. It may have "
    "seen some of the scored ones."
)


@contextmanager
def evaluate_run(
    run: LoadedRun,
    data: Dataset,
    scoring: ScoringConfig,
    split_name: str,
    batch_size: int,
    save_to: Path | None,
) -> Iterator[list[Result]]:
    """Yield a result for each of `scoring.protocols`, from one pass of the model.

    `save_to` is written only after the block, so a command that is killed in it can be repeated.
    """
    task, distributed = scoring.task, run.execution.distributed
    with ExitStack() as stack:
        if save_to := save_to and Path(save_to):
            check_predictions_path(save_to)
            distributed.run_on_main(partial(stack.enter_context, lock_predictions_file(save_to)))
        evaluators = scoring.build_evaluators(run.vocabulary, data, data.split(split_name))
        error_context = f"{data.name} does not fit the classes of {run.path}"
        split = data.split(split_name).remap_classes(data.vocabulary, run.vocabulary, error_context)
        predictor = run.create_predictor(task, batch_size)
        run.check_split(split, task)
        digest = compute_split_files_digest(split) if predictor.builder.reads_images else None
        caveats = _check_leakage(run, data, split_name, reads_images=bool(digest))
        if run.info.trained_task not in (None, task):
            heading = run.info.config.task.heading
            caveats.append(f"These weights were trained for {heading}, not for {task.heading}.")

        shards = predictor.split_into_shards(len(split))
        local_shards = distributed.get_shard(shards)
        if store := _create_shard_store(run, split, task, digest, save_to):
            predictions = store.iterate_predictions(predictor, split, local_shards)
        else:
            predictions = predictor.predict_shards(split, local_shards)
        description = f"Scoring {run.info.config.model}, {task.heading}"
        predictions = track_progress(predictions, sum(map(len, local_shards)), description)
        with fork_rng(run.execution.device):
            is_distributed = distributed.world_size > 1
            results = score_predictions(evaluators, split, predictions, gather=is_distributed)
        run.ms_per_image = 1000 * predictor.model_seconds / max(predictor.image_count, 1)

        fields = _get_provenance(run, predictor) | {
            "photos_fingerprint": digest,
            "caveats": caveats,
        }
        yield [replace(attach_dataset(result, data, split_name), **fields) for result in results]
        if store:
            if save_to:
                distributed.run_on_main(partial(store.merge_shards, shards, save_to))
            store.remove_files()


def _check_leakage(
    run: LoadedRun, data: Dataset, split_name: str, *, reads_images: bool
) -> list[str]:
    """Raise `InputError` if a held-out split has training images. Return the remaining caveats."""
    caveats, detector = [], run.info.detector
    if split_name in HELD_OUT_SPLITS:
        images = run.info.get_lineage(data).training_images
        images.check_overlap(data, split_name, f"{run.path} or a run that it builds on")
        caveats = [] if images.is_complete else [UNCHECKED_CAVEAT]
    is_visual_genome = data.origin in VISUAL_GENOME_FORMATS or is_vg150(data.vocabulary)
    if reads_images and is_visual_genome and detector and is_pretrained_on_coco(detector.settings):
        caveats.append(COCO_CAVEAT)
    return caveats


def _create_shard_store(
    run: LoadedRun, split: Split, task: Task, images_digest: str | None, save_to: Path | None
) -> PredictionShards | None:
    def get_dependencies() -> object:
        weights = compute_weights_digest(*filter(None, (run.model, run.detector)))
        environment = run.execution.device.type, get_versions("torch")
        inputs = task, split.fingerprint, images_digest
        return weights, run.fingerprint, run.info.config.settings, environment, inputs

    if save_to:
        directory = save_to.with_name(f".{save_to.name}.parts")
        return PredictionShards(directory, run.vocabulary, get_dependencies)
    if cache := run.extractor.cache:
        name = f"predictions-{run.info.fingerprint}-{split.fingerprint}-{task}"
        return PredictionShards(cache.directory / name, run.vocabulary, get_dependencies, cache)
    return None


def _format_variant(run: LoadedRun, model_variant: str | None) -> str | None:
    """Return the settings that distinguish this run from the plain model in a table."""
    settings, names = run.info.config.settings, run.entry.collect_setting_names("variant_settings")
    enabled = {
        name: settings[name] for name in names if settings.get(name) not in (None, 0, "none")
    }
    unlabelled = getattr(run.entry.cls, "unlabelled_settings", {}).items()
    items = (item for item in (enabled | run.changed_settings).items() if item not in unlabelled)
    labels = ["imported" if run.info.imported else None, model_variant]
    labels += [f"{name}={value}" for name, value in items]
    return ", ".join(filter(None, labels)) or None


def _get_provenance(run: LoadedRun, predictor: SplitPredictor) -> dict[str, Any]:
    info, model, builder = run.info, predictor.model, predictor.builder
    return {
        "model": info.config.model,
        "variant": _format_variant(run, model.variant),
        "given_box_rule": None if builder.task is Task.SGDET else model.given_box_rule,
        "detector": str(info.detector) if builder.uses_detector else None,
        "preset": info.config.preset,
        "seed": info.config.seed,
        "device": str(run.execution.device),
        "run_fingerprint": info.fingerprint,
        "recipe_fingerprint": info.recipe_fingerprint,
        "cross_task_fingerprint": info.compute_cross_task_fingerprint(
            reads_features=bool(run.needs)
        ),
        "versions": get_versions("numba", "torch", "transformers"),
    }
