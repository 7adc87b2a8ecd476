"""Search for a dataset's image files in an arbitrary directory layout."""

import os
import re
from functools import cached_property
from pathlib import Path

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import compute_file_digest
from sgg.data_prep.image_identity import (
    Directories,
    ImageIndex,
    collect_suffixes,
    parse_directories,
    parse_image_path,
)
from sgg.data_prep.images import is_image_name
from sgg.data_prep.importers.source import infer_split

MAX_SEARCH_DEPTH = 4
IMAGE_DIRECTORY = re.compile(
    r"(?i)images|photos|VG_100K(_2)?|sg_\w+|(train|val|valid|validation|test)\d*"
)
DERIVED_DIRECTORY = re.compile(
    r"((gt|seg)_)?(masks|depths?|thumb(nail)?s|segmentation(s|class|object)?)"
)


class ImageFinder:
    """Finds image files by name below `root`.

    If `shared`, `root` may contain unrelated files, as Downloads does, and only subdirectories
    that match `IMAGE_DIRECTORY` are searched.
    """

    def __init__(self, root: Path, *, shared: bool = False) -> None:
        self.root, self._shared = root.resolve(), shared
        self._prefix = str(self.root).rstrip(os.sep) + os.sep

    @cached_property
    def _listing(self) -> tuple[list[str], set[Directories]]:
        """The image files and the directories, relative to the root."""
        paths, directories, visited = [], [str(self.root)], {self.root}
        if self._shared:
            directories = [
                str(p)
                for p in self.root.iterdir()
                if p.is_dir() and IMAGE_DIRECTORY.fullmatch(p.name)
            ]
        scanned = set()
        for _ in range(MAX_SEARCH_DEPTH + 1):
            subdirectories = []
            for directory in filter(lambda path: os.access(path, os.R_OK | os.X_OK), directories):
                scanned.add(parse_directories(f"{directory}/".removeprefix(self._prefix)))
                for entry in os.scandir(directory):
                    if entry.name.startswith((".", "__MACOSX")):
                        continue
                    if is_image_name(entry.name):
                        paths.append(entry.path.removeprefix(self._prefix))
                    elif entry.is_dir() and (resolved := Path(entry).resolve()) not in visited:
                        visited.add(resolved)
                        subdirectories.append(entry.path)
            directories = subdirectories
        return sorted(paths), scanned

    @cached_property
    def _index(self) -> ImageIndex:
        paths, directories = self._listing
        suffixes = collect_suffixes(directories)
        return ImageIndex(paths, fixed_directories=suffixes, known_directories=suffixes)

    @cached_property
    def _other_split_directories(self) -> dict[str, set[Directories]]:
        """For each split that has a directory, the directories of the other splits."""
        splits = {path: split for path in self._listing[1] if (split := infer_split(path))}
        return {
            split: {path for path, other in splits.items() if other != split}
            for split in set(splits.values())
        }

    @cached_property
    def _derived_directories(self) -> set[Directories]:
        """The directories of masks, depth maps and thumbnails, unless they hold every image."""
        directories = {path.directories for path in self._index.paths}
        derived = {path for path in directories if any(map(DERIVED_DIRECTORY.fullmatch, path))}
        return set() if derived == directories else derived

    def _is_derived_match(self, index: int, name: str) -> bool:
        """Return whether file `index` is in a derived directory that `name` does not state."""
        if self._index.paths[index].directories not in self._derived_directories:
            return False
        return not any(map(DERIVED_DIRECTORY.fullmatch, parse_image_path(name).directories))

    def find(self, name: str, *hints: str) -> str:
        """Return the file that `name` identifies, or "". Raise `InputError` if it is ambiguous.

        `hints` are parts of a likely path, which break ties. A hint that is a split with its own
        directory also excludes the directories of the other splits.
        """
        paths, by_split = self._listing[0], self._other_split_directories
        excluded = next((by_split[hint] for hint in hints if hint in by_split), ())
        matches = self._index.find_matches(name, excluded)
        if all(self._is_derived_match(index, name) for index in matches):
            return ""
        suffix = "/" + name.replace("\\", "/") + "\0"
        for hint in (suffix, *hints) if len(matches) > 1 else ():
            for convert in (str, str.lower):
                matches = [i for i in matches if hint in convert(f"/{paths[i]}\0")] or matches
        files = [self._prefix + paths[index] for index in matches]
        if len(files) > 1 and len({compute_file_digest(Path(file)) for file in files}) > 1:
            raise InputError(
                f"{files[0]} and {files[1]} could both be the image {name}. Pass the correct "
                "directory with --images."
            )
        self._index.record_match(matches[0], name, files[0])
        return files[0]
