"""The DETR adapter, its loss, and its features with and without padding."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import generalized_box_iou
from torchvision.transforms.v2.functional import normalize
from transformers.loss.loss_for_object_detection import HungarianMatcher, ImageLoss

import sgg
from sgg.data.dataset import SceneGraphDataset
from sgg.data.loader import collate_samples
from sgg.modeling.detectors.class_rows import (
    find_source_rows,
    get_trained_classes,
    remap_classifier,
)
from sgg.modeling.detectors.detr import Detr
from sgg.modeling.feature_extractor import FeatureExtractor, compute_feature
from sgg.modeling.matcher import compute_detr_losses
from sgg.structures.batch import SampleIndex
from sgg.structures.boxes import compute_giou, from_cxcywh, to_cxcywh
from sgg.structures.features import get_tensors
from sgg.structures.images import IMAGENET_STATISTICS
from sgg.structures.losses import sum_losses
from sgg.utils.device import CPU, ExecutionConfig


@pytest.fixture
def extractor(detector):
    return FeatureExtractor(detector.get_detector(CPU), ExecutionConfig(cache=False))


def load_inputs(extractor, graphs):
    dataset = extractor.attach_request(SceneGraphDataset(graphs), ["images", "boxes"])
    return collate_samples(dataset.__getitems__(list(map(SampleIndex, range(len(graphs))))))


def test_class_rows_are_remapped_by_name():
    source_names = {0: "person", 1: "traffic light", 2: "couch"}
    rows = find_source_rows(["Sofa", "托盘", "traffic_light", "man", "woman"], source_names)
    assert rows == [2, None, 1, 0, 0]
    source, x = nn.Linear(3, 4), torch.randn(3)
    before, after = source(x).exp(), remap_classifier(source, rows, source_names)(x).exp()
    expected = torch.stack([before[2], before[1], before[0] / 2, before[0] / 2, before[3]])
    torch.testing.assert_close(after[[0, 2, 3, 4, 5]], expected)


def test_exact_name_precedes_alias_unless_coco_never_annotates_it():
    assert find_source_rows(["man", "boy"], {0: "person", 1: "man"}) == [1, 0]
    coco = dict.fromkeys(range(91), "other") | {1: "person", 26: "hat", 67: "dining table"}
    assert find_source_rows(["hat", "desk"], get_trained_classes(coco | {69: "desk"})) == [None, 67]


def test_giou_equals_torchvision():
    boxes = from_cxcywh(torch.rand(9, 4))
    expected = generalized_box_iou(boxes, boxes)
    torch.testing.assert_close(compute_giou(boxes[:, None], boxes), expected)


@pytest.mark.parametrize("layer_count", [1, 3])
def test_loss_of_each_layer_equals_transformers(mixed, layer_count):
    torch.manual_seed(0)
    layers = [(torch.randn(4, 10, 5), torch.rand(4, 10, 4)) for _ in range(layer_count)]
    truth = sgg.Truth.from_graphs(mixed)
    targets = [
        {"class_labels": labels[mask], "boxes": to_cxcywh(boxes[mask])}
        for labels, boxes, mask in zip(truth.labels, truth.boxes, truth.mask, strict=True)
    ]
    criterion, expected = ImageLoss(HungarianMatcher(1, 5, 2), 4, 0.1, ["labels", "boxes"]), []
    for logits, boxes in layers:
        reference = criterion({"logits": logits, "pred_boxes": boxes}, targets)
        expected += [reference["loss_ce"], 5 * reference["loss_bbox"], 2 * reference["loss_giou"]]
    actual = compute_detr_losses([(logits, from_cxcywh(boxes)) for logits, boxes in layers], truth)
    torch.testing.assert_close([term.value for term in actual.values()], expected)


@torch.no_grad()
def test_adapter_equals_plain_forward_pass(extractor, mixed):
    batch = extractor.extract_features(load_inputs(extractor, mixed[:1]), ["images", "candidates"])
    pixels = normalize(batch.features["images"].to_float(), *IMAGENET_STATISTICS)
    expected, (boxes, probs) = extractor.detector.network(pixels), batch.features["candidates"]
    tolerance = {"atol": 2e-2, "rtol": 0}  # features are rounded to half precision
    torch.testing.assert_close(probs.values, expected.logits.softmax(-1)[..., :-1], **tolerance)
    expected_boxes = from_cxcywh(expected.pred_boxes).clamp(0, 1)
    torch.testing.assert_close(boxes.values, expected_boxes, **tolerance)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("encoding", 1e-4),
        *((name, 5e-3) for name in ("encoder_map", "query_features", "reduced_maps")),
        *((name, 5e-3) for name in ("box_features", "box_label_probs", "detection_features")),
    ],
)
@torch.no_grad()
def test_feature_of_padded_batch_equals_single_images(extractor, mixed, name, tolerance):
    padded = compute_feature(name, extractor.specs, load_inputs(extractor, mixed).features)
    for index, graph in enumerate(mixed):
        single = compute_feature(name, extractor.specs, load_inputs(extractor, [graph]).features)
        for actual, expected in zip(get_tensors(padded), get_tensors(single), strict=True):
            pair = actual.unpad()[index], expected.unpad()[0]
            torch.testing.assert_close(*pair, atol=tolerance, rtol=tolerance)


def test_gradient_of_padded_batch_equals_single_images(extractor, mixed):
    detr = extractor.detector
    module = detr.get_trainable_part("all")[0]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def compute_gradient(graphs):
        batch = load_inputs(extractor, graphs)
        layers = detr.compute_queries(batch.features, "all")[1].layers
        total = sum(term.total for term in compute_detr_losses(layers, batch.targets).values())
        return torch.cat([g.flatten() for g in torch.autograd.grad(total, parameters)])

    expected = sum(compute_gradient([graph]) for graph in mixed)
    assert (compute_gradient(mixed) - expected).norm() < 1e-3 * expected.norm()


@torch.no_grad()
def test_dense_head_loss_of_padded_batch_equals_single_images(extractor, mixed):
    def compute_terms(graphs):
        batch = extractor.extract_features(load_inputs(extractor, graphs), ["reduced_maps"])
        losses = extractor.detector.dense.compute_losses(
            batch.features["reduced_maps"], batch.targets
        )
        assert sum_losses(losses).isfinite()
        return np.array([[float(value) for value in term] for term in losses.values()])

    graphs = [*mixed, mixed[0].replace(boxes=[], labels=[], relations=[])]
    expected = sum(compute_terms([graph]) for graph in graphs)
    np.testing.assert_allclose(compute_terms(graphs), expected, rtol=1e-4)


def test_missing_source_is_reported(data, tmp_path):
    with pytest.raises(sgg.InputError, match="Cannot load the DETR"):
        Detr.from_pretrained(data.vocabulary, source=str(tmp_path))
