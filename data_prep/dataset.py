"""An in-memory dataset: for each split, flat columns indexed by per-image offsets."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, overload

import msgspec
import numpy as np

from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import AS_DISPLAYED, RAW_PIXELS, SceneGraph
from sgg.data_prep.ink import is_ink_name
from sgg.data_prep.vocabulary import NameIndex, Vocabulary, get_names

SPLITS = ("train", "val", "test")


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the [N + 1] cumulative sums of the [N] `counts`, starting at 0."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def compute_segment_ids(offsets: np.ndarray) -> np.ndarray:
    """Return the image index of each row of a column, from its [I + 1] `offsets`."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + count)` over all ranges."""
    return np.arange(counts.sum()) + np.repeat(starts - compute_offsets(counts)[:-1], counts)


@dataclass(eq=False, repr=False)
class Split(Sequence[SceneGraph]):
    """The graphs of one split. Rows `offsets[i]:offsets[i + 1]` of a column belong to image i."""

    ids: list[str]
    image_paths: list[str]  # absolute; empty for an image without a file
    sizes: np.ndarray  # [I, 2] width, height
    box_offsets: np.ndarray  # [I + 1]
    boxes: np.ndarray  # [B, 4]
    labels: np.ndarray  # [B]
    relation_offsets: np.ndarray  # [I + 1]
    relations: np.ndarray  # [R, 3]; subject and object are box indices within the image
    raw_pixels: np.ndarray  # [I] whether the boxes ignore the image's EXIF orientation
    tags: dict[str, list[Any]] = field(default_factory=dict)  # extra source keys; None if absent
    name: str = ""  # set by the dataset, like `other_ids`
    other_ids: dict[str, list[str]] = field(default_factory=dict)  # of the dataset's other splits

    ARRAYS = ("sizes", "box_offsets", "boxes", "labels", "relation_offsets", "relations")

    @classmethod
    def from_graphs(cls, graphs: Sequence[SceneGraph]) -> "Split":
        return cls(
            ids=[graph.id for graph in graphs],
            image_paths=[str(graph.image.absolute()) if graph.image else "" for graph in graphs],
            sizes=np.array([(g.width, g.height) for g in graphs], np.int64).reshape(-1, 2),
            box_offsets=compute_offsets([len(graph.boxes) for graph in graphs]),
            boxes=np.concatenate([np.empty((0, 4), np.float32), *(g.boxes for g in graphs)]),
            labels=np.concatenate([np.empty(0, np.int64), *(g.labels for g in graphs)]),
            relation_offsets=compute_offsets([len(graph.relations) for graph in graphs]),
            relations=np.concatenate([np.empty((0, 3), np.int64), *(g.relations for g in graphs)]),
            raw_pixels=np.array([graph.view.raw_pixels for graph in graphs], bool),
        )

    @classmethod
    def concatenate(cls, splits: Sequence["Split"]) -> "Split":
        def concatenate_column(name: str) -> Any:
            parts = [getattr(split, name) for split in splits]
            if name.endswith("offsets"):
                return compute_offsets(np.concatenate(list(map(np.diff, parts))))
            return np.concatenate(parts)

        return cls(
            ids=[id for split in splits for id in split.ids],
            image_paths=[path for split in splits for path in split.image_paths],
            tags={
                key: [value for s in splits for value in s.tags.get(key, [None] * len(s))]
                for key in dict.fromkeys(key for split in splits for key in split.tags)
            },
            **{name: concatenate_column(name) for name in (*cls.ARRAYS, "raw_pixels")},
        )

    def take(self, indices: Sequence[int] | np.ndarray) -> "Split":
        """Return the images at `indices`, in that order."""
        indices = np.asarray(indices, np.int64)
        box_counts = np.diff(self.box_offsets)[indices]
        relation_counts = np.diff(self.relation_offsets)[indices]
        box_indices = expand_ranges(self.box_offsets[indices], box_counts)
        relation_indices = expand_ranges(self.relation_offsets[indices], relation_counts)
        return Split(
            ids=[self.ids[index] for index in indices],
            image_paths=[self.image_paths[index] for index in indices],
            sizes=self.sizes[indices],
            box_offsets=compute_offsets(box_counts),
            boxes=self.boxes[box_indices],
            labels=self.labels[box_indices],
            relation_offsets=compute_offsets(relation_counts),
            relations=self.relations[relation_indices],
            raw_pixels=self.raw_pixels[indices],
            tags={key: [values[index] for index in indices] for key, values in self.tags.items()},
            name=self.name,
            other_ids=self.other_ids,
        )

    def filter_annotations(self, boxes: np.ndarray, relations: np.ndarray | bool = True) -> "Split":
        """Select by the [B] mask `boxes` and the [R] mask `relations`, keeping every image.

        A relation is also dropped if either of its boxes is.
        """
        endpoints, new_indices = self.get_relation_endpoints(), compute_offsets(boxes)
        keep_mask = boxes[endpoints].all(1) & relations
        box_offsets = new_indices[self.box_offsets]
        starts = box_offsets[compute_segment_ids(self.relation_offsets), None]
        return replace(
            self,
            box_offsets=box_offsets,
            boxes=self.boxes[boxes],
            labels=self.labels[boxes],
            relation_offsets=compute_offsets(keep_mask)[self.relation_offsets],
            relations=np.column_stack([new_indices[endpoints] - starts, self.relations[:, 2]])[
                keep_mask
            ],
        )

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> SceneGraph: ...
    @overload
    def __getitem__(self, index: slice) -> "Split": ...
    def __getitem__(self, index: int | slice) -> "SceneGraph | Split":
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        index = range(len(self))[index]
        boxes = slice(self.box_offsets.item(index), self.box_offsets.item(index + 1))
        relations = slice(self.relation_offsets.item(index), self.relation_offsets.item(index + 1))
        return SceneGraph(
            self.ids[index],
            self.sizes.item(index, 0),
            self.sizes.item(index, 1),
            self.boxes[boxes].copy(),
            self.labels[boxes].copy(),
            self.relations[relations].copy(),
            self.image_paths[index],
            RAW_PIXELS if self.raw_pixels.item(index) else AS_DISPLAYED,
            self.name,
        )

    def __iter__(self) -> Iterator[SceneGraph]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Split({self.describe()})"

    def describe(self) -> str:
        return f"{len(self):,} images, {len(self.boxes):,} boxes, {len(self.relations):,} relations"

    @property
    def has_images(self) -> bool:
        return any(self.image_paths)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the annotations, independent of the image paths."""
        digest = hashlib.sha256(msgspec.json.encode(self.ids))
        for name in self.ARRAYS:
            digest.update(np.ascontiguousarray(getattr(self, name)).ravel().data)
        return digest.hexdigest()[:16]

    def get_relation_endpoints(self) -> np.ndarray:
        """Return [R, 2] each relation's subject and object, as indices into `boxes`."""
        image_indices = compute_segment_ids(self.relation_offsets)
        return self.relations[:, :2] + self.box_offsets[image_indices, None]

    def get_file_names(self) -> list[str | None]:
        """Return each image's path or, for a missing file, its name in the source."""
        source_names = self.tags.get("file_name") or [None] * len(self)
        return [path or name for path, name in zip(self.image_paths, source_names, strict=True)]

    def get_triplets(self) -> np.ndarray:
        """Return [R, 3] each relation's subject label, object label and predicate."""
        return np.column_stack([self.labels[self.get_relation_endpoints()], self.relations[:, 2]])

    def make_unknown_image_error(self, id: str) -> InputError:
        return InputError(
            f"Image {id} is not in the split, whose ids look like {self.ids[0]!r}. Check the "
            "dataset and the split."
        )

    def remap_classes(self, old: Vocabulary, new: Vocabulary, context: str) -> "Split":
        """Return this split with the class indices of `new`, matched to `old` by name."""
        if old == new:
            return self
        predicates = remap_classes(self.relations[:, 2], old.predicates, new.predicates, context)
        return replace(
            self,
            labels=remap_classes(self.labels, old.objects, new.objects, context),
            relations=np.column_stack([self.relations[:, :2], predicates]),
        )


