"""The `sgg` logger and progress bars. Both write to stderr, so that tables can be piped."""

import logging
import os
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")
ESTIMATE_AFTER_SECONDS = 3.0
IS_MAIN_PROCESS = os.environ.get("RANK", "0") == "0"  # under torchrun, only rank 0 prints

console = Console(
    stderr=True, markup=False, highlight=False, emoji=False, quiet=not IS_MAIN_PROCESS
)


class _ConsoleHandler(logging.Handler):
    """Prints each record above the active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), soft_wrap=True)


logger = logging.getLogger("sgg")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def format_duration(seconds: float) -> str:
    """Return `seconds` in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def track_progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items` under a progress bar, and log one early estimate of the remaining time."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    start_time, has_estimate, disable = None, False, not logger.isEnabledFor(logging.INFO)
    with Progress(*columns, console=console, redirect_stdout=False, disable=disable) as progress:
        task_id = progress.add_task(description, total=total)
        for index, item in enumerate(items):
            yield item
            progress.advance(task_id)
            start_time = start_time or monotonic()  # the first item includes warm-up
            if not has_estimate and (elapsed := monotonic() - start_time) > ESTIMATE_AFTER_SECONDS:
                has_estimate, remaining = True, elapsed / index * (total - index - 1)
                logger.info(f"{description}: about {format_duration(remaining)} left")
