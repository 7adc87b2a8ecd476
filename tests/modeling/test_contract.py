"""The contract of every relation model, on every task."""

import copy

import numpy as np
import pytest
import torch

import sgg
from sgg.modeling.feature_extractor import FeatureExtractor
from sgg.structures.losses import sum_losses
from tests.model_fixtures import build_entities, build_inputs

parametrize_tasks = pytest.mark.parametrize("task", sgg.Task.of_graphs())


def predict_graphs(run, graphs, task, batch_size=4):
    return list(run.predict_split(sgg.Split.from_graphs(graphs), task, batch_size))


def assert_close(first, second, tolerance=1e-5):
    """Assert equality up to rounding, which may also swap the rows of pairs that nearly tie."""
    np.testing.assert_array_equal(first.labels, second.labels)
    np.testing.assert_allclose(first.boxes, second.boxes, atol=tolerance * 300)
    np.testing.assert_allclose(first.scores, second.scores, atol=tolerance)
    first_order, second_order = (np.lexsort(p.pairs.T) for p in (first, second))
    np.testing.assert_array_equal(first.pairs[first_order], second.pairs[second_order])
    np.testing.assert_allclose(
        first.predicate_scores[first_order], second.predicate_scores[second_order], atol=tolerance
    )


def assert_identical(first, second):
    for field in sgg.Prediction.__slots__:
        np.testing.assert_array_equal(getattr(first, field), getattr(second, field))


def patch_detector(monkeypatch, run, name, value):
    """Change a detector setting, and replace the extractor, whose cache keys depend on it."""
    monkeypatch.setattr(run.detector, name, value)
    monkeypatch.setattr(run, "extractor", FeatureExtractor(run.detector, run.execution))


def compute_losses(run, graphs, task):
    return run.model.losses(*build_inputs(run, graphs, task))


@parametrize_tasks
def test_images_without_relations_give_finite_gradients(run, mixed, task):
    if not run.model.learns:
        return pytest.skip("this model has no gradient-based training")
    unrelated = mixed[1].replace(relations=[])
    boxless = mixed[0].replace(boxes=[], labels=[], relations=[])
    degenerate = mixed[0].replace(boxes=[[5, 5, 5, 5], [300, 300, 310, 310]])
    for batch in ([unrelated], [unrelated, mixed[3]], [mixed[2]], [boxless], [boxless, degenerate]):
        run.model.zero_grad()
        total = sum_losses(compute_losses(run, batch, task))
        total.backward()
        gradients = [p.grad for p in run.model.parameters() if p.grad is not None]
        assert total.isfinite() and gradients and all(g.isfinite().all() for g in gradients)


@parametrize_tasks
def test_single_box_gives_no_pair(run, mixed, task, monkeypatch):
    patch_detector(monkeypatch, run, "max_detections", 1)
    (prediction,) = predict_graphs(run, [mixed[2]], task, batch_size=1)
    assert (prediction.pairs[:, 0] != prediction.pairs[:, 1]).all()
    if task != "sgdet" or "queries" not in run.needs:  # SGTR always has all its entity nodes
        assert (len(prediction.boxes), len(prediction.pairs)) == (1, 0)


@parametrize_tasks
def test_empty_image_gives_empty_prediction(run, mixed, task, monkeypatch):
    patch_detector(monkeypatch, run, "min_score", 1.0)
    (prediction,) = predict_graphs(run, [mixed[0].replace(boxes=[], labels=[], relations=[])], task)
    if task != "sgdet" or "queries" not in run.needs:
        assert (len(prediction.boxes), len(prediction.pairs)) == (0, 0)


@parametrize_tasks
def test_predictions_are_independent_of_batch_and_padding(run, mixed, task):
    unbatched = predict_graphs(run, mixed, task, batch_size=1)
    assert sum(len(prediction.pairs) for prediction in unbatched) > 0
    for size in (2, 4):
        for first, second in zip(unbatched, predict_graphs(run, mixed, task, size), strict=True):
            assert_close(first, second)


@parametrize_tasks
def test_hidden_ground_truth_does_not_affect_predictions(run, mixed, task):
    graph = mixed[3].replace(boxes=mixed[3].boxes[[0, 0, 2, 3, 4, 5, 6]], labels=np.arange(7) % 4)
    hidden = {"relations": graph.relations[::-1, [1, 0, 2]]}
    if task != "predcls":
        hidden["labels"] = graph.labels[::-1]
    if task == "sgdet":
        hidden["boxes"] = graph.boxes / 2
    assert_identical(*predict_graphs(run, [graph, graph.replace(**hidden)], task, batch_size=1))


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_predictions_are_equivariant_to_box_order(run, mixed, task):
    graph, order = mixed[3], np.array([3, 0, 6, 1, 5, 2, 4])
    shuffled = graph.replace(boxes=graph.boxes[order], labels=graph.labels[order], relations=[])
    before, after = predict_graphs(run, [graph, shuffled], task, batch_size=1)
    np.testing.assert_array_equal(before.boxes, graph.boxes)
    np.testing.assert_array_equal(after.labels, before.labels[order])
    np.testing.assert_array_equal(order[after.pairs], before.pairs)
    np.testing.assert_array_equal(after.predicate_scores, before.predicate_scores)


@parametrize_tasks
def test_pairs_are_unique_and_sorted_by_score(run, mixed, task):
    (p,) = predict_graphs(run, [mixed[3]], task)
    keys = p.predicate_scores.max(1) * p.scores[p.pairs[:, 0]] * p.scores[p.pairs[:, 1]]
    assert (np.diff(keys) <= 0).all()
    assert len(np.unique(p.pairs, axis=0)) == len(p.pairs)


def test_uncached_run_gives_identical_predictions(run, mixed):
    loaded = sgg.load(run.path, device="cpu", cache=False)
    for task in sgg.Task.of_graphs():
        predict_graphs(run, mixed, task)
        for pair in zip(
            predict_graphs(run, mixed, task), predict_graphs(loaded, mixed, task), strict=True
        ):
            assert_identical(*pair)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_results_match_cpu_results(run, mixed):
    # Features are rounded to half precision, and a value may round the other way on a GPU.
    gpu = sgg.load(run.path, device="cuda")
    for task in sgg.Task.of_graphs():
        for pair in zip(
            predict_graphs(run, mixed, task), predict_graphs(gpu, mixed, task), strict=True
        ):
            assert_close(*pair, tolerance=5e-3)
        if run.model.learns:
            cpu_losses, gpu_losses = (
                compute_losses(run, mixed, task),
                compute_losses(gpu, mixed, task),
            )
            sum_losses(gpu_losses).backward()
            assert sum_losses(gpu_losses).item() == pytest.approx(
                sum_losses(cpu_losses).item(), rel=1e-2
            )


def test_motifs_logits_are_independent_of_other_images(train, mixed):
    run = train("motifs")

    def compute_first_image_logits(graphs):
        entities = build_entities(run, graphs, sgg.Task.SGCLS)
        pairs = sgg.Pairs.all(entities)
        output = run.model.head(entities, pairs)
        return output.logits[pairs.image == 0], output.label_logits[0, :2]

    perturbed = copy.copy(mixed[1])
    perturbed.boxes = perturbed.boxes[::-1] * 0.5
    expected = compute_first_image_logits(mixed[:1])
    assert expected[0].abs().max() > 1e-3
    for other_graph in (mixed[1], perturbed):
        torch.testing.assert_close(compute_first_image_logits([mixed[0], other_graph]), expected)
