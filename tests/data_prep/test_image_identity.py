"""The rule that identifies an image, in the importers' search and in a split."""

import json

import pytest
from PIL import Image

import sgg
from sgg.data_prep.image_identity import match_file_names
from sgg.data_prep.importers.image_index import ImageFinder


def create_index(root, paths):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)
    return ImageFinder(root)


@pytest.mark.parametrize(
    ("paths", "arguments", "expected"),
    [
        ("cam1/001.png", ["cam2/001.png"], None),
        ("cam1/001.png cam2/002.png", ["/mnt/cam2/001.png"], None),
        ("001.png cam2/002.png", ["cam2/001.png"], None),
        ("a/cam1/001.png", ["b/cam1/001.png"], None),
        ("train/images/1.png test/annotations.json", ["1.png", "test"], None),
        ("train/1.png valid/2.png", ["1.png", "val"], None),
        ("train/1.png", ["1.png", "val"], "train/1.png"),
        ("train/1.png val/2.png", ["train/1.png", "val"], "train/1.png"),
        ("train/1.jpg test/1.png", ["1.jpg", "test"], "test/1.png"),
        ("cam1/001.png cam2/001.png", ["C:\\data\\CAM2\\001.PNG"], "cam2/001.png"),
        ("x/cam1/001.png x/cam2/001.png", ["cam2/001.png"], "x/cam2/001.png"),
        ("images/001.png", ["/home/user/export/001.png"], "images/001.png"),
        ("1.jpg", ["train2017/1.jpg"], "1.jpg"),
        ("a/1.jpg a/1.png", ["1.png"], "a/1.png"),
        ("a/1.jpg", ["1.gif"], "a/1.jpg"),
        ("VG_100K_2/7.jpg", ["7"], "VG_100K_2/7.jpg"),
        ("a/A.jpg a/a.jpg", ["a.jpg"], "a/a.jpg"),
        ("cafe\u0301.jpg", ["caf\u00e9.jpg"], "cafe\u0301.jpg"),
    ],
)
def test_search_returns_only_the_named_file(tmp_path, paths, arguments, expected):
    path = create_index(tmp_path, paths).find(*arguments)
    assert path == (str(tmp_path / expected) if expected else "")


def test_search_rejects_ambiguous_names(tmp_path):
    index = create_index(tmp_path, "a/1.png b/1.png 2.png")
    with pytest.raises(sgg.InputError, match="could both be"):
        index.find("1.png")
    assert index.find("cam1/2.png") == index.find("2.png")
    with pytest.raises(sgg.InputError, match=r"cam1/2\.png and cam2/2\.png both match"):
        index.find("cam2/2.png")


def test_check_reports_missing_image_with_repeated_base_name(cli, tmp_path):
    (tmp_path / "cam1").mkdir()
    Image.new("RGB", (20, 20)).save(tmp_path / "cam1/001.png")
    content = {
        "images": [
            {"id": id, "file_name": f"cam{id}/001.png", "width": 20, "height": 20} for id in (1, 2)
        ],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]}],
        "categories": [{"id": 1, "name": "man"}],
        "rel_categories": [{"id": 1, "name": "on"}],
        "rel_annotations": [],
    }
    (tmp_path / "train.json").write_text(json.dumps(content))
    output = cli("data", "check", tmp_path, "--format", "coco", fails=True)
    assert "image 2: no file was found" in output.out + output.err


def create_split(paths, has_files):
    """Ids start at 1. `-` denotes an image with no file name."""
    names = [None if path == "-" else path for path in paths.split()]
    split = sgg.Split.from_graphs(
        [sgg.SceneGraph(id + 1, 9, 9, [], [], []) for id in range(len(names))]
    )
    if has_files:
        split.image_paths = [f"/home/user/dataset/{name}" if name else "" for name in names]
    else:
        split.tags["file_name"] = names
    return split


@pytest.mark.parametrize("has_files", [False, True])
@pytest.mark.parametrize(
    ("paths", "names", "expected"),
    [
        ("2.jpg 1.jpg", "/content/custom/1.jpg /content/custom/2.jpg", [1, 0]),
        ("- -", "custom/2.jpg", [1]),
        ("north/1.png south/1.png", "x/south/1.png x/north/1.png", [1, 0]),
        ("train2017/5.jpg val2017/6.jpg", "custom/6.jpg custom/5.jpg", [1, 0]),
        ("kitchen.jpg", "1.jpg", "Image 1.jpg is not in the split"),
        ("north/1.png south/2.png", "south/1.png", "south/1.png is not in the split"),
        ("north/1.png north/2.png", "north/2.png south/1.png", "south/1.png is not in the split"),
        ("north/1.png south/1.png", "custom/1.png", "is ambiguous"),
        ("1.png", "north/1.png south/1.png", "both match"),
    ],
)
def test_file_names_match_exactly_one_image(paths, names, expected, has_files):
    split = create_split(paths, has_files)
    if isinstance(expected, list):
        assert match_file_names(names.split(), split) == expected
    else:
        with pytest.raises(sgg.InputError, match=expected):
            match_file_names(names.split(), split)
