"""`sgg data check`, `stats`, `show` and `split`."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.data_prep import stats
from sgg.data_prep.splitting import split_dataset
from sgg.data_prep.visualization.drawing import draw_graph
from sgg.data_prep.visualization.fonts import find_font
from tests.data_prep.files import write_files
from tests.data_prep.importers.test_jsonl import LINE, write_jsonl_directory


def make_record(id, *boxes, **fields):
    return {**LINE, "id": id, "objects": [{"box": b, "label": "man"} for b in boxes], **fields}


def test_check_lists_every_problem_at_once(cli, tmp_path):
    rng = np.random.default_rng(0)
    for name, size in {
        "a": (100, 100),
        "b": (100, 100),
        "wide": (200, 100),
        "half": (50, 50),
    }.items():
        Image.fromarray(rng.integers(255, size=size[::-1], dtype="u1")).save(
            tmp_path / f"{name}.jpg"
        )
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:2000])
    (tmp_path / "empty.jpg").touch()

    def make_line(stem, *boxes, **fields):
        boxes = boxes or ([0, 0, 9, 9],) * 2
        return make_record(stem, *boxes, image=f"{stem}.jpg", width=100, height=100) | fields

    lines = [
        make_line("a", [-2, 10, 50, 50], [120, 120, 150, 150], [5, 5, 5, 9]),
        make_line("b", [9, 9, 1, 1]),
        *map(make_line, ("wide", "half", "truncated", "empty", "absent")),
        {"id": "no objects"},
    ]
    write_jsonl_directory(tmp_path, *lines)
    write_jsonl_directory(tmp_path, make_line("a", id="copy"), name="test.jsonl")
    output = cli("data", "check", tmp_path, fails=True).out
    for message in (
        "image a: object 1, (120, 120, 150, 150) in a 100x100 image, is outside",
        "image a: object 2, (5, 5, 5, 9) in a 100x100 image, has no area",
        "image b: object 0 has a box that ends before it starts",
        "image b: relation 0 points to an object",
        "wide.jpg is 200x100",
        "half.jpg is 50x50",
        "truncated.jpg cannot be read",
        "empty.jpg cannot be read",
        "absent.jpg does not exist",
        "train.jsonl, line 8: Object missing required field `objects`",
        "image a of train and image copy of test are the same",
        "Errors: 9. Warnings: 2.",
    ):
        assert message in output
    assert "image a: object 0" not in output


def test_check_warns_of_rare_name_and_unread_file_but_not_repeated_id(cli, tmp_path):
    misspelt = {
        **LINE,
        "id": "8",
        "relations": [{"subject": 0, "predicate": "waering", "object": 1}],
    }
    write_jsonl_directory(tmp_path, LINE, {**LINE, "id": "9"}, misspelt)
    write_jsonl_directory(tmp_path, make_record("7", [0, 0, 9, 9], [1, 1, 5, 5]), name="test.jsonl")
    output = cli("data", "check", write_jsonl_directory(tmp_path, LINE, name="train2.jsonl")).out
    assert (
        "'waering' is used once. Is it 'wearing'?" in output
        and "train2.jsonl is not read" in output
    )


def test_check_accepts_valid_dataset(cli, scenes):
    assert cli("data", "check", scenes).out == "Images: 16. Errors: 0. Warnings: 0.\n"


def test_predicate_ranks_match_loop_reference():
    rng = np.random.default_rng(0)
    train, test = (rng.integers(0, [5, 5, 7], (count, 3)) for count in (60, 200))
    overall = Counter(train[:, 2].tolist())
    for columns in stats.CONDITIONS.values():
        expected = []
        for row in test:
            counts = Counter(k[2] for k in train if all(k[c] == row[c] for c in columns))
            expected.append(sorted(range(7), key=lambda p: (-counts[p], -overall[p])).index(row[2]))
        assert stats._rank_predicates(train, test, columns, 5, 7).tolist() == expected


def test_stats_counts_each_filter(cli, tmp_path):
    rows = [(0, 1), (0, 1), (0, 2), (0, 0), (0, 3)]
    relations = [{"subject": s, "predicate": "$a_$ 托盘", "object": o} for s, o in rows]
    boxes = [0, 0, 9, 9], [5, 5, 20, 20], [50, 50, 60, 60], [5, 5, 5, 9]
    directory = write_jsonl_directory(
        tmp_path / "d", *(make_record(id, *boxes, relations=relations) for id in "ab")
    )
    steps = stats.count_after_filters(sgg.open_dataset(directory).split("train"))
    assert [step[2:] for step in steps] == [(8, 10), (6, 8), (6, 6), (6, 6), (6, 6)]
    output = cli("data", "stats", directory, "--plot", tmp_path / "tail.png").out
    assert "Both labels | 100.0" in output and Image.open(tmp_path / "tail.png").width > 500
    assert (
        "must name a new"
        in cli("data", "stats", directory, "--plot", tmp_path / "tail.png", fails=True).err
    )


def test_drawing_scales_image_and_boxes_to_same_frame():
    image = Image.new("RGB", (100, 50), "black")
    graph = sgg.SceneGraph("a", 200, 100, [[100, 50, 180, 90]], [0], [])
    drawing = draw_graph(graph, sgg.Vocabulary(["x"], ["on"]), image)
    red, green, _ = drawing.getpixel((600, 395))
    assert red > 150 > green and drawing.getpixel((600, 350)) == (0, 0, 0)


def test_show_renders_any_name_without_overwriting(cli, tmp_path, monkeypatch):
    names = ["traffic cone", "托盘", "a&b_%", "<b>", "=1+1", "\U0010fffd"]
    objects = [{"box": [40 * n, 9, 40 * n + 30, 90], "label": name} for n, name in enumerate(names)]
    directory = write_jsonl_directory(
        tmp_path / "d", *({**LINE, "id": id, "objects": objects} for id in ("../a", "..?a"))
    )
    monkeypatch.chdir(tmp_path)
    for out in ("shown", "shown-2"):
        cli("data", "show", directory)
        assert sorted(path.name for path in (tmp_path / out).iterdir()) == [
            "train-.._a-2.png",
            "train-.._a.png",
        ]
    assert "already exists" in cli("data", "show", directory, "--out", "shown", fails=True).err
    assert "Image 9 is not in" in cli("data", "show", directory, "--ids", "9", fails=True).err
    assert [find_font(name)[1] for name in ("<b>", "a\U0010fffd")] == ["<b>", "a[U+10FFFD]"]


@pytest.fixture
def frames(tmp_path):
    lines = [
        make_record(f"clip{n % 20}_{n}", [0, 0, 9, 9], [1, 1, 2 + n / 10, 5], video=n % 20)
        for n in range(100)
    ]
    return write_jsonl_directory(tmp_path / "frames", *lines)


def test_split_is_seeded_and_keeps_every_image(cli, frames, tmp_path):
    def run_split(name, *options):
        cli("data", "split", frames, "--out", tmp_path / name, *options)
        return {name: split.ids for name, split in sgg.open_dataset(tmp_path / name).splits.items()}

    first = run_split("a.h5")
    assert [len(ids) for ids in first.values()] == [80, 10, 10]
    assert len({id for ids in first.values() for id in ids}) == 100
    assert first == run_split("b.h5") != run_split("c.h5", "--seed", 1)
    for index, options in enumerate((("--group-by", "video"), ("--pattern", "^(.*)_"))):
        grouped = run_split(f"{index}.h5", *options)
        clips = [{id.split("_")[0] for id in ids} for ids in grouped.values()]
        assert list(map(len, clips)) == [16, 2, 2]
    command = ("data", "split", frames, "--out", tmp_path / "a.h5")
    assert "already exists" in cli(*command, fails=True).err
    assert (
        "Did you mean 'video'"
        in cli(*command, "--overwrite", "--group-by", "vidoe", fails=True).err
    )
    assert "add up to 1" in cli(*command, "--fractions", "0.8,0.8,0.1", fails=True).err


def test_validation_split_can_be_taken_from_train_only(frames):
    write_files(frames, {"test.jsonl": json.dumps(LINE)})
    data = split_dataset(sgg.open_dataset(frames), (0.99, 0.01, 0), only="train")
    assert {name: len(split) for name, split in data.splits.items()} == {
        "train": 99,
        "val": 1,
        "test": 1,
    }
    assert data.split("test").ids == ["7"]
    with pytest.raises(sgg.InputError, match="already has a test split"):
        split_dataset(sgg.open_dataset(frames), (0.8, 0.1, 0.1), only="train")
