"""Opening plain, gzipped and zipped files, with limits on decompression and on line length."""

import gzip
import io
import zipfile
from pathlib import Path
from typing import IO, Any, Literal, TextIO

from sgg.data_prep.errors import InputError

File = Path | zipfile.Path
MAX_LINE_BYTES = 512 * 1024**2  # fits 50 predicate scores for every pair of 500 boxes
MAX_COMPRESSION_RATIO = 250
MAX_UNCHECKED_BYTES = 64 * 1024**2  # smaller content may have any compression ratio


def check_compression_ratio(source: object, content_bytes: int, compressed_bytes: int) -> None:
    """Raise `InputError` if `source` decompresses to far more than any real data does."""
    if content_bytes > max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"{source} decompresses to over {MAX_UNCHECKED_BYTES // 1024**2} MB at a ratio above "
            f"the limit of {MAX_COMPRESSION_RATIO} to 1. If it is the right file, decompress it."
        )


class _CheckedReader(io.RawIOBase):
    """A view of `stream` whose `read_chunk` raises `InputError` when a limit is exceeded."""

    def __init__(self, path: File, stream: IO[bytes]) -> None:
        self._path, self._stream = path, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self.read_chunk(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def read_chunk(self, size: int) -> bytes:
        raise NotImplementedError

    def close(self) -> None:
        self._stream.close()
        super().close()


class _GzipReader(_CheckedReader):
    def __init__(self, path: File, stream: IO[bytes]) -> None:
        super().__init__(path, stream)
        self._content, self._content_bytes = gzip.GzipFile(fileobj=stream, mode="rb"), 0

    def read_chunk(self, size: int) -> bytes:
        chunk = self._content.read1(size)
        self._content_bytes += len(chunk)
        check_compression_ratio(self._path, self._content_bytes, self._stream.tell())
        return chunk


class _LineReader(_CheckedReader):
    _line_bytes = 0

    def read_chunk(self, size: int) -> bytes:
        chunk = self._stream.read(size)
        line_end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        self._line_bytes = len(chunk) + (self._line_bytes if line_end < 0 else -line_end - 1)
        if self._line_bytes > MAX_LINE_BYTES:
            raise InputError(
                f"{self._path} has a line above the limit of {MAX_LINE_BYTES // 1024**2} MB. "
                "Write one record on each line, or use HDF5 for large predictions."
            )
        return chunk


def open_bytes(path: File) -> IO[bytes]:
    """Open `path` for reading, through gzip if its name ends in `.gz`."""
    if isinstance(path, zipfile.Path) and path.exists():
        member = path.root.getinfo(path.at)
        check_compression_ratio(path, member.file_size, member.compress_size)
    stream = path.open("rb")
    return io.BufferedReader(_GzipReader(path, stream)) if path.suffix.lower() == ".gz" else stream


def open_text(path: File, mode: Literal["rt", "wt"]) -> TextIO:
    """Open UTF-8 text, through gzip if the name of `path` ends in `.gz`."""
    if mode == "rt":
        return io.TextIOWrapper(io.BufferedReader(_LineReader(path, open_bytes(path))), "utf-8-sig")
    assert isinstance(path, Path)
    if path.suffix.lower() == ".gz":
        return gzip.open(path, mode, encoding="utf-8")
    return path.open("w", encoding="utf-8")
