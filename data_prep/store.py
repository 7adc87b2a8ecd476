"""The dataset file: all columns in one HDF5 file, with the vocabulary and the fingerprint."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from sgg.data_prep.dataset import SPLITS, Dataset, ImportStep, Split
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import write_atomically
from sgg.data_prep.hdf5 import ColumnReader, create_hdf5, open_hdf5
from sgg.data_prep.importers import ImportOptions, read_source
from sgg.data_prep.validation.problems import Problems
from sgg.data_prep.vocabulary import Vocabulary

FORMAT, VERSION = "sgg-dataset", 2


def write_dataset(dataset: Dataset, path: Path) -> None:
    with write_atomically(path) as temporary, create_hdf5(temporary, FORMAT, VERSION) as writer:
        writer.write_attribute("fingerprint", dataset.fingerprint)
        for name in ("vocabulary", "notes", "steps", "origin"):
            writer.write_json(name, getattr(dataset, name))
        for name, split in dataset.splits.items():
            json_columns = {"ids": split.ids, "photos": split.image_paths, "tags": split.tags}
            for column, values in json_columns.items():
                writer.write_json(f"{name}/{column}", values)
            for column in (*Split.ARRAYS, "raw_pixels"):
                writer.write_array(f"{name}/{column}", getattr(split, column))


def is_dataset_file(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path, "an imported dataset") as file:
        return ColumnReader(file, path, "Remove it.").has_attribute("format", FORMAT)


def open_dataset(path: str | Path) -> Dataset:
    """Open an imported dataset, or a JSON Lines directory."""
    problems = Problems()
    dataset = open_with_problems(Path(path), problems)
    problems.raise_errors(f"sgg data check {path}")
    problems.log_warnings()
    return dataset


def open_with_problems(path: Path, problems: Problems) -> Dataset:
    """Open the dataset at `path`, appending errors in individual records to `problems`."""
    if path.is_dir():
        return read_source("jsonl", path, ImportOptions(), problems, depth=0)
    if ".jsonl" in path.name.lower() and path.exists():
        raise InputError(f"{path} is one split. Pass the directory that contains it: {path.parent}")
    if path.suffix.lower() in (".json", ".csv", ".zip") and path.exists():
        raise InputError(f"{path} is not an imported dataset. Make one with `sgg data import`.")
    with open_hdf5(path, "an imported dataset") as file:
        reader = ColumnReader(file, path, "Import it again.")
        reader.check_format(FORMAT, VERSION, "Make a dataset with `sgg data import`.")
        names = reader.list_members("/")
        splits = {name: _read_split(reader, name) for name in SPLITS if name in names}
        dataset = Dataset(
            path.stem,
            reader.read_json("vocabulary", Vocabulary),
            splits,
            reader.read_json("notes", list[str]),
            reader.read_json("steps", list[ImportStep]),
            reader.read_json("origin", str | None),
            {name: f"{path}, {name}" for name in splits},
        )
        if not reader.has_attribute("fingerprint", dataset.fingerprint):
            raise reader.make_damage_error("its annotations do not match its fingerprint")
    if dataset.origin == "vg-raw" and "150" in dataset.name:
        dataset.name += " (a rebuild, not VG150)"
    return dataset


def _read_split(reader: ColumnReader, name: str) -> Split:
    """Read the split `name` and check its shapes, which the fingerprint does not cover."""
    image_count = len(ids := reader.read_json(f"{name}/ids", list[str]))
    image_paths = reader.read_json(f"{name}/photos", list[str])
    tags = reader.read_json(f"{name}/tags", dict[str, list[Any]])
    if any(len(values) != image_count for values in (image_paths, *tags.values())):
        raise reader.make_damage_error(f"{name} does not have one path and one tag value per image")
    return Split(
        ids=ids,
        image_paths=image_paths,
        sizes=reader.read_array(f"{name}/sizes", np.int64, image_count, 2),
        box_offsets=reader.read_offsets(f"{name}/box_offsets", image_count),
        boxes=reader.read_array(f"{name}/boxes", np.float32, -1, 4),
        labels=reader.read_array(f"{name}/labels", np.int64, -1),
        relation_offsets=reader.read_offsets(f"{name}/relation_offsets", image_count),
        relations=reader.read_array(f"{name}/relations", np.int64, -1, 3),
        raw_pixels=reader.read_array(f"{name}/raw_pixels", np.bool_, image_count),
        tags=tags,
    )
