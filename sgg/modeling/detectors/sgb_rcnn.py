"""The Faster R-CNN of Scene-Graph-Benchmark (Tang et al., 2020), with a ResNeXt-101-FPN.

Its boxes in pixels have inclusive corners: a box is x2 - x1 + 1 wide. Boxes from 0 to 1 are those
divided by the size of the resized image. Its feature maps are channels-last, [B, h, w, C].
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from sgg.config.settings import Count, Fraction
from sgg.config.training import Schedule
from sgg.data_prep.errors import InputError
from sgg.data_prep.images import ResizeLimits
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.rcnn_ops import (
    decode_boxes,
    run_rpn_head,
    select_anchors,
    select_top_boxes,
    suppress_within_levels,
)
from sgg.modeling.detectors.region_pooling import align_regions
from sgg.modeling.detectors.sgb_network import (
    ROI_SIZE,
    STRIDES,
    ProposalNetwork,
    RoiHeads,
    build_backbone,
)
from sgg.modeling.detectors.torchvision_rcnn import TorchvisionRcnn
from sgg.modeling.detectors.two_stage import Encoding, get_box_scales
from sgg.modeling.stages import Stage
from sgg.structures.boxes import get_sizes, select_top_indices, suppressed_by_class
from sgg.structures.features import Detections, FeatureSpec
from sgg.structures.images import ImageBatch
from sgg.structures.losses import full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import HostTransfer, copy_to_device, find_nonzero

BGR_MEAN = (102.9801, 115.9465, 122.7717)
POOLED_STRIDES = STRIDES[:4]  # of P2 to P5
SAMPLING_RATIO = 2
CANONICAL_SIZE, CANONICAL_LEVEL, LEVEL_EPSILON = 224, 4, 1e-6
TRAINING_ERROR = (
    "sgb-rcnn cannot be trained here. Import Scene-Graph-Benchmark's weights with `sgg "
    "import-checkpoint pretrained_faster_rcnn/model_final.pth --out runs/x101`, which also takes "
    "its settings, and pass `--detector runs/x101`."
)


def to_exclusive(boxes: Tensor) -> Tensor:
    """Convert inclusive `boxes` [..., 4] to the corners that torchvision's operators expect."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)


