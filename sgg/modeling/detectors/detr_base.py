"""What the original DETR and its variants share: settings, presets and loading."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from torch import Tensor
from torch.nn import functional as F

from sgg.config.settings import Count, Fraction, Whole
from sgg.data_prep.errors import InputError
from sgg.data_prep.images import ResizeLimits
from sgg.data_prep.vocabulary import Vocabulary
from sgg.modeling.detectors.class_rows import log_class_rows
from sgg.modeling.detectors.detr_source import get_pixel_statistics, load_network, match_labels
from sgg.modeling.detectors.pooled import PooledDetector
from sgg.modeling.matcher import compute_box_cost
from sgg.structures.features import FeatureSpec
from sgg.structures.images import ImageBatch
from sgg.structures.losses import full_precision
from sgg.structures.padded import PaddedTensor

BACKBONE_LR_MULTIPLIER = 0.1
VG_SCALES = [480, 496, 512, 536, 552, 576, 600]
OPEN_IMAGES_SCALES = [480, 512, 544, 576, 608, 640, 672, 704, 720]
_ADAMW = {"lr": 1e-4, "weight_decay": 1e-4, "clip": 0.1}
_PAPER = _ADAMW | {
    "source": "facebook/detr-resnet-101",
    "trains": "all",
    "auxiliary": True,
    "dropout": 0.1,
    "head_epochs": 0,
    "dense_epochs": 0,
    "classifier_epochs": 4,
    "epochs": 150,
    "batch_size": 18,
    "decay": "milestones",
    "milestones": [100 / 150],
    "flip": True,
    "scales": VG_SCALES,
    "short_side": 600,
    "long_side": 1000,
    "clip_per_tensor": True,
    "follows_release": True,
}


class DetrBase(PooledDetector):
    """An object detector from transformers.

    Args:
        source: The hub name or the directory of the pretrained model.
        short_side: Images are resized to this, unless the long side would exceed `long_side`.
        nms: The IoU above which the lower-scoring of two detections of one class is removed.
        trains: What the main stage trains, in addition to the heads.
        auxiliary: Whether each earlier decoder layer has a loss too.
        head_epochs: Epochs before the main stage, for the class and box heads alone.
        classifier_epochs: Epochs for the classifier of given boxes.
        dense_epochs: Epochs for the dense head; 0 omits it.
        follows_release: As in SGTR's release, sides are rounded half up, the encoder map and the
            queries stay float32, dropout includes attention and the FFN, and the loss shifts boxes.
        padding: With "released", the queries' backbone reads the batch's zero padding, as in that
            release. An image's result then depends on its batch.
        box_labels: What labels a given box: the box classifier, or the query with the nearest box.
    """

    size_multiple = 1  # of the input's height and width
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "quick": _ADAMW | {"epochs": 4, "batch_size": 4},
        "paper": _PAPER,
        "paper-open-images": _PAPER | {"scales": OPEN_IMAGES_SCALES, "short_side": 720},
    }

    def __init__(
        self,
        network: Any,
        *,
        source: str = "facebook/detr-resnet-50",
        short_side: Count = 384,
        long_side: Count = 576,
        max_detections: Count = 64,
        min_score: Fraction = 0.01,
        nms: Fraction = 0.5,
        trains: Literal["decoder", "transformer", "all"] = "decoder",
        auxiliary: bool = False,
        dropout: Fraction = 0.0,
        head_epochs: Whole = 10,
        classifier_epochs: Whole = 12,
        dense_epochs: Whole = 8,
        follows_release: bool = False,
        padding: Literal["exact", "released"] = "exact",
        box_labels: Literal["classifier", "queries"] = "classifier",
    ) -> None:
        channels, num_labels = self._get_channels(network), network.config.num_labels
        detection_settings = max_detections, min_score, nms
        super().__init__(channels, num_labels, detection_settings, classifier_epochs, dense_epochs)
        self.network = network
        self.resize_limits = ResizeLimits(short_side, long_side, self.size_multiple)
        self.trains, self.auxiliary, self.head_epochs = trains, auxiliary, head_epochs
        self.map_dim = self.region_dim
        self.follows_release, self.padding, self.box_labels = follows_release, padding, box_labels
        if follows_release:
            self._apply_release_settings(dropout)
        self.eval()

    def _apply_release_settings(self, dropout: float) -> None:
        """Apply `follows_release`, which concerns only the original DETR."""

    def get_feature_specs(self) -> dict[str, FeatureSpec]:
        specs = super().get_feature_specs()
        if self.box_labels == "queries":
            specs["box_label_probs"] = FeatureSpec(_get_nearest_probs, ("candidates", "boxes"))
        if self.follows_release:
            specs["encoder_map"] = FeatureSpec(
                lambda maps: self._round_feature(maps[-1]), ("encoding",), (), "float32"
            )
        return specs

    def _round_feature(self, feature: PaddedTensor) -> PaddedTensor:
        return feature.map_values(Tensor.float) if self.follows_release else feature.to_half()

    @staticmethod
    @abstractmethod
    def _get_channels(network: Any) -> list[int]:
        """Return the channel count of each level of the feature "encoding"."""

    @staticmethod
    @abstractmethod
    def _replace_classes(network: Any, vocabulary: Vocabulary, rows: list[Any], source: str) -> Any:
        """Return `network` with outputs for `vocabulary`, initialised from the source's `rows`."""

    @classmethod
    def _select_class(cls, model_type: str) -> Any:
        return cls

    @classmethod
    def from_pretrained(cls, vocabulary: Vocabulary, **settings: Any) -> Self:
        source = settings["source"]
        network = load_network(source, settings.get("dropout", 0.0))
        rows = match_labels(vocabulary.objects, source, network.config)
        log_class_rows(source, vocabulary.objects, rows)
        selected = cls._select_class(network.config.model_type)
        return selected(selected._replace_classes(network, vocabulary, rows, source), **settings)

    @classmethod
    def from_config(
        cls, vocabulary: Vocabulary, architecture: dict[str, Any], **settings: Any
    ) -> Self:
        config = architecture | {"dropout": settings.get("dropout", 0.0)}
        return cls._select_class(config["model_type"])(
            build_network(vocabulary, config), **settings
        )

    @classmethod
    def local_files(cls, settings: dict[str, Any]) -> list[Path]:
        directory = Path(settings["source"])
        return sorted([*directory.glob("*.safetensors"), *directory.glob("*config.json")])

    def get_architecture(self) -> dict[str, Any]:
        return self.network.config.to_diff_dict()

    def _normalize_pixels(self, images: ImageBatch) -> Tensor:
        return images.normalize_pixels(get_pixel_statistics(self.network.config))


