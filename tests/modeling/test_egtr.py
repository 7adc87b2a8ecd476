"""EGTR at a tiny size: learning, batch independence, stages, and unusual batches."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import sgg
from sgg.config.training import Schedule
from sgg.structures.losses import sum_losses
from tests.model_fixtures import build_inputs

TINY = {
    "backbone": "tiny",
    "source": "none",
    "short_side": 64,
    "long_side": 128,
    "queries": 8,
    "dim": 64,
    "heads": 2,
    "ffn": 64,
    "points": 2,
    "decoder_layers": 2,
}


@pytest.fixture(scope="module")
def dataset(scenes):
    source = sgg.open_dataset(scenes)
    return sgg.Dataset("eight", source.vocabulary, {"train": source.split("train")[:8]})


@pytest.fixture(scope="module")
def egtr_run(dataset, tmp_path_factory):
    """A run with both stages."""
    settings = TINY | {"detector_epochs": 1, "epochs": 2, "trains_shortcut_norms": True}
    directory = tmp_path_factory.mktemp("egtr")
    return sgg.train("egtr", dataset, directory, settings=settings, device="cpu")


@pytest.fixture(scope="module")
def graphs(dataset, tmp_path_factory):
    """Images of different sizes: ordinary, with more boxes than queries, unrelated, and empty."""
    directory, graphs = tmp_path_factory.mktemp("images"), []
    sizes = (90, 64), (64, 115), (75, 70), (130, 50)
    for graph, size in zip(dataset.split("train"), sizes, strict=False):
        Image.open(graph.image).resize(size).save(path := directory / f"{graph.id}.png")
        boxes = graph.boxes * np.tile(size, 2) / graph.width
        graphs.append(graph.replace(width=size[0], height=size[1], boxes=boxes, image=path))
    boxes = np.concatenate([graphs[1].boxes * scale for scale in (1, 0.8, 0.6)])
    relations = [(index, (index + 1) % len(boxes), 0) for index in range(len(boxes))]
    return [
        graphs[0],
        graphs[1].replace(boxes=boxes, labels=np.tile(graphs[1].labels, 3), relations=relations),
        graphs[2].replace(relations=[]),
        graphs[3].replace(boxes=[], labels=[], relations=[]),
    ]


@pytest.mark.slow
def test_egtr_overfits_eight_images(dataset, tmp_path):
    settings = TINY | {"epochs": 250, "batch_size": 8, "lr": 2e-3, "flip": False}
    run = sgg.train("egtr", dataset, tmp_path, settings=settings, device="cpu")
    recall = run.evaluate(dataset, "sgdet", split="train").metrics["R@20"]
    print(f"egtr: R@20 {recall:.3f}")
    assert recall > 0.8


@pytest.mark.parametrize("task", ["sgdet", "sgcls", "predcls"])
def test_predictions_are_independent_of_the_batch(egtr_run, graphs, task):
    split = sgg.Split.from_graphs(graphs)
    results = (egtr_run.predict_split(split, task, batch_size) for batch_size in (1, 4))
    for single, batched in zip(*results, strict=True):
        assert_array_equal(single.labels, batched.labels)
        assert_allclose(single.boxes, batched.boxes, atol=1e-3)
        orders = [np.lexsort(prediction.pairs.T) for prediction in (single, batched)]
        assert_array_equal(single.pairs[orders[0]], batched.pairs[orders[1]])
        scores = single.predicate_scores[orders[0]], batched.predicate_scores[orders[1]]
        assert_allclose(*scores, atol=1e-5)
        assert len(single.pairs) <= 8 * 7


def test_loss_terms_are_sums_over_images(egtr_run, graphs):
    model = deepcopy(egtr_run.model).train()
    model.backbone.eval()  # batch statistics depend on the batch
    singles = [model.losses(*build_inputs(egtr_run, [graph], "sgdet")) for graph in graphs]
    for name, (total, rows) in model.losses(*build_inputs(egtr_run, graphs, "sgdet")).items():
        torch.testing.assert_close(total, sum(s[name].total for s in singles), rtol=1e-4, atol=0)
        assert rows == sum(single[name].rows for single in singles)


@pytest.mark.parametrize("images", [slice(4), slice(3, 4)], ids=["mixed", "empty"])
def test_gradients_are_finite_under_autocast(egtr_run, graphs, images):
    model, inputs = (
        deepcopy(egtr_run.model).train(),
        build_inputs(egtr_run, graphs[images], "sgdet"),
    )
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum_losses(model.losses(*inputs))
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_detector_stage_has_no_relation_losses(egtr_run, graphs):
    model = egtr_run.model
    stages = model.get_stage_schedules(sgg.Task.PREDCLS, Schedule())
    detector, full = (model.losses(*build_inputs(egtr_run, graphs, task)) for task, _ in stages)
    assert full.keys() - detector.keys() == {"relation", "connectivity"}
    assert [schedule.lr for _, schedule in stages] == [1e-4, Schedule().lr]


def test_statistics_are_log_counts_and_frequencies(egtr_run):
    head, counts = deepcopy(egtr_run.model.relation_head), torch.zeros(2, 2, 3)
    assert head.triplet_dist.min() < -27  # `prepare` has filled it
    head.triplet_dist, head.rel_dist, counts[0, 1, :2] = counts + 1, torch.ones(3), 2
    head.set_statistics(counts)
    assert_allclose(head.triplet_dist[0], np.log([[1, 1, 1], [2, 2, 1e-12 / 4]]), atol=1e-5)
    assert_allclose(head.adjust_logits(torch.zeros(3), 1), np.log([2, 2, 1]))
