"""`sgg predict`: resumable prediction from image files and directories to one JSON Lines file."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import compute_file_digest, sanitize_file_name, write_atomically
from sgg.data_prep.images import is_image_name
from sgg.data_prep.importers.source import is_hidden
from sgg.data_prep.ink import is_ink_name
from sgg.data_prep.task import Task
from sgg.inference.image_predictor import ImagePredictor
from sgg.utils.logging import logger, track_progress

Record = dict[str, Any]
DRAWING_NAME = re.compile(r".*-[0-9a-f]{8}\.graph\.png")
UNSUPPORTED_EXTENSIONS = (".heic", ".heif", ".dng", ".cr2", ".nef", ".arw")  # reported as skipped


def _iterate_files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield `path`, or the files below it. Links are followed, and no directory is read twice."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(child for child in path.iterdir() if not is_hidden(child.name)):
            yield from _iterate_files(child, visited)


def _is_input_image(name: str) -> bool:
    is_image = is_image_name(name) or name.lower().endswith(UNSUPPORTED_EXTENSIONS)
    return is_image and not DRAWING_NAME.fullmatch(name)


def find_input_files(sources: Sequence[Path], *, ink: bool) -> list[Path]:
    """Return unique absolute paths of images or ink, without hidden files and `--draw` output."""
    is_input = is_ink_name if ink else _is_input_image
    files = (path for source in sources for path in _iterate_files(source, set()))
    if paths := {path.parent.resolve() / path.name: None for path in files if is_input(path.name)}:
        return list(paths)
    expected = "ink, such as .inkml" if ink else "image, such as .jpg or .png"
    raise InputError(f"There is no {expected}, in {', '.join(map(str, sources))}.")


@dataclass
class FilePredictionJob:
    """Appends each record to a journal next to `out`, and writes `out` once all are complete."""

    sources: Sequence[Path]
    out: Path
    draw_directory: Path | None = None
    dot_directory: Path | None = None
    top: int | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.out.suffix.lower() != ".jsonl" or self.out.is_dir():
            raise InputError(f"--out {self.out} must name a .jsonl file.")
        for source in (source for source in self.sources if not source.exists()):
            raise InputError(f"{source} does not exist. Check the path.")
        self._journal_path = self.out.with_name(f".{self.out.name}.unfinished")

    def run(self, model: ImagePredictor) -> None:
        """Predict the files that are new or changed since `out` or its journal was written."""
        model.check_task(Task.SGDET)
        paths = find_input_files(self.sources, ink=model.reads_ink)
        self.out.parent.mkdir(parents=True, exist_ok=True)
        lock_path = self._journal_path.with_suffix(".lock")
        try:
            lock = FileLock(lock_path, timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another process is predicting into {self.out}.") from None
        try:
            with lock:
                self._producer = f"{model.fingerprint}, top {self.top or 'auto'}"
                self._records = {record["id"]: record for record in self._read_records()}
                self._write_records(model, paths)
        except KeyboardInterrupt:
            logger.info("Interrupted. Run the same command to resume.")
            raise
        finally:
            lock_path.unlink(missing_ok=True)

    def _read_records(self) -> Iterator[Record]:
        """Yield the records of `out` and of the journal, also of files outside `sources`."""
        for file in filter(Path.exists, (self.out, self._journal_path)):
            lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
            records = [_decode_record(line, self._producer) for line in lines if line.strip()]
            if file == self.out and not (all(records) or self.overwrite):
                raise InputError(
                    f"{self.out} contains something other than this model's graphs with this "
                    "--top. Choose another --out, or pass --overwrite."
                )
            yield from filter(None, records)

    def _write_records(self, model: ImagePredictor, paths: list[Path]) -> None:
        records, counts = self._records, {"predicted": 0, "reused": 0, "skipped": 0}
        chunks = (paths[i : i + model.chunk_size] for i in range(0, len(paths), model.chunk_size))
        updates = (record for chunk in chunks for record in self._process_chunk(model, chunk))
        with self._journal_path.open("ab", buffering=0) as journal:
            progress = track_progress(updates, len(paths), "Predicting")
            for path, record in zip(paths, progress, strict=True):
                if record is None:
                    records.pop(self._get_image_id(path), None)
                    counts["skipped"] += 1
                elif record == records.get(record["id"]):
                    counts["reused"] += 1
                else:
                    records[record["id"]] = record
                    journal.write(b"\n" + msgspec.json.encode(record))  # may follow a partial line
                    counts["predicted"] += 1
        if records or self.out.exists():
            with write_atomically(self.out) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(msgspec.json.encode(record) + b"\n" for record in records.values())
        self._journal_path.unlink()
        if counts["skipped"] == len(paths):
            raise InputError(f"None of the {len(paths):,} images could be read.")
        drawings = f", and drawings in {self.draw_directory}" if self.draw_directory else ""
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
        logger.info(f"Wrote {self.out}{drawings}. Images: {summary}.")

    def _process_chunk(self, model: ImagePredictor, paths: list[Path]) -> Iterator[Record | None]:
        """Yield each file's record, or None if it is unreadable. A failed chunk is bisected."""
        try:
            yield from self._build_records(model, paths)
        except InputError as error:
            if middle := len(paths) // 2:
                yield from self._process_chunk(model, paths[:middle])
                yield from self._process_chunk(model, paths[middle:])
            else:
                logger.warning(f"Skipped. {error}")
                yield None

    def _build_records(self, model: ImagePredictor, paths: list[Path]) -> list[Record]:
        """Reuse a stored record if its digest matches and its drawings exist. Predict the rest."""
        records, pending = dict[Path, Record](), dict[Path, dict[str, Path]]()
        outputs = {"drawing": (self.draw_directory, "png"), "dot": (self.dot_directory, "dot")}
        for path in paths:
            digest, image_id = _compute_digest(path), self._get_image_id(path)
            stem = _compute_output_stem(path, self._producer + digest)
            files = {key: root / f"{stem}.{ext}" for key, (root, ext) in outputs.items() if root}
            stored = self._records.get(image_id, {})
            if stored.get("photo_digest") != digest or not all(map(Path.exists, files.values())):
                stored, pending[path] = {}, files
            records[path] = stored | {"id": image_id, "image": _format_path(path)}
            records[path] |= {"made_by": self._producer, "photo_digest": digest}
            records[path] |= {key: _format_path(file.resolve()) for key, file in files.items()}
        for (path, files), graph in zip(pending.items(), model.predict([*pending]), strict=True):
            for key, file in files.items():
                with write_atomically(file) as temporary_path:
                    if key == "dot":
                        temporary_path.write_text(graph.to_dot(self.top), "utf-8")
                    else:
                        graph.draw(self.top).save(temporary_path, compress_level=1)
            records[path] = graph.to_dict(self.top) | records[path]
        return list(records.values())

    def _get_image_id(self, path: Path) -> str:
        return _format_path(os.path.relpath(path, self.out.resolve().parent))


def _decode_record(line: bytes, producer: str) -> Record:
    """Return the record, or an empty one if `line` is invalid or from another `producer`."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        record = msgspec.json.decode(line, type=Record)
        if record.get("made_by") == producer and isinstance(record.get("id"), str):
            return record
    return {}


def _compute_digest(path: Path) -> str:
    try:
        return compute_file_digest(path)[:16]
    except OSError as error:
        raise InputError(f"The image {path} cannot be read: {error.strerror}.") from None


def _format_path(path: str | Path) -> str:
    return Path(path).as_posix().encode(errors="backslashreplace").decode()


def _compute_output_stem(image_path: Path, content_key: str) -> str:
    """Return a stem that is unique to both arguments, so that no other drawing is overwritten."""
    digest = hashlib.sha256(bytes(image_path) + content_key.encode()).hexdigest()[:8]
    return f"{sanitize_file_name(image_path.stem, 50)}-{digest}.graph"
