"""Visual Genome's original JSON, versions 1.2 and 1.4, streamed through VG150's preprocessing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress

import msgspec
import numpy as np

from sgg.data_prep.dataset import Dataset, ImportStep
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File, open_text, stream_items, translate_read_errors
from sgg.data_prep.filters import select_names
from sgg.data_prep.importers import vg_recipe
from sgg.data_prep.importers.builder import ClassSelection, DatasetBuilder, NameIndexer
from sgg.data_prep.importers.vg150 import read_image_data, report_raw_files

REQUIRED_FILES = (
    "scene_graphs.json, or relationships.json with objects.json; and image_data.json for the "
    "sizes. Krishna et al. publish them as Visual Genome. VG150's object_list.txt, "
    "predicate_list.txt and two _alias.txt files are in Xu et al.'s scene-graph-TF-release."
)
TRAIN_FRACTION = 0.7
VG150_CLASS_COUNTS = {"object": 150, "predicate": 50}
RELATIONSHIPS_PATTERN, OBJECTS_PATTERN = r"relationships.*\.json", r"objects.*\.json"


class _Object(msgspec.Struct, gc=False):
    object_id: int
    x: float
    y: float
    w: float
    h: float
    names: list[str] = []
    name: str | None = None
    merged_object_ids: list[int] = []


class _Relation(msgspec.Struct, gc=False):
    predicate: str
    subject: _Object | None = None
    object: _Object | None = None
    subject_id: int | None = None
    object_id: int | None = None


class _Record(msgspec.Struct, gc=False):
    image_id: int
    objects: list[_Object] | None = None
    relationships: list[_Relation] | None = None


@dataclass(slots=True)
class _Image:
    id: int
    path: str
    size: tuple[int, int]
    boxes: np.ndarray  # [N, 4]
    names: list[tuple[str, ...]]  # per box; interned to save memory
    relations: np.ndarray  # [M, 3], with indices of `_Preprocessor.predicates`


def read_dataset(builder: DatasetBuilder) -> Dataset:
    source, options = builder.source, builder.options
    patterns = r"scene_graphs.*\.json", RELATIONSHIPS_PATTERN
    file = source.require_main_file("scene_graphs.json", *patterns)
    if source.is_single_file and file.name.lower().startswith("objects"):
        file = source.find_companion(RELATIONSHIPS_PATTERN) or file
    preprocessor = _Preprocessor(builder)
    if file.name.lower().startswith("scene"):
        builder.report_unread(
            source.list_unselected(f"{RELATIONSHIPS_PATTERN}|{OBJECTS_PATTERN}"),
            f"{file.name} is read instead. To use relationships.json, pass that file as SOURCE.",
        )
    elif objects_file := source.find_companion(OBJECTS_PATTERN):
        preprocessor.read_objects(objects_file)
    report_raw_files(builder)
    images = preprocessor.read_images(file)

    counts = Counter(name for image in images for names in image.names for name in names)
    objects = select_names(counts, _resolve_selection(builder, "object", options.objects))
    selection = _resolve_selection(builder, "predicate", options.predicates)
    predicates = select_names(preprocessor.count_predicates(images), selection)
    preprocessor.add_images(file, images, {name: counts[name] for name in objects}, {*predicates})

    dataset = builder.build_dataset(objects, predicates)
    dataset.steps += [ImportStep(name, *row.tolist()) for name, row in preprocessor.totals.items()]
    dataset.steps.append(ImportStep("In the vocabulary", *dataset.counts))
    dataset.notes.append(
        "This dataset follows the preprocessing of VG150, but is not VG150: its results are not "
        "comparable with published ones."
    )
    return dataset


def _resolve_selection(
    builder: DatasetBuilder, category: str, option: ClassSelection
) -> File | int:
    """Return `option`, or else the source's class list, or else VG150's class count."""
    selection = option or builder.source.find_companion(rf"{category}_list\.txt")
    value = selection or VG150_CLASS_COUNTS[category]
    description = f"the {value} most frequent" if isinstance(value, int) else f"those of {value}"
    builder.notes.append(f"The {category} names are {description}.")
    return value


def _read_aliases(builder: DatasetBuilder, category: str) -> dict[str, str]:
    if not (file := builder.source.find_companion(rf"{category}_alias\.txt")):
        builder.notes.append(f"There is no {category}_alias.txt, so synonyms are not merged.")
        return {}
    with translate_read_errors(file), open_text(file, "rt") as lines:
        return vg_recipe.parse_aliases(lines)


class _Preprocessor:
    """Preprocesses one image at a time. `totals` counts images, boxes and relations per step."""

    def __init__(self, builder: DatasetBuilder) -> None:
        self.builder, self.predicates = builder, NameIndexer()
        self.totals: dict[str, np.ndarray] = {}
        self._pending_objects: dict[int, bytes] = {}  # objects.json by image id, as MessagePack
        self._normalise_label, self._normalise_predicate = (
            cache(partial(vg_recipe.normalise_name, aliases=_read_aliases(builder, category)))
            for category in VG150_CLASS_COUNTS
        )
        self._name_ids, self._interned = NameIndexer(), dict[tuple[str, ...], tuple[str, ...]]()
        self._sizes: dict[str, tuple[int, int]] = {}
        self._is_visual_genome = False
        if file := builder.source.find_companion(r"image_data\.json"):
            self._sizes = {str(i.image_id): (i.width, i.height) for i in read_image_data(file)}

    def _iter_records(self, file: File, key: str) -> Iterator[_Record]:
        """Yield the valid records of `file`, each of which must have `key`."""
        for index, item in enumerate(stream_items(file, "a list of Visual Genome's images")):
            try:
                record = msgspec.convert(item, _Record)
                if getattr(record, key) is None:
                    raise msgspec.ValidationError(f'the key "{key}" is missing')
            except msgspec.ValidationError as error:
                if not index:
                    raise InputError(f"{file} is not Visual Genome's {key}: {error}.") from None
                message = f"{file}, entry {index}: {error}."
                self.builder.problems.add_record_error(InputError(message))
                continue
            yield record

    def read_objects(self, file: File) -> None:
        """Buffer the objects of each image until `read_images` reaches its relations."""
        for record in self._iter_records(file, "objects"):
            if record.image_id in self._pending_objects:
                message = f"{file} lists image {record.image_id} twice. Merge the two entries."
                self.builder.problems.add("Repeated ids", message)
            rows = list(map(msgspec.structs.astuple, record.objects or ()))
            self._pending_objects[record.image_id] = msgspec.msgpack.encode(rows)

    def _attach_objects(self, record: _Record) -> _Record:
        if (packed := self._pending_objects.pop(record.image_id, None)) and not record.objects:
            record.objects = [_Object(*row) for row in msgspec.msgpack.decode(packed)]
        return record

    def read_images(self, file: File) -> list[_Image]:
        """Preprocess every image, deferring corrupt ids until the count identifies the dataset."""

        def iter_joined_records() -> Iterator[_Record]:
            yield from map(self._attach_objects, self._iter_records(file, "relationships"))
            for id in list(self._pending_objects):
                yield self._attach_objects(_Record(id))

        entries = [
            record if record.image_id in vg_recipe.CORRUPT_IMAGES else self._process_record(record)
            for record in iter_joined_records()
        ]
        self._is_visual_genome = any(
            len(listing) in vg_recipe.IMAGE_COUNTS for listing in (entries, self._sizes)
        )
        return [
            entry if isinstance(entry, _Image) else self._process_record(entry)
            for entry in entries
            if isinstance(entry, _Image) or not self._is_visual_genome
        ]

    def count_predicates(self, images: list[_Image]) -> Counter[str]:
        indices = np.concatenate([np.empty(0, np.int64), *(i.relations[:, 2] for i in images)])
        counts = np.bincount(indices, minlength=len(self.predicates)).tolist()
        return Counter(dict(zip(self.predicates, counts, strict=True)))

    def _update_totals(self, step: str, box_count: int, relation_count: int) -> None:
        self.totals[step] = self.totals.get(step, 0) + np.array([1, box_count, relation_count])

    def _index_relations(self, record: _Record) -> tuple[list[_Object], np.ndarray]:
        """Return the objects, including those listed only in a relation, and [M, 3] relations.

        An endpoint with an unknown id has the index -1.
        """
        objects, merge = record.objects or [], self.builder.options.merge
        indices = {id: index for index, item in enumerate(objects) for id in item.merged_object_ids}
        indices |= {item.object_id: index for index, item in enumerate(objects)}
        values, appended = list[int](), dict[object, int]()
        for r in record.relationships or ():
            for endpoint, id in ((r.subject, r.subject_id), (r.object, r.object_id)):
                index = indices.get(endpoint.object_id if endpoint else id, -1)  # type: ignore[arg-type]
                if endpoint and index < 0:
                    # Xu et al. append every occurrence of an endpoint, and then merge the copies.
                    key = len(values) if merge else (endpoint.object_id, endpoint.x, endpoint.y)
                    if (index := appended.setdefault(key, len(objects))) == len(objects):
                        objects.append(endpoint)
                values.append(index)
            values.append(self.predicates[self._normalise_predicate(r.predicate)])
        return objects, np.array(values, np.int64).reshape(-1, 3)

    def _process_record(self, record: _Record) -> _Image:
        objects, relations = self._index_relations(record)
        boxes = np.array([(o.x, o.y, o.x + o.w, o.y + o.h) for o in objects]).reshape(-1, 4)
        names = [tuple(map(self._normalise_label, o.names or [o.name or ""])) for o in objects]
        path, size = "", self._sizes.get(str(record.image_id))
        with self.builder.problems.collect_record_error():
            path = self.builder.image_finder.find(str(record.image_id))
            size = size or self.builder.infer_size(path, boxes.ravel().tolist(), False, True)
        size = size or (1, 1)
        self._update_totals("As published", len(boxes), len(relations))

        def remap_relations(step: str, index_map: np.ndarray, self_loops: bool) -> np.ndarray:
            """Map the endpoints to the current `boxes`. Drop relations with the index -1."""
            pairs = np.append(index_map, -1)[relations[:, :2]]
            is_valid = (pairs.min(1, initial=0) >= 0) & ((pairs[:, 0] != pairs[:, 1]) | self_loops)
            self._update_totals(step, len(boxes), int(is_valid.sum()))
            return np.column_stack([pairs, relations[:, 2]])[is_valid]

        if self.builder.options.merge:
            widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
            min_area = vg_recipe.MIN_AREA_FRACTION * size[0] * size[1]
            is_large = (widths * heights > min_area) & (widths > 0)
            boxes, names = boxes[is_large], list(compress(names, is_large))
            index_map = np.where(is_large, is_large.cumsum() - 1, -1)
            relations = remap_relations("Without tiny boxes", index_map, self_loops=True)
            name_ids = np.array([self._name_ids[box_names[0]] for box_names in names], np.int64)
            boxes, index_map = vg_recipe.merge_boxes(boxes, name_ids)
            unmerged_names, names = names, [()] * len(boxes)
            for index, box_names in zip(index_map.tolist(), unmerged_names, strict=True):
                names[index] += box_names
            relations = remap_relations("Boxes merged", index_map, self_loops=False)
        else:
            index_map = np.arange(len(boxes))
            relations = remap_relations("With both ends listed", index_map, self_loops=True)
        names = [tuple(dict.fromkeys(box_names)) for box_names in names]
        names = [self._interned.setdefault(box_names, box_names) for box_names in names]
        return _Image(record.image_id, path, size, boxes.astype(np.float32), names, relations)

    def add_images(
        self, file: File, images: list[_Image], label_counts: dict[str, int], predicates: set[str]
    ) -> None:
        """Add `images` with only the selected classes, split in file order as in VG150."""

        @cache
        def select_label(names: tuple[str, ...]) -> str | None:
            candidates = (name for name in names if name in label_counts)
            return max(candidates, key=label_counts.__getitem__, default=None)

        predicate_names = [name if name in predicates else None for name in self.predicates]
        test_start = int(TRAIN_FRACTION * len(images))
        has_val = self._is_visual_genome and test_start > 2 * vg_recipe.VAL_IMAGES
        val_quota = vg_recipe.VAL_IMAGES if has_val else 0
        for index, image in enumerate(images):
            labels = {i: name for i, name in enumerate(map(select_label, image.names)) if name}
            index_map = {old: new for new, old in enumerate(labels)}
            relations = [
                (index_map[s], index_map[o], name)
                for s, o, p in image.relations.tolist()
                if (name := predicate_names[p]) and s in index_map and o in index_map
            ]
            split = "test" if index >= test_start else "val" if val_quota and relations else "train"
            val_quota -= split == "val"
            self.builder.add_image(
                split,
                file,
                str(image.id),
                image.boxes[list(labels)].ravel().tolist(),
                labels.values(),
                relations,
                size=image.size,
                image_path=image.path,
                raw_pixels=True,
            )
