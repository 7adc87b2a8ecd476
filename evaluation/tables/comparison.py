"""A comparison of results in the usual layout: a row for each model, and columns by task and K."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from sgg.data_prep.errors import InputError, format_suggestion
from sgg.data_prep.task import Task
from sgg.evaluation.published import VG150_GROUP_BY_PREDICATE, PublishedResult
from sgg.evaluation.result import Result
from sgg.evaluation.tables import cells
from sgg.evaluation.tables.cells import Column
from sgg.evaluation.tables.footnotes import RULE_MARK, collect_footnotes, describe_source
from sgg.evaluation.tables.rows import TableRow, check_comparable, get_family, group_into_rows
from sgg.evaluation.tables.table import Cell, Table, TableFormat, format_metric

TASK_ORDER = (Task.SGDET, Task.SGCLS, Task.PREDCLS, Task.SKETCH)
MEAN_KS = (50, 100)  # as in the Motifs paper


@dataclass
class Comparison:
    """Computes the statistics of `results`, and renders them as tables.

    Args:
        metrics: Families such as "mR", or single keys such as "zR@100".
        baseline: The name of the row that every other row is tested against.
        quoted: Published results, shown as extra rows.
    """

    results: Sequence[Result]
    metrics: Sequence[str] = ()
    intervals: bool = False
    baseline: str | None = None
    quoted: Sequence[PublishedResult] = ()
    costs: bool = False
    digits: int = 2

    def __post_init__(self) -> None:
        sketch_keys = [key for r in self.results if r.task is Task.SKETCH for key in r.metrics]
        self.metrics = self.metrics or list(dict.fromkeys(sketch_keys)) or ("R", "mR")
        check_comparable(self.results, self.metrics)
        self.rows = group_into_rows(self.results)
        self.tasks = [task for task in TASK_ORDER if any(r.task is task for r in self.results)]
        self.blocks = {name: self._build_columns(name) for name in self.metrics}
        self.columns = list(dict.fromkeys(c for block in self.blocks.values() for c in block))
        self._check_options()
        has_values = {q.name: any(self._format_quoted(q, self.columns)[1:]) for q in self.quoted}
        self.omitted_quoted = [name for name, is_shown in has_values.items() if not is_shown]
        self.quoted = [quoted for quoted in self.quoted if has_values[quoted.name]]
        self.cost_headings = ["Training, s", "ms an image"] * self.costs
        self.statistics = cells.compute_statistics(self.rows, self.columns)
        if self.intervals or self.baseline:
            cells.add_bootstrap_statistics(
                self.statistics, self.rows, intervals=self.intervals, baseline=self.baseline
            )

    def _build_columns(self, name: str) -> list[Column]:
        available = dict.fromkeys(key for result in self.results for key in result.metrics)
        if not (keys := [key for key in available if name in (key, get_family(key))]):
            siblings = [key for key in available if get_family(key) == get_family(name)]
            families = dict.fromkeys(map(get_family, available))
            hint = "" if siblings else format_suggestion(name, families)
            hint = hint or f" They have: {', '.join(siblings or families)}."
            raise InputError(f"The results have no metric {name!r}.{hint}")
        columns = [Column(task.heading, key, ((task, key),)) for task in self.tasks for key in keys]
        averaged_keys = [f"{name}@{k}" for k in MEAN_KS]
        if len(self.tasks) > 1 and set(averaged_keys) <= set(keys):
            terms = tuple((task, key) for task in self.tasks for key in averaged_keys)
            columns.append(Column("Mean", name, terms))
        return columns

    def _check_options(self) -> None:
        names = [row.name for row in self.rows]
        if self.baseline is not None and self.baseline not in names:
            hint = format_suggestion(self.baseline, names) or f" The rows are: {'; '.join(names)}."
            raise InputError(f"--baseline {self.baseline} names no row.{hint}")
        if self.quoted and self.results[0].per_predicate.keys() != VG150_GROUP_BY_PREDICATE.keys():
            raise InputError(
                "The published rows are for VG150, and these results have other predicates. "
                "Remove --published."
            )
        if self.costs and not any(result.cost for result in self.results):
            raise InputError("These results have no costs, which only `sgg benchmark` measures.")

    @property
    def caption(self) -> str:
        return f"{describe_source(self.results)}, protocol {self.results[0].protocol}, in percent"

    def render(self, format: TableFormat = TableFormat.MARKDOWN) -> str:
        """Return all tables as text in `format`."""
        if format is TableFormat.CSV:
            return self._build_csv_table().render(format)
        tables = self.build_tables(repeat_notes=format is TableFormat.LATEX)
        return "\n\n".join(table.render(format) for table in tables)

    def build_tables(self, repeat_notes: bool = False) -> list[Table]:
        """Return one table for a single task, and otherwise one table for each metric.

        Only the last has the footnotes, unless `repeat_notes` is set.
        """
        blocks = list(self.blocks.values()) if len(self.tasks) > 1 else [self.columns]
        tables = []
        for columns in blocks:
            is_last = columns is blocks[-1]
            blanks = [""] * len(self.cost_headings) * is_last
            rows = [
                [row.name, *(self._format_cell(row, c) for c in columns)]
                + self._format_costs(row) * is_last
                for row in self.rows
            ]
            quoted_rows = [self._format_quoted(quoted, columns) for quoted in self.quoted]
            rows += [[*row, *blanks] for row in quoted_rows if any(row[1:])]
            header = ["Model", *(c.key for c in columns), *self.cost_headings * is_last]
            groups = ["", *(c.group for c in columns), *blanks]
            notes = self._collect_notes() if is_last or repeat_notes else []
            caption = f"{get_family(columns[0].key)} on " * (len(blocks) > 1) + self.caption
            tables.append(Table(caption, header, rows, notes, groups=groups if any(groups) else ()))
        return tables

    def _format_value(self, column: Column, value: float | None) -> str:
        return "" if value is None else format_metric(column.key, value, self.digits)

    def _format_cell(self, row: TableRow, column: Column) -> Cell:
        if not any(task in row.by_task for task, _ in column.terms):
            return ""
        cell = self.statistics[row.name, column]
        value = format_metric(column.key, cell.value, self.digits)
        std = self._format_value(column, cell.std)
        bounds = ", ".join(self._format_value(column, bound) for bound in cell.interval or ())
        marks = cell.arrow + RULE_MARK * cell.uses_box_rule
        return value + marks, std and f"± {std}", bounds and f"[{bounds}]"

    def _format_quoted(self, quoted: PublishedResult, columns: list[Column]) -> list[str]:
        row = [f"{quoted.name} (quoted)"]
        for column in columns:
            values = [quoted.metrics.get(task, {}).get(key) for task, key in column.terms]
            row.append(self._format_value(column, cells.compute_strict_mean(values)))
        return row

    def _format_costs(self, row: TableRow) -> list[str]:
        """Return the costs of the first task, which is the most expensive."""
        costs = [result.cost for result in row.by_task.get(self.tasks[0], ()) if result.cost]
        if not (self.costs and costs):
            return ["", ""] * self.costs
        return [
            f"{fmean(cost.training_seconds for cost in costs):.0f}",
            f"{fmean(cost.ms_an_image for cost in costs):.1f}",
        ]

    def _build_csv_table(self) -> Table:
        """Return a table with one number in each cell, and each row's notes in the last column."""
        has_std = any(cell.std is not None for cell in self.statistics.values())
        is_included = (True, has_std, self.intervals, self.intervals, bool(self.baseline))
        suffixes = list(compress(("", " sd", " low", " high", " p"), is_included))
        header = [f"{c.group} {c.key}{suffix}".strip() for c in self.columns for suffix in suffixes]
        row_notes, rows = [collect_footnotes([row]) for row in self.rows], []
        common_notes = set(collect_footnotes(self.rows)).difference(*row_notes)
        for row, notes in zip(self.rows, row_notes, strict=True):
            fields = [row.name]
            for column in self.columns:
                cell = self.statistics[row.name, column]
                values = (cell.value, cell.std, *(cell.interval or (None, None)))
                texts = [self._format_value(column, value) for value in values]
                texts.append("" if cell.p_value is None else f"{cell.p_value:.2g}")
                fields += compress(texts, is_included)
            all_notes = " ".join(sorted({*notes, *common_notes}))
            rows.append([*fields, *self._format_costs(row), all_notes])
        for quoted in self.quoted:
            name, *texts = self._format_quoted(quoted, self.columns)
            fields = [field for text in texts for field in [text, *[""] * (len(suffixes) - 1)]]
            rows.append([name, *fields, *["", ""] * self.costs, f"Full VG150: {quoted.source}"])
        return Table(self.caption, ["Model", *header, *self.cost_headings, "Notes"], rows, [])

    def _collect_notes(self) -> list[str]:
        notes, statistics = [], self.statistics.values()
        if any(column.group == "Mean" for column in self.columns):
            notes.append(f"Mean: over these tasks, at K = {MEAN_KS[0]} and {MEAN_KS[1]}.")
        names_by_count: dict[int, dict[str, None]] = {}
        for row in self.rows:
            for results in row.by_task.values():
                names_by_count.setdefault(len(results), {})[row.name] = None
        if counts := [count for count in names_by_count if count > 1]:
            details = "; ".join(f"{n} for {', '.join(names_by_count[n])}" for n in counts)
            seeds = f"{counts[0]} seeds" if len(counts) == 1 else f"the seeds ({details})"
            notes.append(f"± is the standard deviation of {seeds}, beside their mean.")
        if self.intervals:
            notes.append("Brackets are 95% bootstrap intervals over the images.")
        if self.baseline:
            test_count = sum(cell.p_value is not None for cell in statistics)
            notes.append(
                f"↑ ↓ Above or below {self.baseline} by a paired test, at 5% with Holm's "
                f"correction for {test_count} comparisons. It allows for the choice of images, and "
                "for the seed only where a row has several."
            )
        is_partial = any(not cell.is_resampled and cell.value is not None for cell in statistics)
        if (self.intervals or self.baseline) and is_partial:
            notes.append("Only R, mR and F that follow from a result's stored ranks are resampled.")
        if self.costs and len(self.tasks) > 1:
            notes.append(f"The costs are of {self.tasks[0].heading}, without the detector's.")
        notes += collect_footnotes(self.rows)
        if self.quoted:
            by_source: dict[str, list[str]] = {}
            for quoted in self.quoted:
                by_source.setdefault(quoted.source, []).append(quoted.name)
            sources = (f"{', '.join(names)}: {source}" for source, names in by_source.items())
            notes.append(
                "(quoted) Published on the full VG150 by other code, not measured here. They "
                "compare only with a run on the same data, under protocol sgb or motifs. "
                f"{'. '.join(sources)}."
            )
        if self.omitted_quoted:
            notes.append(f"No published value in these columns: {', '.join(self.omitted_quoted)}.")
        return notes
