"""Unknown keys and files are reported, and are not mistaken for the expected ones."""

import json
from pathlib import Path

import pytest

import sgg
from sgg.data_prep.errors import InputError
from sgg.data_prep.importers.image_index import ImageFinder
from sgg.data_prep.records import read_records

OBJECT = {"box": [0, 0, 10, 10], "label": "man"}
RELATION = {"subject": 0, "predicate": "on", "object": 1}


def write_record(path: Path, **fields: object) -> Path:
    path.write_text(json.dumps({"id": 1, "objects": [OBJECT, OBJECT], **fields}))
    return path


@pytest.mark.parametrize(
    "fields",
    [
        {"triplets": [[0, 1, "on"]]},
        {"edges": [{"source": 0, "target": 1}]},
        {"pred_relations": [[0, 1, 0]]},
        {"graph": [RELATION]},
    ],
)
def test_relations_under_an_unknown_key_are_an_error(tmp_path, fields):
    path = tmp_path / "test.jsonl"
    with pytest.raises(InputError, match=f"unknown key '{next(iter(fields))}'.*relations"):
        list(read_records(write_record(path, **fields)))
    assert len(list(read_records(write_record(path, relations=[], **fields)))) == 1


@pytest.mark.parametrize("fields", [{"links": ["a.html"]}, {"regions": [{"x": 1}]}, {"edges": 4}])
def test_unrelated_keys_are_accepted_without_relations(tmp_path, fields):
    assert len(list(read_records(write_record(tmp_path / "test.jsonl", **fields)))) == 1


@pytest.mark.parametrize(
    "fields", [{"attributes": {"confidence": 0.3}}, {"meta": {"score": 93}}, {"value": "0.3"}]
)
def test_nested_or_quoted_object_score_is_an_error(tmp_path, fields):
    path = write_record(tmp_path / "test.jsonl", objects=[OBJECT | fields])
    with pytest.raises(InputError, match=f"unknown key '{next(iter(fields))}'"):
        list(read_records(path, scored=True))


@pytest.mark.parametrize(
    "fields",
    [{"attributes": {"age": 30}}, {"file": "0.5.png"}, {"iscrowd": 0}, {"isCrowd": 1}],
)
def test_unrelated_object_keys_are_accepted(tmp_path, fields):
    path = write_record(tmp_path / "test.jsonl", objects=[OBJECT | fields])
    assert len(list(read_records(path, scored=True))) == 1


@pytest.mark.parametrize("file_name", ["test.json", "val.ndjson"])
def test_split_with_another_extension_is_reported(tmp_path, file_name):
    for name in ("train.jsonl", file_name):
        write_record(tmp_path / name, relations=[RELATION])
    assert any(f"{file_name} is not read" in note for note in sgg.open_dataset(tmp_path).notes)


@pytest.mark.parametrize("directory", ["masks", "depth", "SegmentationClass", "gt_masks/cam1"])
def test_derived_file_does_not_replace_a_missing_image(tmp_path, directory):
    derived_path = tmp_path / directory / "2.png"
    derived_path.parent.mkdir(parents=True)
    derived_path.touch()
    assert ImageFinder(tmp_path).find("2.png") == str(derived_path)

    (tmp_path / "1.jpg").touch()
    index = ImageFinder(tmp_path)
    assert index.find("2.jpg") == index.find("2.png") == ""
    assert index.find(f"{directory}/2.png") == str(derived_path)
