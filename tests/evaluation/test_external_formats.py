"""Prediction files of other codebases, generated from their layouts."""

import io
import json
import re
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from scipy.io import savemat

import sgg
from sgg.evaluation.predictions import torch_files
from tests.data_prep.damage import as_numbers

VOCABULARY = sgg.Vocabulary(["man", "horse", "hat"], ["on", "riding", "near"])
BOXES = np.float32([[0, 0, 99, 99], [200, 0, 299, 99], [100, 100, 199, 149]])
GROUND_TRUTH = sgg.SceneGraph("a", 300, 150, BOXES, [0, 1, 2], [(0, 1, 1), (2, 0, 0)])
DATA = sgg.Dataset("toy", VOCABULARY, {"test": sgg.Split.from_graphs([GROUND_TRUTH])})


def make_dump(boxes=BOXES, size=(300, 150), mode="xyxy", **overrides):
    """Return the content of an eval_results.pytorch, with a dict for each BoxList."""
    gt_fields = {"labels": [1, 2, 3], "relation_tuple": [[0, 1, 2], [2, 0, 1]]}
    fields = {
        "pred_labels": [1, 2, 3],
        "pred_scores": [1.0, 1.0, 1.0],
        "rel_pair_idxs": [[0, 1], [2, 0]],
        "pred_rel_scores": [[0.7, 0.1, 0.2, 0.0], [0.0, 0.1, 0.2, 0.7]],
    } | overrides
    fields = {name: value for name, value in fields.items() if value is not None}
    target = {"bbox": BOXES.tolist(), "size": (300, 150), "mode": "xyxy", "extra_fields": gt_fields}
    prediction = {"bbox": boxes.tolist(), "size": size, "mode": mode, "extra_fields": fields}
    return {"groundtruths": [target], "predictions": [prediction]}


def encode_torch(content, package="pysgg", zipped=True):
    """Serialise number lists as tensors, and BoxLists through a temporarily importable class."""
    name = f"{package}.structures.bounding_box"
    cls = type("BoxList", (), {"__module__": name})

    def convert_tree(tree, key=None):
        if isinstance(tree, dict):
            item = cls()
            item.__dict__.update({key: convert_tree(value, key) for key, value in tree.items()})
            return item if "mode" in tree else item.__dict__
        if not isinstance(tree, list) or key == "size":
            return tree
        numbers = as_numbers(tree)
        return list(map(convert_tree, tree)) if numbers is None else torch.from_numpy(numbers)

    with pytest.MonkeyPatch.context() as patch:
        for module in (package, f"{package}.structures", name):
            patch.setitem(sys.modules, module, ModuleType(module))
        sys.modules[name].BoxList = cls
        torch.save(
            convert_tree(content), buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped
        )
    return buffer.getvalue()


@pytest.fixture
def dump(tmp_path):
    def write_dump(package="pysgg", zipped=True, **overrides):
        path = tmp_path / "eval_results.pytorch"
        path.write_bytes(encode_torch(make_dump(**overrides), package, zipped))
        return path

    return write_dump


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"package": "maskrcnn_benchmark", "zipped": False},
        {"boxes": BOXES * 3, "size": (900, 450)},
        {"boxes": np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2] + 1]), "mode": "xywh"},
    ],
)
def test_dump_scores_without_source_package_or_dataset(cli, dump, overrides):
    assert "|R|50.00|" in cli("score", dump(**overrides), "--task", "sgdet").out.replace(" ", "")


def test_dump_takes_names_from_dataset_with_equal_ground_truth(dump):
    result = sgg.score_file(dump(), DATA, "sgcls")
    assert (result.dataset_fingerprint, result.per_image.ids) == (DATA.fingerprint, ["a"])
    assert result.per_predicate["riding"].metrics["R@20"] == 1


def test_background_box_matches_nothing(dump):
    assert sgg.score_file(dump(pred_labels=[0, 2, 3])).metrics["R@20"] == 0


