"""The relation heads of Scene-Graph-Benchmark.pytorch: Motifs, and causal Motifs with sum fusion.

That codebase's background class is first, and the suite's is last.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sgg.checkpoints.base import Checkpoint, ConvertedModule
from sgg.config.settings import Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary

PREFIX, SECTION = "roi_heads.relation.", "MODEL.ROI_RELATION_HEAD."
PREDICTOR, CONTEXT = f"{PREFIX}predictor.", f"{PREFIX}predictor.context_layer."
UNION = f"{PREFIX}union_feature_extractor."
MODEL_NAMES = {"MotifPredictor": "sgb-motifs", "CausalAnalysisPredictor": "sgb-causal-motifs"}
SHARED_OPTIONS = {
    "FEATURE_EXTRACTOR": "RelationFeatureExtractor",
    "POOLING_ALL_LEVELS": True,
    "PREDICT_USE_VISION": True,
    "CONTEXT_OBJ_LAYER": 1,
    "CONTEXT_REL_LAYER": 1,
    "CAUSAL.SEPARATE_SPATIAL": False,
}
CAUSAL_OPTIONS = {
    "CAUSAL.CONTEXT_LAYER": "motifs",
    "CAUSAL.FUSION_TYPE": "sum",
    "CAUSAL.SPATIAL_FOR_VISION": True,
    "CAUSAL.EFFECT_ANALYSIS": True,
}
# The options that a tensor reveals, for a checkpoint without its configuration.
OPTIONS_BY_TENSOR = {
    f"{PREDICTOR}ctx_gate_fc.weight": ("CAUSAL.FUSION_TYPE", "gate", "sum"),
    f"{UNION}spatial_fc.0.weight": ("CAUSAL.SEPARATE_SPATIAL", True, False),
    f"{PREDICTOR}up_dim.weight": ("CONTEXT_POOLING_DIM", "another size", "MLP_HEAD_DIM"),
}
SETTING_NAMES = {
    "TEST.RELATION.LATER_NMS_PREDICTION_THRES": "label_nms",
    "TEST.RELATION.REQUIRE_OVERLAP": "require_overlap",
}
RENAMING_RULES = {
    rf"{PREFIX}box_feature_extractor\.fc6": "context.appearance.layers.1",
    rf"{PREFIX}box_feature_extractor\.fc7": "context.appearance.layers.4",
    rf"{UNION}feature_extractor\.pooler\.reduce_channel\.0": "union.reduce",
    rf"{UNION}feature_extractor\.fc6": "union.layers.1",
    rf"{UNION}feature_extractor\.fc7": "union.layers.4",
    rf"{UNION}rect_conv": "union.masks",
    rf"{CONTEXT}pos_embed\.0": "context.position.input",
    rf"{CONTEXT}pos_embed\.1": "context.position.norm",
    rf"{CONTEXT}pos_embed\.2": "context.position.output",
    rf"{CONTEXT}obj_ctx_rnn\.(\w+_l0)_reverse$": r"context.objects.right.\1",
    rf"{CONTEXT}obj_ctx_rnn": "context.objects.left",
    rf"{CONTEXT}lin_obj_h": "context.objects.projection",
    rf"{CONTEXT}edge_ctx_rnn\.(\w+_l0)_reverse$": r"context.edges.right.\1",
    rf"{CONTEXT}edge_ctx_rnn": "context.edges.left",
    rf"{CONTEXT}lin_edge_h": "context.edges.projection",
    rf"{PREDICTOR}post_emb": "roles",
    rf"{PREDICTOR}post_cat(\.0)?": "fusion",
    rf"{PREDICTOR}spt_emb": "geometry",
}
# The index there of each block of `HighwayCell`, whose candidate memory follows its four gates.
GATE_ORDER = (0, 1, 3, 4, 2, 5)
MEAN_BATCH_COUNT = 2000.0  # from which `RunningMean` has the authors' momentum


def convert_relation_head(
    checkpoint: Checkpoint, config: Mapping[str, Any], vocabulary: Vocabulary
) -> ConvertedModule:
    """Consume the tensors under `roi_heads.relation`.

    Args:
        config: The flat config.yml. A missing key has its released value.
    """
    name = _identify_model(checkpoint, config)
    is_causal = name == "sgb-causal-motifs"
    settings = _infer_sizes(checkpoint)
    settings |= {setting: config[key] for key, setting in SETTING_NAMES.items() if key in config}
    head = checkpoint.pop_renamed(RENAMING_RULES) | _convert_label_layers(checkpoint)
    weights = {"frequencies": torch.ones(len(vocabulary.predicates))}
    if is_causal:
        effect = config.get(key := f"{SECTION}CAUSAL.EFFECT_TYPE", "none")
        if effect not in ("none", "TDE"):
            checkpoint.reject_option(key, effect, "none or TDE")
        settings["tde"] = effect == "TDE"
        head |= _convert_causal_layers(checkpoint, vocabulary)
    else:
        head |= _pop_classifier(checkpoint, f"{PREDICTOR}rel_compress", "out")
        if config.get(f"{SECTION}PREDICT_USE_BIAS", True):
            weights["bias.table"] = _pop_frequency_bias(checkpoint, vocabulary)
        else:
            settings["frequency_bias"] = False
    checkpoint.discard_tensors(rf"{CONTEXT}untreated_(dcd|obj|edg)_feat$")
    return ConvertedModule(name, settings, weights | {f"head.{k}": v for k, v in head.items()})


def _identify_model(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str:
    """Return the registered name. Raise `InputError` for an unsupported predictor or option."""
    has_tensor, supported = checkpoint.tensors.__contains__, " or ".join(MODEL_NAMES)
    is_causal = has_tensor(f"{PREDICTOR}vis_compress.weight")
    predictor = config.get(key := f"{SECTION}PREDICTOR", list(MODEL_NAMES)[is_causal])
    if predictor not in list(MODEL_NAMES):
        checkpoint.reject_option(key, predictor, supported)
    options = SHARED_OPTIONS | (CAUSAL_OPTIONS if predictor != "MotifPredictor" else {})
    checkpoint.require_options(config, {SECTION + name: value for name, value in options.items()})
    if key not in config and not has_tensor(f"{CONTEXT}lin_edge_h.weight"):
        checkpoint.reject_option(key, "a predictor without the Motifs context", supported)
    for tensor_name, (name, value, supported_value) in OPTIONS_BY_TENSOR.items():
        if has_tensor(tensor_name):
            checkpoint.reject_option(SECTION + name, value, supported_value)
    return MODEL_NAMES[predictor]


def _infer_sizes(checkpoint: Checkpoint) -> Settings:
    names = {
        "hidden": f"{CONTEXT}lin_edge_h.bias",
        "appearance": f"{PREFIX}box_feature_extractor.fc7.bias",
        "pair_width": f"{UNION}feature_extractor.fc7.bias",
        "union_channels": f"{UNION}rect_conv.4.bias",
        "embedding": f"{CONTEXT}obj_embed1.weight",
    }
    return {setting: checkpoint.get_tensor(name).shape[-1] for setting, name in names.items()}


def _pop_classifier(checkpoint: Checkpoint, source: str, target: str) -> dict[str, Tensor]:
    """Consume the linear layer `source`, and return it as `target` with the background last."""
    return {
        f"{target}.{name}": checkpoint.pop_tensor(f"{source}.{name}").roll(-1, 0)
        for name in ("weight", "bias")
    }


def _convert_label_layers(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Convert the label embeddings and the decoder. Background rows are never read by index."""
    decoder = f"{CONTEXT}decoder_rnn."
    previous = checkpoint.pop_tensor(f"{decoder}obj_embed.weight")  # start, background, labels
    weights = {
        "context.soft_label.weight": checkpoint.pop_tensor(f"{CONTEXT}obj_embed1.weight").roll(
            -1, 0
        ),
        "context.label.weight": checkpoint.pop_tensor(f"{CONTEXT}obj_embed2.weight")[1:],
        "context.decoder.previous.weight": torch.cat([previous[2:], previous[:1]]),
    }
    for layer, block_count in (("input", 6), ("state", 5)):
        for name in ("weight", "bias"):
            tensor = checkpoint.pop_tensor(f"{decoder}{layer}_linearity.{name}")
            blocks = tensor.tensor_split(block_count)
            reordered = torch.cat([blocks[index] for index in GATE_ORDER[:block_count]])
            weights[f"context.decoder.cell.from_{layer}.{name}"] = reordered
    return weights | _pop_classifier(checkpoint, f"{decoder}out_obj", "context.decoder.out")


