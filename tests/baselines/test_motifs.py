"""The components of Neural Motifs, against loop references of their formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import sgg
from sgg.baselines.motifs.head import Motifs
from sgg.baselines.motifs.highway import AlternatingLSTM
from sgg.baselines.motifs.inputs import compute_box_masks
from sgg.baselines.motifs.labels import LabelDecoder, apply_class_nms, apply_label_nms
from sgg.modeling.pairwise import sampling
from sgg.modeling.pairwise.bias import TrainedBias
from sgg.modeling.pairwise.targets import classify_pairs, compute_pair_targets, match_entities
from sgg.structures.boxes import from_cxcywh
from tests.baselines.inputs import build_predcls_entities


def test_alternating_lstm_matches_formula():
    torch.manual_seed(0)
    lstm, inputs = AlternatingLSTM(3, 4, 3, 0.0), torch.randn(2, 5, 3)
    actual = lstm(inputs, torch.arange(5) < torch.tensor([[5], [2]]))
    for image, length in enumerate((5, 2)):
        rows = list(inputs[image, :length])
        for depth, cell in enumerate(lstm.cells):
            h = c = torch.zeros(4)
            for step in range(length)[:: -1 if depth % 2 else 1]:
                a, b = cell.from_input(rows[step]).split(4), cell.from_state(h).split(4)
                i, f, o, r = ((a[block] + b[block]).sigmoid() for block in range(4))
                c = f * c + i * (a[4] + b[4]).tanh()
                rows[step] = h = r * o * c.tanh() + (1 - r) * a[5]
        torch.testing.assert_close(actual[image, :length], torch.stack(rows))
    assert lstm.cells[0].from_state.bias.tolist() == [0] * 4 + [1] * 4 + [0] * 12


@pytest.mark.parametrize(
    ("layer_count", "dropout", "length"), [(2, 0.0, 4), (3, 0.3, 3), (1, 0, 1)]
)
def test_alternating_lstm_gradients_match_finite_differences(layer_count, dropout, length):
    lstm = AlternatingLSTM(2, 2, layer_count, dropout).double()
    inputs = torch.randn(2, length, 2, dtype=torch.float64, requires_grad=True)
    mask = torch.arange(length) < torch.tensor([[length], [2]])

    def run_lstm(sequence, *_):  # `gradcheck` perturbs the parameters in place
        torch.manual_seed(0)
        return lstm(sequence, mask)

    assert torch.autograd.gradcheck(run_lstm, (inputs, *lstm.parameters()), fast_mode=True)


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize(
    "targets", [None, [[0, 2, 1, 1], [2, 2, 0, 1]], [[3, 0, 3, 1], [1, 3, 3, 2]]]
)
def test_label_decoder_matches_loop_reference(targets, has_gradients):
    torch.manual_seed(0)
    decoder, context, prior = LabelDecoder(3, 4, 2, 0.0), torch.randn(2, 4, 4), torch.randn(2, 4, 4)
    targets, cell = targets and torch.tensor(targets), decoder.cell
    with torch.set_grad_enabled(has_gradients):
        actual = decoder(context, prior, targets, targets is None or bool((targets == 3).any()))
    assert actual.requires_grad == has_gradients
    for image in range(2):
        h = c = torch.zeros(4)
        label = 3
        for step in range(4):
            inputs = torch.cat([context[image, step], decoder.previous.weight[label]])
            a, b = cell.from_input(inputs).split(4), cell.from_state(h).split(4)
            i, f, o, r = ((a[block] + b[block]).sigmoid() for block in range(4))
            c = f * c + i * (a[4] + b[4]).tanh()
            h = r * o * c.tanh() + (1 - r) * a[5]
            logits = prior[image, step] + decoder.out(h)
            torch.testing.assert_close(actual[image, step], logits)
            is_forced = targets is not None and targets[image, step] != 3
            label = targets[image, step] if is_forced else logits[:-1].argmax()


def test_dropout_mask_is_shared_across_sequence():
    dropped = (
        AlternatingLSTM(3, 64, 1, 0.5)(torch.randn(2, 6, 3), torch.ones(2, 6, dtype=bool)) == 0
    )
    assert (dropped == dropped[:, :1]).all() and not dropped[0].equal(dropped[1])


@pytest.mark.parametrize("seed", range(5))
def test_label_nms_matches_loop_reference(seed):
    torch.manual_seed(seed)
    probs, boxes = (
        (2 * torch.randn(2, 9, 4)).softmax(-1),
        from_cxcywh(0.3 + 0.3 * torch.rand(2, 9, 4, 4)),
    )
    actual = apply_label_nms(probs, boxes, torch.arange(9) < torch.tensor([[9], [4]]))
    for image, count in enumerate((9, 4)):
        remaining = {
            cell: probs[image][cell].item() for cell in itertools.product(range(count), range(4))
        }
        while remaining:
            box, label = max(remaining, key=remaining.get)
            assert actual[image, box] == label
            overlaps = box_iou(boxes[image, :, label], boxes[image, :, label])[box]
            remaining = {
                (b, c): 0 if c == label and overlaps[b] >= 0.3 else p
                for (b, c), p in remaining.items()
                if b != box
            }
    assert not actual[0].equal(probs[0].argmax(-1))


def test_class_nms_is_independent_of_batch():
    torch.manual_seed(0)
    probs, boxes = torch.randn(2, 9, 4).softmax(-1), from_cxcywh(0.3 + 0.3 * torch.rand(2, 9, 4, 4))
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    actual = apply_class_nms(probs, boxes, mask)
    for image, count in enumerate((9, 4)):
        expected = apply_class_nms(*(x[image, None, :count] for x in (probs, boxes, mask)))
        assert actual[image, :count].equal(expected[0])


def test_box_masks_encode_cell_coverage():
    subject, object = torch.tensor([[[10, 10, 11.5, 37]], [[12, 20.25, 37, 22]]]) / 100
    masks = compute_box_masks(subject, object)[0] + 0.5
    torch.testing.assert_close(masks[0, 5, :3], torch.tensor([1, 0.5, 0]), atol=1e-4, rtol=0)
    torch.testing.assert_close(masks[1, 9:13, 4], torch.tensor([0, 0.75, 1, 0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("variant", "order"), [("leftright", [2, 0, 1]), ("size", [1, 2, 0]), ("confidence", [0, 1, 2])]
)
def test_boxes_are_sorted_by_descending_key(variant, order):
    boxes = [[40, 0, 45, 5], [0, 0, 30, 30], [70, 0, 90, 20]]
    entities = build_predcls_entities([sgg.SceneGraph("a", 100, 100, boxes, [0, 1, 2], [])])
    head = Motifs(sgg.HeadSpec(sgg.Vocabulary("abcd", "x")), variant)
    assert head._sort_boxes(entities, torch.tensor([[0.9, 0.5, 0.1]])).indices[1].tolist() == [
        order
    ]


def test_trained_bias_initializes_from_overlapping_counts():
    boxes = [[0, 0, 9, 9], [5, 5, 20, 20], [50, 50, 60, 60]]
    graph = sgg.SceneGraph("a", 99, 99, boxes, [0, 1, 1], [(0, 1, 0), (0, 1, 0), (0, 2, 1)])
    bias = TrainedBias(2, 2)
    bias.fit_counts(sgg.Split.from_graphs([graph]), sgg.Vocabulary("ab", "xy"))
    torch.testing.assert_close(bias.table[0, 1].exp(), torch.tensor([0.5, 0, 0.5]) + 0.001)


def make_crowded_graph(count, relations):
    boxes = [[n, 0, n + 50, 50] for n in range(count)]
    return sgg.SceneGraph("a", 200, 200, boxes, [n % 4 for n in range(count)], relations)


def test_ground_truth_sampling_pools_limits_over_batch():
    graphs = [
        make_crowded_graph(30, [(a, b, 0) for a in range(15) for b in range(15, 30)]),
        make_crowded_graph(2, []),
    ]
    entities, targets = build_predcls_entities(graphs), sgg.Truth.from_graphs(graphs)
    pairs = sgg.Pairs.all(entities)
    pairs.targets = compute_pair_targets(pairs, *match_entities(entities, targets), targets, 1)
    is_positive, _ = classify_pairs(pairs, *match_entities(entities, targets), targets)
    sampled = sampling.sample_gt_pairs(pairs, is_positive, targets)
    assert (len(sampled), sampled.targets[:, 0].sum()) == (512, 128)


@pytest.mark.parametrize("step", [1, 2])  # all pairs are classified on the host
def test_pair_classification_matches_loop_reference(step):
    relations = [(2, 0, 0), (2, 0, 1), (0, 3, 0), (3, 1, 1), (1, 2, 0)]
    graphs = [make_crowded_graph(2, [(1, 0, 0)]), make_crowded_graph(1, [])]
    graphs.append(make_crowded_graph(4, relations))
    ignored = [np.array(flags, bool) for flags in ([0], [], [1, 0, 1, 0, 1])]
    entities, targets = build_predcls_entities(graphs), sgg.Truth.from_graphs(graphs, (), ignored)
    pairs = sgg.Pairs.all(entities).filter_rows(np.arange(14) % step == 0)
    is_positive, is_ignored = classify_pairs(pairs, *match_entities(entities, targets), targets)
    rows = torch.stack([pairs.image, pairs.subject, pairs.object], 1).tolist()
    assert is_positive.tolist() == [row in ([0, 1, 0], [2, 2, 0], [2, 3, 1]) for row in rows]
    assert is_ignored.tolist() == [row in ([2, 0, 3], [2, 1, 2]) for row in rows]
    assert pairs.filter_rows(is_positive).counts.tolist() == [int(step == 1), 0, 2]


def test_detected_pair_sampling_is_independent_of_batch():
    graphs = [
        make_crowded_graph(12, [(a, b, a % 2) for a in range(5) for b in range(5, 9)]),
        make_crowded_graph(0, []),
        make_crowded_graph(5, [(0, 4, 1), (1, 2, 0)]),
    ]

    def sample_rows(images):
        batch = [graphs[image] for image in images]
        entities = build_predcls_entities(batch)
        labels = entities.labels.where(entities.mask, 4)
        entities = replace(entities, boxes_given=False, target_labels=labels)
        pairs = sampling.sample_detected_pairs(entities, sgg.Truth.from_graphs(batch, images), 2)
        rows = torch.stack([pairs.subject, pairs.object, pairs.targets.argmax(1)], 1)
        assert (pairs.subject != pairs.object).all()
        assert pairs.image.tolist() == np.repeat(range(len(images)), pairs.counts).tolist()
        return [part.tolist() for part in rows.split(pairs.counts.tolist())]

    samples = sample_rows([0, 1, 2])
    assert samples == [sample_rows([image])[0] for image in range(3)]
    assert [sum(row[2] < 2 for row in rows) for rows in samples] == [16, 0, 2]
    assert list(map(len, samples)) == [16, 0, 19]  # only unmatched pairs are negatives


def test_detected_pairs_are_sampled_in_proportion_to_iou():
    man, hat = [0, 0, 100, 100], [50, 50, 150, 150]
    graph = sgg.SceneGraph("a", 400, 400, [man, hat], [0, 1], [(0, 1, 0)])
    boxes = [man, [0, 0, 100, 50], hat, [300, 300, 400, 400], [90, 90, 120, 120]]
    entities = build_predcls_entities([graph.replace(boxes=boxes, labels=[0] * 5, relations=[])])
    entities = replace(entities, boxes_given=False, target_labels=torch.tensor([[0, 0, 1, 4, 4]]))
    positives = []
    for seed in range(300):
        pairs = sampling.sample_detected_pairs(entities, sgg.Truth.from_graphs([graph], [seed]), 1)
        rows = torch.stack([pairs.subject, pairs.object, pairs.targets.argmax(1)], 1).tolist()
        assert sorted(rows[1:]) == [[0, 1, 1], [1, 0, 1], [2, 0, 1], [2, 1, 1]]
        positives.append(tuple(rows[0]))
    assert set(positives) == {(0, 2, 0), (1, 2, 0)} and 175 < positives.count((0, 2, 0)) < 225


def test_embeddings_initialize_from_glove(train, tmp_path):
    (tmp_path / "glove.2d.txt").write_text("\ufeffkite 1 2\r\nball 3 4\r\n")
    (tmp_path / "glove.3d.txt").write_text("cone 5 6 7\n")
    head = train(
        "motifs", glove=str(tmp_path), embedding=2, decoder_embedding=3, epochs=0
    ).model.head
    assert (
        head.label.weight[[3, 0]].tolist()
        == head.soft_label.weight[[3, 0]].tolist()
        == [[1, 2], [3, 4]]
    )
    assert head.decoder.previous.weight[2].tolist() == [5, 6, 7]
    sgg.start_from_glove(table := torch.zeros(1, 2), ["Kite_ball"], tmp_path / "glove.2d.txt")
    assert table.tolist() == [[2, 3]]
    with pytest.raises(sgg.InputError, match=r"glove\.2d\.txt, line 1: .* at least 64 numbers"):
        train("motifs", glove=str(tmp_path))
