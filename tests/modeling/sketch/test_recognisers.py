"""`sgg sketch`, on synthetic drawings."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import sgg
from sgg.config.settings import get_arguments
from sgg.config.training import Schedule
from sgg.data_prep.sketch_collection import read_collection
from sgg.modeling.registry import find_recogniser
from sgg.modeling.sketch.mgt import MGT, build_adjacency
from sgg.modeling.sketch.sketchnet import find_neighbours
from tests.modeling.sketch.conftest import write_ndjson

SMALL = {
    "mgt": {"width": 8, "hidden": 32, "epochs": 15, "batch_size": 16},
    "sketchnet": {
        "source": "none",
        "side": 32,
        "frozen": 4,
        "preliminary_epochs": 20,
        "width": 16,
        "epochs": 25,
        "lr": 0.01,
    },
    "temporal": {"copies": 1, "rounds": 3},
}


@pytest.fixture(scope="module")
def directories(doodles, flowcharts, tmp_path_factory):
    image_root = tmp_path_factory.mktemp("image_root")
    for n, sketch in enumerate(read_collection(doodles)):
        directory = image_root / ("sketch" if n % 4 else "photo") / sketch.label
        directory.mkdir(parents=True, exist_ok=True)
        image = sketch.ink.render(pen_width=80).resize((40, 40))
        (image if n % 4 else ImageOps.invert(image)).save(directory / f"{n}.png")
    return {"mgt": doodles, "sketchnet": image_root, "temporal": flowcharts}


@pytest.fixture(scope="module", params=SMALL)
def run(request, directories, tmp_path_factory):
    name = request.param
    return sgg.train_sketch(
        name, directories[name], tmp_path_factory.mktemp(name), settings=SMALL[name]
    )


def test_moved_run_scores_stored_split_accurately(cli, run, directories, tmp_path):
    name, moved = run.info.config.model, shutil.copytree(run.path, tmp_path / "moved")
    cli("sketch", "eval", moved, "--data", directories[name], "--json", tmp_path / "r.json")
    result = sgg.Result.load(tmp_path / "r.json")
    assert result == run.evaluate(directories[name]) and result.metrics["accuracy"] > 0.85
    assert result.images == sum("photo/" not in id for id in run.splits["test"])
    assert not set(run.splits["test"]) & set(run.splits["train"])
    assert (
        result.metrics.get("shuffled-accuracy", 0) < 0.7
        and result.metrics.get("symbol-recall", 1) > 0.85
    )
    assert "accuracy" in cli("table", tmp_path / "r.json").out
    assert (
        "is a recogniser"
        in cli("predict", moved, tmp_path, "--out", tmp_path / "p.jsonl", fails=True).err
    )
    assert (
        "already holds"
        in cli("sketch", "train", name, "--data", directories[name], "--out", moved, fails=True).err
    )


def test_renamed_training_drawings_are_excluded_from_test_split(run, directories, tmp_path):
    directory = directories[run.info.config.model]
    shutil.copytree(directory, tmp_path / "deeper", ignore=shutil.ignore_patterns("*.txt"))
    assert run.evaluate(tmp_path).metrics == run.evaluate(directory).metrics


def test_edge_case_drawings_give_prediction_or_input_error(cli, run, tmp_path):
    long = np.random.default_rng(0).normal(size=(10_000, 2)).cumsum(0)
    drawings = {"empty": [], "dot": [[(5, 5)]], "long": [long], "many": np.split(long, 500)}
    (tmp_path / "edge.ndjson").write_text(
        "".join(write_ndjson(strokes, key_id=key) for key, strokes in drawings.items())
    )
    (tmp_path / "edge.ndjson").write_text(
        (tmp_path / "edge.ndjson").read_text().replace("\n", "\n{\n", 2)
    )
    (tmp_path / "truncated.inkml").write_text("<ink><trace>")
    files = (tmp_path / "truncated.inkml", tmp_path / "edge.ndjson")
    output = cli("sketch", "predict", run.path, *files, "--draw", tmp_path / "drawn", fails=True)
    assert (
        "truncated.inkml is not well-formed" in output.err
        and "edge.ndjson, line 1 is empty" in output.err
    )
    records = list(map(json.loads, output.out.splitlines()))
    assert [record["id"].partition("#")[2] for record in records] == ["dot", "long", "many"]
    for record in records:
        assert all(0 <= item["score"] <= 1 for item in record.get("symbols", [record]))
        assert Image.open(record["drawing"]).width > 20
    if run.info.config.model == "temporal":
        assert sorted(n for symbol in records[2]["symbols"] for n in symbol["strokes"]) == list(
            range(500)
        )
    else:  # the result is independent of the batch
        (tmp_path / "dot.ndjson").write_text(write_ndjson(drawings["dot"]))
        assert run.predict(tmp_path / "dot.ndjson")[0]["ranking"] == pytest.approx(
            records[0]["ranking"], abs=1e-3
        )


def test_line_primitives_never_split_stroke(flowcharts, tmp_path):
    run = sgg.train_sketch("temporal", flowcharts, tmp_path, preset="paper", settings={"rounds": 3})
    assert run.evaluate(flowcharts).metrics["symbol-recall"] > 0.85


def test_adjacency_of_two_strokes_matches_known_edges():
    strokes = torch.tensor([[0, 0, 0, 1, 1, -1]])
    edges = {
        name: build_adjacency(name, strokes)[0] for name in ("1-hop", "2-hop", "global", "full")
    }
    edge_names = {
        name: [f"{a}{b}" for a, b in mask.triu(1).nonzero().tolist()]
        for name, mask in edges.items()
    }
    assert (edge_names["1-hop"], edge_names["2-hop"]) == (
        ["01", "12", "34"],
        ["01", "02", "12", "34"],
    )
    assert edge_names["global"] == ["04", "23"] and len(edge_names["full"]) == 10
    assert all(
        mask.equal(mask.T) and mask.diag().tolist() == [1] * 5 + [0] for mask in edges.values()
    )


@pytest.mark.parametrize(
    ("graphs", "count"),
    [
        (["1-hop", "2-hop", "global"], 39_984_729),
        (["2-hop", "global"], 28_188_249),
        (["full"], 14_029_401),
    ],
)
def test_paper_preset_has_published_parameter_count_and_learning_rate(graphs, count):
    settings = find_recogniser("mgt").resolve_settings("paper", {"graphs": graphs})
    with torch.device("meta"):
        model = MGT(list(map(str, range(345))), **get_arguments(MGT, settings))
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert Schedule(**get_arguments(Schedule, settings)).compute_learning_rate(
        25, 100, 0
    ) == pytest.approx(5e-5 * 0.7**2)


def test_find_neighbours_returns_nearest_images_of_each_class():
    torch.manual_seed(0)
    features, gallery, labels = torch.randn(3, 4), torch.randn(42, 4), torch.arange(42) // 8
    classes = torch.stack([torch.randperm(6) for _ in range(3)])
    neighbours = find_neighbours(features, classes, gallery, labels)
    for sketch, index in np.ndindex(3, 6):
        members = (labels == classes[sketch, index]).nonzero()[:, 0].tolist()
        members.sort(key=lambda row: -torch.cosine_similarity(features[sketch], gallery[row], 0))
        assert neighbours[sketch, index].tolist() == (members * 3)[:5]


def test_wrong_data_type_is_reported(cli, directories, tmp_path):
    for name, data, message in (
        ("mgt", "sketchnet", "this model reads strokes"),
        ("sketchnet", "mgt", "There is no photo of the class"),
        ("temporal", "mgt", "no symbol annotations"),
    ):
        command = ("sketch", "train", name, "--data", directories[data], "--out", tmp_path / name)
        assert message in cli(*command, fails=True).err