def _pop_frequency_bias(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Tensor:
    """Return [labels, labels, predicates + 1]."""
    table = checkpoint.pop_tensor(name := f"{PREDICTOR}freq_bias.obj_baseline.weight")
    class_count = len(vocabulary.objects) + 1
    if table.shape[:-1] != (class_count**2,):
        raise InputError(
            f"{checkpoint.path} is damaged: {name} has the shape {list(table.shape)}, and "
            f"{class_count**2} rows were expected."
        )
    return table.unflatten(0, (class_count, class_count))[1:, 1:].roll(-1, 2)


def _convert_causal_layers(checkpoint: Checkpoint, vocabulary: Vocabulary) -> dict[str, Tensor]:
    checkpoint.discard_tensors(rf"{PREDICTOR}(untreated_feat|untreated_conv_spt|avg_post_ctx)$")
    return {
        **_pop_classifier(checkpoint, f"{PREDICTOR}ctx_compress", "out"),
        **_pop_classifier(checkpoint, f"{PREDICTOR}vis_compress", "visual_out"),
        "bias.table": _pop_frequency_bias(checkpoint, vocabulary),
        "mean_edge_input.mean": checkpoint.pop_tensor(f"{CONTEXT}untreated_edg_feat"),
        "mean_edge_input.batches": torch.tensor(MEAN_BATCH_COUNT),
        "mean_pair_boxes.mean": checkpoint.pop_tensor(f"{PREDICTOR}untreated_spt"),
        "mean_pair_boxes.batches": torch.tensor(MEAN_BATCH_COUNT),
    }