def map_names(old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """Return the index in `new` of each name in `old`, or -1."""
    indices = {name: index for index, name in enumerate(new)}
    return np.array([indices.get(name, -1) for name in old], np.int64)


def remap_classes(
    values: np.ndarray, old: Sequence[str], new: Sequence[str], context: str
) -> np.ndarray:
    """Convert indices into `old` to indices into `new`. `context` prefixes error messages."""
    used, inverse = np.unique(values, return_inverse=True)
    return NameIndex(new, "name")(get_names(used.tolist(), old, "class", context), context)[inverse]


class ImportStep(NamedTuple):
    """The size of the dataset after one step of its import."""

    name: str
    images: int
    boxes: int
    relations: int


@dataclass(eq=False)
class Dataset:
    """A vocabulary and up to three splits. `notes` lists the assumptions of the import."""

    name: str
    vocabulary: Vocabulary = field(repr=False)
    splits: dict[str, Split]
    notes: list[str] = field(default_factory=list)
    steps: list[ImportStep] = field(default_factory=list, repr=False)
    origin: str | None = None  # the format that it was imported from
    files: dict[str, str] = field(default_factory=dict, repr=False)  # each split's source file

    def __post_init__(self) -> None:
        ids = {name: split.ids for name, split in self.splits.items()}
        self.splits = {
            name: replace(split, name=name, other_ids={k: ids[k] for k in ids if k != name})
            for name, split in self.splits.items()
        }

    @property
    def counts(self) -> tuple[int, int, int]:
        """The numbers of images, boxes and relations."""
        splits = self.splits.values()
        boxes, relations = sum(len(s.boxes) for s in splits), sum(len(s.relations) for s in splits)
        return sum(map(len, splits)), boxes, relations

    @property
    def is_ink(self) -> bool:
        """Whether the image files are stroke drawings."""
        return any(is_ink_name(s.image_paths[0]) for s in self.splits.values() if s)

    def split(self, name: str) -> Split:
        """Return the split `name`. Raise `InputError` if it is missing or empty."""
        if not self.splits.get(name):
            names = ", ".join(key for key, split in self.splits.items() if split) or "none"
            raise InputError(f"{self.name} has no images in a {name!r} split. Its splits: {names}.")
        return self.splits[name]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the annotations, independent of the image paths."""
        splits = {name: split.fingerprint for name, split in self.splits.items() if split}
        content = msgspec.json.encode([self.vocabulary, splits], order="sorted")
        return hashlib.sha256(content).hexdigest()[:16]
