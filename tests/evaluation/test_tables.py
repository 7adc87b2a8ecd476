"""`sgg table`: layout, seeds, published rows and the calibration of its statistics."""

import csv
import shutil
import subprocess

import numpy as np
import pytest
from scipy import stats

import sgg
from sgg.evaluation.published import VG150_GROUP_BY_PREDICATE, load_published_results
from sgg.evaluation.result import PerImage, PerPredicate
from sgg.evaluation.tables import bootstrap
from sgg.evaluation.tables.comparison import Comparison
from sgg.evaluation.tables.table import TableFormat
from tests.evaluation.test_reference import VOCABULARY, make_random_image

SPECIAL_NAME = "=a&b_%|<b> 托盘 [é]"


def create_result(recalls=(0.2, 0.3, 0.4), task="sgdet", **fields):
    metrics = {
        f"{n}@{k}": r / divisor
        for n, divisor in (("R", 1), ("mR", 2))
        for k, r in zip((20, 50, 100), recalls, strict=True)
    }
    fields = {"model": "m", "protocol": "standard", "images": 1} | fields
    return sgg.Result(metrics=metrics, task=sgg.Task(task), **fields)


@pytest.fixture
def render_table(cli, tmp_path):
    def run_command(results, *options, **expected):
        for index, result in enumerate(results):
            result.save(tmp_path / f"{index}.json")
        output = cli(
            "table", *(tmp_path / f"{n}.json" for n in range(len(results))), *options, **expected
        )
        return output.out or output.err

    return run_command


def parse_csv(text):
    return {row["Model"]: row for row in csv.DictReader(text.splitlines())}


def test_layout_has_tasks_by_k_and_motifs_paper_mean(render_table):
    published = {
        "sgdet": (21.4, 27.2, 30.3),
        "sgcls": (32.9, 35.8, 36.5),
        "predcls": (58.5, 65.2, 67.1),
    }
    results = [create_result(np.divide(r, 100).tolist(), task) for task, r in published.items()]
    results.append(create_result(model="other", task="predcls", given_box_rule="matched"))
    rows = parse_csv(render_table(results, "--format", "csv"))
    assert (rows["m"]["SGCls R@50"], rows["m"]["Mean R"], rows["m"]["Mean mR"]) == (
        "35.80",
        "43.68",
        "21.84",
    )
    assert (rows["other"]["SGDet R@50"], rows["other"]["Mean R"]) == ("", "")
    assert "By the rule “matched”" in rows["other"]["Notes"]
    lines = render_table(results, "--format", "terminal", "--digits", "1").splitlines()
    assert lines[2].replace("─", "").split() == ["SGDet", "SGCls", "PredCls", "Mean"]
    assert lines[6].split() == ["other", "20.0†", "30.0†", "40.0†", "n/a"]


def test_only_seeds_of_one_config_are_averaged(render_table):
    seeds = [
        create_result((r, r, r), seed=n, recipe_fingerprint="a")
        for n, r in enumerate((0.1, 0.2, 0.6))
    ]
    others = [
        create_result(seed=3, recipe_fingerprint="b"),
        create_result(seed=0, variant="reweight=inverse"),
    ]
    results = [
        *seeds,
        seeds[0],
        *others,
        create_result(model="file"),
        create_result((0, 0, 0), model="file"),
    ]
    rows = parse_csv(render_table(results, "--format", "csv"))
    assert list(rows) == ["m", "m #2", "m (reweight=inverse)", "file", "file #2"]
    assert (rows["m"]["SGDet R@50"], rows["m"]["SGDet R@50 sd"]) == ("30.00", "26.46")
    assert "| 30.00 ± 26.46 |" in render_table(results)


