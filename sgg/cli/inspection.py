"""`sgg data check`, `stats` and `show`: the commands that inspect a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sgg.cli import options
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import find_unused_path, sanitize_file_name, write_atomically
from sgg.evaluation.tables.table import Table
from sgg.utils.logging import track_progress

CountRow = tuple[str, int, int, int]  # a name and its image, box and relation counts
app = typer.Typer()
MAX_PER_CATEGORY, MAX_BARS, BAR_WIDTH = 20, 15, 40
TOP_K = (1, 3, 5)


@app.command("check")
def check_data(
    data: options.DataArgument,
    format: Annotated[
        options.ImportFormat | None,
        Option(case_sensitive=False, help="Check a source of this format, before importing it."),
    ] = None,
    images: options.Images = None,
    relations: options.Relations = None,
    list_all: Annotated[bool, Option("--all", help="List over 20 problems per type.")] = False,
) -> None:
    """List every problem of a dataset and its images. Exit with status 1 if there is an error."""
    from sgg.data_prep.importers import ImportOptions, read_source
    from sgg.data_prep.store import open_with_problems
    from sgg.data_prep.validation.check import check_dataset
    from sgg.data_prep.validation.problems import Problem, Problems

    problems = Problems()
    if format or images or relations:
        import_options = ImportOptions(images, relations=relations)
        dataset = read_source(format or "jsonl", data, import_options, problems)
    else:
        dataset = open_with_problems(data, problems)
    problems.extend(check_dataset(dataset, track_progress))

    by_category: dict[str, list[Problem]] = {}
    for problem in sorted(problems, key=lambda problem: not problem.is_error):
        by_category.setdefault(problem.kind, []).append(problem)
    for category, group in by_category.items():
        print(f"{'Error' if group[0].is_error else 'Warning'}: {category} ({len(group):,})")
        for problem in group[: None if list_all else MAX_PER_CATEGORY]:
            print(f"  {problem.message}")
        if len(group) > MAX_PER_CATEGORY and not list_all:
            print(f"  ... and {len(group) - MAX_PER_CATEGORY:,} more, which --all lists.")
    error_count = len(problems.errors)
    warning_count = len(problems) - error_count
    print(f"Images: {dataset.counts[0]:,}. Errors: {error_count:,}. Warnings: {warning_count:,}.")
    raise typer.Exit(int(error_count > 0))


def _build_count_table(caption: str, first_header: str, steps: Sequence[CountRow]) -> Table:
    rows = [[name, *(f"{count:,}" for count in counts)] for name, *counts in steps]
    return Table(caption, [first_header, "Images", "Boxes", "Relations"], rows, [])


@app.command("stats")
def print_stats(
    data: options.DataArgument,
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Plot predicate frequencies to a new .png, .pdf or .svg file.",
            callback=options.validate_output_file,
        ),
    ] = None,
) -> None:
    """Print dataset statistics. Covers filters, predicate frequencies and label-only accuracy."""
    from sgg.data_prep import stats
    from sgg.data_prep.store import open_dataset

    if plot and (plot.exists() or plot.suffix.lower() not in (".png", ".pdf", ".svg")):
        raise InputError(f"--plot {plot} must name a new .png, .pdf or .svg file.")
    dataset = open_dataset(data)
    splits = [(name, len(s), len(s.boxes), len(s.relations)) for name, s in dataset.splits.items()]
    caption = f"{dataset.name}: {dataset.vocabulary.describe()}"
    tables = [_build_count_table(caption, "Split", splits)]
    tables[0].notes.extend(dataset.notes)
    if dataset.steps:
        tables.append(_build_count_table("Counts after each import step", "Step", dataset.steps))
    if train := dataset.splits.get("train"):
        caption = "Training images that have a relation, after each filter"
        tables.append(_build_count_table(caption, "Filter", stats.count_after_filters(train)))
        tables[-1].notes.append("Filters never apply to the evaluation ground truth.")

    counts = stats.count_predicates(dataset)
    if total := sum(count for _, count in counts):
        scale, tail = BAR_WIDTH / counts[0][1], counts[MAX_BARS:]
        rows = [
            [" ".join(name.split()), "█" * round(n * scale), f"{n:,}", f"{100 * n / total:.1f}"]
            for name, n in counts[:MAX_BARS]
        ]
        tail_count = sum(count for _, count in tail)
        notes = [f"The other {len(tail):,} have {100 * tail_count / total:.1f}% together."]
        header = ["Predicate", "", "Relations", "%"]
        tables.append(Table("The long tail", header, rows, notes if tail else [], 2))
    if result := stats.measure_predicate_accuracy(dataset, TOP_K):
        rows = [[key, *(f"{100 * a:.1f}" for a in row)] for key, row in result.accuracy.items()]
        caption = f"Predicate accuracy from labels alone, in percent ({result.method})"
        tables.append(Table(caption, ["Input", *(f"Top {k}" for k in TOP_K)], rows, []))
    print("\n\n".join(table.render() for table in tables))
    if plot:
        from sgg.data_prep.visualization.plots import plot_long_tail

        plot_long_tail(counts, f"The predicates of {dataset.name}", plot)


@app.command("show")
def draw_samples(
    data: options.DataArgument,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="New directory. [default: shown, shown-2, ...]",
            callback=options.validate_output_directory,
        ),
    ] = None,
    split: Annotated[str | None, Option(help="train, val or test. [default: all]")] = None,
    ids: Annotated[
        str | None, Option(metavar="ID,...", help="Images to draw, by id or file name.")
    ] = None,
    count: Annotated[int, Option(min=1, metavar="N", help="Number of random images.")] = 12,
    seed: Annotated[int, Option(min=0, metavar="N", help="Random seed.")] = 0,
) -> None:
    """Draw images with their boxes and relations. Images whose file is known are preferred."""
    import numpy as np

    from sgg.data_prep.files import is_missing_or_empty
    from sgg.data_prep.store import open_dataset
    from sgg.data_prep.visualization.drawing import draw_graph

    directory = out or find_unused_path(Path("shown"))
    if not is_missing_or_empty(directory):
        raise InputError(f"{directory} already exists. Choose a new or empty directory.")
    dataset, requested_ids = open_dataset(data), options.parse_list(ids)
    splits = {split: dataset.split(split)} if split else dataset.splits
    samples = [(name, index) for name in splits for index in range(len(splits[name]))]
    if requested_ids:
        files = {name: splits[name].get_file_names() for name in splits}
        keys = {(n, i): {splits[n].ids[i], Path(files[n][i] or "").name} for n, i in samples}
        samples = [sample for sample in samples if keys[sample] & set(requested_ids)]
        for id in set(requested_ids).difference(*(keys[sample] for sample in samples)):
            raise next(filter(None, splits.values())).make_unknown_image_error(id)
    else:
        samples = [samples[i] for i in np.random.default_rng(seed).permutation(len(samples))]
        with_files = [(name, index) for name, index in samples if splits[name].image_paths[index]]
        samples = (with_files or samples)[:count]

    with write_atomically(directory.resolve()) as temporary_path:
        temporary_path.mkdir()
        for name, index in track_progress(samples, len(samples), "Drawing"):
            graph = splits[name][index]
            try:
                image = draw_graph(graph, dataset.vocabulary)
            except InputError as error:
                print(f"Image {graph.id} is drawn on a blank background. {error}")
                image = draw_graph(graph.replace(image=None), dataset.vocabulary)
            stem = sanitize_file_name(graph.id, 80)
            image.save(find_unused_path(temporary_path / f"{name}-{stem}.png"), compress_level=1)
    print(f"Drew {len(samples):,} image{'s' * (len(samples) != 1)} into {directory}.")
