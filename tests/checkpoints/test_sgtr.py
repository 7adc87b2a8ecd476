"""Checkpoints of SGTR's release: its recorded outputs at full size, and tiny files."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.modeling.sgtr import assembling, losses
from sgg.structures.boxes import to_cxcywh
from sgg.structures.losses import sum_losses
from tests.checkpoints.golden import get_image_path, read_outputs, write_checkpoint
from tests.checkpoints.sgtr_fixtures import write_tiny_checkpoint
from tests.model_fixtures import build_inputs, load_batch

IMAGES = ("landscape", "portrait", "small")
SIZES = {"detr.short_side": 256, "detr.long_side": 320}
DECODER = "relation_decoder"


@pytest.fixture(scope="module")
def golden(shared):
    return read_outputs(shared, "sgtr")


@pytest.fixture(scope="module")
def imported(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sgtr")
    path = write_checkpoint(shared, "sgtr", directory)
    run = sgg.import_checkpoint(path, directory / "run", settings=SIZES, device="cpu")
    run.extractor.cache = None
    yield run
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def graphs(shared, golden):
    """The three images, each with the targets of `landscape`."""
    targets = [golden[f"landscape/target/{name}"] for name in ("boxes", "labels", "relations")]
    paths = [get_image_path(shared, name) for name in IMAGES]
    return [sgg.SceneGraph(path.stem, *Image.open(path).size, *targets, path) for path in paths]


def assert_close(actual, expected, name, tolerance=2e-3):
    """Compare a tensor with its recorded form, which has every tenth row if it is wider than 50."""
    actual = actual[::10] if len(actual) != len(expected) else actual
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0, err_msg=name)


@pytest.mark.slow
@torch.no_grad()
def test_intermediate_outputs_match_release(imported, golden, graphs):
    body, generator, traces = imported.detector.network.model, imported.model.generator, {}
    resnet = imported.detector._get_fused_backbone(True).resnet
    modules = {
        "backbone.stem": resnet.embedder,
        "backbone.res2": resnet.encoder.stages[0],
        "backbone.res5": resnet.encoder.stages[3],
        "position_embedding": body.position_embedding,
        "input_proj": body.input_projection,
        **{
            f"transformer.encoder.layers.{i}": body.encoder.layers[i].final_layer_norm
            for i in (0, 5)
        },
        **{f"transformer.decoder.layers.{i}": body.decoder.layers[i] for i in (0, 5)},
        f"{DECODER}.encoder": generator.encoder_norm,
        f"{DECODER}.rel_q_gen": generator.split[0],
        **{
            f"{DECODER}.predicate_decoder.layers.{i}": generator.predicate_layers[i] for i in (0, 5)
        },
        f"{DECODER}.rel_ent_crs_decoder_layers_sub.0": generator.subject_layers[0],
        f"{DECODER}.entities_aware_decoder.layers.0": generator.object_layers[0],
    }
    hooks = [
        module.register_forward_hook(
            lambda _, __, y, name=name: traces.update({name: y[0].clone()})
        )
        for name, module in modules.items()
    ]
    hooks.append(resnet.register_forward_pre_hook(lambda _, x: traces.update(pixels=x[0][0])))
    for graph in graphs:
        entities, _ = build_inputs(imported, [graph], "sgdet")
        queries = imported.model._get_queries(entities)
        predicates = generator(entities.feature_map, queries)
        nodes = assembling.to_input_pixels(
            assembling.build_detected_nodes(entities, queries), queries
        )
        matrix = assembling.compute_correspondence(
            predicates, nodes, True, assembling.RELEASE_SHIFT
        )
        outputs = {
            "input/size": queries.input_sizes[0, ::-1],
            "input/pixels": traces.pop("pixels").flip(0)[:, ::32, ::32],
            **{
                f"trace/{n}": y[:8, :3, :3] if y.ndim == 3 else y[:8, :8] for n, y in traces.items()
            },
            "raw/entity_logits": queries.layers[-1][0][0],
            "raw/entity_boxes": to_cxcywh(queries.boxes[0]),
            "raw/predicate_logits": predicates.logits[0],
            "raw/centres": torch.cat(list(predicates.centres[:, 0]), 1),
        }
        for index, role in enumerate(("subject", "object")):
            outputs[f"raw/{role}_logits"] = predicates.label_logits[index, 0]
            outputs[f"raw/{role}_boxes"] = to_cxcywh(predicates.boxes[index, 0])
            outputs[f"raw/{role}_assembling"] = matrix[index, 0]
        for key, expected in golden.items():
            if key.startswith(tuple(f"{graph.id}/{group}" for group in ("input", "trace", "raw"))):
                tolerance = 5e-5 if key.endswith("assembling") else 2e-3
                assert_close(outputs[key.partition("/")[2]], expected, key, tolerance)
    for hook in hooks:
        hook.remove()


@pytest.mark.slow
def test_batched_predictions_match_release(imported, golden, graphs):
    predictions = imported.predict_split(sgg.Split.from_graphs(graphs), "sgdet")
    for graph, prediction in zip(graphs, predictions, strict=True):
        prefix = f"{graph.id}/"
        expected = {k.removeprefix(prefix): v for k, v in golden.items() if k.startswith(prefix)}
        scales = np.tile(expected["input/size"][::-1] / [graph.width, graph.height], 2)
        assert_close(prediction.boxes * scales, expected["final/boxes"], "boxes", 0.05)
        np.testing.assert_array_equal(prediction.labels, expected["final/labels"])
        np.testing.assert_allclose(prediction.scores, expected["final/entity_scores"], 1e-3)
        rows = np.column_stack([prediction.pairs, prediction.predicates]).tolist()
        expected_rows = np.column_stack([expected["final/pairs"], expected["final/predicates"]])
        assert rows[:20] == expected_rows[:20].tolist()
        assert len({*map(tuple, rows)} ^ {*map(tuple, expected_rows.tolist())}) <= 4
        np.testing.assert_allclose(prediction.triplet_scores, expected["final/scores"], 1e-3)
        for role, indices in zip(("subject", "object"), prediction.pairs[:20].T, strict=True):
            assert_close(prediction.boxes[indices], expected[f"top20/{role}_boxes"], role, 0.05)


@pytest.mark.slow
@torch.no_grad()
def test_released_padding_matches_release(imported, golden, graphs, monkeypatch):
    monkeypatch.setattr(imported.detector, "padding", "released")
    entities, _ = build_inputs(imported, graphs[:2], "sgdet")
    queries = imported.model._get_queries(entities)
    logits = imported.model.generator(entities.feature_map, queries).logits
    for index, name in enumerate(IMAGES[:2]):
        assert_close(to_cxcywh(queries.boxes[index]), golden[f"{name}/padded/entity_boxes"], name)
        assert_close(logits[index], golden[f"{name}/padded/predicate_logits"], name)


def build_training_inputs(run, graphs):
    """Return the entities and targets of `graphs`, with the detector's jointly trained part."""
    builder = replace(run.create_builder(sgg.Task.SGDET), trains_detector=run.model.trains_detector)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "create_builder", lambda _: builder)
        batch = load_batch(run, graphs, "sgdet")
    return builder.build_entities(batch), batch


