"""Commands that write are killed at random times, run on a full disk, and run concurrently.

Every visible output must be complete, and repeating the command must produce the same outputs.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import h5py
import pytest
from filelock import FileLock

import sgg
from sgg.cli import main
from sgg.data_prep.files import PARTIAL_PREFIX, compute_file_digest
from sgg.inference import shards, split_predictor
from sgg.inference.file_prediction import FilePredictionJob
from tests.model_fixtures import SMALL, as_options
from tests.modeling.sketch.conftest import doodles  # noqa: F401

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
KILL_COUNT = int(os.environ.get("SGG_TEST_KILLS", "2"))  # for each command
CHANGE_EVENTS = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"}
HEAD_OPTIONS = " ".join(as_options(SMALL["multigraph"]))
COMMANDS = {
    "import": "data import jsonl {scenes} --out out/d.h5",
    "split": "data split {scenes} --out out/d.h5",
    "export": "data export {scenes} --out out/d",
    "show": "data show {scenes} --count 2 --out out/shown",
    "stats": "data stats {scenes} --plot out/tail.png",
    "train": f"train multigraph --data {{scenes}} --detector {{run}} {HEAD_OPTIONS} "
    "--resume --out out/run",
    "benchmark": "benchmark --data {scenes} --detector {run} --models freq --tasks sgdet --out out",
    "eval": "eval {run} --data {scenes} --task sgdet --json out/r.json --predictions out/p.h5",
    "score": "score {predictions} --data {scenes} --task sgdet --json out/r.json",
    "report": "report {result} --out out/report.html",
    "predict": "predict {run} {scenes}/../images/test-0.png {scenes}/../images/test-1.png "
    "--out out/graphs.jsonl --draw out/drawn",
    "sketch": "sketch train mgt --data {doodles} --set epochs=2 --resume --out out/run",
}


@pytest.fixture(scope="module")
def inputs(train, scenes, data, doodles, tmp_path_factory):  # noqa: F811
    run, directory = train("multigraph"), tmp_path_factory.mktemp("inputs")
    run.evaluate(data, "sgdet", save_to=directory / "p.h5").save(directory / "r.json")
    sgg.write_report(directory / "r.json", directory / "r.html")  # forks inherit its imports
    paths = {"scenes": scenes, "run": run.path, "doodles": doodles}
    return paths | {"predictions": directory / "p.h5", "result": directory / "r.json"}


def start_command(command, directory, *, kill_at=None, delay=0.0, max_file_size=None):
    """Fork `command`, and kill it `delay` seconds after its file-system change `kill_at`."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, reader
    changes, status = [], 99

    def count_changes(event, _):
        if event in CHANGE_EVENTS:
            changes.append(event)
            if len(changes) == kill_at:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, delay) if delay else os.kill(os.getpid(), 9)

    try:
        os.chdir(directory)
        os.environ["SGG_CACHE"] = str(directory / "cache")
        sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
        sys.argv = ["sgg", *command.split()]
        if max_file_size is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        sys.addaudithook(count_changes)
        main()
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        print(f"\n{len(changes)}")
        os._exit(status)


def wait_for_exit(child, reader):
    with os.fdopen(reader) as pipe:
        text = pipe.read()
    assert "Traceback" not in text, text
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), text


