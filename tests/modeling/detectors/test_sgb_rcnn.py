"""Scene-Graph-Benchmark's detector at a tiny size: its batches, its regions and its heads."""

from functools import partial

import numpy as np
import pytest
import torch
from torchvision.ops import roi_align

import sgg
from sgg.modeling.detectors.region_pooling import align_regions
from sgg.modeling.entity_builder import EntityBuilder
from sgg.structures.padded import PaddedTensor
from tests.checkpoints.sgb_fixtures import PYRAMID_DIM, write_tiny_checkpoint
from tests.model_fixtures import SMALL
from tests.modeling.detectors.helpers import load_batch

NEEDS = ("features", "union", "detector_outputs")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def imported_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sgb-rcnn")
    path = write_tiny_checkpoint(directory, len(data.vocabulary.objects))
    return sgg.import_checkpoint(path, directory / "run", data=data, device="cpu")


def build_entities(detector, graphs, task, precision="fp32"):
    label_count = detector.network.roi_heads.box_predictor.cls_score.out_features - 1
    builder = EntityBuilder(detector, NEEDS, label_count, sgg.Task.parse(task))
    batch = load_batch(detector, graphs, *builder.feature_names, precision=precision)
    return builder.build_entities(batch)


@pytest.mark.parametrize(("output_size", "sampling_ratio"), [(7, 2), (1, 14)])
def test_align_regions_equals_torchvision_on_each_map(output_size, sampling_ratio):
    torch.manual_seed(0)
    maps = [torch.randn(9, 5, 3), torch.randn(4, 11, 3)]
    boxes = torch.rand(40, 2, 2).sort(1).values.flatten(1) * 16 - 3
    boxes[0, 2:] = boxes[0, :2]
    padded, image_indices = PaddedTensor.from_tensors(maps), torch.arange(80) // 40
    actual = align_regions(padded, image_indices, boxes.tile(2, 1), output_size, sampling_ratio)
    expected = [
        roi_align(x.permute(2, 0, 1)[None], [boxes], output_size, 1, sampling_ratio) for x in maps
    ]
    assert_close(actual.permute(0, 3, 1, 2), torch.cat(expected))
    assert align_regions(padded, image_indices[:0], boxes[:0], 7, 2).shape == (0, 7, 7, 3)


@pytest.mark.parametrize("filter_duplicates", [True, False])
@torch.no_grad()
def test_padded_pass_equals_single_images(imported_run, mixed, monkeypatch, filter_duplicates):
    detector = imported_run.detector
    monkeypatch.setattr(detector, "filter_duplicates", filter_duplicates)

    def run_pass(graphs):
        images, boxes = load_batch(detector, graphs, "images", "boxes").features.values()
        encoding, mask = detector.encode_inputs(images), boxes.get_mask()
        parts = (*detector.detect_objects(encoding), detector.extract_box_features(encoding, boxes))
        regions = detector.pool_regions(encoding, mask.nonzero()[:, 0], boxes.values[mask], 7)
        columns = [*(part.unpad() for part in parts), regions.split(boxes.counts.tolist())]
        return list(zip(*columns, strict=True))

    assert_close(run_pass(mixed), [run_pass([graph])[0] for graph in mixed])


def test_selection_limits_classes_in_proposal_order_and_keeps_ties(imported_run, monkeypatch):
    detector = imported_run.detector
    monkeypatch.setattr(detector, "class_detections", 2)
    monkeypatch.setattr(detector, "max_detections", 2)
    scores = torch.tensor([[[0.2, 0.1], [0.3, 0.0], [0.7, 0.2]], [[0.0, 0.0]] * 3])
    indices, labels, counts = detector._select_detections(scores)
    assert (indices[0].tolist(), labels[0].tolist()) == ([0, 1, 2], [0, 0, 1])
    assert np.array_equal(counts, [[3], [0]])


@pytest.mark.parametrize("task", ["sgcls", "sgdet"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_entities_have_detector_outputs(imported_run, mixed, task, precision):
    entities = build_entities(imported_run.detector, mixed, task, precision)
    mask, logits = entities.mask, entities.detector_logits
    probs = logits.softmax(-1)[..., :-1] if task == "sgdet" else logits[..., :-1].softmax(-1)
    assert_close(probs[mask], entities.label_probs[mask])
    assert entities.network_sizes.tolist() == [[128, 58], [56, 128], [64, 64], [85, 64]]
    image_indices, boxes = mask.nonzero()[:, 0], entities.boxes[mask]
    box_regions = entities.box_regions(image_indices, boxes, 7)
    levels = entities.regions(image_indices, boxes, 7).split(PYRAMID_DIM, 1)
    assert len(levels) == 4 and box_regions.dtype == torch.float32
    assert_close(box_regions, levels[0])  # every box is small
    if task == "sgdet":
        assert_close(entities.class_boxes[mask][range(len(boxes)), entities.labels[mask]], boxes)


def test_images_may_have_no_detection(imported_run, mixed, monkeypatch):
    monkeypatch.setattr(imported_run.detector, "min_score", 1.0)
    assert not build_entities(imported_run.detector, mixed, "sgdet").mask.any()


def test_pairwise_head_trains_on_imported_detector(imported_run, data, tmp_path):
    options = {"detector": imported_run.path, "settings": SMALL["motifs-confidence"]}
    run = sgg.train("motifs-confidence", data, out=tmp_path / "run", **options)
    assert 0 <= run.evaluate(data, "sgdet").metrics["R@100"] <= 1


def test_training_is_rejected_with_import_command(data, tmp_path):
    with pytest.raises(sgg.InputError, match="sgg import-checkpoint"):
        sgg.train("sgb-rcnn", data, out=tmp_path / "run")