def test_row_joins_tasks_of_different_configs_only_if_unambiguous(render_table):
    standalone, first, second = (
        create_result(task="predcls", recipe_fingerprint="a", cross_task_fingerprint="x"),
        create_result(recipe_fingerprint="b", cross_task_fingerprint="x"),
        create_result(task="predcls", recipe_fingerprint="b", cross_task_fingerprint="x"),
    )
    assert list(parse_csv(render_table([standalone, first], "--format", "csv"))) == ["m"]
    rows = parse_csv(render_table([standalone, first, second], "--format", "csv"))
    assert (rows["m"]["Mean R"], rows["m #2"]["Mean R"]) == ("", "35.00")


def get_row_names(*results):
    return [row.name for row in Comparison(results).rows]


@pytest.mark.parametrize("cross_task", [(None, None), ("x", None), ("x", "y")])
def test_tasks_of_different_configs_are_separate_rows(cross_task):
    first = create_result(
        task="predcls", recipe_fingerprint="a", cross_task_fingerprint=cross_task[0]
    )
    second = create_result(recipe_fingerprint="b", cross_task_fingerprint=cross_task[1])
    assert get_row_names(first, second) == ["m", "m #2"]


@pytest.mark.parametrize("task", ["sgdet", "sgcls"])
def test_seeds_need_equal_detectors_unless_the_fingerprint_covers_the_lineage(task):
    def create_seeds(*detectors, **fields):
        return [
            create_result(
                task=seed_task, seed=seed, detector=detector, recipe_fingerprint="a", **fields
            )
            for seed, (seed_task, detector) in enumerate(
                zip(("sgdet", task), detectors, strict=True)
            )
        ]

    assert get_row_names(*create_seeds("detr 1", "detr 1")) == ["m"]
    assert get_row_names(*create_seeds("detr 1", "detr 2")) == ["m", "m #2"]
    assert get_row_names(*create_seeds("detr 1", "detr 2", cross_task_fingerprint="x")) == ["m"]


def test_runs_without_a_recipe_fingerprint_are_not_averaged():
    results = [create_result(seed=seed, run_fingerprint=str(seed)) for seed in (0, 1)]
    assert get_row_names(*results) == ["m", "m #2"]


def test_results_on_different_image_files_are_rejected(render_table):
    first, second = (create_result(seed=n, photos_fingerprint=name) for n, name in enumerate("ab"))
    assert "different image files (a; b)" in render_table([first, second], fails=True)
    assert get_row_names(first, create_result(model="reads no image")) == ["m", "reads no image"]


def test_equally_named_prediction_files_are_separate_rows(cli, scenes, tmp_path):
    data = sgg.open_dataset(scenes)
    graph = data.split("test")[0]
    scores = np.full((1, len(data.vocabulary.predicates)), 0.1)
    prediction = sgg.Prediction(
        id=graph.id, boxes=graph.boxes, labels=graph.labels, pairs=[[0, 1]], predicate_scores=scores
    )

    def score_files(files, *options):
        for file, task in zip(files, ("predcls", "sgcls"), strict=True):
            sgg.write_predictions(tmp_path / file, [prediction], data.vocabulary)
            arguments = ("--data", scenes, "--task", task, "--json", tmp_path / f"{task}.json")
            cli("score", tmp_path / file, *arguments, *options)
        return parse_csv(cli("table", tmp_path, "--format", "csv").out)

    files = ["motifs/test/predictions.jsonl", "vctree/test/predictions.jsonl"]
    rows = score_files(files)
    assert list(rows) == ["motifs/test/predictions", "vctree/test/predictions"]
    assert "#" not in rows["motifs/test/predictions"]["Notes"]
    assert str(tmp_path) not in (tmp_path / "sgcls.json").read_text()
    assert list(score_files(files, "--model", "predictions")) == ["predictions"]
    assert list(score_files(files[:1] * 2)) == ["predictions"]
    assert list(score_files(["p.jsonl", "p.h5"])) == ["p.jsonl", "p.h5"]


