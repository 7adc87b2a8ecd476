"""Model lookup: by a registered name, or in a user's file."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from sgg.config.settings import (
    Settings,
    find_preset,
    get_arguments,
    get_required_arguments,
    resolve_settings,
)
from sgg.config.sketch import SketchSelection
from sgg.config.training import Augmentation, Resampling, Schedule
from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError, format_suggestion
from sgg.data_prep.files import translate_read_errors
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.protocols import infer_dataset_protocol
from sgg.modeling.base import NEEDS, HeadSpec, RelationModel
from sgg.modeling.code_digest import hash_decorated_model, hash_file_model, hash_installed_model
from sgg.modeling.detectors.base import Detector
from sgg.modeling.pairwise.head import SGB_DETECTOR, SGB_RECIPE, PredicateHead
from sgg.modeling.pairwise.model import PairwiseModel
from sgg.modeling.sketch.recogniser import Recogniser
from sgg.modeling.source_code import compute_legacy_digest, format_model_error

T = TypeVar("T")
BASE_CLASSES = (PredicateHead, RelationModel, Detector, Recogniser)
# Entry-point groups. Each is a namespace: `temporal` is both a detector and a recogniser.
MODEL_GROUP, RECOGNISER_GROUP = "sgg.models", "sgg.recognisers"

_decorated: dict[str, Any] = {}


class ModelCategory(Enum):
    DETECTOR = auto()
    RELATION_MODEL = auto()  # a predicate head too
    RECOGNISER = auto()


@dataclass(frozen=True)
class ModelEntry:
    """A model's class and its settings, before it is built."""

    name: str
    cls: Any
    code: bytes | None = None  # the user's file, for a model that is not registered

    def __post_init__(self) -> None:
        if not (isinstance(self.cls, type) and issubclass(self.cls, BASE_CLASSES)):
            raise InputError(f"{self.name} must subclass sgg.PredicateHead or sgg.RelationModel.")

    @property
    def category(self) -> ModelCategory:
        if issubclass(self.cls, Recogniser):
            return ModelCategory.RECOGNISER
        return ModelCategory.DETECTOR if self.is_detector else ModelCategory.RELATION_MODEL

    @property
    def is_detector(self) -> bool:
        return issubclass(self.cls, Detector)

    def get_needs(self, settings: Settings) -> tuple[str, ...]:
        """Return what the model needs from a detector, under `settings`."""
        is_relation_model = self.category is ModelCategory.RELATION_MODEL
        needs = self.cls.needs_with(settings) if is_relation_model else ()
        if not set(needs) <= set(NEEDS):
            raise InputError(f"{self.name}: `needs` must be a tuple of any of {NEEDS}.")
        if "images" in needs and len(needs) > 1:
            raise InputError(f'{self.name}: a model that needs "images" can need nothing else.')
        return needs

    @property
    def is_one_stage(self) -> bool:
        return "images" in getattr(self.cls, "needs", ())

    @property
    def code_digest(self) -> str:
        """Identifies the code that determines the weights, so that an edited model is retrained."""
        if self.code:
            return hash_file_model(self.cls, self.code)
        is_decorated = _decorated.get(self.name) is self.cls
        return (hash_decorated_model if is_decorated else hash_installed_model)(self.cls)

    def compute_source_digest(self) -> str:
        """Return the `RunConfig.code` that release 0.3.0 stored for this model."""
        if self.code:
            return hashlib.sha256(self.code).hexdigest()[:16]
        return compute_legacy_digest(self.cls, from_files=self.name not in _decorated)

    @property
    def _setting_classes(self) -> list[type]:
        if self.category is ModelCategory.RECOGNISER:
            return [Schedule, SketchSelection, self.cls]
        if issubclass(self.cls, PredicateHead):
            return [Schedule, Augmentation, Resampling, PairwiseModel, self.cls]
        if not self.cls.learns:
            return [self.cls]
        return [Schedule, Augmentation, *([] if self.is_detector else [Resampling]), self.cls]

    @property
    def default_settings(self) -> Settings:
        return resolve_settings(self.name, self._setting_classes)

    def collect_setting_names(self, attribute: str) -> list[str]:
        """Return the names that the model, and the suite's settings for it, list in `attribute`."""
        return [name for cls in self._setting_classes for name in getattr(cls, attribute, ())]

    def get_inference_only_settings(self, settings: Settings) -> set[str]:
        """Return the names of the settings that cannot change the weights, given `settings`."""
        if settings.get("keep") == "best" or settings.get("decay") == "plateau":
            return set()  # validation predicts with them, and its scores select the weights
        names = settings.keys() & self.collect_setting_names("inference_settings")
        return names - {*self.collect_setting_names("weight_affecting_settings")}

    @property
    def _has_default_recipe(self) -> bool:
        return issubclass(self.cls, PredicateHead) and "paper" not in self.cls.presets

    @property
    def presets(self) -> dict[str, Settings]:
        """The class's presets. A head without `paper` gets `SGB_RECIPE` on its `quick` model."""
        if not self._has_default_recipe:
            return self.cls.presets
        quick = self.cls.presets.get("quick", {})
        names = quick.keys() & {*inspect.signature(self.cls).parameters, "frequency_bias"}
        return self.cls.presets | {"paper": SGB_RECIPE | {name: quick[name] for name in names}}

    def get_preset_detector(self, preset: str) -> str | None:
        """Return the name of the detector that `preset` specifies, if any."""
        default = SGB_DETECTOR if preset == "paper" and self._has_default_recipe else None
        return self.cls.detectors.get(preset, default)

    def select_preset(self, preset: str, data: Dataset) -> str:
        """Return `preset`, or its variant for ink or Open Images if one applies to `data`."""
        protocol = infer_dataset_protocol(data.vocabulary)
        variant = f"{preset}-{'ink' if data.is_ink else protocol and protocol[1]}"
        return variant if variant in self.cls.presets else preset

    def select_architecture_settings(self, settings: Settings) -> Settings:
        """Return those of a run's `settings` that a model needs to load the run's weights."""
        defaults = self.default_settings  # the path of an initialisation file defaults to None
        settings = defaults | settings  # a run has the default of a setting that was added later
        names = [*get_arguments(self.cls, settings), "frequency_bias", "trained_bias"]
        return {name: settings[name] for name in names if defaults.get(name) is not None}

    def apply_inference_overrides(self, settings: Settings, overrides: Settings) -> Settings:
        """Return a run's `settings` with `overrides`, which may only name inference settings."""
        allowed = self.collect_setting_names("inference_settings")
        for name in overrides.keys() - allowed:
            raise InputError(
                f"{self.name}: {name!r} cannot change after training."
                f"{format_suggestion(name, allowed)} These can: {', '.join(allowed) or 'none'}."
            )
        if not overrides:
            return settings
        return resolve_settings(self.name, self._setting_classes, settings, overrides)

    def resolve_settings(self, preset: str, *overrides: Settings) -> Settings:
        """Return every setting: the defaults, then `preset`, then each of `overrides`."""
        preset_settings = find_preset(self.name, self.presets, preset)
        if missing := get_required_arguments(self.cls)[1:]:  # the suite provides the first
            raise InputError(f"{self.name}: give the argument {missing[0]!r} a default.")
        return resolve_settings(self.name, self._setting_classes, preset_settings, *overrides)

    def build_model(self, spec: HeadSpec, settings: Settings) -> Any:
        """Return an untrained `RelationModel` or `Recogniser`."""
        if self.category is ModelCategory.RECOGNISER:
            return self.cls(spec.vocabulary.objects, **get_arguments(self.cls, settings))
        model = self.cls(spec, **get_arguments(self.cls, settings))
        if isinstance(model, PredicateHead):
            return PairwiseModel(model, **get_arguments(PairwiseModel, settings))
        return model


