"""Imported Motifs and causal Motifs of Scene-Graph-Benchmark, against the authors' outputs."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import sgg
from sgg.baselines.sgb import features
from sgg.inference.split_predictor import SplitPredictor
from tests.checkpoints.golden import get_image_path, read_outputs, write_checkpoint

IMAGES = ("sgb-landscape", "sgb-portrait", "sgb-small")
FEATURE_TOLERANCE, SCORE_TOLERANCE, BOX_TOLERANCE = 2e-3, 5e-4, 0.02


@pytest.fixture(scope="module", params=["sgb-motifs", "sgb-causal-motifs"])
def imported_run(request, shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    path = write_checkpoint(shared, request.param, directory / "checkpoint")
    run = sgg.import_checkpoint(path, directory / "run", device="cpu")
    run.extractor.cache = None
    yield run
    shutil.rmtree(directory)


class GoldenOutputs:
    """The authors' tensors, and the names of those that have been read."""

    def __init__(self, arrays):
        self.arrays, self.checked_names = arrays, set()

    def get_array(self, name):
        self.checked_names.add(name)
        return self.arrays[name]

    def assert_close(self, name, actual, tolerance=FEATURE_TOLERANCE):
        """Compare the leading rows and columns that are stored."""
        expected = self.get_array(name)
        actual = np.asarray(actual)[tuple(map(slice, expected.shape))]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


def check_prediction(golden, prefix, prediction):
    golden.assert_close(f"{prefix}/boxes", prediction.boxes, BOX_TOLERANCE)
    golden.assert_close(f"{prefix}/pred_labels", prediction.labels + 1, 0)
    golden.assert_close(f"{prefix}/pred_scores", prediction.scores, SCORE_TOLERANCE)
    expected_pairs = golden.get_array(f"{prefix}/rel_pair_idxs").tolist()
    actual_pairs = prediction.pairs.tolist()
    assert actual_pairs[:20] == expected_pairs[:20] and len(actual_pairs) == len(expected_pairs)
    scores = prediction.predicate_scores[list(map(actual_pairs.index, expected_pairs))]
    probs = np.column_stack([1 - scores.sum(1), scores])
    golden.assert_close(f"{prefix}/pred_rel_scores", probs, SCORE_TOLERANCE)
    golden.assert_close(f"{prefix}/pred_rel_labels", scores.argmax(1) + 1, 0)


def check_top_triplets(golden, prefix, prediction):
    scores = prediction.predicate_scores.max(1) * prediction.scores[prediction.pairs].prod(1)
    golden.assert_close(f"{prefix}/scores", scores, SCORE_TOLERANCE)
    golden.assert_close(f"{prefix}/predicates", prediction.predicate_scores.argmax(1), 0)
    for role, indices in zip(("subject", "object"), prediction.pairs.T, strict=True):
        golden.assert_close(f"{prefix}/{role}_boxes", prediction.boxes[indices], BOX_TOLERANCE)
        golden.assert_close(f"{prefix}/{role}_labels", prediction.labels[indices], 0)


@torch.no_grad()
def check_intermediates(golden, prefixes, model, entities, batch, effects):
    head, context, boxes = model.head, model.head.context, features.compute_network_boxes(entities)
    objects = context(entities)
    box_tensors = {
        "box_features": objects.edge_inputs[..., context.label.embedding_dim :],
        "position": context.position(entities),
        "object_context": objects.states,
        "edge_context": context.encode_edges(objects, entities.mask),
    }
    if not entities.labels_given:
        box_tensors["detector_logits"] = entities.detector_logits.roll(1, -1)
        box_tensors["object_logits"] = objects.label_logits.roll(1, -1)
    if "TDE" in effects:
        mean_inputs = head.mean_edge_input.mean.expand_as(objects.edge_inputs)
        mean_objects = objects._replace(edge_inputs=mean_inputs)
        box_tensors["counterfactual_edge_context"] = context.encode_edges(
            mean_objects, entities.mask
        )
    candidates = []
    for image, (prefix, count) in enumerate(zip(prefixes, entities.counts, strict=True)):
        order = batch.box_order[image, :count].argsort() if entities.boxes_given else range(count)
        order = list(map(int, order))
        golden.assert_close(f"{prefix}/input_boxes", boxes[image, order], BOX_TOLERANCE)
        for name, tensor in box_tensors.items():
            golden.assert_close(f"{prefix}/{name}", tensor[image, order])
        candidates += [(image, i, j) for i in order for j in order if i != j][:8]

    pairs = sgg.Pairs(*torch.tensor(candidates).T, entities)
    regions, indices = head.union.reduce_unions(pairs)
    masks = torch.stack(pairs.ends(features.compute_image_masks(entities)), 1)
    pair_tensors = {
        "union_pooled": regions[indices, :, 3, 3],
        "mask_features": head.union.masks(masks)[..., 3, 3],
        "union_features": head.union(pairs),
    }
    if "TDE" in effects:
        pair_tensors["geometry_features"] = head.geometry(features.compute_pair_boxes(pairs))
    for effect in effects:
        head.tde = effect == "TDE"
        logits = head(entities, pairs).logits
        logits = logits + model.bias(objects.labels, pairs, None) if model.bias else logits
        pair_tensors[f"{effect}/logits"] = logits.roll(1, -1)
    for name, tensor in pair_tensors.items():
        for prefix, rows in zip(prefixes, tensor.split(8), strict=True):
            golden.assert_close(f"{prefix}/{name}", rows)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_imported_run_matches_golden_outputs(imported_run, shared, task, monkeypatch):
    name, model = imported_run.info.config.model, imported_run.model
    golden, batches = GoldenOutputs(read_outputs(shared, name)), []
    effects = ["none", "TDE"] if name == "sgb-causal-motifs" else ["none"]
    images = [Image.open(get_image_path(shared, image)).convert("RGB") for image in IMAGES]
    graphs = [
        sgg.SceneGraph(
            id,
            *image.size,
            golden.arrays[f"{id}/given_boxes"],
            golden.arrays[f"{id}/given_labels"] - 1,
            [],
        )
        for id, image in zip(IMAGES, images, strict=True)
    ]
    start_prediction = SplitPredictor.start_prediction

    def record_batch(predictor, batch):
        batches.append(batch)
        return start_prediction(predictor, batch)

    monkeypatch.setattr(SplitPredictor, "start_prediction", record_batch)
    predictor = imported_run.create_predictor(sgg.Task.parse(task))
    predictions = {"none": list(predictor.predict_split(sgg.Split.from_graphs(graphs), images))}
    (batch,) = batches
    monkeypatch.setattr(model.head, "tde", "TDE" in effects, raising=False)
    if "TDE" in effects:  # on the same features, since the backbone takes most of the time
        predictions["TDE"] = start_prediction(predictor, batch).collect_predictions()
    for effect in effects:
        for image, prediction in zip(IMAGES, predictions[effect], strict=True):
            check_prediction(golden, f"{image}/{task}/{effect}", prediction)
            if task == "sgdet" and effect == "none":
                check_top_triplets(golden, f"{image}/top20", prediction)
    prefixes, entities = [f"{id}/{task}" for id in IMAGES], predictor.builder.build_entities(batch)
    check_intermediates(golden, prefixes, model, entities, batch, effects)
    groups = {task, "top20"} if task == "sgdet" else {task}
    assert golden.checked_names == {key for key in golden.arrays if key.split("/")[1] in groups}
