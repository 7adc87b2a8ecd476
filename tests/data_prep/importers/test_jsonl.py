"""The JSON Lines importer."""

import gzip
import json

import numpy as np
import pytest
from PIL import Image

import sgg

LINE = {
    "id": "7",
    "width": 500,
    "height": 375,
    "objects": [
        {"box": [12, 40, 210, 360], "label": "man"},
        {"box": [60.3, 35, 130, 80], "label": "hat"},
    ],
    "relations": [{"subject": 0, "predicate": "wearing", "object": 1}],
}


def write_jsonl_directory(path, *lines, name="train.jsonl"):
    path.mkdir(exist_ok=True)
    (path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def omit_keys(*keys):
    return {key: value for key, value in LINE.items() if key not in keys}


def test_vocabulary_is_the_sorted_union_of_all_splits(tmp_path):
    write_jsonl_directory(tmp_path, LINE)
    cat = {**LINE, "objects": [{"box": [0, 0, 9, 9], "label": "cat"}], "relations": []}
    data = sgg.open_dataset(write_jsonl_directory(tmp_path, cat, name="test.jsonl"))
    assert data.vocabulary == sgg.Vocabulary(["cat", "hat", "man"], ["wearing"])
    graph = data.split("train")[0]
    assert (graph.id, graph.width, graph.height, graph.image) == ("7", 500, 375, None)
    assert graph.boxes.dtype == np.float32
    assert graph.labels.tolist() == [2, 1]
    assert graph.relations.tolist() == [[0, 1, 0]]
    assert data.split("test")[0].relations.shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("train.jsonl", lambda text: b"\xef\xbb\xbf" + text.encode()),
        ("train.jsonl", lambda text: f"\r\n{text.strip()}\r\n \r\n".encode()),
        ("Train.JSONL", str.encode),
        ("train.jsonl.gz", lambda text: gzip.compress(text.encode())),
        ("train.jsonl", lambda text: text.replace('"7"', "7").replace("500", "500.0").encode()),
    ],
)
def test_encoding_variants_yield_the_same_fingerprint(tmp_path, name, encode):
    reference = write_jsonl_directory(tmp_path / "clean", LINE)
    (tmp_path / name).write_bytes(encode((reference / "train.jsonl").read_text()))
    assert sgg.open_dataset(tmp_path).fingerprint == sgg.open_dataset(reference).fingerprint


def make_record(box):
    return {**LINE, "objects": [{"box": box, "label": "man"}] * 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (make_record([50, 50, 20, 20]), "image 7: object 0 .* not x, y, w, h"),
        (make_record([1, 2, 3]), r"line 1: .*objects\[0\].box"),
        (make_record([0.1, 0.1, 0.5, 0.5]), "look normalised"),
        (
            {**LINE, "relations": [{"subject": 1, "predicate": "on", "object": 2}]},
            "Indices start at 0",
        ),
        ({**omit_keys("relations"), "relationships": []}, "Did you mean 'relations'"),
        ({**LINE, "width": 0}, "at least 1 by 1"),
    ],
)
def test_invalid_record_error_contains_its_location(tmp_path, line, message):
    with pytest.raises(sgg.InputError, match=rf"train\.jsonl.*{message}"):
        sgg.open_dataset(write_jsonl_directory(tmp_path, line))


def test_invalid_file_is_rejected(tmp_path):
    with pytest.raises(sgg.InputError, match="2 images have the id '7'"):
        sgg.open_dataset(write_jsonl_directory(tmp_path, LINE, LINE))
    (tmp_path / "train.jsonl").write_text(json.dumps(LINE)[:-9])
    with pytest.raises(sgg.InputError, match=r"line 1: .*complete JSON object"):
        sgg.open_dataset(tmp_path)
    (tmp_path / "train.jsonl").write_text(json.dumps(LINE), encoding="utf-16")
    with pytest.raises(sgg.InputError, match="not UTF-8"):
        sgg.open_dataset(tmp_path)
    (tmp_path / "vocabulary.json").write_text('{"objects": ["Man"], "predicates": ["wearing"]}')
    with pytest.raises(sgg.InputError, match=r"line 1: the label 'man' .* Did you mean 'Man'"):
        sgg.open_dataset(write_jsonl_directory(tmp_path, LINE))


@pytest.mark.parametrize("spelling", ["Hat", " hat ", "hat.", "\uff48at", "hat\0", "\ufeffhat"])
def test_conflicting_spellings_are_rejected(tmp_path, spelling):
    other = {**omit_keys("relations"), "id": "8", "objects": [{"box": [0] * 4, "label": spelling}]}
    with pytest.raises(sgg.InputError, match=r"line 1 has 'hat'.*line 2 has .* Spell them alike"):
        sgg.open_dataset(write_jsonl_directory(tmp_path, LINE, other))


def test_size_is_inferred_from_image_file_or_boxes(tmp_path):
    Image.new("RGB", (300, 400)).save(tmp_path / "a.png")
    record = omit_keys("width", "height")
    normalised = {**record, "id": "c", "objects": make_record([0.25, 0, 0.5, 1])["objects"]}
    data = sgg.open_dataset(
        write_jsonl_directory(
            tmp_path, {**record, "image": "a.png"}, {**record, "id": "b"}, normalised
        )
    )
    train = data.split("train")
    assert train.sizes.tolist() == [[300, 400], [210, 360], [1024, 1024]]
    assert train[2].boxes[0].tolist() == [256, 0, 512, 1024]
    assert len(data.notes) == 2


def test_cli_round_trip_is_lossless(cli, scenes, tmp_path):
    cli("data", "import", "jsonl", scenes, "--out", tmp_path / "d.h5")
    cli("data", "export", tmp_path / "d.h5", "--format", "jsonl", "--out", tmp_path / "back")
    first, *others = map(sgg.open_dataset, (scenes, tmp_path / "d.h5", tmp_path / "back"))
    for other in others:
        assert other.fingerprint == first.fingerprint
        assert other.split("test")[1].image.samefile(first.split("test")[1].image)


def test_existing_output_requires_overwrite_flag(cli, scenes, tmp_path):
    (tmp_path / "notes.txt").write_text("user content")
    cli("data", "export", scenes, "--out", tmp_path, fails=True)
    command = ("data", "import", "jsonl", scenes, "--out")
    cli(*command, tmp_path / "notes.txt", "--overwrite", fails=True)
    assert (tmp_path / "notes.txt").read_text() == "user content"
    cli(*command, tmp_path / "d.h5")
    assert "--overwrite" in cli(*command, tmp_path / "d.h5", fails=True).err
    cli(*command, tmp_path / "d.h5", "--overwrite")
