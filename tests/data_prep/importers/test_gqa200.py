"""The GQA-200 importer."""

import pytest
from hypothesis import given
from PIL import Image

import sgg
from sgg.data_prep.importers import gqa200
from tests.data_prep.damage import (
    DELETE,
    SetValue,
    allow_input_error,
    configure_fuzzing,
    generate_faults,
    save_source,
)
from tests.data_prep.files import describe_relations, import_source

SPLIT = {
    "filenames_all": ["5.jpg", "6.jpg", "7.jpg"],
    "img_info_all": [{"width": 100, "height": 50}] * 3,
    "gt_boxes_all": [[[1, 2, 30, 40], [10.5, 0, 120, 50]]] * 3,
    "gt_classes_all": [[2, 1]] * 3,
    "relationships_all": [[[0, 1, 2]], [], [[1, 0, 1], [1, 0, 1]]],
}
SOURCE = {
    "GQA_200_Train.json": SPLIT,
    "GQA_200_Test.json": SPLIT | {"filenames_all": ["8.jpg", "9.jpg", "10.jpg"]},
    "GQA_200_ID_Info.json": {
        "ind_to_classes": ["__background__", "man", "hat"],
        "ind_to_predicates": ["__background__", "wearing", "on"],
    },
}
TRAIN, TEST, CLASS_LISTS = SOURCE


def test_import_matches_hand_computed_graphs():
    with save_source(SOURCE) as directory:
        Image.new("RGB", (100, 50)).save(directory / "5.jpg")
        (directory / "GQA_200_Test.json.gz").touch()
        data = import_source("gqa200", directory)
    hat, man = ("hat", [1, 2, 30, 40]), ("man", [10.5, 0, 99, 49])
    assert data.vocabulary == sgg.Vocabulary(["man", "hat"], ["wearing", "on"])
    assert describe_relations(data, "train") == {
        "5": [(*hat, "on", *man)],
        "7": [(*man, "wearing", *hat)] * 2,
    }
    assert list(data.splits) == ["train", "test"]
    assert data.split("train").get_file_names() == [str(directory.resolve() / "5.jpg"), "7.jpg"]
    notes = "\n".join(data.notes)
    assert f"1 images of {TEST} with no box or no relation" in notes
    assert "2 of 4 boxes of test exceed" in notes and "GQA_200_Test.json.gz is not read" in notes


@pytest.mark.parametrize(("class_counts", "ids"), [((2, 2), ["10"]), ((200, 100), ["8", "10"])])
def test_entry_is_skipped_only_in_the_published_test_file(monkeypatch, class_counts, ids):
    monkeypatch.setattr(gqa200, "SKIPPED_TEST_INDEX", 0)
    monkeypatch.setattr(gqa200, "PUBLISHED_CLASS_COUNTS", class_counts)
    with save_source(SOURCE) as directory:
        data = import_source("gqa200", directory)
    assert (data.split("train").ids, data.split("test").ids) == (["5", "7"], ids)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((TRAIN, "img_info_all", 0), DELETE, "`img_info_all` has 2"),
        ((TRAIN, "gt_classes_all", 0), [1], r"entry 0 \(5.jpg\): .* 1 classes for 2 boxes"),
        ((TRAIN, "gt_classes_all", 0, 0), 0, "object class index to be from 1 to 2, got 0"),
        ((TEST, "relationships_all", 0, 0, 2), 3, "predicate index to be from 1 to 2, got 3"),
        ((TEST, "relationships_all", 0, 0, 1), 2, "points to an object"),
        ((TEST, "gt_boxes_all", 0, 0), [150, 0, 120, 9], "ends before it starts"),
        ((CLASS_LISTS, "ind_to_classes", 0), "dog", "to start with '__background__'"),
    ],
)
def test_invalid_values_are_rejected(path, value, message):
    with (
        save_source(SOURCE, [SetValue(path, value)]) as directory,
        allow_input_error(directory, message),
    ):
        import_source("gqa200", directory)


@configure_fuzzing(30)
@given(generate_faults(SOURCE))
def test_damaged_files_import_or_raise_input_error(faults):
    with save_source(SOURCE, faults) as directory, allow_input_error(directory):
        import_source("gqa200", directory)
