"""The temporal model against enumeration, and as a detector."""

import itertools
import json
import re

import numpy as np
import pytest
import torch

import sgg
from sgg.modeling.sketch.temporal.network import Network, Probabilities
from sgg.modeling.sketch.temporal.strokes_level import StrokeLevel, compute_log_likelihood

C, S = 2, 2


def enumerate_paths(p, pen_lifts):
    """Yield every path's probability, and its symbol, class and state at each primitive."""

    def start_symbol(prob, symbol, class_probs):
        for c, s in np.ndindex(C, S):
            yield prob * class_probs[c] * p.entry[c, s], (symbol, c, s)

    def extend_path(prob, path, slot):
        symbol, c, s = current = path[-1]
        end, new_symbol = p.end[c, s], max(state[0] for state in path) + 1
        if len(path) > len(pen_lifts):
            yield from [] if slot else [(prob * end, path)]
            return
        continues = (1 - end) * (1 if slot else 1 - p.suspend[c])
        options = [(continues * p.transition[c, s, to], (symbol, c, to), slot) for to in range(S)]
        if pen_lifts[len(path) - 1] and slot:
            resumes, transitions = end * p.resume[slot[1]], p.transition[slot[1], slot[2]]
            options += [(resumes * transitions[to], (*slot[:2], to), None) for to in range(S)]
            starts = start_symbol(end - resumes, new_symbol, p.interrupter[slot[1]])
            options += [(*start, slot) for start in starts]
        elif pen_lifts[len(path) - 1]:
            options += [(*start, None) for start in start_symbol(end, new_symbol, p.next[c])]
            starts = start_symbol(1 - end - continues, new_symbol, p.interrupter[c])
            options += [(*start, current) for start in starts]
        for step, state, next_slot in options:
            yield from extend_path(prob * step, [*path, state], next_slot) if step > 1e-12 else ()

    for prob, state in start_symbol(1, 0, p.first):
        yield from extend_path(prob, [state], None)


@pytest.mark.parametrize("suspend", [(0, 0), (0.8, 0), (0.7, 0.6)])
@pytest.mark.parametrize("pen_lifts", [(), (1,), (1, 1, 1), (1, 0, 1), (0, 1, 1)])
def test_viterbi_and_forward_backward_equal_enumeration(suspend, pen_lifts):
    interspersed, pen_lifts = 0, np.array(pen_lifts, bool)
    for seed in range(6):
        rng = np.random.default_rng(seed)
        first, following, entry, transitions, interrupter = (
            rng.dirichlet([1, 1], n) for n in (None, C, C, (C, S), C)
        )
        p = Probabilities(
            first,
            following,
            entry,
            transitions,
            rng.uniform(0.1, 0.7, (C, S)),
            np.array(suspend),
            interrupter,
            rng.uniform(0.5, 0.9, C),
        )
        emissions = rng.normal(-500, 2, (len(pen_lifts) + 1, C, S))  # exp() of these underflows
        probs, paths = map(np.array, zip(*enumerate_paths(p, pen_lifts), strict=True))
        log_probs = np.log(probs) + emissions[
            range(len(emissions)), paths[..., 1], paths[..., 2]
        ].sum(1)

        symbols, classes, score = (network := Network(p)).find_best_path(emissions, pen_lifts)
        assert score == pytest.approx(log_probs.max(), abs=1e-9)
        assert (
            np.column_stack([symbols, classes]).tolist()
            == paths[log_probs.argmax(), :, :2].tolist()
        )
        posteriors, total = network.compute_posteriors(emissions, pen_lifts)
        assert total == pytest.approx(np.logaddexp.reduce(log_probs), abs=1e-9)
        np.testing.assert_allclose(
            posteriors[:, 1], np.exp(log_probs - total) @ paths[..., 1], atol=1e-9
        )
        interspersed += (np.diff(symbols) < 0).any()
    assert interspersed or not (all(suspend) and len(pen_lifts) == 3 and pen_lifts.all())


def test_em_increases_likelihood_and_recovers_states():
    torch.manual_seed(0)
    entry, transitions, emissions = torch.randn(2), torch.randn(2, 3), torch.randn(1, 3, 2)
    paths = [
        entry[a]
        + transitions[a, b]
        + transitions[b, c]
        + transitions[c, 2]
        + emissions[0, range(3), [a, b, c]].sum()
        for a, b, c in itertools.product(range(2), repeat=3)
    ]
    torch.testing.assert_close(
        compute_log_likelihood(entry, transitions, emissions)[0], torch.stack(paths).logsumexp(0)
    )

    symbols = [
        torch.tensor([-4.0] * n + [4.0])[:, None] + torch.randn(n + 1, 1) for n in [1, 5] * 60
    ]
    level = StrokeLevel(1, 3, 1, 1, min_variance=0.1)
    history = level.fit(0, symbols, 10)
    assert (np.diff(history) > -0.05).all() and history[-1] > history[0] + 50
    assert level.means[0, :2].flatten().tolist() == pytest.approx([-4, 4], abs=0.3)
    assert level.move[0, :2, -1].tolist() == pytest.approx([0, 1], abs=0.05)


@pytest.fixture(scope="module")
def benchmark(flowcharts, tmp_path_factory):
    from sgg.benchmark import Benchmark
    from sgg.data_prep.importers import import_dataset

    data, out = import_dataset("inkml", flowcharts), tmp_path_factory.mktemp("ink")
    settings = {"motifs.epochs": 1, "multigraph.epochs": 40, "*.batch_size": 4, "*.lr": 5e-3}
    return data, out, Benchmark(data, out, torch.device("cpu"), overrides=settings).run()


def test_default_models_run_all_tasks_on_ink(benchmark):
    data, _, results = benchmark
    assert data.counts == (20, 160, 140) and len(data.split("test")) == 4
    assert {(r.model, r.detector.split()[0]) for r in results if r.task == "sgdet"} == {
        (name, "temporal") for name in ("freq", "motifs", "multigraph")
    }
    assert [r.metrics["R@20"] for r in results if r.model == "multigraph"] == [1, 1, 1]


def test_unannotated_flowchart_is_exported_as_dot(cli, benchmark, flowcharts, tmp_path):
    data, out, _ = benchmark
    ground_truth, run = data.split("test")[0], out / "runs/multigraph-seed0"
    unannotated = re.sub(
        r"<annotationXML>.*?</annotationXML>|<traceGroup>.*</traceGroup>",
        "",
        ground_truth.image.read_text(),
    )
    (tmp_path / "unannotated.inkml").write_text(unannotated)
    (tmp_path / "empty.inkml").write_text("<ink/>")
    options = ("--out", tmp_path / "g.jsonl", "--dot", tmp_path / "dot", "--draw", tmp_path / "dot")
    assert "empty.inkml is empty" in cli("predict", run, tmp_path, *options).err
    record = json.loads((tmp_path / "g.jsonl").read_text())
    assert record["relations"] == sgg.load(run).predict(ground_truth.image).to_dict()["relations"]
    dot = (tmp_path / record["dot"]).read_text()
    assert len(record["objects"]) == 8 and dot.count("shape=") == dot.count('label="text ') == 3

    def is_downward(start, end):
        return record["objects"][int(start)]["box"][1] < record["objects"][int(end)]["box"][1]

    arrow, node, _ = next(
        row for row in ground_truth.relations if data.vocabulary.predicates[row[2]] == "enters"
    )
    expected = ground_truth.boxes[arrow, 1] < ground_truth.boxes[node, 1]
    assert [is_downward(*edge) for edge in re.findall(r"(\d+) -> (\d+)", dot)] == [expected] * 2
