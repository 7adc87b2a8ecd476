"""Importing EGTR: the outputs of the authors at full size, and the converter at a tiny size."""

import json
import re
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import sgg
from sgg.evaluation.published import VG150_VOCABULARY
from sgg.modeling.one_stage.egtr import EGTR
from sgg.modeling.one_stage.egtr_losses import EntityCriterion
from sgg.modeling.one_stage.layers import compute_sine_positions
from sgg.structures.boxes import to_cxcywh
from tests.checkpoints.golden import get_image_path, read_outputs, write_checkpoint
from tests.model_fixtures import build_inputs, load_batch

IMAGES = ("landscape", "portrait", "small")
TRACED_MODULES = {
    "model.encoder.layers.0.self_attn": "transformer.encoder.0.attention",
    "model.encoder.layers.0": "transformer.encoder.0",
    "model.encoder.layers.5": "transformer.encoder.5",
    "model.decoder.layers.0.self_attn": "transformer.decoder.0.self_attn",
    "model.decoder.layers.0.encoder_attn": "transformer.decoder.0.deformable.attention",
    "model.decoder.layers.0": "transformer.decoder.0",
    "model.decoder.layers.5": "transformer.decoder.5",
    "proj_q.0": "relation_head.subject_projections.0",
    "proj_k.5": "relation_head.object_projections.5",
    "final_sub_proj": "relation_head.subject_projections.6",
}
LOSS_NAMES = {
    "loss_ce": "label/1",
    "loss_bbox": "l1/1",
    "loss_giou": "giou/1",
    "loss_rel": "relation",
    "loss_connectivity": "connectivity",
}


@pytest.fixture(scope="module")
def golden(shared):
    return read_outputs(shared, "egtr")


@pytest.fixture(scope="module")
def imported(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("egtr")
    path = write_checkpoint(shared, "egtr", directory / "source")
    settings = {"short_side": 256, "long_side": 320, "dropout": 0}
    yield sgg.import_checkpoint(path, directory / "run", settings=settings, device="cpu")
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def graphs(shared, golden):
    """Each image with the landscape's ground truth, which only that image's losses read."""
    targets = [golden[f"landscape/target/{name}"] for name in ("boxes", "labels", "relations")]
    paths = {name: get_image_path(shared, name) for name in IMAGES}
    return {n: sgg.SceneGraph(n, *Image.open(p).size, *targets, p) for n, p in paths.items()}


def trace_prediction(run, graphs, settings=None):
    """Return the batch's predictions, and the outputs of the model's submodules by name."""
    run = sgg.load(run.path, device="cpu", settings=settings) if settings else run
    outputs, names = {}, [*TRACED_MODULES.values(), "backbone", "entity_head", "relation_head"]
    hooks = [
        run.model.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, name=name: outputs.update({name: output})
        )
        for name in names
    ]
    batch = load_batch(run, graphs, "sgdet")
    pending = run.create_predictor(sgg.Task.SGDET).start_prediction(batch)
    for hook in hooks:
        hook.remove()
    return pending.collect_predictions(), outputs | {"images": batch.features["images"]}


