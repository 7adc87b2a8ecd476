"""Timing a call or a whole process, and printing a table. Peak memory is as Linux reports it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]
# A child inherits its parent's peak memory, so a small intermediate process launches it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:]).returncode
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print("", time.perf_counter() - start, peak)
sys.exit(status)
"""
TIMED_CALL = """
{setup}
import time
start = time.perf_counter()
{statement}
print("", time.perf_counter() - start)
"""

Workload = Callable[[], object]


class Measurement(NamedTuple):
    """Wall time, and peak memory."""

    seconds: float
    megabytes: float

    @property
    def cells(self) -> tuple[str, str]:
        return format_seconds(self.seconds), f"{self.megabytes:,.0f}"


def format_seconds(value: float) -> str:
    """Return about three significant digits."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}" if value >= 0.01 else f"{value:.4f}"


def measure_seconds(workload: Workload, repeats: int = 1) -> float:
    """Return the minimum wall time of `repeats` calls."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start)
    return min(durations)


def _run_python(*arguments: object, cwd: Path | None, fails: bool = False) -> list[str]:
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY_ROOT)]))
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=os.environ | {"PYTHONPATH": paths}
    )
    if bool(process.returncode) != fails or "Traceback" in process.stderr:
        sys.exit(f"{arguments} exited with status {process.returncode}.\n{process.stderr}")
    return process.stdout.split()


def measure_command(
    module: str, *arguments: object, cwd: Path | None = None, repeats: int = 1, fails: bool = False
) -> Measurement:
    """Measure `python -m module` from start to exit. With `fails`, it must exit with an error."""
    outputs = (_run_python("-m", module, *arguments, cwd=cwd, fails=fails) for _ in range(repeats))
    return min(Measurement(*map(float, tokens[-2:])) for tokens in outputs)


def measure_statement(setup: str, statement: str, cwd: Path | None = None) -> Measurement:
    """Return the time of `statement` in a new process, and that whole process's peak memory."""
    tokens = _run_python("-c", TIMED_CALL.format(setup=setup, statement=statement), cwd=cwd)
    return Measurement(float(tokens[-3]), float(tokens[-1]))


def print_header(*names: str, text_columns: int = 1) -> None:
    """Start a Markdown table, whose first `text_columns` are left-aligned."""
    print()
    print_row(*names)
    print("|" + "---|" * text_columns + "---:|" * (len(names) - text_columns))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
