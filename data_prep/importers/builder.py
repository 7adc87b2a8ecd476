"""Incremental construction of a `Dataset` from annotations that refer to classes by name."""

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from sgg.data_prep.dataset import SPLITS, Dataset, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File
from sgg.data_prep.images import is_image_name, read_image_size
from sgg.data_prep.importers.image_index import ImageFinder
from sgg.data_prep.importers.source import Source, SourceFile
from sgg.data_prep.normalised_boxes import are_boxes_normalised
from sgg.data_prep.validation.annotations import find_validation_errors
from sgg.data_prep.validation.problems import Problems
from sgg.data_prep.vocabulary import (
    Vocabulary,
    find_spelling_conflicts,
    format_unknown_name,
    get_names,
    is_blank,
)

NORMALISED_SIZE = 1024  # assumed for an image with normalised boxes and no known size
MAX_UNREAD_NOTES = 20
NAME_PROBLEMS = "Names spelled two ways, or empty"
ClassSelection = Path | int | None  # a file of class names, or a count of the most frequent


@dataclass(frozen=True)
class ImportOptions:
    """The options of `sgg data import`."""

    images: Path | None = None
    objects: ClassSelection = None
    predicates: ClassSelection = None
    relations: Path | None = None  # coco only
    merge: bool = True  # vg-raw only


class NameIndexer(dict[str, int]):
    """Assigns the next index to a name on its first lookup, and records `context` at that time."""

    def __init__(self) -> None:
        self.context = ""
        self.first_contexts: dict[str, str] = {}

    def __missing__(self, name: str) -> int:
        self[name] = index = len(self)
        self.first_contexts[name] = self.context
        return index


@dataclass
class _SplitColumns:
    file: str = ""
    ids: list[str] = field(default_factory=list)
    image_paths: list[str] = field(default_factory=list)
    tags: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Per image: width, height, end offset of its boxes, end offset of its relations, raw_pixels.
    images: "array[int]" = field(default_factory=lambda: array("q"))
    boxes: "array[float]" = field(default_factory=lambda: array("f"))
    labels: "array[int]" = field(default_factory=lambda: array("q"))
    relations: "array[int]" = field(default_factory=lambda: array("q"))

    def to_split(self, label_map: np.ndarray, predicate_map: np.ndarray) -> Split:
        """Build the split. The maps convert `NameIndexer` indices to vocabulary indices."""
        images = np.array(self.images).reshape(-1, 5)
        relations = np.array(self.relations).reshape(-1, 3)
        relations[:, 2] = predicate_map[relations[:, 2]]
        return Split(
            ids=self.ids,
            image_paths=self.image_paths,
            sizes=images[:, :2].copy(),
            box_offsets=np.insert(images[:, 2], 0, 0),
            boxes=np.array(self.boxes).reshape(-1, 4),
            labels=label_map[np.array(self.labels)],
            relation_offsets=np.insert(images[:, 3], 0, 0),
            relations=relations,
            raw_pixels=images[:, 4].astype(bool),
            tags={key: list(map(tag.get, range(len(images)))) for key, tag in self.tags.items()},
        )


