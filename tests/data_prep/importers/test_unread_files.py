"""Every candidate annotation file of a source is read, or reported as unread."""

import json
import shutil

import pytest

import sgg
from sgg.data_prep.importers.open_images import COLUMNS
from tests.data_prep.files import import_source, write_files
from tests.data_prep.importers.test_coco import COCO_FILE, INSIDE
from tests.data_prep.importers.test_label_studio import REGIONS, make_task
from tests.data_prep.importers.test_publishers import OPEN_IMAGES, PSG
from tests.data_prep.importers.test_vg_raw import make_object

RECORD = json.dumps({"id": 1, "objects": [{"box": [0, 0, 5, 5], "label": "man"}]})
VRD_NAMES = {"objects.json": ["a"], "predicates.json": ["b"]}
GQA_IMAGES = {"1": {"width": 9, "height": 9, "objects": {}}}
# Format: name of the annotation file with {} for the split, its content, and companion files.
SOURCES = {
    "jsonl": ("{}.jsonl", RECORD, {}),
    "coco": ("{}.json", COCO_FILE | INSIDE, {}),
    "label-studio": ("{}.json", [make_task(*REGIONS)], {}),
    "vrd": ("annotations_{}.json", {"1.jpg": []}, VRD_NAMES),
    "open-images": (
        "vrd-{}-anno.json",
        OPEN_IMAGES["vrd-val-anno.json"],
        {"categories_dict.json": OPEN_IMAGES["categories_dict.json"]},
    ),
    "gqa": ("{}_sceneGraphs.json", GQA_IMAGES, {}),
    "psg": ("psg.json", PSG, {}),
}


def get_unread_paths(messages):
    return [text.partition(" is not read")[0] for text in messages if " is not read" in text]


@pytest.mark.parametrize("format", SOURCES)
def test_second_file_of_a_split_is_reported(tmp_path, format):
    template, content, companions = SOURCES[format]
    name = template.format("train")
    write_files(tmp_path, {name: content, f"batch2/{name}": content, **companions})
    assert get_unread_paths(import_source(format, tmp_path).notes) == [
        str(tmp_path / "batch2" / name)
    ]


@pytest.mark.parametrize("format", ["jsonl", "coco", "label-studio", "vrd", "open-images"])
def test_split_in_a_subdirectory_is_read(tmp_path, format):
    template, content, companions = SOURCES[format]
    files = {template.format("train"): content, f"test/{template.format('test')}": content}
    data = import_source(format, write_files(tmp_path, files | companions))
    assert list(data.splits) == ["train", "test"] and not get_unread_paths(data.notes)


def test_opening_a_directory_reads_split_subdirectories_and_logs_other_files(tmp_path, capsys):
    unread = ["batch2.jsonl", "motifs/val.jsonl", "old/val/val.jsonl"]
    write_files(tmp_path, dict.fromkeys(["train.jsonl", "test/test.jsonl", *unread], RECORD))
    write_files(tmp_path, {"runs/result.json": {}})
    assert list(sgg.open_dataset(tmp_path).splits) == ["train", "test"]
    messages = capsys.readouterr().err.splitlines()
    assert get_unread_paths(messages) == [str(tmp_path / name) for name in unread]


def test_file_in_an_archive_is_reported(tmp_path):
    source = write_files(tmp_path / "source", {"train.jsonl": RECORD})
    shutil.make_archive(
        source / "batch2", "zip", write_files(tmp_path / "b", {"train.jsonl": RECORD})
    )
    notes = import_source("jsonl", source).notes
    assert get_unread_paths(notes) == [str(source / "batch2.zip/train.jsonl")]


def test_file_named_by_an_option_is_not_reported(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.json": COCO_FILE, "r.csv": "5,1200,wears,7", "other.csv": ""})
    monkeypatch.chdir(tmp_path)
    notes = import_source(
        "coco", tmp_path, relations=(tmp_path / "r.csv").relative_to(tmp_path)
    ).notes
    assert get_unread_paths(notes) == [str(tmp_path / "other.csv")]


def test_many_unread_files_are_counted_in_notes_and_listed_by_check(cli, tmp_path):
    write_files(tmp_path, {"train.jsonl": RECORD} | {f"parts/{n}.jsonl": RECORD for n in range(23)})
    notes = import_source("jsonl", tmp_path).notes
    assert len(get_unread_paths(notes)) == 20 and notes[-1].startswith("3 more files")
    assert cli("data", "check", tmp_path, "--all").out.count(" is not read") == 23


def test_psg_competition_release_reads_the_file_with_training_images(tmp_path):
    files = {"psg_train_val.json": PSG, "psg_val_test.json": PSG | {"data": PSG["data"][:1]}}
    data = import_source("psg", write_files(tmp_path, files))
    assert data.split("train").ids == ["8"]
    assert get_unread_paths(data.notes) == [str(tmp_path / "psg_val_test.json")]


@pytest.mark.parametrize(
    ("format", "extra_name", "advice"),
    [
        ("open-images", "challenge-2019-attributes-description.csv", "does not need it"),
        ("open-images", "challenge-2019-relationship-triplets.csv", "does not need it"),
        ("open-images", "oidv6-class-descriptions.csv", "does not need it"),
        ("vg-raw", "relationships.json", "scene_graphs.json is read instead"),
        ("vg-raw", "region_descriptions.json", "does not need this part"),
    ],
)
def test_unused_official_file_gets_no_merge_advice(tmp_path, format, extra_name, advice):
    files = {
        "train-vrd.csv": f"{','.join(COLUMNS)}\na1,/m/1,/m/1,0,0,1,1,0,0,0.5,0.5,on",
        "classes-vrd.csv": "/m/1,Man",
    }
    if format == "vg-raw":
        record = {"image_id": 1, "objects": [make_object(1, "man", 0)], "relationships": []}
        files = {"scene_graphs.json": [record]}
    notes = import_source(format, write_files(tmp_path, files | {extra_name: ""})).notes
    (note,) = (note for note in notes if " is not read" in note)
    assert note.startswith(str(tmp_path / extra_name)) and advice in note
    assert "merge it" not in note
