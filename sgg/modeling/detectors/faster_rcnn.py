"""Faster R-CNN from torchvision: the VGG16 of the Motifs paper, or a ResNet with FPN."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import (
    FastRCNNConvFCHead,
    FastRCNNPredictor,
    TwoMLPHead,
)
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.models.detection.rpn import AnchorGenerator, RPNHead
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

from sgg.config.settings import Count, Fraction, NonNegative
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.class_rows import (
    COCO_IDS,
    get_class_files,
    get_trained_classes,
    log_class_rows,
    match_classes,
)
from sgg.modeling.detectors.rcnn_ops import (
    compute_extents,
    pool_levels,
    run_rpn_head,
    select_proposals,
)
from sgg.modeling.detectors.source_weights import BATCH_COUNTER, NO_MATCH, check_report
from sgg.modeling.detectors.torchvision_rcnn import TorchvisionRcnn
from sgg.modeling.detectors.two_stage import Encoding, average_losses
from sgg.modeling.weight_transfer import ClassMapping, transfer_weights
from sgg.structures.images import ImageBatch
from sgg.structures.losses import LossDict, full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import copy_to_device, set_seed
from sgg.utils.weights import read_foreign_weights

Backbone = Literal["vgg16", "resnet18-fpn", "resnet50-fpn", "resnet101-fpn"]
ANCHOR_SIZES = tuple(16 * scale for scale in (2.22, 4.12, 7.22, 12.60, 22.71))
ANCHOR_RATIOS = (0.232, 0.634, 1.285, 3.151)
VGG_FEATURE_DIM, VGG_FROZEN_LAYERS = 4096, 10
COCO_WEIGHTS = {
    "coco": detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1,
    "coco-v2": detection.FasterRCNN_ResNet50_FPN_V2_Weights.COCO_V1,
}
COCO_NAMES = {  # by row, without the background
    row - 1: name
    for row, name in get_trained_classes(
        dict(enumerate(COCO_WEIGHTS["coco"].meta["categories"]))
    ).items()
}
_SGD = {"optimizer": "sgd", "weight_decay": 1e-4, "warm_up": 100}


class FasterRcnn(TorchvisionRcnn):
    """torchvision's Faster R-CNN.

    Args:
        source: `coco` or `coco-v2` for torchvision's COCO detectors (resnet50-fpn), timm's name for
            an ImageNet backbone, a file with the weights of either, or `none`.
        classes: The classes of a `source` file: `auto`, `source` for COCO's, `dataset`, `reset`,
            or a text file with one name on each line.
        norm_eps: The epsilon of the batch norms; by default, that of the source.
        proposals: The number of RPN proposals that the second stage classifies.
    """

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": _SGD | {"epochs": 2, "batch_size": 2, "lr": 5e-3},
        "paper": _SGD
        | {
            "backbone": "vgg16",
            "source": "vgg16.tv_in1k",
            "short_side": 592,
            "long_side": 592,
            "proposals": 1000,
            "epochs": 50,
            "batch_size": 6,
            "lr": 6e-3,
            "decay": "plateau",
            "keep": "best",
            "flip": True,
        },
    }

    def __init__(
        self,
        num_labels: int,
        *,
        backbone: Backbone = "resnet50-fpn",
        source: str = "coco",
        classes: str = "auto",
        norm_eps: NonNegative | None = None,
        short_side: Count = 384,
        long_side: Count = 576,
        proposals: Count = 300,
        max_detections: Count = 64,
        min_score: Fraction = 0.01,
        nms: Fraction = 0.3,
    ) -> None:
        super().__init__((short_side, long_side), max_detections, min_score, nms)
        self._architecture: dict[str, Any] = {"backbone": backbone, "proposals": proposals}
        if norm_eps is not None:
            self._architecture["norm_eps"] = norm_eps
        self.network = _build_network(backbone, num_labels, proposals)
        self.feature_dim = self.network.roi_heads.box_predictor.cls_score.in_features
        self.region_dim = self.network.backbone.out_channels
        self.eval()

    @classmethod
    def from_pretrained(cls, vocabulary: Vocabulary, **settings: Any) -> Self:
        source, backbone = settings["source"], settings["backbone"]
        if source == "none":
            return cls.from_config(vocabulary, {}, **settings)
        weights = _rename_weights(source_weights := _read_source_weights(source, backbone))
        architecture = _infer_architecture(weights, backbone)
        class_count, classes = _count_classes(weights), settings.get("classes", "auto")
        if not class_count and not any("rpn." in name for name in source_weights):
            classes, allow_reset = "reset", r"^(rpn|roi_heads|backbone\.fpn)\."  # a backbone
        else:
            allow_reset = "box_predictor" if classes == "reset" else NO_MATCH
        if classes == "auto" and source in COCO_WEIGHTS:
            classes = "source"
        presumed_names = COCO_NAMES if class_count == COCO_IDS - 1 else {}
        rows = match_classes(vocabulary.objects, source, class_count, presumed_names, classes)

        def build(names: Vocabulary) -> Any:
            return cls.from_config(names, architecture, **settings)

        detector, labels = build(vocabulary), ClassMapping(rows, class_count)
        check_report(
            transfer_weights(detector, build, vocabulary, weights, labels, ClassMapping([], 0)),
            source,
            backbone,
            "Set faster-rcnn.backbone and faster-rcnn.source to the same architecture.",
            allow_reset=allow_reset,
            allow_unused=r"^(fc|head\.fc|classifier\.6)\.|^roi_heads\.(mask|keypoint)_",
        )
        log_class_rows(source, vocabulary.objects, rows)
        return detector

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        detector = cls(len(vocabulary.objects), **settings)
        detector._architecture = architecture | detector._architecture
        if architecture.get("version") == 2:
            _convert_to_v2(detector.network)
        for module in detector.modules():
            if isinstance(module, FrozenBatchNorm2d):
                module.eps = detector._architecture.get("norm_eps", module.eps)
        return detector.eval()

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        files = get_class_files(settings.get("classes", "auto"))
        return [path, *files] if (path := Path(settings["source"])).is_file() else files

    def get_architecture(self) -> dict[str, Any]:
        return self._architecture

    def _generate_proposals(self, encoding: Encoding) -> PaddedTensor:
        outputs = [run_rpn_head(self.network.rpn.head, level) for level in encoding[1:]]
        return select_proposals(self.network.rpn, outputs, encoding[0])

    @full_precision
    def _pool_boxes(self, encoding: Encoding, image_indices: Tensor, boxes: Tensor) -> Tensor:
        return pool_levels(self.network.roi_heads.box_roi_pool, encoding, image_indices, boxes)

    def _compute_image_losses(
        self, images: ImageBatch, boxes: list[Tensor], labels: list[Tensor], seeds: Sequence[int]
    ) -> LossDict:
        """The batch shares one pass, except on a CPU, where padding would only add work."""
        targets = [{"boxes": b, "labels": c + 1} for b, c in zip(boxes, labels, strict=True)]
        pass_size, losses = 1 if images.values.is_cpu else len(images), []
        for start in range(0, len(images), pass_size):
            part = images[rows := slice(start, start + pass_size)]
            encoding = self._build_encoding(part, self._extract_maps(part, is_frozen=False))
            losses += self._compute_head_losses(encoding, targets[rows], seeds[rows])
        return average_losses(losses)

    @full_precision
    def _compute_head_losses(
        self, encoding: Encoding, targets: list[dict[str, Tensor]], seeds: Sequence[int]
    ) -> list[dict[str, Tensor]]:
        """Return each image's losses. torchvision samples its anchors and proposals separately."""
        rpn, heads, extents = self.network.rpn, self.network.roi_heads, compute_extents(encoding[0])
        outputs = [run_rpn_head(rpn.head, level) for level in encoding[1:]]
        proposals = select_proposals(rpn, outputs, encoding[0]).unpad()
        losses, samples = [], []
        for i, levels in enumerate(zip(*(output.unpad() for output in outputs), strict=True)):
            set_seed(seeds[i], self.device)
            losses.append(_compute_rpn_losses(rpn, levels, extents[i].tolist(), targets[i]))
            samples.append(heads.select_training_samples([proposals[i]], [targets[i]]))
        boxes = [sample[0][0] for sample in samples]
        counts = list(map(len, boxes))
        image_indices = copy_to_device(np.arange(len(boxes)).repeat(counts), self.device)
        features = self._embed_regions(self._pool_boxes(encoding, image_indices, torch.cat(boxes)))
        logits, deltas = (output.split(counts) for output in heads.box_predictor(features))
        for i, (_, _, labels, target_deltas) in enumerate(samples):
            terms = fastrcnn_loss(logits[i], deltas[i], labels, target_deltas)
            losses[i] |= dict(zip(("classifier", "box_reg"), terms, strict=True))
        return losses


