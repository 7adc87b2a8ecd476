"""Training options, validated and resolved once into frozen data before any work starts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch

from sgg.config.settings import Settings, get_arguments
from sgg.config.training import Schedule
from sgg.data_prep.dataset import Dataset, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.image_digests import compute_files_digest, compute_split_files_digest
from sgg.data_prep.images import require_images
from sgg.data_prep.task import Task
from sgg.data_prep.validation.limits import check_box_counts, check_table_size
from sgg.modeling.base import DETR_NEEDS, IMAGE_NEEDS
from sgg.modeling.detectors.base import Detector, FeatureMapDetector, QueryDetector
from sgg.modeling.detectors.pretraining import SOURCE_SETTINGS
from sgg.modeling.pairwise.head import SGB_DETECTOR
from sgg.modeling.registry import ModelEntry, get_registered_model, list_model_names
from sgg.runs.directory import RunDirectory
from sgg.runs.loading import load_detector
from sgg.runs.metadata import DetectorInfo, Lineage, RunConfig, RunInfo
from sgg.runs.reuse import ReusePolicy
from sgg.runs.training_images import TrainingImages, select_training_split

DEFAULT_DETECTOR, INK_DETECTOR = "detr", "temporal"


@dataclass(frozen=True)
class SourceRun:
    """A finished run that another builds on. Its code is never executed."""

    directory: RunDirectory
    info: RunInfo
    _detectors: dict[torch.device, Detector | None] = field(default_factory=dict, repr=False)

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        directory = RunDirectory(path)
        if (info := directory.read_info()).config.task is Task.SKETCH:
            raise InputError(f"{path} is a recogniser, which only `sgg sketch` uses.")
        return cls(directory, info)

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def detector_info(self) -> DetectorInfo:
        if not self.info.detector:
            raise InputError(f"{self.path} holds no detector. Make one with `sgg train detr`.")
        return self.info.detector

    def get_detector(self, device: torch.device) -> Detector | None:
        """Return the detector. It is loaded once and shared, so callers must not modify it."""
        if device not in self._detectors:
            self._detectors[device] = load_detector(self.directory, self.info, device)
        return self._detectors[device]


def parse_detector_option(option: SourceRun | str | Path | None) -> SourceRun | str | None:
    """Return the run that `--detector` names, or the name of the detector to create."""
    if isinstance(option, SourceRun):
        return option
    if not option:
        return None
    if (name := str(option)) not in list_model_names() or RunDirectory(name).info_file.exists():
        return SourceRun.from_path(name)
    if not get_registered_model(name).is_detector:
        raise InputError(f"--detector {name} is a relation model. Name a detector, or a run.")
    return name


@dataclass(frozen=True)
class TrainingOptions:
    """What the user asked for.

    Attributes:
        task: By default SGDet, or PredCls if objects cannot be detected.
        detector: A run whose detector is used unchanged, or the name of a detector to create.
        init: A run to fine-tune.
    """

    entry: ModelEntry
    data: Dataset
    task: Task | None = None
    preset: str = "quick"
    seed: int = 0
    overrides: Settings = field(default_factory=dict)
    detector: SourceRun | str | None = None
    detector_overrides: Settings = field(default_factory=dict)
    init: SourceRun | None = None


@dataclass(frozen=True)
class DetectorPlan:
    """Where a run's detector comes from.

    Attributes:
        is_used: Whether the run needs a detector at all.
        needs_adaptation: Whether the detector must be trained on the dataset's classes.
        source: The run whose detector is used unchanged.
        init: The run whose weights initialise a new detector.
        settings: Of the detector that this run creates, if it creates one.
    """

    entry: ModelEntry
    is_used: bool
    needs_adaptation: bool
    source: SourceRun | None
    init: SourceRun | None
    settings: Settings | None
    is_one_stage: bool = False  # the model reads the images itself

    @property
    def reads_images(self) -> bool:
        return self.is_one_stage or (self.is_used and self.entry.cls.learns)


@dataclass(frozen=True)
class BaseTrainingConfig:
    """What the run lifecycle needs for a model of any category."""

    entry: ModelEntry
    run_config: RunConfig
    reuse_policy: ReusePolicy
    dataset_name: str
    description: str  # of the task and the data, for the log


@dataclass(frozen=True)
class TrainingConfig(BaseTrainingConfig):
    """The validated configuration of a detector or a relation model."""

    options: TrainingOptions
    needs: tuple[str, ...]
    detector_plan: DetectorPlan
    train_split: Split  # without the images that are also in val or test
    uses_validation: bool
    lineage: Lineage

    def check_overlap(self, split_name: str) -> None:
        """Raise `InputError` if a source run was trained on images of that split."""
        sources = (self.detector_plan.source, self.options.init)
        if paths := " or ".join(dict.fromkeys(str(run.path) for run in sources if run)):
            self.lineage.training_images.check_overlap(self.options.data, split_name, paths)


def resolve_config(options: TrainingOptions) -> TrainingConfig:
    """Make every decision that follows from `options`, or raise `InputError`."""
    entry, data, init = options.entry, options.data, options.init
    train, images = select_training_split(data)
    settings = resolve_model_settings(options)
    needs, can_detect = entry.get_needs(settings), can_detect_objects(options)
    task = options.task or (Task.SGDET if can_detect else Task.PREDCLS)
    if entry.is_one_stage:
        task = Task.SGDET
    if task is Task.PREDCLS and "guesses" in needs and can_detect:
        task = Task.SGCLS  # such a model reads the detector's labels, as in Motifs' recipe
    plan = _plan_detector(options, settings, needs, task)
    _check_compatibility(options, plan, needs, task)
    if not (entry.is_detector or len(train.relations)):
        raise InputError(f"The train split of {data.name} has no relation to learn from.")
    if getattr(entry.cls, "counts_triplets", False):
        check_table_size(data.vocabulary)
    schedules = [Schedule(**get_arguments(Schedule, s)) for s in (settings, plan.settings or {})]
    uses_validation = any(schedule.uses_validation for schedule in schedules)
    splits = _check_splits(options, plan, needs, train, uses_validation)

    files = list[Path]()
    if plan.settings is not None and not plan.init:
        files += plan.entry.cls.local_files(plan.settings)
    if not (entry.is_detector or init):
        files += entry.cls.local_files(settings)
    creates_detector = plan.settings is not None
    run_config = RunConfig(
        model=entry.name,
        code=entry.code_digest,
        task=task,
        preset=entry.select_preset(options.preset, data),
        settings=settings,
        seed=options.seed,
        vocabulary=data.vocabulary,
        training_data="".join(split.fingerprint for split in splits),
        training_images=compute_split_files_digest(train) if plan.reads_images else None,
        source_detector=plan.source.detector_info.fingerprint if plan.source else None,
        detector=plan.entry.name if creates_detector else None,
        detector_settings=plan.settings,
        local_files=compute_files_digest(files) if files else None,
        init=init.info.fingerprint if init else None,
    )
    if creates_detector and not entry.is_detector:
        run_config.detector_code = plan.entry.code_digest
    policy = ReusePolicy(
        entry.default_settings,
        plan.entry.default_settings,
        entry.get_inference_only_settings(settings),
        entry.compute_source_digest,
    )
    common = entry, run_config, policy, data.name, f"for {task.heading} on {data.name}"
    lineage = _build_lineage(options, plan, images)
    config = TrainingConfig(*common, options, needs, plan, train, uses_validation, lineage)
    if uses_validation:
        config.check_overlap("val")
    return config


def resolve_model_settings(options: TrainingOptions) -> Settings:
    """Return the preset's settings, with the architecture of `init` and then the overrides."""
    entry, init, inherited = options.entry, options.init, {}
    if init:
        name, settings = init.info.config.model, init.info.config.settings
        if entry.is_detector and init.info.detector:
            name, settings = init.info.detector.name, init.info.detector.settings
            _reject_source_settings(options.overrides)
        if name.rpartition(":")[2] != entry.name.rpartition(":")[2]:
            raise InputError(
                f"--init {init.path} is a run of {name}, not of {entry.name}. To use only its "
                "detector, pass it as --detector."
            )
        init_preset = init.info.config.preset
        if options.preset.startswith("paper") and not init_preset.startswith("paper"):
            raise InputError(
                f"{init.path} has the sizes of the preset {init_preset}, so it cannot start the "
                "paper's recipe. Omit --preset or --init."
            )
        inherited = entry.select_architecture_settings(settings)
    preset = entry.select_preset(options.preset, options.data)
    return entry.resolve_settings(preset, inherited, options.overrides)


