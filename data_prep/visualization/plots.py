"""Plots of a dataset."""

from pathlib import Path

from matplotlib.figure import Figure

from sgg.data_prep.files import write_atomically
from sgg.data_prep.visualization.fonts import set_literal_text, set_tick_names

MAX_TICK_LABELS = 100


def plot_long_tail(counts: list[tuple[str, int]], title: str, path: Path) -> None:
    """Save a log-scale bar chart of predicate `counts`, which are in descending order."""
    has_labels = len(counts) <= MAX_TICK_LABELS
    width = max(5, 1.2 + 0.17 * len(counts)) if has_labels else 12
    figure = Figure((width, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(counts)), [count for _, count in counts], 0.8 if has_labels else 1, log=True)
    axes.set(ylabel="Relations", xlim=(-1, len(counts)), ylim=(0.7, None))
    axes.spines[["top", "right"]].set_visible(False)
    set_literal_text([axes.set_title(title)], 11)
    if has_labels:
        set_tick_names(axes.xaxis, [name for name, _ in counts], rotation=90)
    else:
        axes.set_xlabel("Predicates, by frequency")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=150)
