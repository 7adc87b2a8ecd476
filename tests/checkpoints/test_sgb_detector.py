"""Scene-Graph-Benchmark's detector: the authors' outputs, and importing at a tiny size."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import sgg
from sgg.modeling.detectors import sgb_rcnn
from sgg.modeling.detectors.rcnn_ops import run_rpn_head
from sgg.modeling.detectors.sgb_network import compute_cell_anchors
from sgg.structures.padded import PaddedTensor
from tests.checkpoints.golden import get_image_path, read_outputs, write_checkpoint
from tests.checkpoints.sgb_fixtures import write_tiny_checkpoint
from tests.modeling.detectors.helpers import load_batch

IMAGES = ("sgb-landscape", "sgb-portrait", "sgb-small")
FEATURE_TOLERANCE, PROBABILITY_TOLERANCE, BOX_TOLERANCE = 2e-3, 5e-4, 0.02
STAGES = {"stem": "maxpool"} | {f"layer{n}": f"layer{n}" for n in range(1, 5)}


def assert_within(actual, expected, tolerance=FEATURE_TOLERANCE):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def sample_grid(feature_map, channel_count=8):
    """Return the first channels of `feature_map` [C, h, w] at its corners, edges and centre."""
    rows, columns = ([0, length // 2, length - 1] for length in feature_map.shape[1:])
    return feature_map[:channel_count, rows][:, :, columns]


@pytest.fixture(scope="module")
def golden_detector(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sgb-detector")
    path = write_checkpoint(shared, "sgb-detector", directory / "source")
    yield sgg.import_checkpoint(path, directory / "run", device="cpu").detector
    shutil.rmtree(directory)


def load_golden_case(shared, detector, names):
    """Return the images and the given boxes of `names` as a batch, and each image's outputs."""
    outputs, graphs, cases = read_outputs(shared, "sgb-detector"), [], []
    for name in names:
        case = {k.removeprefix(f"{name}/"): v for k, v in outputs.items() if k.startswith(name)}
        with Image.open(path := get_image_path(shared, name)) as image:
            case["size"] = image.size
        graphs.append(sgg.SceneGraph(name, *case["size"], [[0, 0, 9, 9]], [0], [], path))
        cases.append(case)
    boxes = [case["given_boxes"] / np.float32(case["size"] * 2) for case in cases]
    images = load_batch(detector, graphs, "images").features["images"]
    return images, PaddedTensor.from_arrays(boxes), cases


@pytest.mark.slow
@pytest.mark.parametrize("names", [*zip(IMAGES), IMAGES], ids="+".join)
@torch.no_grad()
def test_detector_equals_golden_outputs(shared, golden_detector, names, monkeypatch):
    detector, heads = golden_detector, golden_detector.network.roi_heads
    images, boxes, cases = load_golden_case(shared, detector, names)
    encoding = detector.encode_inputs(images)
    proposals = detector._generate_proposals(encoding)
    logits, deltas = heads.box_predictor(detector._embed_boxes(encoding, proposals.values[:, :20]))
    features = detector.extract_box_features(encoding, boxes)
    given_logits = detector.compute_box_logits(features).unpad()
    for index, case in enumerate(cases):
        assert_within(detector.get_network_sizes(encoding)[index], case["network_size"], 0)
        pyramid = [sample_grid(level.unpad()[index].permute(2, 0, 1)) for level in encoding[1:]]
        assert_within(pyramid, case["pyramid"])
        image_proposals = proposals.unpad()[index]
        assert_within(image_proposals[:20], case["proposals"][:20], BOX_TOLERANCE)
        distances = torch.cdist(image_proposals, torch.from_numpy(case["proposals"]), torch.inf)
        assert distances.shape == (100, 100) and distances.amin(0).max() < BOX_TOLERANCE
        assert_within(logits.split(20)[index][:, :16], case["proposal_logits"])
        assert_within(deltas.split(20)[index][:, :16], case["proposal_deltas"])
        given_boxes = boxes.unpad()[index]
        image_indices = torch.full((len(given_boxes),), index)
        pooled = detector.pool_box_regions(encoding, image_indices, given_boxes, 7)
        assert_within(pooled[:, 0], case["given_pooled"])
        assert_within(features.unpad()[index][:, :64], case["given_features"])
        assert_within(given_logits[index].roll(1, 1), case["given_logits"])

    for group, filter_duplicates in {"unique_detections": True, "detections": False}.items():
        monkeypatch.setattr(detector, "filter_duplicates", filter_duplicates)
        parts = (part.unpad() for part in detector.detect_objects(encoding)[:3])
        for case, detected_boxes, probs, labels in zip(cases, *parts, strict=True):
            assert_within(labels + 1, case[f"{group}/pred_labels"], 0)
            pixel_boxes = detected_boxes * torch.tensor(case["size"] * 2)
            assert_within(pixel_boxes, case[f"{group}/boxes"], BOX_TOLERANCE)
            scores = probs.gather(1, labels[:, None])[:, 0]
            assert_within(scores, case[f"{group}/pred_scores"], PROBABILITY_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGES)
