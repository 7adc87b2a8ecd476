"""What the lifecycle delegates for each category of model: building it and running its stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from sgg.config.settings import Settings, get_arguments
from sgg.config.training import Augmentation, Resampling, Schedule
from sgg.data.transforms import TrainingTransform
from sgg.data_prep.dataset import Split
from sgg.data_prep.files import write_json
from sgg.data_prep.filters import drop_empty_boxes
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.base import HeadSpec, RelationModel
from sgg.modeling.detectors.base import Detector
from sgg.modeling.entity_builder import EntityBuilder
from sgg.modeling.registry import build_head_spec
from sgg.modeling.relation_stages import build_relation_stages
from sgg.modeling.weight_transfer import ClassMapping, transfer_weights
from sgg.runs.directory import RunDirectory
from sgg.runs.fingerprint import compute_fingerprint
from sgg.runs.loading import load_detector, read_run_weights
from sgg.runs.metadata import DetectorInfo, Lineage, SketchManifest
from sgg.runs.training_images import UNCHECKED_CAVEAT
from sgg.training.config import SourceRun, TrainingConfig
from sgg.training.sketch_config import SketchTrainingConfig
from sgg.training.stage_runner import StageRunner
from sgg.training.validation import compute_validation_box_ap, compute_validation_recall
from sgg.utils.device import ExecutionConfig, set_seed
from sgg.utils.logging import logger
from sgg.utils.weights import write_tensors

RunnerFactory = Callable[..., StageRunner]  # receives a model's name, its schedule and its data


class TrainingPipeline(ABC):
    """The networks of one run. The constructor builds them, and writes nothing."""

    model: Any = None
    detector: Detector | None = None
    lineage: Lineage | None = None
    caching_seconds = 0.0

    @abstractmethod
    def run_stages(self, create_runner: RunnerFactory) -> DetectorInfo | None:
        """Train the networks, and return the description of the final detector."""

    def write_files(self, directory: RunDirectory) -> None:
        if self.detector:
            write_tensors(directory.detector_weights, self.detector.state_dict())
        if self.model:
            write_tensors(directory.model_weights, self.model.state_dict())


class SketchPipeline(TrainingPipeline):
    """Trains a recogniser."""

    def __init__(self, config: SketchTrainingConfig, execution: ExecutionConfig) -> None:
        self.splits, self.run_config = config.splits, config.run_config
        set_seed(self.run_config.seed, execution.device)
        spec = HeadSpec(self.run_config.vocabulary)
        self.model = config.entry.build_model(spec, self.run_config.settings).to(execution.device)

    def run_stages(self, create_runner: RunnerFactory) -> None:
        schedule = Schedule(**get_arguments(Schedule, self.run_config.settings))
        stages = self.model.build_stages(self.splits, schedule, self.run_config.seed)
        create_runner("", schedule).run_stages(stages)  # its stages have their full names

    def write_files(self, directory: RunDirectory) -> None:
        super().write_files(directory)
        digests = {name: {s.id: s.digest for s in split} for name, split in self.splits.items()}
        manifest = SketchManifest(splits=digests, gallery_paths=self.model.gallery_paths)
        write_json(directory.sketch_manifest, manifest, indent=0)


def get_lineage(config: TrainingConfig, *, trains_detector: bool) -> Lineage:
    """Return the lineage. A detector that trains with the model has seen all of its images."""
    if not trains_detector:
        return config.lineage
    return msgspec.structs.replace(config.lineage, detector_images=config.lineage.training_images)


class SceneGraphPipeline(TrainingPipeline):
    """Trains a detector, a relation model, or one after the other."""

    def __init__(self, config: TrainingConfig, execution: ExecutionConfig) -> None:
        self.config, self.execution, self.data = config, execution, config.options.data
        plan, init, device = config.detector_plan, config.options.init, execution.device
        self.detector = plan.source.get_detector(device) if plan.source else self._create_detector()
        self.split = _prepare_train_split(config)
        if self.detector and plan.is_used:
            self.detector.check_split(self.split, f"The train split of {self.data.name}")
        set_seed(config.run_config.seed, device)
        if not config.entry.is_detector:
            self.model = self._build_model(self.data.vocabulary).to(device)
            if init:
                self.initial_weights = read_run_weights(init.info, init.directory.model_weights)
        self.trains_detector = bool(self.model and self.model.trains_detector != "none")
        if plan.source and self.trains_detector:  # the shared instance must not be modified
            self.detector = load_detector(plan.source.directory, plan.source.info, device)
        self.lineage = get_lineage(config, trains_detector=self.trains_detector)
        if config.uses_validation and not self.lineage.training_images.is_complete:
            logger.warning(UNCHECKED_CAVEAT)

    def _build_model(self, vocabulary: Vocabulary) -> RelationModel:
        spec = build_head_spec(vocabulary, self.config.needs, self.detector)
        return self.config.entry.build_model(spec, self.config.run_config.settings)

    def _create_detector(self) -> Detector | None:
        if (plan := self.config.detector_plan).settings is None:
            return None
        set_seed(self.config.run_config.seed, self.execution.device)
        cls, arguments = plan.entry.cls, get_arguments(plan.entry.cls, plan.settings)
        if source := plan.init:

            def build_detector(vocabulary: Vocabulary) -> Detector:
                return cls.from_config(vocabulary, source.detector_info.architecture, **arguments)

            detector = build_detector(self.data.vocabulary)
            weights = read_run_weights(source.info, source.directory.detector_weights)
            self._transfer_weights("detector", detector, build_detector, source, weights)
        else:
            detector = cls.from_pretrained(self.data.vocabulary, **arguments)
        return detector.to(self.execution.device).eval()

    def _transfer_weights(
        self,
        label: str,
        module: nn.Module,
        build_module: Callable[[Vocabulary], nn.Module],
        source: SourceRun,
        weights: dict[str, Tensor],
    ) -> None:
        old, new = source.info.config.vocabulary, self.data.vocabulary
        class_lists = (old.objects, new.objects), (old.predicates, new.predicates)
        mappings = [ClassMapping.from_names(*names) for names in class_lists]
        report = transfer_weights(module, build_module, new, weights, *mappings)
        count = len(report.copied)
        logger.info(f"The {label} starts from {source.path}: {count:,} tensors are copied.")
        new_classes = [name for before, now in class_lists for name in sorted({*now} - {*before})]
        for heading, names in {
            "Copied for the classes that both have": report.by_class,
            "New classes, whose rows are reset": new_classes,
            "Reset, or recomputed": report.reset,
            "Not loaded from that run": report.unused,
        }.items():
            if names:
                logger.info(f"  {heading}: {_format_name_list(names)}.")

    def run_stages(self, create_runner: RunnerFactory) -> DetectorInfo | None:
        plan, detector = self.config.detector_plan, self.detector
        info = plan.source.detector_info if plan.source else None
        if detector and (settings := plan.settings) is not None:
            if plan.needs_adaptation:
                self._train_detector(detector, create_runner, settings)
            info = DetectorInfo(
                name=plan.entry.name,
                settings=settings,
                architecture=detector.get_architecture(),
                adapted=detector.adapted,
                fingerprint=compute_fingerprint([settings, detector.get_architecture()], detector),
            )
        if self.model:
            self._train_relation_model(self.model, create_runner)
        if detector and info and self.trains_detector:
            info = msgspec.structs.replace(info, fingerprint=compute_fingerprint(info, detector))
        return info

    def _create_runner(self, factory: RunnerFactory, name: str, settings: Settings) -> StageRunner:
        augmentation = Augmentation(**get_arguments(Augmentation, settings))
        resampling = Resampling(**get_arguments(Resampling, settings))
        transform = TrainingTransform(self.split, self.data.vocabulary, augmentation, resampling)
        schedule = Schedule(**get_arguments(Schedule, settings))
        return factory(name, schedule, transform=transform, detector=self.detector)

    def _train_detector(
        self, detector: Detector, factory: RunnerFactory, settings: Settings
    ) -> None:
        runner = self._create_runner(factory, self.config.detector_plan.entry.name, settings)
        runner.validate = lambda: compute_validation_box_ap(
            detector, self.data.split("val"), self.data.vocabulary, runner.execution
        )
        runner.run_stages(detector.build_stages(runner.schedule, runner.seed))
        detector.adapted = True

    def _train_relation_model(self, model: RelationModel, factory: RunnerFactory) -> None:
        run_config, init = self.config.run_config, self.config.options.init
        set_seed(run_config.seed, self.execution.device)
        with torch.no_grad():
            model.prepare(self.split, self.detector)
        if init:
            self._transfer_weights("model", model, self._build_model, init, self.initial_weights)
        if not model.learns:
            return
        self.execution.compile_modules(model.children())
        name = Path(run_config.model.rpartition(":")[2]).stem
        runner = self._create_runner(factory, name, run_config.settings)

        def validate(builder: EntityBuilder) -> float:
            split = self.data.split("val")
            return compute_validation_recall(model, builder, split, runner.execution)

        label_count = len(run_config.vocabulary.objects)
        builder = EntityBuilder(self.detector, self.config.needs, label_count, run_config.task)
        runner.run_stages(build_relation_stages(model, builder, runner.schedule, validate))
        self.caching_seconds += runner.caching_seconds


def _prepare_train_split(config: TrainingConfig) -> Split:
    """Return the train split without empty boxes, and log what is excluded."""
    original = config.train_split
    if duplicate_count := len(config.options.data.split("train")) - len(original):
        logger.info(
            f"Excluded from training: {duplicate_count:,} train images that are also in the val "
            "or test split."
        )
    split = drop_empty_boxes(original)
    if box_count := len(original.boxes) - len(split.boxes):
        relation_count = len(original.relations) - len(split.relations)
        logger.info(
            f"Excluded from training for having no area inside their image: {box_count:,} boxes, "
            f"with {relation_count:,} relations. `sgg data check` lists them."
        )
    return split


def _format_name_list(names: list[str], max_count: int = 12) -> str:
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
