"""COCO detection JSON, with relations inside it, in RelTR's `rel.json`, or in a CSV file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

import msgspec

from sgg.data_prep.dataset import SPLITS, Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, decode_record, read_json
from sgg.data_prep.importers.builder import DatasetBuilder, resolve_predicates
from sgg.data_prep.importers.coco_files import (
    ORIGINAL_ID_KEY,
    CocoFile,
    Content,
    Image,
    is_background,
    normalise_id,
)
from sgg.data_prep.importers.source import SourceFile, group_by_split
from sgg.data_prep.importers.spreadsheet import read_rows

REQUIRED_FILES = (
    "a COCO detection file for each split, as labelling tools export them (train.json, or "
    'train/_annotations.coco.json, ...), and relations: "rel_annotations" inside them, RelTR\'s '
    "rel.json, or a CSV file of image, subject id, predicate, object id."
)
COLUMNS = {
    "image": "imageid|image|filename|file|imagename|imagefile|photo",
    "subject id": "subjectid|subjectannotationid|subject|subjid|subj",
    "predicate": "predicate|predicatename|relation|relationship|predicateid",
    "object id": "objectid|objectannotationid|object|objid|obj",
}
NUMBER_PATTERN = r"\d+(?:[.,]0{1,2})?|\d{1,3}(?:[,.'\s]\d{3})+"
BACKGROUND = "__background__"


def read_dataset(builder: DatasetBuilder) -> Dataset:
    files = _read_detection_files(builder)
    coco_files: dict[str, CocoFile] = {}
    for split, (file, content) in files.items():
        with builder.problems.collect_file_error():
            coco_files[split] = CocoFile(file, content, builder.problems)
    predicates = [name for coco in coco_files.values() for name in coco.predicates.values()]

    tables = _find_relation_files(builder, [content for _, content in files.values()])
    if len(tables) > 1:
        group_by_split(tables)  # raises for two files of one split, which may be two versions
    for table in tables if len(coco_files) == len(files) else ():
        with builder.problems.collect_file_error():
            if table.relative_path.endswith(".json"):
                predicates = _join_rel_json(builder, table.file, coco_files)
            else:
                table_split = table.split if len(tables) > 1 else None
                targets = [coco for name, coco in coco_files.items() if table_split in (None, name)]
                _join_csv(builder, table.file, targets)
            builder.notes.append(f"Relations are from {table.file}.")

    for split, coco in coco_files.items():
        _add_images(builder, split, coco)
    images = [image for coco in coco_files.values() for image in coco.images.values()]
    labels = [name for coco in coco_files.values() for name in coco.labels.values()]
    return builder.build_dataset(
        _list_classes(labels, (label for image in images for label in image.labels)),
        _list_classes(predicates, (row[2] for image in images for row in image.relations)) or None,
    )


def _find_relation_files(builder: DatasetBuilder, contents: list[Content]) -> list[SourceFile]:
    """Return the rel.json or CSV files to join. There are none if `contents` embed relations."""
    source, path = builder.source, builder.options.relations
    if any(content.rel_annotations for content in contents):
        message = 'The COCO files contain "rel_annotations".'
        if path:
            raise InputError(f"{message} Remove them, or omit --relations {path}.")
        builder.report_unread(source.find_companions(r"rel\.json|.*rel.*\.[ct]sv"), message)
        return []
    if file := path or source.find_companion(r"rel\.json"):
        return [SourceFile(file, file.name.lower())]
    candidates = source.find_companions(r".*\.[ct]sv")
    tables = [t for t in candidates if t.split or "rel" in t.file.name.lower()] or candidates
    unread = [table for table in candidates if table not in tables]
    builder.report_unread(unread, 'If it contains relations, put "rel" or its split in its name.')
    if not (tables or any(content.rel_annotations == [] for content in contents)):
        raise source.make_missing_error("relations (pass their file with --relations)")
    return tables


def _list_classes(names: list[str], used: Iterable[str]) -> list[str]:
    """Return the distinct `names`, without `BACKGROUND` unless it is in `used`."""
    unused = {BACKGROUND}.difference(used)
    return [name for name in dict.fromkeys(names) if name not in unused]


def _read_detection_files(builder: DatasetBuilder) -> dict[str, tuple[File, Content]]:
    """Return the nearest COCO files by split, and deeper ones that name another split."""
    contents: dict[str, Content] = {}

    def load_if_coco(file: File) -> bool:
        keys = read_json(file, dict[str, msgspec.Raw] | list[msgspec.Raw], "JSON")  # type: ignore[arg-type]
        if isinstance(keys, dict) and keys.keys() & {"images", "annotations"}:
            text = msgspec.json.encode(keys)
            contents[str(file)] = decode_record(text, Content, f"{file} is not COCO JSON")
        return str(file) in contents

    files = builder.source.find_splits_by_content(r"(?!rel\.json).*\.json", load_if_coco)
    if not files:
        raise builder.source.make_missing_error('a COCO file, with "images" and "annotations"')
    return {split: (file, contents[str(file)]) for split, file in files.items()}


class _RelJson(msgspec.Struct):
    rel_categories: list[str]
    train: dict[str, list[tuple[int, int, int]]] = {}
    val: dict[str, list[tuple[int, int, int]]] = {}
    test: dict[str, list[tuple[int, int, int]]] = {}


def _join_rel_json(
    builder: DatasetBuilder, file: File, coco_files: dict[str, CocoFile]
) -> list[str]:
    """Add the relations of `file`: two indices into an image's annotations, and a predicate index.

    Return the predicate classes: `rel_categories` without a leading background entry.
    """
    content = read_json(file, _RelJson, "RelTR's rel.json")
    names = content.rel_categories
    builder.notes += [
        f"The {split} relations of {file} are not read: there is no COCO file for that split."
        for split in SPLITS
        if getattr(content, split) and split not in coco_files
    ]
    for split, coco in coco_files.items():
        if not getattr(content, split):
            builder.notes.append(f"{file} has no relations for the {split} split.")
        for id, rows in getattr(content, split).items():
            with builder.problems.collect_record_error():
                context = f"{file}, {split}, image {id}"
                coco.get_image(id, context).relations += resolve_predicates(rows, names, context)
    if names and is_background(names[0]):
        return names[1:]
    used = {row[2] for s in SPLITS for rows in getattr(content, s).values() for row in rows}
    if names and used and 0 not in used:
        builder.notes.append(
            f"No row of {file} has the predicate index 0, {names[0]!r}. Indices are zero-based: if "
            f'these start at 1, insert "{BACKGROUND}" at the start of "rel_categories".'
        )
    return names


def _normalise_cell(cell: str) -> str:
    """Remove spreadsheet formatting from `cell`: 007, 12.0, 1,234 and Unicode spaces."""
    cell = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(NUMBER_PATTERN, cell):
        return str(Decimal(re.sub(r"[.,]0{1,2}$|\D", "", cell)))
    return cell


def _get_annotation_ids(image: Image, *cells: str) -> list[str]:
    return [cell if cell in image.box_indices else _normalise_cell(cell) for cell in cells]


def _join_csv(builder: DatasetBuilder, file: File, coco_files: list[CocoFile]) -> None:
    """Add the relations of the CSV `file` to the images of `coco_files`."""
    images_by_name: dict[str, list[tuple[CocoFile, Image]]] = defaultdict(list)
    for coco in coco_files:
        for image in coco.images.values():
            for name in set(map(_normalise_cell, image.names)):
                images_by_name[name].append((coco, image))

    example = next((image.name for coco in coco_files for image in coco.images.values()), "none")
    row_pattern = f"[^\0]+\0(?:{NUMBER_PATTERN})\0[^\0]+\0(?:{NUMBER_PATTERN})"
    rows, row_count = read_rows(file, COLUMNS, builder.problems, row_pattern), 0
    for context, (name, subject, predicate, object) in rows:
        row_count += 1
        with builder.problems.collect_record_error():
            candidates = images_by_name.get(_normalise_cell(name.replace("\\", "/").lower()))
            if not candidates:
                raise InputError(
                    f"{context}: no image has the id or file name {name!r}. The COCO files list "
                    f"names such as {example!r}."
                )
            matches = [
                (coco, image)
                for coco, image in candidates
                if image.box_indices.keys() >= set(_get_annotation_ids(image, subject, object))
            ]
            if len(matches) > 1:
                raise InputError(
                    f"{context}: {name!r} could be an image of {matches[0][0].file} or one of "
                    f"{matches[1][0].file}. Use distinct file names, or a CSV for each split."
                )
            coco, image = (matches or candidates)[0]
            predicate = unicodedata.normalize("NFC", " ".join(predicate.split()))
            if predicate not in coco.predicates.values():
                predicate = coco.predicates.get(_normalise_cell(predicate), predicate)
            subject_id, object_id = _get_annotation_ids(image, subject, object)
            image.add_relation(subject_id, object_id, predicate, context)
            builder.register_predicate(predicate, context)
    if not (row_count or builder.problems.errors):
        raise InputError(f"{file} has no row under its header. Add the relations.")


def _add_images(builder: DatasetBuilder, split: str, coco: CocoFile) -> None:
    for image in coco.images.values():
        record, tags = image.record, image.tags
        with builder.problems.collect_record_error():
            image_path = builder.find_image(record.file_name, coco.file, split)
            if record.file_name and not image_path:
                tags["file_name"] = record.file_name
            builder.add_image(
                split,
                coco.file,
                str(tags.pop(ORIGINAL_ID_KEY, normalise_id(record.id))),
                image.boxes,
                image.labels,
                image.relations,
                size=(record.width, record.height) if record.width and record.height else None,
                image_path=image_path,
                raw_pixels=record.raw_pixels,
                tags=tags,
            )
