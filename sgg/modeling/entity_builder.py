"""From a batch to a relation model's input. This is the one place where the task is applied."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sgg.data_prep.task import Task
from sgg.modeling.detectors.base import Detector, FeatureMapDetector, QueryDetector
from sgg.structures.batch import Batch
from sgg.structures.entities import Entities
from sgg.structures.features import Detections, Feature
from sgg.structures.losses import full_precision
from sgg.structures.padded import PaddedTensor


def _zero_padding(padded: PaddedTensor, mask: Tensor) -> Tensor:
    """Return [B, N, ...] with zeros outside `mask` [B, N]."""
    values = padded.values[:, : mask.shape[1]]
    if not padded.is_padded:
        return values
    return values * mask.view(*mask.shape, *[1] * (values.ndim - 2))


def _pool_no_regions(image_indices: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    return boxes.new_zeros(len(boxes), 0, output_size, output_size)


def _compute_logits(label_probs: Tensor, mask: Tensor) -> Tensor:
    """Return logits [B, N, labels + 1] whose softmax is `label_probs`, and then their remainder."""
    probs = torch.cat([label_probs, 1 - label_probs.sum(-1, keepdim=True)], -1)
    return probs.clamp(min=torch.finfo(probs.dtype).tiny).log() * mask[..., None]


@dataclass(frozen=True)
class EntityBuilder:
    """Gives a model what it needs of the detector, and what `task` allows of the ground truth.

    Attributes:
        needs: The model's `needs`.
        trains_detector: The part of a `QueryDetector` that receives gradients, or "none".
    """

    detector: Detector | None
    needs: Collection[str]
    num_labels: int
    task: Task
    trains_detector: str = "none"

    @property
    def uses_detector(self) -> bool:
        return self.detector is not None and (self.task is not Task.PREDCLS or bool(self.needs))

    @property
    def reads_images(self) -> bool:
        """Whether the entities depend on the image files."""
        has_network = self.uses_detector and self.detector is not None and self.detector.learns
        return has_network or "images" in self.needs

    @property
    def _detections_name(self) -> str | None:
        if self.task is not Task.SGDET or "no_detections" in self.needs:
            return None
        if "features" not in self.needs:
            return "detections"
        return "proposal_features" if "class_boxes" in self.needs else "detection_features"

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The detector's features that `build_entities` reads."""
        detector, needs, task = self.detector, self.needs, self.task
        if not (detector and self.uses_detector):
            return ("images",) * ("images" in needs)
        names = [self._detections_name]
        if task is not Task.SGDET and "features" in needs:
            names.append("box_features")
        if task is Task.SGCLS or (task is Task.PREDCLS and "guesses" in needs and detector.adapted):
            names.append("box_label_probs")
        if task is Task.SGCLS and "detector_outputs" in needs:
            names += detector.get_feature_specs().keys() & {"box_logits"}
        if "union" in needs and detector.region_dim:
            names.append(detector.region_feature)
        if "queries" in needs or self.trains_detector != "none":
            names += detector.require_capability(QueryDetector).get_query_inputs(
                self.trains_detector
            )
        elif "feature_map" in needs:
            detector.require_capability(FeatureMapDetector)
            names.append("encoder_map")
        return tuple(dict.fromkeys(filter(None, names)))

    def build_entities(self, batch: Batch) -> Entities:
        """Return the entities of `batch`, whose `features` include `feature_names`."""
        entities = self._build_boxes(batch)
        detector, features = self.detector if self.uses_detector else None, batch.features
        if "images" in self.needs:
            entities.images = features["images"]
        if "union" in self.needs:
            self._attach_regions(entities, detector, features)
        lacks_logits = entities.detector_logits is None and not entities.labels_given
        if "detector_outputs" in self.needs and lacks_logits:
            entities.detector_logits = _compute_logits(entities.label_probs, entities.mask)
        if detector and ("queries" in self.needs or self.trains_detector != "none"):
            entities.feature_map, entities.queries = cast(QueryDetector, detector).compute_queries(
                features, self.trains_detector
            )
        elif detector and "feature_map" in self.needs:
            encoder_map = features["encoder_map"]
            entities.feature_map = cast(FeatureMapDetector, detector).build_feature_map(encoder_map)
        return entities

    @staticmethod
    def _attach_regions(
        entities: Entities, detector: Detector | None, features: dict[str, Feature]
    ) -> None:
        entities.regions = entities.box_regions = _pool_no_regions
        entities.network_sizes = entities.sizes
        if detector and detector.region_dim:
            maps = features[detector.region_feature]
            entities.regions, entities.box_regions = (
                torch.no_grad()(full_precision(partial(pool, maps)))
                for pool in (detector.pool_regions, detector.pool_box_regions)
            )
            if (network_sizes := detector.get_network_sizes(maps)) is not None:
                entities.network_sizes = network_sizes

    @torch.no_grad()
    def _build_boxes(self, batch: Batch) -> Entities:
        entities, names = self._reveal_ground_truth(batch), self.feature_names
        if (name := self._detections_name) in names:
            parts = list(batch.features[str(name)])
            box_features = None if name == "detections" else parts.pop(0)
            return self._insert_detections(entities, Detections(*parts), box_features)
        if "box_features" in names:
            entities.features = _zero_padding(batch.features["box_features"], entities.mask)
        if "box_logits" in names:
            entities.detector_logits = _zero_padding(batch.features["box_logits"], entities.mask)
        if "box_label_probs" in names:
            label_probs = _zero_padding(batch.features["box_label_probs"], entities.mask)
            if self.task is Task.SGCLS:
                entities.label_probs = label_probs
                entities.scores, entities.labels = label_probs.max(-1)
            else:
                entities.guessed_probs = label_probs
        return entities

    def _reveal_ground_truth(self, batch: Batch) -> Entities:
        """Return boxes and labels for PredCls, boxes for SGCls, and no entity for SGDet."""
        targets, has_labels = batch.targets, self.task is Task.PREDCLS
        tensors, counts = (targets.mask, batch.pixel_boxes, targets.boxes), targets.counts
        if self.task is Task.SGDET:
            mask, pixel_boxes, boxes = (torch.zeros_like(tensor[:, :1]) for tensor in tensors)
            counts = np.zeros_like(counts)
        else:
            mask, pixel_boxes, boxes = (tensor.clone() for tensor in tensors)
        labels = targets.labels.clone() if has_labels else torch.zeros_like(mask, dtype=torch.long)
        scores = mask.float() * has_labels
        entities = Entities(
            mask=mask,
            sizes=batch.sizes,
            pixel_boxes=pixel_boxes,
            boxes=boxes,
            labels=labels,
            label_probs=F.one_hot(labels, self.num_labels) * scores[..., None],
            scores=scores,
            features=boxes[..., :0],
            boxes_given=self.task is not Task.SGDET,
            labels_given=has_labels,
        )
        entities.set_counts(counts)
        return entities

    def _insert_detections(
        self, entities: Entities, detections: Detections, features: PaddedTensor | None
    ) -> Entities:
        mask = detections.boxes.get_mask()
        boxes, probs, labels, *two_stage = (_zero_padding(x, mask) for x in detections if x)
        class_boxes, logits = None, None
        if "detector_outputs" in self.needs and two_stage:
            class_boxes, logits = two_stage[1], two_stage[2] if detections.logits else None
        if "class_boxes" in self.needs and two_stage:
            boxes, class_boxes = two_stage[:2]  # such a model sees the proposals
        entities = replace(
            entities,
            mask=mask,
            pixel_boxes=boxes * entities.sizes.tile(2)[:, None],
            boxes=boxes,
            labels=labels,
            label_probs=probs,
            scores=probs.gather(-1, labels[..., None])[..., 0],
            features=_zero_padding(features, mask) if features else boxes[..., :0],
            class_boxes=class_boxes,
            detector_logits=logits,
        )
        entities.set_counts(detections.boxes.counts)
        return entities
