"""The base of detectors that pool, classify and also detect boxes on frozen feature maps."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms, roi_align

from sgg.config.training import Schedule
from sgg.modeling.detectors.base import Detector
from sgg.modeling.detectors.box_classifier import BoxClassifier
from sgg.modeling.detectors.dense import DenseHead, gather_rows
from sgg.modeling.stages import Stage, StatisticsStage
from sgg.structures.batch import Batch
from sgg.structures.boxes import select_top_indices
from sgg.structures.features import Detections, FeatureSpec
from sgg.structures.grids import compute_box_means, get_grid_sizes, replicate_borders
from sgg.structures.losses import LossDict, compute_cross_entropy, full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import HostTransfer, find_nonzero

Maps = tuple[PaddedTensor, ...]  # each [B, H, W, channels], the finest level first
PCA_IMAGE_COUNT, STATISTICS_IMAGE_COUNT = 32, 1024


class PooledDetector(Detector):
    """A network that proposes candidates, a box classifier, and an optional dense head.

    A subclass provides the features "encoding" (`Maps`) and "candidates": the network's boxes
    [B, Q, 4] and label probabilities [B, Q, labels].
    """

    region_feature = "encoder_map"
    is_dense_head_trained = True  # false while the network trains, so that it is validated alone

    def __init__(
        self,
        channels: Sequence[int],
        num_labels: int,
        detection_settings: tuple[int, float, float],
        classifier_epochs: int,
        dense_epochs: int,
    ) -> None:
        super().__init__()
        self.max_detections, self.min_score, self.nms = detection_settings
        self.classifier_epochs, self.dense_epochs = classifier_epochs, dense_epochs
        self.feature_dim, self.region_dim = sum(channels), channels[-1]
        self.classifier = BoxClassifier(self.feature_dim, num_labels)
        self.dense = DenseHead(channels, num_labels) if dense_epochs else None

    @abstractmethod
    def _get_network_specs(self) -> dict[str, FeatureSpec]:
        """Return the specs of "encoding", "candidates" and their intermediate features."""

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        specs, dense = super().get_feature_specs(), self.dense
        specs["encoder_map"] = FeatureSpec(lambda maps: maps[-1].to_half(), ("encoding",))
        specs["box_label_probs"] = replace(specs["box_label_probs"], modules=[self.classifier])
        if dense:
            specs["reduced_maps"] = FeatureSpec(
                dense.reduce_maps, ("encoding",), [dense.reductions]
            )
        uses_dense_head = dense and self.is_dense_head_trained
        specs["detections"] = FeatureSpec(
            self._select_detections,
            ("candidates", "reduced_maps") if uses_dense_head else ("candidates",),
            [dense] if dense else [],
            self.detection_settings,
        )
        return specs | self._get_network_specs()

    @full_precision
    def extract_box_features(self, encoding: Maps, boxes: PaddedTensor) -> PaddedTensor:
        """Return [B, N, feature_dim]: each level's mean over the box, scaled to unit variance."""
        means = [compute_box_means(level, boxes.values) for level in encoding]
        return boxes.replace_values(torch.cat([F.layer_norm(m, m.shape[-1:]) for m in means], -1))

    @full_precision
    def classify_boxes(self, box_features: PaddedTensor, boxes: PaddedTensor) -> PaddedTensor:
        return boxes.replace_values(self.classifier(box_features.values, boxes.values).softmax(-1))

    def pool_regions(
        self, maps: PaddedTensor, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        cell_boxes = boxes * get_grid_sizes(maps).tile(2)[image_indices]
        rois = torch.column_stack([image_indices, cell_boxes])
        values, samples = replicate_borders(maps).permute(0, 3, 1, 2), 4 // output_size + 1
        return roi_align(values, rois, output_size, sampling_ratio=samples, aligned=True)

    @full_precision
    def rank_candidates(
        self, candidates: Sequence[PaddedTensor], reduced_maps: Maps = ()
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Apply per-class NMS to the network's and the dense head's candidates.

        Returns:
            The K = `max_detections` best boxes [B, K, 4], their label probabilities
            [B, K, labels], and a mask [B, K] of those that are detections, which come first.
        """
        boxes, probs = (part.values for part in candidates)
        mask = torch.ones_like(probs[..., 0], dtype=torch.bool)
        if self.dense and reduced_maps:
            parts = zip(
                (boxes, probs, mask), self.dense.select_candidates(reduced_maps), strict=True
            )
            boxes, probs, mask = (torch.cat(part, 1) for part in parts)
        scores, labels = probs.max(-1)
        # Offsets separate labels along x and images along y, so that one NMS serves the batch.
        images = torch.arange(boxes.shape[0], device=boxes.device)[:, None].expand_as(labels)
        offset_boxes = boxes + 2 * torch.stack([labels, images], -1).tile(2)
        selected = nms(offset_boxes.flatten(0, 1), scores.where(mask, -1).flatten(), self.nms)
        survives = torch.zeros_like(scores).flatten().index_fill(0, selected, 1).view_as(scores)
        mask = mask & (survives > 0) & (scores >= self.min_score)
        top = select_top_indices(scores.where(mask, -1), self.max_detections)
        return gather_rows(boxes, top), gather_rows(probs, top), mask.gather(1, top)

    def _select_detections(
        self, candidates: Sequence[PaddedTensor], reduced_maps: Maps = ()
    ) -> Detections:
        boxes, probs, mask = self.rank_candidates(candidates, reduced_maps)
        (counts,) = HostTransfer([mask.sum(1, keepdim=True)]).wait()
        parts = (boxes, probs, probs.argmax(-1))
        return Detections(*(PaddedTensor(part, counts.copy())[:] for part in parts))

    @property
    def _map_features(self) -> tuple[str, ...]:
        """What later stages and relation models read, so that one pass can cache it all."""
        return ("box_features", "encoder_map", *["reduced_maps"] * bool(self.dense))

    def _build_reduction_stages(self) -> Iterator[StatisticsStage]:
        """Fit the PCA of the final feature maps, unless it came with the initial weights."""
        if (dense := self.dense) and not any(buffer.any() for buffer in dense.reductions.buffers()):

            def fit(batches: Iterable[Batch]) -> None:
                dense.fit_reductions(batch.features["encoding"] for batch in batches)

            yield StatisticsStage(dense.reductions, fit, ("encoding",), PCA_IMAGE_COUNT)

    def _build_head_stages(self, schedule: Schedule) -> Iterator[Stage | StatisticsStage]:
        """Train the box classifier and the dense head on the final feature maps."""

        def select_boxes(batch: Batch) -> list[Tensor]:
            targets, features = batch.targets, batch.features["box_features"].values
            indices = find_nonzero(targets.mask, int(targets.counts.sum())).unbind(1)
            return [values[indices] for values in (features, targets.boxes, targets.labels)]

        def fit_statistics(batches: Iterable[Batch]) -> None:
            self.classifier.fit_statistics(select_boxes(batch)[0] for batch in batches)

        def compute_classifier_losses(batch: Batch) -> LossDict:
            features, boxes, labels = select_boxes(batch)
            return {"label": compute_cross_entropy(self.classifier(features, boxes), labels)}

        self.is_dense_head_trained = True
        yield StatisticsStage(
            self.classifier,
            fit_statistics,
            ("box_features",),
            STATISTICS_IMAGE_COUNT,
            cached_features=self._map_features,
        )
        yield Stage(
            "classifier",
            self.classifier,
            compute_classifier_losses,
            schedule.derive_auxiliary(self.classifier_epochs, 8, 1e-3),
            features=("box_features",),
            cached_features=self._map_features,
            is_auxiliary=True,
        )
        if dense := self.dense:
            yield Stage(
                "dense head",
                dense,
                lambda batch: dense.compute_losses(batch.features["reduced_maps"], batch.targets),
                schedule.derive_auxiliary(self.dense_epochs, 2, 2e-3),
                features=("reduced_maps",),
                is_auxiliary=True,
            )
