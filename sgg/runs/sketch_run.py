"""The run of a recogniser: prediction and evaluation on drawings."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from sgg.config.settings import Settings, get_arguments
from sgg.config.sketch import SketchSelection
from sgg.data_prep.dataset import SPLITS
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import read_versioned
from sgg.data_prep.image_digests import compute_files_digest
from sgg.data_prep.sketch_collection import Sketch, read_collection, read_sketches
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import NameIndex
from sgg.evaluation.result import Result, get_versions
from sgg.modeling.base import HeadSpec
from sgg.modeling.registry import find_recogniser
from sgg.modeling.sketch.recogniser import Recogniser, Record
from sgg.runs.directory import RunDirectory
from sgg.runs.loading import load_model
from sgg.runs.metadata import FORMAT_VERSION, RunInfo, SketchManifest
from sgg.utils.device import ExecutionConfig


def select_sketches(directory: Path, cls: type[Recogniser], settings: Settings) -> list[Sketch]:
    """Read the drawings that `cls` uses. A stroke model skips raster images, if there is ink."""
    selection = SketchSelection(**get_arguments(SketchSelection, settings))
    sketches = read_collection(directory, selection.most_a_file)
    return [sketch for sketch in sketches if sketch.ink or cls.reads_images] or sketches


def compute_sketches_digest(sketches: Sequence[Sketch]) -> str:
    files = compute_files_digest(list(dict.fromkeys(sketch.path for sketch in sketches)))
    return hashlib.sha256(msgspec.json.encode([files, [s.id for s in sketches]])).hexdigest()[:16]


@dataclass
class SketchRun:
    """A trained recogniser. `splits` maps each split's drawing ids to their digests."""

    path: Path
    info: RunInfo
    model: Recogniser
    splits: dict[str, dict[str, str]]

    def __repr__(self) -> str:
        return f"SketchRun({self.info.config.model!r} in {str(self.path)!r})"

    def predict(self, file: str | Path) -> list[Record]:
        """Return a record for each drawing in `file`."""
        return self.predict_sketches(list(read_sketches(Path(file), str(file))))

    def predict_sketches(self, sketches: Sequence[Sketch]) -> list[Record]:
        records = self.model.recognise(sketches) if sketches else []
        return [{"id": s.id} | record for s, record in zip(sketches, records, strict=True)]

    def evaluate(self, data: str | Path, split: str = "test") -> Result:
        """Score the stored `split`. Unknown drawings without a published split count as test."""
        config, directory = self.info.config, Path(data)
        if split not in self.splits:
            raise InputError(f"There is no split {split!r}. Use {', '.join(self.splits)}.")
        # By content, with train taking precedence, so that no copy of a training drawing is scored.
        split_names = {key: name for name in reversed(SPLITS) for key in self.splits[name].values()}
        sketches = [
            sketch
            for sketch in select_sketches(directory, type(self.model), config.settings)
            if split_names.get(sketch.digest, sketch.split or "test") == split
            and not sketch.is_photo
        ]
        if not sketches:
            raise InputError(f"{directory} has no drawing in the {split} split of {self.path}.")
        class_index = NameIndex(self.model.classes, "class")
        class_index(self.model.collect_classes(sketches), f"{directory} against {self.path}")
        defaults = find_recogniser(config.model).resolve_settings(config.preset)
        changes = {k: v for k, v in config.settings.items() if v != defaults.get(k)}
        if changes.get("precision") == "fp32":  # what the default gives on a CPU
            del changes["precision"]
        return Result(
            metrics=self.model.compute_metrics(sketches),
            model=config.model,
            task=Task.SKETCH,
            protocol="standard",
            dataset=directory.resolve().name,
            dataset_fingerprint=compute_sketches_digest(sketches),
            split=split,
            images=len(sketches),
            variant=", ".join(f"{k}={_format_setting(v)}" for k, v in changes.items()) or None,
            preset=config.preset,
            seed=config.seed,
            device=str(self.model.device),
            run_fingerprint=self.info.fingerprint,
            recipe_fingerprint=self.info.recipe_fingerprint,
            cross_task_fingerprint=self.info.recipe_fingerprint,
            versions=get_versions("torch"),
        )


def _format_setting(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def load_sketch(path: str | Path, *, device: str | torch.device | None = None) -> SketchRun:
    """Load a directory that `sgg sketch train` wrote."""
    directory = RunDirectory(path)
    config = (info := directory.read_info()).config
    if config.task is not Task.SKETCH:
        raise InputError(f"{path} was made by `sgg train`, not by `sgg sketch train`.")
    entry, spec = find_recogniser(config.model), HeadSpec(config.vocabulary)
    model = load_model(directory, info, entry, spec, config.settings)
    manifest = read_versioned(
        directory.sketch_manifest, SketchManifest, "the listing of a sketch run", FORMAT_VERSION
    )
    model.gallery_paths = manifest.gallery_paths
    model.to(ExecutionConfig.from_options(device).device)
    return SketchRun(directory.path, info, model, manifest.splits)
