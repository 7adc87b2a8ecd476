"""The evaluator against the outputs of the original evaluators."""

import importlib.util
import json

import pytest

import sgg
from sgg.evaluation.predictions.torch_files import read_zero_shot

ZERO_SHOT = "data/vg150-h5/zeroshot_triplet.pytorch"


@pytest.fixture(scope="module")
def labels(shared):
    return sgg.open_dataset(shared / "data/vg150-labels")


@pytest.mark.parametrize("case_index", range(4))
@pytest.mark.slow
def test_simulated_predictions_match_golden_metrics(shared, labels, case_index):
    spec = importlib.util.spec_from_file_location("simulate", shared / "tools/simulate.py")
    tool = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tool)
    case = json.loads((shared / "golden/recall.json").read_text())[case_index]
    image_range = slice(case["start"], case["start"] + case["images"])
    sources = tool.read_truths(shared / "data/vg150-labels", limit=image_range.stop)[image_range]

    unseen = read_zero_shot(shared / ZERO_SHOT)
    evaluators = {
        protocol: sgg.Evaluator(labels.vocabulary, case["task"], protocol, unseen)
        for protocol in ["standard", *case["expected"]]
    }
    for ground_truth, source in zip(labels.split("test")[image_range], sources, strict=True):
        simulated = tool.simulate(source, case["task"], case["seed"], **case["options"])
        for evaluator in evaluators.values():
            evaluator.update(ground_truth, sgg.Prediction(**simulated))
    metrics = {protocol: evaluator.compute().metrics for protocol, evaluator in evaluators.items()}
    for protocol, expected in case["expected"].items():
        for key, value in expected.items():
            tolerance = 1e-6 if key.startswith(("wmAP", "score")) else 1e-9
            assert metrics[protocol][key] == pytest.approx(value, abs=tolerance), (protocol, key)
    if case["images"] == len(labels.split("test")):
        assert metrics["standard"] == pytest.approx(metrics["sgb"], abs=1e-9)


@pytest.mark.parametrize("has_dataset", [False, True])
def test_sgb_dump_matches_golden_metrics(shared, labels, has_dataset):
    directory = shared / "data/formats/sgb-dump"
    result = sgg.score_file(
        directory / "eval_results.pytorch",
        labels if has_dataset else None,
        protocol="sgb",
        zero_shot=shared / ZERO_SHOT,
    )
    expected = json.loads((directory / "expected.json").read_text())
    assert {key: result.metrics[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert ("wearing" in result.per_predicate) == has_dataset
    assert result.images == 40 and result.dataset_fingerprint != labels.fingerprint


@pytest.mark.parametrize(
    ("name", "task", "hits"),
    [
        ("predicate", "sgdet", [3722, 3722]),
        ("predicate", "predcls", [3722, 3722]),
        ("relationship", "sgdet", [1078, 1143]),
    ],
)
def test_vrd_results_match_lu_et_al(cli, shared, tmp_path, name, task, hits):
    data, result = tmp_path / "vrd.h5", tmp_path / "result.json"
    cli("data", "import", "vrd", shared / "data/formats/vrd", "--out", data)
    file = shared / f"data/formats/vrd-lu2016-results/{name}_det_result.mat"
    command = ("score", file, "--format", "vrd", "--data", data, "--task", task)
    assert "--protocol vrd" in cli(*command).err
    assert "pooled" in cli(*command, "--protocol", "vrd", "--json", result).out
    metrics = sgg.Result.load(result).metrics
    assert [metrics[f"R@{k}"] * 7638 for k in (50, 100)] == pytest.approx(hits, abs=1e-6)
