"""RelTR at a tiny size, which also covers the suite's path for one-stage models."""

import numpy as np
import pytest
import torch

import sgg
from sgg.data_prep.synthetic import render_scenes
from sgg.structures.losses import sum_losses
from tests.model_fixtures import as_options, build_inputs

TINY = {
    "backbone": "tiny",
    "source": "none",
    "short_side": 64,
    "long_side": 96,
    "dim": 32,
    "heads": 2,
    "ffn": 32,
    "decoder_layers": 2,
    "entity_queries": 6,
    "triplet_queries": 8,
    "mask_dims": [2, 2, 8, 4],
    "steps": 2,
}


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return sgg.train("reltr", data, tmp_path_factory.mktemp("reltr"), settings=TINY, device="cpu")


@pytest.mark.parametrize("has_gradients", [False, True])
def test_outputs_are_independent_of_batch(trained, mixed, has_gradients):
    def compute_outputs(graphs):
        with torch.set_grad_enabled(has_gradients):
            return trained.model(build_inputs(trained, graphs, "sgdet")[0].images, all_layers=True)

    batch_outputs = compute_outputs(list(mixed))
    for index, graph in enumerate(mixed):
        for actual, expected in zip(batch_outputs, compute_outputs([graph]), strict=True):
            torch.testing.assert_close(actual.narrow(-3, index, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_linked_pairs_are_distinct_and_independent_of_batch(trained, mixed, task):
    split = sgg.Split.from_graphs(list(mixed))
    results = (trained.predict_split(split, task, batch_size) for batch_size in (4, 1))
    for actual, expected in zip(*results, strict=True):
        assert len(np.unique(actual.pairs, axis=0)) == len(actual.pairs)
        assert (actual.pairs[:, 0] != actual.pairs[:, 1]).all()
        np.testing.assert_array_equal(actual.pairs, expected.pairs)
        np.testing.assert_array_equal(actual.labels, expected.labels)
        np.testing.assert_allclose(actual.predicate_scores, expected.predicate_scores, atol=1e-5)


@pytest.mark.parametrize("box_count", [0, 1, 2])
def test_bf16_step_accepts_images_without_relations(trained, mixed, box_count):
    model, graph = sgg.load(trained.path, device="cpu").model.train(), next(iter(mixed))
    boxes, labels = graph.boxes[:box_count], graph.labels[:box_count]
    empty = sgg.SceneGraph("empty", graph.width, graph.height, boxes, labels, [], graph.image)
    for graphs in ([empty], [empty, *mixed]):
        with torch.autocast("cpu", torch.bfloat16):
            loss = sum_losses(model.losses(*build_inputs(trained, graphs, "sgdet")))
        loss.backward()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        relations = model.eval().predict(build_inputs(trained, [empty], "sgcls")[0])
    assert relations.mask.sum() <= box_count * (box_count - 1)


def test_init_copies_every_weight(trained, data, tmp_path):
    run = sgg.train("reltr", data, tmp_path, settings={"steps": 0}, init=trained.path, device="cpu")
    torch.testing.assert_close(run.model.state_dict(), trained.model.state_dict(), atol=0, rtol=0)


def test_commands_need_no_detector(cli, scenes, data, tmp_path):
    run_path = tmp_path / "run"
    options = as_options(TINY | {"as_released": "true"})
    cli("train", "reltr", "--data", scenes, "--out", run_path, *options)
    notes = {"predcls": "matched", "sgcls": "matched", "sgdet": "not graph-constrained"}
    for task, note in notes.items():
        assert note in " ".join(cli("eval", run_path, "--data", scenes, "--task", task).out.split())
    cli("predict", run_path, data.split("test")[0].image, "--out", tmp_path / "graphs.jsonl")
    arguments = "--data", scenes, "--out", tmp_path / "benchmark", *as_options(TINY, "reltr.")
    assert "reltr" in cli("benchmark", "--models", "reltr", *arguments).out


@pytest.mark.slow
def test_benchmark_mixes_one_stage_and_two_stage_models(cli, scenes, tiny_detr, tmp_path):
    options = *as_options(TINY, "reltr."), *as_options(tiny_detr, "detr.")
    output = cli(
        "benchmark", "--models", "freq,reltr", "--data", scenes, "--out", tmp_path, *options
    ).out
    assert "freq" in output and "reltr" in output


@pytest.mark.slow
def test_model_overfits_eight_images(tmp_path):
    data = render_scenes(tmp_path / "images", {"train": 8})
    sizes = {"dim": 64, "ffn": 64, "decoder_layers": 1, "entity_queries": 12, "triplet_queries": 24}
    schedule = {"steps": 300, "epochs": None, "batch_size": 8, "lr": 3e-3, "flip": False}
    settings = TINY | sizes | schedule
    run = sgg.train("reltr", data, tmp_path / "run", settings=settings, device="cpu")
    for task in ("sgdet", "sgcls", "predcls"):
        recall = run.evaluate(data, task, split="train").metrics["R@100"]
        assert recall >= 0.7, task
