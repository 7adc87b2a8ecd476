"""`predict` and `sgg predict`, on images outside a dataset."""

import io
import json
import shutil
import socket

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.inference.postprocessing import count_confident, deduplicate_triplets


@pytest.fixture(scope="module")
def motifs(train):
    return train("motifs")


@pytest.fixture
def image_directory(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, size, graph in zip(
        "ab", ((4000, 3000), (224, 224)), data.split("test"), strict=False
    ):
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.open(graph.image).resize(size).save(tmp_path / "in" / name / "1.jpg")
    (tmp_path / "in/notes.txt").write_text("not an image")
    return tmp_path / "in"


def read_records(file):
    return {
        record["id"]: record for record in map(json.loads, file.read_text("utf-8").splitlines())
    }


def test_copied_run_predicts_directory_to_records_and_drawings(
    cli, motifs, image_directory, tmp_path, monkeypatch
):
    run = shutil.copytree(motifs.path, tmp_path / "copy")
    monkeypatch.setenv("SGG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        socket.socket, "connect", lambda *_: pytest.fail("unexpected network access")
    )
    (image_directory / "truncated.JPG").write_bytes(
        (image_directory / "b/1.jpg").read_bytes()[:900]
    )
    output = cli("predict", run, "in", "in/b/1.jpg", "--out", "out.jsonl", "--draw", "in/drawn").err
    assert "in/truncated.JPG cannot be read" in output and "2 predicted, 1 skipped" in output
    records = read_records(tmp_path / "out.jsonl")
    assert list(records) == ["in/a/1.jpg", "in/b/1.jpg"] and not (tmp_path / "cache").exists()
    large = records["in/a/1.jpg"]
    boxes = np.array([entry["box"] for entry in large["objects"]])
    assert (large["width"], large["height"]) == (4000, 3000) and 1000 < boxes.max() <= 4000
    assert 0 < len(large["triplets"]) <= 10 and large["triplets"][0][0] in motifs.vocabulary.objects
    assert {tmp_path / r["drawing"] for r in records.values()} == set(
        (image_directory / "drawn").iterdir()
    )
    assert len(list(sgg.read_predictions("out.jsonl", motifs.vocabulary))) == 2
    output = cli("predict", run, "in", "--out", "out.jsonl", "--draw", "in/drawn").err
    assert "Images: 2 reused, 1 skipped" in output
    monkeypatch.chdir(image_directory / "a")
    (image_directory / "b/1.jpg").write_text("not an image")
    cli("predict", run, ".", image_directory / "b", "--out", "../../out.jsonl")
    assert read_records(tmp_path / "out.jsonl") == {"in/a/1.jpg": large}


def test_prediction_resumes_after_interruption(
    cli, motifs, train, image_directory, tmp_path, monkeypatch
):
    command, predict = ("predict", motifs.path, "in", "--out", "out.jsonl"), sgg.Run._predict_images

    def exit_at_second_image(self, images, graphs, task):
        if any("/in/b/" in graph.id for graph in graphs):
            raise SystemExit(1)
        return predict(self, images, graphs, task)

    with monkeypatch.context() as patch:
        patch.setattr(sgg.Run, "_predict_images", exit_at_second_image)
        patch.setattr(sgg.Run, "chunk_size", 1)
        cli(*command, fails=True)
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / ".out.jsonl.unfinished").open("a") as journal:
        journal.write('\n{"id": "in/b/1.jpg", "ma')
    assert "1 predicted, 1 reused" in cli(*command).err
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.jsonl"}

    Image.new("RGB", (50, 40)).save(image_directory / "b/1.jpg")
    assert "Images: 1 predicted." in cli("predict", motifs.path, "in/b", "--out", "out.jsonl").err
    assert [r["width"] for r in read_records(tmp_path / "out.jsonl").values()] == [4000, 50]
    for other in ((*command, "--top", 3), ("predict", train("freq").path, *command[2:])):
        assert "pass --overwrite" in cli(*other, fails=True).err
    cli(*command, "--top", 1, "--overwrite")
    assert {len(r["relations"]) for r in read_records(tmp_path / "out.jsonl").values()} == {1}


@pytest.fixture
def chunks(monkeypatch):
    """The decoded image count, graph count and task of each call of `_predict_images`."""
    calls, predict = [], sgg.Run._predict_images

    def record_call(self, images, graphs, task):
        calls.append((len(images), len(graphs), task))
        return predict(self, images, graphs, task)

    monkeypatch.setattr(sgg.Run, "_predict_images", record_call)
    monkeypatch.setattr(sgg.Run, "chunk_size", 3)
    return calls


def test_list_is_predicted_in_chunks_of_one_task_and_input_type(motifs, data, chunks):
    target = data.split("test")[0]
    images = [target.image] * 5 + [Image.open(target.image)]
    graphs = motifs.predict(images, boxes=[None] * 4 + [target.boxes] * 2)
    assert chunks == [(0, 3, "sgdet"), (0, 1, "sgdet"), (0, 1, "sgcls"), (1, 1, "sgcls")]
    assert [graph.prediction.id for graph in graphs] == [str(target.image)] * 5 + ["5"]
    assert list(map(str, graphs[0].top())) == list(map(str, graphs[3].top()))
    assert motifs.predict([]) == []