def build_head_spec(
    vocabulary: Vocabulary, needs: Collection[str], detector: Detector | None
) -> HeadSpec:
    """Return the sizes for a model with `needs` on `detector`."""
    if detector is None:
        return HeadSpec(vocabulary)
    feature_dim = detector.feature_dim * ("features" in needs)
    region_dim = detector.region_dim * ("union" in needs)
    box_dim = detector.box_region_dim * ("union" in needs)
    return HeadSpec(vocabulary, feature_dim, detector.map_dim, region_dim, box_region_dim=box_dim)


def register(name: str) -> Callable[[T], T]:
    """Return a decorator that names a model, for this process and for `sgg train FILE.py`."""
    if not isinstance(name, str):
        raise InputError('Give the decorator a name, as in @sgg.register("mine").')

    def register_class(cls: T) -> T:
        if entry_points(group=MODEL_GROUP, name=name):
            raise InputError(f"An installed model is called {name!r}. Register another name.")
        _decorated[name] = cls
        return cls

    return register_class


def list_model_names(group: str = MODEL_GROUP) -> list[str]:
    return sorted({*entry_points(group=group).names, *(_decorated if group == MODEL_GROUP else ())})


def get_registered_model(name: str, group: str = MODEL_GROUP) -> ModelEntry:
    """Return the model that a decorator, or an entry point in `group`, registered as `name`."""
    if group == MODEL_GROUP and name in _decorated:
        return ModelEntry(name, _decorated[name])
    matches = {entry.value: entry for entry in entry_points(group=group, name=name)}
    if len(matches) > 1:
        raise InputError(f"{' and '.join(matches)} both register {name!r}. Uninstall one of them.")
    if matches:
        return ModelEntry(name, matches.popitem()[1].load())
    names = list_model_names(group)
    hint = format_suggestion(name, names)
    if group == RECOGNISER_GROUP:
        raise InputError(f"There is no recogniser {name!r}.{hint} Use {', '.join(names)}.")
    raise InputError(
        f"There is no model {name!r}.{hint} Use one of {', '.join(names)}, or FILE.py:Class; a "
        "decorated one needs its file imported."
    )


