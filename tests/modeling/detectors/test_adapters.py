"""FREQ and Motifs run all three tasks on each type of detector."""

import json
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torchvision
import transformers
from torch.nn import functional as F
from torchvision.models.detection.image_list import ImageList

import sgg
from sgg.data_prep.store import write_dataset
from sgg.modeling.detectors import faster_rcnn as faster_rcnn_module
from sgg.modeling.detectors import rcnn_ops
from sgg.modeling.detectors.dense import assign_cells, to_distribution
from sgg.modeling.detectors.faster_rcnn import FasterRcnn, _rename_weights
from sgg.structures import boxes as box_ops
from sgg.structures.entities import Truth
from sgg.structures.images import ImageBatch
from sgg.utils.weights import read_foreign_weights
from tests.evaluation.test_external_formats import Payload
from tests.model_fixtures import as_options
from tests.modeling.detectors.helpers import (
    check_batch_independence,
    detect_objects,
    load_batch,
    load_images,
    run_all_tasks,
)


@pytest.mark.parametrize("family", ["conditional_detr", "deformable_detr", "dab-detr"])
def test_detr_variant_supports_all_tasks(cli, scenes, tiny_detr, tmp_path, family):
    original = transformers.AutoConfig.from_pretrained(tiny_detr["source"])
    sizes = {
        k: getattr(original, k) for k in original.to_dict() if k.endswith(("r_layers", "ffn_dim"))
    }
    sizes["decoder_layers"] = 2
    config = transformers.AutoConfig.for_model(
        family,
        backbone_config=original.backbone_config,
        d_model=32,
        num_queries=10,
        id2label=original.id2label,
        **sizes,
    )
    network = transformers.AutoModelForObjectDetection.from_config(config)
    network.save_pretrained(tmp_path / "source")
    settings = tiny_detr | {"source": tmp_path / "source", "max_detections": 12, "short_side": 160}
    run_all_tasks(cli, scenes, tmp_path, "detr", settings)

    detector = sgg.load(tmp_path / "detector").detector.from_pretrained(
        sgg.Vocabulary(["hat", "kite"], "x"), source=str(tmp_path / "source")
    )
    name = next(name for name in network.state_dict() if "class" in name)
    assert detector.network.state_dict()[name][1].equal(network.state_dict()[name][1])
    batch = load_batch(
        detector,
        [
            graph.replace(labels=graph.labels % 2)
            for graph in sgg.open_dataset(scenes).split("train")[:2]
        ],
        "images",
    )
    with torch.no_grad():
        actual = detector._compute_losses(batch)
        with patch("sgg.modeling.detectors.detr_variants.SEPARABLE_LOSS_TYPES", ()):
            torch.testing.assert_close(actual, detector._compute_losses(batch), rtol=1e-4, atol=0)
    options = ("--data", scenes, "--detector", tmp_path / "detector", "--out", tmp_path / "sgtr")
    assert "original DETR" in cli("train", "sgtr", *options, fails=True).err


