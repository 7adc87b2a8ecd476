"""The result schema: the metrics of one model on one task, with their provenance."""

import os
import platform
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import read_versioned, write_json
from sgg.data_prep.task import Task

VERSION = 1
DEFAULT_KS = (20, 50, 100)
CAUSES = ("Box not found", "Wrong label", "Wrong predicate", "Ranked too low")

# These bounds are checked when a file is read.
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=2**53)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
OptionalIndex = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]


class PerImage(msgspec.Struct):
    """The first hit of every scored relation. Image i has the next `relations[i]` entries."""

    ids: list[str]
    relations: list[Annotated[int, msgspec.Meta(ge=1)]]
    predicate_names: list[str]
    predicates: list[Count]
    ranks: list[OptionalIndex]  # 0-based; -1 for no hit within the largest K
    ng_ranks: list[OptionalIndex]


class GalleryImage(msgspec.Struct):
    """One image of the report's gallery. An object is (name, box); relations index objects."""

    id: str
    size: tuple[int, int]
    true_objects: list[tuple[str, tuple[float, float, float, float]]]
    true_relations: list[tuple[Count, Count, Count]]  # in the order of `PerImage`
    objects: list[tuple[str, tuple[float, float, float, float]]]
    triplets: list[tuple[Count, Count, Count, Count]]  # subject, object, predicate, 0-based rank
    image_path: str | None = msgspec.field(default=None, name="photo")  # stored as relative path
    image_digest: str | None = msgspec.field(default=None, name="photo_digest")
    raw_pixels: bool = False

    def has_valid_indices(self, num_predicates: int) -> bool:
        graphs = (self.true_objects, self.true_relations), (self.objects, self.triplets)
        return all(
            max(row[:2]) < len(objects) and row[2] < num_predicates
            for objects, rows in graphs
            for row in rows
        )


class Diagnosis(msgspec.Struct):
    """Error analysis. The first two lists have one entry per relation of `PerImage`."""

    causes: list[Count]  # index into CAUSES; applies at every K at which the relation is missed
    # The top predicate of the highest-scoring matching pair, or -1 if no pair matches.
    predicted_predicates: list[OptionalIndex] = msgspec.field(name="called")
    examples: list[GalleryImage]


class PerPredicate(msgspec.Struct):
    relations: Count
    group: str | None  # head, body or tail
    metrics: dict[str, NonNegative | None]


class Cost(msgspec.Struct):
    """Wall-clock times of the relation model, excluding the shared detector."""

    training_seconds: NonNegative
    ms_an_image: NonNegative


