"""The COCO importer, with relations embedded, in rel.json, or in CSV files."""

import pytest
from PIL import Image
from pycocotools.coco import COCO

import sgg
from sgg.data_prep.export import export_dataset
from tests.data_prep.files import describe_relations, import_source, write_files

COCO_FILE = {
    "images": [
        {"id": 5, "file_name": "0012.jpg", "width": 100, "height": 80, "camera": "north"},
        {"id": 6, "file_name": "empty.jpg", "width": 100, "height": 80},
    ],
    "annotations": [
        {"id": 1200, "image_id": 5, "category_id": 90, "bbox": [10, 20, 30, 40]},
        {"id": 7, "image_id": 5, "category_id": 3, "bbox": [0.5, 0, 9, 9]},
    ],
    "categories": [
        {"id": id, "name": name} for id, name in [(90, "man"), (1, "z"), (7, "a"), (3, "hat")]
    ],
}
EXPECTED = {"5": [("man", [10, 20, 40, 60], "wears", "hat", [0.5, 0, 9.5, 9])], "6": []}
INSIDE = {
    "rel_categories": [{"id": 0, "name": "__background__"}, {"id": 4, "name": "wears"}],
    "rel_annotations": [{"image_id": 5, "subject_id": 1200, "object_id": 7, "predicate_id": 4}],
}
REL = {"rel_categories": ["__background__", "wears"], "val": {"5": [[0, 1, 1]]}}


@pytest.mark.parametrize(
    "files",
    [
        {"valid/_annotations.coco.json": COCO_FILE | INSIDE, "about.json": {"by": "me"}},
        {"val.json": COCO_FILE, "rel.json": REL},
        {"instances_val2017.json": COCO_FILE, "custom.csv": "5,1200,wears,7"},
    ],
)
def test_all_relation_formats_yield_the_same_dataset(tmp_path, files):
    data = import_source("coco", write_files(tmp_path, files))
    assert describe_relations(data, "val") == EXPECTED
    assert data.vocabulary == sgg.Vocabulary(["z", "hat", "a", "man"], ["wears"])
    assert data.split("val").tags == {
        "camera": ["north", None],
        "file_name": ["0012.jpg", "empty.jpg"],
    }


@pytest.mark.parametrize(
    "text",
    [
        "image,subject_id,predicate,object_id\n5,1200,wears,7\n",
        "\ufeffImage;Subject ID;Predicate;Object ID\r\n0012.JPG;1200;wears;7\r\n;;;\r\n\r\n",
        'Mine,,,,\n\nnote,Object,Relation,Subject,File name\n"a, b",7.0, wears ,"1,200",12\n',
        "sep=;\nimage;subject;predicate;object\n5;1.200;wears;7,0\nimage;subject;predicate;object\n",
        "5\t1200\twears\t7\t\t\r",
    ],
)
def test_csv_accepts_spreadsheet_export_variants(tmp_path, text):
    source = write_files(tmp_path, {"export.json": COCO_FILE, "r.csv": text})
    assert describe_relations(import_source("coco", source / "export.json"), "train") == EXPECTED


def test_all_invalid_csv_rows_are_reported_together(tmp_path):
    rows = ["image,subject,predicate,object", "9,1200,on,7", "5,1,on,7", "5,1200,,7"]
    rows += ["5,7,on,1200", "5,1200,On,7"]
    with pytest.raises(sgg.InputError) as error:
        import_source(
            "coco", write_files(tmp_path, {"a.json": COCO_FILE, "r.csv": "\n".join(rows)})
        )
    for message in (
        "line 2: no image has the id or file name '9'",
        "line 3: image 0012.jpg has no annotation with the id 1. Its ids are: 1200, 7",
        "line 4: its predicate is empty",
        "line 6 has 'On'",
    ):
        assert f"r.csv, {message}" in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c,d\n5,1200,wears,7", "no header with the columns image, subject id, predicate"),
        ("5,1200,7,wears", "no header"),
        ("5,7,on,1200\nimage,subject,predicate,object\n5,1200,on,7", "line 1: a row is above"),
        ('image,subject,predicate,object\n5,7,"on,1200\n5,1200,on",7', "Close its quote"),
        ("image,subject,predicate,object", "no row under its header"),
        ("image,subject,predicate,object\n5,1200,tr\udce4gt,7", "not UTF-8"),
    ],
)
def test_ambiguous_csv_is_rejected(tmp_path, text, message):
    (write_files(tmp_path, {"a.json": COCO_FILE}) / "r.csv").write_text(
        text, errors="surrogateescape"
    )
    with pytest.raises(sgg.InputError, match=rf"r\.csv.*{message}"):
        import_source("coco", tmp_path)


def test_id_shared_by_splits_requires_one_csv_per_split(tmp_path):
    write_files(
        tmp_path, {"train.json": COCO_FILE, "test.json": COCO_FILE, "r.csv": "5,1200,wears,7"}
    )
    with pytest.raises(sgg.InputError, match="a CSV for each split"):
        import_source("coco", tmp_path)
    (tmp_path / "r.csv").rename(tmp_path / "train.csv")
    data = import_source("coco", write_files(tmp_path, {"test.csv": "5,7,on,1200"}))
    assert (
        describe_relations(data, "train") == EXPECTED
        and describe_relations(data, "test")["5"][0][2] == "on"
    )


