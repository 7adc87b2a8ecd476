"""Scoring of a whole split, from a prediction file of any format or from a model's output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from sgg.data_prep.dataset import Dataset, Split, map_names
from sgg.data_prep.errors import InputError
from sgg.data_prep.graph import ArrayLike, Prediction
from sgg.data_prep.task import Task
from sgg.data_prep.validation.annotations import find_validation_errors
from sgg.data_prep.validation.problems import Problems
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.box_checks import BoxChecker
from sgg.evaluation.evaluator import Evaluator, score_predictions
from sgg.evaluation.metrics.frequency import validate_triplets
from sgg.evaluation.metrics.precision import WMAP_METRICS
from sgg.evaluation.predictions import FORMAT_BY_EXTENSION, jsonl, sgb, sgb_custom, sgbench, vrd
from sgg.evaluation.predictions.sgb_custom import DEFAULT_NETWORK_SIDES
from sgg.evaluation.predictions.torch_files import read_zero_shot
from sgg.evaluation.published import get_published_vocabulary
from sgg.evaluation.result import DEFAULT_KS, Result
from sgg.evaluation.tables.rows import get_default_model_name

FORMATS = ("jsonl", "hdf5", "sgb", "sgb-custom", "sgbench", "vrd")
FORMAT_NAME_BY_SUFFIX = {
    **{key: module.__name__.rpartition(".")[2] for key, module in FORMAT_BY_EXTENSION.items()},
    ".pytorch": "sgb",
    "custom_prediction.json": "sgb-custom",
    ".mat": "vrd",
}


@dataclass
class ScoringConfig:
    """`Evaluator` options for several protocols. `zero_shot` may be the published file's path."""

    task: Task
    protocols: Sequence[str] = ("standard",)
    zero_shot: str | Path | ArrayLike = None
    ks: Sequence[int] = DEFAULT_KS
    threshold: float | None = None
    box_ap: bool = False

    def __post_init__(self) -> None:
        is_file = isinstance(self.zero_shot, str | Path)
        self._file_triplets = read_zero_shot(Path(self.zero_shot)) if is_file else None

    def build_evaluators(
        self,
        vocabulary: Vocabulary,
        data: Dataset | None,
        ground_truth: Split,
        model_vocabulary: Vocabulary | None = None,
    ) -> list[Evaluator]:
        """Return one evaluator per protocol. `data` provides `train`, in any class order."""
        train, unseen = None, self.zero_shot
        source = data.vocabulary if data else vocabulary
        if data and data.splits.get("train"):
            train = _remap_triplets(data.split("train").get_triplets(), source, vocabulary)
        if self._file_triplets is not None:
            unseen = validate_triplets(self._file_triplets, source, f"{self.zero_shot}, minus 1")
            unseen = _remap_triplets(unseen, get_published_vocabulary(source), vocabulary)
        elif unseen is not None:
            unseen = validate_triplets(unseen, source, "zero_shot")
            unseen = _remap_triplets(unseen, source, vocabulary)
        options: dict[str, Any] = {
            "ks": self.ks,
            "threshold": self.threshold,
            "box_ap": self.box_ap,
            "diagnose": ground_truth,
            "model_vocabulary": model_vocabulary,
        }
        return [
            Evaluator(vocabulary, self.task, protocol, unseen, train=train, **options)
            for protocol in self.protocols
        ]

    def score_file(
        self,
        path: Path,
        data: Dataset | None,
        split: str = "test",
        format: str | None = None,
        network_sides: tuple[int, int] = DEFAULT_NETWORK_SIDES,
    ) -> list[Result]:
        """Return one result per protocol. `format` defaults to what the name of `path` implies."""
        format = _resolve_format(path, format)
        if format != "sgb-custom" and tuple(network_sides) != DEFAULT_NETWORK_SIDES:
            raise InputError(f"--network-sides has no effect on format {format}. Remove it.")
        if format == "sgb":
            return self._score_dump(sgb.Dump(path), data, split)
        if data is None:
            raise InputError(f"{path} contains no ground truth. Specify the dataset with --data.")
        targets, vocabulary = data.split(split), data.vocabulary
        model_vocabulary = vocabulary
        if format == "sgb-custom":
            model_vocabulary = sgb_custom.read_model_vocabulary(path, vocabulary)
            predictions = sgb_custom.read(path, model_vocabulary, targets, self.task, network_sides)
        elif format == "sgbench":
            if self.threshold is not None or self.box_ap:
                raise InputError(f"{path} has no scores, which --threshold and --box-ap need.")
            predictions = sgbench.read(path)
        elif format == "vrd":
            predictions = vrd.read(path, targets, self.task)
        elif format == "jsonl" and self.task is Task.SGDET:
            predictions = jsonl.read(path, vocabulary, _get_known_sizes(data, targets))
        else:
            predictions = FORMAT_BY_EXTENSION[f".{format}"].read(path, vocabulary)
        evaluators = self.build_evaluators(vocabulary, data, targets, model_vocabulary)
        results = _run_evaluators(path, evaluators, targets, predictions)
        for result in results if format == "sgbench" else ():  # AP needs scores across images
            result.metrics |= dict.fromkeys(result.metrics.keys() & WMAP_METRICS)
        return [attach_dataset(result, data, split) for result in results]

    def _score_dump(self, dump: sgb.Dump, data: Dataset | None, split: str) -> list[Result]:
        """Score against the dump's ground truth. `data` names the classes, and equal images."""
        targets, triplets = dump.ground_truth, self._file_triplets
        if data:
            vocabulary = get_published_vocabulary(data.vocabulary)
        else:
            min_labels = 0 if triplets is None else int(triplets[:, :2].max(initial=-1)) + 1
            vocabulary = dump.infer_vocabulary(min_labels)
        Problems(find_validation_errors(targets, vocabulary, str(dump.path))).raise_errors()
        if (
            data
            and (known := data.splits.get(split))
            and _are_equal(targets, known.remap_classes(data.vocabulary, vocabulary, data.name))
        ):
            targets.ids, targets.image_paths = known.ids, known.image_paths
            source, name = data, split
        else:
            source, name = Dataset("the dump's own truth", vocabulary, {"test": targets}), None
        predictions = dump.iter_predictions(vocabulary, self.task)
        evaluators = self.build_evaluators(vocabulary, data, targets)
        results = _run_evaluators(dump.path, evaluators, targets, predictions)
        return [attach_dataset(result, source, name) for result in results]


