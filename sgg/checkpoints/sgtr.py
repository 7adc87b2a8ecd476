"""Checkpoints of SGTR's release: the whole model, or the DETR that its training starts from."""

import re

import torch
from torch import Tensor

from sgg.checkpoints import sgtr_config
from sgg.checkpoints.base import Checkpoint, Conversion, ConvertedModule
from sgg.checkpoints.sgtr_config import DETR, HEAD_COUNT, INDICATORS, RELATION, ReleaseConfig
from sgg.config.settings import Count
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.box_classifier import BoxClassifier
from sgg.modeling.detectors.detr_base import DetrBase
from sgg.modeling.sgtr.model import SGTR

CODEBASE = "SGTR"
R = "relation_decoder"
OPEN_IMAGES_PRESET = "paper-open-images"
ALIASES = {
    rf"{R}\.predicate_sub_decoder_layers\.": f"{R}.predicate_decoder.layers.",
    rf"{R}\.rel_ent_crs_decoder_layers_obj\.": f"{R}.entities_aware_decoder.layers.",
    rf"{R}\.((?:sub|obj)_(?:class|bbox)_embed)\.": r"\1.0.",
    r"((?:sub|obj)_(?:class|bbox)_embed)\.[1-9]\d*\.": r"\1.0.",
}
WITHOUT_EFFECT = (
    r"\w*criterion\w*\.",
    r".*\.num_batches_tracked$",
    r"(rel_input_proj|rel_query_embed|rel_query_pos_embed)\.",
    rf"{R}\.(coord_points_embed|logits_embed|ent_pred_fuse_lyrnorm)\.",
    rf"{R}\.(predicate_decoder|entities_aware_decoder)\.norm\.",
)
STEM = "model.backbone.model.embedder.embedder"
DETR_NAMES = {
    r"input_proj\.": "model.input_projection.",
    r"query_embed\.": "model.query_position_embeddings.",
    r"transformer\.decoder\.norm\.": "model.decoder.layernorm.",
    r"class_embed\.": "class_labels_classifier.",
    r"bbox_embed\.": "bbox_predictor.",
}
GENERATOR_NAMES = {
    rf"{R}\.encoder\.norm\.": "encoder_norm.",
    rf"{R}\.ent_pos_sine_proj\.": "entity_place.",
    rf"{R}\.rel_q_gen\.norm\.": "split.0.",
    rf"{R}\.split_query\.1\.": "split.2.",
    rf"{R}\.rel_decoder_norm\.": "predicate_norm.",
    rf"{R}\.rel_ent_crs_decoder_norm\.": "indicator_norm.",
    r"rel_class_embed\.": "predicate_head.",
    r"rel_vector_embed\.": "centre_head.",
}
ROLES = {"sub": "subject", "obj": "object"}
# The parts of a transformer layer, as transformers' DETR and as the generator name them.
DETR_LAYER = {
    "self_attn.out_proj": "self_attn.o_proj",
    "self_attn": "self_attn",
    "multihead_attn.out_proj": "encoder_attn.o_proj",
    "multihead_attn": "encoder_attn",
    "linear1": "mlp.fc1",
    "linear2": "mlp.fc2",
    "norm1": "self_attn_layer_norm",
}
DETR_ENCODER_LAYER = DETR_LAYER | {"norm2": "final_layer_norm"}
DETR_DECODER_LAYER = DETR_LAYER | {"norm2": "encoder_attn_layer_norm", "norm3": "final_layer_norm"}
LAYER = {
    "self_attn": "to_self.attention",
    "multihead_attn": "to_memory.attention",
    "linear1": "feed_forward.1",
    "linear2": "feed_forward.4",
    "norm1": "to_self.norm",
}
ENCODER_LAYER = LAYER | {"norm2": "feed_forward.0"}
DECODER_LAYER = LAYER | {"norm2": "to_memory.norm", "norm3": "feed_forward.0"}


def matches_checkpoint(checkpoint: Checkpoint) -> bool:
    prefixes = ("backbone.stem.", "transformer.")
    return all(any(name.startswith(prefix) for name in checkpoint.tensors) for prefix in prefixes)


def count_classes(checkpoint: Checkpoint) -> tuple[int, int | None]:
    object_count = len(checkpoint.get_tensor("class_embed.weight")) - 1
    if not _has_relation_model(checkpoint):
        return object_count, None
    has_background = not _is_focal(checkpoint, ReleaseConfig(checkpoint))
    return object_count, len(checkpoint.get_tensor("rel_class_embed.weight")) - has_background


