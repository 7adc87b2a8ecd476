"""VRD, GQA, Open Images and PSG: published samples and synthetic files."""

import csv
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

import sgg
from tests.data_prep.files import describe_relations, import_source, write_files


@pytest.fixture
def formats(shared):
    return shared / "data/formats"


def test_vrd_preserves_every_relation(formats):
    data = import_source("vrd", formats / "vrd")
    assert [len(data.split(name).relations) for name in ("train", "test")] == [30355, 7638]
    assert sum(map(bool, data.split("test").image_paths)) == 8

    def describe_endpoint(item):
        top, bottom, left, right = item["bbox"]
        return data.vocabulary.objects[item["category"]], [left, top, right, bottom]

    annotations = json.loads((formats / "vrd/annotations_test.json").read_text())
    assert describe_relations(data, "test") == {
        file[:-4]: [
            (
                *describe_endpoint(r["subject"]),
                data.vocabulary.predicates[r["predicate"]],
                *describe_endpoint(r["object"]),
            )
            for r in relations
        ]
        for file, relations in annotations.items()
    }


def test_gqa_matches_reference_parser(formats):
    data = import_source("gqa", formats / "gqa")

    def describe_endpoint(o):
        return o["name"], [o["x"], o["y"], o["x"] + o["w"], o["y"] + o["h"]]

    annotations = json.loads((formats / "gqa/val_sceneGraphs.json").read_text())
    assert describe_relations(data, "val") == {
        id: [
            (*describe_endpoint(o), r["name"], *describe_endpoint(image["objects"][r["object"]]))
            for o in image["objects"].values()
            for r in o["relations"]
        ]
        for id, image in annotations.items()
    }
    assert data.counts == (12, 238, 786) and all(data.split("val").image_paths)


def test_open_images_csv_omits_attributes(formats):
    data = import_source("open-images", formats / "open-images")
    with (formats / "open-images/challenge-2019-validation-vrd.csv").open() as file:
        rows = list(csv.DictReader(file))
    relation_rows = [row for row in rows if row["RelationshipLabel"] != "is"]
    corners = ("XMin", "YMin", "XMax", "YMax")
    endpoints = {
        (row["ImageID"], *(row[key + suffix] for key in ("LabelName", *corners)))
        for row in relation_rows
        for suffix in "12"
    }
    assert data.counts == (
        len({row["ImageID"] for row in rows}),
        len(endpoints),
        len(relation_rows),
    )
    assert any(f"{len(rows) - len(relation_rows):,}" in note for note in data.notes)
    row = next(row for row in relation_rows if row["ImageID"] == "0fa1f463189c8e42")
    man, box, *_ = describe_relations(data, "val")[row["ImageID"]][0]
    fractions = [float(row[f"{corner}1"]) for corner in corners]
    assert man == "Man" and box == pytest.approx(np.multiply(fractions, [1024, 576] * 2))


OPEN_IMAGES = {
    "categories_dict.json": {"obj": ["Man", "Cup"], "rel": ["at", "holds"]},
    "vrd-val-anno.json": [
        {
            "img_fn": "a1",
            "img_size": [50, 40],
            "bbox": [[0, 0, 50, 40], [5, 6, 7, 8]],
            "det_labels": [0, 1],
            "rel": [[0, 1, 1], [1, 1, 0]],
        },
        {"img_fn": "b2", "img_size": [9, 9], "bbox": [], "det_labels": [], "rel": []},
    ],
}


def test_open_images_json_boxes_are_clipped_as_in_pysgg(tmp_path):
    man, cup = ("Man", [0, 0, 49, 39]), ("Cup", [5, 6, 7, 8])
    assert describe_relations(
        import_source("open-images", write_files(tmp_path, OPEN_IMAGES)), "val"
    ) == {
        "a1": [(*man, "holds", *cup), (*cup, "at", *cup)],
        "b2": [],
    }


PSG_IMAGE = {
    "file_name": "val2017/1.jpg",
    "width": 10,
    "height": 10,
    "annotations": [
        {"bbox": [1, 2, 3, 4], "category_id": 0},
        {"bbox": [0, 5, 9, 9], "category_id": 1},
    ],
}
PSG = {
    "thing_classes": ["person"],
    "stuff_classes": ["grass"],
    "predicate_classes": ["over", "on"],
    "test_image_ids": ["7"],
    "data": [
        PSG_IMAGE | {"image_id": "7", "relations": [[0, 1, 1]]},
        PSG_IMAGE | {"image_id": "8", "relations": []},
    ],
}


