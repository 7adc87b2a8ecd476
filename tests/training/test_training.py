"""`sgg train` and `sgg eval`: run directories, settings and custom heads."""

import json
import shutil
from pathlib import Path

import pytest

import sgg
from sgg.training.checkpoint import TrainingState
from tests.model_fixtures import GATED, SMALL, as_options


@pytest.fixture
def labels_only(scenes, tmp_path):
    """The scenes without images."""
    directory = tmp_path / "labels"
    directory.mkdir()
    for split in ("train.jsonl", "test.jsonl"):
        lines = map(json.loads, (scenes / split).read_text().splitlines())
        (directory / split).write_text(
            "\n".join(json.dumps(line | {"image": None}) for line in lines)
        )
    return directory


def test_motifs_trains_without_images(cli, labels_only, tmp_path):
    data = ("--data", labels_only)
    output = cli("train", "motifs", *data, "--out", tmp_path / "run", "--set", "epochs=30").err
    assert "for PredCls" in output and "preset quick" in output
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"run.json", "model.safetensors"}
    cli("eval", tmp_path / "run", *data, "--task", "predcls", "--json", tmp_path / "r.json")
    assert sgg.Result.load(tmp_path / "r.json").metrics["R@20"] > 0.8
    assert "only do predcls" in cli("eval", tmp_path / "run", *data, "--task=sgdet", fails=True).err
    assert "needs images" in cli("train", "sgtr", *data, "--out", tmp_path / "s", fails=True).err


def test_run_adapts_its_detector_and_is_relocatable(cli, scenes, tiny_detr, tmp_path):
    source = shutil.copytree(tiny_detr["source"], tmp_path / "source")
    options = as_options(tiny_detr | {"source": source}, "detr.")
    cli("train", "freq", "--data", scenes, "--out", tmp_path / "run", *options)
    shutil.rmtree(source)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    task = ("--data", scenes, "--task", "sgcls", "--json")
    cli("eval", moved, *task, tmp_path / "a.json", "--predictions", tmp_path / "p.h5")
    cli("score", tmp_path / "p.h5", *task, tmp_path / "b.json")
    evaluated, scored = (sgg.Result.load(tmp_path / name) for name in ("a.json", "b.json"))
    assert evaluated.per_image == scored.per_image
    assert (evaluated.model, evaluated.seed, evaluated.preset) == ("freq", 0, "quick")


def test_predcls_uses_pretrained_features(cli, scenes, tiny_detr, tmp_path):
    options = (*as_options(tiny_detr, "detr."), *as_options(SMALL["motifs"]))
    output = cli("train", "motifs", "--data", scenes, "--task=predcls", "--out", tmp_path, *options)
    run = sgg.load(tmp_path)
    assert "Training detr" not in output.err
    assert run.tasks == ["predcls"] and run.model.spec.feature_dim > 0


def test_evaluation_matches_classes_by_name(train, data, scenes, tmp_path):
    lines = (scenes / "test.jsonl").read_text().replace('"../', f'"{scenes}/../')
    (tmp_path / "test.jsonl").write_text(lines)
    run, reordered = train("freq"), sgg.open_dataset(tmp_path)
    assert reordered.vocabulary != data.vocabulary
    assert run.evaluate(reordered, "sgcls").per_image == run.evaluate(data, "sgcls").per_image


def test_stored_model_code_requires_trust_for_other_users(cli, labels_only, tmp_path, monkeypatch):
    file = Path(shutil.copy(GATED.rpartition(":")[0], tmp_path / "custom.py"))
    directory = tmp_path / "run"
    cli("train", f"{file}:Gated", "--data", labels_only, "--out", directory, "--set", "hidden=7")
    file.unlink()
    assert sgg.load(directory).model.head.gate.out_features == 7

    monkeypatch.setenv("SGG_CACHE", str(tmp_path / "another-user"))
    with (directory / "model.py").open("a") as code:
        code.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    command = ("eval", directory, "--data", labels_only, "--task", "predcls")
    assert "--trust-code" in cli(*command, fails=True).err
    assert not (tmp_path / "ran").exists()
    assert "Gated" in cli(*command, "--trust-code").out
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("spec.num_predicates + 1", "spec.num_predicates", 'last column for "no relation"'),
        (".sigmoid()", ".log()", "the loss 'predicate' is nan"),
        ("hidden: int = 128", "hidden: int = 128, lr: float = 1", "'lr' of Gated"),
        ("hidden: int = 128", "hidden: int", "'hidden' a default"),
        (
            "return self.out(",
            "return sgg.HeadOutput(self.out(s), losses={'predicate': s.sum()}) or (",
            "extra loss 'predicate'",
        ),
    ],
)
def test_invalid_head_reports_error_and_allows_retry(cli, labels_only, tmp_path, old, new, message):
    code, file = Path(GATED.rpartition(":")[0]).read_text(), tmp_path / "custom.py"
    command = ("train", f"{file}:Gated", "--data", labels_only, "--out", tmp_path / "run")
    file.write_text(code.replace(old, new))
    assert message in cli(*command, fails=True).err
    file.write_text(code)
    cli(*command)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["motif"], "Did you mean 'motifs'"),
        (["motifs", "--set", "epoch=2"], "Did you mean 'epochs'"),
        (["motifs", "--set", "batch_size=0"], ">= 1"),
        (["motifs", "--set", "clip=inf"], "finite"),
        (["motifs", "--set", "detr.epoks=1"], "Did you mean 'epochs'"),
        (["motifs", "--set", "lr"], "key=value"),
        (["motifs", "--set", "sgtr.lr=1"], "names no model"),
        (["motifs", "--preset", "slow"], "no preset 'slow'"),
        (["motifs", "--device", "abacus"], "cannot be used"),
        (["nowhere.py:Head"], "does not exist"),
    ],
)
def test_invalid_options_fail_before_writing(cli, labels_only, tmp_path, options, message):
    output = cli("train", *options, "--data", labels_only, "--out", tmp_path / "run", fails=True)
    assert message in output.err
    assert not (tmp_path / "run").exists()


