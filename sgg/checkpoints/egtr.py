"""The converter for naver-ai/egtr: a PyTorch Lightning checkpoint, with its config.json."""

from typing import Any

import torch
from torch import Tensor

from sgg.checkpoints.base import Checkpoint, Conversion, ConvertedModule
from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import read_json
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.one_stage.backbone import LAYOUTS, find_backbone_name

CODEBASE = "EGTR"
BACKBONE_PREFIX = "model.model.backbone.conv_encoder.model."
ENCODER, DECODER = "model.model.encoder.layers", "model.model.decoder.layers"
HEAD_COUNT, LEVEL_COUNT = 8, 4

SUPPORTED_OPTIONS = {
    "two_stage": False,
    "with_box_refine": False,
    "dilation": False,
    "position_embedding_type": "sine",
    "activation_function": "relu",
    "num_feature_levels": LEVEL_COUNT,
    "use_freq_bias": True,
    "focal_alpha": 0.25,
    "bbox_cost": 5,
    "giou_cost": 2,
    "bbox_loss_coefficient": 5,
    "giou_loss_coefficient": 2,
    "rel_sample_negatives_largest": True,
    "rel_sample_nonmatching_largest": True,
}
SETTING_NAMES = {
    "dropout": "dropout",
    "auxiliary_loss": "auxiliary_loss",
    "ce_loss_coefficient": "label_weight",
    "rel_loss_coefficient": "relation_weight",
    "connectivity_loss_coefficient": "connectivity_weight",
    "smoothing": "smoothing",
    "rel_sample_negatives": "matched_negatives",
    "rel_sample_nonmatching": "unmatched_negatives",
}
FEED_FORWARD_NAMES = {"fc1": "linear1", "fc2": "linear2", "final_layer_norm": "norm"}


def matches_checkpoint(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("model.rel_predictor") for name in checkpoint.tensors)


def count_classes(checkpoint: Checkpoint) -> tuple[int, int]:
    names = "model.class_embed.0.weight", "model.rel_predictor.layers.2.weight"
    label_count, predicate_count = (_get_matrix_shape(checkpoint, name)[0] for name in names)
    return label_count, predicate_count


def convert_checkpoint(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Conversion:
    config = _read_config(checkpoint)
    checkpoint.require_options(config, SUPPORTED_OPTIONS)
    settings = _infer_architecture(checkpoint, config) | {"source": "none", "detector_epochs": 0}
    settings |= {name: config[key] for key, name in SETTING_NAMES.items() if key in config}
    _discard_aliases(checkpoint)
    label_count = len(vocabulary.objects)
    triplet_dist: Tensor = torch.atleast_3d(checkpoint.pop_tensor("model.triplet_dist"))
    weights = checkpoint.pop_renamed(_build_rename_rules(checkpoint.count_layers(DECODER)))
    weights["relation_head.triplet_dist"] = triplet_dist[:label_count, :label_count]
    return Conversion(None, ConvertedModule("egtr", settings, weights))


def _read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The authors keep config.json one directory above the checkpoint. One beside it wins."""
    for directory in checkpoint.path.absolute().parents[:2]:
        if (path := directory / "config.json").is_file():
            return read_json(path, dict[str, Any], "EGTR's configuration")
    return {}


def _get_matrix_shape(checkpoint: Checkpoint, name: str) -> torch.Size:
    if len(shape := checkpoint.get_tensor(name).shape) != 2:
        raise InputError(f"{checkpoint.path} is damaged: {name} has the shape {tuple(shape)}.")
    return shape


def _infer_architecture(checkpoint: Checkpoint, config: dict[str, Any]) -> Settings:
    if not (backbone := find_backbone_name(checkpoint.tensors, BACKBONE_PREFIX)):
        checkpoint.reject_option("backbone", config.get("backbone", "unknown"), tuple(LAYOUTS))
    head_count = config.get("decoder_attention_heads", HEAD_COUNT)
    if not isinstance(head_count, int) or head_count < 1:
        checkpoint.reject_option("decoder_attention_heads", head_count, "a positive integer")
    hidden_dim, dim = _get_matrix_shape(checkpoint, f"{DECODER}.0.fc1.weight")
    weights_name = f"{DECODER}.0.encoder_attn.attention_weights.weight"
    point_count = _get_matrix_shape(checkpoint, weights_name)[0] // (head_count * LEVEL_COUNT)
    shared_sizes = {"attention_heads": head_count, "ffn_dim": hidden_dim, "n_points": point_count}
    checkpoint.require_options(config, {f"encoder_{k}": v for k, v in shared_sizes.items()})
    return {
        "backbone": backbone,
        "queries": _get_matrix_shape(checkpoint, "model.model.query_position_embeddings.weight")[0],
        "dim": dim,
        "heads": head_count,
        "ffn": hidden_dim,
        "points": point_count,
        "encoder_layers": checkpoint.count_layers(ENCODER),
        "decoder_layers": checkpoint.count_layers(DECODER),
    }


def _discard_aliases(checkpoint: Checkpoint) -> None:
    """Without box refinement, the entity heads of all decoder layers repeat the first's."""
    aliases = checkpoint.pop_renamed({r"(model\.(?:class|bbox)_embed\.[1-9]\d*\.)": r"\1"})
    for name, alias in aliases.items():
        _, head, _, suffix = name.split(".", 3)
        original = checkpoint.get_tensor(f"model.{head}.0.{suffix}")
        if not (torch.equal(alias, original) or original.isnan().any()):
            checkpoint.reject_option("with_box_refine", True, False)


def _build_rename_rules(layer_count: int) -> dict[str, str]:
    encoder, decoder = r"transformer.encoder.\1.", r"transformer.decoder.\1."
    rules = {
        BACKBONE_PREFIX: "backbone.body.",
        r"model.model.input_proj.(\d+).0\.": r"levels.convolutions.\1.",
        r"model.model.input_proj.(\d+).1\.": r"levels.norms.\1.",
        r"model.model.(level_embed)": r"levels.\1",
        r"model.model.(query_position_embeddings|reference_points)": r"transformer.\1",
        rf"{DECODER}.(\d+).(self_attn)": rf"{decoder}\2",
        r"model.(class_embed|bbox_embed).0\.": r"entity_head.\1.",
        r"model.proj_q\.": "relation_head.subject_projections.",
        r"model.proj_k\.": "relation_head.object_projections.",
        r"model.final_sub_proj": f"relation_head.subject_projections.{layer_count}",
        r"model.final_obj_proj": f"relation_head.object_projections.{layer_count}",
        r"model.(rel_predictor|connectivity_layer|rel_dist)": r"relation_head.\1",
    }
    for source, attention, target in (
        (ENCODER, "self_attn", encoder),
        (DECODER, "encoder_attn", f"{decoder}deformable."),
    ):
        names = {attention: "attention", f"{attention}_layer_norm": "norm"}
        names |= {old: f"feed_forward.{new}" for old, new in FEED_FORWARD_NAMES.items()}
        rules |= {rf"{source}.(\d+).{old}\.": f"{target}{new}." for old, new in names.items()}
    return rules