@full_precision
def _get_nearest_probs(candidates: Sequence[PaddedTensor], boxes: PaddedTensor) -> PaddedTensor:
    """Return [B, N, labels] the foreground distribution of the candidate nearest to each box."""
    candidate_boxes, probs = (part.values for part in candidates)
    given_boxes = boxes.values.flatten(0, 1)
    costs = compute_box_cost(
        candidate_boxes.repeat_interleave(boxes.values.shape[1], 0), given_boxes
    )
    indices = costs.argmin(1).view(*boxes.values.shape[:2], 1)
    return boxes.replace_values(F.normalize(probs.take_along_dim(indices, 1), 1, -1))


def build_network(vocabulary: Vocabulary, architecture: dict[str, Any]) -> Any:
    """Build an untrained network. No stored value may make transformers fetch a model or kernel."""
    import transformers

    backbone = (architecture.get("backbone_config") or {}).get("backbone") or ""
    if ":" in backbone or "/" in backbone or architecture.get("backbone"):
        raise InputError(f"The detector's backbone {backbone!r} is not one of timm's own.")
    fields = architecture | {"id2label": dict(enumerate(vocabulary.objects)), "label2id": None}
    config = transformers.AutoConfig.for_model(**fields)
    config._attn_implementation = None
    return transformers.AutoModelForObjectDetection.from_config(config, trust_remote_code=False)