def _reject_source_settings(overrides: Settings) -> None:
    for key in overrides.keys() & SOURCE_SETTINGS:
        raise InputError(
            f"--init gives the detector's weights, so {key} would do nothing. Drop one."
        )


def _find_inherited_detector(options: TrainingOptions) -> SourceRun | None:
    """Return the run of `init`, if its detector is the one to start from."""
    if (init := options.init) and init.info.detector and not options.detector:
        reads_images = get_registered_model(init.info.detector.name).cls.learns
        return init if options.data.split("train").has_images or not reads_images else None
    return None


def select_detector(options: TrainingOptions) -> ModelEntry:
    """Return the detector that the run would use."""
    if options.entry.is_detector:
        return options.entry
    if isinstance(detector := options.detector or _find_inherited_detector(options), SourceRun):
        return get_registered_model(detector.detector_info.name)
    default = options.entry.get_preset_detector(options.preset) or DEFAULT_DETECTOR
    return get_registered_model(detector or (INK_DETECTOR if options.data.is_ink else default))


def lacks_imported_detector(options: TrainingOptions) -> bool:
    """Return whether the preset's detector must be imported, and no option provides one."""
    if options.entry.is_detector or options.detector or _find_inherited_detector(options):
        return False
    return select_detector(options).name == SGB_DETECTOR and can_detect_objects(options)


