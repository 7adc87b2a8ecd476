"""`sgg table` and `sgg report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sgg.cli import options
from sgg.data_prep.errors import InputError
from sgg.evaluation.published import load_published_results
from sgg.evaluation.result import load_results
from sgg.evaluation.tables.comparison import Comparison
from sgg.evaluation.tables.table import TableFormat
from sgg.utils.logging import logger

app = typer.Typer()
Results = Annotated[list[Path], Argument(help="Result files, or directories of them.")]
Baseline = Annotated[
    str | None, Option(metavar="MODEL", help="Run paired significance tests against this row.")
]


@app.command("table")
def print_table(
    results: Results,
    format: Annotated[
        TableFormat | None,
        Option(case_sensitive=False, help="[default: terminal; markdown when piped]"),
    ] = None,
    metrics: Annotated[
        str | None, Option(help="The columns, such as ng-R,zR@100. [default: R,mR]")
    ] = None,
    intervals: Annotated[
        bool, Option("--intervals", help="Add 95% bootstrap intervals over the images.")
    ] = False,
    baseline: Baseline = None,
    published: Annotated[
        str | None, Option(metavar="MODEL,...", help="Add published VG150 results, or all.")
    ] = None,
    costs: options.Costs = False,
    digits: Annotated[int, Option(min=0, max=6, metavar="N", help="Decimal places.")] = 2,
) -> None:
    """Compare results in a table, with the mean and standard deviation over seeds."""
    quoted = load_published_results(options.parse_list(published and published.lower()))
    comparison = Comparison(
        load_results(results),
        options.parse_list(metrics),
        intervals,
        baseline,
        quoted,
        costs,
        digits,
    )
    print(comparison.render(format or options.get_default_format()))


class PlotFormat(StrEnum):
    PDF = "pdf"
    PNG = "png"


@app.command("report")
def create_report(
    results: Results,
    out: Annotated[
        Path, options.create_file_option("Only an earlier report is overwritten.", "FILE.html")
    ],
    k: Annotated[
        int | None, Option("--k", metavar="K", help="The K of the error analysis. [default: 50]")
    ] = None,
    baseline: Baseline = None,
    data: Annotated[
        Path | None, Option(metavar="D", help="The dataset, if its images have moved.")
    ] = None,
    plots: Annotated[
        Path | None, options.create_directory_option("Also save plots to a new directory.")
    ] = None,
    plot_format: Annotated[PlotFormat, Option(case_sensitive=False)] = PlotFormat.PDF,
) -> None:
    """Write a self-contained HTML report with plots, error analysis and example images."""
    from sgg.data_prep.store import open_dataset
    from sgg.evaluation.report import write_report

    if plot_format is not PlotFormat.PDF and not plots:
        raise InputError("--plot-format has no effect without --plots. Add --plots DIR.")
    missing_count = write_report(
        loaded := load_results(results),
        out,
        k=k,
        baseline=baseline,
        data=open_dataset(data) if data else None,
        plots=plots,
        plot_format=plot_format,
    )
    logger.info(f"Wrote {out}, and the plots in {plots}." if plots else f"Wrote {out}.")
    if missing_count:
        logger.warning(f"{missing_count} images have moved or changed: pass --data.")
    if count := sum(not result.diagnosis for result in loaded):
        logger.warning(f"{count} results hold no diagnosis. Score them again to see their errors.")
