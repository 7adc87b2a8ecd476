"""Settings are the constructor arguments that have defaults: one flat, typed table per model."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec

from sgg.config.config_file import check_text_limits, read_toml
from sgg.data_prep.errors import InputError, format_suggestion

Count = Annotated[int, msgspec.Meta(ge=1)]
Whole = Annotated[int, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, msgspec.Meta(gt=0, le=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]

Settings = dict[str, Any]


def _get_declared_settings(owner: type) -> dict[str, tuple[Any, Any]]:
    """Return the type and the default of each setting of the class `owner`."""
    constructor = owner.__init__  # type: ignore[misc]
    try:
        hints = get_type_hints(constructor, include_extras=True)
    except NameError as error:
        raise InputError(
            f"{owner.__name__}: the types of its settings cannot be read, as {error}. Import that "
            "name outside `if TYPE_CHECKING`."
        ) from None
    return {
        name: (hints.get(name, Any if p.default is None else type(p.default)), p.default)
        for name, p in inspect.signature(constructor).parameters.items()
        if p.default is not p.empty
    }


def get_required_arguments(owner: type) -> list[str]:
    """Return the names of the constructor's arguments that have no default."""
    parameters = inspect.signature(owner).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.default is p.empty]


def find_preset(model: str, presets: Mapping[str, Settings], name: str) -> Settings:
    """Return the preset `name`, or raise `InputError`."""
    if name not in presets:
        raise InputError(f"{model} has no preset {name!r}. It has: {', '.join(presets)}.")
    return presets[name]


def resolve_settings(model: str, owners: Sequence[type], *layers: Mapping[str, Any]) -> Settings:
    """Return the owners' defaults, overridden by each layer in turn, as validated JSON values.

    The first layer is a preset or a run's stored settings. The last, if there are several, is the
    user's: it may not change a setting that an owner's `find_unused_settings` returns.
    """
    declared: dict[str, tuple[Any, Any]] = {}
    for owner in owners:
        owner_settings = _get_declared_settings(owner)
        for name in owner_settings.keys() & declared.keys():
            raise InputError(
                f"{model}: the argument {name!r} of {owner.__name__} is a setting of the suite. "
                "Rename it; `presets` can change the suite's setting."
            )
        declared |= owner_settings
    settings = {name: default for name, (_, default) in declared.items()}
    previous = settings
    for layer in layers:
        previous = dict(settings)
        for name, value in layer.items():
            if name not in declared:
                names = ", ".join(declared) or "none"
                hint = format_suggestion(name, declared) or f" It has: {names}."
                raise InputError(f"{model} has no setting {name!r}.{hint}")
            try:
                if isinstance(value, str) and (value.startswith("[") or value == "null"):
                    check_text_limits(value, f"{model}: the value of {name}")
                    value = msgspec.json.decode(value)
                settings[name] = msgspec.convert(value, declared[name][0], strict=False)
            except msgspec.DecodeError as error:
                raise InputError(f"{model}: invalid setting {name}={value}. {error}.") from None
    for name, value in settings.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{model}: invalid setting {name}={value}. Expected a finite number.")
    for owner in owners if len(layers) > 1 else ():
        unused: dict[str, str] = getattr(owner, "find_unused_settings", lambda _: {})(settings)
        for name, cause in unused.items():
            if settings[name] != previous[name]:
                raise InputError(
                    f"{model}: {name}={settings[name]} has no effect with {cause}. Remove "
                    f"{name}, or train with another value of {cause.partition('=')[0]}."
                )
    try:
        return msgspec.json.decode(msgspec.json.encode(settings))
    except TypeError as error:
        raise InputError(
            f"{model}: a constructor's defaults must be numbers, text, booleans or lists. {error}."
        ) from None


def get_arguments(owner: type, settings: Settings) -> dict[str, Any]:
    """Return the keyword arguments that `owner` takes from the settings."""
    return {
        name: value if (value := settings[name]) is None else msgspec.convert(value, type_)
        for name, (type_, _) in _get_declared_settings(owner).items()
        if name in settings
    }


def read_overrides(
    config: Path | None, assignments: Iterable[str], model: str | None = None
) -> Settings:
    """Merge a TOML file and then `key=value` pairs. The table `[detr]` has the keys `detr.key`.

    The prefix `model.` is removed from keys. Neither source may give one key two values.
    """
    prefix = f"{model}." if model else ""
    from_config: Settings = {}
    for name, entry in (read_toml(config) if config else {}).items():
        nested = isinstance(entry, dict)
        table = {f"{name}.{k}": v for k, v in entry.items()} if nested else {name: entry}
        for key, value in table.items():
            _assign_once(from_config, key.removeprefix(prefix), value, str(config))
    from_options: Settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write --set key=value.")
        _assign_once(from_options, key.strip().removeprefix(prefix), value.strip(), "--set")
    return from_config | from_options


def _assign_once(settings: Settings, key: str, value: Any, error_context: str) -> None:
    if key in settings and _parse_value(settings[key]) != _parse_value(value):
        raise InputError(
            f"{error_context}: the setting {key!r} has two values, {settings[key]} and {value}. "
            "Remove one."
        )
    settings[key] = value


def _parse_value(value: Any) -> Any:
    """Return a value for comparison, so that `1e-3` equals `0.001`."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        return value


def group_by_model(
    overrides: Settings, models: Sequence[str], bare: str | None
) -> dict[str, Settings]:
    """Group `model.key` overrides by model. Keys with no model belong to `bare`, if it is set."""
    groups: dict[str, Settings] = {model: {} for model in models}
    for dotted, value in overrides.items():
        model, _, key = dotted.rpartition(".")
        model = model or bare or ""
        if model not in groups:
            raise InputError(
                f"The setting {dotted!r} names no model of this command. "
                f"Write MODEL.{key}, where MODEL is one of: {', '.join(groups)}."
            )
        _assign_once(groups[model], key, value, model)
    return groups
