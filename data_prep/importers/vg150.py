"""VG150 from `VG-SGG.h5`, with the boxes and splits of Scene-Graph-Benchmark's loader."""

from contextlib import suppress
from typing import Annotated

import msgspec
import numpy as np

from sgg.data_prep.dataset import Dataset, ImportStep, Split, compute_offsets, expand_ranges
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, read_json
from sgg.data_prep.hdf5 import H5PY_ERRORS, ColumnReader, open_hdf5
from sgg.data_prep.importers import vg_recipe
from sgg.data_prep.importers.builder import DatasetBuilder
from sgg.data_prep.importers.source import ANNOTATION_FILES
from sgg.data_prep.vocabulary import Vocabulary

REQUIRED_FILES = (
    "VG-SGG.h5 and VG-SGG-dicts.json (or their -with-attri forms), from Xu et al.'s "
    "scene-graph-TF-release or Scene-Graph-Benchmark; and image_data.json, from Visual Genome."
)
REFERENCE_SIZE = 1024  # the long side of every image in `boxes_1024`
# Visual Genome's files that contain no scene graph, and those that do.
OTHER_RAW_FILES = r"(attributes|region_\w+|question_answers|qa_to_region_mapping|\w*synsets)"
RAW_GRAPH_FILES = r"(scene_graphs|relationships|objects).*\.json"
SPLIT_FLAGS = {"train": 0, "val": 1, "test": 2}
Dimension = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Names(msgspec.Struct):
    idx_to_label: dict[int, str] = {}
    idx_to_predicate: dict[int, str] = {}
    label_to_idx: dict[str, int] = {}
    predicate_to_idx: dict[str, int] = {}


class ImageRecord(msgspec.Struct, gc=False):
    image_id: int | str
    width: Dimension
    height: Dimension
    file_name: str | None = None


def read_image_data(path: File) -> list[ImageRecord]:
    return read_json(path, list[ImageRecord], "Visual Genome's list of images")


def report_raw_files(builder: DatasetBuilder) -> None:
    """Report Visual Genome's files of attributes, regions, questions and synsets as unused."""
    files = builder.source.list_unselected(rf"{OTHER_RAW_FILES}\.json")
    builder.report_unread(files, "The import does not need this part of Visual Genome.")


def _select_files(builder: DatasetBuilder) -> list[File]:
    """Return the HDF5 file, its dictionary and its image list, and report the alternatives."""
    source = builder.source
    source.candidate_pattern = rf"{ANNOTATION_FILES}|.*\.(h5|hdf5)"
    candidates = {
        "VG-SGG.h5": source.find_nearest(r"vg-sgg(-with-attri)?\.h5"),
        "VG-SGG-dicts.json": source.find_companions(r"vg-sgg-dicts(-with-attri)?\.json"),
        "image_data.json": source.find_companions(r"image_data\.json"),
    }
    source.require_files(candidates)
    files: list[File] = []
    for name, matches in candidates.items():
        if len({match.relative_path.rpartition("/")[0] for match in matches}) > 1:
            paths = " and ".join(str(match.file) for match in matches)
            raise InputError(f"{paths} could each be {name}. Pass the directory of one dataset.")
        # Prefer the plain HDF5 file, and the dictionary of the same form as that file.
        has_attributes = bool(files) and "attri" in files[0].name.lower()
        selected, *others = sorted(
            matches, key=lambda match: ("attri" in match.file.name.lower()) != has_attributes
        )
        builder.report_unread(others, f"{selected.file.name} is read instead.")
        files.append(selected.file)
    advice = "It is raw Visual Genome, which the format vg-raw reads."
    builder.report_unread(source.list_unselected(RAW_GRAPH_FILES), advice)
    report_raw_files(builder)
    return files


