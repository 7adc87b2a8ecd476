"""The base classes of everything that the registry can name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from sgg.config.training import Schedule
from sgg.data_prep.dataset import Split
from sgg.data_prep.images import ResizeLimits
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.structures.boxes import BOX_GEOMETRY_DIM, PAIR_GEOMETRY_DIM
from sgg.structures.entities import Entities, Truth
from sgg.structures.losses import LossDict
from sgg.structures.pairs import Pairs

DETR_NEEDS = ("feature_map", "queries")
IMAGE_NEEDS = ("images", *DETR_NEEDS)  # those that a dataset without images cannot meet
DETECTION_NEEDS = ("class_boxes", "detector_outputs", "guesses", "no_detections")
NEEDS = ("features", "union", *DETECTION_NEEDS, *IMAGE_NEEDS)


class BaseModel(nn.Module):
    """A detector, a relation model, a predicate head or a recogniser.

    The constructor's arguments with defaults are its settings.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": {}}
    """For each preset, the settings that differ from the defaults."""

    learns: ClassVar[bool] = True
    """False if it has no gradient-based training, and so no training settings."""

    inference_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that may change after training. A run is reused if only these differ."""

    weight_affecting_settings: ClassVar[tuple[str, ...]] = ()
    """Those of `inference_settings` that training reads too, so that a change retrains."""

    version: ClassVar[int] = 1
    """Increment it when a change to the code alters the weights, so that no run is reused."""

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        """Return the user's files that initialisation reads. A run is not reused if they change."""
        return []


@dataclass(frozen=True)
class HeadSpec:
    """The sizes that a head or a relation model is built for."""

    vocabulary: Vocabulary
    feature_dim: int = 0  # of `Entities.features`; 0 without images, or if they are not needed
    map_dim: int = 0  # of the feature map and the queries
    region_dim: int = 0  # of `Pairs.union`; 0 without images, or if it is not needed
    geometry_dim: int = PAIR_GEOMETRY_DIM  # of `Pairs.geometry`
    box_geometry_dim: int = BOX_GEOMETRY_DIM  # of `Entities.geometry`
    box_region_dim: int = 0  # of `Entities.box_regions`; 0 if `region_dim` is

    @property
    def num_labels(self) -> int:
        return len(self.vocabulary.objects)

    @property
    def num_predicates(self) -> int:
        return len(self.vocabulary.predicates)


@dataclass
class Relations:
    """A batch's prediction. `pairs.entities` holds the final boxes, labels and scores."""

    pairs: Pairs
    predicate_scores: Tensor  # [P, predicates]; or [P], the score of each row's `predicates`
    predicates: Tensor | None = None  # [P], for labelled triplets, in which a pair may recur
    mask: Tensor | None = None  # [P], false for rows to discard; indexing would wait for the GPU


class EntityModel(BaseModel):
    """What relation models and predicate heads share: both receive `Entities`."""

    needs: ClassVar[tuple[str, ...]] = ("features",)
    """What the detector should compute, from `NEEDS`. Without images, the dimensions are 0.

    A one-stage model needs only "images", and has no detector."""

    detectors: ClassVar[dict[str, str]] = {}
    """The detector of each preset that does not use `detr`."""

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.spec = spec

    @classmethod
    def needs_with(cls, settings: dict[str, Any]) -> tuple[str, ...]:
        """Return `needs`. Override this if it depends on the settings."""
        return cls.needs

    def prepare(self, train: Split, detector: Any) -> None:
        """Initialise buffers and weights before training. It is not called when a run is loaded.

        Args:
            train: The training split.
            detector: The run's `Detector`, or None.
        """

    def get_lr_multipliers(self) -> dict[nn.Module, float]:
        """Return the submodules that train at a multiple of the learning rate."""
        return {}


class RelationModel(EntityModel):
    """Turns entities into scored pairs. If `learns` is false, `prepare` is all of its fitting."""

    counts_triplets: ClassVar[bool] = False
    """True if it keeps a table from `count_triplets`. One that is too large is refused early."""

    given_box_rule: ClassVar[str | None] = None
    """For a model with no native PredCls and SGCls, the name of the rule that defines them."""

    variant_settings: ClassVar[tuple[str, ...]] = ("resample",)
    """The settings that a result's `variant` names when they are enabled."""

    variant: str | None = None
    """A suffix for its name in tables, for settings that change what the metrics mean."""

    trains_detector: str = "none"
    """The part of a DETR that trains with this model: none, heads, decoder, transformer or all."""

    resize_limits = ResizeLimits()
    """Of `Entities.images`, for a one-stage model."""

    def get_stage_schedules(self, task: Task, schedule: Schedule) -> list[tuple[Task, Schedule]]:
        """Return the input task and the schedule of each stage of training for `task`."""
        return [(Task.SGDET if "images" in self.needs else task, schedule)]

    def losses(self, entities: Entities, truth: Truth) -> LossDict:
        """Return weighted scalar terms by name. Training minimises their sum."""
        raise NotImplementedError

    def predict(self, entities: Entities) -> Relations:
        """Return the scored pairs of a batch."""
        raise NotImplementedError
