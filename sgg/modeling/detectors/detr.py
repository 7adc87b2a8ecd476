"""The original DETR (Carion et al., ECCV 2020), on padded batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sgg.config.training import Schedule
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.corner_shift import RELEASE_SHIFT, shift_detr_boxes
from sgg.modeling.detectors.class_rows import get_trained_classes, remap_classifier
from sgg.modeling.detectors.detr_base import BACKBONE_LR_MULTIPLIER, DetrBase
from sgg.modeling.detectors.detr_source import get_pixel_statistics
from sgg.modeling.detectors.detr_variants import DetrVariant
from sgg.modeling.detectors.pooled import Maps
from sgg.modeling.detectors.resnet import FusedResNet, is_plain_resnet
from sgg.modeling.matcher import Layers, compute_detr_losses
from sgg.modeling.stages import Stage, StatisticsStage
from sgg.structures.batch import Batch
from sgg.structures.boxes import from_cxcywh
from sgg.structures.entities import FeatureMap, Queries
from sgg.structures.features import Feature, FeatureSpec
from sgg.structures.grids import flatten_maps, unflatten_cells
from sgg.structures.images import ImageBatch, ImageMetadata
from sgg.structures.losses import LossDict, full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import ExecutionConfig

BOX_HEAD_LR_MULTIPLIER = 0.1
TRAINABLE_STAGES = tuple(f"model.encoder.stages.{index}." for index in (1, 2, 3))
# For each trainable part, the last frozen feature before it.
QUERY_INPUTS = {
    "none": ("encoder_map", "query_features"),
    "heads": ("encoder_map",),
    "embeddings": ("backbone_maps",),
    "decoder": ("encoder_map",),
    "transformer": ("backbone_maps",),
    "all": ("images",),
}


class Detr(DetrBase):
    """The registered `detr`. For a source of another architecture it builds a `DetrVariant`."""

    _execution = ExecutionConfig()

    @classmethod
    def _select_class(cls, model_type: str) -> Any:
        return cls if model_type == "detr" else DetrVariant

    @staticmethod
    def _get_channels(network: Any) -> list[int]:
        return [*network.model.backbone.intermediate_channel_sizes[-2:], network.config.d_model]

    @staticmethod
    def _replace_classes(network: Any, vocabulary: Vocabulary, rows: list[Any], source: str) -> Any:
        trained = get_trained_classes(network.config.id2label)
        network.class_labels_classifier = remap_classifier(
            network.class_labels_classifier, rows, trained
        )
        network.config.id2label, network.config.label2id = dict(enumerate(vocabulary.objects)), None
        network.config.auxiliary_loss = False
        return network

    def _apply_release_settings(self, dropout: float) -> None:
        body = self.network.model
        self.resize_limits = self.resize_limits._replace(rounding="half-up")
        body.encoder.dropout = 0.0  # of its input
        for module in body.modules():
            for name in vars(module).keys() & {"attention_dropout", "activation_dropout"}:
                setattr(module, name, dropout)
        for name, parameter in body.backbone.named_parameters():
            if name.startswith(TRAINABLE_STAGES):  # transformers freezes all of its own ResNet
                parameter.requires_grad_()

    @cached_property
    def supports_padding(self) -> bool:  # type: ignore[override]
        return is_plain_resnet(self.network.model.backbone.model)

    @cached_property
    def _derived(self) -> dict[object, Callable[..., Any]]:
        """Fused and compiled forms of the submodules, which stay out of the state dict."""
        return {}

    def prepare_inference(self, execution: ExecutionConfig) -> None:
        self._execution = execution
        self._derived.clear()
        if execution.compile:
            self._derived["encoder"] = torch.compile(_run_encoder, dynamic=True)
        execution.compile_modules([self.network.model.decoder])

    def _get_network_specs(self) -> dict[str, FeatureSpec]:
        body, config = self.network.model, self.network.config
        return {
            "backbone_maps": FeatureSpec(
                self.extract_backbone_maps,
                ("images",),
                [body.backbone],
                (config.dilation, get_pixel_statistics(config)),
                cacheable=False,
            ),
            "encoding": FeatureSpec(
                lambda maps: (*maps, unflatten_cells(self._encode(maps[-1]).features, maps[-1])),
                ("backbone_maps",),
                [body.input_projection, body.position_embedding, body.encoder],
                (config.encoder_attention_heads, config.activation_function),
                cacheable=False,
            ),
            "query_features": FeatureSpec(
                lambda maps: self._round_feature(
                    PaddedTensor(self._decode(self.build_feature_map(maps))[-1])
                ),
                ("encoder_map",),
                [body.decoder, body.query_position_embeddings],
                config.decoder_attention_heads,
            ),
            "candidates": FeatureSpec(
                self._predict_candidates,
                ("query_features",),
                [self.get_trainable_part("heads")[0]],
                cacheable=False,
            ),
        }

    # The backbone and the encoder

    def _get_fused_backbone(self, is_frozen: bool) -> Callable[..., Any]:
        if (key := (is_frozen, self.device)) not in self._derived:
            fused = FusedResNet(
                self.network.model.backbone.model,
                is_frozen=is_frozen,
                allows_winograd=self.follows_release,
            )
            self._execution.compile_modules([fused])
            self._derived[key] = fused
        return self._derived[key]

    def extract_backbone_maps(self, images: ImageBatch, *, is_frozen: bool = True) -> Maps:
        """Return the backbone's last two maps, [B, H / stride, W / stride, channels]."""
        if self.supports_padding and not torch.compiler.is_exporting():
            images = images.pad_to_bucket()
            mask = images.get_mask(2)[:, None] if images.is_padded else None
            output = self._get_fused_backbone(is_frozen)(self._normalize_pixels(images), mask)
        elif images.is_padded:
            singles = [self.extract_backbone_maps(images[i : i + 1]) for i in range(len(images))]
            return tuple(map(PaddedTensor.concatenate, zip(*singles, strict=True)))
        else:
            output = self.network.model.backbone.model(self._normalize_pixels(images))
        return tuple(map(images.wrap_map, getattr(output, "feature_maps", output)[-2:]))

    def _extract_batch_map(self, images: ImageBatch, is_frozen: bool) -> PaddedTensor:
        """Return the backbone's last map; with `padding="released"`, that of the padded batch."""
        if self.padding == "exact" or not images.is_padded:
            return self.extract_backbone_maps(images, is_frozen=is_frozen)[-1]
        output = self._get_fused_backbone(is_frozen)(
            self._normalize_pixels(images) * images.get_mask(2)[:, None]
        )
        values = getattr(output, "feature_maps", output)[-1].permute(0, 2, 3, 1)
        # The cells that nearest-neighbour sampling of the pixel mask marks as valid.
        lengths = -(-images.shapes[:, :2] * values.shape[1:3] // images.values.shape[1:3])
        return PaddedTensor(values, lengths)

    def build_feature_map(self, encoder_map: PaddedTensor) -> FeatureMap:
        """Flatten `encoder_map` [B, H, W, map_dim], and add its position embeddings."""
        shape = encoder_map.values.permute(0, 3, 1, 2).shape
        mask = encoder_map.get_mask(2) if encoder_map.is_padded else None
        positions = self.network.model.position_embedding(shape, self.device, torch.float32, mask)
        return flatten_maps(encoder_map, positions.permute(0, 2, 3, 1))

    def _encode(self, backbone_map: PaddedTensor) -> FeatureMap:
        body = self.network.model
        projected = body.input_projection(backbone_map.values.permute(0, 3, 1, 2))
        flat = self.build_feature_map(backbone_map.replace_values(projected.permute(0, 2, 3, 1), 2))
        run_encoder = self._derived.get("encoder", _run_encoder)
        flat.features = run_encoder(
            body.encoder, flat.features, flat.positions, flat.attention_bias
        )
        return flat

    # The decoder and the heads

    def _decode(self, encoded: FeatureMap) -> list[Tensor]:
        """Return the queries' features [B, Q, map_dim] after each decoder layer."""
        body = self.network.model
        queries = body.query_position_embeddings.weight.expand(encoded.mask.shape[0], -1, -1)
        states = body.decoder(
            inputs_embeds=torch.zeros_like(queries),
            object_queries_position_embeddings=queries,
            encoder_hidden_states=encoded.features,
            encoder_attention_mask=encoded.attention_bias,
            spatial_position_embeddings=encoded.positions,
            output_hidden_states=True,
        )
        return [*map(body.decoder.layernorm, states.hidden_states[1:-1]), states.last_hidden_state]

    @full_precision
    def _apply_heads(self, layers: Sequence[Tensor]) -> Queries:
        states = torch.stack(list(layers)).float()
        logits = self.network.class_labels_classifier(states)
        boxes = from_cxcywh(self.network.bbox_predictor(states).sigmoid())
        probs, outputs = logits[-1].detach().softmax(-1), zip(logits, boxes, strict=True)
        return Queries(layers[-1], probs[..., :-1], boxes[-1].detach().clamp(0, 1), list(outputs))

    def _predict_candidates(self, query_features: PaddedTensor) -> tuple[PaddedTensor, ...]:
        queries = self._apply_heads([query_features.values])
        return PaddedTensor(queries.boxes), PaddedTensor(queries.label_probs)

    def get_query_heads(self) -> tuple[nn.Linear, list[nn.Linear]]:
        return self.network.class_labels_classifier, list(self.network.bbox_predictor.layers)

    def get_query_inputs(self, trains: str) -> tuple[str, ...]:
        return (*QUERY_INPUTS["all" if self.padding == "released" else trains], "metadata")

    def _compute_input_size(self, image: ImageMetadata) -> tuple[int, int]:
        short_side = image.view.short_side or self.resize_limits.short_side
        return self.resize_limits._replace(short_side=short_side).compute_size(image.size)

    def compute_queries(
        self, features: Mapping[str, Feature], trains: str
    ) -> tuple[FeatureMap, Queries]:
        inputs, has_gradients = self.get_query_inputs(trains), torch.is_grad_enabled()
        with torch.set_grad_enabled(has_gradients and "encoder_map" not in QUERY_INPUTS[trains]):
            if "images" in inputs:
                encoded = self._encode(self._extract_batch_map(features["images"], trains != "all"))
            elif "backbone_maps" in inputs:
                encoded = self._encode(features["backbone_maps"][-1])
            else:
                encoded = self.build_feature_map(features["encoder_map"])
        with torch.set_grad_enabled(has_gradients and trains not in ("none", "heads")):
            is_stored = "query_features" in inputs
            layers = [features["query_features"].values] if is_stored else self._decode(encoded)
        with torch.set_grad_enabled(has_gradients and trains != "none"):
            queries = self._apply_heads(layers)
        if trains == "embeddings":  # a relation model's gradients reach them only through the boxes
            encoded.features, queries.features = encoded.features.detach(), layers[-1].detach()
        if "metadata" in features:
            sizes = map(self._compute_input_size, features["metadata"])
            queries.input_sizes = np.array(list(sizes), np.float32)
        return encoded, queries

    # Training

    def get_trainable_part(self, trains: str) -> tuple[nn.Module, dict[nn.Module, float]]:
        network, body = self.network, self.network.model
        parts = {
            "heads": [network.class_labels_classifier, network.bbox_predictor],
            "decoder": [body.decoder, body.query_position_embeddings],
            "transformer": [body.encoder, body.input_projection, body.position_embedding],
            "all": [body.backbone],
        }
        if trains == "embeddings":  # the frozen transformer is included, so that its dropout is on
            frozen = nn.ModuleList([body.encoder, body.decoder]).requires_grad_(False)
            embeddings = body.input_projection, body.query_position_embeddings
            return nn.ModuleList([*parts["heads"], *embeddings, frozen]), {}
        included = list(parts.values())[: list(parts).index(trains) + 1]
        modules = nn.ModuleList(module for part in included for module in part)
        return modules, {body.backbone: BACKBONE_LR_MULTIPLIER}

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[Stage | StatisticsStage]:
        def compute_layer_losses(layers: Layers, batch: Batch) -> LossDict:
            shift = RELEASE_SHIFT * self.follows_release
            return compute_detr_losses(*shift_detr_boxes(layers, batch.targets, shift))

        def compute_head_losses(batch: Batch) -> LossDict:
            queries = self._apply_heads([batch.features["query_features"].values])
            return compute_layer_losses(queries.layers, batch)

        def compute_losses(batch: Batch) -> LossDict:
            layers = self.compute_queries(batch.features, self.trains)[1].layers
            return compute_layer_losses(layers if self.auxiliary else layers[-1:], batch)

        has_final_maps, self.is_dense_head_trained = self.trains == "decoder", False
        if has_final_maps:
            yield from self._build_reduction_stages()
        yield Stage(
            "heads",
            self.get_trainable_part("heads")[0],
            compute_head_losses,
            schedule.derive_auxiliary(self.head_epochs, 8, 3e-3, weight_decay=1e-4, clip=0.1),
            {self.network.bbox_predictor: BOX_HEAD_LR_MULTIPLIER},
            features=("query_features",),
            cached_features=self._map_features * has_final_maps,
            is_auxiliary=True,
        )
        module, lr_multipliers = self.get_trainable_part(self.trains)
        yield Stage(
            self.trains,
            module,
            compute_losses,
            schedule,
            lr_multipliers,
            features=self.get_query_inputs(self.trains),
            cached_features=self._map_features * has_final_maps,
        )
        yield from self._build_reduction_stages()
        yield from self._build_head_stages(schedule)


def _run_encoder(encoder: Any, states: Tensor, positions: Tensor, bias: Tensor | None) -> Tensor:
    """Run transformers' `DetrEncoder` on [B, T, C], without its device wait in each layer."""
    states = F.dropout(states, encoder.dropout, encoder.training)
    for layer in encoder.layers:
        attended, _ = layer.self_attn(states, attention_mask=bias, position_embeddings=positions)
        attended = F.dropout(attended, layer.dropout, layer.training)
        states = layer.self_attn_layer_norm(states + attended)
        states = layer.final_layer_norm(states + layer.mlp(states))
    return states
