"""The rule that identifies an image.

An id identifies an image within its split only. A file name identifies the image whose path has
the same stem, no conflicting directory, and the longest common suffix of directories. Case and
generic directories such as `images` are ignored, and the extension only breaks ties.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize

from sgg.data_prep.dataset import Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.images import is_image_name

GENERIC_DIRECTORY = re.compile(r"\.{0,2}|(jpeg)?images?|imgs?|photos|pictures|vg_100k(_2)?")
Directories = tuple[str, ...]  # innermost first


class ImagePath(NamedTuple):
    directories: Directories
    stem: str
    extension: str  # empty unless it is an image extension


@lru_cache(maxsize=4096)
def parse_directories(directory: str) -> Directories:
    parts = normalize("NFC", directory).lower().split("/")
    return tuple(part for part in reversed(parts) if not GENERIC_DIRECTORY.fullmatch(part))


def parse_image_path(name: str) -> ImagePath:
    directory, _, file_name = name.replace("\\", "/").rpartition("/")
    stem, extension = normalize("NFC", file_name).lower(), ""
    if is_image_name(stem):
        stem, _, extension = stem.rpartition(".")
    return ImagePath(parse_directories(directory), stem, extension)


def collect_suffixes(directories: Iterable[Directories]) -> set[Directories]:
    """Return every trailing part of each path: `b` and `a/b` for `a/b`."""
    return {path[: depth + 1] for path in set(directories) for depth in range(len(path))}


def _count_common(first: Directories, second: Directories) -> int:
    limit = min(len(first), len(second))
    return next((depth for depth in range(limit) if first[depth] != second[depth]), limit)


class ImageIndex:
    """Looks up file names among `paths`, which may have been moved since they were named.

    A name and a path conflict if, at the first directory in which they differ, the name has one of
    `known_directories` (by default those of `paths`) or the path has one of `fixed_directories`.
    """

    def __init__(
        self,
        paths: Sequence[str],
        fixed_directories: set[Directories],
        known_directories: set[Directories] | None = None,
    ) -> None:
        self.paths = [parse_image_path(path) for path in paths]
        self._fixed = fixed_directories
        self._known = known_directories or collect_suffixes(p.directories for p in self.paths)
        self._matched_names: dict[int, str] = {}
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(self.paths):
            self._by_stem[path.stem].append(index)

    def find_matches(self, name: str, excluded: Container[Directories] = ()) -> list[int]:
        """Return the indices of the best matches; several if `name` is ambiguous.

        A path in one of the `excluded` directories matches only if `name` states a directory of it.
        """
        query, ranks = parse_image_path(name), {}
        for index in self._by_stem.get(query.stem, ()):
            path = self.paths[index]
            depth = _count_common(query.directories, path.directories)
            conflicts = depth < len(query.directories) and (
                query.directories[: depth + 1] in self._known
                or (depth < len(path.directories) and path.directories[: depth + 1] in self._fixed)
            )
            if not (conflicts or (not depth and path.directories in excluded)):
                ranks[index] = depth, path.extension == query.extension
        best_rank = max(ranks.values(), default=None)
        return [index for index, rank in ranks.items() if rank == best_rank]

    def record_match(self, index: int, name: str, path: str) -> None:
        """Raise `InputError` if the name of a different image has already matched `index`."""
        if (previous := self._matched_names.setdefault(index, name)) == name:
            return
        first, second = parse_image_path(previous), parse_image_path(name)
        depth = min(len(first.directories), len(second.directories))
        extensions = {first.extension, second.extension} - {""}
        if first.directories[:depth] != second.directories[:depth] or len(extensions) > 1:
            raise InputError(
                f"The file names {previous} and {name} both match the image {path}. Check that "
                "both images exist, in the directories that their names state."
            )


def match_file_names(names: Sequence[str], split: Split) -> list[int]:
    """Return the image index of each file name. Raise `InputError` unless it has exactly one.

    An image's id is used as its file name only if the dataset has no file name for it.
    """
    paths = [str(path or id) for path, id in zip(split.get_file_names(), split.ids, strict=True)]
    index = ImageIndex(paths, collect_suffixes(parse_image_path(n).directories for n in names))
    image_indices = []
    for name in names:
        matches = index.find_matches(name)
        if not matches:
            raise InputError(
                f"Image {name} is not in the split, whose file names look like {paths[0]!r}. "
                "Check --data and --split."
            )
        if len(matches) > 1:
            raise InputError(
                f"The file name {name} is ambiguous: it matches {paths[matches[0]]} and "
                f"{paths[matches[1]]}. Include the directory in the name."
            )
        index.record_match(matches[0], name, paths[matches[0]])
        image_indices += matches
    return image_indices


def find_repeated_id(split: Split, training_ids: Sequence[str] = ()) -> tuple[str, str] | None:
    """Return an id of `split` that another split also has, and the name of that split.

    `training_ids` count as part of `train`, for a model that was trained on another dataset.
    """
    ids, others = set(split.ids), list(split.other_ids.items())
    if split.name in ("val", "test"):
        others.append(("train", list(training_ids)))
    return next(((id, name) for name, other in others for id in other if id in ids), None)
