"""The matplotlib figures of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sgg.data_prep.task import Task
from sgg.data_prep.visualization.canvas import COLOURS
from sgg.data_prep.visualization.fonts import set_literal_text, set_tick_names
from sgg.evaluation.report import analysis
from sgg.evaluation.result import CAUSES, Result
from sgg.evaluation.tables.rows import TableRow

OUTCOMES = (*CAUSES, "Hit")
OUTCOME_COLOURS = ("#7b3294", "#d7301f", "#e08214", "#5b8fc7", "#1b7837")
MARKERS, MAX_TICK_LABELS, MAX_MATRIX_SIZE = "osD^vPX", 80, 15


def _create_axes(width: float, height: float, **labels: Any) -> tuple[Figure, Axes]:
    figure = Figure((width, height))
    axes = figure.subplots()
    axes.set(axisbelow=True, **labels)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


@dataclass
class TaskPlots:
    """The figures of one task. Each method returns None if no result has its data."""

    rows: Sequence[TableRow]  # of all tasks, so that a model's colour is the same in each
    task: Task
    k: int

    def _iterate_models(self) -> Iterator[tuple[str, list[Result], dict[str, Any]]]:
        for index, row in enumerate(self.rows):
            if results := row.by_task.get(self.task):
                colour, marker = COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]
                yield row.name, results, {"color": colour, "marker": marker}

    def _add_legend(
        self, figure: Figure, axes: Axes, names: list[str], left: float = 1
    ) -> Figure | None:
        if not names:
            return None
        legend = axes.legend(
            axes.lines, names, loc="upper left", bbox_to_anchor=(left, 1), frameon=False
        )
        set_literal_text(legend.get_texts(), 9)
        axes.grid(color="#e6e6e6")
        return figure

    def plot_r_against_mr(self) -> Figure | None:
        keys, names = (f"R@{self.k}", f"mR@{self.k}"), []
        figure, axes = _create_axes(4.4, 3.4, xlabel=keys[0], ylabel=keys[1])
        for name, results, style in self._iterate_models():
            points = np.array([[r.metrics.get(key) for key in keys] for r in results], float)
            axes.plot(*100 * points.mean(0), linestyle="", markersize=8, **style)
            axes.scatter(100 * points[:, 0], 100 * points[:, 1], 8, style["color"], alpha=0.5)
            names.append(name)
        axes.margins(0.15)
        return self._add_legend(figure, axes, names)

    def plot_recall_curves(self) -> Figure | None:
        figure, axes = _create_axes(4.4, 3.4, xlabel="K", ylabel="R@K")
        names = []
        for name, results, style in self._iterate_models():
            if all(result.per_image for result in results):
                max_k = min(1000, *(max(result.ks) for result in results))
                curve = np.mean([analysis.compute_recall_curve(r, max_k) for r in results], 0)
                axes.plot(np.arange(max_k) + 1, 100 * curve, markevery=[-1], **style)
                names.append(name)
        axes.set(xlim=(0, None), ylim=(0, None))
        return self._add_legend(figure, axes, names)

    def plot_long_tail(self) -> Figure | None:
        first, key, names = next(self._iterate_models())[1][0], f"R@{self.k}", []
        if not (predicates := analysis.sort_predicates(first)):
            return None
        figure, axes = _create_axes(
            min(11, 3 + 0.3 * len(predicates)), 3.4, ylabel=key, ylim=(-3, 103)
        )
        for name, results, style in self._iterate_models():
            if all(result.per_predicate for result in results):
                recalls = [
                    fmean(r.per_predicate[p].metrics.get(key) or 0 for r in results)
                    for p in predicates
                ]
                axes.plot(100 * np.array(recalls), linewidth=0.5, markersize=4, **style)
                names.append(name)
        counts = np.array([first.per_predicate[p].relations for p in predicates])
        count_axes = axes.twinx()
        count_axes.bar(range(len(counts)), counts, color="#dcdcdc")
        limits = np.array([-0.03, 1.03]) * counts[0]
        count_axes.set(ylabel="Ground-truth relations (bars)", ylim=limits, zorder=-1)
        count_axes.spines["top"].set_visible(False)
        axes.patch.set_visible(False)
        axes.set_xlim(-1, len(predicates))
        if len(predicates) <= MAX_TICK_LABELS:
            set_tick_names(axes.xaxis, predicates, rotation=90)
        return self._add_legend(figure, axes, names, 1 + 0.9 / figure.get_figwidth())

    def plot_miss_causes(self) -> Figure | None:
        counts = {
            name: analysis.count_outcomes(results[0], self.k)
            for name, results, _ in self._iterate_models()
            if results[0].diagnosis and results[0].images
        }
        if not counts:
            return None
        figure, axes = _create_axes(
            8.5, 0.7 + 0.36 * len(counts), xlabel="Ground-truth relations, %"
        )
        table = np.array(list(counts.values()))
        percentages, start = 100 * table / table.sum(1, keepdims=True), np.zeros(len(table))
        for outcome in (analysis.HIT, *reversed(range(analysis.HIT))):
            widths = percentages[:, outcome]
            colour, label = OUTCOME_COLOURS[outcome], OUTCOMES[outcome]
            bars = axes.barh(range(len(widths)), widths, 0.75, start, color=colour, label=label)
            texts = [f"{width:.0f}" if width >= 3 else "" for width in widths]
            axes.bar_label(bars, texts, label_type="center", color="white", fontsize=8)
            start = start + widths
        set_tick_names(axes.yaxis, list(counts), 9)
        axes.set(xlim=(0, 100), ylim=(len(table) - 0.5, -0.5))
        position: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
        axes.legend(ncols=len(OUTCOMES), frameon=False, fontsize=9, **position)
        return figure


def plot_confusion_matrix(result: Result) -> Figure:
    """Plot the row-normalised confusion matrix of the most frequent predicates."""
    assert result.per_image
    names = analysis.sort_predicates(result)[:MAX_MATRIX_SIZE]
    counts = analysis.compute_confusion_matrix(result)
    rows = [result.per_image.predicate_names.index(name) for name in names]
    percentages = 100 * counts[rows] / counts[rows].sum(1, keepdims=True).clip(1)
    matrix = np.column_stack(
        [percentages[:, rows], percentages.sum(1) - percentages[:, rows].sum(1)]
    )
    figure, axes = _create_axes(
        1.8 + 0.25 * len(rows), 1.4 + 0.25 * len(rows), xlabel="Predicted", ylabel="Ground truth"
    )
    ticks = np.arange(len(rows) + 1)
    axes.pcolormesh(ticks, ticks[:-1], matrix, cmap="Blues", vmin=0, vmax=100)
    for row, column in np.argwhere(matrix >= 5):
        colour = "white" if (value := matrix[row, column]) > 55 else "black"
        axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=7, color=colour)
    set_tick_names(axes.xaxis, [*names, "(other)"], rotation=90)
    set_tick_names(axes.yaxis, names)
    axes.invert_yaxis()
    return figure
