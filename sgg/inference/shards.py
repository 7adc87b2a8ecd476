"""Predictions that are stored shard by shard, so that an interrupted evaluation can resume."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from time import monotonic

from filelock import FileLock, Timeout

from sgg.data.feature_cache import FeatureCache, report_unwritable_cache
from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import Prediction
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.predictions import read_predictions, write_predictions
from sgg.inference.split_predictor import SplitPredictor
from sgg.utils.logging import logger

MIN_SAVE_SECONDS = 1.0  # a faster shard is cheaper to recompute than to cache


@dataclass
class PredictionShards:
    """A directory with one file for each finished shard.

    Attributes:
        get_dependencies: Returns all that the predictions depend on. It is called only if needed.
        cache: Set if `directory` is in the feature cache. Only slow shards are stored then.
    """

    directory: Path
    vocabulary: Vocabulary
    get_dependencies: Callable[[], object]
    cache: FeatureCache | None = None

    @cached_property
    def _key(self) -> str:
        return hashlib.sha256(repr(self.get_dependencies()).encode()).hexdigest()[:24]

    def get_path(self, shard: range) -> Path:
        return self.directory / f"{self._key}-{shard.start}-{shard.stop}.h5"

    def iterate_predictions(
        self, predictor: SplitPredictor, split: Split, shards: Sequence[range]
    ) -> Iterator[Prediction]:
        """Yield the predictions of `shards` in order. Those that are not stored share one pass."""
        stored = set[range]()
        with suppress(OSError):
            stored = {s for s in shards if self.directory.exists() and self.get_path(s).exists()}
        if stored:
            logger.info("Reusing the predictions of an interrupted evaluation.")
        computed = predictor.predict_shards(split, [s for s in shards if s not in stored])
        for shard in shards:
            if shard not in stored:
                yield from self._store_shard(shard, islice(computed, len(shard)))
            elif predictions := self._read_shard(shard):
                yield from predictions
            else:  # the file is damaged, or another command has cleared the cache
                yield from self._store_shard(shard, predictor.predict_shards(split, [shard]))

    def _read_shard(self, shard: range) -> list[Prediction]:
        with suppress(InputError, OSError):
            return list(read_predictions(self.get_path(shard), self.vocabulary))
        return []

    def _store_shard(self, shard: range, computed: Iterator[Prediction]) -> Iterator[Prediction]:
        start_time, predictions = monotonic(), list[Prediction]()
        for prediction in computed:
            predictions.append(prediction)
            yield prediction
        if not self.cache:
            write_predictions(self.get_path(shard), predictions, self.vocabulary)
        elif monotonic() - start_time > MIN_SAVE_SECONDS:
            with suppress(OSError), report_unwritable_cache():  # the disk may be full
                if self.cache.has_free_space():
                    write_predictions(self.get_path(shard), predictions, self.vocabulary)

    def merge_shards(self, shards: Sequence[range], path: Path) -> None:
        """Write the stored `shards` as one predictions file."""
        files = (read_predictions(self.get_path(shard), self.vocabulary) for shard in shards)
        write_predictions(path, (item for file in files for item in file), self.vocabulary)

    def remove_files(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


@contextmanager
def lock_predictions_file(path: Path) -> Iterator[None]:
    """Raise `InputError` if another evaluation is writing its predictions to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path := path.with_name(f".{path.name}.lock"), timeout=0).acquire()
    except Timeout:
        raise InputError(
            f"Another evaluation is writing {path}. Choose another --predictions."
        ) from None
    try:
        with lock:
            yield
    finally:
        lock_path.unlink(missing_ok=True)
