"""The layers of Scene-Graph-Benchmark's detector, from torchvision's modules."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from sgg.modeling.wide_linear import WideLinear

STRIDES = (4, 8, 16, 32, 64)  # of P2 to P6
ASPECT_RATIOS = (0.23232838, 0.63365731, 1.28478321, 3.15089189)
ANCHOR_SCALE = 8  # an anchor's size, in strides
BOX_CODER_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
ROI_SIZE = 7

_build_norm = partial(FrozenBatchNorm2d, eps=0.0)


def build_backbone(
    blocks: Sequence[int], groups: int, group_dim: int, stem_dim: int, pyramid_dim: int
) -> BackboneWithFPN:
    """Return a ResNeXt with an FPN, whose outputs are P2 to P6. The sizes are `SgbRcnn`'s."""
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, stem_dim, 7, 2, 3, bias=False),
        bn1=_build_norm(stem_dim),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    # Bottleneck's `base_width` is the channels of a group for 64 planes.
    options = {"groups": groups, "base_width": group_dim * 64 / stem_dim, "norm_layer": _build_norm}
    dims = [stem_dim]
    for index, block_count in enumerate(blocks):
        planes, stride = stem_dim << index, 2 if index else 1
        dim = planes * Bottleneck.expansion
        shortcut = nn.Sequential(nn.Conv2d(dims[-1], dim, 1, stride, bias=False), _build_norm(dim))
        layers[f"layer{index + 1}"] = nn.Sequential(
            Bottleneck(dims[-1], planes, stride, shortcut, **options),
            *(Bottleneck(dim, planes, **options) for _ in range(block_count - 1)),
        )
        dims.append(dim)
    outputs = {name: name for name in layers if name.startswith("layer")}
    return BackboneWithFPN(nn.Sequential(layers), outputs, dims[1:], pyramid_dim)


def compute_cell_anchors() -> Tensor:
    """Return [levels, anchors, 4] the inclusive anchors of each level's first cell."""
    strides, ratios = torch.tensor(STRIDES)[:, None], torch.tensor(ASPECT_RATIOS)
    widths = (strides / ratios.sqrt()).round()
    radii = (torch.stack([widths, (widths * ratios).round()], -1) * ANCHOR_SCALE - 1) / 2
    return (strides[..., None] - 1) / 2 + torch.cat([-radii, radii], -1)


class ProposalNetwork(nn.Module):
    """The RPN's layers, and its anchors, which a checkpoint stores."""

    cell_anchors: Tensor

    def __init__(self, pyramid_dim: int) -> None:
        super().__init__()
        self.head, self.box_coder = RPNHead(pyramid_dim, len(ASPECT_RATIOS)), BoxCoder((1.0,) * 4)
        self.register_buffer("cell_anchors", compute_cell_anchors())


class RoiHeads(nn.Module):
    """fc6 and fc7, and the layers that predict each class's logit and box. Background is first."""

    def __init__(self, pyramid_dim: int, feature_dim: int, num_labels: int) -> None:
        super().__init__()
        layers = OrderedDict[str, nn.Module](
            flatten=nn.Flatten(),
            fc6=WideLinear(pyramid_dim * ROI_SIZE**2, feature_dim),
            relu6=nn.ReLU(inplace=True),
            fc7=WideLinear(feature_dim, feature_dim),
            relu7=nn.ReLU(inplace=True),
        )
        self.box_head = nn.Sequential(layers)
        self.box_predictor = FastRCNNPredictor(feature_dim, num_labels + 1)
        self.box_coder = BoxCoder(BOX_CODER_WEIGHTS)
