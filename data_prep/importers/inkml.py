"""Flowcharts in InkML. Symbols are the objects, and each InkML file serves as the image file."""

import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import read_lines
from sgg.data_prep.importers.builder import DatasetBuilder
from sgg.data_prep.importers.source import SPLIT_PATTERNS, SourceFile
from sgg.data_prep.ink import get_extension, get_stem, is_ink_name, read_single_drawing

REQUIRED_FILES = ".inkml or .inkml.gz files with symbols as traceGroups, and optional split lists."


class PublishedSplits:
    """Splits from lists such as `listInkML_Train.txt`, or else from directories like `Training`."""

    def __init__(self, list_files: Iterable[SourceFile]) -> None:
        self._splits: dict[tuple[str, ...], str] = {}
        for file, _ in list_files:
            if not (split := SourceFile(file, file.name.lower()).split):
                continue
            for context, line in read_lines(file):
                if self._splits.setdefault(_parse_path(line), split) != split:
                    raise InputError(f"{context}: {line.strip()} is in two splits. Keep it in one.")

    def get_split(self, path: str) -> str | None:
        """Return the split of the drawing at the relative `path`, or None."""
        parts = _parse_path(path)
        listed = (self._splits.get(parts[start:]) for start in range(len(parts)))
        # "train" is also a class name, so the class directory of an image or SVG is ignored.
        names = parts[: -1 if is_ink_name(path) and get_extension(path) != ".svg" else -2]
        inferred = (s for s in SPLIT_PATTERNS for n in names if re.fullmatch(SPLIT_PATTERNS[s], n))
        return next(filter(None, chain(listed, inferred)), None)


def _parse_path(path: str) -> tuple[str, ...]:
    """Return the lower-case directory names and stem of `path`."""
    *directories, name = path.strip().lower().replace("\\", "/").removeprefix("./").split("/")
    return *directories, get_stem(name)


def read_dataset(builder: DatasetBuilder) -> Dataset:
    source = builder.source
    if not (files := source.find_all(r".*\.inkml(\.gz)?")):
        raise source.make_missing_error("an .inkml file")
    if builder.options.images:
        raise InputError("InkML drawings are rendered from their strokes. Omit --images.")
    published = PublishedSplits(source.find_companions(r".*\.txt"))
    broken_link_files: list[Path] = []  # one entry per broken link
    for file, relative_path in files:
        if not isinstance(file, Path):
            raise InputError(f"{file} is inside a zip. Unpack it, since models read the strokes.")
        with builder.problems.collect_file_error():
            ink = read_single_drawing(file)
            broken_link_files += [file] * ink.broken_link_count
            builder.add_image(
                published.get_split(relative_path) or "train",
                file,
                get_stem(file.name),
                [value for symbol in ink.symbols for value in ink.get_symbol_box(symbol)],
                [symbol.label for symbol in ink.symbols],
                ink.relations,
                size=ink.size,
                image_path=str(file.resolve()),
                tags={"writer": ink.writer} if ink.writer else None,
                context=str(file),
            )
    if broken_link_files:
        builder.notes.append(
            f"{len(broken_link_files):,} relations are omitted, as they reference a symbol with no "
            f"stroke. The first is in {broken_link_files[0].name}."
        )
    return builder.build_dataset()