def test_omitted_ground_truth_box_does_not_shift_pair_indices(dump):
    remaining_boxes = {"boxes": BOXES[[0, 2]], "pred_labels": [1, 3], "pred_scores": [1.0, 1.0]}
    path = dump(**remaining_boxes, rel_pair_idxs=[[1, 0]], pred_rel_scores=[[0.0, 1.0, 0.0, 0.0]])
    assert sgg.score_file(path, task="predcls").per_image.ranks == [-1, 0]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_invalid_dump_is_rejected_without_executing_code(cli, dump, tmp_path):
    def get_error(path):
        return cli("score", path, "--format", "sgb", "--task", "sgdet", fails=True).err

    assert "image 0: it lacks the field 'rel_pair_idxs'" in get_error(dump(rel_pair_idxs=None))
    path = dump()
    for length in (0, 3, 900):
        path.write_bytes(dump().read_bytes()[:length])
        assert "eval_results.pytorch is not an eval_results.pytorch, or is truncated" in get_error(
            path
        )
    torch.save({"groundtruths": [Payload(tmp_path / "ran")]}, path)
    assert "could run code" in get_error(path) and not (tmp_path / "ran").exists()


def test_zero_shot_file_is_one_based(dump, tmp_path):
    torch.save(torch.tensor([[1, 2, 2], [3, 3, 3]]), tmp_path / "z.pytorch")
    result = sgg.score_file(dump(), DATA, zero_shot=tmp_path / "z.pytorch")
    assert (result.zero_shot_relations, result.metrics["zR@20"]) == (1, 1)
    torch.save(torch.tensor([[1, 150, 2]]), tmp_path / "z.pytorch")
    with pytest.raises(sgg.InputError, match=r"z\.pytorch.*is invalid for 3 object classes"):
        sgg.score_file(dump(), DATA, zero_shot=tmp_path / "z.pytorch")


CUSTOM_IMAGE = {
    "bbox": (BOXES[::-1] * 1000 / 300).tolist(),  # the long side is at its limit of 1000
    "bbox_labels": [1, 2, 3],
    "bbox_scores": [0.1, 0.9, 0.9],
    "rel_pairs": [[0, 2], [2, 1]],
    "rel_all_scores": [[0, 0, 0.1, 0.9], [0.5, 0, 0.4, 0.1]],
}
CUSTOM_INFO = {
    "idx_to_files": ["/somewhere/a.jpg"],
    "ind_to_classes": ["__background__", "hat", "horse", "man"],
    "ind_to_predicates": ["__background__", "near", "riding", "on"],
}


def test_custom_predictions_are_scaled_sorted_and_mapped_by_name(tmp_path):
    path = tmp_path / "custom_prediction.json"
    path.write_text(json.dumps({"0": CUSTOM_IMAGE}))
    with pytest.raises(sgg.InputError, match=r"needs the custom_data_info\.json"):
        sgg.score_file(path, DATA)
    (tmp_path / "custom_data_info.json").write_text(json.dumps(CUSTOM_INFO))
    assert sgg.score_file(path, DATA, protocol="sgb").per_image.ranks == [0, 1]
    with pytest.raises(sgg.InputError, match=r"Image a: a box exceeds the 600x300 input"):
        sgg.score_file(path, DATA, network_sides=(300, 900))