@pytest.mark.slow
def test_faster_rcnn_supports_all_tasks(cli, scenes, tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet.pth")
    settings = {"backbone": "resnet18-fpn", "source": tmp_path / "resnet.pth", "short_side": 64}
    settings |= {
        "steps": 2,
        "batch_size": 1,
        "proposals": 12,
        "max_detections": 6,
        "min_score": 0,
        "lr": 1e-5,
    }
    run_all_tasks(cli, scenes, tmp_path, "faster-rcnn", settings)
    options = as_options(settings | {"backbone": "resnet50-fpn"})
    command = ("train", "faster-rcnn", "--data", scenes, "--out", tmp_path / "mismatch", *options)
    assert "is not a resnet50-fpn" in cli(*command, fails=True).err


@pytest.fixture
def faster_rcnn():
    torch.manual_seed(0)
    detector = FasterRcnn(
        3, backbone="resnet18-fpn", short_side=96, proposals=9, nms=1, min_score=0
    )
    for layer in detector.network.roi_heads.box_predictor.children():
        layer.weight.data *= 0.02
    return detector


@torch.no_grad()
def test_faster_rcnn_detections_equal_torchvision(faster_rcnn, mixed):
    network = faster_rcnn.network
    network.transform.min_size, network.roi_heads.nms_thresh = (96,), 1
    actual = detect_objects(faster_rcnn, mixed[3])
    (expected,) = network(list(load_images(faster_rcnn, mixed[3]).to_float()))
    assert actual.labels[0] == expected["labels"][0] - 1
    torch.testing.assert_close(actual.label_probs[0].max(), expected["scores"][0])
    torch.testing.assert_close(actual.boxes[0] * torch.tensor([128, 96] * 2), expected["boxes"][0])


def test_faster_rcnn_batch_equals_single_images(faster_rcnn, mixed):
    check_batch_independence(faster_rcnn, mixed)


@pytest.fixture(params=["vgg16", "resnet18-fpn", "v2"])
def padded_case(request, monkeypatch):
    """A detector, a batch of three shapes, and torchvision's input for each image alone."""
    torch.manual_seed(0)
    monkeypatch.setattr(faster_rcnn_module, "VGG_FEATURE_DIM", 16)
    architecture = {"version": 2} if request.param == "v2" else {}
    settings = {"backbone": "resnet18-fpn" if architecture else request.param, "proposals": 30}
    detector = FasterRcnn.from_config(sgg.Vocabulary(["a", "b"], "x"), architecture, **settings)
    for name, value in detector.network.named_parameters():
        if name.endswith("bias"):  # so that unmasked padding is not zero
            value.data.normal_(std=0.05)
    rng, shapes = np.random.default_rng(0), [(96, 64, 3), (50, 130, 3), (64, 20, 3)]
    images = ImageBatch.from_arrays([rng.integers(256, size=x, dtype=np.uint8) for x in shapes])
    pixels = [images[i : i + 1].normalize_pixels() for i in range(len(images))]
    inputs = [
        ImageList(F.pad(x, (0, -x.shape[3] % 32, 0, -x.shape[2] % 32)), [x.shape[2:]])
        for x in pixels
    ]
    return detector, images, inputs


def extract_reference_maps(network, image):
    maps = network.backbone(image.tensors)
    return maps if isinstance(maps, dict) else {"0": maps}


@torch.no_grad()
def test_padded_proposals_and_regions_equal_torchvision(padded_case, monkeypatch):
    detector, images, inputs = padded_case
    network, encoding = detector.network, detector.encode_inputs(images)
    network.roi_heads.box_roi_pool.canonical_scale = 40  # so that the boxes use every level
    # The last two boxes are thinner than a cell, so RoIAlign samples beyond the map.
    boxes = [[0, 0, 1, 1], [0.1, 0.3, 0.6, 0.9], [0.98, 0.2, 1, 0.5], [0, 0.97, 0.3, 1]]
    boxes, image_indices = torch.tensor(boxes), torch.arange(3).repeat_interleave(4)
    regions = detector.pool_regions(encoding, image_indices, boxes.repeat(3, 1), 7)
    proposals = detector._generate_proposals(encoding).unpad()
    for i, image in enumerate(inputs):
        maps = extract_reference_maps(network, image)
        torch.testing.assert_close(proposals[i], network.rpn(image, maps)[0][0], atol=0.01, rtol=0)
        pixel_boxes = boxes * torch.tensor(image.image_sizes[0][::-1] * 2)
        expected = network.roi_heads.box_roi_pool(maps, [pixel_boxes], image.image_sizes)
        tolerance = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(regions[image_indices == i], expected, atol=tolerance, rtol=0)

    monkeypatch.setattr(rcnn_ops, "find_nonzero", lambda mask, n: mask.nonzero_static(size=n))
    assert detector.pool_regions(encoding, image_indices, boxes.repeat(3, 1), 7).equal(regions)


def test_padded_losses_and_gradients_equal_torchvision(padded_case):
    detector, images, inputs = padded_case
    network, boxes = detector.network.train(), torch.tensor([[2.0, 3, 18, 40], [5, 20, 19, 48]])
    network.roi_heads.fg_bg_sampler.batch_size_per_image = 4
    network.rpn._post_nms_top_n["training"] = 10
    targets = [{"boxes": boxes[:n], "labels": torch.tensor([1, 2])[:n]} for n in (2, 0, 1)]
    encoding = detector._build_encoding(images, detector._extract_maps(images, is_frozen=False))
    actual, expected = detector._compute_head_losses(encoding, targets, range(3)), []
    for seed, (image, target) in enumerate(zip(inputs, targets, strict=True)):
        torch.manual_seed(seed)
        maps = extract_reference_maps(network, image)
        proposals, losses = network.rpn(image, maps, [target])
        losses |= network.roi_heads(maps, proposals, image.image_sizes, [target])[1]
        expected.append({name.removeprefix("loss_"): loss for name, loss in losses.items()})
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    weight = next(value for value in network.backbone.parameters() if value.requires_grad)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(sum(sum(terms.values()) for terms in losses), weight)[0]
        for losses in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()


@pytest.mark.parametrize("max_boxes", [50, 1000])
def test_gpu_nms_path_equals_nms_of_each_group(monkeypatch, max_boxes):
    torch.manual_seed(0)
    boxes, probs = torch.rand(3, 20, 4, 2, 2).cumsum(3).flatten(3) - 1, torch.rand(3, 20, 4)
    expected = torch.zeros_like(probs)
    for image, label in np.ndindex(3, 4):
        kept = torchvision.ops.nms(boxes[image, :, label], probs[image, :, label], 0.3)
        expected[image, kept, label] = F.threshold(probs[image, kept, label], 0.2, 0)
    monkeypatch.setattr(box_ops, "MAX_NMS_BOXES", max_boxes)
    with patch.object(torch.Tensor, "is_cpu", False):
        actual = box_ops.suppressed_by_class(boxes, probs, 0.3, 0.2)
    assert actual.equal(expected)


def test_faster_rcnn_boxes_are_float32_under_bf16(faster_rcnn, mixed):
    batch = load_batch(faster_rcnn, mixed[:2], "detections", precision="bf16")
    dtypes = [part.values.dtype for part in batch.features["detections"]]
    assert dtypes == [torch.float32] * 2 + [torch.int64] + [torch.float32] * 2


def test_coco_rows_and_vgg_layers_are_mapped(tmp_path):
    coco = FasterRcnn(90, backbone="resnet18-fpn").network
    torch.save(coco.state_dict(), tmp_path / "coco.pth")
    settings = {"backbone": "resnet18-fpn", "source": str(tmp_path / "coco.pth")}
    detector = FasterRcnn.from_pretrained(sgg.Vocabulary(["bike", "hat", "man"], "x"), **settings)
    source, target = (network.roi_heads.box_predictor for network in (coco, detector.network))
    assert target.cls_score.weight[[0, 1, 3]].equal(source.cls_score.weight[[0, 2, 1]])
    assert target.bbox_pred.weight[12:].equal(source.bbox_pred.weight[4:8])
    with torch.device("meta"):
        vgg, weights = torchvision.models.vgg16(), FasterRcnn(3, backbone="vgg16").state_dict()
    expected = {n: v.shape for n, v in weights.items() if "backbone" in n or "box_head" in n}
    actual = {n: v.shape for n, v in _rename_weights(vgg.state_dict()).items()}
    assert len(expected) == 30 and expected.items() <= actual.items()


def test_file_detections_need_no_images(cli, data, tmp_path):
    records = [
        {
            "id": g.id,
            "objects": [
                {"box": (b + 1).tolist(), "label": data.vocabulary.objects[c], "score": 0.8}
                for b, c in zip(g.boxes, g.labels, strict=True)
            ],
        }
        for split in data.splits.values()
        for g in split
    ]
    splits = {
        name: sgg.Split.from_graphs([g.replace(image=None) for g in split])
        for name, split in data.splits.items()
    }
    write_dataset(sgg.Dataset("splits", data.vocabulary, splits), tmp_path / "d.h5")
    (tmp_path / "detections.jsonl").write_text("\n".join(map(json.dumps, records)))
    results = run_all_tasks(
        cli, tmp_path / "d.h5", tmp_path, "detections", {"file": tmp_path / "detections.jsonl"}
    )
    assert len({r.metrics["R@100"] for r in results if r.model == "freq"}) == 1, (
        "perfect detections"
    )

    names = sgg.Vocabulary(data.vocabulary.objects[::-1], data.vocabulary.predicates)
    remapped = sgg.Dataset(
        "remapped",
        names,
        {n: s.remap_classes(data.vocabulary, names, "") for n, s in splits.items()},
    )
    write_dataset(remapped, tmp_path / "reversed.h5")
    init_options = ("--init", tmp_path / "models/runs/freq-seed0")
    cli(
        "train",
        "freq",
        "--data",
        tmp_path / "reversed.h5",
        *init_options,
        "--out",
        tmp_path / "tuned",
    )
    assert (
        sgg.load(tmp_path / "tuned").evaluate(remapped, "sgdet", box_ap=True).metrics["box-AP50"]
        == 1
    )

    (tmp_path / "detections.jsonl").write_text(json.dumps(records[0]))
    options = (
        "--models",
        "freq",
        "--detector",
        "detections",
        "--set",
        f"detections.file={tmp_path}/detections.jsonl",
    )
    command = ("benchmark", "--data", tmp_path / "d.h5", "--out", tmp_path / "few", *options)
    assert "lacks 11 images, such as train-1" in cli(*command, fails=True).err
    (tmp_path / "detections.jsonl").write_text("\n".join(map(json.dumps, records[:12])))
    assert "has none of its images, such as test-0" in cli(*command, fails=True).err


def test_weights_pickle_may_contain_only_arrays(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": {"w": np.ones(2)}, "__author__": "x"}))
    assert read_foreign_weights(tmp_path / "a.pkl")["w"].tolist() == [1, 1]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": Payload(tmp_path / "ran")}))
    with pytest.raises(sgg.InputError, match="could run code"):
        read_foreign_weights(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()


def test_dense_head_assigns_cell_to_smallest_claiming_object():
    steps = (torch.arange(7) + 0.5) / 7
    centres = torch.cartesian_prod(steps, steps).flip(1)[None]
    boxes = [[0, 0, 100, 100], [49, 49, 49.5, 49.5], [0, 0, 30, 10]]
    targets = Truth.from_graphs([sgg.SceneGraph(0, 100, 100, boxes, [0, 0, 0], [])])
    objects, is_assigned = assign_cells(centres, torch.ones(1, 49, dtype=torch.bool), targets)
    actual = {cell: objects[0, cell].item() for cell in range(49) if is_assigned[0, cell]}
    assert actual == dict.fromkeys([16, 17, 18, 23, 25, 30, 31, 32], 0) | {24: 1, 0: 2, 1: 2}
    probs = to_distribution(torch.tensor([[0.6, 0.5, 0.3], [0.1, 0.2, 0.3]]))
    torch.testing.assert_close(probs, torch.tensor([[0.6, 0.25, 0.15], [0.1, 0.2, 0.3]]))