def assert_ranking(prediction, golden, group, *, is_constrained=True):
    """Compare 100 scores, and the triplets up to near-ties in those scores."""
    scores = prediction.predicate_scores * prediction.scores[prediction.pairs].prod(1)[:, None]
    candidates = scores.max(1) if is_constrained else scores.ravel()
    expected_scores = golden[f"{group}/scores"]
    assert_allclose(np.sort(candidates)[::-1][:100], expected_scores, rtol=1e-3)
    rows = {tuple(pair): row for row, pair in enumerate(prediction.pairs.tolist())}
    expected_rows = [rows[tuple(pair)] for pair in golden[f"{group}/pairs"].tolist()]
    assert_allclose(scores[expected_rows, golden[f"{group}/predicates"]], expected_scores, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("names", [*zip(IMAGES), IMAGES], ids="+".join)
def test_outputs_equal_the_authors(imported, golden, graphs, names):
    predictions, outputs = trace_prediction(imported, [graphs[name] for name in names])
    model, images = imported.model, outputs["images"]
    with torch.no_grad():
        levels = model.levels.project_maps(images, model.backbone)
    maps = {
        "model.backbone.conv_encoder.model.layer2": outputs["backbone"][1].values,
        "model.backbone.conv_encoder.model.layer4": outputs["backbone"][3].values,
        "model.backbone.position_embedding": compute_sine_positions(levels[0], 256, 0.5),
        "model.input_proj.0": levels[0].values,
        "model.input_proj.3": levels[3].values,
    }
    (logits, boxes), (predicates, connectivity) = outputs["entity_head"], outputs["relation_head"]
    for index, (name, prediction) in enumerate(zip(names, predictions, strict=True)):
        height, width = images.shapes[index, :2]
        actual = {f"trace/{key}": m[index, :3, :3, :8].permute(2, 0, 1) for key, m in maps.items()}
        for key, module in TRACED_MODULES.items():
            output = outputs[module][0] if isinstance(outputs[module], tuple) else outputs[module]
            actual[f"trace/{key}"] = output[index, :8, :8]
        actual |= {
            "input/size": (height, width),
            "input/pixels": images.normalize_pixels()[index, :, :height:32, :width:32],
            "raw/entity_logits": logits[index, ::10],
            "raw/entity_boxes": to_cxcywh(boxes[index]),
            "raw/predicate_probabilities": predicates[index, ::20, 5::20].sigmoid(),
            "raw/connectivity": connectivity[index, ::5, ::5].sigmoid(),
        }
        for key, value in actual.items():
            assert_allclose(value, golden[f"{name}/{key}"], rtol=0, atol=1e-3, err_msg=key)
        assert_allclose(prediction.boxes, golden[f"{name}/final/boxes"], rtol=0, atol=0.05)
        assert_array_equal(prediction.labels, golden[f"{name}/final/labels"])
        assert_allclose(prediction.scores, golden[f"{name}/final/entity_scores"], rtol=1e-3)
        assert_ranking(prediction, golden, f"{name}/final")
        assert_ranking(prediction, golden, f"{name}/unconstrained", is_constrained=False)
        top_predicates, top_scores = prediction.get_top_predicates()
        assert_array_equal(top_predicates[:20], golden[f"{name}/top20/predicates"])
        assert_allclose(top_scores[:20], golden[f"{name}/top20/scores"], rtol=1e-3)
        for role, nodes in zip(("subject", "object"), prediction.pairs[:20].T, strict=True):
            prefix = f"{name}/top20/{role}"
            assert_array_equal(prediction.labels[nodes], golden[f"{prefix}_labels"])
            assert_allclose(prediction.boxes[nodes], golden[f"{prefix}_boxes"], rtol=0, atol=0.05)


@pytest.mark.slow
def test_logit_adjustment_equals_the_authors(imported, golden, graphs):
    (prediction,), _ = trace_prediction(imported, [graphs["landscape"]], {"logit_adjustment": 0.3})
    assert_ranking(prediction, golden, "landscape/adjusted")


@pytest.mark.slow
def test_released_padding_equals_the_authors(imported, golden, graphs):
    names = IMAGES[:2]
    _, outputs = trace_prediction(imported, [graphs[n] for n in names], {"padding": "released"})
    boxes = to_cxcywh(outputs["entity_head"][1][:, ::10])
    connectivity = outputs["relation_head"][1][:, ::20, 5::20].sigmoid()
    for key, actual in (("entity_boxes", boxes), ("connectivity", connectivity)):
        assert_allclose(actual, [golden[f"{n}/padded/{key}"] for n in names], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["eval_loss", "loss"])
@torch.no_grad()
def test_losses_equal_the_authors(imported, golden, graphs, group):
    entities, truth = build_inputs(imported, [graphs["landscape"]], "sgdet")
    model = deepcopy(imported.model).train(group == "loss")
    outputs = []
    model.entity_head.register_forward_hook(lambda *arguments: outputs.extend(arguments[-1]))
    losses = model.losses(entities, truth)
    actual = {key: losses[name].value for key, name in LOSS_NAMES.items()}
    for key, value in (actual | {"total": sum(term.value for term in losses.values())}).items():
        assert_allclose(value, golden[f"landscape/{group}/{key}"], rtol=1e-3, err_msg=key)
    if group == "loss":
        _, matches = EntityCriterion(*outputs, truth, model.loss_config).compute_losses()
        queries, objects = golden["landscape/match/entities"].T
        indices = graphs["landscape"].sort_boxes()[1].argsort()[objects]
        assert_array_equal(matches.queries[0, indices], queries)
        expected = golden["landscape/match/uncertainty"]
        assert_allclose(matches.uncertainties[0, indices], expected, rtol=1e-3)


TINY = {"queries": 6, "dim": 64, "heads": 2, "ffn": 8, "encoder_layers": 1, "decoder_layers": 2}
TINY_CONFIG = {"decoder_attention_heads": 2, "rel_loss_coefficient": 3.0, "logit_adjustment": True}
AUTHORS_NAMES = {
    "backbone.body": "model.backbone.conv_encoder.model",
    r"levels.convolutions.(\d)": r"model.input_proj.\1.0",
    r"levels.norms.(\d)": r"model.input_proj.\1.1",
    "feed_forward.linear": "fc",
    "feed_forward.norm": "final_layer_norm",
    "deformable.attention": "encoder_attn",
    "deformable.norm": "encoder_attn_layer_norm",
    "deformable.": "",
    r"(encoder.\d).attention": r"\1.self_attn",
    r"(encoder.\d).norm": r"\1.self_attn_layer_norm",
    r"transformer.(..coder)": r"model.\1.layers",
    "transformer|levels": "model",
    r"entity_head.(\w+)": r"\1.0",
    "subject_projections.2": "final_sub_proj",
    "object_projections.2": "final_obj_proj",
    "subject_projections": "proj_q",
    "object_projections": "proj_k",
    "relation_head.": "",
}


@pytest.fixture(scope="module")
def tiny_weights():
    weights = EGTR(sgg.HeadSpec(VG150_VOCABULARY), "tiny", points=3, **TINY).state_dict()
    return {name: t + (torch.rand(t.shape) / 10).to(t.dtype) for name, t in weights.items()}


def write_tiny_checkpoint(directory, weights, config=TINY_CONFIG, changes=()):
    """Write `weights` in the authors' layout. In `changes`, None deletes a tensor."""
    tensors = {}
    for name, tensor in weights.items():
        for pattern, replacement in AUTHORS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[f"model.{name}"] = tensor
        tensors[f"model.{name}".replace("_embed.0", "_embed.1")] = tensor
    triplet_dist = torch.nn.functional.pad(tensors["model.triplet_dist"], (0, 0, 0, 1, 0, 1))
    tensors |= {"model.triplet_dist": triplet_dist, **dict(changes)}
    (path := directory / "checkpoints/epoch=03.ckpt").parent.mkdir()
    torch.save({"state_dict": {n: t for n, t in tensors.items() if t is not None}}, path)
    (directory / "config.json").write_text(json.dumps(config))
    return path


@pytest.mark.parametrize("config_directory", [".", "checkpoints"])
def test_import_restores_weights_and_configuration(tiny_weights, tmp_path, config_directory):
    path = write_tiny_checkpoint(tmp_path, tiny_weights)
    (tmp_path / "config.json").rename(tmp_path / config_directory / "config.json")
    run = sgg.import_checkpoint(path, tmp_path / "run", settings={"short_side": 64}, device="cpu")
    torch.testing.assert_close(run.model.state_dict(), tiny_weights, rtol=0, atol=0)
    expected = TINY | {"points": 3, "relation_weight": 3, "logit_adjustment": 0}
    assert expected.items() <= run.info.config.settings.items()


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (TINY_CONFIG | {"two_stage": True}, {}, "two_stage is True"),
        (TINY_CONFIG | {"encoder_attention_heads": 4}, {}, "encoder_attention_heads is 4"),
        ({"decoder_attention_heads": 0}, {}, "decoder_attention_heads is 0"),
        ([], {}, "config.json"),
        (TINY_CONFIG, {"model.class_embed.1.bias": torch.zeros(150)}, "with_box_refine"),
        (TINY_CONFIG, {"model.triplet_dist": None}, "lacks the tensor model.triplet_dist"),
        (TINY_CONFIG, {"model.proj_q.1.bias": None}, "Missing key"),
        (TINY_CONFIG, {"model.extra": torch.zeros(1)}, "model.extra"),
    ],
)
def test_import_rejects_invalid_checkpoint(tiny_weights, tmp_path, config, changes, message):
    path = write_tiny_checkpoint(tmp_path, tiny_weights, config, changes)
    with pytest.raises(sgg.InputError, match=message):
        sgg.import_checkpoint(path, tmp_path / "run")
    assert not (tmp_path / "run").exists()