def test_nested_split_is_read_and_unused_csv_is_reported(tmp_path):
    content = COCO_FILE | INSIDE
    write_files(
        tmp_path, {"train.json": content, "test/_annotations.coco.json": content, "rel.csv": ""}
    )
    data = import_source("coco", tmp_path)
    assert list(data.splits) == ["train", "test"] and "rel.csv is not read" in data.notes[0]
    assert list(import_source("coco", tmp_path / "test").splits) == ["test"]


def test_corner_format_bbox_is_rejected(tmp_path):
    annotations = [
        COCO_FILE["annotations"][0] | {"id": n, "bbox": [50, 40, 90, 70]} for n in (7, 8, 1200)
    ]
    with pytest.raises(sgg.InputError, match="x, y, width, height"):
        import_source(
            "coco",
            write_files(tmp_path, {"a.json": COCO_FILE | INSIDE | {"annotations": annotations}}),
        )


def test_image_resolves_within_its_split_directory(tmp_path):
    for index, name in enumerate(("train", "test")):
        write_files(tmp_path, {f"{name}/_annotations.coco.json": COCO_FILE | INSIDE})
        Image.new("L", (100, 80), 99 * index).save(tmp_path / name / "0012.jpg")
    for images in (None, tmp_path):
        data = import_source("coco", tmp_path, images=images)
        assert [s[0].image.parent.name for s in data.splits.values()] == ["train", "test"]


@pytest.mark.parametrize("format", ["jsonl", "coco"])
def test_export_round_trip_is_lossless(scenes, tmp_path, format):
    original = sgg.open_dataset(scenes)
    original.split("train").boxes[0] = [0.1, 1e-3, 200.7, 3333.3]
    original.split("train").raw_pixels[1] = True
    original.split("test").tags = {"camera": ["a", None, 3, "b"]}
    original.split("test").ids = ["7", "007", "0", "8"]
    original.vocabulary = sgg.Vocabulary(
        [*original.vocabulary.objects, "background"], ["<b>", "托盘", "=1"]
    )
    export_dataset(original, tmp_path / "out", format)
    reimported = import_source(format, tmp_path / "out")
    assert reimported.fingerprint == original.fingerprint
    for name, split in original.splits.items():
        other = reimported.split(name)
        assert (other.image_paths, other.tags) == (split.image_paths, split.tags)
        assert (other.raw_pixels == split.raw_pixels).all()
    if format == "coco":
        assert len(COCO(tmp_path / "out/test.json").anns) == 16


@pytest.mark.parametrize(
    ("names", "index", "expected"),
    [
        (["wears", "on"], 0, ("wears", "on")),
        (["on", "wears"], 1, ("on", "wears")),
        (["No relation", "wears"], 1, ("wears",)),
        (["", "wears"], 1, ("wears",)),
    ],
)
def test_rel_json_drops_its_first_category_only_if_background(tmp_path, names, index, expected):
    relations = {"rel_categories": names, "val": {"5": [[0, 1, index]]}}
    data = import_source(
        "coco", write_files(tmp_path, {"val.json": COCO_FILE, "rel.json": relations})
    )
    assert describe_relations(data, "val") == EXPECTED and data.vocabulary.predicates == expected
    assert any("zero-based" in note for note in data.notes) == (names[0] == "on")


def test_rel_json_split_without_coco_file_is_reported(tmp_path):
    files = {"val.json": COCO_FILE, "rel.json": REL | {"test": REL["val"]}}
    assert "The test relations of" in import_source("coco", write_files(tmp_path, files)).notes[0]


def test_string_rel_categories_have_ids_from_one(tmp_path):
    content = COCO_FILE | INSIDE | {"rel_categories": ["a", "b", "c", "wears", "e"]}
    assert (
        describe_relations(
            import_source("coco", write_files(tmp_path, {"a.json": content})), "train"
        )
        == EXPECTED
    )
    content["rel_categories"][0] = "__background__"
    with pytest.raises(sgg.InputError, match="could start at 0 or at 1"):
        import_source("coco", write_files(tmp_path, {"a.json": content}))


@pytest.mark.parametrize("name", ["", " \t", "\u200b"])
@pytest.mark.parametrize(
    ("key", "id", "message"),
    [
        ("rel_categories", 4, "image 5: a predicate"),
        ("rel_categories", 0, "a predicate"),
        ("categories", 90, "image 5: a label"),
        ("categories", 1, "a label"),
    ],
)
def test_blank_class_name_is_rejected_whether_used_or_not(tmp_path, name, key, id, message):
    content = COCO_FILE | INSIDE
    content[key] = [item | {"name": name} if item["id"] == id else item for item in content[key]]
    with pytest.raises(sgg.InputError, match=f"{message} is empty"):
        import_source("coco", write_files(tmp_path, {"a.json": content}))
