"""Image sizes, split names and score keys are read correctly or rejected."""

import json
from pathlib import Path

import pytest

import sgg
from sgg.data_prep.errors import InputError
from sgg.data_prep.importers.source import SourceFile
from sgg.data_prep.records import read_records
from sgg.evaluation.predictions import jsonl
from sgg.evaluation.scoring import score_file

OBJECT = {"box": [0, 0, 10, 10], "label": "man"}
RELATION = {"subject": 0, "predicate": "on", "object": 1}


def write_record(path: Path, **fields: object) -> Path:
    record = {"id": 1, "objects": [OBJECT, OBJECT], "relations": [RELATION | {"score": 1}]}
    path.write_text(json.dumps(record | fields))
    return path


def test_sgdet_rejects_a_different_image_size(tmp_path):
    write_record(tmp_path / "test.jsonl", width=40, height=30)
    data = sgg.open_dataset(tmp_path)
    path = write_record(tmp_path / "model.jsonl", width=80, height=60)
    with pytest.raises(InputError, match=r"image '1'.*80x60.*40x30.*Rescale"):
        score_file(path, data)
    score_file(path, data, "predcls")
    jsonl.write(path, list(jsonl.read(path, data.vocabulary)), data.vocabulary)
    score_file(path, data)
    score_file(write_record(path, width=41, height=29), data)


def test_assumed_image_size_is_not_compared(tmp_path):
    write_record(tmp_path / "test.jsonl")
    data = sgg.open_dataset(tmp_path)
    score_file(write_record(tmp_path / "model.jsonl", width=80, height=60), data)


@pytest.mark.parametrize(
    ("name", "expected_split"),
    [
        ("instancesTest.json", "test"),
        ("COCOVal2017.json", "val"),
        ("test-dev.json", "test"),
        ("testDev/a.json", "test"),
        ("dev.json", "val"),
        ("DevKit/latest.json", None),
    ],
)
def test_split_is_parsed_from_the_path(name, expected_split):
    assert SourceFile(Path(name), name.lower()).split == expected_split


@pytest.mark.parametrize("fields", [{"p": 93}, {"p": "93"}, {"valid": 1}, {"value": -2.5}])
def test_unknown_numeric_key_requires_a_score(tmp_path, fields):
    path = write_record(tmp_path / "model.jsonl", objects=[OBJECT | fields])
    with pytest.raises(InputError, match=f"unknown key '{next(iter(fields))}'"):
        list(read_records(path, scored=True))
    assert list(
        read_records(write_record(path, objects=[OBJECT | fields | {"score": 1}]), scored=True)
    )


@pytest.mark.parametrize("key", ["id", "category_id", "trackID", "box_index", "idx", "area"])
def test_id_index_and_area_are_accepted_without_a_score(tmp_path, key):
    path = write_record(tmp_path / "model.jsonl", objects=[OBJECT | {key: 93}])
    assert list(read_records(path, scored=True))
