"""Training on irregular user data."""

import copy
import json
import re
import shutil
import socket
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

import sgg
from sgg.data.dataset import SceneGraphDataset
from sgg.data.feature_cache import FeatureCache
from sgg.data_prep.augment import flip_graph
from sgg.data_prep.export import export_dataset
from sgg.data_prep.images import read_image
from sgg.data_prep.synthetic import render_scenes
from sgg.data_prep.visualization.drawing import draw_graph
from sgg.evaluation.tables.summary import build_predicate_table
from sgg.evaluation.tables.table import TableFormat
from tests.data_prep.files import write_files
from tests.data_prep.importers.test_jsonl import LINE, write_jsonl_directory
from tests.model_fixtures import as_options, build_entities

WIDTHS = {"train": 500, "test": 501}  # so that equal boxes do not make the images duplicates


def test_training_drops_empty_boxes_and_scoring_keeps_them(cli, tmp_path):
    objects = [*LINE["objects"], {"box": [5, 5, 5, 9], "label": "hat"}]
    annotations = [("on", 1), ("on", 1), ("riding", 1), ("on", 2)]
    relations = [{"subject": 0, "predicate": p, "object": o} for p, o in annotations]
    for name, width in WIDTHS.items():
        write_jsonl_directory(
            tmp_path / "d",
            {**LINE, "width": width, "objects": objects, "relations": relations},
            name=f"{name}.jsonl",
        )
    options = ("--models", "freq,motifs", "--seeds", "0,1", "--set", "motifs.epochs=1")
    output = cli("benchmark", "--data", tmp_path / "d", "--out", tmp_path / "out", *options).err
    assert "1 boxes, with 1 relations" in output
    results = list(map(sgg.Result.load, (tmp_path / "out/results").iterdir()))
    assert [result.per_image.relations for result in results] == [[4]] * 4


def test_prior_depends_only_on_training_labels(cli, tmp_path):
    def train_prior(train, test, *options):
        for name, predicate in (("train", train), ("test", test)):
            relations = [{"subject": 0, "predicate": predicate, "object": 1}]
            line = {**LINE, "width": WIDTHS[name], "relations": relations}
            write_jsonl_directory(tmp_path / "d", line, name=f"{name}.jsonl")
        write_files(
            tmp_path / "d",
            {"vocabulary.json": {"objects": ["hat", "man"], "predicates": ["in", "on"]}},
        )
        output = cli("train", "freq", "--data", tmp_path / "d", "--out", tmp_path / "run", *options)
        return (tmp_path / "run/model.safetensors").read_bytes(), "Reusing" in output.err

    first, _ = train_prior("on", "on")
    assert train_prior("on", "in", "--resume") == (first, True)
    assert train_prior("in", "in", "--overwrite")[0] != first


def test_evaluation_is_invariant_to_class_order(data, train):
    run, vocabulary = train("motifs"), data.vocabulary
    other = sgg.Vocabulary(vocabulary.objects[::-1], vocabulary.predicates[::-1])
    splits = {name: s.remap_classes(vocabulary, other, "") for name, s in data.splits.items()}
    reordered = run.evaluate(sgg.Dataset("other", other, splits), "sgcls")
    assert reordered.metrics == run.evaluate(data, "sgcls").metrics