def _compute_rpn_losses(
    rpn: Any, levels: Sequence[Tensor], extent: list[int], target: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the RPN's losses for one image, from its `run_rpn_head` outputs [h, w, anchors, 5]."""
    image = ImageList(torch.empty(1, 0, *extent), [(extent[0], extent[1])])  # only shapes are read
    anchors = rpn.anchor_generator(image, [level[..., 0, 0] for level in levels])
    labels, matched_boxes = rpn.assign_targets_to_anchors(anchors, [target])
    logits, deltas = torch.cat([level.flatten(0, 2) for level in levels]).split([1, 4], 1)
    terms = rpn.compute_loss(logits, deltas, labels, rpn.box_coder.encode(matched_boxes, anchors))
    return dict(zip(("objectness", "rpn_box_reg"), terms, strict=True))


def _build_network(backbone: str, num_labels: int, proposals: int) -> nn.Module:
    options: dict[str, Any] = {"num_classes": num_labels + 1}
    if backbone == "vgg16":
        body = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:-1]
        body[:VGG_FROZEN_LAYERS].requires_grad_(False)
        body.out_channels = 512
        options = {
            "rpn_anchor_generator": AnchorGenerator([ANCHOR_SIZES], [ANCHOR_RATIOS]),
            "rpn_pre_nms_top_n_test": 6000,
            "rpn_pre_nms_top_n_train": 6000,
            "box_head": TwoMLPHead(512 * 7 * 7, VGG_FEATURE_DIM),
            "box_predictor": FastRCNNPredictor(VGG_FEATURE_DIM, num_labels + 1),
        }
    else:
        name = backbone.removesuffix("-fpn")
        body = resnet_fpn_backbone(backbone_name=name, weights=None, norm_layer=FrozenBatchNorm2d)
    return detection.FasterRCNN(body, rpn_post_nms_top_n_test=proposals, **options)


