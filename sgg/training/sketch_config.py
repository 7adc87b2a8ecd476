"""The options of a recogniser, validated and resolved once before any work starts."""

from dataclasses import dataclass
from pathlib import Path

from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.sketch_collection import Sketch, assign_splits, has_test_split
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.registry import ModelEntry
from sgg.runs.metadata import RunConfig
from sgg.runs.reuse import ReusePolicy
from sgg.runs.sketch_run import compute_sketches_digest, select_sketches
from sgg.training.config import BaseTrainingConfig


@dataclass(frozen=True)
class SketchTrainingConfig(BaseTrainingConfig):
    splits: dict[str, list[Sketch]]


def resolve_sketch_config(
    entry: ModelEntry, directory: Path, preset: str, seed: int, overrides: Settings
) -> SketchTrainingConfig:
    """Read and split the drawings in `directory`. The split does not depend on `seed`."""
    settings = entry.resolve_settings(preset, overrides)
    sketches = select_sketches(directory, entry.cls, settings)
    if (is_published := has_test_split(sketches)) and settings["fold"]:
        raise InputError(f"{directory} has a test split of its own, so fold would do nothing.")
    splits = assign_splits(sketches, entry.cls.split_fractions, settings["fold"])
    counts = {name: sum(not sketch.is_photo for sketch in split) for name, split in splits.items()}
    if not counts["train"]:
        raise InputError(
            f"{directory} leaves no drawing to train on. Each class or writer needs several."
        )
    run_config = RunConfig(
        model=entry.name,
        code=entry.code_digest,
        task=Task.SKETCH,
        preset=preset,
        settings=settings,
        seed=seed,
        vocabulary=Vocabulary(tuple(entry.cls.collect_classes(sketches)), ()),
        training_data=compute_sketches_digest([*splits["train"], *splits["val"]]),
        training_images=None,
        source_detector=None,
        detector=None,
        detector_settings=None,
        local_files=None,
        init=None,
    )
    name, policy = directory.resolve().name, ReusePolicy(entry.default_settings)
    sizes = ", ".join(f"{count:,} {split_name}" for split_name, count in counts.items())
    description = f"on {name} ({sizes}; {'its own' if is_published else 'a new'} split)"
    return SketchTrainingConfig(entry, run_config, policy, name, description, splits)