def read_dataset(builder: DatasetBuilder) -> Dataset:
    h5_path, names_path, images_path = _select_files(builder)
    vocabulary = _read_vocabulary(names_path)
    with open_hdf5(h5_path, "a VG-SGG.h5 file") as file:
        columns = _read_columns(ColumnReader(file, h5_path, "Download it again."))
    all_images = _read_aligned_images(builder, images_path, h5_path, len(columns["split"]))

    splits = {}
    for name, indices in _assign_splits(columns, h5_path).items():
        images = [all_images[index] for index in indices]
        image_paths = [
            builder.find_image(image.file_name, images_path, name)
            if image.file_name
            else builder.image_finder.find(str(image.image_id))
            for image in images
        ]
        splits[name] = str(h5_path), _build_split(columns, indices, images, image_paths)

    dataset = builder.assemble_dataset(vocabulary, splits)
    totals = len(all_images), len(columns["labels"]), len(columns["predicates"])
    dataset.steps.append(ImportStep("As published", *totals))
    dataset.steps.append(ImportStep("Images with a relation", *dataset.counts))
    if omitted_count := len(all_images) - dataset.counts[0]:
        dataset.notes.append(f"{omitted_count:,} images with no relation are omitted, as in VG150.")
    if dataset.splits["train"] and not dataset.splits["val"]:
        dataset.notes.append(
            f"There is no val split: {h5_path.name} has no `split` flag 1, and is not Visual "
            "Genome. Create one with `sgg data split --only train`."
        )
    elif dataset.splits["val"] and not dataset.splits["train"]:
        dataset.notes.append("No image is left for training.")
    return dataset


def _read_aligned_images(
    builder: DatasetBuilder, path: File, h5_path: File, row_count: int
) -> list[ImageRecord]:
    """Return one record per row of `h5_path`. Visual Genome's corrupt images have no row."""
    images = read_image_data(path)
    if len(images) == row_count:
        return images
    corrupt_ids = set(map(str, vg_recipe.CORRUPT_IMAGES))
    usable_images = [image for image in images if str(image.image_id) not in corrupt_ids]
    if len(usable_images) != row_count:
        raise InputError(
            f"{path} lists {len(usable_images):,} usable images of {len(images):,}, but "
            f"{h5_path.name} has {row_count:,} rows. Use the image_data.json that it was built "
            "from, unedited."
        )
    if len(images) not in vg_recipe.IMAGE_COUNTS:
        skipped_ids = sorted(corrupt_ids.intersection(str(image.image_id) for image in images))
        builder.notes.append(
            f"{path.name} has more entries than {h5_path.name} has rows, so the ids of Visual "
            f"Genome's corrupt images are skipped: {', '.join(skipped_ids)}."
        )
    return usable_images


def _assign_splits(columns: dict[str, np.ndarray], path: File) -> dict[str, np.ndarray]:
    """Return the indices of each split's images that have a relation."""
    flags = columns["split"]
    annotated = (columns["box"][:, 0] >= 0) & (columns["rel"][:, 0] >= 0)
    if (invalid_mask := annotated & ~np.isin(flags, list(SPLIT_FLAGS.values()))).any():
        index = invalid_mask.argmax()
        raise InputError(
            f"{path}, row {index}: expected `split` to be 0 (train), 1 (val) or 2 (test), got "
            f"{flags[index]}."
        )
    splits = {key: np.flatnonzero(annotated & (flags == flag)) for key, flag in SPLIT_FLAGS.items()}
    if len(flags) in vg_recipe.IMAGE_COUNTS and not len(splits["val"]):
        splits["val"], splits["train"] = np.split(splits["train"], [vg_recipe.VAL_IMAGES])
    return splits


def _read_columns(file: ColumnReader) -> dict[str, np.ndarray]:
    """Read the HDF5 columns.

    "box" and "rel" are [images, 2]: the first row and the row count of each image, or -1 and 0.
    """
    boxes = file.read_array("boxes_1024", np.float64, -1, 4)
    if not (finite_mask := np.isfinite(boxes).all(1)).all():
        raise file.make_damage_error(f"row {finite_mask.argmin()} of boxes_1024 is not finite")
    start = boxes[:, :2] - boxes[:, 2:] / 2
    if file.file["boxes_1024"].dtype.kind != "f":  # the loader computes in the stored dtype
        start = np.trunc(start)
    relationships = file.read_array("relationships", np.int64, -1, 2)
    columns = {
        "split": _read_vector(file, "split", -1),
        "corners": np.hstack([start, start + boxes[:, 2:]]),
        "labels": _read_vector(file, "labels", len(boxes)),
        "relationships": relationships,
        "predicates": _read_vector(file, "predicates", len(relationships)),
    }
    for category, row_count in (("box", len(boxes)), ("rel", len(relationships))):
        names = f"img_to_first_{category}", f"img_to_last_{category}"
        first, last = (_read_vector(file, name, len(columns["split"])) for name in names)
        if (is_invalid := (first >= 0) & ((last < first - 1) | (last >= row_count))).any():
            raise file.make_damage_error(
                f"row {is_invalid.argmax()} of {' and '.join(names)} is invalid"
            )
        counts = (last - first + 1) * (first >= 0)
        columns[category] = np.column_stack([np.where(counts > 0, first, -1), counts])
    return columns


