"""The feature cache: a frozen detector's outputs on disk, in a few large append-only files.

Each feature has a directory, named by a digest of the weights and settings that compute it. Each
writer appends to a shard of its own there (NAME.data and NAME.index), so no lock is needed. An
entry is used only if it matches its checksum, so a torn or damaged one is a cache miss.
"""

import errno
import os
import shutil
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import IO
from uuid import uuid4

import numpy as np
import safetensors.numpy
from platformdirs import user_cache_path
from xxhash import xxh3_64_intdigest

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import NO_SPACE_ERRNOS
from sgg.utils.logging import logger

CLEARED_PREFIX = ".sgg-cleared-"
RESERVED_BYTES = 2 * 1024**3  # the cache leaves this much of its disk free
UNWRITABLE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR)
INDEX_RECORD = struct.Struct("<16sQQQ")  # sample key, offset, length, checksum

Entry = np.ndarray | tuple[np.ndarray, ...]


def get_cache_root() -> Path:
    """Return the directory that `SGG_CACHE` names, or the user's cache directory."""
    return Path(os.environ.get("SGG_CACHE") or user_cache_path("sgg-suite")).expanduser()


@contextmanager
def report_unwritable_cache(alternative: str = ", or pass --no-cache") -> Iterator[None]:
    """Create the cache directory, and raise `InputError` if it or the block is denied a write."""
    is_created = False
    try:
        get_cache_root().mkdir(parents=True, exist_ok=True)
        is_created = True
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS or (is_created and error.errno not in UNWRITABLE_ERRNOS):
            raise
        raise InputError(
            f"The cache directory {get_cache_root()} is not writable: {error.strerror}. Set "
            f"SGG_CACHE to a writable directory{alternative}."
        ) from None


def _serialize_entry(entry: Entry) -> bytes:
    arrays = dict(enumerate(entry)) if isinstance(entry, tuple) else {"value": entry}
    return safetensors.numpy.save({str(k): np.ascontiguousarray(v) for k, v in arrays.items()})


def _deserialize_entry(content: bytes) -> Entry:
    arrays = safetensors.numpy.load(content)
    return (
        arrays["value"] if "value" in arrays else tuple(arrays[str(i)] for i in range(len(arrays)))
    )


def _compute_checksum(sample_key: bytes, content: bytes) -> int:
    return xxh3_64_intdigest(content, xxh3_64_intdigest(sample_key))


class _FeatureIndex:
    """The locations of one feature's entries, in every writer's shard."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.locations: dict[bytes, list[tuple[str, int, int, int]]] = {}
        self._read_lengths: dict[Path, int] = defaultdict(int)

    def load_new_records(self) -> None:
        with suppress(OSError):
            for path in self.directory.glob("*.index"):
                with path.open("rb") as file:
                    file.seek(self._read_lengths[path])
                    content = file.read()
                length, shard = len(content) - len(content) % INDEX_RECORD.size, path.stem
                for key, offset, size, checksum in INDEX_RECORD.iter_unpack(content[:length]):
                    self.locations.setdefault(key, []).append((shard, offset, size, checksum))
                self._read_lengths[path] += length

    def read_entries(self, sample_keys: Sequence[bytes]) -> list[Entry | None]:
        entries: list[Entry | None] = [None] * len(sample_keys)
        shards: dict[str, tuple[IO[bytes], int]] = {}
        with ExitStack() as stack:
            for index, key in enumerate(sample_keys):
                for shard, offset, size, checksum in self.locations.get(key, ()):
                    with suppress(OSError):  # another command may have cleared the cache
                        if shard not in shards:
                            path = self.directory / f"{shard}.data"
                            shards[shard] = (
                                stack.enter_context(path.open("rb")),
                                path.stat().st_size,
                            )
                        file, file_size = shards[shard]
                        file.seek(min(offset, file_size))
                        content = file.read(min(size, file_size))
                        if _compute_checksum(key, content) == checksum:
                            entries[index] = _deserialize_entry(content)
                            break
        return entries


class FeatureCache:
    """Maps a feature key and a 16-byte sample key to arrays. It changes speed, never results."""

    def __init__(self) -> None:
        self.directory = get_cache_root() / "sgg-features"
        self.written_bytes = 0
        self._indices: dict[str, _FeatureIndex] = {}
        self._shard_name, self._is_full = uuid4().hex, False

    def _get_index(self, feature_key: str) -> _FeatureIndex:
        if feature_key not in self._indices:
            self._indices[feature_key] = _FeatureIndex(self.directory / feature_key)
        return self._indices[feature_key]

    def find_missing(self, feature_key: str, sample_keys: Sequence[bytes]) -> list[bool]:
        """Return whether each sample lacks an entry, from the index alone."""
        (index := self._get_index(feature_key)).load_new_records()
        return [key not in index.locations for key in sample_keys]

    def read_entries(self, feature_key: str, sample_keys: Sequence[bytes]) -> list[Entry | None]:
        """Return the entry of each sample, or None where it is missing or damaged."""
        entries = (index := self._get_index(feature_key)).read_entries(sample_keys)
        if all(entry is not None for entry in entries):
            return entries
        index.load_new_records()
        return index.read_entries(sample_keys)

    def write_entries(self, feature_key: str, entries: Mapping[bytes, Entry]) -> None:
        """Append `entries`, by sample key. A full disk or a concurrent `clear` only skips them."""
        path, records = self.directory / feature_key / f"{self._shard_name}.data", []
        try:
            with report_unwritable_cache():
                if not self.has_free_space():
                    return
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    for key, entry in entries.items():
                        content = _serialize_entry(entry)
                        checksum = _compute_checksum(key, content)
                        records.append(INDEX_RECORD.pack(key, file.tell(), len(content), checksum))
                        self.written_bytes += file.write(content)
                with path.with_suffix(".index").open("ab") as file:
                    file.write(b"".join(records))
        except OSError:
            self._shard_name = uuid4().hex  # the index may end in a partial record

    def get_free_bytes(self) -> int:
        """Return the free space on the cache's disk."""
        with report_unwritable_cache():
            return shutil.disk_usage(self.directory.parent).free

    def has_free_space(self) -> bool:
        """Return whether the cache may grow, and warn the first time that it may not."""
        if not self._is_full and self.get_free_bytes() < RESERVED_BYTES:
            self._is_full = True
            logger.warning(
                f"The disk of {self.directory} is nearly full, so further features are computed "
                "at each use, which is slow. SGG_CACHE moves the cache."
            )
        return not self._is_full

    def measure_usage(self) -> tuple[int, int]:
        """Return the number of entries, and the total size in bytes."""
        entry_count = byte_count = 0
        for path in self.directory.glob("*/[!.]*.*"):
            with suppress(FileNotFoundError):  # another command has removed it
                byte_count += (size := path.stat().st_size)
                entry_count += {".index": size // INDEX_RECORD.size, ".data": 0}.get(path.suffix, 1)
        return entry_count, byte_count

    def clear(self) -> None:
        """Delete every entry. The directory is renamed first, as another command may use it."""
        root = self.directory.parent
        with suppress(FileNotFoundError), report_unwritable_cache(alternative=""):
            self.directory.rename(Path(mkdtemp(prefix=CLEARED_PREFIX, dir=root), "features"))
        for directory in root.glob(f"{CLEARED_PREFIX}*"):
            shutil.rmtree(directory, ignore_errors=True)
