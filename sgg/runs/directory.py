"""The files of a run: their paths, locking and atomic publication."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import contains_only, flush_directory, read_versioned, write_json
from sgg.runs.metadata import FORMAT_VERSION, RunConfig, RunInfo
from sgg.runs.reuse import ReusePolicy

LOCK_NAME = "training.lock"


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.info_file = self.path / "run.json"
        self.model_weights = self.path / "model.safetensors"
        self.detector_weights = self.path / "detector.safetensors"
        self.code = self.path / "model.py"
        self.sketch_manifest = self.path / "drawings.json"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.artifacts = self.model_weights, self.detector_weights, self.code, self.sketch_manifest

    @property
    def staging(self) -> "RunDirectory":
        """Where a run is written during training, so that an earlier run stays intact."""
        return RunDirectory(self.path / "unfinished")

    def read_info(self) -> RunInfo:
        """Return the metadata of the finished run, or raise `InputError` if there is none."""
        if info := self._find_info():
            return info
        if self.staging._find_info():
            raise InputError(
                f"{self.path} has not finished training. Repeat its command with --resume."
            )
        state = "has no run.json" if self.path.exists() else "does not exist"
        candidates = [*self.path.glob("runs/*/run.json"), *self.path.parent.glob("*/run.json")]
        runs = ", ".join(sorted(str(file.parent) for file in candidates)[:6])
        example = f", such as {runs}" if runs else ""
        raise InputError(f"{self.path} {state}. Give a directory that `sgg train` wrote{example}.")

    def _find_info(self) -> RunInfo | None:
        if not self.info_file.is_file():
            return None
        return read_versioned(self.info_file, RunInfo, "the description of a run", FORMAT_VERSION)

    def find_resumable_run(
        self, config: RunConfig, policy: ReusePolicy, *, resume: bool, overwrite: bool
    ) -> RunInfo | None:
        """Return the `RunInfo` to reuse or resume, or None to train from scratch.

        Raise `InputError` if the directory contains a conflicting run and `overwrite` is false.
        """
        staging = self.staging
        stored = self._find_info(), staging._find_info()
        finished, unfinished = (policy.align_run(i, config) if i else None for i in stored)
        has_only_staging = contains_only(self.path, staging.path.name)
        if not (any(stored) or (has_only_staging and contains_only(staging.path, LOCK_NAME))):
            raise InputError(f"{self.path} exists and is not a run. Choose another --out.")
        for info in (finished, unfinished):
            if resume and info and info.config == config:
                return info
        unfinished = unfinished if any(staging.checkpoints.glob("*.safetensors")) else None
        if resume and not overwrite and unfinished and unfinished.config.can_resume_as(config):
            return unfinished
        if overwrite or not (existing_run := finished or unfinished):
            return None
        if differences := existing_run.config.list_differences(config):
            content = f"a different run ({'; '.join(differences)})"
        else:
            content = "this run" + ("" if finished else ", unfinished: --resume continues it")
        raise InputError(
            f"{self.path} already holds {content}. Choose another --out, or pass --overwrite to "
            "replace it."
        )

    @contextmanager
    def write_run(
        self, info: RunInfo, policy: ReusePolicy, *, resume: bool, overwrite: bool
    ) -> Iterator[None]:
        """Lock `staging`, for the block to write its files and complete `info`. Then publish it."""
        staging = self.staging
        staging.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(staging.path / LOCK_NAME, timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another process is training into {self.path}.") from None
        with lock:
            # Another process may have written here since the caller checked.
            if not self.find_resumable_run(info.config, policy, resume=resume, overwrite=overwrite):
                shutil.rmtree(staging.checkpoints, ignore_errors=True)
                shutil.rmtree(self.tensorboard, ignore_errors=True)
                for file in staging.artifacts:
                    file.unlink(missing_ok=True)
            write_json(staging.info_file, info)
            yield
            self._publish_run(info)
        shutil.rmtree(staging.path)

    def _publish_run(self, info: RunInfo) -> None:
        info.has_checksums = True
        write_json(staged_info := self.staging.path / "finished.json", info)
        self.info_file.unlink(missing_ok=True)  # no later step needs free disk space
        for source, target in zip(self.staging.artifacts, self.artifacts, strict=True):
            if source.exists():
                source.replace(target)
            else:
                target.unlink(missing_ok=True)
        flush_directory(self.path)  # so that run.json never appears before the weights
        staged_info.replace(self.info_file)
        flush_directory(self.path)
