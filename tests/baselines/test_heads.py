"""Head registration, `sgg check-head`, debiasing, and the components of published heads."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse.csgraph import minimum_spanning_tree

import sgg
from sgg.baselines.multigraph import SharedEndpointLayer, build_pair_graphs
from sgg.baselines.penet import compute_prototype_losses
from sgg.baselines.tree_lstm import build_spanning_tree
from sgg.head_checks import HeadChecker
from sgg.modeling import registry
from sgg.modeling.pairwise.debiasing import adjust_probs, compute_class_weights
from sgg.modeling.registry import find_model, list_model_names
from tests.model_fixtures import CPU, GATED, build_entities, build_inputs

EXAMPLE = Path(GATED.rpartition(":")[0])
DETECTORS = ("detr", "faster-rcnn", "sgb-rcnn", "detectron2", "detections", "temporal")
DETECTOR_MODELS = (*DETECTORS, "sgtr", "reltr", "egtr")


@pytest.mark.parametrize(
    ("name", "overrides"),
    [(n, {}) for n in list_model_names() if n not in DETECTOR_MODELS]
    + [("vtranse", {"tde": True})],
)
def test_registered_heads_pass_all_checks(name, overrides):
    entry, rng_state = find_model(name), torch.get_rng_state()
    outcomes = list(
        HeadChecker(entry, entry.resolve_settings("quick", overrides), CPU).run_checks()
    )
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert len(outcomes) == 10 and [outcome for outcome in outcomes if not outcome[1]] == []


RETURN = "        return self.out("


@pytest.mark.parametrize(
    ("old", "new", "check", "explanation"),
    [
        ("hidden)\n        self.out", "hidden + 1)\n        self.out", "builds", "custom.py, line"),
        (
            RETURN,
            f"        s = s / s.abs().max()\n{RETURN}",
            "empty and one-box",
            "custom.py, line",
        ),
        ("(s + o)", "s", "gradients", "No gradient reaches head.object.weight"),
        ("(s + o) *", "0 * (s + o) *", "a tiny overfit", "R@20 on them is"),
        (".sigmoid())", ".sigmoid()).softmax(1)", "a tiny overfit", "leave out the softmax"),
        ("(s + o)", "nn.functional.dropout(s + o)", "repeatable", "training=self.training"),
        ("(s + o)", "(s + o - s.mean(0))", "batch independence", "Mask the padding"),
        ("(s + o)", "(s + o + pairs.subject[:, None])", "box-order", "Sort them"),
        (
            "(s + o)",
            "(s + o + self.gate(pairs.geometry * 1e6) * 1e-6)",
            "half precision",
            "not finite",
        ),
        (
            "(s + o)",
            "(s + o + self.__dict__.setdefault('x', torch.randn(())))",
            "save and load",
            "buffers",
        ),
    ],
)
def test_check_head_reports_likely_cause(cli, tmp_path, old, new, check, explanation):
    assert EXAMPLE.read_text().count(old) == 1
    (tmp_path / "custom.py").write_text(EXAMPLE.read_text().replace(old, new))
    lines = cli("check-head", f"{tmp_path}/custom.py:Gated", fails=True).out.splitlines()
    assert any(line.startswith(f"FAIL  {check}") and explanation in line for line in lines), lines


def test_decorator_registers_head_in_process_and_in_file(
    cli, data, detector, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "_decorated", {})
    code = EXAMPLE.read_text().replace("class Gated", '@sgg.register("custom")\nclass Gated')
    (tmp_path / "custom.py").write_text(code)
    assert "FAIL" not in cli("check-head", tmp_path / "custom.py").out
    assert "custom" not in list_model_names()

    exec(code, {"__name__": "notebook"})
    options = {"detector": detector.path, "settings": {"hidden": 5, "epochs": 1}}
    run = sgg.train("custom", data, tmp_path / "run", **options)
    assert run.model.head.gate.out_features == 5
    assert sgg.load(tmp_path / "run").evaluate(data, "sgcls") == run.evaluate(data, "sgcls")
    with pytest.raises(sgg.InputError, match="An installed model is called 'motifs'"):
        sgg.register("motifs")(type(run.model.head))


@pytest.mark.slow
def test_example_works_as_installed_package(scenes, detector, tmp_path):
    source = shutil.copytree(EXAMPLE.parent, tmp_path / "source")
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    options = ["--data", scenes, "--detector", detector.path, "--out", tmp_path / "out"]
    process = subprocess.run(
        [sys.executable, "-m", "sgg", "benchmark", "--models", "gated", "--costs", *options],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert process.stdout.count("| gated |") == 2 and "ms an image" in process.stdout, (
        process.stderr
    )
    assert not (tmp_path / "out/runs/gated-seed0/model.py").exists()


@pytest.mark.slow
def test_benchmark_scores_all_heads_on_all_tasks(cli, scenes, detector, tmp_path):
    options = ("--detector", detector.path, "--set", "*.steps=1", "--out", tmp_path)
    cli("benchmark", "--data", scenes, "--models", "all", *options)
    results = list(map(sgg.Result.load, (tmp_path / "results").iterdir()))
    models = set(list_model_names()) - set(DETECTOR_MODELS) | {"sgtr"}
    assert {(r.model, r.task) for r in results} == set(
        itertools.product(models, sgg.Task.of_graphs())
    )
    assert all(result.cost.ms_an_image > 0 for result in results)


def test_union_features_require_declared_need(train, mixed):
    entities = build_entities(train("motifs"), mixed[:1], sgg.Task.PREDCLS)
    with pytest.raises(sgg.InputError, match='Add "union" to `needs`'):
        _ = sgg.Pairs.all(entities).union


def test_logit_adjustment_and_reweighting_match_known_values():
    counts = torch.tensor([16.0, 1, 0])
    adjusted = adjust_probs(torch.tensor([[0.4, 0.1, 0.0], [0, 0, 0]]), counts, 0.5)
    torch.testing.assert_close(adjusted, torch.tensor([[0.25, 0.25, 0], [0, 0, 0]]))
    torch.testing.assert_close(
        compute_class_weights(counts, "inverse"), torch.tensor([2 / 17, 32 / 17, 0, 1])
    )
    recall_weighted = adjust_probs(
        torch.tensor([[0.3, 0.1]]), torch.tensor([90.0, 10]), 0, 2
    )  # 2 and 6
    torch.testing.assert_close(recall_weighted, torch.tensor([[0.2, 0.2]]))
    effective = compute_class_weights(torch.tensor([1e6, 1]), "effective")
    assert effective[1] / effective[0] == pytest.approx(1e4, rel=1e-2)


@pytest.mark.parametrize(
    ("train_settings", "eval_settings"),
    [
        ({}, {}),
        ({}, {"logit_adjustment": 1.0}),
        ({}, {"mean_recall_weight": 5.0}),
        ({"reweight": "inverse"}, {}),
        ({"resample": 1, "resample_drop": 1.5}, {}),
    ],
)
def test_debiasing_raises_rare_predicate_recall(tmp_path, train_settings, eval_settings):
    """The rare predicate is 30% of the relations of one label pair, and absent elsewhere."""
    rows = [([0, 1], n < 3) for n in range(10)] * 2 + [([1, 1], False)] * 40
    boxes = [[0, 0, 9, 9], [5, 5, 20, 20]]
    graphs = [
        sgg.SceneGraph(n, 30, 30, boxes, labels, [(0, 1, int(rare))])
        for n, (labels, rare) in enumerate(rows)
    ]
    data = sgg.Dataset(
        "d", sgg.Vocabulary("ab", ["frequent", "rare"]), {"train": sgg.Split.from_graphs(graphs)}
    )
    settings = {"hidden": 8, "lr": 0.03, "batch_size": 20} | train_settings
    sgg.train(GATED, data, tmp_path, settings=settings, device=CPU)
    result = sgg.load(tmp_path, settings=eval_settings).evaluate(data, "predcls", split="train")
    assert result.per_predicate["rare"].metrics["R@20"] == bool(train_settings or eval_settings)
    assert (result.variant or "").startswith(next(iter(train_settings | eval_settings), ""))
    assert bool(result.variant) == bool(train_settings or eval_settings)


@pytest.mark.parametrize("seed", range(3))
def test_vctree_builds_binary_maximum_spanning_tree(seed):
    torch.manual_seed(seed)
    scores = torch.rand(2, 7, 7)
    scores = (scores + scores.mT) / 2
    tree = build_spanning_tree(scores, torch.arange(7) < torch.tensor([[7], [4]]))
    for image, count in enumerate((7, 4)):
        order, links, matrix = (
            tree.order[image].tolist(),
            set(),
            scores[image, :count, :count].numpy(),
        )
        for node in range(count):
            child = int(tree.children[image, node, 0])
            while child < 7:
                links.add(frozenset((order[node], order[child])))
                assert child in tree.children[image, tree.parent[image, child]]
                child = int(tree.children[image, child, 1])
        assert links == set(
            map(frozenset, np.argwhere(minimum_spanning_tree(-matrix).toarray()).tolist())
        )
        assert order[0] == matrix.sum(1).argmax()


def test_prototype_losses_match_loop_reference():
    torch.manual_seed(0)
    embeddings, prototypes, labels = torch.randn(5, 3), torch.randn(13, 3), torch.randint(13, (5,))
    losses = compute_prototype_losses(embeddings, prototypes, torch.eye(13)[labels])
    margins = [7 - sorted((a - b).square().sum() for b in prototypes)[1] for a in prototypes]
    hinges = []
    for embedding, label in zip(embeddings, labels, strict=True):
        distances = [(embedding - prototype).square().sum().item() for prototype in prototypes]
        hinges.append(1 + distances.pop(label) - np.mean(sorted(distances)[:10]))
    assert losses["apart"] == pytest.approx(np.clip(margins, 0, None).mean(), rel=1e-4)
    assert losses["nearest"].value == pytest.approx(np.clip(hinges, 0, None).mean(), rel=1e-4)


def test_pair_graphs_match_known_edges():
    subjects, objects = torch.tensor([[0, 0, 1, 0]]), torch.tensor([[1, 2, 2, 1]])
    unions = torch.tensor(
        [[[0, 0, 0.4, 0.4], [0, 0, 0.5, 0.8], [0.15, 0.15, 0.2, 0.2], [0, 0, 0.4, 0.4]]]
    )
    edges = build_pair_graphs(subjects, objects, unions, torch.tensor([[True, True, True, False]]))[
        0
    ]
    neighbours = [graph[:3, :3].triu(1).nonzero().tolist() for graph in edges]
    assert neighbours == [[[0, 1]], [[1, 2]], [[0, 2]], [[0, 1]], [[0, 2]]]
    assert not edges[:, :3, 3].any()


def test_shared_endpoint_layer_matches_loop_reference(train, mixed):
    entities = build_entities(train("motifs"), mixed[:3], sgg.Task.PREDCLS)
    pairs, layer = sgg.Pairs.all(entities), SharedEndpointLayer(4)
    states = torch.randn(len(pairs), 4)
    normalized, in_image = layer.norm(states), pairs.image == 1
    logits = (15 * (layer.appeal(normalized) / 15).tanh()).unflatten(1, (2, 4))
    pooled, weights = torch.zeros(5, 2, 4), torch.zeros(len(pairs), 2, 4)
    for box, role in np.ndindex(5, 2):
        rows = in_image & ((pairs.subject, pairs.object)[role] == box)
        weights[rows, role] = logits[rows, role].softmax(0)
        pooled[box, role] = (weights[rows, role] * normalized[rows]).sum(0)
    roles = layer.box(torch.cat([pooled.flatten(1), pooled.mean((0, 1)).expand(5, 4)], 1))
    update = layer.own(normalized) + layer.standing(weights.flatten(1))
    update = update + roles[pairs.subject, :4] + roles[pairs.object, 4:]
    torch.testing.assert_close(
        layer(states, pairs)[in_image], (states + layer.out(update.relu()))[in_image]
    )


def test_tde_changes_predicate_scores_but_preserves_relatedness(data, detector, tmp_path):
    settings = {"tde": True, "hidden": 16, "epochs": 1}
    sgg.train("transformer", data, tmp_path, detector=detector.path, settings=settings)
    factual, debiased = (
        next(
            sgg.load(tmp_path, settings={"tde_strength": n}).predict_split(
                data.split("test"), "predcls"
            )
        )
        for n in (0, 1)
    )
    factual, debiased = (p.predicate_scores[np.lexsort(p.pairs.T)] for p in (factual, debiased))
    np.testing.assert_allclose(factual.sum(1), debiased.sum(1), rtol=1e-5)
    assert np.abs(factual - debiased).max() > 1e-3


def test_select_pairs_accepts_any_order(train, mixed, monkeypatch):
    run = train(GATED, max_pairs=4)
    entities, targets = build_inputs(run, mixed, "predcls")
    expected = run.model.losses(entities, targets)["predicate"].rows
    reversed_pairs = sgg.Pairs.all(entities)[torch.arange(64).flip(0)]
    monkeypatch.setattr(run.model.head, "select_pairs", lambda _: reversed_pairs)
    assert run.model.losses(entities, targets)["predicate"].rows == expected == 10


def test_code_digest_covers_helpers_and_constants(monkeypatch):
    monkeypatch.setattr(registry, "_decorated", {})
    code = EXAMPLE.read_text().replace("class Gated", '@sgg.register("custom")\nclass Gated')
    code = (
        code.replace("(s + o)", "join(s, o)") + "\nSCALE = 1\ndef join(s, o): return SCALE * s + o"
    )

    def compute_digest(text):
        exec(text, {"__name__": "notebook"})
        return find_model("custom").code_digest

    edits = (code, code, code.replace("= 1\n", "= 2\n"), code.replace("s + o", "s - o"))
    assert len(set(map(compute_digest, edits))) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [("def (", "SyntaxError"), ("import missing_module", "only installed packages")],
)
def test_model_file_import_error_is_reported(cli, tmp_path, line, message):
    (tmp_path / "custom.py").write_text(f"{EXAMPLE.read_text()}\n{line}")
    assert message in cli("check-head", tmp_path / "custom.py", fails=True).err
