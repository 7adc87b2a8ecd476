"""Label Studio's JSON export."""

import pytest
from PIL import Image

import sgg
from tests.data_prep.files import describe_relations, import_source, write_files

SIZE = {"original_width": 200, "original_height": 100}
MAN, HAT = ("man", [20, 20, 80, 60]), ("hat", [100, 0, 150, 10])


def make_rectangle(id, label, x, y, width, height, **value):
    value = {"x": x, "y": y, "width": width, "height": height, "rectanglelabels": [label]} | value
    return {"id": id, "type": "rectanglelabels", "value": value, **SIZE}


def make_relation(*labels, **fields):
    return {"type": "relation", "from_id": "a", "to_id": "b", "labels": labels} | fields


def make_task(*results, id=1, url="/data/upload/3/0a1b2c3d-x.png", **fields):
    return {"id": id, "data": {"image": url}, "annotations": [{"result": results}]} | fields


def import_tasks(directory, *tasks):
    return import_source("label-studio", write_files(directory, {"export.json": tasks}))


REGIONS = make_rectangle("a", "man", 10, 20, 30, 40), make_rectangle("b", "hat", 50, 0, 25, 10)


def test_each_label_and_arrowhead_yields_one_relation(tmp_path):
    relations = [
        make_relation("wears", "has", direction="right"),
        make_relation("on", direction="left"),
        make_relation("near", direction="bi"),
    ]
    data = import_tasks(tmp_path, make_task(*relations, *REGIONS))
    assert data.split("train").sizes.tolist() == [[200, 100]]
    assert describe_relations(data, "train")["1"] == [
        (*MAN, "wears", *HAT),
        (*MAN, "has", *HAT),
        (*HAT, "on", *MAN),
        (*MAN, "near", *HAT),
        (*HAT, "near", *MAN),
    ]


def test_rotated_rectangles_and_polygons_become_enclosing_boxes(tmp_path):
    polygon = {"id": "b", "value": {"points": [[10, 50], [40, 20], [30, 70]]}, **SIZE}
    results = [
        make_rectangle("a", "man", 50, 20, 30, 40, rotation=90),  # 60x40 pixels at (100, 20)
        polygon | {"type": "polygon"},
        polygon | {"type": "labels", "value": {"labels": ["hat"]}},
        {"type": "choices", "value": {"choices": ["indoor"]}},
    ]
    data = import_tasks(tmp_path, make_task(*results, make_relation("wears")))
    assert describe_relations(data, "train")["1"] == [
        ("man", [60, 20, 100, 80], "wears", "hat", [20, 20, 80, 70])
    ]
    assert data.notes == ["Results of the type 'choices', which are not read: 1."]


def test_only_one_submitted_annotation_per_task_is_ground_truth(tmp_path):
    def make_annotation(predicate, year, **fields):
        result = [*REGIONS, make_relation(predicate)]
        return {"result": result, "updated_at": f"{year}-01-01T00:00:00Z"} | fields

    latest, skipped = make_annotation("new", 2024), make_annotation("x", 2025, was_cancelled=True)
    unannotated = make_task(id=3, annotations=[skipped], predictions=[latest], drafts=[latest])
    data = import_tasks(
        tmp_path,
        make_task(annotations=[latest, make_annotation("old", 2023), skipped]),
        make_task(id=2, annotations=[make_annotation("marked", 2020, ground_truth=True), latest]),
        unannotated,
    )
    assert describe_relations(data, "train") == {
        "1": [(*MAN, "new", *HAT)],
        "2": [(*MAN, "marked", *HAT)],
    }
    assert data.notes[0].endswith("is read): 2.") and data.notes[1].endswith("annotation: 1.")
    with pytest.raises(sgg.InputError, match="no task has a submitted annotation"):
        import_tasks(tmp_path, unannotated)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/data/upload/3/0a1b2c3d-x.png", "images/0a1b2c3d-x.png"),
        ("http://localhost:8080/data/upload/3/0a1b2c3d-x.png", "images/x.png"),
        ("/data/local-files/?d=cam2/a%20b.png", "cam2/a b.png"),
        ("https://example.org/cam2/a%20b.png?signature=1", "cam2/a b.png"),
        ("s3://bucket/cam2/x.png", "cam2/x.png"),
        ("s3://bucket/project/raw/x.png", "images/x.png"),
    ],
)
def test_image_url_resolves_to_a_local_file(tmp_path, url, name):
    (tmp_path / name).parent.mkdir()
    Image.new("L", (200, 100)).save(tmp_path / name)
    data = import_tasks(tmp_path, make_task(*REGIONS, data={"img": url, "camera": 2}))
    assert data.split("train")[0].image == tmp_path / name
    assert data.split("train").tags == {"camera": [2]}


def test_missing_image_does_not_resolve_to_that_of_another_directory(tmp_path):
    (tmp_path / "cam1").mkdir()
    Image.new("L", (200, 100)).save(tmp_path / "cam1/x.png")
    tasks = [make_task(*REGIONS, id=n, url=f"s3://bucket/cam{n}/x.png") for n in (1, 2)]
    assert import_tasks(tmp_path, *tasks).split("train").image_paths == [
        str(tmp_path / "cam1/x.png"),
        "",
    ]


def test_original_name_shared_by_two_uploads_matches_neither(tmp_path):
    Image.new("L", (200, 100)).save(tmp_path / "x.png")
    other = make_task(*REGIONS, id=2, url="/data/upload/3/ffffffff-x.png")
    assert import_tasks(tmp_path, make_task(*REGIONS), other).split("train").image_paths == ["", ""]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (make_relation(), "from a to b: it has no label"),
        (make_relation(" "), "a predicate is empty"),
        (make_relation("on", to_id="c"), "with the id c, got 0"),
        (make_relation("on", direction="up"), "direction"),
        (make_rectangle("c", "", 0, 0, 1, 1, rectanglelabels=["p", "q"]), "expected one label"),
        (make_rectangle("c", "cup", None, 0, 1, 1), "needs x, y, width and height"),
        (REGIONS[0] | {"id": "c", "original_width": 9}, "differ between its regions"),
        (REGIONS[0] | {"id": "c", "item_index": 1}, "on several images"),
    ],
)
def test_invalid_result_is_reported_with_its_task(tmp_path, result, message):
    with pytest.raises(sgg.InputError, match=rf"export\.json, task 1.*{message}"):
        import_tasks(tmp_path, make_task(*REGIONS, result))


def test_json_min_export_is_rejected(tmp_path):
    with pytest.raises(sgg.InputError, match="entry 0 is not a task of the JSON export"):
        import_tasks(tmp_path, {"id": 1, "image": "x.png", "label": [REGIONS[0]["value"]]})
