"""A tiny detector checkpoint, in the layout of Scene-Graph-Benchmark's output directory."""

import torch
import yaml

from sgg.modeling.detectors.sgb_network import compute_cell_anchors

PYRAMID_DIM, FEATURE_DIM = 8, 16
STEM_DIM, GROUPS, GROUP_DIM, BLOCKS = 4, 2, 2, (1, 1, 2, 1)
TINY_CONFIG = {
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.MAX_SIZE_TEST": 128,
    "MODEL.BACKBONE.CONV_BODY": "R-101-FPN",
    "MODEL.RPN.ANCHOR_STRIDE": [4, 8, 16, 32, 64],
    "MODEL.RPN.PRE_NMS_TOP_N_TEST": 100,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 10,
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST": 30,
    "MODEL.ROI_HEADS.DETECTIONS_PER_IMG": 6,
}


def generate_detector_tensors(object_count):
    """Return random weights under the authors' names, scaled so that activations stay near 1."""
    generator, tensors = torch.Generator().manual_seed(0), {}

    def add_layer(name, *shape, gain=1.0, has_bias=True):
        weight = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = weight * gain / weight[0].numel() ** 0.5
        if has_bias:
            tensors[f"{name}.bias"] = torch.randn(shape[0], generator=generator) * 0.1

    def add_body_layer(conv, norm, *shape, gain=1.0):
        add_layer(f"backbone.body.{conv}", *shape, gain=gain, has_bias=False)
        for name, mean in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            values = mean + torch.randn(shape[0], generator=generator) * 0.1
            tensors[f"backbone.body.{norm}.{name}"] = values.half()

    add_body_layer("stem.conv1", "stem.bn1", STEM_DIM, 3, 7, 7, gain=0.01)
    input_dim = STEM_DIM
    for index, block_count in enumerate(BLOCKS):
        hidden_dim, dim = GROUPS * GROUP_DIM << index, 4 * STEM_DIM << index
        shortcut = f"layer{index + 1}.0.downsample"
        add_body_layer(f"{shortcut}.0", f"{shortcut}.1", dim, input_dim, 1, 1)
        for block in (f"layer{index + 1}.{n}" for n in range(block_count)):
            shapes = (hidden_dim, input_dim), (hidden_dim, hidden_dim // GROUPS), (dim, hidden_dim)
            for n, (shape, size) in enumerate(zip(shapes, (1, 3, 1), strict=True), 1):
                add_body_layer(f"{block}.conv{n}", f"{block}.bn{n}", *shape, size, size)
            input_dim = dim
        add_layer(f"backbone.fpn.fpn_inner{index + 1}", PYRAMID_DIM, dim, 1, 1)
        add_layer(f"backbone.fpn.fpn_layer{index + 1}", PYRAMID_DIM, PYRAMID_DIM, 3, 3)
    add_layer("rpn.head.conv", PYRAMID_DIM, PYRAMID_DIM, 3, 3)
    add_layer("rpn.head.cls_logits", 4, PYRAMID_DIM, 1, 1)
    add_layer("rpn.head.bbox_pred", 16, PYRAMID_DIM, 1, 1, gain=0.3)
    add_layer("roi_heads.box.feature_extractor.fc6", FEATURE_DIM, PYRAMID_DIM * 49)
    add_layer("roi_heads.box.feature_extractor.fc7", FEATURE_DIM, FEATURE_DIM)
    add_layer("roi_heads.box.predictor.cls_score", object_count + 1, FEATURE_DIM, gain=3)
    add_layer("roi_heads.box.predictor.bbox_pred", 4 * (object_count + 1), FEATURE_DIM)
    for level, anchors in enumerate(compute_cell_anchors()):
        tensors[f"rpn.anchor_generator.cell_anchors.{level}"] = anchors.clone()
    return tensors


def write_tiny_checkpoint(directory, object_count=150, tensors=None, config=None):
    """Write model_final.pth and config.yml into `directory`, and return the checkpoint's path.

    Args:
        tensors: Further tensors, under the authors' names. None removes one.
        config: Further options, under dotted keys.
    """
    nested_config = {}
    for key, value in (TINY_CONFIG | (config or {})).items():
        *section_names, name = key.split(".")
        section = nested_config
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yml").write_text(yaml.safe_dump(nested_config))
    weights = generate_detector_tensors(object_count) | (tensors or {})
    model = {f"module.{name}": value for name, value in weights.items() if value is not None}
    torch.save({"model": model, "iteration": 1}, path := directory / "model_final.pth")
    return path
