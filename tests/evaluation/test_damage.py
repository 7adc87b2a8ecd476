"""Corrupt predictions, results, zero-shot lists and word vectors give an error or a valid value."""

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

import sgg
from sgg.evaluation.report import analysis
from sgg.evaluation.report.gallery import build_gallery
from sgg.evaluation.tables.comparison import Comparison
from tests.data_prep.damage import (
    DELETE,
    NAN,
    REFORMATTINGS,
    SetValue,
    allow_input_error,
    configure_fuzzing,
    encode_file,
    generate_faults,
    read_version_1_tree,
    save_source,
)
from tests.evaluation.test_external_formats import (
    BOXES,
    CUSTOM_IMAGE,
    CUSTOM_INFO,
    DATA,
    MATLAB,
    VOCABULARY,
    encode_matlab,
    encode_torch,
    make_dump,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DENSE = {"predicate_scores": [[0.1, 0.8, 0.1], [0.7, 0.2, 0.1]]}
LABELLED = {"predicates": [1, 0], "triplet_scores": [0.8, 0.7]}
REORDERED = sgg.Vocabulary(["man", "hat", "horse"], VOCABULARY.predicates)


def make_native_source(name, score_fields, vocabulary=VOCABULARY):
    labels = [vocabulary.objects.index(label) for label in VOCABULARY.objects]
    prediction = sgg.Prediction(
        id="a", boxes=BOXES, labels=labels, pairs=[[0, 1], [2, 0]], **score_fields
    )
    with save_source({}) as directory:
        sgg.write_predictions(path := directory / name, [prediction], vocabulary)
        if name.endswith(".jsonl"):
            return {name: [msgspec.json.decode(path.read_bytes())]}
        return {name: read_version_1_tree(path)}


SUBMISSION = {
    "id": "a",
    "annotation": [{"bbox": box, "category": c} for c, box in enumerate(BOXES.tolist())],
    "triplets": [[0, 1, 1], [2, 0, 0]],
    "ng_triplets": [[0, 1, 1]],
}
SOURCES = {  # a key starts with the format name; the first file of each entry is scored
    "hdf5": make_native_source("p.h5", DENSE),
    "hdf5 reordered": make_native_source("p.h5", DENSE, REORDERED),
    "hdf5 labelled": make_native_source("p.h5", LABELLED, REORDERED),
    "jsonl": make_native_source("p.jsonl", DENSE),
    "jsonl labelled": make_native_source("p.jsonl", LABELLED),
    "sgb": {"p.pytorch": make_dump(), "zero.pytorch": [[1, 2, 2], [3, 3, 3]]},
    "sgb alone": {"p.pytorch": make_dump(), "zero.pytorch": [[1, 2, 2], [3, 3, 3]]},
    "sgb-custom": {"p.json": {"0": CUSTOM_IMAGE}, "custom_data_info.json": CUSTOM_INFO},
    "sgbench": {"p.json": {"images": [SUBMISSION]}},
    "vrd": {"p.mat": MATLAB, "imagePath.mat": {"imagePath": ["a.jpg"]}},
}
TASKS = ("sgdet", "sgcls")


def encode_source(name, tree):
    binary_encoder = {"pytorch": encode_torch, "mat": encode_matlab}.get(name.rpartition(".")[2])
    return binary_encoder(tree) if binary_encoder else encode_file(name, tree)


def score_source(name, directory, task="sgdet"):
    files = [directory / file for file in SOURCES[name]]
    zero_shot = files[1] if files[-1].name == "zero.pytorch" else None
    data = None if name == "sgb alone" else DATA
    return sgg.score_file(files[0], data, task, format=name.split()[0], zero_shot=zero_shot)


def check_scoring(name, faults, task="sgdet", message=None):
    result = None
    with save_source(SOURCES[name], faults, encode_source) as directory:
        with allow_input_error(directory, message):
            result = score_source(name, directory, task)
        assert result or faults
        if result:
            assert all(value is None or 0 <= value <= 1 for value in result.metrics.values())
            result.save(directory / "result.json")
            assert sgg.Result.load(directory / "result.json").metrics == result.metrics


@pytest.mark.parametrize("name", SOURCES)
@configure_fuzzing(40)
@given(st.data(), st.sampled_from(TASKS))
def test_corrupt_predictions_raise_input_error_or_score(name, data, task):
    check_scoring(name, data.draw(generate_faults(SOURCES[name])), task)


BLOCK = ("p.h5", "blocks", "0")
TARGET, PREDICTED = ("p.pytorch", "groundtruths", 0), ("p.pytorch", "predictions", 0)


@pytest.mark.parametrize(
    ("name", "location", "value", "message"),
    [
        ("hdf5", ("p.h5", "blocks"), 1, "blocks cannot be read"),
        ("hdf5", (*BLOCK, "labels"), DELETE, "blocks/0/labels cannot be read"),
        ("hdf5", (*BLOCK, "ids", 0), DELETE, "box_offsets has shape"),
        ("hdf5", (*BLOCK, "box_offsets", 0), 0.5, "must be integers"),
        ("hdf5", (*BLOCK, "pair_offsets", 0), -1, "pair_offsets must start at 0"),
        ("hdf5", (*BLOCK, "pair_offsets", 1), 1, r"pairs has shape \[2, 2\], not \[1, 2\]"),
        ("hdf5 reordered", (*BLOCK, "labels", 0), -1, "there is no class -1"),
        ("hdf5 reordered", ("p.h5", "vocabulary", "predicates", 1), DELETE, "scores has shape"),
        ("jsonl", ("p.jsonl", 0, "objects", 0, "box", 2), 1e39, "infinite"),
        ("jsonl", ("p.jsonl", 0, "relations", 0, "predicate_scores", "on"), 1e39, "infinite"),
        ("sgb", (*TARGET, "extra_fields", "labels", 1), DELETE, "image 0: labels has shape"),
        ("sgb", (*TARGET, "size", 0), 3e38, "image 0: size must be integers"),
        ("sgb", (*PREDICTED, "size", 1), 0, "at least 1 by 1"),
        ("sgb alone", (*PREDICTED, "extra_fields", "pred_labels", 2), 2**40, "a label is outside"),
        ("sgb alone", (*TARGET, "extra_fields", "relation_tuple", 0, 2), 2**40, "has a predicate"),
        ("sgb alone", ("zero.pytorch", 0, 0), 2**40, r"zero\.pytorch.* row 0"),
        ("vrd", ("p.mat", "rlp_labels_ours", 0, 1, 1), NAN, "must be integers"),
    ],
)
def test_prediction_fault_error_messages(name, location, value, message):
    check_scoring(name, [SetValue(location, value)], message=message)


@pytest.mark.parametrize("name", ["jsonl", "jsonl labelled", "sgb-custom", "sgbench"])
@configure_fuzzing(6)
@given(REFORMATTINGS)
def test_reformatted_predictions_score_identically(name, reformatting):
    with save_source(SOURCES[name], encode=reformatting) as directory:
        assert score_source(name, directory).per_image.ranks == [0, 1]


@pytest.fixture(scope="module")
def result():
    with save_source(SOURCES["jsonl"]) as directory:
        result = sgg.score_file(directory / "p.jsonl", DATA, ks=[20])
    result.metrics = {key: result.metrics[key] for key in ("R@20", "mR@20")}
    result.per_predicate, result.versions, result.seed = {}, {}, 0
    return {"r.json": msgspec.json.decode(msgspec.json.encode(result))}


def check_result(source, faults, message=None):
    result = None
    with save_source(source, faults) as directory, allow_input_error(directory, message):
        result = sgg.Result.load(directory / "r.json")
    assert result or faults
    if result and result.metrics.keys() == {"R@20", "mR@20"} and result.protocol == "standard":
        comparison = Comparison([result, replace(result, seed=5)], intervals=True)
        assert comparison.render()
        if result.diagnosis:
            assert analysis.compute_confusion_matrix(result).sum() <= sum(
                analysis.count_outcomes(result, 20)
            )
            for gallery_image in result.diagnosis.examples:
                gallery_image.image_path = None
            assert build_gallery(comparison.rows, 20, None)["predictions"]


@configure_fuzzing(100)
@given(st.data())
def test_corrupt_result_raises_input_error_or_renders(result, data):
    check_result(result, data.draw(generate_faults(result)))


@pytest.mark.parametrize(
    ("location", "value", "message"),
    [
        (("metrics", "R@20"), 1e308, r"at `\$\.metrics"),
        (("per_image", "ranks", 0), 2**31, r"ranks\[0\]"),
        (("per_image", "predicates", 0), -1, r"predicates\[0\]"),
        (("per_image", "predicates", 0), 3, "are inconsistent"),
        (("diagnosis", "called", 0), 3, "are inconsistent"),
        (("diagnosis", "causes", 0), 7, "are inconsistent"),
        (("diagnosis", "examples", 0, "id"), "b", "are inconsistent"),
        (("diagnosis", "examples", 0, "triplets", 0, 2), 3, "are inconsistent"),
        (("diagnosis", "examples", 0, "true_relations", 0, 1), 3, "are inconsistent"),
    ],
)
def test_result_fault_error_messages(result, location, value, message):
    check_result(result, [SetValue(("r.json", *location), value)], message)


GLOVE = {"glove.txt": [["the", 0.5, 0.5], ["man", 1, 2], ["hat", 3, -4e-1]]}


def load_vectors(directory):
    sgg.start_from_glove(
        table := torch.zeros(2, 2), ["man", "man hat"], str(directory / "glove.txt")
    )
    return table


def check_vectors(faults):
    with save_source(GLOVE, faults) as directory, allow_input_error(directory):
        assert load_vectors(directory).isfinite().all()


@configure_fuzzing(60)
@given(generate_faults(GLOVE))
@example([SetValue(("glove.txt", 2, 2), NAN)])
@example([SetValue(("glove.txt", 2, 2), 1e39)])
@example([SetValue(("glove.txt", 1, 1), 3e38), SetValue(("glove.txt", 2, 1), 3e38)])
def test_corrupt_word_vectors_raise_input_error_or_stay_finite(faults):
    check_vectors(faults)


@configure_fuzzing(6)
@given(REFORMATTINGS)
def test_reformatted_word_vectors_load_identically(reformatting):
    with save_source(GLOVE, encode=reformatting) as directory:
        np.testing.assert_allclose(load_vectors(directory), [[1, 2], [2, 0.8]])
