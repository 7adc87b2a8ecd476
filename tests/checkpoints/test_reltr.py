"""Importing RelTR's checkpoints."""

import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.evaluation.published import VG150_VOCABULARY
from sgg.modeling.one_stage.backbone import Backbone
from sgg.modeling.one_stage.layers import compute_sine_positions
from sgg.modeling.one_stage.reltr_losses import RelTRCriterion
from sgg.structures.boxes import to_cxcywh
from sgg.structures.entities import Truth
from sgg.structures.losses import sum_losses
from tests.checkpoints.golden import get_image_path, read_outputs, write_checkpoint
from tests.model_fixtures import build_entities

IMAGES = ("landscape", "portrait", "small")
LOSS_NAMES = {"label": "ce", "l1": "bbox", "giou": "giou", "predicate": "rel"}
TRACED_MODULES = {
    "backbone.0.body.maxpool": "backbone.body.maxpool",
    "backbone.0.body.layer1": "backbone.body.layer1",
    "backbone.0.body.layer4": "backbone.body.layer4",
    "input_proj": "projection",
    "transformer.encoder.layers.0": "encoder.0",
    "transformer.encoder.layers.5": "encoder.5",
    "transformer.decoder.layers.0.norm3_entity": "decoder.layers.0.entities",
    "transformer.decoder.layers.0.norm2_so": "decoder.layers.0.coupling.norm",
    "transformer.decoder.layers.0.norm1_sub": "decoder.layers.0.endpoints.0.to_image.norm",
    "transformer.decoder.layers.0.norm3_sub": "decoder.layers.0.endpoints.0.feed_forward",
    "transformer.decoder.layers.0.norm3_obj": "decoder.layers.0.endpoints.1.feed_forward",
    "transformer.decoder.layers.5.norm3_sub": "decoder.layers.5.endpoints.0.feed_forward",
    "so_mask_conv": "predicate_head.mask_convolutions",
    "so_mask_fc": "predicate_head.mask_projection",
}


@pytest.fixture(scope="module")
def expected(shared):
    return read_outputs(shared, "reltr")


