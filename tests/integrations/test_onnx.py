"""`sgg export`, compared with torch on a real image."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image

import sgg
from sgg.inference.postprocessing import rank_triplets

SIZES = [(512, 600), (900, 300), (150, 400), (33, 20)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multigraph", "sgtr"])
def test_onnx_and_torch_predict_same_top_triplets(cli, train, tmp_path, name):
    run, file = train(name), tmp_path / "model.onnx"
    log_level = logging.getLogger("onnxscript").level
    cli("export", run.path, "--onnx", file)
    assert logging.getLogger("onnxscript").level == log_level
    assert str(Path(sgg.__file__).parent).encode() not in file.read_bytes()
    image, exported = Image.open(get_sample_data("grace_hopper.jpg", False)), sgg.OnnxRun(file)
    for resized in map(image.resize, SIZES):
        graphs = [model.predict(resized) for model in (run, exported)]
        expected, actual = (graph.top(5) for graph in graphs)
        assert expected or name == "sgtr"  # the tiny model has no triplet for some sizes
        assert list(map(str, expected)) == list(map(str, actual))
        for a, b in zip(expected, actual, strict=True):
            assert a.score == pytest.approx(b.score, rel=0.02)
            np.testing.assert_allclose(a[4:], b[4:], atol=1)

        expected, actual = (graph.prediction for graph in graphs)
        (triplets, scores), (onnx_triplets, onnx_scores) = (
            rank_triplets(p, 10) for p in (expected, actual)
        )
        assert len(triplets) > 2 and triplets[:, 2].tolist() == onnx_triplets[:, 2].tolist()
        np.testing.assert_allclose(scores, onnx_scores, rtol=0.02)
        np.testing.assert_array_equal(
            expected.labels[triplets[:, :2]], actual.labels[onnx_triplets[:, :2]]
        )
        np.testing.assert_allclose(
            expected.boxes[triplets[:, :2]], actual.boxes[onnx_triplets[:, :2]], atol=1
        )

    script = (
        "import sys, sgg.cli; sgg.cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    arguments = ["predict", file, image.filename, "--out", tmp_path / "out.jsonl"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert (
        json.loads((tmp_path / "out.jsonl").read_text())["triplets"]
        == run.predict(image).to_dict()["triplets"]
    )


def test_unsupported_model_and_invalid_file_are_rejected(cli, train, data, tmp_path):
    file = tmp_path / "model.onnx"
    error = cli("export", train("freq").path, "--onnx", file, fails=True).err
    assert "does not support ONNX export" in error and "sgtr and multigraph" in error
    file.write_text("something else")
    command = ("predict", file, data.split("test")[0].image, "--out", tmp_path / "out.jsonl")
    assert "not a file of `sgg export`" in cli(*command, fails=True).err
