"""GQA-200 in SHA-GCL's layout, with the images and boxes of that project's loader."""

import re
from itertools import chain

import msgspec
import numpy as np

from sgg.data_prep.dataset import Dataset, compute_segment_ids
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, decode_record, read_json
from sgg.data_prep.images import is_image_name
from sgg.data_prep.importers.builder import DatasetBuilder

REQUIRED_FILES = (
    "GQA_200_Train.json or GQA_200_Test.json, with GQA_200_ID_Info.json, from Dong et al.'s "
    "SHA-GCL-for-SGG; the images are those of GQA."
)
SPLIT_FILE_PATTERN = r"gqa[_-]?\d+(?!.*id_info).*\.json"
VOCABULARY_FILE_PATTERN = r".*id_info.*\.json"
BACKGROUND_NAME = re.compile(r"(?i)[\W_]*(background|bg|none|no[ _-]?rel(ation)?)?[\W_]*")
PUBLISHED_CLASS_COUNTS = (200, 100)
SKIPPED_TEST_INDEX = 5579  # the loader skips this entry of the published test file
Boxes = list[tuple[float, float, float, float]]
Triplets = list[tuple[int, int, int]]


class _ClassLists(msgspec.Struct):
    ind_to_classes: list[str]
    ind_to_predicates: list[str]


class _ParallelLists(msgspec.Struct):
    filenames_all: list[str]
    img_info_all: list[msgspec.Raw]
    gt_boxes_all: list[msgspec.Raw]
    gt_classes_all: list[msgspec.Raw]
    relationships_all: list[msgspec.Raw]


class _ImageSize(msgspec.Struct, gc=False):
    width: int
    height: int


def read_dataset(builder: DatasetBuilder) -> Dataset:
    source = builder.source
    files = source.find_splits(SPLIT_FILE_PATTERN)
    vocabulary_files = source.find_companions(VOCABULARY_FILE_PATTERN)
    source.require_files({"GQA_200_Train.json": files, "GQA_200_ID_Info.json": vocabulary_files})
    if len(vocabulary_files) > 1:
        paths = " and ".join(str(match.file) for match in vocabulary_files)
        raise InputError(f"{paths} could each be the class lists. Keep one.")
    objects, predicates = _read_class_names(vocabulary_files[0].file)
    for split, file in files.items():
        with builder.problems.collect_file_error():
            _read_split(builder, split, file, objects, predicates)
    dataset = builder.build_dataset(list(objects.values()), list(predicates.values()))
    _clip_boxes(dataset)
    if "test" in files and "val" not in files:
        dataset.notes.append(
            "There is no val split: SHA-GCL validates on the first 5,000 test images, which leaks. "
            "Create one with `sgg data split --only train`."
        )
    return dataset


def _read_class_names(file: File) -> list[dict[int, str]]:
    """Return the object and the predicate names by index, without the background entry."""
    class_lists = read_json(file, _ClassLists, "GQA-200's class lists")
    tables = []
    for key, names in msgspec.structs.asdict(class_lists).items():
        if not (names and BACKGROUND_NAME.fullmatch(names[0])):
            raise InputError(
                f"{file}: expected `{key}` to start with '__background__', got {names[:1]}. "
                "Insert that entry; class indices start at 1."
            )
        tables.append(dict(enumerate(names[1:], 1)))
    return tables


def _read_split(
    builder: DatasetBuilder,
    split: str,
    file: File,
    objects: dict[int, str],
    predicates: dict[int, str],
) -> None:
    lists = msgspec.structs.asdict(read_json(file, _ParallelLists, "a GQA-200 split"))
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"`{key}` has {len(values):,}" for key, values in lists.items())
        raise InputError(f"{file}: expected one entry per image in each list, but {lengths}.")
    is_published = (len(objects), len(predicates)) == PUBLISHED_CLASS_COUNTS
    unannotated_count = 0
    for index, (name, *entries) in enumerate(zip(*lists.values(), strict=True)):
        context = f"{file}, entry {index} ({name})"
        if is_published and split == "test" and index == SKIPPED_TEST_INDEX:
            builder.notes.append(f"{context} is skipped, as in SHA-GCL's loader.")
            continue
        with builder.problems.collect_record_error():
            size = decode_record(entries[0], _ImageSize, f"{context}, img_info_all")
            boxes = decode_record(entries[1], Boxes, f"{context}, gt_boxes_all")
            labels = decode_record(entries[2], list[int], f"{context}, gt_classes_all")
            relations = decode_record(entries[3], Triplets, f"{context}, relationships_all")
            if len(boxes) != len(labels):
                raise InputError(
                    f"{context}: expected one class per box, got {len(labels)} classes for "
                    f"{len(boxes)} boxes."
                )
            if not (boxes and relations):
                unannotated_count += 1
                continue
            image_path = builder.find_image(name, file, split)
            builder.add_image(
                split,
                file,
                name.rpartition(".")[0] if is_image_name(name) else name,
                list(chain.from_iterable(boxes)),
                [_get_class_name(objects, label, "object class", context) for label in labels],
                [
                    (s, o, _get_class_name(predicates, p, "predicate", context))
                    for s, o, p in relations
                ],
                size=(size.width, size.height),
                image_path=image_path,
                raw_pixels=True,
                tags=None if image_path else {"file_name": name},
            )
    if unannotated_count:
        builder.notes.append(
            f"{unannotated_count:,} images of {file.name} with no box or no relation are omitted, "
            "as in SHA-GCL's loader."
        )


def _get_class_name(names: dict[int, str], index: int, category: str, context: str) -> str:
    if index not in names:
        raise InputError(
            f"{context}: expected each {category} index to be from 1 to {len(names)}, got {index}. "
            "Index 0 is the background."
        )
    return names[index]


def _clip_boxes(dataset: Dataset) -> None:
    """Clip to the image size minus 1, which published results were scored against."""
    for name, split in dataset.splits.items():
        limits = np.tile(split.sizes, 2)[compute_segment_ids(split.box_offsets)].astype(np.float32)
        if outside_count := ((split.boxes < 0) | (split.boxes > limits)).any(1).sum():
            dataset.notes.append(
                f"{outside_count:,} of {len(limits):,} boxes of {name} exceed their image and are "
                "clipped."
            )
        split.boxes = np.clip(split.boxes, 0, limits - 1)
