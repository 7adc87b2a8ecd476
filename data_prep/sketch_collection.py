"""A directory of sketches in its publisher's layout, and its assignment to splits."""

import hashlib
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from sgg.data_prep.dataset import SPLITS
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import compute_file_digest
from sgg.data_prep.images import is_image_name, read_image
from sgg.data_prep.importers.inkml import PublishedSplits
from sgg.data_prep.importers.source import SourceFile, is_hidden
from sgg.data_prep.ink import ErrorHandler, get_stem, is_ink_name, read_ink
from sgg.data_prep.ink.strokes import Ink

# The directory names of the two domains in datasets such as Sketchy and PACS.
REFERENCE_DIRECTORIES, SKETCH_DIRECTORIES = {"photo", "photos"}, {"sketch", "sketches"}
REQUIRED_FILES = "Quick, Draw! .ndjson or .bin, .svg, .inkml, or images in one directory per class"


@dataclass(eq=False)
class Sketch:
    """One sample: strokes, or a raster image if `ink` is None."""

    id: str
    path: Path
    ink: Ink | None = None
    label: str | None = None
    split: str | None = None  # as published
    is_photo: bool = False  # belongs to the dataset's `photo` domain
    group: str = ""  # all samples of a group are assigned to the same split

    @cached_property
    def digest(self) -> str:
        """A digest of the strokes or of the image file, independent of the file name."""
        if self.ink is None:
            return compute_file_digest(self.path)[:16]
        strokes = (np.ascontiguousarray(xy, np.float32).tobytes() for xy in self.ink.strokes)
        return hashlib.sha256(b"".join(strokes)).hexdigest()[:16]

    def require_ink(self) -> Ink:
        """Return `ink`. Raise `InputError` for a raster image."""
        if self.ink is None:
            raise InputError(
                f"{self.path} is an image, and this model reads strokes. Use sketchnet."
            )
        return self.ink

    def to_image(self) -> Image.Image:
        return self.ink.render(pen_width=12) if self.ink else read_image(self.path)


def is_sketch_name(name: str) -> bool:
    return is_ink_name(name) or is_image_name(name.lower().removesuffix(".gz"))


def read_sketches(path: Path, id: str, on_error: ErrorHandler = None) -> Iterator[Sketch]:
    """Yield the sketches of the file `path`, whose ids start with `id`.

    An unlabelled drawing is labelled with the file's stem if the format stores several drawings
    per file, and otherwise with the name of its directory.
    """
    if not path.is_file():
        raise InputError(f"There is no file {path}. Pass files, as in directory/*.svg.")
    directory_name = path.absolute().parent.name
    if is_sketch_name(path.name) and not is_ink_name(path.name):
        yield Sketch(id, path, label=directory_name)
        return
    for ink in read_ink(path, on_error):
        label = ink.label or (get_stem(path.name) if ink.key else directory_name)
        yield Sketch(f"{id}#{ink.key}" if ink.key else id, path, ink, label)


def read_collection(directory: Path, max_per_file: int | None = None) -> list[Sketch]:
    """Return the non-empty sketches below `directory`, at most `max_per_file` from each file.

    If there is a `sketch` directory, the only other domain that is read is `photo`.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Expected one with {REQUIRED_FILES}.")
    files = {
        path: path.relative_to(directory).as_posix().lower()
        for path in sorted(directory.rglob("*"))
        if path.is_file() and not any(map(is_hidden, path.relative_to(directory).parts))
    }
    published = PublishedSplits(SourceFile(*f) for f in files.items() if f[1].endswith(".txt"))
    parents = {path: {*relative_path.split("/")[:-1]} for path, relative_path in files.items()}
    has_domains = any(names & SKETCH_DIRECTORIES for names in parents.values())
    sketches: dict[str, Sketch] = {}
    for path, relative_path in files.items():
        is_reference = bool(parents[path] & REFERENCE_DIRECTORIES) and not is_ink_name(path.name)
        is_other_domain = has_domains and not (is_reference or parents[path] & SKETCH_DIRECTORIES)
        if is_other_domain or not is_sketch_name(relative_path):
            continue
        id = path.relative_to(directory).with_name(get_stem(path.name)).as_posix()
        split = published.get_split(relative_path)
        non_empty = (item for item in read_sketches(path, id) if not item.ink or item.ink.strokes)
        for sketch in islice(non_empty, max_per_file):
            sketch.split, sketch.is_photo = split, is_reference
            if (other := sketches.setdefault(sketch.id, sketch)) is not sketch:
                raise InputError(f"{other.path} and {path} both contain {sketch.id}. Remove one.")
    if not sketches:
        raise InputError(f"{directory} contains no drawing. Expected {REQUIRED_FILES}.")
    references = {f"{s.label}/{get_stem(s.path.name)}" for s in sketches.values() if s.is_photo}
    for sketch in sketches.values():
        sketch.group = _get_group(sketch, references)
    return list(sketches.values())


def _get_group(sketch: Sketch, reference_names: set[str]) -> str:
    """Group by writer, or else by name: `n1-2` is a sketch of the reference image `n1`."""
    if (ink := sketch.ink) and (ink.writer or ink.key):
        return f"writer {ink.writer}" if ink.writer else sketch.id
    name = f"{sketch.label}/{get_stem(sketch.path.name)}"
    base_name = re.sub(r"-\d{1,2}$", "", name)
    return base_name if base_name in reference_names or base_name[-1].isdecimal() else name


def has_test_split(sketches: Sequence[Sketch]) -> bool:
    return any(sketch.split == "test" for sketch in sketches)


def assign_splits(
    sketches: Sequence[Sketch], fractions: Sequence[float], fold: int = 0
) -> dict[str, list[Sketch]]:
    """Return the published splits if they include `test`, or else split the groups of each class.

    Args:
        fractions: The train, val and test fractions of the groups, ordered by a hash of their name.
        fold: The cross-validation fold, which rotates the test groups along that order.
    """
    splits: dict[str, list[Sketch]] = {name: [] for name in SPLITS}
    if has_test_split(sketches):
        for sketch in sketches:
            splits[sketch.split or "train"].append(sketch)
        return splits
    groups_by_class, group_splits = defaultdict[str | None, set[str]](set), dict[str, str]()
    for sketch in sketches:
        if not sketch.is_photo and sketch.split != "val":
            is_stratified = not (sketch.ink and (sketch.ink.writer or sketch.ink.symbols))
            groups_by_class[sketch.label if is_stratified else None].add(sketch.group)
    val_fraction = 0 if any(sketch.split == "val" for sketch in sketches) else fractions[1]
    for groups in groups_by_class.values():
        order = sorted(groups, key=lambda group: (zlib.crc32(group.encode()), group))
        test_count = max(round(fractions[2] * len(order)), len(order) > 1)
        names = ["test"] * test_count + ["val"] * int(val_fraction * len(order) + 0.5)
        names += ["train"] * (len(order) - len(names))
        group_splits |= zip(order, np.roll(names, fold * test_count).tolist(), strict=True)
    for sketch in sketches:
        name = "val" if sketch.split == "val" else group_splits.get(sketch.group, "train")
        splits[name].append(sketch)
    return splits
