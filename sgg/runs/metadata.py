"""The JSON schemas of a run. `field(name=...)` gives a field's stored key."""

import hashlib
from typing import Any, Self

import msgspec
from msgspec import field
from msgspec.structs import replace

from sgg.config.settings import Settings
from sgg.data_prep.dataset import Dataset
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.code_digest import format_version
from sgg.runs.training_images import TrainingImages, recover_training_images

FORMAT_VERSION = 1
MAY_CHANGE_ON_RESUME = ("lr", "sgdet_lr", "clip", "accumulate", "precision")
FIRST_VERSION = format_version(1)
# The source digests that release 0.3.0 stored for the built-in models. They denote version 1.
FIRST_VERSION_DIGESTS = {
    "d4cf44c129a026b6",  # associative
    "26d451e3c113c005",  # detections
    "ccead3a897e87f10",  # detectron2
    "6cf27517ce29b2ca",  # detr
    "5b3a103ba5dfec07",  # faster-rcnn
    "295979e7278185f6",  # freq, freq-overlap
    "3492e37907cc9f6f",  # imp, imp-plus
    "c2c7209fcb6b6d34",  # mgt
    "f1310f6ce80e76a4",  # motifs and its variants
    "2d946141176e097a",  # multigraph
    "6ccf8970dab09b0d",  # penet
    "3a1d85ca7c09504e",  # sgtr
    "16a33d168818fb72",  # sketchnet
    "857857e92a69b9ac",  # temporal, the detector
    "6c583d25f3404354",  # temporal, the recogniser
    "95f2e134a01cb1e2",  # transformer
    "781ec8abda8b226e",  # vctree
    "84b3b17555611f5c",  # vrd
    "4e750034f485b795",  # vtranse
}


def normalise_code(code: str) -> str:
    return FIRST_VERSION if code in FIRST_VERSION_DIGESTS else code


class RunConfig(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that determines a run's weights. Runs with equal configurations are interchangeable."""

    model: str
    code: str  # the version of a built-in model, or a digest of another model's code
    task: Task
    preset: str
    settings: Settings
    seed: int
    vocabulary: Vocabulary
    training_data: str  # a fingerprint, as are the next two
    training_images: str | None = field(name="training_photos")
    source_detector: str | None = field(name="given_detector")
    detector: str | None  # the detector that this run creates
    detector_settings: Settings | None
    local_files: str | None = field(name="own_files")  # a digest of pretrained weights and the like
    init: str | None  # the fingerprint of the run that it is initialised from
    detector_code: str = FIRST_VERSION  # as `code`, for `detector`

    @property
    def trains_detector(self) -> bool:
        """Whether the detector may train with the relation model, as it can for a user's model."""
        is_built_in = normalise_code(self.code).startswith("version")
        return self.settings.get("trains_detector", "none" if is_built_in else None) != "none"

    @property
    def trains_per_task(self) -> bool:
        """Whether the weights serve only `task`, as in Scene-Graph-Benchmark."""
        return self.settings.get("sampling") == "sgb"

    def can_resume_as(self, other: Self) -> bool:
        """Return whether `other` differs only in the settings `MAY_CHANGE_ON_RESUME`."""
        changes = {k: other.settings[k] for k in MAY_CHANGE_ON_RESUME if k in other.settings}
        changed = replace(self, settings=self.settings | changes)
        if self.detector == self.model:
            changed.detector_settings = changed.settings
        return changed == other

    def list_differences(self, other: Self) -> list[str]:
        """Return a description of each field or setting that `other` changes."""
        differences = []
        for name in self.__struct_fields__:
            old, new = getattr(self, name), getattr(other, name)
            if isinstance(old, dict) and isinstance(new, dict):
                keys = [key for key in old | new if old.get(key) != new.get(key)]
                differences += [f"{key}: was {old.get(key)}, now {new.get(key)}" for key in keys]
            elif old != new:
                differences.append(name.replace("_", " "))
        return differences


class DetectorInfo(msgspec.Struct, kw_only=True):
    name: str
    settings: Settings
    architecture: dict[str, Any]
    adapted: bool  # to the run's classes; otherwise it only provides features
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.name} {self.fingerprint}"