def _convert_to_v2(network: Any) -> None:
    """Install the FPN and heads of fasterrcnn_resnet50_fpn_v2, with frozen batch norms."""
    fpn, channels, norm = network.backbone.fpn, network.backbone.out_channels, FrozenBatchNorm2d
    in_channels = [block[0].in_channels for block in fpn.inner_blocks]
    network.backbone.fpn = FeaturePyramidNetwork(in_channels, channels, fpn.extra_blocks, norm)
    network.rpn.head = RPNHead(channels, num_anchors=3, conv_depth=2)
    network.roi_heads.box_head = FastRCNNConvFCHead((channels, 7, 7), [channels] * 4, [1024], norm)


def _count_classes(weights: Mapping[str, Tensor]) -> int:
    """Return the number of foreground classes, or 0 if `weights` have no classifier."""
    return len(weights.get("network.roi_heads.box_predictor.cls_score.bias", [0])) - 1


def _infer_architecture(weights: Mapping[str, Tensor], backbone: str) -> dict[str, Any]:
    """Return the `architecture` entries in which `weights` differ from the default network."""
    if backbone != "vgg16" and "network.roi_heads.box_head.5.weight" in weights:
        return {"version": 2}
    # torchvision freezes the batch norms of its first COCO detector and sets their eps to 0.
    is_frozen = not any(name.endswith(BATCH_COUNTER) for name in weights)
    is_coco = backbone == "resnet50-fpn" and _count_classes(weights) == COCO_IDS - 1
    return {"norm_eps": 0.0} if is_coco and is_frozen else {}


def _read_source_weights(source: str, backbone: str) -> Mapping[str, Tensor]:
    if Path(source).is_file():
        return read_foreign_weights(Path(source))
    import timm

    try:
        if source in COCO_WEIGHTS:
            return COCO_WEIGHTS[source].get_state_dict(progress=True, weights_only=True)
        return timm.create_model(source, pretrained=True).state_dict()
    except (OSError, RuntimeError) as error:
        example = "vgg16.tv_in1k" if backbone == "vgg16" else f"{backbone[:-4]}.a1_in1k"
        raise InputError(
            f"Cannot load the weights {source!r}: {str(error).splitlines()[0]}\nThe first use "
            f"downloads them. Set faster-rcnn.source to a file, or to a name such as {example}."
        ) from None


def _rename_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the weights of a detector, a ResNet or a VGG to the keys of `FasterRcnn`."""
    renamed = {}
    for name, value in weights.items():
        name = name.removeprefix("module.")  # DistributedDataParallel's prefix
        for old_prefix, new_prefix in (
            ("features.", "backbone."),
            ("pre_logits.fc1.", "roi_heads.box_head.fc6."),
            ("pre_logits.fc2.", "roi_heads.box_head.fc7."),
            ("classifier.0.", "roi_heads.box_head.fc6."),
            ("classifier.3.", "roi_heads.box_head.fc7."),
            ("rpn.head.conv.weight", "rpn.head.conv.0.0.weight"),
            ("rpn.head.conv.bias", "rpn.head.conv.0.0.bias"),
            *((part, f"backbone.body.{part}") for part in ("conv1.", "bn1.", "layer")),
        ):
            if name.startswith(old_prefix):
                name = new_prefix + name.removeprefix(old_prefix)
                break
        if "_blocks." in name and name.count(".") == 4:  # an FPN saved before torchvision 0.13
            name = "{}.0.{}".format(*name.rsplit(".", 1))
        is_convolution = (
            ".box_head.fc" in name and value.ndim > 2
        )  # timm's VGG has them as convolutions
        renamed[f"network.{name}"] = value.flatten(1) if is_convolution else value
    return renamed
