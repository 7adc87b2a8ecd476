"""Stored runs load only while the `state_dict` keys of their models stay the same."""

import hashlib

import pytest
import torch

import sgg
from sgg.modeling.detectors.faster_rcnn import FasterRcnn
from sgg.modeling.detectors.from_file import FileDetections
from sgg.modeling.sketch.mgt import MGT
from sgg.modeling.sketch.sketchnet import SketchNet
from sgg.modeling.sketch.temporal.detector import InkDetector
from sgg.modeling.sketch.temporal.model import Temporal

VOCABULARY = sgg.Vocabulary(["a", "b"], "x")


def compute_keys_digest(model):
    return hashlib.sha256("\n".join(sorted(model.state_dict())).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("cls", "expected"),
    [(MGT, "392faf24fc703d5e"), (SketchNet, "f398833457d3a8be"), (Temporal, "5fb1324ad2476f25")],
)
def test_recogniser_keys_are_unchanged(cls, expected):
    with torch.device("meta"):
        assert compute_keys_digest(cls(VOCABULARY.objects)) == expected


@pytest.mark.parametrize(
    ("cls", "architecture", "settings", "expected"),
    [
        (InkDetector, {}, {}, "57c4b40653831686"),
        (FasterRcnn, {}, {}, "63094806216b52b0"),
        (FasterRcnn, {"version": 2}, {}, "5e279c6cff4444b7"),
        (FasterRcnn, {}, {"backbone": "vgg16"}, "3f772ac8ec6cb312"),
        (FileDetections, {"ranges": {}}, {}, "4c1ed72267b9bbff"),
    ],
)
def test_detector_keys_are_unchanged(cls, architecture, settings, expected):
    with torch.device("meta"):
        detector = cls.from_config(VOCABULARY, architecture, **settings)
    assert compute_keys_digest(detector) == expected
