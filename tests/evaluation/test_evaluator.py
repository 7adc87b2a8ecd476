"""Evaluator tests on graphs with hand-computed metrics."""

import numpy as np
import pytest
import torch

import sgg
from sgg.evaluation.protocols import PROTOCOLS
from sgg.evaluation.published import VG150_GROUP_BY_PREDICATE
from sgg.evaluation.tables.summary import build_summary_table

VOCABULARY = sgg.Vocabulary(["man", "horse", "hat"], ["on", "riding", "near"])
ON, RIDING, NEAR = range(3)
BOXES = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]


def make_target(*relations, id="a"):
    return sgg.SceneGraph(id, 100, 100, BOXES, [0, 1, 2], relations)


def make_prediction(*rows, id="a", **overrides):
    """Build a prediction from `rows` of subject, object, predicate, score."""
    rows = np.reshape(rows, (-1, 4))
    fields = {"boxes": BOXES, "labels": [0, 1, 2], "pairs": rows[:, :2]}
    score_fields = {"predicates": rows[:, 2], "triplet_scores": rows[:, 3]}
    return sgg.Prediction(id=id, **fields | score_fields | overrides)


def score_images(*images, task="sgdet", protocol="standard", **options):
    evaluator = sgg.Evaluator(VOCABULARY, task, protocol, **options)
    for image in images:
        evaluator.update(*image)
    return evaluator.compute()


@pytest.mark.parametrize("empty_prediction", [None, make_prediction(id="b")])
def test_image_without_prediction_scores_zero(empty_prediction):
    images = (
        (make_target((0, 1, ON)), make_prediction((0, 1, ON, 1))),
        (make_target((0, 1, ON), id="b"), empty_prediction),
    )
    result = score_images(*images)
    assert (result.metrics["R@20"], result.images, result.images_without_prediction) == (0.5, 2, 1)
    result = score_images(*images, protocol="sgb")
    assert (result.metrics["R@20"], result.images, result.images_without_prediction) == (1, 1, 1)


def test_image_without_relations_is_excluded_and_counted():
    empty = (make_target(id="b"), make_prediction((0, 1, ON, 1), id="b"))
    result = score_images((make_target((0, 1, ON)), make_prediction((0, 1, ON, 1))), empty)
    assert (result.metrics["R@20"], result.images, result.images_without_relations) == (1, 1, 1)
    assert set(score_images(empty).metrics.values()) == {None}


def test_duplicate_pair_keeps_top_predicate():
    image = make_target((0, 1, RIDING)), make_prediction((0, 1, ON, 0.9), (0, 1, RIDING, 0.8))
    metrics = score_images(image).metrics
    assert (metrics["R@20"], metrics["ng-R@20"]) == (0, 1)
    assert score_images(image, protocol="sgb").metrics["R@20"] == 1


def test_standard_ranks_by_score_and_sgb_by_row():
    image = make_target((0, 1, ON)), make_prediction((1, 2, ON, 0.1), (0, 1, ON, 0.9))
    assert score_images(image, ks=[1]).metrics["R@1"] == 1
    assert score_images(image, ks=[1], protocol="sgb").metrics["R@1"] == 0


def test_recall_averages_images_and_mean_recall_predicates():
    images = [
        (make_target((0, 1, ON)), make_prediction((0, 1, ON, 1))),
        (
            make_target((0, 1, ON), (0, 1, ON), (1, 2, NEAR), id="b"),
            make_prediction((1, 2, NEAR, 1), id="b"),
        ),
    ]
    metrics = score_images(*images).metrics
    assert metrics["R@50"] == pytest.approx((1 + 1 / 3) / 2)
    assert metrics["mR@50"] == pytest.approx((0.5 + 1) / 2)
    assert score_images(*images, protocol="sgb").metrics["mR@50"] == pytest.approx((0.5 + 1) / 3)


@pytest.mark.parametrize(("right_edge", "recall"), [(4, 1), (3.9, 0)])
def test_iou_threshold_is_inclusive(right_edge, recall):
    prediction = make_prediction((0, 1, ON, 1), boxes=[[0, 0, right_edge, 9], *BOXES[1:]])
    assert score_images((make_target((0, 1, ON)), prediction)).metrics["R@20"] == recall