def read_outputs(directory):
    """Return the content of each finished file, without nondeterministic fields."""
    contents = {}
    for path in sorted((directory / "out").rglob("*")):
        name = path.relative_to(directory)
        if path.is_dir() or any(
            part.startswith(".") or part == "unfinished" for part in name.parts
        ):
            continue
        if path.suffix == ".json":
            content = json.loads(path.read_text())
            contents[name] = {
                key: value
                for key, value in content.items()
                if key not in ("cost", "training_seconds", "checksum")  # it covers the timings
            }
        elif path.suffix == ".h5":
            with h5py.File(path) as file:
                file.visit((keys := []).append)
                contents[name] = [
                    file[k][()].tobytes() for k in keys if isinstance(file[k], h5py.Dataset)
                ]
        elif path.suffix == ".html":
            contents[name] = path.read_text("utf-8").rstrip().endswith("</html>")
        else:
            contents[name] = compute_file_digest(path)
    return contents


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_kill_or_full_disk_leaves_no_partial_output(name, inputs, tmp_path):
    command, rng = COMMANDS[name].format(**inputs), random.Random(name)
    status, text = wait_for_exit(*start_command(command, tmp_path))
    assert status == 0, text
    expected, changes = read_outputs(tmp_path), int(text.split()[-1])
    max_size = max((tmp_path / path).stat().st_size for path in expected)

    # The earlier changes only fill the cache.
    kill_points = range(1, changes + 1)[-max(40, KILL_COUNT) :]
    faults = [
        {"kill_at": point, "delay": rng.choice([0, rng.uniform(0, 0.004)])}
        for point in rng.sample(kill_points, min(KILL_COUNT, len(kill_points)))
    ]
    faults += [{"max_file_size": int(max_size ** rng.random()) - 1} for _ in range(KILL_COUNT // 2)]
    for fault in faults:
        for directory in ("out", "cache"):
            shutil.rmtree(tmp_path / directory, ignore_errors=True)
        status, text = wait_for_exit(*start_command(command, tmp_path, **fault))
        if "max_file_size" in fault:
            assert status == 1 and "No space left for" in text, (fault, text)
            assert not list(tmp_path.rglob(f"{PARTIAL_PREFIX}*"))
        actual = read_outputs(tmp_path)
        assert actual == {path: expected[path] for path in actual}, fault
        if actual != expected:
            status, text = wait_for_exit(*start_command(command, tmp_path))
            assert status == 0 and read_outputs(tmp_path) == expected, (fault, text)


def test_full_disk_preserves_existing_run(inputs, tmp_path):
    command = COMMANDS["train"].format(**inputs)
    wait_for_exit(*start_command(command, tmp_path))
    expected = read_outputs(tmp_path)
    status, _ = wait_for_exit(
        *start_command(f"{command} --seed 1 --overwrite", tmp_path, max_file_size=20_000)
    )
    assert status == 1 and read_outputs(tmp_path) == expected


def test_concurrent_commands_share_cache_during_clear(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MIN_SAVE_SECONDS", 0)
    monkeypatch.setattr(split_predictor, "SHARD_SIZE", 2)
    command = "eval {run} --data {scenes} --task sgdet --split train --batch-size 2".format(
        **inputs
    )
    wait_for_exit(*start_command(f"{command} --no-cache --json reference.json", tmp_path))
    children = [start_command(f"{command} --json {n}.json", tmp_path) for n in range(3)]
    for _ in range(12):
        assert wait_for_exit(*start_command("cache clear", tmp_path))[0] == 0
    assert [wait_for_exit(*child)[0] for child in children] == [0, 0, 0]
    expected = sgg.Result.load(tmp_path / "reference.json")
    assert all(sgg.Result.load(tmp_path / f"{n}.json") == expected for n in range(3))


def test_concurrent_training_into_one_directory_has_one_winner(inputs, tmp_path):
    command = COMMANDS["train"].format(**inputs).replace("--resume", "")
    children = [start_command(f"{command} --seed {seed}", tmp_path) for seed in (0, 1)]
    statuses = [wait_for_exit(*child)[0] for child in children]
    assert sorted(statuses) == [0, 1]
    assert sgg.load(tmp_path / "out/run").info.config.seed == statuses.index(0)


def test_concurrent_prediction_into_one_file_is_rejected(inputs, tmp_path):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out/.graphs.jsonl.lock"):
        arguments = COMMANDS["predict"].format(**inputs).split()
        with pytest.raises(sgg.InputError, match="Another process is predicting"):
            FilePredictionJob([Path(arguments[2])], tmp_path / "out/graphs.jsonl").run(
                sgg.load(inputs["run"])
            )
