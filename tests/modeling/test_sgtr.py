"""SGTR's assembling, matching and losses against loop references of their formulas."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import generalized_box_iou
from transformers import DetrConfig, TimmBackboneConfig

import sgg
from sgg.modeling.detectors.detr_base import build_network
from sgg.modeling.matcher import solve_assignments
from sgg.modeling.registry import find_model
from sgg.modeling.sgtr import assembling
from sgg.modeling.sgtr.assembling import (
    apply_triplet_nms,
    build_detected_nodes,
    build_matched_nodes,
    compute_correspondence,
    extract_triplets,
    select_endpoints,
    to_relations,
)
from sgg.modeling.sgtr.layers import Attention
from sgg.modeling.sgtr.losses import (
    LossConfig,
    Triplets,
    compute_matching_cost,
    compute_sgtr_losses,
    match_candidates,
    sample_pair_predicates,
    select_candidates,
)
from sgg.modeling.sgtr.network import PredicateNodes
from sgg.structures.boxes import from_cxcywh, get_centres, to_cxcywh
from sgg.structures.entities import Queries
from tests.baselines.inputs import build_predcls_entities
from tests.model_fixtures import CPU

QUERIES, NODES, TOP = 5, 6, 2
VG, OPEN_IMAGES = LossConfig(TOP), LossConfig(TOP, 1.0, 1.25, 0.0, 0.3)


def compute_giou(a, b):
    return generalized_box_iou(a[None], b[None]).item()


def make_random_boxes(*shape):
    return from_cxcywh(0.3 + 0.3 * torch.rand(*shape, 4))


def stack_rounds(*rounds):
    fields = {
        name: torch.stack([getattr(predicates, name) for predicates in rounds], -4)
        for name in ("centres", "label_logits", "boxes")
    }
    return replace(rounds[0], logits=torch.stack([r.logits for r in rounds]), **fields)


def compute_matches(cost, counts):
    """Return the rows of round, image, query and triplet for `cost` [L, M, R, K]."""
    counts = np.array(counts)
    images = torch.arange(len(counts)).repeat_interleave(torch.from_numpy(counts))
    costs, candidates = select_candidates(cost, Triplets(counts, images, *[None] * 4))
    return match_candidates(costs.numpy(), candidates.numpy(), counts, cost.shape[-1]).T.tolist()


@pytest.fixture
def inputs(mixed):
    torch.manual_seed(0)
    entities = build_predcls_entities(mixed[:2])
    queries = Queries(
        None, torch.randn(2, NODES, 5).softmax(-1)[..., :-1], make_random_boxes(2, NODES)
    )
    predicates = PredicateNodes(
        torch.randn(2, QUERIES, 3),
        torch.rand(2, 2, QUERIES, 2),
        torch.randn(2, 2, QUERIES, 5),
        make_random_boxes(2, 2, QUERIES),
    )
    return (
        predicates,
        build_detected_nodes(entities, queries),
        Triplets.from_targets(sgg.Truth.from_graphs(mixed[:2])),
    )


@pytest.mark.parametrize("as_released", [False, True])
def test_correspondence_matches_formula(inputs, as_released):
    predicates, nodes, _ = inputs
    matrix = compute_correspondence(predicates, nodes, as_released)
    for role, b, r, e in itertools.product(*map(range, matrix.shape)):
        target = predicates.label_logits[role, b, r].softmax(0)[:-1]
        similarity = torch.cosine_similarity(target, nodes.label_probs[b, e], 0)
        score = max(compute_giou(predicates.boxes[role, b, r], nodes.boxes[b, e]), 0)
        box = nodes.boxes[b, e] + as_released * torch.tensor([0, 0, 0.001, 0.001])
        offset = predicates.centres[role, b, r] * nodes.sizes[b] - get_centres(
            box * nodes.sizes[b].tile(2)
        )
        expected = similarity**0.6 * score * nodes.scores[b, e] ** 0.6 / (1 + offset.abs().sum())
        assert matrix[role, b, r, e] == pytest.approx(expected.item(), rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("focal", [True, False])
def test_assembling_pairs_kth_subject_with_kth_object(inputs, focal):
    predicates, nodes, _ = inputs
    logits = torch.randn(2, QUERIES, 3 + (not focal))
    predicates, nodes = (
        replace(predicates, logits=logits, focal=focal),
        replace(nodes, boxes_given=True),
    )
    matrix, expected = compute_correspondence(predicates, nodes), {}
    for b in range(2):
        if focal:
            candidates = [
                (logits[b, r, c].sigmoid(), r, c) for r in range(QUERIES) for c in range(3)
            ]
        else:
            candidates = [(*logits[b, r].softmax(0)[:3].max(0), r) for r in range(QUERIES)]
            candidates = [(p, r, int(c)) for p, c, r in candidates]
        for p, r, c in sorted(candidates, reverse=True)[:7]:
            endpoints = [
                sorted(range(NODES), key=lambda e, m=m: -m[e])[:TOP] for m in matrix[:, b, r]
            ]
            for s, o in zip(*endpoints, strict=True):
                if s != o:
                    expected[b, s, o, c] = max(p.item(), expected.get((b, s, o, c), 0))
    relations = to_relations(nodes, *extract_triplets(predicates, nodes, TOP, 7), 3)
    pairs, table = relations.pairs[relations.mask], relations.predicate_scores[relations.mask]
    rows = torch.stack([pairs.image, pairs.subject, pairs.object], 1).tolist()
    assert rows == sorted(map(list, {key[:3] for key in expected}))
    assert {
        (*rows[n], c): table[n, c].item() for n, c in table.nonzero().tolist()
    } == pytest.approx(expected)


def test_max_triplets_applies_to_each_image(inputs, monkeypatch):
    predicates, nodes, _ = inputs
    nodes.boxes_given = False
    *_, all_mask = extract_triplets(predicates, nodes, TOP, 15)
    monkeypatch.setattr(assembling, "MAX_TRIPLETS", 2)
    rows, probs, mask = extract_triplets(predicates, nodes, TOP, 15)
    relations = to_relations(nodes, rows, probs, mask, 3)
    for b in range(2):
        assert all_mask[b].sum() > 2
        assert torch.equal(mask[b].nonzero(), all_mask[b].nonzero()[:2])
        table = relations.predicate_scores[relations.mask & (relations.pairs.image == b)]
        assert sorted(table[table > 0]) == sorted(probs[b, mask[b]])


def test_as_released_drops_neighbours_and_graph_constraint(inputs, monkeypatch):
    """Misread as cxcywh, two small adjacent boxes become nearly the same large box."""
    predicates, nodes, _ = inputs
    nodes.pixel_boxes[:, :3] = torch.tensor([[80, 80, 81, 81], [81, 80, 82, 81], [0, 0, 9, 9]])
    nodes.boxes, nodes.boxes_given = nodes.pixel_boxes / 100, False
    endpoints = torch.tensor([[0, 0], [1, 2]])[:, None, None].expand(2, 2, QUERIES, 2)
    monkeypatch.setattr(assembling, "select_endpoints", lambda *_: (endpoints, None))
    corrected, released = (
        to_relations(nodes, *extract_triplets(predicates, nodes, 2, 15, flag), 3, flag)
        for flag in (False, True)
    )
    assert corrected.pairs.object[corrected.mask].tolist() == [1, 2, 1, 2]
    assert released.pairs.object[released.mask].tolist() == [2] * 6
    assert released.predicates[released.mask].sort().values.tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("config", "factors"), [(VG, (0.6, 1, 0.01)), (OPEN_IMAGES, (1, 1.25, 0))])
def test_matching_cost_matches_formula(inputs, config, factors):
    predicates, nodes, triplets = inputs
    cost, (endpoints, score) = (
        compute_matching_cost(stack_rounds(predicates), nodes, triplets, config),
        select_endpoints(predicates, nodes, TOP),
    )
    for g, b in enumerate(triplets.images):
        for r, k in itertools.product(range(QUERIES), range(TOP)):
            centre = label = l1 = overlaps = 0
            for role in range(2):
                e, box = endpoints[role, b, r, k], triplets.boxes[role, g]
                centre += (predicates.centres[role, b, r] - get_centres(box)).abs().sum()
                label += nodes.label_probs[b, e, triplets.labels[role, g]]
                l1 += (to_cxcywh(nodes.boxes[b, e]) - to_cxcywh(box)).abs().sum()
                overlaps += max(compute_giou(nodes.boxes[b, e], box), 0)
            expected = 32 ** -predicates.logits[b, r].softmax(0)[triplets.predicates[g]]
            expected += (
                factors[0] * centre + 0.5 * 32**-label + 0.6 * l1 / 2 + factors[1] * 32**-overlaps
            )
            expected += factors[2] * (1 - score[:, b, r, k].sum() / 2)
            assert cost[0, g, r, k] == pytest.approx(expected.item(), rel=1e-5)


def test_query_with_two_matches_keeps_cheaper():
    cost = torch.full((1, 3, 2, 2), 9.0)
    cost[0, 0, 0, 0], cost[0, 1, 0, 1], cost[0, 2, 1, 0] = 2, 1, 3
    assert compute_matches(cost, [3]) == [[0, 0, 0, 1], [0, 0, 1, 2]]


@pytest.mark.parametrize("max_candidates", [4, 9, 4096])
def test_selected_candidates_give_dense_assignment(monkeypatch, max_candidates):
    monkeypatch.setattr("sgg.modeling.sgtr.losses.MAX_CANDIDATES", max_candidates)
    torch.manual_seed(0)
    counts, expected = [7, 0, 1, 3], []
    cost = torch.rand(3, 11, 8, 3) + 2 * torch.rand(3, 1, 8, 3)  # triplets compete for candidates
    for layer, image in itertools.product(range(3), (0, 2, 3)):
        start, matched = sum(counts[:image]), {}
        block = cost[layer, start : start + counts[image]].flatten(1).numpy()
        shortlist = block.min(0).argsort()[:max_candidates]
        rows, columns = linear_sum_assignment(block[:, shortlist])
        for row, column in sorted(zip(rows, shortlist[columns], strict=True), key=block.item):
            matched.setdefault(column // 3, start + row)
        expected += [[layer, image, *match] for match in matched.items()]
    assert sorted(compute_matches(cost, counts)) == sorted(expected)


def test_assignment_accepts_non_finite_costs():
    assert solve_assignments(np.full((1, 2, 3), np.nan), np.array([2])).shape == (4, 2)
    assert compute_matches(torch.full((1, 2, 3, 1), torch.nan), [2]) != []


@pytest.mark.parametrize("focal", [True, False])
def test_batch_without_triplets_has_only_background_losses(inputs, mixed, focal):
    predicates, nodes, _ = inputs
    targets = sgg.Truth.from_graphs(mixed[:2])
    targets.relation_array, targets.ignored_array = np.zeros((0, 4), int), np.zeros(0, bool)
    losses = compute_sgtr_losses(stack_rounds(replace(predicates, focal=focal)), nodes, targets, VG)
    assert [name for name, term in losses.items() if term.value] == ["predicate/1", "label/1"]


def test_rounds_are_matched_independently(inputs, mixed):
    first, nodes, _ = inputs
    second = replace(first, centres=first.centres.flip(2), boxes=first.boxes.flip(0))
    stacked, *separate = (
        compute_sgtr_losses(stack_rounds(*rounds), nodes, sgg.Truth.from_graphs(mixed[:2]), VG)
        for rounds in [(first, second), (first, first), (second, second)]
    )
    for name, term in stacked.items():
        torch.testing.assert_close(term.value, separate[int(name[-1]) - 1][name].value)


@pytest.mark.parametrize("memory_indices", [None, (0, 0), (0, 1)])
def test_attention_matches_multihead_attention(memory_indices):
    torch.manual_seed(0)
    block, (states, positions, *sources) = Attention(8, 2, 0.5).eval(), torch.randn(4, 2, 5, 8)
    torch.nn.init.normal_(block.attention.in_proj_bias)
    memory = memory_indices and tuple(sources[index] for index in memory_indices)
    bias, normalized = torch.zeros(2, 5), block.norm(states)
    bias[0, 3:], queries = -torch.inf, normalized + positions
    expected = states + block.attention(queries, *memory or (queries, normalized), bias)[0]
    torch.testing.assert_close(block(states, positions, memory, bias[:, None, None]), expected)


@pytest.mark.parametrize("focal", [True, False])
def test_losses_match_loop_reference(inputs, mixed, focal):
    predicates, nodes, _ = inputs
    predicates = replace(predicates, logits=torch.randn(2, QUERIES, 3 + (not focal)), focal=focal)
    ignored = [np.array([False]), np.array([True, False, True, False])]
    targets, config = sgg.Truth.from_graphs(mixed[:2], (), ignored), VG if focal else OPEN_IMAGES
    triplets = Triplets.from_targets(targets)
    cost = compute_matching_cost(stack_rounds(predicates), nodes, triplets, config)
    matched = {(b, r): g for _, b, r, g in compute_matches(cost, triplets.counts)}
    assert any(triplets.ignored[g] for g in matched.values())

    sums, predicate_weight, label_weight = Counter(), 0, 0
    for b, r in itertools.product(range(2), range(QUERIES)):
        g, logits = matched.get((b, r)), predicates.logits[b, r]
        target = 3 if g is None else triplets.predicates[g]
        if g is None or not triplets.ignored[g]:
            predicate_weight += (weight := 0.08 if g is None else 1)
            sums["softmax"] -= 0 if focal else weight * logits.log_softmax(0)[target]
            for c, p in enumerate(logits[:3].sigmoid().tolist()):
                p, alpha = (p, 0.25) if c == target else (1 - p, 0.75)
                sums["focal"] -= alpha * (1 - p) ** 2 * math.log(p)
        label_weight += (weight := 0.1 if g is None else 1)
        for role in range(2):
            label = 4 if g is None else triplets.labels[role, g]
            sums["label"] -= weight * predicates.label_logits[role, b, r].log_softmax(0)[label]
            if g is not None:
                box, predicted_box = triplets.boxes[role, g], predicates.boxes[role, b, r]
                sums["centres"] += (predicates.centres[role, b, r] - get_centres(box)).abs().sum()
                sums["l1"] += (to_cxcywh(predicted_box) - to_cxcywh(box)).abs().sum()
                sums["giou"] += 1 - compute_giou(predicted_box, box)
    last = {
        "predicate": sums["focal"] * (QUERIES / 3) / 5
        if focal
        else sums["softmax"] / predicate_weight,
        "centres": sums["centres"] / 5,
        "label": 0.3 * sums["label"] / label_weight,
        **{name: (0.5 if focal else 0.3) * sums[name] / 5 for name in ("l1", "giou")},
    }
    expected = {f"{name}/2": float(value) for name, value in last.items()}
    expected |= {
        f"{n}/1": float(v) * (1 if focal and n == "predicate" else 0.5) for n, v in last.items()
    }
    losses = compute_sgtr_losses(stack_rounds(predicates, predicates), nodes, targets, config)
    assert {name: term.value.item() for name, term in losses.items()} == pytest.approx(
        expected, 1e-4
    )


def test_paper_model_has_released_parameter_count():
    vocabulary = sgg.Vocabulary(map(str, range(150)), map(str, range(50)))
    backbone = TimmBackboneConfig(backbone="resnet101", out_indices=[1, 2, 3, 4])
    entry = find_model("sgtr")
    with torch.device("meta"):
        detr = build_network(vocabulary, DetrConfig(backbone_config=backbone).to_diff_dict())
        sgtr = entry.build_model(
            sgg.HeadSpec(vocabulary, map_dim=256), entry.resolve_settings("paper")
        )
    millions = sum(p.numel() for module in (detr, sgtr) for p in module.parameters()) / 1e6
    assert millions == pytest.approx(96.0 - 0.66, abs=0.05)


@pytest.mark.parametrize(
    ("part", "changes"),
    [("heads", "bbox_predictor"), ("transformer", "bbox_predictor decoder encoder")],
)
def test_joint_training_updates_only_selected_part(train, detector, data, part, changes):
    run = train("sgtr", trains_detector=part, predicate_loss="softmax", resample=0.9, flip=True)
    before, after = (d.network.state_dict() for d in (detector.get_detector(CPU), run.detector))
    updated = " ".join(name for name in before if not before[name].equal(after[name]))
    assert [p for p in ("backbone", "bbox_predictor", "decoder.", "encoder.") if p in updated] == [
        p + "." * p.endswith("coder") for p in changes.split()
    ]
    assert run.info.detector.fingerprint != detector.detector_info.fingerprint
    assert run.evaluate(data, "sgdet") == sgg.load(run.path, cache=False).evaluate(data, "sgdet")


def test_as_released_is_labelled_evaluation_option(cli, train, scenes):
    command = ("eval", train("sgtr").path, "--data", scenes, "--task", "sgdet", "--set")
    assert "sgtr (as released)" in cli(*command, "as_released=true", "--protocol", "sgb").out
    assert "cannot change after training" in cli(*command, "rounds=1", fails=True).err


@pytest.mark.parametrize("step_count", [1, assembling.NMS_STEPS])
def test_triplet_nms_matches_greedy_reference(monkeypatch, step_count):
    monkeypatch.setattr(assembling, "NMS_STEPS", step_count)
    torch.manual_seed(0)
    boxes = make_random_boxes(2, 2).repeat(1, 6, 1) + 0.04 * torch.rand(2, 12, 4)
    labels, scores, probs = torch.zeros(2, 12), torch.rand(2, 12), torch.rand(2, 200)
    rows = torch.cat([torch.randint(12, (2, 200, 2)), torch.randint(2, (2, 200, 1))], -1)
    mask = torch.rand(2, 200) < 0.8
    order, survivors = apply_triplet_nms(rows, probs, mask, boxes, labels, scores)
    for b in range(2):
        box_scores = scores[b, rows[b, :, 0]] * scores[b, rows[b, :, 1]]
        overlaps, selected = generalized_box_iou(boxes[b], boxes[b]), []
        priority, triplets = probs[b] * box_scores**2, rows[b].tolist()
        for t in (probs[b] * box_scores).argsort(descending=True).tolist():
            s, o, p = triplets[t]
            is_duplicate = any(
                triplets[k][2] == p
                and min(overlaps[triplets[k][0], s], overlaps[triplets[k][1], o]) > 0.8
                and priority[k] > priority[t]
                for k in selected
            )
            if mask[b, t] and overlaps[s, o] < 0.95 and not is_duplicate:
                selected.append(t)
        assert 5 < len(selected) < 150
        assert order[b, survivors[b]].tolist() == selected


def test_matched_rule_takes_labels_from_nearest_queries(mixed):
    entities = build_predcls_entities(mixed[:1])
    boxes = torch.cat([torch.zeros(1, 1, 4), entities.boxes.flip(1)], 1)
    queries = Queries(None, torch.eye(4)[None, :3] * 0.5, boxes)
    assert build_matched_nodes(entities, queries).scores.tolist() == [[1, 1]]
    entities.labels_given = False
    nodes = build_matched_nodes(entities, queries)
    assert (nodes.labels.tolist(), nodes.scores.tolist()) == ([[2, 1]], [[0.5, 0.5]])
    assert torch.equal(nodes.pixel_boxes, entities.pixel_boxes)


def test_release_chooses_between_matches_by_query_costs():
    cost = torch.full((1, 3, 2, 2), 9.0)
    cost[0, 0, 1, 0], cost[0, 1, 1, 1], cost[0, 2, 0, 0], cost[0, 0, 0, 1] = 2, 1, 3, 8
    triplets = Triplets(np.array([3]), torch.zeros(3, dtype=torch.long), *[None] * 4)
    costs, candidates = (part.numpy() for part in select_candidates(cost, triplets))
    matches = match_candidates(costs, candidates, triplets.counts, 2, cost.flatten(2).numpy())
    assert matches[2:].T.tolist() == [[0, 2], [1, 0]]


def test_one_predicate_is_sampled_for_each_pair_independently_of_batch(mixed):
    graph, samples = mixed[1].replace(relations=[(0, 1, 0), (0, 1, 2), (1, 0, 1)]), set()
    for seed in range(8):
        single, batched = (
            sample_pair_predicates(sgg.Truth.from_graphs(graphs, seeds)).relation_array[:, 1:]
            for graphs, seeds in [([graph], [seed]), ([mixed[2], mixed[0], graph], [0, 1, seed])]
        )
        assert single.tolist() == batched[1:].tolist()
        samples.add(tuple(single[:, 2]))
    assert samples == {(0, 1), (2, 1)}
