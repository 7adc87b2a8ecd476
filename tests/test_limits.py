"""The largest inputs work under a memory cap, and larger ones are rejected before any work."""

import subprocess
import sys

import pytest
from PIL import Image

import sgg
from benchmarks import synthetic
from benchmarks.scale import repeat_first_boxes
from benchmarks.timing import REPOSITORY_ROOT
from sgg.data_prep.store import write_dataset
from sgg.data_prep.validation.limits import MAX_BOXES

SPLIT_SIZES, MEMORY_LIMIT_MB = {"train": 8, "test": 8}, 3000
# These scripts run in a new process, so that the peak memory is theirs alone.
LARGEST_INPUTS_SCRIPT = """
import sys, sgg
from pathlib import Path
run, directory = sgg.load(sys.argv[1]), Path(sys.argv[2])
assert run.predict(directory / "large.jpg").draw().width < 4000
for name in ("crowded", "wide"):
    data = sgg.open_dataset(directory / f"{name}.h5")
    run = sgg.train("multigraph", data, directory / name, settings={"epochs": 1})
    assert run.evaluate(data, "predcls").images == 8
print_peak_memory()
"""
SCALING_SCRIPT = """
import sys, sgg
from benchmarks import synthetic
vocabulary = synthetic.create_vocabulary(4, 3)
for count in (500, 5000):
    sizes = {"train": 4, "test": count}
    data = synthetic.create_dataset(sizes, mean_boxes=80, vocabulary=vocabulary)
    sgg.train("freq", data, sys.argv[1], overwrite=True).evaluate(data, "predcls")
    print_peak_memory()
"""
PEAK_MEMORY_SCRIPT = """
def print_peak_memory():
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measure_peak_memory(script, *arguments):
    """Run `script`, and return each peak that it prints, in megabytes."""
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT + script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    assert not process.returncode, process.stderr
    return [int(token) / 1024 for token in process.stdout.split()]


@pytest.mark.slow
@linux_only
def test_peak_memory_is_independent_of_image_count(tmp_path):
    small_peak, large_peak = measure_peak_memory(SCALING_SCRIPT, tmp_path)
    assert large_peak - small_peak < 100  # their predictions alone would take 800


@pytest.mark.slow
@linux_only
def test_100_megapixels_500_boxes_and_600_by_300_classes_fit_in_3_gb(train, tmp_path):
    Image.new("RGB", (12_000, 8_400), "teal").save(tmp_path / "large.jpg")
    write_dataset(
        repeat_first_boxes(synthetic.create_dataset(SPLIT_SIZES), MAX_BOXES),
        tmp_path / "crowded.h5",
    )
    wide = synthetic.create_dataset(SPLIT_SIZES, vocabulary=synthetic.create_vocabulary(600, 300))
    write_dataset(wide, tmp_path / "wide.h5")
    assert (
        measure_peak_memory(LARGEST_INPUTS_SCRIPT, train("freq").path, tmp_path)[0]
        < MEMORY_LIMIT_MB
    )


def test_1000_boxes_are_scored_but_rejected_by_models(cli, tmp_path):
    default_data = synthetic.create_dataset(SPLIT_SIZES)
    write_dataset(data := repeat_first_boxes(default_data, 1000), file := tmp_path / "d.h5")
    test, message = data.split("test"), "has 1,000 boxes, which exceeds a model's limit of 500"
    for command in (("train", "motifs"), ("benchmark", "--models", "freq")):
        assert message in cli(*command, "--data", file, "--out", tmp_path / "out", fails=True).err
        assert not (tmp_path / "out").exists()
    assert message in cli("data", "check", file).out
    with pytest.raises(sgg.InputError, match=f"image {test.ids[0]} {message}"):
        sgg.train("freq", default_data, tmp_path / "freq").evaluate(data, "predcls")

    def predict_perfectly(g):
        fields = {"predicates": g.relations[:, 2], "triplet_scores": [1.0] * len(g.relations)}
        return sgg.Prediction(
            id=g.id, boxes=g.boxes, labels=g.labels, pairs=g.relations[:, :2], **fields
        )

    result = sgg.Evaluator(data.vocabulary).score_split(test, map(predict_perfectly, test))
    assert result.metrics["ng-R@100"] == 1


@pytest.mark.parametrize("model", ["freq", "motifs"])
def test_count_table_over_1_gb_is_rejected_before_training(model, tmp_path):
    data = synthetic.create_dataset(SPLIT_SIZES, vocabulary=synthetic.create_vocabulary(1700, 310))
    with pytest.raises(sgg.InputError, match="would exceed 1 GB"):
        sgg.train(model, data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_head_without_count_table_accepts_large_vocabulary(tmp_path):
    data = synthetic.create_dataset(SPLIT_SIZES, vocabulary=synthetic.create_vocabulary(1700, 310))
    assert (
        sgg.train("transformer", data, tmp_path, settings={"tde": True, "steps": 1}).model.bias
        is None
    )


def test_200_megapixels_are_rejected_from_header(cli, data, train, tmp_path):
    Image.new("1", (16_000, 12_500)).save(tmp_path / "huge.png")
    with pytest.raises(sgg.InputError, match=r"huge\.png has over 178 megapixels"):
        train("freq").predict(tmp_path / "huge.png")
    huge = data.split("test")[0].replace(image=tmp_path / "huge.png", width=16_000, height=12_500)
    splits = data.splits | {"test": sgg.Split.from_graphs([huge])}
    write_dataset(sgg.Dataset("d", data.vocabulary, splits), tmp_path / "d.h5")
    output = cli(
        "benchmark", "--data", tmp_path / "d.h5", "--out", tmp_path / "out", fails=True
    ).err
    assert "has over 178 megapixels" in output and not (tmp_path / "out").exists()
