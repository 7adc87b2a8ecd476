"""The importer of Scene-Graph-Benchmark's relation heads, at a tiny size."""

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.checkpoints.sgb_relation import CONTEXT, PREDICTOR, PREFIX, SECTION, UNION
from tests.checkpoints.sgb_fixtures import FEATURE_DIM, PYRAMID_DIM, write_tiny_checkpoint

HIDDEN, EMBEDDING = 6, 5
IMAGE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
BOXES = [[2, 3, 20, 20], [10, 8, 30, 30], [40, 35, 60, 45]]


def build_head_tensors(is_causal):
    """Return random tensors with the authors' names."""
    nn, edge_dim = torch.nn, EMBEDDING + FEATURE_DIM
    input_dim, channels = edge_dim + 128, PYRAMID_DIM
    modules = {
        f"{UNION}feature_extractor.pooler.reduce_channel.0": nn.Conv2d(4 * channels, channels, 3),
        f"{UNION}rect_conv.0": nn.Conv2d(2, channels // 2, 7),
        f"{UNION}rect_conv.2": nn.BatchNorm2d(channels // 2),
        f"{UNION}rect_conv.4": nn.Conv2d(channels // 2, channels, 3),
        f"{UNION}rect_conv.6": nn.BatchNorm2d(channels),
        f"{CONTEXT}obj_embed1": nn.Embedding(151, EMBEDDING),
        f"{CONTEXT}obj_embed2": nn.Embedding(151, EMBEDDING),
        f"{CONTEXT}pos_embed": nn.Sequential(
            nn.Linear(9, 32), nn.BatchNorm1d(32), nn.Linear(32, 128)
        ),
        f"{CONTEXT}obj_ctx_rnn": nn.LSTM(input_dim, HIDDEN, bidirectional=True),
        f"{CONTEXT}edge_ctx_rnn": nn.LSTM(edge_dim + HIDDEN, HIDDEN, bidirectional=True),
        f"{CONTEXT}decoder_rnn.obj_embed": nn.Embedding(152, EMBEDDING),
        f"{CONTEXT}decoder_rnn.input_linearity": nn.Linear(
            input_dim + HIDDEN + EMBEDDING, 6 * HIDDEN
        ),
        f"{CONTEXT}decoder_rnn.state_linearity": nn.Linear(HIDDEN, 5 * HIDDEN),
        f"{CONTEXT}decoder_rnn.out_obj": nn.Linear(HIDDEN, 151),
        f"{CONTEXT}lin_obj_h": nn.Linear(2 * HIDDEN, HIDDEN),
        f"{CONTEXT}lin_edge_h": nn.Linear(2 * HIDDEN, HIDDEN),
        f"{PREDICTOR}post_emb": nn.Linear(HIDDEN, 2 * HIDDEN),
        f"{PREDICTOR}post_cat{'.0' * is_causal}": nn.Linear(2 * HIDDEN, FEATURE_DIM),
        f"{PREDICTOR}freq_bias.obj_baseline": nn.Embedding(151 * 151, 51),
    }
    for extractor in (f"{UNION}feature_extractor", f"{PREFIX}box_feature_extractor"):
        modules[f"{extractor}.fc6"] = nn.Linear(channels * 49, FEATURE_DIM)
        modules[f"{extractor}.fc7"] = nn.Linear(FEATURE_DIM, FEATURE_DIM)
    for branch in ("ctx", "vis") if is_causal else ("rel",):
        modules[f"{PREDICTOR}{branch}_compress"] = nn.Linear(FEATURE_DIM, 51)
    tensors = {f"{CONTEXT}untreated_edg_feat": torch.rand(edge_dim)}
    if is_causal:
        modules[f"{PREDICTOR}spt_emb.0"] = nn.Linear(32, HIDDEN)
        modules[f"{PREDICTOR}spt_emb.2"] = nn.Linear(HIDDEN, FEATURE_DIM)
        tensors[f"{PREDICTOR}untreated_spt"] = torch.rand(32)
        tensors[f"{PREDICTOR}avg_post_ctx"] = torch.rand(FEATURE_DIM)
    for name, module in modules.items():
        tensors |= module.state_dict(prefix=f"{name}.")
    return tensors


def import_head(directory, is_causal, config=(), tensors=()):
    torch.manual_seed(0)
    path = write_tiny_checkpoint(
        directory / "checkpoint",
        tensors=build_head_tensors(is_causal) | dict(tensors),
        config={"MODEL.RELATION_ON": True, **dict(config)},
    )
    return sgg.import_checkpoint(path, directory / "run", device="cpu")


def predict_scores(run, task="predcls"):
    graph = sgg.SceneGraph("image", 64, 48, BOXES, [0, 1, 2], [])
    predictor = run.create_predictor(sgg.Task.parse(task))
    predictor.extractor.cache = None
    (prediction,) = predictor.predict_split(
        sgg.Split.from_graphs([graph]), [Image.fromarray(IMAGE)]
    )
    return prediction.predicate_scores


def test_motifs_import_follows_the_configuration(tmp_path):
    config = {
        "TEST.RELATION.LATER_NMS_PREDICTION_THRES": 0.3,
        "TEST.RELATION.REQUIRE_OVERLAP": True,
        f"{SECTION}PREDICT_USE_BIAS": False,
    }
    run = import_head(tmp_path, False, config, {f"{PREDICTOR}freq_bias.obj_baseline.weight": None})
    expected = {
        "label_nms": 0.3,
        "require_overlap": True,
        "hidden": HIDDEN,
        "frequency_bias": False,
    }
    assert run.info.config.model == "sgb-motifs"
    assert expected.items() <= run.info.config.settings.items()
    assert predict_scores(run, "sgcls").shape == (6, 50)
    assert np.isfinite(predict_scores(run, "sgdet")).all()


def test_tde_defaults_to_the_configuration_and_can_be_switched(tmp_path):
    run = import_head(tmp_path, True, {f"{SECTION}CAUSAL.EFFECT_TYPE": "TDE"})
    factual_run = sgg.load(run.path, device="cpu", settings={"tde": False})
    assert run.info.config.model == "sgb-causal-motifs"
    assert run.model.head.tde and not factual_run.model.head.tde
    assert not np.allclose(predict_scores(run), predict_scores(factual_run), atol=1e-3)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({f"{SECTION}PREDICTOR": "VCTreePredictor"}, {}, "PREDICTOR is 'VCTreePredictor'"),
        ({f"{SECTION}CAUSAL.CONTEXT_LAYER": "vctree"}, {}, "CONTEXT_LAYER is 'vctree'"),
        ({f"{SECTION}CAUSAL.EFFECT_TYPE": "NIE"}, {}, "EFFECT_TYPE is 'NIE'"),
        ({}, {f"{PREDICTOR}ctx_gate_fc.weight": torch.zeros(1)}, "FUSION_TYPE is 'gate'"),
        ({}, {f"{PREDICTOR}untreated_spt": None}, "lacks the tensor .*untreated_spt"),
        ({}, {f"{PREDICTOR}post_emb.bias": None}, "roles.bias"),
    ],
)
def test_unsupported_or_incomplete_head_is_rejected(tmp_path, config, tensors, message):
    with pytest.raises(sgg.InputError, match=message):
        import_head(tmp_path, True, config, tensors)