def test_psg_concatenates_thing_and_stuff_classes(tmp_path):
    data = import_source("psg", write_files(tmp_path, {"psg.json": PSG}))
    assert describe_relations(data, "test") == {
        "7": [("person", [1, 2, 3, 4], "on", "grass", [0, 5, 9, 9])]
    }
    assert describe_relations(data, "train") == {"8": []}
    content = PSG | {"data": [PSG["data"][0] | {"relations": [[0, 1, 2]]}]}
    with pytest.raises(sgg.InputError, match=r"psg\.json, image 7: there is no predicate 2"):
        import_source("psg", write_files(tmp_path, {"psg.json": content}))


def test_zip_archive_equals_its_directory(tmp_path):
    directory = write_files(tmp_path / "source/annotations", OPEN_IMAGES)
    archive = tmp_path / "downloads/v6.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", directory.parent)
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/annotations/._vrd-val-anno.json", "x")
        file.writestr("images/a1.jpg", "x")
    expected = import_source("open-images", directory).fingerprint
    for source in (archive, archive.parent, directory.parent, directory / "vrd-val-anno.json"):
        assert import_source("open-images", source).fingerprint == expected
    assert "Unpack them" in import_source("open-images", archive).notes[-1]
    archive.write_bytes(archive.read_bytes()[:200])
    for source in (archive, archive.parent):
        with pytest.raises(sgg.InputError, match=r"v6\.zip is not a zip, or is truncated"):
            import_source("open-images", source)


def test_single_file_source_ignores_sibling_images(tmp_path):
    Image.new("RGB", (5, 5)).save(write_files(tmp_path, OPEN_IMAGES) / "a1.png")
    assert not import_source("open-images", tmp_path / "vrd-val-anno.json").split("val").has_images
    assert import_source("open-images", tmp_path).split("val").has_images


@pytest.mark.parametrize("format", ["vg150", "vg-raw", "open-images", "gqa", "vrd", "psg", "coco"])
def test_missing_file_error_lists_required_and_existing_files(cli, tmp_path, format):
    source = write_files(tmp_path / "source", {"notes.txt": ""})
    output = cli("data", "import", format, source, "--out", tmp_path / "d.h5", fails=True).err
    assert "lacks" in output and "Found: notes.txt" in output and "Required: " in output
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("vg-raw", "scene_graphs.json"),
        ("gqa", "val_sceneGraphs.json"),
        ("psg", "psg.json"),
        ("coco", "train.json"),
        ("open-images", "vrd-val-anno.json"),
        ("vrd", "annotations_test.json"),
    ],
)
@pytest.mark.parametrize(
    "text", ["", '[{"image_id": 1, "obj', '{"a": [', "<html>", '{"a": 1}', "[1]"]
)
def test_malformed_file_error_contains_its_name(tmp_path, format, name, text):
    lists = {"objects.json": ["a"], "predicates.json": ["b"]} if format == "vrd" else {}
    if format == "open-images":
        lists = {"categories_dict.json": OPEN_IMAGES["categories_dict.json"]}
    with pytest.raises(sgg.InputError, match=name):
        import_source(format, write_files(tmp_path, {**lists, name: text}))


def test_classes_are_filtered_by_frequency_or_list(formats, tmp_path):
    write_files(tmp_path, {"names.txt": "\ufeffon\r\n\r\nwear\r\n"})
    unfiltered = import_source("vrd", formats / "vrd")
    data = import_source("vrd", formats / "vrd", objects=2, predicates=tmp_path / "names.txt")
    assert data.vocabulary == sgg.Vocabulary(["person", "shirt"], ["on", "wear"])
    assert describe_relations(data, "test") == {
        id: [r for r in rows if {r[0], r[3]} <= {"person", "shirt"} and r[2] in ("on", "wear")]
        for id, rows in describe_relations(unfiltered, "test").items()
    }
    assert [step.relations for step in data.steps] == [unfiltered.counts[2], data.counts[2]]


@pytest.mark.parametrize(
    ("format", "files"),
    [
        ("psg", {"psg.json": PSG | {"predicate_classes": ["over", " "]}}),
        ("open-images", OPEN_IMAGES | {"categories_dict.json": {"obj": ["", "a"], "rel": [*"bc"]}}),
        ("vrd", {"annotations_test.json": {"1": []}, "objects.json": [""], "predicates.json": []}),
    ],
)
def test_blank_name_in_a_class_list_is_rejected(tmp_path, format, files):
    with pytest.raises(sgg.InputError, match=r"is empty .* Name it"):
        import_source(format, write_files(tmp_path, files))
