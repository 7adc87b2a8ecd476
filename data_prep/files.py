"""Text and JSON readers that raise `InputError`, and atomic writes."""

import codecs
import errno
import hashlib
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

import msgspec

from sgg.data_prep.checksums import JSON_KEY, encode_json_with_checksum, matches_json_checksum
from sgg.data_prep.errors import InputError, check_version
from sgg.data_prep.streams import File, open_bytes, open_text

T = TypeVar("T")
PARTIAL_PREFIX = ".partial-"  # marks temporary directories, which a killed process leaves behind
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NoSpaceError(OSError):
    def __str__(self) -> str:
        return (
            f"No space left for {self.filename}: {self.strerror}. Free some space, and repeat "
            "the command; `sgg train` continues with --resume."
        )


def _flush_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_directory(directory: Path) -> None:
    """Make the renames in `directory` durable, on file systems that support it."""
    with suppress(OSError):
        _flush_path(directory)


def flush_to_disk(path: Path) -> None:
    """Make a file, or a directory and all of its contents, durable. Call it before a rename."""
    if path.is_symlink():
        return
    if not path.is_dir():
        return _flush_path(path)
    for child in path.iterdir():
        flush_to_disk(child)
    flush_directory(path)


@contextmanager
def write_atomically(path: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which becomes `path` if the block succeeds.

    With `flush`, the content reaches the disk before the rename, so a power failure cannot leave
    `path` incomplete.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = Path(mkdtemp(prefix=PARTIAL_PREFIX, dir=path.parent)) / path.name
    try:
        yield temporary_path
        if flush:
            flush_to_disk(temporary_path)
        temporary_path.replace(path)
        if flush:
            flush_directory(path.parent)
    except OSError as error:
        if error.errno not in NO_SPACE_ERRNOS:
            raise
        raise NoSpaceError(error.errno, os.strerror(error.errno or 0), path) from None
    finally:
        shutil.rmtree(temporary_path.parent, ignore_errors=True)


def write_json(path: Path, value: object, *, indent: int = 2) -> None:
    """Write `value` atomically. A struct with a `format_version` also gets a checksum."""
    if isinstance(value, msgspec.Struct) and hasattr(value, "format_version"):
        fields = msgspec.json.decode(msgspec.json.encode(value), type=dict[str, msgspec.Raw])
        text = encode_json_with_checksum(fields, indent)
    else:
        text = msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n"
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file, cached until its inode, size or timestamps change."""
    stat = path.stat()
    return _compute_cached_digest(
        path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


@lru_cache(maxsize=2**18)
def _compute_cached_digest(path: Path, *stat_key: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_missing_or_empty(directory: Path) -> bool:
    """Return whether `directory` can be created without overwriting anything."""
    return not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))


def contains_only(directory: Path, *names: str) -> bool:
    """Return whether `directory` is missing, or has only `names` and temporary directories."""
    if not directory.is_dir():
        return not directory.exists()
    return all(
        path.name in names or path.name.startswith(PARTIAL_PREFIX) for path in directory.iterdir()
    )


def sanitize_file_name(text: str, max_length: int) -> str:
    """Return `text` with unsafe characters replaced, truncated to `max_length`."""
    return re.sub(r"[^\w.-]+", "_", text)[:max_length]


def find_unused_path(path: Path) -> Path:
    """Return `path` if it does not exist, or else the first unused of `name-2`, `name-3`, ..."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if not candidate.exists())


@contextmanager
def translate_read_errors(path: File) -> Iterator[None]:
    """Convert I/O, encoding and decompression errors to an `InputError` that names `path`."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read: {error}. Is it complete?") from None


def _read_utf8(path: File) -> bytes:
    """Return the content of `path`, validated as UTF-8 and without a byte order mark."""
    with translate_read_errors(path), open_bytes(path) as file:
        text = file.read().removeprefix(codecs.BOM_UTF8)
        if not text.isascii():
            text.decode()
    return text


@contextmanager
def _report_invalid_json(path: File, description: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, RecursionError) as error:
        cause = "it is truncated, or empty" if "truncated" in str(error) else error
        raise InputError(f"{path} is not {description}: {cause}.") from None


def read_json(path: File, schema: type[T], description: str) -> T:
    """Decode `path` as `schema`. `description` names the expected content in error messages."""
    with _report_invalid_json(path, description):
        return msgspec.json.decode(_read_utf8(path), type=schema)


def decode_record(text: bytes | msgspec.Raw, schema: type[T], context: str) -> T:
    """Decode one JSON record as `schema`. Numbers may be quoted, and integers may end in `.0`."""
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{context}: {error}.") from None


def stream_items(path: File, description: str) -> Iterator[Any]:
    """Yield the items of a top-level JSON array without loading the entire file."""
    import ijson

    with translate_read_errors(path), open_bytes(path) as file:
        start = file.peek(1024)  # type: ignore[attr-defined]
        if not start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise InputError(f"{path} is not {description} in UTF-8. Is it the right file?")
        file.read(start.index(b"["))
        try:
            yield from ijson.items(file, "item", use_float=True)
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{path} is not {description}, or is truncated: {cause}") from None


class _VersionHeader(msgspec.Struct):
    format_version: int = 1
    checksum: str | None = None


def read_versioned(path: Path, schema: type[T], description: str, version: int) -> T:
    """Read a JSON file from `write_json`, and verify its format version and checksum.

    The version is checked first, since a later layout may not decode as `schema`.
    """
    text = _read_utf8(path)
    with _report_invalid_json(path, description):
        header = msgspec.json.decode(text, type=_VersionHeader)
        check_version(path, header.format_version, version)
        if header.checksum is not None and not matches_json_checksum(text, header.checksum):
            raise InputError(
                f"{path} is damaged or was edited: its content does not match its checksum. "
                f'Restore it, or delete its "{JSON_KEY}" key to keep a deliberate edit.'
            )
        return msgspec.json.decode(text, type=schema)


def read_lines(path: File) -> Iterator[tuple[str, str]]:
    """Yield `(context, line)` for each non-blank line; `context` is the file and line number."""
    with translate_read_errors(path), open_text(path, "rt") as lines:
        name = str(path)
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                yield f"{name}, line {number}", line