@pytest.mark.parametrize("tasks", [["predcls"], ["predcls", "sgdet"]])
def test_published_rows_without_values_are_omitted(tasks):
    predicates = dict.fromkeys(VG150_GROUP_BY_PREDICATE, PerPredicate(1, None, {}))
    results = [create_result(task=task, per_predicate=predicates) for task in tasks]
    comparison = Comparison(results, quoted=load_published_results(["all"]))
    for table in comparison.build_tables():
        assert len(table.rows) > 2 and all(any(row[1:]) for row in table.rows)
    rows = parse_csv(comparison.render(TableFormat.CSV))
    assert ("BGNN (quoted)" in rows) == ("sgdet" in tasks)
    assert ("No published value" in comparison.render()) == ("sgdet" not in tasks)


def test_published_rows_are_marked_and_require_vg150_predicates(render_table):
    predicates = dict.fromkeys(VG150_GROUP_BY_PREDICATE, PerPredicate(1, None, {}))
    results = [create_result(per_predicate=predicates)]
    for format in ("terminal", "markdown", "latex", "csv"):
        lines = render_table(results, "--published", "motifs,EGTR", "--format", format).splitlines()
        assert "EGTR (quoted)" in next(line for line in lines if "30.20" in line)
    assert "other predicates" in render_table([create_result()], "--published", "all", fails=True)
    assert "No published result for 'unknown'" in render_table(
        results, "--published", "unknown", fails=True
    )


def test_incomparable_results_are_rejected_or_footnoted(render_table):
    for field, aspect in (
        ("protocol", "protocols"),
        ("split", "splits"),
        ("dataset_fingerprint", "datasets"),
    ):
        assert f"different {aspect}" in render_table(
            [create_result(), create_result(**{field: "sgb"})], fails=True
        )
    results = [
        create_result(zero_shot=name, detector=name, model=name, caveats=["A caveat."])
        for name in "ab"
    ]
    assert "do not all share one detector" in render_table(results) and "A caveat." in render_table(
        results
    )
    assert "(a for a; b for b)" in parse_csv(render_table(results, "--format", "csv"))["b"]["Notes"]
    assert "definitions of zR (a; b)" in render_table(results, "--metrics", "zR", fails=True)
    assert "Did you mean 'a'" in render_table(results, "--baseline", "A", fails=True)


def test_model_names_are_escaped_in_every_format(render_table):
    results = [create_result(model=SPECIAL_NAME)]
    assert list(parse_csv(render_table(results, "--format", "csv"))) == [f"'{SPECIAL_NAME}"]
    assert r"=a\&b\_\%\textbar{}\textless{}b\textgreater{}" in render_table(
        results, "--format", "latex"
    )
    assert r"| =a\&b\_%\|\<b\> 托盘 [é] | " in render_table(results)
    assert r"[x\](y)" in render_table([create_result(model="[x](y)")])


def score_random_images(protocol, shift, **fields):
    rng, evaluator = np.random.default_rng(0), sgg.Evaluator(VOCABULARY, "sgdet", protocol)
    for id in range(60):
        ground_truth, prediction = make_random_image(rng, id, "sgdet", 40)
        evaluator.update(ground_truth, prediction if (id + shift) % 5 else None)
    result = evaluator.compute()
    for name, value in fields.items():
        setattr(result, name, value)
    return result


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_without_overfull_boxes(render_table, tmp_path):
    results = [
        score_random_images(
            "standard", seed, model=model, seed=seed, task=task, given_box_rule=rule
        )
        for model, rule in (("motifs", None), (SPECIAL_NAME, "matched"), ("*", None), ("[x]", None))
        for task in sgg.Task.of_graphs()
        for seed in (0, 1)
    ]
    body = render_table(
        results, "--format", "latex", "--intervals", "--baseline", "motifs", "--digits", "1"
    )
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    assert body.count("By the rule") == 2
    (tmp_path / "t.tex").write_text(rf"{start}\begin{{document}}{body}\end{{document}}", "utf-8")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0 and b"Overfull" not in process.stdout, process.stdout


