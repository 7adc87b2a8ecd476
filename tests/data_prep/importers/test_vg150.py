"""The VG150 importer."""

import json

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.data_prep.dataset import compute_segment_ids
from sgg.data_prep.images import require_images
from sgg.data_prep.importers import ImportOptions, import_dataset, vg_recipe
from tests.data_prep.damage import SetValue, encode_file, save_source


def read_vg150(source, images=None):
    return import_dataset("vg150", source, ImportOptions(images))


# Three rows, after a corrupt image that has none. The second has no relation.
VG150 = {
    "VG-SGG.h5": {
        "split": [2, 2, 2],
        "img_to_first_box": [0, 2, 3],
        "img_to_last_box": [1, 2, 4],
        "img_to_first_rel": [0, -1, 1],
        "img_to_last_rel": [0, -1, 1],
        "boxes_1024": [[10, 10, 5, 4], [512, 256, 1024, 512], *[[8, 8, 4, 4]] * 3],
        "labels": [[1], [2], [1], [2], [2]],
        "relationships": [[0, 1], [4, 3]],
        "predicates": [[1], [1]],
    },
    "VG-SGG-dicts.json": {
        "idx_to_label": {"2": "man", "1": "hat"},
        "idx_to_predicate": {"1": "on"},
    },
    "image_data.json": [{"image_id": id, "width": 512, "height": 256} for id in (1592, 5, 6, 7)],
}


@pytest.fixture
def source():
    with save_source(VG150) as directory:
        yield directory


def test_import_matches_hand_computed_boxes(source):
    first, last = read_vg150(source).split("test")
    assert (first.id, last.id) == ("5", "7")
    # 10 - 5/2 truncates to 7; the scale is 1/2; the second box is clipped to size - 1.
    assert first.boxes.tolist() == [[3.5, 4, 6, 6], [0, 0, 511, 255]]
    assert first.labels.tolist() == [0, 1]
    assert last.relations.tolist() == [[1, 0, 0]]


def test_images_resolve_in_both_directories(source):
    for name in ("VG_100K/5.jpg", "VG_100K_2/7.jpg"):
        (source / name).parent.mkdir()
        Image.new("RGB", (512, 256)).save(source / name)
    directories = [graph.image.parent.name for graph in read_vg150(source, source).split("test")]
    assert directories == ["VG_100K", "VG_100K_2"]


@pytest.mark.parametrize("first_image", ["absent", "empty"])
def test_invalid_image_is_reported_without_shifting_later_rows(source, first_image):
    for name in ("VG_100K", "VG_100K_2"):
        (source / name).mkdir()
    if first_image == "empty":
        (source / "VG_100K/5.jpg").touch()
    Image.new("RGB", (512, 256)).save(source / "VG_100K_2/7.jpg")
    test = read_vg150(source, source).split("test")
    assert test[1].image.name == "7.jpg"
    with pytest.raises(sgg.InputError, match=r"1 of 2 images.*\n.*(5\.jpg|image 5)"):
        require_images(test, "test")


def test_missing_and_mismatched_files_are_reported(source):
    (source / "image_data.json").write_text("[]")
    with pytest.raises(sgg.InputError, match="lists 0 usable images"):
        read_vg150(source)
    (source / "image_data.json").unlink()
    with pytest.raises(sgg.InputError, match=r"lacks image_data\.json"):
        read_vg150(source)


H5, DICTS, IMAGES = VG150


def read_edited(*edits):
    with save_source(VG150, [SetValue(path, value) for path, value in edits]) as directory:
        return read_vg150(directory)


def get_split_ids(data):
    return {name: split.ids for name, split in data.splits.items() if split}


def list_images(*ids):
    return [{"image_id": id, "width": 512, "height": 256} for id in ids]


@pytest.mark.parametrize("ids", [(1592, 1722, 4616), ("007", "7", "tile_4")])
def test_ids_are_preserved_if_every_image_has_a_row(ids):
    data = read_edited(((IMAGES,), list_images(*ids)))
    assert get_split_ids(data) == {"test": [str(ids[0]), str(ids[2])]}


def test_skipped_corrupt_ids_are_reported_outside_visual_genome():
    assert any("are skipped: 1592" in note for note in read_edited().notes)


@pytest.mark.parametrize(
    ("flags", "is_visual_genome", "expected"),
    [
        ([0, 0, 0], False, {"train": ["5", "7"]}),
        ([0, 0, 0], True, {"train": ["7"], "val": ["5"]}),
        ([0, 0, 1], False, {"train": ["5"], "val": ["7"]}),
        ([0, 0, 1], True, {"train": ["5"], "val": ["7"]}),
    ],
)
def test_val_is_split_from_train_only_for_visual_genome(
    monkeypatch, flags, is_visual_genome, expected
):
    monkeypatch.setattr(vg_recipe, "VAL_IMAGES", 1)
    if is_visual_genome:
        monkeypatch.setattr(vg_recipe, "IMAGE_COUNTS", (3, 4))
    assert get_split_ids(read_edited(((H5, "split"), flags))) == expected


