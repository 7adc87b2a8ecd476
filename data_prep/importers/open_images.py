"""Open Images: the V6 JSON of PySGG and SGTR, or Google's CSV files."""

import re
from array import array
from collections import defaultdict

import msgspec

from sgg.data_prep.dataset import Dataset, ImportStep
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, decode_record, read_json
from sgg.data_prep.importers.builder import (
    DatasetBuilder,
    NameIndexer,
    deduplicate_objects,
    resolve_predicates,
)
from sgg.data_prep.importers.spreadsheet import read_rows
from sgg.data_prep.vocabulary import get_names

REQUIRED_FILES = (
    "vrd-train-anno.json (or val, test) with categories_dict.json, which PySGG publishes; or "
    "Google's relationship files (oidv6-train-annotations-vrd.csv, ...) with its class "
    "descriptions (class-descriptions-boxable.csv)."
)
CORNERS = [f"{corner}{suffix}" for suffix in "12" for corner in ("XMin", "YMin", "XMax", "YMax")]
COLUMNS = {name: name.lower() for name in ("ImageID", "LabelName1", "LabelName2", *CORNERS)}
COLUMNS["RelationshipLabel"] = "relationshiplabel|relationlabel"
ATTRIBUTE_PREDICATE = "is"
ROW_LENGTH = 11  # values stored per CSV row: two boxes, each with its label, and the predicate
METADATA_PATTERN = r".*(description|relationship-triplets|classes-vrd).*\.csv"


def read_dataset(builder: DatasetBuilder) -> Dataset:
    source = builder.source
    files = source.find_splits(r"vrd-\w+-anno\.json")
    if any(file.name.lower().endswith(".json") for file in files.values()):
        return _read_json(builder, files)
    pattern = r"(?!.*(class|descr|triplet|bbox|label)).*(vrd|relationships).*\.csv"
    return _read_csv(builder, source.find_splits(pattern))


class _Categories(msgspec.Struct):
    obj: list[str]
    rel: list[str]


class _Image(msgspec.Struct, gc=False):
    img_fn: str
    img_size: tuple[int, int]
    bbox: list[tuple[float, float, float, float]]
    det_labels: list[int]
    rel: list[tuple[int, int, int]]


def _read_json(builder: DatasetBuilder, files: dict[str, File]) -> Dataset:
    (class_file,) = builder.source.require_files({}, "categories_dict.json")
    names = read_json(class_file, _Categories, "Open Images' categories")
    for split, file in files.items():
        with builder.problems.collect_file_error():
            entries = read_json(file, list[msgspec.Raw], "a list of Open Images annotations")
            for index, text in enumerate(entries):
                with builder.problems.collect_record_error():
                    image = decode_record(text, _Image, context := f"{file}, entry {index}")
                    if len(image.bbox) != len(image.det_labels):
                        raise InputError(f"{context}: det_labels and bbox differ in length.")
                    limits = [size - 1 for size in image.img_size] * 2  # clip as PySGG does
                    values = (pair for box in image.bbox for pair in zip(box, limits, strict=True))
                    builder.add_image(
                        split,
                        file,
                        image.img_fn,
                        [min(max(value, 0), limit) for value, limit in values],
                        get_names(image.det_labels, names.obj, "label", context),
                        resolve_predicates(image.rel, names.rel, context),
                        size=image.img_size,
                        image_path=builder.image_finder.find(image.img_fn, split),
                        raw_pixels=True,
                    )
    _report_metadata_files(builder)
    return builder.build_dataset(names.obj, names.rel)


def _report_metadata_files(builder: DatasetBuilder) -> None:
    advice = "It lists names rather than annotations, and the import does not need it."
    builder.report_unread(builder.source.list_unselected(METADATA_PATTERN), advice)


def _read_csv(builder: DatasetBuilder, files: dict[str, File]) -> Dataset:
    source = builder.source
    patterns = (r".*classes-vrd\.csv", r".*boxable\.csv", r".*class-descriptions.*\.csv")
    class_file = next(filter(None, map(source.find_companion, patterns)), None)
    source.require_files({"a relationship file": files, "the class descriptions": class_file})
    assert class_file
    columns = {"LabelName": "labelname", "DisplayName": "displayname"}
    rows = read_rows(class_file, columns, builder.problems, row_pattern="/[^\0]+\0[^\0]+")
    class_names = {code: name for _, (code, name) in rows}

    names, attribute_count, relation_count = NameIndexer(), 0, 0
    for split, file in files.items():
        images: dict[str, array[float]] = defaultdict(lambda: array("d"))
        with builder.problems.collect_file_error():
            rows = read_rows(file, COLUMNS, builder.problems)
            for context, (id, subject, object, *corners, predicate) in rows:
                values = images[id]
                if predicate.lower() == ATTRIBUTE_PREDICATE:
                    attribute_count += 1
                    continue
                try:
                    box = _parse_corners(id, corners, context)
                    labels = [names[class_names[code]] for code in (subject, object)]
                except KeyError as error:
                    message = f"{context}: {class_file} has no class {error}. Use a matching list."
                    builder.problems.add_record_error(InputError(message))
                except InputError as error:
                    builder.problems.add_record_error(error)
                else:
                    names.context = context
                    values.extend((*box[:4], labels[0], *box[4:], labels[1], names[predicate]))
        relation_count += _add_rows(builder, split, file, images, list(names))

    _report_metadata_files(builder)
    objects = None if len(class_names) > 1000 else sorted(set(class_names.values()))
    dataset = builder.build_dataset(objects)
    image_count, box_count, _ = dataset.counts
    dataset.steps += [
        ImportStep("As published", image_count, box_count, relation_count + attribute_count),
        ImportStep('Without attributes ("is")', image_count, box_count, relation_count),
    ]
    dataset.notes.append(f'{attribute_count:,} "is" rows are attributes, and are omitted.')
    return dataset


def _parse_corners(id: str, cells: list[str], context: str) -> list[float]:
    if "+" in id and re.fullmatch(r"[\d.,]+E\+\d+", id, re.IGNORECASE):
        raise InputError(f"{context}: the id {id} was converted to a number. Use Google's file.")
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        values = [-1.0]
    if not all(0 <= value <= 1 for value in values):
        raise InputError(f"{context}: the corners {' '.join(cells)} must be numbers from 0 to 1.")
    return values


def _add_rows(
    builder: DatasetBuilder,
    split: str,
    file: File,
    images: "dict[str, array[float]]",
    names: list[str],
) -> int:
    """Add `images`, each with `ROW_LENGTH` values per relation. Return the relation count."""
    for id, values in images.items():
        endpoints = [
            (*values[start : start + 4], names[int(values[start + 4])])
            for row_start in range(0, len(values), ROW_LENGTH)
            for start in (row_start, row_start + 5)
        ]
        boxes, labels, indices = deduplicate_objects(endpoints)
        predicates = [names[int(index)] for index in values[ROW_LENGTH - 1 :: ROW_LENGTH]]
        with builder.problems.collect_record_error():
            builder.add_image(
                split,
                file,
                id,
                boxes,
                labels,
                zip(indices[::2], indices[1::2], predicates, strict=True),
                image_path=builder.image_finder.find(id, split),
                normalised=True,
                raw_pixels=True,
            )
    return sum(map(len, images.values())) // ROW_LENGTH
