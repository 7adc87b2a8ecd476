"""Quick, Draw! readers: raw or simplified ndjson, and the binary format."""

import struct
from collections.abc import Callable, Iterator
from itertools import count

import msgspec
import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import decode_record, read_lines, translate_read_errors
from sgg.data_prep.ink.strokes import Ink, Symbol
from sgg.data_prep.streams import File, open_bytes

HEADER, POINT_COUNT = struct.Struct("<Q2sbIH"), struct.Struct("<H")
BINARY_PREFIX = "full_binary_"  # added to the file name by a browser download


class _Symbol(msgspec.Struct):
    label: str
    strokes: list[int]


class _Record(msgspec.Struct):
    drawing: list[list[list[float]]]  # per stroke: xs, ys, and optionally timestamps
    word: str | None = None
    key_id: str | int | None = None
    id: str | int | None = None
    writer: str | int | None = None
    symbols: list[_Symbol] = []


def read_ndjson(path: File, on_error: Callable[[InputError], None] | None) -> Iterator[Ink]:
    """Yield one drawing per line. Pass an invalid line's error to `on_error`, or raise it."""
    for index, (context, text) in enumerate(read_lines(path)):
        try:
            yield _to_ink(decode_record(text.encode(), _Record, context), index, context)
        except InputError as error:
            if on_error is None:
                raise
            on_error(error)


def _to_ink(record: _Record, record_index: int, context: str) -> Ink:
    for index, stroke in enumerate(record.drawing):
        if len(stroke) not in (2, 3) or len(stroke[0]) != len(stroke[1]):
            raise InputError(f"{context}: stroke {index} must be [xs, ys], of equal lengths.")
    return Ink(
        [np.array(stroke[:2], np.float32).T for stroke in record.drawing],
        context,
        str(next(key for key in (record.key_id, record.id, record_index) if key is not None)),
        record.word,
        None if record.writer is None else str(record.writer),
        [Symbol(symbol.label, tuple(sorted({*symbol.strokes}))) for symbol in record.symbols],
    )


def read_binary(path: File, stem: str) -> Iterator[Ink]:
    """Yield the drawings of a .bin file, whose `stem` is their class name."""
    drawing_numbers = count(1)
    with translate_read_errors(path), open_bytes(path) as file:
        while header := file.read(HEADER.size):
            context, strokes = f"{path}, drawing {next(drawing_numbers)}", []
            try:
                key, *_, stroke_count = HEADER.unpack(header)
                for _ in range(stroke_count):
                    (point_count,) = POINT_COUNT.unpack(file.read(POINT_COUNT.size))
                    coordinates = np.frombuffer(file.read(2 * point_count), np.uint8)
                    strokes.append(coordinates.reshape(2, point_count).T)
            except (struct.error, ValueError):
                raise InputError(
                    f"{context} is truncated, or not in Quick, Draw!'s format. Download it again."
                ) from None
            yield Ink(strokes, context, str(key), stem.removeprefix(BINARY_PREFIX))
