"""A self-contained HTML report that compares results and analyses their errors."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import is_missing_or_empty, sanitize_file_name, write_atomically
from sgg.data_prep.output_paths import check_output_directory, check_output_file
from sgg.data_prep.task import Task
from sgg.evaluation.report import analysis
from sgg.evaluation.report.gallery import build_gallery, encode_data_uri
from sgg.evaluation.report.plots import OUTCOME_COLOURS, OUTCOMES, TaskPlots, plot_confusion_matrix
from sgg.evaluation.result import Result, ResultSource, load_results
from sgg.evaluation.tables.comparison import Comparison
from sgg.evaluation.tables.rows import TableRow
from sgg.evaluation.tables.table import get_lines

SIGNATURE = '<meta name="generator" content="sgg-suite report">'
DEFAULT_K, MAX_CONFUSIONS = 50, 12
# A fixed salt makes the SVGs deterministic, and journals require TrueType fonts in PDFs.
PLOT_STYLE: Any = {"svg.hashsalt": "sgg", "pdf.fonttype": 42}


def can_write_report(path: Path) -> bool:
    """Return whether `path` is absent, empty or an earlier report."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return SIGNATURE.encode() in (start := file.read(512)) or not start


def write_report(
    results: ResultSource | Iterable[ResultSource],
    path: str | Path,
    *,
    k: int | None = None,
    baseline: str | None = None,
    data: Dataset | None = None,
    plots: str | Path | None = None,
    plot_format: str = "pdf",
) -> int:
    """Write the report to `path`, and return the number of gallery images that were not found.

    Args:
        k: The K of the plots and of the errors; by default 50.
        data: The dataset, to locate images that have moved since they were scored.
        plots: A new directory, in which each plot is also saved.
    """
    if not can_write_report(path := Path(path)):
        raise InputError(f"{path} exists and is not a report. Choose another --out.")
    if plots and not is_missing_or_empty(Path(plots)):
        raise InputError(f"{plots} already exists. Choose a new or empty directory for --plots.")
    check_output_file(path)
    if plots:
        check_output_directory(Path(plots))
    results = load_results(results)
    if any(result.task is Task.SKETCH for result in results):
        raise InputError("Reports cover scene graphs only. For recognisers, use `sgg table`.")
    costs = all(result.cost for result in results)
    comparison = Comparison(results, intervals=True, baseline=baseline, costs=costs)
    k = _select_k(results, k)
    figures: dict[str, Figure] = {}
    with matplotlib.rc_context(PLOT_STYLE):
        sections = [_build_section(comparison.rows, task, k, figures) for task in comparison.tasks]
        plot_uris = {name: _encode_svg(figure) for name, figure in figures.items()}
        if plots:
            with write_atomically(Path(plots).resolve()) as directory:
                directory.mkdir()
                for name, figure in figures.items():
                    plot_path = directory / f"{name}.{plot_format}"
                    figure.savefig(plot_path, dpi=200, bbox_inches="tight")
    gallery = build_gallery(comparison.rows, k, data)
    gallery.update(k=k, outcomes=OUTCOMES, colours=OUTCOME_COLOURS)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = templates.get_template("page.html").render(
        comparison=comparison,
        sections=sections,
        plot_uris=plot_uris,
        gallery=gallery,
        get_lines=get_lines,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return gallery["missing"]


def _select_k(results: Sequence[Result], k: int | None) -> int:
    common_ks = sorted(set.intersection(*(set(result.ks) for result in results)))
    if k is None and common_ks:
        return min(common_ks, key=lambda candidate: abs(candidate - DEFAULT_K))
    if k is None or k not in common_ks:
        available = ", ".join(map(str, common_ks)) or "no K in common"
        raise InputError(f"The results have {available}. Choose such a --k, or score them again.")
    return k


def _encode_svg(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None})
    return encode_data_uri("image/svg+xml", buffer.getvalue())


def _build_section(
    rows: Sequence[TableRow], task: Task, k: int, figures: dict[str, Figure]
) -> dict[str, Any]:
    """Return the template data of `task`, and add its plots to `figures`."""
    plots = TaskPlots(rows, task, k)
    for name, figure in (
        ("r-against-mr", plots.plot_r_against_mr()),
        ("recall-against-k", plots.plot_recall_curves()),
        ("long-tail", plots.plot_long_tail()),
        ("misses", plots.plot_miss_causes()),
    ):
        if figure:
            figures[f"{task}-{name}"] = figure
    first_seeds = {row.name: row.by_task[task][0] for row in rows if task in row.by_task}
    models: list[dict[str, Any]] = []
    for name, result in first_seeds.items():
        if result.diagnosis and result.images:
            key = f"{task}-confusions-{len(models) + 1}-{sanitize_file_name(name, 60)}"
            figures[key] = plot_confusion_matrix(result)
            counts, confusions = analysis.count_outcomes(result, k), _find_top_confusions(result)
            models.append({"name": name, "counts": counts, "plot": key, "confusions": confusions})
    undiagnosed = [name for name, result in first_seeds.items() if not result.diagnosis]
    return {"task": task, "models": models, "undiagnosed": undiagnosed}


def _find_top_confusions(result: Result) -> list[tuple[str, str, int, float]]:
    """Return (ground truth, prediction, count, percentage of the row), by descending count."""
    assert result.per_image
    names, counts = result.per_image.predicate_names, analysis.compute_confusion_matrix(result)
    errors = counts * (1 - np.eye(len(names), dtype=int))
    top = np.argsort(-errors, None, "stable")[: min(MAX_CONFUSIONS, np.count_nonzero(errors))]
    return [
        (names[i], names[j], errors[i, j], 100 * errors[i, j] / counts[i].sum())
        for i, j in zip(*np.divmod(top, len(names)), strict=True)
    ]