@pytest.fixture(scope="module")
def imported(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reltr")
    path = write_checkpoint(shared, "reltr", directory)
    settings = {"short_side": 256, "long_side": 320, "dropout": 0}
    yield sgg.import_checkpoint(path, directory / "run", settings=settings, device="cpu")
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def graphs(shared, expected):
    """The landscape image has the recorded targets."""
    graphs = []
    for name in IMAGES:
        path, fields = get_image_path(shared, name), ("boxes", "labels", "relations")
        targets = [expected.get(f"{name}/target/{field}", []) for field in fields]
        with Image.open(path) as image:
            graphs.append(sgg.SceneGraph(name, *image.size, *targets, path))
    return graphs


def check_values(actual, expected, prefix, atol=1e-3, rtol=0.0):
    for name, value in actual.items():
        key = f"{prefix}/{name}"
        np.testing.assert_allclose(value, expected[key], rtol, atol, err_msg=key)


def get_raw_outputs(outputs, index):
    """Return the last layer's outputs for one image, in the authors' layout."""

    def reorder(logits):
        logits = logits[-1, index].detach()
        return torch.cat([logits[:, -2:-1], logits[:, :-2], logits[:, -1:]], 1)

    all_logits = outputs.entity_logits, *outputs.endpoint_logits
    all_boxes = outputs.entity_boxes, *outputs.endpoint_boxes
    raw = {"predicate_logits": reorder(outputs.predicate_logits)}
    for role, logits, boxes in zip(
        ("entity", "subject", "object"), all_logits, all_boxes, strict=True
    ):
        raw[f"{role}_logits"] = reorder(logits)[::10]
        raw[f"{role}_boxes"] = to_cxcywh(boxes[-1, index].detach())
    return raw


@pytest.mark.slow
@torch.no_grad()
def test_traces_and_outputs_match_authors(imported, graphs, expected):
    model, trace = sgg.load(imported.path, device="cpu").model, {}
    for name, module in TRACED_MODULES.items():

        def record_output(module, inputs, output, name=name):
            tokens = output.flatten(0, -2)[:8, :8]
            trace[name] = (output[0, :8, :3, :3] if output.ndim == 4 else tokens).clone()

        model.get_submodule(module).register_forward_hook(record_output)
    for graph in graphs:
        images = build_entities(imported, [graph], "sgdet").images
        pixels = images.normalize_pixels()[0]
        inputs = {"size": pixels.shape[1:], "pixels": pixels[:, ::32, ::32]}
        check_values(inputs, expected, f"{graph.id}/input", atol=1e-5)
        check_values(get_raw_outputs(model(images, True), 0), expected, f"{graph.id}/raw")
        positions = compute_sine_positions(model.backbone(images)[-1], 256)
        trace["backbone.1"] = positions[0, :3, :3, :8].permute(2, 0, 1)
        check_values(trace, expected, f"{graph.id}/trace")


@pytest.mark.slow
def test_batches_match_authors(imported, graphs, expected):
    outputs = imported.model(build_entities(imported, graphs, "sgdet").images)
    for index, graph in enumerate(graphs):
        check_values(get_raw_outputs(outputs, index), expected, f"{graph.id}/raw")

    run = sgg.load(imported.path, device="cpu", settings={"padding": "released"})
    outputs = run.model(build_entities(run, graphs[:2], "sgdet").images)
    for index, graph in enumerate(graphs[:2]):
        raw = get_raw_outputs(outputs, index)
        sampled = {name: raw[name][::10] for name in ("entity_boxes", "predicate_logits")}
        check_values(sampled, expected, f"{graph.id}/padded")


@pytest.mark.slow
def test_triplets_match_authors(imported, graphs, expected):
    for prediction in imported.predict_split(sgg.Split.from_graphs(graphs), "sgdet"):
        (subject, object), name = prediction.pairs.T, prediction.id
        predicates, scores = prediction.get_top_predicates()
        labels = {"subject_labels": prediction.labels[subject], "predicates": predicates}
        labels["object_labels"] = prediction.labels[object]
        boxes = {"subject_boxes": prediction.boxes[subject]}
        boxes["object_boxes"] = prediction.boxes[object]
        # Lower ranks have near-ties, so the rows of `final` are aligned by their boxes.
        distances = np.abs(
            expected[f"{name}/final/subject_boxes"][:, None] - boxes["subject_boxes"]
        )
        for group, rows in {"top20": slice(20), "final": distances.sum(-1).argmin(1)}.items():
            prefix = f"{name}/{group}"
            check_values({"scores": scores[rows]}, expected, prefix, atol=0, rtol=1e-3)
            check_values({k: v[rows] for k, v in boxes.items()}, expected, prefix, atol=0.05)
            for field, values in labels.items():
                # -1 is the authors' unused logit. A prediction has its best class instead.
                is_class = (expected_labels := expected[f"{prefix}/{field}"]) >= 0
                np.testing.assert_array_equal(values[rows][is_class], expected_labels[is_class])


@pytest.mark.slow
@torch.no_grad()
def test_losses_and_matches_match_authors(imported, graphs, expected):
    model = sgg.load(imported.path, device="cpu").model
    entities, truth = build_entities(imported, graphs[:1], "sgdet"), Truth.from_graphs(graphs[:1])
    for group, layers in {"eval_loss": [6], "loss": range(1, 7)}.items():
        losses = model.train(group == "loss").losses(entities, truth)
        values = {"total": sum_losses(losses)}
        for layer in layers:
            suffix = "" if layer == 6 else f"_{layer - 1}"
            for name, source_name in LOSS_NAMES.items():
                values[f"loss_{source_name}{suffix}"] = losses[f"{name}/{layer}"].value
        check_values(values, expected, f"landscape/{group}", atol=0, rtol=1e-3)

    criterion = RelTRCriterion(model(entities.images, all_layers=True), truth)
    matches = {"entities": criterion.entity_matches, "triplets": criterion.triplet_matches}
    for name, query_count in {"entities": 100, "triplets": 200}.items():
        matches[name] = matches[name][1:, matches[name][0] == 5].T % query_count
    weights = ~criterion.find_detected_endpoints()[:, -1, 0]
    weights[:, matches["triplets"][:, 0]] = True
    matches["subject_weights"], matches["object_weights"] = weights
    check_values(matches, expected, "landscape/match", atol=0)


def build_tiny_weights(dim=8):
    """Return random tensors with the authors' names, and one layer in each stack."""
    encoder, decoder = "transformer.encoder.layers.0", "transformer.decoder.layers.0"
    nn, roles = torch.nn, ("entity", "sub", "obj")
    modules = {
        "backbone.0.body": Backbone("tiny").body,
        "input_proj": nn.Conv2d(128, dim, 1),
        "entity_embed": nn.Embedding(3, 2 * dim),
        "triplet_embed": nn.Embedding(5, 3 * dim),
        "so_embed": nn.Embedding(2, dim),
        "so_mask_conv.1": nn.Conv2d(2, 4, 3),
        "so_mask_conv.3": nn.BatchNorm2d(4),
        "so_mask_conv.5": nn.Conv2d(4, 2, 3),
        "so_mask_conv.7": nn.BatchNorm2d(2),
        "so_mask_fc.0": nn.Linear(128, 6),
        "so_mask_fc.2": nn.Linear(6, 3),
        "rel_class_embed.layers.0": nn.Linear(2 * dim + 3, dim),
        "rel_class_embed.layers.1": nn.Linear(dim, 52),
    }
    attentions = ["self_attn_entity", "self_attn_so", "cross_sub_entity", "cross_obj_entity"]
    attentions += [f"cross_attn_{role}" for role in roles]
    for name in [f"{encoder}.self_attn", *(f"{decoder}.{name}" for name in attentions)]:
        modules[name] = nn.MultiheadAttention(dim, 2)
    norms = [f"{decoder}.norm{index}_{role}" for index in (1, 2, 3) for role in roles]
    for name in [f"{encoder}.norm1", f"{encoder}.norm2", f"{decoder}.norm2_so", *norms]:
        modules[name] = nn.LayerNorm(dim)
    for layer, suffix in [(encoder, ""), *((decoder, f"_{role}") for role in roles)]:
        modules[f"{layer}.linear1{suffix}"] = nn.Linear(dim, 12)
        modules[f"{layer}.linear2{suffix}"] = nn.Linear(12, dim)
    for role in roles:
        modules[f"{role}_class_embed"] = nn.Linear(dim, 152)
        for index, output_dim in enumerate((dim, dim, 4)):
            modules[f"{role}_bbox_embed.layers.{index}"] = nn.Linear(dim, output_dim)
    weights = {}
    for name, module in modules.items():
        weights |= module.state_dict(prefix=f"{name}.")
    return weights


def import_weights(directory, weights, **options):
    entries = {"args": Namespace(**options)} if options else {}
    torch.save({"model": weights, **entries}, path := directory / "checkpoint.pth")
    settings = {"short_side": 64, "long_side": 64}
    return sgg.import_checkpoint(path, directory / "run", settings=settings, device="cpu")


@pytest.mark.parametrize(("options", "head_count"), [({}, 8), ({"nheads": 2}, 2)])
def test_tiny_checkpoint_imports_and_predicts(tmp_path, options, head_count):
    weights = build_tiny_weights()
    weights["backbone.0.body.bn1.num_batches_tracked"] = torch.tensor(1)
    weights["sub_class_embed.bias"][8] = weights["rel_class_embed.layers.1.bias"][50] = 100
    run = import_weights(tmp_path, weights, **options)
    assert run.vocabulary == VG150_VOCABULARY
    assert run.info.config.settings["heads"] == head_count
    prediction = run.predict(Image.new("RGB", (80, 60))).prediction
    assert prediction.labels[prediction.pairs[:, 0]].tolist() == [7] * 5
    assert prediction.get_top_predicates()[0].tolist() == [49] * 5


@pytest.mark.parametrize(
    ("name", "value"), [("dilation", True), ("pre_norm", True), ("position_embedding", "learned")]
)
def test_unsupported_option_is_rejected_by_name(tmp_path, name, value):
    with pytest.raises(sgg.InputError, match=f"{name} is {value!r}"):
        import_weights(tmp_path, build_tiny_weights(), **{name: value})


@pytest.mark.parametrize(
    ("name", "message"),
    [("obj_class_embed.bias", "obj_class_embed.bias"), ("so_embed.weight", "Missing key")],
)
def test_missing_tensor_is_rejected(tmp_path, name, message):
    weights = build_tiny_weights()
    del weights[name]
    with pytest.raises(sgg.InputError, match=message):
        import_weights(tmp_path, weights)