def test_task_substitutes_ground_truth_inputs():
    def compute_recalls(**overrides):
        image = make_target((0, 1, ON)), make_prediction((0, 1, ON, 1), **overrides)
        return [
            score_images(image, task=task).metrics["R@20"] for task in ("predcls", "sgcls", "sgdet")
        ]

    assert compute_recalls(labels=[2, 2, 2]) == [1, 0, 0]
    assert compute_recalls(boxes=np.array(BOXES) + 60) == [1, 1, 0]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pooled_protocols_average_relations_and_report_averaging(protocol):
    missed = (
        make_target((0, 1, ON), (0, 2, ON), (1, 2, ON), id="b"),
        make_prediction((2, 0, ON, 1), id="b"),
    )
    result = score_images(
        (make_target((0, 1, ON)), make_prediction((0, 1, ON, 1))), missed, protocol=protocol
    )
    expected = (0.25, "pooled") if protocol in ("open-images", "vrd") else (0.5, "per image")
    assert (result.metrics["R@50"], result.averaging) == expected
    assert ("pooled" in build_summary_table([result]).render()) == (expected[1] == "pooled")


@pytest.mark.parametrize("seed", range(3))
def test_top_k_cutoff_is_independent_of_row_order(seed):
    boxes = [[20 * index, 0, 20 * index + 9, 9] for index in range(23)]
    rows = [(0, 3 + offset, ON, 0.9) for offset in range(20)] + [(0, 1, ON, 0.1)]
    rows = np.random.default_rng(seed).permutation(rows)
    image = make_target((0, 1, ON)), make_prediction(*rows, boxes=boxes, labels=[0] + [1] * 22)
    metrics = score_images(image, ks=[20, 21, 50]).metrics
    assert [metrics[f"R@{k}"] for k in (20, 21, 50)] == [0, 1, 1]


def test_mean_recall_handles_absent_predicate_per_protocol():
    image = make_target((0, 1, ON), (1, 2, NEAR)), make_prediction((0, 1, ON, 1), (1, 2, NEAR, 1))
    means = [
        score_images(image, protocol=p).metrics["mR@20"] for p in ("standard", "sgb", "sgbench")
    ]
    assert means == [1, pytest.approx(2 / 3), None]


def test_zero_shot_triplets_are_absent_from_training_split():
    train = sgg.Split.from_graphs([make_target((0, 1, ON))])
    result = score_images(
        (make_target((0, 1, ON), (1, 0, ON)), make_prediction((1, 0, ON, 1))), train=train
    )
    assert (result.zero_shot_relations, result.metrics["zR@20"]) == (1, 1)
    assert result.zero_shot == "not in the training split"
    seen = make_target((0, 1, ON)), make_prediction((0, 1, ON, 1))
    assert score_images(seen, train=train).metrics["zR@20"] is None
    explicit = score_images(seen, train=train, zero_shot=[(0, 1, ON)])
    assert explicit.metrics["zR@20"] == 1 and "list of 1" in explicit.zero_shot
    with pytest.raises(sgg.InputError, match=r"zero_shot: row 0, \[1, 2, 3\].*from 0"):
        score_images(zero_shot=[(1, 2, 3)])


def test_predicate_groups_follow_training_counts():
    train = [(0, 1, NEAR)] * 3 + [(0, 1, ON)] * 2
    image = make_target((0, 1, ON), (0, 2, ON), (1, 2, NEAR), (1, 0, RIDING))
    result = score_images(
        (image, make_prediction((0, 1, ON, 1), (1, 2, NEAR, 1))), train=train, threshold=1
    )
    assert [result.metrics[f"{group}-mR@20"] for group in ("head", "body", "tail")] == [1, 0.5, 0]
    on = result.per_predicate["on"]
    assert (on.relations, on.group, on.metrics["R@20"]) == (2, "body", 0.5)
    assert (on.metrics["precision"], on.metrics["recall"]) == (1, 0.5)
    assert result.per_predicate["riding"].metrics["precision"] is None


def test_vg150_uses_published_groups_in_any_class_order():
    vocabulary = sgg.Vocabulary(["man"], sorted(VG150_GROUP_BY_PREDICATE, reverse=True))
    entries = sgg.Evaluator(vocabulary).compute().per_predicate
    heads = [n for n, name in enumerate(sorted(entries), 1) if entries[name].group == "head"]
    assert heads == [8, 20, 22, 29, 30, 31, 48]
    assert sum(entry.group == "tail" for entry in entries.values()) == 22