def test_special_class_names_train_and_are_escaped(cli, scenes, tiny_detr, tmp_path):
    data = sgg.open_dataset(scenes)
    data.vocabulary = sgg.Vocabulary(
        ["traffic cone", "pallet_jack", "托盘", "<b>"], ["a&b_%", "<b>", "=1+1"]
    )
    export_dataset(data, tmp_path / "d")
    options = ("--data", tmp_path / "d", "--task", "sgdet")
    cli("train", "motifs", *options, "--out", tmp_path / "run", *as_options(tiny_detr, "detr."))
    output = cli("eval", tmp_path / "run", *options, "--split", "train", "--per-predicate").out
    assert r"| a\&b\_% " in output and r"| \<b\> " in output and "| =1+1 " in output
    result = sgg.load(tmp_path / "run").evaluate(data, "predcls", split="train")
    table = build_predicate_table(result)
    assert "'=1+1," in table.render(TableFormat.CSV)
    assert r"a\&b\_\%" in table.render(TableFormat.LATEX)
    sgg.write_report(result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert r"\u003cb\u003e" in page and '"<b>"' not in page and "><b><" not in page
    image = data.split("test")[0].image
    cli("predict", tmp_path / "run", image, "--out", tmp_path / "p.jsonl", "--draw", tmp_path / "p")
    subject, predicate, _ = json.loads((tmp_path / "p.jsonl").read_bytes())["triplets"][0]
    assert subject in data.vocabulary.objects and predicate in data.vocabulary.predicates


def test_invalid_images_are_reported_before_training(cli, scenes, tmp_path):
    lines = [json.loads(line) for line in (scenes / "train.jsonl").read_text().splitlines()]
    for line in lines:
        line["image"] = str(scenes / line["image"])
    (tmp_path / "empty.png").touch()
    lines[1]["image"], lines[2]["image"] = "absent.png", "empty.png"
    output = cli(
        "train",
        "motifs",
        "--data",
        write_jsonl_directory(tmp_path, *lines),
        "--out",
        tmp_path / "run",
        fails=True,
    ).err
    assert "absent.png" in output and "empty.png" in output and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["motifs", "sgtr"])
def test_flips_and_crops_apply_only_when_enabled(train, monkeypatch, capsys, tmp_path, name):
    views, load_input = set(), SceneGraphDataset._load_input

    def record_view(dataset, name, sample, index):
        views.add((sample.graph.view.flipped, sample.graph.view.window is not None))
        return load_input(dataset, name, sample, index)

    monkeypatch.setattr(SceneGraphDataset, "_load_input", record_view)
    monkeypatch.setattr(FeatureCache, "has_free_space", lambda _: False)  # so that images load
    monkeypatch.setenv("SGG_CACHE", str(tmp_path))
    train(name)
    assert views == {(False, False)}
    views.clear()
    train(name, flip=True, crop=0.5)
    assert views == {(False, True), (True, True)}
    assert re.search(r"Crops removed [1-9]\d* relations", capsys.readouterr().err)


def test_flipped_image_has_different_features(data, train):
    run, graph = train("motifs"), data.split("train")[0]
    mirrored = graph.replace(view=flip_graph(graph, sgg.Vocabulary("abcd", "xyz")).view)
    reference, other = (
        build_entities(run, [g], sgg.Task.PREDCLS).features for g in (graph, mirrored)
    )
    assert not np.allclose(reference, other)


@pytest.mark.parametrize(("orientation", "raw"), [(6, False), (3, False), (8, True), (3, True)])
def test_exif_rotated_image_matches_its_annotations(data, train, tmp_path, orientation, raw):
    graph = data.split("train")[0]
    upright = read_image(graph.image).crop((0, 0, 224, 160))
    upright.save(tmp_path / "reference.png")
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = upright if raw else upright.rotate({6: 90, 3: 180}[orientation], expand=True)
    stored.save(tmp_path / "rotated.png", exif=exif)

    reference = graph.replace(height=160, image=tmp_path / "reference.png")
    # The stated size reveals a rotation by 90 degrees. One by 180 must be declared.
    view = graph.view._replace(raw_pixels=raw and orientation == 3)
    rotated, run = reference.replace(image=tmp_path / "rotated.png", view=view), train("motifs")
    first, second = (
        build_entities(run, [g], sgg.Task.PREDCLS).features for g in (reference, rotated)
    )
    assert (first == second).all()
    drawings = [draw_graph(g, data.vocabulary).crop((0, 0, 880, 600)) for g in (reference, rotated)]
    assert drawings[0] == drawings[1]


def test_coco_detector_on_visual_genome_adds_caveat(data, train):
    run, genome = (
        train("motifs"),
        sgg.Dataset("genome", data.vocabulary, data.splits, origin="vg-raw"),
    )
    assert run.evaluate(genome, "sgdet").caveats == []
    run.info.detector = copy.deepcopy(run.info.detector)
    run.info.detector.settings["source"] = "facebook/detr-resnet-50"
    assert "trained on COCO" in run.evaluate(genome, "sgdet").caveats[0]
    assert run.evaluate(data, "sgdet").caveats == []