def find_recogniser(name: str) -> ModelEntry:
    return get_registered_model(name, RECOGNISER_GROUP)


def find_model(name: str) -> ModelEntry:
    """Return the model `motifs`, `my_head.py:Gated`, or the only one in `my_head.py`."""
    file_name = name if name.endswith(".py") else name.rpartition(":")[0]
    if not file_name:
        return get_registered_model(name)
    with translate_read_errors(path := Path(file_name)):
        code = path.read_bytes()
    return import_model_code(name, code, path)


def import_model_code(name: str, code: bytes, path: Path) -> ModelEntry:
    """Execute `code`, which was read from `path`, and return the class that `name` selects."""
    module = ModuleType(f"sgg_user_model_{hashlib.sha256(code).hexdigest()[:16]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    previous = dict(_decorated)
    try:
        exec(compile(code, path, "exec"), vars(module))
    except Exception as error:  # any error in the user's file is an input error
        hint = ". It can import only installed packages." if isinstance(error, ImportError) else ""
        raise InputError(f"{path} does not load. {format_model_error(error)}{hint}") from None
    decorated = {key: cls for key, cls in _decorated.items() if previous.get(key) is not cls}
    _decorated.clear()
    _decorated.update(previous)  # a file's names are local to it, since its runs store its code
    if name.endswith(".py"):
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        models = [*decorated.values()] or [
            c for c in classes if c.__module__ == module.__name__ and issubclass(c, BASE_CLASSES)
        ]
        if len(models) != 1:
            raise InputError(f"{path} defines {len(models)} models. Name one, as in {path}:Class.")
        return ModelEntry(name, models[0], code)
    class_name, members = name.rpartition(":")[2], vars(module) | decorated
    if class_name not in members:
        hint = format_suggestion(class_name, members)
        raise InputError(f"{path} defines no {class_name!r}.{hint}")
    return ModelEntry(name, members[class_name], code)
