"""The statistics of table cells: mean and deviation over seeds, intervals and paired tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from sgg.data_prep.task import Task
from sgg.evaluation.result import Result
from sgg.evaluation.tables.rows import TableRow

SIGNIFICANCE_LEVEL = 0.05


class Column(NamedTuple):
    group: str  # a task, or "Mean"
    key: str
    terms: tuple[tuple[Task, str], ...]  # the metrics that it averages


@dataclass
class CellStatistics:
    value: float | None
    std: float | None = None  # over the seeds
    uses_box_rule: bool = False  # the model does not support the task natively
    is_resampled: bool = False
    interval: tuple[float, float] | None = None
    p_value: float | None = None  # against the baseline, corrected
    arrow: str = ""


StatisticsGrid = dict[tuple[str, Column], CellStatistics]  # by row name and column


def compute_strict_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean, or None if `values` is empty or contains None."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined and len(defined) == len(values) else None


def _group_by_seed(row: TableRow, column: Column) -> list[list[tuple[Result, str]]]:
    """Return the (result, metric key) terms of each seed that all of the column's tasks have."""
    terms = [({r.seed: r for r in row.by_task.get(task, ())}, key) for task, key in column.terms]
    seeds = [seed for seed in terms[0][0] if all(seed in by_seed for by_seed, _ in terms)]
    return [[(by_seed[seed], key) for by_seed, key in terms] for seed in seeds]


def compute_statistics(rows: Sequence[TableRow], columns: Sequence[Column]) -> StatisticsGrid:
    """Return each cell's mean and standard deviation over the seeds."""
    grid = {}
    for row in rows:
        for column in columns:
            seeds = _group_by_seed(row, column)
            values = [compute_strict_mean([r.metrics.get(k) for r, k in terms]) for terms in seeds]
            cell = grid[row.name, column] = CellStatistics(compute_strict_mean(values))
            cell.uses_box_rule = any(r.given_box_rule for terms in seeds for r, _ in terms)
            if cell.value is not None and len(values) > 1:
                cell.std = stdev(value or 0 for value in values)
    return grid


def add_bootstrap_statistics(
    grid: StatisticsGrid, rows: Sequence[TableRow], *, intervals: bool, baseline: str | None
) -> None:
    """Set the intervals in `grid`, and test every other row against the row `baseline`."""
    from sgg.evaluation.tables import bootstrap

    row_by_name, tests = {row.name: row for row in rows}, {}
    keys = [key for _, column in grid for _, key in column.terms]
    sampler = bootstrap.Bootstrap([result for row in rows for result in row.results], keys)
    replicates = {
        (name, column): sampler.compute_replicates(_group_by_seed(row_by_name[name], column))
        for name, column in grid
    }
    for (name, column), values in replicates.items():
        if values is None:
            continue
        grid[name, column].is_resampled = True
        if intervals:
            grid[name, column].interval = bootstrap.compute_interval(values, SIGNIFICANCE_LEVEL)
        if baseline and name != baseline and (other := replicates[baseline, column]) is not None:
            tests[name, column] = bootstrap.run_paired_test(values, other, sampler.image_count)
    p_values = bootstrap.apply_holm_correction([p_value for _, p_value in tests.values()])
    for (position, (gain, _)), p_value in zip(tests.items(), p_values, strict=True):
        grid[position].p_value = p_value
        grid[position].arrow = "" if p_value >= SIGNIFICANCE_LEVEL else "↑" if gain > 0 else "↓"
