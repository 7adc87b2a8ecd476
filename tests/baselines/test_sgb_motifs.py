"""Training and fast paths of Scene-Graph-Benchmark's Motifs heads."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import sgg
from sgg.baselines.sgb import features
from sgg.baselines.sgb.winograd import MIN_MAP_COUNT, select_convolution
from sgg.head_checks import LARGE, SMALL, VOCABULARY, HeadChecker
from sgg.modeling.pairwise.sampling import sample_sgb_pairs
from sgg.modeling.registry import find_model
from sgg.structures.losses import sum_losses
from tests.baselines.inputs import build_predcls_entities
from tests.model_fixtures import CPU

NAMES = ("sgb-motifs", "sgb-causal-motifs")
TINY = {"hidden": 32, "embedding": 16, "appearance": 32, "pair_width": 64, "union_channels": 8}


@torch.no_grad()
def test_winograd_convolution_equals_the_direct_one():
    conv, maps = torch.nn.Conv2d(64, 5, 3, padding=1), torch.randn(3, 64, 7, 7)
    convolve = select_convolution(conv, 7, MIN_MAP_COUNT)
    assert convolve is not conv
    torch.testing.assert_close(convolve(maps), conv(maps), atol=1e-4, rtol=0)


@torch.no_grad()
def test_shared_and_chunked_union_features_equal_those_of_single_pairs(monkeypatch):
    monkeypatch.setattr(features, "MAP_CHUNK_SIZE", 4)
    monkeypatch.setattr(features, "ROW_CHUNK_SIZE", 10)
    entities, box_counts = build_predcls_entities([LARGE, SMALL, LARGE], 12), []
    projection = torch.randn(3, 4, 6 * 49)

    def pool_regions(image_indices, boxes, size):
        box_counts.append(len(boxes))
        return (boxes[..., None] * projection[image_indices]).sum(1).view(-1, 6, size, size)

    pairs = sgg.Pairs.all(replace(entities, regions=pool_regions))
    union = features.UnionFeatures(sgg.HeadSpec(VOCABULARY, region_dim=6), 8, channels=4).eval()
    actual = union(pairs)
    assert sum(box_counts) <= len(pairs) // 2
    expected = torch.cat([union(pair) for pair in pairs.parts(1)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_sgb_sample_limits_positives_and_pairs_only_foreground_boxes():
    gt_boxes = np.array([[0, 0, 20, 20], [40, 0, 60, 20], [0, 70, 20, 90]], np.float32)
    graph = sgg.SceneGraph("image", 100, 100, gt_boxes, [0, 1, 2], [(0, 1, 1)])
    gt_indices = np.array([0, 0, 0, 1, 1, 2])
    boxes = np.vstack([gt_boxes[gt_indices] + np.arange(6)[:, None] / 4, [70, 70, 90, 90]])
    entities = build_predcls_entities([graph.replace(boxes=boxes, labels=[*gt_indices, 3])])
    entities.target_labels = torch.tensor([[*gt_indices, 4]])
    pairs = sample_sgb_pairs(entities, sgg.Truth.from_graphs([graph]), 2, 1024)
    ends = gt_indices[torch.stack([pairs.subject, pairs.object], 1).numpy()]
    is_related = (ends == [0, 1]).all(1)
    assert is_related.sum() == 4 and len(pairs) == 4 + 6 * 5 - 3 * 2
    assert pairs.targets.argmax(1).tolist() == np.where(is_related, 1, 2).tolist()
    pairs = sample_sgb_pairs(entities, sgg.Truth.from_graphs([graph]), 2, 8)
    assert pairs.targets.sum(0).tolist() == [0, 2, 6]


@pytest.mark.parametrize("name", NAMES)
def test_paper_form_trains_on_any_number_of_detections(name):
    entry = find_model(name)
    checker = HeadChecker(entry, entry.resolve_settings("paper", TINY), CPU)
    checker._check_construction()
    for checker.detector.max_detections in (0, 1, 40):
        entities, batch = checker._load_inputs([LARGE, SMALL.replace(relations=[])], sgg.Task.SGDET)
        losses = checker.model.train().losses(entities, batch.targets)
        (loss := sum_losses(losses)).backward()
        assert loss.isfinite()
    term_names = {"context", "visual", "frequency"} if name == "sgb-causal-motifs" else set()
    assert losses.keys() == {"predicate", "label", *term_names}


def test_tde_is_independent_of_the_batch():
    entry = find_model("sgb-causal-motifs")
    checker = HeadChecker(entry, entry.resolve_settings("quick", {"tde": True}), CPU)
    checker._check_construction()
    checker._check_gradients()
    assert checker.model.head.mean_pair_boxes.mean.any()
    checker._check_batch_independence()
    checker._check_degenerate_images()


@pytest.mark.parametrize("name", NAMES)
def test_quick_preset_overfits_eight_images_without_a_detector(name):
    rng, graphs = np.random.default_rng(0), []
    for index in range(8):
        boxes = np.sort(rng.random((4, 2, 2)), 1).reshape(-1, 4) * 100
        relations = [(box, box + 1, rng.integers(4)) for box in range(3)]
        graphs.append(
            sgg.SceneGraph(str(index), 100, 100, boxes, rng.integers(2, size=4), relations)
        )
    torch.manual_seed(0)
    entry = find_model(name)
    model = entry.build_model(sgg.HeadSpec(VOCABULARY), entry.resolve_settings("quick"))
    entities, truth = build_predcls_entities(graphs, 12), sgg.Truth.from_graphs(graphs)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        optimizer.zero_grad()
        sum_losses(model.losses(entities, truth)).backward()
        optimizer.step()
    relations = model.eval().predict(entities)
    pairs, (scores, predicates) = relations.pairs, relations.predicate_scores.max(1)
    triplets = torch.stack([pairs.image, pairs.subject, pairs.object, predicates], 1)[scores > 0.5]
    expected = set(map(tuple, truth.relations.tolist()))
    assert len(set(map(tuple, triplets.tolist())) & expected) >= 0.8 * len(expected)
