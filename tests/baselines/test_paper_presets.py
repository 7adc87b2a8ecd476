"""The `paper` presets of the heads that train on Scene-Graph-Benchmark's detector."""

import pytest
import torch

import sgg
from sgg.baselines.penet import compute_prototype_losses
from sgg.baselines.vctree import compute_overlap_features
from sgg.benchmark import Benchmark
from sgg.data_prep.store import write_dataset
from sgg.data_prep.synthetic import render_scenes
from sgg.evaluation.published import VG150_VOCABULARY
from sgg.head_checks import HeadChecker
from sgg.modeling.registry import find_model
from sgg.runs.directory import RunDirectory
from tests.checkpoints.sgb_fixtures import FEATURE_DIM, write_tiny_checkpoint
from tests.model_fixtures import CPU, GATED, as_options

HEADS = ("transformer", "vctree", "vtranse", "penet")
TINY = {"hidden": 16, "embedding": 8, "appearance": FEATURE_DIM}
TWO_STEPS = {"steps": 2, "batch_size": 2}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return render_scenes(tmp_path_factory.mktemp("images"), {"train": 4, "val": 2, "test": 2})


@pytest.fixture(scope="module")
def imported_detector(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("detector")
    path = write_tiny_checkpoint(directory / "source", len(dataset.vocabulary.objects))
    return sgg.import_checkpoint(path, directory / "run", data=dataset, device=CPU)


@pytest.mark.parametrize("name", HEADS)
def test_released_form_passes_all_head_checks(name):
    entry = find_model(name)
    checker = HeadChecker(entry, entry.resolve_settings("paper", TINY | {"hidden": 32}), CPU)
    outcomes = list(checker.run_checks())
    assert [outcome for outcome in outcomes if not outcome[1]] == []
    assert "also runs without images" in outcomes[0][2]


def test_vtranse_parameter_count_is_near_published_count():
    """With the detector, causal Motifs has 369.5 M parameters. EGTR's paper lists VTransE's."""
    spec, counts = sgg.HeadSpec(VG150_VOCABULARY, region_dim=1024, box_region_dim=256), []
    for entry in map(find_model, ("sgb-causal-motifs", "vtranse")):
        with torch.device("meta"):
            model = entry.build_model(spec, entry.resolve_settings("paper"))
        counts.append(sum(parameter.numel() for parameter in model.parameters()) / 1e6)
    assert 369.5 - counts[0] + counts[1] == pytest.approx(312.3, rel=0.005)


def test_head_without_paper_preset_gets_recipe_on_its_quick_architecture():
    assert find_model(GATED).resolve_settings("paper").items() >= sgg.SGB_RECIPE.items()
    assert find_model("imp-plus").resolve_settings("paper")["rounds"] == 3
    settings = find_model("vrd").resolve_settings("paper")
    assert (settings["frequency_bias"], settings["lr"]) == (False, 0.12)
    assert find_model("motifs").resolve_settings("paper")["lr"] == 6e-3


@pytest.mark.parametrize("name", [*HEADS, GATED])
def test_paper_preset_requires_imported_detector(name, dataset, tmp_path):
    with pytest.raises(sgg.InputError, match="sgg import-checkpoint"):
        sgg.train(name, dataset, tmp_path / "run", preset="paper")
    with pytest.raises(sgg.InputError, match="sgg import-checkpoint"):
        Benchmark(dataset, tmp_path / "run", models=["freq", name], preset="paper").run()
    assert not (tmp_path / "run").exists()


def test_all_models_excludes_those_that_lack_their_detector(dataset, imported_detector, tmp_path):
    for detector in (None, imported_detector.path):
        models = Benchmark(
            dataset, tmp_path, models=["all"], preset="paper", detector=detector
        ).models
        assert "motifs" in models and ("transformer" in models) == bool(detector)


@pytest.mark.parametrize(
    ("preset", "override"), [("paper", {"tde": True}), ("quick", {"appearance": 8})]
)
def test_setting_of_other_form_is_rejected(preset, override):
    with pytest.raises(sgg.InputError, match="has no effect with released="):
        find_model("transformer").resolve_settings(preset, override)


@pytest.mark.parametrize("name", HEADS)
def test_sgdet_run_starts_from_detector_layers(name, dataset, imported_detector, tmp_path):
    settings = TINY | TWO_STEPS | {"lr": 1e-6}
    options = {"preset": "paper", "detector": imported_detector.path, "device": CPU}
    sgg.train(name, dataset, tmp_path, settings=settings, **options)
    run, fc6 = sgg.load(tmp_path, device=CPU), imported_detector.detector.get_region_layers()[0]
    copies = [p for p in run.model.parameters() if p.shape == fc6.weight.shape]
    assert len(copies) == 2 and all(torch.allclose(p, fc6.weight, atol=1e-4) for p in copies)
    assert run.evaluate(dataset, "sgdet").metrics["R@100"] is not None


def test_benchmark_trains_one_run_for_each_task(cli, dataset, imported_detector, tmp_path):
    dataset_path, output_directory = tmp_path / "scenes.h5", tmp_path / "benchmark"
    write_dataset(dataset, dataset_path)
    motifs = TINY | {"decoder_embedding": 8, "pair_width": 8}
    command = [
        *("benchmark", "--data", dataset_path, "--out", output_directory, "--preset", "paper"),
        *("--detector", imported_detector.path, "--models", f"freq,motifs,transformer,{GATED}"),
        *as_options(TWO_STEPS, "*."),
        *as_options(TINY, "transformer."),
        *as_options(motifs, "motifs."),
    ]
    table = cli(*command).out
    assert [table.count(name) > 0 for name in ("freq", "motifs", "transformer", "Gated")] == [
        True
    ] * 4
    results = [sgg.Result.load(path) for path in output_directory.glob("results/*.json")]
    assert len(results) == 12 and len({result.cross_task_fingerprint for result in results}) == 4
    runs = [RunDirectory(path).read_info() for path in output_directory.glob("runs/*")]
    tasks = {run.fingerprint: run.config.task for run in runs}
    per_task = [result for result in results if result.model in ("transformer", GATED)]
    assert len(per_task) == 6 and all(tasks[r.run_fingerprint] == r.task for r in per_task)
    files = {path: path.stat().st_mtime_ns for path in output_directory.glob("results/*.json")}
    assert cli(*command).out == table
    assert files == {path: path.stat().st_mtime_ns for path in files}


def test_overlap_features_use_inclusive_corners_and_ignore_padding():
    boxes = torch.tensor([[[0, 0, 9, 9], [5, 0, 14, 9], [20, 20, 21, 22], [0, 0, 0, 0.0]]])
    values = compute_overlap_features(boxes, torch.tensor([[True, True, True, False]]))[0]
    values[:, [1, 3, 5]] *= 1024**2
    assert values[0].tolist() == pytest.approx([2, 150, 4 / 3, 75, 2 / 3, 81])
    assert values[2].tolist() == pytest.approx([1, 6, 1, 6, 1, 2])


@pytest.mark.parametrize(("detach", "expected_gradient"), [(False, 4), (True, 2)])
def test_released_prototype_loss_detaches_second_operand(detach, expected_gradient):
    prototypes = torch.tensor([[1.0], [3.0]], requires_grad=True)
    loss = compute_prototype_losses(torch.ones(2, 1), prototypes, torch.eye(2), detach)["apart"]
    loss.backward()
    assert loss.item() == 7 - 2**2
    assert prototypes.grad.flatten().tolist() == [expected_gradient, -expected_gradient]
