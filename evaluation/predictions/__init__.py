"""Prediction files. Reading and writing are streamed, and classes are matched by name."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from sgg.data_prep.errors import InputError
from sgg.data_prep.files import write_atomically
from sgg.data_prep.graph import Prediction
from sgg.data_prep.output_paths import check_output_file
from sgg.data_prep.vocabulary import Vocabulary
from sgg.evaluation.checks import check_prediction
from sgg.evaluation.predictions import hdf5, jsonl

FORMAT_BY_EXTENSION = {".h5": hdf5, ".hdf5": hdf5, ".jsonl": jsonl, ".jsonl.gz": jsonl}


def _get_format_module(path: Path) -> ModuleType:
    for extension, module in FORMAT_BY_EXTENSION.items():
        if path.name.lower().endswith(extension):
            return module
    extensions = ", ".join(FORMAT_BY_EXTENSION)
    raise InputError(f"{path}: the name of a prediction file must end in {extensions}.")


def check_predictions_path(path: Path) -> None:
    """Raise `InputError` unless `path` has a supported extension and is writable."""
    _get_format_module(path)
    check_output_file(path)


def write_predictions(
    path: str | Path, predictions: Iterable[Prediction], vocabulary: Vocabulary
) -> None:
    """Atomically write `predictions` as HDF5 or JSON Lines, by the extension of `path`."""

    def iter_validated() -> Iterator[Prediction]:
        for prediction in predictions:
            check_prediction(prediction, vocabulary)
            yield prediction

    module = _get_format_module(Path(path))
    with write_atomically(Path(path)) as temporary_path:
        module.write(temporary_path, iter_validated(), vocabulary)


def read_predictions(path: str | Path, vocabulary: Vocabulary) -> Iterator[Prediction]:
    """Yield the predictions in `path`, with class indices remapped to `vocabulary`."""
    return _get_format_module(Path(path)).read(Path(path), vocabulary)
