"""File discovery in an import source: a directory, a zip archive, or one file and its siblings."""

import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import File
from sgg.data_prep.images import is_image_name
from sgg.data_prep.records import to_snake_case

MAX_DEPTH = 3  # directory levels searched below the source
ANNOTATION_FILES = r".*\.(jsonl?|[ct]sv)(\.gz)?"
SPLIT_PATTERNS = {
    "train": "train(?:ing)?",
    "val": "val(?:id|idation)?|(?<!test[-_. ])dev(?![-_ ]kit)",
    "test": "test(?:ing|[-_. ]?dev)?",
}


def infer_split(names: Iterable[str]) -> str | None:
    """Return the split named by the first of the lower-case `names` that contains a split word."""
    for name in names:
        for split, pattern in SPLIT_PATTERNS.items():
            if re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", name):
                return split
    return None


class SourceFile(NamedTuple):
    file: File
    relative_path: str  # within the source, in lower case

    @property
    def split(self) -> str | None:
        """The split named by the file name, or else by the innermost directory that names one."""
        snake_case = {name.lower(): to_snake_case(name) for name in Path(str(self.file)).parts}
        parts = reversed(self.relative_path.split("/"))
        return infer_split(f"{part}/{snake_case.get(part, '')}" for part in parts)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


class Source:
    """Finds a format's files, and records which ones it returned, so that the rest can be listed.

    Each `pattern` is a regular expression for a whole lower-case file name. A level is the list of
    files at one directory depth; the members of zip archives form the last level.

    Args:
        required_files: A description of the format's files and their publisher, for errors.
        depth: The maximum directory depth of the format's nearest file.
    """

    def __init__(self, path: Path, required_files: str, depth: int = MAX_DEPTH) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        self.path, self._required_files, self._depth = path, required_files, depth
        self.directory = path if path.is_dir() else path.parent
        self.is_single_file = path.is_file() and not _is_zip(path)
        self.image_archive: Path | None = None  # a zip in which images were seen
        self.candidate_pattern = ANNOTATION_FILES  # an importer may override it
        self._archive_errors: list[str] = []
        self._levels: list[list[SourceFile]] = []
        self._pending_levels = self._scan_levels()
        self._selected_paths: set[Path] = set()

    def _list_archive(self, archive: Path, prefix: str = "") -> list[SourceFile]:
        members = []
        try:
            root = zipfile.Path(archive)
            for name in root.root.namelist():
                if is_image_name(name):
                    self.image_archive = archive
                elif not (name.endswith("/") or any(map(is_hidden, name.split("/")))):
                    root.root.open(name).close()
                    members.append(SourceFile(root / name, f"{prefix}{name}".lower()))
            return members
        except RuntimeError as error:  # encryption, or an unsupported compression method
            message = f"{archive} cannot be opened: {error}. Unpack it, or download it again."
        except (zipfile.BadZipFile, OSError, ValueError):
            message = f"{archive} is not a zip, or is truncated. Download it again."
        if archive == self.path:
            raise InputError(message)
        self._archive_errors.append(message)
        return []

    def _scan_levels(self) -> Iterator[list[SourceFile]]:
        """Yield each level without its image files."""
        name = self.directory.resolve().name
        prefix = f"{name}/" if re.fullmatch("|".join(SPLIT_PATTERNS.values()), name.lower()) else ""
        if self.is_single_file:
            yield [SourceFile(self.path, f"{prefix}{self.path.name}".lower())]
            return
        if self.path.is_file():
            yield self._list_archive(self.path)
            return
        root = self.path
        directories, archives = [root], list[Path]()
        for _ in range(MAX_DEPTH + 1):
            entries = [
                Path(entry)
                for directory in directories
                for entry in os.scandir(directory)
                if not (is_image_name(entry.name) or is_hidden(entry.name))
            ]
            directories = [entry for entry in entries if entry.is_dir()]
            files = sorted(set(entries) - set(directories))
            directories = [path for path in directories if os.access(path, os.R_OK | os.X_OK)]
            archives += filter(_is_zip, files)
            yield [SourceFile(f, prefix + f.relative_to(root).as_posix().lower()) for f in files]
        yield [member for path in archives for member in self._list_archive(path, f"{path.name}/")]

    def _iter_levels(self) -> Iterator[list[SourceFile]]:
        """Yield every level, nearest first. Each is scanned once, on first use."""
        depth = 0
        while True:
            if depth == len(self._levels):
                if (level := next(self._pending_levels, None)) is None:
                    return
                self._levels.append(level)
            yield self._levels[depth]
            depth += 1

    def _iter_matches(self, pattern: str) -> Iterator[list[SourceFile]]:
        """Yield the matches of each level within `depth` that has any, without selecting them."""
        levels = islice(self._iter_levels(), self._depth + 1 if self._depth < MAX_DEPTH else None)
        return filter(None, (_filter_by_name(level, pattern) for level in levels))

    def mark_selected(self, files: Iterable[File]) -> None:
        """Exclude `files` from `list_unselected`."""
        self._selected_paths.update(Path(str(file)).resolve() for file in files)

    def _select_all(self, matches: list[SourceFile]) -> list[SourceFile]:
        self.mark_selected(match.file for match in matches)
        return matches

    def _select_shortest(self, matches: list[SourceFile]) -> File:
        return self._select_all([min(matches, key=lambda match: len(match.relative_path))])[0].file

    def list_unselected(self, pattern: str | None = None) -> list[SourceFile]:
        """Return the matches of `pattern`, by default `candidate_pattern`, not yet selected."""
        return [
            match
            for level in self._iter_levels()
            for match in _filter_by_name(level, pattern or self.candidate_pattern)
            if Path(str(match.file)).resolve() not in self._selected_paths
        ]

    def find_all(self, pattern: str) -> list[SourceFile]:
        """Return the matches of every level, nearest first."""
        return self._select_all([match for level in self._iter_matches(pattern) for match in level])

    def _match_nearest(self, pattern: str) -> list[SourceFile]:
        return next(self._iter_matches(".*" if self.is_single_file else pattern), [])

    def find_nearest(self, pattern: str) -> list[SourceFile]:
        """Return the matches of the nearest level. A single-file source matches any pattern."""
        return self._select_all(self._match_nearest(pattern))

    def find_splits(self, pattern: str) -> dict[str, File]:
        """Return the nearest matches by split, and other splits from directories like `test/`."""
        matches = self._match_nearest(pattern)
        splits = {match.split or "train" for match in matches}
        directories = {PurePosixPath(match.relative_path).parent for match in matches}
        for level in self._iter_levels():
            for match in _filter_by_name(level, pattern):
                directory = PurePosixPath(match.relative_path).parent
                if (
                    match.split not in splits
                    and directory.parent in directories
                    and re.fullmatch(SPLIT_PATTERNS[match.split or "train"], directory.name)
                ):
                    matches.append(match)
        return group_by_split(self._select_all(matches))

    def find_splits_by_content(
        self, pattern: str, is_format: Callable[[File], bool]
    ) -> dict[str, File]:
        """Return the nearest files that satisfy `is_format`, and deeper ones of other splits."""
        matches: list[SourceFile] = []
        for level in self._iter_matches(".*" if self.is_single_file else pattern):
            excluded = {None, *(match.split or "train" for match in matches)} if matches else set()
            matches += [m for m in level if m.split not in excluded and is_format(m.file)]
        return group_by_split(self._select_all(matches))

    def require_main_file(self, name: str, *patterns: str) -> File:
        """Return the file of the first of `patterns` that matches, or report `name` as missing."""
        for matches in filter(None, map(self._match_nearest, patterns)):
            return self._select_shortest(matches)
        raise self.make_missing_error(name)

    def _match_companions(self, pattern: str) -> list[SourceFile]:
        matches = next(self._iter_matches(pattern), [])
        if not matches and self.path.is_file():
            matches = Source(self.directory, self._required_files, 0).find_all(pattern)
            for archive in [] if matches else filter(_is_zip, sorted(self.directory.iterdir())):
                if re.fullmatch(pattern, archive.stem.lower()):  # image_data.json.zip
                    matches += _filter_by_name(self._list_archive(archive), pattern)
        return matches

    def find_companions(self, pattern: str) -> list[SourceFile]:
        """Return the nearest auxiliary files. They may be siblings of a file or zip source."""
        return self._select_all(self._match_companions(pattern))

    def find_companion(self, pattern: str) -> File | None:
        """Return the match of `find_companions` with the shortest path, or None."""
        matches = self._match_companions(pattern)
        return self._select_shortest(matches) if matches else None

    def make_missing_error(self, *names: str) -> InputError:
        """Return an error that lists the missing `names`, the existing files and the required."""
        existing = [match.file.name for match in self.find_all(".*")]
        listing = ", ".join(existing[:12]) + (", ..." if len(existing) > 12 else "")
        archive_errors = "".join(f"\n  {message}" for message in self._archive_errors)
        return InputError(
            f"{self.path} lacks {' and '.join(names)}.\n  Found: {listing or 'no annotation file'}."
            f"{archive_errors}\n  Required: {self._required_files}"
        )

    def require_files(self, results: Mapping[str, object], *names: str) -> list[File]:
        """Return the companion files `names`.

        Raise one `InputError` that lists the missing `names` and the empty entries of `results`,
        which maps file descriptions to the results of earlier searches.
        """
        files = {name: self.find_companion(re.escape(name.lower())) for name in names}
        if missing_names := [name for name, result in {**results, **files}.items() if not result]:
            raise self.make_missing_error(*missing_names)
        return [file for file in files.values() if file]


def group_by_split(matches: Sequence[SourceFile]) -> dict[str, File]:
    """Return the only file of each split. A file whose path names no split is `train`."""
    files: dict[str, File] = {}
    for match in matches:
        split = match.split or "train"
        if split in files:
            raise InputError(
                f"{files[split]} and {match.file} are both the {split} split. Remove one, or "
                "name them train, val and test."
            )
        files[split] = match.file
    return {split: files[split] for split in SPLIT_PATTERNS if split in files}


def _filter_by_name(files: Iterable[SourceFile], pattern: str) -> list[SourceFile]:
    return [file for file in files if re.fullmatch(pattern, file.relative_path.rpartition("/")[2])]
