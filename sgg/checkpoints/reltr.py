"""Checkpoints of RelTR (yrcong/RelTR). Its options are the `args` inside the file, if any."""

from argparse import Namespace
from typing import Any

import torch

from sgg.checkpoints.base import Checkpoint, Conversion, ConvertedModule
from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.one_stage.backbone import LAYOUTS, find_backbone_name
from sgg.modeling.one_stage.reltr_network import EXTRA_LOGITS

CODEBASE = "RelTR"
BACKBONE_PREFIX = "backbone.0.body."
SUPPORTED_OPTIONS = {"dilation": False, "pre_norm": False}
SINE_POSITION_NAMES = ("sine", "v2")
OPTION_SETTINGS = {"nheads": "heads", "dropout": "dropout"}  # those that no shape determines
CLASSIFIERS = (
    "entity_class_embed",
    "sub_class_embed",
    "obj_class_embed",
    "rel_class_embed.layers.1",
)


def _build_rename_rules() -> dict[str, str]:
    rules = {
        BACKBONE_PREFIX: "backbone.body.",
        "input_proj.": "projection.",
        "entity_embed.": "decoder.entity_queries.",
        "triplet_embed.": "decoder.triplet_queries.",
        "so_embed.": "decoder.roles.",
        "so_mask_fc.0.": "predicate_head.mask_projection.layers.0.",
        "so_mask_fc.2.": "predicate_head.mask_projection.layers.1.",
        "rel_class_embed.": "predicate_head.classifier.",
    }
    for index in (1, 3, 5, 7):
        rules[f"so_mask_conv.{index}."] = f"predicate_head.mask_convolutions.{index - 1}."
    heads = {"entity": "entity_head", "sub": "endpoint_heads.0", "obj": "endpoint_heads.1"}
    for role, head in heads.items():
        rules[f"{role}_class_embed."] = f"{head}.classifier."
        rules[f"{role}_bbox_embed."] = f"{head}.regressor."

    encoder = {
        "self_attn": "to_self.attention",
        "norm1": "to_self.norm",
        "linear1": "feed_forward.linear1",
        "linear2": "feed_forward.linear2",
        "norm2": "feed_forward.norm",
    }
    decoder = {
        "self_attn_entity": "entities.to_self.attention",
        "norm2_entity": "entities.to_self.norm",
        "self_attn_so": "coupling.attention",
        "norm2_so": "coupling.norm",
    }
    for role, branch in {"entity": "entities", "sub": "endpoints.0", "obj": "endpoints.1"}.items():
        decoder |= {
            f"cross_attn_{role}": f"{branch}.to_image.attention",
            f"norm1_{role}": f"{branch}.to_image.norm",
            f"linear1_{role}": f"{branch}.feed_forward.linear1",
            f"linear2_{role}": f"{branch}.feed_forward.linear2",
            f"norm3_{role}": f"{branch}.feed_forward.norm",
        }
        if role != "entity":
            decoder[f"cross_{role}_entity"] = f"{branch}.to_entities.attention"
            decoder[f"norm2_{role}"] = f"{branch}.to_entities.norm"
    stacks = [("encoder", "encoder", encoder), ("decoder", "decoder.layers", decoder)]
    for stack, module, sublayers in stacks:
        for source, target in sublayers.items():
            rules[rf"transformer.{stack}.layers.(\d+).{source}."] = rf"{module}.\1.{target}."
    return {pattern.replace(".", r"\."): target for pattern, target in rules.items()}


RENAME_RULES = _build_rename_rules()


def matches_checkpoint(checkpoint: Checkpoint) -> bool:
    return any(name.startswith(("triplet_embed.", "so_mask_conv.")) for name in checkpoint.tensors)


def _count_outputs(checkpoint: Checkpoint, layer: str) -> int:
    weight = checkpoint.get_tensor(f"{layer}.weight")
    return len(weight) if weight.ndim else 0


def count_classes(checkpoint: Checkpoint) -> tuple[int, int | None]:
    counts = [_count_outputs(checkpoint, layer) - EXTRA_LOGITS for layer in CLASSIFIERS]
    return counts[0], counts[-1]


def _read_options(checkpoint: Checkpoint) -> dict[str, Any]:
    arguments = checkpoint.entries.get("args") or {}
    options = vars(arguments) if isinstance(arguments, Namespace) else arguments
    if not isinstance(options, dict):
        raise InputError(f"{checkpoint.path} is damaged: `args` is not an argparse.Namespace.")
    checkpoint.require_options(options, SUPPORTED_OPTIONS)
    is_learned = "backbone.1.row_embed.weight" in checkpoint.tensors
    positions = "learned" if is_learned else options.get("position_embedding", "sine")
    if positions not in SINE_POSITION_NAMES:
        checkpoint.reject_option("position_embedding", positions, "sine")
    return options


def _infer_settings(checkpoint: Checkpoint) -> Settings:
    options = _read_options(checkpoint)
    checkpoint.get_tensor(f"{BACKBONE_PREFIX}conv1.weight")
    if (backbone := find_backbone_name(checkpoint.tensors, BACKBONE_PREFIX)) is None:
        name = f"an incomplete or modified {options.get('backbone', 'ResNet')}"
        checkpoint.reject_option("backbone", name, ", ".join(LAYOUTS))
    mask_layers = ("so_mask_conv.1", "so_mask_conv.5", "so_mask_fc.0", "so_mask_fc.2")
    return {
        "backbone": backbone,
        "source": "none",  # fine-tuning needs no ImageNet weights
        "dim": _count_outputs(checkpoint, "input_proj"),
        "ffn": _count_outputs(checkpoint, "transformer.decoder.layers.0.linear1_entity"),
        "encoder_layers": checkpoint.count_layers("transformer.encoder.layers"),
        "decoder_layers": checkpoint.count_layers("transformer.decoder.layers"),
        "entity_queries": _count_outputs(checkpoint, "entity_embed"),
        "triplet_queries": _count_outputs(checkpoint, "triplet_embed"),
        "mask_dims": [_count_outputs(checkpoint, layer) for layer in mask_layers],
    } | {name: options[option] for option, name in OPTION_SETTINGS.items() if option in options}


def convert_checkpoint(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Conversion:
    settings = _infer_settings(checkpoint)
    checkpoint.discard_tensors(r"backbone\..*\.num_batches_tracked")
    for name in (f"{layer}.{part}" for layer in CLASSIFIERS for part in ("weight", "bias")):
        rows = checkpoint.get_tensor(
            name
        )  # the unused logit moves from before to after the classes
        checkpoint.tensors[name] = torch.cat([rows[1:-1], rows[:1], rows[-1:]])
    weights = checkpoint.pop_renamed(RENAME_RULES)
    return Conversion(None, ConvertedModule("reltr", settings, weights))