@pytest.mark.parametrize("protocol", ["standard", "sgb", "vrd", "sgbench", "open-images"])
def test_bootstrap_intervals_contain_evaluator_metrics(protocol):
    results = [score_random_images(protocol, seed, model=str(seed)) for seed in (0, 1)]
    comparison = Comparison(results, ["R", "mR", "F@50", "ng-R@20", "phr-R@20"], intervals=True)
    for (_, column), cell in comparison.statistics.items():
        is_cross_protocol = protocol == "open-images" and column.key.startswith(("mR", "F"))
        if column.key == "phr-R@20" or is_cross_protocol:
            assert cell.interval is None
        else:
            assert cell.interval[0] < cell.value < cell.interval[1]


FREQUENCIES, RECALLS = np.array([8, 4, 2, 1, 1]) / 16, np.array([0.7, 0.5, 0.4, 0.3, 0.2])


def simulate_results(rng, models, images=200, seeds=1, seed_std=0.0):
    """Return results of equally accurate models, with a per-image difficulty that they share."""
    counts = rng.integers(1, 9, images)
    image, predicates = (
        np.repeat(np.arange(images), counts),
        rng.choice(5, counts.sum(), p=FREQUENCIES),
    )
    probabilities, results = RECALLS[predicates] + rng.uniform(-0.15, 0.15, images)[image], []
    for model, seed in np.ndindex(models, seeds):
        hit = rng.random(len(image)) < probabilities + rng.normal(0, seed_std)
        totals = np.bincount(image * 5 + predicates, minlength=images * 5).reshape(-1, 5)
        hits = np.bincount(image * 5 + predicates, hit, images * 5).reshape(-1, 5)
        result = create_result(model=str(model), seed=seed)
        result.metrics = {
            "R@50": (hits.sum(1) / counts).mean(),
            "mR@50": ((hits / totals.clip(1)).sum(0) / (totals > 0).sum(0)).mean(),
        }
        ranks, ids = np.where(hit, 0, -1).tolist(), list(map(str, range(images)))
        result.per_image = PerImage(
            ids, counts.tolist(), list("abcde"), predicates.tolist(), ranks, ranks
        )
        results.append(result)
    return results


def test_interval_coverage_and_false_positive_rate_are_nominal():
    rng, covered, false_positives, trials = np.random.default_rng(0), [], [], 400
    for _ in range(trials):
        cells = list(
            Comparison(simulate_results(rng, 3), intervals=True, baseline="0").statistics.values()
        )
        expected = zip(cells[:2], (FREQUENCIES @ RECALLS, RECALLS.mean()), strict=True)
        covered.append([cell.interval[0] < value < cell.interval[1] for cell, value in expected])
        false_positives.append(any(cell.arrow for cell in cells))
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.025)
    assert np.mean(false_positives) == pytest.approx(0.05, abs=0.025)


def test_paired_test_ignores_seed_variance_and_detects_improvement():
    rng = np.random.default_rng(0)

    def get_arrow(results):
        return list(Comparison(results, ["R"], baseline="0").statistics.values())[1].arrow

    assert (
        np.mean(
            [bool(get_arrow(simulate_results(rng, 2, seeds=3, seed_std=0.05))) for _ in range(150)]
        )
        < 0.1
    )
    base, better = simulate_results(rng, 2, images=400)
    better.per_image.ranks[:400] = [0] * 400
    hits = np.split(
        np.array(better.per_image.ranks) == 0, np.cumsum(better.per_image.relations)[:-1]
    )
    better.metrics["R@50"] = np.mean([part.mean() for part in hits])
    assert get_arrow([base, better]) == "↑"


def test_paired_test_matches_student_t_and_holm_matches_reference():
    results = simulate_results(np.random.default_rng(3), 2)
    offsets = np.cumsum(results[0].per_image.relations)[:-1]
    recalls = [
        [part.mean() for part in np.split(np.array(r.per_image.ranks) == 0, offsets)]
        for r in results
    ]
    cell = list(Comparison(results, ["R"], baseline="0").statistics.values())[1]
    assert cell.p_value == pytest.approx(stats.ttest_rel(*recalls).pvalue, rel=0.15)
    assert bootstrap.apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.6]
    )
