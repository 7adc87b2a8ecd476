"""DETR's descendants in transformers (Conditional, Deformable, DAB, RT-DETR), as whole networks."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import nn

from sgg.config.training import Schedule
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.dense import to_distribution
from sgg.modeling.detectors.detr_base import BACKBONE_LR_MULTIPLIER, DetrBase, build_network
from sgg.modeling.detectors.detr_source import get_pixel_statistics
from sgg.modeling.detectors.pooled import Maps
from sgg.modeling.detectors.source_weights import check_report
from sgg.modeling.stages import Stage, StatisticsStage
from sgg.modeling.weight_transfer import ClassMapping, transfer_weights
from sgg.structures.batch import Batch
from sgg.structures.boxes import from_cxcywh, to_cxcywh
from sgg.structures.features import FeatureSpec
from sgg.structures.images import ImageBatch
from sgg.structures.losses import LossDict, full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.distributed import hide_process_group

# Without auxiliary outputs, the loss of these depends only on the returned logits and boxes.
SEPARABLE_LOSS_TYPES = ("conditional_detr", "deformable_detr", "dab-detr")


def _find_backbone(network: Any) -> Any:
    return next((m for m in network.modules() if hasattr(m, "intermediate_channel_sizes")), None)


class DetrVariant(DetrBase):
    """It trains with the loss that transformers defines for it, so only its outputs are cached."""

    size_multiple = 32
    supports_padding = False  # their normalisation layers and encoders would read the padding

    @staticmethod
    def _get_channels(network: Any) -> list[int]:
        return list(_find_backbone(network).intermediate_channel_sizes[-2:])

    @staticmethod
    def _replace_classes(network: Any, vocabulary: Vocabulary, rows: list[Any], source: str) -> Any:
        if not _find_backbone(network):
            raise InputError(f"{source} has no convolutional backbone. Choose a DETR that has one.")
        architecture = network.config.to_diff_dict()

        def build_for_classes(classes: Vocabulary) -> nn.Module:
            return build_network(classes, architecture)

        new_network, weights = build_for_classes(vocabulary), network.state_dict()
        mappings = ClassMapping(rows, network.config.num_labels), ClassMapping([], 0)
        report = transfer_weights(new_network, build_for_classes, vocabulary, weights, *mappings)
        check_report(report, source, "DETR whose classes can be replaced", "Set another source.")
        return new_network

    def _get_network_specs(self) -> dict[str, FeatureSpec]:
        backbone, statistics = (
            _find_backbone(self.network),
            get_pixel_statistics(self.network.config),
        )
        config = sorted(map(str, self.get_architecture().items()))
        return {
            "encoding": FeatureSpec(self.encode_inputs, ("images",), [backbone], statistics, False),
            "candidates": FeatureSpec(
                self._predict_candidates, ("images",), [self.network], config
            ),
        }

    @full_precision
    def encode_inputs(self, images: ImageBatch) -> Maps:
        pixels = self._normalize_pixels(images)
        levels = _find_backbone(self.network)(pixels, torch.ones_like(pixels[:, 0]))
        return tuple(images.wrap_map(level) for level, _ in levels[-2:])

    @full_precision
    def _predict_candidates(self, images: ImageBatch) -> tuple[PaddedTensor, ...]:
        output = self.network(pixel_values=self._normalize_pixels(images))
        logits, num_labels = output.logits, self.network.config.num_labels
        has_background = logits.shape[-1] > num_labels
        probs = logits.softmax(-1) if has_background else to_distribution(logits.sigmoid())
        boxes = from_cxcywh(output.pred_boxes).clamp(0, 1)
        return PaddedTensor(boxes), PaddedTensor(probs[..., :num_labels])

    # transformers would all-reduce each image's box count, although shards differ in length.
    @hide_process_group()
    def _compute_losses(self, batch: Batch) -> LossDict:
        """transformers normalises a loss over its inputs, so each image has its own loss call.

        Consecutive images of one shape share a pass if the loss can be computed after it.
        """
        images, targets, config = batch.features["images"], batch.targets, self.network.config
        boxes, losses = to_cxcywh(targets.boxes), []
        labels = [
            {"class_labels": targets.labels[index, :count], "boxes": boxes[index, :count]}
            for index, count in enumerate(targets.counts.tolist())
        ]
        is_separable = config.model_type in SEPARABLE_LOSS_TYPES and not config.auxiliary_loss
        keys = images.shapes.tolist() if is_separable else range(len(images))
        for _, group in groupby(range(len(images)), keys.__getitem__):
            indices = list(group)
            rows = slice(indices[0], indices[-1] + 1)
            pixels = self._normalize_pixels(images[rows])
            if not is_separable:
                losses.append(self.network(pixel_values=pixels, labels=labels[rows]).loss)
                continue
            output = self.network(pixel_values=pixels)
            losses += [
                self.network.loss_function(logits, [label], self.device, predicted, config)[0]
                for logits, predicted, label in zip(
                    output.logits.split(1), output.pred_boxes.split(1), labels[rows], strict=True
                )
            ]
        return {"detection": torch.stack(losses).mean()}

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[Stage | StatisticsStage]:
        backbone, self.is_dense_head_trained = _find_backbone(self.network), False
        if self.trains != "all":
            backbone.requires_grad_(False)
        lr_multipliers = {backbone: BACKBONE_LR_MULTIPLIER}
        yield Stage("", self.network, self._compute_losses, schedule, lr_multipliers, ("images",))
        yield from self._build_reduction_stages()
        yield from self._build_head_stages(schedule)
