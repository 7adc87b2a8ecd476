"""Stored datasets, predictions and JSON files are verified when read, and flushed when written."""

import json
import os
import shutil
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest

import sgg
from sgg.data_prep.files import read_versioned, write_atomically, write_json
from sgg.data_prep.store import is_dataset_file, write_dataset
from sgg.evaluation.predictions import hdf5
from tests.data_prep.damage import save_source
from tests.data_prep.importers.test_jsonl import LINE
from tests.stored.test_stored import STORED

VOCABULARY = sgg.Vocabulary(["man", "hat"], ["on", "wears"])


def write_example_dataset(path):
    with save_source({"train.jsonl": [LINE | {"video": "first"}]}) as source:
        write_dataset(sgg.open_dataset(source), path)


def read_dataset(path):
    dataset = sgg.open_dataset(path)
    split = dataset.split("train")
    return (
        dataset.fingerprint,
        dataset.notes,
        split.image_paths,
        split.tags,
        split.raw_pixels.tolist(),
    )


def write_example_predictions(path):
    fields = {
        "boxes": [[0, 0, 5, 5], [1, 1, 9, 9]],
        "labels": [0, 1],
        "scores": [0.5, 0.25],
        "pairs": [[0, 1]],
        "predicate_scores": [[0.25, 0.75]],
    }
    sgg.write_predictions(path, [sgg.Prediction(id=id, **fields) for id in "ab"], VOCABULARY)


def read_predictions(path, vocabulary=VOCABULARY):
    return [
        [np.asarray(getattr(prediction, name)).tolist() for name in ("id", *hdf5.COLUMNS)]
        for prediction in sgg.read_predictions(path, vocabulary)
    ]


each_hdf5_format = pytest.mark.parametrize(
    ("write_file", "read_file"),
    [(write_example_dataset, read_dataset), (write_example_predictions, read_predictions)],
)


def flip_bit(content, index):
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


@each_hdf5_format
def test_flipped_bit_in_any_hdf5_column_is_refused(tmp_path, write_file, read_file):
    write_file(path := tmp_path / "file.h5")
    content, names = path.read_bytes(), []
    assert b"GCOL" not in content and b"HEAP" not in content
    with h5py.File(path) as file:
        file.visit(names.append)
        offsets = {n: file[n].id.get_offset() for n in names if isinstance(file[n], h5py.Dataset)}
    assert len(offsets) > 8
    for name, offset in offsets.items():
        path.write_bytes(flip_bit(content, offset))
        with pytest.raises(sgg.InputError, match=f"{name} does not match its checksum"):
            read_file(path)


@each_hdf5_format
def test_flipped_bit_anywhere_never_changes_hdf5_content(tmp_path, write_file, read_file):
    write_file(path := tmp_path / "file.h5")
    content, expected = path.read_bytes(), read_file(path)
    for index in range(0, len(content), max(1, 61 // int(os.environ.get("SGG_FUZZ", 1)))):
        path.write_bytes(flip_bit(content, index))
        try:
            assert read_file(path) == expected
        except sgg.InputError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize("name", ["blocks/1", "blocks/0/scores", "checksums"])
def test_removed_block_or_optional_column_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(hdf5, "BLOCK_ROWS", 1)
    write_example_predictions(path := tmp_path / "file.h5")
    with h5py.File(path, "r+") as file:
        del file[name]
    with pytest.raises(sgg.InputError, match="damaged or was edited"):
        read_predictions(path)


def test_version_1_files_open_without_parsing_string_heap(tmp_path):
    expected = sgg.open_dataset(STORED / "dataset.h5")
    for name in ("dataset.h5", "vtranse-predictions.h5"):
        content = bytearray((STORED / name).read_bytes())
        heap_offset = content.index(b"GCOL")
        content[heap_offset : heap_offset + 24] = bytes(24)
        (tmp_path / name).write_bytes(content)
    assert is_dataset_file(tmp_path / "dataset.h5") and not is_dataset_file(tmp_path / name)
    assert sgg.open_dataset(tmp_path / "dataset.h5").fingerprint == expected.fingerprint
    vocabulary = expected.vocabulary
    assert read_predictions(tmp_path / name, vocabulary) == read_predictions(
        STORED / name, vocabulary
    )


def test_edited_version_1_dataset_is_refused(tmp_path):
    with h5py.File(path := shutil.copy(STORED / "dataset.h5", tmp_path), "r+") as file:
        file["train/boxes"][0, 0] += 1
    with pytest.raises(sgg.InputError, match="do not match its fingerprint"):
        sgg.open_dataset(path)


class Record(msgspec.Struct):
    format_version: int = 1
    name: str = "café"
    note: str = ""
    metrics: dict[str, float] = msgspec.field(default_factory=lambda: {"b": 1.0, "a": 1e-7})


def read_record(path):
    return read_versioned(path, Record, "a record", 1)


@pytest.mark.parametrize("indent", [0, 2])
def test_reformatted_json_matches_checksum(tmp_path, indent):
    write_json(path := tmp_path / "record.json", Record(), indent=indent)
    assert read_record(path) == Record()
    content = json.loads(path.read_bytes())
    content["metrics"]["b"] = 1
    text = json.dumps(content, indent=4, sort_keys=True).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_record(path) == Record()


def test_edited_json_is_refused_until_checksum_is_deleted(tmp_path):
    write_json(path := tmp_path / "record.json", Record())
    path.write_bytes(path.read_bytes().replace(b"1.0", b"3.0"))
    with pytest.raises(sgg.InputError, match=r'record\.json is damaged.* delete its "checksum"'):
        read_record(path)
    content = json.loads(path.read_bytes())
    del content["checksum"]
    path.write_text(json.dumps(content))
    assert read_record(path).metrics["b"] == 3


def test_exported_json_has_no_checksum(tmp_path):
    write_json(path := tmp_path / "vocabulary.json", VOCABULARY)
    assert json.loads(path.read_bytes()).keys() == {"objects", "predicates"}


@pytest.mark.parametrize("member", ["", "nested/file"])
def test_atomic_flushes_content_before_rename_and_parent_after(tmp_path, monkeypatch, member):
    output, flushes = tmp_path / "output", set()
    monkeypatch.setattr(os, "fsync", lambda fd: flushes.add((os.fstat(fd).st_ino, output.exists())))
    with write_atomically(output) as temporary_path:
        Path(temporary_path, member).parent.mkdir(parents=True, exist_ok=True)
        Path(temporary_path, member).write_text("content")
    expected = {(path.stat().st_ino, False) for path in (output, *output.rglob("*"))}
    assert flushes == expected | {(tmp_path.stat().st_ino, True)}