def test_float_boxes_are_not_truncated():
    data = read_edited(((H5, "boxes_1024", 0), [10.0, 10.5, 5, 4]))
    assert data.split("test").boxes[0].tolist() == [3.75, 4.25, 6.25, 6.25]


@pytest.mark.parametrize(
    "edit",
    [
        ((H5, "labels"), [1, 2, 1, 2, 2]),
        ((H5, "predicates"), [1, 1]),
        ((H5, "split"), [[2], [2], [2]]),
        (
            (DICTS,),
            {"label_to_idx": {"man": 2, "__background__": 0, "hat": 1}}
            | {"predicate_to_idx": {"on": 1}},
        ),
    ],
)
def test_equivalent_layouts_yield_the_same_dataset(edit):
    assert read_edited(edit).fingerprint == read_edited().fingerprint


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((H5, "split", 2), 3, "row 2: expected `split` to be 0 .* got 3"),
        ((H5, "boxes_1024", 1, 0), float("inf"), "row 1 of boxes_1024 is not finite"),
        ((H5, "labels", 0, 0), 0, "label that is not in the vocabulary"),
        ((DICTS,), VG150[DICTS] | {"label_to_idx": {"man": 1}}, "index 1 is both 'hat' and 'man'"),
        ((DICTS, "idx_to_label"), {"1": "hat", "3": "man"}, "no name for the index 2"),
        ((DICTS, "idx_to_predicate"), {}, "one of `idx_to_predicate` and `predicate_to_idx`"),
    ],
)
def test_invalid_values_are_rejected(path, value, message):
    with pytest.raises(sgg.InputError, match=message):
        read_edited((path, value))


def test_file_name_takes_precedence_over_image_id(source):
    images = list_images(5, 6, 7)
    images[0]["file_name"], images[2]["file_name"] = "7.jpg", "missing.jpg"
    (source / IMAGES).write_text(json.dumps(images))
    for name in ("5.jpg", "7.jpg"):
        Image.new("RGB", (512, 256)).save(source / name)
    test = read_vg150(source).split("test")
    assert test.get_file_names() == [str(source.resolve() / "7.jpg"), "missing.jpg"]


def test_every_other_candidate_file_is_reported(source):
    names = ("VG-SGG-with-attri.h5", "VG-SGG-dicts-with-attri.json", "batch2.h5")
    for name in names:
        (source / name).touch()
    notes = "\n".join(read_vg150(source).notes)
    assert all(f"{name} is not read" in notes for name in names)


def test_two_datasets_in_one_source_are_rejected(tmp_path):
    for directory in (tmp_path / "a", tmp_path / "b"):
        directory.mkdir()
        for name, content in VG150.items():
            (directory / name).write_bytes(encode_file(name, content))
    with pytest.raises(sgg.InputError, match=r"could each be VG-SGG\.h5"):
        read_vg150(tmp_path)


def test_import_equals_the_loader_of_scene_graph_benchmark(cli, shared, tmp_path):
    cli("data", "import", "vg150", shared / "data/vg150-h5", "--out", tmp_path / "vg.h5")
    cli("data", "export", tmp_path / "vg.h5", "--out", tmp_path / "lines")
    data = sgg.open_dataset(tmp_path / "vg.h5")
    goldens = json.loads((shared / "golden/vg150-h5.json").read_text())
    for name, golden in goldens.items():
        split = data.split(name)
        counts = (len(split), len(split.boxes), len(split.relations))
        assert counts == (golden["images"], golden["objects"], golden["relations"])
        assert split.boxes.sum(dtype=np.float64) == golden["coordinate_sum"]
        lines = (tmp_path / f"lines/{name}.jsonl").read_text().splitlines()
        assert [json.loads(lines[0]), json.loads(lines[-1])] == [golden["first"], golden["last"]]

    # That loader tests overlap in its 1024 frame, where the +1 pixel convention has less effect.
    train = data.split("train")
    scale = 1024 / train.sizes.max(1)[compute_segment_ids(train.box_offsets), None]
    a, b = (train.boxes * scale).round()[train.get_relation_endpoints().T]
    is_overlapping = (np.minimum(a[:, 2:], b[:, 2:]) >= np.maximum(a[:, :2], b[:, :2])).all(1)
    counts = {
        "images": len(set(compute_segment_ids(train.relation_offsets)[is_overlapping])),
        "relations": is_overlapping.sum(),
    }
    assert counts == goldens["train"]["after_overlap_filter"]