def _read_vector(file: ColumnReader, name: str, length: int) -> np.ndarray:
    """Read integers stored with shape [length] or [length, 1]."""
    shape = [length]
    with suppress(*H5PY_ERRORS, AttributeError):  # `file.read_array` reports an unreadable column
        if file.file[name].ndim == 2:
            shape.append(1)
    return file.read_array(name, np.int64, *shape).ravel()


def _read_vocabulary(path: File) -> Vocabulary:
    names = read_json(path, _Names, "VG150's dictionary of names")
    try:
        return Vocabulary(
            _list_class_names("label", names.idx_to_label, names.label_to_idx),
            _list_class_names("predicate", names.idx_to_predicate, names.predicate_to_idx),
        )
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None


def _list_class_names(
    category: str, index_to_name: dict[int, str], name_to_index: dict[str, int]
) -> tuple[str, ...]:
    """Return the names of indices 1, 2, ... from either table. Index 0 is the background."""
    keys = f"`idx_to_{category}` and `{category}_to_idx`"
    if not (index_to_name or name_to_index):
        raise InputError(f"expected one of {keys}, but both are missing or empty")
    names = dict(index_to_name)
    for name, index in name_to_index.items():
        if names.setdefault(index, name) != name and index:
            raise InputError(
                f"{category} index {index} is both {names[index]!r} and {name!r}. Give it one name "
                f"in {keys}"
            )
    names.pop(0, None)
    for index in range(1, len(names) + 1):
        if not names.get(index, "").strip():
            raise InputError(f"there is no name for the index {index} in {keys}. Add it")
    return tuple(names[index] for index in sorted(names))


def _build_split(
    columns: dict[str, np.ndarray], indices: np.ndarray, images: list[ImageRecord], paths: list[str]
) -> Split:
    """Return the split of the HDF5 rows `indices`, whose image files are `paths`."""
    first_box, box_counts = columns["box"][indices].T
    first_relation, relation_counts = columns["rel"][indices].T
    box_indices = expand_ranges(first_box, box_counts)
    relation_indices = expand_ranges(first_relation, relation_counts)
    sizes = np.array([(image.width, image.height) for image in images], np.int64).reshape(-1, 2)
    box_offsets = np.repeat(first_box, relation_counts)[:, None]
    endpoints = columns["relationships"][relation_indices] - box_offsets
    missing_names = [None if path else images[i].file_name for i, path in enumerate(paths)]
    return Split(
        ids=[str(image.image_id) for image in images],
        image_paths=paths,
        sizes=sizes,
        box_offsets=compute_offsets(box_counts),
        boxes=_scale_boxes(columns["corners"][box_indices], np.repeat(sizes, box_counts, axis=0)),
        labels=columns["labels"][box_indices] - 1,
        relation_offsets=compute_offsets(relation_counts),
        relations=np.column_stack([endpoints, columns["predicates"][relation_indices] - 1]),
        raw_pixels=np.array(list(map(bool, paths)), bool),
        tags={"file_name": missing_names} if any(missing_names) else {},
    )


def _scale_boxes(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Convert [N, 4] `corners` from the 1024 frame to pixels of images of [N, 2] `sizes`.

    Published results were scored against boxes that are clipped to size - 1.
    """
    corners = corners / REFERENCE_SIZE * sizes.max(1, keepdims=True)
    return np.clip(corners.astype(np.float32), 0, np.tile(sizes - 1, 2).astype(np.float32))
