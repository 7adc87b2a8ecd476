"""A faster form of a ResNet with frozen batch norm, whose results do not depend on padding."""

import copy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sgg.modeling.detectors.winograd import WinogradConvolution

WINOGRAD_OPTIONS = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
TRANSFORMERS_BLOCKS = ("ResNetConvLayer", "ResNetBottleNeckLayer")  # their ReLU copies its input
DEFAULT_EPSILON = 1e-5  # of a frozen batch norm that has no `eps`


@dataclass
class _PaddingMask:
    """The current batch's mask [B, 1, H, W], shared by the layers that read neighbouring cells."""

    pixel_mask: Tensor | None = None
    masks_by_stride: dict[int, Tensor] = field(default_factory=dict)

    def zero_padding(self, maps: Tensor) -> Tensor:
        if self.pixel_mask is None:
            return maps
        stride = int(self.pixel_mask.shape[2] // maps.shape[2])
        if stride not in self.masks_by_stride:
            self.masks_by_stride[stride] = self.pixel_mask[..., ::stride, ::stride].contiguous()
        return maps * self.masks_by_stride[stride]


class _FusedConv(nn.Module):
    """A convolution with the following frozen batch norm folded into its weight and bias."""

    def __init__(
        self, conv: Any, norm: Any, mask: _PaddingMask, is_frozen: bool, allows_winograd: bool
    ) -> None:
        super().__init__()
        self.conv, self.mask = conv, mask if max(conv.kernel_size) > 1 else None
        with torch.no_grad():
            scale = norm.weight * (norm.running_var + getattr(norm, "eps", DEFAULT_EPSILON)).rsqrt()
            conv_bias = 0 if conv.bias is None else conv.bias
            self.bias = (conv_bias - norm.running_mean) * scale + norm.bias
            self.scale = scale[:, None, None, None]
            self.frozen_weight = self._fold_weight() if is_frozen else None
        self.options = {n: getattr(conv, n) for n in ("stride", "padding", "dilation", "groups")}
        self.uses_onednn = is_frozen and scale.is_cpu and torch.backends.mkldnn.is_available()
        self.winograd = None
        is_eligible = conv.kernel_size == (3, 3) and self.options == WINOGRAD_OPTIONS
        if allows_winograd and is_eligible and self.uses_onednn and self.frozen_weight is not None:
            self.winograd = WinogradConvolution(self.frozen_weight, self.bias)

    def _fold_weight(self) -> Tensor:
        return (self.conv.weight * self.scale).contiguous(memory_format=torch.channels_last)

    def forward(self, maps: Tensor) -> Tensor:
        """Convolve `maps` [B, C, H, W]."""
        weight = self._fold_weight() if self.frozen_weight is None else self.frozen_weight
        # On one thread torch would leave 1x1 convolutions to BLAS, at half of oneDNN's speed.
        is_direct = self.uses_onednn and not (
            torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
        )
        convolve: Any = torch.mkldnn_convolution if is_direct else torch.conv2d
        maps = self.mask.zero_padding(maps) if self.mask else maps
        if is_direct and self.winograd:
            return self.winograd(maps)
        return convolve(maps, weight, self.bias, **self.options)


class _MaskedLayer(nn.Module):
    """An unfused convolution, or a max-pool after a ReLU, where zero never exceeds a valid cell."""

    def __init__(self, layer: nn.Module, mask: _PaddingMask) -> None:
        super().__init__()
        self.layer, self.mask = layer, mask

    def forward(self, maps: Tensor) -> Tensor:
        """Apply the layer to `maps` [B, C, H, W] with zeroed padding."""
        return self.layer(self.mask.zero_padding(maps))


class FusedResNet(nn.Module):
    """Shares the parameters of `resnet`. If `is_frozen`, it ignores later changes to them.

    `allows_winograd` speeds up frozen 3x3 convolutions on a CPU, and changes their rounding.
    """

    def __init__(
        self, resnet: nn.Module, *, is_frozen: bool = True, allows_winograd: bool = False
    ) -> None:
        super().__init__()
        shared_parameters = {id(weight): weight for weight in resnet.parameters()}
        self.resnet, self.mask = copy.deepcopy(resnet, shared_parameters).eval(), _PaddingMask()
        for module in list(self.resnet.modules()):
            children: list[tuple[str, Any]] = [*module.named_children(), ("", None)]
            # In a ResNet, a norm is registered directly after the convolution that feeds it.
            for (name, layer), (next_name, norm) in pairwise(children):
                if type(layer) is nn.Conv2d and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                    fused = _FusedConv(layer, norm, self.mask, is_frozen, allows_winograd)
                    setattr(module, name, fused)
                    setattr(module, next_name, nn.Identity())
                elif type(layer) in (nn.Conv2d, nn.MaxPool2d) and layer.kernel_size != (1, 1):
                    setattr(module, name, _MaskedLayer(layer, self.mask))
                elif type(layer) is nn.ReLU and type(module).__name__ in TRANSFORMERS_BLOCKS:
                    layer.inplace = True

    def forward(self, pixels: Tensor, pixel_mask: Tensor | None = None) -> Any:
        """Return the ResNet's output for `pixels` [B, 3, H, W].

        Args:
            pixel_mask: [B, 1, H, W], true for valid pixels. H and W must then be multiples of 32.
        """
        self.mask.pixel_mask, self.mask.masks_by_stride = pixel_mask, {}
        return self.resnet(pixels)


def is_plain_resnet(backbone: nn.Module) -> bool:
    """Return whether `backbone` has only layers on which `FusedResNet`'s masking is exact."""
    leaves = {type(module) for module in backbone.modules() if not list(module.children())}
    others = leaves - {nn.Conv2d, nn.ReLU, nn.MaxPool2d, nn.Identity}
    return len(others) == 1 and others.pop().__name__.endswith("FrozenBatchNorm2d")
