"""The config.json beside an SGTR checkpoint: the options that are supported, and their settings."""

from typing import Any

import msgspec

from sgg.checkpoints.base import Checkpoint, flatten_config
from sgg.config.settings import Positive, Settings
from sgg.data_prep.errors import InputError
from sgg.data_prep.files import read_json

DETR, RELATION = "MODEL.DETR", "MODEL.REL_DETR"
INDICATORS = f"{RELATION}.ENTITIES_AWARE_HEAD"
HEAD_COUNT = 8
DETR_OPTIONS = {
    "MODEL.RESNETS.NORM": "FrozenBN",
    "MODEL.RESNETS.NUM_GROUPS": 1,
    "MODEL.RESNETS.RES5_DILATION": 1,
    "MODEL.RESNETS.DEEP_STEM": False,
    "MODEL.RESNETS.ACTIVATION.NAME": "ReLU",
    f"{DETR}.IN_FEATURES": "res5",
    f"{DETR}.POSITION_EMBEDDING": "sine",
    f"{DETR}.TEMPERATURE": 10000,
    f"{DETR}.TRANSFORMER.ACTIVATION": "relu",
    f"{DETR}.TRANSFORMER.PRE_NORM": False,
    "TEST.AUG.ENABLED": False,
}
RELATION_OPTIONS = {
    "MODEL.ROI_RELATION_HEAD.FREQUENCY_BIAS": False,
    "MODEL.ROI_RELATION_HEAD.USE_GT_BOX": False,
    "MODEL.ROI_RELATION_HEAD.USE_GT_OBJECT_LABEL": False,
    f"{RELATION}.CROSS_DECODER.ENABLED": False,
    f"{RELATION}.DYNAMIC_QUERY": True,
    f"{RELATION}.FOCAL_LOSS.DUAL_STAGE_PRED": False,
    f"{RELATION}.NORMED_REL_VEC_DIST": False,
    f"{RELATION}.NUM_PRED_EDGES": 1,
    f"{RELATION}.OVERLAP_THRES": 0.8,
    f"{RELATION}.PAIRWISE_DECODER.ENABLED": False,
    f"{RELATION}.POSITION_EMBEDDING": "sine",
    f"{RELATION}.TEMPERATURE": 10000,
    f"{RELATION}.TRANSFORMER.ACTIVATION": "relu",
    f"{RELATION}.TRANSFORMER.PRE_NORM": True,
    f"{RELATION}.TRANSFORMER.SHARE_ENC_FEAT_LAYERS": -1,
    f"{RELATION}.USE_GT_ENT_BOX": False,
    f"{INDICATORS}.ACTIVATION": "relu",
    f"{INDICATORS}.CROSS_DECODER": True,
    f"{INDICATORS}.ENABLED": True,
    f"{INDICATORS}.ENTITIES_AWARE_RANKING": True,
    f"{INDICATORS}.ENTITIES_INDEXING": True,
    f"{INDICATORS}.INDEXING_TYPE_INFERENCE": "rule_base",
    f"{INDICATORS}.INTERACTIVE_REL_DECODER.ENT_DEC_EACH_LVL": True,
    f"{INDICATORS}.INTERACTIVE_REL_DECODER.UPDATE_QUERY_BY_REL_HS": False,
    f"{INDICATORS}.PRE_NORM": True,
    f"{INDICATORS}.USE_ENTITIES_INDEXING_RANKING": False,
    f"{INDICATORS}.USE_ENTITIES_PRED": False,
    f"{INDICATORS}.USE_REL_VEC_MATCH_ONLY": False,
}
RELATION_SETTINGS = {
    "heads": f"{RELATION}.TRANSFORMER.N_HEAD",
    "dropout": f"{RELATION}.TRANSFORMER.DROPOUT_RATE",
    "test_top": f"{RELATION}.NUM_ENTITIES_PAIRING",
    "train_top": f"{RELATION}.NUM_ENTITIES_PAIRING_TRAIN",
    "cost_centres": f"{RELATION}.COST_REL_VEC",
    "cost_giou": f"{INDICATORS}.COST_BOX_GIOU",
    "cost_correspondence": f"{INDICATORS}.COST_INDEXING",
    "indicator_boxes": f"{INDICATORS}.ENT_BOX_L1_LOSS_COEFF",  # the release uses it for GIoU too
    "entity_l1": f"{DETR}.BBOX_LOSS_COEFF",
    "entity_giou": f"{DETR}.GIOU_LOSS_COEFF",
}
# The part of the DETR that is trained, by the sorted MODEL.WEIGHTS_FIXED.
TRAINED_PARTS: dict[tuple[str, ...], str] = {
    ("backbone", "transformer.decoder", "transformer.encoder"): "embeddings",
    ("backbone", "transformer.encoder"): "decoder",
    ("backbone",): "transformer",
    (): "all",
}


class _Resize(msgspec.Struct):
    short_edge_length: int | list[int]
    max_size: int


class ReleaseConfig:
    """The flat `options` of the file. Without the file, each has its value in the release."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.path = checkpoint, checkpoint.path.with_name("config.json")
        exists = self.path.exists()
        content = read_json(self.path, dict[str, Any], "SGTR's configuration") if exists else {}
        self.options = flatten_config(content)

    def get_option(self, name: str, schema: Any, default: Any) -> Any:
        """Return the option `name`, or raise `InputError` if it is not of the type `schema`."""
        try:
            return msgspec.convert(self.options[name], schema) if name in self.options else default
        except msgspec.ValidationError as error:
            raise InputError(
                f"{self.path}: {name}={self.options[name]!r} is not supported. {error}."
            ) from None

    def require_options(self, supported: dict[str, Any]) -> None:
        self.checkpoint.require_options(self.options, supported)

    def get_pixel_statistics(self) -> tuple[list[list[float]], bool]:
        """Return the RGB mean and deviation of pixels from 0 to 1, and whether the input is BGR."""
        if (channels := self.options.get("INPUT.FORMAT", "BGR")) not in ("BGR", "RGB"):
            self.checkpoint.reject_option("INPUT.FORMAT", channels, "BGR or RGB")
        mean_schema, std_schema = tuple[float, float, float], tuple[Positive, Positive, Positive]
        mean = self.get_option("MODEL.PIXEL_MEAN", mean_schema, (103.53, 116.28, 123.675))
        std = self.get_option("MODEL.PIXEL_STD", std_schema, (1, 1, 1))
        step = -1 if channels == "BGR" else 1
        return [[value / 255 for value in values[::step]] for values in (mean, std)], step < 0

    def get_detector_settings(self) -> Settings:
        settings = self._select_settings({"dropout": f"{DETR}.TRANSFORMER.DROPOUT_RATE"})
        name = "INPUT.AUG.TEST_PIPELINES"
        for transform, resize in self.get_option(name, tuple[tuple[str, _Resize]], ()):
            if transform != "ResizeShortestEdge":
                self.checkpoint.reject_option(name, transform, "ResizeShortestEdge")
            length = resize.short_edge_length
            short_side = length[0] if isinstance(length, list) and len(length) == 1 else length
            settings |= {"short_side": short_side, "long_side": resize.max_size}
        return settings

    def get_relation_settings(self) -> Settings:
        settings = self._select_settings(RELATION_SETTINGS)
        frozen = self.get_option("MODEL.WEIGHTS_FIXED", list[str], None)
        if frozen is not None and (part := TRAINED_PARTS.get(tuple(sorted(frozen)))):
            settings["trains_detector"] = part
        return settings

    def _select_settings(self, names: dict[str, str]) -> Settings:
        return {key: self.options[name] for key, name in names.items() if name in self.options}