class DatasetBuilder:
    """Collects images from an importer, and adds validation errors to `problems`."""

    def __init__(self, source: Source, options: ImportOptions, problems: Problems) -> None:
        self.source, self.options, self.problems = source, options, problems
        is_shared = not (options.images or source.path.is_dir())
        self.image_finder = ImageFinder(options.images or source.directory, shared=is_shared)
        self.notes: list[str] = []
        self._splits: dict[str, _SplitColumns] = defaultdict(_SplitColumns)
        self._labels, self._predicates = NameIndexer(), NameIndexer()
        self._assumed_sizes: Counter[str] = Counter()
        self._resolve_path = cache(Path.resolve)

    def add_image(
        self,
        split: str,
        file: File,
        id: str,
        boxes: Sequence[float],
        labels: Iterable[str],
        relations: Iterable[tuple[int, int, str]],
        *,
        size: tuple[float, float] | None = None,
        image_path: str = "",
        normalised: bool = False,
        raw_pixels: bool = False,
        tags: Mapping[str, Any] | None = None,
        context: str | None = None,
    ) -> None:
        """Append the image `id`, which is annotated in `file`, to `split`.

        Args:
            boxes: Flattened x1, y1, x2, y2 in pixels, or from 0 to 1 if `normalised`.
            labels: The class name of each box.
            relations: The subject's box index, the object's box index and the predicate name.
            size: Width and height. Inferred from `image_path` or `boxes` if None.
            raw_pixels: Whether `boxes` ignore the image's EXIF orientation.
            tags: Additional per-image metadata.
            context: The location of the record, for error messages.
        """
        context = self._labels.context = self._predicates.context = context or f"{file}, image {id}"
        predicates, raw_pixels = self._predicates, raw_pixels and bool(image_path)
        if size is None:
            if not image_path and are_boxes_normalised(boxes):
                normalised = True
            size = self.infer_size(image_path, boxes, normalised, raw_pixels)
        if normalised:
            boxes = [value * size[index % 2] for index, value in enumerate(boxes)]
        try:
            triplets = array("q", [n for s, o, name in relations for n in (s, o, predicates[name])])
            rounded_size = array("q", map(round, size))
        except (OverflowError, ValueError):
            raise InputError(f"{context}: a size or a box index is too large.") from None

        columns = self._splits[split]
        for key, value in tags.items() if tags else ():
            columns.tags[key][len(columns.ids)] = value
        columns.file = columns.file or str(file)
        columns.ids.append(id)
        columns.image_paths.append(image_path)
        columns.boxes.extend(boxes)
        columns.labels.extend(map(self._labels.__getitem__, labels))
        columns.relations.extend(triplets)
        end_offsets = len(columns.labels), len(columns.relations) // 3
        columns.images.extend((*rounded_size, *end_offsets, raw_pixels))

    def report_unread(self, files: Sequence[SourceFile], advice: str) -> None:
        """Warn that `files` are not read, and append `advice` to each warning."""
        self.source.mark_selected(match.file for match in files)
        messages = [f"{match.file} is not read. {advice}" for match in files]
        for message in messages:
            self.problems.warn("Files that are not read", message)
        self.notes += messages[:MAX_UNREAD_NOTES]
        if (remaining_count := len(messages) - MAX_UNREAD_NOTES) > 0:
            self.notes.append(
                f"{remaining_count:,} more files are not read. `sgg data check --all` on the "
                "source lists them."
            )

    def _report_unselected_files(self) -> None:
        options = self.options.relations, self.options.objects, self.options.predicates
        self.source.mark_selected(option for option in options if isinstance(option, Path))
        self.report_unread(
            self.source.list_unselected(),
            "If it is part of the dataset, merge it into the file of its split, or move it beside "
            "that file and name it for a missing split.",
        )

    def _report_blank_names(self, vocabulary: Vocabulary) -> None:
        for category, names, indexer in (
            ("label", vocabulary.objects, self._labels),
            ("predicate", vocabulary.predicates, self._predicates),
        ):
            for name in filter(is_blank, names):
                context = indexer.first_contexts.get(name, self.source.path)
                message = f"{context}: a {category} is empty ({name!r}). Name it, or remove it."
                self.problems.add(NAME_PROBLEMS, message)

    def register_predicate(self, predicate: str, context: str) -> None:
        """Record the error `context` of a predicate that is not in its image's annotation file."""
        self._predicates.context = context
        self._predicates[predicate]

    def find_image(self, name: str | None, file: File, split: str) -> str:
        """Return the path of the image `name`, or "" if it is missing.

        `name` is resolved against `--images` or the directory of `file`, and otherwise searched.
        """
        if not name:
            return ""
        root = file.parent if isinstance(file, Path) else self.image_finder.root
        directory = self._resolve_path(self.options.images or root)
        path = os.path.normpath(directory / name.replace("\\", "/"))
        # Unlike Path.is_file, this does not raise for a name that is too long.
        if is_image_name(path) and os.path.isfile(path):
            return path
        return self.image_finder.find(name, split)

    def infer_size(
        self, image_path: str, boxes: Sequence[float], normalised: bool, raw_pixels: bool
    ) -> tuple[int, int]:
        """Return the width and height of `image_path`, or else a size that contains `boxes`."""
        if image_path:
            return read_image_size(Path(image_path), raw_pixels=raw_pixels)
        if normalised:
            size = NORMALISED_SIZE
            self._assumed_sizes[f"{size}x{size}, as their boxes are normalised"] += 1
            return size, size
        self._assumed_sizes["the extent of their boxes"] += 1
        width, height = (ceil(min(max([1, *boxes[column::4]]), 2**31)) for column in (2, 3))
        return width, height

    def _index_classes(
        self, category: str, indexer: NameIndexer, names: Sequence[str] | None, check_spelling: bool
    ) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the class names, and the vocabulary index of each name in `indexer`."""
        if names is None and check_spelling:
            for message in find_spelling_conflicts(indexer.first_contexts):
                self.problems.add(NAME_PROBLEMS, message)
        name_counts = Counter(sorted(indexer) if names is None else names)
        self.notes += [
            f"The {category} {name!r} is listed {count} times. It is one class, at its first index."
            for name, count in name_counts.items()
            if count > 1
        ]
        indices = {name: index for index, name in enumerate(name_counts)}
        for name, context in indexer.first_contexts.items():
            if name not in indices:
                message = format_unknown_name(name, category, indices, context)
                self.problems.add("Unknown classes", message)
        index_map = np.array([indices.setdefault(name, len(indices)) for name in indexer], np.int64)
        return tuple(indices), index_map

    def build_dataset(
        self,
        objects: Sequence[str] | None = None,
        predicates: Sequence[str] | None = None,
        *,
        check_spelling: bool = True,
    ) -> Dataset:
        """Return the dataset of the added images.

        `objects` and `predicates` default to the sorted names in the annotations, in which
        `check_spelling` reports names that differ only in case, spacing or punctuation.
        """
        objects, label_map = self._index_classes("label", self._labels, objects, check_spelling)
        predicates, predicate_map = self._index_classes(
            "predicate", self._predicates, predicates, check_spelling
        )
        splits = {
            name: (columns.file, columns.to_split(label_map, predicate_map))
            for name in SPLITS
            if (columns := self._splits.get(name))
        }
        return self.assemble_dataset(Vocabulary(objects, predicates), splits)

    def assemble_dataset(
        self, vocabulary: Vocabulary, splits: dict[str, tuple[str, Split]]
    ) -> Dataset:
        """Validate `splits`, each paired with its annotation file, and return their dataset."""
        for file, split in splits.values():
            self.problems.extend(find_validation_errors(split, vocabulary, file))
        self._report_blank_names(vocabulary)
        if not (self.problems.errors or any(len(split) for _, split in splits.values())):
            raise InputError(f"{self.source.path} is empty: its files list no image.")
        self.notes += [
            f"{count:,} images have no stated size and no image file: their size is {size}."
            for size, count in self._assumed_sizes.items()
        ]
        if self.source.image_archive and not self.options.images:
            self.notes.append(
                f"Images inside {self.source.image_archive} are not used. Unpack them, and pass "
                "their directory with --images."
            )
        self._report_unselected_files()
        splits_by_name = {name: split for name, (_, split) in splits.items()}
        dataset = Dataset(self.source.path.resolve().name, vocabulary, splits_by_name, self.notes)
        dataset.files = {name: file for name, (file, _) in splits.items()}
        return dataset


def resolve_predicates(
    triplets: Sequence[tuple[int, int, int]], names: Sequence[str], context: str
) -> list[tuple[int, int, str]]:
    """Replace the predicate index of each (subject, object, predicate) by its entry in `names`."""
    predicates = get_names((triplet[2] for triplet in triplets), names, "predicate", context)
    return [(s, o, name) for (s, o, _), name in zip(triplets, predicates, strict=True)]


def deduplicate_objects(
    endpoints: Sequence[tuple[Any, ...]],
) -> tuple[list[float], list[Any], list[int]]:
    """Return the flattened boxes and labels of the distinct `endpoints`, and each one's box index.

    An endpoint is the x1, y1, x2, y2 and label of a relation's subject or object. The objects are
    sorted, because the order of the relations would leak the ground-truth pairs.
    """
    indices = {endpoint: index for index, endpoint in enumerate(sorted(set(endpoints)))}
    boxes = [value for endpoint in indices for value in endpoint[:4]]
    return boxes, [endpoint[4] for endpoint in indices], [indices[key] for key in endpoints]
