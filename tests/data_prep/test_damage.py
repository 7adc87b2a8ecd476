"""Damaged input raises `InputError` or loads as valid. Reformatted input loads unchanged."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgg
from sgg.data_prep.importers.open_images import COLUMNS
from sgg.data_prep.store import write_dataset
from tests.data_prep.damage import (
    DELETE,
    DUPLICATE,
    REFORMATTINGS,
    FlipBits,
    SetValue,
    allow_input_error,
    configure_fuzzing,
    encode_file,
    generate_faults,
    read_version_1_tree,
    save_source,
)
from tests.data_prep.files import describe_relations, import_source, write_files
from tests.data_prep.importers.test_coco import COCO_FILE, INSIDE, REL
from tests.data_prep.importers.test_jsonl import LINE, omit_keys
from tests.data_prep.importers.test_publishers import OPEN_IMAGES, PSG
from tests.data_prep.importers.test_vg150 import VG150
from tests.data_prep.importers.test_vg_raw import make_object

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MAN, HAT = make_object(1, "Man", 0, merged_object_ids=[9]), make_object(2, "hat", 30)
GQA_MAN = {"name": "man", "x": 1, "y": 2, "w": 3, "h": 4}
LINES = [
    LINE | {"video": 3},
    omit_keys("width", "height") | {"id": 8},
    LINE | {"id": 9, "image": "a.jpg"},
]
VRD = {
    "annotations_test.json": {
        "a.jpg": [
            {
                "predicate": 1,
                "subject": {"category": 0, "bbox": [1, 9, 2, 8]},
                "object": {"category": 1, "bbox": [3, 5, 4, 6]},
            }
        ]
    },
    "objects.json": ["man", "hat"],
    "predicates.json": ["on", "wears"],
}
SOURCES = {  # the format is the first word
    "jsonl": {"train.jsonl": LINES},
    "jsonl gzip": {
        "test.jsonl.gz": [LINE],
        "vocabulary.json": {"objects": ["man", "hat"], "predicates": ["wearing"]},
    },
    "coco": {"val.json": COCO_FILE | INSIDE},
    "coco rel": {"val.json": COCO_FILE, "rel.json": REL},
    "coco csv": {
        "val.json": COCO_FILE,
        "rel.csv": [["image", "subject", "predicate", "object"], [5, 1200, "wears", 7]],
    },
    "vg150": VG150,
    "vg-raw": {
        "scene_graphs.json": [
            {
                "image_id": id,
                "objects": [MAN, HAT],
                "relationships": [{"subject_id": 1, "predicate": "wears", "object_id": 2}],
            }
            for id in (5, 6)
        ],
        "object_alias.txt": ["person,man"],
        "predicate_list.txt": ["wears"],
    },
    "vg-raw separate": {
        "objects.json": [{"image_id": 5, "objects": [MAN]}],
        "relationships.json": [
            {
                "image_id": 5,
                "relationships": [{"subject": MAN, "predicate": "wears", "object": HAT}],
            }
        ],
        "image_data.json": [{"image_id": 5, "width": 100, "height": 100}],
    },
    "vrd": VRD,
    "vrd zip": {"json_dataset.zip": VRD},
    "gqa": {
        "val_sceneGraphs.json": {
            "5": {
                "width": 10,
                "height": 10,
                "objects": {
                    "1": GQA_MAN | {"relations": [{"name": "near", "object": "2"}]},
                    "2": GQA_MAN | {"x": 5},
                },
            }
        }
    },
    "psg": {"psg.json": PSG},
    "open-images": OPEN_IMAGES,
    "open-images csv": {
        "validation-vrd.csv": [
            list(COLUMNS),
            ["a1", "/m/1", "/m/2", 0, 0, 0.5, 1, 0.25, 0.25, 0.5, 0.5, "holds"],
        ],
        "boxable.csv": [["/m/1", "Man"], ["/m/2", "Cup"]],
    },
}


def import_named_source(name, directory):
    return import_source(name.split()[0], directory)


def assert_valid(data):
    """Assert the documented invariants, and that a perfect prediction has a recall of 1."""
    for split in data.splits.values():
        assert len(set(split.ids)) == len(split) == len(split.get_file_names())
        assert (split.sizes >= 1).all() and (split.boxes[:, :2] <= split.boxes[:, 2:]).all()
        assert np.isfinite(split.boxes).all()
        assert set(split.labels) <= set(range(len(data.vocabulary.objects)))
        assert split[:].fingerprint == split.fingerprint
        if not len(split.relations):
            continue
        evaluator = sgg.Evaluator(data.vocabulary, "predcls")
        for graph in split:
            prediction = sgg.Prediction(
                id=graph.id,
                boxes=graph.boxes,
                labels=graph.labels,
                pairs=graph.relations[:, :2],
                predicates=graph.relations[:, 2],
                triplet_scores=np.ones(len(graph.relations)),
            )
            evaluator.update(graph, prediction)
        assert evaluator.compute().metrics["ng-R@100"] == 1


def check_import(name, faults, message=None):
    data = None
    with save_source(SOURCES[name], faults) as directory:
        with allow_input_error(directory, message):
            data = import_named_source(name, directory)
        if data:
            assert_valid(data)
            write_dataset(data, directory / "written.h5")
            assert sgg.open_dataset(directory / "written.h5").fingerprint == data.fingerprint


@pytest.mark.parametrize("name", SOURCES)
@configure_fuzzing(40)
@given(st.data())
def test_damaged_source_is_rejected_or_valid(name, data):
    check_import(name, data.draw(generate_faults(SOURCES[name])))


LONG_NUMBER = "9" * 5000


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("coco", ("val.json", "images", 1, "file_name"), "x" * 300 + ".jpg", None),
        ("coco", ("val.json", "categories", 1, "id"), LONG_NUMBER, None),
        ("coco", ("val.json", "annotations", 0, "bbox", 1), "-inf", "object 0 .* not finite"),
        ("jsonl", ("train.jsonl", 0, "objects", 0, "box", 2), 3e38, "too large"),
        ("coco csv", ("rel.csv", 1, 0), LONG_NUMBER, "line 2: no image has the id"),
        ("vg150", ("VG-SGG.h5", "predicates"), {}, "predicates cannot be read"),
        ("vg150", ("VG-SGG.h5", "relationships"), "x", "relationships must be .* numbers"),
        ("vg150", ("VG-SGG.h5", "labels", 0, 0), 1.5, "labels must be integers"),
        ("vg150", ("VG-SGG.h5", "img_to_first_rel", 2), DELETE, r"shape \[2\], not \[3\]"),
        ("vg150", ("VG-SGG.h5", "img_to_last_box", 2), 2**31, "row 2 of img_to_first_box"),
        ("vg150", ("VG-SGG-dicts.json", "idx_to_label", "1"), "man", "'man' twice"),
        ("vg-raw", ("scene_graphs.json", 0, "objects", 0, "h"), 1e39, "not finite"),
        ("vg-raw separate", ("image_data.json", 0, "height"), 10**400, r"\[0\]\.height"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_source_fault_has_expected_error(name, path, value, message):
    check_import(name, [SetValue(path, value)], message)


def test_duplicate_class_name_does_not_shift_labels():
    with save_source(VRD | {"objects.json": ["man", "man", "hat"]}) as directory:
        data = import_named_source("vrd", directory)
    assert describe_relations(data, "test")["a"][0][::3] == ("man", "man")
    assert "'man' is listed 2 times" in data.notes[0]


@pytest.mark.parametrize(("field", "bits"), [(8, 1), (10, 1)], ids=["password", "deflate64"])
def test_unsupported_zip_is_rejected(field, bits):
    name = "json_dataset.zip"
    entry = encode_file(name, VRD).index(b"PK\1\2")
    check_import(
        "vrd zip", [FlipBits(name, entry + field, bits)], r"zip cannot be opened.* Unpack it"
    )


def test_deeply_nested_line_is_rejected(tmp_path):
    with pytest.raises(sgg.InputError, match=r"train\.jsonl, line 1"):
        sgg.open_dataset(write_files(tmp_path, {"train.jsonl": '{"a": ' + "[" * 100_000}))


@pytest.mark.parametrize("name", SOURCES)
@configure_fuzzing(6)
@given(REFORMATTINGS)
def test_reformatted_source_keeps_fingerprint(name, reformatting):
    with (
        save_source(SOURCES[name]) as clean,
        save_source(SOURCES[name], encode=reformatting) as other,
    ):
        expected = import_named_source(name, clean)
        assert (
            expected.counts[2]
            and import_named_source(name, other).fingerprint == expected.fingerprint
        )


def build_dataset_tree():
    with save_source(SOURCES["jsonl"]) as directory:
        write_dataset(data := sgg.open_dataset(directory), directory / "d.h5")
        return {"d.h5": read_version_1_tree(directory / "d.h5")}, data.fingerprint


STORED, FINGERPRINT = build_dataset_tree()


def check_stored(faults, message=None):
    data = None
    with save_source(STORED, faults) as directory, allow_input_error(directory, message):
        data = sgg.open_dataset(directory / "d.h5")
    assert data or faults
    if data:
        assert_valid(data)
        assert data.fingerprint == FINGERPRINT


@configure_fuzzing(100)
@given(generate_faults(STORED))
def test_damaged_dataset_file_is_rejected_or_unchanged(faults):
    check_stored(faults)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("@format",), [1, 2], "not in the sgg-dataset format"),
        (("@version",), "x", "not in the sgg-dataset format"),
        (("train",), -1, "train/ids cannot be read"),
        (("train", "boxes"), {}, "train/boxes cannot be read"),
        (("train", "photos", 0), DUPLICATE, "one tag value per image"),
        (("train", "tags", "video", 0), DELETE, "one tag value per image"),
        (("train", "raw_pixels", 0), DELETE, "train/raw_pixels has shape"),
        (("train", "relations"), [0, 1, 0] * 3, "train/relations has shape"),
    ],
)
def test_dataset_file_fault_has_expected_error(path, value, message):
    check_stored([SetValue(("d.h5", *path), value)], message)


@pytest.mark.parametrize(
    ("marker", "offset", "message"),
    [(b"HEAP", 16, "damaged"), (b"format\0", 9, "not in the"), (b"fingerprint\0", 17, "damaged")],
)
def test_bit_flip_in_hdf5_metadata_is_rejected(marker, offset, message):
    byte = encode_file("d.h5", STORED["d.h5"]).index(marker) + offset
    check_stored([FlipBits("d.h5", byte, 2)], message)
