"""HDF5 files with checksummed columns. Read errors are raised as `InputError`."""

import io
import mmap
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np

from sgg.data_prep.checksums import compute_array_checksum
from sgg.data_prep.errors import InputError, check_version
from sgg.data_prep.graph import as_array
from sgg.data_prep.streams import File, check_compression_ratio, open_bytes

# h5py reports a damaged file as any of these, and as those that `open_hdf5` handles.
H5PY_ERRORS = (KeyError, MemoryError, OverflowError, RuntimeError, TypeError, ValueError)
CHECKSUMS = "checksums"  # a JSON column with the checksum of every other column, since version 2


def _read_member(path: zipfile.Path) -> io.BytesIO:
    with open_bytes(path) as file:
        return io.BytesIO(file.read())


@contextmanager
def open_hdf5(path: File, description: str) -> Iterator[h5py.File]:
    """Open `path` for reading. `description` names the expected content in error messages."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        with h5py.File(path if isinstance(path, Path) else _read_member(path)) as file:
            yield file
    except (OSError, KeyError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not {description}, or is truncated: {error}") from None


class _DeferredErrorFile(io.FileIO):
    """Stores the first write error instead of raising it: HDF5 cannot close a file after one."""

    write_error: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = view = memoryview(content).cast("B")
        with self._defer_errors():
            while remaining:
                remaining = remaining[super().write(remaining) :]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        with self._defer_errors():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = self.write_error or error


@dataclass
class ColumnWriter:
    """Writes columns, named by their paths within `file`, and records their checksums."""

    file: h5py.File
    checksums: dict[str, str] = field(default_factory=dict)

    def write_attribute(self, name: str, text: str) -> None:
        """Use a fixed-length string: HDF5 stores any other in a heap that it does not verify."""
        self.file.attrs[name] = np.bytes_(text)

    def write_array(self, name: str, array: np.ndarray) -> None:
        self.file[name] = array
        self.checksums[name] = compute_array_checksum(name, array)

    def write_json(self, name: str, value: object) -> None:
        """Store text as JSON bytes, which read many times faster than HDF5's own strings."""
        self.write_array(name, np.frombuffer(msgspec.json.encode(value), np.uint8))


@contextmanager
def create_hdf5(path: Path, format: str, version: int) -> Iterator[ColumnWriter]:
    """Yield a writer for a new file, and store the column checksums when the block exits."""
    with _DeferredErrorFile(path, "w+") as raw:
        try:
            # The layout of HDF5 1.8 is the first in which the library checksums its own metadata.
            with h5py.File(raw, "w", libver=("v108", "v108")) as file:
                writer = ColumnWriter(file)
                writer.write_attribute("format", format)
                file.attrs["version"] = version
                yield writer
                writer.write_json(CHECKSUMS, writer.checksums)
                writer.write_attribute("checksum", writer.checksums[CHECKSUMS])
        finally:
            if raw.write_error:
                raise raw.write_error


@dataclass
class ColumnReader:
    """Reads and verifies columns, named by their paths in `file`. `fix` ends error messages."""

    file: h5py.File
    path: File
    fix: str
    _checksums: dict[str, str] | None = None  # None for foreign files and for version 1
    _members: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def make_damage_error(self, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged or was edited: {cause.rstrip('.')}. {self.fix}")

    @contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*H5PY_ERRORS, msgspec.DecodeError) as error:
            raise self.make_damage_error(f"{name} cannot be read ({error})") from None

    def has_attribute(self, name: str, expected: str) -> bool:
        """Return whether the root attribute `name` is the string `expected`."""
        with self._translate_errors(name):
            # HDF5 crashes on reading a string whose type is damaged, so check the type first.
            string = h5py.check_string_dtype(self._get_attribute_dtype(name))
            if not string or string.length:
                return bool(string) and self.file.attrs[name] == expected.encode()
        # Version 1 has variable-length strings, and HDF5 can loop forever if their heap is damaged.
        # So search the file for the heap object: its length in 8 bytes, and then its text.
        with (
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return data.find(len(expected).to_bytes(8, "little") + expected.encode()) >= 0

    def _get_attribute_dtype(self, name: str) -> np.dtype:
        return self.file.attrs.get_id(name).dtype if name in self.file.attrs else np.dtype("V")

    def check_format(self, name: str, version: int, fix: str) -> None:
        """Check the format and its version, and enable the verification of every later read."""
        with self._translate_errors("version"):
            is_number = self._get_attribute_dtype("version").kind in "iuf"
            stored_version = int(self.file.attrs["version"]) if is_number else 0
        if not (stored_version and self.has_attribute("format", name)):
            raise InputError(f"{self.path} is HDF5, but not in the {name} format. {fix}")
        check_version(self.path, stored_version, version)
        if stored_version > 1:
            self._load_checksums()

    def _load_checksums(self) -> None:
        checksum = compute_array_checksum(CHECKSUMS, self._read_column(CHECKSUMS))
        if not self.has_attribute("checksum", checksum):
            raise self.make_damage_error(f"{CHECKSUMS} does not match its checksum")
        self._checksums = self.read_json(CHECKSUMS, dict[str, str]) | {CHECKSUMS: checksum}
        for name in self._checksums:
            while name:
                name, _, member = name.rpartition("/")
                self._members[name or "/"].add(member)

    def _read_column(self, name: str) -> np.ndarray:
        with self._translate_errors(name):
            if not isinstance(column := self.file[name], h5py.Dataset):
                raise TypeError("it is not an array")
            if column.dtype.hasobject:  # its values would be read from the string heap
                raise self.make_damage_error(f"{name} must be an array of numbers")
            stored_bytes = column.id.get_storage_size()
            check_compression_ratio(f"{self.path}, {name}", column.nbytes, stored_bytes)
            values = np.asarray(column[()])
        checksums = self._checksums
        if checksums is not None and checksums.get(name) != compute_array_checksum(name, values):
            raise self.make_damage_error(f"{name} does not match its checksum")
        return values

    def list_members(self, group: str) -> list[str]:
        with self._translate_errors(group):
            names = list(self.file[group])
        if self._checksums is not None and (changed := self._members[group] ^ set(names)):
            member = min(map(str, changed))
            raise self.make_damage_error(f"{member} was added to or removed from {group}")
        return names

    def read_json(self, name: str, schema: Any) -> Any:
        with self._translate_errors(name):
            return msgspec.json.decode(self._read_column(name).data, type=schema)

    def read_array(self, name: str, dtype: type, *shape: int) -> np.ndarray:
        """Read the column `name` and check its `shape`, in which -1 matches any length."""
        values = self._read_column(name)
        try:
            return as_array(values, dtype, shape, name, None)
        except InputError as error:
            raise self.make_damage_error(str(error)) from None

    def read_offsets(self, name: str, image_count: int) -> np.ndarray:
        offsets = self.read_array(name, np.int64, image_count + 1)
        if offsets[0] or (offsets[1:] < offsets[:-1]).any():
            raise self.make_damage_error(f"{name} must start at 0 and never decrease")
        return offsets
