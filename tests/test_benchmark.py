"""`sgg benchmark`: reuse of runs and results, and validation of its options."""

import json

import pytest

import sgg
from tests.model_fixtures import GATED, SMALL, as_options


def read_modified_times(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.name != "report.html")
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.fixture
def command(scenes, tiny_detr, tmp_path):
    options = as_options(tiny_detr, "detr.")
    return ("benchmark", "--data", scenes, "--out", tmp_path, *options)


def test_every_model_and_task_is_evaluated_once_and_then_reused(cli, command, tmp_path):
    options = [part for name in SMALL for part in as_options(SMALL[name], f"{name}.")]
    command += ("--models", ",".join(SMALL), *options)
    table = cli(*command).out
    results = [json.loads(path.read_text()) for path in (tmp_path / "results").iterdir()]
    assert sorted((r["model"], r["task"]) for r in results) == sorted(
        (model, task) for model in SMALL for task in ("predcls", "sgcls", "sgdet")
    )
    assert len({r["detector"] for r in results} - {None}) == 1
    assert "By the rule “matched”" in table and GATED in table.replace("\\", "")

    before = read_modified_times(tmp_path)
    assert cli(*command).out == table
    assert read_modified_times(tmp_path) == before


def test_additional_seed_preserves_existing_files(cli, command, tmp_path):
    cli(*command, "--models", "freq")
    before = read_modified_times(tmp_path)
    assert (
        "standard deviation of 2 seeds" in cli(*command, "--models", "freq", "--seeds", "0,1").out
    )
    assert before.items() < read_modified_times(tmp_path).items()
    assert len(list((tmp_path / "results").iterdir())) == 6


def test_predcls_benchmark_accepts_additional_tasks(cli, command, tmp_path):
    command += ("--models", "freq")
    predcls_only = cli(*command, "--tasks", "predcls")
    assert "Training detr" not in predcls_only.err
    assert "SGDet" in cli(*command).out
    assert cli(*command, "--tasks", "predcls").out == predcls_only.out


def test_result_of_another_split_is_not_reused(cli, command, scenes, tmp_path):
    command += ("--models", "freq", "--tasks", "predcls")
    table, result = cli(*command).out, tmp_path / "results/freq-predcls-seed0.json"
    run = tmp_path / "runs/freq-predcls-seed0"
    cli("eval", run, "--data", scenes, "--task=predcls", "--split=train", "--json", result)
    assert cli(*command).out == table


def test_changed_settings_require_overwrite(cli, command, tmp_path):
    command += ("--models", "motifs", "--set", "motifs.epochs=0")
    cli(*command)
    before = read_modified_times(tmp_path)
    command += ("--set", "motifs.hidden=8", "--tasks", "sgcls")
    assert "hidden: was 128, now 8" in cli(*command, fails=True).err
    assert read_modified_times(tmp_path) == before
    assert "Training detr" not in cli(*command, "--overwrite").err
    (result,) = map(sgg.Result.load, (tmp_path / "results").iterdir())
    assert result.run_fingerprint == sgg.load(tmp_path / "runs/motifs-seed0").info.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "sgtr.querys=3"], "Did you mean 'queries'"),
        (["--set", "epochs=3"], "MODEL.epochs"),
        (["--models", "detr"], "is a detector"),
        (["--tasks", "detect"], "no task 'detect'"),
        (["--seeds", "a"], "integers"),
    ],
)
def test_invalid_options_fail_before_training(cli, command, tmp_path, options, message):
    assert message in cli(*command, *options, fails=True).err
    assert not read_modified_times(tmp_path)