def test_merged_recall_applies_graph_constraint_to_duplicate_boxes():
    duplicate_boxes = {"boxes": [*BOXES[:2], [20, 0, 29, 9.5]], "labels": [0, 1, 1]}
    result = score_images(
        (
            make_target((0, 1, RIDING)),
            make_prediction((0, 1, ON, 1), (0, 2, RIDING, 0.5), **duplicate_boxes),
        )
    )
    assert (result.metrics["R@20"], result.metrics["merged-R@20"]) == (1, 0)
    assert (
        "100.00 points of R@100 under standard come from cloned"
        in build_summary_table([result]).render()
    )


def test_pair_accuracy_filters_annotated_pairs_before_top_k():
    image = make_target((0, 1, ON)), make_prediction((1, 2, ON, 0.9), (0, 1, ON, 0.1))
    metrics = score_images(image, task="predcls", ks=[1]).metrics
    assert (metrics["R@1"], metrics["A@1"]) == (0, 1)


def test_predcls_rejects_in_range_one_based_labels():
    image = sgg.SceneGraph("a", 99, 99, BOXES, [0, 1, 0], [(0, 1, ON)])
    with pytest.raises(sgg.InputError, match=r"Image a.*one above"):
        score_images((image, make_prediction((0, 1, ON, 1), labels=[1, 2, 1])), task="predcls")


def test_evaluator_does_not_alias_input_arrays():
    image = make_target((0, 1, ON)), make_prediction((0, 1, ON, 1))
    evaluator = sgg.Evaluator(VOCABULARY, protocol="open-images", box_ap=True, threshold=0.5)
    evaluator.update(*image)
    before = evaluator.compute()
    for graph in image:
        for name in graph.__slots__:
            if isinstance(array := getattr(graph, name), np.ndarray):
                array[:] = 2
    assert evaluator.compute() == before


def test_tensors_are_accepted():
    prediction = sgg.Prediction(
        id="a",
        boxes=torch.tensor(BOXES),
        labels=torch.arange(3, dtype=torch.int32),
        scores=torch.ones(3, requires_grad=True),
        pairs=torch.tensor([[0, 1]]),
        predicate_scores=torch.tensor([[0.2, 0.7, 0.1]], dtype=torch.bfloat16),
    )
    assert score_images((make_target((0, 1, RIDING)), prediction)).metrics["R@20"] == 1


DENSE = {"predicates": None, "triplet_scores": None}


@pytest.mark.parametrize(
    ("task", "overrides", "cause"),
    [
        ("sgcls", {"boxes": BOXES[:2], "labels": [0, 1]}, "needs the 3 ground-truth boxes"),
        ("predcls", {"boxes": BOXES[::-1]}, "dataset's order"),
        ("sgdet", {"labels": [1, 2, 3]}, "0-based"),
        ("predcls", {"labels": [1, 2, 3]}, "0-based"),
        ("sgdet", {"triplet_scores": [np.nan]}, "NaN"),
        ("sgdet", {"scores": [1, -1, 1]}, "negative"),
        ("sgdet", {"pairs": [[0, 3]]}, "count from 0"),
        ("sgdet", {"pairs": [[0, 1, 2]]}, "shape"),
        ("sgdet", {"predicates": [3]}, "no background"),
        ("sgdet", {"boxes": [[20, 20, 5, 5]] * 3}, "not x, y, w, h"),
        ("sgdet", DENSE | {"predicate_scores": np.ones((1, 4))}, "background column"),
        ("sgdet", DENSE | {"predicate_scores": [[-1, -2, -3]]}, "not logits"),
        ("sgdet", DENSE, "pass either"),
    ],
)
def test_invalid_prediction_error_names_image_and_cause(task, overrides, cause):
    with pytest.raises(sgg.InputError, match=f"Image a.*{cause}"):
        score_images(
            (make_target((0, 1, ON)), make_prediction((0, 1, ON, 1), **overrides)), task=task
        )


def test_update_rejects_duplicate_id_mismatched_id_and_invalid_ground_truth():
    with pytest.raises(sgg.InputError, match="Image a is scored twice"):
        score_images((make_target(), None), (make_target(), None))
    with pytest.raises(sgg.InputError, match="against the prediction b"):
        score_images((make_target(), make_prediction(id="b")))
    with pytest.raises(sgg.InputError, match="the ground truth is invalid"):
        score_images((make_target((0, 5, ON)), None))