@pytest.mark.slow
@torch.no_grad()
def test_losses_and_matches_match_release(imported, golden, graphs, monkeypatch):
    results, match_candidates = [], losses.match_candidates
    monkeypatch.setattr(
        losses, "match_candidates", lambda *x: results.append(match_candidates(*x)) or results[0]
    )
    entities, batch = build_training_inputs(imported, graphs[:1])
    terms = imported.model.losses(entities, batch.targets)
    relations = np.unique(batch.targets.relation_array, axis=0, return_index=True)[1]
    indicators = [f"loss_aux_{role}_entities" for role in ("sub", "obj")]
    relation_names = {"predicate": ["loss_rel_focal"], "centres": ["loss_rel_vector"]}
    for name, suffix in {"label": "labels_ce", "l1": "boxes", "giou": "boxes_giou"}.items():
        relation_names[name] = [f"{indicator}_{suffix}" for indicator in indicators]
    expected = {}
    for layer in range(6):
        _, _, queries, targets = results[0][:, results[0][0] == layer]
        matches = np.column_stack([queries, relations[targets]]).tolist()
        assert sorted(matches) == sorted(golden[f"landscape/match/round{layer}"].tolist())
        for name, keys in relation_names.items():
            keys = keys if layer == 5 else [f"aux_{key}_layer{layer}" for key in keys]
            expected[f"{name}/{layer + 1}"] = sum(golden[f"landscape/loss/{key}"] for key in keys)
        for name, key in {"label": "ce", "l1": "bbox", "giou": "giou"}.items():
            key = f"landscape/loss/loss_{key}" + f"_{layer}" * (layer < 5)
            expected[f"entity/{name}/{layer + 1}"] = golden[key].item()
    assert {name: term.value.item() for name, term in terms.items()} == pytest.approx(
        expected, 1e-3
    )
    assert sum_losses(terms).item() == pytest.approx(golden["landscape/loss/total"].item(), 1e-3)