def can_detect_objects(options: TrainingOptions) -> bool:
    """Return whether the dataset has images, or the detector needs none."""
    return options.data.split("train").has_images or not select_detector(options).cls.learns


def supports_needs(detector: ModelEntry, needs: tuple[str, ...]) -> bool:
    """Return whether `detector` has the capabilities that a model with `needs` requires."""
    protocol = QueryDetector if "queries" in needs else FeatureMapDetector
    return set(needs).isdisjoint(DETR_NEEDS) or issubclass(detector.cls, protocol)


def _plan_detector(
    options: TrainingOptions, model_settings: Settings, needs: tuple[str, ...], task: Task
) -> DetectorPlan:
    entry, inherited = select_detector(options), _find_inherited_detector(options)
    is_detector, overrides = options.entry.is_detector, options.detector_overrides
    if options.entry.is_one_stage:
        if options.detector or overrides:
            raise InputError(
                f"{options.entry.name} is a one-stage model. Drop --detector and its settings."
            )
        return DetectorPlan(entry, False, False, None, None, None, is_one_stage=True)
    needs_adaptation = is_detector or task is not Task.PREDCLS or "queries" in needs
    is_used = needs_adaptation or (can_detect_objects(options) and bool(needs))
    source = options.detector if isinstance(options.detector, SourceRun) else None
    if inherited and not (is_detector or overrides):
        same_classes = inherited.info.config.vocabulary.objects == options.data.vocabulary.objects
        if same_classes and (inherited.detector_info.adapted or not needs_adaptation):
            source = inherited
    settings = model_settings if is_detector else None
    if not (is_detector or source) and (is_used or overrides):  # unused overrides are checked too
        architecture = {}
        if inherited:
            _reject_source_settings(overrides)
            architecture = entry.select_architecture_settings(inherited.detector_info.settings)
        preset = entry.select_preset(options.preset, options.data)
        preset = preset if preset in entry.cls.presets else "quick"
        settings = entry.resolve_settings(preset, architecture, overrides)
    init = inherited if entry.cls.learns else None  # a file of detections is read again
    return DetectorPlan(
        entry, is_used, needs_adaptation, source, init, settings if is_used else None
    )