def convert_checkpoint(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Conversion:
    config, has_model = ReleaseConfig(checkpoint), _has_relation_model(checkpoint)
    is_focal = not has_model or _is_focal(checkpoint, config)
    checkpoint.discard_tensors(*WITHOUT_EFFECT)
    detector = _convert_detector(checkpoint, config, len(vocabulary.objects))
    model = _convert_generator(checkpoint, config, is_focal) if has_model else None
    if model and not is_focal:
        detector.settings = DetrBase.presets[OPEN_IMAGES_PRESET] | detector.settings
        model.settings = SGTR.presets[OPEN_IMAGES_PRESET] | model.settings
    return Conversion(detector, model)


def _has_relation_model(checkpoint: Checkpoint) -> bool:
    return any(name.startswith((R, "rel_class_embed")) for name in checkpoint.tensors)


def _is_focal(checkpoint: Checkpoint, config: ReleaseConfig) -> bool:
    """Without the option, compare the logits with the class weights, which include background."""
    class_weights = checkpoint.tensors.get("rel_criterion.empty_weight", ())
    default = len(class_weights) != len(checkpoint.get_tensor("rel_class_embed.weight"))
    return bool(config.get_option(f"{RELATION}.FOCAL_LOSS.ENABLED", bool, default))


def _build_layer_rules(source: str, target: str, parts: dict[str, str]) -> dict[str, str]:
    """Return the rules that rename `parts` in each layer of the module list `source`."""
    return {rf"{source}\.(\d+)\.{old}\.": f"{target}.{new}." for old, new in parts.items()}


def _build_backbone_rules() -> dict[str, str]:
    convolutions = {r"backbone\.stem\.conv1": STEM}
    parts = {"shortcut": "shortcut", "conv1": "layer.0", "conv2": "layer.1", "conv3": "layer.2"}
    for stage in range(4):
        block = rf"model.backbone.model.encoder.stages.{stage}.layers.\1"
        for old, new in parts.items():
            convolutions[rf"backbone\.res{stage + 2}\.(\d+)\.{old}"] = f"{block}.{new}"
    modules = {r"\.norm\.": "normalization", r"\.": "convolution"}
    return {
        source + suffix: f"{target}.{module}."
        for source, target in convolutions.items()
        for suffix, module in modules.items()
    }


def _build_architecture(checkpoint: Checkpoint, config: ReleaseConfig) -> dict[str, object]:
    """Return the fields of transformers' `DetrConfig`."""
    query_count, dim = checkpoint.get_tensor("query_embed.weight").shape
    head_count = config.get_option(name := f"{DETR}.TRANSFORMER.N_HEAD", Count, HEAD_COUNT)
    if dim % head_count:
        checkpoint.reject_option(name, head_count, f"a divisor of {dim}")
    stages = [f"backbone.res{index}" for index in range(2, 6)]
    backbone = {
        "model_type": "resnet",
        "embedding_size": len(checkpoint.get_tensor("backbone.stem.conv1.weight")),
        "hidden_sizes": [len(checkpoint.get_tensor(f"{stage}.0.conv3.weight")) for stage in stages],
        "depths": list(map(checkpoint.count_layers, stages)),
        "downsample_in_bottleneck": config.get_option("MODEL.RESNETS.STRIDE_IN_1X1", bool, True),
        "out_features": ["stage3", "stage4"],
    }
    architecture = {"backbone_config": backbone, "d_model": dim, "num_queries": query_count}
    config.require_options(sgtr_config.DETR_OPTIONS | {f"{DETR}.NUM_QUERIES": query_count})
    for part, option in {"encoder": "NUM_ENC_LAYERS", "decoder": "NUM_DEC_LAYERS"}.items():
        layers = f"transformer.{part}.layers"
        config.require_options({f"{DETR}.TRANSFORMER.{option}": checkpoint.count_layers(layers)})
        architecture |= {
            f"{part}_layers": checkpoint.count_layers(layers),
            f"{part}_ffn_dim": len(checkpoint.get_tensor(f"{layers}.0.linear1.weight")),
            f"{part}_attention_heads": head_count,
        }
    return {"model_type": "detr", **architecture}


def _convert_detector(
    checkpoint: Checkpoint, config: ReleaseConfig, object_count: int
) -> ConvertedModule:
    architecture = _build_architecture(checkpoint, config)
    architecture["pixel_statistics"], is_bgr = config.get_pixel_statistics()
    maps = ("backbone.res4.0.conv3", "backbone.res5.0.conv3", "input_proj")
    feature_dim = sum(len(checkpoint.get_tensor(f"{name}.weight")) for name in maps)
    rules = _build_backbone_rules() | DETR_NAMES
    for part, names in {"encoder": DETR_ENCODER_LAYER, "decoder": DETR_DECODER_LAYER}.items():
        rules |= _build_layer_rules(f"transformer.{part}.layers", rf"model.{part}.layers.\1", names)
    weights: dict[str, Tensor] = {}
    for name, tensor in checkpoint.pop_renamed(rules).items():
        if match := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
            for role, rows in zip("qkv", tensor.tensor_split(3), strict=True):
                weights[f"network.{match[1]}.{role}_proj.{match[2]}"] = rows
        else:
            is_reversed = is_bgr and name == f"{STEM}.convolution.weight"
            weights[f"network.{name}"] = tensor.flip(1) if is_reversed else tensor
    # The release has no box classifier, so queries label given boxes, and this one is untrained.
    torch.default_generator.manual_seed(0)
    weights |= BoxClassifier(feature_dim, object_count).state_dict(prefix="classifier.")
    settings = config.get_detector_settings() | {"box_labels": "queries", "classifier_epochs": 0}
    return ConvertedModule("detr", settings | {"source": "none"}, weights, architecture)


def _merge_aliases(checkpoint: Checkpoint) -> None:
    """Keep one name for each tensor that the release's modules share."""
    for alias in list(checkpoint.tensors):
        for pattern, replacement in ALIASES.items():
            if re.match(pattern, alias):
                name, tensor = re.sub(pattern, replacement, alias), checkpoint.pop_tensor(alias)
                if not torch.equal(checkpoint.tensors.setdefault(name, tensor), tensor):
                    raise InputError(
                        f"{checkpoint.path} cannot be imported: {alias} differs from {name}, and "
                        "SGTR's release shares that tensor. Check that the file is undamaged."
                    )


def _convert_generator(
    checkpoint: Checkpoint, config: ReleaseConfig, is_focal: bool
) -> ConvertedModule:
    _merge_aliases(checkpoint)
    config.require_options(sgtr_config.RELATION_OPTIONS)
    decoder = f"{R}.predicate_decoder.layers"
    query_count = len(checkpoint.get_tensor(f"{R}.rel_query_embed.weight"))
    settings = config.get_relation_settings() | {
        "queries": query_count,
        "picks": query_count,
        "encoder_layers": checkpoint.count_layers(f"{R}.encoder.layers"),
        "rounds": checkpoint.count_layers(decoder),
        "ffn": len(checkpoint.get_tensor(f"{decoder}.0.linear1.weight")),
        "predicate_loss": "focal" if is_focal else "softmax",
        "as_released": True,
    }
    config.require_options(
        {
            f"{RELATION}.NUM_QUERIES": query_count,
            f"{RELATION}.TRANSFORMER.NUM_ENC_LAYERS": settings["encoder_layers"],
            f"{RELATION}.TRANSFORMER.NUM_DEC_LAYERS": settings["rounds"],
            f"{INDICATORS}.NUM_FUSE_LAYER": settings["rounds"],
            f"{INDICATORS}.N_HEAD": settings.get("heads", HEAD_COUNT),
        }
    )
    rules = _build_layer_rules(f"{R}.encoder.layers", r"encoder.\1", ENCODER_LAYER)
    for source, target in {
        f"{R}.rel_q_gen.layers(?=.0.)": "initialiser",
        decoder: r"predicate_layers.\1",
        f"{R}.rel_ent_crs_decoder_layers_sub": r"subject_layers.\1",
        f"{R}.entities_aware_decoder.layers": r"object_layers.\1",
    }.items():
        rules |= _build_layer_rules(source, target, DECODER_LAYER)
    for prefix, role in ROLES.items():
        rules[rf"{R}\.ent_rel_fuse_fc_{prefix}\.0\."] = f"fuse_{role}."
        rules[rf"{prefix}_class_embed\.0\."] = f"{role}_head.label."
        for index in range(3):
            rules[rf"{prefix}_bbox_embed\.0\.layers\.{index}\."] = f"{role}_head.box.{2 * index}."
    weights = checkpoint.pop_renamed(rules | GENERATOR_NAMES)
    tables = [checkpoint.pop_tensor(f"{R}.rel_query_embed{x}.weight") for x in ("_sub", "_obj", "")]
    if len({table.shape for table in tables}) > 1:
        raise InputError(
            f"{checkpoint.path} is damaged: its rel_query_embed tables differ in shape."
        )
    weights["tables"] = torch.stack(tables)
    for name in (
        () if is_focal else weights.keys() & {"predicate_head.weight", "predicate_head.bias"}
    ):
        weights[name] = weights[name].roll(-1, 0)  # the release has background first
    return ConvertedModule("sgtr", settings, {f"generator.{n}": w for n, w in weights.items()})