def import_tiny(directory, data, **options):
    path = write_tiny_checkpoint(directory, data.vocabulary, **options)
    return sgg.import_checkpoint(path, directory / "run", data=data, device="cpu")


@pytest.fixture(scope="module")
def tiny(data, tmp_path_factory):
    return import_tiny(tmp_path_factory.mktemp("tiny"), data)


def test_tiny_import_follows_config_and_labels_its_variant(tiny, data):
    assert tiny.detector.resize_limits == sgg.ResizeLimits(48, 72, rounding="half-up")
    assert (tiny.model.test_top, tiny.info.config.settings["heads"]) == (2, 2)
    assert tiny.evaluate(data, "sgdet", protocol="sgb").variant == "imported, as released"
    corrected = sgg.load(tiny.path, settings={"as_released": False}, device="cpu")
    assert corrected.evaluate(data, "sgcls").variant == "imported, as_released=False"


def test_predictions_are_independent_of_batch(tiny, mixed):
    split = sgg.Split.from_graphs(mixed)
    for single, batched in zip(
        *(tiny.predict_split(split, "sgdet", n) for n in (1, 4)), strict=True
    ):
        assert len(single.pairs)
        np.testing.assert_allclose(single.boxes, batched.boxes, atol=1e-3)
        np.testing.assert_allclose(single.triplet_scores, batched.triplet_scores, 1e-3)


def test_relation_losses_reach_detector_only_through_boxes(tiny, mixed):
    run = sgg.load(tiny.path, device="cpu")
    part, _ = run.detector.get_trainable_part("embeddings")
    part.train()
    entities, batch = build_training_inputs(run, mixed)
    assert run.detector.network.model.decoder.training
    assert not (
        entities.feature_map.features.requires_grad or entities.queries.features.requires_grad
    )
    run.model.losses(entities, batch.targets)["predicate/2"].value.backward()
    names = [name for name, p in run.detector.network.named_parameters() if p.grad is not None]
    assert {name.removeprefix("model.").partition(".")[0] for name in names} == {
        "bbox_predictor",
        "input_projection",
        "query_position_embeddings",
    }


def test_softmax_checkpoint_has_background_last(tmp_path, data):
    bias = torch.arange(len(data.vocabulary.predicates) + 1.0)
    tensors = {"rel_class_embed.weight": torch.zeros(len(bias), 16), "rel_class_embed.bias": bias}
    run = import_tiny(tmp_path, data, tensors=tensors)
    assert run.model.generator.predicate_head.bias.tolist() == bias.roll(-1).tolist()


def test_detector_checkpoint_trains_sgtr_with_paper_recipe(tmp_path, data):
    detector = import_tiny(tmp_path, data, has_relation_model=False)
    assert (detector.model, detector.info.config.model) == (None, "detr")
    sizes = {"queries": 4, "ffn": 8, "rounds": 1, "encoder_layers": 0, "scales": [40, 48]}
    settings = sizes | {"steps": 2, "batch_size": 2, "keep": "last", "validate_every": None}
    run = sgg.train(
        "sgtr",
        data,
        tmp_path / "sgtr",
        preset="paper",
        detector=detector.path,
        settings=settings,
        device="cpu",
    )
    before, after = (r.detector.network.state_dict() for r in (detector, run))
    updated = {
        n.removeprefix("model.").split(".")[0] for n in before if not before[n].equal(after[n])
    }
    heads = {"class_labels_classifier", "bbox_predictor"}
    assert updated == heads | {"input_projection", "query_position_embeddings"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {"MODEL.DETR.TRANSFORMER.PRE_NORM": True}}, "PRE_NORM is True"),
        ({"config": {"MODEL.REL_DETR.DYNAMIC_QUERY": False}}, "DYNAMIC_QUERY is False"),
        ({"config": {"MODEL.PIXEL_STD": [0, 1, 1]}}, "PIXEL_STD=.* is not supported"),
        ({"tensors": {"rel_vector_embed.weight": None}}, "centre_head.weight"),
        ({"tensors": {"query_embed.weight": None}}, "lacks the tensor query_embed.weight"),
        ({"tensors": {"sub_class_embed.1.bias": torch.zeros(1)}}, "differs from sub_class_embed.0"),
        ({"tensors": {f"{DECODER}.gate.weight": torch.zeros(1)}}, "gate.weight"),
    ],
)
def test_unsupported_checkpoint_is_rejected_by_name(tmp_path, data, options, message):
    with pytest.raises(sgg.InputError, match=message):
        import_tiny(tmp_path, data, **options)
