"""The evaluator across processes, and in a read-only installation."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sgg
from sgg.evaluation import kernel
from tests.evaluation.test_evaluator import ON, VOCABULARY, make_prediction, make_target

WORKER = """
import sys, torch.distributed as dist, sgg
from tests.evaluation.test_processes import IMAGES, VOCABULARY
file, rank, size = sys.argv[1], *map(int, sys.argv[2:])
dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=size)
evaluator = sgg.Evaluator(VOCABULARY)
for image in (IMAGES + IMAGES[:1] * (size == 2))[rank::size]:  # 2 ranks: padded; 4: one is idle
    evaluator.update(*image)
result = evaluator.gathered().compute()
print(result.images, result.metrics["R@20"])
dist.destroy_process_group()
"""
IMAGES = [(make_target((0, 1, ON), id=n), make_prediction((0, 1, n, 1), id=n)) for n in range(3)]


@pytest.mark.parametrize("size", [2, 4])
def test_gathered_returns_global_recall_on_every_rank(size, tmp_path):
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, tmp_path / "group", str(rank), str(size)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(size)
    ]
    outputs = {worker.communicate(timeout=120)[0].splitlines()[-1] for worker in workers}
    assert outputs == {f"3 {1 / 3}"}


@pytest.mark.parametrize("protocol", ["standard", "open-images", "sgbench"])
def test_merged_shards_equal_one_evaluator(protocol):
    def build_evaluator(images):
        evaluator = sgg.Evaluator(VOCABULARY, "sgdet", protocol, box_ap=True, threshold=0.5)
        for image in images:
            evaluator.update(*image)
        return pickle.loads(pickle.dumps(evaluator))

    merged = build_evaluator(IMAGES[:2]).merge(build_evaluator([]), build_evaluator(IMAGES[1:]))
    assert merged.gathered().compute() == build_evaluator(IMAGES).compute()
    with pytest.raises(sgg.InputError, match="differ in task"):
        merged.merge(sgg.Evaluator(VOCABULARY, "sgcls"))
    with pytest.raises(sgg.InputError, match="different images have the id '0'"):
        merged.merge(build_evaluator([(make_target((1, 2, ON), id=0), None)]))


def test_read_only_installation_uses_user_compile_cache(tmp_path):
    shutil.copytree(Path(kernel.__file__).parent, tmp_path / "kernel")
    shutil.rmtree(tmp_path / "kernel/__pycache__", ignore_errors=True)
    (tmp_path / "kernel/__pycache__").touch()  # a regular file makes it unwritable for root too
    script = (
        "import numpy; from kernel.ranking import compute_row_maxima as f\n"
        "f(numpy.ones((1, 1), 'f')); print(len(f.stats.cache_hits))"
    )

    def run_script(user_directory):
        environment = {
            "HOME": str(user_directory),
            "XDG_CACHE_HOME": str(user_directory),
            "NUMBA_CACHE_DIR": "",
        }
        command = [sys.executable, "-c", script]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )

    assert [run_script(tmp_path / "home").stdout for _ in range(2)] == ["0\n", "1\n"]
    uncached = run_script(tmp_path / "kernel/__pycache__")
    assert uncached.stdout == "0\n" and "NUMBA_CACHE_DIR" in uncached.stderr
