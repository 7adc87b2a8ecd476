"""Miss analysis, and the HTML report in a browser."""

import shutil

import numpy as np
import pytest
from PIL import Image

import sgg
from sgg.evaluation.protocols import PROTOCOLS
from sgg.evaluation.report import analysis
from sgg.evaluation.result import CAUSES
from tests.evaluation.reference import compute_iou
from tests.evaluation.test_reference import VOCABULARY, make_random_image

NAMES = sgg.Vocabulary(["托盘", "<b>", "</script><img src=x>"], ["a&b_%", "$x$", "=1+1"])
BOXES = [[0, 0, 20, 20], [30, 0, 50, 20], [60, 0, 80, 20], [0, 40, 20, 60], [30, 40, 50, 60]]
# `predict_with_errors` at K = 1: box not found, wrong label, wrong predicate, ranked too low, hit.
RELATIONS = [(0, 4, 0), (0, 3, 0), (0, 2, 1), (1, 2, 2), (0, 1, 0)]


def predict_with_errors(id):
    return sgg.Prediction(
        id=id,
        boxes=BOXES[:4],
        labels=[0, 1, 2, 2],
        pairs=[(0, 1), (0, 2), (1, 2), (0, 3)],
        predicate_scores=[[0.9, 0, 0], [0.1, 0.3, 0.6], [0, 0, 0.5], [0.8, 0, 0]],
    )