def test_set_option_overrides_config_file(cli, labels_only, tmp_path):
    (tmp_path / "c.toml").write_text("epochs = 0\n[motifs]\nhidden = 8\nlr = 0.5")
    options = ("--config", tmp_path / "c.toml", "--set", "lr=1e-3", "--set", "frequency_bias=false")
    cli("train", "motifs", "--data", labels_only, "--out", tmp_path / "run", *options)
    settings = sgg.load(tmp_path / "run").info.config.settings
    assert [settings[key] for key in ("epochs", "hidden", "lr")] == [0, 8, 0.001]
    assert settings["frequency_bias"] is False


def test_existing_output_requires_overwrite(cli, labels_only, tmp_path):
    command = ("train", "freq", "--data", labels_only, "--out")
    assert "is not a run" in cli(*command, labels_only, "--overwrite", fails=True).err
    cli(*command, tmp_path / "run")
    original = sgg.load(tmp_path / "run").model.prior
    file = labels_only / "train.jsonl"
    file.write_text(file.read_text().replace('"ball"', '"cone"', 1))
    assert "training data" in cli(*command, tmp_path / "run", "--resume", fails=True).err
    cli(*command, tmp_path / "run", "--overwrite")
    assert not sgg.load(tmp_path / "run").model.prior.equal(original)


def test_failed_overwrite_preserves_existing_run(cli, labels_only, tmp_path):
    options = ("--data", labels_only, "--out", tmp_path / "run")
    cli("train", GATED, *options)
    original = sgg.load(tmp_path / "run").info
    cli("train", "motifs", *options, "--overwrite", "--set", "lr=1e30", fails=True)
    assert sgg.load(tmp_path / "run").info == original
    cli("train", "freq", *options, "--overwrite")
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"run.json", "model.safetensors"}


@pytest.mark.parametrize("stop_after", [2, 4, 6])
def test_resumed_run_equals_uninterrupted_run_without_cache(
    cli, scenes, tiny_detr, tmp_path, monkeypatch, stop_after
):
    detr = as_options(tiny_detr | {"epochs": 2, "classifier_epochs": 2}, "detr.")
    command = ("train", "motifs", "--data", scenes, *detr, *as_options(SMALL["motifs"]))
    command += ("--device", "cpu")
    cli(*command, "--out", tmp_path / "uninterrupted", "--no-cache")

    save, saves = TrainingState.save, []

    def save_and_interrupt(*arguments):
        saves.append(save(*arguments))
        if len(saves) == stop_after:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrainingState, "save", save_and_interrupt)
    cli(*command, "--out", tmp_path / "resumed", fails=True)
    with pytest.raises(sgg.InputError, match="--resume"):
        sgg.load(tmp_path / "resumed")
    assert "--resume" in cli(*command, "--out", tmp_path / "resumed", fails=True).err
    cli(*command, "--out", tmp_path / "resumed", "--resume")
    assert len(saves) == 8
    for name in ("model.safetensors", "detector.safetensors"):
        assert (tmp_path / "resumed" / name).read_bytes() == (
            tmp_path / "uninterrupted" / name
        ).read_bytes()


def test_eval_reports_why_run_is_unusable(cli, train, detector, scenes, tmp_path):
    def get_error(run):
        return cli("eval", run, "--data", scenes, "--task", "sgdet", fails=True).err

    assert "no relation model" in get_error(detector.path)
    assert "does not exist" in get_error(tmp_path / "nowhere")
    weights = train("motifs").path / "model.safetensors"
    shutil.copy(train("freq").path / "model.safetensors", weights)
    assert "another model" in get_error(weights.parent)
    weights.write_bytes(weights.read_bytes()[:100])
    assert "is damaged" in get_error(weights.parent)


def test_missing_images_are_reported_before_training(cli, scenes, tmp_path):
    shutil.copytree(scenes.parent, tmp_path / "copy")
    (tmp_path / "copy/images/train-3.png").unlink()
    (tmp_path / "copy/images/train-5.png").write_bytes(b"")
    output = cli(
        "train", "freq", "--data", tmp_path / "copy/data", "--out", tmp_path, fails=True
    ).err
    assert "2 of 12 images" in output and "train-3.png" in output and "train-5.png" in output


def test_training_filters_do_not_affect_scored_relations(data, train):
    runs = [train("freq"), train("freq-overlap"), train("motifs", max_pairs=1)]
    runs += [train("motifs", sgdet_epochs=1), train("motifs-nocontext")]  # with Motifs' sampling
    runs.append(train("multigraph", flip=True, crop=0.3, resample=0.9))
    test = data.split("test")
    for run in runs:
        scored = run.evaluate(data, "sgdet").per_image
        assert (scored.ids, scored.predicates) == (test.ids, test.relations[:, 2].tolist())


def test_eval_scores_all_protocols_in_one_pass(cli, scenes, train, tmp_path):
    run, result = train("freq"), tmp_path / "r.json"
    options = ("--task", "sgcls", "--protocol", "all", "--box-ap", "--k", "3", "--json", result)
    assert "score_wtd" in cli("eval", run.path, "--data", scenes, *options).out
    expected = run.evaluate(sgg.open_dataset(scenes), "sgcls", protocol="vrd", ks=[3], box_ap=True)
    assert sgg.Result.load(tmp_path / "r.vrd.json") == expected
    assert expected.zero_shot == "not in the training split"