def score_file(
    path: str | Path,
    data: Dataset | None = None,
    task: str = "sgdet",
    *,
    split: str = "test",
    format: str | None = None,
    protocol: str = "standard",
    network_sides: tuple[int, int] = DEFAULT_NETWORK_SIDES,
    **options: Any,
) -> Result:
    """Score a file like `sgg score`. `options` are `zero_shot`, `ks`, `threshold` and `box_ap`."""
    config = ScoringConfig(Task.parse(task), [protocol], **options)
    return config.score_file(Path(path), data, split, format, network_sides)[0]


def attach_dataset(result: Result, data: Dataset, split: str | None) -> Result:
    """Return a copy of `result` that records the dataset and split it was scored on."""
    return replace(result, dataset=data.name, dataset_fingerprint=data.fingerprint, split=split)


def _get_known_sizes(data: Dataset, split: Split) -> dict[str, list[int]]:
    """Return (width, height) by image id, except where the import may have assumed the size."""
    has_assumed_sizes = any("have no stated size" in note for note in data.notes)
    images = zip(split.ids, split.sizes.tolist(), split.image_paths, strict=True)
    return {id: size for id, size, path in images if path or not has_assumed_sizes}


def _run_evaluators(
    path: Path, evaluators: list[Evaluator], split: Split, predictions: Iterable[Prediction]
) -> list[Result]:
    checker = BoxChecker(split, evaluators[0].task)
    try:
        results = score_predictions(evaluators, split, checker.check_predictions(predictions))
    except InputError as error:
        has_path = str(error).startswith((str(path), str(path.with_name(vrd.IMAGE_LIST))))
        raise InputError(str(error) if has_path else f"{path}: {error}") from None
    model, file = get_default_model_name(path), str(path.parent.resolve() / path.name)
    return [
        replace(result, model=model, predictions_file=file, warnings=checker.get_warnings())
        for result in results
    ]


def _resolve_format(path: Path, format: str | None) -> str:
    if format is None:
        for suffix, name in FORMAT_NAME_BY_SUFFIX.items():
            if path.name.lower().endswith(suffix):
                return name
        raise InputError(f"{path}: cannot infer the format. Pass --format: {', '.join(FORMATS)}.")
    name = format.strip().lower().replace("h5", "hdf5")
    if name not in FORMATS:
        raise InputError(f"Unknown format {format!r}. Use {', '.join(FORMATS)}.")
    return name


def _remap_triplets(triplets: np.ndarray, source: Vocabulary, target: Vocabulary) -> np.ndarray:
    """Remap class triplets [T, 3] by name, and drop those with a class that `target` lacks."""
    labels = map_names(source.objects, target.objects)
    predicates = map_names(source.predicates, target.predicates)
    rows = np.column_stack([labels[triplets[:, :2]], predicates[triplets[:, 2]]])
    return rows[(rows >= 0).all(1)]


def _are_equal(a: Split, b: Split) -> bool:
    names = ("box_offsets", "labels", "relation_offsets", "relations")
    is_equal = all(np.array_equal(getattr(a, name), getattr(b, name)) for name in names)
    return is_equal and np.allclose(a.boxes, b.boxes, atol=0.01)