@torch.no_grad()
def test_backbone_and_rpn_equal_golden_outputs(shared, golden_detector, name, monkeypatch):
    detector, activations, rpn_calls = golden_detector, {}, []
    images, _, (case,) = load_golden_case(shared, detector, [name])
    backbone = detector._get_fused_backbone(is_frozen=True)

    def record_output(key, module, inputs, output):
        activations[key] = output[0].clone()

    handles = [
        backbone.resnet.body[layer].register_forward_hook(partial(record_output, key))
        for key, layer in STAGES.items()
    ]
    encoding = detector.encode_inputs(images)
    for handle in handles:
        handle.remove()
    pixels = detector._normalize_pixels(images)[0]
    pixels = F.pad(pixels, (0, -pixels.shape[2] % 32, 0, -pixels.shape[1] % 32))
    assert_within(pixels[:, ::16, ::16], case["input"])
    for key in STAGES:
        assert_within(sample_grid(activations[key]), case[key])
    for index, level in enumerate(encoding[1:]):
        maps = PaddedTensor(level.values.permute(0, 3, 1, 2))
        output = run_rpn_head(detector.network.rpn.head, maps).values[0].permute(2, 3, 0, 1)
        assert_within(sample_grid(output[:, 0]), case["rpn_logits"][index])
        assert_within(sample_grid(output[:, 1:].flatten(0, 1), 16), case["rpn_deltas"][index])

    monkeypatch.setattr(sgb_rcnn, "select_top_boxes", lambda *args: rpn_calls.append(args))
    detector._generate_proposals(encoding)
    monkeypatch.setattr(detector, "level_proposals", 1)
    detector._generate_proposals(encoding)
    (_, scores, mask, _), (boxes, _, best_mask, _) = rpn_calls
    assert_within(scores[mask].topk(100).values, case["objectness"], PROBABILITY_TOLERANCE)
    assert_within(boxes[best_mask], case["level_proposals"], BOX_TOLERANCE)


@pytest.mark.slow
def test_resizing_levels_and_anchors_equal_golden_outputs(shared, golden_detector):
    outputs = read_outputs(shared, "sgb-detector")
    limits = golden_detector.resize_limits._replace(short_side=600)
    sizes = [limits.compute_size(size) for size in outputs["resize/input_sizes"].tolist()]
    assert_within(sizes, outputs["resize/output_sizes"], 0)
    levels = sgb_rcnn.assign_levels(torch.from_numpy(outputs["levels/boxes"]))
    assert_within(levels, outputs["levels/levels"], 0)
    assert_within(compute_cell_anchors(), golden_detector.network.rpn.cell_anchors, 0)


def test_stand_alone_settings_become_those_of_relation_models(tmp_path):
    config = {
        "MODEL.RPN.ANCHOR_STRIDE": "(4, 8, 16, 32, 64)",
        "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 2000,
        "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 256,
        "MODEL.ROI_HEADS.NMS_FILTER_DUPLICATES": False,
        "MODEL.ROI_HEADS.SCORE_THRESH": "2e-2",
    }
    path = write_tiny_checkpoint(tmp_path, config=config)
    detector = sgg.import_checkpoint(path, tmp_path / "default").detector
    assert (detector.proposals, detector.max_detections, detector.min_score) == (1000, 80, 0.02)
    assert detector.filter_duplicates and detector.resize_limits[:2] == (64, 128)
    settings = {"max_detections": 256, "filter_duplicates": False}
    detector = sgg.import_checkpoint(path, tmp_path / "alone", settings=settings).detector
    assert detector.max_detections == 256 and not detector.filter_duplicates


def test_missing_config_selects_released_settings(tmp_path):
    path = write_tiny_checkpoint(tmp_path)
    (tmp_path / "config.yml").unlink()
    assert sgg.import_checkpoint(path, tmp_path / "run").detector.resize_limits[:2] == (600, 1000)


@pytest.mark.parametrize("text", ["", "MODEL: [", "MODEL: &a {RPN: *a}", "A: !!python/name:id"])
def test_damaged_config_is_rejected(tmp_path, text):
    path = write_tiny_checkpoint(tmp_path)
    (tmp_path / "config.yml").write_text(text)
    with pytest.raises(sgg.InputError, match=r"config\.yml is not a Scene-Graph-Benchmark"):
        sgg.import_checkpoint(path, tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": {"MODEL.ATTRIBUTE_ON": True}}, "ATTRIBUTE_ON is True"),
        ({"config": {"MODEL.BACKBONE.CONV_BODY": "VGG-16"}}, "CONV_BODY is 'VGG-16'"),
        ({"config": {"MODEL.RPN.ANCHOR_STRIDE": "(16,)"}}, r"ANCHOR_STRIDE is \[16\]"),
        ({"config": {"MODEL.ROI_HEADS.DETECTIONS_PER_IMG": "all"}}, "max_detections=all"),
        ({"tensors": {"roi_heads.attribute.fc.weight": torch.ones(1)}}, "ATTRIBUTE_ON is True"),
        ({"tensors": {"rpn.extra.weight": torch.ones(1)}}, "rpn.extra.weight"),
        ({"tensors": {"rpn.anchor_generator.cell_anchors.4": None}}, "lacks .*cell_anchors.4"),
        ({"tensors": {"rpn.anchor_generator.cell_anchors.4": torch.ones(3)}}, "cell_anchors.4"),
        ({"tensors": {"backbone.body.layer2.0.bn2.bias": None}}, "layer2.0.bn2.bias"),
    ],
)
def test_unsupported_or_incomplete_checkpoint_is_rejected(tmp_path, changes, message):
    with pytest.raises(sgg.InputError, match=message):
        sgg.import_checkpoint(write_tiny_checkpoint(tmp_path, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
