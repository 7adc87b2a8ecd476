"""Files that earlier releases wrote from synthetic data. They never change.

Release 0.2.0 wrote photos/ and ink/, release 0.3.0 custom-head/, and release 0.1.0 the rest.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import sgg

STORED = Path(__file__).with_name("version-1")


def assert_equal_predictions(run, data, path):
    predictions = run.predict_split(data.split("test"), "predcls")
    stored = sgg.read_predictions(path, data.vocabulary)
    for actual, expected in zip(predictions, stored, strict=True):
        np.testing.assert_allclose(actual.predicate_scores, expected.predicate_scores, atol=1e-5)


@pytest.mark.parametrize("model", ["multigraph", "vtranse"])
def test_stored_dataset_run_predictions_and_result_agree(model):
    data = sgg.open_dataset(STORED / "dataset.h5")
    result = sgg.Result.load(STORED / f"{model}-result.json")
    assert data.fingerprint == result.dataset_fingerprint
    path = STORED / f"{model}-predictions.h5"
    assert sgg.score_file(path, data, "predcls").metrics == result.metrics
    assert_equal_predictions(sgg.load(STORED / model), data, path)


def test_stored_results_build_table_and_report(cli, tmp_path):
    assert (
        "↑" not in cli("table", STORED, "--intervals", "--baseline", "vtranse").out.split("\n\n")[1]
    )
    cli("report", STORED, "--out", tmp_path / "r.html")
    assert "multigraph, vtranse hold no diagnosis" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    "load_model", [sgg.load, lambda path: sgg.OnnxRun(path.with_suffix(".onnx"))]
)
def test_stored_run_and_onnx_file_reproduce_predictions(load_model):
    model = load_model(STORED / "photos/sgtr")
    (expected,) = sgg.read_predictions(STORED / "photos/sgtr-predictions.jsonl", model.vocabulary)
    actual = model.predict(STORED / "photos/scene.png").prediction
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)
    assert len(expected.pairs) > 2
    np.testing.assert_allclose(
        actual.get_top_predicates()[1], expected.get_top_predicates()[1], rtol=0.02
    )


def test_stored_recognisers_reproduce_splits_and_predictions():
    expected = json.loads((STORED / "ink/recognised.json").read_text())
    mgt, temporal = (sgg.load_sketch(STORED / "ink" / name) for name in expected)
    assert [len(split) for split in temporal.splits.values()] == [6, 0, 2]
    (drawing,), (diagram,) = (run.predict(STORED / "ink/drawing.inkml") for run in (mgt, temporal))
    assert drawing["ranking"] == pytest.approx(expected["mgt"][0]["ranking"], abs=1e-4)
    for actual, stored in zip(diagram["symbols"], expected["temporal"][0]["symbols"], strict=True):
        assert (actual["label"], list(actual["strokes"])) == (stored["label"], stored["strokes"])


def test_stored_run_with_model_code_reproduces_result():
    directory, data = STORED / "custom-head", sgg.open_dataset(STORED / "dataset.h5")
    with pytest.raises(sgg.InputError, match="trust"):
        sgg.load(directory / "run")
    run = sgg.load(directory / "run", trust_code=True)
    actual = run.evaluate(data, "predcls", ks=[5, 20])
    expected = sgg.Result.load(directory / "result.json")
    assert (actual.metrics, actual.per_image) == (expected.metrics, expected.per_image)
    assert_equal_predictions(run, data, directory / "predictions.h5")
