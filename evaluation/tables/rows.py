"""Grouping of results into table rows: one for each model, with its tasks and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.evaluation.result import Result

# The `Result` attributes that must be equal for these metric families to be comparable.
DEFINING_ATTRIBUTES = {
    "zero_shot": ("zR", "ng-zR"),
    "predicate_groups": ("head-mR", "body-mR", "tail-mR"),
    "threshold": ("precision", "recall"),
}


@dataclass
class TableRow:
    """The results of one configuration. `by_task` has a result for each seed."""

    name: str
    by_task: dict[Task, list[Result]] = field(default_factory=dict)
    is_numbered: bool = False  # an earlier row has the same name

    @property
    def results(self) -> list[Result]:
        return [result for results in self.by_task.values() for result in results]

    def can_include(self, result: Result) -> bool:
        """Return whether `result` is provably another task or seed of this configuration."""
        seeds = [other.seed for other in self.by_task.get(result.task, ())]
        if _get_config_key(self.results[0]) != _get_config_key(result):
            return False
        if seeds and (result.seed in seeds or None in (*seeds, result.seed)):
            return False
        detectors = {other.detector for other in (*self.results, result)} - {None}
        if result.cross_task_fingerprint is None and len(detectors) > 1:
            return False  # `recipe_fingerprint` does not identify the detector
        same_seed = (other for other in self.results if other.seed == result.seed)
        return all(other.run_fingerprint == result.run_fingerprint for other in same_seed)


def _get_config_key(result: Result) -> tuple[str | None, ...]:
    fingerprint = result.recipe_fingerprint or result.run_fingerprint
    return result.preset, fingerprint, result.cross_task_fingerprint


def get_family(key: str) -> str:
    """Return the metric key without its K."""
    return key.partition("@")[0]


def format_row_name(result: Result, model: str | None = None) -> str:
    name = " ".join((model or result.model or "unnamed").split())
    return f"{name} ({result.variant})" if result.variant else name


def get_default_model_name(predictions_file: str | PurePath) -> str:
    return PurePath(PurePath(predictions_file).name.removesuffix(".gz")).stem


def _get_naming_file(result: Result) -> PurePath | None:
    """Return the predictions file, unless the caller has named the model."""
    file = result.predictions_file
    return PurePath(file) if file and result.model == get_default_model_name(file) else None


def _compute_row_names(results: Sequence[Result]) -> list[str]:
    """Models that are named after equally named files get the shortest unique path suffix."""
    files, names = [_get_naming_file(result) for result in results], []
    for result, file in zip(results, files, strict=True):
        name = result.model
        others = {f for f in files if f and f != file and get_default_model_name(f) == name}
        if file and others:
            length = next(
                n
                for n in range(1, len(file.parts) + 1)
                if all(other.parts[-n:] != file.parts[-n:] for other in others)
            )
            last = file.name if any(other.name != file.name for other in others) else name
            name = "/".join([*file.parts[-length:-1], str(last)])
        names.append(format_row_name(result, name))
    return names


def group_into_rows(results: Sequence[Result]) -> list[TableRow]:
    """Group `results`, ignoring duplicates. Configurations of one name get numbered rows."""
    by_name: dict[str, list[TableRow]] = {}
    for result, name in zip(results, _compute_row_names(results), strict=True):
        rows = by_name.setdefault(name, [])
        if any(result == other for row in rows for other in row.results):
            continue
        if not (row := next((row for row in rows if row.can_include(result)), None)):
            rows.append(row := TableRow(name))
        row.by_task.setdefault(result.task, []).append(result)
    return [
        TableRow(f"{name} #{number}" if number > 1 else name, row.by_task, number > 1)
        for name, rows in by_name.items()
        for number, row in enumerate(_join_tasks(rows), 1)
    ]


def _join_tasks(rows: list[TableRow]) -> list[TableRow]:
    """Join the rows that differ only in the trained task, if no task occurs twice."""
    groups: dict[str | int, list[TableRow]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row.results[0].cross_task_fingerprint or index, []).append(row)
    joined = []
    for group in groups.values():
        by_task = {task: results for row in group for task, results in row.by_task.items()}
        is_disjoint = len(by_task) == sum(len(row.by_task) for row in group)
        joined += [TableRow(group[0].name, by_task)] if is_disjoint else group
    return joined


def check_comparable(results: Sequence[Result], metrics: Sequence[str]) -> None:
    """Raise `InputError` if `results` differ in data, protocol or a definition of `metrics`."""
    aspects: dict[str, dict[object, str]] = {
        "datasets": {
            r.dataset_fingerprint: f"{r.dataset} {r.dataset_fingerprint}" for r in results
        },
        "image files": {p: p for r in results if (p := r.photos_fingerprint)},
        "splits": {r.split: str(r.split) for r in results},
        "protocols": {r.protocol: r.protocol for r in results},
    }
    for attribute, families in DEFINING_ATTRIBUTES.items():
        if requested := [name for name in metrics if get_family(name) in families]:
            values = {getattr(result, attribute) for result in results} - {None}
            aspects[f"definitions of {requested[0]}"] = {v: str(v) for v in sorted(values)}
    for aspect, variants in aspects.items():
        if len(variants) > 1:
            raise InputError(
                f"These results come from different {aspect} ({'; '.join(variants.values())}), so "
                "they are not comparable. Make a table for each."
            )
