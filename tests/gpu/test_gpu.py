"""The GPU code path: always on a simulated device, and on a real one if present."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu
from benchmarks.timing import REPOSITORY_ROOT

MATCHING = {"sgtr", "sgtr, with its DETR", "detr heads", "detr decoder", "reltr", "egtr"}
# Their sizes follow from what the GPU computes.
MAY_WAIT = {"associative", "motifs, as released", "faster-rcnn"}
# In a training step, and in an inference batch, which includes the transfer of its results.
# Six of Motifs' are its Faster R-CNN's.
MAX_WAITS = {
    "sgtr": (1, 2),
    "multigraph": (0, 3),
    "motifs": (0, 8),
    "motifs-sgdet": (1, 8),
    "detr": (1,),
    "reltr": (1, 1),
    "egtr": (1, 1),
    "sgb-motifs": (0, 8),
    "sgb-causal-motifs": (1, 8),
}


def run_module(*arguments):
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert not process.returncode, process.stderr[-6000:]
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def rehearsal(tiny_detr, tmp_path_factory):
    return run_module("tests.gpu.rehearsal", tmp_path_factory.mktemp("gpu"), json.dumps(tiny_detr))


@pytest.mark.slow
def test_every_model_on_device_equals_cpu(rehearsal):
    errors = rehearsal["models"] | rehearsal["recognisers"]
    assert {"freq", "sgtr", "multigraph", "mgt", "sketchnet", "temporal"} < errors.keys()
    assert {name: error for name, error in errors.items() if not error < gpu.TOLERANCE} == {}


@pytest.mark.slow
def test_step_waits_once_for_matching_and_otherwise_never(rehearsal):
    waits = {
        stage if stage.startswith(("detr", "faster-rcnn")) else model: stage_waits
        for model, stages in rehearsal["waits"].items()
        for stage, stage_waits in stages.items()
    }
    assert all(waits.pop(name) for name in MAY_WAIT)
    causes = {
        name: [wait.partition(",")[0] for wait in items] for name, items in waits.items() if items
    }
    assert "multigraph" in waits and causes == {name: ["a copy in __init__"] for name in MATCHING}


@pytest.mark.slow
def test_mixed_shapes_share_one_pass_and_keep_their_results(rehearsal):
    assert rehearsal["passes"] == [4]
    assert rehearsal["batching"] < gpu.TOLERANCE


@pytest.mark.slow
def test_counts_follow_mask_modified_in_place(rehearsal):
    assert rehearsal["edited"] == [2, 2]


@pytest.mark.slow
def test_operator_count_is_independent_of_batch_size():
    reports = run_module("tests.gpu.operator_counts", *MAX_WAITS)
    for name, report in reports.items():
        for phase, max_waits in zip(("training", "inference"), MAX_WAITS[name], strict=False):
            small, large = report[f"{phase} 2"], report[f"{phase} 24"]
            assert large["operators"] <= 1.2 * small["operators"], (name, phase)
            assert sum(large["waits"].values()) <= max_waits, (name, phase, large["waits"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_real_gpu_equals_cpu(tiny_detr, tmp_path):
    device = torch.device("cuda:0")
    rows = [
        *gpu.compare_models(tmp_path, device, tiny_detr),
        *gpu.compare_recognisers(tmp_path / "sketch", device),
    ]
    assert {name: error for name, error, *_ in rows if not error < gpu.TOLERANCE} == {}
