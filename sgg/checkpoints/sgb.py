"""Scene-Graph-Benchmark's checkpoints: its detector, alone or with a relation head."""

import ast
from typing import Any

import torch
import yaml
from torch import Tensor

from sgg.checkpoints.base import Checkpoint, Conversion, ConvertedModule, flatten_config
from sgg.checkpoints.sgb_relation import convert_relation_head
from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import translate_read_errors
from sgg.data_prep.streams import open_text
from sgg.data_prep.task import Task
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.sgb_network import ASPECT_RATIOS, BOX_CODER_WEIGHTS, ROI_SIZE, STRIDES
from sgg.modeling.detectors.sgb_rcnn import BGR_MEAN, POOLED_STRIDES, SAMPLING_RATIO
from sgg.modeling.registry import get_registered_model
from sgg.utils.logging import logger

CODEBASE = "Scene-Graph-Benchmark"
DETECTOR = "sgb-rcnn"
CONFIG_NAMES = ("config.yml", "config.yaml")
RELATION_PREFIX = "roi_heads.relation."
PREDICATE_LAYERS = ("rel_compress", "vis_compress", "ctx_compress")
BACKBONES = ("R-50-FPN", "R-101-FPN", "R-152-FPN")
OPTIONAL_HEADS = ("attribute", "mask", "keypoint")
SUPPORTED_OPTIONS = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.ATTRIBUTE_ON": False,
    "MODEL.MASK_ON": False,
    "MODEL.KEYPOINT_ON": False,
    "MODEL.RETINANET_ON": False,
    "MODEL.RPN_ONLY": False,
    "MODEL.CLS_AGNOSTIC_BBOX_REG": False,
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.RESNETS.STEM_FUNC": "StemWithFixedBatchNorm",
    "MODEL.RESNETS.TRANS_FUNC": "BottleneckWithFixedBatchNorm",
    "MODEL.RESNETS.STAGE_WITH_DCN": [False] * 4,
    "MODEL.FPN.USE_GN": False,
    "MODEL.FPN.USE_RELU": False,
    "MODEL.RPN.USE_FPN": True,
    "MODEL.RPN.ANCHOR_STRIDE": list(STRIDES),
    "MODEL.RPN.MIN_SIZE": 0,
    "MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": list(BOX_CODER_WEIGHTS),
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": "FPN2MLPFeatureExtractor",
    "MODEL.ROI_BOX_HEAD.PREDICTOR": "FPNPredictor",
    "MODEL.ROI_BOX_HEAD.USE_GN": False,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": ROI_SIZE,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": SAMPLING_RATIO,
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": [1 / stride for stride in POOLED_STRIDES],
    "INPUT.PIXEL_MEAN": list(BGR_MEAN),
    "INPUT.PIXEL_STD": [1.0] * 3,
    "INPUT.TO_BGR255": True,
    "DATALOADER.SIZE_DIVISIBILITY": 32,
    "TEST.BBOX_AUG.ENABLED": False,
}
SETTING_OPTIONS = {
    "short_side": "INPUT.MIN_SIZE_TEST",
    "long_side": "INPUT.MAX_SIZE_TEST",
    "pre_nms_proposals": "MODEL.RPN.PRE_NMS_TOP_N_TEST",
    "proposal_nms": "MODEL.RPN.NMS_THRESH",
    "level_proposals": "MODEL.RPN.POST_NMS_TOP_N_TEST",
    "proposals": "MODEL.RPN.FPN_POST_NMS_TOP_N_TEST",
    "min_score": "MODEL.ROI_HEADS.SCORE_THRESH",
    "nms": "MODEL.ROI_HEADS.NMS",
    "class_detections": "MODEL.ROI_HEADS.POST_NMS_PER_CLS_TOPN",
    "filter_duplicates": "MODEL.ROI_HEADS.NMS_FILTER_DUPLICATES",
    "max_detections": "MODEL.ROI_HEADS.DETECTIONS_PER_IMG",
}
RENAMING_RULES = {
    r"backbone\.body\.(stem\.)?": "network.backbone.body.",
    **{
        rf"backbone\.fpn\.fpn_{part}{index + 1}\.": f"network.backbone.fpn.{part}_blocks.{index}.0."
        for part in ("inner", "layer")
        for index in range(len(POOLED_STRIDES))
    },
    r"rpn\.head\.conv\.": "network.rpn.head.conv.0.0.",
    r"rpn\.head\.": "network.rpn.head.",
    r"roi_heads\.box\.feature_extractor\.": "network.roi_heads.box_head.",
    r"roi_heads\.box\.predictor\.": "network.roi_heads.box_predictor.",
}


def matches_checkpoint(checkpoint: Checkpoint) -> bool:
    return _has_prefix(checkpoint, "roi_heads.box.", "rpn.anchor_generator.cell_anchors.")


def count_classes(checkpoint: Checkpoint) -> tuple[int, int | None]:
    """The predicates of an unknown relation head are not counted; its conversion names it."""
    object_count = len(checkpoint.get_tensor("roi_heads.box.predictor.cls_score.weight")) - 1
    for layer in PREDICATE_LAYERS:
        if (name := f"{RELATION_PREFIX}predictor.{layer}.weight") in checkpoint.tensors:
            return object_count, len(checkpoint.tensors[name]) - 1
    return object_count, None


