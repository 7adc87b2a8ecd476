"""A tiny checkpoint with the tensor names of SGTR's release."""

import json
from itertools import pairwise

import torch
from torch import nn

DIM, QUERY_COUNT, ROUND_COUNT = 16, 6, 2
CONFIG = {
    "INPUT.AUG.TEST_PIPELINES": [["ResizeShortestEdge", {"short_edge_length": 48, "max_size": 72}]],
    "MODEL.PIXEL_STD": [57.4, 57.1, 58.4],
    "MODEL.DETR.TRANSFORMER.N_HEAD": 2,
    "MODEL.REL_DETR.TRANSFORMER.N_HEAD": 2,
    "MODEL.REL_DETR.NUM_ENTITIES_PAIRING": 2,
}


def build_convolution(input_dim, output_dim, kernel_size=1):
    convolution = nn.Conv2d(input_dim, output_dim, kernel_size, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    convolution.norm = nn.BatchNorm2d(output_dim)
    return convolution


def build_transformer(layer_class, layer_count):
    layers = nn.ModuleList(layer_class(DIM, 2, 8) for _ in range(layer_count))
    return nn.ModuleDict({"layers": layers, "norm": nn.LayerNorm(DIM)})


def build_box_head():
    return nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(DIM, n) for n in (DIM, DIM, 4))})


def build_detr_modules(object_count):
    modules = {
        "backbone.stem.conv1": build_convolution(3, 4, 7),
        "input_proj": nn.Conv2d(32, DIM, 1),
        "transformer.encoder.layers.0": nn.TransformerEncoderLayer(DIM, 2, 8),
        "transformer.decoder": build_transformer(nn.TransformerDecoderLayer, 2),
        "query_embed": nn.Embedding.from_pretrained(8 * torch.randn(QUERY_COUNT, DIM)),
        "class_embed": nn.Linear(DIM, object_count + 1),
        "bbox_embed": build_box_head(),
    }
    for stage, (input_dim, dim) in enumerate(pairwise((4, 8, 16, 24, 32)), 2):
        modules |= {
            f"backbone.res{stage}.0.shortcut": build_convolution(input_dim, dim),
            f"backbone.res{stage}.0.conv1": build_convolution(input_dim, dim // 4),
            f"backbone.res{stage}.0.conv2": build_convolution(dim // 4, dim // 4, 3),
            f"backbone.res{stage}.0.conv3": build_convolution(dim // 4, dim),
        }
    return modules


def build_relation_modules(object_count, predicate_count):
    predicates, subjects, objects = (
        build_transformer(nn.TransformerDecoderLayer, ROUND_COUNT) for _ in range(3)
    )
    decoder = {
        "encoder": build_transformer(nn.TransformerEncoderLayer, 1),
        "rel_q_gen": build_transformer(nn.TransformerDecoderLayer, 1),
        "predicate_decoder": predicates,
        "predicate_sub_decoder_layers": predicates.layers,
        "rel_ent_crs_decoder_layers_sub": subjects.layers,
        "entities_aware_decoder": objects,
        "rel_ent_crs_decoder_layers_obj": objects.layers,
        "rel_decoder_norm": nn.LayerNorm(DIM),
        "rel_ent_crs_decoder_norm": nn.LayerNorm(DIM),
        "ent_pos_sine_proj": nn.Linear(DIM, DIM),
        "split_query.1": nn.Linear(DIM, 3 * DIM),
        "logits_embed": nn.Linear(object_count + 1, DIM),
        "rel_query_embed": nn.Embedding(QUERY_COUNT, DIM),
    }
    modules = {
        "rel_class_embed": nn.Linear(DIM, predicate_count),
        "rel_vector_embed": nn.Linear(DIM, 4),
        "rel_query_embed": nn.Embedding(QUERY_COUNT, DIM),
        "rel_criterion": nn.ParameterDict({"empty_weight": torch.ones(predicate_count + 1)}),
    }
    for role in ("sub", "obj"):
        decoder[f"rel_query_embed_{role}"] = nn.Embedding(QUERY_COUNT, DIM)
        decoder[f"ent_rel_fuse_fc_{role}.0"] = nn.Linear(DIM, DIM)
        for name, head in {
            "class": nn.Linear(DIM, object_count + 1),
            "bbox": build_box_head(),
        }.items():
            decoder[f"{role}_{name}_embed"] = head
            modules[f"{role}_{name}_embed"] = nn.ModuleList([head] * ROUND_COUNT)
    return modules | {f"relation_decoder.{name}": module for name, module in decoder.items()}


def write_tiny_checkpoint(directory, vocabulary, tensors=(), config=(), has_relation_model=True):
    """Write the checkpoint and its config.json, and return its path.

    Args:
        tensors: Replacements by name. None deletes a tensor.
        config: Options by dotted name.
    """
    torch.manual_seed(0)
    modules = build_detr_modules(len(vocabulary.objects))
    if has_relation_model:
        modules |= build_relation_modules(len(vocabulary.objects), len(vocabulary.predicates))
    weights = {}
    for name, module in modules.items():
        for weight in module.parameters():
            if weight.ndim == 2 and name != "query_embed":  # otherwise all queries have one box
                nn.init.normal_(weight, std=1.2 * weight.shape[1] ** -0.5)
        weights |= module.state_dict(prefix=f"{name}.")
    weights = {
        name: value for name, value in (weights | dict(tensors)).items() if value is not None
    }
    torch.save({"model": weights}, path := directory / "model.pth")
    (directory / "config.json").write_text(json.dumps(CONFIG | dict(config)))
    return path