def predict_perfectly(target):
    subjects, objects, predicates = target.relations.T
    scores = {"predicates": predicates, "triplet_scores": np.ones(len(predicates))}
    pairs = np.column_stack([subjects, objects])
    return sgg.Prediction(
        id=target.id, boxes=target.boxes, labels=target.labels, pairs=pairs, **scores
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Results of two models. Image 0 has all five relations, and the others only the last."""
    directory = tmp_path_factory.mktemp("results")
    Image.new("RGB", (90, 70), "teal").save(image_path := directory / "image.png")
    split = sgg.Split.from_graphs(
        [
            sgg.SceneGraph(n, 90, 70, BOXES, [0, 1, 2, 0, 1], RELATIONS[4 * bool(n) :], image_path)
            for n in range(11)
        ]
    )
    for name, task, predictions in (
        ("flawed", "sgdet", map(predict_with_errors, split.ids)),
        ("<i>perfect", "sgdet", map(predict_perfectly, split)),
        ("<i>perfect", "predcls", map(predict_perfectly, split)),
    ):
        result = sgg.Evaluator(NAMES, task, ks=(1, 50), diagnose=split).score_split(
            split, predictions
        )
        result.model = name
        result.save(directory / f"{'ab'[name != 'flawed']}-{task}.json")
    return directory


def test_miss_causes_match_manual_example(directory):
    result = sgg.Result.load(directory / "a-sgdet.json")
    assert analysis.compute_outcomes(result, 1)[:5].tolist() == [0, 1, 2, 3, analysis.HIT]
    assert analysis.count_outcomes(result, 50) == [1, 1, 1, 0, 12]
    assert analysis.compute_confusion_matrix(result).tolist() == [[11, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert analysis.compute_recall_curve(result, 50)[[0, 49]] == pytest.approx(
        [10.2 / 11, 10.4 / 11]
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("task", ["sgdet", "sgcls", "predcls"])
def test_miss_causes_sum_to_misses_and_match_reference(task, protocol):
    rng = np.random.default_rng(0)
    targets, predictions = zip(
        *(make_random_image(rng, id, task, 12) for id in range(150)), strict=True
    )
    split = sgg.Split.from_graphs(targets)
    evaluator = sgg.Evaluator(VOCABULARY, task, protocol, ks=(3, 99), diagnose=split)
    result = evaluator.score_split(split, predictions)
    ranks, causes = np.array(result.per_image.ranks), np.array(result.diagnosis.causes)
    assert sum(analysis.count_outcomes(result, 3)[:-1]) == ((ranks < 0) | (ranks >= 3)).sum()
    assert set(causes[ranks >= 0]) == {CAUSES.index("Ranked too low")}
    if (protocol, task) == ("standard", "sgdet"):
        # With no limit on K, only a pair that was never scored is still ranked too low.
        assert set(
            np.array(result.diagnosis.predicted_predicates)[(ranks < 0) & (causes == 3)]
        ) == {-1}

        def compute_match_level(target, p, box):
            overlaps = [compute_iou(target.boxes[box], other) >= 0.5 for other in p.boxes]
            return any(overlaps) + (target.labels[box] in p.labels[overlaps])

        pairs = zip(targets, predictions, strict=True)
        expected = [
            min(compute_match_level(t, p, s), compute_match_level(t, p, o))
            for t, p in pairs
            for s, o, _ in t.relations
        ]
        assert causes.clip(max=2).tolist() == expected


def test_plots_are_saved_and_other_files_are_not_overwritten(cli, directory, tmp_path):
    page, results = tmp_path / "r.html", directory / "b-predcls.json"
    for format, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        cli("report", results, "--out", page, "--plots", tmp_path / format, "--plot-format", format)
        assert [file.read_bytes()[:4] for file in (tmp_path / format).iterdir()] == [start] * 5
    assert (
        "The results have 1, 50" in cli("report", results, "--out", page, "--k", 20, fails=True).err
    )
    page.write_text("user content")
    assert "is not a report" in cli("report", results, "--out", page, fails=True).err


def test_gallery_uses_relative_paths_and_verifies_image_digests(cli, directory, tmp_path):
    moved = shutil.copytree(directory, tmp_path / "moved")
    assert str(directory) not in (moved / "b-predcls.json").read_text()
    command = ("report", moved / "b-predcls.json", "--out", tmp_path / "r.html")
    assert "moved" not in cli(*command).err.replace(str(tmp_path), "")
    Image.new("RGB", (90, 70), "red").save(moved / "image.png")
    assert "11 images have moved or changed" in cli(*command).err
    assert "image/webp" not in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_page_sorts_and_filters_without_network_requests(cli, directory, tmp_path):
    from playwright.sync_api import sync_playwright

    cli("report", directory, "--out", tmp_path / "r.html", "--k", 1)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, errors, requests = browser.new_page(offline=True), [], []
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "r.html").as_uri())

        def get_texts(selector):
            return page.locator(f"{selector} >> visible=true").all_inner_texts()

        scores = page.locator("#scores table").first
        for expected in (["<i>perfect", "flawed"], ["flawed", "<i>perfect"]):
            scores.get_by_role("button", name="R@50").first.click()
            assert scores.locator("td:first-child").all_inner_texts() == expected
        assert get_texts(".misses tbody tr:first-child td") == [
            "flawed",
            "15",
            "4",
            "1",
            "1",
            "1",
            "1",
        ]
        assert get_texts(".top-confusions td") == ["$x$", "=1+1", "1", "100"]
        page.locator(".confusion-model").first.select_option("<i>perfect")
        assert get_texts(".top-confusions td") == []

        assert len(get_texts("article")) == 8
        page.click("#more")
        assert len(get_texts("article")) == 11
        page.select_option("#outcome", label="Wrong predicate")
        assert get_texts("h4") == ["Ground truth: 0", "A: flawed", "B: <i>perfect"]
        assert get_texts(".panel:first-child li b") == ["托盘", "</script><img src=x>"]
        assert get_texts(".panel:first-child .badge") == ["A: predicted “=1+1”", "B: rank 3"]
        page.select_option("#predicate", "a&b_%")
        assert get_texts("article") == []
        page.select_option("#outcome", label="any")
        assert page.inner_text("#count") == "11 of 11 images"
        page.check("[value=predcls]")
        assert get_texts("h2")[0] == "Recall in PredCls" and get_texts("h4")[1] == "A: <i>perfect"
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    assert errors == [] and [url for url in requests if not url.startswith("data:")] == [page.url]
