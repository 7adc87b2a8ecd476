"""Settings and output paths that are rejected before any work starts."""

import pytest

import sgg
from sgg.config.settings import group_by_model, read_overrides
from sgg.modeling.registry import find_model
from tests.stored.test_stored import STORED


@pytest.mark.parametrize(
    ("model", "change", "disabling", "enabling"),
    [
        ("vctree", {"tde_strength": 1}, {}, {"tde": True}),
        ("vctree", {"bias_weight": 2}, {"tde": True}, {}),
        ("vrd", {"trained_bias": True}, {}, {"frequency_bias": True}),
        ("motifs", {"bias_smoothing": 1}, {"trained_bias": True}, {}),
        ("motifs", {"max_pairs": 4}, {"sampling": "motifs"}, {}),
        ("motifs", {"sgdet_lr": 0.1}, {}, {"sgdet_epochs": 1}),
        ("motifs", {"edge_layers": 1}, {"variant": "nocontext"}, {}),
        ("motifs", {"resample_drop": 1}, {}, {"resample": 0.1}),
        ("motifs", {"drop": 0.5}, {}, {"decay": "plateau"}),
        ("sgtr", {"entity_l1": 2}, {}, {"trains_detector": "heads"}),
    ],
)
def test_changing_a_setting_without_effect_is_rejected(model, change, disabling, enabling):
    entry, ((name, value),) = find_model(model), change.items()
    with pytest.raises(sgg.InputError, match=rf"{name}=\S+ has no effect with"):
        entry.resolve_settings("quick", change | disabling)
    assert entry.resolve_settings("quick", change | enabling)[name] == value
    unchanged = entry.resolve_settings("quick", disabling)
    assert entry.resolve_settings("quick", unchanged) == unchanged


def test_tde_strength_without_tde_is_rejected_everywhere_and_stored_runs_load(cli, tmp_path):
    run, data = tmp_path / "run", ("--data", STORED / "dataset.h5")
    with pytest.MonkeyPatch.context() as patch:  # as release 0.3.0, which accepted the setting
        patch.setattr(find_model("vtranse").cls, "find_unused_settings", lambda settings: {})
        sgg.train("vtranse", data[1], run, settings={"tde_strength": 1, "epochs": 0})
    assert sgg.load(run, settings={"logit_adjustment": 0.5}).model.head.effect is None
    with pytest.raises(sgg.InputError, match="no effect with tde=false"):
        sgg.load(run, settings={"tde_strength": 0.2})
    for command in (("eval", run, "--task=predcls"), ("train", "vtranse", "--out", tmp_path / "b")):
        error = cli(*command, *data, "--set", "tde_strength=0.2", fails=True).err
        assert "no effect with tde=false" in error


def test_one_key_with_two_values_is_rejected(tmp_path):
    for assignments in (["lr=1", "lr=2"], ["lr=1", "motifs.lr=2"], ["detr.lr=1", "detr.lr =2"]):
        with pytest.raises(sgg.InputError, match="lr' has two values, 1 and 2"):
            read_overrides(None, assignments, "motifs")
    with pytest.raises(sgg.InputError, match="two values"):
        group_by_model({"lr": 1, "motifs.lr": 2}, ["motifs"], bare="motifs")
    assert read_overrides(None, ["lr=1e-3", "motifs.lr=0.001"], "motifs") == {"lr": "0.001"}

    (config := tmp_path / "config.toml").write_text("lr = 1\n[motifs]\nepochs = 1")
    overrides = read_overrides(config, ["motifs.lr=2", "epochs=3"], "motifs")
    assert overrides == {"lr": "2", "epochs": "3"}
    config.write_text("lr = 1\n[motifs]\nlr = 2")
    with pytest.raises(sgg.InputError, match="two values"):
        read_overrides(config, [], "motifs")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "limit of 16 levels"),
        ("a = " + "{a = " * 5000, "limit of 16 levels"),
        ("a = " + "[']', " * 5000, "limit of 16 levels"),
        ("a." * 30_000 + "a = 1", "limit of 16 levels"),
        ("[" + '"a" . ' * 10_000 + "a]", "limit of 16 levels"),
        ("#" * 70_000, "limit of 65,536 characters"),
        ("a = " + '"\\' * 30_000, "not TOML"),
        ("a = " + "1" * 5000, "not TOML"),
    ],
    ids=range(8),
)
def test_deep_or_large_toml_is_rejected(tmp_path, text, message):
    (config := tmp_path / "config.toml").write_text(text)
    with pytest.raises(sgg.InputError, match=message):
        read_overrides(config, [])


def test_strings_and_comments_do_not_count_as_nesting(tmp_path):
    text = "[" * 20 + ".a" * 20
    (config := tmp_path / "config.toml").write_text(f"# {text}\na = '{text}'\nb = {[0.5] * 20}")
    assert read_overrides(config, []) == {"a": text, "b": [0.5] * 20}


def test_deep_json_in_a_setting_is_rejected():
    with pytest.raises(sgg.InputError, match="scales exceeds the nesting limit of 16"):
        find_model("motifs").resolve_settings("quick", {"scales": "[" * 5000})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("eval RUN --data D --task sgdet --predictions p.json", "must end in .h5"),
        ("eval RUN --data D --task sgdet --predictions p.h5 --json p.h5", "both name"),
        ("eval RUN --data D --task sgdet --predictions file/p.h5", "Cannot write"),
        ("eval RUN --data D --task sgdet --json file/a/r.json", "Cannot write"),
        (f"eval RUN --data D --task sgdet --json {'a' * 300}.json", "too long"),
        ("score p.h5 --task sgdet --json .", "is a directory"),
        ("score p.h5 --task sgdet --network-sides 1,2", "no effect"),
        ("train freq --data D --out file/run", "Cannot write"),
        ("benchmark --data D --out file", "Cannot write"),
        ("demo --out file/demo", "Cannot write"),
        ("predict RUN images --out file/g.jsonl", "Cannot write"),
        ("predict RUN images --out g.jsonl --draw file/a", "Cannot write"),
        ("predict RUN images --out g.jsonl --dot file/a", "Cannot write"),
        ("export RUN --onnx file/m.onnx", "Cannot write"),
        ("report R --out file/r.html", "Cannot write"),
        ("report R --out r.html --plots file/a", "Cannot write"),
        ("report R --out r.html --plot-format png", "no effect"),
        ("sketch train mgt --data D --out file/run", "Cannot write"),
        ("sketch eval RUN --data D --json file/r.json", "Cannot write"),
        ("sketch predict RUN a.inkml --draw file/a", "Cannot write"),
        ("data import jsonl D --out file/d.h5", "Cannot write"),
        ("data split D --out file/d.h5", "Cannot write"),
        ("data export D --out file/a", "Cannot write"),
        ("data stats D --plot file/a.png", "Cannot write"),
        ("data show D --out file/a", "Cannot write"),
    ],
    ids=lambda value: value[:60],
)
def test_output_options_are_checked_before_any_input_is_read(
    cli, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert message in cli(*command.split(), fails=True).err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