def test_unreadable_file_does_not_skip_its_chunk(cli, motifs, data, chunks, tmp_path):
    content = data.split("test")[0].image.read_bytes()
    for index in range(6):
        (tmp_path / f"{index}.png").write_bytes(content[: 900 if index == 4 else None])
    output = cli(
        "predict", motifs.path, tmp_path, "--out", tmp_path / "a.jsonl", "--workers", 1
    ).err
    assert chunks[0] == (0, 3, "sgdet") and output.count("Skipped.") == 1
    assert list(read_records(tmp_path / "a.jsonl")) == [f"{i}.png" for i in (0, 1, 2, 3, 5)]


def test_predict_equals_evaluation_for_every_model(run, data):
    split = data.split("test")[:1]
    target = split[0]
    for task, arguments in (
        ("sgdet", ()),
        ("sgcls", (target.boxes,)),
        ("predcls", (target.boxes, target.labels)),
    ):
        actual, (expected,) = (
            run.predict(target.image, *arguments).prediction,
            run.predict_split(split, task),
        )
        for field in sgg.Prediction.__slots__[2:]:
            np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))


def test_all_image_input_types_give_same_graph(motifs, data, tmp_path):
    upright = Image.open(data.split("test")[0].image).crop((0, 0, 224, 160))
    exif, array = Image.Exif(), np.asarray(upright)
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(rotated := tmp_path / "rotated.png", exif=exif)
    tensor = torch.tensor(array).permute(2, 0, 1) / 255
    graphs = motifs.predict(
        [
            upright,
            array,
            tensor,
            upright.convert("RGBA"),
            rotated,
            str(rotated),
            Image.open(rotated),
        ]
    )
    assert graphs[0].top() and all(graph.top() == graphs[0].top() for graph in graphs)
    assert (
        graphs[4].draw()
        == graphs[0].draw()
        == Image.open(io.BytesIO(graphs[0]._repr_png_())).copy()
    )


def test_provided_boxes_and_labels_are_preserved(motifs, data):
    target = data.split("test")[0]
    names = [data.vocabulary.objects[label] for label in target.labels]
    graph = motifs.predict(target.image, boxes=target.boxes, labels=names)
    assert [(o["label"], o["box"]) for o in graph.to_dict()["objects"]] == list(
        zip(names, target.boxes.tolist(), strict=True)
    )
    best, network = graph.top(3)[0], graph.to_networkx(3)
    s, o, edge = max(network.edges(data=True), key=lambda item: item[2]["score"])
    assert (
        str(best) == f"{network.nodes[s]['label']} {edge['predicate']} {network.nodes[o]['label']}"
    )
    assert (len(network), len(network.edges), len(graph.top(99))) == (4, 3, 6)
    assert graph.draw(6).width > 880 < motifs.predict(target.image, boxes=[]).draw().width


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image": "absent.jpg"}, "There is no file absent.jpg"),
        ({"image": np.full((9, 9, 3), 200.0)}, "floats from 0 to 1"),
        ({"labels": ["ball"]}, "Labels need their boxes"),
        ({"boxes": [[0, 0, 9, 9]], "labels": ["bal"]}, "Did you mean 'ball'"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [4]}, "indices from 0 to 3"),
        ({"boxes": [[0, 0, 9, 9]], "labels": [0, 1]}, r"shape \[2\], not \[1\]"),
        ({"boxes": [[0, 0, 9, 9], [30, 30, 5, 5]]}, "box 1 is"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "in the pixels of this 64x64 image"),
        ({"boxes": [[0, 0, 9, 9]] * 501}, "too many"),
    ],
)
def test_invalid_input_is_rejected(motifs, arguments, message):
    with pytest.raises(sgg.InputError, match=message):
        motifs.predict(**{"image": Image.new("RGB", (64, 64))} | arguments)


def test_deduplication_matches_manual_example():
    person, shirt, jacket, bench = range(4)
    objects = [
        (person, [0, 0, 40, 100]),
        (person, [2, 0, 40, 70]),  # a duplicate
        (person, [60, 0, 100, 100]),
        (shirt, [5, 20, 35, 50]),
        (jacket, [5, 20, 35, 60]),  # the same garment
        (bench, [0, 50, 200, 100]),
        (shirt, [5, 45, 35, 90]),  # another part of the same shirt
    ]
    rows = [
        (0, 3, 0),
        (1, 3, 0),
        (3, 0, 1),
        (2, 3, 0),
        (0, 4, 0),
        (0, 6, 0),
        (0, 1, 1),
        (1, 5, 1),
        (2, 5, 1),
        (0, 2, 2),
    ]
    labels, boxes = zip(*objects, strict=True)
    prediction = sgg.Prediction(
        id="",
        boxes=boxes,
        labels=labels,
        pairs=[row[:2] for row in rows],
        predicates=[row[2] for row in rows],
        triplet_scores=np.linspace(1, 0.1, 10),
    )
    triplets, scores = deduplicate_triplets(prediction, merge_boxes=True)
    assert triplets.tolist() == [[0, 3, 0], [0, 5, 1], [2, 5, 1], [0, 2, 2]]
    assert (count_confident(scores[[0, 1, 3]]), count_confident(np.ones(30))) == (2, 10)
    assert len(deduplicate_triplets(prediction, merge_boxes=False)[0]) == 9
