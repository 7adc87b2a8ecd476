"""The `detections` detector, on a dataset whose ids restart in each split."""

import numpy as np
import pytest

import sgg
from sgg.data_prep.store import write_dataset
from sgg.modeling.detectors.from_file import FileDetections

VOCABULARY = sgg.Vocabulary(["man", "horse"], ["on"])
BOXES = np.float32([[0, 0, 20, 20], [20, 20, 40, 40]])
OFFSETS = {"train": 0, "test": 50}


@pytest.fixture
def dataset_path(tmp_path):
    splits = {}
    for name, offset in OFFSETS.items():
        graphs = [
            sgg.SceneGraph(id, 100, 100, BOXES + offset + id, [0, 1], [(0, 1, 0)]) for id in (1, 2)
        ]
        splits[name] = sgg.Split.from_graphs(graphs)
        detections = [
            sgg.Prediction(id=g.id, boxes=g.boxes, labels=g.labels, pairs=[], predicate_scores=[])
            for g in graphs
        ]
        (tmp_path / "detections").mkdir(exist_ok=True)
        sgg.write_predictions(tmp_path / f"detections/{name}.jsonl", detections, VOCABULARY)
    write_dataset(sgg.Dataset("toy", VOCABULARY, splits), tmp_path / "data.h5")
    return tmp_path / "data.h5"


def train_freq(cli, dataset_path, source, **options):
    directory = dataset_path.parent
    arguments = ("--detector", "detections", "--set", f"detections.file={directory / source}")
    arguments += ("--data", dataset_path, "--task", "sgdet", "--out", directory / "run")
    return cli("train", "freq", *arguments, **options)


def test_each_split_gets_separate_detections(cli, dataset_path, tmp_path):
    train_freq(cli, dataset_path, "detections")
    run, dataset = sgg.load(tmp_path / "run"), sgg.open_dataset(dataset_path)
    for name, offset in OFFSETS.items():
        first, _ = run.predict_split(dataset.split(name), "sgdet")
        np.testing.assert_allclose(first.boxes, BOXES + offset + 1, atol=1e-3)
    assert run.evaluate(dataset, "sgdet").metrics["R@50"] == 1


def test_one_file_is_rejected_if_ids_repeat(cli, dataset_path):
    error = train_freq(cli, dataset_path, "detections/train.jsonl", fails=True).err
    assert "the id 1 is in both train and test" in error and "a file for each split" in error


def test_architecture_without_splits_loads_and_rejects_repeated_ids(dataset_path):
    architecture = {"ranges": {"1": (0, 2), "2": (2, 4)}}
    detector = FileDetections.from_config(VOCABULARY, architecture)
    assert detector.get_architecture() == architecture
    with pytest.raises(sgg.InputError, match="the id 1 is in both test and train"):
        detector.check_split(sgg.open_dataset(dataset_path).split("test")[:1], "SGDet")


def test_two_files_for_one_split_are_rejected(cli, dataset_path, tmp_path):
    (tmp_path / "detections/test.h5").touch()
    assert "are both for test" in train_freq(cli, dataset_path, "detections", fails=True).err


def test_training_ids_are_rejected_in_separately_imported_test_split(cli, dataset_path, tmp_path):
    splits = sgg.open_dataset(dataset_path).splits
    write_dataset(sgg.Dataset("toy", VOCABULARY, {"train": splits["train"]}), tmp_path / "train.h5")
    train_freq(cli, tmp_path / "train.h5", "detections/train.jsonl")
    test_dataset = sgg.Dataset("toy", VOCABULARY, {"test": splits["test"]})
    with pytest.raises(sgg.InputError, match="the id 1 is in both test and train"):
        sgg.load(tmp_path / "run").evaluate(test_dataset, "sgdet")
