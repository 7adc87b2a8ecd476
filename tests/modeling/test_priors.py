"""FREQ, the frequency bias and the pairwise model's targets."""

import itertools
import json

import numpy as np
import pytest
import torch

import sgg
from sgg.baselines.freq import Freq, FreqOverlap
from sgg.modeling.pairwise.bias import FrequencyBias
from sgg.modeling.pairwise.sampling import limit_pairs
from sgg.modeling.pairwise.targets import compute_pair_targets, match_entities
from tests.baselines.inputs import build_predcls_entities

VOCABULARY = sgg.Vocabulary(["man", "hat"], ["wears", "near"])
MAN, HAT = WEARS, NEAR = 0, 1
BOXES = [[0, 0, 10, 10], [10.5, 0, 20, 10], [50, 50, 60, 60]]  # the first two touch by the +1 rule
GRAPHS = [
    sgg.SceneGraph("a", 99, 99, BOXES, [MAN, HAT, HAT], [(0, 1, WEARS)] * 2 + [(0, 2, NEAR)]),
    sgg.SceneGraph("b", 99, 99, BOXES[1:], [MAN, HAT], [(0, 1, NEAR)]),
]


def predict_scores(cls, graph):
    model = cls(sgg.HeadSpec(VOCABULARY))
    model.prepare(sgg.Split.from_graphs(GRAPHS), None)
    relations = model.predict(build_predcls_entities([graph], 2))
    selected, scores = relations.pairs[relations.mask], relations.predicate_scores[relations.mask]
    pairs = zip(selected.subject.tolist(), selected.object.tolist(), strict=True)
    return dict(zip(pairs, scores.tolist(), strict=True))


def test_freq_matches_known_values():
    # man-hat: 2 wears, 2 near, 3 candidate pairs, and 1. Pairs with no count are dropped.
    assert predict_scores(Freq, GRAPHS[0]) == {(0, 1): [2 / 8, 2 / 8], (0, 2): [2 / 8, 2 / 8]}


def test_freq_overlap_matches_known_values():
    # Only image a's touching pair counts: 2 wears, 1 candidate, and 1.
    assert predict_scores(FreqOverlap, GRAPHS[0]) == {(0, 1): [2 / 4, 0]}
    assert predict_scores(FreqOverlap, GRAPHS[1]) == {(0, 1): [2 / 4, 0]}, "no overlap: all pairs"


def test_triplet_counts_match_loop_reference(data, monkeypatch):
    monkeypatch.setattr("sgg.modeling.priors.PAIR_CHUNK_SIZE", 40)
    expected = np.zeros((4, 4, 4))
    for graph in data.split("train"):
        for subject, object, predicate in graph.relations:
            expected[graph.labels[subject], graph.labels[object], predicate] += 1
        for subject, object in itertools.permutations(graph.labels, 2):
            expected[subject, object, -1] += 1
    assert (sgg.count_triplets(data.split("train"), data.vocabulary).numpy() == expected).all()


def test_training_bias_excludes_current_image(data):
    graphs = list(data.split("train"))
    entities, ground_truth = build_predcls_entities(graphs[:1]), sgg.Truth.from_graphs(graphs[:1])

    def compute_bias(train_graphs, targets):
        module = FrequencyBias(4, 3, smoothing=3)
        module.fit_counts(sgg.Split.from_graphs(train_graphs), data.vocabulary)
        return module(entities.labels, sgg.Pairs.all(entities), targets)

    expected = compute_bias(graphs[1:], None)
    torch.testing.assert_close(compute_bias(graphs, ground_truth), expected)
    assert (compute_bias(graphs, None) - expected).abs().max() > 0.5


def test_pair_targets_normalize_annotation_counts():
    graph = sgg.SceneGraph("a", 99, 99, BOXES[:2], [0, 1], [(0, 1, 0)] * 3 + [(0, 1, 1), (1, 1, 1)])
    entities, ground_truth = build_predcls_entities([graph], 2), sgg.Truth.from_graphs([graph])
    pairs = sgg.Pairs.all(entities)
    targets = compute_pair_targets(pairs, *match_entities(entities, ground_truth), ground_truth, 2)
    assert targets.tolist() == [[0.75, 0.25, 0], [0, 0, 1]]


def test_detections_match_overlapping_ground_truth():
    detected = sgg.SceneGraph("a", 99, 99, [[51, 50, 60, 60], [0, 0, 4, 10]], [HAT, MAN], [])
    entities = build_predcls_entities([detected], 2)
    entities.boxes_given = False
    gt_indices, is_matched = match_entities(entities, sgg.Truth.from_graphs(GRAPHS[:1]))
    assert (gt_indices[0, 0], is_matched.tolist()) == (2, [[True, False]])


def test_sampling_prefers_positive_pairs():
    entities, ground_truth = build_predcls_entities(GRAPHS, 2), sgg.Truth.from_graphs(GRAPHS)
    pairs = sgg.Pairs.all(entities)
    pairs.targets = compute_pair_targets(
        pairs, *match_entities(entities, ground_truth), ground_truth, 2
    )
    sampled = limit_pairs(pairs, 3, ground_truth)
    assert sampled.image.tolist() == [0, 0, 0, 1, 1]
    assert (sampled.targets[:, -1] == 0).sum() == 3


def test_frequency_baselines_reach_expected_vg150_recall(cli, shared, tmp_path):
    cli("data", "import", "vg150", shared / "data/vg150-h5", "--out", tmp_path / "vg.h5")
    models = {"freq": 0.6224, "freq-overlap": 0.6066}
    cli("benchmark", "--data", tmp_path / "vg.h5", "--models", ",".join(models), "--out", tmp_path)
    for model, expected in models.items():
        result = json.loads((tmp_path / f"results/{model}-predcls-seed0.json").read_text())
        assert result["metrics"]["R@50"] == pytest.approx(expected, abs=0.003)