def convert_checkpoint(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Conversion:
    config = read_config(checkpoint)
    _check_architecture(checkpoint, config)
    detector = _convert_detector(checkpoint, config)
    if not _has_prefix(checkpoint, RELATION_PREFIX):
        detector.settings = _limit_to_relation_settings(detector.settings)
        return Conversion(detector, None)
    model = convert_relation_head(checkpoint, config, vocabulary)
    return Conversion(detector, model, _find_task(checkpoint, config))


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the options beside the checkpoint under dotted keys, or {} if there is no file."""
    paths = (checkpoint.path.with_name(name) for name in CONFIG_NAMES)
    if not (path := next((path for path in paths if path.is_file()), None)):
        return {}
    try:
        with translate_read_errors(path), open_text(path, "rt") as file:
            content = yaml.safe_load(file)
        if isinstance(content, dict):
            return {name: _parse_literal(value) for name, value in flatten_config(content).items()}
        problem = "it is not a mapping of options"
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())
    raise InputError(
        f"{path} is not a {CODEBASE} configuration: {problem}. Restore it, or remove it to use "
        "the released settings."
    )


def _parse_literal(value: Any) -> Any:
    """Return a string such as "(4, 8)" as the list or the number that yacs reads it as."""
    try:
        parsed = ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return value
    return list(parsed) if isinstance(parsed, tuple) else parsed


def _has_prefix(checkpoint: Checkpoint, *prefixes: str) -> bool:
    return any(name.startswith(prefixes) for name in checkpoint.tensors)


def _check_architecture(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """Reject by name each unsupported option that `config` or the tensors show."""
    has_pyramid = _has_prefix(checkpoint, "backbone.fpn.")
    body = config.get("MODEL.BACKBONE.CONV_BODY", BACKBONES[1] if has_pyramid else "without FPN")
    if body not in BACKBONES:
        checkpoint.reject_option("MODEL.BACKBONE.CONV_BODY", body, " or ".join(BACKBONES))
    checkpoint.require_options(config, SUPPORTED_OPTIONS)
    for head in OPTIONAL_HEADS:
        if _has_prefix(checkpoint, f"roi_heads.{head}."):
            checkpoint.reject_option(f"MODEL.{head.upper()}_ON", True, False)
    hidden_dim, pyramid_dim = checkpoint.get_tensor("rpn.head.conv.weight").shape[:2]
    if hidden_dim != pyramid_dim:
        checkpoint.reject_option("MODEL.RPN.RPN_MID_CHANNEL", hidden_dim, pyramid_dim)


def _convert_detector(checkpoint: Checkpoint, config: dict[str, Any]) -> ConvertedModule:
    block_dim, group_dim = checkpoint.get_tensor("backbone.body.layer1.0.conv2.weight").shape[:2]
    settings = {name: config[key] for name, key in SETTING_OPTIONS.items() if key in config} | {
        "blocks": [checkpoint.count_layers(f"backbone.body.layer{n}") for n in range(1, 5)],
        "groups": block_dim // group_dim,
        "group_dim": group_dim,
        "stem_dim": len(checkpoint.get_tensor("backbone.body.stem.conv1.weight")),
        "pyramid_dim": len(checkpoint.get_tensor("rpn.head.conv.weight")),
        "feature_dim": len(checkpoint.get_tensor("roi_heads.box.feature_extractor.fc7.weight")),
    }
    weights = checkpoint.pop_renamed(RENAMING_RULES)
    weights["network.rpn.cell_anchors"] = _pop_anchors(checkpoint)
    return ConvertedModule(DETECTOR, settings, weights)


def _pop_anchors(checkpoint: Checkpoint) -> Tensor:
    """Consume the anchors of each level, and return them as [levels, anchors, 4]."""
    anchors, expected = [], (len(ASPECT_RATIOS), 4)
    for level in range(len(STRIDES)):
        anchors.append(checkpoint.pop_tensor(name := f"rpn.anchor_generator.cell_anchors.{level}"))
        if (shape := tuple(anchors[-1].shape)) != expected:
            option = f"the shape of {name} (MODEL.RPN.ASPECT_RATIOS)"
            checkpoint.reject_option(option, shape, expected)
    return torch.stack(anchors)


def _limit_to_relation_settings(settings: Settings) -> Settings:
    """Return the `settings` of a stand-alone detector as the authors' relation models run it."""
    entry = get_registered_model(DETECTOR)
    released, settings = (entry.resolve_settings("paper", layer) for layer in ({}, settings))
    limits = {name: min(settings[name], released[name]) for name in ("proposals", "max_detections")}
    return settings | limits | {"filter_duplicates": True}


def _find_task(checkpoint: Checkpoint, config: dict[str, Any]) -> Task | None:
    """Return the task that the relation head was trained for, which only `config` records."""
    box_key, label_key = (f"MODEL.ROI_RELATION_HEAD.USE_GT_{x}" for x in ("BOX", "OBJECT_LABEL"))
    if box_key not in config:
        logger.warning(
            f"No config.yml beside {checkpoint.path} gives {box_key}, so its task is unknown. "
            "Evaluate it only on the task that it was trained for."
        )
        return None
    if not config[box_key]:
        checkpoint.require_options(config, {label_key: False})
        return Task.SGDET
    return Task.PREDCLS if config.get(label_key) else Task.SGCLS