class Lineage(msgspec.Struct, kw_only=True):
    """The `recipe_fingerprint` of each source run, and the training images of all of them."""

    source_detector: str | None = field(default=None, name="given_detector")
    init: str | None = None
    model_images: TrainingImages = TrainingImages()
    detector_images: TrainingImages = TrainingImages()

    @property
    def training_images(self) -> TrainingImages:
        return TrainingImages.from_union([self.model_images, self.detector_images])


class ImportSource(msgspec.Struct):
    """The checkpoint of an imported run. `RunConfig.local_files` is its digest."""

    codebase: str
    file_name: str
    task: Task | None  # the one task that it was trained for, if its codebase trains one each


class RunInfo(msgspec.Struct, kw_only=True):
    """The content of run.json."""

    format_version: int = FORMAT_VERSION
    config: RunConfig = field(name="recipe")
    dataset: str
    has_code: bool = field(default=False, name="holds_code")  # the model is in model.py
    fingerprint: str | None = None  # of the finished run; None while it trains
    training_seconds: float | None = None  # since the last resume, without filling the cache
    versions: dict[str, str] = {}
    changed_on_resume: list[str] = []
    detector: DetectorInfo | None = None
    has_checksums: bool = False  # in its weight files
    # Set if the run was reused for an equivalent `config`.
    trained_config: RunConfig | None = field(default=None, name="trained_recipe")
    lineage: Lineage | None = None  # None for recognisers, and up to release 0.3.0
    imported: ImportSource | None = None

    @property
    def trained_task(self) -> Task | None:
        """The one task that the weights were trained for, or None if they serve every task."""
        if self.imported:
            return self.imported.task
        return self.config.task if self.config.trains_per_task else None

    @property
    def recipe_fingerprint(self) -> str:
        """A digest of the configurations of this run and its source runs, without their seeds."""
        return self._hash_config()

    def compute_cross_task_fingerprint(self, *, reads_features: bool) -> str:
        """Return `recipe_fingerprint` without the task, and what follows from the task."""
        detector_fields = ("source_detector", "detector", "detector_settings", "training_images")
        if self.imported and self.imported.task:  # each task has its own checkpoint
            content = f"{self._hash_config('task', 'local_files')} {self.detector}"
            return hashlib.sha256(content.encode()).hexdigest()[:16]
        return self._hash_config("task", *(() if reads_features else detector_fields))

    def _hash_config(self, *cleared_fields: str) -> str:
        sources = self.lineage or self.config
        fields = {"source_detector": sources.source_detector, "init": sources.init}
        fields |= dict.fromkeys(cleared_fields)
        shared = replace(self.config, seed=0, code=normalise_code(self.config.code), **fields)
        content = msgspec.json.encode([shared, self.changed_on_resume], order="sorted")
        return hashlib.sha256(content).hexdigest()[:16]

    def get_lineage(self, data: Dataset) -> Lineage:
        """Return the stored lineage, or as much of it as the splits of `data` can recover."""
        if self.lineage:
            return self.lineage
        images = recover_training_images(data, self.config.training_data)
        if self.config.source_detector or self.config.init:
            images = replace(images, is_complete=False)
        detector_images = images if self.detector and self.detector.adapted else TrainingImages()
        return Lineage(model_images=images, detector_images=detector_images)


class SketchManifest(msgspec.Struct, kw_only=True):
    """The content of a recogniser's drawings.json."""

    format_version: int = FORMAT_VERSION
    splits: dict[str, dict[str, str]]  # each drawing's id, and a digest of its content
    gallery_paths: list[str] = field(default_factory=list, name="photos")