def test_out_of_bounds_box_is_used_and_image_without_relations_is_counted(cli, tmp_path):
    objects = [{"box": [-2, 10, 50, 50], "label": "man"}, {"box": [20, 20, 60, 60], "label": "hat"}]
    for name, width in WIDTHS.items():
        line = LINE | {"width": width, "height": 100, "objects": objects}
        write_jsonl_directory(
            tmp_path / "d", line, line | {"id": "bare", "relations": []}, name=f"{name}.jsonl"
        )
    output = cli("train", "motifs", "--data", tmp_path / "d", "--out", tmp_path / "run").err
    table = cli("eval", tmp_path / "run", "--data", tmp_path / "d", "--task", "predcls").out
    assert "Left out" not in output and re.search(r"\| R +\| 100.00", table)
    assert "Images left out for having no relation: 1." in table


@pytest.mark.parametrize(("orientation", "rotation_count"), [(6, -1), (3, 2), (8, 1)])
def test_exif_rotated_jpeg_is_predicted_and_drawn_as_displayed(
    train, mixed, tmp_path, orientation, rotation_count
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.open(mixed[0].image).save(path := tmp_path / "rotated.jpg", exif=exif)
    displayed, run = np.rot90(np.asarray(Image.open(path)), rotation_count).copy(), train("freq")
    actual, reference = run.predict(path), run.predict(displayed)
    np.testing.assert_array_equal(actual.prediction.boxes, reference.prediction.boxes)
    assert actual.size == reference.size and actual.draw().tobytes() == reference.draw().tobytes()
    np.testing.assert_array_equal(read_image(path, actual.size), displayed)  # as training reads it


def test_cache_keys_depend_on_boxes_and_not_on_labels(data, detector, tmp_path, monkeypatch):
    monkeypatch.setenv("SGG_CACHE", str(tmp_path / "cache"))

    def count_cache_entries(train, test):
        dataset = sgg.Dataset("d", data.vocabulary, {"train": train, "test": test})
        options = {"detector": detector.path, "settings": {"epochs": 1}, "overwrite": True}
        sgg.train("motifs", dataset, tmp_path / "run", **options).evaluate(dataset, "sgcls")
        return FeatureCache().measure_usage()[0]

    train, test = data.split("train")[:2], data.split("test")[:1]
    first = count_cache_entries(train, test)
    assert count_cache_entries(train, replace(test, labels=test.labels[::-1].copy())) == first
    assert count_cache_entries(replace(train, boxes=train.boxes + 1), test) > first


def test_moved_run_predicts_without_dataset_cache_or_network(
    cli, data, tiny_detr, tmp_path, monkeypatch
):
    monkeypatch.setenv("SGG_CACHE", str(tmp_path / "deleted/cache"))
    export_dataset(render_scenes(tmp_path / "deleted/images", {"train": 3}), tmp_path / "deleted/d")
    source = shutil.copytree(tiny_detr["source"], tmp_path / "deleted/detr")
    options = as_options(tiny_detr | {"source": source}, "detr.")
    cli(
        "train",
        "motifs",
        "--data",
        tmp_path / "deleted/d",
        "--out",
        tmp_path / "deleted/run",
        *options,
    )
    moved = (tmp_path / "deleted/run").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "deleted")
    monkeypatch.setattr(
        socket.socket, "connect", lambda *_: pytest.fail("unexpected network connection")
    )
    cli("predict", moved, data.split("test")[0].image, "--out", tmp_path / "p.jsonl")
    assert json.loads((tmp_path / "p.jsonl").read_text())["triplets"]


@pytest.mark.parametrize(
    ("user_file", "command"),
    [
        (
            "out/runs/freq-seed0/notes.txt",
            "benchmark --data {data} --detector {run} --models freq --out out",
        ),
        ("p.jsonl", "predict {run} {image} --out p.jsonl"),
        ("model.onnx", "export {run} --onnx model.onnx"),
        ("p.h5", "eval {run} --data {data} --task sgdet --predictions p.h5"),
    ],
)
def test_commands_do_not_overwrite_unrelated_files(
    cli, train, scenes, mixed, tmp_path, monkeypatch, user_file, command
):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {user_file: "user content"})
    original = (tmp_path / user_file).read_bytes()
    cli(
        *command.format(data=scenes, run=train("freq").path, image=mixed[0].image).split(),
        fails=True,
    )
    assert (tmp_path / user_file).read_bytes() == original
