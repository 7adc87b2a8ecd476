"""Label Studio's JSON export: a list of tasks, each with one image and its annotations."""

import re
from collections import Counter
from dataclasses import dataclass
from math import cos, radians, sin
from typing import Annotated, Any, Literal
from urllib.parse import unquote

import msgspec

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, decode_record, read_json
from sgg.data_prep.images import is_image_name
from sgg.data_prep.importers.builder import DatasetBuilder
from sgg.data_prep.importers.coco_files import Id, normalise_id
from sgg.data_prep.records import ImageRecord

REQUIRED_FILES = (
    "Label Studio's export in the format JSON (JSON-MIN and its other formats omit relations), "
    "with RectangleLabels or PolygonLabels, and Relations."
)
REGION_TYPES = ("rectanglelabels", "rectangle", "polygonlabels", "polygon")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to an uploaded file's name
UNANNOTATED_NOTE = "Tasks omitted because they have no submitted annotation"
SEVERAL_ANNOTATIONS_NOTE = "Tasks with several annotations (the ground truth or the latest is read)"
Dimension = Annotated[float, msgspec.Meta(gt=0)]


class _Value(msgspec.Struct, gc=False):
    """Coordinates are percentages of the image size; `rotation` is clockwise about (x, y)."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: Annotated[float, msgspec.Meta(ge=-3600, le=3600)] | None = None
    points: list[tuple[float, float]] = []
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    labels: list[str] = []


class _Region(msgspec.Struct, gc=False):
    original_width: Dimension
    original_height: Dimension
    value: _Value
    id: Id | None = None
    to_name: str | None = None
    item_index: int | None = None


class _Relation(msgspec.Struct, gc=False):
    from_id: Id
    to_id: Id
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] | None = None


class _Result(msgspec.Struct, gc=False):
    type: str


class _Annotation(msgspec.Struct, gc=False):
    result: list[msgspec.Raw]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None  # ISO 8601 in UTC


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Annotation]
    id: Id | None = None


@dataclass(slots=True)
class _Sample:
    """A task with its origin, for error messages and the image search."""

    split: str
    file: File
    id: str
    task: _Task
    image_url: str


def read_dataset(builder: DatasetBuilder) -> Dataset:
    samples = _read_samples(builder)
    name_counts = Counter(map(_get_original_name, {sample.image_url for sample in samples}))
    note_counts: Counter[str] = Counter()
    for sample in samples:
        if annotation := _select_annotation(sample.task, note_counts):
            with builder.problems.collect_record_error():
                image_file = _find_image_file(builder, sample, name_counts)
                _add_sample(builder, sample, annotation, image_file, note_counts)
    if samples and note_counts[UNANNOTATED_NOTE] == len(samples):
        raise InputError(
            f"{builder.source.path}: no task has a submitted annotation. Predictions, drafts and "
            "skipped annotations are not ground truth."
        )
    builder.notes += [f"{note}: {count:,}." for note, count in note_counts.items()]
    return builder.build_dataset()


def _read_samples(builder: DatasetBuilder) -> list[_Sample]:
    exports: dict[str, list[msgspec.Raw]] = {}

    def load_if_list(file: File) -> bool:
        content = read_json(file, dict[str, msgspec.Raw] | list[msgspec.Raw], "JSON")  # type: ignore[arg-type]
        if isinstance(content, list) and content and bytes(content[0]).startswith(b"{"):
            exports[str(file)] = content
        return str(file) in exports

    if not (files := builder.source.find_splits_by_content(r".*\.json", load_if_list)):
        raise builder.source.make_missing_error("a JSON list of Label Studio tasks")
    samples = []
    for split, file in files.items():
        for index, text in enumerate(exports[str(file)]):
            with builder.problems.collect_record_error():
                context = f"{file}, entry {index}"
                task = decode_record(text, _Task, f"{context} is not a task of the JSON export")
                task_id = normalise_id(index if task.id is None else task.id)
                samples.append(_Sample(split, file, task_id, task, _get_image_url(task, context)))
    return samples


def _select_annotation(task: _Task, note_counts: Counter[str]) -> _Annotation | None:
    """Return the submitted annotation marked `ground_truth`, or else the latest, or None."""
    submitted = [annotation for annotation in task.annotations if not annotation.was_cancelled]
    if len(submitted) != 1:
        note_counts[SEVERAL_ANNOTATIONS_NOTE if submitted else UNANNOTATED_NOTE] += 1
    return max(submitted[::-1], key=lambda a: (a.ground_truth, a.updated_at or ""), default=None)


def _find_image_file(builder: DatasetBuilder, sample: _Sample, name_counts: Counter[str]) -> str:
    """Search by the stored name, then by the name before upload if no other image had it."""
    image_file = builder.find_image(_get_image_path(sample.image_url), sample.file, sample.split)
    if not image_file and name_counts[name := _get_original_name(sample.image_url)] == 1:
        return builder.find_image(name, sample.file, sample.split)
    return image_file


def _add_sample(
    builder: DatasetBuilder,
    sample: _Sample,
    annotation: _Annotation,
    image_file: str,
    note_counts: Counter[str],
) -> None:
    context = f"{sample.file}, task {sample.id}"
    regions, relations = _decode_results(annotation, context, note_counts)
    tags = {
        name: value
        for name, value in sample.task.data.items()
        if isinstance(value, str | int | float)
        and value != sample.image_url
        and name not in ImageRecord.__struct_fields__  # the export reserves these keys
    }
    if not image_file:
        tags["file_name"] = _get_image_path(sample.image_url)
    builder.add_image(
        sample.split,
        sample.file,
        sample.id,
        [coordinate for region in regions for coordinate in _compute_box(region, context)],
        [_get_label(region, context) for region in regions],
        _resolve_relations(relations, regions, context),
        size=_get_image_size(regions, context),
        image_path=image_file,
        tags=tags,
        context=context,
    )


def _get_image_url(task: _Task, context: str) -> str:
    """Return `data.image`, or else the only value of `data` that is an image URL."""
    if isinstance(url := task.data.get("image"), str):
        return url
    urls = [
        v for v in task.data.values() if isinstance(v, str) and is_image_name(_get_image_path(v))
    ]
    if len(urls) != 1:
        raise InputError(
            f'{context}: expected one image URL in "data", got {len(urls)} among the keys '
            f'{list(task.data)}. Rename the key of the annotated image to "image".'
        )
    return urls[0]


def _get_image_path(url: str) -> str:
    """Return the part of `url` that identifies the file outside the Label Studio server."""
    if match := re.search(r"/data/local-files/?\?d=([^&]+)|/data/upload/(?:\d+/)?([^?]+)", url):
        return unquote(match[1] or match[2])
    if match := re.match(r"([a-z0-9-]+)://[^/]*/(.+)", url):
        is_http = match[1].startswith("http")  # keys in s3:// and gs:// are not percent-encoded
        return unquote(match[2].partition("?")[0]) if is_http else match[2]
    return url


def _get_original_name(url: str) -> str:
    """Return the name that an uploaded file had, or the path of any other file."""
    path = _get_image_path(url)
    return UPLOAD_PREFIX.sub("", path) if "/data/upload/" in url else path


def _decode_results(
    annotation: _Annotation, context: str, note_counts: Counter[str]
) -> tuple[list[_Region], list[_Relation]]:
    """Return the regions and relations. Results of other types are counted in `note_counts`."""
    regions, relations = list[_Region](), list[_Relation]()
    labels_by_id: dict[Id | None, list[str]] = {}
    for index, text in enumerate(annotation.result):
        result_context = f"{context}, result {index}"
        result_type = decode_record(text, _Result, result_context).type
        if result_type in REGION_TYPES:
            regions.append(decode_record(text, _Region, result_context))
        elif result_type == "relation":
            relations.append(decode_record(text, _Relation, result_context))
        elif result_type == "labels":  # a separate Labels tag repeats the region's id
            region = decode_record(text, _Region, result_context)
            labels_by_id.setdefault(region.id, []).extend(region.value.labels)
        else:
            note_counts[f"Results of the type {result_type!r}, which are not read"] += 1
    for region in regions:
        region.value.labels = labels_by_id.get(region.id, region.value.labels)
    return regions, relations


def _get_image_size(regions: list[_Region], context: str) -> tuple[float, float] | None:
    if len({(region.to_name, region.item_index or 0) for region in regions}) > 1:
        raise InputError(f"{context}: its regions are on several images. Use one image per task.")
    sizes = {(region.original_width, region.original_height) for region in regions}
    if len(sizes) > 1:
        raise InputError(
            f"{context}: original_width and original_height differ between its regions: "
            f"{sorted(sizes)}. Set them to the image size."
        )
    return next(iter(sizes), None)


def _get_label(region: _Region, context: str) -> str:
    labels = region.value.rectanglelabels + region.value.polygonlabels + region.value.labels
    if len(labels) != 1:
        raise InputError(f"{context}: expected one label for region {region.id}, got {labels}.")
    return labels[0]


def _compute_box(region: _Region, context: str) -> tuple[float, float, float, float]:
    """Return the axis-aligned x1, y1, x2, y2 in pixels that enclose `region`."""
    value = region.value
    x_scale, y_scale = region.original_width / 100, region.original_height / 100
    if value.points:
        xs, ys = [x * x_scale for x, _ in value.points], [y * y_scale for _, y in value.points]
    elif value.x is None or value.y is None or value.width is None or value.height is None:
        raise InputError(f"{context}: region {region.id} needs x, y, width and height, or points.")
    else:
        width, height = value.width * x_scale, value.height * y_scale
        angle = radians(value.rotation or 0)
        corners = (0, 0), (width, 0), (0, height), (width, height)
        xs = [value.x * x_scale + dx * cos(angle) - dy * sin(angle) for dx, dy in corners]
        ys = [value.y * y_scale + dx * sin(angle) + dy * cos(angle) for dx, dy in corners]
    return min(xs), min(ys), max(xs), max(ys)


def _resolve_relations(
    relations: list[_Relation], regions: list[_Region], context: str
) -> list[tuple[int, int, str]]:
    """Return one (subject index, object index, predicate) for each label and each arrowhead."""
    region_ids = [None if region.id is None else normalise_id(region.id) for region in regions]
    triplets = []
    for relation in relations:
        endpoint_ids = normalise_id(relation.from_id), normalise_id(relation.to_id)
        relation_context = f"{context}, relation from {endpoint_ids[0]} to {endpoint_ids[1]}"
        for region_id in endpoint_ids:
            if (match_count := region_ids.count(region_id)) != 1:
                raise InputError(
                    f"{relation_context}: expected one rectangle or polygon with the id "
                    f"{region_id}, got {match_count}. Correct the id, or remove the relation."
                )
        if not relation.labels:
            raise InputError(
                f"{relation_context}: it has no label. Select its predicate in the Relations "
                "panel, or remove it."
            )
        start, end = map(region_ids.index, endpoint_ids)
        forward, backward = [(start, end)], [(end, start)]
        pairs = {"right": forward, "left": backward, "bi": forward + backward}[relation.direction]
        triplets += [(*pair, name) for name in relation.labels for pair in pairs]
    return triplets
