"""One COCO detection file, indexed so that relations from other files can be joined to it."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

import msgspec
import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, decode_record
from sgg.data_prep.validation.problems import Problems
from sgg.data_prep.vocabulary import is_blank

Id = int | float | str
ORIGINAL_ID_KEY = "sgg_id"  # the key under which `sgg data export` stores a non-integer id
BACKGROUND_NAMES = "background|bg|none|null|na|no(rel|relation|relationship|predicate)"


def normalise_id(id: Id) -> str:
    """Return `id` as a string, which is the same for 7, 7.0 and "7"."""
    return str(int(id)) if isinstance(id, float) and id.is_integer() else str(id).strip()


def is_background(name: str) -> bool:
    """Return whether `name`, as the first entry of a predicate list, stands for "no relation"."""
    letters = re.sub(r"[\W_]+", "", name).casefold()
    return is_blank(name) or bool(re.fullmatch(BACKGROUND_NAMES, letters))


class Category(msgspec.Struct, gc=False):
    id: Id
    name: str


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    id: Id | None = None


class Relation(msgspec.Struct, gc=False):
    image_id: Id
    subject_id: Id
    object_id: Id
    predicate_id: Id


class _ImageRecord(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    width: float | None = None
    height: float | None = None
    raw_pixels: bool = False


class Content(msgspec.Struct):
    images: list[msgspec.Raw] | None = None
    annotations: list[msgspec.Raw] | None = None
    categories: list[Category] | None = None
    rel_categories: list[Category | str] | None = None
    rel_annotations: list[msgspec.Raw] | None = None


@dataclass(slots=True)
class Image:
    """One image. `box_indices` maps annotation ids to box indices, or to None for duplicates."""

    record: _ImageRecord
    tags: dict[str, Any]
    boxes: list[float] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    box_indices: dict[str, int | None] = field(default_factory=dict)
    relations: list[tuple[int, int, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.record.file_name or normalise_id(self.record.id)

    @property
    def names(self) -> set[str]:
        """The lower-case names by which a CSV row may reference the image."""
        path = PurePosixPath((self.record.file_name or "").replace("\\", "/").lower())
        return {normalise_id(self.record.id).lower(), str(path), path.name, path.stem}

    def add_relation(self, subject: str, object: str, predicate: str, context: str) -> None:
        """Append a relation between the annotations with the ids `subject` and `object`."""
        pair = self.box_indices.get(subject), self.box_indices.get(object)
        if pair[0] is None or pair[1] is None:
            id = subject if pair[0] is None else object
            count = "several annotations" if id in self.box_indices else "no annotation"
            raise InputError(
                f"{context}: image {self.name} has {count} with the id {id}. Its ids are: "
                f"{', '.join(list(self.box_indices)[:12]) or 'none'}."
            )
        self.relations.append((pair[0], pair[1], predicate))


def index_categories(categories: list[Category], file: File) -> dict[str, str]:
    """Return the category names by id, sorted by id if all ids are integers."""
    names: dict[str, str] = {}
    for category in categories:
        if (
            names.setdefault(normalise_id(category.id), category.name.strip())
            != category.name.strip()
        ):
            raise InputError(f"{file}: two categories have the id {category.id}. Ids must differ.")
    is_numeric = all(id.removeprefix("-").isdecimal() for id in names)
    return {id: names[id] for id in sorted(names, key=Decimal)} if is_numeric else names


def _assign_predicate_ids(entries: list[Category | str], file: File) -> list[Category]:
    """Assign the id i + 1 to a string at index i, as SGG-Benchmark's loader does."""
    if entries and isinstance(entries[0], str) and is_background(entries[0]):
        raise InputError(
            f'{file}: "rel_categories" starts with {entries[0]!r}, so its ids could start at 0 or '
            'at 1. Write each entry as {"id": ..., "name": ...}.'
        )
    return [Category(id, e) if isinstance(e, str) else e for id, e in enumerate(entries, 1)]


class CocoFile:
    """The images and classes of `file`. Invalid records are added to `problems`."""

    def __init__(self, file: File, content: Content, problems: Problems) -> None:
        if content.categories is None or content.images is None or content.annotations is None:
            raise InputError(f'{file} needs "images", "annotations" and "categories".')
        self.file, self.images = file, dict[str, Image]()
        self.labels = index_categories(content.categories, file)
        predicates = _assign_predicate_ids(content.rel_categories or [], file)
        self.predicates = index_categories(predicates, file)
        for section, add_record in (
            ("images", self._add_image),
            ("annotations", self._add_annotation),
            ("rel_annotations", self._add_relation),
        ):
            for index, text in enumerate(getattr(content, section) or ()):
                try:
                    add_record(text, f"{file}, {section}[{index}]")
                except InputError as error:
                    problems.add_record_error(error)
        if self._has_corner_boxes():
            problems.add(
                "Impossible boxes",
                f"{file}: many boxes exceed their image, but all would fit as x1, y1, x2, y2. A "
                "COCO bbox is x, y, width, height: convert them.",
            )

    def _has_corner_boxes(self) -> bool:
        """Return whether the `bbox` values appear to be x1, y1, x2, y2."""
        images = [i for i in self.images.values() if i.record.width and i.record.height]
        boxes = np.array([value for image in images for value in image.boxes]).reshape(-1, 4)
        sizes = np.array([(i.record.width, i.record.height) for i in images], float).reshape(-1, 2)
        sizes = sizes.repeat([len(image.labels) for image in images], 0)
        starts, raw_sizes = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        outside_count = (boxes[:, 2:] > 1.1 * sizes).any(1).sum()
        fit_as_corners = ((starts <= raw_sizes) & (raw_sizes <= sizes + 2)).all()
        return outside_count > max(2, len(boxes) / 5) and bool(fit_as_corners)

    def get_image(self, id: Id, context: str) -> Image:
        if (image := self.images.get(normalise_id(id))) is None:
            raise InputError(f"{context}: {self.file.name} lists no image with the id {id}.")
        return image

    def _add_image(self, text: msgspec.Raw, context: str) -> None:
        record, fields = (
            decode_record(text, _ImageRecord, context),
            decode_record(text, dict[str, Any], context),
        )
        tags = {
            name: value
            for name, value in fields.items()
            if name not in _ImageRecord.__struct_fields__ and isinstance(value, str | int | float)
        }
        if normalise_id(record.id) in self.images:
            raise InputError(f"{context}: duplicate image id {record.id}. Ids must differ.")
        self.images[normalise_id(record.id)] = Image(record, tags)

    def _add_annotation(self, text: msgspec.Raw, context: str) -> None:
        annotation = decode_record(text, Annotation, context)
        image, (x, y, w, h) = self.get_image(annotation.image_id, context), annotation.bbox
        if (label := self.labels.get(normalise_id(annotation.category_id))) is None:
            raise InputError(f'{context}: "categories" has no id {annotation.category_id}. Add it.')
        if annotation.id is not None:
            id = normalise_id(annotation.id)
            image.box_indices[id] = None if id in image.box_indices else len(image.labels)
        image.boxes += (x, y, x + w, y + h)
        image.labels.append(label)

    def _add_relation(self, text: msgspec.Raw, context: str) -> None:
        relation = decode_record(text, Relation, context)
        if (predicate := self.predicates.get(normalise_id(relation.predicate_id))) is None:
            raise InputError(
                f'{context}: "rel_categories" has no id {relation.predicate_id}. Add it. The ids '
                "of a list of strings start at 1."
            )
        subject, object = normalise_id(relation.subject_id), normalise_id(relation.object_id)
        self.get_image(relation.image_id, context).add_relation(subject, object, predicate, context)
