"""The result files of a benchmark: their names, which are still valid, and their removal."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from sgg.data_prep.errors import InputError
from sgg.data_prep.task import Task
from sgg.evaluation.result import Result, list_result_files
from sgg.evaluation.tables.rows import check_comparable
from sgg.runs.directory import RunDirectory
from sgg.runs.metadata import RunInfo
from sgg.utils.logging import logger

GIVEN_RUN_PREFIX = "given."  # of the result files of runs that were trained elsewhere


def collect_results(
    output_directory: Path, current_results: Sequence[Result]
) -> tuple[list[Result], list[str]]:
    """Return `current_results` with the directory's other valid and comparable results, and a
    message for each file that is excluded."""
    runs, results, messages = read_runs(output_directory), list(current_results), []
    current_runs = {result.run_fingerprint for result in current_results}
    detectors = [
        info.detector
        for fingerprint, info in runs.items()
        if info.detector
        and (fingerprint in current_runs or info.detector.name == info.config.model)
    ]
    detector_names = {detector.name for detector in detectors}
    valid_detectors = {None, *(detector.fingerprint for detector in detectors)}
    valid_detectors |= {runs[key].config.source_detector for key in current_runs & runs.keys()}
    stale_runs = {
        fingerprint
        for fingerprint, info in runs.items()
        if info.detector
        and info.detector.name in detector_names
        and info.config.source_detector not in valid_detectors
    }
    for file in list_result_files(output_directory / "results"):
        try:
            result = Result.load(file)
            _check_metrics(result, results)
            if not file.name.startswith(GIVEN_RUN_PREFIX):
                _check_run(result, runs, stale_runs)
        except InputError as error:
            messages.append(f"Excluded from the report: {file}. {error}")
            continue
        if not any(_is_same_evaluation(result, other) for other in results):
            results.append(result)
    return results, messages


def read_runs(output_directory: Path) -> dict[str | None, RunInfo]:
    """Return the finished, readable runs by fingerprint."""
    runs = {}
    for directory in output_directory.glob("runs/*/"):
        with suppress(InputError):
            info = RunDirectory(directory).read_info()
            runs[info.fingerprint] = info
    return runs


def _check_metrics(result: Result, results: Sequence[Result]) -> None:
    check_comparable([*results, result], metrics=())
    if not set(result.ks).intersection(*(other.ks for other in results)):
        raise InputError("It has no K in common with the other results.")


def _check_run(
    result: Result, runs: dict[str | None, RunInfo], stale_runs: set[str | None]
) -> None:
    if result.run_fingerprint is None:  # scored from a predictions file
        return
    info = runs.get(result.run_fingerprint)
    if info is None or (info.config.init and info.config.init not in runs):
        raise InputError("It is stale: its run, or an earlier stage, is not in `runs`.")
    if result.run_fingerprint in stale_runs:
        raise InputError(
            "It is stale: its detector is not the current one. Retrain that model and seed with "
            "--overwrite."
        )


def _is_same_evaluation(first: Result, second: Result) -> bool:
    fields = ("run_fingerprint", "task", "variant")
    return all(getattr(first, field) == getattr(second, field) for field in fields)


def remove_dependent_results(output_directory: Path, directory: RunDirectory) -> None:
    """Remove the results of a run that is to be replaced, of its seeds and of runs on them."""
    if not directory.info_file.exists():
        return
    replaced, runs = directory.read_info(), read_runs(output_directory).values()
    outdated = {
        run.fingerprint for run in runs if run.recipe_fingerprint == replaced.recipe_fingerprint
    }
    if replaced.detector and replaced.config.detector == replaced.config.model:
        detector = replaced.detector.fingerprint
        outdated |= {run.fingerprint for run in runs if run.config.source_detector == detector}
    outdated |= {run.fingerprint for run in runs if run.config.init in outdated}
    remove_results(output_directory, lambda result: result.run_fingerprint in outdated)


def remove_results(output_directory: Path, is_outdated: Callable[[Result], bool]) -> None:
    """Only files that a benchmark wrote are considered. Their runs can be scored again."""
    for file in sorted(output_directory.glob("results/*-seed*.json")):
        with suppress(InputError):  # `collect_results` reports unreadable files
            result = Result.load(file)
            name = get_result_name(str(result.model), result.task, result.seed)
            if file.name == name and is_outdated(result):
                file.unlink()
                logger.info(f"Removed {file}: its run is being replaced, or its data has changed.")


def remove_replaced_results(output_directory: Path, prefix: str, info: RunInfo) -> None:
    """Remove the results of an earlier run in the directory of a given one."""
    for file in output_directory.glob(f"results/{prefix}-*.json"):
        if Result.load(file).run_fingerprint != info.fingerprint:
            file.unlink()
            logger.info(f"Removed {file}: its run has been replaced.")


def get_result_name(model: str, task: Task, seed: int | None) -> str:
    return f"{to_file_name(model)}-{task}-seed{seed}.json"


def to_file_name(model: str) -> str:
    stem = Path(model).name.replace(".py:", "-").removesuffix(".py")
    return re.sub(r"[^\w-]+", "-", stem).lower()
