"""A detector's source is loaded completely and run as its library runs it, or it is rejected."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import torchvision
import transformers
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import sgg
from sgg.modeling.detectors import faster_rcnn
from sgg.modeling.detectors.class_rows import match_classes
from sgg.modeling.detectors.detr import Detr
from sgg.modeling.detectors.faster_rcnn import FasterRcnn
from tests.modeling.detectors.helpers import detect_objects, load_images

VOCABULARY = sgg.Vocabulary(["bolt", "nut", "washer"], "x")


@pytest.fixture
def load_faster_rcnn(monkeypatch):
    def load_weights(weights, backbone="resnet18-fpn", **settings):
        monkeypatch.setattr(faster_rcnn, "_read_source_weights", lambda source, backbone: weights)
        return FasterRcnn.from_pretrained(VOCABULARY, source="a.pth", backbone=backbone, **settings)

    return load_weights


@pytest.fixture(scope="module")
def user_weights():
    return FasterRcnn(3, backbone="resnet18-fpn").network.state_dict()


@torch.no_grad()
def test_faster_rcnn_v2_with_user_classes_equals_torchvision(load_faster_rcnn, mixed):
    torch.manual_seed(0)
    reference = detection.fasterrcnn_resnet50_fpn_v2(
        num_classes=4, min_size=96, rpn_post_nms_top_n_test=9, box_nms_thresh=1
    ).eval()
    for module in reference.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(1, 3)
    settings = {"short_side": 96, "proposals": 9, "nms": 1, "min_score": 0}
    detector = load_faster_rcnn(reference.state_dict(), "resnet50-fpn", **settings)
    assert detector.get_architecture() == {"backbone": "resnet50-fpn", "proposals": 9, "version": 2}
    actual = detect_objects(detector, mixed[3])
    (expected,) = reference(list(load_images(detector, mixed[3]).to_float()))
    assert actual.labels[0] == expected["labels"][0] - 1
    torch.testing.assert_close(actual.label_probs[0].max(), expected["scores"][0])
    torch.testing.assert_close(actual.boxes[0] * torch.tensor([128, 96] * 2), expected["boxes"][0])


def test_coco_detector_has_zero_eps_unless_its_architecture_lacks_it(load_faster_rcnn):
    def get_eps(detector):
        return {m.eps for m in detector.modules() if isinstance(m, FrozenBatchNorm2d)}

    with torch.device("meta"):
        weights = FasterRcnn(90).network.state_dict()
        architecture = load_faster_rcnn(weights, "resnet50-fpn").get_architecture()
        assert get_eps(FasterRcnn.from_config(VOCABULARY, architecture)) == {0}
        assert get_eps(FasterRcnn.from_config(VOCABULARY, architecture, norm_eps=0.5)) == {0.5}
        del architecture["norm_eps"]
        assert get_eps(FasterRcnn.from_config(VOCABULARY, architecture)) == {1e-5}


def test_faster_rcnn_rejects_missing_unexpected_and_mismatched(load_faster_rcnn, user_weights):
    weights = user_weights | {
        "extra.weight": torch.ones(1),
        "rpn.head.bbox_pred.bias": torch.ones(1),
    }
    del weights["roi_heads.box_head.fc7.bias"]
    with pytest.raises(sgg.InputError) as error:
        load_faster_rcnn(weights)
    assert str(error.value).splitlines()[:4] == [
        "a.pth is not a resnet18-fpn.",
        "Tensors of another shape: rpn.head.bbox_pred.bias.",
        "Missing tensors: roi_heads.box_head.fc7.bias.",
        "Unexpected tensors: extra.weight.",
    ]


def test_deeper_backbone_is_rejected(load_faster_rcnn):
    with torch.device("meta"), pytest.raises(sgg.InputError, match=r"Unexpected.*layer1\.2"):
        load_faster_rcnn(torchvision.models.resnet34().state_dict())


def test_classes_match_by_index_by_file_or_not_at_all(tmp_path):
    names, published = VOCABULARY.objects, {0: "nut", 1: "cat", 2: "dog"}
    (path := tmp_path / "classes.txt").write_text("washer\nscrew\nbolt\nnut\n")
    assert match_classes(names, "a.pth", 3, {}) == [0, 1, 2]
    assert match_classes(names, "a.pth", 3, published, "dataset") == [0, 1, 2]
    assert match_classes(names, "a.pth", 3, published, "source") == [None, 0, None]
    assert match_classes(names, "a.pth", 4, {}, str(path)) == [2, 3, 0]
    assert match_classes(names, "a.pth", 4, {}, "reset") == [None] * 3
    for arguments in [(4, {}), (3, published), (4, {}, "dataset"), (3, {}, "source")]:
        with pytest.raises(sgg.InputError, match=r"unnamed classes of a\.pth"):
            match_classes(names, "a.pth", *arguments)
    with pytest.raises(sgg.InputError, match=r"4 lines, but a\.pth has 5 classes"):
        match_classes(names, "a.pth", 5, {}, str(path))
    with pytest.raises(sgg.InputError, match="Invalid setting classes=datset"):
        match_classes(names, "a.pth", 3, {}, "datset")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("bbox_predictor.layers.0.bias", None, "Missing tensors"),
        ("bbox_predictor.layers.0.bias", torch.ones(1), "Tensors of another shape"),
        ("extra.bias", torch.ones(1), "Unexpected tensors"),
    ],
)
def test_detr_rejects_partial_weights(tiny_detr, tmp_path, name, value, message):
    path = shutil.copytree(tiny_detr["source"], tmp_path / "source") / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes()) | {name: value}
    safetensors.torch.save_file({k: v for k, v in weights.items() if v is not None}, path)
    with pytest.raises(sgg.InputError, match=f"{message}: {name}"):
        Detr.from_pretrained(VOCABULARY, source=str(path.parent))


def test_detr_keeps_unnamed_classes_and_its_pixel_statistics(tiny_detr, mixed, tmp_path):
    network = transformers.DetrForObjectDetection.from_pretrained(tiny_detr["source"])
    network.config.id2label = {row: f"LABEL_{row}" for row in range(3)}
    network.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.25}')
    detector = Detr.from_pretrained(VOCABULARY, source=str(tmp_path))
    torch.testing.assert_close(detector.network.state_dict(), network.state_dict())
    restored = Detr.from_config(VOCABULARY, json.loads(json.dumps(detector.get_architecture())))
    images = load_images(restored, mixed[2])
    torch.testing.assert_close(restored._normalize_pixels(images), images.to_float() * 4 - 2)


def test_loading_detr_restores_transformers_logging(tiny_detr):
    logging = transformers.logging
    expected = logging.get_verbosity(), logging.is_progress_bar_enabled()
    assert expected[0] != logging.ERROR
    Detr.from_pretrained(VOCABULARY, source=str(tiny_detr["source"]))
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == expected


@torch.no_grad()
def test_rt_detr_equals_transformers_on_unnormalised_pixels(mixed, tmp_path):
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    config = transformers.RTDetrConfig(
        backbone_config=transformers.RTDetrResNetConfig(**sizes, out_indices=[2, 3, 4]),
        id2label=dict(enumerate(VOCABULARY.objects)),
        encoder_in_channels=[8] * 3,
        decoder_in_channels=[32] * 3,
        decoder_layers=2,
        num_queries=10,
        **dict.fromkeys(
            ["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32
        ),
    )
    reference = transformers.RTDetrForObjectDetection(config).eval()
    reference.save_pretrained(tmp_path)
    detector = Detr.from_pretrained(VOCABULARY, source=str(tmp_path), short_side=64)
    images = load_images(detector, mixed[2])
    pixels = images.to_float()
    assert not transformers.RTDetrImageProcessor.do_normalize
    assert detector._normalize_pixels(images).equal(pixels)
    torch.testing.assert_close(detector.network(pixels).logits, reference(pixels).logits)

    architecture = detector.get_architecture()
    del architecture["pixel_statistics"]
    for is_normalised, expected in [(True, images.normalize_pixels()), (False, pixels)]:
        stored = architecture | {"normalised_pixels": is_normalised}
        assert (
            Detr.from_config(VOCABULARY, stored, short_side=64)
            ._normalize_pixels(images)
            .equal(expected)
        )
