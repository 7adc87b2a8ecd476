"""Dataset importers, one module per format.

Each module defines `REQUIRED_FILES`, which describes its input for error messages, and
`read_dataset(builder: DatasetBuilder) -> Dataset`.
"""

from importlib import import_module
from pathlib import Path

import numpy as np

from sgg.data_prep.dataset import Dataset
from sgg.data_prep.errors import InputError
from sgg.data_prep.filters import filter_classes
from sgg.data_prep.importers.builder import DatasetBuilder, ImportOptions
from sgg.data_prep.importers.source import MAX_DEPTH, Source
from sgg.data_prep.validation.problems import Problems


def read_source(
    format: str, path: Path, options: ImportOptions, problems: Problems, depth: int = MAX_DEPTH
) -> Dataset:
    """Read the valid records of `path`, searching `depth` directory levels for its files.

    Invalid records are added to `problems`. The dataset is usable only if no error was added.
    """
    if options.images and not options.images.is_dir():
        raise InputError(f"--images {options.images} is not a directory. Check the path.")
    if options.relations and format != "coco":
        raise InputError("--relations applies only to the format coco.")
    if not options.merge and format != "vg-raw":
        raise InputError("--no-merge applies only to the format vg-raw.")
    module = import_module(f"sgg.data_prep.importers.{format.replace('-', '_')}")
    builder = DatasetBuilder(Source(path, module.REQUIRED_FILES, depth), options, problems)
    with np.errstate(over="ignore", invalid="ignore"):  # validation reports boxes that overflow
        dataset = module.read_dataset(builder)
    dataset.origin = format
    if options.images and not any(split.has_images for split in dataset.splits.values()):
        message = f"--images {options.images} contains no image of the dataset. Check the path."
        problems.add("Missing images", message)
    return dataset


def import_dataset(format: str, path: Path, options: ImportOptions | None = None) -> Dataset:
    """Read `path` and filter its classes. Raise `InputError` if any record is invalid."""
    options, problems = options or ImportOptions(), Problems()
    dataset = read_source(format, path, options, problems)
    problems.raise_errors(f"sgg data check {path} --format {format}")
    if format == "vg-raw":  # its importer has already filtered the classes
        return dataset
    return filter_classes(dataset, options.objects, options.predicates)
