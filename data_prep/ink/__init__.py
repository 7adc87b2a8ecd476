"""Readers for drawings that are stored as strokes, one module per file format."""

from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from sgg.data_prep.errors import InputError
from sgg.data_prep.streams import File

if TYPE_CHECKING:  # lazy: every dataset calls `is_ink_name`, but few render strokes
    from sgg.data_prep.ink.strokes import Ink

ErrorHandler = Callable[[InputError], None] | None
READERS = {".ndjson": "quickdraw", ".bin": "quickdraw", ".svg": "svg", ".inkml": "inkml"}


def get_extension(name: str) -> str:
    """Return the lower-case extension of the file `name`, ignoring a final `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def get_stem(name: str) -> str:
    """Return the file `name` without its extension and a final `.gz`."""
    return Path(name[:-3] if name.lower().endswith(".gz") else name).stem


def is_ink_name(name: str) -> bool:
    return get_extension(name) in READERS


def read_ink(path: File, on_error: ErrorHandler = None) -> Iterator["Ink"]:
    """Yield the drawings of `path`, which may be gzipped.

    If `on_error` is provided, it receives the error of each invalid ndjson line, and reading
    continues with the next line.
    """
    if (extension := get_extension(path.name)) not in READERS:
        raise InputError(
            f"{path} is not ink: expected one of the extensions {', '.join(READERS)}, optionally "
            "followed by .gz."
        )
    reader = import_module(f"sgg.data_prep.ink.{READERS[extension]}")
    if extension == ".ndjson":
        return reader.read_ndjson(path, on_error)
    if extension == ".bin":
        return reader.read_binary(path, get_stem(path.name))
    return reader.read_drawings(path)


def read_single_drawing(path: File) -> "Ink":
    """Return the drawing of `path`. Raise `InputError` unless there is exactly one."""
    drawings = list(islice(read_ink(path), 2))
    if len(drawings) != 1:
        raise InputError(f"{path} must contain one drawing. Save each drawing in a separate file.")
    return drawings[0]