@pytest.mark.parametrize("uses_documented_layout", [False, True])
def test_sgbench_submission_has_separate_unconstrained_list(tmp_path, uses_documented_layout):
    boxes = {"annotation": [{"bbox": b, "category": c} for c, b in enumerate(BOXES.tolist())]}
    if uses_documented_layout:
        boxes = {"bboxes": BOXES.tolist(), "categories": [0, 1, 2]}

    def score_submission(**lists):
        path = tmp_path / "submission.json"
        path.write_text(json.dumps({"version": 1, "images": [{"id": "a", **boxes, **lists}]}))
        return sgg.score_file(path, DATA, format="sgbench", protocol="sgbench")

    triplets = [[0, 1, 0], [0, 1, 0], [2, 0, 0]]
    result = score_submission(triplets=triplets, ng_triplets=[[0, 1, 0], [0, 1, 2], [0, 1, 1]])
    assert (result.per_image.ranks, result.per_image.ng_ranks) == ([-1, 1], [2, -1])
    assert [result.metrics[key] for key in ("PR@20", "InstR", "PRank")] == [1, 1, 2]
    assert score_submission(triplets=triplets).metrics["PRank"] is None
    with pytest.raises(sgg.InputError, match=r"submission\.json: Image a: a pair points"):
        score_submission(triplets=triplets, ng_triplets=[[0, 7, 0]])


MATLAB = {
    "rlp_labels_ours": [[[3, 1, 1], [1, 2, 2]]],
    "rlp_confs_ours": [[[-2.0], [-1.0]]],
    "sub_bboxes_ours": [BOXES[[2, 0]].tolist()],
    "obj_bboxes_ours": [BOXES[[0, 1]].tolist()],
}


def encode_matlab(content):
    """Serialise each list as a compressed cell array, like MATLAB's `save -v7`."""

    def convert_tree(tree):
        if not isinstance(tree, list):
            return ascii(tree).strip("'")
        cells = np.empty((1, len(tree)), object)
        for index, item in enumerate(tree):
            cells[0, index] = (
                convert_tree(item) if (numbers := as_numbers(item)) is None else numbers
            )
        return cells

    columns = content.items() if isinstance(content, dict) else ()
    savemat(
        buffer := io.BytesIO(),
        {name: convert_tree(tree) for name, tree in columns},
        do_compression=True,
    )
    return buffer.getvalue()


def test_matlab_results_follow_image_list(tmp_path):
    def write_results(subjects):
        (tmp_path / "r.mat").write_bytes(encode_matlab(MATLAB | {"sub_bboxes_ours": [subjects]}))
        return tmp_path / "r.mat"

    with pytest.raises(sgg.InputError, match=r"needs the imagePath\.mat"):
        sgg.score_file(write_results(BOXES[[2, 0]]), DATA)
    (tmp_path / "imagePath.mat").write_bytes(encode_matlab({"imagePath": ["a.jpg"]}))
    for task in sgg.Task.of_graphs():
        assert sgg.score_file(write_results(BOXES[[2, 0]]), DATA, task).per_image.ranks == [0, 1]
    with pytest.raises(sgg.InputError, match=r"Image a.*use the task sgdet"):
        sgg.score_file(write_results(BOXES[[2, 0]] + 5), DATA, "predcls")
    (tmp_path / "r.mat").write_bytes(b"MATLAB 5.0")
    with pytest.raises(sgg.InputError, match="not a MATLAB file"):
        sgg.score_file(tmp_path / "r.mat", DATA)


def test_sgg_benchmark_box_list_is_read(dump):
    assert sgg.score_file(dump(package="sgg_benchmark")).metrics["R@20"] == 0.5


