"""Prediction files, `sgg score` and `sgg table`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import sgg
from sgg.evaluation.predictions import hdf5


def make_oracle_prediction(graph, dense):
    predicates = graph.relations[:, 2]
    score_fields = {
        "predicates": predicates,
        "triplet_scores": np.linspace(0.9, 0.1, len(predicates)),
    }
    if dense:
        score_fields = {"predicate_scores": np.eye(3)[predicates] * 0.6 + [0.1, 0, 0.2]}
    fields = {"boxes": graph.boxes, "labels": graph.labels, "pairs": graph.relations[:, :2]}
    return sgg.Prediction(id=graph.id, scores=np.full(4, 0.7), **fields, **score_fields)


@pytest.fixture
def data(scenes):
    return sgg.open_dataset(scenes)


@pytest.mark.parametrize("name", ["p.h5", "p.jsonl", "p.jsonl.gz"])
def test_predictions_round_trip_and_remap_by_name(data, tmp_path, name, monkeypatch):
    monkeypatch.setattr(hdf5, "BLOCK_ROWS", 10)
    written = [
        make_oracle_prediction(graph, dense=index < 7)
        for index, graph in enumerate(data.split("train"))
    ]
    empty = sgg.Prediction(id="none", boxes=[], labels=[], pairs=[], predicate_scores=[])
    sgg.write_predictions(tmp_path / name, iter([empty, *written]), data.vocabulary)

    first, *read = sgg.read_predictions(tmp_path / name, data.vocabulary)
    assert (first.id, len(first.boxes), len(first.pairs)) == ("none", 0, 0)
    for before, after in zip(written, read, strict=True):
        for field in sgg.Prediction.__slots__:
            np.testing.assert_array_equal(getattr(after, field), getattr(before, field))

    reversed_vocabulary = sgg.Vocabulary(
        data.vocabulary.objects[::-1], data.vocabulary.predicates[::-1]
    )
    _, dense, *_, labelled = sgg.read_predictions(tmp_path / name, reversed_vocabulary)
    assert (dense.labels == 3 - written[0].labels).all()
    assert (dense.predicate_scores == written[0].predicate_scores[:, ::-1]).all()
    assert (labelled.predicates == 2 - written[-1].predicates).all()


@pytest.fixture
def predictions(data, tmp_path):
    """Return a file of perfect predictions in reverse order, with one of four images missing."""
    graphs = list(data.split("test"))[:0:-1]
    sgg.write_predictions(
        tmp_path / "p.jsonl", (make_oracle_prediction(g, False) for g in graphs), data.vocabulary
    )
    return tmp_path / "p.jsonl"


def test_score_writes_a_result(cli, data, scenes, predictions, tmp_path):
    output = cli(
        "score", predictions, "--data", scenes, "--task", "SGDet", "--json", tmp_path / "r"
    )
    assert "75.00" in output.out and "scored 0: 1" in output.out
    result = json.loads((tmp_path / "r").read_text())
    assert result["metrics"]["R@50"] == 0.75
    provenance = [result[key] for key in ("model", "task", "protocol", "split", "images")]
    assert provenance == ["p", "sgdet", "standard", "test", 4]
    assert result["dataset_fingerprint"] == data.fingerprint
    assert result["per_image"]["ranks"] == [-1, -1, 0, 1, 0, 1, 0, 1]


def test_score_errors_name_the_file(cli, scenes, predictions):
    command = ("score", predictions, "--data", scenes, "--task", "sgdet")
    assert "p.jsonl: Image test-3 is not in" in cli(*command, "--split", "train", fails=True).err
    assert "is not a result" in cli(*command, "--json", predictions, fails=True).err
    ground_truth_path = scenes / "test.jsonl"
    assert (
        'line 1: relation 0 has no "score"'
        in cli("score", ground_truth_path, *command[2:], fails=True).err
    )


def test_wrong_box_scale_warns_or_raises(data, tmp_path):
    def get_warnings(scale):
        predictions = [make_oracle_prediction(graph, True) for graph in data.split("test")]
        for prediction in predictions:
            prediction.boxes = prediction.boxes * np.float32(scale)
        sgg.write_predictions(tmp_path / "p.h5", predictions, data.vocabulary)
        return " ".join(sgg.score_file(tmp_path / "p.h5", data).warnings)

    assert get_warnings(1.01) == "" and "not sgdet" in get_warnings(1)
    assert "far beyond" in get_warnings(2)
    with pytest.raises(sgg.InputError, match=r"p\.h5: its boxes run from 0 to 1"):
        get_warnings(1 / 224)


def test_score_with_all_protocols_prints_one_column_each(cli, scenes, predictions, tmp_path):
    command = ("score", predictions, "--data", scenes, "--task", "sgdet", "--protocol")
    output = cli(*command, "all", "--json", tmp_path / "r.json", "--k", "1,50", "--per-predicate")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.out.splitlines()]
    assert ["Metric", "standard", "sgb", "motifs", "open-images", "vrd", "sgbench"] in rows
    assert ["R@50", "75.00", "100.00", "75.00", "75.00", "75.00", "75.00"] in rows
    assert ["InstR", "", "", "", "", "", "75.00"] in rows
    assert "left out under sgb" in output.out and "Each predicate" in output.out
    assert sgg.Result.load(tmp_path / "r.json").protocol == "standard"
    assert sgg.Result.load(tmp_path / "r.vrd.json").metrics["R@1"] == 3 / 8
    assert "Did you mean 'open-images'" in cli(*command, "openimages", fails=True).err


def test_data_score_and_table_never_import_torch(scenes, predictions, tmp_path):
    commands = [
        ["--help"],
        ["data", "import", "jsonl", scenes, "--out", tmp_path / "d.h5"],
        ["score", predictions, "--data", scenes, "--task", "sgdet", "--json", tmp_path / "r.json"],
        ["table", tmp_path / "r.json"],
    ]
    script = (
        "import sys, sgg; from sgg.cli import app\n"
        f"for command in {[list(map(str, command)) for command in commands]}:\n"
        "    app(command, standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "p, SGDet" in process.stdout and "| p " in process.stdout


def read_lines(tmp_path, *changes):
    """Read one record for each (keys of two objects, keys of a relation, keys of the image)."""
    records = [
        {
            "id": index,
            "objects": [{"box": [0, 0, 9, 9], "label": "man"} | keys for keys in objects],
            "relations": [{"subject": 0, "predicate": "on", "object": 1} | relation],
        }
        | image
        for index, (objects, relation, image) in enumerate(changes)
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    return list(sgg.read_predictions(tmp_path / "p.jsonl", sgg.Vocabulary(["man"], ["on"])))


SCORE = {"score": 0.5}


@pytest.mark.parametrize(
    ("objects", "relation", "image", "message"),
    [
        *(
            ([{key: 1}] * 2, SCORE, {}, f"object 0 has the unknown key '{key}'")
            for key in ("confidence", "Score", "conf", "det_score", "socre", "probability")
        ),
        ([{}, {"p": 0.3}], SCORE, {}, "object 1 has the unknown key 'p'"),
        ([{}, {}], SCORE, {"box_scores": [0.1, 0.2]}, "unknown key 'box_scores'"),
        ([SCORE, {}], SCORE, {}, "only some objects"),
        ([{"score": None}, SCORE], SCORE, {}, "only some objects"),
        ([SCORE] * 2, {"confidence": 0.5}, {}, "'confidence'. Rename it to \"score\""),
        ([SCORE] * 2, SCORE | {"predicate_score": {"on": 1}}, {}, 'to "predicate_scores"'),
    ],
)
def test_misplaced_scores_are_rejected(tmp_path, objects, relation, image, message):
    with pytest.raises(sgg.InputError, match=f"line 1: .*{message}"):
        read_lines(tmp_path, (objects, relation, image))


def test_object_scores_on_only_some_images_are_rejected(tmp_path):
    with pytest.raises(sgg.InputError, match="line 2: only some objects"):
        read_lines(tmp_path, ([SCORE] * 2, SCORE, {}), ([{}] * 2, SCORE, {}))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"id": 3, "area": 81.5, "source": "a"}, 1), (SCORE | {"mask_score": 0.9}, 0.5)],
)
def test_other_unknown_keys_are_ignored(tmp_path, keys, expected):
    (prediction,) = read_lines(tmp_path, ([keys] * 2, SCORE | {"logit": 2.0}, {"video": 3}))
    assert prediction.scores.tolist() == [expected] * 2