def _check_compatibility(
    options: TrainingOptions, plan: DetectorPlan, needs: tuple[str, ...], task: Task
) -> None:
    """Raise `InputError` unless the model, the detector and the dataset work together."""
    name, data, can_detect = options.entry.name, options.data, can_detect_objects(options)
    if not can_detect and (plan.needs_adaptation or set(needs) & set(IMAGE_NEEDS)):
        raise InputError(
            f"{name} needs images for {task.heading}, and {data.name} has none. Import it with "
            "--images, or train a pairwise model with --task predcls."
        )
    if plan.is_used and lacks_imported_detector(options):
        raise InputError(
            f"The preset {options.preset} of {name} trains on Scene-Graph-Benchmark's pretrained "
            "detector. Import it with `sgg import-checkpoint model_final.pth --out RUN`, and pass "
            "--detector RUN."
        )
    if not supports_needs(plan.entry, needs):
        raise InputError(f"{name} builds on a DETR, not on {plan.entry.name}.")
    if options.detector and options.entry.is_detector:
        raise InputError(f"{name} is a detector. To start it from a run, use --init.")
    if not isinstance(source := options.detector, SourceRun):
        return
    if options.detector_overrides:
        raise InputError(
            f"The detector of {source.path} is used as it is. Drop --detector to change its "
            "settings."
        )
    if not can_detect:
        raise InputError(f"{data.name} has no images for a detector. Drop --detector.")
    if (objects := source.info.config.vocabulary.objects) != data.vocabulary.objects:
        fix = f"Fine-tune it first: sgg train {plan.entry.name} --init {source.path} ..."
        if {*objects} == {*data.vocabulary.objects}:
            order = ", ".join(objects[:3])
            fix = f"Only the order differs: import the dataset with its classes as {order}, ..."
        raise InputError(
            f"The detector of {source.path} lists other object classes than {data.name} does. {fix}"
        )
    if plan.needs_adaptation and not source.detector_info.adapted:
        raise InputError(
            f"The detector of {source.path} was not adapted to its classes, as {name} needs "
            "here. Omit --detector, or make one with `sgg train detr`."
        )


def _check_splits(
    options: TrainingOptions,
    plan: DetectorPlan,
    needs: tuple[str, ...],
    train: Split,
    uses_validation: bool,
) -> list[Split]:
    """Check and return the splits that training reads."""
    entry, data, splits = options.entry, options.data, {"train": train}
    if uses_validation:
        if not data.splits.get("val"):
            raise InputError(
                f"This recipe validates, and {data.name} has no val split. Create one with "
                "`sgg data split --only train`, or set keep=last, decay=cosine and "
                "validate_every=null."
            )
        splits["val"] = data.split("val")
    for name, split in splits.items():
        if entry.cls.learns and not (entry.is_detector or {"queries", "images"} & set(needs)):
            check_box_counts(split, f"The {name} split of {data.name}")
        if plan.reads_images:
            require_images(split, f"The {name} split of {data.name}")
    return list(splits.values())


def _build_lineage(options: TrainingOptions, plan: DetectorPlan, images: TrainingImages) -> Lineage:
    data, init, detector_images, model_images = options.data, options.init, [], []
    if source := plan.source or (plan.init if plan.is_used else None):
        detector_images.append(source.info.get_lineage(data).detector_images)
    if not plan.source and plan.needs_adaptation and plan.entry.cls.learns:
        detector_images.append(images)
    if not options.entry.is_detector:
        model_images = [images, *([init.info.get_lineage(data).training_images] if init else [])]
    return Lineage(
        source_detector=plan.source.info.recipe_fingerprint if plan.source else None,
        init=init.info.recipe_fingerprint if init else None,
        model_images=TrainingImages.from_union(model_images),
        detector_images=TrainingImages.from_union(detector_images),
    )