@pytest.mark.parametrize("dtype", ["<i4", ">i8", "u1"])
@pytest.mark.parametrize(
    "module", ["core.multiarray", "core._multiarray_umath", "_core.multiarray"]
)
def test_zero_shot_list_may_be_numpy_array(tmp_path, dtype, module):
    rows = np.asfortranarray(np.array([[1, 2, 2], [3, 3, 3]], dtype))
    torch.save(rows, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    content = re.sub(rb"_?core\.multiarray", module.encode(), buffer.getvalue())
    (tmp_path / "z.pytorch").write_bytes(content)
    assert torch_files.read_zero_shot(tmp_path / "z.pytorch").tolist() == [[0, 1, 1], [2, 2, 2]]


def test_torch_file_accepts_only_numeric_numpy_values(tmp_path):
    torch.save([np.float32(0.5), np.empty((0, 4)), np.array([True])], path := tmp_path / "a.pt")
    scalar, empty, mask = torch_files.load(path, "a list")
    assert (scalar, empty.shape, mask.tolist()) == (0.5, (0, 4), [True])
    torch.save(np.array([Payload(tmp_path / "ran")], object), path)
    with pytest.raises(sgg.InputError, match="dtype O8"):
        torch_files.load(path, "a list")
    assert not (tmp_path / "ran").exists()


def write_custom_files(directory, image, info):
    (directory / "custom_data_info.json").write_text(json.dumps(CUSTOM_INFO | info))
    (directory / "custom_prediction.json").write_text(json.dumps({"0": CUSTOM_IMAGE | image}))
    return directory / "custom_prediction.json"


def test_numeric_file_name_is_not_an_id(tmp_path):
    graphs = [GROUND_TRUTH.replace(id=1, image="4.jpg"), GROUND_TRUTH.replace(id=4, image="1.jpg")]
    dataset = sgg.Dataset("toy", VOCABULARY, {"test": sgg.Split.from_graphs(graphs)})
    (tmp_path / "r.mat").write_bytes(encode_matlab(MATLAB))
    (tmp_path / "imagePath.mat").write_bytes(encode_matlab({"imagePath": ["4.jpg"]}))
    custom_path = write_custom_files(tmp_path, {}, {"idx_to_files": ["custom/4.jpg"]})
    for path in (custom_path, tmp_path / "r.mat"):
        assert sgg.score_file(path, dataset).per_image.ranks == [0, 1, -1, -1]


EXTRA_CLASS_INFO = {
    "ind_to_classes": ["__background__", "hat", "horse", "man", "dog"],
    "ind_to_predicates": ["__background__", "near", "riding", "on", "under"],
}
EXTRA_CLASS_IMAGE = {  # by rank: hat under man (then: on), man riding horse, horse near hat
    "bbox_scores": [1, 1, 1],
    "rel_pairs": [[0, 2], [2, 1], [1, 0]],
    "rel_all_scores": [[0, 0, 0, 0.3, 0.7], [0, 0, 0.6, 0, 0], [0, 0.5, 0, 0, 0]],
}


@pytest.mark.parametrize("task", ["sgdet", "sgcls", "predcls"])
def test_model_only_classes_keep_their_rank(tmp_path, task):
    path = write_custom_files(tmp_path, EXTRA_CLASS_IMAGE, EXTRA_CLASS_INFO)
    result = sgg.score_file(path, DATA, task, protocol="sgb", threshold=0.4, box_ap=True)
    assert (result.per_image.ranks, result.per_image.ng_ranks) == ([1, -1], [1, 3])
    assert list(result.per_predicate) == list(VOCABULARY.predicates)
    assert result.metrics["mR@20"] == result.metrics["precision"] == pytest.approx(1 / 3)
    result.save(tmp_path / "result.json")
    assert sgg.Result.load(tmp_path / "result.json").metrics == result.metrics
    assert sgg.score_file(path, DATA, task, protocol="sgbench").metrics["PRank"] == 0.5
    metrics = sgg.score_file(path, DATA, task, protocol="open-images").metrics
    assert metrics["wmAP_rel"] == 1  # the top two predicates of the pair include `on`

    write_custom_files(tmp_path, EXTRA_CLASS_IMAGE | {"bbox_labels": [1, 4, 3]}, EXTRA_CLASS_INFO)
    result = sgg.score_file(path, DATA, task, box_ap=True)
    assert result.per_image.ranks == [1 if task == "predcls" else -1, -1]


def test_misspelt_class_is_not_a_model_only_class(tmp_path):
    info = {"ind_to_classes": ["__background__", "hat", "Horse", "man"]}
    with pytest.raises(sgg.InputError, match=r"'Horse'.*Did you mean 'horse'"):
        sgg.score_file(write_custom_files(tmp_path, {}, info), DATA)