class Result(msgspec.Struct, kw_only=True):
    """The outcome of an evaluation. `metrics` are fractions (PRank is a rank), or None."""

    format_version: int = VERSION
    metrics: dict[str, NonNegative | None]
    model: str | None = None
    task: Task
    protocol: str
    averaging: Literal["per image", "pooled"] = "per image"
    dataset: str | None = None
    dataset_fingerprint: str | None = None
    split: str | None = None
    images: Count  # included in the averages
    images_without_relations: Count = 0  # excluded from the averages
    images_without_prediction: Count = 0  # scored 0 or excluded, depending on the protocol
    zero_shot: str | None = None  # which triplets count as zero-shot
    zero_shot_relations: Count = 0
    predicate_groups: str | None = None  # the source of the head, body and tail groups
    threshold: float | None = None
    variant: str | None = None  # settings that differ from the named model's
    given_box_rule: str | None = None
    detector: str | None = None
    preset: str | None = None
    seed: int | None = None
    device: str | None = None
    run_fingerprint: str | None = None
    recipe_fingerprint: str | None = None  # the same for all seeds of one recipe
    # Likewise, but without the trained task. If None, `recipe_fingerprint` may omit the lineage.
    cross_task_fingerprint: str | None = None
    predictions_file: str | None = None  # the source of `model`'s default; stored as relative path
    photos_fingerprint: str | None = None
    cost: Cost | None = None  # from `sgg benchmark`
    warnings: list[str] = []
    caveats: list[str] = []  # for the footnotes of tables
    versions: dict[str, str] = {}
    per_predicate: dict[str, PerPredicate] = {}
    per_image: PerImage | None = None
    diagnosis: Diagnosis | None = None

    def __repr__(self) -> str:
        recalls = {key: self.metrics[key] for key in self.metrics if key.startswith(("R@", "mR@"))}
        return f"Result({self.task}, {self.protocol}, {self.images} images, {recalls}, ...)"

    @property
    def ks(self) -> list[int]:
        return [int(key[2:]) for key in self.metrics if key[:2] == "R@" and key[2:].isdecimal()]

    def save(self, path: str | Path) -> None:
        """Write JSON to `path`, with file paths made relative to its directory."""
        directory = Path(path).resolve().parent
        result = self._map_paths(lambda file: os.path.relpath(file, directory))
        write_json(Path(path), result, indent=0)

    @classmethod
    def load(cls, path: str | Path) -> "Result":
        """Read and validate the JSON file at `path`."""
        result = read_versioned(Path(path), cls, "a result, as `--json` writes them", VERSION)
        if not result._is_consistent():
            raise InputError(f"{path}: its per-relation values are inconsistent. Score it again.")
        directory = Path(path).resolve().parent
        return result._map_paths(lambda file: os.path.normpath(directory / file))

    def _map_paths(self, convert: Callable[[str], str]) -> "Result":
        path = self.predictions_file
        result = replace(self, predictions_file=path and convert(path))
        if not self.diagnosis:
            return result
        examples = [
            replace(example, image_path=example.image_path and convert(example.image_path))
            for example in self.diagnosis.examples
        ]
        return replace(result, diagnosis=replace(self.diagnosis, examples=examples))

    def _is_consistent(self) -> bool:
        if not (per_image := self.per_image):
            return not self.diagnosis
        diagnosis = self.diagnosis or Diagnosis([], [], [])
        columns = [per_image.predicates, per_image.ranks, per_image.ng_ranks]
        columns += [diagnosis.causes, diagnosis.predicted_predicates] if self.diagnosis else []
        counts = dict(zip(per_image.ids, per_image.relations, strict=False))
        size = len(per_image.predicate_names)
        return (
            len(per_image.ids) == len(per_image.relations) == len(counts)
            and {*map(len, columns)} == {sum(per_image.relations)}
            and max(per_image.predicates + diagnosis.predicted_predicates, default=-1) < size
            and max(diagnosis.causes, default=0) < len(CAUSES)
            and all(counts.get(item.id) == len(item.true_relations) for item in diagnosis.examples)
            and all(item.has_valid_indices(size) for item in diagnosis.examples)
        )


ResultSource = Result | str | Path


def list_result_files(directory: Path) -> list[Path]:
    """Sorted so that `freq-sgdet-seed0` comes before `freq-overlap-sgdet-seed0`."""
    return sorted(directory.glob("*.json"), key=lambda file: file.stem.rsplit("-", 2))


def load_results(sources: ResultSource | Iterable[ResultSource]) -> list[Result]:
    """Load `Result` objects, result files, and directories of files or of `sgg benchmark`."""
    results = []
    for source in [sources] if isinstance(sources, ResultSource) else sources:
        if isinstance(source, Result):
            results.append(source)
            continue
        path = Path(source, "results") if Path(source, "results").is_dir() else Path(source)
        if (path / "run.json").exists():
            raise InputError(f"{path} is a run. Write its result with `sgg eval --json`.")
        files = list_result_files(path)
        results += map(Result.load, files if path.is_dir() else [path])
        if path.is_dir() and not files:
            raise InputError(f"{source} contains no .json result. Write one with --json.")
    if not results:
        raise InputError("No result to show. Provide at least one.")
    return results


def get_versions(*packages: str) -> dict[str, str]:
    """Return the installed versions of Python, sgg-suite, NumPy and `packages`."""
    names = ("sgg-suite", "numpy", *packages)
    return {"python": platform.python_version()} | {name: version(name) for name in names}
