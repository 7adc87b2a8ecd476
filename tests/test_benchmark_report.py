"""The report of a benchmark directory that several commands wrote into."""

import pytest
from msgspec.structs import replace

import sgg
from sgg.evaluation import report
from tests.model_fixtures import as_options


@pytest.fixture
def run_benchmark(cli, scenes, tmp_path, monkeypatch):
    """Return the model and seed of each result in the report, and the lines about exclusions."""
    reports = []
    monkeypatch.setattr(report, "write_report", lambda results, path: reports.append(results))

    def run_command(*options):
        output = cli("benchmark", "--data", scenes, "--out", tmp_path, *options).err
        messages = " ".join(output.split()).split("Excluded from the report")[1:]
        return [(result.model, result.seed) for result in reports[-1]], messages

    return run_command


def test_report_keeps_earlier_models_and_names_excluded_files(run_benchmark, tmp_path):
    run_benchmark("--tasks", "predcls", "--models", "freq")
    options, expected = (
        ("--tasks", "predcls", "--models", "freq-overlap"),
        [("freq-overlap", 0), ("freq", 0)],
    )
    assert run_benchmark(*options) == (expected, [])

    result = sgg.Result.load(tmp_path / "results/freq-predcls-seed0.json")
    replace(result, run_fingerprint="replaced", seed=1).save(tmp_path / "results/a.json")
    replace(result, dataset_fingerprint="other", seed=2).save(tmp_path / "results/b.json")
    (tmp_path / "results/c.json").write_text("{")
    reported, messages = run_benchmark(*options)
    assert reported == expected
    for message, cause in zip(
        messages, ("stale", "different datasets", "not a result"), strict=True
    ):
        assert cause in message


def test_report_excludes_a_seed_whose_detector_was_replaced(run_benchmark, tiny_detr, tmp_path):
    options = ("--tasks", "sgdet", "--models", "freq")
    settings = tiny_detr | {key: 0 for key in tiny_detr if key.endswith("epochs")}
    run_benchmark(*options, *as_options(settings, "detr."), "--seeds", "0,1")
    assert run_benchmark(*options, *as_options(settings, "detr.")) == (
        [("freq", 0), ("freq", 1)],
        [],
    )
    changed = as_options(settings | {"short_side": 64}, "detr.")
    stale_result = sgg.Result.load(stale_file := tmp_path / "results/freq-sgdet-seed1.json")
    assert run_benchmark(*options, *changed, "--overwrite")[0] == [("freq", 0)]
    stale_result.save(stale_file)
    reported, (message,) = run_benchmark(*options, *changed)
    assert reported == [("freq", 0)] and "detector is not the current one" in message


@pytest.mark.usefixtures("run_benchmark")
def test_both_stages_of_a_recipe_share_one_row(cli, scenes, detector, tmp_path):
    settings = as_options({"epochs": 0, "sgdet_epochs": 1, "steps": 1, "hidden": 8}, "motifs.")
    options = ("--models", "motifs", "--tasks", "sgcls,sgdet", "--detector", detector.path)
    table = cli("benchmark", "--data", scenes, "--out", tmp_path, *options, *settings).out
    assert len(list((tmp_path / "runs").iterdir())) == 2
    assert "| motifs |" in " ".join(table.split()) and "#2" not in table
