"""Installations outside the repository. The demo's first run downloads the DETR."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

import sgg
from benchmarks.timing import REPOSITORY_ROOT
from sgg.demo import SETTINGS

pytestmark = pytest.mark.slow
SUBPACKAGES = ("baselines", "data_prep", "evaluation")
IGNORE_BYTECODE = shutil.ignore_patterns("__pycache__")


def run_command(*command, cwd, **environment):
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert not process.returncode, process.stderr
    return process.stdout


def list_files(directory):
    paths = (path for path in directory.rglob("*.*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths}


@pytest.fixture(scope="module")
def site_directories(tmp_path_factory):
    """Installations from a wheel and from a git URL, with this environment's dependencies."""
    directory = tmp_path_factory.mktemp("installs")
    source = directory / "source"
    for name in ("sgg", *SUBPACKAGES):
        shutil.copytree(REPOSITORY_ROOT / name, source / name, ignore=IGNORE_BYTECODE)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY_ROOT / name, source)
    commit = "-c user.name=test -c user.email= commit --no-gpg-sign -m all"
    for arguments in ("init", "add .", commit):
        run_command("git", *arguments.split(), cwd=source)
    pip, offline = (
        (sys.executable, "-m", "pip"),
        ("--no-deps", "--no-build-isolation", "--no-index"),
    )
    run_command(*pip, "wheel", *offline, "./source", cwd=directory)
    requirements = {"wheel": next(directory.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, requirement in requirements.items():
        options = ("--no-compile", "--target", name)
        run_command(*pip, "install", *offline, *options, requirement, cwd=directory)
    return [directory / name for name in requirements]


def test_installation_contains_all_package_files(site_directories):
    expected = list_files(REPOSITORY_ROOT / "sgg")
    for name in SUBPACKAGES:
        expected |= {Path(name) / path for path in list_files(REPOSITORY_ROOT / name)}
    assert [list_files(site / "sgg") for site in site_directories] == [expected] * 2


def test_wheel_has_one_top_level_package(site_directories):
    with ZipFile(next(site_directories[0].parent.glob("*.whl"))) as wheel:
        names = {name.partition("/")[0] for name in wheel.namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"sgg"}


def test_user_modules_do_not_shadow_subpackages(site_directories, scenes, tmp_path):
    for name in SUBPACKAGES:
        (tmp_path / f"{name}.py").write_text("IS_USER_MODULE = True\n")
    script = f"""
import baselines, data_prep, evaluation, sgg
data = sgg.open_dataset({str(scenes)!r})
run = sgg.train("freq", data, "run", task="predcls", device="cpu")
test = data.split("test")
result = sgg.Evaluator(data.vocabulary).score_split(test, run.predict_split(test, "predcls"))
assert result.metrics["R@20"] > 0
assert baselines.IS_USER_MODULE and data_prep.IS_USER_MODULE and evaluation.IS_USER_MODULE
print(sgg.evaluation.__file__)
"""
    options = {"cwd": tmp_path, "PYTHONPATH": str(site_directories[0])}
    output = run_command(sys.executable, "-c", script, **options)
    assert Path(output.strip()).is_relative_to(site_directories[0])
    assert "motifs" in run_command(sys.executable, "-m", "sgg", "models", **options)


def test_installed_demo_models_outperform_untrained_models(site_directories, tmp_path):
    tables = []
    for site in site_directories:  # the second reuses the runs, and writes the report again
        (tmp_path / "report.html").unlink(missing_ok=True)
        options = {"cwd": tmp_path.parent, "PYTHONPATH": str(site)}
        path = run_command(sys.executable, "-c", "import sgg; print(sgg.__file__)", **options)
        assert path.startswith(str(site))
        tables.append(run_command(site / "bin/sgg", "demo", "--out", tmp_path, **options))
    assert "†" in tables[0] and tables[0] == tables[1]
    assert "Why relations were missed" in (tmp_path / "report.html").read_text("utf-8")
    data, tasks = sgg.open_dataset(tmp_path / "scenes"), sgg.Task.of_graphs()
    results = list(map(sgg.Result.load, (tmp_path / "results").iterdir()))
    assert len(results) == 12
    recall = {(result.model, result.task): result.metrics["R@20"] for result in results}

    options = {"detector": tmp_path / "runs/detr", "device": "cpu"}
    for name in ("motifs", "sgtr"):
        settings = {key: value for key, value in SETTINGS.items() if key.startswith(f"{name}.")}
        settings[f"{name}.epochs"] = 0
        untrained = sgg.train(name, data, tmp_path / name, settings=settings, **options)
        for task in tasks:
            untrained_recall = untrained.evaluate(data, task).metrics["R@20"]
            assert recall[name, task] > untrained_recall + 0.25, (name, task)
    # Without counts, the frequency baselines predict nothing and score 0.
    assert min(recall[name, task] for name in ("freq", "freq-overlap") for task in tasks) > 0.2
