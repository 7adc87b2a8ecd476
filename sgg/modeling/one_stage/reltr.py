"""RelTR (Cong et al., TPAMI 2023): triplet queries, each with a subject and an object box."""

from typing import Any, ClassVar

import torch
from torch import nn

from sgg.config.settings import Count, Fraction, Whole
from sgg.data_prep.errors import InputError
from sgg.modeling.base import HeadSpec, Relations
from sgg.modeling.one_stage import reltr_network as network
from sgg.modeling.one_stage.backbone import Backbone, BackboneName, Padding
from sgg.modeling.one_stage.base import OneStageModel
from sgg.modeling.one_stage.layers import compute_sine_positions, initialize_matrices
from sgg.modeling.one_stage.reltr_inference import extract_query_triplets, link_triplets
from sgg.modeling.one_stage.reltr_losses import RelTRCriterion
from sgg.structures.entities import Entities, Truth
from sgg.structures.grids import flatten_maps
from sgg.structures.images import ImageBatch
from sgg.structures.losses import LossDict, full_precision

_RECIPE = {"weight_decay": 1e-4, "clip": 0.1, "flip": True}


class RelTR(OneStageModel):
    """The defaults are those of the authors' Visual Genome release; `quick` scales them down.

    Args:
        source: timm's name for the backbone's ImageNet weights, or "none".
        padding: "released" reproduces the authors' batches, in which images affect each other.
        mask_dims: The output sizes of the two convolutions and two linear layers that embed a
            triplet query's attention maps.
        as_released: In SGDet, each triplet query keeps its own two boxes, so several can describe
            one pair of objects. If false, they link entity queries, under the graph constraint.
    """

    max_extra_classes = network.EXTRA_LOGITS
    inference_settings = ("as_released", "padding", "short_side", "long_side")
    weight_affecting_settings = ("padding", "short_side", "long_side")
    unlabelled_settings: ClassVar[dict[str, Any]] = {"as_released": True}  # `variant` names it
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": _RECIPE
        | {
            "backbone": "resnet18",
            "source": "resnet18.a1_in1k",
            "short_side": 320,
            "long_side": 512,
            "dim": 128,
            "ffn": 512,
            "encoder_layers": 1,
            "decoder_layers": 3,
            "entity_queries": 32,
            "triplet_queries": 64,
            "mask_dims": [16, 8, 128, 32],
            "dropout": 0.0,
            "as_released": False,
            "epochs": 20,
            "batch_size": 4,
            "lr": 4e-4,
        },
        "paper": _RECIPE
        | {
            "epochs": 150,
            "batch_size": 16,
            "lr": 1e-4,
            "decay": "milestones",
            "milestones": [100 / 150],
            "preliminary_scales": [400, 500, 600],
            "scales": list(range(480, 801, 32)),
        },
    }

    def __init__(
        self,
        spec: HeadSpec,
        backbone: BackboneName = "resnet50",
        source: str = "resnet50.tv_in1k",
        short_side: Count = 800,
        long_side: Count = 1333,
        padding: Padding = "exact",
        dim: Count = 256,
        heads: Count = 8,
        ffn: Count = 2048,
        encoder_layers: Whole = 6,
        decoder_layers: Count = 6,
        entity_queries: Count = 100,
        triplet_queries: Count = 200,
        mask_dims: tuple[Count, Count, Count, Count] = (64, 32, 512, 128),
        dropout: Fraction = 0.1,
        as_released: bool = True,
    ) -> None:
        super().__init__(spec, Backbone(backbone, padding), source, short_side, long_side)
        if dim % heads or dim % 4:
            raise InputError(f"reltr: dim={dim} must be a multiple of 4 and of heads={heads}.")
        self.as_released = as_released
        self.variant = "duplicates kept" if as_released else None
        self.max_detections = 2 * triplet_queries if as_released else entity_queries
        sizes = dim, heads, ffn, dropout
        self.projection = nn.Conv2d(self.backbone.body.channels[-1], dim, 1)
        self.encoder = nn.ModuleList(network.EncoderLayer(*sizes) for _ in range(encoder_layers))
        layers = [network.DecoderLayer(*sizes) for _ in range(decoder_layers)]
        self.decoder = network.Decoder(dim, entity_queries, triplet_queries, layers)
        self.entity_head = network.BoxHead(dim, spec.num_labels)
        self.endpoint_heads = nn.ModuleList(network.BoxHead(dim, spec.num_labels) for _ in range(2))
        self.predicate_head = network.PredicateClassifier(dim, spec.num_predicates, mask_dims)
        initialize_matrices(self.encoder)
        initialize_matrices(self.decoder.layers)

    def forward(self, images: ImageBatch, all_layers: bool = False) -> network.Outputs:
        """Return the predictions of each decoder layer if `all_layers`, or else of the last."""
        maps = self.backbone(images)[-1]
        projected = self.projection(maps.values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        maps = maps.replace_values(projected, 2)
        cells = flatten_maps(maps, compute_sine_positions(maps, projected.shape[-1]))
        states, padding_mask = cells.features, ~cells.mask if cells.is_padded else None
        for layer in self.encoder:
            states = layer(states, cells.positions, padding_mask)
        memory = network.Memory((states + cells.positions, states), padding_mask)
        entities, endpoints, weights = self.decoder(memory, all_layers)
        entity_logits, entity_boxes = self.entity_head(entities)
        roles = [head(role) for head, role in zip(self.endpoint_heads, endpoints, strict=True)]
        logits, boxes = map(torch.stack, zip(*roles, strict=True))
        masks = network.resize_attention(weights, maps, not self.backbone.is_exact)
        predicate_logits = self.predicate_head(endpoints, masks)
        return network.Outputs(entity_logits, entity_boxes, logits, boxes, predicate_logits)

    def losses(self, entities: Entities, truth: Truth) -> LossDict:
        outputs = self(entities.images, all_layers=True)
        return full_precision(lambda: RelTRCriterion(outputs, truth).compute_losses())()

    def predict(self, entities: Entities) -> Relations:
        keeps_query_boxes = self.as_released and not entities.boxes_given
        extract = extract_query_triplets if keeps_query_boxes else link_triplets
        return full_precision(extract)(self(entities.images), entities)
