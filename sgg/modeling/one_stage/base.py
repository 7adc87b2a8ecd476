"""What the built-in one-stage models share."""

from torch import nn

from sgg.data_prep.dataset import Split
from sgg.data_prep.images import ResizeLimits
from sgg.modeling.base import HeadSpec, RelationModel
from sgg.modeling.one_stage.backbone import Backbone

BACKBONE_LR_MULTIPLIER = 0.1


class OneStageModel(RelationModel):
    """A relation model on its own `backbone`, which starts from timm's weights `source`."""

    needs = ("images",)
    given_box_rule = "matched"

    def __init__(
        self, spec: HeadSpec, backbone: Backbone, source: str, short_side: int, long_side: int
    ) -> None:
        super().__init__(spec)
        self.backbone, self.source = backbone, source
        self.resize_limits = ResizeLimits(short_side, long_side, rounding="floor")

    def prepare(self, train: Split, detector: object) -> None:
        self.backbone.load_source(self.source)

    def get_lr_multipliers(self) -> dict[nn.Module, float]:
        return {self.backbone: BACKBONE_LR_MULTIPLIER}