def clip_to_inclusive(boxes: Tensor, scales: Tensor) -> Tensor:
    """Convert exclusive `boxes` [..., 4] to inclusive ones within `scales`: W, H, W, H."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] - 1], -1).clamp(min=0).minimum(scales - 1)


def assign_levels(boxes: Tensor) -> Tensor:
    """Return [n] the pyramid level, 2 to 5, from which each of `boxes` [n, 4] is pooled."""
    sizes = (get_sizes(boxes) + 1).prod(1).clamp(min=0).sqrt()
    return (CANONICAL_LEVEL + (sizes / CANONICAL_SIZE + LEVEL_EPSILON).log2()).floor().clamp(2, 5)


def _permute_map(level: PaddedTensor, *axes: int) -> PaddedTensor:
    """Return a view of `level` whose axes after the batch axis are `axes`."""
    return PaddedTensor(level.values.permute(0, *axes), level.shapes[:, np.array(axes) - 1])


def _pool_level(
    encoding: Encoding, index: int, image_indices: Tensor, boxes: Tensor, output_size: int
) -> Tensor:
    """Return [n, output_size, output_size, C] from P(index + 2), with a 7x7 region's samples."""
    sampling_ratio = -(-ROI_SIZE * SAMPLING_RATIO // output_size)
    cell_boxes = boxes / POOLED_STRIDES[index]
    return align_regions(
        encoding[index + 1], image_indices, cell_boxes, output_size, sampling_ratio
    )


class SgbRcnn(TorchvisionRcnn):
    """Scene-Graph-Benchmark's detector. Its weights come from `sgg import-checkpoint`.

    The defaults are those inside that codebase's relation models. Detections are in the order of
    their proposals, and those that tie with the last of `max_detections` are all returned.

    Args:
        blocks: The bottleneck blocks of each ResNeXt stage.
        groups: Of each block's 3x3 convolution.
        group_dim: The channels of one group in the first stage.
        pre_nms_proposals: The anchors of each level that enter the RPN's NMS.
        level_proposals: The proposals that each level keeps after that NMS.
        proposals: Those of all levels that the second stage classifies.
        class_detections: The boxes that each class keeps after its NMS.
        filter_duplicates: Keep only the best surviving class of each proposal. Otherwise each
            surviving class is a detection, and they are ordered by class.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {"quick": {}, "paper": {}}

    def __init__(
        self,
        num_labels: int,
        *,
        blocks: tuple[Count, Count, Count, Count] = (3, 4, 23, 3),
        groups: Count = 32,
        group_dim: Count = 8,
        stem_dim: Count = 64,
        pyramid_dim: Count = 256,
        feature_dim: Count = 4096,
        short_side: Count = 600,
        long_side: Count = 1000,
        pre_nms_proposals: Count = 6000,
        proposal_nms: Fraction = 0.7,
        level_proposals: Count = 1000,
        proposals: Count = 1000,
        min_score: Fraction = 0.01,
        nms: Fraction = 0.3,
        class_detections: Count = 300,
        filter_duplicates: bool = True,
        max_detections: Count = 80,
    ) -> None:
        super().__init__((short_side, long_side), max_detections, min_score, nms)
        self.resize_limits = ResizeLimits(short_side, long_side, rounding="floor")
        self.pre_nms_proposals, self.proposal_nms = pre_nms_proposals, proposal_nms
        self.level_proposals, self.proposals = level_proposals, proposals
        self.class_detections, self.filter_duplicates = class_detections, filter_duplicates
        self.feature_dim, self.region_dim = feature_dim, pyramid_dim * len(POOLED_STRIDES)
        modules = {
            "backbone": build_backbone(blocks, groups, group_dim, stem_dim, pyramid_dim),
            "rpn": ProposalNetwork(pyramid_dim),
            "roi_heads": RoiHeads(pyramid_dim, feature_dim, num_labels),
        }
        self.network = nn.ModuleDict(modules)
        self.eval()

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        return cls(len(vocabulary.objects), **settings)

    @classmethod
    def from_pretrained(cls, vocabulary: Vocabulary, **settings: Any) -> Self:
        raise InputError(TRAINING_ERROR)

    def build_stages(self, schedule: Schedule, seed: int) -> Iterator[Stage]:
        raise InputError(TRAINING_ERROR)

    @property
    def box_region_dim(self) -> int:
        return self.network.backbone.out_channels

    @property
    def detection_settings(self) -> tuple[Any, ...]:
        rpn = self.pre_nms_proposals, self.proposal_nms, self.level_proposals, self.proposals
        return *super().detection_settings, *rpn, self.class_detections, self.filter_duplicates

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        """Features of ground-truth boxes stay float32, since rounding would change their logits."""
        specs = super().get_feature_specs()
        return specs | {
            "box_features": replace(specs["box_features"], compute=self.extract_box_features),
            "box_logits": FeatureSpec(self.compute_box_logits, ("box_features",)),
        }

    def get_network_sizes(self, maps: Encoding) -> Tensor:
        return get_box_scales(maps[0])[:, 0, :2].float()

    def _normalize_pixels(self, images: ImageBatch) -> Tensor:
        mean = copy_to_device(torch.tensor(BGR_MEAN), images.values.device)
        return (images.values.flip(3) - mean).permute(0, 3, 1, 2)

    def encode_inputs(self, inputs: ImageBatch) -> Encoding:
        maps = [_permute_map(level, 2, 3, 1) for level in self._extract_maps(inputs)]
        return self._build_encoding(inputs, maps)

    def _generate_proposals(self, encoding: Encoding) -> PaddedTensor:
        (images, *maps), rpn, levels = encoding, self.network.rpn, []
        for level, anchors, stride in zip(maps, rpn.cell_anchors, STRIDES, strict=True):
            output = run_rpn_head(rpn.head, _permute_map(level, 3, 1, 2))
            strides = np.full((len(images), 2), stride)
            levels.append(select_anchors(output, anchors, strides, self.pre_nms_proposals))
        logits, deltas, anchors = torch.cat(levels, 1).split([1, 4, 4], -1)
        boxes = decode_boxes(rpn.box_coder, deltas, to_exclusive(anchors))
        boxes, scores = clip_to_inclusive(boxes, get_box_scales(images)), logits[..., 0].sigmoid()
        is_kept = suppress_within_levels(
            to_exclusive(boxes), scores, logits[..., 0] > -torch.inf, levels, self.proposal_nms
        )
        level_masks = is_kept.split([level.shape[1] for level in levels], 1)
        ranks = torch.cat([mask.cumsum(1) for mask in level_masks], 1)
        is_kept &= ranks <= self.level_proposals
        return select_top_boxes(boxes, scores, is_kept, self.proposals)

    @full_precision
    def _pool_boxes(
        self, encoding: Encoding, image_indices: Tensor, boxes: Tensor, output_size: int = ROI_SIZE
    ) -> Tensor:
        levels = assign_levels(boxes)
        # On a GPU `find_nonzero` pads its result with -1, which writes to the extra last row.
        regions = boxes.new_zeros(len(boxes) + 1, output_size, output_size, self.box_region_dim)
        for index in range(len(POOLED_STRIDES)):
            rows = find_nonzero(levels == index + 2, len(boxes))[:, 0]
            pooled = _pool_level(encoding, index, image_indices[rows], boxes[rows], output_size)
            regions[rows] = pooled
        return regions[:-1].permute(0, 3, 1, 2)

    def pool_box_regions(
        self, maps: Encoding, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        pixel_boxes = boxes * get_box_scales(maps[0])[image_indices, 0]
        return self._pool_boxes(maps, image_indices, pixel_boxes, output_size)

    def pool_regions(
        self, maps: Encoding, image_indices: Tensor, boxes: Tensor, output_size: int
    ) -> Tensor:
        """Pool each box from each of P2 to P5, and concatenate their channels."""
        pixel_boxes = boxes * get_box_scales(maps[0])[image_indices, 0]
        regions = [
            _pool_level(maps, index, image_indices, pixel_boxes, output_size)
            for index in range(len(POOLED_STRIDES))
        ]
        return torch.cat(regions, 3).permute(0, 3, 1, 2)

    def _embed_regions(self, regions: Tensor) -> Tensor:
        return self._box_head(regions).float()

    @full_precision
    def compute_box_logits(self, box_features: PaddedTensor) -> PaddedTensor:
        """Return logits [B, N, labels + 1], with the background last."""
        logits = self.network.roi_heads.box_predictor.cls_score(box_features.values)
        return box_features.replace_values(logits.roll(-1, -1))

    @full_precision
    def detect_objects(self, encoding: Encoding) -> Detections:
        proposals, scales = self._generate_proposals(encoding), get_box_scales(encoding[0])
        features = self._embed_boxes(encoding, proposals.values)
        outputs = self._predict_boxes(features, to_exclusive(proposals.values).flatten(0, 1))
        logits, class_boxes = (x.unflatten(0, (len(proposals), -1)) for x in outputs)
        class_boxes = clip_to_inclusive(class_boxes, scales[:, None])
        probs = logits.softmax(-1)[..., :-1] * proposals.get_mask()[..., None]
        scores = suppressed_by_class(to_exclusive(class_boxes), probs, self.nms, self.min_score)
        indices, labels, counts = self._select_detections(scores)
        rows = torch.arange(len(proposals), device=indices.device)[:, None], indices
        class_boxes = class_boxes[rows] / scales[:, None]
        boxes = class_boxes.take_along_dim(labels[..., None, None], 2)[:, :, 0]
        parts = boxes, probs[rows], labels, proposals.values[rows] / scales, class_boxes
        return Detections(*(PaddedTensor(part, counts) for part in (*parts, logits[rows])))

    def _select_detections(self, scores: Tensor) -> tuple[Tensor, Tensor, np.ndarray]:
        """Return the proposal indices [B, K], labels [B, K] and counts [B, 1] of the detections.

        Args:
            scores: [B, N, labels] the probabilities that survive NMS, and 0 elsewhere.
        """
        proposal_count = scores.shape[1]
        scores = scores * ((scores > 0).cumsum(1) <= self.class_detections)
        best_scores, best_labels = scores.max(-1)
        scores = best_scores if self.filter_duplicates else scores.mT.flatten(1)
        thresholds = scores.topk(min(self.max_detections, scores.shape[1])).values[:, -1:]
        is_selected = (scores > 0) & (scores >= thresholds)
        (counts,) = HostTransfer([is_selected.sum(1, True)]).wait()
        indices = select_top_indices(is_selected.float(), max(int(counts.max()), 1))
        if self.filter_duplicates:
            return indices, best_labels.gather(1, indices), counts.copy()
        return indices % proposal_count, indices // proposal_count, counts.copy()
