"""A Faster R-CNN of detectron2, from its YAML config and its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from sgg.config.settings import Count, Fraction
from sgg.data_prep.errors import InputError
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.class_rows import get_class_files, log_class_rows, match_classes
from sgg.modeling.detectors.source_weights import NO_MATCH, check_report
from sgg.modeling.detectors.two_stage import Encoding, TwoStageDetector, average_losses
from sgg.modeling.weight_transfer import ClassMapping, transfer_weights
from sgg.structures.images import ImageBatch
from sgg.structures.losses import LossDict, full_precision
from sgg.structures.padded import PaddedTensor
from sgg.utils.device import set_seed
from sgg.utils.weights import read_foreign_weights

ROI_HEADS = ("StandardROIHeads", "Res5ROIHeads")
BOXES_ONLY = {"MASK_ON": False, "KEYPOINT_ON": False, "DEVICE": "cpu", "WEIGHTS": ""}
# The heads that are disabled, and constants that detectron2 computes from the config.
UNUSED_TENSORS = r"^roi_heads\.(mask|keypoint)_|\.cell_anchors\.|^pixel_(mean|std)$"


def _import_detectron2() -> Any:
    try:
        import detectron2.config
        import detectron2.data
        import detectron2.model_zoo
        import detectron2.modeling
        import detectron2.structures
        import detectron2.utils.events
    except ImportError:
        raise InputError(
            "detectron2 is not installed. Install it from conda-forge; see docs/detectors.md."
        ) from None
    return detectron2


def _find_config_file(config: str) -> str:
    if Path(config).is_file():
        return config
    try:
        return _import_detectron2().model_zoo.get_config_file(config)
    except RuntimeError:
        raise InputError(f"{config} is neither a file nor in detectron2's model zoo.") from None


class Detectron2(TwoStageDetector):
    """detectron2's `GeneralizedRCNN`, without its mask and keypoint heads.

    Args:
        config: A YAML file, or a name in detectron2's model zoo.
        weights: A .pth, .pkl or .safetensors file for that config, or `none`.
        classes: The classes of `weights`: `auto`, `source` for those of the config's training set,
            `dataset`, `reset`, or a text file with one name on each line.
    """

    supports_padding = False
    _architecture: dict[str, Any]
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": {
            "optimizer": "sgd",
            "weight_decay": 1e-4,
            "epochs": 2,
            "batch_size": 2,
            "lr": 5e-3,
        }
    }

    def __init__(
        self,
        cfg: Any,
        *,
        config: str = "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml",
        weights: str = "",
        classes: str = "auto",
        short_side: Count = 384,
        long_side: Count = 576,
        max_detections: Count = 64,
        min_score: Fraction = 0.01,
        nms: Fraction = 0.3,
    ) -> None:
        super().__init__((short_side, long_side), max_detections, min_score, nms)
        model = cfg.MODEL
        meta_architecture, roi_heads = model.META_ARCHITECTURE, model.ROI_HEADS.NAME
        if meta_architecture != "GeneralizedRCNN" or roi_heads not in ROI_HEADS:
            raise InputError(
                f"{config} is a {meta_architecture} with {roi_heads}. Expected a GeneralizedRCNN "
                f"with {' or '.join(ROI_HEADS)}."
            )
        self.cfg, self.network = cfg, _import_detectron2().modeling.GeneralizedRCNN(cfg)
        self._is_c4, shapes = roi_heads == "Res5ROIHeads", self.network.backbone.output_shape()
        self._level_names = list(shapes)
        self.feature_dim = self.network.roi_heads.box_predictor.cls_score.in_features
        self.region_dim = shapes[model.ROI_HEADS.IN_FEATURES[0]].channels
        self.eval()

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        files = [Path(_find_config_file(settings["config"]))]
        files += get_class_files(settings.get("classes", "auto"))
        if settings["weights"] == "none":
            return files
        if not Path(settings["weights"]).is_file():
            raise InputError(
                f"detectron2.weights={settings['weights']} is not a file. Download the config's "
                "weights from detectron2's model zoo, or set it to none."
            )
        return [*files, Path(settings["weights"])]

    @classmethod
    def from_pretrained(cls, vocabulary: Vocabulary, **settings: Any) -> Self:
        import yaml

        library, file = _import_detectron2(), _find_config_file(settings["config"])
        cfg = library.config.get_cfg()
        try:
            cfg.merge_from_file(file, allow_unsafe=False)
        except (yaml.YAMLError, KeyError, ValueError, OSError, AttributeError) as error:
            raise InputError(f"{file} is not a plain YAML config of detectron2: {error}") from None
        architecture = {key: yaml.safe_load(cfg.dump())[key] for key in ("MODEL", "INPUT")}
        detector = cls.from_config(vocabulary, architecture, **settings)
        if settings["weights"] == "none":
            return detector

        dataset_name = next(iter(cfg.DATASETS.TRAIN), "unknown")
        names = library.data.MetadataCatalog.get(dataset_name).get("thing_classes", [])
        source, classes = settings["weights"], settings.get("classes", "auto")
        weights = read_foreign_weights(Path(source))
        class_count = len(weights.get("roi_heads.box_predictor.cls_score.bias", [0])) - 1
        # A config for other classes often inherits DATASETS.TRAIN from its base.
        presumed_names = dict(enumerate(names)) if len(names) == class_count else {}
        rows = match_classes(vocabulary.objects, source, class_count, presumed_names, classes)
        report = transfer_weights(
            detector,
            lambda names: cls.from_config(names, architecture, **settings),
            vocabulary,
            {f"network.{name}": value for name, value in weights.items()},
            ClassMapping(rows, class_count),
            ClassMapping([], 0),
        )
        allow_reset = "box_predictor" if classes == "reset" else NO_MATCH
        if not any(".running_" in name for name in weights):
            allow_reset += r"|\.running_"  # the zoo's first models have their statistics folded in
        check_report(
            report,
            source,
            f"checkpoint of {file}",
            "Set detectron2.config to the config that it was trained with.",
            allow_reset=allow_reset,
            allow_unused=UNUSED_TENSORS,
        )
        log_class_rows(source, vocabulary.objects, rows)
        return detector

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        config = _import_detectron2().config
        cfg = config.get_cfg()
        cfg.merge_from_other_cfg(config.CfgNode(architecture))
        cfg.MODEL.update(BOXES_ONLY)
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(vocabulary.objects)
        detector = cls(cfg, **settings)
        detector._architecture = architecture
        return detector

    def get_architecture(self) -> dict[str, Any]:
        return self._architecture

    def _build_inputs(self, images: ImageBatch) -> list[dict[str, Any]]:
        is_bgr = self.cfg.INPUT.FORMAT == "BGR"
        pixels = (image.permute(2, 0, 1).float() for image in images.unpad())
        return [{"image": image.flip(0) if is_bgr else image} for image in pixels]

    def _extract_maps(self, images: ImageBatch) -> Sequence[PaddedTensor]:
        inputs = self.network.preprocess_image(self._build_inputs(images))
        maps = self.network.backbone(inputs.tensor)
        return [PaddedTensor(maps[name]) for name in self._level_names]

    def _get_named_maps(self, encoding: Encoding) -> dict[str, Tensor]:
        return dict(zip(self._level_names, (level.values for level in encoding[1:]), strict=True))

    def _generate_proposals(self, encoding: Encoding) -> PaddedTensor:
        sizes = list(map(tuple, encoding[0].shapes[:, :2].tolist()))
        images = _import_detectron2().structures.ImageList(None, sizes)  # only sizes are read
        instances, _ = self.network.proposal_generator(images, self._get_named_maps(encoding))
        return PaddedTensor.from_tensors([image.proposal_boxes.tensor for image in instances])

    @full_precision
    def _pool_boxes(self, encoding: Encoding, image_indices: Tensor, boxes: Tensor) -> Tensor:
        heads, counts = self.network.roi_heads, image_indices.bincount(minlength=len(encoding[0]))
        pooler = heads.pooler if self._is_c4 else heads.box_pooler
        image_boxes = list(map(_import_detectron2().structures.Boxes, boxes.split(counts.tolist())))

        def pool_images(rows: slice) -> Tensor:
            maps = self._get_named_maps(tuple(part[rows] for part in encoding))
            levels = [maps[name] for name in self.cfg.MODEL.ROI_HEADS.IN_FEATURES]
            return pooler(levels, image_boxes[rows])

        if not encoding[0].is_padded:
            return pool_images(slice(None))
        # RoIAlign treats the border of a map specially, so each image gets its unpadded maps.
        return torch.cat([pool_images(slice(i, i + 1)) for i in range(len(image_boxes))])

    @property
    def _box_head(self) -> nn.Module:
        return self.network.roi_heads.res5 if self._is_c4 else super()._box_head

    def _embed_regions(self, regions: Tensor) -> Tensor:
        features = self._box_head(regions)
        return features.mean((2, 3)) if self._is_c4 else features.flatten(1)

    def _predict_boxes(self, features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        predictor = self.network.roi_heads.box_predictor
        logits, deltas = predictor(features)
        regressed = predictor.box2box_transform.apply_deltas(deltas, boxes).unflatten(1, (-1, 4))
        return logits, regressed.expand(-1, logits.shape[1] - 1, -1)

    def _compute_image_losses(
        self, images: ImageBatch, boxes: list[Tensor], labels: list[Tensor], seeds: Sequence[int]
    ) -> LossDict:
        """detectron2 pads a batch and samples from the default generator, so images run alone."""
        if any(isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm) for m in self.network.modules()):
            return self._compute_library_losses(images, boxes, labels)  # needs batch statistics
        losses = []
        for i, seed in enumerate(seeds):
            set_seed(seed, self.device)
            losses.append(self._compute_library_losses(images[i : i + 1], [boxes[i]], [labels[i]]))
        return average_losses(losses)

    def _compute_library_losses(
        self, images: ImageBatch, boxes: Sequence[Tensor], labels: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        library, inputs = _import_detectron2(), self._build_inputs(images)
        for record, image_boxes, image_labels in zip(inputs, boxes, labels, strict=True):
            record["instances"] = library.structures.Instances(
                tuple(record["image"].shape[1:]),
                gt_boxes=library.structures.Boxes(image_boxes),
                gt_classes=image_labels,
            )
        with library.utils.events.EventStorage():
            return {name.removeprefix("loss_"): loss for name, loss in self.network(inputs).items()}
