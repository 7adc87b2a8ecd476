"""The evaluator against the reference implementation and pycocotools, on random graphs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import sgg
from sgg.evaluation.protocols import PROTOCOLS
from tests.evaluation import reference

VOCABULARY = sgg.Vocabulary("ab", "xyz")
UNSEEN = {(0, 0, 0), (0, 1, 2), (1, 0, 1), (1, 1, 1)}


def make_random_image(rng, id, task, pair_count):
    def sample_boxes(count):
        """Use few coordinates, so that duplicate boxes and an IoU of exactly 0.5 are common."""
        return np.hstack([rng.integers(0, 2, (count, 2)), rng.choice([3, 7, 10, 11], (count, 2))])

    def sample_scores(*shape):
        """Use few values, so that ties are common and products are exact."""
        return rng.integers(0, 5, shape) / 4

    count = rng.integers(7)
    relations = np.column_stack([rng.integers(4, size=(count, 2)), rng.integers(3, size=count)])
    ground_truth = sgg.SceneGraph(id, 12, 12, sample_boxes(4), rng.integers(2, size=4), relations)
    boxes = (
        sample_boxes(8) if task == "sgdet" else ground_truth.boxes + rng.integers(2, size=(4, 4))
    )
    score_fields = {"predicate_scores": sample_scores(pair_count, 3)}
    if rng.random() < 0.5:
        score_fields = {
            "predicates": rng.integers(3, size=pair_count),
            "triplet_scores": sample_scores(pair_count),
        }
    return ground_truth, sgg.Prediction(
        id=id,
        boxes=boxes,
        labels=rng.integers(2, size=len(boxes)),
        scores=sample_scores(len(boxes)),
        pairs=rng.integers(len(boxes), size=(pair_count, 2)),
        **score_fields,
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32 - 1),
    task=st.sampled_from(["sgdet", "sgdet", "sgcls", "predcls"]),
    rows=st.lists(st.sampled_from([0, 1, 6, 20, 40, 130]), max_size=4),
    k=st.sampled_from([1, 2, 5, 12, 110, 10**6]),
)
def test_all_metrics_equal_reference_implementation(protocol, seed, task, rows, k):
    rng = np.random.default_rng(seed)
    pairs = [make_random_image(rng, id, task, count) for id, count in enumerate(rows)]
    evaluator = sgg.Evaluator(VOCABULARY, task, protocol, UNSEEN, ks=[3, k], threshold=0.25)
    for pair in pairs:
        evaluator.update(*pair)

    expected = reference.compute_threshold_metrics(pairs, task, protocol, 0.25)
    for top_k in (3, k):
        expected |= reference.compute_recalls(pairs, task, protocol, 3, top_k, UNSEEN)
    if protocol == "sgbench":
        expected |= reference.compute_sgbench_metrics(pairs, task)
    if protocol == "open-images":
        rel, phr = (
            reference.compute_weighted_mean_ap(pairs, task, phrase) for phrase in (False, True)
        )
        r50 = reference.compute_recalls(pairs, task, protocol, 3, 50, UNSEEN)["R@50"]
        score = None if rel is None else 0.2 * r50 + 0.4 * rel + 0.4 * phr
        expected |= {"wmAP_rel": rel, "wmAP_phr": phr, "score_wtd": score}
    metrics = evaluator.compute().metrics
    grouped = ("head", "body", "tail")
    assert {k: v for k, v in metrics.items() if not k.startswith(grouped)} == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("protocol", "pixel"), [("standard", 0), ("sgb", 1)])
@pytest.mark.parametrize("seed", range(3))
def test_box_ap_equals_pycocotools(protocol, pixel, seed):
    rng, vocabulary = np.random.default_rng(seed), sgg.Vocabulary("abcd", "x")
    evaluator = sgg.Evaluator(vocabulary, protocol=protocol, box_ap=True)
    annotations, detections = [], []

    def iter_records(image, boxes, labels):
        for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels.tolist(), strict=True):
            w, h = x2 - x1 + pixel, y2 - y1 + pixel
            yield {"image_id": image, "category_id": label, "bbox": [x1, y1, w, h], "area": w * h}

    for image in range(30):
        starts = rng.uniform(0, 200, (8, 2))
        boxes, labels = np.hstack([starts, starts + rng.uniform(20, 99, (8, 2))]), rng.choice(3, 8)
        gt_count, source = rng.choice([0, 3, 8]), rng.choice(8, rng.choice([0, 9, 400]))
        ground_truth = sgg.SceneGraph(image, 300, 300, boxes[:gt_count], labels[:gt_count], [])
        prediction = sgg.Prediction(
            id=image,
            boxes=boxes[source] + rng.uniform(-9, 9, (len(source), 4)),
            labels=np.where(rng.random(len(source)) < 0.8, labels[source], 3),
            scores=rng.integers(20, size=len(source)) / 20,
            pairs=[],
            predicate_scores=[],
        )
        evaluator.update(ground_truth, prediction)
        annotations += iter_records(image, ground_truth.boxes, ground_truth.labels)
        score_fields = zip(
            iter_records(image, prediction.boxes, prediction.labels),
            prediction.scores.tolist(),
            strict=True,
        )
        detections += [record | {"score": score} for record, score in score_fields]

    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(30)],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [
            record | {"id": id, "iscrowd": 0} for id, record in enumerate(annotations, 1)
        ],
    }
    coco.createIndex()
    coco_eval = COCOeval(coco, coco.loadRes(detections), "bbox")
    coco_eval.evaluate(), coco_eval.accumulate(), coco_eval.summarize()
    metrics = evaluator.compute().metrics
    assert coco_eval.stats[0] > 0.01
    assert [metrics[f"box-AP{iou}"] for iou in ("", 50, 75)] == pytest.approx(
        coco_eval.stats[:3], 1e-12
    )
