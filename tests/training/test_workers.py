"""`DataLoader` workers change speed, and not results, errors or signal handling."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import sgg
from sgg.utils.weights import read_tensors
from tests.model_fixtures import SMALL, as_options

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create"
)
AUGMENTATION = {"flip": True, "crop": 0.6, "scales": [64, 80]}
# Runs the CLI, and signals its process group after step 2. An epoch has 12 steps.
TERMINATING_SCRIPT = """
import multiprocessing, os, signal, time
from sgg.cli import main
from sgg.training.trainer import Trainer

run_step = Trainer.run_step

def run_step_and_terminate(trainer, *arguments):
    run_step(trainer, *arguments)
    if trainer.state.step == 2:
        assert len(multiprocessing.active_children()) == 2
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)  # a worker that the signal killed would be reported by now

Trainer.run_step = run_step_and_terminate
main()
"""


@pytest.mark.parametrize("name", ["motifs", "sgtr"])
def test_worker_count_does_not_change_weights_or_metrics(
    data, tiny_detr, tmp_path, monkeypatch, name
):
    common_settings = AUGMENTATION | {"batch_size": 3}
    settings = {f"detr.{key}": value for key, value in (tiny_detr | common_settings).items()}
    settings |= SMALL[name] | common_settings
    outputs = []
    for workers in (0, 2):
        monkeypatch.setenv("SGG_CACHE", str(tmp_path / f"cache-{workers}"))
        directory = tmp_path / f"run-{workers}"
        run = sgg.train(name, data, directory, settings=settings, device="cpu", workers=workers)
        assert run.execution.workers == workers
        weights = [(directory / f"{n}.safetensors").read_bytes() for n in ("model", "detector")]
        results = [
            run.evaluate(data, task, split="train", batch_size=2) for task in sgg.Task.of_graphs()
        ]
        outputs.append((weights, [(result.metrics, result.per_image) for result in results]))
    assert outputs[0] == outputs[1]


def test_input_error_in_worker_is_reported_without_traceback(cli, train, scenes, tmp_path):
    shutil.copytree(scenes.parent, tmp_path / "copy")
    path = tmp_path / "copy/images/train-5.png"
    path.write_bytes(path.read_bytes()[:200])  # the header is valid, so only decoding fails
    command = ("eval", train("freq").path, "--data", tmp_path / "copy/data", "--task", "sgdet")
    command += ("--split", "train", "--batch-size", 2, "--no-cache", "--workers")
    expected, actual = (cli(*command, workers, fails=True).err for workers in (0, 2))
    assert "train-5.png" in actual and "Traceback" not in actual
    assert actual.splitlines()[-1] == expected.splitlines()[-1]


@pytest.mark.skipif(os.name != "posix", reason="signals a process group")
def test_sigterm_to_process_group_with_workers_saves_checkpoint(cli, scenes, detector, tmp_path):
    options = as_options(SMALL["multigraph"] | {"epochs": 1, "batch_size": 1})
    command = ("train", "multigraph", "--data", scenes, "--detector", detector.path, *options)
    command += ("--device", "cpu", "--out")
    cli(*command, tmp_path / "uninterrupted")
    arguments = map(str, (*command, tmp_path / "resumed", "--workers", 2))
    process = subprocess.run(
        [sys.executable, "-c", TERMINATING_SCRIPT, *arguments],
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=300,
    )
    assert process.returncode == 128 + signal.SIGTERM, process.stderr
    assert "Stopped after step 2" in process.stderr and "Traceback" not in process.stderr
    assert "after step 2" in cli(*command, tmp_path / "resumed", "--resume").err
    expected, actual = (
        read_tensors(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(actual, expected)


def test_process_exits_with_partly_consumed_predictions(train, scenes):
    script = (
        "import sgg, sys; run = sgg.load(sys.argv[1], device='cpu', workers=2); "
        "split = sgg.open_dataset(sys.argv[2]).split('train'); "
        "predictions = run.predict_split(split, 'predcls', 1); print(next(predictions).id)"
    )
    arguments = [sys.executable, "-W", "ignore", "-c", script, train("freq").path, scenes]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "") and process.stdout.strip()
